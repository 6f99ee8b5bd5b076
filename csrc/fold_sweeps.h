// The loops over a run of steps: forward, back through a log, and back by inversion.
#pragma once

#include "fold_tile.h"

namespace tapeless::INSTRUCTION_SET {

// A stack with an entry for each step and vector. With a ratio, an entry is the slopes. Without,
// it is short and holds `t` alone if every lane was ordinary. Otherwise `t` takes the place of the
// ratio's slope, and is NaN in the lanes that need the other three.
struct Log {
  Points* top;
  bool* is_short;
};

constexpr int kLongEntry = sizeof(Slopes) / sizeof(Points);

// Left alone, GCC would put this work off until after a branch, and spill its inputs meanwhile.
ALWAYS_INLINE void compute_now([[maybe_unused]] Doubles& x) {
#ifdef __AVX2__
  asm volatile("" : "+v"(x));
#endif
}

ALWAYS_INLINE void compute_now(Points& x) {
  compute_now(x.real);
  compute_now(x.imaginary);
}

// What is read through the result is loaded again, which is cheaper than keeping it in registers.
ALWAYS_INLINE const Points* forgotten(const Points* address) {
  asm("" : "+r"(address));
  return address;
}

template <class Step, int width>
class Sweeps {
 public:
  using Row = Points[width];

  Sweeps(const FoldCall& call, Row* state, Row* gradient, double* ratio_sums)
      : call_(call), state_(state), gradient_(gradient), ratio_sums_(ratio_sums) {
  }

  template <bool logs>
  NOINLINE Log advance(int64_t begin, int64_t end, Log log) const {
    const OrdinaryRange ordinary = ordinary_range();
    const int64_t* const schedule = call_.schedule;
    const double* const ratios = call_.ratios;
    const int64_t vertices = call_.vertices;
    Row* const rows = state_;
    for (int64_t index = begin; index < end; ++index) {
      const Step step(ratios, index);
      const Corner corner(schedule[index], vertices);
      UNROLLED for (int pair = 0; pair < width; pair += 2) {
        const Points* a = rows[corner.a] + pair;
        Points* const b = rows[corner.b] + pair;
        const Points* const c = rows[corner.c] + pair;
        // Both divisions start before either is waited for.
        Terms terms[2];
        Divisor by[2];
        Points turned[2];
        bool is_ordinary[2];
        UNROLLED for (int k = 0; k < 2; ++k) {
          terms[k] = step.terms(a[k], b[k], c[k]);
          compute_now(terms[k].d);
        }
        UNROLLED for (int k = 0; k < 2; ++k) {
          by[k] = Divisor(terms[k].d);
          compute_now(by[k].inverse);
          is_ordinary[k] = ordinary.contains_all(by[k].size);
          turned[k] = by[k].turned(terms[k].q);
          compute_now(turned[k]);
        }
        a = Step::kHasRatio ? a : forgotten(a);
        UNROLLED for (int k = 0; k < 2; ++k) {
          if (__builtin_expect(!is_ordinary[k], false)) {
            log = fold_mixed_lanes<logs>(index, a[k], b[k], c[k], log);
            continue;
          }
          const Points t = scaled(turned[k], by[k].inverse);
          const Points v = a[k] + unfused_product(t, terms[k].e);
          if constexpr (logs && Step::kHasRatio) {
            push(slopes(step, a[k], b[k], c[k], v, by[k]), log);
          } else if constexpr (logs) {
            *log.top++ = t;
            *log.is_short++ = true;
          }
          b[k] = v;
        }
      }
    }
    return log;
  }

  NOINLINE void retreat(int64_t begin, int64_t end, Log log) const {
    const int64_t* const schedule = call_.schedule;
    const int64_t vertices = call_.vertices;
    Row* const rows = gradient_;
    for (int64_t index = end - 1; index >= begin; --index) {
      const Corner corner(schedule[index], vertices);
      Points of_ratio(all(0), all(0));
      UNROLLED for (int k = width - 1; k >= 0; --k) {
        update(rows, corner, k, [&](const Gradients& of) INLINED -> Gradients {
          if (!Step::kHasRatio && __builtin_expect(*--log.is_short, true)) {
            return pull_back_ordinary(*--log.top, of);
          }
          const Points* const entry = log.top -= kLongEntry;
          const Gradients general = pull_back({entry[0], entry[1], entry[2], entry[3]}, of);
          if constexpr (Step::kHasRatio) {
            of_ratio = conjugate_multiply_add(entry[3], of.b, of_ratio);
            return general;
          }
          const Gradients brief = pull_back_ordinary(entry[3], of);
          const auto is_ordinary = entry[3].real == entry[3].real;
          return {where(is_ordinary, brief.a, general.a), where(is_ordinary, brief.b, general.b),
                  where(is_ordinary, brief.c, general.c)};
        });
      }
      add_to_sums(index, of_ratio);
    }
  }

  // From the last state to the first. `least` gets the smallest squared size of a forward d.
  NOINLINE void unfold(Doubles (&least)[width]) const {
    for (Doubles& each : least) {
      each = infinity<Doubles>();
    }
    for (int64_t index = call_.steps - 1; index >= 0; --index) {
      const Step step(call_.ratios, index);
      const Step back = step.inverse();
      const Corner corner(call_.schedule[index], call_.vertices);
      const Points* const a = state_[corner.a];
      Points* const v = state_[corner.b];
      const Points* const c = state_[corner.c];
      // One loop for each wait on a division, so that the other vectors fill it.
      Divisor by[width];
      Points b[width];
      UNROLLED for (int k = 0; k < width; ++k) {
        by[k] = Divisor(back.terms(a[k], v[k], c[k]).d);
      }
      UNROLLED for (int k = 0; k < width; ++k) {
        b[k] = general_fold(back.terms(a[k], v[k], c[k]), a[k], c[k], by[k]);
      }
      UNROLLED for (int k = 0; k < width; ++k) {
        by[k] = Divisor(step.terms(a[k], b[k], c[k]).d);
        least[k] = by[k].size < least[k] ? by[k].size : least[k];
      }
      Points of_ratio(all(0), all(0));
      UNROLLED for (int k = 0; k < width; ++k) {
        const Slopes found = slopes(step, a[k], b[k], c[k], v[k], by[k]);
        v[k] = b[k];
        update(gradient_, corner, k, [&](const Gradients& of) INLINED {
          of_ratio = conjugate_multiply_add(found.ratio, of.b, of_ratio);
          return pull_back(found, of);
        });
      }
      add_to_sums(index, of_ratio);
    }
  }

 private:
  ALWAYS_INLINE OrdinaryRange ordinary_range() const {
    return {all(call_.eps * call_.eps), all(call_.far * call_.far)};
  }

  // The ordinary lanes must get the same bits here as in `advance`.
  template <bool logs>
  NOINLINE Log fold_mixed_lanes(int64_t index, const Points& a, Points& b, const Points& c,
                                Log log) const {
    const OrdinaryRange ordinary = ordinary_range();
    const Step step(call_.ratios, index);
    const Terms terms = step.terms(a, b, c);
    const Doubles size = squared_size(terms.d);
    const auto is_ordinary = ordinary.contains(size);
    const Doubles real = size < ordinary.from ? terms.d.real + call_.eps : terms.d.real;
    Divisor by(Points(real, terms.d.imaginary));
    // A size that overflowed must give NaN, and not a plausible zero.
    by.inverse += size - size;
    const Points t = terms.q / by;
    const Points v =
        where(is_ordinary, a + unfused_product(t, terms.e), general_fold(terms, a, c, by));
    if constexpr (logs) {
      Slopes found = slopes(step, a, b, c, v, by);
      if constexpr (!Step::kHasRatio) {
        found.ratio = Points(is_ordinary ? t.real : not_a_number<Doubles>(), t.imaginary);
        *log.is_short++ = false;
      }
      push(found, log);
    }
    b = v;
    return log;
  }

  static ALWAYS_INLINE void push(const Slopes& slopes, Log& log) {
    log.top[0] = slopes.a;
    log.top[1] = slopes.b;
    log.top[2] = slopes.c;
    log.top[3] = slopes.ratio;
    log.top += kLongEntry;
  }

  template <class Change>
  static ALWAYS_INLINE void update(Row* rows, const Corner& corner, int k, Change change) {
    const Gradients found =
        change(Gradients{rows[corner.a][k], in_register(rows[corner.b][k]), rows[corner.c][k]});
    rows[corner.a][k] = found.a;
    rows[corner.b][k] = found.b;
    rows[corner.c][k] = found.c;
  }

  ALWAYS_INLINE void add_to_sums(int64_t index, Points of_ratio) const {
    if (Step::kHasRatio && ratio_sums_) {
      double real = 0;
      double imaginary = 0;
      UNROLLED for (int lane = 0; lane < kPerVector; ++lane) {
        real += of_ratio.real[lane];
        imaginary += of_ratio.imaginary[lane];
      }
      ratio_sums_[2 * index] += real;
      ratio_sums_[2 * index + 1] += imaginary;
    }
  }

  const FoldCall& call_;
  Row* const state_;
  Row* const gradient_;
  double* const ratio_sums_;
};

}  // namespace tapeless::INSTRUCTION_SET
