#include "cpu/operand.hpp"

namespace gemmsmith::cpu {

std::optional<Factor> in_place(const Block& block) {
  // Below this stride a block spans less than 2 GiB, so a library's 32-bit offsets are safe.
  constexpr std::int64_t max_stride = 1 << 18;
  const bool column_major = block.column_major();
  const Block runs = column_major ? block.transposed() : block;
  const std::int64_t stride = runs.rows == 1 ? runs.columns : runs.row_stride;
  if ((runs.column_stride != 1 && runs.columns > 1) || stride < runs.columns || stride >= max_stride) return {};
  return Factor{block.data, block.rows, block.columns, stride, column_major};
}

Factor widened(const Block& block, Scratch& scratch) {
  const bool column_major = block.column_major();
  const Block runs = column_major ? block.transposed() : block;
  // Short runs that touch stay so, which makes their conversion one loop.
  const std::int64_t stride = runs.columns <= 32 ? runs.columns : Scratch::stride_for(runs.columns);
  float* data = scratch.reserve(runs.rows * stride);
  load(runs, data, stride);
  return {data, block.rows, block.columns, stride, column_major};
}

}  // namespace gemmsmith::cpu
