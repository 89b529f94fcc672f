#include "epilogue/gradient_tape.hpp"

#include <algorithm>
#include <optional>

#include "core/fail.hpp"
#include "epilogue/derivatives.hpp"
#include "epilogue/primitives.hpp"

namespace gemmsmith::epilogue {
namespace {

using Kind = Operation::Kind;
using Term = std::optional<Value>;

/// The rule for one operand of `function`. Null if that operand, or the result, is never a real.
Derivative derivative_of(const Function& function, int operand) {
  if (function.derivative != nullptr) return function.derivative;
  const std::string_view name = function.info.name == "activation_sigmoid" ? "sigmoid" : function.info.name;
  for (const Primitive& row : primitives()) {
    if (row.name != name || row.arity() != function.arity() || row.result() != Type::real) continue;
    if (row.derivative == nullptr) fail<Error>("the primitive '{}' has no derivative. Please report this.", name);
    return row.operand(operand) == Type::real ? row.derivative : nullptr;
  }
  return nullptr;
}

bool carries_cotangent(const Operation& operation, int operand) {
  if (operation.kind == Kind::function) return derivative_of(*operation.function, operand) != nullptr;
  if (operation.kind == Kind::cast) return operand == 0 && type_of(operation.dtype) == Type::real;
  return true;
}

void accumulate(Term& total, const Value& term) { total = total ? *total + term : term; }

Term joined(Split split, const Term& a, const Term& b) {
  if (!a && !b) return std::nullopt;
  return (split == Split::halves ? join_halves : join_pairs)(a.value_or(0.0), b.value_or(0.0));
}

/// What a step has received in one layout. The parts of a split are joined once, so that no zeros are added.
class Received {
 public:
  void add(const Value& term) { accumulate(whole_, term); }
  void add_part(const Operation& split, const Value& term) {
    std::vector<Term>& parts = parts_[{split.split, split.parts}];
    parts.resize(split.parts);
    accumulate(parts[split.part], term);
  }

  Value total() const {
    Term total = whole_;
    for (const auto& [kind, p] : parts_) {
      const Split split = kind.first;
      const Term all = p.size() == 2 ? joined(split, p[0], p[1])
                                     : joined(split, joined(split, p[0], p[2]), joined(split, p[1], p[3]));
      if (all) accumulate(total, *all);
    }
    return total.value_or(0.0);
  }

 private:
  Term whole_;
  std::map<std::pair<Split, int>, std::vector<Term>> parts_;
};

Layout operand_layout(const Operation& operation, const Layout& layout) {
  const bool in_pairs = operation.split == Split::pairs;
  if (operation.kind == Kind::split) {
    return {layout.lanes * operation.parts, layout.stride * (in_pairs ? operation.parts : 1)};
  }
  return operation.kind == Kind::join ? Layout{layout.lanes / 2, layout.stride / (in_pairs ? 2 : 1)} : layout;
}

void send(const Operation& operation, const Partial& partial, Received& operand) {
  if (operation.kind == Kind::split) {
    operand.add_part(operation, partial.cotangent);
  } else if (operation.kind == Kind::join) {
    operand.add(make_value({.kind = Kind::split, .split = operation.split, .parts = 2, .part = partial.operand},
                           {partial.cotangent}));
  } else if (operation.kind == Kind::function) {
    operand.add(derivative_of(*operation.function, partial.operand)(partial));
  } else {
    operand.add(partial.cotangent);
  }
}

}  // namespace

Tape::Tape(std::span<const Value> outputs, std::span<const Value> leaves) {
  Visited visited;
  for (const Value& leaf : leaves) {
    visited[&leaf.expression()] = add({{.kind = Kind::input}, {}, static_cast<int>(steps_.size())}, leaf);
  }
  std::vector<Value> compositions;  // `visited` holds addresses, which must not be used again.
  for (const Value& output : outputs) outputs_.push_back(record(output, visited, compositions));
}

// Operands are visited before a composition is, so this goes barely deeper than `make_value` lets an expression be.
int Tape::record(const Value& value, Visited& visited, std::vector<Value>& compositions) {
  const Expression& expression = value.expression();
  if (const auto seen = visited.find(&expression); seen != visited.end()) return seen->second;
  if (expression.operation.kind == Kind::reduce) {
    fail(
        "vjp: the value to differentiate involves a reduction, but vjp works position by position. Differentiate the "
        "value "
        "that is reduced: for a sum, its cotangent is the sum's, broadcast.");
  }
  if (expression.operation.kind == Kind::heads || expression.operation.kind == Kind::join_heads ||
      expression.operation.kind == Kind::part)
    fail("vjp: the value to differentiate involves parts, heads or join_heads. Apply those outside the function.");
  if (expression.operation.kind == Kind::quantize) {
    fail(
        "vjp: the value to differentiate involves quantize, which has no derivative. Differentiate the value that it "
        "quantizes.");
  }
  std::vector<int> operands;
  operands.reserve(expression.operands.size());
  for (const Value& operand : expression.operands) operands.push_back(record(operand, visited, compositions));

  const Function* function = expression.operation.function;
  if (function == nullptr || function->compose == nullptr || function->derivative != nullptr) {
    return visited[&expression] = add({expression.operation, std::move(operands)}, value);
  }
  const Value composition = compositions.emplace_back(function->compose(expression.operands));
  return visited[&expression] = record(composition, visited, compositions);
}

int Tape::add(Node node, const Value& value) {
  const auto [entry, is_new] = positions_.emplace(node, steps_.size());
  if (is_new) {
    steps_.push_back(std::move(node));
    values_.push_back(value);
  }
  return entry->second;
}

int Tape::find(const Value& source) const {
  const auto found = positions_.find({source.expression().operation, {}});
  return found == positions_.end() ? -1 : found->second;
}

bool Tape::is_used(int step) const {
  const auto reads = [&](const Node& node) { return std::ranges::count(node.operands, step) != 0; };
  return std::ranges::count(outputs_, step) != 0 || std::ranges::any_of(steps_, reads);
}

std::vector<bool> Tape::leading_to(std::span<const int> sources) const {
  std::vector<bool> leads(steps_.size());
  for (const int source : sources) {
    if (source >= 0) leads[source] = true;
  }
  for (std::size_t step = 0; step < steps_.size(); ++step) {
    const Node& node = steps_[step];
    for (int i = 0; i < std::ssize(node.operands); ++i) {
      if (leads[node.operands[i]] && carries_cotangent(node.operation, i)) leads[step] = true;
    }
  }
  return leads;
}

std::vector<Value> Tape::operands_of(int step) const {
  std::vector<Value> operands;
  operands.reserve(steps_[step].operands.size());
  for (const int operand : steps_[step].operands) operands.push_back(values_[operand]);
  return operands;
}

std::vector<int> Tape::affine_in(int source) const {
  std::vector<int> affine = {source};
  std::vector<bool> depends(steps_.size());
  depends[source] = true;
  for (int step = source + 1; step < std::ssize(steps_); ++step) {
    const Node& node = steps_[step];
    const auto dependent = std::ranges::count_if(node.operands, [&](int operand) { return depends[operand]; });
    depends[step] = dependent > 0;
    if (dependent != 1 || node.operation.function == nullptr) continue;
    const std::string_view name = node.operation.function->info.name;
    const auto follows = [&](int operand) { return std::ranges::count(affine, operand) != 0; };
    if (name == "/" ? follows(node.operands.front())
                    : (name == "+" || name == "-" || name == "*") && std::ranges::any_of(node.operands, follows)) {
      affine.push_back(step);
    }
  }
  return affine;
}

Tape Tape::with(int step, const Value& replacement) const {
  Tape copy = *this;
  copy.values_[step] = replacement;
  for (int later = step + 1; later < std::ssize(steps_); ++later) {
    if (steps_[later].operands.empty()) continue;
    copy.values_[later] = make_value(steps_[later].operation, copy.operands_of(later));
  }
  return copy;
}

std::vector<Cotangents> Tape::pull_back(std::span<const Cotangents> cotangents, std::span<const int> sources) const {
  const std::vector<bool> leads = leading_to(sources);
  std::vector<std::map<Layout, Received>> received(steps_.size());
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    for (const auto& [layout, cotangent] : cotangents[i]) received[outputs_[i]][layout].add(cotangent);
  }
  for (auto step = static_cast<int>(steps_.size()) - 1; step >= 0; --step) {
    if (!leads[step]) continue;
    const Node& node = steps_[step];
    const std::vector<Value> operands = operands_of(step);
    for (const auto& [layout, terms] : received[step]) {
      const Value cotangent = terms.total();
      for (int i = 0; i < std::ssize(operands); ++i) {
        if (!leads[node.operands[i]] || !carries_cotangent(node.operation, i)) continue;
        Received& operand = received[node.operands[i]][operand_layout(node.operation, layout)];
        send(node.operation, {operands, i, values_[step], cotangent}, operand);
      }
    }
  }
  std::vector<Cotangents> results(sources.size());
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (sources[i] < 0) continue;
    for (const auto& [layout, terms] : received[sources[i]]) results[i].emplace(layout, terms.total());
  }
  return results;
}

}  // namespace gemmsmith::epilogue
