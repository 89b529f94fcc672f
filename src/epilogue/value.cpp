// Builds expressions.

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "core/fail.hpp"
#include "epilogue/graph.hpp"
#include "epilogue/primitives.hpp"

namespace gemmsmith {

using epilogue::Expression;
using epilogue::make_value;
using epilogue::Operation;
using epilogue::Split;
using Kind = Operation::Kind;

float epilogue::real_value(const Operation& constant) {
  if (constant.dtype == DType::float32) return std::bit_cast<float>(static_cast<std::uint32_t>(constant.bits));
  if (constant.is_unsigned) return static_cast<float>(constant.bits);
  return static_cast<float>(static_cast<std::int64_t>(constant.bits));
}

Value epilogue::make_value(Operation operation, std::vector<Value> operands) {
  int depth = 0;
  for (const Value& operand : operands) depth = std::max(depth, operand.expression().depth);
  // This bounds every recursion over expressions. The margin is for composed functions, as they are expanded.
  if (depth > 2 * epilogue::max_nodes) {
    fail("an epilogue may have at most {} nodes, and this one has more. Split it in two.", epilogue::max_nodes);
  }
  return Value(std::make_shared<const Expression>(Expression{std::move(operation), std::move(operands), depth + 1}));
}

namespace {

Operation constant(DType dtype, double number, std::uint64_t bits) {
  if (dtype == DType::float32) {
    const float real = std::isnan(number) ? std::numeric_limits<float>::quiet_NaN() : static_cast<float>(number);
    if (std::isfinite(number) && number != 0 && (std::isinf(real) || real == 0)) {
      fail(
          "the constant {} does not fit float32, in which epilogues compute, and would become {}. Rescale the formula, "
          "or write {}.",
          number, real, real);
    }
    return {.kind = Kind::constant, .bits = std::bit_cast<std::uint32_t>(real)};
  }
  const bool is_narrow = dtype == DType::int64 && std::abs(number) <= INT32_MAX;
  return {.kind = Kind::constant,
          .dtype = is_narrow ? DType::int32 : dtype,
          .bits = bits,
          .is_unsigned = number > 0 && static_cast<std::int64_t>(bits) < 0};
}

Value negated(const Operation& number) {
  constexpr std::uint64_t sign_bit = std::uint64_t{1} << 63;
  if (number.dtype == DType::float32 || (number.is_unsigned && number.bits != sign_bit))
    return -epilogue::real_value(number);
  if (number.bits == sign_bit && !number.is_unsigned) return sign_bit;
  return static_cast<std::int64_t>(0 - number.bits);
}

bool is_identifier(std::string_view name) {
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  const auto is_word = [&](char c) { return is_digit(c) || c == '_' || ((c | 32) >= 'a' && (c | 32) <= 'z'); };
  return !name.empty() && !is_digit(name.front()) && std::ranges::all_of(name, is_word);
}

Value part_of(const Value& value, Split split, int parts, int part) {
  return make_value({.kind = Kind::split, .split = split, .parts = parts, .part = part}, {value});
}

}  // namespace

Value::Value(DType dtype, double number, std::uint64_t bits) : Value(make_value(constant(dtype, number, bits))) {}

Value acc() { return make_value({.kind = Kind::acc}); }
Value row() { return make_value({.kind = Kind::row}); }
Value column() { return make_value({.kind = Kind::column}); }

Value input(std::string_view name) {
  if (!is_identifier(name) || name.size() > epilogue::max_name_length || epilogue::is_reserved(name)) {
    fail(
        "input: {} cannot name an input. Use up to {} ASCII letters, digits and underscores that do not start with a "
        "digit and are not a word of the text form, such as 'acc'.",
        quoted_text(name), epilogue::max_name_length);
  }
  return make_value({.kind = Kind::input, .input_name = std::string(name)});
}

Value call(std::string_view function, std::vector<Value> arguments) {
  const auto given = static_cast<int>(arguments.size());
  const epilogue::Function& found = epilogue::require_function(function, given);
  if (given > found.arity()) fail("{} takes {} argument(s), but got {}.", function, found.arity(), given);
  for (const FunctionInfo::Parameter& parameter : std::span(found.info.parameters).subspan(given)) {
    if (!parameter.default_value) fail("{} needs a value for '{}'.", function, parameter.name);
    arguments.emplace_back(*parameter.default_value);
  }
  // Text has no negative literals, so they are folded here for it to read back as the same graph.
  const Operation& first = arguments.front().expression().operation;
  if (function == "-" && given == 1 && first.kind == Kind::constant) return negated(first);
  return make_value({.kind = Kind::function, .function = &found}, std::move(arguments));
}

Value cast(const Value& value, DType dtype) {
  if (epilogue::is_only_storage(dtype)) {
    fail<InvalidType>("cast: 'dtype' is {}, but only the parts of an MX tensor may be. Use another type, or quantize.",
                      to_string(dtype));
  }
  if (size_of(dtype) > 4) {
    fail<InvalidType>("cast: 'dtype' is {}, but epilogues compute in 32 bits. Use float32 or int32.", to_string(dtype));
  }
  return make_value({.kind = Kind::cast, .dtype = dtype}, {value});
}

Value cast(const Value& value, DType dtype, Rounding rounding, const std::optional<Value>& seed) {
  if (rounding == Rounding::nearest) {
    if (seed) fail("cast: there is a 'seed', but the rounding is to nearest. Ask for stochastic rounding, or drop it.");
    return cast(value, dtype);
  }
  if (!epilogue::is_narrow_float(dtype)) {
    fail<InvalidType>("cast: 'dtype' is {}, but stochastic rounding is to bfloat16 or float16, or to an fp8 type.",
                      to_string(dtype));
  }
  if (!seed) fail("cast: stochastic rounding needs a 'seed'. Pass an integer, or an input that holds one.");
  const Operation& source = seed->expression().operation;
  if (source.kind != Kind::input && (source.kind != Kind::constant || source.dtype == DType::float32)) {
    fail<InvalidType>(
        "cast: 'seed' is a float or a computed value, but must be an integer, or an input that holds one.");
  }
  return make_value({.kind = Kind::cast, .dtype = dtype}, {value, *seed});
}

Value reduce(std::string_view name, const Value& value, const ReductionOptions& options) {
  const epilogue::Reducer* reducer = epilogue::find_reducer(name);
  if (reducer == nullptr) fail("reduce: {} is not the name of a reduction.", quoted_text(name));
  if (reducer->gives_index && (options.axis.size() != 1 || options.initial || options.per_group))
    fail("{}: it takes one 'axis', and neither 'initial' nor 'per_group'.", name);
  std::vector<Value> operands = {value};
  if (options.initial) {
    const Kind kind = operands.emplace_back(*options.initial).expression().operation.kind;
    if (kind != Kind::input && kind != Kind::constant) {
      fail("{}: 'initial' is a computed value, but must be a number or an input. Compute it before the call.", name);
    }
  }
  if (options.axis.size() > Dims::max_rank) fail("{}: 'axis' names more axes than a tensor may have.", name);
  return make_value({.kind = Kind::reduce,
                     .reducer = reducer,
                     .axes = options.axis,
                     .keepdims = options.keepdims,
                     .per_group = options.per_group},
                    std::move(operands));
}

Value sum(const Value& value, const ReductionOptions& options) { return reduce("sum", value, options); }

Value amax(const Value& value, const ReductionOptions& options) { return reduce("amax", value, options); }

Value absmax(const Value& value, const ReductionOptions& options) { return reduce("absmax", value, options); }

Value logsumexp(const Value& value, const ReductionOptions& options) { return reduce("logsumexp", value, options); }

Value argmax(const Value& value, int axis, bool keepdims) {
  return reduce("argmax", value, {.axis = {axis}, .keepdims = keepdims});
}

std::vector<Value> parts(const Value& product, int n) {
  if (product.expression().operation.kind != Kind::acc)
    fail("parts: it takes 'acc' itself, but got a value computed from it or an input. Apply the rest to each part.");
  if (n < 2 || n > epilogue::max_outputs) fail("parts: 'n' is {}, but must be from 2 to {}.", n, epilogue::max_outputs);
  std::vector<Value> each(n, product);
  for (int part = 0; part < n; ++part)
    each[part] = make_value({.kind = Kind::part, .parts = n, .part = part}, {product});
  return each;
}

Value heads(const Value& value, int size) {
  if (size < 1) fail("heads: 'size' is {}, but a head has at least one column.", size);
  return make_value({.kind = Kind::heads, .parts = size}, {value});
}

Value join_heads(const Value& value) { return make_value({.kind = Kind::join_heads}, {value}); }

std::pair<Value, Value> halves(const Value& value) {
  return {part_of(value, Split::halves, 2, 0), part_of(value, Split::halves, 2, 1)};
}

std::vector<Value> pairs(const Value& value, int n) {
  if (n != 2 && n != 4) fail("pairs: 'n' is {}, but it must be 2 or 4.", n);
  std::vector<Value> parts;
  parts.reserve(n);
  for (int part = 0; part < n; ++part) parts.push_back(part_of(value, Split::pairs, n, part));
  return parts;
}

Value join_halves(const Value& a, const Value& b) {
  return make_value({.kind = Kind::join, .split = Split::halves}, {a, b});
}
Value join_pairs(const Value& a, const Value& b) {
  return make_value({.kind = Kind::join, .split = Split::pairs}, {a, b});
}

}  // namespace gemmsmith
