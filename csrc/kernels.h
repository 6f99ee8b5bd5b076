// What each instruction set's build provides. Python mirrors the codes and the structures.
#pragma once

#include <cstdint>

namespace tapeless {

enum class DType : int32_t { float32, float64, bfloat16, float16 };

enum class StreamMode : int32_t { add, subtract };

struct StreamCall {
  StreamMode mode;
  DType value_type;
  DType term_type;
  int32_t threads;
  int64_t size;
  const void* term;
  const void* value;
  const void* residual;
  void* new_value;
  void* new_residual;
  // Results; the caller zeroes them.
  uint32_t digest;
  uint32_t any_lossy;
};

// A dense array, of which `digest_samples` reads every `stride`th element.
struct SampledArray {
  const void* data;
  int64_t size;
  int64_t stride;
  int64_t type;
};

// Kernels return false for a combination of types that they were not built for.
#define DECLARE_KERNELS(instruction_set)                          \
  namespace instruction_set {                                     \
  bool stream(StreamCall& call);                                  \
  uint32_t digest_samples(const SampledArray* arrays, int count); \
  }

DECLARE_KERNELS(baseline)
DECLARE_KERNELS(avx2)
DECLARE_KERNELS(avx512)

}  // namespace tapeless
