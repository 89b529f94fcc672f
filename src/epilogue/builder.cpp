#include "epilogue/builder.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/fail.hpp"
#include "epilogue/simplify.hpp"

namespace gemmsmith::epilogue {
namespace {

std::uint32_t evaluate(const Primitive& primitive, const std::array<std::uint32_t, max_arity>& constants) {
  alignas(64) std::uint32_t arrays[max_arity + 1][cpu_block];
  const void* operands[max_arity];
  for (int i = 0; i < max_arity; ++i) {
    std::ranges::fill(arrays[i], constants[i]);
    operands[i] = arrays[i];
  }
  primitive.cpu(arrays[max_arity], operands, cpu_block);
  return arrays[max_arity][0];
}

bool has_exact_reciprocal(float value) {
  int exponent = 0;
  return std::abs(std::frexp(value, &exponent)) == 0.5F && std::abs(exponent) < 120;
}

[[noreturn]] void refuse_types(std::string_view name, const std::vector<Type>& types) {
  std::vector<std::string_view> names;
  names.reserve(types.size());
  for (const Type type : types)
    names.emplace_back(type == Type::real ? "float" : type == Type::integer ? "int" : "bool");
  fail<InvalidType>("'{}' cannot take ({}). {}", name, fmt::join(names, ", "),
                    name == "where" ? "Its condition must be a comparison or a bool tensor."
                                    : "It is for integers and bools: compare or cast the floats first.");
}

}  // namespace

int Builder::add(const Instruction& instruction) {
  const auto [entry, is_new] = positions_.emplace(instruction, program_.code.size());
  if (is_new) program_.code.push_back(instruction);
  return entry->second;
}

int Builder::constant(Type type, std::uint32_t bits) {
  return add({.kind = Instruction::Kind::constant, .type = type, .bits = bits});
}

int Builder::real(float value) { return constant(Type::real, std::bit_cast<std::uint32_t>(value)); }

int Builder::input(const Port& port, int lane) {
  const auto index = static_cast<int>(std::ranges::find(program_.inputs, port) - program_.inputs.begin());
  if (index == std::ssize(program_.inputs)) program_.inputs.push_back(port);
  return add({.kind = Instruction::Kind::input, .type = type_of(port.dtype), .port = index, .lane = lane});
}

int Builder::apply(std::string_view name, std::vector<int> operands) {
  std::vector<Type> types;
  types.reserve(operands.size());
  for (const int operand : operands) types.push_back(program_.code[operand].type);
  const Primitive* primitive = find_primitive(name, types);
  if (primitive == nullptr) refuse_types(name, types);

  Instruction instruction{.kind = Instruction::Kind::primitive, .type = primitive->result(), .primitive = primitive};
  std::array<std::uint32_t, max_arity> constants = {};
  bool all_constant = true;
  for (int i = 0; i < primitive->arity(); ++i) {
    instruction.operands[i] = operands[i] = convert(operands[i], primitive->operand(i));
    all_constant = all_constant && program_.code[operands[i]].kind == Instruction::Kind::constant;
    constants[i] = program_.code[operands[i]].bits;
  }
  if (all_constant) return constant(instruction.type, evaluate(*primitive, constants));
  const std::optional<int> simpler = shortcut(name, operands);
  return simpler ? *simpler : add(instruction);
}

int Builder::convert(int value, Type type) {
  const Instruction source = program_.code[value];
  if (source.type == type) return value;
  if (type == Type::boolean) return apply("~", {apply("==", {value, integer(0)})});
  if (type == Type::integer) return apply("to_integer", {value});
  // The host converts its own numbers, so that passing 1 and passing 0.5 share a kernel.
  if (source.kind == Instruction::Kind::input && program_.inputs[source.port].on_host &&
      program_.inputs[source.port].role == Port::Role::elements) {
    return input({.argument = program_.inputs[source.port].argument, .on_host = true}, 0);
  }
  return apply("to_real", {value});
}

int Builder::cast(int value, DType dtype) {
  if (!is_narrow_float(dtype) && dtype != DType::int8) return convert(value, type_of(dtype));
  return apply(fmt::format("to_{}", to_string(dtype)), {value});
}

void Builder::store(Store store) {
  const DType dtype = store.port.fold == nullptr && !store.quantizing ? store.port.dtype : DType::float32;
  const std::string own_rounding = fmt::format("to_{}", to_string(dtype));
  for (int& value : store.values) {
    if (dtype == DType::int8 && program_.code[value].type == Type::real) value = cast(value, dtype);
    const Instruction source = program_.code[value];
    const bool rounded_again = source.kind == Instruction::Kind::primitive && source.primitive->name == own_rounding &&
                               source.primitive->operand(0) == source.type;
    value = rounded_again ? source.operands[0] : convert(value, type_of(dtype));
  }
  program_.stores.push_back(std::move(store));
}

Program Builder::finish() && { return without_dead_code(with_fused_multiply_adds(without_dead_code(program_))); }

std::optional<float> Builder::real_constant(int value) const {
  const Instruction& instruction = program_.code[value];
  if (instruction.kind != Instruction::Kind::constant || instruction.type != Type::real) return std::nullopt;
  return std::bit_cast<float>(instruction.bits);
}

/// Rewrites that change no result beyond a function's own error. So x + 0 and x * 0 stay, for -0 and NaN.
std::optional<int> Builder::shortcut(std::string_view name, const std::vector<int>& operands) {
  if (name == "where" && program_.code[operands[0]].kind == Instruction::Kind::constant) {
    return operands[program_.code[operands[0]].bits != 0 ? 1 : 2];
  }
  if (operands.size() != 2) return std::nullopt;
  if (name == "*" && real_constant(operands[0]) == 1.0F) return operands[1];
  if (name == "**" && real_constant(operands[0]) == 2.0F) return apply("exp2", {operands[1]});
  if (const std::optional<int> exponent = name == "/" ? exponent_in_one_plus_exp(operands[1]) : std::nullopt)
    return apply("*", {operands[0], apply("over_one_plus_exp", {*exponent})});
  const std::optional<float> right = real_constant(operands[1]);
  if (!right) return std::nullopt;
  if (name == "*" && *right == 1) return operands[0];
  if (name == "/" && has_exact_reciprocal(*right)) return apply("*", {operands[0], real(1 / *right)});
  return name == "**" ? power(operands[0], *right) : std::nullopt;
}

/// A sigmoid that is written out, as PyTorch's decompositions have it, needs neither a division nor all of `exp`.
std::optional<int> Builder::exponent_in_one_plus_exp(int value) const {
  const auto is = [&](int at, std::string_view name) {
    return program_.code[at].primitive != nullptr && program_.code[at].primitive->name == name;
  };
  if (!is(value, "+")) return std::nullopt;
  const auto& terms = program_.code[value].operands;
  for (const int side : {0, 1}) {
    if (is(terms[side], "exp") && real_constant(terms[1 - side]) == 1.0F) return program_.code[terms[side]].operands[0];
  }
  return std::nullopt;
}

std::optional<int> Builder::power(int base, float exponent) {
  if (exponent == 0.5F) return apply("sqrt", {base});
  if (exponent == -0.5F) return apply("rsqrt", {base});
  if (exponent == -1) return apply("/", {real(1), base});
  if (exponent != std::floor(exponent) || exponent < 1 || exponent > 4) return std::nullopt;
  int result = base;
  for (int factors = 1; factors < static_cast<int>(exponent); ++factors) result = apply("*", {result, base});
  return result;
}

}  // namespace gemmsmith::epilogue
