#include "epilogue/lower.hpp"

#include <algorithm>
#include <map>

#include "core/fail.hpp"
#include "epilogue/builder.hpp"
#include "epilogue/lanes.hpp"

namespace gemmsmith::epilogue {
namespace {

using Kind = Operation::Kind;

/// Whether an error in an operand passes through `operation` in proportion, at most.
bool is_linear(const Operation& operation) {
  if (operation.kind == Kind::cast) return type_of(operation.dtype) == Type::real;
  if (operation.kind != Kind::function) return true;
  constexpr std::string_view names[] = {"+", "-", "*", "where", "minimum", "maximum", "abs"};
  return std::ranges::count(names, operation.function->info.name) != 0;
}

/// Per node, whether it reaches only 16-bit outputs, and those only through linear operations.
std::vector<bool> find_coarse_nodes(const NodeList& list, const std::vector<DType>& output_types) {
  std::vector<bool> coarse(list.nodes.size(), true);
  for (std::size_t i = 0; i < list.outputs.size(); ++i) {
    if (size_of(output_types[i]) != 2) coarse[list.outputs[i]] = false;
  }
  for (auto i = std::ssize(list.nodes) - 1; i >= 0; --i) {
    if (coarse[i] && is_linear(list.nodes[i].operation)) continue;
    for (const int operand : list.nodes[i].operands) coarse[operand] = false;
  }
  return coarse;
}

class Lowering {
 public:
  Lowering(const Graph& graph, const Widths& widths, const CallTypes& types)
      : list_(graph.expanded),
        widths_(widths),
        types_(types),
        assignment_(assign_lanes(graph, widths)),
        coarse_(find_coarse_nodes(list_, types.outputs)) {}

  Program run() && {
    for (const NodeLane& needed : assignment_.needed) values_[needed] = lower_node(needed.first, needed.second);
    for (int output = 0; output < std::ssize(list_.outputs); ++output) store(output);
    Program program = std::move(builder_).finish();
    program.acc_lanes = assignment_.acc_lanes;
    program.acc_interleaved = assignment_.acc_interleaved;
    return program;
  }

 private:
  int lower_node(int index, const Lane& lane) {
    const Node& node = list_.nodes[index];
    const Operation& operation = node.operation;
    std::vector<int> operands;
    for (const NodeLane& source : sources_of(node, lane).value_or(std::vector<NodeLane>())) {
      operands.push_back(values_.at(source));
    }
    switch (operation.kind) {
      case Kind::acc: return builder_.add({.kind = Instruction::Kind::acc, .lane = lane.first + lane.phase});
      case Kind::input: return input(node.input, lane);
      case Kind::constant: return builder_.constant(type_of(operation.dtype), operation.bits);
      case Kind::row: return index_value(Instruction::Kind::row);
      case Kind::column: return column(lane);
      case Kind::function: return builder_.apply(primitive_name(index), operands);
      case Kind::cast: return builder_.cast(operands[0], operation.dtype);
      case Kind::split:
      case Kind::join: break;
    }
    return operands[0];
  }

  std::string_view primitive_name(int index) const {
    const std::string_view name = list_.nodes[index].operation.function->info.name;
    const bool fast = types_.precision == Precision::fast;
    if (name == "activation_sigmoid") return fast || coarse_[index] ? "coarse_sigmoid" : "sigmoid";
    if (fast && name == "sigmoid") return "coarse_sigmoid";
    return fast && name == "tanh" ? "coarse_tanh" : name;
  }

  int input(int argument, const Lane& lane) {
    const auto [dtype, on_host] = types_.inputs[argument];
    if (widths_.inputs[argument] == any_width) return builder_.input({argument, 0, 1, dtype, on_host}, 0);
    return builder_.input({argument, lane.first, lane.stride, dtype}, lane.phase);
  }

  int index_value(Instruction::Kind kind) { return builder_.add({.kind = kind, .type = Type::integer}); }

  int column(const Lane& lane) {
    int value = index_value(Instruction::Kind::column);
    if (lane.stride != 1) value = builder_.apply("*", {value, builder_.integer(lane.stride)});
    if (lane.phase != 0) value = builder_.apply("+", {value, builder_.integer(lane.phase)});
    if (lane.first == 0) return value;
    const int start = builder_.apply("*", {index_value(Instruction::Kind::width), builder_.integer(lane.first)});
    return builder_.apply("+", {value, start});
  }

  void store(int output) {
    std::vector<int> values;
    for (const Lane& lane : assignment_.outputs[output]) {
      values.push_back(values_.at({list_.outputs[output], lane}));
      if (lane.phase + 1 < lane.stride) continue;
      builder_.store({output, lane.first, lane.stride, types_.outputs[output]}, values);
      values.clear();
    }
  }

  const NodeList& list_;
  const Widths& widths_;
  const CallTypes& types_;
  LaneAssignment assignment_;
  std::vector<bool> coarse_;
  Builder builder_;
  std::map<NodeLane, int> values_;
};

}  // namespace

Program lower(const Graph& graph, const Widths& widths, const CallTypes& types) {
  try {
    Program program = Lowering(graph, widths, types).run();
    program.activations = graph.activations;
    return program;
  } catch (const InvalidType& error) {
    fail<InvalidType>("{}: {}", graph.name, error.what());
  }
}

}  // namespace gemmsmith::epilogue
