#pragma once

// Row-major tensors of the epilogue that TMA cannot address, since their rows start or end anywhere.
//
// A chunk's row lies in shared memory as far past a multiple of 32 bytes as it does in global memory. So the warp moves
// it in aligned packets of 16 bytes. What overhangs an output's chunk is carried over to the next, and only the two
// ends of a tile's row are stored element by element.

#include "cuda/device/common/fragment.hpp"
#include "cuda/device/hopper/roles.cuh"

namespace gemmsmith::device {

#define GEMMSMITH_STORE_IF(type, value, ...)                                                                         \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global." type " [%1], " value ";}" ::"r"(u32{condition}), \
               "l"(address), __VA_ARGS__)
template <class Unit>
GEMMSMITH_DEVICE void store_if(bool condition, u64 address, Unit unit) {
  if constexpr (sizeof unit == 16) {
    GEMMSMITH_STORE_IF("v4.b32", "{%2, %3, %4, %5}", "r"(unit.x), "r"(unit.y), "r"(unit.z), "r"(unit.w));
  } else if constexpr (sizeof unit == 4) {
    GEMMSMITH_STORE_IF("b32", "%2", "r"(u32(unit)));
  } else if constexpr (sizeof unit == 2) {
    GEMMSMITH_STORE_IF("b16", "%2", "r"(u32(unit)));
  } else {
    GEMMSMITH_STORE_IF("b8", "%2", "r"(u32(unit)));
  }
}
#undef GEMMSMITH_STORE_IF

/// Four neighbouring threads move a row of the chunk, and the one 8 rows below it.
template <class Config, class Port>
class ShiftedPort {
  using Element = typename Port::Element;
  using Stored = typename Element::Stored;
  using Map = FragmentMap<Config::interleave>;
  static constexpr u32 column_bytes = Port::lanes * sizeof(Stored);
  static constexpr u32 chunk_bytes = Config::chunk_width * column_bytes;
  static constexpr u32 packet = sizeof(uint4), quad = 4;

 public:
  GEMMSMITH_DEVICE ShiftedPort(const Parameters& parameters, const Tile& chunk, u32 buffer)
      : matrix_(parameters, chunk), chunk_(chunk), width_(parameters.geometry.width), start_(buffer + Port::offset) {}

  template <class List>
  GEMMSMITH_DEVICE void read(int patch, Words<List> (&words)[patch_positions]) const {
    for_each_element(patch, words, [](Stored& stored, u32& word) { word = Element::to_word(stored); });
  }

  template <class List>
  GEMMSMITH_DEVICE void write(int patch, Words<List> (&words)[patch_positions]) const {
    for_each_element(patch, words, [](Stored& stored, u32& word) { stored = Element::from_word(word); });
  }

  /// Starts the copies of an input's chunk. They read nothing past the end of a row.
  GEMMSMITH_DEVICE void load() const {
    for_own_rows([&](const Row& row) {
#pragma unroll
      for (u32 first = 0; first < chunk_bytes + sector_bytes; first += quad * packet) {
        const u32 at = first + thread_in_warp() % quad * packet;
        if (!row.exists || at + packet <= row.begin || at >= row.end) continue;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(row.offset + at)),
                     "l"(row.global + at), "r"(min(row.end - at, packet))
                     : "memory");
      }
    });
  }

  /// Stores an output's chunk, which the whole warp has written. It may be the first or the last of its tile's row.
  GEMMSMITH_DEVICE void store(bool is_first, bool is_last) const {
    is_last = is_last || width_ - chunk_.column <= Config::chunk_width;
    for_own_rows([&](const Row& row) {
      const Span bytes{is_first ? row.begin : 0, is_last ? row.end : chunk_bytes};
      copy<uint4, chunk_bytes>(row, 0, bytes);
      if (is_first)
        copy<Stored, packet>(row, row.begin / packet * packet, {row.begin, row.begin % packet != 0 ? bytes.end : 0});
    });
    if (is_last) {
      for_own_rows([&](const Row& row) {
        copy<uint4, packet>(row, chunk_bytes, {0, row.end});
        copy<Stored, packet>(row, row.end / packet * packet, {is_first ? row.begin : 0, row.end});
      });
    } else {
      static_assert(patch_size * sector_bytes == warp_size * packet);
      auto* own =
          &shared_at<uint4>(start_ + thread_in_warp() / 2 * shifted_pitch(chunk_bytes) + thread_in_warp() % 2 * packet);
      const uint4 overhang = own[chunk_bytes / packet];
      __syncwarp();
      *own = overhang;
    }
  }

 private:
  /// It starts at the multiple of `sector_bytes` at or before the chunk, whose own bytes are from `begin` to `end`.
  struct Row {
    u64 global;
    u32 offset, begin, end;
    bool exists;
  };

  GEMMSMITH_DEVICE Row row_at(u32 index) const {
    // A chunk starts a multiple of `chunk_bytes` into its row.
    const auto address = reinterpret_cast<u64>(matrix_.start_of(chunk_.row + index));
    const u32 shift = address % sector_bytes;
    return {address - shift + u64{chunk_.column} * column_bytes, start_ + index * shifted_pitch(chunk_bytes), shift,
            shift + min(width_ - chunk_.column, Config::chunk_width) * column_bytes,
            matrix_.contains(chunk_.row + index, chunk_.column)};
  }

  template <class Visit>
  GEMMSMITH_DEVICE void for_own_rows(const Visit& visit) const {
    visit(row_at(thread_in_warp() / quad));
    visit(row_at(thread_in_warp() / quad + 8));
  }

  /// Stores those units among the `count` bytes from `first` on that lie wholly within `bytes`.
  template <class Unit, u32 count>
  static GEMMSMITH_DEVICE void copy(const Row& row, u32 first, Span bytes) {
    constexpr u32 size = sizeof(Unit);
    const u32 own = thread_in_warp() % quad * size;
    // A thread with no unit reads another's, which keeps it within the buffer.
    const Unit* units = &shared_at<Unit>(row.offset + first + own % count);
#pragma unroll
    for (u32 i = 0; i * size < count; i += quad) {
      const u32 at = first + own + i * size;
      store_if(row.exists & (own < count) & (at >= bytes.begin) & (at + size <= bytes.end),
               row.global + (first + own) + i * size, units[i]);
    }
  }

  template <class List, class Visit>
  GEMMSMITH_DEVICE void for_each_element(int patch, Words<List> (&words)[patch_positions], const Visit& visit) const {
#pragma unroll
    for (int position = 0; position < patch_positions; ++position) {
      const Row row = row_at(Map::row(thread_in_warp(), position));
      Stored* own = &shared_at<Stored>(row.offset + row.begin + Map::column(thread_in_warp(), 0) * column_bytes);
#pragma unroll
      for (int lane = 0; lane < Port::lanes; ++lane) {
        visit(own[(patch * patch_size + int(Map::column(0, position))) * Port::lanes + lane],
              words[position].at[Port::word + lane]);
      }
    }
  }

  GlobalMatrix<Port> matrix_;
  Tile chunk_;
  u32 width_, start_;
};

}  // namespace gemmsmith::device
