// Fetching rows into the cache a few lines at a time, so that the wait overlaps with arithmetic.
#pragma once

#include "simd.h"

namespace tapeless::INSTRUCTION_SET {

constexpr int64_t kCacheLine = 64;

// The address is an integer because a prefetch may go past an array, where a pointer may not.
ALWAYS_INLINE void prefetch(uintptr_t address, int64_t bytes) {
#pragma GCC unroll 4
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, 2);
  }
}

struct ByteRows {
  const char* start;
  int64_t step;
  int64_t length;
  int64_t count;
};

class Prefetcher {
 public:
  // Up to three arrays, in the order in which they will be needed.
  void add(const ByteRows& rows) {
    arrays_[array_count_++] = rows;
  }

  // The start of the next `bytes` to fetch, or when all have been, `idle`: some memory in cache.
  ALWAYS_INLINE uintptr_t take(int64_t bytes, const void* idle) {
    if (next_ >= end_ && !start_next_row()) {
      return reinterpret_cast<uintptr_t>(idle);
    }
    next_ += bytes;
    return next_ - bytes;
  }

 private:
  ALWAYS_INLINE bool start_next_row() {
    if (array_ == array_count_) {
      return false;
    }
    const ByteRows& rows = arrays_[array_];
    next_ = reinterpret_cast<uintptr_t>(rows.start) + row_ * rows.step;
    end_ = next_ + rows.length;
    if (++row_ >= rows.count) {
      row_ = 0;
      ++array_;
    }
    return true;
  }

  uintptr_t next_ = 0;
  uintptr_t end_ = 0;
  int64_t row_ = 0;
  int array_ = 0;
  int array_count_ = 0;
  ByteRows arrays_[3];
};

}  // namespace tapeless::INSTRUCTION_SET
