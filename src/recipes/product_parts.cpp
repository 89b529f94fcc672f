// An epilogue that takes `parts` of a concat is a product for each part, with the outputs that follow from that part.

#include <algorithm>
#include <map>
#include <memory>

#include "core/fail.hpp"
#include "recipes/product.hpp"

namespace gemmsmith::recipes {
namespace {

using Kind = epilogue::Operation::Kind;

/// The part that each output follows from.
std::vector<int> parts_of_outputs(const epilogue::Graph& graph, const Argument& b) {
  constexpr int none = -1;
  const bool is_along_n = work::joint_of(b.operand()) == -1 && b.operand().continuation() != nullptr;
  const auto count = static_cast<int>(is_along_n ? b.part_sizes.size() : 0);
  const auto is_whole = [&](int node) { return graph.written.nodes[node].operation.kind == Kind::acc; };
  const auto refuse_whole = [&] {
    fail("{}: the epilogue uses both 'acc' and its parts. Take each output from one part.", graph.name);
  };
  std::vector<int> of_node;
  for (const epilogue::Node& node : graph.written.nodes) {
    const epilogue::Operation& operation = node.operation;
    if (operation.kind == Kind::part && operation.parts != count) {
      fail("{}: the epilogue takes {} parts, so 'b' must be a concat of that many along N, but it is {}.", graph.name,
           operation.parts, is_along_n ? fmt::format("one of {}", count) : "no such concat");
    }
    if (operation.kind == Kind::part && !is_whole(node.operands[0])) refuse_whole();
    int own = operation.kind == Kind::part ? operation.part : none;
    for (const int operand : operation.kind == Kind::part ? std::vector<int>() : node.operands) {
      if (is_whole(operand)) refuse_whole();
      if (own != none && of_node[operand] != none && of_node[operand] != own) {
        fail("{}: a value follows from parts {} and {}, but each part has outputs of its own. Use halves or pairs.",
             graph.name, own, of_node[operand]);
      }
      own = std::max(own, of_node[operand]);
    }
    of_node.push_back(own);
  }
  std::vector<int> parts;
  for (const int output : graph.written.outputs) {
    if (is_whole(output)) refuse_whole();
    if (of_node[output] == none)
      fail("{}: output {} follows from no part, so it has no columns. Leave it out.", graph.name, parts.size());
    parts.push_back(of_node[output]);
  }
  return parts;
}

/// `value`, with the whole product in place of a part. It notes the inputs that it meets.
Value of_own_product(const Value& value, std::map<const epilogue::Expression*, Value>& rebuilt,
                     std::map<std::string, Value>& inputs) {
  const epilogue::Expression& expression = value.expression();
  if (expression.operation.kind == Kind::part) return acc();
  if (expression.operation.kind == Kind::input) inputs.emplace(expression.operation.input_name, value);
  if (const auto found = rebuilt.find(&expression); found != rebuilt.end()) return found->second;
  std::vector<Value> operands = expression.operands;
  for (Value& operand : operands) operand = of_own_product(operand, rebuilt, inputs);
  return rebuilt.emplace(&expression, epilogue::make_value(expression.operation, operands)).first->second;
}

struct PartProduct {
  /// A call of it alone, whose results start with its `outputs`.
  Call call(Builder& builder) const {
    Call own{builder, *stage, roles.inputs};
    own.arguments.insert(own.arguments.end(), {roles.a, roles.b});
    return own;
  }

  Roles roles;
  std::unique_ptr<work::Stage> stage = std::make_unique<work::Stage>();
  /// The positions of its outputs among the whole epilogue's.
  std::vector<std::size_t> outputs = {};
};

/// Those that have an output.
std::vector<PartProduct> part_products(const Call& call, const Roles& whole) {
  const epilogue::Graph& graph = whole.epilogue.graph();
  const std::vector<int> parts = parts_of_outputs(graph, whole.b);
  std::vector<PartProduct> products;
  for (int part = 0; part < std::ssize(whole.b.part_sizes); ++part) {
    if (std::ranges::count(parts, part) == 0) continue;
    PartProduct& own = products.emplace_back(whole);
    own.stage->options = call.stage.options;
    own.stage->options.zero_unused_rows.reset();
    std::map<const epilogue::Expression*, Value> rebuilt;
    std::map<std::string, Value> used;
    std::vector<Value> values, inputs;
    for (std::size_t output = 0; output < parts.size(); ++output) {
      if (parts[output] != part) continue;
      const std::vector<std::optional<DType>>& types = call.stage.out_dtypes;
      if (const std::size_t at = types.size() == 1 ? 0 : output; !types.empty())
        own.stage->out_dtypes.push_back(at < types.size() ? types[at] : std::nullopt);
      own.stage->options.zero_unused_rows[values.size()] = call.stage.options.zero_unused_rows[output];
      own.outputs.push_back(output);
      values.push_back(of_own_product(graph.outputs[output], rebuilt, used));
    }
    own.roles.inputs.clear();
    for (std::size_t i = 0; i < graph.inputs.size(); ++i) {
      if (!used.contains(graph.inputs[i])) continue;
      inputs.push_back(used.at(graph.inputs[i]));
      own.roles.inputs.push_back(whole.inputs[i]);
    }
    own.roles.epilogue = Epilogue(inputs, values, fmt::format("{}: part {}", graph.name, part));
    own.roles.b = whole.b.part(part);
  }
  return products;
}

bool reads(const Roles& roles, int root) {
  return std::ranges::any_of(roles.inputs, [&](const Argument& input) {
    return input.value && work::root_of(input.value->values().data) == root;
  });
}

}  // namespace

void forward_in_parts(Call& call, const Roles& roles) {
  const std::vector<PartProduct> products = part_products(call, roles);
  call.outputs.resize(roles.epilogue.output_count());
  call.builder.side_by_side(static_cast<int>(products.size()), [&](int index) {
    const PartProduct& product = products[index];
    Call own = product.call(call.builder);
    // Its kept results follow those of the parts before it, and the caller may have given any of them.
    const auto place_of = [&, kept = call.outputs.size()](std::size_t i) {
      return i < product.outputs.size() ? product.outputs[i] : kept + i - product.outputs.size();
    };
    while (place_of(own.given.size()) < call.given.size()) own.given.push_back(call.given[place_of(own.given.size())]);
    forward_product(own, product.roles);
    for (std::size_t i = 0; i < own.outputs.size(); ++i) {
      Output& output = i < product.outputs.size() ? call.outputs[place_of(i)] : call.outputs.emplace_back();
      output = own.outputs[i];
      if (!output.kind.is_kept) output.name = fmt::format("'out[{}]'", place_of(i));
      for (const PartProduct& other : products)
        std::erase_if(output.in_place, [&](int root) { return &other != &product && reads(other.roles, root); });
    }
  });
}

void backward_in_parts(Call& call, const Roles& roles) {
  std::size_t next_kept = roles.epilogue.output_count();
  for (const PartProduct& product : part_products(call, roles)) {
    // Only its forward pass knows how many results it keeps. Nothing reads those jobs, so they are dropped.
    Call own = product.call(call.builder);
    forward_product(own, product.roles);
    if (!own.is_training()) continue;
    for (std::size_t i = 0; i < own.outputs.size(); ++i) {
      const std::size_t place = i < product.outputs.size() ? product.outputs[i] : next_kept++;
      own.results.push_back(call.results[place]);
      own.cotangents.push_back(call.cotangents[place]);
    }
    own.outputs.clear();
    if (std::ranges::any_of(own.cotangents, [](const auto& cotangent) { return cotangent.has_value(); }))
      backward_product(own, product.roles);
  }
}

}  // namespace gemmsmith::recipes
