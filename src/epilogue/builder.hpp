#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "epilogue/program.hpp"

namespace gemmsmith::epilogue {

/// Writes a `Program`, simplifying as it goes: equal instructions are shared and constants are folded. A value is an
/// instruction's position.
class Builder {
 public:
  int add(const Instruction& instruction);
  int constant(Type type, std::uint32_t bits);
  int integer(int value) { return constant(Type::integer, value); }
  int real(float value);
  int input(const Port& port, int lane);
  /// Applies a primitive, converting the operands to its types. It throws `InvalidType` if no row takes them.
  int apply(std::string_view name, std::vector<int> operands);
  int convert(int value, Type type);
  /// `value` rounded to `dtype`.
  int cast(int value, DType dtype);
  /// Adds `store`, with its values converted to its port's type.
  void store(Store store);

  Type type(int value) const { return program_.code[value].type; }
  bool is_constant(int value) const { return program_.code[value].kind == Instruction::Kind::constant; }
  bool is_input(int value) const { return program_.code[value].kind == Instruction::Kind::input; }

  /// Places the fused multiply-adds and drops what no store needs.
  Program finish() &&;

 private:
  std::optional<float> real_constant(int value) const;
  std::optional<int> shortcut(std::string_view name, const std::vector<int>& operands);
  std::optional<int> exponent_in_one_plus_exp(int value) const;
  std::optional<int> power(int base, float exponent);

  Program program_;
  std::map<Instruction, int> positions_;
};

}  // namespace gemmsmith::epilogue
