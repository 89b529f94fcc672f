#include "cpu/config.hpp"

#include <algorithm>
#include <charconv>
#include <optional>

#include "core/cpu_features.hpp"
#include "core/fail.hpp"
#include "cpu/onednn.hpp"
#include "cpu/ordered_product.hpp"
#include "cpu/tiling.hpp"

namespace gemmsmith::cpu {
namespace {

constexpr std::string_view eigen_name = "cpu-eigen";
constexpr std::string_view onednn_name = "cpu-onednn";
constexpr Config ordered_config{.name = "cpu-ordered", .float32 = ordered_multiply};

Config eigen_config() {
#ifdef GEMMSMITH_EIGEN_AVX2
  if (instruction_set() >= InstructionSet::avx2) return {.name = eigen_name, .float32 = eigen_multiply_avx2};
#endif
  return {.name = eigen_name, .float32 = eigen_multiply};
}

Config onednn_config() {
  return {.name = onednn_name, .float32 = onednn().float32, .native = onednn().native, .needs_padded_b = true};
}

bool has_onednn() { return onednn().float32 != nullptr; }

/// A call of oneDNN costs microseconds before it multiplies anything. Where memory is the limit, only packing gains.
bool suits_onednn(const problem::Product& product) {
  // Decoding a weight for Eigen takes as long as multiplying it by about this many rows.
  constexpr std::int64_t decoding_rows = 16;
  const std::int64_t columns = product.width * product.epilogue.acc_lanes;
  const auto is_large = [&](std::int64_t rows) {
    return static_cast<double>(rows * columns) * static_cast<double>(product.depth) > 64 * 64 * 64;
  };
  if (!is_thin(product) && is_large(product.rows)) return true;
  return columns >= slab_columns && is_large(std::max(product.rows, decoding_rows)) &&
         product.b.front().dtype != DType::float32 && choose_packing(product, onednn().native);
}

/// Into how many parts `config` asks a GPU to split K, if it names no tile, but only that, a schedule or a way to
/// gather. None of them means anything here.
std::optional<int> splits_of_hint(std::string_view config) {
  constexpr int most_splits = 256;
  constexpr std::string_view split = "split";
  constexpr std::string_view hints[] = {"",
                                        "dynamic",
                                        "static",
                                        "loadgather",
                                        "copygather",
                                        "dynamic-loadgather",
                                        "dynamic-copygather",
                                        "static-loadgather",
                                        "static-copygather"};
  int splits = 1;
  if (config.starts_with(split)) {
    config.remove_prefix(split.size());
    const auto [end, error] = std::from_chars(config.data(), config.data() + config.size(), splits);
    if (error != std::errc() || splits < 1 || splits > most_splits) return std::nullopt;
    config.remove_prefix(end - config.data());
    if (!config.empty() && (config.front() != '-' || config.size() == 1)) return std::nullopt;
    if (!config.empty()) config.remove_prefix(1);
  }
  return std::ranges::count(hints, config) != 0 ? std::optional(splits) : std::nullopt;
}

Config library_config(const problem::Product& product, std::string_view forced) {
  if (splits_of_hint(forced)) return suits_onednn(typical(product)) && has_onednn() ? onednn_config() : eigen_config();
  if (forced == eigen_name) return eigen_config();
  if (has_onednn()) {
    if (forced == onednn_name) return onednn_config();
    fail("'config' is {}, but on the CPU it must be '{}' or '{}'. Leave it out to have one chosen.",
         quoted_text(forced), eigen_name, onednn_name);
  }
  fail("'config' is {}, but on this CPU it must be '{}'. Leave it out to have it chosen. '{}' needs oneDNN: {}.",
       quoted_text(forced), eigen_name, onednn_name, onednn().detail);
}

}  // namespace

Config choose_config(const problem::Product& product, std::string_view forced) {
  if (forced == ordered_config.name) return ordered_config;
  const Config library = library_config(product, forced);
  if (!product.batch_invariant) return library;
  if (splits_of_hint(forced).value_or(1) > 1) {
    fail("'config' is {}, but with 'batch_invariant' K cannot be split. Leave one of them out.", quoted_text(forced));
  }
  // Sums of integers are exact in any order.
  return product.epilogue.acc_type == epilogue::Type::integer ? library : ordered_config;
}

Config fitted(Config config, const problem::Product& product) {
  config.packing = choose_packing(typical(product), config.native);
  return config;
}

std::vector<std::string> config_names() {
  std::vector<std::string> names{std::string(eigen_name)};
  if (has_onednn()) names.emplace_back(onednn_name);
  return names;
}

std::string eigen_detail() { return eigen_config().float32 == eigen_multiply ? "built in" : "built in, using AVX2"; }

}  // namespace gemmsmith::cpu
