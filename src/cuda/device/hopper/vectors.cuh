#pragma once

// Epilogue inputs with one value per row or per column. The loader group's spare warps widen each tile's values into
// shared memory ahead of time, so the math warps never wait for global memory, whatever the type and stride.

#include "cuda/device/common/schedule.cuh"
#include "cuda/device/hopper/roles.cuh"

namespace gemmsmith::device {

template <class Config>
constexpr u32 vector_threads = LoaderGroup<Config>::vector_warps * warp_size;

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
  // The fewer the warps, the more loads each keeps in flight.
  constexpr u32 threads = vector_threads<Config>;
  constexpr u32 in_flight = 4 / LoaderGroup<Config>::vector_warps;
#pragma unroll 1
  for (u32 own = threadIdx.x - LoaderGroup<Config>::first_vector_warp * warp_size; own < count;
       own += in_flight * threads) {
    typename Port::Element::Stored values[in_flight];
#pragma unroll
    for (u32 i = 0; i < in_flight; ++i) {
      const u32 index = min(first + own + i * threads, end - 1);
      const u32 row = per_column ? 0 : Port::gathered ? matrix.source_of(index) : index;
      values[i] = Port::gathered && row == no_row ? 0 : *matrix.at(row, per_column ? index : 0);
    }
#pragma unroll
    for (u32 i = 0; i < in_flight && own + i * threads < count; ++i) {
      shared_at<u32>(vector_offset<Config, Port>(ring, own + i * threads)) = Port::Element::to_word(values[i]);
    }
  }
}

/// Run by `vector_threads` threads.
template <class Config, class Epilogue>
GEMMSMITH_DEVICE void load_vectors(const Parameters& parameters) {
  VectorRing<Config> ring;
  TileSchedule<Config> tiles(parameters.geometry);
  Tile tile;
  for (bool more = tiles.first(tile); more; ring.advance(), more = tiles.next(tile)) {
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
