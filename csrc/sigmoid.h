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

// The highest power comes first.
template <class Scalar, int terms, class Vector, int count>
ALWAYS_INLINE void evaluate_series(const Scalar (&series)[terms], const Vector (&x)[count],
                                   Vector (&sum)[count]) {
  FOR_EACH(i) {
    sum[i] = broadcast<Vector>(series[0]);
  }
  UNROLLED
  for (int term = 1; term < terms; ++term) {
    FOR_EACH(i) {
      sum[i] = multiply_add(sum[i], x[i], broadcast<Vector>(series[term]));
    }
  }
}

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
  }
  evaluate_series(Constants::kSeries, x, sum);
  FOR_EACH(i) {
    x[i] = sum[i] * bit_cast<Vector>(bits_of(shifted[i]) << Constants::kFractionBits);
  }
}

// How the logits that go with a format are scaled, and then exponentiated.
template <class Format, bool is_half = std::is_base_of_v<HalfFormat, Format>>
struct Logits {
  static constexpr float kScale = 1;

  template <int count>
  static ALWAYS_INLINE void to_odds(typename Format::Vector (&x)[count]) {
    exponentiate(x);
  }
};

#ifdef __AVX512F__
// Half types move so few bytes that arithmetic is their limit. In base two it takes 8 instructions
// for 13, and scaling adds one float32 rounding to the slope and the bias, far below their own.
template <class Format>
struct Logits<Format, true> {
  static constexpr float kScale = Exponential<Floats>::kLog2OfE;
  // A minimax fit of 2^x between zero and one, good to 9.2e-8.
  static constexpr float kSeries[] = {0.0018671396f, 0.00901701f, 0.055799928f,
                                      0.24016444f,   0.6931513f,  1};

  template <int count>
  static ALWAYS_INLINE void to_odds(Floats (&x)[count]) {
    Floats fraction[count];
    Floats sum[count];
    FOR_EACH(i) {
      fraction[i] = _mm512_maskz_reduce_ps(0xffff, x[i], _MM_FROUND_TO_NEG_INF);
    }
    evaluate_series(kSeries, fraction, sum);
    FOR_EACH(i) {
      x[i] = _mm512_maskz_scalef_ps(0xffff, sum[i], x[i]);
    }
  }
};
#endif

template <class Format, int count>
struct Sigmoids {
  using Vector = typename Format::Vector;

  Vector value[count];
  // One minus the value, which as a subtraction would cancel for large logits.
  Vector complement[count];

  // Of time * slope + bias. The slope and the bias come multiplied by `-Logits<Format>::kScale`.
  ALWAYS_INLINE Sigmoids(const Vector (&times)[count], Vector slope, Vector bias) {
    const Vector one = broadcast<Vector>(1);
    Vector odds_against[count];
    FOR_EACH(i) {
      odds_against[i] = multiply_add(times[i], slope, bias);
    }
    Logits<Format>::to_odds(odds_against);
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
