#pragma once

// Epilogue inputs with one value per row or per column. The loader group's spare warps widen each tile's values into
// shared memory ahead of time, so the math warps never wait for global memory, whatever the type and stride.

#include "hopper_schedule.cuh"

namespace gemmsmith::device {

constexpr int vector_threads = (warps_per_group - 1) * warp_size;

/// It has two buffers, so that in ping-pong each group has its own.
template <class Config>
using VectorRing = Ring<2, Config::vector_barriers>;

/// The offset in shared memory of a port's `index`-th word.
template <class Config, class Port>
GEMMSMITH_DEVICE u32 vector_offset(const VectorRing<Config>& ring, u32 index) {
  return Config::vectors + ring.slot() * Config::vector_bytes + Port::offset + 4 * index;
}

template <class Config, class Port>
GEMMSMITH_DEVICE void load_vector(const Parameters& parameters, const Tile& tile, const VectorRing<Config>& ring) {
  constexpr bool per_column = Port::access == Access::row_vector;
  constexpr u32 count = per_column ? Config::tile_width * Port::lanes : Config::tile_rows;
  const u32 first = per_column ? tile.column * Port::lanes : tile.row;
  const u32 end = per_column ? parameters.geometry.width * Port::lanes : parameters.geometry.rows;
  const GlobalMatrix<Port> matrix(parameters, tile);
#pragma unroll 1
  for (u32 i = threadIdx.x - warp_size; i < count; i += vector_threads) {
    const u32 index = min(first + i, end - 1);
    shared_at<u32>(vector_offset<Config, Port>(ring, i)) =
        Port::Element::to_word(per_column ? *matrix.at(0, index) : *matrix.at(index, 0));
  }
}

/// Run by `vector_threads` threads.
template <class Config, class Epilogue>
GEMMSMITH_DEVICE void load_vectors(const Parameters& parameters) {
  VectorRing<Config> ring;
  TileSchedule<Config> tiles(parameters.geometry.order);
  for (Tile tile; tiles.next(tile); ring.advance()) {
    ring.wait_until_empty();
    Epilogue::Inputs::for_each([&]<class Port>() {
      if constexpr (Port::access == Access::row_vector || Port::access == Access::column_vector) {
        load_vector<Config, Port>(parameters, tile, ring);
      }
    });
    ring.full().arrive();
  }
}

}  // namespace gemmsmith::device
