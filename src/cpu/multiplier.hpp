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

/// Packed weights are slabs of this many columns, one after another. A slab's rows have a 32-bit word for each column:
/// a float32, or the bfloat16 of two k. Rows of zeros fill it up to a multiple of 16.
constexpr std::int64_t slab_columns = 64;
constexpr std::int64_t slab_row_multiple = 16;

/// A `Multiply` for packed weights of `a`'s type. Neither `a` nor `sums` has gaps between its lines.
using MultiplyPacked = void (*)(const Factor& a, const void* b, std::int64_t columns, float* sums, bool add);

/// Adds one row of bfloat16, with no gaps, times `b` where it lies to `sums`, or sets them.
using MultiplyRow = void (*)(const void* a, const Factor& b, float* sums, bool add);

/// What a library offers beside its plain fp32 product. Each is null where it has no fast one.
struct NativeProducts {
  MultiplyPacked float32 = nullptr;
  MultiplyPacked bfloat16 = nullptr;
  MultiplyRow bfloat16_row = nullptr;
};

/// Up to this many rows or columns, a product is bound by memory and is best done as matrix-vector products.
constexpr int thin_size = 4;

/// How many k of large operands are widened at once.
constexpr std::int64_t widened_depth = 256;

/// fp32 products over Eigen, for any CPU, and for those with AVX2 and FMA.
void eigen_multiply(const Factor& a, const Factor& b, const Sums& sums, bool add);
#ifdef GEMMSMITH_EIGEN_AVX2
void eigen_multiply_avx2(const Factor& a, const Factor& b, const Sums& sums, bool add);
#endif

}  // namespace gemmsmith::cpu
