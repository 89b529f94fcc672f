#pragma once

// Fills the stages of the `portable` kernel by `cp.async`. All threads take part. Nothing here branches, so that the
// copies can be issued between multiplications: those of a step after the last one are zeros.

#include "cuda/device/common/scale_words.cuh"
#include "cuda/device/common/tile_finder.cuh"
#include "cuda/device/portable/expander.cuh"
#include "cuda/device/portable/stage.cuh"

namespace gemmsmith::device {

/// The k that a step takes of one segment of the operands.
struct StepDepth {
  u32 segment;
  Span k;
};

/// Copies an operand's values in packets of 16 bytes. A thread has the same packet of every few lines.
template <class Config, class Side, bool gathers>
class PacketCopier {
  static constexpr u32 per_packet = 16 / Config::operand_bytes;
  static constexpr u32 lines = Side::k_major ? Side::per_panel : Side::depth;
  static constexpr u32 per_line = (Side::k_major ? Side::depth : Side::per_panel) / per_packet;
  static constexpr u32 lines_at_once = portable_threads<Config> / per_line;
  static constexpr u32 rounds = divide_up(lines, lines_at_once);

 public:
  GEMMSMITH_DEVICE PacketCopier(const Parameters& parameters, const Tile& tile) : parameters_(parameters), tile_(tile) {
    const Indices& indices = parameters.geometry.indices;
#pragma unroll
    for (u32 round = 0; gathers && round < rounds; ++round) {
      const u32 row = tile.row + own_line() + round * lines_at_once;
      const Index index = row < tile.row_end ? Index::load(indices, row) : Index();
      sources_[round] = index.is_within(indices) ? index.low : no_row;
    }
  }

  /// Starts one of `shares` shares of the copies from the tensor `first_tensor` and those of further panels.
  GEMMSMITH_DEVICE void copy(u32 first_tensor, Span k, u32 stage, u32 share, u32 shares) const {
    if (lines < lines_at_once && own_line() >= lines) return;
    if constexpr (Side::is_sparse) k = {k.begin / 2, k.end / 2};
    const Span indices = Side::indices(parameters_.geometry, tile_);
    const Span across = Side::k_major ? indices : k;
    const Span along = Side::k_major ? k : indices;
    const u32 line = across.begin + own_line();
    const u32 element = along.begin + own_element();
    const u32 bytes = min(along.end - min(element, along.end), per_packet) * Config::operand_bytes;
    const u32 lines_left = bytes > 0 ? across.end - min(line, across.end) : 0;
#pragma unroll
    for (u32 panel = 0; panel < Side::panels; ++panel) {
      const Strided& tensor = parameters_.tensors[first_tensor + panel];
      const i64 pitch = (Side::k_major ? tensor.row_stride : tensor.column_stride) * Config::operand_bytes;
      const u8* first = start_of(tensor) + u64{element} * Config::operand_bytes + (gathers ? 0 : line * pitch);
      // Keeps the compiler from holding an address for each round.
      asm volatile("" : "+l"(first));
#pragma unroll
      for (u32 round = 0; round < rounds; ++round) {
        if ((panel * rounds + round) % shares != share) continue;
        const u32 further = round * lines_at_once;
        const u32 place = StagedLayout::offset_of_sum(offset(0, own_line(), own_element()), offset(panel, further, 0));
        copy_packet(shared_address(stage + Side::values + place), first + (gathers ? sources_[round] : further) * pitch,
                    bytes, gathers ? bytes > 0 && sources_[round] != no_row : further < lines_left);
      }
    }
  }

 private:
  /// What is not copied becomes zeros. Copying part of a packet takes several more instructions.
  static GEMMSMITH_DEVICE void copy_packet(u32 to, const u8* from, u32 bytes, bool exists) {
    if constexpr (Side::has_whole_packets) {
      asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(to),
                   "l"(from), "r"(u32{exists}));
    } else {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? bytes : 0));
    }
  }

  static GEMMSMITH_DEVICE u32 own_line() { return threadIdx.x / per_line; }
  static GEMMSMITH_DEVICE u32 own_element() { return threadIdx.x % per_line * per_packet; }
  static GEMMSMITH_SHARED u32 offset(u32 panel, u32 line, u32 element) {
    return Side::offset(panel * Side::per_panel + (Side::k_major ? line : element), Side::k_major ? element : line);
  }

  GEMMSMITH_DEVICE const u8* start_of(const Strided& tensor) const {
    const auto* start = static_cast<const u8*>(tensor.data);
#pragma unroll
    for (int axis = 0; axis < Config::batch_rank; ++axis)
      start += tile_.batch[axis] * tensor.batch_strides[axis] * Config::operand_bytes;
    return start;
  }

  const Parameters& parameters_;
  const Tile& tile_;
  u32 sources_[rounds];
};

template <class Config, class Epilogue>
class StageLoader {
  using A = Side<Config, true>;
  using B = Side<Config, false>;

 public:
  GEMMSMITH_DEVICE StageLoader(const Parameters& parameters, const Tile& tile)
      : parameters_(parameters), tile_(tile), a_(parameters, tile), b_(make_b()) {}

  GEMMSMITH_DEVICE Span steps() const {
    if constexpr (Config::ragged == Ragged::depth) return {0, divide_up(tile_.terms.size(), Config::stage_depth)};
    return steps_of<Config>(parameters_.geometry, tile_);
  }

  /// Starts one of `shares` shares of a step's copies. The last one closes their group.
  GEMMSMITH_DEVICE void load(u32 step, u32 stage, u32 share = 0, u32 shares = 1) {
    const auto [segment, k] = depth_of(step);
    const u32 first_tensor = segment * (1 + Config::panels);
    a_.copy(first_tensor, k, stage, share, shares);
    if constexpr (!Config::expands) {
      b_.copy(first_tensor + 1, k, stage, shares - 1 - share, shares);
    } else if (share == 0) {
      b_.copy(step, stage);
    }
    if (share + 1 < shares) return;
    const u32 first_k = Config::ragged == Ragged::depth ? tile_.terms.begin : 0;
    const u32 known_k = first_k + min(step, steps().end - 1) * Config::stage_depth;
    if constexpr (Config::scale_words > 0) {
      copy_block_scales<A, typename Epilogue::RowScales>(k, stage);
      copy_block_scales<B, typename Epilogue::ColumnScales>(k, stage);
    } else {
      copy_words<A, typename Epilogue::RowScales>(known_k, stage + A::scales);
    }
    if constexpr (B::has_scales) copy_words<B, typename Epilogue::ColumnScales>(known_k, stage + B::scales);
    using Sparse = Either<A::is_sparse, A, B>;
#pragma unroll
    for (int record = 0; record < Config::stage_depth / record_depth; ++record)
      copy_words<Sparse, typename Epilogue::Records>(known_k + record * record_depth,
                                                     Sparse::positions(stage).offset(record, 0));
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  /// Waits, with the whole block, for all but the `pending` newest steps.
  template <int pending>
  static GEMMSMITH_DEVICE void wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
    __syncthreads();
  }

 private:
  using CopierOfB = Either<Config::expands, Expander<Config, Epilogue>, PacketCopier<Config, B, false>>;

  GEMMSMITH_DEVICE CopierOfB make_b() const {
    if constexpr (Config::expands) {
      return {parameters_, tile_, steps().begin};
    } else {
      return {parameters_, tile_};
    }
  }

  GEMMSMITH_DEVICE StepDepth depth_of(u32 step) const {
    const Geometry& geometry = parameters_.geometry;
    if constexpr (Config::ragged == Ragged::depth)
      return {0, {tile_.terms.begin + step * Config::stage_depth, tile_.terms.end}};
    const bool later = Config::segments > 1 && step >= geometry.first_k_steps;
    const u32 end = Config::splits_k && step >= steps().end ? 0 : geometry.segment_depths[later ? 1 : 0];
    return {later ? 1U : 0U, {(later ? step - geometry.first_k_steps : step) * Config::stage_depth, end}};
  }

  /// One element at `k` for each index, from a port for each panel. An index outside reads the last one's.
  template <class Operand, class Ports>
  GEMMSMITH_DEVICE void copy_words(u32 k, u32 to) const {
    const Span indices = Operand::indices(parameters_.geometry, tile_);
    Ports::for_each([&]<class Port>() {
      const GlobalMatrix<Port> matrix(parameters_, tile_);
#pragma unroll
      for (u32 first = 0; first < Operand::per_panel; first += portable_threads<Config>) {
        const u32 index = first + threadIdx.x;
        const u32 own = min(indices.begin + index, indices.end - 1);
        const u32 source = Port::gathered ? matrix.source_of(own) : own;
        const bool exists = !Port::gathered || source != no_row;
        if (index < Operand::per_panel) {
          copy_word(to + (Port::word * Operand::per_panel + index) * sizeof(typename Port::Element::Stored),
                    matrix.at(exists ? source : 0, k), exists);
        }
      }
    });
  }

  template <class Operand, class Ports>
  GEMMSMITH_DEVICE void copy_block_scales(Span k, u32 stage) const {
    const Span indices = Operand::indices(parameters_.geometry, tile_);
    Ports::for_each([&]<class Port>() {
      const GlobalMatrix<Port> matrix(parameters_, tile_);
#pragma unroll
      for (u32 first = 0; first < Operand::per_panel; first += portable_threads<Config>) {
        const u32 index = first + threadIdx.x, own = indices.begin + index;
        if (index >= Operand::per_panel) continue;
        const u32 source = own >= indices.end ? no_row : Port::gathered ? matrix.source_of(own) : own;
        const u32 to = stage + Operand::scale_words(Port::word * Operand::per_panel + index);
        copy_scale_words<Config::scale_words>(matrix, source, k.begin, k.end, [&](u32 word) { return to + 4 * word; });
      }
    });
  }

  const Parameters& parameters_;
  const Tile& tile_;
  PacketCopier<Config, A, Config::gathers> a_;
  CopierOfB b_;
};

}  // namespace gemmsmith::device
