#pragma once

// A kernel may compute Bᵀ·Aᵀ in place of A·B, which gives the same results with rows and columns exchanged.

#include <cstdint>
#include <utility>

#include "cuda/plan/common/traits.hpp"

namespace gemmsmith::cuda {

/// Whether it does, and why.
enum class Orientation : std::uint8_t {
  plain,
  /// So that it writes column-major outputs in order.
  column_major_outputs,
  /// Because only its A can be sparse.
  sparse_b,
  /// So that M is cut by the tile's columns, which come in finer steps than its rows.
  swapped_tile,
  /// Because its B is copied, and the call's A is the smaller or the one that needs no copy.
  copied_a
};

/// A product as a kernel computes it.
struct Oriented {
  problem::Product product;
  Orientation orientation = Orientation::plain;

  /// A second transposition undoes the first.
  Oriented transposed(Orientation cause) const {
    return {problem::transposed(product), orientation == Orientation::plain ? cause : Orientation::plain};
  }
};

/// Whether a product may be transposed for the sake of speed.
inline bool can_swap(const problem::Product& product) {
  return problem::can_transpose(product) && !product.batch_invariant && !expands(product);
}

/// The orientation that suits a product whatever the tile.
inline Oriented orient(problem::Product product, bool is_only_a_sparse = false) {
  Oriented plain{std::move(product)};
  if (is_only_a_sparse && plain.product.is_sparse())
    return plain.product.a_positions ? plain : plain.transposed(Orientation::sparse_b);
  const bool transposes = can_swap(plain.product) && problem::outputs_are_column_major(plain.product);
  return transposes ? plain.transposed(Orientation::column_major_outputs) : plain;
}

}  // namespace gemmsmith::cuda
