#pragma once

#include <span>
#include <string_view>

#include "epilogue/primitives.hpp"
#include "gemmsmith/epilogue.hpp"

namespace gemmsmith::epilogue {

/// How tightly an operator binds in text, as in Python.
enum class Precedence : std::uint8_t { comparison, bit_or, bit_xor, bit_and, sum, product, unary, power, call };

/// Something that a graph may apply: a primitive of the same name, or a composition of other functions.
struct Function {
  FunctionInfo info;
  Value (*compose)(std::span<const Value> arguments) = nullptr;
  Precedence precedence = Precedence::call;
  /// Whether `functions()` lists it.
  bool listed = true;
  /// Set where the composition's own derivative would not be the conventional one at a kink.
  Derivative derivative = nullptr;

  int arity() const { return static_cast<int>(info.parameters.size()); }
};

/// Operators are told apart by `arity`. Null if there is no such function.
const Function* find_function(std::string_view name, int arity);
/// The same, or an error that lists the functions there are.
const Function& require_function(std::string_view name, int arity);
/// Says that there is no such function, and lists those that there are, with `others`.
[[noreturn]] void refuse_function(std::string_view name, std::span<const std::string_view> others);

}  // namespace gemmsmith::epilogue
