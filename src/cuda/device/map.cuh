#pragma once

// The `map` kernel: an epilogue with no product. Each thread takes a run of adjacent base columns of one row.

#include "ports.cuh"

namespace gemmsmith::device {

/// Calls `whole` for each piece of a thread's run if the port and the run allow it, or else `single` for each position.
template <class Config, class Port, class Whole, class Single>
GEMMSMITH_DEVICE void for_run(const Parameters& parameters, const Tile& at, const Whole& whole, const Single& single) {
  const GlobalMatrix<Port> matrix(parameters, at);
  if constexpr (Port::access == Access::vector) {
    using PortRun = Run<Port, Config::run>;
    if (at.column + Config::run <= parameters.geometry.width) {
      auto* pieces = reinterpret_cast<typename PortRun::Piece*>(matrix.at(at.row, at.column * Port::lanes));
#pragma unroll
      for (int index = 0; index < PortRun::pieces; ++index) whole(pieces[index], index);
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < Config::run; ++i) single(matrix, i);
}

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void map_run(const Parameters& parameters, const Tile& at) {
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
    for_run<Config, Port>(
        parameters, at, [&](auto& piece, int index) { piece = Run<Port, Config::run>::pack(index, outputs); },
        [&](const auto& matrix, int i) { matrix.write(at.row, at.column + i, outputs[i].at); });
  });
}

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void map_kernel(const Parameters& parameters) {
  constexpr u32 threads_per_row = Config::tile_width / Config::run;
  const Geometry& geometry = parameters.geometry;
  await_previous_kernel();
  for (u32 index = blockIdx.x; index < geometry.order.count; index += gridDim.x) {
    Tile at = geometry.order.at<Config::batched>(index);
    at.row = at.row * Config::tile_rows + threadIdx.x / threads_per_row;
    at.column = at.column * Config::tile_width + threadIdx.x % threads_per_row * Config::run;
    if (at.row < geometry.rows && at.column < geometry.width) map_run<Config, Epilogue>(parameters, at);
  }
}

}  // namespace gemmsmith::device
