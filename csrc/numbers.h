// A value is a vector of real numbers, or of complex numbers held as two planes. The functions
// here take either, so that one kernel serves both.
#pragma once

#include <type_traits>

#include "simd.h"

namespace tapeless::INSTRUCTION_SET {

template <class Vector>
struct Complex {
  Vector real;
  Vector imaginary;

  Complex() = default;
  ALWAYS_INLINE Complex(Vector real, Vector imaginary) : real(real), imaginary(imaginary) {
  }
  // GCC makes a default copy 16 bytes at a time, and the wider load that follows then stalls.
  ALWAYS_INLINE Complex(const Complex& other) : real(other.real), imaginary(other.imaginary) {
  }
  ALWAYS_INLINE Complex& operator=(const Complex& other) {
    real = other.real;
    imaginary = other.imaginary;
    return *this;
  }
};

template <class Value>
struct Numbers {
  using Format = std::conditional_t<std::is_same_v<Value, Doubles>, Float64, Float32>;
  using Scalar = typename Format::Element;
  static constexpr int kParts = 1;
  static constexpr int kCount = kLanes<Format>;
  static constexpr int kLaneBits = __builtin_ctz(kCount);
};

template <class Vector>
struct Numbers<Complex<Vector>> : Numbers<Vector> {
  static constexpr int kParts = 2;
};

template <class Vector>
ALWAYS_INLINE Complex<Vector> operator+(Complex<Vector> a, Complex<Vector> b) {
  return {a.real + b.real, a.imaginary + b.imaginary};
}

template <class Vector>
ALWAYS_INLINE Complex<Vector> operator*(Complex<Vector> a, Complex<Vector> b) {
  return {multiply_subtract(a.imaginary, b.imaginary, a.real * b.real),
          multiply_add(a.imaginary, b.real, a.real * b.imaginary)};
}

template <class Vector>
ALWAYS_INLINE Complex<Vector> multiply_add(Complex<Vector> a, Complex<Vector> b,
                                           Complex<Vector> c) {
  return {multiply_subtract(a.imaginary, b.imaginary, multiply_add(a.real, b.real, c.real)),
          multiply_add(a.imaginary, b.real, multiply_add(a.real, b.imaginary, c.imaginary))};
}

// conj(a) * b
template <class Vector>
ALWAYS_INLINE Vector conjugate_multiply(Vector a, Vector b) {
  return a * b;
}

template <class Vector>
ALWAYS_INLINE Complex<Vector> conjugate_multiply(Complex<Vector> a, Complex<Vector> b) {
  return {multiply_add(a.imaginary, b.imaginary, a.real * b.real),
          multiply_subtract(a.imaginary, b.real, a.real * b.imaginary)};
}

// conj(a) * b + c
template <class Vector>
ALWAYS_INLINE Vector conjugate_multiply_add(Vector a, Vector b, Vector c) {
  return multiply_add(a, b, c);
}

template <class Vector>
ALWAYS_INLINE Complex<Vector> conjugate_multiply_add(Complex<Vector> a, Complex<Vector> b,
                                                     Complex<Vector> c) {
  return {multiply_add(a.imaginary, b.imaginary, multiply_add(a.real, b.real, c.real)),
          multiply_subtract(a.imaginary, b.real, multiply_add(a.real, b.imaginary, c.imaginary))};
}

template <class Pattern, class Vector>
ALWAYS_INLINE Complex<Vector> shuffle(Complex<Vector> a, Complex<Vector> b) {
  return {shuffle<Pattern>(a.real, b.real), shuffle<Pattern>(a.imaginary, b.imaginary)};
}

template <class Value>
ALWAYS_INLINE void clear(Value* values, int64_t count) {
  std::memset(static_cast<void*>(values), 0, count * sizeof(Value));
}

// Loads a value once. Left alone, GCC loads it again for each use, and loads become the limit.
template <class Vector>
ALWAYS_INLINE Vector in_register(Vector x) {
#if defined(__AVX2__) && !defined(__clang__)
  asm("" : "+v"(x));
#endif
  return x;
}

template <class Vector>
ALWAYS_INLINE Complex<Vector> in_register(Complex<Vector> x) {
  return {in_register(x.real), in_register(x.imaginary)};
}

// The even lanes of two values, or the odd ones.
template <int parity>
struct Alternate {
  static constexpr unsigned source(int lane, int) {
    return 2 * lane + parity;
  }
};

// The first or the second half of what `Alternate` took apart.
template <int half>
struct Interleave {
  static constexpr unsigned source(int lane, int lanes) {
    return lane % 2 * lanes + half * lanes / 2 + lane / 2;
  }
};

// Reads a whole value from an array in which complex numbers are interleaved.
template <class Value, class Format = typename Numbers<Value>::Format>
ALWAYS_INLINE Value load_value(const void* array, int64_t index) {
  constexpr int lanes = kLanes<Format>;
  if constexpr (Numbers<Value>::kParts == 1) {
    return load<Format>(array, index, lanes);
  } else {
    const auto first = load<Format>(array, 2 * index, lanes);
    const auto second = load<Format>(array, 2 * index + lanes, lanes);
    return {shuffle<Alternate<0>>(first, second), shuffle<Alternate<1>>(first, second)};
  }
}

template <class Value, class Format = typename Numbers<Value>::Format>
ALWAYS_INLINE void store_value(void* array, int64_t index, Value value) {
  constexpr int lanes = kLanes<Format>;
  if constexpr (Numbers<Value>::kParts == 1) {
    store<Format>(array, index, lanes, value);
  } else {
    store<Format>(array, 2 * index, lanes, shuffle<Interleave<0>>(value.real, value.imaginary));
    store<Format>(array, 2 * index + lanes, lanes,
                  shuffle<Interleave<1>>(value.real, value.imaginary));
  }
}

template <class Value>
ALWAYS_INLINE void stream_value(void* target, Value value) {
  if constexpr (Numbers<Value>::kParts == 1) {
    store_streaming(target, value);
  } else {
    store_streaming(target, shuffle<Interleave<0>>(value.real, value.imaginary));
    store_streaming(static_cast<char*>(target) + kVectorBytes,
                    shuffle<Interleave<1>>(value.real, value.imaginary));
  }
}

}  // namespace tapeless::INSTRUCTION_SET
