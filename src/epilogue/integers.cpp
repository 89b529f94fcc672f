#include "epilogue/integers.hpp"

#include <algorithm>
#include <vector>

namespace gemmsmith::epilogue {
namespace {

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) != 0;
}

/// Whether the result may need more bits than the operands.
bool grows(std::string_view name) { return is_among(name, {"+", "-", "*", "//", "abs"}); }

}  // namespace

Lowered WideBuilder::literal(std::int64_t value) {
  const int low = builder_.integer(static_cast<std::int32_t>(value));
  if (value == static_cast<std::int32_t>(value)) return {.low = low, .is_number = true};
  return {low, builder_.integer(static_cast<std::int32_t>(value >> 32)), true,
          builder_.real(static_cast<float>(value))};
}

Lowered WideBuilder::input(Port port, int lane) {
  const auto word = [&](Port::Role role) {
    port.dtype = DType::int32;
    port.role = role;
    return builder_.input(port, lane);
  };
  Lowered value{word(Port::Role::low_word), word(Port::Role::high_word), port.on_host};
  if (port.on_host) value.estimate = builder_.input({.argument = port.argument, .on_host = true}, 0);
  return value;
}

Lowered WideBuilder::apply(std::string_view name, std::span<const Lowered> operands) {
  // The condition of a `where` has no say in its type.
  const std::span<const Lowered> values = operands.subspan(name == "where" ? 1 : 0);
  const bool has_real =
      std::ranges::any_of(values, [&](const Lowered& x) { return builder_.type(x.low) == Type::real; });
  const bool are_numbers = std::ranges::all_of(values, &Lowered::is_number);
  const bool has_wide = std::ranges::any_of(values, [](const Lowered& x) { return x.high.has_value(); });
  if (!has_real && (has_wide || (are_numbers && grows(name)))) {
    if (const std::optional<Lowered> result = apply_wide(name, operands))
      return are_numbers && result->high ? as_number(name, operands, *result) : *result;
  }
  std::vector<int> narrow;
  for (const Lowered& operand : operands) narrow.push_back(narrowed(operand, Type::real));
  const int result = builder_.apply(name, narrow);
  return {.low = result, .is_number = are_numbers && builder_.type(result) == Type::integer};
}

int WideBuilder::narrowed(const Lowered& value, Type type) {
  if (!value.high) return value.low;
  const int high = *value.high;
  if (type == Type::boolean) return builder_.apply("|", {value.low, high});
  if (type == Type::integer) {
    const int limit = builder_.apply("^", {sign_of(high), builder_.integer(INT32_MAX)});
    return builder_.apply("where", {builder_.apply("==", {high, sign_of(value.low)}), value.low, limit});
  }
  // The host converts its own numbers, so that a large integer and a float share a kernel.
  if (value.estimate && builder_.is_input(*value.estimate) && builder_.is_input(value.low)) return *value.estimate;
  const int exact = builder_.apply("wide_to_real", {value.low, high});
  if (!value.estimate) return exact;
  const int fits = builder_.apply("<", {builder_.apply("abs", {*value.estimate}), builder_.real(0x1p62F)});
  return builder_.apply("where", {fits, exact, *value.estimate});
}

WideBuilder::Pair WideBuilder::pair_of(const Lowered& value) {
  const int low = builder_.convert(value.low, Type::integer);
  return {low, value.high ? *value.high : sign_of(low)};
}

/// None for a function of floats alone.
std::optional<Lowered> WideBuilder::apply_wide(std::string_view name, std::span<const Lowered> operands) {
  const auto wide = [](Pair pair) { return Lowered{pair.low, pair.high}; };
  if (name == "where")
    return wide(select(narrowed(operands[0], Type::real), pair_of(operands[1]), pair_of(operands[2])));
  const Pair zero{builder_.integer(0), builder_.integer(0)};
  const Pair a = pair_of(operands.front());
  const Pair b = pair_of(operands.back());
  if (name == "+") return wide(sum(a, b));
  if (name == "-") return wide(difference(operands.size() == 1 ? zero : a, b));
  if (name == "*") return wide(product(a, b));
  if (name == "//") return wide(quotient(a, b));
  if (name == "%") return wide(select(equal(b, zero), zero, difference(a, product(quotient(a, b), b))));
  if (name == "abs") return wide(select(less(a, zero), difference(zero, a), a));
  if (name == "minimum") return wide(select(less(a, b), a, b));
  if (name == "maximum") return wide(select(less(a, b), b, a));
  if (name == "~") return Lowered{builder_.apply(name, {a.low}), builder_.apply(name, {a.high})};
  if (is_among(name, {"&", "|", "^"}))
    return Lowered{builder_.apply(name, {a.low, b.low}), builder_.apply(name, {a.high, b.high})};
  if (name == "<") return Lowered{less(a, b)};
  if (name == "<=") return Lowered{builder_.apply("~", {less(b, a)})};
  if (name == "==") return Lowered{equal(a, b)};
  return std::nullopt;
}

/// `result` was computed from numbers alone. A constant that fits 32 bits goes back to them.
Lowered WideBuilder::as_number(std::string_view name, std::span<const Lowered> operands, Lowered result) {
  result.is_number = true;
  if (is_among(name, {"+", "-", "*", "abs", "minimum", "maximum", "where"})) {
    std::vector<int> reals;
    for (const Lowered& operand : operands) {
      const int value = narrowed(operand, Type::real);
      reals.push_back(operand.is_number ? builder_.convert(value, Type::real) : value);
    }
    result.estimate = builder_.apply(name, reals);
  }
  const bool is_small = builder_.is_constant(result.low) && result.high == sign_of(result.low) &&
                        narrowed(result, Type::real) == builder_.convert(result.low, Type::real);
  return is_small ? Lowered{.low = result.low, .is_number = true} : result;
}

/// -1 or 0.
int WideBuilder::sign_of(int word) { return builder_.apply("-", {builder_.apply("<", {word, builder_.integer(0)})}); }

int WideBuilder::less(Pair a, Pair b) {
  return builder_.apply("where", {builder_.apply("==", {a.high, b.high}), builder_.apply("below", {a.low, b.low}),
                                  builder_.apply("<", {a.high, b.high})});
}

int WideBuilder::equal(Pair a, Pair b) {
  return builder_.apply("&", {builder_.apply("==", {a.low, b.low}), builder_.apply("==", {a.high, b.high})});
}

WideBuilder::Pair WideBuilder::select(int condition, Pair a, Pair b) {
  return {builder_.apply("where", {condition, a.low, b.low}), builder_.apply("where", {condition, a.high, b.high})};
}

WideBuilder::Pair WideBuilder::sum(Pair a, Pair b) {
  const int low = builder_.apply("+", {a.low, b.low});
  return {low, builder_.apply("+", {builder_.apply("+", {a.high, b.high}), builder_.apply("below", {low, a.low})})};
}

WideBuilder::Pair WideBuilder::difference(Pair a, Pair b) {
  return {builder_.apply("-", {a.low, b.low}),
          builder_.apply("-", {builder_.apply("-", {a.high, b.high}), builder_.apply("below", {a.low, b.low})})};
}

WideBuilder::Pair WideBuilder::product(Pair a, Pair b) {
  const int crosswise =
      builder_.apply("+", {builder_.apply("*", {a.low, b.high}), builder_.apply("*", {a.high, b.low})});
  return {builder_.apply("*", {a.low, b.low}),
          builder_.apply("+", {builder_.apply("high_product", {a.low, b.low}), crosswise})};
}

WideBuilder::Pair WideBuilder::quotient(Pair a, Pair b) {
  const std::vector<int> words = {a.low, a.high, b.low, b.high};
  return {builder_.apply("wide_quotient_low", words), builder_.apply("wide_quotient_high", words)};
}

}  // namespace gemmsmith::epilogue
