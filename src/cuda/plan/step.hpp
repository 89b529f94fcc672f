#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "cuda/device/parameters.hpp"
#include "cuda/plan/config.hpp"
#include "problem/product.hpp"

namespace gemmsmith::cuda {

using device::Access;

/// What TMA moves at once: `lines` of `line_bytes`, swizzled at that width. A line runs along a row of the matrix, or
/// along a column if `transposed`.
struct Box {
  bool transposed = false;
  int line_bytes = 0;
  int lines = 0;
  /// Whether its map is one of windows, for loads or for stores: see `device::window_lines`.
  enum class Windows : std::uint8_t { none, starting, ending };
  Windows windows = Windows::none;
  /// Whether TMA rounds its float32 to tf32, whose low bits the tensor cores would otherwise cut off.
  bool rounds = false;
};

/// One of a kernel's tensor parameters. They stand in this order: A and B's panels for each segment or a row sum's
/// source and weights; A's scales, each panel's, and each quantizing store's; the positions of a sparse operand; input
/// ports; output ports.
struct KernelTensor {
  problem::Matrix matrix;
  /// Operands count as `staged` or `staged_transposed`.
  Access access = Access::direct;
  int lanes = 1;
  /// If TMA moves it.
  std::optional<Box> box = {};
  /// Where it starts within its buffer in shared memory.
  int offset = 0;
  /// Of a second map: an operand's for the last tile or the last step, or an output's for half a chunk.
  std::optional<Box> edge = {};
};

/// How many of `tensors` have a `box`, or an `edge`. A kernel's maps are those of all boxes, and then of all edges.
inline int count_maps(std::span<const KernelTensor> tensors, std::optional<Box> KernelTensor::* kind) {
  return static_cast<int>(
      std::ranges::count_if(tensors, [&](const KernelTensor& tensor) { return (tensor.*kind).has_value(); }));
}

struct LaunchShape {
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;
  /// Whether its blocks may take their SMs while the previous kernel still runs.
  bool dependent = true;
  /// Whether it has no more blocks than the GPU runs at once.
  bool persistent = true;
};

/// The offsets and sizes, in bytes, of what a `hopper` block keeps in shared memory. The stages come first.
struct SharedLayout {
  /// Each math warp has its own input and output buffers, which lie a pitch apart.
  int inputs = 0;
  int input_bytes = 0;
  int input_pitch = 0;
  int outputs = 0;
  int output_pitch = 0;
  /// Two buffers.
  int vectors = 0;
  int vector_bytes = 0;
  /// Each stage's scales.
  int scales = 0;
  int scale_bytes = 0;
  /// The scheduler's ring.
  int tiles = 0;
  int tile_barriers = 0;
  int stage_barriers = 0;
  int vector_barriers = 0;
  int input_barriers = 0;
  int total = 0;
};

/// How a `hopper` kernel comes by its sums.
struct Summation {
  /// See `cuda::promotes`.
  bool promotes = false;
  int wgmma_columns = 0;
  /// How many adjacent columns always share B's scale, or 0 if it has none along k.
  int granule = 0;
};

struct HopperKernel {
  /// As it was asked for, with choices left open.
  Config config;
  int stages = 0;
  Staging staging;
  bool unrolled = false;
  SharedLayout shared;
  Summation summation = {};
  /// Whether it stores the partial sums of a split K.
  bool splits = false;
  /// The other widths of an elastic tile, in rising order.
  std::vector<int> narrower = {};
};

struct MapKernel {
  static constexpr int threads = 256;
  /// What each thread takes: a run of adjacent base columns, in some rows.
  int run = 0;
  int rows_per_thread = 0;
  int tile_rows = 0;
  int tile_width = 0;
  /// How many rows, and terms of a row sum, it loads at once.
  int rows_in_flight = 1;
  int terms_in_flight = 1;
  /// Whether its product is the sum of the parts of a split K.
  bool adds_partials = false;
};

struct ThinKernel {
  int warps = 0;
  /// How many an SM must have the registers for.
  int blocks_per_sm = 1;
  /// How its threads share the epilogue.
  MapKernel finish;
};

/// Where the parts of one of its stages start, after A's values.
struct PortableStage {
  int b_values = 0;
  int positions = 0;
  int scales = 0;
  int bytes = 0;
};

struct PortableKernel {
  Config config;
  int stages = 0;
  PortableStage stage;
  int shared_bytes = 0;
  MapKernel finish;
  /// Whether all of the operand's lines end on 16 bytes.
  bool a_has_whole_pieces = true;
  bool b_has_whole_pieces = true;
  /// Whether each block takes so much shared memory that it has an SM to itself. That costs no compilation.
  bool runs_alone = false;
  /// Whether it stores the partial sums of a split K.
  bool splits = false;
};

struct ScheduleKernel {
  static constexpr int threads = 256;
};

/// One launch, or one for each index of the batch axes that kernels leave to the host.
struct Step {
  std::string purpose = {};
  std::string config;
  std::variant<HopperKernel, PortableKernel, ThinKernel, MapKernel, ScheduleKernel> kernel;
  /// A `map` step has no operands.
  problem::Product product;
  std::vector<KernelTensor> tensors;
  LaunchShape shape;
  device::Geometry geometry;
  /// The most clusters to launch. Each takes tiles until there are none.
  int clusters = 0;
  /// Where the `device::RankedGroup`s of a ragged K lie in the workspace.
  std::optional<std::int64_t> schedule = {};
  /// Whether its clusters claim their tiles, and do not take them in turn.
  bool takes_tickets = false;
};

/// The base columns of a tile, of any step but `schedule`.
int tile_width(const Step& step);
/// Whether it is the first step of a split K.
bool stores_partials(const Step& step);

/// Along a ragged axis, those of the mean group.
struct Sizes {
  std::int64_t batch = 1;
  std::int64_t rows = 0;
  /// Of the product, not base columns.
  std::int64_t columns = 0;
  std::int64_t depth = 0;
};

Sizes sizes_of(const problem::Product& product);

device::Ragged ragged_axis(const problem::Product& product);
/// Whether the kernel's loader gathers A. The planner marks such an A as `gathered`, along either axis.
inline bool gathers(const problem::Product& product) { return product.a.gathered; }
/// The k of one stage.
inline int stage_depth_of(const problem::Product& product) { return device::line_bytes / size_of(product.a.dtype); }
/// The stages that all of K takes.
std::int64_t step_count(const problem::Product& product);
/// Whether a kernel must expand B's elements to A's width.
inline bool expands(const problem::Product& product) {
  return size_of(product.b.front().dtype) < size_of(product.a.dtype);
}
/// Whether a kernel that starts early can tell which weights it needs. A gathered product tends to follow the kernel
/// that writes its offsets.
inline bool can_guess_weights(const problem::Product& product) { return !(product.groups && product.gather); }
std::vector<problem::Segment> segments_of(const problem::Product& product);
/// Whether a kernel reads A, and B, in lines that run along k.
std::pair<bool, bool> k_majors(const problem::Product& product);
/// What a stage holds of the positions of that many sparse lines.
inline int position_bytes(const problem::Product& product, int lines) {
  return lines * stage_depth_of(product) / device::record_depth * device::record_bytes;
}
/// The order of a sum along a row follows from the width of a tile.
bool is_invariant(const Config& config, const problem::Product& product);
bool reduces_rows(const problem::Product& product);
bool is_quantizing(const problem::Product& product);
/// How many batch axes its kernel is compiled for.
int batch_rank(const problem::Product& product);

/// The kernel argument that numbers `product`'s tiles of `rows` × `width`, for the innermost batch axes. The groups of
/// ragged rows may add up to `padding` rows.
device::Geometry make_geometry(const problem::Product& product, int rows, int width, const Bands& bands,
                               std::int64_t padding);

/// Gives `geometry` the steps of K, and a tile for each of its `splits` parts.
void divide_depth(const problem::Product& product, int splits, device::Geometry& geometry);

/// Appends the scales that vary along k, those of the quantizing stores, and the positions. An operand's have k as
/// their columns.
void add_side_tensors(const problem::Product& product, std::vector<KernelTensor>& tensors);

/// The tensors of `product`'s input and output ports, reached directly wherever there is a choice.
std::vector<KernelTensor> port_tensors(const problem::Product& product);

/// Whether each element of `matrix` is one of its tensor's, in the same place.
bool is_plain(const problem::Matrix& matrix);

/// Whether each row of `matrix` is contiguous and starts on a multiple of 16 bytes, as TMA and wide loads need.
bool has_aligned_rows(const problem::Matrix& matrix);

}  // namespace gemmsmith::cuda
