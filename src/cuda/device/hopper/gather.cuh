#pragma once

// Gathers A into a stage, which TMA cannot. In either major a slab is 64 lines of 128 bytes, each from the row of A
// that an index names. Each of two warps takes half the lines: a thread fetches one's index, and 8 threads copy a line.

#include "cuda/device/common/fragment.hpp"
#include "cuda/device/common/groups.cuh"
#include "cuda/device/hopper/roles.cuh"

namespace gemmsmith::device {

template <class Config>
class Gatherer {
  static constexpr bool along_k = Config::ragged == Ragged::depth;
  static constexpr u32 slabs = Config::tile_rows / slab_rows;
  static constexpr u32 threads_per_line = line_bytes / 16;
  /// Rows have an index per slab. Along k all slabs have the same, and those of this many steps are fetched at once,
  /// as many steps ahead. Two steps are less than a load takes while the card is busy.
  static constexpr u32 held = along_k ? 4 : slabs;

 public:
  GEMMSMITH_DEVICE Gatherer(const Parameters& parameters, const Tile& tile)
      : geometry_(parameters.geometry),
        tile_(tile),
        pitch_((along_k ? parameters.tensors[0].column_stride : parameters.tensors[0].row_stride) *
               Config::operand_bytes),
        data_(static_cast<const u8*>(parameters.tensors[0].data) + own_element() * Config::operand_bytes) {
#pragma unroll
    for (int axis = 0; axis < (Config::ragged == Ragged::none ? Config::batch_rank : 0); ++axis) {
      data_ += tile.batch[axis] * parameters.tensors[0].batch_strides[axis] * Config::operand_bytes;
    }
    fetch(0);
    if constexpr (!along_k) take_fetched();
  }

  /// Starts this thread's copies of one step.
  GEMMSMITH_DEVICE void copy(u32 step, u32 to) {
    if (along_k && step % held == 0) {
      take_fetched();
      fetch(step + held);
    }
    if constexpr (along_k) {
      copy_lines<slabs>(sources_[0], tile_.row, geometry_.rows, to);
#pragma unroll
      for (u32 i = 0; i + 1 < held; ++i) sources_[i] = sources_[i + 1];
    } else {
#pragma unroll
      for (u32 slab = 0; slab < slabs; ++slab) {
        if (slab == TileWork<Config>{geometry_, tile_}.slabs()) break;
        copy_lines<1>(sources_[slab], step * Config::stage_depth, geometry_.depth, to + slab * slab_bytes);
      }
    }
  }

 private:
  static GEMMSMITH_DEVICE u32 own_element() { return copy_thread() % threads_per_line * (16 / Config::operand_bytes); }

  /// The loads are not waited for until `take_fetched`.
  GEMMSMITH_DEVICE void fetch(u32 first_step) {
#pragma unroll
    for (u32 i = 0; i < held; ++i) {
      u32 position = tile_.row + i * slab_rows + copy_thread();
      bool exists = position < tile_.row_end;
      if constexpr (along_k) {
        const DepthSteps steps{tile_.terms};
        const u32 zeros = first_step + i + 1 == steps.count() ? steps.zeros() : 0;
        position = steps.first_k(first_step + i) + copy_thread() - zeros;
        exists = copy_thread() >= zeros && position < tile_.terms.end;
      }
      fetched_[i] = exists ? Index::load(geometry_.indices, position) : Index();
    }
  }

  GEMMSMITH_DEVICE void take_fetched() {
#pragma unroll
    for (u32 i = 0; i < held; ++i) sources_[i] = fetched_[i].is_within(geometry_.indices) ? fetched_[i].low : no_row;
  }

  /// Fills this warp's lines of `count` slabs from their sources' elements `start` to `end`.
  template <u32 count>
  GEMMSMITH_DEVICE void copy_lines(u32 own_source, u32 start, u32 end, u32 to) const {
    constexpr u32 lines_at_once = warp_size / threads_per_line;
    const u32 own_place =
        swizzled(copy_thread() / warp_size * warp_size * line_bytes + thread_in_warp() * 16, line_bytes);
    // Hidden from the compiler, which would otherwise add its terms up again for each line.
    const u8* first = data_ + u64{start} * Config::operand_bytes;
    asm volatile("" : "+l"(first));
#pragma unroll
    for (u32 line = 0; line < warp_size; line += lines_at_once) {
      const u32 source = __shfl_sync(~0U, own_source, line + thread_in_warp() / threads_per_line);
      const u32 place = to + StagedLayout::offset_of_sum(own_place, swizzled(line * line_bytes, line_bytes));
      const u8* from;
      asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(from) : "r"(source), "r"(pitch_), "l"(first));
#pragma unroll
      for (u32 slab = 0; slab < count; ++slab) {
        const bool inside = start + slab * slab_rows + own_element() < end;
        copy_packet(place + slab * slab_bytes, from + slab * line_bytes, inside && source != no_row);
      }
    }
  }

  const Geometry& geometry_;
  const Tile& tile_;
  u32 pitch_;
  const u8* data_;
  Index fetched_[held];
  u32 sources_[held];
};

}  // namespace gemmsmith::device
