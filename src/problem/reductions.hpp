#pragma once

// A reduction takes two stages, so that no sum depends on the order in which tiles finish. The product writes a partial
// result per piece of the matrix, and pointwise products then fold those in a fixed order.

#include <cstdint>
#include <vector>

#include "problem/product.hpp"

namespace gemmsmith::problem {

/// The part of a matrix that a back end reduces by itself, in rows and base columns.
struct Piece {
  std::int64_t rows = 1;
  std::int64_t width = 1;
  /// Whether it can store to an output as it would to partials. A piece that is a whole reduction then needs no fold.
  bool may_be_result = false;
};

/// Points each reduced output of `product` at partials in the workspace, and returns the products that finish them, in
/// order. In the partials, a row or column that the store reduces across stands for a whole piece. Under ragged
/// rows, the piece that starts at row r of group e is likewise row `r / piece.rows` of batch e.
std::vector<Product> defer_reductions(Product& product, const Piece& piece);

}  // namespace gemmsmith::problem
