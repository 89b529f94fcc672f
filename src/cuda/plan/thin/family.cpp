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
/// What a quad of threads loads of a column at once.
constexpr int side_bytes = device::line_bytes / 2;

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

/// Whether each of these scales, which have k as their columns, serves whole runs of `bytes` of weights.
bool spans(const Matrix& scales, int bytes, const Product& product) {
  return scales.column_stride == 0 || scales.blocks.columns * bits_of(product.b.front().dtype) % (8 * bytes) == 0;
}

bool spans_in_b(int bytes, const Product& product) {
  return std::ranges::all_of(product.b_scales,
                             [&](const Matrix& scales) { return spans(scales.transposed(), bytes, product); });
}

/// An instruction mixes the k of a whole side, so finer groups than that cannot be promoted.
bool decodes_scales(const Product& product) {
  return scales_weights(product) || (product.b.front().is_packed() && !spans_in_b(side_bytes, product));
}

/// Whether each of the scales that promotion applies serves whole runs of `bytes` of weights.
bool can_promote(int bytes, const Product& product) {
  return (!product.a_scales || spans(*product.a_scales, bytes, product)) &&
         (decodes_scales(product) || spans_in_b(bytes, product));
}

/// Promotion takes a few more registers, which Hopper's largest block can do without. So do MX scales on other GPUs,
/// and all other groups everywhere. Those groups together with A's scales take yet more.
int blocks_per_sm(const Product& product, int warps, const Target& target) {
  if (is_full_float32(product)) return most_warps / warps;  // A thread has a sum for every row.
  const bool has_groups = !product.b_zero_points.empty() || !can_promote(device::line_bytes, product) ||
                          (decodes_scales(product) && !is_microscaled(product));
  if (has_groups && product.a_scales) return most_warps / warps;
  const bool is_tight =
      target.has_wgmma() ? promotes(product) && warps < most_warps : promotes(product) || is_microscaled(product);
  return (has_groups || is_tight ? warps_per_sm * 3 / 4 : warps_per_sm) / warps;
}

std::string_view misfit(const Product& product, const Target& /*target*/) {
  if (product.rest || product.is_ragged(problem::Groups::Axis::depth))
    return "it takes neither a concat along K nor 'k_offsets'";
  if (product.is_sparse()) return "it takes no sparse operand";
  const bool is_plain_float = is_full_float32(product) && can_hold_a(product) && !expands(product);
  if (product.a.dtype == DType::float32 && !is_plain_float)
    return "it takes float32 only on both sides, at full precision, and with no scales along K";
  if (is_quantizing(product) || product.batch_invariant) return "it neither quantizes nor is batch invariant";
  if (!has_whole_packets(product.a) || !has_readable_panels(product, true))
    return "both operands must be contiguous along K, in aligned pieces of 16 bytes, and the parts of 'b' packed alike";
  if (!can_promote(side_bytes, product)) return "scales that it applies to sums must cover 64 bytes of weights";
  if (decodes_scales(product) &&
      (groups_per_packet(product, true) == 0 || product.b_scales.front().dtype == DType::float64)) {
    return "scales that it applies to weights must cover 16 of them or more, and have one type of 32 bits at most";
  }
  return {};
}

bool contends(const Product& product, const Target& target) {
  // It needs no copy of float32 as terms, which counts in any small product.
  if (is_full_float32(product)) return true;
  // Picks leave tiles no time to fill a ring of stages ahead. But a warp needs a few lines to stream at full speed.
  if (product.picks && !expands(product)) return row_bytes(product) >= 32 * device::line_bytes;
  // The other kernels stream weights as fast, unless they must expand them, or put 4 bits in fragment order first.
  const Matrix& b = product.b.front();
  if (narrow_family.misfit(product, target).empty())
    return b.is_packed() && !b.fragment_order && sizes_of(product).rows <= rows_limit::thin_beside_narrow;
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
  const bool a_has_two_terms = product.a.dtype == DType::float16 && decodes_scales(product) && exceeds_float16(product);
  skeleton.define("a_has_two_terms", a_has_two_terms);
  skeleton.define("groups_per_packet", decodes_scales(product) ? groups_per_packet(product, true) : 0);
  skeleton.define("sides_per_scale", can_promote(device::line_bytes, product) ? 2 : 1);
  const DType type = a_has_two_terms ? DType::bfloat16 : product.a.dtype;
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
  const Product& product = given.product;
  if (!expands(product) && !is_full_float32(product) && !product.picks) return {};
  return {choice_of({}, given, target)};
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
