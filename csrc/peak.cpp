// The processor's peak rate of multiply-adds, which benchmarks show beside the kernels.
#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace tapeless::INSTRUCTION_SET {

// Returns the number of float32 multiply-adds that it made.
int64_t spin_multiply_adds(int64_t rounds, int threads) {
  // Enough independent chains to fill every pipeline, and few enough to stay in registers.
  constexpr int kChains = kVectorBytes == 64 ? 24 : 12;
  parallel_for(threads, [rounds](int64_t) {
    volatile float unknown = 0.5f;
    const Floats half = Floats{} + unknown;
    Floats chains[kChains];
    for (Floats& chain : chains) {
      chain = Floats{} + unknown;
    }
    for (int64_t round = 0; round < rounds; ++round) {
      UNROLLED for (Floats& chain : chains) {
        chain = multiply_add(chain, half, half);
      }
    }
    Floats total{};
    for (const Floats& chain : chains) {
      total += chain;
    }
    for (int lane = 0; lane < kLanes<Float32>; ++lane) {
      unknown = total[lane];
    }
  });
  return rounds * threads * kChains * kLanes<Float32>;
}

}  // namespace tapeless::INSTRUCTION_SET
