#pragma once

// Fills the stages of the `narrow` kernel. A few warps take the k steps in turn, and each does all that its step needs.
// So while one waits for scales, the others go on.

#include "cuda/device/common/schedule.cuh"
#include "cuda/device/narrow/table.cuh"

namespace gemmsmith::device {

/// The fourth warp of their group is the scheduler. A ring has at least as many stages, or a warp could lap it.
constexpr u32 narrow_loaders = 3;

/// Copies the rows of A that indices name. Eight threads copy a line.
template <class Config, class Epilogue>
class RowGatherer {
  static constexpr u32 held = divide_up(Config::tile_rows, warp_size);

 public:
  GEMMSMITH_DEVICE RowGatherer(const Parameters& parameters, const Tile& tile) : parameters_(parameters), tile_(tile) {
    Epilogue::Activations::for_each([&]<class Port>() {
#pragma unroll
      for (u32 i = 0; Config::gathers && i < held; ++i)
        sources_[i] = GlobalMatrix<Port>(parameters, tile).source_of(tile.row + i * warp_size + thread_in_warp());
    });
  }

  GEMMSMITH_DEVICE void copy(u32 first_k, u32 stage) const {
    Epilogue::Activations::for_each([&]<class Port>() {
      const GlobalMatrix<Port> matrix(parameters_, tile_);
      const u32 k = first_k + thread_in_warp() % 8 * 8;
#pragma unroll
      for (u32 i = 0; i < held; ++i) {
#pragma unroll 1
        for (u32 first = i * warp_size; first < min((i + 1) * warp_size, live_rows<Config>(tile_)); first += 4) {
          const u32 source = __shfl_sync(~0U, sources_[i], first + thread_in_warp() / 8);
          const u32 to = shared_address(stage + swizzled(first * line_bytes + thread_in_warp() * 16, line_bytes));
          const auto* from = matrix.start_of(source) + k;
#pragma unroll
          for (u32 block = 0; block < NarrowStage<Config>::a_blocks; ++block) {
            copy_packet(to + block * NarrowStage<Config>::a_block_bytes, from + block * stage_depth,
                        source != no_row && k + block * stage_depth < parameters_.geometry.depth);
          }
        }
      }
    });
  }

 private:
  const Parameters& parameters_;
  const Tile& tile_;
  u32 sources_[held];
};

/// What TMA loads for one k step.
template <class Config>
struct NarrowBoxes {
  using Stage = NarrowStage<Config>;
  const Parameters& parameters;
  const Tile& tile;
  u32 step;

  /// A second segment has tensors of its own, after the first one's.
  GEMMSMITH_DEVICE bool is_later() const { return Config::segments > 1 && step >= parameters.geometry.first_k_steps; }
  GEMMSMITH_DEVICE u32 k() const {
    return (is_later() ? step - parameters.geometry.first_k_steps : step) * Config::stage_depth;
  }

  /// Calls `visit(matrix, inner, outer, offset)` for each panel.
  template <class Visit>
  GEMMSMITH_DEVICE void for_each_panel(const Visit& visit) const {
    const u32 column = tile.column * Config::interleave;
#pragma unroll
    for (int panel = 0; panel < Config::panels; ++panel) {
      visit(matrix(1 + panel), (Config::b_k_major ? k() : column) / (8 / Config::weight_bits),
            Config::b_k_major ? column : k(), Stage::b + panel * Stage::panel_bytes);
    }
  }

  /// A comes in shares of rows, as many as the tile has, and each block of a cluster loads its part of each for all.
  GEMMSMITH_DEVICE void load(u32 stage, Barrier full) const {
    constexpr u32 part = Config::share_rows / Config::cluster_columns;
    const u32 shares = Config::gathers ? 0 : divide_up(live_rows<Config>(tile), Config::share_rows);
    const u32 lines = shares * Config::cluster_columns * min(parameters.geometry.rows, part);
    full.arrive_expecting(Config::panels * Stage::panel_bytes + lines * Stage::a_blocks * line_bytes);
    for_each_panel([&](const auto& panel, u32 inner, u32 outer, u32 offset) {
      panel.load(inner, outer, shared_address(stage + offset), full, parameters.geometry.weight_policy);
    });
#pragma unroll 1
    for (u32 share = 0; share < shares; ++share) {
      const u32 row = share * Config::share_rows + ClusterPlace<Config>::own().column * part;
#pragma unroll
      for (u32 block = 0; block < Stage::a_blocks; ++block) {
        const u32 to = shared_address(stage + block * Stage::a_block_bytes + row * line_bytes);
        if constexpr (Config::cluster_columns > 1) {
          matrix(0).multicast(k() + block * stage_depth, tile.row + row, to, full, 0b11, keep_in_l2);
        } else {
          matrix(0).load(k() + block * stage_depth, tile.row + row, to, full);
        }
      }
    }
  }

 private:
  GEMMSMITH_DEVICE TmaMatrix<Config::batch_rank> matrix(int tensor) const {
    tensor += is_later() ? 1 + Config::panels : 0;
    return {parameters, tensor, tensor - (Config::gathers ? 1 : 0), tile};
  }
};

/// While the previous kernel still runs, brings the start of the block's first weights into the L2 cache.
template <class Config, class Epilogue>
GEMMSMITH_DEVICE void prefetch_narrow_weights(const Parameters& parameters, u32 warp) {
  using Place = ClusterPlace<Config>;
  const Geometry& geometry = parameters.geometry;
  Tile tile;
  if (Place::cluster() >= geometry.early_blocks ||
      !TileFinder<Config, true>().find(geometry, Place::cluster(), Place::own(), tile)) {
    return;
  }
  const Span steps = steps_of<Config>(geometry, tile);
  const u32 count = geometry.early_bytes / (Config::stage_depth * Config::weight_bits / 8);
#pragma unroll 1
  for (u32 step = steps.begin + warp; step < min(steps.end, steps.begin + count); step += narrow_loaders) {
    const NarrowBoxes<Config> boxes{parameters, tile, step};
    if (elect_one()) {
      boxes.for_each_panel([&](const auto& panel, u32 inner, u32 outer, u32) {
        panel.prefetch_to_l2(inner, outer, geometry.weight_policy);
      });
    }
    TableLoader<Config, Epilogue>(parameters, tile).prefetch(boxes.k());
  }
}

template <class Config>
constexpr bool stores_by_thread = Config::table_bytes > 0 || Config::scales_rows;

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void load_stages(const Parameters& parameters, u32 warp) {
  NarrowRing<Config> ring;
  TileSchedule<Config> tiles(parameters.geometry);
  // How many steps come before this warp's next.
  u32 ahead = warp;
  ring.advance(ahead);
  Tile tile;
  for (bool more = tiles.first(tile); more; more = tiles.next(tile)) {
    const RowGatherer<Config, Epilogue> gatherer(parameters, tile);
    const Span steps = steps_of<Config>(parameters.geometry, tile);
    u32 step = steps.begin + ahead;
#pragma unroll 1
    for (; step < steps.end; step += narrow_loaders, ring.advance(narrow_loaders)) {
      const NarrowBoxes<Config> boxes{parameters, tile, step};
      ring.wait_until_empty();
      if (elect_one()) {
        boxes.load(ring.offset(), ring.full());
        demand_tile_in_time<Config>(parameters.geometry, step, steps);
      }
      __syncwarp();
      if constexpr (Config::gathers) {
        gatherer.copy(boxes.k(), ring.offset());
        ring.full().arrive_after_copies();
      }
      TableLoader<Config, Epilogue>(parameters, tile).fill(boxes.k(), ring.offset());
      fill_row_scales<Config, Epilogue>(parameters, tile, boxes.k(), ring.offset());
      if constexpr (stores_by_thread<Config>) ring.full().arrive();
    }
    ahead = step - steps.end;
  }
  // Shared memory must outlive this block's copies, and the other block's arrivals.
  if (ahead == 0 && (Config::gathers || Config::cluster_columns > 1)) ring.drain();
}

}  // namespace gemmsmith::device
