#include "cpu/tile_product.hpp"

#include <algorithm>
#include <functional>

#include "cpu/block_product.hpp"
#include "cpu/indexed_rows.hpp"

namespace gemmsmith::cpu {
namespace {

/// Cuts blocks out of the operands of one matrix of the batch.
class OperandReader {
 public:
  OperandReader(const problem::Product& product, const problem::Bindings& bindings, std::int64_t index)
      : product_(product), bindings_(bindings), index_(index) {}

  /// Gathered rows or k last until the thread's next call.
  OperandBlock left(const problem::Matrix& a, Range rows, Range ks) const {
    const problem::Matrix* scales = product_.a_scales ? &*product_.a_scales : nullptr;
    if (product_.a_positions) return sparse_part(a, *product_.a_positions, scales, rows, ks, false);
    if (!product_.gather || a.is_packed()) return part(a, scales, rows, ks, product_.gather.has_value());
    thread_local Scratch scratch;
    const Block whole = block_of(a, bindings_, product_.batch, index_);
    const Block indices = block_of(*product_.gather, bindings_, {}, 0);
    if (product_.is_ragged(problem::Groups::Axis::depth)) {
      return {gathered_rows(whole.part(rows, {0, whole.columns}).transposed(), indices.part(ks, {0, 1}), scratch)
                  .transposed()};
    }
    return {gathered_rows(whole.part({0, whole.rows}, ks), indices.part(rows, {0, 1}), scratch),
            {},
            cover(scales, rows, ks, true)};
  }

  OperandBlock right(const std::vector<problem::Matrix>& panels, std::size_t panel, Range ks, Range columns) const {
    const problem::Matrix* scales = product_.b_scales.empty() ? nullptr : &product_.b_scales[panel];
    if (!product_.b_positions.empty())
      return sparse_part(panels[panel], product_.b_positions[panel], scales, ks, columns, true);
    OperandBlock block = part(panels[panel], scales, ks, columns, false);
    if (!product_.b_zero_points.empty()) block.zero_points = cover(&product_.b_zero_points[panel], ks, columns, false);
    return block;
  }

 private:
  std::optional<Cover> cover(const problem::Matrix* matrix, Range rows, Range columns, bool gathered) const {
    if (matrix == nullptr) return std::nullopt;
    problem::Matrix read = *matrix;
    read.gathered = gathered;
    return Cover(read, product_, bindings_, index_).from(rows.first, columns.first);
  }

  OperandBlock part(const problem::Matrix& values, const problem::Matrix* scales, Range rows, Range columns,
                    bool gathered) const {
    const Block whole = block_of(values, bindings_, product_.batch, index_);
    return {values.is_packed() ? whole.part({0, rows.size}, {0, columns.size}) : whole.part(rows, columns),
            cover(values.is_packed() ? &values : nullptr, rows, columns, gathered),
            cover(scales, rows, columns, gathered)};
  }

  OperandBlock sparse_part(const problem::Matrix& values, const problem::Matrix& positions,
                           const problem::Matrix* scales, Range rows, Range columns, bool is_b) const {
    const auto lines_of = [&](const problem::Matrix& matrix) {
      const Block whole = block_of(is_b ? matrix.transposed() : matrix, bindings_, product_.batch, index_);
      return whole.part(is_b ? columns : rows, {0, whole.columns});
    };
    return {.values = block_of(values, bindings_, product_.batch, index_).part({0, rows.size}, {0, columns.size}),
            .scales = cover(scales, rows, columns, false),
            .sparse = SparseLines{lines_of(values), lines_of(positions), is_b ? rows : columns, is_b}};
  }

  const problem::Product& product_;
  const problem::Bindings& bindings_;
  std::int64_t index_;
};

/// Adds, or with `add` false sets, one tile of `a` · `panels` over the range `depth` of their k.
void multiply_segment(const problem::Product& product, const problem::Matrix& a,
                      const std::vector<problem::Matrix>& panels, const problem::Bindings& bindings,
                      const Config& config, const Tile& tile, Range depth, std::int64_t step, const Sums& sums,
                      bool add) {
  const int lanes_per_panel = product.epilogue.acc_interleaved ? product.epilogue.acc_lanes : 1;
  const Range columns{tile.columns.first * lanes_per_panel, tile.columns.size * lanes_per_panel};
  const OperandReader operands(product, bindings, tile.batch);
  const bool in_integers = product.epilogue.acc_type == epilogue::Type::integer;
  if (in_integers) step = std::min(step, exact_depth);
  const bool promotes = config.packing && config.packing->promotes;
  for (Range ks{depth.first, 0}; ks.end() < depth.end();) {
    ks = depth.piece(ks.end(), promotes ? promoted_depth - ks.end() % promoted_depth : step);
    LeftFactor left(operands.left(a, tile.rows, ks));
    Sums panel_sums = sums;
    for (std::size_t panel = 0; panel < panels.size(); ++panel) {
      (in_integers ? multiply_integers : multiply_blocks)(config, left, operands.right(panels, panel, ks, columns),
                                                          panel_sums, add || ks.first != depth.first);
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

void add_sums(const epilogue::Program& program, const float* part, std::int64_t count, float* total) {
  if (program.acc_type == epilogue::Type::integer) {
    std::transform(total, total + count, part, total, add_as_integers);
  } else {
    std::transform(total, total + count, part, total, std::plus<>());
  }
}

Block lane_of_sums(const epilogue::Program& program, const Tile& tile, const Sums& sums, int lane) {
  float* first = sums.data + (program.acc_interleaved ? lane : lane * tile.columns.size);
  return {.data = reinterpret_cast<std::byte*>(first),
          .dtype = program.acc_type == epilogue::Type::integer ? DType::int32 : DType::float32,
          .rows = tile.rows.size,
          .columns = tile.columns.size,
          .row_stride = sums.stride,
          .column_stride = program.acc_interleaved ? program.acc_lanes : 1};
}

}  // namespace gemmsmith::cpu
