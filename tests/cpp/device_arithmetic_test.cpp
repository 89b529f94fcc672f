// The index arithmetic that kernels use, run on the host.

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <set>

#include "cuda/device/common/fragment.hpp"
#include "cuda/device/common/ragged.hpp"
#include "cuda/device/common/ring.hpp"
#include "cuda/device/common/tile_order.hpp"

namespace gemmsmith::device {
namespace {

TEST(Divisor, DividesEveryNumberBelow2To31) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 100000; ++trial) {
    const u32 value = std::max<u32>((random() & INT32_MAX) >> random() % 31, 1);
    const u32 multiple = (random() & INT32_MAX) / value * value;
    for (const u32 number : {0U, value - 1, multiple, multiple == 0 ? 0 : multiple - 1, u32{INT32_MAX}}) {
      u32 rest = number;
      ASSERT_EQ(Divisor::of(value).divide(rest), number / value) << number << " / " << value;
      ASSERT_EQ(rest, number % value);
    }
  }
}

TEST(TileOrder, VisitsEveryTileOnce) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 500; ++trial) {
    const auto draw = [&](u32 most) { return static_cast<u32>(1 + random() % most); };
    const u32 rows = draw(19);
    const u32 columns = draw(19);
    const u32 batch[] = {draw(3), draw(3), draw(3)};
    const TileOrder order = TileOrder::of(rows, columns, batch, draw(12), trial % 2 == 0);
    std::set<std::array<u32, 5>> seen;
    for (u32 index = 0; index < order.count; ++index) {
      const Tile tile = order.at<batch_axes>(index);
      ASSERT_TRUE(tile.row < rows && tile.column < columns);
      ASSERT_TRUE(tile.batch[0] < batch[0] && tile.batch[1] < batch[1] && tile.batch[2] < batch[2]);
      seen.insert({tile.row, tile.column, tile.batch[0], tile.batch[1], tile.batch[2]});
    }
    ASSERT_EQ(seen.size(), rows * columns * batch[0] * batch[1] * batch[2]);
  }
}

TEST(TileOrder, KeepsAWaveInASquare) {
  const TileOrder order = TileOrder::of(32, 32, {1, 1, 1}, 8, false);
  for (u32 index = 0; index < 64; ++index) {
    EXPECT_LT(order.at<0>(index).row, 8);
    EXPECT_LT(order.at<0>(index).column, 8);
  }
}

template <u32 slabs, u32 blocks>
void expect_even_shares(Span rows) {
  const RowShares<slabs, blocks> shares{rows};
  ASSERT_EQ(shares.lines(), divide_up(rows.size(), slabs * blocks * slab_rows));
  u32 next = rows.begin;
  for (u32 tile = 0; tile < shares.lines() * blocks; ++tile) {
    const Span own = shares.of(tile / blocks, tile % blocks);
    ASSERT_EQ(own.begin, next);
    ASSERT_LE(own.size(), slabs * slab_rows);
    if (own.end != rows.end) {
      ASSERT_EQ(own.size() % slab_rows, 0);
      ASSERT_LE(shares.of(0, 0).size() - own.size(), slab_rows);
    }
    next = own.end;
  }
  ASSERT_EQ(next, rows.end);
}

TEST(RowShares, CoverAGroupInTilesOfAboutOneHeight) {
  for (u32 size = 0; size < 1400; ++size) {
    for (const u32 begin : {0U, 37U, INT32_MAX - size}) {
      expect_even_shares<1, 1>({begin, begin + size});
      expect_even_shares<3, 1>({begin, begin + size});
      expect_even_shares<2, 2>({begin, begin + size});
      expect_even_shares<4, 2>({begin, begin + size});
    }
  }
}

TEST(DepthSteps, TakeEachKOfAGroupOnceAndNoOther) {
  for (u32 size = 0; size < 300; ++size) {
    const DepthSteps steps{{37, 37 + size}};
    ASSERT_GE(steps.count(), 1);
    ASSERT_TRUE(steps.last_slices() >= 1 && steps.last_slices() <= stage_slices);
    ASSERT_LT(steps.zeros(), slice_depth + (size == 0 ? 1 : 0));
    ASSERT_EQ(steps.first_k(steps.count() - 1) + steps.last_slices() * slice_depth - steps.zeros(), 37 + size);
  }
}

TEST(Pieces, OfDifferentGroupsHaveDifferentNumbers) {
  std::mt19937 random(3);
  Span rows;
  u32 next = 0;
  for (u32 group = 0; group < 2000; ++group) {
    rows = {rows.end, rows.end + static_cast<u32>(random() % 3 * (random() % 20))};
    const Span pieces = pieces_of(rows, group, piece_rows);
    ASSERT_GE(pieces.begin, next);
    ASSERT_LE(pieces.end, rows.end / piece_rows + group + 1);
    next = pieces.end;
  }
}

TEST(RingPosition, SkipsAsIfStepping) {
  for (u32 start = 0; start < 12; ++start) {
    RingPosition<5> stepped;
    stepped.advance(start);
    const RingPosition<5> first = stepped;
    for (u32 count = 0; count < 40; ++count, stepped.advance()) {
      RingPosition<5> skipped = first;
      skipped.advance(count);
      ASSERT_EQ(skipped.slot, (start + count) % 5);
      ASSERT_EQ(skipped.parity, (start + count) / 5 % 2);
      ASSERT_TRUE(skipped.slot == stepped.slot && skipped.parity == stepped.parity);
    }
  }
}

/// Where wgmma puts accumulator `i` of a thread, as the PTX manual has it.
std::pair<u32, u32> accumulator_place(u32 thread, u32 i) {
  return {thread / 4 + 8 * (i >> 1 & 1), 8 * (i >> 2) + 2 * (thread % 4) + (i & 1)};
}

template <int interleave>
void check_fragment_map() {
  using Map = FragmentMap<interleave>;
  std::set<std::pair<u32, u32>> seen;
  for (u32 thread = 0; thread < warp_size; ++thread) {
    for (int position = 0; position < patch_positions; ++position) {
      seen.emplace(Map::row(thread, position), Map::column(thread, position));
      // With 4 lanes, an odd thread keeps the second half of its accumulators.
      const u32 kept = position * interleave + (interleave == 4 ? thread % 2 * 2 : 0);
      const auto [row, column] = accumulator_place(thread, kept);
      EXPECT_EQ(Map::row(thread, position), row);
      EXPECT_EQ(Map::column(thread, position), column / interleave);
    }
  }
  EXPECT_EQ(seen.size(), patch_size * patch_size);
}

TEST(FragmentMap, FollowsTheAccumulatorsAndCoversAPatch) {
  check_fragment_map<1>();
  check_fragment_map<2>();
  check_fragment_map<4>();
}

template <int interleave>
void check_staged_layout(const StagedLayout& layout, u32 lanes) {
  using Map = FragmentMap<interleave>;
  std::set<u32> offsets;
  for (u32 thread = 0; thread < warp_size; ++thread) {
    const u32 own = layout.offset(Map::row(thread, 0), Map::column(thread, 0) * lanes);
    for (u32 i = 0; i < layout.columns / 2; ++i) {
      const auto position = static_cast<int>(i / lanes % patch_positions);
      const u32 first = i / lanes / patch_positions * patch_size;
      const auto offset_in = [&](u32 t) {
        return layout.offset(Map::row(t, position), (first + Map::column(t, position)) * lanes + i % lanes);
      };
      ASSERT_EQ(StagedLayout::offset_of_sum(own, offset_in(0)), offset_in(thread));
      offsets.insert(offset_in(thread));
    }
  }
  EXPECT_EQ(offsets.size() * layout.element_bytes, layout.bytes());
  EXPECT_EQ(*offsets.rbegin() + layout.element_bytes, layout.bytes());
}

TEST(StagedLayout, GivesEachElementItsOwnPlace) {
  for (const u32 width : {16, 32, 64}) {
    for (const u32 lanes : {1, 2, 4, 8}) {
      for (const u32 kind : {0, 1, 2, 3}) {
        const StagedLayout layout{width * lanes, kind % 2 == 0 ? 2U : 4U, kind >= 2};
        check_staged_layout<1>(layout, lanes);
        check_staged_layout<2>(layout, lanes);
        check_staged_layout<4>(layout, lanes);
      }
    }
  }
}

}  // namespace
}  // namespace gemmsmith::device
