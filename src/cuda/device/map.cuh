#pragma once

// The `map` kernel: an epilogue with no product. Each thread takes a run of adjacent base columns, in one row or,
// to reduce across them, in `piece_rows` rows.

#include "ports.cuh"
#include "reductions.cuh"

namespace gemmsmith::device {

/// Calls `whole` for each piece of a thread's run if the port and the run allow it, or else `single` for each position.
template <class Config, class Port, class Whole, class Single>
GEMMSMITH_DEVICE void for_run(const Parameters& parameters, const Tile& at, const Whole& whole, const Single& single) {
  const GlobalMatrix<Port> matrix(parameters, at);
  if constexpr (Port::access == Access::vector) {
    using PortRun = Run<Port, Config::run>;
    if (matrix.contains(at.row, at.column + Config::run - 1)) {
      auto* pieces = reinterpret_cast<typename PortRun::Piece*>(matrix.at(at.row, at.column * Port::lanes));
#pragma unroll
      for (int index = 0; index < PortRun::pieces; ++index) whole(pieces[index], index);
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < Config::run; ++i) single(matrix, i);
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
GEMMSMITH_DEVICE void map_run(const Parameters& parameters, const Tile& at,
                              RunReduction<Config, typename Epilogue::Outputs>& reduction) {
  Words<typename Epilogue::Inputs> inputs[Config::run];
  Words<typename Epilogue::Outputs> outputs[Config::run];
  Epilogue::Inputs::for_each([&]<class Port>() {
    if constexpr (Port::access == Access::host_number) {
#pragma unroll
      for (auto& words : inputs) words.at[Port::word] = parameters.tensors[Port::tensor].number;
    } else {
      for_run<Config, Port>(
          parameters, at, [&](const auto& piece, int index) { Run<Port, Config::run>::unpack(piece, index, inputs); },
          [&](const auto& matrix, int i) { matrix.read(at.row, at.column + i, inputs[i].at); });
    }
  });
  const float no_product[4] = {};
#pragma unroll
  for (int i = 0; i < Config::run; ++i) {
    Epilogue::apply({at.row, at.column + i, parameters.geometry.width}, no_product, inputs[i].at, outputs[i].at);
  }
  Epilogue::Outputs::for_each([&]<class Port>() {
    if constexpr (Port::access == Access::reduced) {
      reduction.template add<Port>(parameters, at, outputs);
    } else {
      for_run<Config, Port>(
          parameters, at, [&](auto& piece, int index) { piece = Run<Port, Config::run>::pack(index, outputs); },
          [&](const auto& matrix, int i) { matrix.write(at.row, at.column + i, outputs[i].at); });
    }
  });
}

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void map_kernel(const Parameters& parameters) {
  constexpr u32 threads_per_row = Config::tile_width / Config::run;
  const Geometry& geometry = parameters.geometry;
  await_previous_kernel();
  for (u32 index = blockIdx.x; index < geometry.order.count; index += gridDim.x) {
    Tile at = geometry.order.at<Config::batched>(index);
    at.row = at.row * Config::tile_rows + threadIdx.x / threads_per_row * Config::rows_per_thread;
    at.column = at.column * Config::tile_width + threadIdx.x % threads_per_row * Config::run;
    RunReduction<Config, typename Epilogue::Outputs> reduction;
    Tile run = at;
#pragma unroll 1
    for (int row = 0; row < Config::rows_per_thread; ++row, ++run.row)
      map_run<Config, Epilogue>(parameters, run, reduction);
    reduction.finish(parameters, at);
  }
}

}  // namespace gemmsmith::device
