// Vectors of the widest registers that this build has, and the four storage formats.
// Everything is in the instruction set's own namespace, so the linker cannot swap a function
// for its twin from a build that the processor does not support.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 32")

namespace tapeless::INSTRUCTION_SET {

#if defined(VECTOR_BYTES)
constexpr int kVectorBytes = VECTOR_BYTES;
#elif defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#if defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = kVectorBytes == 64 ? 32 : 16;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using LongWords = uint64_t __attribute__((vector_size(kVectorBytes)));
using HalfWords = uint16_t __attribute__((vector_size(kVectorBytes / 2)));

ALWAYS_INLINE int64_t divide_up(int64_t size, int64_t part) {
  return (size + part - 1) / part;
}

// Calls `body` with 0, 1, ..., count - 1 as constants.
template <class Body, int... index>
ALWAYS_INLINE void for_constants(std::integer_sequence<int, index...>, [[maybe_unused]] Body body) {
  (body(std::integral_constant<int, index>{}), ...);
}

template <int count, class Body>
ALWAYS_INLINE void for_constants(Body body) {
  for_constants(std::make_integer_sequence<int, count>{}, body);
}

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

template <class Vector>
ALWAYS_INLINE Vector broadcast(std::decay_t<decltype(Vector{}[0])> x) {
  // Subtracting zero changes no number, so it compiles to nothing; adding it would change -0.
  return x - Vector{};
}

// A NaN stays one.
template <class Vector>
ALWAYS_INLINE Vector clamp(Vector x, Vector lowest, Vector highest) {
  x = lowest > x ? lowest : x;
  return highest < x ? highest : x;
}

// GCC would compare and blend. These instructions return their second operand if either is NaN.
#if defined(__AVX512F__)
ALWAYS_INLINE Floats clamp(Floats x, Floats lowest, Floats highest) {
  return _mm512_maskz_min_ps(0xffff, highest, _mm512_maskz_max_ps(0xffff, lowest, x));
}
#elif defined(__AVX2__)
ALWAYS_INLINE Floats clamp(Floats x, Floats lowest, Floats highest) {
  return _mm256_min_ps(highest, _mm256_max_ps(lowest, x));
}
#endif

// The largest power of two that is at most |x|; zero for subnormal numbers.
template <class Vector>
ALWAYS_INLINE Vector binade(Vector x) {
  return bit_cast<Vector>(bits_of(x) & bits_of(infinity<Vector>()));
}

// `multiply_add` is c + a * b and `multiply_subtract` is c - a * b, fused where the processor can.
// The compiler is not left to fuse, as it might round one row of a batch unlike the next.
#define DEFINE_FUSED(Vector, add, subtract)                              \
  ALWAYS_INLINE Vector multiply_add(Vector a, Vector b, Vector c) {      \
    return add;                                                          \
  }                                                                      \
  ALWAYS_INLINE Vector multiply_subtract(Vector a, Vector b, Vector c) { \
    return subtract;                                                     \
  }

#if defined(__AVX512F__)
DEFINE_FUSED(Floats, _mm512_fmadd_ps(a, b, c), _mm512_fnmadd_ps(a, b, c))
DEFINE_FUSED(Doubles, _mm512_fmadd_pd(a, b, c), _mm512_fnmadd_pd(a, b, c))
#elif defined(__AVX2__)
DEFINE_FUSED(Floats, _mm256_fmadd_ps(a, b, c), _mm256_fnmadd_ps(a, b, c))
DEFINE_FUSED(Doubles, _mm256_fmadd_pd(a, b, c), _mm256_fnmadd_pd(a, b, c))
#elif defined(__aarch64__)
DEFINE_FUSED(Floats, vfmaq_f32(c, a, b), vfmsq_f32(c, a, b))
DEFINE_FUSED(Doubles, vfmaq_f64(c, a, b), vfmsq_f64(c, a, b))
#else
DEFINE_FUSED(Floats, c + a * b, c - a * b)
DEFINE_FUSED(Doubles, c + a * b, c - a * b)
#endif

template <class Pattern, class Vector, int... lane>
ALWAYS_INLINE Vector shuffle_lanes(Vector a, Vector b, std::integer_sequence<int, lane...>) {
  constexpr int lanes = sizeof...(lane);
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(lane, lanes)...);
#else
  return __builtin_shuffle(a, b, decltype(bits_of(a)){Pattern::source(lane, lanes)...});
#endif
}

// Lane i of the result is lane `Pattern::source(i, lanes)` of `a` followed by `b`.
template <class Pattern, class Vector>
ALWAYS_INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle_lanes<Pattern>(a, b, std::make_integer_sequence<int, sizeof(a) / sizeof(a[0])>{});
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

  // The result is in each word's upper half.
  static ALWAYS_INLINE Words round_bits(Floats x) {
    const Words bits = bits_of(x);
    const Words nearest_even = bits + 0x7fffu + ((bits >> 16) & 1u);
    return x == x ? nearest_even : bits | 0x00400000u;
  }

  // GCC's own conversions take more instructions than these.
#if defined(__AVX512F__)
  static ALWAYS_INLINE Floats widen(HalfWords x) {
    const __m512i words = _mm512_maskz_cvtepu16_epi32(0xffff, bit_cast<__m256i>(x));
    return bit_cast<Floats>(bit_cast<Words>(words) << 16);
  }
  static ALWAYS_INLINE HalfWords narrow(Floats x) {
    const __m512i words = bit_cast<__m512i>(round_bits(x) >> 16);
    return bit_cast<HalfWords>(_mm512_maskz_cvtepi32_epi16(0xffff, words));
  }
#elif defined(__AVX2__)
  static ALWAYS_INLINE Floats widen(HalfWords x) {
    return bit_cast<Floats>(bit_cast<Words>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(x))) << 16);
  }
  static ALWAYS_INLINE HalfWords narrow(Floats x) {
    const __m256i words = bit_cast<__m256i>(round_bits(x) >> 16);
    const __m128i upper = _mm256_extracti128_si256(words, 1);
    return bit_cast<HalfWords>(_mm_packus_epi32(_mm256_castsi256_si128(words), upper));
  }
#else
  static ALWAYS_INLINE Floats widen(HalfWords x) {
    return bit_cast<Floats>(__builtin_convertvector(x, Words) << 16);
  }
  static ALWAYS_INLINE HalfWords narrow(Floats x) {
    return __builtin_convertvector(round_bits(x) >> 16, HalfWords);
  }
#endif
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

// Writes an aligned vector past the cache, without first fetching its line. The thread must call
// `finish_streaming` before another reads it.
template <class Vector>
ALWAYS_INLINE void store_streaming(void* target, Vector x) {
#if defined(__AVX512F__)
  _mm512_stream_si512(static_cast<__m512i*>(target), bit_cast<__m512i>(x));
#elif defined(__AVX2__)
  _mm256_stream_si256(static_cast<__m256i*>(target), bit_cast<__m256i>(x));
#else
  *static_cast<Vector*>(target) = x;
#endif
}

ALWAYS_INLINE void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

}  // namespace tapeless::INSTRUCTION_SET
