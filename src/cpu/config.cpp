#include "cpu/config.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "cpu/onednn.hpp"
#include "cpu/tiling.hpp"
#include "epilogue/cpu_functions.hpp"

namespace gemmsmith::cpu {
namespace {

constexpr std::string_view eigen_name = "cpu-eigen";
constexpr std::string_view onednn_name = "cpu-onednn";

Config eigen_config() {
#ifdef GEMMSMITH_EIGEN_AVX2
  if (epilogue::has_avx2()) return {.name = eigen_name, .float32 = eigen_multiply_avx2};
#endif
  return {.name = eigen_name, .float32 = eigen_multiply};
}

Config onednn_config() {
  return {.name = onednn_name, .float32 = onednn().float32, .bfloat16 = onednn().bfloat16, .needs_padded_b = true};
}

bool has_onednn() { return onednn().float32 != nullptr; }

/// A call of oneDNN costs microseconds before it multiplies anything, and it gains nothing where memory is the limit.
bool suits_onednn(const problem::Product& product) {
  const std::int64_t area = product.rows * product.width * product.epilogue.acc_lanes;
  return !is_thin(product) && static_cast<double>(area) * static_cast<double>(product.depth) > 64 * 64 * 64;
}

/// Whether `config` names no tile, but only a GPU's schedule or way to gather, which mean nothing here.
bool leaves_choice(std::string_view config) {
  constexpr std::string_view hints[] = {"",
                                        "dynamic",
                                        "static",
                                        "loadgather",
                                        "copygather",
                                        "dynamic-loadgather",
                                        "dynamic-copygather",
                                        "static-loadgather",
                                        "static-copygather"};
  return std::ranges::count(hints, config) != 0;
}

}  // namespace

Config choose_config(const problem::Product& product, std::string_view forced) {
  if (leaves_choice(forced)) return suits_onednn(typical(product)) && has_onednn() ? onednn_config() : eigen_config();
  if (forced == eigen_name) return eigen_config();
  if (has_onednn()) {
    if (forced == onednn_name) return onednn_config();
    fail("'config' is {}, but on the CPU it must be '{}' or '{}'. Leave it out to have one chosen.",
         quoted_text(forced), eigen_name, onednn_name);
  }
  fail("'config' is {}, but on this CPU it must be '{}'. Leave it out to have it chosen. '{}' needs oneDNN: {}.",
       quoted_text(forced), eigen_name, onednn_name, onednn().detail);
}

std::vector<std::string> config_names() {
  std::vector<std::string> names{std::string(eigen_name)};
  if (has_onednn()) names.emplace_back(onednn_name);
  return names;
}

std::string eigen_detail() { return eigen_config().float32 == eigen_multiply ? "built in" : "built in, using AVX2"; }

}  // namespace gemmsmith::cpu
