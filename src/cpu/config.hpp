#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cpu/multiplier.hpp"
#include "problem/product.hpp"

namespace gemmsmith::cpu {

/// Which library multiplies the blocks.
struct Config {
  std::string_view name;
  Multiply float32 = nullptr;
  /// Null where bfloat16 operands are to be widened.
  Multiply bfloat16 = nullptr;
  /// Whether the library is slow on a row-major B whose rows compete for the same cache sets.
  bool needs_padded_b = false;
};

/// The config named `forced`, or if that is empty or only a hint for GPUs the best one for `product`. A
/// library's order of summing follows the sizes, so a batch-invariant product takes none, even if it is forced.
Config choose_config(const problem::Product& product, std::string_view forced);

/// The configs of the libraries that this machine has.
std::vector<std::string> config_names();

/// Which build of Eigen runs on this CPU.
std::string eigen_detail();

}  // namespace gemmsmith::cpu
