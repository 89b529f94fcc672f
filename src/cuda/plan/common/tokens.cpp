#include "cuda/plan/common/tokens.hpp"

#include <algorithm>

namespace gemmsmith::cuda {

using problem::Matrix;
using problem::Product;

bool tokens_are_depth(const Product& product) {
  if (product.groups) return product.is_ragged(problem::Groups::Axis::depth);
  return product.batch.empty() && !product.rest && !product.is_sparse() && product.a.is_column_major() &&
         product.b.front().transposed().is_column_major();
}

std::vector<std::int64_t> token_counts(const Product& product) {
  constexpr std::int64_t most = 1 << 22;
  std::vector<std::int64_t> counts(std::begin(token_ladder), std::end(token_ladder));
  // The ladder counts a group's tokens, and a kernel's folds change between its rungs.
  const auto reduces = [](const epilogue::Store& store) { return store.port.fold != nullptr; };
  if (!product.groups && std::ranges::none_of(product.epilogue.stores, reduces)) return counts;
  const std::int64_t last = std::min(counts.back() * (product.groups ? product.batch[0] : 1), most);
  for (std::int64_t tokens = 1; tokens <= last; tokens += 1 + tokens / 8) counts.push_back(tokens);
  return counts;
}

Product with_tokens(Product product, std::int64_t tokens) {
  const auto set_rows = [tokens](Matrix& matrix) {
    matrix.rows = tokens;
    if (tokens == 1) matrix.row_stride = 0;
  };
  const bool is_depth = tokens_are_depth(product);
  (is_depth ? product.depth : product.rows) = tokens;
  if (product.groups) product.groups->extent = tokens;
  if (product.gather) set_rows(*product.gather);
  // A gathered A keeps its own size.
  for (Matrix* matrix :
       {&product.a, product.a_scales ? &*product.a_scales : nullptr, product.rest ? &product.rest->a : nullptr}) {
    if (matrix == nullptr || product.gather) continue;
    if (is_depth) {
      matrix->columns = tokens;
    } else {
      set_rows(*matrix);
    }
  }
  using Lists = std::vector<std::vector<Matrix>*>;
  for (std::vector<Matrix>* list :
       is_depth ? Lists{&product.b, &product.b_scales, &product.b_zero_points}
                : Lists{&product.inputs, &product.outputs, &product.initials, &product.output_scales}) {
    for (Matrix& matrix : *list) {
      if (!matrix.gathered) set_rows(matrix);
    }
  }
  return product;
}

}  // namespace gemmsmith::cuda
