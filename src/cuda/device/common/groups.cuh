#pragma once

// Reads a ragged product's offsets, which may hold anything, and finds groups by them.

#include "cuda/device/common/ports.cuh"
#include "cuda/device/common/ragged.hpp"

namespace gemmsmith::device {

/// How many batch axes a kernel walks, and which axis is ragged, and whether it has `problem::Product::picks`.
template <class C>
concept AxesConfig = requires { has(C::batch_rank, C::ragged, C::cuts_steps, C::picks); };

template <bool early = false>
GEMMSMITH_DEVICE u32 offset_at(const Geometry& geometry, u32 index) {
  const Index offset = Index::load<early>(geometry.offsets, index);
  return offset.is_within(geometry.offsets) ? offset.low : geometry.offsets.limit;
}

/// A group's range, clamped to the ragged axis whatever the offsets hold.
template <bool early = false>
GEMMSMITH_DEVICE Span span_of(const Geometry& geometry, u32 group) {
  const u32 begin = offset_at<early>(geometry, group);
  return {begin, max(begin, offset_at<early>(geometry, group + 1))};
}

/// Has a warp bring the first 1024 offsets into the L1 cache at once, so that a `LineFinder` waits for memory only
/// once.
GEMMSMITH_DEVICE void touch_offsets(const Geometry& geometry) {
#pragma unroll 1
  for (u32 first = 0; first < min(geometry.groups, 1024); first += 8 * warp_size) {
    const u32 index = min(first + threadIdx.x % warp_size * 8 + 8, geometry.groups);
    asm volatile("prefetch.global.L1 [%0];" ::"l"(geometry.offsets.data + index * geometry.offsets.row_bytes));
  }
}

/// Turns a tile's place among the distinct picks into its matrix, for a whole warp. False if there are not that many.
template <bool early>
GEMMSMITH_DEVICE bool pick_matrix(const Geometry& geometry, Tile& tile) {
  const u32 thread = threadIdx.x % warp_size, below = (1U << thread) - 1;
  const Index pick = thread < geometry.groups ? Index::load<early>(geometry.indices, thread) : Index();
  const bool exists = pick.is_within(geometry.indices);
  const bool is_first = (__match_any_sync(~0U, exists ? pick.low : ~0U) & below) == 0 && exists;
  const u32 place = __popc(__ballot_sync(~0U, is_first) & below);
  tile.batch[0] = __reduce_min_sync(~0U, is_first && place == tile.batch[0] ? pick.low : ~0U);
  return tile.batch[0] != ~0U;
}

/// Finds the group of each line of tiles, for a whole warp that asks in rising order. It looks at 32 groups at a time.
/// An `early` one runs before the previous kernel has finished, so what it finds is only a guess, good for a prefetch.
template <class Shares, bool early = false>
class LineFinder {
 public:
  struct Found {
    u32 group;
    Span rows;
    /// The number of the group's first line.
    u32 first_line;
  };

  /// False if there are not that many lines.
  GEMMSMITH_DEVICE bool find(const Geometry& geometry, u32 line, Found& found) {
    if (const u32 seen = __shfl_sync(~0U, end_line_, warp_size - 1); line >= seen && !look_for(geometry, line, seen))
      return false;
    const u32 owner = __popc(__ballot_sync(~0U, end_line_ <= line));
    found.group = end_group_ - warp_size + owner;
    found.rows = {__shfl_sync(~0U, rows_.begin, owner), __shfl_sync(~0U, rows_.end, owner)};
    found.first_line = __shfl_sync(~0U, end_line_, owner) - Shares{found.rows}.lines();
    return true;
  }

 private:
  /// Moves on to the groups that have `line`. Those that it has looked at so far have `lines_before`.
  GEMMSMITH_DEVICE bool look_for(const Geometry& geometry, u32 line, u32 lines_before) {
    const u32 thread = threadIdx.x % warp_size;
    for (u32 lines = 0; lines_before + lines <= line; lines = __reduce_add_sync(~0U, end_line_)) {
      lines_before += lines;
      end_line_ = lines_before;
      if (end_group_ >= geometry.groups) return false;
      rows_ = end_group_ + thread < geometry.groups ? span_of<early>(geometry, end_group_ + thread) : Span();
      end_group_ += warp_size;
      end_line_ = Shares{rows_}.lines();
    }
#pragma unroll
    for (u32 distance = 1; distance < warp_size; distance *= 2) {
      const u32 earlier = __shfl_up_sync(~0U, end_line_, distance);
      if (thread >= distance) end_line_ += earlier;
    }
    end_line_ += lines_before;
    return true;
  }

  u32 end_group_ = 0;
  /// The rows of the group that this thread looks at, and the number after that group's last line of tiles.
  Span rows_;
  u32 end_line_ = 0;
};

/// Numbers the pieces of `height` rows of all groups, so that one thread can find any by itself.
template <u32 height>
class PieceFinder {
 public:
  GEMMSMITH_DEVICE explicit PieceFinder(const Geometry& geometry) : geometry_(geometry) {}

  GEMMSMITH_DEVICE u32 end() const { return first_of(geometry_.groups); }

  /// Gives `tile` its group and its rows, which are none if the number is unused.
  GEMMSMITH_DEVICE void place(u32 piece, Tile& tile) const {
    u32 group = 0;
    for (u32 above = geometry_.groups; above - group > 1;) {
      const u32 middle = (group + above) / 2;
      (first_of(middle) <= piece ? group : above) = middle;
    }
    const Span rows = span_of(geometry_, group);
    const u32 within = piece - first_of(group);
    tile.batch[0] = group;
    tile.row = within < divide_up(rows.size(), height) ? rows.begin + within * height : rows.end;
    tile.row_end = rows.end;
  }

 private:
  /// The number of a group's first piece. Pieces of one row need no gap between groups.
  GEMMSMITH_DEVICE u32 first_of(u32 group) const {
    return offset_at(geometry_, group) / height + (height > 1 ? group : 0);
  }

  const Geometry& geometry_;
};

/// Zeroes the rows from the last offset on, in each output that asks for it. `warp` is one of `warps` in each block.
template <class Outputs>
GEMMSMITH_DEVICE void zero_unused_rows(const Parameters& parameters, u32 warp, u32 warps) {
  const Geometry& geometry = parameters.geometry;
  Outputs::for_each([&]<class Port>() {
    if (Port::access == Access::reduced || parameters.tensors[Port::tensor].number == 0) return;
    constexpr u32 per_vector = 16 / sizeof(typename Port::Element::Stored);
    // Scales have blocks of a multiple of this.
    constexpr u32 step = Port::blocked ? 32 : 1;
    const u32 columns = geometry.width * Port::lanes;
    const int vectors =
        Port::access == Access::direct || Port::access == Access::adjacent || Port::access == Access::shifted
            ? 0
            : columns / per_vector;
    const u32 thread = threadIdx.x % warp_size;
    const GlobalMatrix<Port> matrix(parameters, {});
#pragma unroll 1
    for (u32 row = offset_at(geometry, geometry.groups) + own_block(geometry) * warps + warp; row < geometry.rows;
         row += block_count(geometry) * warps) {
#pragma unroll 1
      for (int i = thread; i < vectors; i += warp_size) reinterpret_cast<uint4*>(matrix.at(row, 0))[i] = {};
#pragma unroll 1
      for (u32 i = vectors * per_vector + thread * step; i < columns; i += warp_size * step) *matrix.at(row, i) = 0;
    }
  });
}

}  // namespace gemmsmith::device
