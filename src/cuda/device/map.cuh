#pragma once

// The `map` kernel: an epilogue over zeros, or over a sum of rows. Each thread takes a run of adjacent base columns in
// a few rows, or in `piece_rows` to reduce across them, and loads several rows before it waits for any.

#include "map_row_sum.cuh"
#include "reductions.cuh"

namespace gemmsmith::device {

/// Calls `whole` for each piece of an `interior` run if the port allows it, or else `single` for each position.
template <class Config, class Port, bool interior, class Whole, class Single>
GEMMSMITH_DEVICE void for_run(const Parameters& parameters, const Tile& at, const Whole& whole, const Single& single) {
  const GlobalMatrix<Port> matrix(parameters, at);
  if constexpr (Port::access == Access::vector && interior) {
    using PortRun = Run<Port, Config::run>;
    auto* pieces = reinterpret_cast<typename PortRun::Piece*>(matrix.at(at.row, at.column * Port::lanes));
#pragma unroll
    for (int index = 0; index < PortRun::pieces; ++index) whole(pieces[index], index);
  } else {
#pragma unroll
    for (int i = 0; i < Config::run; ++i) single(matrix, i);
  }
}

template <class Config, class Inputs, bool interior>
GEMMSMITH_DEVICE void read_runs(const Parameters& parameters, Tile at,
                                Words<Inputs> (&rows)[Config::rows_in_flight][Config::run]) {
#pragma unroll
  for (auto& inputs : rows) {
    Inputs::for_each([&]<class Port>() {
      if constexpr (Port::access == Access::host_number) {
#pragma unroll
        for (auto& words : inputs) words.at[Port::word] = parameters.tensors[Port::tensor].number;
      } else if constexpr (Port::access == Access::per_run) {
        GlobalMatrix<Port>(parameters, at).read(at.row, at.column, inputs[0].at);
#pragma unroll
        for (auto& words : inputs) words.at[Port::word] = inputs[0].at[Port::word];
      } else {
        for_run<Config, Port, interior>(
            parameters, at, [&](const auto& piece, int index) { Run<Port, Config::run>::unpack(piece, index, inputs); },
            [&](const auto& matrix, int i) { matrix.read(at.row, at.column + i, inputs[i].at); });
      }
    });
    ++at.row;
  }
}

template <class Config, class Port, bool interior, class Outputs>
GEMMSMITH_DEVICE void write_run(const Parameters& parameters, const Tile& at, Words<Outputs> (&outputs)[Config::run]) {
  for_run<Config, Port, interior>(
      parameters, at, [&](auto& piece, int index) { piece = Run<Port, Config::run>::pack(index, outputs); },
      [&](const auto& matrix, int i) { matrix.write(at.row, at.column + i, outputs[i].at); });
}

/// Reduces a thread's runs, and across the threads of a row.
template <class Config, class Outputs>
class RunReduction {
 public:
  template <class Port>
  GEMMSMITH_DEVICE void add(const Parameters& parameters, const Tile& at, const Words<Outputs> (&words)[Config::run]) {
    const Partials<Config, Port> partials(parameters, at);
#pragma unroll
    for (int i = 0; i < Config::run * Port::lanes; ++i) {
      const int position = i / Port::lanes;
      const u32 term = partials.term(at.row, at.column + position, words[position].at[Port::word + i % Port::lanes]);
      totals_.template add<Port>(Port::across_columns ? 0 : position, i % Port::lanes, term);
    }
    if constexpr (!Port::across_rows) write<Port>(parameters, at);
  }

  /// After the thread's last row. `at` is its first.
  GEMMSMITH_DEVICE void finish(const Parameters& parameters, const Tile& at) {
    Outputs::template for_each_with<Access::reduced>([&]<class Port>() {
      if constexpr (Port::across_rows) write<Port>(parameters, at);
    });
  }

 private:
  template <class Port>
  GEMMSMITH_DEVICE void write(const Parameters& parameters, const Tile& at) {
    constexpr u32 threads = Port::across_columns ? Config::tile_width / Config::run - 1 : 0;
    const Partials<Config, Port> partials(parameters, at);
#pragma unroll
    for (int i = 0; i < (Port::across_columns ? 1 : Config::run * Port::lanes); ++i) {
      const int position = i / Port::lanes;
      const int lane = i % Port::lanes;
      partials.template write<threads>(at.row, at.column + position, lane, totals_.template take<Port>(position, lane));
    }
  }

  Totals<Outputs, Config::run> totals_;
};

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void map_runs(const Parameters& parameters, Tile at,
                               RunReduction<Config, typename Epilogue::Outputs>& reduction) {
  using Inputs = typename Epilogue::Inputs;
  const bool interior = is_interior<Config>(parameters.geometry, at);
  Words<Inputs> inputs[Config::rows_in_flight][Config::run];
  interior ? read_runs<Config, Inputs, true>(parameters, at, inputs)
           : read_runs<Config, Inputs, false>(parameters, at, inputs);
  RunSums<Config> sums = {};
  RowSum<Config, typename Epilogue::Sources>::add(parameters, at, sums);
#pragma unroll
  for (int row = 0; row < Config::rows_in_flight; ++row, ++at.row) {
    Words<typename Epilogue::Outputs> outputs[Config::run];
#pragma unroll
    for (int i = 0; i < Config::run; ++i) {
      const float product[4] = {sums[row][i]};
      Epilogue::apply({at.row, at.column + i, parameters.geometry.width}, product, inputs[row][i].at, outputs[i].at);
    }
    Epilogue::Outputs::for_each([&]<class Port>() {
      if constexpr (Port::access == Access::reduced) {
        reduction.template add<Port>(parameters, at, outputs);
      } else {
        interior ? write_run<Config, Port, true>(parameters, at, outputs)
                 : write_run<Config, Port, false>(parameters, at, outputs);
      }
    });
  }
}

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
  await_previous_kernel();
  for (u32 index = blockIdx.x; index < parameters.geometry.order.count; index += gridDim.x) {
    Tile at;
    if (!find_run<Config>(parameters.geometry, index, at)) continue;
    RunReduction<Config, typename Epilogue::Outputs> reduction;
    Tile run = at;
#pragma unroll 1
    for (int row = 0; row < Config::rows_per_thread; row += Config::rows_in_flight, run.row += Config::rows_in_flight)
      map_runs<Config, Epilogue>(parameters, run, reduction);
    reduction.finish(parameters, at);
  }
  if constexpr (Config::ragged == Ragged::rows) {
    zero_unused_rows<typename Epilogue::Outputs>(parameters, threadIdx.x / warp_size, blockDim.x / warp_size);
  }
}

}  // namespace gemmsmith::device
