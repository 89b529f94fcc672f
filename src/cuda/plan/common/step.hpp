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
  /// Whether its clusters take the tiles of those that have not started, which then never do.
  bool cancels = false;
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
  /// Whether its tensor maps are for Blackwell's TMA: see `Launch::MapSpec::is_mended`.
  bool mends_small_maps = false;
  /// What the parts of a split K need, if they meet in memory, or the model of Blackwell: counters, and bytes of the
  /// workspace from `offset` on.
  struct Join {
    int counters = 0;
    std::int64_t bytes = 0, offset = 0;
  };
  Join join = {};
  /// The `map` steps that its last block runs. Their tensors follow its own.
  std::vector<Step> folds = {};
  /// Shared memory that it asks for even if it needs less, so that no two of its blocks take one SM.
  int spaced_bytes = 0;
  /// Among products that run side by side: which one's tensors it has, and the steps whose blocks follow its own in
  /// the same launch.
  int call = 0;
  std::vector<Step> beside = {};

  /// That of the whole launch.
  LaunchShape launch_shape() const;

  /// How many of the library's counters it cannot run without, tickets included.
  int needed_counters() const {
    return join.counters > 0 || !folds.empty() ? device::fixed_counters + join.counters : 0;
  }
};

/// The kernel argument that numbers `product`'s tiles of `rows` × `width`, for the innermost batch axes. The groups of
/// ragged rows may add up to `padding` rows, which by default is a partial tile for each group.
device::Geometry make_geometry(const problem::Product& product, int rows, int width, const Bands& bands,
                               std::optional<std::int64_t> padding = {});

/// Gives `geometry` its k steps, with all tiles whole.
void count_steps(const problem::Product& product, device::Geometry& geometry);

/// Runs `product`'s epilogue with no multiplication: on zeros, or on its row sum.
Step map_step(problem::Product product, const Target& target);

}  // namespace gemmsmith::cuda
