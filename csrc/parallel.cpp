#include "parallel.h"

#include <algorithm>

namespace tapeless {
namespace {

OpenMP openmp{};

struct Job {
  int64_t size;
  int64_t grain;
  int64_t grains;
  RangeBody body;
  void* context;
};

void run_share(void* opaque) {
  const Job& job = *static_cast<Job*>(opaque);
  // The runtime may start fewer threads than were asked for.
  const int64_t threads = openmp.thread_count();
  const int64_t thread = openmp.thread_number();
  const int64_t begin = job.grains * thread / threads * job.grain;
  const int64_t end = job.grains * (thread + 1) / threads * job.grain;
  job.body(job.context, begin, std::min(end, job.size));
}

}  // namespace

void use_openmp(const OpenMP& runtime) {
  openmp = runtime;
}

void parallel_ranges(int64_t size, int64_t grain, int threads, RangeBody body, void* context) {
  const int64_t useful_threads = std::min<int64_t>(threads, size / grain);
  if (useful_threads < 2 || openmp.parallel == nullptr) {
    body(context, 0, size);
    return;
  }
  Job job{size, grain, (size + grain - 1) / grain, body, context};
  openmp.parallel(run_share, &job, static_cast<unsigned>(useful_threads), 0);
}

}  // namespace tapeless
