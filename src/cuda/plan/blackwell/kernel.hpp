#pragma once

// The `blackwell` family: `hopper`'s schedule and epilogue, around tensor cores that sum into tensor memory.

#include "cuda/plan/hopper/kernel.hpp"

namespace gemmsmith::cuda::blackwell {

/// The tile of a name such as "blackwell-256x128". Each of its one or two blocks has 128 rows.
struct Config {
  int rows = 0;
  int columns = 0;

  int blocks() const { return rows / 128; }
  std::string name() const { return fmt::format("blackwell-{}x{}", rows, columns); }
};

/// Two buffers of 256 sums would leave tensor memory no room for scales, and a sheet of those has 128 columns' worth.
constexpr int scaled_columns = 128;

/// What each block of the tile does, in `hopper`'s terms. None if the config does not fit, and then `misfit`, if
/// given, says why.
std::optional<hopper::Kernel> fit(const Config& config, const problem::Product& product,
                                  std::string_view* misfit = nullptr);
Step make_step(const hopper::Kernel& kernel, const problem::Product& product, const Strategy& strategy,
               const Target& target);

}  // namespace gemmsmith::cuda::blackwell
