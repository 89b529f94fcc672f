#include "epilogue/lanes.hpp"

#include "core/fail.hpp"

namespace gemmsmith::epilogue {
namespace {

using Kind = Operation::Kind;

std::vector<Lane> all_lanes(int lanes, int stride) {
  std::vector<Lane> result;
  result.reserve(lanes);
  for (int lane = 0; lane < lanes; ++lane) result.push_back({lanes, lane / stride * stride, stride, lane % stride});
  return result;
}

/// What `lanes` of `output` need, if the product's lanes as `assignment` lays them out can give it.
std::optional<std::set<NodeLane>> trace(const NodeList& list, int output, const std::vector<Lane>& lanes,
                                        const LaneAssignment& assignment) {
  std::set<NodeLane> needed;
  std::vector<NodeLane> pending;
  pending.reserve(lanes.size());
  for (const Lane& lane : lanes) pending.emplace_back(output, lane);
  while (!pending.empty()) {
    const auto [index, lane] = pending.back();
    pending.pop_back();
    if (!needed.emplace(index, lane).second) continue;
    const Node& node = list.nodes[index];
    const int acc_stride = assignment.acc_interleaved ? assignment.acc_lanes : 1;
    if (node.operation.kind == Kind::acc && lane.stride != acc_stride) return std::nullopt;
    const auto sources = sources_of(node, lane);
    if (!sources || lane.lanes > 2 * assignment.acc_lanes) return std::nullopt;
    pending.insert(pending.end(), sources->begin(), sources->end());
  }
  return needed;
}

bool add_output(const NodeList& list, int output, int lanes, LaneAssignment& assignment) {
  for (int stride = 1; stride <= lanes; stride *= 2) {
    std::vector<Lane> candidate = all_lanes(lanes, stride);
    if (auto needed = trace(list, output, candidate, assignment)) {
      assignment.needed.merge(*needed);
      assignment.outputs.push_back(std::move(candidate));
      return true;
    }
  }
  return false;
}

std::optional<LaneAssignment> try_layout(const NodeList& list, const Widths& widths, int acc_lanes, bool interleaved) {
  LaneAssignment assignment{acc_lanes, interleaved, {}, {}};
  for (std::size_t i = 0; i < widths.outputs.size(); ++i) {
    if (!add_output(list, list.outputs[i], widths.outputs[i] * acc_lanes / product_width, assignment))
      return std::nullopt;
  }
  return assignment;
}

}  // namespace

std::optional<std::vector<NodeLane>> sources_of(const Node& node, const Lane& lane) {
  const Operation& operation = node.operation;
  const auto [lanes, first, stride, phase] = lane;
  const auto from = [&](int operand, const Lane& source) {
    return std::vector<NodeLane>{{node.operands[operand], source}};
  };
  if (operation.kind == Kind::split) {
    const int n = operation.parts;
    if (operation.split == Split::halves) return from(0, {lanes * n, first + operation.part * lanes, stride, phase});
    return from(0, {lanes * n, first * n, stride * n, phase * n + operation.part});
  }
  if (operation.kind == Kind::join) {
    const int half = lanes / 2;
    if (operation.split == Split::halves) {
      if (stride > half) return std::nullopt;
      return from(first / half, {half, first % half, stride, phase});
    }
    if (stride == 1) return std::nullopt;
    return from(phase % 2, {half, first / 2, stride / 2, phase / 2});
  }
  std::vector<NodeLane> sources;
  sources.reserve(node.operands.size());
  for (const int operand : elementwise_operands(node)) sources.emplace_back(operand, lane);
  return sources;
}

LaneAssignment assign_lanes(const Graph& graph, const Widths& widths, bool prefer_panels) {
  if (prefer_panels && widths.narrowest == product_width) {
    if (auto assignment = try_layout(graph.expanded, widths, 2, false)) return *std::move(assignment);
  }
  // The base may be narrower than any known width, where a join of broadcast values meets the product.
  for (int acc_lanes = product_width / widths.narrowest; acc_lanes <= product_width; acc_lanes *= 2) {
    if (widths.n % acc_lanes != 0) {
      fail("{}: the product has {} columns, but the epilogue's joins need a multiple of {}.", graph.name, widths.n,
           acc_lanes);
    }
    for (const bool interleaved : {false, true}) {
      if (auto assignment = try_layout(graph.expanded, widths, acc_lanes, interleaved)) return *std::move(assignment);
    }
  }
  fail(
      "{}: the epilogue cannot be fused, because it needs columns that lie far apart: it splits or joins one value "
      "both in halves and in pairs, or goes beyond widths of N/4 to 2N. Use one kind of split.",
      graph.name);
}

}  // namespace gemmsmith::epilogue
