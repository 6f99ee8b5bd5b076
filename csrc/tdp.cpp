// Time-dependent parameters. Row t is param1 + s * (param0 - param1), where s is the sigmoid of
// times[t] * slope + bias.
//
// The four parameters are dense arrays of `size` elements, and the rows, a result or its gradient,
// are `count` more such arrays. Threads share out the columns, and take them a block at a time. A
// block's parameters are widened once and stay in the cache, with its sums, while every row passes.
// Only the loops over the rows depend on the rows' format.
#include <type_traits>

#include "kernels.h"
#include "numbers.h"
#include "parallel.h"
#include "prefetch.h"
#include "sigmoid.h"

namespace tapeless::INSTRUCTION_SET {
namespace {

constexpr int kBlockVectors = 2048 / kVectorBytes;
constexpr int kRowsAtOnce = 4;
// Threads meet at multiples of this many columns, so that they share no cache line.
constexpr int64_t kColumnGrain = 32;
constexpr int64_t kFreshBytes = 32 << 20;

constexpr int64_t element_bytes(int64_t type) {
  const auto dtype = static_cast<DType>(type);
  return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
}

// Calls `body` with the format of `type`, which must be one that computes in `Vector`.
template <class Vector, class Body>
ALWAYS_INLINE void with_format(int64_t type, Body body) {
  if constexpr (std::is_same_v<Vector, Doubles>) {
    body(Float64{});
  } else if (static_cast<DType>(type) == DType::bfloat16) {
    body(BFloat16{});
  } else if (static_cast<DType>(type) == DType::float16) {
    body(Float16{});
  } else {
    body(Float32{});
  }
}

template <class Vector>
struct Block {
  static constexpr int kCount = Numbers<Vector>::kCount;
  static constexpr int kColumns = kBlockVectors * kCount;

  struct Parameters {
    // As `Sigmoids` takes them.
    Vector scaled_slope;
    Vector scaled_bias;
    Vector difference;
    Vector base;
  };

  int64_t first;
  int columns;
  Parameters parameters[kBlockVectors];

  // Calls `body` with each vector's index, its first column and how many of its lanes exist.
  template <class Body>
  ALWAYS_INLINE void for_vectors(Body body) const {
    const int64_t start = first;
    const int whole = columns / kCount;
    for (int vector = 0; vector < whole; ++vector) {
      body(vector, start + vector * kCount, kCount);
    }
    if (columns % kCount) {
      body(whole, start + whole * kCount, columns % kCount);
    }
  }

  // With few rows, the parameters and their gradients are most of the traffic. Fetching the next
  // block's during this one's first rows lets the wait overlap with arithmetic.
  ALWAYS_INLINE static void fetch_ahead(const void* const (&arrays)[4], int64_t type,
                                        int64_t column) {
    const int64_t offset = (column + kColumns) * element_bytes(type);
    for_constants<4>([&](auto index) INLINED {
      if (arrays[index]) {
        prefetch(reinterpret_cast<uintptr_t>(arrays[index]) + offset, 1);
      }
    });
  }

  void read(const TdpCall& call, int64_t begin, int64_t end) {
    first = begin;
    columns = static_cast<int>(end - begin < kColumns ? end - begin : kColumns);
    const Vector offset = broadcast<Vector>(call.slope_offset);
    Vector scale;
    with_format<Vector>(call.row_type, [&](auto format) INLINED {
      scale = broadcast<Vector>(-Logits<decltype(format)>::kScale);
    });
    with_format<Vector>(call.parameter_type, [&](auto format) INLINED {
      using Format = decltype(format);
      for_vectors([&](int vector, int64_t column, int lanes) INLINED {
        const Vector param0 = load<Format>(call.parameters[0], column, lanes);
        const Vector param1 = load<Format>(call.parameters[1], column, lanes);
        const Vector weight = load<Format>(call.parameters[2], column, lanes);
        const Vector bias = load<Format>(call.parameters[3], column, lanes);
        parameters[vector] = {(weight + offset) * scale, bias * scale, param0 - param1, param1};
      });
    });
    // A missing lane's zero slope and an infinite time would put a NaN into the time's gradient.
    for (int column = columns; column % kCount; ++column) {
      parameters[column / kCount].scaled_slope[column % kCount] = 1;
    }
  }
};

// Consecutive rows, which go through a block together.
template <class Format, int count>
struct Rows {
  using Element = typename Format::Element;
  using Vector = typename Format::Vector;
  static constexpr int kCount = count;

  int64_t first;
  int64_t step;
  Element* start;
  // From these rows to the ones that come next, in this block or the one after it.
  int64_t ahead;
  Vector times[count];

  ALWAYS_INLINE Rows(const TdpCall& call, int64_t first) : first(first), step(call.row_step) {
    start = static_cast<Element*>(call.rows) + first * step;
    ahead = first + count < call.count ? count * step : Block<Vector>::kColumns - first * step;
    const auto* all_times = static_cast<const typename Numbers<Vector>::Scalar*>(call.times);
    for_constants<count>([&](auto row) INLINED {
      times[row] = broadcast<Vector>(all_times[first + row]);
    });
  }

  // An element's index from `start`. A block's piece of a row is too short for the processor to
  // fetch ahead by itself, so this also asks for the element that will take its place.
  ALWAYS_INLINE int64_t visit(int row, int64_t column) const {
    const int64_t index = row * step + column;
    prefetch(reinterpret_cast<uintptr_t>(start) + (index + ahead) * sizeof(Element), 1);
    return index;
  }
};

template <class Format, class Body>
ALWAYS_INLINE void for_rows(const TdpCall& call, Body body) {
  int64_t first = 0;
  for (; first + kRowsAtOnce <= call.count; first += kRowsAtOnce) {
    body(Rows<Format, kRowsAtOnce>(call, first));
  }
  for (; first < call.count; ++first) {
    body(Rows<Format, 1>(call, first));
  }
}

template <class Format, class Vector>
NOINLINE void write_rows(const TdpCall& call, const Block<Vector>& block) {
  for_rows<Format>(call, [&](const auto rows) INLINED {
    constexpr int count = decltype(rows)::kCount;
    block.for_vectors([&](int vector, int64_t column, int lanes) INLINED {
      const auto& at = block.parameters[vector];
      const Vector difference = at.difference;
      const Vector base = at.base;
      if (rows.first == 0) {
        block.fetch_ahead(call.parameters, call.parameter_type, column);
      }
      const Sigmoids<Format, count> s(rows.times, at.scaled_slope, at.scaled_bias);
      for_constants<count>([&](auto row) INLINED {
        const Vector blend = multiply_add(s.value[row], difference, base);
        store<Format>(rows.start, rows.visit(row, column), lanes, blend);
      });
    });
  });
}

template <class Vector>
void forward(const TdpCall& call, int64_t begin, int64_t end) {
  Block<Vector> block;
  for (int64_t column = begin; column < end; column += block.kColumns) {
    block.read(call, column, end);
    with_format<Vector>(call.row_type, [&](auto format) {
      write_rows<decltype(format)>(call, block);
    });
  }
}

// With u = gradient * s * (1 - s), the last two are sums of u * time and of u. They become
// gradients when multiplied by param0 - param1.
template <class Vector>
struct Sums {
  Vector param0;
  Vector param1;
  Vector weight;
  Vector bias;
};

template <class Vector>
ALWAYS_INLINE double total(Vector x) {
  double sum = 0;
  for (unsigned lane = 0; lane < sizeof(x) / sizeof(x[0]); ++lane) {
    sum += x[lane];
  }
  return sum;
}

// A time's own sum is long, so a lane adds only one block's terms before they go into a double.
template <class Format, bool for_times, class Vector>
NOINLINE void add_rows(const TdpCall& call, const Block<Vector>& block, Sums<Vector>* sums,
                       double* time_sums) {
  const bool refills = call.refills;
  for_rows<Format>(call, [&](const auto rows) INLINED {
    constexpr int count = decltype(rows)::kCount;
    Vector by_time[count] = {};
    block.for_vectors([&](int vector, int64_t column, int lanes) INLINED {
      const auto& at = block.parameters[vector];
      const Sigmoids<Format, count> s(rows.times, at.scaled_slope, at.scaled_bias);
      const Vector scaled_factor = at.difference * at.scaled_slope;
      if (rows.first == 0) {
        block.fetch_ahead(call.parameters, call.parameter_type, column);
        block.fetch_ahead(call.gradients, call.gradient_type, column);
      }
      Vector param0 = sums[vector].param0;
      Vector param1 = sums[vector].param1;
      Vector weight = sums[vector].weight;
      Vector bias = sums[vector].bias;
      for_constants<count>([&](auto row) INLINED {
        const int64_t index = rows.visit(row, column);
        const Vector gradient = load<Format>(rows.start, index, lanes);
        if (refills) {
          store<Format>(rows.start, index, lanes,
                        multiply_add(s.value[row], at.difference, at.base));
        }
        const Vector share = gradient * s.value[row];
        const Vector u = share * s.complement[row];
        param0 += share;
        param1 = multiply_add(gradient, s.complement[row], param1);
        weight = multiply_add(u, rows.times[row], weight);
        bias += u;
        by_time[row] = multiply_add(u, scaled_factor, by_time[row]);
      });
      sums[vector] = Sums<Vector>{param0, param1, weight, bias};
    });
    if constexpr (for_times) {
      for_constants<count>([&](auto row) INLINED {
        time_sums[rows.first + row] += total(by_time[row]) / -Logits<Format>::kScale;
      });
    }
  });
}

template <class Format, class Vector>
void write_gradients(const TdpCall& call, const Block<Vector>& block, const Sums<Vector>* sums) {
  const bool accumulates = call.accumulates;
  block.for_vectors([&](int vector, int64_t column, int lanes) INLINED {
    const Sums<Vector>& sum = sums[vector];
    const Vector difference = block.parameters[vector].difference;
    const Vector terms[] = {sum.param0, sum.param1, sum.weight * difference, sum.bias * difference};
    for_constants<4>([&](auto index) INLINED {
      if (void* gradient = call.gradients[index]) {
        const Vector earlier = accumulates ? load<Format>(gradient, column, lanes) : Vector{};
        store<Format>(gradient, column, lanes, earlier + terms[index]);
      }
    });
  });
}

template <class Vector>
void backward(const TdpCall& call, int64_t begin, int64_t end, double* time_sums) {
  Block<Vector> block;
  Sums<Vector> sums[kBlockVectors];
  for (int64_t column = begin; column < end; column += block.kColumns) {
    block.read(call, column, end);
    clear(sums, divide_up(block.columns, block.kCount));
    with_format<Vector>(call.row_type, [&](auto format) {
      if (time_sums) {
        add_rows<decltype(format), true>(call, block, sums, time_sums);
      } else {
        add_rows<decltype(format), false>(call, block, sums, time_sums);
      }
    });
    with_format<Vector>(call.gradient_type, [&](auto format) {
      write_gradients<decltype(format)>(call, block, sums);
    });
  }
}

// A large result is fresh memory. Threads that share out its columns would fault on the same huge
// pages at once, and each would clear a page, so they first share out the pages.
void touch_pages(const TdpCall& call) {
  constexpr int64_t page = 4096;
  const int64_t bytes = call.count * call.size * element_bytes(call.row_type);
  if (bytes >= kFreshBytes) {
    parallel_for(static_cast<int>(call.threads), [&](int64_t thread) {
      const int64_t end = bytes / page * (thread + 1) / call.threads;
      for (int64_t index = bytes / page * thread / call.threads; index < end; ++index) {
        static_cast<volatile char*>(call.rows)[index * page] = 0;
      }
    });
  }
}

}  // namespace

void tdp(const TdpCall& call) {
  if (!call.is_backward) {
    touch_pages(call);
  }
  const int64_t grains = (call.size + kColumnGrain - 1) / kColumnGrain;
  const bool is_double = static_cast<DType>(call.parameter_type) == DType::float64;
  parallel_for(static_cast<int>(call.threads), [&](int64_t thread) {
    const int64_t begin = grains * thread / call.threads * kColumnGrain;
    const int64_t limit = grains * (thread + 1) / call.threads * kColumnGrain;
    const int64_t end = limit < call.size ? limit : call.size;
    if (call.is_backward) {
      double* time_sums = call.time_sums ? call.time_sums + thread * call.count : nullptr;
      (is_double ? backward<Doubles> : backward<Floats>)(call, begin, end, time_sums);
    } else {
      (is_double ? forward<Doubles> : forward<Floats>)(call, begin, end);
    }
  });
}

}  // namespace tapeless::INSTRUCTION_SET
