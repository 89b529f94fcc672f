#pragma once

// How A and B lie in a stage of shared memory, and how TMA puts them there.

#include "cuda/device/common/fragment.hpp"
#include "cuda/device/common/positions.cuh"
#include "cuda/device/common/tma.cuh"
#include "cuda/device/hopper/roles.cuh"

namespace gemmsmith::device {

/// The rows or columns of an operand that a tile covers: `size` from `start` on. The operand ends at `end`.
struct Extent {
  u32 start;
  u32 size;
  u32 end;
};

/// Where a multicast load lands in each block of the bit mask `ranks`, and which share of the lines this block loads.
struct Destination {
  u32 address;
  Barrier full;
  u32 share;
  u16 ranks;
  u64 policy = keep_in_l2;
};

/// `extent` rows of A or columns of B in one stage, which `sharers` blocks need. A K-major operand is one box with a
/// line of k for each of those, half as long if it is sparse or one of several terms. Otherwise it is a box for every
/// `swizzle` bytes of the extent, with a line for each k.
///
/// TMA takes several times as long to fill a line with zeros as to load one. What lies outside the extent is never
/// stored, so a box that is wholly outside takes the operand's first lines instead.
template <class Config, int element_bytes, bool k_major, int extent, int swizzle, int sharers, bool has_edge>
struct OperandTile {
  using Matrix = TmaMatrix<Config::batch_rank>;
  static constexpr u32 bytes = extent * (k_major ? swizzle : Config::stage_depth * element_bytes);
  static constexpr u32 box_extent = k_major ? extent : swizzle / element_bytes;
  static constexpr u32 box_lines = k_major ? extent : Config::stage_depth;
  static constexpr u32 box_bytes = box_lines * swizzle;
  static constexpr u32 shared_lines = box_lines / sharers;

  /// Where the element `k` of the extent's `index`-th row or column lies, for threads that read a dense operand.
  static GEMMSMITH_SHARED u32 offset(u32 index, u32 k) {
    if (k_major) return swizzled(index * swizzle + k * element_bytes, swizzle);
    return index / box_extent * box_bytes + swizzled(k * swizzle + index % box_extent * element_bytes, swizzle);
  }

  /// Calls `visit(inner, outer, place)` for a share of each box's lines.
  template <class Visit>
  static GEMMSMITH_DEVICE void for_each_box(Extent at, u32 k, u32 share, const Visit& visit) {
    const u32 line = share * shared_lines;
#pragma unroll
    for (u32 box = 0; box < extent / box_extent; ++box) {
      const u32 first = at.start + (k_major ? line : box * box_extent);
      const u32 inside = first < at.end ? first : 0;
      visit(k_major ? k / (Config::stage_depth * element_bytes / swizzle) : inside, k_major ? inside : k + line,
            box * box_bytes + line * swizzle);
    }
  }

  /// If the tile `has_edge`, no line outside the matrix is loaded: the last share uses the shorter boxes of `edge`.
  static GEMMSMITH_DEVICE void load(const Matrix& matrix, const Matrix& edge, Extent at, u32 k, const Destination& to) {
    const u32 first = at.start + to.share * shared_lines;
    if (has_edge && first >= at.end) return;
    for_each_box(at, k, to.share, [&](u32 inner, u32 outer, u32 place) {
      has_edge&& first + at.size / sharers > at.end ? copy(edge, inner, outer, place, to)
                                                    : copy(matrix, inner, outer, place, to);
    });
  }

  /// What all sharers together load.
  static GEMMSMITH_DEVICE u32 loaded_bytes(Extent at) {
    return has_edge ? min(at.end - min(at.start, at.end), at.size) * swizzle : bytes;
  }

  /// Loads this block's share of a ragged K's last step: zeros, and then the group's last lines.
  static GEMMSMITH_DEVICE void load_last_step(const Matrix& windows, Extent at, const DepthSteps& steps,
                                              const Destination& to) {
    static_assert(!k_major);
#pragma unroll 1
    for (u32 line = to.share * window_lines; line < steps.last_slices() * steps.unit; line += sharers * window_lines) {
      const int ahead = line - steps.zeros();
      const Matrix window = windows.window(steps.first_k(steps.count() - 1) + max(ahead, 0));
#pragma unroll
      for (u32 box = 0; box < extent / box_extent; ++box) {
        const u32 first = at.start + box * box_extent;
        copy(window, first < at.end ? first : 0, min(ahead, 0), box * box_bytes + line * swizzle, to);
      }
    }
  }

  /// The high word of wgmma's descriptor, its low word for the tile at `address`, and what to add for the next slice.
  static constexpr u64 descriptor_top = device::descriptor_top(swizzle);
  static GEMMSMITH_DEVICE u32 descriptor(u32 address) {
    constexpr u32 between_boxes = k_major ? 0 : box_bytes / 16;
    return (address & 0x3FFFF) / 16 | between_boxes << 16;
  }
  static constexpr u32 descriptor_step = (k_major ? slice_bytes : slice_depth * swizzle) / 16;

 private:
  static GEMMSMITH_DEVICE void copy(const Matrix& from, u32 inner, u32 outer, u32 place, const Destination& to) {
    if constexpr (sharers == 1) {
      from.load(inner, outer, to.address + place, to.full, to.policy);
    } else {
      from.multicast(inner, outer, to.address + place, to.full, to.ranks, to.policy);
    }
  }
};

template <class Config>
struct Stage {
  /// Ragged rows are loaded slab by slab, as many as a tile has.
  static constexpr bool by_slab = Config::ragged == Ragged::rows;
  static constexpr u32 a_line_bytes = Config::sparse_a ? line_bytes / 2 : line_bytes;
  using A = OperandTile<Config, Config::operand_bytes, Config::a_k_major, by_slab ? slab_rows : Config::tile_rows,
                        a_line_bytes, Config::cluster_columns, Config::a_has_edge>;
  using Panel =
      OperandTile<Config, (Config::terms > 1 ? 2 : Config::operand_bytes), Config::b_k_major,
                  Config::tile_columns / Config::panels, Config::b_swizzle, Config::cluster_rows, Config::b_has_edge>;
  static constexpr u32 a_bytes = Config::tile_rows * a_line_bytes;
  /// B's tensors follow each other: all panels of its first term, and then of any others.
  static constexpr int b_tensors = Config::terms * Config::panels;
  static constexpr u32 term_bytes = Config::panels * Panel::bytes;
};

template <class Config>
class StageRing : public Ring<Config::stages, Config::stage_barriers> {
  using Layout = Stage<Config>;

 public:
  GEMMSMITH_DEVICE explicit StageRing(const Geometry& geometry)
      : StageRing::Ring(Config::elastic ? geometry.stages : Config::stages),
        pitch_(Config::elastic ? Layout::a_bytes + geometry.tile_width * line_bytes : Config::stage_bytes) {}

  GEMMSMITH_DEVICE u32 offset() const { return this->slot() * pitch_; }
  /// The shared addresses of the current stage's operands.
  GEMMSMITH_DEVICE u32 a() const { return shared_address(offset()); }
  GEMMSMITH_DEVICE u32 b() const { return a() + Layout::a_bytes; }
  GEMMSMITH_DEVICE StagePositions<Config, Config::tile_rows> positions() const {
    return {offset() + Layout::a_bytes + Config::tile_columns * line_bytes};
  }

 private:
  u32 pitch_;
};

}  // namespace gemmsmith::device
