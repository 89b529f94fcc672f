#pragma once

// Fills the ring of stages with the operands of all of a block's tiles.

#include "cuda/device/common/schedule.cuh"
#include "cuda/device/hopper/gather.cuh"
#include "cuda/device/hopper/operands.cuh"
#include "cuda/device/hopper/scales.cuh"

namespace gemmsmith::device {

template <class Config>
GEMMSMITH_DEVICE Extent panel_columns(const Geometry& geometry, const Tile& tile) {
  return {tile.column * Config::interleave, used_width<Config>(geometry) * Config::interleave,
          geometry.width * Config::interleave};
}

/// Has TMA load this block's share of one step, but for an A that is gathered.
template <class Config, class Epilogue>
class StepLoader {
  using Layout = Stage<Config>;
  using Matrix = TmaMatrix<Config::batch_rank>;

 public:
  GEMMSMITH_DEVICE StepLoader(const Parameters& parameters, const Tile& tile, const StageRing<Config>& ring)
      : parameters_(parameters), tile_(tile), ring_(ring) {}

  GEMMSMITH_DEVICE void load(u32 step) const {
    const Geometry& geometry = parameters_.geometry;
    const TileWork<Config> work{geometry, tile_};
    const u32 a_bytes = Layout::by_slab ? work.slabs() * slab_bytes
                                        : Layout::A::loaded_bytes({tile_.row, Config::tile_rows, geometry.rows});
    const u32 b_bytes = Layout::b_tensors * Layout::Panel::loaded_bytes(panel_columns<Config>(geometry, tile_));
    const u32 bytes = (Config::gathers ? 0 : a_bytes) + b_bytes;
    // The whole stage, whichever blocks send its shares.
    ring_.full().arrive_expecting(bytes / work.whole_slices * work.slices(step) + position_bytes() * records);
    load_positions(step);
    if constexpr (Config::cuts_steps) {
      const DepthSteps steps = work.depth_steps();
      if (!work.is_short(step)) return load_whole(0, steps.first_k(step));
      for_each_operand(0, [&]<class Operand>(Operand, int tensor, const Extent& extent, const Destination& to) {
        Operand::load_last_step(edge_of(tensor, map_of(tensor)), extent, steps, to);
      });
    } else {
      // A second segment has tensors of its own, after the first one's.
      const bool later = Config::segments > 1 && step >= geometry.first_k_steps;
      load_whole(later ? 1 : 0, (later ? step - geometry.first_k_steps : step) * Config::stage_depth);
    }
  }

 private:
  static constexpr int records = Config::sparse_a ? Config::stage_depth / record_depth : 0;

  /// The rows of a sparse A are padded to an even number.
  GEMMSMITH_DEVICE u32 position_bytes() const {
    return divide_up(TileWork<Config>{parameters_.geometry, tile_}.rows_with_positions().size(), 2) * 2 * record_bytes;
  }

  GEMMSMITH_DEVICE void load_positions(u32 step) const {
    Epilogue::Records::for_each([&]<class Port>() {
      const u32 row = TileWork<Config>{parameters_.geometry, tile_}.rows_with_positions().begin;
#pragma unroll
      for (int record = 0; record < records; ++record) {
        const i64* from = GlobalMatrix<Port>(parameters_, tile_).at(row, (step * records + record) * record_depth);
        load_bytes(from, position_bytes(), shared_address(ring_.positions().offset(record, 0)), ring_.full());
      }
    });
  }

  static GEMMSMITH_DEVICE int map_of(int tensor) { return tensor - (Config::gathers ? 1 : 0); }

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
    const int a = segment * (1 + Layout::b_tensors);
    if constexpr (!Config::gathers) {
      constexpr u32 slabs_at_once = Layout::by_slab ? 1 : Config::tile_rows / slab_rows;
#pragma unroll
      for (u32 slab = 0; slab < Config::tile_rows / slab_rows; slab += slabs_at_once) {
        if (slab >= TileWork<Config>{geometry, tile_}.slabs()) break;
        visit(typename Layout::A(), a, {tile_.row + slab * slab_rows, slabs_at_once * slab_rows, geometry.rows},
              {ring_.a() + slab * slab_bytes, ring_.full(), place.column, place.same_row(),
               Config::streams_a ? geometry.weight_policy : keep_in_l2});
      }
    }
#pragma unroll
    for (int panel = 0; panel < Layout::b_tensors; ++panel) {
      visit(typename Layout::Panel(), a + 1 + panel, panel_columns<Config>(geometry, tile_),
            {ring_.b() + panel * Layout::Panel::bytes, ring_.full(), place.row, place.same_column(),
             Config::streams_a ? keep_in_l2 : geometry.weight_policy});
    }
  }

  const Parameters& parameters_;
  const Tile& tile_;
  const StageRing<Config>& ring_;
};

/// While the previous kernel still runs, one warp brings the start of the block's first weights into the L2 cache.
template <class Config>
GEMMSMITH_DEVICE void prefetch_weights(const Parameters& parameters) {
  if constexpr (Config::ragged != Ragged::depth && Config::segments == 1 && Config::terms == 1) {
    using Place = ClusterPlace<Config>;
    const Geometry& geometry = parameters.geometry;
    Tile tile;
    if (geometry.early_bytes == 0 ||
        !TileFinder<Config, true>().find(geometry, Place::cluster(geometry), Place::own(), tile))
      return;
    if (!elect_one()) return;
    const Span steps = TileWork<Config>{geometry, tile}.step_span();
    const auto prefetch = [&]<class Operand>(Operand, int tensor, Extent extent, u32 share, u32 step) {
      const TmaMatrix<Config::batch_rank> matrix(parameters, tensor, tensor - (Config::gathers ? 1 : 0), tile);
      Operand::for_each_box(extent, step * Config::stage_depth, share, [&](u32 inner, u32 outer, u32) {
        matrix.prefetch_to_l2(inner, outer, geometry.weight_policy);
      });
    };
#pragma unroll 1
    for (u32 step = steps.begin; step < min(steps.end, steps.begin + geometry.early_bytes / line_bytes); ++step) {
      if constexpr (Config::streams_a)
        prefetch(typename Stage<Config>::A(), 0, {tile.row, Config::tile_rows, geometry.rows}, Place::own().column,
                 step);
#pragma unroll
      for (int panel = 0; panel < (Config::streams_a ? 0 : Config::panels); ++panel)
        prefetch(typename Stage<Config>::Panel(), 1 + panel, panel_columns<Config>(geometry, tile), Place::own().row,
                 step);
    }
  }
}

struct NoCopies {
  GEMMSMITH_DEVICE NoCopies(const Parameters& /*parameters*/, const Tile& /*tile*/) {}
  GEMMSMITH_DEVICE void copy(u32 /*step*/, u32 /*to*/) const {}
};

/// Run by one thread if it only drives TMA, and by whole warps if they copy.
template <class Config, class Epilogue, bool copies>
GEMMSMITH_DEVICE void load_operands(const Parameters& parameters, u32 warp) {
  constexpr bool drives_tma = !copies || LoaderGroup<Config>::first_copy_warp == 0;
  StageRing<Config> ring(parameters.geometry);
  TileSchedule<Config, copies> tiles(parameters.geometry);
  Tile tile;
  for (bool more = tiles.first(tile); more; more = tiles.next(tile)) {
    const StepLoader<Config, Epilogue> boxes(parameters, tile, ring);
    Either<copies && Config::gathers, Gatherer<Config>, NoCopies> lines(parameters, tile);
    const Either<copies, ScaleLoader<Config, Epilogue>, NoCopies> scales(parameters, tile);
    const Span steps = TileWork<Config>{parameters.geometry, tile}.step_span();
#pragma unroll 1
    for (u32 step = steps.begin; step < steps.end; ++step, ring.advance()) {
      ring.wait_until_empty();
      if (drives_tma && (!copies || (warp == 0 && elect_one()))) {
        boxes.load(step);
        demand_tile_in_time<Config>(parameters.geometry, step, steps);
      }
      lines.copy(step, ring.a());
      scales.copy(step, ring.slot());
      if constexpr (copies) ring.full().arrive_after_copies();
    }
  }
  if constexpr (copies || ClusterPlace<Config>::size > 1) ring.drain();
}

}  // namespace gemmsmith::device
