#include "problem/problem_list.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <system_error>
#include <unordered_set>

#include "core/environment.hpp"
#include "core/fail.hpp"
#include "core/mutex.hpp"
#include "problem/reuse.hpp"
#include "problem/signature.hpp"

namespace gemmsmith::problem {
namespace {

constexpr std::string_view format_line = "gemmsmith problems 1";
constexpr std::string_view unaligned = ":unaligned";

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  for (std::size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size()))
    text.replace(at, from.size(), to);
  return text;
}

/// Takes `[1,2]` from the start of `rest`.
std::optional<Dims> take_dims(std::string_view& rest) {
  const std::size_t end = rest.find(']');
  if (!rest.starts_with('[') || end == std::string_view::npos) return std::nullopt;
  Dims dims;
  for (const char *next = &rest[1], *last = &rest[end]; next < last; ++next) {
    std::int64_t value = 0;
    const auto [stop, error] = std::from_chars(next, last, value);
    if (error != std::errc() || (stop != last && *stop != ',') || dims.size() == Dims::max_rank) return std::nullopt;
    dims.push_back(value);
    next = stop;
  }
  rest.remove_prefix(end + 1);
  return dims;
}

const std::optional<std::string>& record_path() {
  // The process may change its folder later.
  static const auto& path = *new std::optional([]() -> std::optional<std::string> {
    const std::optional<std::string> given = environment("GEMMSMITH_RECORD");
    if (!given) return std::nullopt;
    return std::filesystem::absolute(*given).string();
  }());
  return path;
}

/// The lines that the file has already.
std::unordered_set<std::string> read_lines(const std::string& path) {
  std::unordered_set<std::string> lines;
  std::error_code error;
  if (!std::filesystem::is_regular_file(path, error)) return lines;
  std::ifstream file(path, std::ios::binary);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
    line.erase(line.find_last_not_of(" \t\r") + 1);
    if (line.empty() || line.starts_with('#')) continue;
    if (lines.empty() && line != format_line) {
      fail<Error>("GEMMSMITH_RECORD is {}, which does not start with '{}' in UTF-8. Name such a list, or a new file.",
                  path, format_line);
    }
    lines.insert(line);
  }
  return lines;
}

/// In one write, so that the lines of several processes stay whole.
void append(const std::string& path, const std::string& text) {
  std::FILE* file = std::fopen(path.c_str(), "abe");
  bool is_written = file != nullptr && std::setvbuf(file, nullptr, _IONBF, 0) == 0 &&
                    std::fwrite(text.data(), 1, text.size(), file) == text.size();
  if (file != nullptr) is_written = std::fclose(file) == 0 && is_written;
  if (is_written) return;
  fail<Error>("GEMMSMITH_RECORD is {}, which cannot be written: {}. Name another file, or unset it.", path,
              std::generic_category().message(errno));
}

}  // namespace

Entry::Entry(const Epilogue& epilogue, const Arguments& arguments, const Options& options,
             const std::optional<TensorView>& picks)
    : line_("product") {
  add_part("a", arguments.a.values(), arguments.a.quantized(), arguments.a.sparse());
  if (const Operand::Continuation* rest = arguments.a.continuation())
    add("a2", rest->values).add("a2.axis", rest->axis);
  add_part("b", arguments.b.values(), arguments.b.quantized(), arguments.b.sparse());
  if (const Operand::Continuation* rest = arguments.b.continuation()) {
    add_part("b2", rest->values, rest->quantized.get(), rest->sparse.get());
    add("b2.axis", rest->axis);
  }
  for (std::size_t i = 0; i < arguments.inputs.size(); ++i) {
    const Input& input = arguments.inputs[i];
    const std::string name = fmt::format("in{}", i);
    if (input.tensor() != nullptr) {
      add(name, *input.tensor());
    } else {
      add(name, input.real() != nullptr ? "real" : is_int32(input) ? "integer" : "long");
    }
    if (input.is_per_group()) add(name + ".per_group", 1);
  }
  for (std::size_t i = 0; i < arguments.outputs.size(); ++i) add(fmt::format("out{}", i), arguments.outputs[i]);
  add("offsets", arguments.offsets).add("k_offsets", arguments.k_offsets).add("gather", arguments.gather);
  if (arguments.k_offsets_in_blocks) add("k_offsets_in_blocks", 1);
  add("picks", picks);
  if (options.precision == Precision::fast) add("fast", 1);
  if (options.precision == Precision::tf32) add("tf32", 1);
  if (options.batch_invariant) add("batch_invariant", 1);
  if (options.zero_unused_rows.any()) add("zero_unused_rows", static_cast<int>(options.zero_unused_rows.to_ulong()));
  add("max_sms", options.max_sms);
  // The CPU's configs mean nothing to a GPU.
  if (!options.config.empty() && arguments.a.values().device.kind == Device::Kind::cuda) add("config", options.config);
  add("epilogue", replaced(epilogue.text(), "\n", "\\n"));
}

Entry& Entry::add(std::string_view name, std::string_view value) {
  line_ += fmt::format(" {}={}", name, value);
  return *this;
}

Entry& Entry::add(std::string_view name, const TensorView& tensor) {
  add(name, fmt::format("{}[{}]", to_string(tensor.dtype), fmt::join(tensor.shape, ",")));
  if (tensor.strides != TensorView(nullptr, tensor.dtype, tensor.shape).strides)
    line_ += fmt::format(":[{}]", fmt::join(tensor.strides, ","));
  if (std::bit_cast<std::uintptr_t>(tensor.data) % 16 != 0) line_ += unaligned;
  return *this;
}

Entry& Entry::add(std::string_view name, const Block& block) {
  return add(name, fmt::format("[{},{}]", block.rows, block.columns));
}

Entry& Entry::add(std::string_view name, const Quantized& tensor) {
  const std::string prefix = std::string(name) + ".";
  add(name, tensor.values).add(prefix + "scales", tensor.scales);
  add(prefix + "block", tensor.block).add(prefix + "zero_point", tensor.zero_point);
  add(prefix + "global_scale", tensor.global_scale);
  return tensor.fragment_order ? add(prefix + "fragment_order", 1) : *this;
}

void Entry::add_part(const std::string& name, const TensorView& values, const Quantized* quantized,
                     const Sparse24* sparse) {
  if (sparse != nullptr) {
    add(name, sparse->values).add(name + ".positions", sparse->positions);
    add(name + ".scales", sparse->scales).add(name + ".block", sparse->block);
    if (sparse->is_transposed) add(name + ".transposed", 1);
  } else if (quantized != nullptr) {
    add(name, *quantized);
  } else {
    add(name, values);
  }
}

Fields::Fields(std::string_view line) {
  while (line.find_first_not_of(" \t") != std::string_view::npos) {
    line.remove_prefix(line.find_first_not_of(" \t"));
    if (line.starts_with('#')) break;
    const bool is_last = line.starts_with("epilogue=") || line.starts_with("of=");
    const std::string_view word = is_last ? line : line.substr(0, line.find_first_of(" \t"));
    line.remove_prefix(word.size());
    const std::size_t equals = word.find('=');
    if (call_.empty()) {
      call_ = word;
    } else if (equals == std::string_view::npos) {
      fail("{} is no field. Write NAME=VALUE, with no space in it.", quoted_text(word));
    } else if (!values_.emplace(word.substr(0, equals), word.substr(equals + 1)).second) {
      fail("the field {} is there twice. Remove one.", quoted_text(word.substr(0, equals)));
    }
  }
}

std::string Fields::text(const std::string& name) {
  auto field = values_.extract(name);
  if (field.empty()) fail("the field '{}' is missing. Add it.", name);
  return std::move(field.mapped());
}

std::optional<int> Fields::number(const std::string& name, int least, int most) {
  if (!has(name)) return std::nullopt;
  const std::string digits = text(name);
  int value = 0;
  const auto [stop, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error != std::errc() || stop != digits.data() + digits.size() || value < least || value > most)
    fail("'{}' is {}, but must be an integer from {} to {}.", name,
         stop == digits.data() + digits.size() && error == std::errc() ? digits : quoted_text(digits), least, most);
  return value;
}

TensorView Fields::tensor(const std::string& name) {
  const std::string whole = text(name);
  const std::size_t bracket = std::min(whole.find('['), whole.size());
  std::string_view rest = std::string_view(whole).substr(bracket);
  const std::optional<Dims> shape = take_dims(rest);
  const bool has_strides = rest.starts_with(":[");
  if (has_strides) rest.remove_prefix(1);
  const std::optional<Dims> strides = has_strides ? take_dims(rest) : shape;
  if (!shape || !strides || strides->size() != shape->size() || !(rest.empty() || rest == unaligned)) {
    fail("'{}' is {}, but must be a type, a shape and perhaps strides, such as bfloat16[64,256]:[1,64].", name,
         quoted_text(whole));
  }
  double elements = 1;
  double reach = 0;
  for (int axis = 0; axis < shape->size(); ++axis) {
    const auto size = static_cast<double>(std::max<std::int64_t>((*shape)[axis], 1));
    elements *= size;
    reach += size * std::abs(static_cast<double>((*strides)[axis])) * (has_strides ? 1 : 0);
  }
  if (std::ranges::any_of(*shape, [](std::int64_t size) { return size < 0; }) || std::max(elements, reach) >= 0x1p59)
    fail("'{}' is {}, but sizes cannot be negative, nor span 2^59 elements.", name, quoted_text(whole));
  const DType dtype = parse_dtype(whole.substr(0, bracket));
  const auto* data = std::bit_cast<const void*>(static_cast<std::uintptr_t>(rest.empty() ? 0 : size_of(dtype)));
  return has_strides ? TensorView(data, dtype, *shape, *strides, Device::cuda())
                     : TensorView(data, dtype, *shape, Device::cuda());
}

std::optional<TensorView> Fields::optional_tensor(const std::string& name) {
  return has(name) ? std::optional(tensor(name)) : std::nullopt;
}

std::optional<Block> Fields::block(const std::string& name) {
  if (!has(name)) return std::nullopt;
  const std::string whole = text(name);
  std::string_view rest = whole;
  const std::optional<Dims> sizes = take_dims(rest);
  if (!sizes || sizes->size() != 2 || !rest.empty())
    fail("'{}' is {}, but must be two sizes, such as [1,128].", name, quoted_text(whole));
  return Block{(*sizes)[0], (*sizes)[1]};
}

Quantized Fields::quantized(const std::string& name) {
  return {tensor(name),
          tensor(name + ".scales"),
          block(name + ".block"),
          optional_tensor(name + ".zero_point"),
          optional_tensor(name + ".global_scale"),
          number(name + ".fragment_order", 0, 1) == 1};
}

Sparse24 Fields::sparse(const std::string& name) {
  return {tensor(name), tensor(name + ".positions"), optional_tensor(name + ".scales"), block(name + ".block"),
          number(name + ".transposed", 0, 1) == 1};
}

Operand Fields::operand(const std::string& name) {
  const auto read = [&](auto part) {
    const auto first = (this->*part)(name);
    if (!has(name + "2")) return Operand(first);
    return concat(first, (this->*part)(name + "2"),
                  number(name + "2.axis", -Dims::max_rank, Dims::max_rank).value_or(-1));
  };
  if (has(name + ".positions")) return read(&Fields::sparse);
  return has(name + ".scales") ? read(&Fields::quantized) : read(&Fields::tensor);
}

Input Fields::input(const std::string& name) {
  const std::string kind = values_.at(name);
  if (kind != "real" && kind != "integer" && kind != "long")
    return number(name + ".per_group", 0, 1) == 1 ? per_group(tensor(name)) : Input(tensor(name));
  values_.erase(name);
  return kind == "real" ? Input(1.0) : Input(std::int64_t{1} << (kind == "long" ? 32 : 0));
}

Problem Fields::problem() {
  Arguments arguments{operand("a"), operand("b")};
  for (int i = 0; has(fmt::format("in{}", i)); ++i) arguments.inputs.push_back(input(fmt::format("in{}", i)));
  for (int i = 0; has(fmt::format("out{}", i)); ++i) arguments.outputs.push_back(tensor(fmt::format("out{}", i)));
  arguments.offsets = optional_tensor("offsets");
  arguments.k_offsets = optional_tensor("k_offsets");
  arguments.gather = optional_tensor("gather");
  arguments.k_offsets_in_blocks = number("k_offsets_in_blocks", 0, 1) == 1;
  const Precision least = number("tf32", 0, 1) == 1 ? Precision::tf32 : Precision::standard;
  const Options options{.precision = number("fast", 0, 1) == 1 ? Precision::fast : least,
                        .max_sms = number("max_sms", 1, INT32_MAX),
                        .config = has("config") ? text("config") : "",
                        .zero_unused_rows = static_cast<unsigned>(number("zero_unused_rows", 0, 255).value_or(0)),
                        .batch_invariant = number("batch_invariant", 0, 1) == 1};
  const Epilogue epilogue = Epilogue::parse(replaced(text("epilogue"), "\\n", "\n"), "product");
  const std::optional<TensorView> picks = optional_tensor("picks");
  finish();
  return of_step(epilogue, arguments, options, picks);
}

void Fields::finish() const {
  if (!values_.empty()) fail("'{}' has no field {}. Remove it.", call_, quoted_text(values_.begin()->first));
}

bool is_recording() { return record_path().has_value(); }

void record(const std::string& line) {
  static Mutex mutex;
  static auto& known = *new std::unordered_set<std::string>;
  const std::string path = record_path().value_or("");
  const std::lock_guard lock(mutex);
  if (known.empty()) {
    std::unordered_set<std::string> lines = read_lines(path);
    // An editor may have left the last line without its end.
    if (!lines.empty() && std::ifstream(path, std::ios::binary).seekg(-1, std::ios::end).get() != '\n')
      append(path, "\n");
    if (lines.empty()) append(path, *lines.emplace(format_line).first + "\n");
    known = std::move(lines);
  }
  if (known.contains(line)) return;
  append(path, line + "\n");
  known.insert(line);
}

}  // namespace gemmsmith::problem
