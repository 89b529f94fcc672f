#include "gradient/reductions.hpp"

#include "gemmsmith/gradient.hpp"

#include "ops/call_checks.hpp"
#include "problem/ragged.hpp"

namespace gemmsmith::gradient {
namespace {

using work::Builder;

/// One reduction of an epilogue. Tensors of its result's shape are *kept*: they have a 1 for each reduced axis.
class Reduced {
 public:
  Reduced(Builder& builder, const Positions& positions, const epilogue::Gradient::Reduction& reduction, int output)
      : builder_(builder),
        positions_(positions),
        reduction_(reduction),
        output_(output),
        shape_(ops::with_last(positions.shape, reduction.columns)),
        is_per_group_(reduction.per_group && positions.indices.offsets) {}

  TensorView kept(const Input& input, int rank) const {
    const TensorView tensor =
        positions_.as_matrix(positions_.shapes.with_reduced_axes(problem::broadcastable(input, rank), output_));
    const bool has_idle_axis = positions_.indices.offsets && !is_per_group_ && tensor.shape.size() == 3;
    return has_idle_axis ? without_axis(tensor, 0) : tensor;
  }

  /// The cotangents of the value and of the initial value, in that order.
  std::pair<TensorView, TensorView> of_sum(const TensorView& cotangent) {
    if (!is_per_group_) return {expanded(cotangent, shape_), cotangent};
    const TensorView spread = builder_.empty(DType::float32, shape_);
    builder_.map("x", {as_input(cotangent)}, spread, positions_.indices);
    return {spread, cotangent};
  }

  /// Each term has a weight, by how it compares with the greatest, and gets that share of the cotangent. So ties
  /// share evenly, as in `torch.maximum(value.amax(axes), initial)`, and a softmax adds up to 1 at any magnitude.
  std::pair<TensorView, TensorView> by_weight(const TensorView& cotangent, const TensorView& value,
                                              const std::optional<Input>& given) {
    const auto empty = [&](const Dims& shape) { return builder_.empty(DType::float32, shape); };
    const TensorView greatest = empty(cotangent.shape), count = empty(cotangent.shape);
    const TensorView to_value = empty(shape_), to_initial = empty(cotangent.shape);
    const Value x = input("x"), top = input("top"), ties = input("ties"), dy = input("dy"), start = input("start");
    const epilogue::Reducer& reducer = *reduction_.reducer;
    const Vjp term = vjp(
        [&](const std::vector<Value>& own) {
          return reducer.term.empty() ? own : std::vector{call(reducer.term, own)};
        },
        {x});
    const bool is_soft = reducer.share == epilogue::Reducer::Share::softmax;
    const Value weight =
        is_soft ? exp(x - where(top == epilogue::lowest, 0.0, top)) : where(term.outputs[0] == top, 1.0, 0.0);
    run({x}, reduce(is_soft ? "amax" : reducer.name, x, axes()), {value}, greatest);
    // Only the infinite terms of a softmax get NaN, as in PyTorch.
    run({x, top}, sum(is_soft ? where(x == -epilogue::lowest, 1.0, weight) : weight, axes()),
        {value, as_input(greatest)}, count);

    const Value initial = given ? start : Value(reduction_.initial_constant.value_or(0));
    const Value lead = initial - top - log(ties);
    const Value share = !given && !reduction_.initial_constant ? 0.0
                        : is_soft                              ? sigmoid(lead)
                                  : where(top == initial, 0.5, where(top < initial, 1.0, 0.0));
    const Value rest = is_soft && (given || reduction_.initial_constant) ? sigmoid(-lead) : 1 - share;
    const Value slope = term.pullback({1.0})[0];
    const Input own = given.value_or(greatest);
    // A NaN has no ties, and must spread. Terms that are all -inf have none either, and leave all to the initial value.
    const Value each = is_soft ? where((ties == 0) & (rest == 0), 0.0, rest / ties) : rest / ties;
    run({x, top, ties, dy, start}, dy * each * weight * slope,
        {value, as_input(greatest), as_input(count), as_input(cotangent), own.tensor() ? as_input(*own.tensor()) : own},
        to_value);
    builder_.map(Epilogue({top, ties, dy, start}, {dy * share}, builder_.name), {greatest, count, cotangent, own},
                 {to_initial}, to_initial.shape);
    return {to_value, to_initial};
  }

  /// With zeros for the unused ragged rows, where the reduction gives no result.
  TensorView written(const TensorView& tensor) {
    if (!positions_.indices.offsets || positions_.shapes.reduces(output_, 1)) return tensor;
    const TensorView live = builder_.empty(DType::float32, tensor.shape);
    builder_.map("x", {tensor}, live, positions_.indices);
    return live;
  }

 private:
  Input as_input(const TensorView& tensor) const {
    if (!is_per_group_ || tensor.shape.size() < 3) return tensor;
    return tensor.shape[0] == 1 ? Input(without_axis(tensor, 0)) : per_group(tensor);
  }

  ReductionOptions axes() const {
    const problem::Shapes& shapes = positions_.shapes;
    ReductionOptions options{.keepdims = true, .per_group = is_per_group_};
    int own = shapes.rank();
    for (int axis = -1; axis >= -shape_.size(); --axis) {
      const bool is_added = axis == -1 ? !shapes.has_columns : axis == -2 && !shapes.has_rows;
      if (is_added || shapes.reduces(output_, --own)) options.axis.push_back(axis);
    }
    return options;
  }

  void run(const std::vector<Value>& names, const Value& result, const std::vector<Input>& inputs,
           const TensorView& out) {
    builder_.map(Epilogue(names, {result}, builder_.name), inputs, {out}, shape_, positions_.indices);
  }

  Builder& builder_;
  const Positions& positions_;
  const epilogue::Gradient::Reduction& reduction_;
  int output_;
  Dims shape_;
  /// Whether kept tensors have an axis of groups that the positions lack.
  bool is_per_group_;
};

}  // namespace

Positions::Positions(const problem::Shapes& own, const Arguments& arguments)
    : shapes(own), indices{arguments.offsets, arguments.k_offsets}, shape(arguments.offsets ? Dims() : own.batch) {
  shape.push_back(own.m);
  shape.push_back(own.widths.n);
}

TensorView Positions::as_matrix(TensorView tensor) const {
  if (!shapes.has_columns && !tensor.shape.empty()) tensor = with_axis(tensor, -1);
  return shapes.has_rows || tensor.shape.empty() ? tensor : with_axis(tensor, -2);
}

std::vector<TensorView> Positions::run(Builder& builder, const epilogue::Gradient::Pass& pass,
                                       const std::vector<Input>& known,
                                       const std::function<TensorView(int output, const Dims& shape)>& place) const {
  std::vector<Input> inputs;
  inputs.reserve(pass.arguments.size());
  for (const int position : pass.arguments) inputs.push_back(known[position]);
  Arguments arguments = builder.alone(inputs, shape, indices);
  for (const OutputSpec& spec : infer_outputs(pass.epilogue, arguments))
    arguments.outputs.push_back(place(static_cast<int>(arguments.outputs.size()), spec.shape));
  builder.product(pass.epilogue, arguments);
  return arguments.outputs;
}

void spread_reductions(Builder& builder, const Positions& positions, const epilogue::Gradient& derivative,
                       const std::vector<Input>& known, const std::vector<Input>& inputs, const Tensors& targets,
                       Tensors& cotangents) {
  std::vector<TensorView> maximised;
  if (derivative.unreduced) {
    maximised = positions.run(builder, *derivative.unreduced, known,
                              [&](int /*output*/, const Dims& shape) { return builder.empty(DType::float32, shape); });
  }
  for (int output = 0, maxima = 0; output < std::ssize(cotangents); ++output) {
    std::optional<TensorView>& cotangent = cotangents[output];
    const std::optional<epilogue::Gradient::Reduction>& reduction = derivative.reduced[output];
    const TensorView* value = reduction && !reduction->reducer->is_linear() ? &maximised[maxima++] : nullptr;
    if (cotangent && !reduction) cotangent = with_rank(positions.as_matrix(*cotangent), 2);
    if (!cotangent || !reduction) continue;
    Reduced reduced(builder, positions, *reduction, output);
    const int rank = cotangent->shape.size();
    const std::optional<int> source = reduction->initial_input;
    std::optional<Input> initial;
    if (source) initial = inputs[*source].tensor() != nullptr ? reduced.kept(inputs[*source], rank) : inputs[*source];
    const TensorView own = with_rank(reduced.kept(*cotangent, rank), 2);
    const auto [to_value, to_initial] =
        value != nullptr ? reduced.by_weight(own, *value, initial) : reduced.of_sum(own);
    cotangent = to_value;
    if (const std::optional<TensorView> target = source ? targets[*source] : std::nullopt) {
      builder.contribute(reduced.kept(inputs[*source].is_per_group() ? per_group(*target) : *target, rank),
                         reduced.written(to_initial));
    }
  }
}

}  // namespace gemmsmith::gradient
