#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "cuda/plan/costs.hpp"
#include "cuda/plan/hopper_step.hpp"

namespace gemmsmith::cuda {

constexpr double memory_bytes_per_microsecond = 3.33e6;

/// The time of `map` steps that write this much of the operands.
double copy_microseconds(std::size_t steps, std::int64_t bytes);

struct Split {
  int parts;
  double microseconds;
};

/// The number of parts that fills the GPU best, and the time with the step that adds them. `room` is how many times the
/// GPU could hold all tiles.
Split fastest_split(const Sizes& sizes, int operand_bytes, double room,
                    const std::function<double(const Sizes&)>& one_launch);

/// What memory holds of A, or of B, for each element of the product's own.
double bytes_per_element(const problem::Product& product, bool of_a);

/// The time of one fitted kernel as a function of the problem's sizes. It is meant to rank configs, not to predict.
class CostModel {
 public:
  CostModel(const Fitted& fitted, const problem::Product& product, const Target& target,
            const Costs& costs = h100_costs);
  double microseconds(const Sizes& sizes) const { return best_split(sizes).microseconds; }

  /// Of a kernel that splits K, with the step that adds the parts. Any other has one part.
  Split best_split(const Sizes& sizes) const;

  struct Width {
    int columns;
    double microseconds;
  };
  /// Of an elastic tile. Any other has only one.
  Width best_width(const Sizes& sizes) const;

 private:
  double one_launch(const Sizes& sizes) const;
  /// The lines of cluster tiles in one matrix, and the rows that each block multiplies: for ragged rows, their means.
  struct Lines {
    double count;
    double height;
  };
  Lines lines_of(std::int64_t rows) const;
  /// `load` is the share of an H100's SMs at work.
  double k_step(double height, double load, bool has_partial_tiles) const;
  double all_tiles(double multiply, double waves, double load, double height, double live_area) const;

  const Costs* costs_;
  Config config_;
  Summation summation_;
  device::Ragged ragged_;
  int operand_bytes_;
  double a_bytes_;
  double weight_bytes_;
  bool expands_;
  /// Of the work of a dense product.
  double density_;
  bool splits_;
  /// Of the kernel, which must outlive this.
  std::span<const int> narrower_;
  int clusters_;
  /// Per row of a tile and k step.
  double gather_;
  /// A factor on each k step.
  double stalls_;
  /// The least that a k step takes.
  double latency_;
  /// What one k step asks for of a row of A, and of all of B, in lines of an aligned, K-major operand.
  double per_row_of_a_;
  double b_lines_;
  double instructions_;
  /// Of the epilogue's matrices, per element of the product.
  double input_bytes_ = 0;
  double output_bytes_ = 0;
  double short_line_bytes_ = 0;
};

}  // namespace gemmsmith::cuda
