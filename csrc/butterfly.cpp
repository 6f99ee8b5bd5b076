// The butterfly multiply and its backward.
//
// Lanes run along the features. A column is a vector's worth of neighbouring features, and a tile
// is a few rows of every column, with each column's rows together. Stages of a stride below the
// lane count, the lane stages, act within a column; each of the others pairs the columns whose
// indices differ in one bit.
//
// A phase is a few neighbouring stages. It splits a tile into groups of columns that exchange
// nothing with each other and stay in cache. Backward keeps one tile's input to each
// phase, and rebuilds the levels within a phase a group at a time.
//
// Each thread takes a share of the rows, packs its own twiddles and sums its own gradient for them.
#include "butterfly_tile.h"
#include "butterfly_twiddles.h"
#include "parallel.h"

namespace tapeless::INSTRUCTION_SET {
namespace {

// Less than this many values times stages is not worth waking a thread for.
constexpr int64_t kLeastShareWork = 1 << 15;
// A thread spends about this many rows' time on its own copy of the twiddles.
constexpr int64_t kLeastShareRows = 4;
// Rounding errors grow with the length of a sum, so long sums are made of parts this long.
constexpr int64_t kTermsPerPart = 256;

template <class Value>
class Job {
 public:
  explicit Job(const ButterflyCall& call)
      : call_(call),
        plan_(call, Numbers<Value>::kLaneBits),
        summing_(call.wants_twiddle_gradient),
        stack_values_(call.blocks * plan_.block_values) {
    const double row_work = 1.0 * call.stacks * call.blocks * call.stages * plan_.columns;
    const int64_t most_shares = std::clamp<int64_t>(call.rows / kLeastShareRows, 1, call.threads);
    shares_ = std::clamp<double>(row_work * call.rows / kLeastShareWork, 1, most_shares);
    const int64_t share_rows = divide_up(call.rows, shares_);
    const int64_t share_tiles = divide_up(share_rows, kTileRows<Value>);
    pitch_ = std::min<int64_t>(share_rows, kTileRows<Value>);
    tile_values_ = (plan_.place(plan_.columns - 1) + 1) * pitch_;
    tiles_per_part_ = divide_up(kTermsPerPart, plan_.tied ? plan_.columns : 1);

    const int64_t tiles = summing_ ? 1 + call.blocks * plan_.phase_count : 1;
    const int group_bits = plan_.phases[0].bits;
    part_start_ = summing_ ? call.stacks * stack_values_ : 0;
    has_parts_ = summing_ && share_tiles > tiles_per_part_;
    twiddles_start_ = part_start_ + (has_parts_ ? stack_values_ : 0);
    tiles_start_ = twiddles_start_ + stack_values_;
    levels_start_ = tiles_start_ + tiles * tile_values_;
    // The spare values keep neighbouring threads off each other's cache lines.
    share_values_ = levels_start_ + (std::max(1, group_bits) * pitch_ << group_bits) + 8;
  }

  int64_t scratch_bytes() const {
    return shares_ * share_values_ * sizeof(Value) + kCacheLine;
  }

  void run(const ButterflyAddresses& addresses) const {
    char* const scratch = static_cast<char*>(addresses.scratch);
    const uintptr_t slack = -reinterpret_cast<uintptr_t>(scratch) % kCacheLine;
    Value* const memory = reinterpret_cast<Value*>(scratch + slack);
    parallel_for(shares_, shares_, [&](int64_t share) {
      for (int64_t stack = 0; stack < call_.stacks; ++stack) {
        run_stack(addresses, share, stack, memory + share * share_values_);
      }
      finish_streaming();
    });
    if (summing_) {
      parallel_for(call_.stacks * call_.blocks * call_.stages, shares_, [&](int64_t index) {
        const int64_t block = index / call_.stages;
        StageTwiddles<Value>(call_, plan_, block, index % call_.stages)
            .unpack(memory + block * plan_.block_values, shares_, share_values_,
                    addresses.twiddle_gradient);
      });
    }
  }

 private:
  void clear(void* sums) const {
    std::memset(sums, 0, stack_values_ * sizeof(Value));
  }

  void run_stack(const ButterflyAddresses& addresses, int64_t share, int64_t stack,
                 Value* memory) const {
    Value* const totals = summing_ ? memory + stack * stack_values_ : nullptr;
    const Workspace<Value> space{pitch_,
                                 tile_values_,
                                 memory + twiddles_start_,
                                 has_parts_ ? memory + part_start_ : totals,
                                 memory + tiles_start_,
                                 memory + levels_start_};
    for (int64_t block = 0; block < call_.blocks; ++block) {
      for (int stage = 0; stage < call_.stages; ++stage) {
        StageTwiddles<Value>(call_, plan_, stack * call_.blocks + block, stage)
            .pack(addresses.twiddle, space.twiddles + block * plan_.block_values);
      }
    }
    if (summing_) {
      clear(totals);
    }
    if (has_parts_) {
      clear(space.sums);
    }
    const RowArrays arrays{{call_.input, addresses.input},
                           {call_.output, addresses.output},
                           {call_.input_gradient, addresses.input_gradient}};
    const int64_t end = call_.rows * (share + 1) / shares_;
    for (int64_t row = call_.rows * share / shares_, done = 1; row < end; row += pitch_, ++done) {
      const TileRun<Value> tile(call_, arrays, plan_, space, stack, row,
                                std::min(pitch_, end - row));
      if (summing_) {
        tile.template backward<true>();
      } else if (call_.wants_input_gradient) {
        tile.template backward<false>();
      } else {
        tile.forward();
      }
      if (has_parts_ && (done % tiles_per_part_ == 0 || row + pitch_ >= end)) {
        for (int64_t slot = 0; slot < stack_values_; ++slot) {
          totals[slot] = totals[slot] + space.sums[slot];
          space.sums[slot] = Value{};
        }
      }
    }
  }

  const ButterflyCall& call_;
  const Plan plan_;
  const bool summing_;
  const int64_t stack_values_;
  int64_t shares_;
  int64_t pitch_;
  int64_t tile_values_;
  int64_t tiles_per_part_;
  bool has_parts_;
  // A share's memory starts with its totals for every stack. These count values from there.
  int64_t part_start_;
  int64_t twiddles_start_;
  int64_t tiles_start_;
  int64_t levels_start_;
  int64_t share_values_;
};

template <class Body>
auto with_job(const ButterflyCall& call, Body body) {
  const bool is_double = static_cast<DType>(call.type) == DType::float64;
  if (call.is_complex) {
    return is_double ? body(Job<Complex<Doubles>>(call)) : body(Job<Complex<Floats>>(call));
  }
  return is_double ? body(Job<Doubles>(call)) : body(Job<Floats>(call));
}

}  // namespace

int64_t butterfly_scratch_bytes(const ButterflyCall& call) {
  return with_job(call, [](const auto& job) {
    return job.scratch_bytes();
  });
}

void butterfly(const ButterflyCall& call, const ButterflyAddresses& addresses) {
  with_job(call, [&](const auto& job) {
    job.run(addresses);
  });
}

}  // namespace tapeless::INSTRUCTION_SET
