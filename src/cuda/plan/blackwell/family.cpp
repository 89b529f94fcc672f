// `blackwell`'s row of the table of families: its names, its menu, and which products it takes.

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cuda/plan/blackwell/kernel.hpp"
#include "cuda/plan/common/block_scales.hpp"
#include "cuda/plan/common/operand_formats.hpp"

namespace gemmsmith::cuda {
namespace blackwell {
namespace {

using Axis = problem::Groups::Axis;
using problem::Product;

constexpr Config menu_tiles[] = {{256, 256}, {256, 128}, {128, 256}, {128, 128}, {128, 64}};

std::optional<Config> read_config(std::string_view rest) {
  Config config;
  return take(rest, "blackwell-", {&config.rows, &config.columns}) && rest.empty() ? std::optional(config)
                                                                                   : std::nullopt;
}

std::optional<TileName> read_tile(const Request& asked) {
  const std::optional<Config> config = read_config(asked.tile);
  if (!config && asked.tile != "blackwell") return std::nullopt;
  TileName name{config ? config->name() : "", asked.strategy.splits > 1 ? "this family does not split K" : ""};
  if (config && ((config->rows != 128 && config->rows != 256) || config->columns < 32 || config->columns > 256 ||
                 !std::has_single_bit(static_cast<unsigned>(config->columns))))
    name.broken_rule = "a tile has 128 or 256 rows, and 32, 64, 128 or 256 columns";
  return name;
}

Form form_of(const Product& product) {
  if (scaled_kind_of(product)) return Form::block_scaled;
  if (size_of(product.a.dtype) > 1) return product.a.dtype == DType::float32 ? Form::tf32 : Form::sixteen_bits;
  return product.a.dtype == DType::int8 ? Form::int8 : Form::fp8;
}

int most_columns(const Product& product) { return scaled_kind_of(product) ? scaled_columns : 256; }

/// What fits before A is converted also fits afterwards.
std::string_view misfit(const Product& product, const Target& target) {
  if (!target.has_tcgen05()) return "only sm_100 and sm_103 have its instructions";
  if (product.is_sparse()) return "it takes no sparse operand";
  if (product.batch_invariant) return "it is not batch invariant";
  if (most_columns(product) % (16 * product.epilogue.acc_lanes) != 0 || product.b.size() > 4)
    return "the epilogue splits its tile into too many parts";
  if (scaled_kind_of(product)) return {};
  if (product.a_scales || !product.b_scales.empty())
    return "it takes scales along K only if both operands are MXFP8, MXFP4 or NVFP4, with 4-bit values in plain order";
  const DType a = product.a.dtype, b = product.b.front().dtype;
  const bool is_narrow = size_of(a) == 1 && size_of(b) == 1;
  if (is_narrow ? widens_b(product, target) : a != b || promotes(product))
    return "it takes two operands of one type or of fp8, and those of 8 bits without 'k_offsets'";
  if (is_full_float32(product)) return "it takes float32 only as tf32";
  if (product.is_ragged(Axis::depth) && (a == DType::float32 || product.rest))
    return "it takes 'k_offsets' with neither tf32 nor operands in two parts";
  const std::vector<Form> forms = forms_of(target);
  return std::ranges::count(forms, form_of(product)) == 0 ? "sm_103 has no such instruction for int8" : "";
}

/// These tensor cores sum fp8 in all of float32's bits, so there is nothing to promote.
std::vector<Step> leave_unpromoted(Product& product, const Request& /*asked*/, const Target& /*target*/) {
  if (size_of(product.a.dtype) == 1) product.precision = Precision::fast;
  return {};
}

/// TMA gathers from one matrix, and along K only lines of 16 bits.
bool copies_gather(const Product& product, const Request& asked, const Target& /*target*/) {
  const bool has_batch = std::ranges::any_of(product.a.batch_strides, [](std::int64_t stride) { return stride != 0; });
  return has_batch || (product.is_ragged(Axis::depth) && !cuts_steps(product)) ||
         asked.strategy.copies_gather.value_or(false);
}

KMajors needs_k_major(const Product& product) {
  const bool is_needed = size_of(product.a.dtype) != 2;
  return {is_needed, is_needed};
}

double microseconds_of(const Config& config, const Product& product, const Target& target) {
  const Sizes sizes = sizes_of(product);
  const std::int64_t tiles = sizes.batch * ceil_div(sizes.rows, config.rows) * ceil_div(sizes.columns, config.columns);
  const double step =
      std::max(tensor_per_column * config.columns, l2_per_line * (config.rows + config.columns) / config.blocks());
  const double sums = step * static_cast<double>(ceil_div(sizes.depth, stage_depth_of(product)));
  const double finish = finish_per_column * config.columns;
  const auto waves = static_cast<double>(ceil_div(tiles, target.clusters_of(config.blocks())));
  return start_latency + waves * std::max(sums, finish) + std::min(sums, finish);
}

std::optional<Choice> choice_of(const Config& config, const Oriented& given, const Target& target,
                                std::string_view& reason) {
  reason = "its cluster has more blocks than 'max_sms' allows";
  if (target.clusters_of(config.blocks()) == 0) return std::nullopt;
  const std::optional<hopper::Kernel> kernel = fit(config, given.product, &reason);
  if (!kernel) return std::nullopt;
  return Choice{config.name(), given, kernel->config.accumulators(),
                Cost{microseconds_of(config, given.product, target)},
                [=](const Product& product, const Strategy& strategy) {
                  return blackwell::make_step(*kernel, product, strategy, target);
                }};
}

std::vector<Choice> menu(const Oriented& given, const Target& target, std::optional<int> /*splits*/) {
  std::vector<Choice> choices;
  std::string_view ignored;
  for (const Config& config : menu_tiles) {
    if (std::optional<Choice> choice = choice_of(config, given, target, ignored)) choices.push_back(*choice);
  }
  return choices;
}

Choice force(const Request& asked, const Oriented& given, const Target& target, int /*splits*/) {
  std::string_view reason;
  std::optional<Choice> choice = choice_of(read_config(asked.tile).value(), given, target, reason);
  if (!choice) refuse_config(asked, reason);
  return *choice;
}

std::vector<TuningTile> tuning_tiles(const Product& /*product*/, const Target& target) {
  std::vector<TuningTile> tiles;
  for (int columns = 32; columns <= 256 && target.has_tcgen05(); columns *= 2) {
    for (const int rows : {128, 256}) tiles.push_back({Config{rows, columns}.name()});
  }
  return tiles;
}

bool quantizes(const Product& product, const Request& asked) {
  const int columns = read_config(asked.tile).value_or(Config{.columns = most_columns(product)}).columns;
  return product.a.dtype != DType::float32 && hopper::can_quantize({.tile_columns = columns}, product);
}

}  // namespace
}  // namespace blackwell

const Family blackwell_family{.name = "blackwell",
                              .read_tile = blackwell::read_tile,
                              .misfit = blackwell::misfit,
                              .operands = OperandRules{.convert_b = blackwell::leave_unpromoted,
                                                       .copies_gather = blackwell::copies_gather,
                                                       .needs_k_major = blackwell::needs_k_major},
                              .menu = blackwell::menu,
                              .force = blackwell::force,
                              .tuning_tiles = blackwell::tuning_tiles,
                              .can_quantize = blackwell::quantizes,
                              .claims_tiles = true,
                              .form_of = blackwell::form_of};

}  // namespace gemmsmith::cuda
