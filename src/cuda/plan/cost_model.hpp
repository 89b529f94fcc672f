#pragma once

#include <cstdint>

#include "cuda/plan/hopper_step.hpp"

namespace gemmsmith::cuda {

struct Sizes {
  std::int64_t batch = 1;
  std::int64_t rows = 0;
  /// Of the product, not base columns.
  std::int64_t columns = 0;
  std::int64_t depth = 0;
};

/// The time of one fitted kernel as a function of the problem's sizes.
class CostModel {
 public:
  CostModel(const Fitted& fitted, const Target& target);
  double microseconds(const Sizes& sizes) const;

 private:
  Config config_;
  int clusters_;
  double multiply_;
  double traffic_;
  double epilogue_;
};

}  // namespace gemmsmith::cuda
