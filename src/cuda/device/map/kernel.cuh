#pragma once

// The `map` kernel: an epilogue over zeros, or over a sum of rows.

#include "cuda/device/common/folds.cuh"
#include "cuda/device/map/row_sum.cuh"

namespace gemmsmith::device {

/// This thread's first position in the `index`-th tile. False if it lies after the last group.
template <class Config>
GEMMSMITH_DEVICE bool find_run(const Geometry& geometry, u32 index, Tile& at) {
  constexpr u32 threads_per_row = Config::tile_width / Config::run;
  at = geometry.order.at<Config::ragged == Ragged::rows ? 0 : Config::batch_rank>(index);
  at.column = at.column * Config::tile_width + threadIdx.x % threads_per_row * Config::run;
  const u32 first_piece = at.row * (Config::tile_rows / Config::rows_per_thread);
  const u32 piece = first_piece + threadIdx.x / threads_per_row;
  if constexpr (Config::ragged == Ragged::rows) {
    const PieceFinder<Config::rows_per_thread> finder(geometry);
    if (first_piece >= finder.end()) return false;
    finder.place(piece, at);
  } else {
    at.row = piece * Config::rows_per_thread;
    at.row_end = geometry.rows;
  }
  if constexpr (Config::ragged == Ragged::pieces)
    at.terms = pieces_of(span_of(geometry, at.batch[0]), at.batch[0], piece_rows);
  return true;
}

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void map_kernel(const Parameters& parameters) {
  static_assert(AxesConfig<Config> && RunsConfig<Config> && requires { has(Config::terms_in_flight); });
  await_previous_kernel();
  for (u32 index = own_block(parameters.geometry); index < parameters.geometry.order.count;
       index += block_count(parameters.geometry)) {
    Tile at;
    if (!find_run<Config>(parameters.geometry, index, at)) continue;
    map_rows<Config, Epilogue>(parameters, at, [&](const Tile& run, RunSums<Config>& sums) {
      RowSum<Config, typename Epilogue::Sources>::add(parameters, run, sums);
    });
  }
  if constexpr (Config::ragged == Ragged::rows) {
    zero_unused_rows<typename Epilogue::Outputs>(parameters, threadIdx.x / warp_size, blockDim.x / warp_size);
  }
  fold_in_last_block<map_threads>(parameters, threadIdx.x, typename Epilogue::Folds());
}

}  // namespace gemmsmith::device
