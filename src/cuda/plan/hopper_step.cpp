#include "cuda/plan/hopper_step.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/arithmetic.hpp"
#include "cuda/plan/operand_formats.hpp"
#include "cuda/plan/shared_layout.hpp"

namespace gemmsmith::cuda {
namespace {

using device::stage_depth;
using Axis = problem::Groups::Axis;
using problem::Matrix;
using problem::Product;

/// An epilogue is unrolled up to this many instructions. Longer code compiles slowly and falls out of the cache.
constexpr int longest_unrolled = 3400;

/// The box of an operand whose rows are the tile's `extent`, and whose columns are k. Each of the `sharers` that need
/// it loads an equal share of its lines.
KernelTensor operand_tensor(const Matrix& operand, bool k_major, int extent, int sharers) {
  const int line_bytes = k_major || extent % 64 == 0 ? 128 : extent % 32 == 0 ? 64 : 32;
  return {.matrix = operand,
          .access = k_major ? Access::staged : Access::staged_transposed,
          .box = Box{.transposed = !k_major,
                     .line_bytes = line_bytes,
                     .lines = (k_major ? extent : stage_depth) / sharers,
                     .rounds = operand.dtype == DType::float32}};
}

/// The box for what is left of `lines` after whole ones.
Box last_box(const KernelTensor& tensor, std::int64_t lines) {
  Box box = tensor.box.value_or(Box());
  box.lines = static_cast<int>((lines - 1) % box.lines + 1);
  return box;
}

std::vector<KernelTensor> operand_tensors(const Config& config, const Product& product) {
  const auto [a_k_major, b_k_major] = k_majors(product);
  const bool ragged_rows = product.is_ragged(Axis::rows);
  const bool ragged_depth = product.is_ragged(Axis::depth);

  std::vector<KernelTensor> tensors;
  const int extent = config.tile_columns / static_cast<int>(product.b.size());
  for (const auto& [a, b] : segments_of(product)) {
    KernelTensor& left = tensors.emplace_back(
        operand_tensor(a, a_k_major, ragged_rows ? device::slab_rows : config.tile_rows, config.cluster_columns));
    if (gathers(product)) {
      left.box.reset();
    } else if (a_k_major && !ragged_rows) {
      if (product.a_positions && left.box) left.box->line_bytes /= 2;
      left.edge = last_box(left, product.rows);
    }
    for (const Matrix& panel : b) {
      tensors.push_back(operand_tensor(panel.transposed(), b_k_major, extent, config.cluster_rows));
      if (streams_a(config, product) && b_k_major && product.b.size() == 1)
        tensors.back().edge = last_box(tensors.back(), panel.columns);
      if (expands(product)) tensors.back().box.reset();
    }
  }
  for (KernelTensor& tensor : tensors) {
    if (ragged_depth && tensor.box)
      tensor.edge = Box{true, tensor.box->line_bytes, device::window_lines, Box::Windows::starting};
  }
  return tensors;
}

Summation choose_summation(const Config& config, const Product& product) {
  Summation summation{.promotes = promotes(product), .wgmma_columns = config.tile_columns};
  // Promotion takes a second set of accumulators, for one wgmma.
  if (summation.promotes && config.tile_columns == 256) summation.wgmma_columns = 128;
  if (product.b_scales.empty() || is_microscaled(product)) return summation;
  std::int64_t granule = std::gcd<std::int64_t>(summation.wgmma_columns, config.tile_columns / std::ssize(product.b));
  for (const Matrix& scales : product.b_scales) {
    if (scales.column_stride != 0)
      granule = std::gcd(granule, std::gcd(scales.blocks.columns, scales.blocks.first_column));
  }
  // Each granule's scale takes registers. Those of single columns are read as they are needed.
  summation.granule = granule % 32 == 0 ? static_cast<int>(granule) : 1;
  return summation;
}

int scale_bytes(const Config& config, const Product& product, const Summation& summation) {
  const int words =
      (product.a_scales ? config.tile_rows : 0) + (summation.granule > 0 ? config.tile_columns / summation.granule : 0);
  return static_cast<int>(round_up(4 * words, 16));
}

bool can_narrow(const Config& config, const Product& product, const KernelTensor& b) {
  const auto reduces = [](const epilogue::Store& store) { return store.port.fold != epilogue::Fold::none; };
  return b.access == Access::staged && !promotes(product) && !product.is_sparse() &&
         std::ranges::none_of(product.epilogue.stores, reduces) &&
         (!config.staging || config.staging->chunk_width == device::elastic_step);
}

/// Gives the outputs their boxes of half a chunk, if the tile can be slim. TMA can start or end at any line, but not
/// anywhere within one, and int8 has no wgmma of that width.
std::vector<int> narrower_widths(const Config& config, const Product& product, const EpilogueTensors& tensors) {
  std::vector<int> widths;
  const auto is_transposed = [](const KernelTensor& port) { return port.access == Access::staged_transposed; };
  if (product.a.dtype != DType::int8 && std::ranges::all_of(tensors.outputs, is_transposed) &&
      std::ranges::count(tensors.inputs, Access::staged, &KernelTensor::access) == 0) {
    widths.push_back(device::slim_elastic_columns);
    for (KernelTensor& output : tensors.outputs) output.edge = last_box(output, device::slim_elastic_columns);
  }
  for (int columns = device::least_elastic_columns; columns < config.tile_columns; columns += device::elastic_step)
    widths.push_back(columns);
  return widths;
}

bool can_stage(const Matrix& matrix) {
  const int size = size_of(matrix.dtype);
  return size <= 4 && matrix.dtype != DType::float8_e8m0fnu && is_plain(matrix) && has_aligned_rows(matrix) &&
         matrix.columns * size % 16 == 0;
}

Access best_access(const KernelTensor& tensor, bool is_input, const Product& product) {
  const Matrix& matrix = tensor.matrix;
  if (tensor.access != Access::direct) return tensor.access;
  if (is_input && matrix.column_stride == 0 && tensor.lanes == 1) return Access::column_vector;
  if (is_input && matrix.row_stride == 0) return Access::row_vector;
  if (can_stage(matrix)) return Access::staged;
  return can_stage(matrix.transposed()) && !product.is_ragged(Axis::rows) ? Access::staged_transposed : Access::direct;
}

/// Issue slots per position.
int epilogue_cost(const epilogue::Program& program, std::span<const KernelTensor> ports) {
  int cost = 0;
  for (const epilogue::Instruction& instruction : program.code) {
    if (instruction.primitive != nullptr) cost += instruction.primitive->cost;
  }
  for (const KernelTensor& port : ports) {
    switch (port.access) {
      case Access::direct: cost += 16 * port.lanes; break;
      case Access::reduced: cost += 6 * port.lanes; break;
      case Access::staged_transposed: cost += 3 * port.lanes; break;
      case Access::staged: cost += (size_of(port.matrix.dtype) == 2 ? 1 : 2) * port.lanes; break;
      default: break;
    }
  }
  return cost;
}

/// The most base columns per chunk that leave registers to spare.
int widest_chunk(const Config& config, const Product& product, bool unrolled, std::span<const KernelTensor> ports) {
  if (is_quantizing(product)) return device::quantized_columns;
  if (config.elastic) return device::elastic_step;
  const auto has = [&](Access access) { return std::ranges::count(ports, access, &KernelTensor::access) != 0; };
  const bool tight = config.accumulators() > (expands(product) ? 96 : 128);
  if (unrolled) return tight && has(Access::staged_transposed) ? 32 : 64;
  // A rolled loop copies each chunk's sums, and holds all the others meanwhile.
  return tight || product.epilogue.acc_lanes > 1 || has(Access::direct) ? 16 : 32;
}

/// Gives up the shared memory of the last port that has any. False if none has.
bool demote_one(std::span<KernelTensor> ports) {
  const auto uses_shared = [](const KernelTensor& port) { return port.access >= Access::row_vector; };
  const auto found = std::find_if(ports.rbegin(), ports.rend(), uses_shared);
  if (found == ports.rend()) return false;
  *found = {found->matrix, Access::direct, found->lanes};
  return true;
}

/// Neighbouring clusters should share the operand of which a block requests the most lines, since the GPU merges their
/// requests. So a band of columns, which is walked row by row, serves a block that mostly requests A.
///
/// Bands are as thick as makes the tiles in work at one time a square, which reads the least of both operands. They
/// are thicker where that fills a wave, and there is only one if the operand that it spans stays in the L2 cache.
Bands choose_bands(const Config& config, const Product& product, int clusters) {
  constexpr double cached_bytes = 12e6;
  const int a_lines = config.tile_rows / config.cluster_columns;
  const int b_lines = config.tile_columns / config.cluster_rows;
  const bool of_columns = a_lines == b_lines ? config.cluster_rows > 1 : a_lines > b_lines;
  const int height = config.tile_rows * config.cluster_rows;
  const int width = config.tile_columns * config.cluster_columns;
  const std::int64_t columns = product.width * product.epilogue.acc_lanes;
  const Sizes sizes = sizes_of(product);
  const std::int64_t down = ceil_div(sizes.rows, height);
  const std::int64_t across = ceil_div(columns, width);

  // A group may be of any height, whatever their mean.
  const std::int64_t count = of_columns ? across : ceil_div(product.rows, height);
  const double square = std::sqrt(1.0 * clusters * height * width) / (of_columns ? width : height);
  const double wanted = std::max(square, 1.0 * clusters / static_cast<double>(of_columns ? down : across));
  const double spanned_bytes =
      static_cast<double>((of_columns ? columns : product.rows) * sizes.depth) * size_of(product.a.dtype);
  const std::int64_t bands = spanned_bytes <= cached_bytes ? 1 : std::llround(static_cast<double>(count) / wanted);
  return {static_cast<int>(ceil_div(count, std::max<std::int64_t>(bands, 1))), of_columns};
}

/// Where the weights are most of what a kernel reads, it asks for them early and does not have them kept.
void plan_weight_stream(const Config& config, const Product& product, device::Geometry& geometry) {
  constexpr std::int64_t few_rows = 512, few_swapped_rows = 2048, fewest_rows = 32, early_bytes = 32 * 1024;
  const bool is_a = streams_a(config, product);
  if ((is_a ? product.width > few_swapped_rows : product.rows > few_rows) || product.is_ragged(Axis::depth)) return;
  if (can_guess_weights(product))
    geometry.early_bytes = early_bytes / (is_a ? config.tile_rows / config.cluster_columns : config.tile_columns);
  if ((is_a ? product.width : sizes_of(product).rows) <= fewest_rows) geometry.weight_policy = device::evict_first;
}

}  // namespace

bool can_expand(const Config& config, const Product& product) {
  const Matrix& b = product.b.front();
  const int per_panel = config.tile_columns / static_cast<int>(product.b.size());
  const int accumulators = config.accumulators() + (promotes(product) ? config.tile_columns / 2 : 0);
  // A block of four groups is launched with 128 registers a thread, and ptxas holds every wgmma to that.
  return config.cluster_rows == 1 && accumulators <= 128 && config.tile_columns <= 128 &&
         (has_whole_pieces(b.transposed()) || per_panel % device::stage_depth == 0);
}

bool can_quantize(const Config& config, const Product& product) {
  constexpr int longest_code = 64;
  const int lanes = product.epilogue.acc_lanes;
  return lanes <= 2 && config.tile_columns % (lanes * device::quantized_columns) == 0 && !config.staging &&
         config.unrolled != false && epilogue_cost(product.epilogue, {}) <= lanes * longest_code;
}

std::optional<Fitted> fit(const Config& config, const Product& product, std::string_view* misfit) {
  const auto refuse = [&](std::string_view why) {
    if (misfit != nullptr) *misfit = why;
    return std::nullopt;
  };
  const int lanes = product.epilogue.acc_lanes;
  if (config.tile_columns % (16 * lanes) != 0)
    return refuse("each part of a split tile needs a multiple of 16 columns");

  if (gathers(product) && config.cluster_columns > 1)
    return refuse("blocks cannot share the rows that their loaders gather");

  const Summation summation = choose_summation(config, product);
  if (summation.promotes && config.accumulators() + summation.wgmma_columns / 2 > 192) {
    return refuse(
        "sums that are promoted or scaled along K leave room for tiles of up to 128x192, 128x256 and 256x128");
  }
  if (expands(product) && !can_expand(config, product)) return refuse("it leaves no room for the warps that expand B");
  if (product.batch_invariant && !is_invariant(config, product)) {
    return refuse(
        "a reduction along rows is batch invariant only with tiles of 128 columns, or 128 that are quantized");
  }
  if (is_quantizing(product) && !can_quantize(config, product))
    return refuse("its chunks are not the blocks to quantize");

  Fitted fitted;
  fitted.tensors = operand_tensors(config, product);
  if (config.elastic && !can_narrow(config, product, fitted.tensors[1]))
    return refuse(
        "an elastic tile needs an 'a' that is contiguous along K, chunks of 16, and neither promoted sums nor "
        "reductions");
  add_side_tensors(product, fitted.tensors);
  const std::size_t operands = fitted.tensors.size();
  for (KernelTensor& tensor : port_tensors(product)) {
    tensor.access = best_access(tensor, fitted.tensors.size() < operands + product.inputs.size(), product);
    fitted.tensors.push_back(tensor);
  }

  const std::span<KernelTensor> ports = std::span(fitted.tensors).subspan(operands);
  for (;;) {
    fitted.epilogue_instructions = epilogue_cost(product.epilogue, ports) * config.accumulators() / lanes;
    const bool direct = std::ranges::count(ports, Access::direct, &KernelTensor::access) != 0;
    const bool unrolled = config.unrolled.value_or(is_quantizing(product) ||
                                                   (!direct && fitted.epilogue_instructions <= longest_unrolled));
    const EpilogueTensors tensors{ports.first(product.inputs.size()),
                                  ports.subspan(product.inputs.size()),
                                  config.tile_columns / lanes,
                                  widest_chunk(config, product, unrolled, ports),
                                  scale_bytes(config, product, summation),
                                  stage_bytes(config, product)};
    if (const std::optional<HopperKernel> kernel = lay_out_shared_memory(config, tensors)) {
      fitted.kernel = *kernel;
      fitted.kernel.unrolled = unrolled;
      fitted.kernel.summation = summation;
      if (config.elastic) fitted.kernel.narrower = narrower_widths(config, product, tensors);
      for (KernelTensor& output : tensors.outputs) {
        if (output.box && product.is_ragged(Axis::rows)) output.box->windows = Box::Windows::ending;
      }
      return fitted;
    }
    if (config.stages || config.staging || !demote_one(ports)) {
      return refuse("its stages and staging do not fit shared memory, or its chunks do not divide the tile");
    }
  }
}

Step hopper_step(const Fitted& fitted, const Product& product, const Target& target, int splits) {
  Config config = fitted.kernel.config;
  if (fitted.kernel.splits) config.strategy.splits = splits;
  const std::string name = to_string(config);
  std::vector<KernelTensor> tensors = fitted.tensors;
  if (fitted.used_columns) {
    config.tile_columns = *fitted.used_columns;
    std::ranges::copy(operand_tensors(config, product), tensors.begin());
  }
  const int clusters = target.clusters_of(config.cluster_size());
  const int width = config.tile_columns / product.epilogue.acc_lanes;
  const int height = config.tile_rows * config.cluster_rows;
  device::Geometry geometry = make_geometry(product, height, width * config.cluster_columns,
                                            config.bands.value_or(choose_bands(config, product, clusters)),
                                            sizes_of(product).batch * (height - 1));
  geometry.tile_width = width;
  plan_weight_stream(config, product, geometry);
  if (config.elastic)
    geometry.stages = std::min(fitted.kernel.stages, fitted.kernel.shared.inputs / stage_bytes(config, product));
  divide_depth(product, splits, geometry);
  // The fewest clusters that need no more rounds leave power, and SMs, to others.
  const auto needed = static_cast<int>(ceil_div(geometry.order.count, ceil_div(geometry.order.count, clusters)));
  return {.config = name,
          .kernel = fitted.kernel,
          .product = product,
          .tensors = std::move(tensors),
          .shape = {.threads = expands(product) ? 512 : 384,
                    .shared_bytes = fitted.kernel.shared.total,
                    .cluster = config.cluster_size()},
          .geometry = geometry,
          .clusters = product.groups ? clusters : needed,
          .takes_tickets = config.strategy.dynamic.value_or(std::cmp_greater(geometry.order.count, clusters))};
}

}  // namespace gemmsmith::cuda
