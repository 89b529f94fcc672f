// Turns expressions into an `Epilogue`.

#include "epilogue/graph.hpp"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "core/fail.hpp"
#include "epilogue/quantize.hpp"

namespace gemmsmith {
namespace epilogue {
namespace {

using Kind = Operation::Kind;

class Flattener {
 public:
  Flattener(const Graph& graph, bool expand) : graph_(graph), expand_(expand) {}

  NodeList flatten(const std::vector<Value>& outputs) && {
    for (const Value& output : outputs) list_.outputs.push_back(visit(output));
    return std::move(list_);
  }

 private:
  int visit(const Value& value) {
    const Expression& expression = value.expression();
    if (const auto seen = visited_.find(&expression); seen != visited_.end()) return seen->second;
    Node node{expression.operation, {}};
    for (const Value& operand : expression.operands) {
      if (operand.expression().operation.kind == Kind::quantize) {
        fail(
            "{}: the epilogue uses a result of quantize again, but that can only be an output. Use the value that it "
            "quantizes, or cast.",
            graph_.name);
      }
      node.operands.push_back(visit(operand));
    }
    if (node.operation.kind == Kind::input) node.input = position_of(node.operation.input_name);

    const Function* function = node.operation.function;
    const bool composed = expand_ && function != nullptr && function->compose != nullptr;
    const int index = composed ? visit_composition(function->compose(expression.operands)) : add(std::move(node));
    return visited_[&expression] = index;
  }

  int visit_composition(const Value& composition) {
    compositions_.push_back(composition);  // `visited_` holds addresses, which must not be used again.
    return visit(composition);
  }

  int add(Node node) {
    const auto [entry, is_new] = positions_.emplace(node, list_.nodes.size());
    if (is_new) list_.nodes.push_back(std::move(node));
    if (!expand_ && list_.nodes.size() > max_nodes) {
      fail("{}: an epilogue may have at most {} nodes, and this one has more. Split it in two.", graph_.name,
           max_nodes);
    }
    return entry->second;
  }

  int position_of(const std::string& name) const {
    const auto found = std::ranges::find(graph_.inputs, name);
    if (found == graph_.inputs.end()) {
      fail("{}: the outputs use the input '{}', which is not among the inputs. Add it to them.", graph_.name, name);
    }
    return static_cast<int>(found - graph_.inputs.begin());
  }

  const Graph& graph_;
  bool expand_;
  NodeList list_;
  std::unordered_map<const Expression*, int> visited_;
  std::map<Node, int> positions_;
  std::vector<Value> compositions_;
};

/// Rebuilds a graph's expressions over other leaves. Those that were shared stay so.
struct Substitution {
  const Graph& graph;
  const Value& product;
  const std::vector<Value>& inputs;
  std::unordered_map<const Expression*, Value> rebuilt = {};

  std::vector<Value> of(std::vector<Value> values) {
    for (Value& value : values) value = of(value.expression());
    return values;
  }

  Value of(const Expression& expression) {
    const Operation& operation = expression.operation;
    if (operation.kind == Kind::acc) return product;
    if (operation.kind == Kind::input)
      return inputs[std::ranges::find(graph.inputs, operation.input_name) - graph.inputs.begin()];
    if (const auto found = rebuilt.find(&expression); found != rebuilt.end()) return found->second;
    return rebuilt.emplace(&expression, make_value(operation, of(expression.operands))).first->second;
  }
};

std::vector<std::string> names_of(const std::vector<Value>& inputs, std::string_view call) {
  if (inputs.size() > max_inputs) {
    fail("{}: the epilogue has {} inputs, but the limit is {}. Combine some beforehand.", call, inputs.size(),
         max_inputs);
  }
  std::vector<std::string> names;
  for (const Value& input : inputs) {
    const Operation& operation = input.expression().operation;
    if (operation.kind != Kind::input) {
      fail("{}: input {} is a computed value. Inputs must come straight from input(name).", call, names.size());
    }
    if (std::ranges::count(names, operation.input_name) != 0) {
      fail("{}: two inputs are named '{}'. Give each its own name.", call, operation.input_name);
    }
    names.push_back(operation.input_name);
  }
  return names;
}

bool needs_own_pass(const Node& node, const NodeList& list) {
  const Operation& operation = node.operation;
  return operation.kind == Kind::heads || operation.kind == Kind::join_heads ||
         (operation.kind == Kind::reduce && operation.reducer->gives_index) ||
         std::ranges::any_of(node.operands, [&](int i) { return list.nodes[i].operation.kind == Kind::reduce; });
}

std::shared_ptr<const Graph> make_graph(const std::vector<Value>& inputs, const std::vector<Value>& outputs,
                                        std::string_view name) {
  if (outputs.empty() || outputs.size() > max_outputs) {
    fail("{}: the epilogue has {} outputs, but it must have from 1 to {}.", name, outputs.size(), max_outputs);
  }
  auto graph = std::make_shared<Graph>();
  graph->name = name;
  graph->inputs = names_of(inputs, name);
  const NodeList& written = graph->written = Flattener(*graph, false).flatten(outputs);
  graph->quantized_outputs = find_quantized_outputs(written, name);
  graph->text = print(written, graph->inputs);
  if (graph->text.size() > max_text_bytes) {
    fail("{}: the epilogue takes {} bytes as text, but the limit is {}. Shorten its inputs' names.", name,
         graph->text.size(), max_text_bytes);
  }
  graph->expanded = Flattener(*graph, true).flatten(outputs);
  graph->outputs = outputs;
  graph->input_is_used.resize(inputs.size());
  const auto use = [&](int index) {
    if (written.nodes[index].input >= 0) graph->input_is_used[written.nodes[index].input] = true;
  };
  std::ranges::for_each(written.outputs, use);
  for (const Node& node : written.nodes) {
    std::ranges::for_each(elementwise_operands(node), use);
    graph->has_parts = graph->has_parts || node.operation.kind == Kind::part;
    graph->has_passes = graph->has_passes || graph->has_parts || needs_own_pass(node, written);
    const Function* function = node.operation.function;
    if (function != nullptr && function->info.is_activation &&
        std::ranges::count(graph->activations, function->info.name) == 0) {
      graph->activations.emplace_back(function->info.name);
    }
  }
  return graph;
}

}  // namespace

std::span<const int> elementwise_operands(const Node& node) {
  const bool has_one =
      node.operation.kind == Kind::cast || node.operation.kind == Kind::reduce || node.operation.block();
  return std::span(node.operands).first(has_one ? 1 : node.operands.size());
}

}  // namespace epilogue

Epilogue::Epilogue() {
  static const auto identity = epilogue::make_graph({}, {acc()}, "matmul");
  graph_ = identity;
}

Epilogue::Epilogue(const std::vector<Value>& inputs, const std::vector<Value>& outputs, std::string_view name)
    : graph_(epilogue::make_graph(inputs, outputs, name)) {}

const std::string& Epilogue::name() const { return graph_->name; }
const std::string& Epilogue::text() const { return graph_->text; }
const std::vector<std::string>& Epilogue::inputs() const { return graph_->inputs; }
const std::vector<QuantizedOutput>& Epilogue::quantized_outputs() const { return graph_->quantized_outputs; }
int Epilogue::output_count() const { return static_cast<int>(graph_->expanded.outputs.size()); }
bool Epilogue::reads_elementwise(int input) const { return graph_->input_is_used.at(input); }

bool Epilogue::is_elementwise() const {
  using Kind = epilogue::Operation::Kind;
  return !graph_->has_passes && std::ranges::none_of(graph_->expanded.nodes, [](const epilogue::Node& node) {
    const Kind kind = node.operation.kind;
    return kind == Kind::reduce || kind == Kind::quantize || (kind == Kind::cast && node.operands.size() > 1);
  });
}

std::vector<Value> Epilogue::apply(const Value& product, const std::vector<Value>& inputs) const {
  if (inputs.size() != graph_->inputs.size())
    fail("{}: got {} input(s), but the epilogue takes {}.", graph_->name, inputs.size(), graph_->inputs.size());
  return epilogue::Substitution{*graph_, product, inputs}.of(graph_->outputs);
}

}  // namespace gemmsmith
