#pragma once

// The multiply loop of the `hopper` kernel. A *step* here is a k step.

#include "cuda/device/hopper/floats.cuh"
#include "cuda/device/hopper/scales.cuh"
#include "cuda/device/hopper/staging.cuh"

namespace gemmsmith::device {

/// The initialiser of registers that their first wgmma overwrites. Up to 12.8, ptxas serialises all wgmmas of a loop if
/// it finds one whose accumulators are undefined.
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ <= 8
#define GEMMSMITH_OVERWRITTEN = {}
#else
#define GEMMSMITH_OVERWRITTEN
#endif

/// One thread's accumulators.
template <class Config>
struct Sums {
  static constexpr int slabs = MathWarp<Config>::slabs;
  static constexpr int per_slab = Config::tile_columns / 2;
  typename Config::Sum at[slabs][per_slab] GEMMSMITH_OVERWRITTEN;

  /// Registers cannot be indexed, so this branches to the chunk. In an unrolled loop, that and the copies vanish.
  template <u32 first = 0, u32 end = Chunks<Config>::count, int count>
  GEMMSMITH_DEVICE void take(u32 chunk, float (&sums)[count]) const {
    if constexpr (end - first > 1) {
      constexpr u32 middle = (first + end) / 2;
      chunk < middle ? take<first, middle>(chunk, sums) : take<middle, end>(chunk, sums);
    } else {
      constexpr int per_panel = count / Config::panels;
      const auto* source = at[first / Chunks<Config>::per_slab] + first % Chunks<Config>::per_slab * per_panel;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        sums[i] = bits_as_float(source[i / per_panel * (per_slab / Config::panels) + i % per_panel]);
        // Without this the compiler turns the branches into a chain of selects for each sum.
        if constexpr (!Config::unrolled) asm volatile("" : "+f"(sums[i]));
      }
    }
  }
};

template <class Config>
class Multiplier {
  using Layout = Stage<Config>;
  using Place = ClusterPlace<Config>;
  static constexpr u32 whole_slices = TileWork<Config>::whole_slices;
  static constexpr bool threads_read_stage = Config::scale_bytes > 0 || Config::sparse_a || Config::holds_a;

 public:
  /// A stage is free once every warp has left it in each block to which this block's loader sends a share of it.
  static GEMMSMITH_DEVICE void initialise_barriers() {
    constexpr u32 peers = Config::cluster_rows + Config::cluster_columns - 2;
    StageRing<Config>::initialise(1 + LoaderGroup<Config>::copy_warps * warp_size,
                                  MathWarp<Config>::per_tile * (peers + (threads_read_stage ? warp_size : 1)));
  }

  GEMMSMITH_DEVICE Multiplier(const Geometry& geometry, MathWarp<Config> warp)
      : geometry_(geometry), warp_(warp), ring_(geometry) {
    if (warp.first_tile() != 0) warp.pass_turn();
  }

  /// In ping-pong, skips the stages of a tile that the other group multiplies.
  GEMMSMITH_DEVICE void pass_over(const Tile& tile) { ring_.advance(TileWork<Config>{geometry_, tile}.steps()); }

  /// Sums the slabs of `tile` that this warp's group has. The sums of the others are left as they were.
  GEMMSMITH_DEVICE void multiply(const Tile& tile, Sums<Config>& sums) {
    // ptxas 13.0 serialises all wgmmas if a join reads sums that a loop with no slabs left undefined.
    if constexpr (Config::splits_k && Config::ragged == Ragged::rows) sums = {};
    // Take the turn before waiting for a stage: a barrier's parity is the same two laps of the ring later.
    warp_.take_turn();
    choose_loop<Sums<Config>::slabs>({geometry_, tile}, warp_.slabs_to_multiply(tile), sums);
    pin(sums.at);
  }

 private:
  /// There is a loop for each height that a tile may have.
  template <u32 most>
  GEMMSMITH_DEVICE void choose_loop(TileWork<Config> work, u32 slabs, Sums<Config>& sums) {
    if constexpr (Config::ragged == Ragged::rows && most > 0) {
      if (slabs < most) return choose_loop<most - 1>(work, slabs, sums);
    }
    if constexpr (Config::sparse_a) {
      sparse_steps(work, sums);
    } else if constexpr (Config::holds_a) {
      float_steps<most>(work, sums);
    } else if constexpr (Config::promotes && most > 0) {
      promote_steps<most>(work, sums);
    } else {
      accumulate_steps<most>(work, sums);
    }
  }

  GEMMSMITH_DEVICE void wait_for_stage() const {
    ring_.wait_until_full();
    if constexpr (Config::gathers) publish_to_tma();
  }

  /// Accumulates all of K in the tensor cores. One k step stays in flight, so each releases the previous one's stage.
  template <int slabs>
  GEMMSMITH_DEVICE void accumulate_steps(TileWork<Config> work, Sums<Config>& sums) {
    Barrier in_use = ring_.empty();
    const auto take = [&]<bool whole>(u32 step) {
      wait_for_stage();
      if constexpr (Config::elastic) {
        const u32 width = (geometry_.tile_width - Config::least_columns) / Config::column_step;
#pragma unroll
        for (int slab = 0; slab < slabs; ++slab)
          Config::wgmmas(sums.at[slab], a_of(slab, 0), Layout::A::descriptor_step, b_of(0, 0), step > 0, width);
      } else {
        issue<whole>(whole ? whole_slices : work.slices(step), [&](u32 slice) {
          if constexpr (slabs > 0) {
#pragma unroll
            for (int slab = 0; slab < slabs; ++slab) wgmma(sums.at[slab], slab, 0, slice, slice > 0 || step > 0);
          }
        });
      }
      wait_for_wgmmas<Config::elastic ? slabs : 1>();
      if (step > 0) release(in_use);
      in_use = ring_.empty();
      ring_.advance();
    };
    constexpr bool ends_short = Config::cuts_steps;
    const u32 whole_steps = work.steps() - (ends_short ? 1 : 0);
#pragma unroll 1
    for (u32 step = 0; step < whole_steps; ++step) take.template operator()<true>(step);
    if constexpr (ends_short) take.template operator()<false>(whole_steps);
    warp_.pass_turn();
    wait_for_all_wgmmas();
    release(in_use);
  }

  /// Each step is summed afresh and added to the totals, one wgmma's width of one slab at a time. The other group keeps
  /// the tensor cores busy only for about as long as the adding takes, so all other work overlaps with wgmmas.
  template <int slabs>
  GEMMSMITH_DEVICE void promote_steps(TileWork<Config> work, Sums<Config>& sums) {
    constexpr int per_slab = Config::tile_columns / Config::wgmma_columns;
    constexpr int units = slabs * per_slab;
    typename Config::Partial partials[Config::wgmma_columns / 2];
    const auto start = [&](u32 step, int unit) {
      issue<!Config::cuts_steps>(work.slices(step), [&](u32 slice) {
        wgmma(partials, unit / per_slab, unit % per_slab * Config::wgmma_columns, slice, slice > 0);
      });
      // Scales that are read between two wgmmas would make the later one wait.
      if constexpr (Config::scale_bytes > 0) end_basic_block(step, unit);
    };
    // A step begins with its first unit started, and starts that of the next.
    const auto finish = [&](u32 step, bool has_next) {
      const StepScales<Config> scales({ring_.slot()}, warp_);
      const Barrier in_use = ring_.empty();
#pragma unroll
      for (int unit = 0; unit < units; ++unit) {
        const u32 column = unit % per_slab * Config::wgmma_columns;
        const bool is_last = unit + 1 == units;
        const Promoter<Config> promoter(scales, unit / per_slab, column);
        if (is_last) ring_.advance();
        if (is_last && has_next) wait_for_stage();
        wait_for_wgmmas<0>();
        pin(partials);
        promoter.add(partials, sums.at[unit / per_slab] + column / 2);
        if (!is_last || has_next) start(is_last ? step + 1 : step, is_last ? 0 : unit + 1);
        if (is_last) release(in_use);
      }
    };

    wait_for_stage();
    start(0, 0);
#pragma unroll
    for (int i = 0; i < slabs * sums.per_slab; ++i) sums.at[i / sums.per_slab][i % sums.per_slab] = 0;
    const u32 last = work.steps() - 1;
#pragma unroll 1
    for (u32 step = 0; step < last; ++step) finish(step, true);
    warp_.pass_turn();
    finish(last, false);
  }

  /// A wgmma reads the register with its positions at any time until it ends, and ptxas 13.0 does not know that. So
  /// nothing is left running while the next are read, and the other group keeps the tensor cores busy meanwhile.
  GEMMSMITH_DEVICE void sparse_steps(TileWork<Config> work, Sums<Config>& sums) {
    constexpr int slabs = Sums<Config>::slabs;
#pragma unroll
    for (int i = 0; Config::promotes && i < slabs * sums.per_slab; ++i)
      sums.at[i / sums.per_slab][i % sums.per_slab] = 0;
#pragma unroll 1
    for (u32 step = 0; step < work.steps(); ++step, ring_.advance()) {
      wait_for_stage();
      u32 positions[slabs][whole_slices];
#pragma unroll
      for (u32 i = 0; i < slabs * whole_slices; ++i) {
        u32& word = positions[i / whole_slices][i % whole_slices];
        word = ring_.positions().word(warp_.first_row(i / whole_slices), i % whole_slices,
                                      work.rows_with_positions().size() - 1);
        asm volatile("" : "+r"(word));
      }
      if constexpr (Config::promotes) {
        promote_sparse_step(positions, sums);
      } else {
        issue<true>(whole_slices, [&](u32 slice) {
#pragma unroll
          for (int slab = 0; slab < slabs; ++slab)
            wgmma(sums.at[slab], slab, 0, slice, slice > 0 || step > 0, positions[slab][slice]);
        });
        wait_for_all_wgmmas();
      }
#pragma unroll
      for (u32 i = 0; i < slabs * whole_slices; ++i) hold(positions[i / whole_slices][i % whole_slices]);
      release(ring_.empty());
    }
    warp_.pass_turn();
  }

  template <int slabs>
  GEMMSMITH_DEVICE void promote_sparse_step(const u32 (&positions)[slabs][whole_slices], Sums<Config>& sums) const {
    constexpr int per_slab = Config::tile_columns / Config::wgmma_columns;
    const StepScales<Config> scales({ring_.slot()}, warp_);
#pragma unroll
    for (int unit = 0; unit < slabs * per_slab; ++unit) {
      const u32 slab = unit / per_slab, column = unit % per_slab * Config::wgmma_columns;
      const Promoter<Config> promoter(scales, slab, column);
      typename Config::Partial partials[Config::wgmma_columns / 2];
      issue<true>(whole_slices,
                  [&](u32 slice) { wgmma(partials, slab, column, slice, slice > 0, positions[slab][slice]); });
      wait_for_all_wgmmas();
      pin(partials);
      promoter.add(partials, sums.at[slab] + column / 2);
    }
  }

  /// While one group reads its A and promotes its sums, the other has the tensor cores.
  template <int slabs>
  GEMMSMITH_DEVICE void float_steps(TileWork<Config> work, Sums<Config>& sums) {
#pragma unroll
    for (int i = 0; i < slabs * sums.per_slab; ++i) sums.at[i / sums.per_slab][i % sums.per_slab] = 0;
#pragma unroll 1
    for (u32 step = 0; step < work.steps(); ++step, ring_.advance()) {
      wait_for_stage();
#pragma unroll
      for (int slab = 0; slab < slabs; ++slab) {
        const StageFloats<Config> floats{ring_.offset(), warp_.first_row(slab)};
        if constexpr (Config::terms > 1) {
          float partials[Config::tile_columns / 2] GEMMSMITH_OVERWRITTEN;
          multiply_terms(floats, partials);
          floats.promote(partials, sums.at[slab], work.tile.row_end - min(work.tile.row, work.tile.row_end));
        } else {
          u32 a[stage_slices][4];
          floats.read_tf32(a);
          pin(a);
          issue<true>(stage_slices, [&](u32 slice) { Config::wgmma(sums.at[slab], a[slice], b_of(0, slice), 1); });
          wait_for_all_wgmmas();
          pin(a);
        }
      }
      release(ring_.empty());
    }
    warp_.pass_turn();
  }

  /// Of the nine products of terms, the three least are below float32's precision. The others go from the least to the
  /// greatest, since the tensor cores cut each sum off at the precision of its greatest term.
  GEMMSMITH_DEVICE void multiply_terms(const StageFloats<Config>& floats, float (&partials)[Config::tile_columns / 2]) {
    constexpr int slices = StageFloats<Config>::term_slices;
    u32 a[float_terms][slices][4];
    floats.read_terms(a);
    pin(a);
    issue<true>(whole_slices, [&](u32) {
#pragma unroll
      for (int order = float_terms - 1; order >= 0; --order) {
#pragma unroll
        for (int i = 0; i < (order + 1) * slices; ++i) {
          const u64 b = b_of((order - i / slices) * Layout::term_bytes, i % slices);
          Config::wgmma(partials, a[i / slices][i % slices], b, order < float_terms - 1 || i > 0);
        }
      }
    });
    wait_for_all_wgmmas();
    pin(a);
    pin(partials);
  }

  /// Keeps a word in its register up to here, by a store that never happens.
  static GEMMSMITH_DEVICE void hold(u32 word) {
    asm volatile(
        "{.reg .pred p; .reg .b32 bytes; mov.u32 bytes, %%dynamic_smem_size; setp.eq.u32 p, bytes, 0; @p "
        "st.volatile.shared.b32 [bytes], %0;}" ::"r"(word)
        : "memory");
  }

  /// Starts the wgmmas of each slice. A `whole` step's are one group.
  template <bool whole, class Wgmmas>
  static GEMMSMITH_DEVICE void issue(u32 slices, const Wgmmas& wgmmas) {
#pragma unroll(whole ? whole_slices : 1)
    for (u32 slice = 0; slice < slices; ++slice) {
      if (!whole || slice == 0) fence_wgmmas();
      wgmmas(slice);
      if (!whole || slice + 1 == slices) commit_wgmmas();
    }
  }

  /// Unless it `adds`, it overwrites the sums, so they need no zeroing.
  template <class Registers, class... Positions>
  GEMMSMITH_DEVICE void wgmma(Registers& sums, u32 slab, u32 column, u32 slice, bool adds,
                              Positions... positions) const {
    const u64 a = a_of(slab, slice), b = b_of(column * line_bytes, slice * (stage_slices / whole_slices));
    Config::wgmma(sums, a, b, adds, positions...);
  }

  GEMMSMITH_DEVICE u64 a_of(u32 slab, u32 slice) const {
    constexpr u32 a_slab_bytes = slab_rows * Layout::a_line_bytes;
    const u32 low = Layout::A::descriptor(ring_.a() + warp_.first_slab() * a_slab_bytes) +
                    slab * warp_.slab_stride * a_slab_bytes / 16 + slice * Layout::A::descriptor_step;
    return Layout::A::descriptor_top | low;
  }

  /// The descriptor of a dense slice of the B that starts at `offset` of the stage's.
  GEMMSMITH_DEVICE u64 b_of(u32 offset, u32 slice) const {
    using Panel = typename Layout::Panel;
    return Panel::descriptor_top | (Panel::descriptor(ring_.b()) + offset / 16 + slice * Panel::descriptor_step);
  }

  /// Thread r tells block r, if that one writes into this block's stages. Threads that read scales or positions each
  /// tell their own block, which racecheck can follow, and which costs no more than a `__syncwarp`.
  static GEMMSMITH_DEVICE void release(Barrier empty) {
    const u32 rank = thread_in_warp();
    if (threads_read_stage || (Place::size == 1 && rank == 0)) empty.arrive();
    if constexpr (Place::size > 1) {
      const u32 row = Place::own().same_row(), column = Place::own().same_column();
      if (((threads_read_stage ? row ^ column : row | column) >> rank & 1) != 0) empty.arrive_in(rank);
    }
  }

  const Geometry& geometry_;
  MathWarp<Config> warp_;
  StageRing<Config> ring_;
};

}  // namespace gemmsmith::device
