#pragma once

// Reverse-mode differentiation of expressions.

#include <map>
#include <span>
#include <unordered_map>
#include <vector>

#include "epilogue/graph.hpp"

namespace gemmsmith::epilogue {

/// The width at which a value is used and the order of its columns, as `Lane` has them. A value that broadcasts along
/// the columns may be used in several layouts, whose cotangents cannot be added position by position.
struct Layout {
  /// 0 where widths are unknown, which puts everything in one layout.
  int lanes = 0;
  int stride = 0;

  auto operator<=>(const Layout&) const = default;
};

/// A cotangent in each layout that has one. A zero has no entry.
using Cotangents = std::map<Layout, Value>;

/// The steps that compute some outputs, each of which has a derivative. Equal expressions are one step.
class Tape {
 public:
  /// The tape starts at `leaves`, which are told from equal expressions by their addresses, and are its first steps.
  Tape(std::span<const Value> outputs, std::span<const Value> leaves);

  /// Each output's step.
  const std::vector<int>& outputs() const { return outputs_; }
  /// The step of `acc` or of an input, or -1 if the outputs do not use it.
  int find(const Value& source) const;
  bool is_used(int step) const;
  /// Per step, whether a cotangent could get from it to one of `sources`.
  std::vector<bool> leading_to(std::span<const int> sources) const;

  /// The steps that only shift and scale `source` by values that do not depend on it, in order, itself first.
  std::vector<int> affine_in(int source) const;

  int operand(int step) const { return steps_[step].operands.front(); }
  const Value& value(int step) const { return values_[step]; }
  /// The same tape, in which everything after `step` is computed from `replacement`.
  Tape with(int step, const Value& replacement) const;

  /// From the cotangents of the outputs to those of `sources`, which are steps without operands, or -1.
  std::vector<Cotangents> pull_back(std::span<const Cotangents> cotangents, std::span<const int> sources) const;

 private:
  using Visited = std::unordered_map<const Expression*, int>;
  int record(const Value& value, Visited& visited, std::vector<Value>& compositions);
  int add(Node node, const Value& value);
  std::vector<Value> operands_of(int step) const;

  std::vector<Node> steps_;
  std::vector<Value> values_;
  std::map<Node, int> positions_;
  std::vector<int> outputs_;
};

}  // namespace gemmsmith::epilogue
