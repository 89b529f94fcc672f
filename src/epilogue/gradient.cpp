// Derives the backward pass of a whole fused call.

#include "epilogue/gradient.hpp"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "core/fail.hpp"
#include "epilogue/gradient_tape.hpp"
#include "epilogue/gradient_types.hpp"
#include "epilogue/lanes.hpp"
#include "epilogue/widths.hpp"

namespace gemmsmith::epilogue {
namespace {

using Kind = Operation::Kind;

const Operation& operation_of(const Value& value) { return value.expression().operation; }

struct Reads {
  bool acc = false;
  std::set<std::string> inputs;
};

Reads reads_of(std::vector<Value> pending) {
  Reads reads;
  const std::vector<Value> roots = pending;  // `seen` holds addresses, which must not be used again.
  std::unordered_set<const Expression*> seen;
  while (!pending.empty()) {
    const Expression& expression = pending.back().expression();
    pending.pop_back();
    if (!seen.insert(&expression).second) continue;
    reads.acc = reads.acc || expression.operation.kind == Kind::acc;
    if (expression.operation.kind == Kind::input) reads.inputs.insert(expression.operation.input_name);
    pending.insert(pending.end(), expression.operands.begin(), expression.operands.end());
  }
  return reads;
}

std::vector<Value> inputs_of(const Graph& graph) {
  std::vector<Value> inputs;
  inputs.reserve(graph.inputs.size());
  for (const std::string& name : graph.inputs) inputs.push_back(input(name));
  return inputs;
}

bool is_quantized(const Value& output) { return operation_of(output).kind == Kind::quantize; }

/// The outputs, with the value that it takes in place of each reduction and quantization.
std::vector<Value> elementwise_outputs(const Graph& graph) {
  std::vector<Value> values = graph.outputs;
  for (Value& value : values) {
    if (operation_of(value).kind == Kind::reduce || is_quantized(value))
      value = Value(value.expression().operands.front());
  }
  return values;
}

/// Adds up the lanes of `value`, which leaves it as wide as the base.
Value folded(Value value, Layout layout) {
  for (; layout.lanes > layout.stride; layout.lanes /= 2) value = halves(value).first + halves(value).second;
  for (; layout.stride > 1; layout.stride /= 2) value = pairs(value)[0] + pairs(value)[1];
  return value;
}

class Differentiation {
 public:
  Differentiation(const Epilogue& epilogue, const GradientRequest& request)
      : graph_(epilogue.graph()),
        request_(request),
        inputs_(inputs_of(graph_)),
        values_(elementwise_outputs(graph_)),
        tape_(values_, {}),
        arguments_(inputs_) {
    result_.forward = epilogue;
    find_layouts();
    for (std::size_t i = 0; i < request.wanted.size(); ++i) {
      sources_.push_back(request.wanted[i] ? tape_.find(i == 0 ? acc() : inputs_[i - 1]) : -1);
    }
  }

  Gradient run() && {
    for (int output = 0; output < output_count(); ++output) result_.reduced.push_back(reduction(output));
    save_product();
    if (const std::vector<Value> operands = operands_of_maxima(tape_); !operands.empty()) {
      result_.unreduced = pass(operands, "unreduced");
    }
    derive_backward();
    const bool is_in_range = request_.gradient_type != DType::float16 || keeps_magnitudes(differentiable_outputs());
    result_.product_gradient_type = is_in_range ? request_.gradient_type : DType::float32;
    return std::move(result_);
  }

 private:
  int output_count() const { return static_cast<int>(values_.size()); }

  std::vector<Value> differentiable_outputs() const {
    std::vector<Value> outputs = graph_.outputs;
    std::erase_if(outputs, is_quantized);
    return outputs;
  }

  bool is_per_group(std::size_t input) const { return !request_.per_group.empty() && request_.per_group[input]; }
  /// Of what an input broadcasts against.
  int rank_of(std::size_t input) const { return is_per_group(input) ? 2 : request_.rank; }

  void find_layouts() {
    const Epilogue elementwise(inputs_, values_, graph_.name);
    std::vector<std::int64_t> columns;
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      const Dims& shape = request_.input_shapes[i];
      const bool is_used = elementwise.graph().input_is_used[i];
      columns.push_back(shape.empty() || !is_used ? 1 : shape[-1]);
    }
    widths_ = infer_widths(elementwise.graph(), request_.n, columns);
    const LaneAssignment assignment = assign_lanes(elementwise.graph(), widths_, /*prefer_panels=*/false);
    product_layout_ = {assignment.acc_lanes, 1};
    for (const auto& lanes : assignment.outputs) layouts_.push_back({lanes.front().lanes, lanes.front().stride});
  }

  std::optional<Gradient::Reduction> reduction(int output) const {
    const Expression& expression = graph_.outputs[output].expression();
    const Operation& operation = expression.operation;
    if (operation.kind != Kind::reduce) return std::nullopt;
    Gradient::Reduction found{operation.reducer};
    found.per_group = operation.per_group;
    found.columns = widths_.columns(widths_.outputs[output]);
    if (expression.operands.size() == 1) return found;
    const Operation& initial = operation_of(expression.operands[1]);
    if (initial.kind == Kind::constant) {
      found.initial_constant = real_value(initial);
    } else {
      found.initial_input = std::ranges::find(graph_.inputs, initial.input_name) - graph_.inputs.begin();
    }
    return found;
  }

  std::vector<Value> operands_of_maxima(const Tape& tape) const {
    std::vector<Value> operands;
    for (int i = 0; i < output_count(); ++i) {
      const Operation& operation = operation_of(graph_.outputs[i]);
      if (operation.kind != Kind::reduce || operation.reducer->is_linear()) continue;
      operands.push_back(tape.value(tape.outputs()[i]));
    }
    return operands;
  }

  /// Whether some pass would read acc, if every output that can have a cotangent had one.
  bool needs_product(const Tape& tape) const {
    std::vector<Cotangents> cotangents(values_.size());
    for (int i = 0; i < output_count(); ++i) {
      if (!is_quantized(graph_.outputs[i])) cotangents[i].emplace(Layout{}, 1.0);
    }
    std::vector<Value> computed = operands_of_maxima(tape);
    for (const Cotangents& found : tape.pull_back(cotangents, sources_)) {
      for (const auto& [layout, term] : found) computed.push_back(term);
    }
    return reads_of(computed).acc;
  }

  /// Outputs whose stored values can be read back as they were computed, nearest to the product first.
  std::vector<int> reusable_outputs() const {
    const int product = tape_.find(acc());
    const std::vector<bool> is_real = tape_.leading_to(std::span(&product, 1));
    std::vector<int> outputs;
    for (int i = 0; i < output_count(); ++i) {
      const Expression& expression = values_[i].expression();
      const bool is_stochastic = expression.operation.kind == Kind::cast && expression.operands.size() > 1;
      const bool is_stored = !result_.reduced[i] && !is_quantized(graph_.outputs[i]);
      if (request_.reusable[i] && is_stored && !is_stochastic && is_real[tape_.outputs()[i]]) {
        outputs.push_back(i);
      }
    }
    std::ranges::stable_sort(outputs, {}, [&](int output) { return step_held_by(output); });
    return outputs;
  }

  /// An output that is a cast of a float to float32 holds what was cast.
  int step_held_by(int output) const {
    const Expression& expression = values_[output].expression();
    const bool keeps_value = expression.operation.kind == Kind::cast && expression.operation.dtype == DType::float32;
    return keeps_value ? tape_.operand(tape_.outputs()[output]) : tape_.outputs()[output];
  }

  /// The product after its scales and biases, as far as the derivative can be computed from there. Rounding that, and
  /// not the bare product, keeps the backward pass at the point where the activation was.
  int pre_activation(const Value& saved) const {
    std::vector<int> steps = tape_.affine_in(tape_.find(acc()));
    while (steps.size() > 1 && needs_product(tape_.with(steps.back(), saved))) steps.pop_back();
    return steps.back();
  }

  void save_product() {
    if (!needs_product(tape_)) return;
    const Value saved = add_argument("saved");
    for (const int output : reusable_outputs()) {
      const int step = step_held_by(output);
      const DType type = request_.output_types.empty() ? DType::float32 : request_.output_types[output];
      const Need need = need_of(differentiable_outputs(), tape_.value(step));
      const bool is_precise = (type == DType::float32 || type == request_.gradient_type) && meets(type, need);
      if (!is_precise || needs_product(tape_.with(step, saved))) continue;
      read_back(output, step, at_width_of(output, saved), type, need);
      return;
    }
    if (output_count() == max_outputs) {
      fail(
          "{}: the derivative needs the product, but the epilogue already has {} outputs, and none holds it. Return "
          "acc in place of one, or split the epilogue in two.",
          graph_.name, max_outputs);
    }
    std::vector<Value> outputs = graph_.outputs;
    const int step = pre_activation(saved);
    outputs.push_back(tape_.value(step));
    result_.forward = Epilogue(inputs_, outputs, graph_.name);
    const Need need = need_of(differentiable_outputs(), tape_.value(step));
    const DType type = meets(request_.gradient_type, need) ? request_.gradient_type : DType::float32;
    read_back(output_count(), step, saved, type, need);
  }

  void read_back(int output, int step, const Value& saved, DType type, Need need) {
    constexpr double greatest = 65504;  // The derivative of an activation may be NaN at infinity.
    tape_ = tape_.with(step, type == DType::float16 && need == Need::sign ? clamp(saved, -greatest, greatest) : saved);
    result_.saved = output;
    result_.saved_type = type;
  }

  Value add_argument(std::string name) {
    while (std::ranges::count(graph_.inputs, name) != 0) name += '_';
    return arguments_.emplace_back(input(name));
  }

  /// A tensor with one column would broadcast, though it stands for an output that is narrower than the product.
  /// The select costs nothing, and holds it to that width.
  Value at_width_of(int output, const Value& tensor) const {
    if (request_.n == 1 || widths_.columns(widths_.outputs[output]) != 1) return tensor;
    return where(true, tensor, folded(acc(), product_layout_));
  }

  void derive_backward() {
    std::vector<Cotangents> cotangents(values_.size());
    for (int i = 0; i < output_count(); ++i) {
      if (!request_.has_cotangent[i]) continue;
      cotangents[i].emplace(layouts_[i], at_width_of(i, add_argument(fmt::format("cotangent{}", i))));
    }
    std::vector<Value> outputs;
    for (const Cotangents& terms : tape_.pull_back(cotangents, sources_)) {
      const auto position = static_cast<int>(result_.gradients.size());
      Gradient::Source& source = result_.gradients.emplace_back();
      if (terms.empty()) continue;
      const Value gradient = position == 0 ? total(terms, false) : input_gradient(position - 1, terms);
      for (int i = 0; i < output_count(); ++i) {
        if (cotangents[i].empty()) continue;
        if (&cotangents[i].begin()->second.expression() == &gradient.expression()) source.cotangent = i;
      }
      if (source.cotangent) continue;
      source.output = outputs.size();
      outputs.push_back(gradient);
    }
    if (!outputs.empty()) result_.backward = pass(outputs, "backward");
  }

  static Value total(const Cotangents& terms, bool fold) {
    std::vector<Value> addends;
    for (const auto& [layout, term] : terms) addends.push_back(fold ? folded(term, layout) : term);
    for (std::size_t i = 1; i < addends.size(); ++i) addends.front() = addends.front() + addends[i];
    return addends.front();
  }

  Value input_gradient(int input, const Cotangents& terms) const {
    const Dims& shape = request_.input_shapes[input];
    std::vector<int> axes;
    for (int axis = -rank_of(input); axis < 0; ++axis) {
      if (-axis > shape.size() || shape[axis] == 1) axes.push_back(axis);
    }
    Value value = total(terms, terms.size() > 1 && widths_.inputs[input] == any_width);
    if (axes.empty()) return value;
    // A ragged row is in one group only, so there is nothing to sum per group for an input that has rows.
    const bool keeps_ragged_rows = request_.rank == 2 && axes.front() != -2;
    return sum(value, {.axis = axes, .keepdims = true, .per_group = is_per_group(input) && !keeps_ragged_rows});
  }

  Gradient::Pass pass(const std::vector<Value>& outputs, std::string_view purpose) const {
    const Reads reads = reads_of(outputs);
    std::vector<Value> inputs;
    std::vector<int> positions;
    for (int i = 0; i < std::ssize(arguments_); ++i) {
      if (!reads.inputs.contains(operation_of(arguments_[i]).input_name)) continue;
      inputs.push_back(arguments_[i]);
      positions.push_back(i);
    }
    try {
      return {Epilogue(inputs, outputs, fmt::format("{}_{}", graph_.name, purpose)), positions};
    } catch (const InvalidArgument& error) {
      fail("{}: the derivative does not fit in one epilogue. Ask for fewer gradients at once, or fuse less. ({})",
           graph_.name, error.what());
    }
  }

  const Graph& graph_;
  const GradientRequest& request_;
  const std::vector<Value> inputs_;
  const std::vector<Value> values_;
  Tape tape_;
  /// What the passes may read: see `Gradient::Pass`.
  std::vector<Value> arguments_;
  /// The steps of the product and the inputs, or -1 where no gradient is needed.
  std::vector<int> sources_;
  Widths widths_;
  Layout product_layout_;
  std::vector<Layout> layouts_;
  Gradient result_;
};

}  // namespace

Gradient differentiate(const Epilogue& epilogue, const GradientRequest& request) {
  return Differentiation(epilogue, request).run();
}

}  // namespace gemmsmith::epilogue
