#include "cpu/packing.hpp"

#include <algorithm>
#include <functional>

#include "cpu/stored_weights.hpp"

namespace gemmsmith::cpu {
namespace {

bool fits_bfloat16(const problem::Matrix& values) {
  return values.dtype == DType::bfloat16 || size_of(values.dtype) == 1;
}

/// For scales whose rows are k.
bool can_be_promoted(const problem::Matrix& scales) {
  return scales.blocks.rows % promoted_depth == 0 && scales.blocks.first_row % promoted_depth == 0;
}

template <class Test>
bool all_scales(const problem::Product& product, const Test& test) {
  return (!product.a_scales || std::invoke(test, product.a_scales->transposed())) &&
         std::ranges::all_of(product.b_scales, test);
}

Packing narrowest_packing(const problem::Product& product, const NativeProducts& native) {
  if (native.bfloat16 == nullptr || !fits_bfloat16(product.a) || !fits_bfloat16(product.b.front())) return {};
  if (all_scales(product, &problem::Matrix::is_mx_scales)) return {DType::bfloat16};
  // With fewer rows, short steps of k cost more than bfloat16 saves.
  if (product.rows >= 8 && all_scales(product, can_be_promoted)) return {DType::bfloat16, true};
  return {};
}

bool repays_packing(const problem::Product& product, DType dtype) {
  const problem::Matrix& b = product.b.front();
  if (!product.b_positions.empty() ||
      !decodes_in_place(b, product.b_scales.empty() ? nullptr : &product.b_scales.front()))
    return dtype == DType::bfloat16 && product.rows > few_rows;
  // Packing in float32 takes a copy of A, which few columns do not repay.
  if (dtype == DType::float32 && product.width * product.epilogue.acc_lanes < slab_columns) return false;
  if (b.dtype != DType::float32) return true;
  // oneDNN's plain product is as fast on a K-major B with very few rows, and on an N-major one with many.
  return b.row_stride == 1 ? product.rows > 8 : product.rows <= few_rows;
}

}  // namespace

std::optional<Packing> choose_packing(const problem::Product& product, const NativeProducts& native) {
  if (product.depth == 0 || native.float32 == nullptr) return {};
  const Packing packing = narrowest_packing(product, native);
  return repays_packing(product, packing.dtype) ? std::optional(packing) : std::nullopt;
}

}  // namespace gemmsmith::cpu
