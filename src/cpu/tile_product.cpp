#include "cpu/tile_product.hpp"

#include <algorithm>

#include "cpu/indexed_rows.hpp"
#include "cpu/operand.hpp"

namespace gemmsmith::cpu {
namespace {

/// One block of A, which is widened at most once however many panels it meets.
class LeftFactor {
 public:
  explicit LeftFactor(const Block& block) : block_(block) {}

  const Factor& as_float32() {
    thread_local Scratch scratch;
    if (!factor_ && block_.dtype == DType::float32) factor_ = in_place(block_);
    if (!factor_) factor_ = widened(block_, scratch);
    return *factor_;
  }
  const Block& block() const { return block_; }

 private:
  Block block_;
  std::optional<Factor> factor_;
};

Factor right_as_float32(const Block& b, bool padded) {
  thread_local Scratch scratch;
  const auto factor = b.dtype == DType::float32 && !padded ? in_place(b) : std::nullopt;
  return factor ? *factor : widened(b, scratch);
}

void multiply_blocks(const Config& config, LeftFactor& a, const Block& b, const Sums& sums, bool add) {
  if (config.bfloat16 != nullptr && b.dtype == DType::bfloat16) {
    const auto left = in_place(a.block());
    const auto right = in_place(b);
    if (left && right) return config.bfloat16(*left, *right, sums, add);
  }
  const bool padded = config.needs_padded_b && !b.column_major() && a.block().rows > thin_size && b.row_stride > 128;
  config.float32(a.as_float32(), right_as_float32(b, padded), sums, add);
}

/// Some rows and k of A. Gathered ones last until the thread's next call.
Block left_block(const problem::Product& product, const problem::Bindings& bindings, const Block& a, Range rows,
                 Range ks) {
  if (!product.gather) return a.part(rows, ks);
  thread_local Scratch scratch;
  const Block indices = block_of(*product.gather, bindings, {}, 0);
  if (product.is_ragged(problem::Groups::Axis::depth)) {
    return gathered_rows(a.part(rows, {0, a.columns}).transposed(), indices.part(ks, {0, 1}), scratch).transposed();
  }
  return gathered_rows(a.part({0, a.rows}, ks), indices.part(rows, {0, 1}), scratch);
}

/// Adds, or with `add` false sets, one tile of `a` · `panels` over the range `depth` of their k.
void multiply_segment(const problem::Product& product, const problem::Matrix& a,
                      const std::vector<problem::Matrix>& panels, const problem::Bindings& bindings,
                      const Config& config, const Tile& tile, Range depth, std::int64_t step, const Sums& sums,
                      bool add) {
  const int lanes_per_panel = product.epilogue.acc_interleaved ? product.epilogue.acc_lanes : 1;
  const Range columns{tile.columns.first * lanes_per_panel, tile.columns.size * lanes_per_panel};
  const Block whole_a = block_of(a, bindings, product.batch, tile.batch);
  for (std::int64_t k = depth.first; k < depth.end(); k += step) {
    const Range ks = depth.piece(k, step);
    LeftFactor left(left_block(product, bindings, whole_a, tile.rows, ks));
    Sums panel_sums = sums;
    for (const problem::Matrix& panel : panels) {
      const Block b = block_of(panel, bindings, product.batch, tile.batch).part(ks, columns);
      multiply_blocks(config, left, b, panel_sums, add || k != depth.first);
      panel_sums.data += columns.size;
    }
  }
}

}  // namespace

void multiply_tile(const problem::Product& product, const problem::Bindings& bindings, const Config& config,
                   const Tile& tile, std::int64_t step, const Sums& sums) {
  const Range depth = tile.depth;
  if (depth.size == 0) {
    for (std::int64_t row = 0; row < tile.rows.size; ++row) {
      std::fill_n(sums.data + row * sums.stride, tile.columns.size * product.epilogue.acc_lanes, 0.0F);
    }
    if (product.row_sum) add_row_sum(product, bindings, tile, sums);
    return;
  }
  const std::int64_t seam = product.rest ? product.a.columns : product.depth;
  const Range before{depth.first, std::clamp<std::int64_t>(seam - depth.first, 0, depth.size)};
  multiply_segment(product, product.a, product.b, bindings, config, tile, before, step, sums, false);
  if (!product.rest) return;
  const Range after{before.end() - seam, depth.size - before.size};
  multiply_segment(product, product.rest->a, product.rest->b, bindings, config, tile, after, step, sums,
                   before.size > 0);
}

Block lane_of_sums(const epilogue::Program& program, const Tile& tile, const Sums& sums, int lane) {
  float* first = sums.data + (program.acc_interleaved ? lane : lane * tile.columns.size);
  return {.data = reinterpret_cast<std::byte*>(first),
          .rows = tile.rows.size,
          .columns = tile.columns.size,
          .row_stride = sums.stride,
          .column_stride = program.acc_interleaved ? program.acc_lanes : 1};
}

}  // namespace gemmsmith::cpu
