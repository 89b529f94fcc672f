#pragma once

// The `hopper` family: a persistent kernel that loads by TMA and multiplies by wgmma.

#include "cuda/plan/common/split.hpp"
#include "cuda/plan/families.hpp"

namespace gemmsmith::cuda::hopper {

constexpr int shared_bytes = 232448;
constexpr int barrier_bytes = 8;
constexpr int most_accumulators = 208;
constexpr int most_blocks_in_cluster = 8;

/// How the epilogue's tensors pass through shared memory.
struct Staging {
  /// Base columns per chunk: 16, 32 or 64.
  int chunk_width = 0;
  /// Chunks in flight per warp.
  int output_buffers = 1;
  int input_buffers = 1;

  auto operator<=>(const Staging&) const = default;
};

/// The tile of a name such as "hopper-coop-128x256-c1x2-swapped-elastic-s4-e16x2x1-unrolled". `fit` settles what is
/// left open.
struct Config {
  bool ping_pong = false;
  int tile_rows = 0;
  int tile_columns = 0;
  int cluster_rows = 1;
  int cluster_columns = 1;
  /// See `Orientation::swapped_tile`.
  bool swapped = false;
  /// Whether a swapped tile narrows at run time to the width that fills its waves best, so that it serves many M.
  bool elastic = false;
  /// Whether a split K's parts of one tile make up a cluster, and meet in its shared memory.
  bool joins_in_cluster = false;
  std::optional<int> stages = {};
  std::optional<Staging> staging = {};
  std::optional<bool> unrolled = {};

  int cluster_size() const { return cluster_rows * cluster_columns; }
  /// Per thread. One warpgroup holds a tile in ping-pong, and otherwise two do.
  int accumulators() const { return tile_rows * tile_columns / (ping_pong ? 128 : 256); }
  std::string name() const;
  auto operator<=>(const Config&) const = default;
};

/// None if the tile is malformed or empty.
std::optional<Config> read_config(std::string_view tile);

/// The offsets and sizes, in bytes, of what a block keeps in shared memory after its stages: each math warp's input and
/// output buffers, two buffers of vectors, each stage's scales, the scheduler's ring of tiles, the barriers, and
/// what only this kernel has.
struct SharedLayout {
  int inputs = 0, input_bytes = 0, input_pitch = 0;
  int outputs = 0, output_bytes = 0, output_pitch = 0;
  int vectors = 0, vector_bytes = 0;
  int scales = 0, scale_bytes = 0;
  int tiles = 0;
  int tile_barriers = 0, stage_barriers = 0, vector_barriers = 0, input_barriers = 0;
  int own_memory = 0;
  int total = 0;
};

/// How a kernel forms its sums.
struct Summation {
  /// See `cuda::promotes`.
  bool promotes = false;
  int wgmma_columns = 0;
  /// How many adjacent columns always share B's scale, or 0 if it has none along k.
  int columns_per_scale = 0;
  /// Whether A passes through registers.
  bool holds_a = false;

  auto operator<=>(const Summation&) const = default;
};

/// What a kernel's multiplying part asks of those that place its stages and its epilogue.
struct Needs {
  /// For each stage: its scales if they lie apart, and all else.
  int scale_bytes = 0, stage_bytes = 0;
  /// After the barriers, and after that for nothing.
  int own_bytes = 0, spare_bytes = 0;
  int most_stages = 16;
  /// Whether TMA may store ragged rows through windows.
  bool has_windows = true;
};

/// A config made to fit one product, whose operands TMA can address. Its source does not depend on the product's sizes.
struct Kernel {
  Config config;
  bool splits_k = false;
  Summation summation;
  KernelTensors tensors;
  Needs needs = {};
  /// About how many instructions a thread spends on the epilogue of one tile.
  int epilogue_instructions = 0;
  bool unrolled = false;
  int stages = 0;
  Staging staging = {};
  SharedLayout shared = {};
  /// The other widths of an elastic tile, in rising order.
  std::vector<int> narrower = {};
};

/// Whether the weights are the kernel's A, and the tokens its columns.
inline bool streams_a(const Config& config, const problem::Product& product) {
  return config.swapped || product.a_positions;
}

/// Whether a tile may be swapped. The operands are ready by then, and A and B are not alike in these cases.
inline bool can_swap_tile(const problem::Product& product) {
  return can_swap(product) && !product.is_sparse() && terms_of(product) == 1 &&
         (product.a.dtype != DType::float32 || k_majors(product).a);
}

/// Whether a kernel of this config, or of some config if it has no tile, can serve `product`'s quantizing stores. It
/// takes whole blocks as chunks, in an epilogue that is short enough to unroll.
bool can_quantize(const Config& config, const problem::Product& product);

/// `product` is already swapped if the config is. None if the config does not fit, and then `misfit`, if given, says
/// why.
std::optional<Kernel> fit(const Config& config, const problem::Product& product, bool splits_k,
                          std::string_view* misfit = nullptr);
/// Finishes a kernel that has its config, its operands' boxes and its needs. Returns why it cannot, or nothing.
std::string_view fit_epilogue(Kernel& kernel, const problem::Product& product);
/// The box of an operand whose rows are the tile's `extent`, and whose columns are k. Each of the `sharers` that need
/// it loads an equal share of its lines.
KernelTensor operand_tensor(const problem::Matrix& operand, bool k_major, int extent, int sharers,
                            const problem::Product& product);
/// Gives the operands among `tensors` their boxes for a tile of `config`.
void box_operands(const Config& config, const problem::Product& product, KernelTensors& tensors);

/// What a stage has of each column of B.
inline int b_line_bytes(const problem::Product& product) {
  return terms_of(product) > 1 ? terms_of(product) * device::line_bytes / 2 : device::line_bytes;
}
/// The bytes of a stage: the operands, and the positions of a sparse one.
int stage_bytes(const Config& config, const problem::Product& product);
/// Chooses the stages and the staging that the config leaves open, and gives the ports their offsets and boxes. It
/// returns false if they leave too few stages. A chunk has at most `widest_chunk` base columns, or exactly that many
/// if it is `quantized_columns`.
bool lay_out_shared_memory(Kernel& kernel, const problem::Product& product, int widest_chunk);

/// Why a kernel that joins in a cluster cannot have so many parts, or nothing if it can.
std::string_view cluster_misfit(const Config& config, int stage_area, int parts);
/// How the kernel cuts `tiles` tiles of a cluster into `wanted` parts.
Division division_of(const Config& config, device::Ragged ragged, std::int64_t tiles, int clusters,
                     std::int64_t k_steps, int wanted);

std::vector<Choice> menu(const Oriented& given, const Target& target, std::optional<int> splits);
Choice choice_of(const Kernel& kernel, const Oriented& computes, const Target& target, std::optional<int> splits);
Bands choose_bands(const Config& config, const problem::Product& product, int clusters);
/// The members of `PipelineConfig`, but for `share_rows`, `has_scheduler` and those of `Skeleton::define_stages`.
void define_pipeline(const Kernel& kernel, const problem::Product& product, Skeleton& skeleton);
Step make_step(const Kernel& kernel, const problem::Product& product, const Strategy& strategy, const Target& target);

}  // namespace gemmsmith::cuda::hopper
