#include "cpu/block_product.hpp"

#include <algorithm>
#include <cmath>

#include "cpu/packed_weights.hpp"
#include "epilogue/cpu_functions.hpp"

namespace gemmsmith::cpu {
namespace {

OperandBlock as_multiplied(OperandBlock operand, const Packing& packing) {
  if (packing.promotes) operand.scales.reset();
  return operand;
}

/// Sets each of `sums` to `update(that sum, its term, row, column)`.
template <class Update>
void update_sums(const Sums& sums, const Sums& terms, std::int64_t rows, std::int64_t columns, const Update& update) {
  epilogue::vectorised([=] {
    for (std::int64_t row = 0; row < rows; ++row) {
      const float* from = terms.data + row * terms.stride;
      float* __restrict to = sums.data + row * sums.stride;
      for (std::int64_t i = 0; i < columns; ++i) to[i] = update(to[i], from[i], row, i);
    }
  });
}

/// The scale of each row of `a` and then of each column of `b`, with 1 for none. Null if one is so far from 1 that it
/// might matter whether it is applied before or after the product.
const float* promoted_scales(const OperandBlock& a, const OperandBlock& b) {
  thread_local Scratch scratch;
  const std::int64_t rows = a.values.rows, count = rows + b.values.columns;
  float* scales = scratch.reserve(count);
  std::fill_n(scales, count, 1.0F);
  for (std::int64_t row = 0; a.scales && row < rows; ++row) a.scales->load_row(row, 1, scales + row);
  if (b.scales) b.scales->load_row(0, b.values.columns, scales + rows);
  const auto is_moderate = [](float x) { return x == 0 || (std::abs(x) >= 0x1p-40F && std::abs(x) <= 0x1p40F); };
  return std::all_of(scales, scales + count, is_moderate) ? scales : nullptr;
}

// Each of these two returns false, and does nothing, where it does not apply.

/// For so few rows of bfloat16 that packing would cost more than a pass over `b` for each.
bool multiply_by_rows(const Config& config, LeftFactor& a, const OperandBlock& b, const Sums& sums, bool add) {
  constexpr std::int64_t most_rows = 2;
  if (config.native.bfloat16_row == nullptr || config.packing != Packing{DType::bfloat16}) return false;
  if (a.operand().values.rows > most_rows || b.values.dtype != DType::bfloat16) return false;
  const std::optional<Factor> right = b.sparse ? std::nullopt : in_place(b.values);
  const std::optional<Factor>& left = a.as_needed_by(*config.packing);
  if (!right || !left || left->column_major) return false;
  for (std::int64_t row = 0; row < left->rows; ++row) {
    config.native.bfloat16_row(static_cast<const std::uint16_t*>(left->data) + row * left->stride, *right,
                               sums.data + row * sums.stride, add);
  }
  return true;
}

bool multiply_by_packing(const Config& config, LeftFactor& a, const OperandBlock& b, const Sums& sums, bool add) {
  const Packing& packing = *config.packing;
  const float* scales = packing.promotes ? promoted_scales(a.operand(), b) : nullptr;
  if (packing.promotes && scales == nullptr) return false;
  thread_local Scratch weights, own_sums;
  const void* packed = pack_weights(as_multiplied(b, packing), packing.dtype, weights);
  const std::optional<Factor>& left = a.as_needed_by(packing);
  if (packed == nullptr || !left) return false;

  const MultiplyPacked multiply = packing.dtype == DType::bfloat16 ? config.native.bfloat16 : config.native.float32;
  const std::int64_t rows = a.operand().values.rows, columns = b.values.columns;
  const bool is_direct = !packing.promotes && (rows == 1 || sums.stride == columns);
  const Sums part = is_direct ? sums : Sums{own_sums.reserve(rows * columns), columns};
  multiply(*left, packed, columns, part.data, is_direct && add);
  if (packing.promotes) {
    update_sums(sums, part, rows, columns, [=](float sum, float term, std::int64_t row, std::int64_t column) {
      return (add ? sum : 0) + term * (scales[row] * scales[rows + column]);
    });
  } else if (!is_direct) {
    update_sums(sums, part, rows, columns, [=](float sum, float term, auto...) { return add ? sum + term : term; });
  }
  return true;
}

void multiply_widened(const Config& config, LeftFactor& a, const OperandBlock& b, const Sums& sums, bool add) {
  thread_local Scratch scratch;
  const bool padded = config.needs_padded_b && !b.values.column_major() && a.operand().values.rows > thin_size &&
                      b.values.row_stride > 128;
  const auto right = b.values.dtype == DType::float32 && !padded ? in_place(b.values) : std::nullopt;
  config.float32(a.as_float32(), right ? *right : widened(b, scratch), sums, add);
}

}  // namespace

const Factor& LeftFactor::as_float32() {
  thread_local Scratch scratch;
  if (!float32_ && operand_.values.dtype == DType::float32) float32_ = in_place(operand_.values);
  if (!float32_) float32_ = widened(operand_, scratch);
  return *float32_;
}

const std::optional<Factor>& LeftFactor::as_needed_by(const Packing& packing) {
  thread_local Scratch scratch;
  if (!gapless_) gapless_ = without_gaps(as_multiplied(operand_, packing), packing.dtype, scratch);
  return gapless_;
}

void multiply_blocks(const Config& config, LeftFactor& a, const OperandBlock& b, const Sums& sums, bool add) {
  if (!config.packing) return multiply_widened(config, a, b, sums, add);
  if (multiply_by_rows(config, a, b, sums, add) || multiply_by_packing(config, a, b, sums, add)) return;
  // The blocks were cut for packing, and are too long to be widened whole.
  const Range depth{0, b.values.rows};
  for (std::int64_t k = 0; k < depth.size; k += widened_depth) {
    const Range ks = depth.piece(k, widened_depth);
    LeftFactor left(a.operand().part({0, a.operand().values.rows}, ks));
    multiply_widened(config, left, b.part(ks, {0, b.values.columns}), sums, add || k > 0);
  }
}

void multiply_integers(const Config& config, LeftFactor& a, const OperandBlock& b, const Sums& sums, bool add) {
  thread_local Scratch scratch;
  const std::int64_t rows = a.operand().values.rows, columns = b.values.columns;
  const std::int64_t stride = config.stride_of_sums(columns);
  const Sums part{scratch.reserve(rows * stride), stride};
  multiply_blocks(config, a, b, part, false);
  update_sums(sums, part, rows, columns, [=](float sum, float term, auto...) {
    return add_as_integers(add ? sum : 0, std::bit_cast<float>(static_cast<std::int32_t>(term)));
  });
}

}  // namespace gemmsmith::cpu
