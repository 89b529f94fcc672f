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
      const u32 start = stage + thread_in_warp() / 8 * line_bytes;
#pragma unroll
      for (u32 i = 0; i < held; ++i) {
        if (i * warp_size >= live_rows<Config>(tile_)) break;
#pragma unroll
        for (u32 first = i * warp_size; first < (i + 1) * warp_size && first < Config::tile_rows; first += 4) {
          const u32 source = __shfl_sync(~0U, sources_[i], first % warp_size + thread_in_warp() / 8);
          const u32 to = start + first * line_bytes + (thread_in_warp() % 8 ^ (first % 8 + thread_in_warp() / 8)) * 16;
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

  /// A comes in boxes of rows, as many as the tile has, and each block of a cluster loads its part of each for all.
  static constexpr u32 part = Config::box_rows / Config::cluster_columns;
  GEMMSMITH_DEVICE u32 a_boxes() const {
    return Config::gathers                         ? 0
           : Config::box_rows == Config::tile_rows ? 1
                                                   : divide_up(live_rows<Config>(tile), Config::box_rows);
  }

  GEMMSMITH_DEVICE u32 bytes() const {
    const u32 lines = a_boxes() * Config::cluster_columns * min(parameters.geometry.rows, part);
    return Config::panels * Stage::panel_bytes + lines * Stage::a_blocks * line_bytes;
  }

  GEMMSMITH_DEVICE void load(u32 stage, Barrier full) const {
    for_each_panel([&](const auto& panel, u32 inner, u32 outer, u32 offset) {
      panel.load(inner, outer, stage + offset, full, parameters.geometry.weight_policy);
    });
#pragma unroll 1
    for (u32 box = 0; box < a_boxes(); ++box) {
      const u32 row = box * Config::box_rows + ClusterPlace<Config>::own().column * part;
#pragma unroll
      for (u32 block = 0; block < Stage::a_blocks; ++block) {
        const u32 to = stage + block * Stage::a_block_bytes + row * line_bytes;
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

/// While the previous kernel still runs, the warps that multiply bring the block's first weights into the L2 cache.
template <class Config, class Epilogue>
GEMMSMITH_DEVICE void prefetch_narrow_weights(const Parameters& parameters, u32 warp) {
  using Place = ClusterPlace<Config>;
  const Geometry& geometry = parameters.geometry;
  Tile tile;
  if (Place::cluster(geometry) >= geometry.early_blocks ||
      !TileFinder<Config, true>().find(geometry, Place::cluster(geometry), Place::own(), tile)) {
    return;
  }
  const Span steps = first_steps<Config>(geometry, tile);
  const u32 count = min(steps.size(), geometry.early_bytes / (Config::stage_depth * Config::weight_bits / 8));
#pragma unroll 1
  for (u32 i = warp; i < count * Config::k_groups; i += Config::groups * warps_per_group) {
    const u32 step = steps.begin + i / Config::k_groups + i % Config::k_groups * part_steps<Config>(geometry);
    const NarrowBoxes<Config> boxes{parameters, tile, step};
    if (elect_one()) {
      boxes.for_each_panel([&](const auto& panel, u32 inner, u32 outer, u32) {
        panel.prefetch_to_l2(inner, outer, geometry.weight_policy);
      });
    }
    TableLoader<Config, Epilogue>(parameters, tile, boxes.k()).prefetch();
  }
}

template <class Config>
constexpr bool stores_by_thread = Config::table_bytes > 0 || Config::scales_rows;

/// Has the warps start their first loads in order. Mixed, those would all end together, with nothing to multiply till
/// then.
struct FirstTurn {
  u32 warp;
  bool is_due = true;

  GEMMSMITH_DEVICE void take() const {
    if (is_due && warp > 0) asm volatile("bar.sync %0, 64;" ::"r"(warp) : "memory");
  }
  GEMMSMITH_DEVICE void pass() {
    if (is_due && warp + 1 < narrow_loaders) asm volatile("bar.arrive %0, 64;" ::"r"(warp + 1) : "memory");
    is_due = false;
  }
};

/// Fills the steps of the k groups from `k_group` on. Their tables' loads all start before the stage is free, and
/// `when_started` follows.
template <class Config, class Epilogue, u32 k_group = 0, class Next>
GEMMSMITH_DEVICE void fill_by_thread(const Parameters& parameters, const Tile& tile, u32 step,
                                     const NarrowRing<Config>& ring, const Next& when_started) {
  if constexpr (k_group == Config::k_groups) {
    when_started();
  } else {
    const u32 k = NarrowBoxes<Config>{parameters, tile, step}.k();
    TableLoader<Config, Epilogue> table(parameters, tile, k);
    table.start();
    fill_by_thread<Config, Epilogue, k_group + 1>(parameters, tile, step + part_steps<Config>(parameters.geometry),
                                                  ring, when_started);
    table.fill(ring.stage(k_group), ring.lacks_gain(k_group));
    fill_row_scales<Config, Epilogue>(parameters, tile, k, ring.stage(k_group));
  }
}

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void load_stages(const Parameters& parameters, u32 warp) {
  const Geometry& geometry = parameters.geometry;
  NarrowRing<Config> ring;
  TileSchedule<Config> tiles(geometry);
  FirstTurn turn{warp};
  // How many steps come before this warp's next.
  u32 ahead = warp;
  ring.advance(ahead);
  Tile tile;
  if constexpr (!knows_first_tile<Config>) await_previous_kernel<false>();
  bool more = tiles.first(tile);
  if constexpr (knows_first_tile<Config>) await_previous_kernel<false>();
  for (; more; more = tiles.next(tile)) {
    const RowGatherer<Config, Epilogue> gatherer(parameters, tile);
    const Span steps = first_steps<Config>(geometry, tile);
    u32 step = steps.begin + ahead;
#pragma unroll 1
    for (; step < steps.end; step += narrow_loaders, ring.advance(narrow_loaders)) {
      const auto boxes = [&](u32 k_group) {
        return NarrowBoxes<Config>{parameters, tile, step + k_group * part_steps<Config>(geometry)};
      };
      fill_by_thread<Config, Epilogue>(parameters, tile, step, ring, [&] {
        ring.wait_until_empty();
        turn.take();
        if (elect_one()) {
          ring.full().arrive_expecting(Config::k_groups * boxes(0).bytes());
#pragma unroll
          for (u32 i = 0; i < Config::k_groups; ++i) boxes(i).load(ring.stage(i), ring.full());
          demand_tile_in_time<Config>(geometry, step, steps);
        }
        __syncwarp();
        turn.pass();
        if constexpr (Config::gathers) {
#pragma unroll 1
          for (u32 i = 0; i < Config::k_groups; ++i) gatherer.copy(boxes(i).k(), ring.stage(i));
          ring.full().arrive_after_copies();
        }
      });
      if constexpr (stores_by_thread<Config>) ring.full().arrive();
    }
    ahead = step - steps.end;
  }
  // Any sooner, the next kernel's prefetches would hold this one's loads up.
  admit_next_kernel();
  // Shared memory must outlive this block's copies, and the other block's arrivals.
  if (ahead == 0 && (Config::gathers || Config::cluster_columns > 1)) {
    for (u32 slot = 0; slot < Config::stages; ++slot, ring.advance()) ring.wait_until_empty();
  }
}

}  // namespace gemmsmith::device
