#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cuda/plan/common/operand_formats.hpp"
#include "cuda/plan/common/split.hpp"
#include "cuda/plan/portable/kernel.hpp"

namespace gemmsmith::cuda::portable {
namespace {

using problem::Product;

/// How much longer than an H100's the GPU's tensor cores take over a line of 128 bytes.
double tensor_slowness(const Target& target) {
  constexpr int small_shared_bytes = 101376;
  return target.shared_bytes <= small_shared_bytes ? consumer_gpu_slowness : 1;
}

class CostModel {
 public:
  CostModel(const Kernel& kernel, const Product& product, const Target& target)
      : kernel_(kernel), config_(kernel.config), product_(product), target_(target) {}

  /// How many blocks share an SM.
  int resident() const {
    if (kernel_.runs_alone) return 1;
    constexpr int reserved_bytes = 1024, registers = 65536;
    const int per_thread =
        std::min(config_.accumulators() * (promotes(product_) || is_full_float32(product_) ? 3 : 2) + 64, 255);
    return std::max(std::min((target_.shared_bytes + reserved_bytes) / (kernel_.shared_bytes + reserved_bytes),
                             registers / per_thread / config_.threads()),
                    1);
  }

  double tiles(const Sizes& sizes) const {
    const double down = product_.is_ragged(problem::Groups::Axis::rows)
                            ? std::max(static_cast<double>(sizes.rows) / config_.tile_rows + 0.5, 1.0)
                            : static_cast<double>(ceil_div(sizes.rows, config_.tile_rows));
    return down * static_cast<double>(sizes.batch * ceil_div(sizes.columns, config_.tile_columns));
  }

  double one_launch(const Sizes& sizes) const {
    // The blocks of an SM end at about the same time, so the last ones fill a few SMs and leave the others idle.
    const double together = std::min<double>(std::ceil(tiles(sizes) / target_.sms), resident());
    const double waves = std::ceil(tiles(sizes) / target_.sms / together);
    const auto steps = static_cast<double>(ceil_div(sizes.depth, stage_depth_of(product_)));
    const double work = steps * k_step() + finish_per_element * config_.tile_rows * config_.tile_columns / together;
    const double waiting = steps * std::max(step_latency, memory_latency / (kernel_.stages - 1));
    const double compute = waves * (std::max(together * work, waiting) + tile_latency);
    const double bytes = static_cast<double>(sizes.batch * sizes.depth) *
                         (static_cast<double>(sizes.rows) * bytes_per_element(product_, true) +
                          static_cast<double>(sizes.columns) * bytes_per_element(product_, false));
    return start_latency + std::max(compute, bytes / memory_bytes_per_microsecond) + unhidden_compute * compute;
  }

 private:
  /// Each warp reads its share of both operands from shared memory, to which each is written once.
  double k_step() const {
    const double a_lines = config_.tile_rows * (product_.a_positions ? 0.5 : 1);
    const double b_lines = config_.tile_columns * (product_.b_positions.empty() ? 1 : 0.5);
    const double shared = shared_per_line * (a_lines * (config_.warps_across + 1) + b_lines * (config_.warps_down + 1));
    const double products = is_full_float32(product_) ? tf32x3_slowness : product_.is_sparse() ? 0.5 : 1;
    const double tensor =
        tensor_per_element * tensor_slowness(target_) * products * config_.tile_rows * config_.tile_columns;
    return std::max(std::max(shared, tensor) + unhidden_in_step * std::min(shared, tensor),
                    l2_per_line * (a_lines + b_lines)) +
           (expands(product_) ? expand_per_column * config_.tile_columns : 0);
  }

  const Kernel& kernel_;
  const Config& config_;
  const Product& product_;
  const Target& target_;
};

}  // namespace

Cost cost_of(const Kernel& kernel, const Product& product, const Target& target, std::optional<int> splits) {
  const CostModel cost(kernel, product, target);
  const Sizes sizes = sizes_of(product);
  if (!kernel.splits_k) return {cost.one_launch(sizes)};
  // Evening out many waves is not worth a workspace that is larger than the result.
  if (cost.tiles(sizes) > 2 * target.sms) return {2 * cost.one_launch(sizes), splits.value_or(2)};
  const std::int64_t steps = ceil_div(sizes.depth, stage_depth_of(product));
  Cost best{INFINITY};
  for (const int wanted : splits ? std::vector{*splits} : likely_splits(target.sms / cost.tiles(sizes), steps)) {
    const int parts = usable_splits(product, wanted);
    const auto [rounds, reads] = join_work(parts);
    const double time =
        cost.one_launch({sizes.batch * parts, sizes.rows, sizes.columns, ceil_div(sizes.depth, parts)}) +
        join_round * rounds + join_per_sum * (rounds + reads) * kernel.config.tile_rows * kernel.config.tile_columns;
    if (time < best.microseconds) best = {time, parts};
  }
  return best;
}

}  // namespace gemmsmith::cuda::portable
