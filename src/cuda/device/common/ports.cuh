#pragma once

// What every kernel needs to feed a generated epilogue and to store its results.
//
// Generated code describes each port by a struct: its `Element` type, its `access`, its `lanes`, the place of its first
// lane among the epilogue's words (`word`), and of its parameters (`tensor` and `map`). See `problem::Matrix` for
// `blocked`, `gathered` and `fragment_order`.

#include "cuda/device/common/math.cuh"
#include "cuda/device/common/parameters.hpp"

namespace gemmsmith::device {

template <class... Ports>
struct PortList {
  static constexpr int words = (0 + ... + Ports::lanes);
  template <Access access>
  static constexpr bool has = (false || ... || (Ports::access == access));

  /// Calls `visit.operator()<Port>()` for each port.
  template <class Visit>
  static GEMMSMITH_DEVICE void for_each(const Visit& visit) {
    (visit.template operator()<Ports>(), ...);
  }

  template <Access access, class Visit>
  static GEMMSMITH_DEVICE void for_each_with(const Visit& visit) {
    for_each([&]<class Port>() {
      if constexpr (Port::access == access) visit.template operator()<Port>();
    });
  }
};

template <class... Folds>
struct FoldList {};

/// The reducer of a port that is `reduced` or `folded`, on words.
template <class Port>
struct Fold {
  static constexpr u32 identity = Port::identity;

  static GEMMSMITH_DEVICE u32 of(u32 first, u32 second) {
    return __float_as_uint(Port::combine(__uint_as_float(first), __uint_as_float(second)));
  }
};

struct Parameters {
  const Geometry& geometry;
  const Strided* tensors;
  const TensorMap* maps;
};

/// This block's number among those of its product, and how many those are. They are whole clusters.
#ifdef GEMMSMITH_SIDE_BY_SIDE
GEMMSMITH_DEVICE u32 own_block(const Geometry& geometry) { return blockIdx.x - geometry.blocks.begin; }
GEMMSMITH_DEVICE u32 block_count(const Geometry& geometry) { return geometry.blocks.size(); }
#else
GEMMSMITH_DEVICE u32 own_block(const Geometry& /*geometry*/) { return blockIdx.x; }
GEMMSMITH_DEVICE u32 block_count(const Geometry& /*geometry*/) { return gridDim.x; }
#endif

/// What an epilogue may know of the position that it is applied at.
struct Position {
  u32 row;
  u32 column;
  u32 width;
};

/// The words of one position: the lanes of all ports of a list.
template <class List>
struct Words {
  u32 at[List::words > 0 ? List::words : 1];
};

/// An int32 or int64 index as raw words, so that nothing waits for its load until it is checked.
struct Index {
  u32 low = ~0U;
  u32 high = 0;

  /// An `early` load may see an old value, and so keeps it out of the L1 cache.
  template <bool early = false>
  static GEMMSMITH_DEVICE Index load(const Indices& indices, u32 row, u32 column = 0) {
    const auto* words =
        reinterpret_cast<const u32*>(indices.data + row * indices.row_bytes + column * indices.column_bytes);
    Index index{early ? __ldcg(words) : words[0]};
    if (indices.wide != 0) index.high = early ? __ldcg(words + 1) : words[1];
    return index;
  }
  GEMMSMITH_DEVICE bool is_within(const Indices& indices) const { return high == 0 && low < indices.limit; }
};

constexpr u32 no_row = ~0U;

/// One matrix of a port's tensor, in global memory.
template <class Port>
class GlobalMatrix {
 public:
  using Element = typename Port::Element;
  using Stored = typename Element::Stored;

  GEMMSMITH_DEVICE GlobalMatrix(const Parameters& parameters, const Tile& tile)
      : geometry_(parameters.geometry),
        tensor_(parameters.tensors[Port::tensor]),
        data_(static_cast<Stored*>(tensor_.data)),
        row_end_(tile.row_end),
        pieces_(tile.terms) {
#pragma unroll
    for (int axis = 0; axis < batch_axes; ++axis) data_ += tile.batch[axis] * tensor_.batch_strides[axis];
  }

  /// `column` counts the port's own columns, of which each base column has one per lane.
  GEMMSMITH_DEVICE Stored* at(u32 row, u32 column) const { return start_of(row) + column_offset(column); }

  GEMMSMITH_DEVICE Stored* start_of(u32 row) const {
    return data_ + (Port::blocked ? tensor_.block_rows.quotient(row + tensor_.first_row) : row) * tensor_.row_stride;
  }
  GEMMSMITH_DEVICE i64 column_offset(u32 column) const {
    if constexpr (has_adjacent_columns) return column;
    return (Port::blocked ? tensor_.block_columns.quotient(column + tensor_.first_column) : column) *
           tensor_.column_stride;
  }

  /// The tensor's row for a row of the result, or `no_row`.
  GEMMSMITH_DEVICE u32 source_of(u32 row) const {
    if (row >= row_end_) return no_row;
    if constexpr (Port::gathered) {
      const Index index = Index::load(geometry_.indices, row);
      return index.is_within(geometry_.indices) ? index.low : no_row;
    }
    return row;
  }

  /// Reads all lanes of a position into `words`, or zeros if it lies outside.
  /// Both reach the position that lies `further` columns past `first`, and check its bounds unless it is `inside`.
  template <bool inside = false>
  GEMMSMITH_DEVICE void read(u32 row, u32 first, u32* words, int further = 0) const {
    const u32 column = first + further;
    if constexpr (Port::access == Access::counter) {
      words[Port::word] = tensor_.number + offset(row, column);
    } else if constexpr (Port::access == Access::folded) {
      words[Port::word] = contains(row, column) ? fold_terms(offset(row, column)) : 0;
    } else {
      const u32 source = Port::gathered ? source_of(row) : row;
#pragma unroll
      for (int lane = 0; lane < Port::lanes; ++lane) {
        Stored stored = 0;
        if ((inside || contains(row, column)) && !(Port::gathered && source == no_row)) {
          if constexpr (is_packed<Element>) {
            stored = nibble_at(source, column * Port::lanes + lane);
          } else {
            stored = *past(source, first * Port::lanes, further * Port::lanes + lane);
          }
        }
        words[Port::word + lane] = Element::to_word(stored);
      }
    }
  }

  template <bool inside = false>
  GEMMSMITH_DEVICE void write(u32 row, u32 first, const u32* words, int further = 0) const {
#pragma unroll
    for (int lane = 0; lane < Port::lanes; ++lane) {
      const Stored stored = Element::from_word(words[Port::word + lane]);
      if (inside || contains(row, first + further))
        *past(row, first * Port::lanes, further * Port::lanes + lane) = stored;
    }
  }

  GEMMSMITH_DEVICE bool contains(u32 row, u32 column) const { return row < row_end_ && column < geometry_.width; }

 private:
  static constexpr bool has_adjacent_columns = Port::access == Access::vector || Port::access == Access::adjacent;

  /// Where columns are adjacent, `further` becomes a constant in the instruction.
  GEMMSMITH_DEVICE Stored* past(u32 row, u32 column, int further) const {
    return has_adjacent_columns ? at(row, column) + further : at(row, column + further);
  }

  /// A 4-bit element, in the low half of the result. Elements pair up along the axis that has blocks of 2.
  GEMMSMITH_DEVICE Stored nibble_at(u32 row, u32 column) const {
    const bool down = tensor_.block_rows.value == 2;
    const u32 element = down ? row + tensor_.first_row : column + tensor_.first_column;
    const u32 nibble = Port::fragment_order ? fragment_nibble(element) : element;
    const Stored* line = down ? data_ + column_offset(column) : start_of(row);
    return line[nibble / 2 * (down ? tensor_.row_stride : tensor_.column_stride)] >> nibble % 2 * 4;
  }

  GEMMSMITH_DEVICE i64 offset(u32 row, u32 column) const {
    return at(row, column) - static_cast<Stored*>(tensor_.data);
  }

  GEMMSMITH_DEVICE u32 fold_terms(i64 first) const {
    constexpr int in_flight = 16;
    const i64 end = tensor_.terms_end + pieces_.end * tensor_.row_stride;
    u32 total = Fold<Port>::identity;
#pragma unroll 1
    for (first += pieces_.begin * tensor_.row_stride; first < end; first += in_flight * tensor_.term_stride) {
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        const i64 term = first + i * tensor_.term_stride;
        total = Fold<Port>::of(total, term < end ? static_cast<Stored*>(tensor_.data)[term] : Fold<Port>::identity);
      }
    }
    return total;
  }

  const Geometry& geometry_;
  const Strided& tensor_;
  Stored* data_;
  u32 row_end_;
  /// Where a ragged reduction is folded, the pieces of this tile's group. `terms_end` is then 0.
  Span pieces_;
};

/// All lanes of `positions` adjacent base columns of a port. They move in *packets*: single accesses of up to 16 bytes.
template <class Port, int positions, class Element = typename Port::Element>
class Run {
  static constexpr int count = positions * Port::lanes;
  static constexpr int bytes = count * sizeof(typename Element::Stored);
  static constexpr int element_bytes = sizeof(typename Element::Stored);
  /// Narrow types are converted two at a time.
  static constexpr bool in_pairs = element_bytes <= 2 && count > 1;
  using Unit = Either<in_pairs, Either<element_bytes == 2, u32, u16>, typename Element::Stored>;

 public:
  static constexpr int packet_bytes = bytes < 16 ? bytes : 16;
  static constexpr int packets = bytes / packet_bytes;
  static constexpr int packet_elements = count / packets;
  struct alignas(packet_bytes) Packet {
    Unit units[packet_bytes / sizeof(Unit)];
  };

  /// Spreads the `index`-th packet over the words of the run's positions.
  template <class List>
  static GEMMSMITH_DEVICE void unpack(Packet packet, int index, Words<List>* words) {
#pragma unroll
    for (int i = 0; i < packet_elements; ++i) {
      u32& word = word_of(index * packet_elements + i, words);
      if constexpr (in_pairs) {
        word = i % 2 == 0 ? Element::low_word(packet.units[i / 2]) : Element::high_word(packet.units[i / 2]);
      } else {
        word = Element::to_word(packet.units[i]);
      }
    }
  }

  template <class List>
  static GEMMSMITH_DEVICE Packet pack(int index, Words<List>* words) {
    Packet packet;
#pragma unroll
    for (int i = 0; i < packet_elements; i += in_pairs ? 2 : 1) {
      const int element = index * packet_elements + i;
      if constexpr (in_pairs) {
        packet.units[i / 2] = Element::pack(word_of(element, words), word_of(element + 1, words));
      } else {
        packet.units[i] = Element::from_word(word_of(element, words));
      }
    }
    return packet;
  }

 private:
  template <class List>
  static GEMMSMITH_DEVICE u32& word_of(int element, Words<List>* words) {
    return words[element / Port::lanes].at[Port::word + element % Port::lanes];
  }
};

/// Lets the stream's next kernel take what room there is, and start its preparations, once every block has said so.
GEMMSMITH_DEVICE void admit_next_kernel() {
#if GEMMSMITH_ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// Waits until the previous kernel of the stream has finished and its writes can be seen. Nothing before this may touch
/// the caller's memory. Before sm_90 a kernel starts only then.
template <bool admits_next = true>
GEMMSMITH_DEVICE void await_previous_kernel() {
#if GEMMSMITH_ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if constexpr (admits_next) admit_next_kernel();
}

}  // namespace gemmsmith::device
