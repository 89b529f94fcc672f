#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cuda/plan/common/config.hpp"
#include "cuda/plan/common/skeleton.hpp"
#include "cuda/plan/common/target.hpp"
#include "cuda/plan/common/tensors.hpp"

namespace gemmsmith::cuda {

struct LaunchShape {
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;
  /// Whether its blocks may take their SMs while the previous kernel still runs.
  bool dependent = true;
  /// Whether it has no more blocks than the GPU runs at once.
  bool persistent = true;
};

/// One launch, or one for each index of the batch axes that kernels leave to the host.
struct Step {
  std::string purpose = {};
  std::string config;
  /// Null if it does not multiply.
  const Family* family = nullptr;
  Skeleton kernel;
  /// A `map` step's has no operands.
  problem::Product product = {};
  KernelTensors tensors = {};
  LaunchShape shape;
  device::Geometry geometry;
  /// The base columns of a tile.
  int tile_width = 0;
  /// The most clusters to launch. Each takes tiles until there are none.
  int clusters = 0;
  /// Where the `device::RankedGroup`s of a ragged K lie in the workspace.
  std::optional<std::int64_t> schedule = {};
  /// Whether its clusters claim their tiles, and do not take them in turn.
  bool takes_tickets = false;
};

/// The kernel argument that numbers `product`'s tiles of `rows` × `width`, for the innermost batch axes. The groups of
/// ragged rows may add up to `padding` rows, which by default is a partial tile for each group.
device::Geometry make_geometry(const problem::Product& product, int rows, int width, const Bands& bands,
                               std::optional<std::int64_t> padding = {});

/// Gives `geometry` its k steps, and makes `splits` tiles of each, one for each split of K.
void divide_depth(const problem::Product& product, int splits, device::Geometry& geometry);

/// Runs `product`'s epilogue with no multiplication: on zeros, on its row sum, or on each lane's `partials`.
Step map_step(problem::Product product, const Target& target, const std::vector<problem::Matrix>& partials = {});

}  // namespace gemmsmith::cuda
