#pragma once

// The `sort_by_expert` kernel: a counting sort. Each warp has a run of slots and a histogram of its own, so a slot's
// row is its bin's start, plus that bin's slots in earlier chunks, earlier warps and earlier in the run.

#include "cuda/device/common/ports.cuh"
#include "cuda/device/routing/sort_slots.cuh"

namespace gemmsmith::device {

struct SortStorage {
  /// Counts at first, and then the next free row.
  u32 histograms[sort_warps][sort_threads];
  /// Per bin, of all chunks and of those before this block's.
  u32 totals[sort_threads];
  u32 earlier[sort_threads];
  u32 warp_totals[sort_warps];
};

template <class Config>
class BlockSort {
 public:
  using Index = typename Config::Index;

  GEMMSMITH_DEVICE BlockSort(const SortParameters& parameters, SortStorage& shared)
      : parameters_(parameters),
        shared_(shared),
        chunk_(blockIdx.x % parameters.chunks),
        range_(blockIdx.x / parameters.chunks) {}

  GEMMSMITH_DEVICE void clear() {
#pragma unroll
    for (auto& histogram : shared_.histograms) histogram[thread_] = 0;
    shared_.totals[thread_] = 0;
    shared_.earlier[thread_] = 0;
  }

  GEMMSMITH_DEVICE void count_own_chunk() {
    for_each_slot([&](u32 /*slot*/, u32 bin) {
      if (bin < parameters_.bins) atomicAdd(&shared_.histograms[warp_][bin], 1U);
    });
  }

  GEMMSMITH_DEVICE void publish_counts() {
    if (thread_ < parameters_.bins) counts_of(chunk_)[thread_] = own_count();
  }

  /// The threads step through the table by whole chunks, so each stays with one bin.
  GEMMSMITH_DEVICE void add_published_counts() {
    constexpr u32 batch = 24;
    const u32 bins = parameters_.bins;
    const u32 stride = sort_threads / bins * bins;
    if (thread_ >= stride) return;
    const u32* const table = counts_of(0);
    u32 total = 0;
    u32 earlier = 0;
#pragma unroll 1
    for (u32 first = thread_; first < parameters_.chunks * bins; first += batch * stride) {
      u32 counts[batch];
#pragma unroll
      for (u32 i = 0; i < batch; ++i) {
        counts[i] = first + i * stride < parameters_.chunks * bins ? table[first + i * stride] : 0;
      }
#pragma unroll
      for (u32 i = 0; i < batch; ++i) {
        total += counts[i];
        if (first + i * stride < chunk_ * bins) earlier += counts[i];
      }
    }
    atomicAdd(&shared_.totals[thread_ % bins], total);
    atomicAdd(&shared_.earlier[thread_ % bins], earlier);
  }

  /// Each thread takes a bin, and turns the warps' counts of it into their first rows.
  GEMMSMITH_DEVICE void find_first_rows() {
    const u32 start = sum_of_earlier_threads(parameters_.chunks > 1 ? shared_.totals[thread_] : own_count());
    if (thread_ == 0 || thread_ >= parameters_.bins) return;
    const u32 expert = expert_of(thread_);
    if (chunk_ == 0 && expert <= parameters_.experts)
      *line_of<Config, int>(parameters_.offsets, expert) = static_cast<int>(start);
    u32 row = start + shared_.earlier[thread_];
#pragma unroll
    for (auto& histogram : shared_.histograms) {
      const u32 count = histogram[thread_];
      histogram[thread_] = row;
      row += count;
    }
  }

  GEMMSMITH_DEVICE void place_slots() {
    for_each_slot([&](u32 slot, u32 any_bin) {
      const u32 bin = any_bin < parameters_.bins ? any_bin : 0;
      const u32 peers = lanes_with(bin);
      const u32 rank = __popc(peers & ((1U << lane_) - 1));
      u32& next_row = shared_.histograms[warp_][bin];
      const u32 row = next_row + rank;
      __syncwarp();
      if (rank == 0) next_row = row + __popc(peers);
      __syncwarp();
      if (bin == 0) return;
      store_slot<Config>(parameters_, slot, slot / parameters_.top_k, row, expert_of(bin) < parameters_.experts);
    });
  }

 private:
  /// All lanes call `visit(slot, bin)` together, in order. The bin is out of range for what this block does not count.
  template <class Visit>
  GEMMSMITH_DEVICE void for_each_slot(const Visit& visit) const {
    constexpr u32 batch = 4;
    const u32 begin = (chunk_ * sort_warps + warp_) * parameters_.run;
    const u32 end = min(begin + parameters_.run, parameters_.slot_count);
#pragma unroll 1
    for (u32 first = begin; first < end; first += batch * warp_size) {
      Index ids[batch];
#pragma unroll
      for (u32 i = 0; i < batch; ++i) {
        const u32 slot = min(first + i * warp_size + lane_, end - 1);
        ids[i] = *line_of<Config, Index>(parameters_.ids, slot);
      }
#pragma unroll
      for (u32 i = 0; i < batch; ++i) {
        const u32 slot = first + i * warp_size + lane_;
        if (first + i * warp_size < end) visit(slot, slot < end ? bin_of(ids[i]) : parameters_.bins);
      }
    }
  }

  GEMMSMITH_DEVICE u32 expert_of(u32 bin) const { return range_ * (parameters_.bins - 1) + bin - 1; }

  GEMMSMITH_DEVICE u32 bin_of(Index id) const {
    const u32 expert = sorted_as(id, parameters_.experts);
    return expert < expert_of(1) ? 0 : expert - expert_of(1) + 1;
  }

  GEMMSMITH_DEVICE u32* counts_of(u32 chunk) const {
    return parameters_.counts + (range_ * parameters_.chunks + chunk) * parameters_.bins;
  }

  GEMMSMITH_DEVICE u32 own_count() const {
    u32 count = 0;
#pragma unroll
    for (const auto& histogram : shared_.histograms) count += histogram[thread_];
    return count;
  }

  GEMMSMITH_DEVICE u32 sum_of_earlier_threads(u32 value) {
    u32 inclusive = value;
#pragma unroll
    for (u32 distance = 1; distance < warp_size; distance *= 2) {
      const u32 below = __shfl_up_sync(~0U, inclusive, distance);
      if (lane_ >= distance) inclusive += below;
    }
    if (lane_ == warp_size - 1) shared_.warp_totals[warp_] = inclusive;
    __syncthreads();
    return inclusive - value + __reduce_add_sync(~0U, lane_ < warp_ ? shared_.warp_totals[lane_] : 0U);
  }

  /// A ballot per bit takes the same time for any ids, which `match.any` does not.
  static GEMMSMITH_DEVICE u32 lanes_with(u32 bin) {
    u32 peers = ~0U;
#pragma unroll
    for (u32 bit = 1; bit < sort_threads; bit *= 2) {
      const u32 set = __ballot_sync(~0U, (bin & bit) != 0);
      peers &= (bin & bit) != 0 ? set : ~set;
    }
    return peers;
  }

  const SortParameters& parameters_;
  SortStorage& shared_;
  const u32 chunk_, range_;
  const u32 thread_ = threadIdx.x, warp_ = threadIdx.x / warp_size, lane_ = threadIdx.x % warp_size;
};

template <class Config>
GEMMSMITH_DEVICE void sort_by_expert_kernel(const SortParameters& parameters) {
  static_assert(requires { has<typename Config::Index>(Config::nested); });
  __shared__ SortStorage shared;
  BlockSort<Config> sort(parameters, shared);
  sort.clear();
  __syncthreads();
  await_previous_kernel();
  sort.count_own_chunk();
  if (parameters.chunks > 1 && !parameters.only_counts) sort.add_published_counts();
  __syncthreads();
  if (parameters.only_counts) return sort.publish_counts();
  sort.find_first_rows();
  __syncthreads();
  sort.place_slots();
}

}  // namespace gemmsmith::device
