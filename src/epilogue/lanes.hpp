#pragma once

// Resolves splits and joins: finds which columns of each node every output needs at one base column.

#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "epilogue/graph.hpp"
#include "epilogue/widths.hpp"

namespace gemmsmith::epilogue {

/// One lane of a value that is `lanes` times as wide as the base. With W base columns, it is the value's column
/// `first * W + j * stride + phase` at base column j.
struct Lane {
  int lanes = 1;
  int first = 0;
  int stride = 1;
  int phase = 0;

  auto operator<=>(const Lane&) const = default;
};

/// A lane of one node.
using NodeLane = std::pair<int, Lane>;

/// The lanes of its operands that `lane` of `node` is computed from. None if it would cross the middle of a join.
std::optional<std::vector<NodeLane>> sources_of(const Node& node, const Lane& lane);

struct LaneAssignment {
  int acc_lanes = 1;
  bool acc_interleaved = false;
  /// Per output, all of its lanes, in order of `first` and then of `phase`.
  std::vector<std::vector<Lane>> outputs;
  /// Everything that the outputs need, with operands before their users.
  std::set<NodeLane> needed;
};

/// With `prefer_panels` the product is taken in halves if it can be, even where the graph does not split it.
LaneAssignment assign_lanes(const Graph& graph, const Widths& widths, bool prefer_panels);

}  // namespace gemmsmith::epilogue
