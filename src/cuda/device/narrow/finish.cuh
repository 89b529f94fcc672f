#pragma once

// Takes a group's sums to the outputs. They lie transposed in its registers, so they pass through shared memory, a
// chunk of rows at a time, and the epilogue runs as in `map`. To it, a group's 64 columns are a tile.

#include "cuda/device/common/join.cuh"
#include "cuda/device/common/runs.cuh"
#include "cuda/device/narrow/multiply.cuh"

namespace gemmsmith::device {

/// A group as a team: see `join_in_memory`. Rows that the result lacks are left out.
template <class Config>
struct GroupTeam {
  static constexpr u32 threads = Config::groups * NarrowThread<Config>::group_threads;
  static constexpr int count = Config::tile_rows / 2;

  GEMMSMITH_DEVICE GroupTeam(NarrowThread<Config> member, const Tile& tile, NarrowSums<Config>& own)
      : index(member.group()),
        thread(member.warp * warp_size + thread_in_warp()),
        rows(live_rows<Config>(tile)),
        sums(own) {}

  template <class Test>
  GEMMSMITH_DEVICE bool agree(const Test& test) const {
    constexpr u32 size = NarrowThread<Config>::group_threads;
    any_at_barrier<size>(4 + index, false);
    return any_at_barrier<size>(4 + index, thread % size == 0 && test());
  }

  template <class Visit>
  GEMMSMITH_DEVICE void for_each(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < count; i += 4) {
      if (2 * i % Config::share_rows == 0 && 2 * i >= rows) break;
      visit(i, sums + i);
    }
  }

  u32 index, thread, rows;
  NarrowSums<Config>& sums;
};

template <class Config, class Epilogue>
class GroupFinisher {
  using Thread = NarrowThread<Config>;
  struct Runs {
    static constexpr int tile_width = slab_rows / Config::lanes, run = Config::run;
    static constexpr int rows_per_thread = Config::rows_per_thread, rows_in_flight = 1;
  };
  static constexpr u32 buffer_bytes = Config::chunk_rows * sums_pitch;

 public:
  GEMMSMITH_DEVICE GroupFinisher(const Parameters& parameters, Thread thread)
      : parameters_(parameters), thread_(thread), buffer_(Config::sums + thread.group() * buffer_bytes) {}

  GEMMSMITH_DEVICE void finish(const NarrowSums<Config>& sums, const Tile& tile) const {
#pragma unroll 1
    for (u32 row = 0; row < live_rows<Config>(tile); row += Config::chunk_rows) {
      thread_.meet_group();
      store(sums, row / Config::chunk_rows);
      thread_.meet_group();
      run_epilogue(tile, row, thread_.in_group(), 1);
    }
  }

  /// The parts of K are the blocks of a cluster, which has no other tile. All leave their sums where their stages were,
  /// and each adds up and finishes a share. The whole block must take part in both of the cluster's barriers.
  GEMMSMITH_DEVICE void finish_in_cluster(const NarrowSums<Config>& sums, const Tile& tile) const {
    const u32 parts = parameters_.geometry.splits.parts.value;
    any_at_barrier<GroupTeam<Config>::threads>(3, false);
    store(sums, 0);
    meet_cluster();
    run_epilogue(tile, 0, (thread_.warp % warps_per_group * parts + tile.split) * warp_size + thread_in_warp(), parts);
    leave_cluster();
  }

 private:
  /// Registers cannot be indexed, so this branches to the chunk.
  template <u32 first = 0, u32 end = Config::tile_rows / Config::chunk_rows>
  GEMMSMITH_DEVICE void store(const NarrowSums<Config>& sums, u32 chunk) const {
    if constexpr (end - first > 1) {
      constexpr u32 middle = (first + end) / 2;
      chunk < middle ? store<first, middle>(sums, chunk) : store<middle, end>(sums, chunk);
    } else {
      const u32 own = buffer_ + thread_in_warp() % 4 * 2 * sums_pitch + 4 * thread_.column(0);
      const u32 other_column = Config::b_k_major || Config::fragment_order ? 8 : 1;
#pragma unroll
      for (int i = 0; i < Config::chunk_rows / 2; ++i) {
        // As `asm`, so that the compiler does not turn the branches into a chain of selects for each sum.
        asm volatile("st.shared.f32 [%0], %1;" ::"r"(
                         shared_address(own + (i / 4 * 8 + i % 2) * sums_pitch + i / 2 % 2 * 4 * other_column)),
                     "f"(sums[first * Config::chunk_rows / 2 + i])
                     : "memory");
      }
    }
  }

  /// The threads of this group in all `parts` blocks share the chunk that starts at the tile's `row`.
  GEMMSMITH_DEVICE void run_epilogue(Tile tile, u32 row, u32 thread, u32 parts) const {
    tile.row_end = min(tile.row_end, tile.row + min(row + Config::chunk_rows, Config::tile_rows));
    tile.row += row;
    tile.column += thread_.group() * Runs::tile_width;
    map_jobs<Runs, Epilogue>(parameters_, tile, thread, parts * Thread::group_threads,
                             [&](const Tile& at, RunSums<Runs>& sums) {
                               constexpr int count = Config::run * Config::interleave;
                               const u32 start = buffer_ + (at.row - tile.row) % Config::chunk_rows * sums_pitch +
                                                 4 * (at.column - tile.column) * Config::interleave;
#pragma unroll
                               for (int panel = 0; panel < Config::panels; ++panel) {
                                 const Floats<count> own = read<count>(start + 4 * panel * Thread::per_panel, parts);
#pragma unroll
                                 for (int i = 0; i < count; ++i)
                                   sums[0][i / Config::interleave][panel + i % Config::interleave] =
                                       own.at[i] * ScaleTable<Config>::gain_of_sums;
                               }
                             });
  }

  template <int count>
  struct alignas(count < 4 ? 4 * count : 16) Floats {
    float at[count];
  };

  template <int count>
  static GEMMSMITH_DEVICE Floats<count> read(u32 offset, u32 parts) {
    const Floats<count>* own = &shared_at<Floats<count>>(offset);
    if constexpr (!Config::joins_in_cluster) return *own;
    // Loads from other blocks are slow, so several are in flight. Adding -0 changes nothing.
    constexpr u32 in_flight = 4;
    Floats<count> total;
#pragma unroll
    for (float& sum : total.at) sum = -0.0F;
#pragma unroll 1
    for (u32 first = 0; first < parts; first += in_flight) {
      Floats<count> terms[in_flight];
#pragma unroll
      for (u32 i = 0; i < in_flight; ++i) {
        if (first + i < parts) terms[i] = *pointer_in(first + i, own);
      }
#pragma unroll
      for (u32 i = 0; i < in_flight * count; ++i) {
        if (first + i / count < parts) total.at[i % count] += terms[i / count].at[i % count];
      }
    }
    return total;
  }

  const Parameters& parameters_;
  Thread thread_;
  u32 buffer_;
};

}  // namespace gemmsmith::device
