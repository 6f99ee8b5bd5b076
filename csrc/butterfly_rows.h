// Between the caller's rows, in any format, and a tile's columns.
#pragma once

#include "butterfly_passes.h"

namespace tapeless::INSTRUCTION_SET {

struct RowArray : ButterflyRows {
  void* data;
};

struct RowArrays {
  RowArray input;
  RowArray output;
  RowArray input_gradient;
};

// Some rows of one stack.
template <class Value>
class RowWindow {
  static constexpr int kCount = Numbers<Value>::kCount;
  static constexpr int kParts = Numbers<Value>::kParts;

 public:
  RowWindow(const RowArray& array, int64_t stack, int64_t first_row)
      : array_(array),
        first_number_(first_row * array.row_step + stack * array.stack_step),
        width_(std::clamp<int64_t>(array.extent - stack * array.stack_step, 0, array.width)) {
  }

  NOINLINE void read(int64_t first_column, GroupShape shape, Columns<Value> tile) const {
    in_format(first_column, shape, [&](auto format, const Span& span) {
      using Format = decltype(format);
      for (int64_t row = 0; row < shape.rows; ++row) {
        const char* source = span.start + row * span.row_bytes;
        prefetch_following(source, shape.columns * kBytes<Format>);
        int64_t column = 0;
#pragma GCC unroll 4
        for (; column < span.whole_columns; ++column) {
          tile[column][row] = load_value<Value, Format>(source, column * kCount);
        }
        if (span.extra_bytes > 0) {
          char padded[kBytes<Format>] = {};
          std::memcpy(padded, source + column * kBytes<Format>, span.extra_bytes);
          tile[column++][row] = load_value<Value, Format>(padded, 0);
        }
        for (; column < shape.columns; ++column) {
          tile[column][row] = Value{};
        }
      }
    });
  }

  NOINLINE void write(int64_t first_column, GroupShape shape, Columns<Value> tile) const {
    in_format(first_column, shape, [&](auto format, const Span& span) {
      using Format = decltype(format);
      for (int64_t row = 0; row < shape.rows; ++row) {
        char* target = span.start + row * span.row_bytes;
        int64_t column = 0;
        if (kBytes<Format> == sizeof(Value) && array_.streamed &&
            reinterpret_cast<uintptr_t>(target) % kCacheLine == 0) {
          for (; column < span.whole_columns; ++column) {
            stream_value(target + column * kBytes<Format>, tile[column][row]);
          }
        } else {
          prefetch_following(target, shape.columns * kBytes<Format>);
        }
#pragma GCC unroll 4
        for (; column < span.whole_columns; ++column) {
          store_value<Value, Format>(target, column * kCount, tile[column][row]);
        }
        if (span.extra_bytes > 0) {
          char padded[kBytes<Format>];
          store_value<Value, Format>(padded, 0, tile[column][row]);
          std::memcpy(target + column * kBytes<Format>, padded, span.extra_bytes);
        }
      }
    });
  }

  ByteRows bytes(GroupShape shape) const {
    ByteRows rows;
    in_format(0, shape, [&](auto format, const Span& span) {
      rows = {span.start, span.row_bytes,
              span.whole_columns * kBytes<decltype(format)> + span.extra_bytes, shape.rows};
    });
    return rows;
  }

 private:
  // The part of the first row that some columns cover.
  struct Span {
    char* start;
    int64_t row_bytes;
    int64_t whole_columns;
    int64_t extra_bytes;
  };

  template <class Format>
  static constexpr int64_t kBytes = kCount * kParts * sizeof(typename Format::Element);

  // Too many rows advance side by side for the processor to follow them itself.
  static ALWAYS_INLINE void prefetch_following(const char* start, int64_t bytes) {
    prefetch(reinterpret_cast<uintptr_t>(start) + bytes, bytes);
  }

  template <class Body>
  ALWAYS_INLINE void in_format(int64_t first_column, GroupShape shape, Body body) const {
    const auto run = [&](auto format) {
      constexpr int64_t number_bytes = kBytes<decltype(format)> / kCount;
      const int64_t skipped = std::min(first_column * kCount, width_);
      const int64_t numbers = std::min(width_ - skipped, shape.columns * kCount);
      body(format,
           Span{static_cast<char*>(array_.data) + (first_number_ + skipped) * number_bytes,
                array_.row_step * number_bytes, numbers / kCount, numbers % kCount * number_bytes});
    };
    if constexpr (std::is_same_v<typename Numbers<Value>::Format, Float64>) {
      run(Float64{});
    } else if (static_cast<DType>(array_.type) == DType::bfloat16) {
      run(BFloat16{});
    } else if (static_cast<DType>(array_.type) == DType::float16) {
      run(Float16{});
    } else {
      run(Float32{});
    }
  }

  const RowArray& array_;
  int64_t first_number_;
  int64_t width_;
};

}  // namespace tapeless::INSTRUCTION_SET
