#include "cpu/tiling.hpp"

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "core/arithmetic.hpp"
#include "cpu/multiplier.hpp"

namespace gemmsmith::cpu {
namespace {

using problem::Product;
using Axis = problem::Groups::Axis;

Tile whole_tile(const Product& product, const Tiling& tiling) {
  return {.rows = {0, tiling.rows}, .columns = {0, tiling.columns}, .depth = {0, product.depth}};
}

/// The size of the fewest pieces of about `limit` that cover `extent` evenly, by default in whole cache lines.
std::int64_t even_size(std::int64_t extent, std::int64_t limit, std::int64_t multiple = 16) {
  return std::min(extent, round_up(ceil_div(extent, ceil_div(extent, limit)), multiple));
}

std::int64_t count_tiles(const Product& product, const Tiling& tiling) {
  return product.matrices() * ceil_div(product.rows, tiling.rows) * ceil_div(product.width, tiling.columns);
}

/// `columns` counts those of all lanes together.
Tiling tiling_within(const Product& product, std::int64_t rows, std::int64_t columns, std::int64_t depth) {
  Tiling tiling{.rows = even_size(product.rows, rows),
                .columns = even_size(product.width, ceil_div(columns, product.epilogue.acc_lanes)),
                .depth = even_size(std::max<std::int64_t>(product.depth, 1), depth)};
  tiling.count = count_tiles(product, tiling);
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
Tiling square_tiling(const Product& product) {
  for (std::int64_t side = 512;; side /= 2) {
    const Tiling tiling = tiling_within(product, side, side, widened_depth);
    if (tiling.count >= (side / 64) * (side / 64) || tile_cost(product, whole_tile(product, tiling)) < 2 * task_cost)
      return tiling;
  }
}

/// Whether a packed product reads A where it lies, if a step has all of K.
bool has_gapless_a(const Product& product, DType dtype) {
  const problem::Matrix& a = product.a;
  return a.dtype == dtype && a.column_stride == 1 && a.row_stride == a.columns && !product.gather &&
         !product.is_sparse();
}

/// Tall tiles of whole slabs, since each packs its own B. Long steps of k follow a weight's memory, and spare a copy of
/// A.
Tiling packed_tiling(const Product& product, DType dtype) {
  constexpr std::int64_t kib = 1024, enough_tiles = 16;
  const std::int64_t size = size_of(dtype);
  const std::int64_t slab = slab_columns / (product.epilogue.acc_interleaved ? product.epilogue.acc_lanes : 1);
  const auto within = [&](std::int64_t rows, std::int64_t slabs, std::int64_t depth) {
    Tiling tiling{.rows = even_size(product.rows, rows),
                  .columns = even_size(product.width, slabs * slab, slab),
                  .depth = even_size(product.depth, depth, 32)};
    tiling.count = count_tiles(product, tiling);
    return tiling;
  };
  const bool is_few = product.rows <= few_rows;
  if (is_few && product.b.front().column_stride == 1) {
    const std::int64_t slabs = std::min<std::int64_t>(ceil_div(product.width, slab), 32);
    return within(few_rows, slabs, 512 * kib / (slabs * slab_columns * size));
  }
  const bool copies_much = !is_few && !has_gapless_a(product, dtype);
  // The rounding error of a library's sum grows with its length, which shows in float32.
  const std::int64_t depth =
      even_size(product.depth, dtype == DType::float32 ? widened_depth : (copies_much ? 4 : 32) * kib / size, 32);
  // With few rows, packed weights must stay in the cache. With many, each pass over A must do enough work.
  const std::int64_t room = (is_few ? 256 : 2048) * kib / (depth * slab_columns * size);
  // Each tile transposes a column-major A, so those are wide.
  const bool transposes_a = product.a.is_column_major();
  std::int64_t slabs = std::clamp<std::int64_t>(room, 1, is_few || transposes_a ? 16 : 4);
  // A narrow B costs little to pack again, and a shorter copy of A stays in the cache.
  std::int64_t rows = std::clamp<std::int64_t>(4 * product.width, 128, 1024);
  for (;;) {
    const Tiling tiling = within(rows, slabs, depth);
    const bool is_small = tile_cost(product, whole_tile(product, tiling)) < 2 * task_cost;
    if (tiling.count >= enough_tiles || is_small || (slabs == 1 && tiling.rows <= 128)) return tiling;
    (slabs > 1 && tiling.rows <= (transposes_a ? 1 : 4) * slabs * slab_columns ? slabs : rows) /= 2;
  }
}

Tiling tile_sizes(const Product& product, const std::optional<Packing>& packing) {
  // A reduction along a row has a partial result per tile, so their columns must not follow the number of rows.
  if (product.batch_invariant) return tiling_within(product, 256, 128, widened_depth);
  if (!packing) return streaming_tiling(product).value_or(square_tiling(product));
  // Promotion passes over the sums in each step, so they must stay in the cache.
  return packing->promotes ? tiling_within(product, 256, 256, promoted_depth) : packed_tiling(product, packing->dtype);
}

/// A size that covers an average group grows, so that one a little longer is not cut in two, nor a long one in slivers.
std::int64_t with_room(std::int64_t size, std::int64_t average, std::int64_t extent) {
  constexpr std::int64_t least = 64;
  if (size < average) return size;
  return std::min(extent, std::max(least, round_up(average + average / 4, 16)));
}

}  // namespace

std::int64_t tile_cost(const Product& product, const Tile& tile) {
  constexpr std::int64_t per_tile = 5'000, per_load = 8, per_instruction = 4;
  const std::int64_t rows = tile.rows.size;
  const std::int64_t columns = tile.columns.size * product.epilogue.acc_lanes;
  const std::int64_t per_k = rows * columns + (rows + columns) * per_load;
  const std::int64_t instructions = std::ssize(product.epilogue.code) + std::ssize(product.epilogue.stores);
  const std::int64_t rows_read = tile.pieces.size + (product.row_sum ? rows * product.row_sum->indices.columns : 0);
  return per_tile + per_k * tile.depth.size + rows_read * columns * per_load +
         rows * tile.columns.size * instructions * per_instruction;
}

std::int64_t choose_splits(const Product& product, const Tile& largest, std::int64_t count) {
  constexpr std::int64_t enough_tiles = 16, most_parts = 64;
  if (count >= enough_tiles || product.batch_invariant) return 1;
  const std::int64_t least_depth = is_thin(product) ? 128 : 512;  // Keeps the adding of the parts cheap.
  const std::int64_t worthwhile = std::min(largest.depth.size / least_depth, tile_cost(product, largest) / task_cost);
  return std::clamp<std::int64_t>(worthwhile, 1, most_parts / count);
}

Product typical(Product product) {
  if (product.is_ragged(Axis::rows)) {
    product.batch[0] = std::clamp<std::int64_t>(product.rows, 1, product.batch[0]);
    product.rows = ceil_div(product.rows, product.batch[0]);
  } else if (product.is_ragged(Axis::depth)) {
    // A few groups may have most of K, and then their tiles alone must go round.
    constexpr std::int64_t busy_groups = 4;
    product.depth = ceil_div(product.depth, product.batch[0]);
    product.batch[0] = std::min(product.batch[0], busy_groups);
  }
  product.groups.reset();
  return product;
}

bool is_thin(const Product& product) {
  return std::min(product.rows, product.width * product.epilogue.acc_lanes) <= thin_size;
}

Tiling choose_tiling(const Product& product, const std::optional<Packing>& packing) {
  if (product.groups) {
    const Product average = typical(product);
    Tiling tiling = tile_sizes(average, packing);
    if (product.is_ragged(Axis::rows)) tiling.rows = with_room(tiling.rows, average.rows, product.rows);
    if (product.is_ragged(Axis::depth)) tiling.depth = with_room(tiling.depth, average.depth, product.depth);
    return tiling;
  }
  Tiling tiling = tile_sizes(product, packing);
  const Tile tile = whole_tile(product, tiling);
  tiling.splits = choose_splits(product, tile, tiling.count);
  const std::int64_t per_task = ceil_div(task_cost, tile_cost(product, tile));
  tiling.per_task = tiling.count < 2 * per_task ? tiling.count : per_task;
  return tiling;
}

}  // namespace gemmsmith::cpu
