#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>
#include <vector>

#include "gemmsmith/epilogue.hpp"
#include "gemmsmith/export.hpp"

namespace gemmsmith {

/// Where a gated activation finds gate and up: in the left and right halves, or in even and odd columns.
enum class GateLayout : std::uint8_t { halves, pairs };

/// The activation of a layer. It is traced when it is made, and is cheap to copy.
class GEMMSMITH_API Activation {
 public:
  /// A built-in one, such as "swiglu".
  template <std::convertible_to<std::string_view> Name>
  Activation(const Name& name) : formula_(named(name)) {}
  /// A function of (x), or of (gate, up).
  template <std::invocable<Value> Function>
  Activation(const Function& function) : formula_({input("x")}, {function(input("x"))}, "'activation'") {}
  template <std::invocable<Value, Value> Function>
  Activation(const Function& function)
      : formula_({input("gate"), input("up")}, {function(input("gate"), input("up"))}, "'activation'") {}
  /// Reads epilogue text with one output, whose inputs are `gate` and `up` or else `x`, such as "gelu(gate) * up".
  static Activation parse(std::string_view text);

  bool is_gated() const { return formula_.inputs().size() == 2; }
  /// Its inputs are x, or gate and up.
  const Epilogue& formula() const { return formula_; }
  /// Its arguments, out of a product's result.
  std::vector<Value> arguments_in(const Value& z, GateLayout layout) const;
  Value apply(const std::vector<Value>& arguments) const { return formula_.apply(acc(), arguments).front(); }

 private:
  static Epilogue named(std::string_view name);
  Epilogue formula_;
};

}  // namespace gemmsmith
