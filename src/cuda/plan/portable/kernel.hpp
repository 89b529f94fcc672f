#pragma once

// The `portable` family, for every GPU from sm_80 on.

#include "cuda/plan/families.hpp"

namespace gemmsmith::cuda::portable {

struct Config {
  int tile_rows = 0;
  int tile_columns = 0;
  /// The warps make a grid over the tile.
  int warps_down = 0;
  int warps_across = 0;
  std::optional<int> stages = {};
  /// Whether the tensor cores apply the scales, as those of sm_120 can. That is a family of its own.
  bool is_block_scaled = false;

  int threads() const { return device::warp_size * warps_down * warps_across; }
  int accumulators() const { return tile_rows * tile_columns / threads(); }
  std::string name() const {
    return fmt::format("portable{}-{}x{}-w{}x{}{}", is_block_scaled ? "-blockscaled" : "", tile_rows, tile_columns,
                       warps_down, warps_across, stages ? fmt::format("-s{}", *stages) : "");
  }
};

/// Where the contents of a stage start, after A's values, and its size.
struct StageLayout {
  int b_values = 0;
  int positions = 0;
  int scales = 0;
  int bytes = 0;
};

/// A config made to fit one product, whose operands it can address. Its source does not depend on the product's sizes.
struct Kernel {
  Config config;
  bool splits_k = false;
  int stages = 0;
  StageLayout stage;
  int shared_bytes = 0;
  /// Whether each block asks for so much shared memory that it has an SM to itself. That costs no compilation.
  bool runs_alone = false;
};

/// Whether the threads of this tile can expand `product`'s weights as they load them.
bool can_expand(const Config& config, const problem::Product& product);

/// None if the config does not fit, and then `misfit`, if given, says why.
std::optional<Kernel> fit(const Config& config, const problem::Product& product, bool splits_k, const Target& target,
                          std::string_view* misfit = nullptr);
/// With `splits` parts of K if the kernel splits it, or by default with the best number.
Cost cost_of(const Kernel& kernel, const problem::Product& product, const Target& target,
             std::optional<int> splits = {});
Step make_step(const Kernel& kernel, const problem::Product& product, const Strategy& strategy, const Target& target);

}  // namespace gemmsmith::cuda::portable
