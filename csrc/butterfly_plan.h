// Where a butterfly's columns and packed twiddles lie. butterfly.cpp explains the terms.
#pragma once

#include <algorithm>

#include "kernels.h"
#include "simd.h"

namespace tapeless::INSTRUCTION_SET {

// The stages that pair columns differing in one of `bits` bits, from `first_bit` up. The phase
// that starts at bit zero also has the lane stages.
struct Phase {
  int first_bit;
  int bits;

  int64_t first_column(int64_t group) const {
    const int64_t below = group & ((int64_t{1} << first_bit) - 1);
    return (group - below) << bits | below;
  }
};

// Where a group's twiddles for one pass start, and which bits of an index tell them apart.
struct Slots {
  int64_t first;
  int64_t mask;

  int64_t at(int64_t index, int values_each) const {
    return first + (index & mask) * values_each;
  }
};

ALWAYS_INLINE int64_t divide_up(int64_t size, int64_t part) {
  return (size + part - 1) / part;
}

// Makes room for a zero at `bit`.
ALWAYS_INLINE int64_t with_gap(int64_t index, int bit) {
  return index + (index & -(int64_t{1} << bit));
}

struct Plan {
  static constexpr int kMostBits = 62;
  // Longer phases mean fewer sweeps of a tile, but larger groups.
  static constexpr int kMostPhaseBits = 5;

  bool tied;
  int lane_stages;
  int column_bits;
  int64_t columns;
  int phase_count;
  // None is longer than the first.
  Phase phases[kMostBits];
  // The packed twiddles of a block: the lane stages', then each bit's from `bit_starts[bit]`.
  int64_t bit_starts[kMostBits];
  int64_t block_values;

  Plan(const ButterflyCall& call, int lane_bits)
      : tied(call.is_tied),
        lane_stages(std::min<int>(call.stages, lane_bits)),
        column_bits(call.stages - lane_stages),
        columns(int64_t{1} << column_bits),
        phase_count(std::max<int>(1, divide_up(column_bits, kMostPhaseBits))) {
    for (int index = 0, bit = 0; index < phase_count; ++index) {
      phases[index] = {bit, static_cast<int>(divide_up(column_bits - bit, phase_count - index))};
      bit += phases[index].bits;
    }
    block_values = 2 * lane_stages * (tied ? 1 : columns);
    for (int bit = 0; bit < column_bits; ++bit) {
      bit_starts[bit] = block_values;
      block_values += 4 * (tied ? int64_t{1} << bit : columns / 2);
    }
  }

  int64_t groups(Phase phase) const {
    return columns >> phase.bits;
  }

  // A column's place in a tile. A spare column after each run keeps the columns of a group, which
  // would otherwise be a power of two apart, out of each other's cache sets.
  int64_t place(int64_t column) const {
    int64_t spares = 0;
    for (int index = 1; index < phase_count; ++index) {
      spares += column >> phases[index].first_bit;
    }
    return column + spares;
  }

  // By the column within the group.
  Slots lane_slots(int64_t group) const {
    return tied ? Slots{0, 0} : Slots{(group << phases[0].bits) * 2 * lane_stages, -1};
  }

  // By the pair within the group; `bit` counts from the phase's first.
  Slots pair_slots(Phase phase, int64_t group, int bit) const {
    const int pair_bits = tied ? bit : phase.bits - 1;
    const int64_t owner = tied ? group & ((int64_t{1} << phase.first_bit) - 1) : group;
    return {bit_starts[phase.first_bit + bit] + 4 * (owner << pair_bits),
            (int64_t{1} << pair_bits) - 1};
  }
};

}  // namespace tapeless::INSTRUCTION_SET
