#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cpu/multiplier.hpp"
#include "cpu/packing.hpp"
#include "cpu/scratch.hpp"
#include "problem/product.hpp"

namespace gemmsmith::cpu {

/// Which library multiplies the blocks.
struct Config {
  std::string_view name;
  Multiply float32 = nullptr;
  NativeProducts native = {};
  /// Whether the library is slow on a row-major B whose rows compete for the same cache sets.
  bool needs_padded_b = false;
  /// How one product packs its B, if it does.
  std::optional<Packing> packing = {};

  /// Narrow rows are not padded, so that the epilogue reads a strip of them as one run, nor those of a packed product.
  std::int64_t stride_of_sums(std::int64_t columns) const {
    return columns <= 32 || packing ? columns : Scratch::stride_for(columns);
  }
};

/// The config named `forced`, or if that is empty or only a hint for GPUs the best one for `product`. A
/// library's order of summing follows the sizes, so a batch-invariant product takes none, even if it is forced.
Config choose_config(const problem::Product& product, std::string_view forced);

/// `config` with the `packing` that suits `product`.
Config fitted(Config config, const problem::Product& product);

/// The configs of the libraries that this machine has.
std::vector<std::string> config_names();

/// Which build of Eigen runs on this CPU.
std::string eigen_detail();

}  // namespace gemmsmith::cpu
