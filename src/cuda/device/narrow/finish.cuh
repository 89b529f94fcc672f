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
    const bool holds = thread % size == 0 && test();
    __syncwarp();
    return any_at_barrier<size>(4 + index, holds);
  }

  template <class Visit>
  GEMMSMITH_DEVICE void for_each(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < count; i += 4) {
      if (2 * i % Config::box_rows == 0 && 2 * i >= rows) break;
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
    static constexpr bool has_whole_runs = false;
    static constexpr int tile_width = slab_rows / Config::lanes, run = Config::run;
    static constexpr int rows_per_thread = Config::rows_per_thread, rows_in_flight = Config::rows_in_flight;
  };
  static constexpr u32 buffer_bytes = Config::chunk_rows * sums_pitch;
  /// The parts of K that a block has, each with a buffer for every 64 columns.
  static constexpr u32 own_parts = Config::k_groups * Config::turns;

 public:
  GEMMSMITH_DEVICE GroupFinisher(const Parameters& parameters, Thread thread)
      : parameters_(parameters), thread_(thread) {
    const u32 start = __shfl_sync(~0U, shared_address(Config::sums), 0);
    buffers_ = start + thread.column_group() * own_parts * buffer_bytes;
    own_ = buffers_ + thread.k_group() * Config::turns * buffer_bytes + thread_in_warp() % 4 * 2 * sums_pitch +
           place_of(thread.column(0));
  }

  GEMMSMITH_DEVICE void finish(const NarrowSums<Config>& sums, const Tile& tile) const {
#pragma unroll 1
    for (u32 row = 0; row < live_rows<Config>(tile); row += Config::chunk_rows) {
      thread_.meet_group();
      store(sums, own_, row / Config::chunk_rows);
      thread_.meet_group();
      run_epilogue(tile, row, thread_.in_group(), 1);
    }
  }

  /// The parts of K are in a cluster's blocks, which have no other tile. All leave their sums where their
  /// stages were, and each adds up and finishes a share. If there are several, whole blocks must take part in both
  /// of the cluster's barriers.
  GEMMSMITH_DEVICE void finish_in_cluster(const NarrowSums<Config> (&sums)[Config::turns], const Tile& tile) const {
    const u32 parts = parameters_.geometry.splits.parts.value;
    any_at_barrier<GroupTeam<Config>::threads>(3, false);
#pragma unroll
    for (int turn = 0; turn < Config::turns; ++turn) store(sums[turn], own_ + turn * buffer_bytes, 0);
    if (parts > 1) {
      meet_cluster();
    } else {
      any_at_barrier<GroupTeam<Config>::threads>(3, false);
    }
    const u32 warp = thread_.warp % (Config::k_groups * warps_per_group) * parts + tile.split;
    run_epilogue(tile, 0, warp * warp_size + thread_in_warp(), parts);
    if (parts > 1) leave_cluster();
  }

 private:
  /// The sums of a panel that a thread finishes in one row.
  static constexpr int count = Config::run * Config::interleave;

  /// Where a column lies in its row. If a thread reads two packets, all second ones lie apart, to spare the banks.
  static GEMMSMITH_DEVICE u32 place_of(u32 column) {
    return 4 * (count == 8 ? column / 4 % 2 * (slab_rows / 2 + 4) + column / 8 * 4 + column % 4 : column);
  }

  /// Registers cannot be indexed, so this branches to the chunk.
  template <u32 first = 0, u32 end = Config::tile_rows / Config::chunk_rows>
  static GEMMSMITH_DEVICE void store(const NarrowSums<Config>& sums, u32 to, u32 chunk) {
    if constexpr (end - first > 1) {
      constexpr u32 middle = (first + end) / 2;
      chunk < middle ? store<first, middle>(sums, to, chunk) : store<middle, end>(sums, to, chunk);
    } else {
      const u32 other_column = place_of(Config::b_k_major || Config::fragment_order ? 8 : 1);
#pragma unroll
      for (int i = 0; i < Config::chunk_rows / 2; ++i) {
        // As `asm`, so that the compiler does not turn the branches into a chain of selects for each sum.
        asm volatile("st.shared.f32 [%0], %1;" ::"r"(to + (i / 4 * 8 + i % 2) * sums_pitch + i / 2 % 2 * other_column),
                     "f"(sums[first * Config::chunk_rows / 2 + i])
                     : "memory");
      }
    }
  }

  /// All threads that have these columns, in all `parts` blocks, share the chunk that starts at the tile's `row`.
  GEMMSMITH_DEVICE void run_epilogue(Tile tile, u32 row, u32 thread, u32 parts) const {
    tile.row_end = min(tile.row_end, tile.row + min(row + Config::chunk_rows, Config::tile_rows));
    tile.row += row;
    tile.column += thread_.column_group() * Runs::tile_width;
    const u32 threads = parts * Config::k_groups * Thread::group_threads;
    map_jobs<Runs, Epilogue>(parameters_, tile, thread, threads, [&](const Tile& at, RunSums<Runs>& sums) {
      const u32 start = buffers_ + (at.row - tile.row) % Config::chunk_rows * sums_pitch +
                        place_of((at.column - tile.column) * Config::interleave);
      const Sums own = Config::joins_in_cluster ? joined(start, parts) : read(start);
#pragma unroll
      for (int i = 0; i < Sums::size; ++i) {
        const int panel = i / count % Config::panels;
        sums[i / count / Config::panels][i % count / Config::interleave][panel + i % Config::interleave] =
            own.at[i] * ScaleTable<Config>::gain_of_sums;
      }
    });
  }

  /// Of a thread's rows in flight, in each panel.
  struct Sums {
    static constexpr int size = Config::rows_in_flight * Config::panels * count;
    float at[size];
  };

  static GEMMSMITH_DEVICE Sums read(u32 address, u32 rank = 0) {
    constexpr int length = count < 4 ? count : 4;
    struct alignas(4 * length) Packet {
      float at[length];
    };
    const u8* start = &shared_object<u8>(address);
    if constexpr (Config::joins_in_cluster) start = pointer_in(rank, start);
    Sums sums;
#pragma unroll
    for (int i = 0; i < Sums::size; i += length) {
      const u32 column = i / count % Config::panels * Thread::per_panel + i % count;
      const Packet packet =
          *reinterpret_cast<const Packet*>(start + i / count / Config::panels * sums_pitch + place_of(column));
#pragma unroll
      for (int j = 0; j < length; ++j) sums.at[i + j] = packet.at[j];
    }
    return sums;
  }

  /// Loads from other blocks are slow, so several are in flight. Adding -0 changes nothing.
  static GEMMSMITH_DEVICE Sums joined(u32 address, u32 parts) {
    constexpr u32 in_flight = Sums::size <= 8 ? 4 : 2;
    const u32 terms = parts * own_parts;
    Sums total;
#pragma unroll
    for (float& sum : total.at) sum = -0.0F;
#pragma unroll 1
    for (u32 first = 0; first < terms; first += in_flight) {
      Sums loaded[in_flight];
#pragma unroll
      for (u32 i = 0; i < in_flight; ++i) {
        const u32 term = min(first + i, terms - 1);
        loaded[i] = read(address + term % own_parts * buffer_bytes, term / own_parts);
      }
#pragma unroll
      for (u32 i = 0; i < in_flight * Sums::size; ++i) {
        if (first + i / Sums::size < terms) total.at[i % Sums::size] += loaded[i / Sums::size].at[i % Sums::size];
      }
    }
    return total;
  }

  const Parameters& parameters_;
  Thread thread_;
  /// Addresses: of the buffers of all k groups that have this thread's columns, and of its own first sum.
  u32 buffers_, own_;
};

}  // namespace gemmsmith::device
