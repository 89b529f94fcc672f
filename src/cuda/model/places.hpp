#pragma once

// Where things lie in tensor memory and in a warp's registers, and how columns and clusters are handed out.

#include "cuda/device/common/basics.hpp"

namespace gemmsmith::device::model {

constexpr u32 memory_lanes = 128, memory_columns = 512;
/// A warp reaches one *quarter* of the lanes. Columns are allocated in *units*.
constexpr u32 quarter_lanes = 32, unit_columns = 32;

struct Cell {
  u32 lane, column;
};

GEMMSMITH_SHARED Cell cell_at(u32 address) { return {address >> 16, address & 0xFFFF}; }

/// The cell that `tcgen05.ld.16x256b` puts in a word of a thread, counted from the load's address.
constexpr u32 load_lanes = 16, load_columns = 16;
GEMMSMITH_SHARED Cell loaded_cell(u32 thread, u32 word) {
  return {thread / 4 + word / 2 % 2 * 8, thread % 4 * 2 + word % 2 + word / 4 * 8};
}

GEMMSMITH_SHARED bool may_load(u32 warp, u32 lane) {
  return lane / quarter_lanes == warp % 4 && lane % load_lanes == 0;
}

/// The cell with the scales of a row of A or column of B, counted from their address. Each quarter has its own copy.
GEMMSMITH_SHARED Cell scale_cell(u32 row, u32 quarter) {
  return {quarter * quarter_lanes + row % quarter_lanes, row / quarter_lanes};
}

/// A bit for each of the pieces from `first` to before `end`, of which there are at most 64.
GEMMSMITH_SHARED u64 bits_between(u32 first, u32 end) {
  return end > first ? ~0ULL >> (64 - (end - first)) << first : 0;
}

/// The pieces of `size` columns that a range touches, and those that it fills.
GEMMSMITH_SHARED u64 touched(u32 column, u32 count, u32 size) {
  return bits_between(column / size, divide_up(column + count, size));
}
GEMMSMITH_SHARED u64 filled(u32 column, u32 count, u32 size) {
  return bits_between(divide_up(column, size), (column + count) / size);
}

GEMMSMITH_SHARED bool is_allocation_size(u32 count) {
  return count >= unit_columns && count <= memory_columns && (count & (count - 1)) == 0;
}

GEMMSMITH_SHARED bool is_allocated(u32 units, u32 column, u32 count) {
  return column + count <= memory_columns && (touched(column, count, unit_columns) & ~u64{units}) == 0;
}

/// The last room, so that a kernel which takes its address to be 0 goes wrong. With none it is `memory_columns`.
GEMMSMITH_SHARED u32 free_columns(u32 units, u32 count) {
  for (u32 end = memory_columns; end != 0; end -= count) {
    if ((touched(end - count, count, unit_columns) & units) == 0) return end - count;
  }
  return memory_columns;
}

/// Which of the `waiting` clusters a request cancels: the last and the first in turn.
GEMMSMITH_SHARED u32 cancelled_cluster(u32 request, u32 waiting) {
  return request % 2 == 0 ? waiting - 1 - request / 2 : request / 2;
}

/// The fragments of `mma.sync` at m16n8k32 and m16n8k64, which are alike when k is counted in words.
struct Register {
  u32 thread, index;
};
GEMMSMITH_SHARED Register a_register(u32 row, u32 word) { return {row % 8 * 4 + word % 4, word / 4 * 2 + row / 8}; }
GEMMSMITH_SHARED Register b_register(u32 column, u32 word) { return {column * 4 + word % 4, word / 4}; }
GEMMSMITH_SHARED u32 sum_row(u32 thread, u32 index) { return thread / 4 % 8 + index / 2 * 8; }
GEMMSMITH_SHARED u32 sum_column(u32 thread, u32 index) { return thread % 4 * 2 + index % 2; }

/// The threads that give the scales when both `thread-id`s are 0.
GEMMSMITH_SHARED u32 a_scale_thread(u32 row) { return row % 8 * 4 + row / 8; }
GEMMSMITH_SHARED u32 b_scale_thread(u32 column) { return column * 4; }

}  // namespace gemmsmith::device::model
