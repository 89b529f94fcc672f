#pragma once

// Epilogue tensors that move through shared memory, a *chunk* of 16 rows by `chunk_width` base columns at a time.
// Each math warp has buffers of its own and issues its own copies, so warps never wait for each other.

#include "cuda/device/common/fragment.hpp"
#include "cuda/device/common/matrices.cuh"
#include "cuda/device/common/tma.cuh"
#include "cuda/device/hopper/shifted.cuh"

namespace gemmsmith::device {

template <class Port>
constexpr bool is_staged = Port::access == Access::staged || Port::access == Access::staged_transposed;

/// One port's part of a buffer.
template <class Config, class Port>
class StagedPort {
  using Element = typename Port::Element;
  using Map = FragmentMap<Config::interleave>;
  static constexpr bool transposed = Port::access == Access::staged_transposed;
  static constexpr bool fits_matrix_instructions =
      sizeof(typename Element::Stored) == 2 && Port::lanes == 1 && Config::interleave == 1;
  using PortRun = Run<Port, Map::run>;

  static GEMMSMITH_SHARED StagedLayout layout() {
    return {Config::chunk_width * Port::lanes, sizeof(typename Element::Stored), transposed};
  }

 public:
  GEMMSMITH_DEVICE explicit StagedPort(u32 buffer) : start_(buffer + Port::offset) {}

  /// Calls `copy(matrix, inner, outer, shared address)` for each box of the chunk at `chunk`, or of its first half.
  template <class Copy>
  GEMMSMITH_DEVICE void for_each_box(const Parameters& parameters, const Tile& chunk, const Copy& copy,
                                     bool is_halved) const {
    const TmaMatrix<Config::batch_rank> matrix(parameters, Port::tensor, is_halved ? Port::edge_map : Port::map, chunk);
#pragma unroll
    for (u32 box = 0; box < layout().columns / layout().box_columns(); ++box) {
      const u32 column = chunk.column * Port::lanes + box * layout().box_columns();
      copy(matrix, transposed ? chunk.row : column, transposed ? column : chunk.row,
           shared_address(start_ + box * layout().box_bytes()));
    }
  }

  template <class List>
  GEMMSMITH_DEVICE void read(int patch, Words<List> (&words)[patch_positions]) const {
    if constexpr (fits_matrix_instructions) {
      u32 pairs[4];
      load_matrices<transposed>(matrix_line_address(patch), pairs);
#pragma unroll
      for (int i = 0; i < 4; ++i) PortRun::unpack({pairs[i]}, 0, words + 2 * i);
    } else if constexpr (transposed) {
      for_each_element(patch, words, [](auto& stored, u32& word) { word = Element::to_word(stored); });
    } else {
      for_each_packet(patch,
                      [&](auto& packet, int index, int position) { PortRun::unpack(packet, index, words + position); });
    }
  }

  template <class List>
  GEMMSMITH_DEVICE void write(int patch, Words<List> (&words)[patch_positions]) const {
    if constexpr (fits_matrix_instructions) {
      const auto pair = [&](int i) { return PortRun::pack(0, words + 2 * i).units[0]; };
      store_matrices<transposed>(matrix_line_address(patch), {pair(0), pair(1), pair(2), pair(3)});
    } else if constexpr (transposed) {
      for_each_element(patch, words, [](auto& stored, u32& word) { stored = Element::from_word(word); });
    } else {
      for_each_packet(patch,
                      [&](auto& packet, int index, int position) { packet = PortRun::pack(index, words + position); });
    }
  }

 private:
  /// For ldmatrix and stmatrix, each thread names 8 columns of one row, or 8 rows of one column.
  GEMMSMITH_DEVICE u32 matrix_line_address(int patch) const {
    const u32 thread = thread_in_warp();
    const u32 own = transposed ? layout().offset(thread & 8, thread / 16 * 8 + thread % 8)
                               : layout().offset(thread % 16, thread / 16 * 8);
    return shared_address(start_ + StagedLayout::offset_of_sum(own, layout().offset(0, patch * patch_size)));
  }

  GEMMSMITH_DEVICE u32 offset(int patch, int position, int element) const {
    const u32 own = layout().offset(Map::row(thread_in_warp(), 0), Map::column(thread_in_warp(), 0) * Port::lanes);
    const u32 column = (patch * patch_size + Map::column(0, position)) * Port::lanes + element;
    return start_ + StagedLayout::offset_of_sum(own, layout().offset(Map::row(0, position), column));
  }

  template <class Visit>
  GEMMSMITH_DEVICE void for_each_packet(int patch, const Visit& visit) const {
#pragma unroll
    for (int position = 0; position < patch_positions; position += Map::run) {
#pragma unroll
      for (int index = 0; index < PortRun::packets; ++index) {
        visit(shared_at<typename PortRun::Packet>(offset(patch, position, index * PortRun::packet_elements)), index,
              position);
      }
    }
  }

  template <class List, class Visit>
  GEMMSMITH_DEVICE void for_each_element(int patch, Words<List> (&words)[patch_positions], const Visit& visit) const {
#pragma unroll
    for (int position = 0; position < patch_positions; ++position) {
#pragma unroll
      for (int lane = 0; lane < Port::lanes; ++lane) {
        visit(shared_at<typename Element::Stored>(offset(patch, position, lane)),
              words[position].at[Port::word + lane]);
      }
    }
  }

  u32 start_;
};

/// `StagedPort::for_each_box` over all staged ports of a list.
template <class Config, class List, class Copy>
GEMMSMITH_DEVICE void for_each_staged_box(const Parameters& parameters, u32 buffer, const Tile& chunk, const Copy& copy,
                                          bool is_halved = false) {
  List::for_each([&]<class Port>() {
    if constexpr (is_staged<Port>) StagedPort<Config, Port>(buffer).for_each_box(parameters, chunk, copy, is_halved);
  });
}

/// The chunks of one warp's share of a tile.
template <class Config>
struct Chunks {
  static constexpr u32 per_slab = Config::tile_width / Config::chunk_width;
  static constexpr u32 count = MathWarp<Config>::slabs * per_slab;

  /// How many chunks have rows to finish. Those come first.
  static GEMMSMITH_DEVICE u32 live(const Tile& tile, MathWarp<Config> warp) {
    return warp.slabs_to_finish(tile) * per_slab;
  }

  static GEMMSMITH_DEVICE bool is_used(const Geometry& geometry, u32 index) {
    const u32 column = index % per_slab * Config::chunk_width;
    return !Config::elastic || column < Config::least_columns || column < geometry.tile_width;
  }

  static GEMMSMITH_DEVICE bool is_halved(const Geometry& geometry, u32 index) {
    return Config::elastic && Config::column_step < elastic_chunk &&
           index % per_slab * elastic_chunk + Config::column_step == geometry.tile_width;
  }

  static GEMMSMITH_DEVICE Tile at(Tile tile, MathWarp<Config> warp, u32 index) {
    tile.row += warp.first_row(index / per_slab);
    tile.column += index % per_slab * Config::chunk_width;
    return tile;
  }
};

/// A warp's ring of buffers for staged inputs. It does nothing if there are none.
template <class Config, class Inputs>
class InputStaging {
  static constexpr u32 depth = Config::input_buffers;
  /// Whether TMA loads some of them, and whether the warp itself does.
  static constexpr bool used = Config::input_bytes > 0;
  static constexpr bool shifts = Inputs::template has<Access::shifted>;

 public:
  static GEMMSMITH_DEVICE void initialise_barriers() {
#pragma unroll
    for (u32 i = 0; used && i < math_warps * depth; ++i) Barrier::at(Config::input_barriers, i).initialise(1);
  }

  GEMMSMITH_DEVICE InputStaging(const Parameters& parameters, MathWarp<Config> warp)
      : parameters_(parameters), warp_(warp) {}

  /// Before a tile is multiplied: starts loading its first chunks.
  GEMMSMITH_DEVICE void prefetch(const Tile& tile) const {
    if constexpr (shifts) {
      RingPosition<depth> position = position_;
#pragma unroll 1
      for (u32 chunk = 0; chunk < depth; ++chunk, position.advance()) load_shifted(tile, chunk, position.slot);
    }
    if (!used || !elect_one()) return;
    RingPosition<depth> position = position_;
#pragma unroll 1
    for (u32 chunk = 0; chunk < min(depth, Chunks<Config>::live(tile, warp_)); ++chunk, position.advance())
      load(tile, chunk, position.slot);
  }

  /// Once it is multiplied: brings its other chunks as far as the L2 cache, where nothing hides the epilogue. Done any
  /// earlier, or in ping-pong, that evicts more of the operands than it gains.
  GEMMSMITH_DEVICE void prefetch_rest(const Tile& tile) const {
    if constexpr (used && !Config::ping_pong) {
      if (!elect_one()) return;
#pragma unroll 1
      for (u32 chunk = depth; chunk < Chunks<Config>::live(tile, warp_); ++chunk) {
        for_each_staged_box<Config, Inputs>(
            parameters_, 0, Chunks<Config>::at(tile, warp_, chunk),
            [](const auto& matrix, u32 inner, u32 outer, u32) { matrix.prefetch_to_l2(inner, outer); });
      }
    }
  }

  /// Waits for the next chunk, and returns its buffer.
  GEMMSMITH_DEVICE u32 acquire() const {
    if constexpr (used) full(position_.slot).wait(position_.parity);
    if constexpr (shifts) {
      asm volatile("cp.async.wait_group %0;" ::"n"(depth - 1) : "memory");
      __syncwarp();
    }
    return buffer(position_.slot);
  }

  /// Once all threads have read `chunk`: its buffer takes the first chunk that has none yet.
  GEMMSMITH_DEVICE void release(const Tile& tile, u32 chunk) {
    if constexpr (used) {
      if (chunk + depth < Chunks<Config>::live(tile, warp_) && elect_one()) load(tile, chunk + depth, position_.slot);
    }
    if constexpr (shifts) load_shifted(tile, chunk + depth, position_.slot);
    if constexpr (used || shifts) position_.advance();
  }

  GEMMSMITH_DEVICE void skip(const Tile& tile, u32 chunk) {
    acquire();
    if constexpr (used) __syncwarp();
    release(tile, chunk);
  }

 private:
  GEMMSMITH_DEVICE u32 buffer(u32 slot) const {
    return Config::inputs + (warp_.index * depth + slot) * Config::input_pitch;
  }
  GEMMSMITH_DEVICE Barrier full(u32 slot) const {
    return Barrier::at(Config::input_barriers, warp_.index * depth + slot);
  }

  GEMMSMITH_DEVICE void load(const Tile& tile, u32 chunk, u32 slot) const {
    full(slot).arrive_expecting(Config::input_bytes);
    for_each_staged_box<Config, Inputs>(
        parameters_, buffer(slot), Chunks<Config>::at(tile, warp_, chunk),
        [&](const auto& matrix, u32 inner, u32 outer, u32 to) { matrix.load(inner, outer, to, full(slot)); });
  }

  /// It closes a group of copies even past the last chunk, so that `acquire` can count them.
  GEMMSMITH_DEVICE void load_shifted(const Tile& tile, u32 chunk, u32 slot) const {
    Inputs::template for_each_with<Access::shifted>([&]<class Port>() {
      if (chunk < Chunks<Config>::live(tile, warp_))
        ShiftedPort<Config, Port>(parameters_, Chunks<Config>::at(tile, warp_, chunk), buffer(slot)).load();
    });
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  const Parameters& parameters_;
  MathWarp<Config> warp_;
  RingPosition<depth> position_;
};

/// A warp's ring of buffers for staged outputs. It does nothing if there are none.
template <class Config, class Outputs>
class OutputStaging {
  static constexpr u32 depth = Config::output_buffers;
  static constexpr bool used = Config::output_bytes > 0;

 public:
  GEMMSMITH_DEVICE OutputStaging(const Parameters& parameters, MathWarp<Config> warp)
      : parameters_(parameters), warp_(warp) {}

  /// Waits until TMA has read the next buffer, and returns it.
  GEMMSMITH_DEVICE u32 acquire() const {
    if constexpr (used) wait_for_stores<depth - 1>();
    if constexpr (Config::output_pitch > 0) __syncwarp();
    return buffer(position_.slot);
  }

  /// Such an output keeps to the first buffer, where one chunk leaves its overhang for the next.
  template <class Port>
  GEMMSMITH_DEVICE ShiftedPort<Config, Port> shifted(const Tile& chunk) const {
    return {parameters_, chunk, buffer(0)};
  }

  /// Sends the buffer on its way. It also synchronises the warp.
  GEMMSMITH_DEVICE void release(const Tile& chunk, u32 index) {
    if constexpr (used) publish_to_tma();
    __syncwarp();
    if (used && elect_one()) {
      // TMA clips a chunk that is partly outside. One that is wholly outside may lie beyond its signed coordinates.
      if (chunk.row < chunk.row_end && chunk.column < parameters_.geometry.width) {
        for_each_staged_box<Config, Outputs>(
            parameters_, buffer(position_.slot), chunk,
            [&](const auto& matrix, u32 inner, u32 outer, u32 from) {
              if constexpr (Config::ragged == Ragged::rows) {
                static_assert(window_lines == patch_size);
                const u32 rows = min(chunk.row_end - chunk.row, window_lines);
                matrix.window(chunk.row + rows).store(inner, window_lines - rows, from);
              } else {
                matrix.store(inner, outer, from);
              }
            },
            Chunks<Config>::is_halved(parameters_.geometry, index));
      }
      commit_stores();
    }
    Outputs::template for_each_with<Access::shifted>([&]<class Port>() {
      constexpr u32 count = Chunks<Config>::per_slab;
      shifted<Port>(chunk).store(index % count == 0, index % count == count - 1);
    });
    position_.advance();
  }

  /// Shared memory must outlive TMA's reads of it.
  GEMMSMITH_DEVICE void drain() const {
    if constexpr (used) wait_for_stores<0>();
  }

 private:
  GEMMSMITH_DEVICE u32 buffer(u32 slot) const {
    return Config::outputs + (warp_.index * depth + slot) * Config::output_pitch;
  }

  const Parameters& parameters_;
  MathWarp<Config> warp_;
  RingPosition<depth> position_;
};

}  // namespace gemmsmith::device
