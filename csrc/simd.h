// Vectors of the widest registers that this build has, and the four storage formats.
// Everything is in the instruction set's own namespace, so the linker cannot swap a function
// for its twin from a build that the processor does not support.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))

namespace tapeless::INSTRUCTION_SET {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using LongWords = uint64_t __attribute__((vector_size(kVectorBytes)));
using HalfWords = uint16_t __attribute__((vector_size(kVectorBytes / 2)));

template <class To, class From>
ALWAYS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

ALWAYS_INLINE Words bits_of(Floats x) {
  return bit_cast<Words>(x);
}

ALWAYS_INLINE LongWords bits_of(Doubles x) {
  return bit_cast<LongWords>(x);
}

template <class Vector>
ALWAYS_INLINE Vector absolute(Vector x) {
  return bit_cast<Vector>(bits_of(x) & ~bits_of(-Vector{}));
}

// `magnitude` must not be negative.
template <class Vector>
ALWAYS_INLINE Vector with_sign_of(Vector magnitude, Vector sign) {
  return bit_cast<Vector>(bits_of(magnitude) | (bits_of(sign) & bits_of(-Vector{})));
}

template <class Vector>
ALWAYS_INLINE Vector infinity() {
  return Vector{} + __builtin_inff();
}

template <class Vector>
ALWAYS_INLINE Vector not_a_number() {
  return Vector{} + __builtin_nanf("");
}

// The largest power of two that is at most |x|; zero for subnormal numbers.
template <class Vector>
ALWAYS_INLINE Vector binade(Vector x) {
  return bit_cast<Vector>(bits_of(x) & bits_of(infinity<Vector>()));
}

// A format names its element in memory, the vector that it computes in and its significand's
// width. `widen` and `narrow` convert between a vector's worth of elements and that vector.
template <class Scalar, class Lanes, int digits>
struct FullFormat {
  using Element = Scalar;
  using Packed = Lanes;
  using Vector = Lanes;
  using Compute = FullFormat;
  static constexpr int kDigits = digits;

  static ALWAYS_INLINE Vector widen(Packed x) {
    return x;
  }
  static ALWAYS_INLINE Packed narrow(Vector x) {
    return x;
  }
};

using Float32 = FullFormat<float, Floats, 24>;
using Float64 = FullFormat<double, Doubles, 53>;

struct HalfFormat {
  using Element = uint16_t;
  using Packed = HalfWords;
  using Vector = Floats;
  using Compute = Float32;
};

struct BFloat16 : HalfFormat {
  static constexpr int kDigits = 8;

  static ALWAYS_INLINE Floats widen(HalfWords x) {
    return bit_cast<Floats>(__builtin_convertvector(x, Words) << 16);
  }
  // The result is in each word's upper half.
  static ALWAYS_INLINE Words round_bits(Floats x) {
    const Words bits = bits_of(x);
    const Words nearest_even = bits + 0x7fffu + ((bits >> 16) & 1u);
    return x == x ? nearest_even : bits | 0x00400000u;
  }
  static ALWAYS_INLINE HalfWords narrow(Floats x) {
    return __builtin_convertvector(round_bits(x) >> 16, HalfWords);
  }
};

struct Float16 : HalfFormat {
  static constexpr int kDigits = 11;

#if defined(__AVX512F__)
  static ALWAYS_INLINE Floats widen(HalfWords x) {
    return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(x));
  }
  static ALWAYS_INLINE HalfWords narrow(Floats x) {
    return bit_cast<HalfWords>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__AVX2__)
  static ALWAYS_INLINE Floats widen(HalfWords x) {
    return _mm256_cvtph_ps(bit_cast<__m128i>(x));
  }
  static ALWAYS_INLINE HalfWords narrow(Floats x) {
    return bit_cast<HalfWords>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
#else
  static constexpr uint32_t kExponentShift = (127u - 15u) << 23;

  // Subnormal halves are multiples of 2^-24, the spacing of the floats just above one half.
  static ALWAYS_INLINE Floats widen(HalfWords x) {
    const Words bits = __builtin_convertvector(x, Words);
    const Words magnitude = bits & 0x7fffu;
    const Words subnormal = bits_of(bit_cast<Floats>(magnitude | 0x3f000000u) - 0.5f);
    const Words normal = (magnitude << 13) + kExponentShift;
    const Words finite = magnitude < 0x0400u ? subnormal : normal;
    const Words result = magnitude < 0x7c00u ? finite : normal | 0x7f800000u;
    return bit_cast<Floats>(result | ((bits & 0x8000u) << 16));
  }
  static ALWAYS_INLINE HalfWords narrow(Floats x) {
    const Floats magnitude = absolute(x);
    const Words bits = bits_of(magnitude);
    const Words subnormal = bits_of(magnitude + 0.5f) & 0x7ffu;
    const Words normal = (bits - kExponentShift + 0x0fffu + ((bits >> 13) & 1u)) >> 13;
    const Words finite = magnitude < 0x1p-14f ? subnormal : normal;
    const Words special = x == x ? Words{} + 0x7c00u : Words{} + 0x7e00u;
    const Words result = magnitude < 65536.0f ? finite : special;
    return __builtin_convertvector(result | ((bits_of(x) >> 16) & 0x8000u), HalfWords);
  }
#endif
};

template <class Format>
constexpr int kLanes = sizeof(typename Format::Packed) / sizeof(typename Format::Element);

// The nearest value that the format can hold.
template <class Format>
ALWAYS_INLINE typename Format::Vector round_to(typename Format::Vector x) {
  return Format::widen(Format::narrow(x));
}

template <>
ALWAYS_INLINE Floats round_to<BFloat16>(Floats x) {
  return bit_cast<Floats>(BFloat16::round_bits(x) & 0xffff0000u);
}

// Lanes past `count` are zero.
template <class Format>
ALWAYS_INLINE typename Format::Vector load(const void* array, int64_t index, int count) {
  const auto* source = static_cast<const typename Format::Element*>(array) + index;
  typename Format::Packed packed{};
  std::memcpy(&packed, source, count * sizeof(*source));
  return Format::widen(packed);
}

template <class Format>
ALWAYS_INLINE void store(void* array, int64_t index, int count, typename Format::Vector x) {
  auto* target = static_cast<typename Format::Element*>(array) + index;
  const typename Format::Packed packed = Format::narrow(x);
  std::memcpy(target, &packed, count * sizeof(*target));
}

}  // namespace tapeless::INSTRUCTION_SET
