#pragma once

// What the back end asks of a matrix library. eigen_avx2.cpp includes this file, so it must define no function.

#include <cstdint>

namespace gemmsmith::cpu {

/// A matrix as BLAS takes it: contiguous along one axis, and `stride` elements apart along the other.
struct Factor {
  const void* data;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t stride;
  bool column_major;
};

/// Row-major sums of products.
struct Sums {
  float* data;
  std::int64_t stride;
};

/// Sets `sums` to a·b, or adds a·b to them, on the calling thread alone. No size is 0.
using Multiply = void (*)(const Factor& a, const Factor& b, const Sums& sums, bool add);

/// Up to this many rows or columns, a product is bound by memory and is best done as matrix-vector products.
constexpr int thin_size = 4;

/// fp32 products over Eigen, for any CPU, and for those with AVX2 and FMA.
void eigen_multiply(const Factor& a, const Factor& b, const Sums& sums, bool add);
#ifdef GEMMSMITH_EIGEN_AVX2
void eigen_multiply_avx2(const Factor& a, const Factor& b, const Sums& sums, bool add);
#endif

}  // namespace gemmsmith::cpu
