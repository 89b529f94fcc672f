// The functions that epilogues are written in. A new activation is one entry of `make_table`.

#include "epilogue/functions.hpp"

#include <fmt/ranges.h>

#include <numbers>

#include "core/fail.hpp"
#include "epilogue/derivatives.hpp"

namespace gemmsmith::epilogue {
namespace {

using Values = std::span<const Value>;
using Compose = Value (*)(Values);

Function infix(std::string_view symbol, Precedence precedence, Compose compose = nullptr) {
  return {{symbol, "", 2, {{"a"}, {"b"}}}, compose, precedence, false};
}

Function prefix(std::string_view symbol) { return {{symbol, "", 1, {{"x"}}}, nullptr, Precedence::unary, false}; }

Function unary(std::string_view name, std::string_view summary) { return {{name, summary, 1, {{"x"}}}}; }

Function activation(std::string_view name, std::string_view summary, Compose compose, Derivative at_kink = nullptr) {
  return {.info = {name, summary, 1, {{"x"}}, true}, .compose = compose, .derivative = at_kink};
}

/// One side of `clamp`. It is a minimum or a maximum, except that x gets the whole gradient at the limit.
Function bound(std::string_view name, Compose compose, Derivative at_kink) {
  return {.info = {name, "", 2, {{"x"}, {"limit"}}}, .compose = compose, .listed = false, .derivative = at_kink};
}

Value clamp_min(const Value& x, const Value& limit) { return call("clamp_min", {x, limit}); }
Value clamp_max(const Value& x, const Value& limit) { return call("clamp_max", {x, limit}); }

Function gated(std::string_view name, std::string_view summary, Compose compose,
               const std::vector<FunctionInfo::Parameter>& keywords = {}) {
  Function function{{name, summary, 2, {{"gate"}, {"up"}}, true}, compose};
  function.info.parameters.insert(function.info.parameters.end(), keywords.begin(), keywords.end());
  return function;
}

/// A sigmoid that takes fewer instructions where its result is only stored in 16 bits.
Value activation_sigmoid(const Value& x) { return call("activation_sigmoid", {x}); }

// (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its relative accuracy far into the negative tail.
Value gelu_tanh_of(const Value& x) {
  constexpr double scale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * activation_sigmoid(x * (x * x * (0.044715 * scale) + scale));
}

Value swiglu_oai_of(const Value& gate, const Value& up, const Value& limit, const Value& alpha) {
  const Value capped = clamp_max(gate, limit);
  return capped * activation_sigmoid(alpha * capped) * (clamp(up, -limit, limit) + 1);
}

std::vector<Function> make_table() {
  return {
      infix("+", Precedence::sum),
      infix("-", Precedence::sum),
      infix("*", Precedence::product),
      infix("/", Precedence::product),
      infix("//", Precedence::product),
      infix("%", Precedence::product),
      infix("**", Precedence::power),
      infix("&", Precedence::bit_and),
      infix("|", Precedence::bit_or),
      infix("^", Precedence::bit_xor),
      infix("<", Precedence::comparison),
      infix("<=", Precedence::comparison),
      infix("==", Precedence::comparison),
      infix(">", Precedence::comparison, [](Values v) { return v[1] < v[0]; }),
      infix(">=", Precedence::comparison, [](Values v) { return v[1] <= v[0]; }),
      infix("!=", Precedence::comparison, [](Values v) { return ~(v[0] == v[1]); }),
      prefix("-"),
      prefix("~"),

      unary("exp", "e to the power of x."),
      unary("log", "The natural logarithm."),
      unary("tanh", "The hyperbolic tangent."),
      unary("erf", "The error function."),
      unary("sigmoid", "1 / (1 + exp(-x))."),
      unary("sqrt", "The square root."),
      unary("rsqrt", "1 / sqrt(x)."),
      unary("abs", "The absolute value."),
      {{"minimum", "The lesser of a and b, or NaN if either is.", 2, {{"a"}, {"b"}}}},
      {{"maximum", "The greater of a and b, or NaN if either is.", 2, {{"a"}, {"b"}}}},
      {{"clamp", "minimum(maximum(x, min), max).", 3, {{"x"}, {"min"}, {"max"}}},
       [](Values v) { return clamp_max(clamp_min(v[0], v[1]), v[2]); }},
      bound(
          "clamp_min", [](Values v) { return maximum(v[0], v[1]); }, derivative::lower_bound),
      bound(
          "clamp_max", [](Values v) { return minimum(v[0], v[1]); }, derivative::upper_bound),
      {{"where", "a where the condition holds, and b elsewhere.", 3, {{"condition"}, {"a"}, {"b"}}}},
      {.info = {"activation_sigmoid", "", 1, {{"x"}}}, .listed = false},
      // For RoPE's tables. Reducing a large angle takes local memory, which a product's kernel cannot spare.
      {.info = {"cos", "", 1, {{"x"}}}, .listed = false},
      {.info = {"sin", "", 1, {{"x"}}}, .listed = false},
      // The identity, which `vjp` uses to tell its function's arguments from equal values.
      {.info = {"primal", "", 1, {{"x"}}}, .compose = [](Values v) { return v[0]; }, .listed = false},

      activation(
          "relu", "maximum(x, 0).", [](Values v) { return maximum(v[0], 0); }, derivative::rectifier),
      activation("relu_sq", "relu(x) squared.", [](Values v) { return relu(v[0]) * relu(v[0]); }),
      activation("gelu", "x / 2 * (1 + erf(x / sqrt(2))).",
                 [](Values v) { return v[0] * (erf(v[0] * (1 / std::numbers::sqrt2)) * 0.5 + 0.5); }),
      activation("gelu_tanh", "GELU in its tanh approximation.", [](Values v) { return gelu_tanh_of(v[0]); }),
      activation("silu", "x * sigmoid(x).", [](Values v) { return v[0] * activation_sigmoid(v[0]); }),
      gated("glu", "sigmoid(gate) * up.", [](Values v) { return activation_sigmoid(v[0]) * v[1]; }),
      gated("reglu", "relu(gate) * up.", [](Values v) { return relu(v[0]) * v[1]; }),
      gated("geglu", "gelu_tanh(gate) * up.", [](Values v) { return gelu_tanh(v[0]) * v[1]; }),
      gated("swiglu", "silu(gate) * up.", [](Values v) { return silu(v[0]) * v[1]; }),
      gated("swiglu_oai", "g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1), where g = minimum(gate, limit).",
            [](Values v) { return swiglu_oai_of(v[0], v[1], v[2], v[3]); }, {{"limit"}, {"alpha", 1.702}}),
  };
}

const std::vector<Function>& table() {
  static const std::vector<Function> functions = make_table();
  return functions;
}

}  // namespace

const Function* find_function(std::string_view name, int arity) {
  for (const Function& function : table()) {
    const bool is_operator = function.precedence != Precedence::call;
    if (function.info.name == name && (!is_operator || function.arity() == arity)) return &function;
  }
  return nullptr;
}

const Function& require_function(std::string_view name, int arity) {
  if (const Function* function = find_function(name, arity)) return *function;
  refuse_function(name, {});
}

void refuse_function(std::string_view name, std::span<const std::string_view> others) {
  std::vector<std::string_view> names;
  for (const FunctionInfo& info : functions()) names.push_back(info.name);
  names.insert(names.end(), others.begin(), others.end());
  fail("there is no function {}. The functions are {}.", quoted_text(name), fmt::join(names, ", "));
}

}  // namespace gemmsmith::epilogue

const std::vector<gemmsmith::FunctionInfo>& gemmsmith::functions() {
  static const std::vector<FunctionInfo> listed = [] {
    std::vector<FunctionInfo> infos;
    for (const epilogue::Function& function : epilogue::table()) {
      if (function.listed) infos.push_back(function.info);
    }
    return infos;
  }();
  return listed;
}
