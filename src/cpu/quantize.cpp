// Quantizes in two passes over strips of the source: one finds each block's extremes, and one stores the values.

#include "cpu/quantize.hpp"

#include <bit>
#include <cmath>
#include <mutex>
#include <vector>

#include "core/formats.hpp"
#include "core/mutex.hpp"
#include "core/number_formats.hpp"
#include "cpu/backend.hpp"
#include "cpu/block.hpp"
#include "cpu/schedule.hpp"
#include "cpu/thread_pool.hpp"
#include "problem/block_grid.hpp"

namespace gemmsmith::cpu {
namespace {

using problem::BlockGrid;

/// The bits of a float that is not negative. They rise with it, and NaN's are the greatest.
using Magnitude = std::int32_t;

/// How far a block's elements reach above 0 and below it. NaN may count as either.
struct Extremes {
  Magnitude above = 0, below = 0;

  void add(float x) {
    const auto bits = std::bit_cast<std::int32_t>(x);
    add({bits, bits ^ INT32_MIN});
  }
  void add(const Extremes& other) { *this = {std::max(above, other.above), std::max(below, other.below)}; }
};

float largest_of(DType dtype) { return info_of(format_of(dtype)).largest; }

std::int32_t nearest(float x) { return to_int32(std::nearbyint(x)); }

/// One run. Blocks are numbered row by row, and then along the batch axes on which the scales vary.
class Quantizer {
 public:
  Quantizer(const problem::Quantization& quantization, const problem::Bindings& bindings)
      : quantization_(quantization), bindings_(bindings), grid_(quantization), outer_(quantization.batch) {
    for (int axis = 0; axis < outer_.size(); ++axis) {
      if (grid_.scales.batch_strides[axis] == 0) outer_[axis] = 1;
    }
    outer_strides_ = TensorView(nullptr, DType::float32, outer_).strides;
    for (int axis = 0; axis < outer_.size(); ++axis) outer_strides_[axis] *= outer_[axis] == 1 ? 0 : 1;
    if (quantization.groups)
      (grid_.is_transposed ? columns_ : rows_) =
          read_offsets(quantization.groups->offsets, problem::rules_for(*quantization.groups, false), bindings).back();
  }

  void run() {
    extremes_.resize(element_count(outer_) * grid_.rows.count * grid_.columns.count);
    for_each_tile([&](const Tile& tile) { measure(tile); });
    fit_scales();
    for_each_tile([&](const Tile& tile) { store_values(tile); });
    for (std::int64_t matrix = 0; matrix < element_count(quantization_.batch); ++matrix) {
      const problem::Blocks& byte = grid_.values.blocks;
      clear_unused(bytes_, block_of(bytes_, bindings_, quantization_.batch, matrix), rows_ / byte.rows,
                   columns_ / byte.columns);
    }
    store_per_block(grid_.scales, scales_.data());
    if (grid_.zero_points) store_per_block(*grid_.zero_points, zero_points_.data());
  }

 private:
  static constexpr std::int64_t tile_rows = 32, tile_columns = 1024;

  struct Tile {
    std::int64_t matrix;
    Range rows, columns;
    /// The source's elements, row by row.
    float* elements;
  };

  template <class Visit>
  void for_each_tile(const Visit& visit) const {
    const std::int64_t down = ceil_div(rows_, tile_rows), across = ceil_div(columns_, tile_columns);
    parallel_for(element_count(quantization_.batch) * down * across, thread_count(), [&](std::int64_t index) {
      thread_local std::vector<float> elements(tile_rows * tile_columns);
      const Tile tile{index / across / down, Range{0, rows_}.piece(index / across % down * tile_rows, tile_rows),
                      Range{0, columns_}.piece(index % across * tile_columns, tile_columns), elements.data()};
      load(part_of(grid_.source, tile), tile.elements, tile.columns.size);
      visit(tile);
    });
  }

  Block part_of(const problem::Matrix& matrix, const Tile& tile) const {
    return block_of(matrix, bindings_, quantization_.batch, tile.matrix).part(tile.rows, tile.columns);
  }

  /// Calls `visit(block, elements)` for each part of a row of `tile` that lies in one block, in rising order.
  template <class Visit>
  void for_each_run(const Tile& tile, const Visit& visit) const {
    const std::int64_t first_line = offset_of(tile.matrix, quantization_.batch, outer_strides_) * grid_.rows.count;
    const std::int64_t size = grid_.columns.size, first_cell = tile.columns.first / size;
    float* next = tile.elements;
    for (std::int64_t row = tile.rows.first; row < tile.rows.end(); ++row) {
      const std::int64_t line = (first_line + row / grid_.rows.size) * grid_.columns.count;
      for (std::int64_t cell = first_cell, column = tile.columns.first; column < tile.columns.end(); ++cell) {
        const std::int64_t count = std::min((cell + 1) * size, tile.columns.end()) - column;
        visit(line + cell, std::span(next, count));
        next += count;
        column += count;
      }
    }
  }

  void measure(const Tile& tile) {
    thread_local std::vector<std::pair<std::int64_t, Extremes>> found;
    found.clear();
    for_each_run(tile, [&](std::int64_t block, std::span<const float> elements) {
      Extremes extremes;
      for (const float x : elements) extremes.add(x);
      found.emplace_back(block, extremes);
    });
    const std::lock_guard lock(mutex_);
    for (const auto& [block, extremes] : found) extremes_[block].add(extremes);
  }

  void fit_scales() {
    const float largest = largest_of(grid_.values.dtype);
    const std::int64_t per_matrix = grid_.rows.count * grid_.columns.count;
    for (const auto& [above, below] : extremes_) {
      const auto greatest = std::bit_cast<float>(std::max(above, below)), depth = std::bit_cast<float>(below);
      if (grid_.scales.is_mx_scales()) {
        scales_.push_back(std::bit_cast<float>(std::uint32_t{to_mx_scale(greatest / largest)} << 23));
      } else if (grid_.scales.dtype == DType::float8_e4m3fn) {
        const float global = global_scale(std::ssize(scales_) / per_matrix);
        const float scale = greatest / (largest * global);
        scales_.push_back(from_float8_e4m3fn(to_float8_e4m3fn(std::isnan(scale) ? NAN : scale)));
      } else if (grid_.zero_points) {
        scales_.push_back(fitting_scale(std::bit_cast<float>(above) + depth, 2 * largest + 1, quantization_.rule));
        zero_points_.push_back(nearest(depth / scales_.back() - (largest + 1)));
      } else {
        scales_.push_back(fitting_scale(greatest, largest, quantization_.rule));
      }
    }
  }

  float global_scale(std::int64_t matrix) const {
    float scale = 1;
    if (const auto& given = quantization_.global_scale)
      load(block_of(*given, bindings_, quantization_.batch, matrix).part({0, 1}, {0, 1}), &scale, 1);
    return scale;
  }

  void store_values(const Tile& tile) const {
    const DType dtype = grid_.values.dtype;
    const float global = global_scale(tile.matrix);
    for_each_run(tile, [&](std::int64_t block, std::span<float> elements) {
      const float scale = scales_[block] * global, inverse = scale == 0 ? 0 : 1 / scale;
      const std::int32_t zero_point = grid_.zero_points ? zero_points_[block] : 0;
      if (dtype == DType::int8) {
        for (float& x : elements) x = std::bit_cast<float>(std::clamp(nearest(x / scale) + zero_point, -128, 127));
      } else if (dtype == DType::int4_x2) {
        for (float& x : elements) x = static_cast<float>(nearest(x / scale) + zero_point);
      } else {
        // A GPU's NaN has no sign.
        for (float& x : elements) x = std::isnan(x * inverse) ? NAN : x * inverse;
      }
    });
    grid_.values.is_packed() ? store_pairs(tile) : store(part_of(grid_.values, tile), tile.elements, tile.columns.size);
  }

  /// A tile's sides are even along the axis on which two elements share a byte.
  void store_pairs(const Tile& tile) const {
    const problem::Blocks& byte = grid_.values.blocks;
    const Block to = part_of(bytes_, {tile.matrix,
                                      {tile.rows.first / byte.rows, tile.rows.size / byte.rows},
                                      {tile.columns.first / byte.columns, tile.columns.size / byte.columns},
                                      nullptr});
    const PairCodec& codec = *codec_of(grid_.values.dtype);
    const std::int64_t to_second = byte.rows > 1 ? tile.columns.size : 1;
    for (std::int64_t row = 0; row < to.rows; ++row) {
      const float* first = tile.elements + row * byte.rows * tile.columns.size;
      for (std::int64_t column = 0; column < to.columns; ++column, first += byte.columns) {
        to.data[row * to.row_stride + column * to.column_stride] =
            static_cast<std::byte>(codec.byte_of(first[0], first[to_second]));
      }
    }
  }

  template <class Word>
  void store_per_block(const problem::Matrix& matrix, Word* words) const {
    const BlockGrid::Axis &down = grid_.rows, &across = grid_.columns;
    const bool is_ragged = quantization_.groups.has_value();
    const std::int64_t rows = is_ragged && !grid_.is_transposed ? ceil_div(rows_, down.size) : down.count;
    const std::int64_t columns = is_ragged && grid_.is_transposed ? ceil_div(columns_, across.size) : across.count;
    for (std::int64_t i = 0; i < element_count(outer_); ++i) {
      std::byte* data = matrix.data(bindings_) + offset_of(i, outer_, matrix.batch_strides) * size_of(matrix.dtype);
      const Block all{data, matrix.dtype, down.count, across.count, matrix.row_stride, matrix.column_stride};
      store(all.part({0, rows}, {0, columns}), words + i * down.count * across.count, across.count);
      clear_unused(matrix, all, rows, columns);
    }
  }

  /// Zeroes what lies beyond the first `rows` or `columns` of `all`, if `matrix` asks for it.
  static void clear_unused(const problem::Matrix& matrix, const Block& all, std::int64_t rows, std::int64_t columns) {
    if (!matrix.zero_unused_rows) return;
    clear(all.part({rows, all.rows - rows}, {0, all.columns}));
    clear(all.part({0, all.rows}, {columns, all.columns - columns}));
  }

  const problem::Quantization& quantization_;
  const problem::Bindings& bindings_;
  BlockGrid grid_;
  problem::Matrix bytes_ = problem::as_bits(grid_.values);
  /// The batch, with size 1 along any axis that lies within a block.
  Dims outer_, outer_strides_;
  /// Those before a ragged end.
  std::int64_t rows_ = grid_.rows.extent, columns_ = grid_.columns.extent;
  Mutex mutex_;
  std::vector<Extremes> extremes_;
  std::vector<float> scales_;
  std::vector<std::int32_t> zero_points_;
};

class PreparedQuantization final : public problem::Executable {
 public:
  explicit PreparedQuantization(const problem::Quantization& quantization) : quantization_(quantization) {}
  std::size_t workspace_bytes() const override { return quantization_.workspace_bytes; }
  void run(const problem::Bindings& bindings, Stream /*stream*/) const override {
    Quantizer(quantization_, bindings).run();
  }

 private:
  problem::Quantization quantization_;
};

}  // namespace

float fitting_scale(float extent, float limit, const epilogue::Quantizing& rule) {
  const float scale = std::max(extent, rule.floor) / limit;
  if (!rule.power_of_two || std::isnan(scale)) return scale;
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(scale) + 0x7FFFFF) & 0x7F800000);
}

std::unique_ptr<problem::Executable> prepare(const problem::Quantization& quantization) {
  return std::make_unique<PreparedQuantization>(quantization);
}

Explanation explain(const problem::Quantization& quantization) {
  return {.arch = "cpu",
          .steps = {{.purpose = "quantize", .config = "quantize"}},
          .workspace_bytes = static_cast<std::size_t>(quantization.workspace_bytes)};
}

}  // namespace gemmsmith::cpu
