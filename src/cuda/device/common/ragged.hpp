#pragma once

// How a group of any length is cut into tiles, and into steps of k.

#include "cuda/device/common/parameters.hpp"

namespace gemmsmith::device {

/// Shares a group's rows out among lines of tiles, each of `blocks` tiles of up to `slabs` slabs one above the other.
/// A tile multiplies only the slabs that have rows, but streams all of B regardless, so all get about equally many.
template <u32 slabs, u32 blocks, u32 slab_height = slab_rows>
struct RowShares {
  Span rows;

  GEMMSMITH_SHARED u32 lines() const { return divide_up(layers(), slabs); }

  GEMMSMITH_SHARED Span of(u32 line, u32 block) const {
    const u32 least = layers() / lines();
    const u32 taller = layers() % lines();
    const u32 height = least + (line < taller ? 1 : 0);
    const u32 above = (line * least + (line < taller ? line : taller)) * blocks + block * height;
    const auto row = [&](u32 slab) {
      return slab * slab_height < rows.size() ? rows.begin + slab * slab_height : rows.end;
    };
    return {row(above), row(above + height)};
  }

 private:
  /// A layer is a slab in each block.
  GEMMSMITH_SHARED u32 layers() const { return divide_up(rows.size(), blocks * slab_height); }
};

/// A group's k as steps. The last has only the slices that it needs, but at least one, and starts with the zeros that
/// fill them up. So no k of another group is read into a sum, and an empty group sums zeros.
struct DepthSteps {
  Span terms;
  /// The k of a step, and of a slice.
  u32 depth = stage_depth;
  u32 unit = slice_depth;

  GEMMSMITH_SHARED u32 count() const { return divide_up(slices(), depth / unit); }
  GEMMSMITH_SHARED u32 last_slices() const { return (slices() - 1) % (depth / unit) + 1; }
  GEMMSMITH_SHARED u32 zeros() const { return slices() * unit - terms.size(); }
  /// The step's first k, which comes after any zeros.
  GEMMSMITH_SHARED u32 first_k(u32 step) const { return terms.begin + step * depth; }

 private:
  GEMMSMITH_SHARED u32 slices() const { return terms.size() == 0 ? 1 : divide_up(terms.size(), unit); }
};

/// The length of the blocks of a ragged K that is `in_blocks`.
constexpr u32 group_block = 128;

/// The same if it is whole blocks, at least one, within `depth`. Otherwise it is some span that is.
GEMMSMITH_SHARED Span in_whole_blocks(Span terms, u32 depth) {
  const u32 begin = (terms.begin < depth ? terms.begin : depth - 1) / group_block * group_block;
  return {begin, terms.end > begin + group_block ? terms.end / group_block * group_block : begin + group_block};
}

/// The k that one of `splits` splits of a group takes, in whole k steps. It may be empty.
GEMMSMITH_SHARED Span split_of(Span terms, u32 split, u32 splits) {
  const u32 size = divide_up(divide_up(terms.size(), stage_depth), splits) * stage_depth;
  const auto start = [&](u32 index) { return index * size < terms.size() ? terms.begin + index * size : terms.end; };
  return {start(split), start(split + 1)};
}

/// The numbers of the pieces of `height` rows that a group has. See `problem::Groups::Axis::pieces`.
GEMMSMITH_SHARED Span pieces_of(Span rows, u32 group, u32 height) {
  const u32 first = rows.begin / height + group;
  return {first, first + divide_up(rows.size(), height)};
}

}  // namespace gemmsmith::device
