// The `thin` family, for few rows, whose weights go from memory straight into registers.

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cuda/plan/common/float_operands.hpp"
#include "cuda/plan/common/operand_formats.hpp"
#include "cuda/plan/families.hpp"

namespace gemmsmith::cuda {
namespace thin {
namespace {

using problem::Matrix;
using problem::Product;

constexpr int most_warps = 8;
constexpr int warps_per_sm = 16;

struct Config {
  /// How many warps share K.
  std::optional<int> warps = {};

  std::string name() const { return warps ? fmt::format("thin-16x32-w{}", *warps) : "thin-16x32"; }
};

std::optional<Config> read_config(std::string_view rest) {
  Config config;
  if (!take(rest, "thin-16x32")) return std::nullopt;
  if (int warps = 0; take(rest, "-w", {&warps})) config.warps = warps;
  return rest.empty() ? std::optional(config) : std::nullopt;
}

std::optional<TileName> read_tile(const Request& asked) {
  const std::optional<Config> config = read_config(asked.tile);
  if (!config) return std::nullopt;
  const unsigned warps = config->warps.value_or(1);
  return TileName{config->name(),
                  warps <= most_warps && std::has_single_bit(warps) ? "" : "1, 2, 4 or 8 warps share K"};
}

std::int64_t row_bytes(const Product& product) { return product.depth * bits_of(product.b.front().dtype) / 8; }

double tile_count(const Product& product) {
  const Sizes sizes = sizes_of(product);
  return static_cast<double>(sizes.batch * ceil_div(sizes.rows, device::thin_rows) *
                             ceil_div(sizes.columns, device::thin_columns));
}

/// The most warps per tile with which all tiles fit the GPU at once. If that leaves a warp many lines of weights there
/// are more, but each keeps enough lines to pay for its start and its end.
int choose_warps(const Product& product, const Target& target) {
  const std::int64_t lines = ceil_div(row_bytes(product), device::line_bytes);
  const auto room =
      static_cast<std::int64_t>(target.limited ? most_warps : warps_per_sm * target.sms / tile_count(product));
  constexpr std::int64_t few_lines = 6;
  const std::int64_t wanted = std::max(std::min(room, lines / 2), lines / few_lines);
  return static_cast<int>(std::bit_floor<std::uint64_t>(std::clamp<std::int64_t>(wanted, 1, most_warps)));
}

/// Promotion takes a few more registers, which Hopper's largest block can do without. So do MX scales on other GPUs.
int blocks_per_sm(const Product& product, int warps, const Target& target) {
  if (is_full_float32(product)) return most_warps / warps;  // A thread has a sum for every row.
  const bool is_tight =
      target.has_wgmma() ? promotes(product) && warps < most_warps : promotes(product) || is_microscaled(product);
  return (is_tight ? warps_per_sm * 3 / 4 : warps_per_sm) / warps;
}

/// Whether one scale serves a whole line of 128 bytes of weights.
bool spans_lines(const Matrix& scales, const Product& product) {
  return scales.column_stride == 0 ||
         scales.blocks.columns * bits_of(product.b.front().dtype) % (8 * device::line_bytes) == 0;
}

std::string_view misfit(const Product& product, const Target& /*target*/) {
  if (product.rest || product.is_ragged(problem::Groups::Axis::depth))
    return "it takes neither a concat along K nor 'k_offsets'";
  if (product.is_sparse()) return "it takes no sparse operand";
  const Matrix& first = product.b.front();
  if (!product.b_zero_points.empty() || first.fragment_order || (first.is_packed() && !is_microscaled(product)))
    return "it takes no zero points along K, and of 4-bit values only MXFP4 in plain order";
  const bool is_plain_float = is_full_float32(product) && can_hold_a(product) && !expands(product);
  if (product.a.dtype == DType::float32 && !is_plain_float)
    return "it takes float32 only on both sides, at full precision, and with no scales along K";
  if (is_quantizing(product) || product.batch_invariant) return "it neither quantizes nor is batch invariant";
  if (!has_whole_packets(product.a) || !std::ranges::all_of(product.b, has_whole_packets, &Matrix::transposed)) {
    return "both operands must be contiguous along K, in aligned pieces of 16 bytes";
  }
  const auto suits = [&](const Matrix& scales) {
    const bool is_contiguous = scales.row_stride == 1 || product.depth <= 32;
    return is_microscaled(product) ? is_contiguous && has_readable_microscales(scales.transposed())
                                   : spans_lines(scales.transposed(), product);
  };
  if ((product.a_scales && !spans_lines(*product.a_scales, product)) || !std::ranges::all_of(product.b_scales, suits)) {
    return "its scales must cover blocks of 128 bytes of weights, or be MX scales that are contiguous along K";
  }
  return {};
}

bool contends(const Product& product) {
  // It needs no copy of float32 as terms, which counts in any small product.
  if (is_full_float32(product)) return true;
  // The other kernels stream weights as fast, unless they must expand them.
  return expands(product) && sizes_of(product).rows <= (product.groups ? rows_limit::thin_per_group : rows_limit::thin);
}

double microseconds(const Product& product, const Target& target) {
  const Sizes sizes = sizes_of(product);
  const double tiles = tile_count(product);
  const auto tile_bytes = static_cast<double>(device::thin_columns * row_bytes(product));
  const auto rows = static_cast<double>(std::min<std::int64_t>(sizes.rows, device::thin_rows));
  const auto depth = static_cast<double>(product.depth);
  const double warps = std::min(tiles * choose_warps(product, target), 1.0 * warps_per_sm * target.sms);
  const double per_weight =
      is_full_float32(product) ? (rows > 8 ? 16 : rows) / multiply_adds_per_sm : 1 / expanded_per_sm;
  return start_latency +
         std::max({static_cast<double>(sizes.batch * sizes.columns * row_bytes(product)) / memory_bytes_per_microsecond,
                   tiles * tile_bytes / (warps * bytes_per_warp),
                   tiles * (tile_bytes + rows * depth * size_of(product.a.dtype)) / l2_bytes,
                   std::ceil(tiles / target.sms) * device::thin_columns * depth * per_weight});
}

Skeleton make_skeleton(const Product& product, int warps, const Runs& runs, const Target& target) {
  Skeleton skeleton{.name = "thin", .blocks_per_sm = blocks_per_sm(product, warps, target)};
  skeleton.define("warps", warps).define("lanes", product.epilogue.acc_lanes);
  skeleton.define_runs(runs);
  skeleton.define_operands(product, 8 * device::line_bytes / bits_of(product.b.front().dtype));
  const DType type = multiplied_types(product).first;
  const DType wide = size_of(type) == 1 && type != DType::int8 ? DType::float16 : type;
  skeleton.define_mma({wide, wide});
  skeleton.variant += fmt::format("_w{}", warps);
  skeleton.define_axes(product);
  return skeleton;
}

Step make_step(int warps, const Product& product, const Target& target) {
  const int width = device::thin_columns / product.epilogue.acc_lanes;
  const Runs runs{2, reduces_rows(product) ? device::piece_rows : 1, device::thin_rows, width};
  KernelTensors tensors = product_tensors(product);
  access_by_runs(tensors, runs.run);

  // Tiles of the same weights follow each other. Under ragged rows a band is one line of tiles.
  device::Geometry geometry = make_geometry(product, device::thin_rows, width, {1, !product.groups});
  // Prefetching pays where blocks leave room for the next kernel's.
  const bool leaves_room = 2 * tile_count(product) * warps <= warps_per_sm * target.sms;
  if (leaves_room && can_guess_weights(product)) geometry.early_blocks = geometry.order.count;
  geometry.early_bytes = std::min<std::int64_t>(row_bytes(product), std::int64_t{2} * warps * device::line_bytes);
  return {.purpose = "stream 'b' past a few rows, and apply the epilogue",
          .config = Config{warps}.name(),
          .kernel = make_skeleton(product, warps, runs, target),
          .product = product,
          .tensors = std::move(tensors),
          .shape = {.threads = warps * device::warp_size, .persistent = false},
          .geometry = geometry,
          .tile_width = width,
          .clusters = target.limited ? target.sms : INT32_MAX};
}

Choice choice_of(const Config& config, const Oriented& given, const Target& target) {
  const int warps = config.warps.value_or(choose_warps(given.product, target));
  const auto step = [=](const Product& product, const Strategy&) { return make_step(warps, product, target); };
  return {.tile = config.name(), .computes = given, .cost = {microseconds(given.product, target)}, .step = step};
}

std::vector<Choice> menu(const Oriented& given, const Target& target, std::optional<int> /*splits*/) {
  return expands(given.product) || is_full_float32(given.product) ? std::vector{choice_of({}, given, target)}
                                                                  : std::vector<Choice>();
}

Choice force(const Request& asked, const Oriented& given, const Target& target, int /*splits*/) {
  return choice_of(*read_config(asked.tile), given, target);
}

std::vector<TuningTile> tuning_tiles(const Product& product, const Target& /*target*/) {
  if (sizes_of(product).rows > rows_limit::thin) return {};
  const auto tile = [](int warps) { return TuningTile{.name = Config{warps}.name(), .can_gather = false}; };
  return {tile(8), tile(4), tile(2)};
}

}  // namespace
}  // namespace thin

const Family thin_family{.name = "thin",
                         .read_tile = thin::read_tile,
                         .misfit = thin::misfit,
                         .menu = thin::menu,
                         .force = thin::force,
                         .tuning_tiles = thin::tuning_tiles,
                         .contends = thin::contends,
                         .is_specialist = true,
                         .takes_strategy = false};

}  // namespace gemmsmith::cuda
