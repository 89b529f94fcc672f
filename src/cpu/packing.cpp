#include "cpu/packing.hpp"

#include <algorithm>

#include "cpu/stored_weights.hpp"
#include "cpu/transposed_weights.hpp"

namespace gemmsmith::cpu {
namespace {

/// For scales whose rows are k.
bool can_be_promoted(const problem::Matrix& scales) {
  return scales.blocks.rows % promoted_depth == 0 && scales.blocks.first_row % promoted_depth == 0;
}

bool can_promote(const problem::Product& product) {
  return (!product.a_scales || can_be_promoted(product.a_scales->transposed())) &&
         std::ranges::all_of(product.b_scales, can_be_promoted);
}

Packing narrowest_packing(const problem::Product& product, const NativeProducts& native) {
  if (native.bfloat16 == nullptr) return {};
  const problem::Matrix &a = product.a, &b = product.b.front();
  if (a.dtype == DType::bfloat16 && b.is_packed()) return {DType::bfloat16};
  if (!fits_bfloat16(a.dtype) || !fits_bfloat16(b.dtype)) return {};
  const auto fits_b = [&](const problem::Matrix& scales) { return fits_bfloat16(b.dtype, scales.dtype); };
  if ((!product.a_scales || fits_bfloat16(a.dtype, product.a_scales->dtype)) &&
      std::ranges::all_of(product.b_scales, fits_b))
    return {DType::bfloat16};
  // With fewer rows, short steps of k cost more than bfloat16 saves.
  if (product.rows >= 8 && can_promote(product)) return {DType::bfloat16, true};
  return {};
}

bool repays_packing(const problem::Product& product, DType dtype) {
  const problem::Matrix& b = product.b.front();
  if (!decodes_in_place(product) && !decodes_transposed(product))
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
