// The logistic function, with small relative error in both of its tails.
#pragma once

#include "simd.h"

namespace tapeless::INSTRUCTION_SET {

template <class Vector>
struct Exponential;

template <>
struct Exponential<Floats> {
  static constexpr int kFractionBits = 23;
  static constexpr float kRounder = 0x1.8p23f + 127;
  static constexpr float kLowest = -88;
  static constexpr float kHighest = 89;
  static constexpr float kLog2OfE = 0x1.715476p0f;
  static constexpr float kLog2High = 0x1.62e4p-1f;
  static constexpr float kLog2Low = 0x1.7f7d1cp-20f;
  // A minimax fit within log(2) / 2 of zero, good to 9.4e-8.
  static constexpr float kSeries[] = {0.008290293f, 0.04189812f, 0.16667637f,
                                      0.49999148f,  0.9999997f,  1};
};

template <>
struct Exponential<Doubles> {
  static constexpr int kFractionBits = 52;
  static constexpr double kRounder = 0x1.8p52 + 1023;
  static constexpr double kLowest = -709;
  static constexpr double kHighest = 710;
  static constexpr double kLog2OfE = 0x1.71547652b82fep0;
  static constexpr double kLog2High = 0x1.62e42feep-1;
  static constexpr double kLog2Low = 0x1.a39ef35793c76p-33;
  static constexpr double kSeries[] = {1. / 6227020800,
                                       1. / 479001600,
                                       1. / 39916800,
                                       1. / 3628800,
                                       1. / 362880,
                                       1. / 40320,
                                       1. / 5040,
                                       1. / 720,
                                       1. / 120,
                                       1. / 24,
                                       1. / 6,
                                       1. / 2,
                                       1,
                                       1};
};

// One vector's steps are a long chain, which the processor cannot look far enough past to start on
// the next. So the functions below take several vectors through each step in turn.
#define FOR_EACH(index) UNROLLED for (unsigned index = 0; index < count; ++index)

// exp(x) is 2^n exp(r), where n is x / log(2) rounded. Adding `kRounder` rounds it and leaves the
// exponent field of 2^n in the lowest bits. At the two limits that field spells zero and infinity.
template <class Vector, int count>
ALWAYS_INLINE void exponentiate(Vector (&x)[count]) {
  using Constants = Exponential<Vector>;
  const auto constant = broadcast<Vector>;
  Vector shifted[count];
  Vector sum[count];
  FOR_EACH(i) {
    x[i] = clamp(x[i], constant(Constants::kLowest), constant(Constants::kHighest));
    shifted[i] = multiply_add(x[i], constant(Constants::kLog2OfE), constant(Constants::kRounder));
  }
  FOR_EACH(i) {
    const Vector n = shifted[i] - Constants::kRounder;
    x[i] = multiply_subtract(n, constant(Constants::kLog2High), x[i]);
    x[i] = multiply_subtract(n, constant(Constants::kLog2Low), x[i]);
    sum[i] = constant(Constants::kSeries[0]);
  }
  UNROLLED
  for (unsigned term = 1; term < sizeof(Constants::kSeries) / sizeof(x[0][0]); ++term) {
    FOR_EACH(i) {
      sum[i] = multiply_add(sum[i], x[i], constant(Constants::kSeries[term]));
    }
  }
  FOR_EACH(i) {
    x[i] = sum[i] * bit_cast<Vector>(bits_of(shifted[i]) << Constants::kFractionBits);
  }
}

template <class Vector, int count>
struct Sigmoids {
  Vector value[count];
  // One minus the value, which as a subtraction would cancel for large logits.
  Vector complement[count];

  // The logits are time * slope + bias.
  ALWAYS_INLINE Sigmoids(const Vector (&times)[count], Vector negated_slope, Vector negated_bias) {
    const Vector one = broadcast<Vector>(1);
    Vector odds_against[count];
    FOR_EACH(i) {
      odds_against[i] = multiply_add(times[i], negated_slope, negated_bias);
    }
    exponentiate(odds_against);
    FOR_EACH(i) {
      value[i] = one / (one + odds_against[i]);
    }
    FOR_EACH(i) {
      complement[i] = value[i] == 0 ? one : odds_against[i] * value[i];
    }
  }
};

#undef FOR_EACH

}  // namespace tapeless::INSTRUCTION_SET
