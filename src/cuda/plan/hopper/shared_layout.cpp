// Divides a block's shared memory among the operands' stages and the epilogue's tensors.

#include <algorithm>
#include <utility>

#include "core/arithmetic.hpp"
#include "cuda/device/common/fragment.hpp"
#include "cuda/plan/hopper/kernel.hpp"

namespace gemmsmith::cuda::hopper {
namespace {

using device::math_warps;
constexpr int least_stages = 3;
/// All stages together: enough to cover the latency of memory, and ample to cover its busy spells too.
constexpr int enough_stage_bytes = 160 * 1024;
constexpr int ample_stage_bytes = 192 * 1024;

/// Best first. Wide chunks have fewer fences and copies, and inputs gain more from depth than outputs.
constexpr Staging stagings[] = {{64, 2, 3}, {64, 2, 2}, {32, 2, 4}, {32, 2, 3}, {64, 1, 2}, {32, 2, 2}, {32, 1, 3},
                                {32, 1, 2}, {16, 4, 4}, {16, 2, 4}, {16, 2, 2}, {16, 1, 2}, {16, 1, 1}};

constexpr Staging quantizing_stagings[] = {{device::quantized_columns, 2, 1}, {device::quantized_columns, 1, 1}};

/// What there is to place.
struct EpilogueTensors {
  std::span<KernelTensor> inputs, outputs;
  /// In base columns.
  int tile_width, widest_chunk;
  Needs needs;
};

bool has_box(const KernelTensor& tensor) {
  return tensor.access == Access::staged || tensor.access == Access::staged_transposed;
}

bool has_chunks(const KernelTensor& tensor) { return has_box(tensor) || tensor.access == Access::shifted; }

int chunk_bytes(const KernelTensor& tensor, int chunk_width) {
  return chunk_width * tensor.lanes * size_of(tensor.matrix.dtype);
}

struct Buffer {
  /// What TMA moves.
  int bytes = 0;
  int pitch = 0;
};

/// Places one chunk of each staged tensor. A swizzle repeats every 8 lines, so the longest lines go first.
Buffer place_chunks(std::span<KernelTensor> tensors, int chunk_width) {
  Buffer buffer;
  int alignment = 1;
  for (const int line_bytes : {128, 64, 32, 16}) {
    for (KernelTensor& tensor : tensors) {
      const device::StagedLayout layout{static_cast<device::u32>(chunk_width * tensor.lanes),
                                        static_cast<device::u32>(size_of(tensor.matrix.dtype)),
                                        tensor.access == Access::staged_transposed};
      if (!has_box(tensor) || static_cast<int>(layout.line_bytes()) != line_bytes) continue;
      tensor.offset = buffer.bytes;
      tensor.box = Box{layout.transposed, line_bytes, static_cast<int>(layout.box_bytes()) / line_bytes};
      buffer.bytes += static_cast<int>(layout.bytes());
      alignment = std::max(alignment, 8 * line_bytes);
    }
  }
  int end = buffer.bytes;
  for (KernelTensor& tensor : tensors) {
    if (tensor.access != Access::shifted) continue;
    tensor.offset = end;
    end += device::patch_size * static_cast<int>(device::shifted_pitch(chunk_bytes(tensor, chunk_width)));
  }
  buffer.pitch = static_cast<int>(round_up(end, alignment));
  return buffer;
}

int place_vectors(const Config& config, const EpilogueTensors& tensors) {
  int bytes = 0;
  for (KernelTensor& tensor : tensors.inputs) {
    if (tensor.access != Access::row_vector && tensor.access != Access::column_vector) continue;
    tensor.offset = bytes;
    bytes += 4 * (tensor.access == Access::row_vector ? tensors.tile_width * tensor.lanes : config.tile_rows);
  }
  return bytes;
}

SharedLayout place_all(const Config& config, const EpilogueTensors& tensors, const Staging& staging, int stages,
                       int stage_area) {
  const Buffer input = place_chunks(tensors.inputs, staging.chunk_width);
  const Buffer output = place_chunks(tensors.outputs, staging.chunk_width);
  SharedLayout layout{.input_bytes = input.bytes,
                      .input_pitch = input.pitch,
                      .output_bytes = output.bytes,
                      .output_pitch = output.pitch,
                      .vector_bytes = place_vectors(config, tensors),
                      .scale_bytes = tensors.needs.scale_bytes};
  layout.inputs = stage_area;
  layout.outputs = static_cast<int>(round_up(layout.inputs + math_warps * staging.input_buffers * input.pitch, 1024));
  layout.vectors = layout.outputs + math_warps * staging.output_buffers * output.pitch;
  layout.scales = layout.vectors + 2 * layout.vector_bytes;
  layout.tiles = layout.scales + stages * layout.scale_bytes;
  layout.tile_barriers = layout.tiles + device::scheduled_tiles * device::scheduled_tile_bytes;
  layout.stage_barriers = layout.tile_barriers + (2 * device::scheduled_tiles + 1) * barrier_bytes;
  layout.vector_barriers = layout.stage_barriers + 2 * stages * barrier_bytes;
  layout.input_barriers = layout.vector_barriers + 4 * barrier_bytes;
  layout.own_memory = layout.input_barriers + math_warps * staging.input_buffers * barrier_bytes;
  layout.total = layout.own_memory + tensors.needs.own_bytes;
  return layout;
}

/// How many stages fit beside `staging`. It is 0 if the staging does not suit the tile.
int stages_beside(const Config& config, const EpilogueTensors& tensors, const Staging& staging) {
  const auto misfits = [&](const KernelTensor& tensor) {
    if (tensor.access == Access::shifted)
      return std::cmp_less(chunk_bytes(tensor, staging.chunk_width), device::sector_bytes);
    return tensor.access == Access::staged_transposed && staging.chunk_width * tensor.lanes > 256;
  };
  if (tensors.tile_width % staging.chunk_width != 0 || std::ranges::any_of(tensors.inputs, misfits) ||
      std::ranges::any_of(tensors.outputs, misfits)) {
    return 0;
  }
  const Needs& needs = tensors.needs;
  const int left = shared_bytes - needs.spare_bytes - place_all(config, tensors, staging, 0, 0).total;
  return std::clamp(left / (needs.stage_bytes + needs.scale_bytes + 2 * barrier_bytes), 0, needs.most_stages);
}

/// No more input buffers than a warp has chunks in a tile, and none of a kind that nothing uses.
Staging trimmed(Staging staging, const Config& config, const EpilogueTensors& tensors) {
  const int slabs = config.tile_rows / (config.ping_pong ? 64 : 128);
  const int chunks = std::max(slabs * tensors.tile_width / staging.chunk_width, 1);
  staging.input_buffers = std::ranges::any_of(tensors.inputs, has_chunks) ? std::min(staging.input_buffers, chunks) : 1;
  if (std::ranges::none_of(tensors.outputs, has_box)) staging.output_buffers = 1;
  return staging;
}

Staging choose_staging(const Config& config, const EpilogueTensors& tensors) {
  if (config.elastic) return trimmed({device::elastic_chunk, 4, 2}, config, tensors);
  const bool quantizes = tensors.widest_chunk == device::quantized_columns;
  const std::span<const Staging> choices = quantizes ? std::span<const Staging>(quantizing_stagings) : stagings;
  Staging least = trimmed(choices.back(), config, tensors);
  // Rows of bytes that are shifted need a wider chunk.
  if (!quantizes && stages_beside(config, tensors, least) == 0) least.chunk_width *= 2;
  const int most = stages_beside(config, tensors, least);
  for (const auto& [bytes, narrowest_chunk] : {std::pair(ample_stage_bytes, 32), std::pair(enough_stage_bytes, 16)}) {
    const int wanted = config.stages.value_or(std::min<int>(most, ceil_div(bytes, tensors.needs.stage_bytes)));
    for (const Staging& staging : choices) {
      const Staging candidate = trimmed(staging, config, tensors);
      const bool suits = staging.chunk_width >= narrowest_chunk && staging.chunk_width <= tensors.widest_chunk;
      if (suits && stages_beside(config, tensors, candidate) >= wanted) return candidate;
    }
  }
  return least;
}

}  // namespace

int stage_bytes(const Config& config, const problem::Product& product) {
  const int b_bytes = config.tile_columns * b_line_bytes(product);
  if (!product.a_positions) return config.tile_rows * device::line_bytes + b_bytes;
  return config.tile_rows * device::line_bytes / 2 + b_bytes +
         static_cast<int>(round_up(position_bytes(product, config.tile_rows), 1024));
}

bool lay_out_shared_memory(Kernel& kernel, const problem::Product& product, int widest_chunk) {
  const Config& config = kernel.config;
  const EpilogueTensors tensors{kernel.tensors.inputs, kernel.tensors.outputs,
                                config.tile_columns / product.epilogue.acc_lanes, widest_chunk, kernel.needs};
  const Staging staging = config.staging ? trimmed(*config.staging, config, tensors) : choose_staging(config, tensors);
  const int room = stages_beside(config, tensors, staging);
  if (room < config.stages.value_or(least_stages)) return false;
  // An elastic tile has the barriers for the most stages that it may use, and all the room that is left.
  const int stages = config.stages.value_or(config.elastic ? kernel.needs.most_stages : room);
  const int stage_area = config.elastic
                             ? (shared_bytes - place_all(config, tensors, staging, stages, 0).total) / 1024 * 1024
                             : stages * kernel.needs.stage_bytes;
  kernel.stages = stages;
  kernel.staging = staging;
  kernel.shared = place_all(config, tensors, staging, stages, stage_area);
  return true;
}

}  // namespace gemmsmith::cuda::hopper
