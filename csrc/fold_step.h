// One fold of a vector of polygons, and its derivatives. The names are ops/fold/reference.py's.
//
// Forward must round exactly as the reference does, or a polygon near a collapse would take
// another path on each back end. So it fuses a product only where that product is exact.
#pragma once

#include "numbers.h"

namespace tapeless::INSTRUCTION_SET {

using Points = Complex<Doubles>;
constexpr int kPerVector = kLanes<Float64>;

ALWAYS_INLINE Doubles all(double x) {
  return broadcast<Doubles>(x);
}

ALWAYS_INLINE Points operator-(Points a, Points b) {
  return {a.real - b.real, a.imaginary - b.imaginary};
}

ALWAYS_INLINE Points scaled(Points a, Doubles factor) {
  return {a.real * factor, a.imaginary * factor};
}

ALWAYS_INLINE Points unfused_product(Points a, Points b) {
  return {a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
}

ALWAYS_INLINE Doubles squared_size(Points a) {
  return a.real * a.real + a.imaginary * a.imaginary;
}

template <class Mask>
ALWAYS_INLINE Points where(Mask mask, Points yes, Points no) {
  return {mask ? yes.real : no.real, mask ? yes.imaginary : no.imaginary};
}

// The squared sizes of d for which a fold is ordinary.
struct OrdinaryRange {
  Doubles from;
  Doubles to;

  ALWAYS_INLINE auto contains(Doubles size) const {
    return (size >= from) & (size < to);
  }
  ALWAYS_INLINE bool contains_all(Doubles size) const {
#if defined(__AVX512F__)
    const __mmask8 is_unguarded = _mm512_cmp_pd_mask(size, from, _CMP_GE_OQ);
    return _mm512_mask_cmp_pd_mask(is_unguarded, size, to, _CMP_LT_OQ) == 0xff;
#elif defined(__AVX2__)
    return _mm256_movemask_pd(bit_cast<Doubles>(contains(size))) == 0xf;
#else
    const auto is_inside = contains(size);
    int64_t are_all_inside = -1;
    UNROLLED for (int lane = 0; lane < kPerVector; ++lane) {
      are_all_inside &= is_inside[lane];
    }
    return are_all_inside;
#endif
  }
};

struct Divisor {
  Points d;
  Doubles size;
  Doubles inverse;

  Divisor() = default;
  ALWAYS_INLINE explicit Divisor(Points d) : d(d), size(squared_size(d)), inverse(1 / size) {
  }
  // a * conj(d)
  ALWAYS_INLINE Points turned(Points a) const {
    return {a.real * d.real + a.imaginary * d.imaginary,
            a.imaginary * d.real - a.real * d.imaginary};
  }
};

ALWAYS_INLINE Points operator/(Points a, const Divisor& by) {
  return scaled(by.turned(a), by.inverse);
}

struct Terms {
  Points p;
  Points q;
  Points e;
  Points d;
};

struct PlainStep {
  static constexpr bool kHasRatio = false;

  PlainStep(const double*, int64_t) {
  }
  ALWAYS_INLINE PlainStep inverse() const {
    return *this;
  }
  ALWAYS_INLINE Terms terms(Points a, Points b, Points c) const {
    a = in_register(a);
    const Points e = a - c;
    const Points q = a - b;
    const Points d(multiply_subtract(q.real, all(2), e.real),
                   multiply_subtract(q.imaginary, all(2), e.imaginary));
    return {b - c, q, e, d};
  }
  ALWAYS_INLINE Points times_ratio(Points z) const {
    return {-z.real, -z.imaginary};
  }
};

struct RatioStep {
  static constexpr bool kHasRatio = true;
  double parts[2];

  ALWAYS_INLINE RatioStep(const double* ratios, int64_t step)
      : parts{ratios[2 * step], ratios[2 * step + 1]} {
  }
  ALWAYS_INLINE RatioStep inverse() const {
    const double scale = 1 / (parts[0] * parts[0] + parts[1] * parts[1]);
    const double reciprocal[] = {parts[0] * scale, -parts[1] * scale};
    return {reciprocal, 0};
  }
  ALWAYS_INLINE Terms terms(Points a, Points b, Points c) const {
    const Points p = b - c;
    const Points q = unfused_product(Points(all(parts[0]), all(parts[1])), b - a);
    return {p, q, a - c, p - q};
  }
  ALWAYS_INLINE Points times_ratio(Points z) const {
    return Points(all(parts[0]), all(parts[1])) * z;
  }
};

// v, in the form that holds for any divisor.
ALWAYS_INLINE Points general_fold(const Terms& terms, Points a, Points c, const Divisor& by) {
  return unfused_product(terms.p / by, a) - unfused_product(terms.q / by, c);
}

// The derivatives of v.
struct Slopes {
  Points a;
  Points b;
  Points c;
  Points ratio;
};

// These forms hold whether or not the guard fired.
template <class Step>
ALWAYS_INLINE Slopes slopes(const Step& step, Points a, Points b, Points c, Points v,
                            const Divisor& by) {
  const Terms terms = step.terms(a, b, c);
  const Points conjugate_w = scaled(by.d, by.inverse);
  const Points from_a = v - a;
  const Points from_c = v - c;
  const Points turned = step.times_ratio(from_c);
  return {conjugate_multiply(conjugate_w, terms.p - turned),
          conjugate_multiply(conjugate_w, turned - from_a),
          conjugate_multiply(conjugate_w, from_a - terms.q),
          conjugate_multiply(conjugate_w, b - a) * from_c};
}

// The gradients of a vertex and its neighbours.
struct Gradients {
  Points a;
  Points b;
  Points c;
};

// From the gradients after a step to those before it.
ALWAYS_INLINE Gradients pull_back(const Slopes& slopes, const Gradients& of) {
  return {conjugate_multiply_add(slopes.a, of.b, of.a), conjugate_multiply(slopes.b, of.b),
          conjugate_multiply_add(slopes.c, of.b, of.c)};
}

// The same for an ordinary plain fold. With u = 1 + 2t, its slopes are (u + 1)^2 / 2, -u^2 and
// (u - 1)^2 / 2. These are wrong where the guard fires.
ALWAYS_INLINE Gradients pull_back_ordinary(Points t, const Gradients& of) {
  const Points minus_u(-1 - (t.real + t.real), t.imaginary * -2);
  const Points once = conjugate_multiply(minus_u, of.b);
  const Points of_b(multiply_subtract(minus_u.imaginary, once.imaginary, -minus_u.real * once.real),
                    multiply_subtract(minus_u.real, once.imaginary, minus_u.imaginary * once.real));
  const Points shared = of.b - of_b;
  const auto plus_half_shared = [&](Points z) INLINED {
    return Points(multiply_add(shared.real, all(0.5), z.real),
                  multiply_add(shared.imaginary, all(0.5), z.imaginary));
  };
  return {plus_half_shared(of.a - once), of_b, plus_half_shared(of.c + once)};
}

}  // namespace tapeless::INSTRUCTION_SET
