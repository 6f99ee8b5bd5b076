// What each instruction set's build provides. Python mirrors the codes and the structures.
#pragma once

#include <cstdint>

namespace tapeless {

enum class DType : int32_t { float32, float64, bfloat16, float16 };

enum class StreamMode : int32_t { add, subtract, digest };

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

// Kernels return false for a combination of types that they were not built for.
#define DECLARE_KERNELS(instruction_set) \
  namespace instruction_set {            \
  bool stream(StreamCall& call);         \
  }

DECLARE_KERNELS(baseline)
DECLARE_KERNELS(avx2)
DECLARE_KERNELS(avx512)

}  // namespace tapeless
