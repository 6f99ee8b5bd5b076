// The butterfly's arithmetic. A pass holds some twiddles in registers and runs down the rows of
// the columns that they act on. Its input and output may be the same columns.
#pragma once

#include "butterfly_plan.h"
#include "numbers.h"
#include "prefetch.h"

namespace tapeless::INSTRUCTION_SET {

template <class Value>
struct Columns {
  Value* first;
  int64_t step;

  Value* operator[](int64_t column) const {
    return first + column * step;
  }
};

struct GroupShape {
  int64_t columns;
  int64_t rows;
};

// What every pass over a group needs.
template <class Value>
struct Group : GroupShape {
  const Value* twiddles;
  // The twiddles' gradient, packed as they are.
  Value* sums;
  Prefetcher* ahead;
};

// The rows of a full tile. More would spread the cost of each twiddle, but crowd the cache.
template <class Value>
constexpr int kTileRows = sizeof(Value) <= 32 ? 16 : 8;

// `body` makes `work` multiply-adds of values a row, and prefetching keeps pace with them.
template <int work, class Value, class Body>
ALWAYS_INLINE void for_rows(const Group<Value>& group, Body body) {
  const bool is_full = group.rows == kTileRows<Value>;
  if (is_full) {
    // A tile makes about ten multiply-adds for each value that it reads or writes.
    constexpr int bytes = work * kTileRows<Value> * sizeof(Value) / 10;
    group.ahead->template fetch<bytes / kCacheLine + 1>();
  }
  // Only where a row is little work does the loop's own cost show.
  if constexpr (Numbers<Value>::kParts == 1 && work <= 8) {
    if (is_full) {
      UNROLLED for (int row = 0; row < kTileRows<Value>; ++row) {
        body(row);
      }
      return;
    }
  }
  for (int64_t row = 0; row < group.rows; ++row) {
    body(row);
  }
}

template <class Value>
struct Matrix {
  Value low_from_low;
  Value low_from_high;
  Value high_from_low;
  Value high_from_high;

  static ALWAYS_INLINE Matrix read(const Value* values) {
    return {values[0], values[1], values[2], values[3]};
  }

  ALWAYS_INLINE void apply(Value& low, Value& high) const {
    const Value new_low = multiply_add(low_from_high, high, low_from_low * low);
    high = multiply_add(high_from_high, high, high_from_low * low);
    low = new_low;
  }

  ALWAYS_INLINE void apply_adjoint(Value& low, Value& high) const {
    const Value new_low =
        conjugate_multiply_add(high_from_low, high, conjugate_multiply(low_from_low, low));
    high = conjugate_multiply_add(high_from_high, high, conjugate_multiply(low_from_high, low));
    low = new_low;
  }
};

template <class Value>
NOINLINE void forward_pairs(Group<Value> group, int bit, Slots slots, Columns<Value> input,
                            Columns<Value> output) {
  for (int64_t pair = 0; pair < group.columns / 2; ++pair) {
    const auto matrix = Matrix<Value>::read(group.twiddles + slots.at(pair, 4));
    const int64_t low = with_gap(pair, bit);
    const int64_t high = low + (int64_t{1} << bit);
    const Value* const from[] = {input[low], input[high]};
    Value* const to[] = {output[low], output[high]};
    for_rows<4>(group, [&](int64_t row) INLINED {
      Value x[] = {in_register(from[0][row]), in_register(from[1][row])};
      matrix.apply(x[0], x[1]);
      to[0][row] = x[0];
      to[1][row] = x[1];
    });
  }
}

// Two stages with neighbouring bits at once, which halves the loads and stores.
template <class Value>
NOINLINE void forward_quads(Group<Value> group, int first_bit, int second_bit, Slots first_slots,
                            Slots second_slots, Columns<Value> input, Columns<Value> output) {
  const int lower_bit = std::min(first_bit, second_bit);
  const int64_t first_stride = int64_t{1} << first_bit;
  const int64_t second_stride = int64_t{1} << second_bit;
  for (int64_t quad = 0; quad < group.columns / 4; ++quad) {
    const int64_t pair = with_gap(quad, lower_bit);
    const int64_t other_pair = pair + (int64_t{1} << lower_bit);
    const Matrix<Value> matrices[] = {
        Matrix<Value>::read(group.twiddles + first_slots.at(pair, 4)),
        Matrix<Value>::read(group.twiddles + first_slots.at(other_pair, 4)),
        Matrix<Value>::read(group.twiddles + second_slots.at(pair, 4)),
        Matrix<Value>::read(group.twiddles + second_slots.at(other_pair, 4))};
    const int64_t a = with_gap(pair, lower_bit + 1);
    const int64_t b = a + first_stride;
    const int64_t c = a + second_stride;
    const int64_t d = b + second_stride;
    const Value* const from[] = {input[a], input[b], input[c], input[d]};
    Value* const to[] = {output[a], output[b], output[c], output[d]};
    for_rows<16>(group, [&](int64_t row) INLINED {
      Value x[] = {in_register(from[0][row]), in_register(from[1][row]), in_register(from[2][row]),
                   in_register(from[3][row])};
      matrices[0].apply(x[0], x[1]);
      matrices[1].apply(x[2], x[3]);
      matrices[2].apply(x[0], x[2]);
      matrices[3].apply(x[1], x[3]);
      UNROLLED for (int index = 0; index < 4; ++index) {
        to[index][row] = x[index];
      }
    });
  }
}

// Takes `gradient` back through a stage. If `summing`, adds to the twiddles' gradient.
template <bool summing, class Value>
NOINLINE void backward_pairs(Group<Value> group, int bit, Slots slots, Columns<Value> input,
                             Columns<Value> gradient) {
  for (int64_t pair = 0; pair < group.columns / 2; ++pair) {
    const int64_t slot = slots.at(pair, 4);
    const auto matrix = Matrix<Value>::read(group.twiddles + slot);
    const int64_t low = with_gap(pair, bit);
    const int64_t high = low + (int64_t{1} << bit);
    const Value* const x[] = {input[low], input[high]};
    Value* const gradients[] = {gradient[low], gradient[high]};
    Value partial[4] = {};
    for_rows<summing ? 8 : 4>(group, [&](int64_t row) INLINED {
      Value g[] = {in_register(gradients[0][row]), in_register(gradients[1][row])};
      if constexpr (summing) {
        UNROLLED for (int side = 0; side < 2; ++side) {
          const Value level = in_register(x[side][row]);
          partial[side] = conjugate_multiply_add(level, g[0], partial[side]);
          partial[2 + side] = conjugate_multiply_add(level, g[1], partial[2 + side]);
        }
      }
      matrix.apply_adjoint(g[0], g[1]);
      gradients[0][row] = g[0];
      gradients[1][row] = g[1];
    });
    if constexpr (summing) {
      UNROLLED for (int entry = 0; entry < 4; ++entry) {
        group.sums[slot + entry] = group.sums[slot + entry] + partial[entry];
      }
    }
  }
}

}  // namespace tapeless::INSTRUCTION_SET
