// A tile of polygons in scratch, and how it is filled and emptied.
#pragma once

#include "fold_step.h"
#include "kernels.h"

namespace tapeless::INSTRUCTION_SET {

// A vertex and its neighbours.
struct Corner {
  int64_t a;
  int64_t b;
  int64_t c;

  ALWAYS_INLINE Corner(int64_t vertex, int64_t vertices)
      : a((vertex ? vertex : vertices) - 1), b(vertex), c(vertex + 1 < vertices ? vertex + 1 : 0) {
  }
};

// Polygons `first` to `first + count` of the batch. Its arrays are `rows[vertex][vector]`.
template <int width>
struct Tile {
  static constexpr int kPolygons = width * kPerVector;
  using Row = Points[width];

  int64_t vertices;
  int64_t first;
  int count;

  // Spare lanes get a copy of the last polygon, times `spare`. Zeros would fire the guard.
  void read(FoldArray array, Row* rows, double spare = 1) const {
    for (int lane = 0; lane < kPolygons; ++lane) {
      const double factor = lane < count ? 1 : spare;
      for_vertices(array, lane, [=](int64_t vertex, auto real, auto imaginary) INLINED {
        Points& points = rows[vertex][lane / kPerVector];
        points.real[lane % kPerVector] = factor * real;
        points.imaginary[lane % kPerVector] = factor * imaginary;
      });
    }
  }

  // `is_wanted`, unless null, has a flag for each polygon of the batch.
  void write(const Row* rows, FoldArray array, const bool* is_wanted = nullptr) const {
    for (int lane = 0; lane < count; ++lane) {
      if (is_wanted && !is_wanted[first + lane]) {
        continue;
      }
      for_vertices(array, lane, [=](int64_t vertex, auto& real, auto& imaginary) INLINED {
        const Points& points = rows[vertex][lane / kPerVector];
        real = points.real[lane % kPerVector];
        imaginary = points.imaginary[lane % kPerVector];
      });
    }
  }

  void copy(const Row* source, Row* target) const {
    std::memcpy(static_cast<void*>(target), source, vertices * sizeof(Row));
  }

 private:
  template <class Body>
  ALWAYS_INLINE void for_vertices(FoldArray array, int lane, Body body) const {
    const int64_t polygon = first + (lane < count ? lane : count - 1);
    const auto run = [&, end = vertices](auto* element) INLINED {
      element += polygon * array.polygon_step;
      for (int64_t vertex = 0; vertex < end; ++vertex, element += array.vertex_step) {
        body(vertex, element[0], element[array.part_step]);
      }
    };
    if (static_cast<DType>(array.type) == DType::float64) {
      run(static_cast<double*>(array.data));
    } else {
      run(static_cast<float*>(array.data));
    }
  }
};

}  // namespace tapeless::INSTRUCTION_SET
