#pragma once

#include "cuda/plan/hopper/kernel.hpp"

namespace gemmsmith::cuda::hopper {

/// The time of one fitted kernel as a function of the problem's sizes.
class CostModel {
 public:
  CostModel(const Kernel& kernel, const problem::Product& product, const Target& target,
            const Costs& costs = h100_costs);
  /// With `splits` parts of K if the kernel splits it, or by default with the best number. It is infinite if no cluster
  /// can join so many.
  Cost cost(const Sizes& sizes, std::optional<int> splits = {}) const;

  struct Width {
    int columns;
    double microseconds;
  };
  /// The fastest of an elastic tile's widths. Any other tile has only one.
  Width best_width(const Sizes& sizes) const;

  /// It holds all that it depends on, so equal ones give equal times.
  auto operator<=>(const CostModel&) const = default;

 private:
  double one_launch(const Sizes& sizes, int parts = 1) const;
  double join(const Division& division, double live_area) const;
  /// The lines of cluster tiles in one matrix, and the rows that each block multiplies: for ragged rows, their means.
  struct Lines {
    double count;
    double height;
  };
  Lines lines_of(std::int64_t rows) const;
  double tiles_of(const Sizes& sizes) const;
  /// `load` is the share of an H100's SMs at work.
  double k_step(double height, double load, bool has_partial_tiles) const;
  double all_tiles(double multiply, double waves, double load, double height, double live_area) const;

  const Costs* costs_;
  Config config_;
  bool splits_k_;
  int stage_area_;
  std::vector<int> narrower_;
  Summation summation_;
  device::Ragged ragged_;
  int operand_bytes_;
  double a_bytes_;
  double weight_bytes_;
  /// The share of a dense product's work that it does.
  double density_;
  Target target_;
  int clusters_;
  /// How many times a plain k step's wgmmas it has.
  double products_;
  /// The cost of gathering, for each row of a tile and each k step.
  double gather_;
  /// A factor on each k step.
  double stalls_;
  /// The least that a k step takes.
  double latency_;
  /// What one k step asks for of a row of A, and of all of B, in lines of an aligned, K-major operand.
  double per_row_of_a_;
  double b_lines_;
  double a_narrowness_, b_narrowness_;
  double instructions_;
  /// What the epilogue moves for each element of the product.
  double input_bytes_ = 0, output_bytes_ = 0, short_line_bytes_ = 0;
};

}  // namespace gemmsmith::cuda::hopper
