#pragma once

// Fills the ring of stages with the operands of all of a block's tiles.

#include "hopper_gather.cuh"
#include "hopper_operands.cuh"
#include "hopper_scales.cuh"
#include "hopper_schedule.cuh"

namespace gemmsmith::device {

/// Has TMA load this block's share of one step, but for an A that is gathered and a B that is expanded.
template <class Config>
class StepLoader {
  using Layout = Stage<Config>;
  using Matrix = TmaMatrix<Config::batch_rank>;

 public:
  GEMMSMITH_DEVICE StepLoader(const Parameters& parameters, const Tile& tile, const StageRing<Config>& ring)
      : parameters_(parameters), tile_(tile), ring_(ring) {}

  GEMMSMITH_DEVICE void load(u32 step) const {
    const Geometry& geometry = parameters_.geometry;
    const TileWork<Config> work{geometry, tile_};
    const u32 a_bytes =
        Layout::by_slab ? work.slabs() * slab_bytes : Layout::A::loaded_bytes({tile_.row, geometry.rows});
    const u32 b_bytes = Config::panels * Layout::Panel::loaded_bytes(columns());
    const u32 bytes = (Config::gathers ? 0 : a_bytes) + (Config::expands ? 0 : b_bytes);
    // The whole stage, whichever blocks send its parts.
    ring_.full().arrive_expecting(bytes / stage_parts * work.parts(step));
    if constexpr (Config::ragged == Ragged::depth) {
      const DepthSteps steps{tile_.terms};
      if (!work.is_short(step)) return load_whole(0, steps.first_k(step));
      for_each_operand(0, [&]<class Operand>(Operand, int tensor, const Extent& extent, const Destination& to) {
        Operand::load_parts(edge_of(tensor, map_of(tensor)), extent, steps.first_k(step), steps.last_parts(),
                            steps.zeros(), to);
      });
    } else {
      // A second segment has tensors of its own, after the first one's.
      const bool later = Config::segments > 1 && step >= geometry.first_k_steps;
      load_whole(later ? 1 : 0, (later ? step - geometry.first_k_steps : step) * Config::stage_depth);
    }
  }

 private:
  static GEMMSMITH_DEVICE int map_of(int tensor) {
    return Config::expands ? tensor / (1 + Config::panels) : tensor - (Config::gathers ? 1 : 0);
  }
  GEMMSMITH_DEVICE Extent columns() const {
    return {tile_.column * Config::interleave, parameters_.geometry.width * Config::interleave};
  }
  GEMMSMITH_DEVICE Matrix edge_of(int tensor, int number) const {
    return {parameters_, tensor, Config::first_edge_map + number, tile_};
  }

  GEMMSMITH_DEVICE void load_whole(int segment, u32 k) const {
    for_each_operand(segment, [&]<class Operand>(Operand, int tensor, const Extent& extent, const Destination& to) {
      const int edge = Config::a_has_edge && Config::b_has_edge ? tensor : segment;
      Operand::load({parameters_, tensor, map_of(tensor), tile_}, edge_of(tensor, edge), extent, k, to);
    });
  }

  /// Calls `visit(layout, tensor, extent, destination)` for A, or each of its slabs, and for each panel of B.
  template <class Visit>
  GEMMSMITH_DEVICE void for_each_operand(int segment, const Visit& visit) const {
    const Geometry& geometry = parameters_.geometry;
    const auto place = ClusterPlace<Config>::own();
    const int a = segment * (1 + Config::panels);
    if constexpr (!Config::gathers) {
      constexpr u32 slabs_at_once = Layout::A::bytes / slab_bytes;
#pragma unroll
      for (u32 slab = 0; slab < Config::tile_rows / slab_rows; slab += slabs_at_once) {
        if (slab >= TileWork<Config>{geometry, tile_}.slabs()) break;
        visit(typename Layout::A(), a, {tile_.row + slab * slab_rows, geometry.rows},
              {Layout::a(ring_.slot()) + slab * slab_bytes, ring_.full(), place.column, place.same_row()});
      }
    }
#pragma unroll
    for (int panel = 0; panel < (Config::expands ? 0 : Config::panels); ++panel) {
      visit(typename Layout::Panel(), a + 1 + panel, columns(),
            {Layout::b(ring_.slot()) + panel * Layout::Panel::bytes, ring_.full(), place.row, place.same_column()});
    }
  }

  const Parameters& parameters_;
  const Tile& tile_;
  const StageRing<Config>& ring_;
};

/// While the previous kernel still runs, one thread brings the start of the block's first weights into the L2 cache.
template <class Config>
GEMMSMITH_DEVICE void prefetch_weights(const Parameters& parameters) {
  if constexpr (!Config::has_scheduler && !Config::expands && Config::segments == 1) {
    const Geometry& geometry = parameters.geometry;
    Tile tile;
    if (!TileSchedule<Config>(geometry).next(tile)) return;
    const Span steps = TileWork<Config>{geometry, tile}.step_span();
    const Extent columns{tile.column * Config::interleave, geometry.width * Config::interleave};
#pragma unroll 1
    for (u32 step = steps.begin; step < min(steps.end, steps.begin + geometry.early_bytes / line_bytes); ++step) {
#pragma unroll
      for (int tensor = 1; tensor <= Config::panels; ++tensor) {
        const TmaMatrix<Config::batch_rank> b(parameters, tensor, tensor - (Config::gathers ? 1 : 0), tile);
        Stage<Config>::Panel::for_each_box(columns, step * Config::stage_depth, ClusterPlace<Config>::own().row,
                                           [&](u32 inner, u32 outer, u32) { b.prefetch_to_l2(inner, outer); });
      }
    }
  }
}

/// Run by one thread, or by all of the warps that copy by thread.
template <class Config, class Epilogue>
GEMMSMITH_DEVICE void load_operands(const Parameters& parameters, u32 warp) {
  constexpr bool by_thread = LoaderGroup<Config>::copies_by_thread;
  StageRing<Config> ring;
  TileSchedule<Config, by_thread> tiles(parameters.geometry);
  for (Tile tile; tiles.next(tile);) {
    const StepLoader<Config> boxes(parameters, tile, ring);
    Gatherer<Config> lines(parameters, tile);
    const ScaleLoader<Config, Epilogue> scales(parameters, tile);
    const Span steps = TileWork<Config>{parameters.geometry, tile}.step_span();
#pragma unroll 1
    for (u32 step = steps.begin; step < steps.end; ++step, ring.advance()) {
      ring.wait_until_empty();
      if (!by_thread || (warp == 0 && elect_one())) boxes.load(step);
      if constexpr (Config::gathers) lines.copy(step, Stage<Config>::a(ring.slot()));
      scales.copy(step, {ring.slot()});
      if constexpr (by_thread) ring.full().arrive_after_copies();
    }
  }
  if constexpr (by_thread || ClusterPlace<Config>::size > 1) ring.drain();
}

}  // namespace gemmsmith::device
