#include "cpu/tiling.hpp"

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "core/arithmetic.hpp"
#include "cpu/multiplier.hpp"

namespace gemmsmith::cpu {
namespace {

using problem::Product;

/// Costs count multiply-adds. This many take some tens of microseconds, as waking a thread does.
constexpr std::int64_t task_cost = 2'000'000;

std::int64_t tile_cost(const Product& product, const Tiling& tiling) {
  constexpr std::int64_t per_tile = 5'000, per_load = 8, per_instruction = 4;
  const std::int64_t columns = tiling.columns * product.epilogue.acc_lanes;
  const std::int64_t per_k = tiling.rows * columns + (tiling.rows + columns) * per_load;
  const std::int64_t instructions = std::ssize(product.epilogue.code) + std::ssize(product.epilogue.stores);
  return per_tile + per_k * product.depth + tiling.rows * tiling.columns * instructions * per_instruction;
}

/// The size of the fewest pieces of about `limit` that cover `extent` evenly, in whole cache lines.
std::int64_t even_size(std::int64_t extent, std::int64_t limit) {
  return std::min(extent, round_up(ceil_div(extent, ceil_div(extent, limit)), 16));
}

/// `columns` counts those of all lanes together.
Tiling tiling_within(const Product& product, std::int64_t rows, std::int64_t columns, std::int64_t depth) {
  Tiling tiling{.rows = even_size(product.rows, rows),
                .columns = even_size(product.width, ceil_div(columns, product.epilogue.acc_lanes)),
                .depth = even_size(std::max<std::int64_t>(product.depth, 1), depth)};
  tiling.count =
      element_count(product.batch) * ceil_div(product.rows, tiling.rows) * ceil_div(product.width, tiling.columns);
  return tiling;
}

/// Tiles for a product whose time goes into reading one large operand. Its blocks are long in the direction of its
/// memory, for the prefetcher, and stay in cache between being widened and being multiplied.
std::optional<Tiling> streaming_tiling(const Product& product) {
  constexpr std::int64_t few = 32, block_elements = 65'536;
  const std::int64_t columns = product.width * product.epilogue.acc_lanes;
  const problem::Matrix large = product.rows <= columns ? product.b.front().transposed() : product.a;
  const bool along_k = std::abs(large.column_stride) < std::abs(large.row_stride);
  if (std::min(product.rows, columns) > (along_k ? thin_size : few)) return {};
  const std::int64_t run = is_thin(product) ? 4096 : 1024;
  const std::int64_t wanted = along_k ? block_elements / std::clamp<std::int64_t>(product.depth, 64, run) : run;
  const std::int64_t side = std::min(wanted, std::max(product.rows, columns));
  return tiling_within(product, side, side, block_elements / std::max<std::int64_t>(side, 8));
}

/// Large tiles load the operands less often, and small ones share out better. The smaller they are, the fewer will do.
Tiling square_tiling(const Product& product, bool unwidened) {
  // Matrix units are so fast that passes over the sums would dominate, so they take k in long runs, of narrow tiles.
  const std::int64_t depth = unwidened ? 2048 : 256;
  for (std::int64_t side = 512;; side /= 2) {
    const Tiling tiling = unwidened ? tiling_within(product, 2 * side, std::min<std::int64_t>(side, 256), depth)
                                    : tiling_within(product, side, side, depth);
    if (tiling.count >= (side / 64) * (side / 64) || tile_cost(product, tiling) < 2 * task_cost) return tiling;
  }
}

std::int64_t choose_splits(const Product& product, const Tiling& tiling) {
  constexpr std::int64_t enough_tiles = 16, most_parts = 64;
  if (tiling.count >= enough_tiles) return 1;
  const std::int64_t least_depth = is_thin(product) ? 128 : 512;  // Keeps the adding of the parts cheap.
  const std::int64_t worthwhile = std::min(product.depth / least_depth, tile_cost(product, tiling) / task_cost);
  return std::clamp<std::int64_t>(worthwhile, 1, most_parts / tiling.count);
}

}  // namespace

Tile Tiling::tile(const Product& product, std::int64_t index) const {
  const std::int64_t across = ceil_div(product.width, columns);
  const std::int64_t down = ceil_div(product.rows, rows);
  return {.batch = index / across / down,
          .rows = Range{0, product.rows}.piece(index / across % down * rows, rows),
          .columns = Range{0, product.width}.piece(index % across * columns, columns)};
}

Range Tiling::split(const Product& product, std::int64_t index) const {
  const auto start = [&](std::int64_t part) {
    return std::min(product.depth, round_up(product.depth * part / splits, 32));
  };
  return {start(index), start(index + 1) - start(index)};
}

bool is_thin(const Product& product) {
  return std::min(product.rows, product.width * product.epilogue.acc_lanes) <= thin_size;
}

Tiling choose_tiling(const Product& product, bool unwidened) {
  Tiling tiling = streaming_tiling(product).value_or(square_tiling(product, unwidened));
  tiling.splits = choose_splits(product, tiling);
  const std::int64_t per_task = ceil_div(task_cost, tile_cost(product, tiling));
  tiling.per_task = tiling.count < 2 * per_task ? tiling.count : per_task;
  return tiling;
}

}  // namespace gemmsmith::cpu
