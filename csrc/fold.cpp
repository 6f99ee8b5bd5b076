// A whole schedule of polygon folds in one call, in float64.
//
// Each lane of a vector holds one polygon, so no polygon can affect another. A tile is `width`
// vectors of them, and stays in its thread's scratch from the first step to the last.
//
// `replay` cuts the schedule into segments and keeps the state at the start of each. From the last
// to the first, it runs a segment forward into a log, and takes the gradient back through that.
// `unfold` inverts the steps instead, and checks where it ends.
#include <algorithm>

#include "fold_sweeps.h"
#include "parallel.h"

namespace tapeless::INSTRUCTION_SET {
namespace {

constexpr int kNarrow = 2;
constexpr int kWide = 4;
// A log longer than the least spares steps a second replay. All threads together get this much.
constexpr int64_t kLogBytes = 768 << 10;

// A thread's scratch is the state, its gradient, the kept states, the log and the log's flags.
struct Plan {
  int width;
  int64_t tiles;
  int threads;
  int64_t segment = 0;
  int64_t log_start;
  int64_t flags_start;
  int64_t points_per_thread;

  explicit Plan(const FoldCall& call) {
    const bool replays = call.mode == FoldMode::replay;
    const int64_t entries = kLogBytes / (call.threads * sizeof(Slopes));
    const bool fills_wide_tiles = call.polygons > call.threads * kNarrow * kPerVector;
    width = fills_wide_tiles && (!replays || kWide * call.steps <= entries) ? kWide : kNarrow;
    tiles = divide_up(call.polygons, width * kPerVector);
    threads = std::max<int64_t>(1, std::min<int64_t>(call.threads, tiles));
    int64_t states = call.mode == FoldMode::forward ? 1 : 2;
    if (replays) {
      const int64_t least = __builtin_sqrt(1.0 * call.steps * call.vertices / kLongEntry);
      segment = std::max<int64_t>(
          1, std::min<int64_t>(call.steps, std::max<int64_t>(least, entries / width)));
      // The first segment starts from the input, and the last runs at once.
      states += std::max<int64_t>(0, divide_up(call.steps, segment) - 2);
    } else if (call.mode == FoldMode::unfold) {
      // For the input, to compare with.
      states += 1;
    }
    log_start = width * states * call.vertices;
    flags_start = log_start + width * segment * kLongEntry;
    points_per_thread = flags_start + divide_up(width * segment, sizeof(Points));
  }
};

template <class Step, int width>
class Worker {
 public:
  Worker(const FoldCall& call, const Plan& plan, Points* scratch, double* ratio_sums)
      : call_(call),
        plan_(plan),
        scratch_(scratch),
        sweeps_(call, rows(kState), rows(kGradient), ratio_sums) {
  }

  void run(int64_t index) const {
    const int64_t first = index * Tile<width>::kPolygons;
    const int count = std::min<int64_t>(Tile<width>::kPolygons, call_.polygons - first);
    const Tile<width> tile{call_.vertices, first, count};
    if (call_.mode == FoldMode::forward) {
      forward(tile);
      return;
    }
    const bool* const is_wanted = call_.mode == FoldMode::replay ? call_.is_lost : nullptr;
    if (is_wanted && !call_.ratio_sums && !std::memchr(is_wanted + first, true, count)) {
      return;
    }
    // A spare lane must add nothing to the ratios' gradient.
    tile.read(call_.output, rows(kGradient), 0);
    if (call_.mode == FoldMode::replay) {
      replay(tile);
    } else {
      unfold(tile);
    }
    tile.write(rows(kGradient), call_.input_gradient, is_wanted);
  }

 private:
  using Row = Points[width];
  enum { kState, kGradient, kKept };

  Row* rows(int64_t array) const {
    return reinterpret_cast<Row*>(scratch_) + array * call_.vertices;
  }

  void forward(const Tile<width>& tile) const {
    tile.read(call_.input, rows(kState));
    sweeps_.template advance<false>(0, call_.steps, {});
    tile.write(rows(kState), call_.output);
    if (call_.end.data) {
      tile.write(rows(kState), call_.end);
    }
  }

  void replay(const Tile<width>& tile) const {
    const Log empty{scratch_ + plan_.log_start,
                    reinterpret_cast<bool*>(scratch_ + plan_.flags_start)};
    const int64_t last = divide_up(call_.steps, plan_.segment) - 1;
    // The first segment is the short one, as the last is the only one that is not run twice.
    const auto start = [&](int64_t segment) {
      return std::max<int64_t>(0, call_.steps - (last + 1 - segment) * plan_.segment);
    };
    tile.read(call_.input, rows(kState));
    for (int64_t segment = 0; segment < last; ++segment) {
      if (segment) {
        tile.copy(rows(kState), rows(kKept + segment - 1));
      }
      sweeps_.template advance<false>(start(segment), start(segment + 1), {});
    }
    for (int64_t segment = last; segment >= 0; --segment) {
      if (segment < last && segment) {
        tile.copy(rows(kKept + segment - 1), rows(kState));
      } else if (segment < last) {
        tile.read(call_.input, rows(kState));
      }
      const Log full = sweeps_.template advance<true>(start(segment), start(segment + 1), empty);
      sweeps_.retreat(start(segment), start(segment + 1), full);
    }
  }

  void unfold(const Tile<width>& tile) const {
    Doubles least[width];
    tile.read(call_.end, rows(kState));
    sweeps_.unfold(least);
    tile.read(call_.input, rows(kKept));
    const double share = call_.tolerance * call_.tolerance;
    for (int k = 0; k * kPerVector < tile.count; ++k) {
      auto has_arrived = least[k] >= call_.eps * call_.eps;
      for (int64_t vertex = 0; vertex < call_.vertices; ++vertex) {
        const auto distance = [&](int64_t to) {
          return squared_size(rows(kState)[vertex][k] - rows(kKept)[to][k]);
        };
        const Corner corner(vertex, call_.vertices);
        const Doubles miss = distance(vertex);
        has_arrived &= (miss < share * distance(corner.a)) & (miss < share * distance(corner.c));
      }
      for (int lane = 0; lane < std::min<int64_t>(kPerVector, tile.count - k * kPerVector);
           ++lane) {
        call_.is_lost[tile.first + k * kPerVector + lane] = !has_arrived[lane];
      }
    }
  }

  const FoldCall& call_;
  const Plan& plan_;
  Points* const scratch_;
  const Sweeps<Step, width> sweeps_;
};

template <class Step, int width>
void run(const FoldCall& call, const Plan& plan, Points* scratch) {
  parallel_for(plan.threads, [&](int64_t thread) {
    double* const sums = call.ratio_sums ? call.ratio_sums + thread * 2 * call.steps : nullptr;
    const Worker<Step, width> worker(call, plan, scratch + thread * plan.points_per_thread, sums);
    const int64_t end = plan.tiles * (thread + 1) / plan.threads;
    for (int64_t index = plan.tiles * thread / plan.threads; index < end; ++index) {
      worker.run(index);
    }
  });
}

}  // namespace

int64_t fold_scratch_bytes(const FoldCall& call) {
  const Plan plan(call);
  return plan.tiles ? plan.threads * plan.points_per_thread * sizeof(Points) : 0;
}

// The scratch must be aligned to 64 bytes.
void fold(const FoldCall& call, void* scratch) {
  const Plan plan(call);
  const bool is_wide = plan.width == kWide;
  const auto chosen = call.ratios ? (is_wide ? run<RatioStep, kWide> : run<RatioStep, kNarrow>)
                                  : (is_wide ? run<PlainStep, kWide> : run<PlainStep, kNarrow>);
  chosen(call, plan, static_cast<Points*>(scratch));
}

}  // namespace tapeless::INSTRUCTION_SET
