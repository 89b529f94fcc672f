#pragma once

// How A and B lie in a stage of shared memory, and the loader that puts them there.

#include "hopper_schedule.cuh"
#include "tma.cuh"

namespace gemmsmith::device {

/// A stage holds this many k of both operands, which are 16 bits wide.
constexpr int stage_depth = 64;
constexpr int operand_bytes = 2;

template <class Config>
using StageRing = Ring<Config::stages, Config::stage_barriers>;

/// A block's part in loading a tile that all the blocks in the mask `ranks` need.
struct Share {
  u32 index;
  u16 ranks;
};

/// `extent` rows of A or columns of B, in one stage. A K-major operand is one box with a line of k for each of those.
/// Otherwise it is a box for every `swizzle` bytes of the extent, with a line for each k.
template <bool k_major, int extent, int swizzle>
struct OperandTile {
  static constexpr u32 bytes = extent * stage_depth * operand_bytes;
  static constexpr u32 box_extent = k_major ? extent : swizzle / operand_bytes;
  static constexpr u32 box_lines = k_major ? extent : stage_depth;
  static constexpr u32 box_bytes = box_lines * swizzle;

  /// Loads this block's share of each box's lines. The tile starts at `start` of the operand's `end` rows or columns.
  ///
  /// TMA takes several times as long to fill a line with zeros as to load one. What lies outside is never stored, so a
  /// box that is wholly outside takes the operand's first lines instead. With a map of low boxes, `edge`, so does most
  /// of one that is partly outside.
  template <int sharers, bool has_edge, class Matrix>
  static GEMMSMITH_DEVICE void load(const Matrix& matrix, const Matrix& edge, u32 start, u32 end, u32 k, u32 to,
                                    Barrier full, Share share) {
    constexpr u32 lines = box_lines / sharers;
    const u32 line = share.index * lines;
    const auto copy = [&](const Matrix& from, u32 first, u32 place) {
      const u32 inside = first < end ? first : 0;
      const u32 inner = k_major ? k : inside;
      const u32 outer = k_major ? inside : k + line;
      if constexpr (sharers == 1) {
        from.load(inner, outer, to + place + line * swizzle, full);
      } else {
        from.multicast(inner, outer, to + place + line * swizzle, full, share.ranks);
      }
    };
    if (has_edge && start + line < end && start + line + lines - edge_lines >= end) {
#pragma unroll 1
      for (u32 piece = 0; piece < lines; piece += edge_lines) copy(edge, start + line + piece, piece * swizzle);
      return;
    }
#pragma unroll
    for (u32 box = 0; box < extent / box_extent; ++box)
      copy(matrix, start + (k_major ? line : box * box_extent), box * box_bytes);
  }

  /// wgmma's descriptor of the tile at `address`, and what to add to it for the next 16 k.
  static GEMMSMITH_DEVICE u64 descriptor(u32 address) {
    constexpr u64 mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : 3;
    constexpr u64 between_boxes = k_major ? 0 : box_bytes / 16;
    constexpr u64 between_eight_lines = 8 * swizzle / 16;
    return (address & 0x3FFFF) / 16 | between_boxes << 16 | between_eight_lines << 32 | mode << 62;
  }
  static constexpr u32 descriptor_step = (k_major ? 16 * operand_bytes : 16 * swizzle) / 16;
};

template <class Config>
struct Stage {
  using A = OperandTile<Config::a_k_major, Config::tile_rows, 128>;
  using Panel = OperandTile<Config::b_k_major, Config::tile_columns / Config::panels, Config::b_swizzle>;
  static constexpr u32 bytes = A::bytes + Config::panels * Panel::bytes;

  static GEMMSMITH_DEVICE u32 a(u32 slot) { return shared_address(slot * bytes); }
  static GEMMSMITH_DEVICE u32 b(u32 slot) { return a(slot) + A::bytes; }
};

/// Run by one thread: fills the ring with the operands of all of the block's tiles.
template <class Config>
GEMMSMITH_DEVICE void load_operands(const Parameters& parameters) {
  using Layout = Stage<Config>;
  using Matrix = TmaMatrix<Config::batched>;
  const auto place = ClusterPlace<Config>::own();
  StageRing<Config> ring;
  TileSchedule<Config> tiles(parameters.geometry.order);
  for (Tile tile; tiles.next(tile);) {
#pragma unroll 1
    for (u32 step = 0; step < parameters.geometry.k_steps; ++step, ring.advance()) {
      // A second segment has tensors of its own, after the first one's.
      const bool later = Config::segments > 1 && step >= parameters.geometry.first_k_steps;
      const u32 k = (later ? step - parameters.geometry.first_k_steps : step) * stage_depth;
      const int a = later ? 1 + Config::panels : 0;
      ring.wait_until_empty();
      ring.full().arrive_expecting(Layout::bytes);  // The whole stage, whichever blocks send its parts.
      const Matrix edge(parameters, a, Config::first_edge_map + (later ? 1 : 0), tile);
      Layout::A::template load<Config::cluster_columns, Config::a_k_major>(
          Matrix(parameters, a, a, tile), edge, tile.row, parameters.geometry.rows, k, Layout::a(ring.slot()),
          ring.full(), {place.column, place.same_row()});
#pragma unroll
      for (int panel = 0; panel < Config::panels; ++panel) {
        const Matrix b(parameters, a + 1 + panel, a + 1 + panel, tile);
        Layout::Panel::template load<Config::cluster_rows, false>(
            b, b, tile.column * Config::interleave, parameters.geometry.width * Config::interleave, k,
            Layout::b(ring.slot()) + panel * Layout::Panel::bytes, ring.full(), {place.row, place.same_column()});
      }
    }
  }
  // This block's shared memory must outlive its peers' last arrivals.
  for (int slot = 0; place.size > 1 && slot < Config::stages; ++slot, ring.advance()) ring.wait_until_empty();
}

}  // namespace gemmsmith::device
