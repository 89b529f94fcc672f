#include "cpu/tiled_product.hpp"

#include <algorithm>
#include <atomic>
#include <functional>

#include "core/arithmetic.hpp"
#include "cpu/backend.hpp"
#include "cpu/scratch.hpp"
#include "cpu/thread_pool.hpp"
#include "cpu/tile_epilogue.hpp"
#include "cpu/tile_product.hpp"
#include "problem/reductions.hpp"

namespace gemmsmith::cpu {
namespace {

problem::Product writing_in_order(const problem::Product& product) {
  return outputs_are_column_major(product) && can_transpose(product) ? transposed(product) : product;
}

/// Narrow rows are not padded, so that the epilogue reads a strip of them as one run.
std::int64_t stride_of_sums(std::int64_t columns) { return columns <= 32 ? columns : Scratch::stride_for(columns); }

}  // namespace

TiledProduct::TiledProduct(const problem::Product& product, const Config& config)
    : product_(writing_in_order(product)),
      config_(config),
      tiling_(choose_tiling(product_, config.bfloat16 != nullptr && product.a.dtype == DType::bfloat16)),
      finishing_(problem::defer_reductions(product_, {tiling_.rows, tiling_.columns})),
      strips_(arrange(product_)),
      sums_stride_(stride_of_sums(tiling_.columns * product_.epilogue.acc_lanes)),
      sums_size_(Scratch::stride_for(tiling_.rows * sums_stride_)) {}

void TiledProduct::run(const problem::Bindings& bindings, Stream /*stream*/) const {
  if (tiling_.splits > 1) return run_split(bindings, thread_count());
  run_whole(bindings, thread_count());
}

void TiledProduct::run_whole(const problem::Bindings& bindings, int threads) const {
  parallel_for(ceil_div(tiling_.count, tiling_.per_task), threads, [&](std::int64_t task) {
    thread_local Scratch scratch;
    const Sums sums{scratch.reserve(sums_size_), sums_stride_};
    const Range tiles = Range{0, tiling_.count}.piece(task * tiling_.per_task, tiling_.per_task);
    for (std::int64_t index = tiles.first; index < tiles.end(); ++index) {
      const Tile tile = tiling_.tile(product_, index);
      multiply_tile(product_, bindings, config_, tile, {0, product_.depth}, tiling_.depth, sums);
      finish_tile(product_, bindings, strips_, tiling_, tile, sums);
    }
  });
}

/// Whichever thread completes a tile's last part adds the parts up, always in the order of k.
void TiledProduct::run_split(const problem::Bindings& bindings, int threads) const {
  thread_local Scratch scratch;
  const std::int64_t splits = tiling_.splits;
  float* parts = scratch.reserve(tiling_.count * splits * sums_size_);
  std::vector<std::atomic<int>> completed(tiling_.count);
  parallel_for(tiling_.count * splits, threads, [&](std::int64_t task) {
    const std::int64_t index = task / splits;
    const Tile tile = tiling_.tile(product_, index);
    multiply_tile(product_, bindings, config_, tile, tiling_.split(product_, task % splits), tiling_.depth,
                  {parts + task * sums_size_, sums_stride_});
    if (++completed[index] < splits) return;
    float* total = parts + index * splits * sums_size_;
    for (std::int64_t part = 1; part < splits; ++part) {
      std::transform(total, total + tile.rows.size * sums_stride_, total + part * sums_size_, total, std::plus<>());
    }
    finish_tile(product_, bindings, strips_, tiling_, tile, {total, sums_stride_});
  });
}

std::string TiledProduct::describe() const {
  using std::to_string;
  if (product_.epilogue.folds_inputs()) return "fold the partial results of a reduction";
  return "multiply and apply the epilogue in " + to_string(tiling_.count) + (tiling_.count == 1 ? " tile" : " tiles") +
         " of " + to_string(tiling_.rows) + "x" + to_string(tiling_.columns * product_.epilogue.acc_lanes) +
         (tiling_.splits > 1 ? ", with K in " + to_string(tiling_.splits) + " parts" : "");
}

}  // namespace gemmsmith::cpu
