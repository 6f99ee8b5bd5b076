// Threads come from the OpenMP runtime that torch has already loaded. Linking one of our own
// would put a second pool of spinning threads on the same cores.
#pragma once

#include <cstdint>

namespace tapeless {

struct OpenMP {
  void (*parallel)(void (*body)(void*), void* context, unsigned threads, unsigned flags);
  int (*thread_number)();
  int (*thread_count)();
};

void use_openmp(const OpenMP& runtime);

using RangeBody = void (*)(void* context, int64_t begin, int64_t end);

// Cuts [0, size) into one range per thread, at multiples of `grain`. Uses fewer threads than
// asked for when there are fewer grains, and one when no runtime was given.
void parallel_ranges(int64_t size, int64_t grain, int threads, RangeBody body, void* context);

// Calls `body(index)` for each index below `count`, on up to as many threads.
template <class Body>
void parallel_for(int count, Body body) {
  const RangeBody run_range = [](void* context, int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      (*static_cast<Body*>(context))(index);
    }
  };
  parallel_ranges(count, 1, count, run_range, &body);
}

}  // namespace tapeless
