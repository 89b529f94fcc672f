#include "cuda/plan/common/float_operands.hpp"

#include "cuda/plan/common/operand_formats.hpp"
#include "epilogue/builder.hpp"

namespace gemmsmith::cuda {
namespace {

using problem::Matrix;
using problem::Product;

/// The step writes rows, so `b` is given with its lines as rows. It becomes the first term.
Step terms_step(Matrix& b, Product& owner, const Target& target) {
  Matrix like = b;
  like.dtype = DType::bfloat16;
  epilogue::Builder builder;
  const int value = builder.input({.dtype = DType::float32}, 0);
  std::vector<Matrix> terms;
  for (int term = 0; term < device::float_terms; ++term) {
    builder.store({{.argument = term, .dtype = like.dtype}, {value}});
    terms.push_back(problem::place_in_workspace(like, owner));
  }
  Product copy = problem::pointwise_product(problem::distinct(owner.batch, terms.front()), std::move(builder).finish(),
                                            {b}, terms.front());
  copy.outputs.resize(terms.size(), copy.outputs.front());
  for (std::size_t term = 0; term < terms.size(); ++term) copy.outputs[term].offset = terms[term].offset;
  b = terms.front();
  b.term_stride = (terms[1].offset - terms[0].offset) / size_of(like.dtype);

  Step step = map_step(std::move(copy), target);
  step.kernel.name = "terms";
  step.kernel.header = "map/terms.cuh";
  step.purpose = "write an operand to the workspace as three terms of bfloat16";
  return step;
}

}  // namespace

bool can_hold_a(const Product& product) {
  return product.a.dtype == DType::float32 && !product.a_scales && product.b_scales.empty();
}

Oriented spare_larger_operand(const Oriented& given) {
  const Product& product = given.product;
  const bool copies_b = is_full_float32(product) || !has_aligned_rows(product.b.front().transposed());
  const bool copies_a = is_full_float32(product) || !has_aligned_rows(product.a);
  const bool gains = copies_b && (!copies_a || product.width >= 2 * product.rows);
  return gains && can_swap(product) ? given.transposed(Orientation::copied_a) : given;
}

std::vector<Step> convert_to_terms(Product& product, const Target& target) {
  const bool k_major = !product.is_ragged(problem::Groups::Axis::depth) &&
                       (product.b.front().is_column_major() || product.b.front().columns == 1);
  std::vector<Step> steps;
  for (Matrix* part : parts_of_b(product)) {
    Matrix lines = k_major ? part->transposed() : *part;
    steps.push_back(terms_step(lines, product, target));
    *part = k_major ? lines.transposed() : lines;
  }
  return steps;
}

}  // namespace gemmsmith::cuda
