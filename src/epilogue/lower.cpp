#include "epilogue/lower.hpp"

#include <algorithm>
#include <map>

#include "core/fail.hpp"
#include "epilogue/builder.hpp"
#include "epilogue/integers.hpp"
#include "epilogue/quantize.hpp"
#include "epilogue/stochastic.hpp"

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

/// Per node, whether it reaches only narrow float outputs, and those only through linear operations.
std::vector<bool> find_narrow_nodes(const NodeList& list, const std::vector<CallTypes::Output>& outputs) {
  std::vector<bool> narrow(list.nodes.size(), true);
  for (std::size_t i = 0; i < list.outputs.size(); ++i) {
    if (!is_narrow_float(outputs[i].dtype)) narrow[list.outputs[i]] = false;
  }
  for (auto i = std::ssize(list.nodes) - 1; i >= 0; --i) {
    if (narrow[i] && is_linear(list.nodes[i].operation)) continue;
    for (const int operand : list.nodes[i].operands) narrow[operand] = false;
  }
  return narrow;
}

/// A number that needs 64 bits counts as a float here, as int32 could not store what is made of it.
Type type_of_input(const CallTypes::Input& input) {
  return input.on_host && input.dtype == DType::int64 ? Type::real : type_of(input.dtype);
}

Type type_of_node(const Node& node, const std::vector<Type>& operands) {
  const Operation& operation = node.operation;
  if (operation.kind == Kind::row || operation.kind == Kind::column) return Type::integer;
  if (operation.kind == Kind::split || operation.kind == Kind::join) return std::ranges::max(operands);
  if (operation.kind != Kind::function) return operation.dtype == DType::int64 ? Type::real : type_of(operation.dtype);
  const Primitive* primitive = find_primitive(operation.function->info.name, operands);
  return primitive != nullptr ? primitive->result() : Type::real;
}

class Lowering {
 public:
  Lowering(const Graph& graph, const Widths& widths, const LaneAssignment& lanes, const CallTypes& types)
      : list_(graph.expanded),
        widths_(widths),
        types_(types),
        assignment_(lanes),
        only_narrow_(find_narrow_nodes(list_, types.outputs)) {}

  Program run() && {
    for (const NodeLane& needed : assignment_.needed) values_[needed] = lower_node(needed.first, needed.second);
    for (int output = 0; output < std::ssize(list_.outputs); ++output) store(output);
    Program program = std::move(builder_).finish();
    program.acc_lanes = assignment_.acc_lanes;
    program.acc_interleaved = assignment_.acc_interleaved;
    program.acc_type = types_.corrections.type;
    return program;
  }

 private:
  Lowered lower_node(int index, const Lane& lane) {
    const Node& node = list_.nodes[index];
    const Operation& operation = node.operation;
    std::vector<Lowered> operands;
    for (const NodeLane& source : sources_of(node, lane).value_or(std::vector<NodeLane>())) {
      operands.push_back(values_.at(source));
    }
    switch (operation.kind) {
      case Kind::acc: return {product(lane.first + lane.phase)};
      case Kind::input: return input(node.input, lane);
      case Kind::constant: return constant(operation);
      case Kind::row: return {index_value(Instruction::Kind::row)};
      case Kind::column: return {column(lane)};
      case Kind::function: return wide_.apply(primitive_name(index), operands);
      case Kind::cast: return {cast(node, wide_.narrowed(operands[0], type_of(operation.dtype)), lane)};
      case Kind::quantize:
        return operation.finds_scales() ? Lowered{real(operands[0])} : Lowered{quantized(node, operands, lane)};
      case Kind::reduce: {
        const int value = real(operands[0]);
        return {operation.reducer->term.empty() ? value : builder_.apply(operation.reducer->term, {value})};
      }
      case Kind::split:
      case Kind::join:
      case Kind::part:
      case Kind::heads:
      case Kind::join_heads: break;
    }
    return operands[0];
  }

  int real(const Lowered& value) { return builder_.convert(wide_.narrowed(value, Type::real), Type::real); }

  int read(const Corrections::Ports& ports, int lane) {
    return ports.size() > 1 ? builder_.input(ports[lane], 0) : builder_.input(ports[0], lane % ports[0].lanes);
  }

  int product(int lane) {
    const Corrections& ports = types_.corrections;
    int value = shifted_sums(lane, ports.type);
    if (ports.type == Type::integer && !(ports.a_zero_point.empty() && ports.b_zero_point.empty())) {
      // Zero points can take the sum past int32. It is exact unless it has wrapped, which an estimate shows.
      const int estimate = shifted_sums(lane, Type::real);
      const int fits = builder_.apply("<", {builder_.apply("abs", {estimate}), builder_.real(0x1p30F)});
      value = builder_.apply("where", {fits, builder_.convert(value, Type::real), estimate});
    }
    for (const Corrections::Ports* scales :
         {&ports.b_scales, &ports.b_global_scale, &ports.a_scales, &ports.a_global_scale}) {
      if (!scales->empty()) value = builder_.apply("*", {value, read(*scales, lane)});
    }
    return value;
  }

  /// The sums of the values less their zero points, computed in `type`.
  int shifted_sums(int lane, Type type) {
    const Corrections& ports = types_.corrections;
    const auto term = [&](const Corrections::Ports& some) {
      const int value = read(some, lane);
      return type == ports.type ? value : builder_.convert(value, type);
    };
    const auto less = [&](int value, const Corrections::Ports& zero_point, int sums) {
      return builder_.apply("-", {value, builder_.apply("*", {term(zero_point), sums})});
    };
    int value = builder_.add({.kind = Instruction::Kind::acc, .type = ports.type, .lane = lane});
    if (!ports.a_zero_point.empty()) value = less(value, ports.a_zero_point, term(ports.b_sums));
    if (ports.b_zero_point.empty()) return value;
    const int sums = term(ports.a_sums);
    return less(value, ports.b_zero_point,
                ports.depth.empty() ? sums : less(sums, ports.a_zero_point, term(ports.depth)));
  }

  /// With a given scale.
  int quantized(const Node& node, const std::vector<Lowered>& operands, const Lane& lane) {
    const Operation& operation = node.operation;
    const int value = wide_.narrowed(operands[0], Type::real);
    const int scale = operation.block() ? block_scale(node, lane) : wide_.narrowed(operands[1], Type::real);
    const int scaled = operation.dtype == DType::int8
                           ? builder_.apply("/", {value, scale})
                           : builder_.apply("*", {value, builder_.apply("/", {builder_.real(1), scale})});
    return builder_.cast(scaled, operation.dtype);
  }

  int block_scale(const Node& node, const Lane& lane) {
    const int argument = list_.nodes[node.operands[1]].input;
    Port port{argument, lane.first, lane.stride, types_.inputs[argument].dtype};
    port.block = node.operation.block();
    return builder_.input(port, lane.phase);
  }

  std::string_view primitive_name(int index) const {
    const std::string_view name = list_.nodes[index].operation.function->info.name;
    const bool fast = types_.precision == Precision::fast;
    if (name == "activation_sigmoid")
      return fast ? "coarse_sigmoid" : only_narrow_[index] ? "short_sigmoid" : "sigmoid";
    if (fast && name == "sigmoid") return "coarse_sigmoid";
    return fast && name == "tanh" ? "coarse_tanh" : name;
  }

  Lowered constant(const Operation& operation) {
    if (operation.is_unsigned) return {builder_.real(real_value(operation))};
    if (type_of(operation.dtype) == Type::integer) return wide_.literal(static_cast<std::int64_t>(operation.bits));
    return {builder_.constant(type_of(operation.dtype), static_cast<std::uint32_t>(operation.bits))};
  }

  int cast(const Node& node, int value, const Lane& lane) {
    if (node.operands.size() == 1) return builder_.cast(value, node.operation.dtype);
    const Node& seed = list_.nodes[node.operands[1]];
    const int row = builder_.input({.argument = -1, .dtype = DType::int32, .role = Port::Role::row_counter}, 0);
    const RandomKey key{seed_word(seed, Port::Role::low_word), seed_word(seed, Port::Role::high_word), row,
                        column(lane)};
    return round_stochastically(builder_, value, node.operation.dtype, key);
  }

  int seed_word(const Node& seed, Port::Role role) {
    const bool high = role == Port::Role::high_word;
    if (seed.input < 0) return builder_.integer(static_cast<int>(seed.operation.bits >> (high ? 32 : 0)));
    const auto [dtype, on_host] = types_.inputs[seed.input];
    if (high && !on_host && dtype == DType::int32) {
      return builder_.apply("-", {builder_.apply("<", {seed_word(seed, Port::Role::low_word), builder_.integer(0)})});
    }
    return builder_.input({.argument = seed.input, .dtype = DType::int32, .on_host = on_host, .role = role}, 0);
  }

  Lowered input(int argument, const Lane& lane) {
    const auto [dtype, on_host] = types_.inputs[argument];
    // An integer from the host that only meets floats becomes this one, in the place that a float would have had.
    if (on_host) builder_.input({.argument = argument, .on_host = true}, 0);
    const bool is_level = widths_.inputs[argument] == any_width;
    const Port port{argument, is_level ? 0 : lane.first, is_level ? 1 : lane.stride, dtype, on_host};
    if (dtype == DType::int64) return wide_.input(port, is_level ? 0 : lane.phase);
    return {.low = builder_.input(port, is_level ? 0 : lane.phase), .is_number = on_host && dtype == DType::int32};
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

  /// An output's store, without its columns and values.
  Store store_for(int output) const {
    Store store{{.argument = output, .dtype = types_.outputs[output].dtype}, {}};
    const Node& node = list_.nodes[list_.outputs[output]];
    if (node.operation.finds_scales())
      store.quantizing = quantizing_rule(node.operation.format, node.operation.power_of_two);
    if (node.operation.kind != Kind::reduce) return store;
    store.port.fold = fold_of(*node.operation.reducer);
    store.start = node.operation.reducer->start;
    if (node.operands.size() == 1) return store;
    const Node& initial = list_.nodes[node.operands[1]];
    if (initial.input < 0) {
      const float constant = real_value(initial.operation);
      const bool is_identity = store.start == store.port.fold->identity;
      store.start = is_identity ? constant : static_cast<float>(store.port.fold->combine_on_cpu(constant, store.start));
    } else {
      const auto [dtype, on_host] = types_.inputs[initial.input];
      store.initial = Port{.argument = initial.input, .dtype = on_host ? DType::float32 : dtype, .on_host = on_host};
    }
    return store;
  }

  void store(int output) {
    const Operation& last = list_.nodes[list_.outputs[output]].operation;
    if (last.finds_scales() && last.part > 0) return;
    Store store = store_for(output);
    const bool as_one = types_.outputs[output].reduces_columns;
    for (const Lane& lane : assignment_.outputs[output]) {
      const int value = wide_.narrowed(values_.at({list_.outputs[output], lane}), type_of(store.port.dtype));
      if (as_one && !store.values.empty()) {
        store.values = {builder_.apply(store.port.fold->combine, {store.values.front(), value})};
      } else {
        store.values.push_back(value);
      }
      if (as_one || lane.phase + 1 < lane.stride) continue;
      store.port.first = lane.first;
      store.port.lanes = lane.stride;
      builder_.store(store);
      store.values.clear();
    }
    if (as_one) builder_.store(store);
  }

  const NodeList& list_;
  const Widths& widths_;
  const CallTypes& types_;
  const LaneAssignment& assignment_;
  std::vector<bool> only_narrow_;
  Builder builder_;
  WideBuilder wide_{builder_};
  std::map<NodeLane, Lowered> values_;
};

}  // namespace

std::vector<DType> output_types(const Graph& graph, Type acc, const std::vector<CallTypes::Input>& inputs) {
  std::vector<Type> types;
  std::vector<bool> is_wide;
  for (const Node& node : graph.expanded.nodes) {
    std::vector<Type> operands;
    bool reads_wide = node.input >= 0 && inputs[node.input].dtype == DType::int64;
    for (const int operand : node.operands) {
      operands.push_back(types[operand]);
      reads_wide = reads_wide || is_wide[operand];
    }
    const Kind kind = node.operation.kind;
    types.push_back(kind == Kind::acc ? acc
                    : node.input >= 0 ? type_of_input(inputs[node.input])
                                      : type_of_node(node, operands));
    is_wide.push_back(reads_wide && types.back() == Type::integer && kind != Kind::cast);
  }
  std::vector<DType> stored;
  stored.reserve(graph.expanded.outputs.size());
  for (const int node : graph.expanded.outputs) {
    stored.push_back(types[node] == Type::real ? DType::float32 : is_wide[node] ? DType::int64 : DType::int32);
  }
  return stored;
}

Program finishing_program(const Store& reduced) {
  Builder builder;
  const std::string_view fold = reduced.port.fold->combine;
  int value =
      builder.apply(fold, {builder.input({.argument = -1, .fold = reduced.port.fold}, 0), builder.real(reduced.start)});
  if (const std::optional<Port>& port = reduced.initial) {
    WideBuilder wide(builder);
    const int initial =
        port->dtype == DType::int64 ? wide.narrowed(wide.input(*port, 0), Type::real) : builder.input(*port, 0);
    value = builder.apply(fold, {value, initial});
  }
  builder.store({{.dtype = reduced.port.dtype}, {value}});
  return std::move(builder).finish();
}

Program lower(const Graph& graph, const Widths& widths, const LaneAssignment& lanes, const CallTypes& types) {
  try {
    Program program = Lowering(graph, widths, lanes, types).run();
    program.activations = graph.activations;
    return program;
  } catch (const InvalidType& error) {
    fail<InvalidType>("{}: {}", graph.name, error.what());
  }
}

}  // namespace gemmsmith::epilogue
