#include "epilogue/gradient_types.hpp"

#include <algorithm>
#include <initializer_list>
#include <unordered_map>
#include <vector>

#include "epilogue/gradient_tape.hpp"

namespace gemmsmith::epilogue {
namespace {

using Kind = Operation::Kind;

bool is_one_of(const Operation& operation, std::initializer_list<std::string_view> names) {
  return operation.function != nullptr && std::ranges::count(names, operation.function->info.name) != 0;
}

/// Its slope is at most about 1, and constant far from 0.
bool has_flat_tails(const Operation& operation) { return is_one_of(operation, {"relu", "gelu", "gelu_tanh", "silu"}); }

/// Every expression under some outputs, each after its operands.
class Expressions {
 public:
  explicit Expressions(std::span<const Value> outputs) {
    for (const Value& output : outputs) add(output);
  }
  const std::vector<Value>& list() const { return list_; }
  std::size_t place_of(const Value& value) const { return places_.at(&value.expression()); }

 private:
  void add(const Value& value) {
    if (places_.contains(&value.expression())) return;
    for (const Value& operand : value.expression().operands) add(operand);
    places_[&value.expression()] = list_.size();
    list_.push_back(value);
  }

  std::vector<Value> list_;
  std::unordered_map<const Expression*, std::size_t> places_;
};

/// What rounding the stored value does to another.
enum class Error : std::uint8_t { none, stored, relative, absolute };

struct Effect {
  Error error;
  Need need = Need::nothing;
};

/// Of a step whose operands have at worst `error`.
Effect effect_of(const Expression& step, Error error, Error first) {
  const Operation& operation = step.operation;
  const auto is_constant = [](const Value& value) { return value.expression().operation.kind == Kind::constant; };
  if (operation.kind == Kind::reduce) {
    return {error, operation.reducer->is_linear() ? Need::nothing : Need::precision};
  }
  if (operation.kind != Kind::function) return {error};
  if (is_one_of(operation, {"+", "-"})) return {step.operands.size() == 1 ? error : Error::absolute};
  if (is_one_of(operation, {"where"}) && first == Error::none) return {error};
  if ((is_one_of(operation, {"*", "/"}) && is_constant(step.operands.back())) ||
      (is_one_of(operation, {"*"}) && is_constant(step.operands.front()))) {
    return {std::max(error, Error::relative), Need::range};
  }
  const Operation& last = step.operands.back().expression().operation;
  if (step.operands.size() == 2 && last.kind == Kind::constant && real_value(last) == 0 && error != Error::absolute) {
    if (is_one_of(operation, {"<", "<=", ">", ">="})) return {Error::none, Need::range};
    if (is_one_of(operation, {"maximum", "minimum", "clamp_min", "clamp_max"})) return {Error::relative, Need::range};
  }
  if (error == Error::stored && has_flat_tails(operation)) return {Error::relative, Need::sign};
  const bool is_tame = operation.function->info.is_activation ||
                       is_one_of(operation, {"*", "/", "abs", "tanh", "erf", "sigmoid", "sqrt", "rsqrt"});
  return {Error::relative, is_tame && error != Error::absolute ? Need::range : Need::precision};
}

}  // namespace

Need need_of(std::span<const Value> outputs, const Value& stored) {
  const Expressions expressions(outputs);
  // A tape tells equal expressions, but takes no reductions.
  std::vector<Value> values = expressions.list();
  for (Value& value : values) {
    if (value.expression().operation.kind == Kind::reduce) value = 0.0;
  }
  values.push_back(stored);
  const std::vector<int> steps = Tape(values, {}).outputs();

  if (std::ranges::count(steps, steps.back()) == 1) return Need::precision;  // It is a step inside a function.

  std::vector<Error> errors;
  Need need = Need::nothing;
  for (const Value& value : expressions.list()) {
    const std::vector<Value>& operands = value.expression().operands;
    Error error = Error::none;
    for (const Value& operand : operands) error = std::max(error, errors[expressions.place_of(operand)]);
    if (steps[errors.size()] == steps.back()) {
      error = Error::stored;
    } else if (error != Error::none) {
      const Effect effect = effect_of(value.expression(), error, errors[expressions.place_of(operands.front())]);
      error = effect.error;
      need = std::max(need, effect.need);
    }
    errors.push_back(error);
  }
  return need;
}

bool keeps_magnitudes(std::span<const Value> outputs) {
  return std::ranges::all_of(Expressions(outputs).list(), [](const Value& value) {
    const Operation& operation = value.expression().operation;
    if (operation.kind == Kind::reduce) return operation.reducer->share != Reducer::Share::softmax;
    return operation.kind != Kind::function || is_one_of(operation, {"+", "-"}) || has_flat_tails(operation);
  });
}

}  // namespace gemmsmith::epilogue
