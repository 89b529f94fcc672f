#include "work/arguments.hpp"

#include <algorithm>
#include <charconv>

#include "core/fail.hpp"
#include "core/views.hpp"
#include "gemmsmith/quantize.hpp"
#include "work/parts.hpp"

namespace gemmsmith {
namespace work {
namespace {

/// Takes what comes before the next `separator` from `text`.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view first = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(first.size() + 1, text.size()));
  return first;
}

class FormReader {
 public:
  FormReader(std::string_view forms, std::span<const Leaf> leaves, const Tensors& gradients,
             std::span<std::string> names)
      : all_(forms), forms_(forms), leaves_(leaves), gradients_(gradients), names_(names) {}

  bool is_done() const { return next_ == leaves_.size(); }

  Argument argument(const std::string& name) {
    std::string_view form = take_until(forms_, ',');
    const std::string_view kind = take_until(form, ':');
    if (kind == "group") {
      Argument grouped = part(name, take_until(forms_, ','));
      grouped.is_per_group = true;
      return grouped;
    }
    if (kind != "concat") return part(name, {kind.data(), form.data() + form.size()});
    const std::int64_t axis = number(form);
    const std::int64_t count = form.empty() ? 2 : number(form);
    if (count < 1) refuse();
    Argument first = part(name + ".parts[0]", take_until(forms_, ','));
    std::vector<Operand> parts = {first.operand()};
    for (std::int64_t i = 1; i < count; ++i) {
      const Argument next = part(fmt::format("{}.parts[{}]", name, i), take_until(forms_, ','));
      const int rank = std::min(first.operand().values().shape.size(), next.operand().values().shape.size());
      if (axis < -rank || axis >= rank)
        fail("'{}' is a concat along axis {}, which its parts do not both have.", name, axis);
      const std::int64_t joint = axis < 0 ? axis : axis - std::ssize(first.sizes);
      if ((joint == -1 || joint == -2) && rank >= 2) {
        if (i == 1) first.part_sizes = {first.sizes.end()[joint]};
        first.sizes.end()[joint] = first.sizes.end()[joint] + first.part_sizes.emplace_back(next.sizes.end()[joint]);
      }
      parts.push_back(next.operand());
      first.gradients.push_back(next.gradient());
    }
    first.value = joined(parts, static_cast<int>(axis));
    first.name = '\'' + name + '\'';
    return first;
  }

 private:
  std::int64_t number(std::string_view& form) const {
    const std::string_view digits = take_until(form, ':');
    std::int64_t value = 0;
    if (std::from_chars(digits.data(), digits.data() + digits.size(), value).ec != std::errc()) refuse();
    return value;
  }

  std::optional<Block> block(std::string_view& form) const {
    const Block sizes{number(form), number(form)};
    return sizes == Block{0, 0} ? std::nullopt : std::optional(sizes);
  }

  [[noreturn]] void refuse() const {
    fail("the forms {} do not describe the {} leaves. Write them as docs/recipes.md says.", quoted_text(all_),
         leaves_.size());
  }

  Argument leaf(const std::string& name) {
    if (is_done()) refuse();
    const int position = static_cast<int>(next_++);
    Argument argument{names_[position] = '\'' + name + '\''};
    const Leaf& leaf = leaves_[position];
    if (!leaf || leaf->tensor() == nullptr) return {.name = argument.name, .number = leaf};
    argument.value = *leaf->tensor();
    argument.is_per_group = leaf->is_per_group();
    for (int axis = 0; const std::int64_t size : leaf->tensor()->shape)
      argument.sizes.emplace_back(size, Extent::Axis{position, axis++});
    if (!gradients_.empty()) argument.gradients = {gradients_[position]};
    return argument;
  }

  /// One of the tensors of a quantized or sparse operand.
  Argument frozen(const std::string& name) {
    Argument argument = leaf(name);
    if (!argument.is_wanted()) return argument;
    fail("the gradient of {} is wanted, but quantized and sparse operands get none. Freeze it.", argument.name);
  }

  Argument part(const std::string& name, std::string_view form) {
    const std::string_view kind = take_until(form, ':');
    Argument argument = kind == "quantized" ? quantized(name, form)
                        : kind == "sparse"  ? sparse(name, form)
                                            : leaf(name);
    argument.name = '\'' + name + '\'';
    if (!kind.empty() && kind != "t" && kind != "quantized" && kind != "sparse") refuse();
    if (!argument.value || !is_plain(*argument.value) || argument.value->values().dtype != DType::uint8)
      return argument;
    fail<InvalidType>("{} is uint8, which only holds the parts of a gs.Quantized. Make one, or convert it.",
                      argument.name);
  }

  Argument quantized(const std::string& name, std::string_view form) {
    Argument argument = frozen(name + ".values");
    Quantized tensor{argument.tensor(), frozen(name + ".scales").tensor(), block(form),
                     frozen(name + ".zero_point").optional_tensor()};
    if (const std::string_view own = take_until(form, ':'); !own.empty()) {
      const FormatInfo& format = info_of(parse_format(own));
      tensor.values = holding(tensor.values, format.values);
      tensor.scales = holding(tensor.scales, format.scales);
    }
    while (!form.empty()) {
      const std::string_view mark = take_until(form, ':');
      if (mark == "global" && !tensor.global_scale) {
        tensor.global_scale = frozen(name + ".global_scale").tensor();
      } else if (mark == "fragments") {
        tensor.fragment_order = true;
      } else {
        refuse();
      }
    }
    const Dims real = tensor.shape();
    for (int axis = 0; axis < real.size(); ++axis) {
      if (real[axis] != tensor.values.shape[axis])
        argument.sizes[axis] = argument.sizes[axis] * packing_of(tensor.values.dtype);
    }
    argument.value = tensor;
    return argument;
  }

  Argument sparse(const std::string& name, std::string_view form) {
    const std::int64_t depth = number(form), is_transposed = number(form);
    Argument argument = frozen(name);
    const TensorView& lines = argument.tensor();
    if (lines.shape.size() < 2 || depth < 0 || depth / 2 > lines.shape[-1]) {
      fail("'{}' holds values of {}, but each line needs {}. Make it with sparse24.", name, to_string(lines.shape),
           depth / 2);
    }
    argument.value = Sparse24{sliced(lines, -1, 0, depth / 2).transposed(), frozen(name + ".positions").tensor(),
                              frozen(name + ".scales").optional_tensor(), block(form)};
    argument.sizes.back() = std::exchange(argument.sizes.end()[-2], depth);
    return is_transposed != 0 ? argument.transposed() : argument;
  }

  std::string_view all_, forms_;
  std::span<const Leaf> leaves_;
  const Tensors& gradients_;
  std::span<std::string> names_;
  std::size_t next_ = 0;
};

[[noreturn]] void refuse_kind(const Argument& argument, std::string_view wanted) {
  const Operand* operand = argument.value ? &*argument.value : nullptr;
  fail<InvalidType>("{} is {}, but must be {}.", argument.name,
                    argument.is_per_group                ? "per_group"
                    : argument.number                    ? "a number"
                    : operand == nullptr                 ? "None"
                    : operand->continuation() != nullptr ? "a concat"
                    : operand->sparse() != nullptr       ? "a Sparse24"
                                                         : "a Quantized",
                    wanted);
}

}  // namespace

bool Argument::is_wanted() const {
  return std::ranges::any_of(gradients, [](const auto& gradient) { return gradient.has_value(); });
}

const Operand& Argument::operand() const {
  if (!value || is_per_group) refuse_kind(*this, "a tensor");
  return *value;
}

const TensorView& Argument::tensor() const {
  if (!is_plain(operand())) refuse_kind(*this, "a tensor");
  return operand().values();
}

Input Argument::input() const {
  if (number && !is_per_group) return *number;
  if (!value || !is_plain(*value)) refuse_kind(*this, "a tensor or a real number");
  return is_per_group ? per_group(value->values()) : Input(value->values());
}

Argument Argument::transposed() const {
  Argument result = *this;
  result.value = work::transposed(operand());
  std::swap(result.sizes.back(), result.sizes.end()[-2]);
  for (std::optional<TensorView>& gradient : result.gradients) {
    if (gradient) gradient = gradient->transposed();
  }
  return result;
}

Argument Argument::part(int index) const {
  Argument own{name, parts_of(operand()) [index], {}, false, sizes, {gradients[index]}};
  own.sizes.end()[joint_of(operand())] = part_sizes[index];
  return own;
}

std::vector<Argument> arguments_of(std::string_view forms, std::span<const Leaf> leaves, const Tensors& gradients,
                                   const std::vector<Recipe::Parameter>& parameters, std::span<std::string> names) {
  FormReader reader(forms, leaves, gradients, names);
  std::vector<Argument> arguments;
  arguments.reserve(parameters.size());
  for (const Recipe::Parameter& parameter : parameters)
    arguments.push_back(reader.is_done() ? Argument{'\'' + parameter.name + '\''} : reader.argument(parameter.name));
  if (!reader.is_done()) fail<InvalidType>("got more arguments than the {} that it takes.", parameters.size());
  return arguments;
}

TensorView holding(TensorView tensor, DType held) {
  if (tensor.dtype == DType::uint8 && size_of(held) == 1) tensor.dtype = held;
  return tensor;
}

}  // namespace work

Bundle::Bundle(std::initializer_list<Bundle> arguments) {
  for (const Bundle& argument : arguments) {
    forms += argument.forms;
    leaves.insert(leaves.end(), argument.leaves.begin(), argument.leaves.end());
  }
}

void Bundle::add(const Operand& operand) {
  const std::vector<Operand> parts = work::parts_of(operand);
  if (const Operand::Continuation* rest = operand.continuation())
    forms += fmt::format("concat:{}{},", rest->axis, parts.size() == 2 ? "" : fmt::format(":{}", parts.size()));
  for (const Operand& part : parts) {
    if (const Sparse24* given = part.sparse()) {
      const Sparse24 weight = given->is_transposed ? given->transposed() : *given;
      const Block block = weight.block.value_or(Block{0, 0});
      leaves.insert(leaves.end(), {weight.values.transposed(), weight.positions, weight.scales});
      forms +=
          fmt::format("sparse:{}:{:d}:{}:{},", weight.shape()[-2], given->is_transposed, block.rows, block.columns);
    } else if (const Quantized* tensor = part.quantized()) {
      const Block block = tensor->block.value_or(Block{0, 0});
      leaves.insert(leaves.end(), {tensor->values, tensor->scales, tensor->zero_point});
      if (tensor->global_scale) leaves.emplace_back(*tensor->global_scale);
      const std::string marks =
          fmt::format("{}{}", tensor->global_scale ? ":global" : "", tensor->fragment_order ? ":fragments" : "");
      forms += fmt::format("quantized:{}:{}{}{},", block.rows, block.columns, marks.empty() ? "" : ":", marks);
    } else {
      leaves.emplace_back(part.values());
      forms += "t,";
    }
  }
}

}  // namespace gemmsmith
