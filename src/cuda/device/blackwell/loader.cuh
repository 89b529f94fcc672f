#pragma once

// One warp fills a block's ring of stages. It uses no windows, whose overlapping tensor maps have faulted on Blackwell.
// So the last step of a ragged K is loaded whole, and the issuer clears what belongs to the next group.

#include "cuda/device/blackwell/stage.cuh"
#include "cuda/device/common/scale_words.cuh"
#include "cuda/device/common/schedule.cuh"

namespace gemmsmith::device {

template <class Config, class Epilogue>
class BlackwellLoader {
  using Stage = BlackwellStage<Config>;
  using Matrix = TmaMatrix<Config::batch_rank>;
  static constexpr bool along_k = Config::ragged == Ragged::depth;
  static constexpr u32 rounds = tensor_lanes / warp_size;

 public:
  GEMMSMITH_DEVICE BlackwellLoader(const Parameters& parameters, const Tile& tile)
      : parameters_(parameters), geometry_(parameters.geometry), tile_(tile) {
    if constexpr (Config::gathers && !along_k) find_lines(tile.row + 4 * thread_in_warp(), tile.row_end);
    Epilogue::RowScales::for_each([&]<class Port>() {
#pragma unroll
      for (u32 i = 0; i < rounds; ++i)
        scale_rows_[i] = GlobalMatrix<Port>(parameters, tile).source_of(tile.row + i * warp_size + thread_in_warp());
    });
  }

  GEMMSMITH_DEVICE void load(u32 step, const BlackwellRing<Config>& ring) {
    // A second segment has tensors of its own, after the first one's.
    const bool later = Config::segments > 1 && step >= geometry_.first_k_steps;
    const u32 k = (Config::cuts_steps ? tile_.terms.begin : 0) +
                  (later ? step - geometry_.first_k_steps : step) * Config::stage_depth;
    const u32 stage = ring.slot() * Config::stage_bytes;
    if constexpr (Config::gathers && along_k) find_lines(k + 4 * thread_in_warp() % stage_depth, tile_.terms.end);
    ring.wait_until_empty();
    if (elect_one()) {
      ring.full().arrive_expecting(Stage::a_scales);
      load_boxes(later ? 1 + Config::panels : 0, k, shared_address(stage), ring.full());
    }
    __syncwarp();
    if constexpr (Config::gathers) gather(k, shared_address(stage), ring.full());
    if constexpr (Stage::words > 0) {
      copy_scales(k, stage);
      ring.full().arrive_after_copies();
    }
  }

 private:
  GEMMSMITH_DEVICE void load_boxes(int first_tensor, u32 k, u32 stage, Barrier full) const {
    const auto load = [&]<class Operand>(Operand, int tensor, const Extent& extent, u32 to) {
      const Matrix matrix(parameters_, tensor, tensor, tile_);
      Operand::load(matrix, matrix, extent, k, {to, full, 0, 0});
    };
    if constexpr (!Config::gathers)
      load(typename Stage::A(), first_tensor, {tile_.row, tensor_lanes, geometry_.rows}, stage);
#pragma unroll
    for (u32 i = 0; i < Stage::own_pieces; ++i) {
      constexpr u32 per_panel = Stage::pieces / Config::panels;
      const u32 piece = Stage::rank() * Stage::own_pieces + i;
      const u32 column = tile_.column * Config::interleave + piece % per_panel * Stage::piece_columns;
      load(typename Stage::Piece(), first_tensor + 1 + piece / per_panel,
           {column, Stage::piece_columns, geometry_.width * Config::interleave},
           stage + Stage::b + i * Stage::Piece::bytes);
    }
  }

  /// TMA fills the line of an index outside A with zeros.
  GEMMSMITH_DEVICE void find_lines(u32 first, u32 end) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const Index index = first + i < end ? Index::load(geometry_.indices, first + i) : Index();
      lines_[i] = index.is_within(geometry_.indices) ? static_cast<int>(index.low) : -1;
    }
  }

  /// Each thread has four lines: rows of A, or along K those of one of its two boxes.
  GEMMSMITH_DEVICE void gather(u32 k, u32 stage, Barrier full) const {
    const u32 row = tile_.row + 4 * thread_in_warp() / stage_depth * Stage::A::box_extent;
    const u32 start = !along_k ? k : row < geometry_.rows ? row : 0;
    tcgen05::gather4(stage + 4 * thread_in_warp() * line_bytes, parameters_.maps, static_cast<int>(start), lines_,
                     full.address);
  }

  GEMMSMITH_DEVICE void copy_scales(u32 k, u32 stage) const {
    const auto copy = [&]<class Port>(u32 source, u32 sheets, u32 row) {
      copy_scale_words<Stage::words>(GlobalMatrix<Port>(parameters_, tile_), source, k, geometry_.depth,
                                     [&](u32 word) { return stage + sheets + scale_offset(row, word); });
    };
    Epilogue::RowScales::for_each([&]<class Port>() {
#pragma unroll
      for (u32 i = 0; i < rounds; ++i)
        copy.template operator()<Port>(scale_rows_[i], Stage::a_scales, i * warp_size + thread_in_warp());
    });
    Epilogue::ColumnScales::for_each([&]<class Port>() {
      constexpr u32 per_panel = Config::tile_columns / Config::panels;
#pragma unroll
      for (u32 first = 0; first < per_panel; first += warp_size) {
        const u32 own = first + thread_in_warp(), column = tile_.column * Config::interleave + own;
        copy.template operator()<Port>(column < geometry_.width * Config::interleave ? column : no_row, Stage::b_scales,
                                       Port::word * per_panel + own);
      }
    });
  }

  const Parameters& parameters_;
  const Geometry& geometry_;
  const Tile& tile_;
  int lines_[4];
  u32 scale_rows_[rounds];
};

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void load_tiles(const Parameters& parameters) {
  BlackwellRing<Config> ring;
  TileSchedule<Config> tiles(parameters.geometry);
  Tile tile;
  for (bool more = tiles.first(tile); more; more = tiles.next(tile)) {
    BlackwellLoader<Config, Epilogue> loader(parameters, tile);
    const Span steps = TileWork<Config>{parameters.geometry, tile}.step_span();
#pragma unroll 1
    for (u32 step = steps.begin; step < steps.end; ++step, ring.advance()) {
      loader.load(step, ring);
      if (elect_one()) demand_tile_in_time<Config>(parameters.geometry, step, steps);
      __syncwarp();
    }
  }
  ring.drain();
}

}  // namespace gemmsmith::device
