#pragma once

// Runs an epilogue over one thread's run of adjacent base columns, in a few rows or in `piece_rows` to reduce across
// them. It loads several rows before it waits for any.

#include "cuda/device/common/groups.cuh"
#include "cuda/device/common/reductions.cuh"

namespace gemmsmith::device {

/// Each thread takes `run` adjacent base columns in `rows_per_thread` rows, and loads `rows_in_flight` rows at once.
/// With `has_whole_runs` none crosses the last column. There is then no code for edges, which takes most registers.
template <class C>
concept RunsConfig =
    requires { has(C::tile_rows, C::tile_width, C::run, C::rows_per_thread, C::rows_in_flight, C::has_whole_runs); };

/// The product's lanes along a thread's runs, in the rows that it has in flight.
template <class Config>
using RunSums = float[Config::rows_in_flight][Config::run][4];

/// Whether none of those runs crosses an edge, so that they can be moved 16 bytes at a time.
template <class Config>
GEMMSMITH_DEVICE bool is_interior(const Geometry& geometry, const Tile& at) {
  return at.row + Config::rows_in_flight <= at.row_end && at.column + Config::run <= geometry.width;
}

/// Calls `whole(packet, index, exists)` for each packet of a run if it is `interior` or whole and the port allows it,
/// or else `single` for each position.
template <class Config, class Port, bool interior, class Whole, class Single>
GEMMSMITH_DEVICE void for_run(const Parameters& parameters, const Tile& at, const Whole& whole, const Single& single) {
  const GlobalMatrix<Port> matrix(parameters, at);
  if constexpr (Port::access == Access::vector && (interior || Config::has_whole_runs)) {
    using PortRun = Run<Port, Config::run>;
    auto* packets = reinterpret_cast<typename PortRun::Packet*>(matrix.at(at.row, at.column * Port::lanes));
#pragma unroll
    for (int index = 0; index < PortRun::packets; ++index)
      whole(packets + index, index, interior || matrix.contains(at.row, at.column));
  } else {
#pragma unroll
    for (int i = 0; i < Config::run; ++i) single(matrix, i);
  }
}

/// It counts, since NVRTC may leave a loop over a range rolled, and then keeps all the words in local memory.
template <class Port, class Inputs, int run>
GEMMSMITH_DEVICE void fill_run(Words<Inputs> (&inputs)[run], u32 word) {
#pragma unroll
  for (int i = 0; i < run; ++i) inputs[i].at[Port::word] = word;
}

template <class Config, class Inputs, bool interior>
GEMMSMITH_DEVICE void read_runs(const Parameters& parameters, Tile at,
                                Words<Inputs> (&rows)[Config::rows_in_flight][Config::run]) {
#pragma unroll
  for (int row = 0; row < Config::rows_in_flight; ++row) {
    auto& inputs = rows[row];
    Inputs::for_each([&]<class Port>() {
      if constexpr (Port::access == Access::host_number) {
        fill_run<Port>(inputs, parameters.tensors[Port::tensor].number);
      } else if constexpr (Port::access == Access::per_run) {
        GlobalMatrix<Port>(parameters, at).read(at.row, at.column, inputs[0].at);
        fill_run<Port>(inputs, inputs[0].at[Port::word]);
      } else if constexpr (Port::access != Access::last_output) {
        for_run<Config, Port, interior>(
            parameters, at,
            [&]<class Packet>(const Packet* packet, int index, bool exists) {
              Packet own = {};
              if (exists) own = *packet;
              Run<Port, Config::run>::unpack(own, index, inputs);
            },
            [&](const auto& matrix, int i) { matrix.template read<interior>(at.row, at.column, inputs[i].at, i); });
      }
    });
    ++at.row;
  }
}

template <class Config, class Port, bool interior, class Outputs>
GEMMSMITH_DEVICE void write_run(const Parameters& parameters, const Tile& at, Words<Outputs> (&outputs)[Config::run]) {
  for_run<Config, Port, interior>(
      parameters, at,
      [&](auto* packet, int index, bool exists) {
        if (exists) *packet = Run<Port, Config::run>::pack(index, outputs);
      },
      [&](const auto& matrix, int i) { matrix.template write<interior>(at.row, at.column, outputs[i].at, i); });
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

/// Gives the input with `Access::last_output` its value. Of this run of the epilogue, only that output's code is kept.
template <class Config, class Epilogue>
GEMMSMITH_DEVICE void feed_last_output(const Parameters& parameters, const Tile& at,
                                       const float (&sums)[Config::run][4],
                                       Words<typename Epilogue::Inputs> (&inputs)[Config::run]) {
  using Outputs = typename Epilogue::Outputs;
  Epilogue::Inputs::template for_each_with<Access::last_output>([&]<class Input>() {
    Outputs::template for_each_with<Access::reduced>([&]<class Port>() {
      if constexpr (Port::word + 1 == Outputs::words) {
        const Partials<Config, Port> partials(parameters, at);
        u32 total = Fold<Port>::identity;
#pragma unroll
        for (int i = 0; i < Config::run; ++i) {
          Words<Outputs> outputs;
          inputs[i].at[Input::word] = 0;
          Epilogue::apply({at.row, at.column + i, parameters.geometry.width}, sums[i], inputs[i].at, outputs.at);
          total = Fold<Port>::of(total, partials.term(at.row, at.column + i, outputs.at[Port::word]));
        }
        total = fold_across<Port, Config::tile_width / Config::run - 1>(total);
        fill_run<Input>(inputs, total);
      }
    });
  });
}

template <class Config, class Epilogue, class Add>
GEMMSMITH_DEVICE void map_runs(const Parameters& parameters, Tile at, const Add& add,
                               RunReduction<Config, typename Epilogue::Outputs>& reduction) {
  using Inputs = typename Epilogue::Inputs;
  const bool interior = !Config::has_whole_runs && is_interior<Config>(parameters.geometry, at);
  Words<Inputs> inputs[Config::rows_in_flight][Config::run];
  interior ? read_runs<Config, Inputs, true>(parameters, at, inputs)
           : read_runs<Config, Inputs, false>(parameters, at, inputs);
  RunSums<Config> sums = {};
  add(at, sums);
#pragma unroll
  for (int row = 0; row < Config::rows_in_flight; ++row, ++at.row) {
    feed_last_output<Config, Epilogue>(parameters, at, sums[row], inputs[row]);
    Words<typename Epilogue::Outputs> outputs[Config::run];
#pragma unroll
    for (int i = 0; i < Config::run; ++i) {
      Epilogue::apply({at.row, at.column + i, parameters.geometry.width}, sums[row][i], inputs[row][i].at,
                      outputs[i].at);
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

/// All of a thread's rows from `at` on. `add(at, sums)` gives their product.
template <class Config, class Epilogue, class Add>
GEMMSMITH_DEVICE void map_rows(const Parameters& parameters, const Tile& at, const Add& add) {
  RunReduction<Config, typename Epilogue::Outputs> reduction;
  Tile run = at;
#pragma unroll 1
  for (int row = 0; row < Config::rows_per_thread; row += Config::rows_in_flight, run.row += Config::rows_in_flight)
    map_runs<Config, Epilogue>(parameters, run, add, reduction);
  reduction.finish(parameters, at);
}

/// Where one lane of a base column lies among a tile's columns of the product.
template <class Config>
GEMMSMITH_DEVICE u32 product_column(u32 base_column, int lane) {
  return Config::interleave > 1 ? base_column * Config::interleave + lane : lane * Config::tile_width + base_column;
}

/// Has whole warps of `threads` finish a tile. `add` is as for `map_rows`.
template <class Config, class Epilogue, class Add>
GEMMSMITH_DEVICE void map_jobs(const Parameters& parameters, const Tile& tile, u32 thread, u32 threads,
                               const Add& add) {
  constexpr u32 runs_per_row = Config::tile_width / Config::run;
  const u32 jobs = divide_up(tile.row_end - tile.row, Config::rows_per_thread) * runs_per_row;
#pragma unroll 1
  for (u32 job = thread; job / warp_size * warp_size < jobs; job += threads) {
    Tile at = tile;
    at.row += job / runs_per_row * Config::rows_per_thread;
    at.column += job % runs_per_row * Config::run;
    map_rows<Config, Epilogue>(parameters, at, add);
  }
}

/// Has a block of `threads` finish a tile whose sums all can read. `sum(row, first, position, lane)` gives one of the
/// run that starts at the base column `first`. Both count within the tile.
template <class Config, class Epilogue, u32 threads, class Sum>
GEMMSMITH_DEVICE void map_tile(const Parameters& parameters, const Tile& tile, const Sum& sum) {
  map_jobs<Config, Epilogue>(parameters, tile, threadIdx.x, threads, [&](const Tile& run, RunSums<Config>& sums) {
    const u32 first = (run.column - tile.column) % Config::tile_width / Config::run * Config::run;
#pragma unroll
    for (int i = 0; i < Config::rows_in_flight * Config::run * Config::lanes; ++i) {
      const int row = i / Config::lanes / Config::run, position = i / Config::lanes % Config::run,
                lane = i % Config::lanes;
      sums[row][position][lane] = sum((run.row + row - tile.row) % Config::tile_rows, first, position, lane);
    }
  });
}

}  // namespace gemmsmith::device
