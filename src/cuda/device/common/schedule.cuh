#pragma once

// Which tiles a persistent block works on. All blocks of a cluster have equally many; one whose tile lies
// outside the result still loads and multiplies, as its peers share its loads.
//
// Where clusters take the tiles of a dense product in turn, each warp works them out for itself, as it does for a dense
// product's first tile in any case. Otherwise one warp of the cluster, the scheduler, finds them ahead of time and
// sends them to a ring in each block.
//
// With tickets, a cluster claims each further tile when it is about to need it. So clusters that start late, because
// another stream holds their SMs, leave their share to the others.

#include "cuda/device/common/barriers.cuh"
#include "cuda/device/common/tile_finder.cuh"

namespace gemmsmith::device {

/// The scheduler's ring. Each block has its own tiles and full barriers, and all release the first block's empty ones.
template <class Config>
class TileRing : public Ring<scheduled_tiles, Config::tile_barriers> {
  using Place = ClusterPlace<Config>;
  static constexpr u32 no_tile = ~0U;

 public:
  /// Those who receive tiles in each block.
  static GEMMSMITH_DEVICE void initialise_barriers(u32 warps, u32 lone_threads) {
    TileRing::initialise(1, Place::size * (lone_threads + warps * (Place::size == 1 ? warp_size : 1)));
    demand().initialise(1);
  }

  /// The first block's loader arrives here once for each tile, when it will soon need the next.
  static GEMMSMITH_DEVICE Barrier demand() { return Barrier::at(Config::tile_barriers, 2 * scheduled_tiles); }

  /// One thread sends to each block.
  GEMMSMITH_DEVICE void send(u32 rank, const Tile& tile, bool exists) const {
    const uint4 words[] = {{exists ? tile.row : no_tile, tile.column, tile.batch[0], tile.row_end},
                           {tile.batch[1], tile.batch[2], tile.terms.begin, tile.terms.end},
                           {tile.split, tile.joined}};
    static_assert(sizeof words == scheduled_tile_bytes);
    constexpr u32 count = Config::splits_k ? 3 : 2;
    if constexpr (Place::size > 1) this->full().in(rank).announce(count * sizeof(uint4));
#pragma unroll
    for (u32 i = 0; i < count; ++i) {
      if constexpr (Place::size > 1) {
        this->full().in(rank).send(address_in(rank, shared_address(offset(4 * i))), words[i]);
      } else {
        shared_at<uint4>(offset(4 * i)) = words[i];
      }
    }
    if constexpr (Place::size == 1) this->full().arrive();
  }

  /// A whole warp receives, or else one thread for it.
  template <bool whole_warp>
  GEMMSMITH_DEVICE bool receive(const Geometry& geometry, Tile& tile) {
    this->wait_until_full();
    // Shuffles tell the compiler that all threads agree, without which it serialises the wgmmas.
    const u32 own = whole_warp ? shared_at<u32>(offset(min(thread_in_warp(), Config::splits_k ? 9 : 7))) : 0;
    const auto word = [&](u32 i) { return whole_warp ? __shfl_sync(~0U, own, i) : shared_at<u32>(offset(i)); };
    tile = {word(0), word(1)};
    if constexpr (Config::batch_rank > 0) tile.batch[0] = word(2);
    tile.row_end = Config::ragged == Ragged::rows || has_own_height<Config> ? word(3) : geometry.rows;
    if constexpr (Config::batch_rank > 1) {
      tile.batch[1] = word(4);
      tile.batch[2] = word(5);
    }
    if constexpr (Config::ragged == Ragged::depth) tile.terms = {word(6), word(7)};
    if constexpr (Config::splits_k) {
      tile.split = word(8);
      tile.joined = word(9);
    }
    release<whole_warp>();
    this->advance();
    return tile.row != no_tile;
  }

 private:
  /// Each thread releases what it read, which racecheck can follow. Between blocks, one does so for its warp.
  template <bool whole_warp>
  GEMMSMITH_DEVICE void release() const {
    if constexpr (Place::size == 1) {
      this->empty().arrive();
    } else {
      if constexpr (whole_warp) __syncwarp();  // Neither a shuffle nor an election orders the other threads' reads.
      if (!whole_warp || elect_one()) this->empty().arrive_in(0);
    }
  }

  GEMMSMITH_DEVICE u32 offset(u32 word) const { return Config::tiles + this->slot() * scheduled_tile_bytes + 4 * word; }
};

/// Whether every warp can work out its cluster's first tile, and so need not wait for the scheduler.
template <class Config>
constexpr bool knows_first_tile = Config::ragged == Ragged::none && !Config::picks;

/// The number of the cluster's next tile, for the whole warp. `sent` tiles have been made known to its loader.
template <class Config>
GEMMSMITH_DEVICE u32 claim_tile(const Geometry& geometry, u32 previous, u32 sent) {
  using Place = ClusterPlace<Config>;
  if (geometry.tickets == nullptr) return previous + Place::clusters(geometry);
  TileRing<Config>::demand().wait((sent - 1) % 2);
  return Place::clusters(geometry) +
         __reduce_max_sync(~0U, elect_one() ? atomicAdd(&geometry.tickets->claimed_tiles, 1) : 0);
}

/// Each cluster does this after its last claim, so nothing else touches the counters when the last one resets them.
template <class Config>
GEMMSMITH_DEVICE void return_tickets(const Geometry& geometry) {
  Tickets* tickets = geometry.tickets;
  if (tickets == nullptr || !elect_one()) return;
  const u32 last = ClusterPlace<Config>::clusters(geometry) - 1;
  __threadfence();
  if (atomicInc(&tickets->finished_clusters, last) != last) return;
  __threadfence();
  tickets->claimed_tiles = 0;
}

/// Run by the scheduler. A cluster's first tile is fixed, and `claim` gives the others as `claim_tile` does.
template <class Config, class Claim>
GEMMSMITH_DEVICE void schedule_tiles(const Geometry& geometry, const Claim& claim) {
  using Place = ClusterPlace<Config>;
  if (blockIdx.x % Place::size != 0) return;
  if constexpr (Config::ragged == Ragged::rows) touch_offsets(geometry);
  TileFinder<Config> finder;
  TileRing<Config> ring;
  u32 index = Place::cluster(geometry);
  for (u32 sent = knows_first_tile<Config> ? 1 : 0;; ++sent) {
    if (sent > 0) {
      ring.wait_until_empty();
      index = claim(index, sent);
    }
    Tile tile;
    const bool exists = finder.find(geometry, index, Place::of(thread_in_warp() % Place::size), tile);
    if (Place::size == 1 ? elect_one() : thread_in_warp() < Place::size) ring.send(thread_in_warp(), tile, exists);
    ring.advance();
    if (!exists) break;
  }
  return_tickets<Config>(geometry);
  if constexpr (Place::size > 1) ring.drain();
}

template <class Config>
GEMMSMITH_DEVICE void schedule_tiles(const Geometry& geometry) {
  schedule_tiles<Config>(geometry,
                         [&](u32 previous, u32 sent) { return claim_tile<Config>(geometry, previous, sent); });
}

/// The block's tiles, in order. Each warp that works on them has one of these, and must take all.
template <class Config, bool whole_warp = true>
class TileSchedule {
  using Place = ClusterPlace<Config>;

 public:
  GEMMSMITH_DEVICE explicit TileSchedule(const Geometry& geometry) : geometry_(geometry) {}

  GEMMSMITH_DEVICE bool first(Tile& tile) {
    if constexpr (!Config::has_scheduler || !knows_first_tile<Config>) return next(tile);
    return TileFinder<Config>().find(geometry_, Place::cluster(geometry_), Place::own(), tile);
  }

  GEMMSMITH_DEVICE bool next(Tile& tile) {
    if constexpr (Config::has_scheduler) {
      return ring_.template receive<whole_warp>(geometry_, tile);
    } else {
      const u32 index = index_;
      index_ += Place::clusters(geometry_);
      return TileFinder<Config>().find(geometry_, index, Place::own(), tile);
    }
  }

 private:
  const Geometry& geometry_;
  TileRing<Config> ring_;
  u32 index_ = Place::cluster(geometry_);
};

/// The thread that drives TMA calls this before each step. A claim takes a round trip to the L2 cache, which the last
/// steps of the tile hide.
template <class Config>
GEMMSMITH_DEVICE void demand_tile_in_time(const Geometry& geometry, u32 step, Span steps) {
  constexpr u32 lead = 2 * Config::stages;
  if constexpr (Config::has_scheduler) {
    constexpr bool cancels = requires { requires Config::cancels; };
    const bool is_awaited = (cancels || geometry.tickets != nullptr) && blockIdx.x % ClusterPlace<Config>::size == 0;
    if (step + lead == max(steps.end, steps.begin + lead) && is_awaited) TileRing<Config>::demand().arrive();
  }
}

}  // namespace gemmsmith::device
