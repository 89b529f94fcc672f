#include "recipes/rule.hpp"

#include <fmt/ranges.h>

#include <charconv>

#include "core/fail.hpp"
#include "core/formats.hpp"
#include "gemmsmith/quantize.hpp"

namespace gemmsmith::recipes {

TensorView Call::result(const std::string& name, DType dtype, const Sizes& sizes, Output::Kind kind,
                        bool takes_out_dtype) {
  const std::size_t index = outputs.size(), chosen = stage.out_dtypes.size() == 1 ? 0 : index;
  const bool is_asked = takes_out_dtype && chosen < stage.out_dtypes.size() && stage.out_dtypes[chosen];
  if (is_asked) dtype = stage.out_dtypes[chosen].value();
  const std::optional<TensorView> own = index < given.size() ? given[index] : std::nullopt;
  if (own && is_asked && own->dtype != dtype) {
    fail<InvalidType>("{} is {}, but 'out_dtype' asks for {}. Leave 'out_dtype' out.", name, to_string(own->dtype),
                      to_string(dtype));
  }
  const bool holds_bytes = stored_type(dtype) != dtype;
  const TensorView tensor = !own          ? builder.empty(dtype, shape_of(sizes), kind.is_column_major)
                            : holds_bytes ? work::holding(*own, dtype)
                                          : *own;
  kind.is_differentiable = kind.is_differentiable && is_differentiable(tensor.dtype);
  outputs.push_back({name, tensor, sizes, kind});
  return tensor;
}

int choice_in(Fields& fields, const std::string& name, std::initializer_list<std::string_view> words) {
  if (!fields.has(name)) return 0;
  const std::string word = fields.text(name);
  const auto* found = std::ranges::find(words, word);
  if (found == words.end())
    fail("'{}' is {}, but must be one of {}.", name, quoted_text(word), fmt::join(words.begin(), words.end(), ", "));
  return static_cast<int>(found - words.begin());
}

std::optional<double> real_in(Fields& fields, const std::string& name) {
  if (!fields.has(name)) return std::nullopt;
  const std::string text = fields.text(name);
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size())
    fail("'{}' is {}, but must be a number.", name, quoted_text(text));
  return value;
}

std::optional<Format> format_in(Fields& fields, const std::string& name) {
  return fields.has(name) ? std::optional(parse_format(fields.text(name))) : std::nullopt;
}

Activation with_gate(const Activation& activation) {
  if (activation.is_gated()) return activation;
  return [&](const Value& gate, const Value& up) { return activation.apply({gate}) * up; };
}

std::optional<Activation> activation_in(Fields& fields) {
  if (!fields.has("activation") && !fields.has("epilogue")) return std::nullopt;
  const Activation own =
      fields.has("activation") ? Activation(fields.text("activation")) : Activation::parse(fields.text("epilogue"));
  return flag_in(fields, "gated") ? with_gate(own) : own;
}

std::pair<Sizes, Output::Kind> quantized_layout(Sizes sizes, Format format, const std::optional<Block>& block,
                                                int part) {
  if (const int packing = packing_of(dtype_of(format)); part == 0 && packing > 1)
    sizes.back() = sizes.back().blocks(packing);
  if (part == 0) return {sizes, {}};
  if (!block) return {};
  if (sizes.size() < (has_groups(format) ? 1 : 2)) {
    fail("'block' is given for a result of {}, but blocks need two axes. Pass the vector as a matrix.",
         to_string(shape_of(sizes)));
  }
  for (int axis = -1; axis >= -std::min<int>(2, static_cast<int>(sizes.size())); --axis) {
    const std::int64_t length = axis == -1 ? block->columns : block->rows;
    sizes.end()[axis] = length == -1 ? Size(1) : sizes.end()[axis].blocks(length);
  }
  // A product reads the scales of blocks within a row fastest if their rows are adjacent.
  return {sizes,
          {.is_column_major = !group_of(format) && sizes.size() > 1 && block->rows == 1 && block->columns != -1}};
}

std::string to_text(const std::vector<bool>& flags) {
  std::string text;
  for (const bool flag : flags) text += flag ? '1' : '0';
  return text;
}

}  // namespace gemmsmith::recipes
