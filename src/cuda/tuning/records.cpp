#include "cuda/tuning/records.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <fstream>
#include <map>
#include <random>

#include "core/arithmetic.hpp"
#include "core/cache_files.hpp"
#include "core/environment.hpp"
#include "core/mutex.hpp"
#include "cuda/plan/common/traits.hpp"

namespace gemmsmith::cuda::tuning {
namespace {

namespace fs = std::filesystem;
using problem::Matrix;

constexpr std::string_view format_line = "gemmsmith tuning record 1\n";
constexpr std::string_view config_label = "config: ";
constexpr std::string_view default_name = "default";
constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
constexpr std::size_t largest_file = 16 << 10;

std::string describe(const Matrix& matrix) {
  const bool has_both_axes = matrix.row_stride != 0 && matrix.column_stride != 0;
  const std::string_view layout = has_both_axes            ? (matrix.is_column_major() ? "column-major" : "row-major")
                                  : matrix.row_stride != 0 ? "column"
                                  : matrix.column_stride != 0 ? "row"
                                                              : "scalar";
  const bool is_aligned = !has_both_axes || has_aligned_rows(matrix) || has_aligned_rows(matrix.transposed());
  const auto block = [](std::int64_t size, std::int64_t stride) { return stride == 0 ? 1 : size; };
  const std::string blocks = fmt::format(" in {}x{} blocks", block(matrix.blocks.rows, matrix.row_stride),
                                         block(matrix.blocks.columns, matrix.column_stride));
  return fmt::format("{} {}{}{}", to_string(matrix.dtype), layout, matrix.blocks == problem::Blocks() ? "" : blocks,
                     is_aligned ? "" : " unaligned");
}

/// A primitive's name in the keys of version 1, which has one name for both of the cheaper sigmoids.
std::string_view recorded_name(const epilogue::Primitive* primitive) {
  if (primitive == nullptr) return "";
  return primitive->name == "short_sigmoid" ? "coarse_sigmoid" : primitive->name;
}

std::string code_digest(const epilogue::Program& program) {
  std::string text = fmt::format("{} {}", program.acc_lanes, program.acc_interleaved);
  for (const epilogue::Instruction& each : program.code) {
    // The values of constants make no difference to speed.
    text +=
        fmt::format(";{} {} {} {}", static_cast<int>(each.kind), recorded_name(each.primitive), each.port, each.lane);
    for (const int operand : operands_of(each)) text += fmt::format(" {}", operand);
  }
  for (const epilogue::Store& store : program.stores) {
    text += fmt::format(";{} {}", store.port.fold == nullptr ? 0 : store.port.fold - epilogue::reducers + 1,
                        store.quantizing.has_value());
    for (const int value : store.values) text += fmt::format(" {}", value);
  }
  return digest(text);
}

/// With the latest first.
std::vector<fs::path> records_in(const fs::path& place) {
  std::vector<fs::path> files = files_in(place, ".txt");
  std::ranges::reverse(files);
  return files;
}

std::optional<std::string> read_config(const fs::path& file, const Key& key) {
  std::error_code error;
  if (!fs::is_regular_file(file, error)) return std::nullopt;
  std::string text(largest_file, '\0');
  std::ifstream stream(file, std::ios::binary);
  text.resize(stream.read(text.data(), largest_file).gcount());
  std::erase(text, '\r');
  if (text.starts_with(byte_order_mark)) text.erase(0, byte_order_mark.size());
  const std::string start = fmt::format("{}{}{}", format_line, key.text(), config_label);
  const std::size_t end = text.find('\n', start.size());
  if (!text.starts_with(start) || end == std::string::npos || end == start.size()) return std::nullopt;
  const std::string config = text.substr(start.size(), end - start.size());
  return config == default_name ? "" : config;
}

/// The configs that could not be written, by folder and key.
struct Unwritten {
  Mutex mutex;
  std::map<std::string, std::string> configs;
};

Unwritten& unwritten() {
  static auto& all = *new Unwritten;
  return all;
}

std::optional<fs::path> write_record(const fs::path& place, const std::string& text) {
  unsigned serial = 0;
  for (const fs::path& file : records_in(place)) {
    const std::string name = file.filename().string();
    unsigned number = 0;
    std::from_chars(name.data(), name.data() + name.size(), number);
    serial = std::max(serial, number);
  }
  const fs::path file = place / fmt::format("{:06}-{:08x}.txt", serial + 1, std::random_device()());
  return write_whole(file, text, place) ? std::optional(file) : std::nullopt;
}

}  // namespace

std::string Key::text() const { return fmt::format("gpu: {}\nproblem: {}\ndetails: {}\n", gpu, problem, details); }

std::int64_t bucket_of(std::int64_t rows) {
  const auto power = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(rows)));
  return rows <= 16 ? power : round_up(rows, std::max<std::int64_t>(power / 8, 16));
}

Key key_of(const problem::Product& product, const Options& options, std::string_view gpu, const Target& target) {
  // Along a ragged K, it is K that counts tokens.
  const bool has_ragged_k = product.is_ragged(problem::Groups::Axis::depth);
  Key key;
  key.gpu = fmt::format("{}, {}, {} SMs", gpu, target.name(), target.limited_to(options.max_sms).sms);
  if (!product.batch.empty())
    key.problem = fmt::format("{}={} ",
                              product.groups  ? "groups"
                              : product.picks ? "picks"
                                              : "batch",
                              product.matrices());
  key.problem += fmt::format("M<={} N={} K{}={}, {} times {}", bucket_of(product.rows), sizes_of(product).columns,
                             has_ragged_k ? "<" : "", has_ragged_k ? bucket_of(product.depth) : product.depth,
                             describe(product.a), describe(product.b.front()));
  for (const std::string& activation : product.epilogue.activations) key.problem += ", " + activation;
  key.details = fmt::format("epilogue {}", code_digest(product.epilogue));
  for (const auto& [applies, word] :
       {std::pair(options.precision == Precision::fast, "fast"),
        {options.precision == Precision::tf32 && product.a.dtype == DType::float32, "tf32"},
        {product.gather.has_value(), "gathered"},
        {product.rest.has_value(), "joined along K"},
        {product.a_positions.has_value(), "sparse a"},
        {!product.b_positions.empty(), "sparse b"}}) {
    if (applies) key.details += fmt::format(", {}", word);
  }
  if (product.a_scales) key.details += ", scales of a " + describe(*product.a_scales);
  for (const Matrix& scales : product.b_scales) key.details += ", scales of b " + describe(scales);
  for (const Matrix& zero_points : product.b_zero_points) key.details += ", zero points of b " + describe(zero_points);
  for (const Matrix& input : product.inputs) key.details += ", input " + describe(input);
  for (const Matrix& output : product.outputs) key.details += ", output " + describe(output);
  return key;
}

Records Records::standard() {
  if (const auto chosen = environment("GEMMSMITH_TUNING_DIR")) return Records(*chosen);
  const std::optional<fs::path> root = cache_root();
  return Records(root ? *root / "tuning" : fs::path());
}

std::vector<std::string> Records::find(const Key& key) const {
  const fs::path place = folder_ / digest(key.text());
  std::vector<std::string> configs;
  {
    const std::lock_guard lock(unwritten().mutex);
    const auto found = unwritten().configs.find(place.string());
    if (found != unwritten().configs.end()) configs.push_back(found->second);
  }
  if (folder_.empty()) return configs;
  for (const fs::path& file : records_in(place)) {
    if (std::optional<std::string> config = read_config(file, key)) configs.push_back(std::move(*config));
  }
  return configs;
}

std::optional<fs::path> Records::store(const Key& key, const Record& record) const {
  const fs::path place = folder_ / digest(key.text());
  const std::string text = fmt::format("{}{}{}{}\nmicroseconds: {:.2f}\ndefault microseconds: {:.2f}\n", format_line,
                                       key.text(), config_label, record.config.empty() ? default_name : record.config,
                                       record.seconds * 1e6, record.default_seconds * 1e6);
  std::optional<fs::path> file = folder_.empty() ? std::nullopt : write_record(place, text);
  const std::lock_guard lock(unwritten().mutex);
  unwritten().configs.erase(place.string());
  if (!file) unwritten().configs.emplace(place.string(), record.config);
  return file;
}

}  // namespace gemmsmith::cuda::tuning
