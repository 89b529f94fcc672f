#include "problem/reuse.hpp"

#include <algorithm>

#include "epilogue/graph.hpp"

namespace gemmsmith::problem {

std::optional<Reuse> find_reuse(const Epilogue& epilogue, const Arguments& arguments) {
  const epilogue::Graph& graph = epilogue.graph();
  if (!graph.has_passes) return std::nullopt;
  const epilogue::NodeList& list = graph.written;
  const epilogue::Node& last = list.nodes[list.outputs.back()];
  const Dims& a = arguments.a.values().shape;
  const bool is_kept = last.operation.keepdims && last.operands.size() == 1 && list.outputs.size() > 1 &&
                       arguments.outputs.size() == list.outputs.size() &&
                       arguments.outputs.back().dtype == DType::float32;
  const bool is_plain = !a.empty() && a[-1] == 0 && !arguments.offsets && !arguments.k_offsets && !arguments.gather;
  if (!is_kept || !is_plain || !graph.quantized_outputs.empty() || graph.inputs.size() == epilogue::max_inputs)
    return std::nullopt;

  std::vector<Value> inputs, values, outputs;
  for (const std::string& name : graph.inputs) inputs.push_back(input(name));
  std::string name = "reduced";
  while (std::ranges::count(graph.inputs, name) != 0) name += '_';
  for (const epilogue::Node& node : list.nodes) {
    std::vector<Value> operands;
    operands.reserve(node.operands.size());
    for (const int operand : node.operands) operands.push_back(values[operand]);
    values.push_back(&node == &last ? input(name) : epilogue::make_value(node.operation, operands));
  }
  for (const int output : std::span(list.outputs).first(list.outputs.size() - 1)) outputs.push_back(values[output]);

  Reuse reuse{{Epilogue(inputs, {graph.outputs.back()}, graph.name), arguments}, {{}, arguments}, {}};
  reuse.first.arguments.outputs = {arguments.outputs.back()};
  inputs.push_back(input(name));
  reuse.second.epilogue = Epilogue(inputs, outputs, graph.name);
  reuse.second.arguments.inputs.emplace_back(arguments.outputs.back());
  outputs.push_back(graph.outputs.back());
  reuse.both = {Epilogue(inputs, outputs, graph.name), reuse.second.arguments};
  reuse.second.arguments.outputs.pop_back();
  return reuse.both.epilogue.graph().has_passes ? std::nullopt : std::optional(reuse);
}

Validated validate(const Reuse& reuse, const Options& options) {
  const int read = Slot::first_input + static_cast<int>(reuse.first.arguments.inputs.size());
  const int written = Slot::first_output + static_cast<int>(reuse.second.arguments.outputs.size());
  const auto validated = [&](const Reuse::Pass& pass) {
    Validated own = Problem(pass.epilogue, pass.arguments, options).validated();
    for (Matrix& input : own.task.product.inputs) input.slot = input.slot == read ? written : input.slot;
    return own;
  };
  Validated all = validated(reuse.second);
  Product first = validated(reuse.first).task.product;
  for (Matrix& output : first.outputs) output.slot = written;
  all.preparations.push_back({first, "find the reduction that the epilogue uses again"});

  Product& both = all.in_one_pass.emplace(validated(reuse.both).task.product);
  for (std::size_t i = 0; i < both.inputs.size(); ++i) {
    if (both.inputs[i].slot == written) both.epilogue.inputs[i].role = epilogue::Port::Role::last_store;
  }
  return all;
}

}  // namespace gemmsmith::problem
