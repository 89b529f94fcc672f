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

/// The time of one fitted kernel as a function of the problem's sizes. It is meant to rank configs, not to predict.
class CostModel {
 public:
  CostModel(const Fitted& fitted, const problem::Product& product, const Target& target);
  double microseconds(const Sizes& sizes) const;

 private:
  /// `load` is the share of an H100's SMs at work.
  double k_step(double load, bool has_partial_tiles) const;
  double all_tiles(double multiply, double waves, double load, double live_area) const;

  Config config_;
  int clusters_;
  /// What one k step asks of TMA for each operand, in lines of an aligned, K-major one.
  double a_lines_;
  double b_lines_;
  double instructions_;
  /// Of the epilogue's matrices, per element of the product.
  double input_bytes_ = 0;
  double output_bytes_ = 0;
};

}  // namespace gemmsmith::cuda
