// Taking one tile of rows through a butterfly, forward or backward.
#pragma once

#include "butterfly_lanes.h"
#include "butterfly_rows.h"

namespace tapeless::INSTRUCTION_SET {

// A thread's memory.
template <class Value>
struct Workspace {
  // The most rows in a tile, and the distance between its columns.
  int64_t pitch;
  int64_t tile_values;
  Value* twiddles;
  Value* sums;
  // Forward has one tile. Backward has the gradient's, then one for the input of each phase.
  Value* tiles;
  // The levels within one group.
  Value* levels;
};

template <class Value>
class TileRun {
 public:
  TileRun(const ButterflyCall& call, const RowArrays& arrays, const Plan& plan,
          const Workspace<Value>& space, int64_t stack, int64_t first_row, int64_t rows)
      : call_(call),
        arrays_(arrays),
        plan_(plan),
        space_(space),
        stack_(stack),
        first_row_(first_row),
        rows_(rows),
        steps_(call.blocks * plan.phase_count) {
    for (const RowArray* array : {&arrays.output, &arrays.input_gradient}) {
      if (array->data != nullptr && !array->streamed) {
        ahead_.add(window(*array, first_row).bytes({plan.columns, rows}));
      }
    }
    if (const int64_t later = std::min(rows, call.rows - first_row - rows); later > 0) {
      ahead_.add(window(arrays.input, first_row + rows).bytes({plan.columns, later}));
    }
  }

  void forward() const {
    for (int64_t index = 0; index < steps_; ++index) {
      const Step step = step_at(index);
      for_groups(step, index == 0 ? &arrays_.input : nullptr,
                 index == steps_ - 1 ? &arrays_.output : nullptr, 0, [&](int64_t group) {
                   const Columns<Value> state = columns(0, step.phase, group);
                   advance(step, group, state, state);
                 });
    }
  }

  template <bool summing>
  void backward() const {
    if constexpr (summing) {
      keep_phase_inputs();
    }
    for (int64_t index = steps_ - 1; index >= 0; --index) {
      const Step step = step_at(index);
      const bool wanted = index == 0 && call_.wants_input_gradient;
      for_groups(step, index == steps_ - 1 ? &arrays_.output : nullptr,
                 wanted ? &arrays_.input_gradient : nullptr, 0, [&](int64_t group) {
                   retreat<summing>(step, group,
                                    columns(summing ? index + 1 : 0, step.phase, group),
                                    columns(0, step.phase, group));
                 });
    }
  }

 private:
  // A phase of one block.
  struct Step {
    Phase phase;
    bool increasing;
    int64_t first_slot;

    bool has_lanes() const {
      return phase.first_bit == 0;
    }
    int passes() const {
      return phase.bits + has_lanes();
    }
    // Negative for the lane stages.
    int bit_of(int pass) const {
      return increasing ? pass - has_lanes() : phase.bits - 1 - pass;
    }
  };

  Step step_at(int64_t index) const {
    const int64_t block = index / plan_.phase_count;
    const int turn = index % plan_.phase_count;
    const bool increasing = (block % 2 == 0) == (call_.is_increasing != 0);
    return {plan_.phases[increasing ? turn : plan_.phase_count - 1 - turn], increasing,
            block * plan_.block_values};
  }

  GroupShape shape_of(Phase phase) const {
    return {int64_t{1} << phase.bits, rows_};
  }

  Group<Value> group_of(const Step& step) const {
    Value* const sums = space_.sums == nullptr ? nullptr : space_.sums + step.first_slot;
    return {shape_of(step.phase), space_.twiddles + step.first_slot, sums, &ahead_};
  }

  Columns<Value> columns(int64_t tile, Phase phase, int64_t group) const {
    Value* const start = space_.tiles + tile * space_.tile_values;
    return {start + plan_.place(phase.first_column(group)) * space_.pitch,
            plan_.place(int64_t{1} << phase.first_bit) * space_.pitch};
  }

  Columns<Value> level(int index, Phase phase) const {
    return {space_.levels + (index * space_.pitch << phase.bits), space_.pitch};
  }

  RowWindow<Value> window(const RowArray& array, int64_t first_row) const {
    return {array, stack_, first_row};
  }

  // `run` is a group of the first phase, whose columns are neighbours.
  void read(const RowArray& source, int64_t tile, int64_t run) const {
    const Phase phase = plan_.phases[0];
    window(source, first_row_).read(run << phase.bits, shape_of(phase), columns(tile, phase, run));
  }

  void write(const RowArray& target, int64_t tile, int64_t run) const {
    const Phase phase = plan_.phases[0];
    const GroupShape shape = shape_of(phase);
    const Columns<Value> result = columns(tile, phase, run);
    if (stack_ > 0 && target.stack_step == 0) {
      const Columns<Value> earlier = level(0, phase);
      window(target, first_row_).read(run << phase.bits, shape, earlier);
      for (int64_t column = 0; column < shape.columns; ++column) {
        for (int64_t row = 0; row < shape.rows; ++row) {
          result[column][row] = result[column][row] + earlier[column][row];
        }
      }
    }
    window(target, first_row_).write(run << phase.bits, shape, result);
  }

  // Calls `body` for each group, after filling `tile` from `source` and before copying it to
  // `target`; either may be null. The first phase copies each group while it is in cache.
  template <class Body>
  void for_groups(const Step& step, const RowArray* source, const RowArray* target, int64_t tile,
                  Body body) const {
    const int64_t runs_apart = step.has_lanes() ? 0 : plan_.groups(plan_.phases[0]);
    for (int64_t run = 0; source != nullptr && run < runs_apart; ++run) {
      read(*source, tile, run);
    }
    for (int64_t group = 0; group < plan_.groups(step.phase); ++group) {
      if (source != nullptr && step.has_lanes()) {
        read(*source, tile, group);
      }
      body(group);
      if (target != nullptr && step.has_lanes()) {
        write(*target, tile, group);
      }
    }
    for (int64_t run = 0; target != nullptr && run < runs_apart; ++run) {
      write(*target, tile, run);
    }
  }

  void keep_phase_inputs() const {
    if (steps_ == 1) {
      read(arrays_.input, 1, 0);
    }
    for (int64_t index = 0; index < steps_ - 1; ++index) {
      const Step step = step_at(index);
      for_groups(step, index == 0 ? &arrays_.input : nullptr, nullptr, 1, [&](int64_t group) {
        advance(step, group, columns(index + 1, step.phase, group),
                columns(index + 2, step.phase, group));
      });
    }
  }

  void forward_pass(const Step& step, int64_t group, int bit, Columns<Value> input,
                    Columns<Value> output) const {
    if (bit >= 0) {
      forward_pairs(group_of(step), bit, plan_.pair_slots(step.phase, group, bit), input, output);
      return;
    }
    with_lane_stages<Value>(plan_.lane_stages, step.increasing, [&](auto stages) {
      stages.forward(group_of(step), plan_.lane_slots(group), input, output);
    });
  }

  // Takes a group through a phase. Complex stages go singly: arithmetic is their limit already.
  void advance(const Step& step, int64_t group, Columns<Value> input, Columns<Value> output) const {
    for (int pass = 0; pass < step.passes(); ++pass, input = output) {
      const int bit = step.bit_of(pass);
      const int next_bit = pass + 1 < step.passes() ? step.bit_of(pass + 1) : -1;
      if (bit < 0 || next_bit < 0 || Numbers<Value>::kParts == 2) {
        forward_pass(step, group, bit, input, output);
      } else if constexpr (Numbers<Value>::kParts == 1) {
        forward_quads(group_of(step), bit, next_bit, plan_.pair_slots(step.phase, group, bit),
                      plan_.pair_slots(step.phase, group, next_bit), input, output);
        ++pass;
      }
    }
  }

  // Rebuilds a group's levels from the phase's input, then takes its gradient back through them.
  template <bool summing>
  void retreat(const Step& step, int64_t group, Columns<Value> input,
               Columns<Value> gradient) const {
    const auto input_of = [&](int pass) {
      return summing && pass > 0 ? level(pass - 1, step.phase) : input;
    };
    for (int pass = 0; summing && pass < step.passes() - 1; ++pass) {
      forward_pass(step, group, step.bit_of(pass), input_of(pass), input_of(pass + 1));
    }
    for (int pass = step.passes() - 1; pass >= 0; --pass) {
      if (const int bit = step.bit_of(pass); bit >= 0) {
        backward_pairs<summing>(group_of(step), bit, plan_.pair_slots(step.phase, group, bit),
                                input_of(pass), gradient);
        continue;
      }
      with_lane_stages<Value>(plan_.lane_stages, step.increasing, [&](auto stages) {
        stages.template backward<summing>(group_of(step), plan_.lane_slots(group), input_of(pass),
                                          gradient);
      });
    }
  }

  const ButterflyCall& call_;
  const RowArrays& arrays_;
  const Plan& plan_;
  const Workspace<Value>& space_;
  int64_t stack_;
  int64_t first_row_;
  int64_t rows_;
  int64_t steps_;
  mutable Prefetcher ahead_;
};

}  // namespace tapeless::INSTRUCTION_SET
