#include "cpu/tiled_product.hpp"

#include <atomic>
#include <utility>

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
  // A single row is never column-major, so transposing would cut a row's reductions up in a way that depends on M.
  if (product.batch_invariant) return product;
  return outputs_are_column_major(product) && can_transpose(product) ? transposed(product) : product;
}

}  // namespace

TiledProduct::TiledProduct(const problem::Product& product, const Config& config)
    : product_(writing_in_order(product)),
      config_(fitted(config, product_)),
      tiling_(choose_tiling(product_, config_.packing)),
      finishing_(problem::defer_reductions(product_, {tiling_.rows, tiling_.columns})),
      strips_(arrange(product_)),
      sums_stride_(config_.stride_of_sums(tiling_.columns * product_.epilogue.acc_lanes)),
      sums_size_(Scratch::stride_for(tiling_.rows * sums_stride_)) {}

void TiledProduct::run(const problem::Bindings& bindings, Stream /*stream*/) const {
  const int threads = thread_count();
  const Schedule schedule(product_, tiling_, bindings);
  if (schedule.splits() > 1) {
    run_split(schedule, bindings, threads);
  } else {
    run_whole(schedule, bindings, threads);
  }
  if (schedule.unused_rows().size > 0) clear_rows(schedule.unused_rows(), bindings, threads);
}

void TiledProduct::run_whole(const Schedule& schedule, const problem::Bindings& bindings, int threads) const {
  parallel_for(schedule.tasks(), threads, [&](std::int64_t task) {
    thread_local Scratch scratch;
    const Sums sums{scratch.reserve(sums_size_), sums_stride_};
    const Range tiles = schedule.task(task);
    for (std::int64_t index = tiles.first; index < tiles.end(); ++index) {
      const Tile tile = schedule.tile(index);
      multiply_tile(product_, bindings, config_, tile, tiling_.depth, sums);
      finish_tile(product_, bindings, strips_, tiling_, tile, sums);
    }
  });
}

/// Whichever thread completes a tile's last part adds the parts up, always in the order of k.
void TiledProduct::run_split(const Schedule& schedule, const problem::Bindings& bindings, int threads) const {
  // It is taken out while in use, because an interrupt check may make another call on this thread.
  thread_local Scratch kept;
  Scratch scratch = std::exchange(kept, {});
  const std::int64_t splits = schedule.splits();
  float* parts = scratch.reserve(schedule.count() * splits * sums_size_);
  std::vector<std::atomic<int>> completed(schedule.count());
  parallel_for(schedule.count() * splits, threads, [&](std::int64_t task) {
    const std::int64_t index = task / splits;
    const Tile tile = schedule.part(index, task % splits);
    multiply_tile(product_, bindings, config_, tile, tiling_.depth, {parts + task * sums_size_, sums_stride_});
    if (++completed[index] < splits) return;
    float* total = parts + index * splits * sums_size_;
    for (std::int64_t part = 1; part < splits; ++part) {
      add_sums(product_.epilogue, total + part * sums_size_, tile.rows.size * sums_stride_, total);
    }
    finish_tile(product_, bindings, strips_, tiling_, tile, {total, sums_stride_});
  });
  kept = std::move(scratch);
}

void TiledProduct::clear_rows(Range rows, const problem::Bindings& bindings, int threads) const {
  constexpr std::int64_t task_elements = 1 << 18;
  for (const problem::Matrix& output : product_.outputs) {
    if (!output.zero_unused_rows) continue;
    const Block whole = block_of(output, bindings, {}, 0);
    const std::int64_t step = ceil_div(task_elements, whole.columns);
    parallel_for(ceil_div(rows.size, step), threads, [&](std::int64_t task) {
      clear(whole.part(rows.piece(rows.first + task * step, step), {0, whole.columns}));
    });
  }
}

std::string TiledProduct::describe() const {
  using std::to_string;
  if (product_.epilogue.folds_inputs()) return "fold the partial results of a reduction";
  const std::string size = to_string(tiling_.rows) + "x" + to_string(tiling_.columns * product_.epilogue.acc_lanes);
  const std::string action = std::string(product_.gather ? "gather, " : "") + "multiply and apply the epilogue in ";
  if (product_.groups) {
    return action + "tiles of " + size + ", over " + to_string(product_.batch[0]) + " group(s) of " +
           (product_.is_ragged(problem::Groups::Axis::depth) ? "k" : "rows");
  }
  return action + to_string(tiling_.count) + (tiling_.count == 1 ? " tile of " : " tiles of ") + size +
         (tiling_.splits > 1 ? ", with K in " + to_string(tiling_.splits) + " parts" : "");
}

}  // namespace gemmsmith::cpu
