#pragma once

// The product over Eigen, compiled once per instruction set. The file that includes this first defines `Eigen` as a
// name of its own. Otherwise the linker could merge its instances of Eigen's templates with those of another
// instruction set, or of a program that uses Eigen itself.

#define EIGEN_DONT_PARALLELIZE
#define EIGEN_NO_DEBUG
#define EIGEN_NO_IO
#include <Eigen/Core>

#include "cpu/multiplier.hpp"

namespace Eigen::product {

using gemmsmith::cpu::Factor;
using gemmsmith::cpu::Sums;
using gemmsmith::cpu::thin_size;

template <int order>
using Operand = Map<const Matrix<float, Dynamic, Dynamic, order>, Unaligned, OuterStride<>>;
using Result = Map<Matrix<float, Dynamic, Dynamic, RowMajor>, Unaligned, OuterStride<>>;

template <int a_order, int b_order>
void add_product(const Factor& a, const Factor& b, Result& result) {
  const Operand<a_order> left(static_cast<const float*>(a.data), a.rows, a.columns, OuterStride<>(a.stride));
  const Operand<b_order> right(static_cast<const float*>(b.data), b.rows, b.columns, OuterStride<>(b.stride));
  if (a.rows <= thin_size && a.rows <= b.columns) {
    for (Index i = 0; i < a.rows; ++i) result.row(i).noalias() += left.row(i) * right;
  } else if (b.columns <= thin_size) {
    for (Index j = 0; j < b.columns; ++j) result.col(j).noalias() += left * right.col(j);
  } else {
    result.noalias() += left * right;
  }
}

inline void multiply(const Factor& a, const Factor& b, const Sums& sums, bool add) {
  Result result(sums.data, a.rows, b.columns, OuterStride<>(sums.stride));
  if (!add) result.setZero();
  if (a.column_major) {
    (b.column_major ? add_product<ColMajor, ColMajor> : add_product<ColMajor, RowMajor>)(a, b, result);
  } else {
    (b.column_major ? add_product<RowMajor, ColMajor> : add_product<RowMajor, RowMajor>)(a, b, result);
  }
}

}  // namespace Eigen::product
