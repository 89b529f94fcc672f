#include "cpu/tile_product.hpp"

#include <algorithm>
#include <bit>
#include <functional>

#include "cpu/indexed_rows.hpp"
#include "cpu/operand.hpp"
#include "epilogue/cpu_functions.hpp"

namespace gemmsmith::cpu {
namespace {

/// Sums that are int32 lie in the same memory as those that are floats. They wrap around, as on a GPU.
constexpr float add_as_integers(float a, float b) {
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(a) + std::bit_cast<std::uint32_t>(b));
}

/// One block of A, which is widened at most once however many panels it meets.
class LeftFactor {
 public:
  LeftFactor(const Block& block, const std::optional<Cover>& scales) : block_(block), scales_(scales) {}

  const Factor& as_float32() {
    thread_local Scratch scratch;
    if (!factor_ && block_.dtype == DType::float32) factor_ = in_place(block_);
    if (!factor_) factor_ = widened(block_, scales_, scratch);
    return *factor_;
  }
  const Block& block() const { return block_; }

 private:
  Block block_;
  std::optional<Cover> scales_;
  std::optional<Factor> factor_;
};

Factor right_as_float32(const Block& b, const std::optional<Cover>& scales, bool padded) {
  thread_local Scratch scratch;
  const auto factor = b.dtype == DType::float32 && !padded ? in_place(b) : std::nullopt;
  return factor ? *factor : widened(b, scales, scratch);
}

void multiply_blocks(const Config& config, LeftFactor& a, const Block& b, const std::optional<Cover>& b_scales,
                     const Sums& sums, bool add) {
  if (config.bfloat16 != nullptr && a.block().dtype == DType::bfloat16 && b.dtype == DType::bfloat16) {
    const auto left = in_place(a.block());
    const auto right = in_place(b);
    if (left && right) return config.bfloat16(*left, *right, sums, add);
  }
  const bool padded = config.needs_padded_b && !b.column_major() && a.block().rows > thin_size && b.row_stride > 128;
  config.float32(a.as_float32(), right_as_float32(b, b_scales, padded), sums, add);
}

/// The products of this many pairs of int8 have a sum of at most 2^24, so in fp32 it is exact in any order.
constexpr std::int64_t exact_depth = 1024;

/// The same for `sums` that hold int32, over at most `exact_depth` k.
void multiply_integers(const Config& config, LeftFactor& a, const Block& b, const Sums& sums, bool add) {
  thread_local Scratch scratch;
  const std::int64_t rows = a.block().rows;
  const std::int64_t stride = Scratch::stride_for(b.columns);
  const Sums part{scratch.reserve(rows * stride), stride};
  multiply_blocks(config, a, b, {}, part, false);
  epilogue::vectorised([&, columns = b.columns] {
    for (std::int64_t row = 0; row < rows; ++row) {
      const float* terms = part.data + row * stride;
      float* __restrict totals = sums.data + row * sums.stride;
      for (std::int64_t i = 0; i < columns; ++i) {
        totals[i] = add_as_integers(add ? totals[i] : 0, std::bit_cast<float>(static_cast<std::int32_t>(terms[i])));
      }
    }
  });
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
  const auto scales = [&](const problem::Matrix* matrix, std::int64_t row, std::int64_t column) {
    return matrix != nullptr ? std::optional(Cover(*matrix, product, bindings, tile.batch).from(row, column))
                             : std::nullopt;
  };
  const bool in_integers = product.epilogue.acc_type == epilogue::Type::integer;
  if (in_integers) step = std::min(step, exact_depth);
  for (std::int64_t k = depth.first; k < depth.end(); k += step) {
    const Range ks = depth.piece(k, step);
    LeftFactor left(left_block(product, bindings, whole_a, tile.rows, ks),
                    scales(product.a_scales ? &*product.a_scales : nullptr, tile.rows.first, k));
    Sums panel_sums = sums;
    for (std::size_t panel = 0; panel < panels.size(); ++panel) {
      const Block b = block_of(panels[panel], bindings, product.batch, tile.batch).part(ks, columns);
      if (in_integers) {
        multiply_integers(config, left, b, panel_sums, add || k != depth.first);
      } else {
        const problem::Matrix* b_scales = product.b_scales.empty() ? nullptr : &product.b_scales[panel];
        multiply_blocks(config, left, b, scales(b_scales, k, columns.first), panel_sums, add || k != depth.first);
      }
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
