// Fits a config to a product: how it sums, and how it reaches each tensor.

#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"
#include "cuda/device/common/fragment.hpp"
#include "cuda/plan/common/float_operands.hpp"
#include "cuda/plan/common/operand_formats.hpp"
#include "cuda/plan/hopper/kernel.hpp"

namespace gemmsmith::cuda::hopper {
namespace {

using Axis = problem::Groups::Axis;
using problem::Matrix;
using problem::Product;

/// An epilogue is unrolled up to this many instructions. Longer code compiles slowly and falls out of the cache.
constexpr int longest_unrolled = 3400;

/// The tensor's box, cut to what is left of `lines` after the whole boxes.
Box last_box(const KernelTensor& tensor, std::int64_t lines) {
  Box box = tensor.box.value_or(Box());
  box.lines = static_cast<int>((lines - 1) % box.lines + 1);
  return box;
}

Summation choose_summation(const Config& config, const Product& product) {
  Summation summation{.promotes = promotes(product), .wgmma_columns = config.tile_columns};
  summation.holds_a = can_hold_a(product) && (terms_of(product) > 1 || !k_majors(product).a);
  // Promotion takes a second set of accumulators, for one wgmma.
  if (summation.promotes && config.tile_columns == 256) summation.wgmma_columns = 128;
  if (product.b_scales.empty() || is_microscaled(product)) return summation;
  std::int64_t columns = std::gcd<std::int64_t>(summation.wgmma_columns, config.tile_columns / std::ssize(product.b));
  for (const Matrix& scales : product.b_scales) {
    if (scales.column_stride != 0)
      columns = std::gcd(columns, std::gcd(scales.blocks.columns, scales.blocks.first_column));
  }
  // Scales of 32 columns or more are held in registers. Finer ones are read for each column as they are needed.
  summation.columns_per_scale = columns % 32 == 0 ? static_cast<int>(columns) : 1;
  return summation;
}

int scale_bytes(const Config& config, const Product& product, const Summation& summation) {
  const int words = (product.a_scales ? config.tile_rows : 0) +
                    (summation.columns_per_scale > 0 ? config.tile_columns / summation.columns_per_scale : 0);
  return static_cast<int>(round_up(4 * words, 16));
}

bool can_narrow(const Config& config, const Product& product, const KernelTensor& b) {
  const auto reduces = [](const epilogue::Store& store) { return store.port.fold != nullptr; };
  return b.access == Access::staged && !promotes(product) && !product.is_sparse() &&
         std::ranges::none_of(product.epilogue.stores, reduces) &&
         (!config.staging || config.staging->chunk_width == device::elastic_chunk);
}

/// The widths below an elastic tile's own. Every other one ends in half a chunk, and the outputs get boxes for that. It
/// needs them transposed, as TMA can end a box at any line but not within one, and int8 has no wgmmas of such widths.
std::vector<int> narrower_widths(const Config& config, const Product& product, KernelTensors& tensors) {
  const auto is_transposed = [](const KernelTensor& port) { return port.access == Access::staged_transposed; };
  int step = device::elastic_chunk;
  if (product.a.dtype != DType::int8 && std::ranges::all_of(tensors.outputs, is_transposed) &&
      std::ranges::count(tensors.inputs, Access::staged, &KernelTensor::access) == 0) {
    step /= 2;
    for (KernelTensor& output : tensors.outputs) output.edge = last_box(output, step);
  }
  std::vector<int> widths;
  for (int columns = config.tile_columns / 4 / step * step + step; columns < config.tile_columns; columns += step)
    widths.push_back(columns);
  return widths;
}

/// Whether its elements can lie in shared memory as they are.
bool can_move(const Matrix& matrix) {
  return size_of(matrix.dtype) <= 4 && matrix.dtype != DType::float8_e8m0fnu && is_plain(matrix);
}

bool can_stage(const Matrix& matrix) {
  return can_move(matrix) && has_aligned_rows(matrix) && matrix.columns * size_of(matrix.dtype) % 16 == 0;
}

Access best_access(const KernelTensor& tensor, bool is_input, const Kernel& kernel, const Product& product) {
  const Config& config = kernel.config;
  const Matrix& matrix = tensor.matrix;
  if (tensor.access != Access::direct) return tensor.access;
  if (is_input && matrix.column_stride == 0 && tensor.lanes == 1) return Access::column_vector;
  if (is_input && matrix.row_stride == 0) return Access::row_vector;
  const bool can_clip = is_input || kernel.needs.has_windows || !product.is_ragged(Axis::rows);
  if (can_stage(matrix) && can_clip) return Access::staged;
  if (can_stage(matrix.transposed()) && !product.is_ragged(Axis::rows)) return Access::staged_transposed;
  // The least chunk that the tile may get must have a whole sector of each row.
  const int least_chunk =
      config.staging ? config.staging->chunk_width : std::gcd(config.tile_columns / product.epilogue.acc_lanes, 32);
  const bool has_sectors = least_chunk * tensor.lanes * size_of(matrix.dtype) >= static_cast<int>(device::sector_bytes);
  return can_move(matrix) && matrix.column_stride == 1 && has_sectors && !config.elastic ? Access::shifted
                                                                                         : Access::direct;
}

/// The issue slots that one position takes for its arithmetic, and for reaching some ports.
int code_cost(const epilogue::Program& program) {
  int cost = 0;
  for (const epilogue::Instruction& instruction : program.code) {
    if (instruction.primitive != nullptr) cost += instruction.primitive->cost;
  }
  // `access_cost` has the one instruction that a plain reducer takes.
  const epilogue::Type reals[] = {epilogue::Type::real, epilogue::Type::real};
  for (const epilogue::Store& store : program.stores) {
    if (store.port.fold != nullptr)
      cost += (epilogue::find_primitive(store.port.fold->combine, reals)->cost - 1) * store.port.lanes;
  }
  return cost;
}

int access_cost(std::span<const KernelTensor> ports) {
  int cost = 0;
  for (const KernelTensor& port : ports) {
    switch (port.access) {
      case Access::direct: cost += 16 * port.lanes; break;
      case Access::reduced: cost += 6 * port.lanes; break;
      case Access::shifted: cost += 7 * port.lanes; break;
      case Access::staged_transposed: cost += 3 * port.lanes; break;
      case Access::staged: cost += (size_of(port.matrix.dtype) == 2 ? 1 : 2) * port.lanes; break;
      default: break;
    }
  }
  return cost;
}

/// The most base columns per chunk that leave registers to spare.
int widest_chunk(const Kernel& kernel, const Product& product) {
  if (is_quantizing(product)) return device::quantized_columns;
  if (kernel.config.elastic) return device::elastic_chunk;
  const auto has = [&](Access access) { return kernel.tensors.count_ports(access) != 0; };
  const bool tight = kernel.config.accumulators() > 128;
  if (kernel.unrolled) return tight && has(Access::staged_transposed) ? 32 : 64;
  // A rolled loop copies each chunk's sums, and holds all the others meanwhile.
  return tight || product.epilogue.acc_lanes > 1 || has(Access::direct) ? 16 : 32;
}

/// Gives up the shared memory of the last port that has any. False if none has.
bool demote_one(KernelTensors& tensors) {
  for (std::vector<KernelTensor>* ports : {&tensors.outputs, &tensors.inputs}) {
    const auto found =
        std::find_if(ports->rbegin(), ports->rend(), [](auto& port) { return port.access >= Access::row_vector; });
    if (found == ports->rend()) continue;
    *found = {found->matrix, Access::direct, found->lanes};
    return true;
  }
  return false;
}

}  // namespace

bool can_quantize(const Config& config, const Product& product) {
  constexpr int longest_code = 64;
  const int lanes = product.epilogue.acc_lanes;
  return lanes <= 2 && config.tile_columns % (lanes * device::quantized_columns) == 0 && !config.staging &&
         config.unrolled != false && code_cost(product.epilogue) <= lanes * longest_code;
}

std::optional<Kernel> fit(const Config& config, const Product& product, bool splits_k, std::string_view* misfit) {
  const auto refuse = [&](std::string_view why) {
    if (misfit != nullptr) *misfit = why;
    return std::nullopt;
  };
  if (gathers(product) && config.cluster_columns > 1)
    return refuse("blocks cannot share the rows that their loaders gather");

  if (config.joins_in_cluster && product.has_listed_batch())
    return refuse("a cluster cannot join the parts of a product with groups or picks");

  const Summation summation = choose_summation(config, product);
  if (summation.promotes && config.accumulators() + summation.wgmma_columns / 2 > 192) {
    return refuse(
        "sums that are promoted or scaled along K leave room for tiles of up to 128x192, 128x256 and 256x128");
  }
  if (summation.holds_a &&
      config.accumulators() + (summation.promotes ? config.tile_columns / 2 : 0) > (summation.promotes ? 160 : 192))
    return refuse("it leaves no registers for a float32 'a'");
  if (product.batch_invariant && !is_invariant(config.tile_columns, product)) {
    return refuse(
        "a reduction along rows is batch invariant only with tiles of 128 columns, or 128 that are quantized");
  }

  Kernel kernel{config, splits_k, summation, product_tensors(product)};
  KernelTensors& tensors = kernel.tensors;
  box_operands(config, product, tensors);
  if (config.elastic && (summation.holds_a || !can_narrow(config, product, tensors.first_panel()))) {
    return refuse(
        "an elastic tile needs an 'a' that is contiguous along K, chunks of 16, and neither promoted sums nor "
        "reductions");
  }
  kernel.needs = {.scale_bytes = scale_bytes(config, product, summation),
                  .stage_bytes = stage_bytes(config, product),
                  .own_bytes = config.joins_in_cluster ? (1 + device::math_warps) * barrier_bytes : 0};
  if (const std::string_view why = fit_epilogue(kernel, product); !why.empty()) return refuse(why);
  if (config.elastic) kernel.narrower = narrower_widths(config, product, tensors);
  return kernel;
}

std::string_view fit_epilogue(Kernel& kernel, const Product& product) {
  const Config& config = kernel.config;
  KernelTensors& tensors = kernel.tensors;
  const int lanes = product.epilogue.acc_lanes;
  if (config.tile_columns % (16 * lanes) != 0) return "each part of a split tile needs a multiple of 16 columns";
  if (is_quantizing(product) && !can_quantize(config, product)) return "its chunks are not the blocks to quantize";
  for (KernelTensor& input : tensors.inputs) input.access = best_access(input, true, kernel, product);
  for (KernelTensor& output : tensors.outputs) output.access = best_access(output, false, kernel, product);

  for (;;) {
    const int cost = code_cost(product.epilogue) + access_cost(tensors.inputs) + access_cost(tensors.outputs);
    kernel.epilogue_instructions = cost * config.accumulators() / lanes;
    const bool is_light = tensors.count_ports(Access::direct) == 0 && kernel.epilogue_instructions <= longest_unrolled;
    kernel.unrolled = config.unrolled.value_or(is_quantizing(product) || is_light);
    if (lay_out_shared_memory(kernel, product, widest_chunk(kernel, product))) break;
    if (config.stages || config.staging || !demote_one(tensors))
      return "its stages and staging do not fit shared memory, or its chunks do not divide the tile";
  }
  for (KernelTensor& output : tensors.outputs) {
    if (output.box && product.is_ragged(Axis::rows)) output.box->windows = Box::Windows::ending;
  }
  return {};
}

std::string_view cluster_misfit(const Config& config, int stage_area, int parts) {
  if (config.cluster_size() * parts > most_blocks_in_cluster) return "a cluster has at most 8 blocks";
  const std::int64_t owned_warps = ceil_div(config.ping_pong ? device::warps_per_group : device::math_warps, parts);
  const std::int64_t bytes = owned_warps * (parts - 1) * config.accumulators() * device::warp_size * 4;
  return bytes > stage_area ? "its stages have no room for the sums of the other parts" : "";
}

Division division_of(const Config& config, device::Ragged ragged, std::int64_t tiles, int clusters,
                     std::int64_t k_steps, int wanted) {
  if (ragged != device::Ragged::none || config.joins_in_cluster) return divide_all(tiles, k_steps, wanted);
  return divide_last_wave(tiles, clusters, k_steps, wanted);
}

KernelTensor operand_tensor(const Matrix& operand, bool k_major, int extent, int sharers, const Product& product) {
  const int stage_depth = stage_depth_of(product);
  const int line_bytes = std::gcd((k_major ? stage_depth : extent) * size_of(operand.dtype), device::line_bytes);
  return {.matrix = operand,
          .access = k_major ? Access::staged : Access::staged_transposed,
          .box = Box{.transposed = !k_major,
                     .line_bytes = line_bytes,
                     .lines = (k_major ? extent : stage_depth) / sharers,
                     .rounds = operand.dtype == DType::float32 && terms_of(product) == 1}};
}

void box_operands(const Config& config, const Product& product, KernelTensors& tensors) {
  const auto [a_k_major, b_k_major] = k_majors(product);
  const bool ragged_rows = product.is_ragged(Axis::rows);
  const auto add_windows = [&](KernelTensor& operand) {
    if (cuts_steps(product) && operand.box)
      operand.edge = Box{true, operand.box->line_bytes, device::window_lines, Box::Windows::starting};
  };
  for (auto& [a, b] : tensors.segments) {
    a = operand_tensor(a.matrix, a_k_major, ragged_rows ? device::slab_rows : config.tile_rows, config.cluster_columns,
                       product);
    if (gathers(product)) {
      a.box.reset();
    } else if (a_k_major && !ragged_rows) {
      if (product.a_positions) a.box->line_bytes /= 2;
      a.edge = last_box(a, product.rows);
    }
    add_windows(a);
    for (KernelTensor& panel : b) {
      panel = operand_tensor(panel.matrix, b_k_major, config.tile_columns / static_cast<int>(product.b.size()),
                             config.cluster_rows, product);
      if (streams_a(config, product) && b_k_major && b.size() == 1) panel.edge = last_box(panel, panel.matrix.rows);
      add_windows(panel);
    }
  }
}

}  // namespace gemmsmith::cuda::hopper
