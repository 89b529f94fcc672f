#include "epilogue/text_calls.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/fail.hpp"
#include "core/formats.hpp"
#include "epilogue/gradient_vjp.hpp"
#include "epilogue/graph.hpp"

namespace gemmsmith::epilogue {
namespace {

/// A call's arguments, matched to its parameters as Python does.
class Bound {
 public:
  Bound(std::string_view function, std::vector<std::string_view> parameters, const std::vector<TextArgument>& arguments)
      : function_(function), parameters_(std::move(parameters)), arguments_(parameters_.size()) {
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      const std::string_view keyword = arguments[i].keyword;
      const std::size_t position = keyword.empty() ? i : std::ranges::find(parameters_, keyword) - parameters_.begin();
      if (position >= parameters_.size() || arguments_[position] != nullptr) {
        fail("{}({}) cannot take {} here.", function, fmt::join(parameters_, ", "),
             keyword.empty() ? fmt::format("an argument {}", i + 1) : quoted_text(keyword));
      }
      arguments_[position] = &arguments[i];
    }
  }

  bool has(std::size_t position) const { return arguments_[position] != nullptr; }
  /// `None` is as good as leaving an argument out.
  bool has_value(std::size_t position) const { return has(position) && word(position) != "None"; }
  std::string_view word(std::size_t position) const { return at(position).word; }
  const Tuple& values(std::size_t position) const { return at(position).values; }
  const Value& value(std::size_t position) const { return single(values(position)); }
  std::optional<Value> optional(std::size_t position) const {
    return has(position) ? std::optional(value(position)) : std::nullopt;
  }
  bool flag(std::size_t position) const {
    if (!has(position)) return false;
    const Operation& given = value(position).expression().operation;
    if (given.kind != Operation::Kind::constant || given.dtype != DType::boolean) {
      fail("'{}' must be True or False.", parameters_[position]);
    }
    return given.bits != 0;
  }

 private:
  const TextArgument& at(std::size_t position) const {
    if (!has(position)) fail("{} needs a value for '{}'.", function_, parameters_[position]);
    return *arguments_[position];
  }

  std::string_view function_;
  std::vector<std::string_view> parameters_;
  std::vector<const TextArgument*> arguments_;
};

Tuple apply_cast(const Bound& bound) {
  const std::string_view rounding = bound.has(2) ? bound.word(2) : "nearest";
  if (rounding != "nearest" && rounding != "stochastic") {
    fail("cast: 'rounding' is {}, but must be nearest or stochastic.", quoted_text(rounding));
  }
  return {cast(bound.value(0), parse_dtype(bound.word(1)),
               rounding == "nearest" ? Rounding::nearest : Rounding::stochastic, bound.optional(3))};
}

Tuple apply_reduction(std::string_view name, const Bound& bound) {
  ReductionOptions options{.keepdims = bound.flag(2), .initial = bound.optional(3), .per_group = bound.flag(4)};
  if (!bound.has(1) && find_reducer(name)->is_by_row) options.axis = {-1};
  if (bound.has_value(1)) {
    if (bound.values(1).empty()) fail("'axis' must be an integer, or several in brackets.");
    for (const Value& axis : bound.values(1)) options.axis.push_back(literal_integer(axis, "'axis'"));
  }
  return {reduce(name, bound.value(0), options)};
}

/// A format that is a type may go by any of that type's names.
Format format_named(std::string_view name) {
  if (name.starts_with("mx") || std::ranges::count(formats, name, &FormatInfo::name) != 0) return parse_format(name);
  const DType dtype = parse_dtype(name);
  if (!takes_any_blocks(dtype))
    fail("quantize: 'format' is {}, but must be {}. For other types, use cast.", to_string(dtype), format_names());
  return format_of(dtype);
}

Tuple apply_quantize(const Bound& bound) {
  const Format format = format_named(bound.word(1));
  QuantizeOptions options{.power_of_two = bound.flag(4), .symmetric = !bound.has(5) || bound.flag(5)};
  if (bound.has_value(2)) {
    const Tuple& sizes = bound.values(2);
    if (sizes.size() != 2) fail("'block' must be two integers in brackets, such as (1, 128).");
    options.block = Block{literal_integer(sizes[0], "'block'"), literal_integer(sizes[1], "'block'")};
  }
  if (!bound.has_value(3)) return quantize(bound.value(0), format, options);
  if (options.power_of_two || !options.symmetric) {
    fail("quantize: 'power_of_two' and 'symmetric' say how to find scales, but 'scale' is given. Leave them out.");
  }
  return {quantize(bound.value(0), format, bound.value(3), options.block)};
}

Tuple apply_vjp(const Bound& bound) {
  for (std::size_t i = 0; i < 3; ++i) {
    if (bound.values(i).empty()) fail("vjp: a string stands where a value is needed.");
  }
  return vjp_of_values(bound.values(0), bound.values(1), bound.values(2));
}

/// A call that is not one of `functions()`.
struct Form {
  std::string_view name;
  std::vector<std::string_view> parameters;
  Tuple (*apply)(const Bound&);
};

const std::vector<Form>& forms() {
  static const std::vector<Form> table = {
      {"row", {}, [](const Bound&) -> Tuple { return {row()}; }},
      {"column", {}, [](const Bound&) -> Tuple { return {column()}; }},
      {"cast", {"v", "dtype", "rounding", "seed"}, apply_cast},
      {"quantize", {"v", "format", "block", "scale", "power_of_two", "symmetric"}, apply_quantize},
      {"vjp", {"outputs", "primals", "cotangents"}, apply_vjp},
      {"halves",
       {"v"},
       [](const Bound& b) -> Tuple {
         const auto [left, right] = halves(b.value(0));
         return {left, right};
       }},
      {"pairs",
       {"v", "n"},
       [](const Bound& b) { return pairs(b.value(0), b.has(1) ? literal_integer(b.value(1), "'n'") : 2); }},
      {"parts", {"v", "n"}, [](const Bound& b) { return parts(b.value(0), literal_integer(b.value(1), "'n'")); }},
      {"heads",
       {"v", "size"},
       [](const Bound& b) -> Tuple { return {heads(b.value(0), literal_integer(b.value(1), "'size'"))}; }},
      {"join_heads", {"v"}, [](const Bound& b) -> Tuple { return {join_heads(b.value(0))}; }},
      {"join_halves", {"a", "b"}, [](const Bound& b) -> Tuple { return {join_halves(b.value(0), b.value(1))}; }},
      {"join_pairs", {"a", "b"}, [](const Bound& b) -> Tuple { return {join_pairs(b.value(0), b.value(1))}; }},
  };
  return table;
}

Value apply_function(const FunctionInfo& info, const std::vector<TextArgument>& arguments) {
  std::vector<std::string_view> names;
  names.reserve(info.parameters.size());
  for (const FunctionInfo::Parameter& parameter : info.parameters) names.push_back(parameter.name);
  const Bound bound(info.name, names, arguments);
  if (info.name == "clamp" && bound.has(1) != bound.has(2)) {
    return call(bound.has(1) ? "clamp_min" : "clamp_max", {bound.value(0), bound.value(bound.has(1) ? 1 : 2)});
  }
  std::vector<Value> values;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const std::optional<double>& fallback = info.parameters[i].default_value;
    values.push_back(!bound.has(i) && fallback ? Value(*fallback) : bound.value(i));
  }
  return call(info.name, values);
}

}  // namespace

bool takes_word(std::string_view function, std::size_t position, std::string_view keyword) {
  if (function == "quantize") return keyword.empty() ? position == 1 : keyword == "format";
  return function == "cast" &&
         (keyword.empty() ? position == 1 || position == 2 : keyword == "dtype" || keyword == "rounding");
}

Tuple apply_call(std::string_view function, const std::vector<TextArgument>& arguments) {
  const auto form = std::ranges::find(forms(), function, &Form::name);
  if (form != forms().end()) return form->apply(Bound(function, form->parameters, arguments));
  static const std::vector<std::string_view> of_reductions = {"v", "axis", "keepdims", "initial", "per_group"};
  if (find_reducer(function) != nullptr) return apply_reduction(function, Bound(function, of_reductions, arguments));
  if (const Function* found = find_function(function, static_cast<int>(arguments.size())))
    return {apply_function(found->info, arguments)};
  std::vector<std::string_view> others;
  for (const Form& other : forms()) others.push_back(other.name);
  for (const Reducer& other : reducers) others.push_back(other.name);
  refuse_function(function, others);
}

const Value& single(const Tuple& tuple) {
  if (tuple.empty()) fail("a string stands where a value is needed.");
  if (tuple.size() > 1) {
    fail("{} values stand where one is needed. Pick one with [0], or pass them all with *.", tuple.size());
  }
  return tuple.front();
}

int literal_integer(const Value& value, std::string_view what) {
  const Operation& operation = value.expression().operation;
  if (operation.kind != Operation::Kind::constant || operation.dtype != DType::int32) {
    fail("{} must be an integer, written out.", what);
  }
  return static_cast<int>(operation.bits);
}

}  // namespace gemmsmith::epilogue
