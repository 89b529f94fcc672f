#include "cpu/operand.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

#include "epilogue/cpu_functions.hpp"

namespace gemmsmith::cpu {
namespace {

/// Sets each element to `combine(it, that of cover)`.
template <class Combine>
void apply_cover(float* data, std::int64_t stride, const Block& shape, const Cover& cover, Combine combine) {
  thread_local Scratch scratch;
  float* terms = scratch.reserve(shape.columns);
  for (std::int64_t row = 0; row < shape.rows; ++row) {
    if (row == 0 || !cover.repeats_row(row)) cover.load_real_row(row, shape.columns, terms);
    epilogue::vectorised([=, count = shape.columns] {
      float* __restrict values = data + row * stride;
      for (std::int64_t i = 0; i < count; ++i) values[i] = combine(values[i], terms[i]);
    });
  }
}

bool has_small_values(const float* values, std::int64_t count) {
  int found = 0;
  epilogue::vectorised([=, &found] {
    int any = 0;
    for (std::int64_t i = 0; i < count; ++i)
      any |= static_cast<int>(values[i] != 0) & static_cast<int>(std::abs(values[i]) < least_scaled_bfloat16);
    found = any;
  });
  return found != 0;
}

Factor widen(const OperandBlock& operand, bool padded, Scratch& scratch) {
  const auto& [block, packed, scales, sparse, zero_points] = operand;
  const bool column_major = sparse ? sparse->are_columns : block.column_major() && !(scales && scales->is_gathered());
  const Block runs = column_major ? block.transposed() : block;
  // Short runs that touch stay so, which makes their conversion one loop.
  const std::int64_t stride = runs.columns <= 32 || !padded ? runs.columns : Scratch::stride_for(runs.columns);
  float* data = scratch.reserve(runs.rows * stride);
  if (packed) {
    const Cover rows = column_major ? packed->transposed() : *packed;
    for (std::int64_t row = 0; row < runs.rows; ++row) rows.load_row(row, runs.columns, data + row * stride);
  } else if (sparse) {
    sparse->load(data, stride);
  } else {
    load_real(runs, data, stride);
  }
  const auto oriented = [&](const Cover& cover) { return column_major ? cover.transposed() : cover; };
  if (zero_points) apply_cover(data, stride, runs, oriented(*zero_points), std::minus<>());
  if (scales) apply_cover(data, stride, runs, oriented(*scales), std::multiplies<>());
  return {data, block.rows, block.columns, stride, column_major};
}

}  // namespace

OperandBlock OperandBlock::part(Range rows, Range columns) const {
  const bool has_data = !packed && !sparse;
  OperandBlock result{
      has_data ? values.part(rows, columns) : values.part({0, rows.size}, {0, columns.size}), {}, {}, sparse};
  if (packed) result.packed = packed->from(rows.first, columns.first);
  if (scales) result.scales = scales->from(rows.first, columns.first);
  if (zero_points) result.zero_points = zero_points->from(rows.first, columns.first);
  if (sparse) {
    const Range ks = sparse->are_columns ? rows : columns;
    result.sparse->ks = {sparse->ks.first + ks.first, ks.size};
  }
  return result;
}

std::optional<Factor> in_place(const Block& block) {
  // Below this stride a block spans less than 2 GiB, so a library's 32-bit offsets are safe.
  constexpr std::int64_t max_stride = 1 << 18;
  const bool column_major = block.column_major();
  const Block runs = column_major ? block.transposed() : block;
  const std::int64_t stride = runs.rows == 1 ? runs.columns : runs.row_stride;
  if ((runs.column_stride != 1 && runs.columns > 1) || stride < runs.columns || stride >= max_stride) return {};
  return Factor{block.data, block.rows, block.columns, stride, column_major};
}

Factor widened(const OperandBlock& operand, Scratch& scratch) { return widen(operand, true, scratch); }

std::optional<Factor> without_gaps(const OperandBlock& operand, DType dtype, Scratch& scratch) {
  const bool is_plain = operand.values.dtype == dtype && !operand.scales && !operand.sparse;
  const std::optional<Factor> plain = is_plain ? in_place(operand.values) : std::nullopt;
  if (!plain && dtype == DType::float32) return widen(operand, false, scratch);
  thread_local Scratch wide;
  Factor factor = plain ? *plain : widen(operand, false, wide);
  const std::int64_t length = factor.column_major ? factor.rows : factor.columns;
  if (plain && factor.stride == length) return factor;
  const std::int64_t lines = factor.column_major ? factor.columns : factor.rows, size = size_of(dtype);
  auto* copy = reinterpret_cast<std::byte*>(scratch.reserve(ceil_div(lines * length * size, sizeof(float))));
  if (plain) {
    for (std::int64_t line = 0; line < lines; ++line)
      std::copy_n(operand.values.data + line * factor.stride * size, length * size, copy + line * length * size);
  } else {
    if (operand.scales && has_small_values(static_cast<const float*>(factor.data), lines * length)) return {};
    store({copy, dtype, lines, length, length, 1}, const_cast<void*>(factor.data), length);
  }
  return Factor{copy, factor.rows, factor.columns, length, factor.column_major};
}

}  // namespace gemmsmith::cpu
