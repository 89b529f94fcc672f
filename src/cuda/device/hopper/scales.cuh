#pragma once

// Scales that vary along k. Each stage has its own: one for each of the tile's rows, and then one for every
// `columns_per_scale` columns, which always lie in one block. They come by `cp.async`, which takes any stride and row.

#include "cuda/device/common/fragment.hpp"
#include "cuda/device/hopper/roles.cuh"

namespace gemmsmith::device {

template <class Config>
struct StageScales {
  static constexpr u32 rows = Config::scales_rows ? Config::tile_rows : 0;
  u32 slot;

  /// The two rows of a thread, which are 8 apart, lie side by side.
  GEMMSMITH_DEVICE u32 of_row(u32 row) const { return at(row / 16 * 16 + row % 8 * 2 + row / 8 % 2); }
  GEMMSMITH_DEVICE u32 of_columns(u32 index) const { return at(rows + index); }
  GEMMSMITH_DEVICE u32 at(u32 index) const { return Config::scales + slot * Config::scale_bytes + 4 * index; }
};

/// Run by the threads that load operands, each of which has one row of every slab, and perhaps some of B's scales.
/// Those ports are transposed, so k counts the columns of A's scales and B's alike.
template <class Config, class Epilogue>
class ScaleLoader {
  static constexpr u32 threads = slab_rows;
  static constexpr u32 slabs = Config::tile_rows / slab_rows;
  static constexpr u32 per_panel =
      Config::tile_columns / Config::panels / (Config::columns_per_scale > 0 ? Config::columns_per_scale : 1);
  static constexpr u32 rounds = divide_up(per_panel, threads);

 public:
  GEMMSMITH_DEVICE ScaleLoader(const Parameters& parameters, const Tile& tile) : parameters_(parameters) {
    Epilogue::RowScales::for_each([&]<class Port>() {
      const GlobalMatrix<Port> matrix(parameters, tile);
#pragma unroll
      for (u32 slab = 0; slab < slabs; ++slab) {
        // Any scale does for a row that is not stored, but one that is gathered from nowhere must stay 0.
        const u32 row = matrix.source_of(tile.row + slab * slab_rows + copy_thread());
        has_row_[slab] = row != no_row;
        keep(rows_[slab] = matrix.start_of(has_row_[slab] ? row : 0));
      }
    });
    Epilogue::ColumnScales::for_each([&]<class Port>() {
#pragma unroll
      for (u32 round = 0; round < rounds; ++round) {
        const u32 column =
            tile.column * Config::interleave + (round * threads + copy_thread()) * Config::columns_per_scale;
        const u32 last = parameters.geometry.width * Config::interleave - 1;
        keep(columns_[Port::word][round] = GlobalMatrix<Port>(parameters, tile).start_of(min(column, last)));
      }
    });
  }

  GEMMSMITH_DEVICE void copy(u32 step, u32 slot) const {
    const StageScales<Config> to{slot};
    const u32 k = step * Config::stage_depth;
    Epilogue::RowScales::for_each([&]<class Port>() {
      const i64 offset = GlobalMatrix<Port>(parameters_, {}).column_offset(k);
#pragma unroll
      for (u32 slab = 0; slab < slabs; ++slab)
        copy_word(to.of_row(slab * slab_rows + copy_thread()), rows_[slab] + offset, !Port::gathered || has_row_[slab]);
    });
    Epilogue::ColumnScales::for_each([&]<class Port>() {
      const i64 offset = GlobalMatrix<Port>(parameters_, {}).column_offset(k);
#pragma unroll
      for (u32 round = 0; round < rounds; ++round) {
        const u32 index = round * threads + copy_thread();
        if (index < per_panel)
          copy_word(to.of_columns(Port::word * per_panel + index), columns_[Port::word][round] + offset, true);
      }
    });
  }

 private:
  /// Keeps the compiler from working an address out anew in each step.
  static GEMMSMITH_DEVICE void keep(const u32*& address) { asm volatile("" : "+l"(address)); }

  const Parameters& parameters_;
  const u32* rows_[slabs];
  bool has_row_[slabs];
  const u32* columns_[Config::panels][rounds];
};

/// A thread's scales of one step. Its wgmmas leave shared memory few spare cycles, so these take the fewest reads.
template <class Config>
struct StepScales {
  static constexpr int held = Config::columns_per_scale > 1 ? Config::tile_columns / Config::columns_per_scale : 0;
  StageScales<Config> stage;
  float2 rows[MathWarp<Config>::slabs];
  float2 columns[held / 2 + 1];

  GEMMSMITH_DEVICE StepScales(StageScales<Config> from, MathWarp<Config> warp) : stage(from) {
#pragma unroll
    for (int slab = 0; slab < warp.slabs; ++slab) {
      const u32 offset = from.at(warp.first_row(slab) + 2 * FragmentMap<1>::row(thread_in_warp(), 0));
      rows[slab] = Config::scales_rows ? shared_at<float2>(offset) : float2{1, 1};
    }
#pragma unroll
    for (int i = 0; i < held; i += 2) {
      const u32 offset = from.of_columns(i);
      columns[i / 2] = i + 1 < held ? shared_at<float2>(offset) : float2{shared_at<float>(offset), 0};
    }
  }

  GEMMSMITH_DEVICE float of_columns(int index) const {
    return held == 0 ? 1 : index % 2 == 0 ? columns[index / 2].x : columns[index / 2].y;
  }
};

/// Adds one wgmma's sums over one step, times their scales, to a thread's totals.
template <class Config>
class Promoter {
  static constexpr bool scales_columns = Config::columns_per_scale > 0;
  static constexpr bool by_column = Config::columns_per_scale == 1;
  static constexpr int per_scale = Config::columns_per_scale > 1 ? Config::columns_per_scale : Config::wgmma_columns;
  static constexpr int column_scales = Config::wgmma_columns / per_scale;

 public:
  /// For one of the warp's slabs, and the tile's columns from `column` on.
  GEMMSMITH_DEVICE Promoter(const StepScales<Config>& scales, u32 slab, u32 column)
      : own_columns_(by_column ? scales.stage.of_columns(column + FragmentMap<1>::column(thread_in_warp(), 0)) : 0) {
#pragma unroll
    for (int i = 0; i < 2 * column_scales; ++i) {
      factors_[i / 2][i % 2] =
          (i % 2 == 0 ? scales.rows[slab].x : scales.rows[slab].y) * scales.of_columns(column / per_scale + i / 2);
    }
  }

  template <class Partial, class Sum>
  GEMMSMITH_DEVICE void add(const Partial* partials, Sum* totals) const {
#pragma unroll
    for (int i = 0; i < Config::wgmma_columns / 2; i += 4) {
      const float2 own = by_column ? shared_at<float2>(own_columns_ + 2 * i * 4) : float2{1, 1};
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const int j = i + n;
        if constexpr (Config::scales_rows || scales_columns) {
          const float factor = factors_[2 * i / per_scale][j / 2 % 2];
          totals[j] = fmaf(partials[j], by_column ? factor * (j % 2 == 0 ? own.x : own.y) : factor, totals[j]);
        } else {
          totals[j] += static_cast<Sum>(partials[j]);
        }
      }
    }
  }

 private:
  u32 own_columns_;
  float factors_[column_scales][2];
};

}  // namespace gemmsmith::device
