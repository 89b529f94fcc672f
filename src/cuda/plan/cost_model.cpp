#include "cuda/plan/cost_model.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace gemmsmith::cuda {

CostModel::CostModel(const Fitted& fitted, const Target& target)
    : config_(fitted.kernel.config), clusters_(target.clusters_of(config_.cluster_size())) {
  multiply_ = config_.tile_rows * std::max(config_.tile_columns / 32.0, config_.tile_columns / 64.0 + 2.5) / 1600;
  const double factor = fitted.tensors[0].box->l2_promotion == 0 ? 1.7 : 1;
  traffic_ = factor * 128.0 * (config_.tile_rows / config_.cluster_columns + config_.tile_columns / config_.cluster_rows) / 8e6;
  epilogue_ = 0.5 + fitted.epilogue_instructions * 2.5 / 1600;
}

double CostModel::microseconds(const Sizes& sizes) const {
  const std::int64_t tiles = sizes.batch * ceil_div(sizes.rows, config_.tile_rows * config_.cluster_rows) *
                             ceil_div(sizes.columns, config_.tile_columns * config_.cluster_columns);
  const double waves = ceil_div(tiles, clusters_);
  const double active = std::max<double>(std::min<std::int64_t>(tiles, clusters_) * config_.cluster_size(), 80);
  const double main = ceil_div(sizes.depth, 64) * std::max(multiply_, traffic_ * active);
  return config_.ping_pong ? waves * std::max(main * 1.02, (main + epilogue_) / 2) + epilogue_ : waves * (main + epilogue_);
}

}  // namespace gemmsmith::cuda
