#pragma once

#include "problem/product.hpp"

namespace gemmsmith::problem {

/// Copies 4-bit values into fragment order, or out of it. `from` and `to` are matrices of int8, whose rows are whole
/// runs of the packed axis.
Product reordering_product(Dims batch, const Matrix& from, const Matrix& to, bool to_fragments);

}  // namespace gemmsmith::problem
