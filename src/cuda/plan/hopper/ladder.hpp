#pragma once

// Picks the few kernels that together serve every number of tokens best.

#include <array>
#include <vector>

#include "cuda/plan/common/tokens.hpp"
#include "cuda/plan/hopper/cost.hpp"

namespace gemmsmith::cuda::hopper {

/// One kernel's cost at each rung of `token_ladder`. It does not depend on the product's own number of tokens.
class Ladder {
 public:
  Ladder(const Kernel& kernel, const Oriented& computes, const Target& target);

  /// As logarithms, so that sums of them compare geometric means.
  using Times = std::array<double, std::size(token_ladder)>;
  Times times() const;

  auto operator<=>(const Ladder&) const = default;

 private:
  /// The size that counts tokens is 0.
  Sizes sizes_;
  bool has_groups_;
  CostModel model_;
};

/// The places of up to `most` of `pool`, which are remembered. The pool's last is always the first of them.
std::vector<std::size_t> choose_best(std::vector<Ladder> pool, int most);

}  // namespace gemmsmith::cuda::hopper
