#pragma once

// Takes a warp's sums through the generated epilogue to its outputs: chunk by chunk, and in each patch by patch.

#include "cuda/device/common/folds.cuh"
#include "cuda/device/hopper/quantize.cuh"
#include "cuda/device/hopper/reductions.cuh"
#include "cuda/device/hopper/staging.cuh"
#include "cuda/device/hopper/vectors.cuh"

namespace gemmsmith::device {

/// The sums of one chunk, by panel. Integers travel as the bits of floats.
template <class Config>
class ChunkSums {
  static constexpr int per_panel = Config::chunk_width * Config::interleave / 2;

 public:
  static constexpr int lanes = Config::panels * Config::interleave;

  /// `sums` are in registers, or in tensor memory.
  template <class Sums>
  GEMMSMITH_DEVICE ChunkSums(const Sums& sums, u32 chunk) {
    sums.take(chunk, at_);
  }

  /// The product's lanes at one of this thread's positions, as `FragmentMap` numbers them.
  GEMMSMITH_DEVICE void lanes_at(int patch, int position, float (&product)[lanes]) const {
    const float* own = at_ + (patch * patch_positions + position) * Config::interleave;
    if constexpr (Config::interleave == 4) {
      const bool odd = thread_in_warp() % 2 != 0;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float traded = __shfl_xor_sync(~0U, odd ? own[i] : own[2 + i], 1);
        product[i] = odd ? traded : own[i];
        product[2 + i] = odd ? own[2 + i] : traded;
      }
    } else {
#pragma unroll
      for (int lane = 0; lane < lanes; ++lane) product[lane] = own[Config::interleave == 2 ? lane : lane * per_panel];
    }
  }

 private:
  float at_[Config::panels * per_panel];
};

template <class Config, class Epilogue>
class TileFinisher {
  using Inputs = typename Epilogue::Inputs;
  using Outputs = typename Epilogue::Outputs;
  using Map = FragmentMap<Config::interleave>;
  using Reduction = SlabReduction<Config, Outputs>;
  static constexpr bool has_vectors = Config::vector_bytes > 0;

 public:
  static GEMMSMITH_DEVICE void initialise_barriers() {
    if constexpr (has_vectors)
      VectorRing<Config>::initialise(vector_threads<Config>, MathWarp<Config>::per_tile * warp_size);
    InputStaging<Config, Inputs>::initialise_barriers();
  }

  GEMMSMITH_DEVICE TileFinisher(const Parameters& parameters, MathWarp<Config> warp)
      : parameters_(parameters), warp_(warp), inputs_(parameters, warp), outputs_(parameters, warp) {
    vectors_.advance(warp.first_tile());
  }

  GEMMSMITH_DEVICE void prefetch(const Tile& tile) const { inputs_.prefetch(tile); }

  template <class Sums>
  GEMMSMITH_DEVICE void finish(const Sums& sums, const Tile& tile) {
    inputs_.prefetch_rest(tile);
    if constexpr (has_vectors) vectors_.wait_until_full();
    Reduction reduction(parameters_);
#pragma unroll(Config::unrolled ? Chunks<Config>::count : 1)
    for (u32 index = 0; index < Chunks<Config>::count; ++index) {
      if (index % Chunks<Config>::per_slab == 0 && index == Chunks<Config>::live(tile, warp_)) break;
      if (!Chunks<Config>::is_used(parameters_.geometry, index)) {
        inputs_.skip(tile, index);
        continue;
      }
      const ChunkSums<Config> chunk_sums(sums, index);
      const Chunk chunk{Chunks<Config>::at(tile, warp_, index), Chunks<Config>::at({}, warp_, index), inputs_.acquire(),
                        outputs_.acquire()};
      finish_chunk(chunk_sums, chunk, reduction);
      if ((index + 1) % Chunks<Config>::per_slab == 0) reduction.finish(chunk.in_result);
      outputs_.release(chunk.in_result, index);
      inputs_.release(tile, index);
    }
    release_vectors();
  }

  /// In place of `prefetch` and `finish`, where another block finishes this warp's rows.
  GEMMSMITH_DEVICE void pass_over() {
    if constexpr (has_vectors) vectors_.wait_until_full();
    release_vectors();
  }

  /// After the block's last tile.
  GEMMSMITH_DEVICE void end() const {
    if constexpr (Config::ragged == Ragged::rows) {
      zero_unused_rows<typename Epilogue::Outputs>(parameters_, warp_.index, math_warps);
      zero_unused_rows<typename Epilogue::OutputScales>(parameters_, warp_.index, math_warps);
    }
    fold_in_last_block<math_warps * warp_size>(parameters_, warp_.index * warp_size + thread_in_warp(),
                                               typename Epilogue::Folds());
    outputs_.drain();
  }

 private:
  struct Chunk {
    Tile in_result;
    Tile in_tile;
    u32 input_buffer;
    u32 output_buffer;
  };

  GEMMSMITH_DEVICE void release_vectors() {
    if constexpr (has_vectors) vectors_.empty().arrive();
    vectors_.advance(warp_.tile_stride);
  }

  static GEMMSMITH_DEVICE u32 row(const Tile& origin, int position) {
    return origin.row + Map::row(thread_in_warp(), position);
  }
  static GEMMSMITH_DEVICE u32 column(const Tile& origin, int patch, int position) {
    return origin.column + patch * patch_size + Map::column(thread_in_warp(), position);
  }

  /// Outputs are written patch by patch, but for those that wait for their blocks' scales.
  GEMMSMITH_DEVICE void finish_chunk(const ChunkSums<Config>& sums, const Chunk& chunk, Reduction& reduction) const {
    constexpr int patches = Config::chunk_width / patch_size;
    Words<Outputs> outputs[patches][patch_positions];
#pragma unroll
    for (int patch = 0; patch < patches; ++patch) {
      compute(sums, chunk, patch, outputs[patch]);
      Outputs::for_each([&]<class Port>() {
        if constexpr (!Port::quantizes) write<Port>(chunk, patch, outputs[patch], reduction);
      });
    }
    Outputs::for_each([&]<class Port>() {
      if constexpr (Port::quantizes) {
        Tile origin = chunk.in_result;
#pragma unroll
        for (int patch = 0; patch < patches;
             patch += Port::block_columns / patch_size, origin.column += Port::block_columns)
          quantize_blocks<Config, Port>(parameters_, origin, outputs + patch);
#pragma unroll
        for (int patch = 0; patch < patches; ++patch) write<Port>(chunk, patch, outputs[patch], reduction);
      }
    });
  }

  GEMMSMITH_DEVICE void compute(const ChunkSums<Config>& sums, const Chunk& chunk, int patch,
                                Words<Outputs> (&outputs)[patch_positions]) const {
    Words<Inputs> inputs[patch_positions];
    Inputs::for_each([&]<class Port>() { read<Port>(chunk, patch, inputs); });
#pragma unroll
    for (int i = 0; i < patch_positions; ++i) {
      float product[ChunkSums<Config>::lanes];
      sums.lanes_at(patch, i, product);
      const Position at{row(chunk.in_result, i), column(chunk.in_result, patch, i), parameters_.geometry.width};
      Epilogue::apply(at, product, inputs[i].at, outputs[i].at);
    }
  }

  template <class Port>
  GEMMSMITH_DEVICE void read(const Chunk& chunk, int patch, Words<Inputs> (&words)[patch_positions]) const {
    if constexpr (is_staged<Port>) {
      StagedPort<Config, Port>(chunk.input_buffer).read(patch, words);
    } else if constexpr (Port::access == Access::shifted) {
      ShiftedPort<Config, Port>(parameters_, chunk.in_result, chunk.input_buffer).read(patch, words);
    } else if constexpr (Port::access == Access::row_vector) {
      using Widened = Run<Port, Map::run, float32>;
#pragma unroll
      for (int i = 0; i < patch_positions; i += Map::run) {
        const u32 offset = vector_offset<Config, Port>(vectors_, column(chunk.in_tile, patch, i) * Port::lanes);
        const auto* packets = &shared_at<typename Widened::Packet>(offset);
#pragma unroll
        for (int index = 0; index < Widened::packets; ++index) Widened::unpack(packets[index], index, words + i);
      }
    } else {
#pragma unroll
      for (int i = 0; i < patch_positions; ++i) read_position<Port>(chunk, patch, i, words[i].at);
    }
  }

  template <class Port>
  GEMMSMITH_DEVICE void read_position(const Chunk& chunk, int patch, int i, u32* words) const {
    if constexpr (Port::access == Access::host_number) {
      words[Port::word] = parameters_.tensors[Port::tensor].number;
    } else if constexpr (Port::access == Access::column_vector) {
      words[Port::word] = shared_at<u32>(vector_offset<Config, Port>(vectors_, row(chunk.in_tile, i)));
    } else {
      const Tile& origin = chunk.in_result;
      GlobalMatrix<Port>(parameters_, origin).read(row(origin, i), column(origin, patch, i), words);
    }
  }

  template <class Port>
  GEMMSMITH_DEVICE void write(const Chunk& chunk, int patch, Words<Outputs> (&words)[patch_positions],
                              Reduction& reduction) const {
    if constexpr (is_staged<Port>) {
      StagedPort<Config, Port>(chunk.output_buffer).write(patch, words);
    } else if constexpr (Port::access == Access::shifted) {
      outputs_.template shifted<Port>(chunk.in_result).write(patch, words);
    } else if constexpr (Port::access == Access::reduced) {
      Tile origin = chunk.in_result;
      origin.column += patch * patch_size;
      reduction.template add<Port>(origin, words);
    } else {
      const Tile& origin = chunk.in_result;
      const GlobalMatrix<Port> matrix(parameters_, origin);
#pragma unroll
      for (int i = 0; i < patch_positions; ++i) matrix.write(row(origin, i), column(origin, patch, i), words[i].at);
    }
  }

  const Parameters& parameters_;
  MathWarp<Config> warp_;
  VectorRing<Config> vectors_;
  InputStaging<Config, Inputs> inputs_;
  OutputStaging<Config, Outputs> outputs_;
};

}  // namespace gemmsmith::device
