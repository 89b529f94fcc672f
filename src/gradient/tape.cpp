#include "gradient/tape.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "gradient/product.hpp"
#include "gradient/routing.hpp"

namespace gemmsmith::gradient {

using work::root_of;

TensorView Tape::source(const TensorView& tensor) {
  const TensorView copy = builder_.copy(tensor);
  varying_.insert(root_of(copy.data));
  return copy;
}

void Tape::find_varying() {
  end_ = builder_.steps.size();
  // What comes from a source through a job with no derivative.
  std::set<int> dead_ends;
  for (const work::Step& step : std::span(builder_.steps).subspan(first_)) {
    const auto uses = [&](const std::set<int>& roots) {
      return std::ranges::any_of(step.job.tensors,
                                 [&](const auto& use) { return roots.contains(root_of(use.tensor.data)); });
    };
    if (uses(dead_ends)) fail("this derivative would have to pass through quantized activations, which have none.");
    if (!uses(varying_)) continue;
    for (const auto& [slot, tensor, is_written] : step.job.tensors) {
      if (is_written && gemmsmith::is_differentiable(tensor.dtype)) varying_.insert(root_of(tensor.data));
      const bool has_no_derivative =
          size_of(tensor.dtype) == 1 || (step.call.index() == 0 && is_differentiable(tensor.dtype));
      if (is_written && has_no_derivative) dead_ends.insert(root_of(tensor.data));
    }
  }
}

std::optional<TensorView> Tape::gradient(const TensorView& tensor) {
  const auto twin = twins_.find(root_of(tensor.data));
  if (twin == twins_.end() || !gemmsmith::is_differentiable(tensor.dtype)) return std::nullopt;
  const TensorView first = sliced(twin->second, 0, work::offset_in_root(tensor.data) / size_of(tensor.dtype), 1);
  return TensorView(first.data, DType::float32, tensor.shape, tensor.strides, tensor.device);
}

void Tape::seed(const TensorView& result, const TensorView& cotangent) {
  const int root = root_of(result.data);
  if (!varying_.contains(root)) return;
  if (!twins_.contains(root)) {
    const auto count = static_cast<std::int64_t>(builder_.roots[root].bytes) / size_of(result.dtype);
    // In rows, since an axis has fewer than 2^31 elements.
    const TensorView twin = builder_.empty(DType::float32, {count / 1024 + 1, 1024});
    builder_.fill_zeros(twin);
    builder_.root(twin).is_gradient = true;
    twins_.emplace(root, without_axis(twin, 0));
  }
  builder_.contribute(gradient(result).value(), cotangent);
}

std::optional<TensorView> Tape::term_for(const TensorView& tensor) {
  if (!varying_.contains(root_of(tensor.data)) || !gemmsmith::is_differentiable(tensor.dtype)) return std::nullopt;
  const TensorView term = builder_.empty(DType::float32, tensor.shape);
  builder_.root(term).is_gradient = true;
  return terms_.emplace_back(tensor, term).second;
}

void Tape::reverse(const work::ProductCall& call) {
  Tensors cotangents;
  for (const TensorView& output : call.arguments.outputs) cotangents.push_back(gradient(output));
  if (std::ranges::none_of(cotangents, [](const auto& x) { return x.has_value(); })) return;
  const auto of_part = [&](const Operand& part) {
    return work::is_plain(part) ? term_for(part.values()) : std::nullopt;
  };
  Targets targets;
  for (const Operand& part : work::parts_of(call.arguments.a)) targets.a.push_back(of_part(part));
  for (const Operand& part : work::parts_of(call.arguments.b)) targets.b.push_back(of_part(part));
  for (const Input& input : call.arguments.inputs) {
    // What a job adds to shares its gradient with the sum.
    const bool is_term = input.tensor() != nullptr && input.tensor()->data != call.arguments.outputs.front().data;
    targets.inputs.push_back(is_term ? term_for(*input.tensor()) : std::nullopt);
  }
  if (terms_.empty()) return;
  const ProductDerivative derivative(call, targets);
  Arguments again = call.arguments;
  if (derivative.forward().output_count() > call.epilogue.output_count()) {
    for (TensorView& output : again.outputs) output = builder_.empty(output.dtype, output.shape);
    again.outputs.push_back(
        builder_.empty(derivative.saved_type(), infer_outputs(derivative.forward(), again).back().shape));
    builder_.product(derivative.forward(), again, call.options);
    cotangents.emplace_back();
  }
  derivative.backward(builder_, again.outputs, cotangents);
}

void Tape::pull_back() {
  for (std::size_t i = end_; i-- > first_;) {
    const auto call = builder_.steps[i].call;
    if (const auto* product = std::get_if<work::ProductCall>(&call)) reverse(*product);
    if (const auto* sum = std::get_if<work::RowSumCall>(&call)) {
      if (const std::optional<TensorView> cotangent = gradient(sum->out))
        of_row_sum(builder_, *sum, *cotangent, term_for(sum->terms),
                   sum->weights ? term_for(*sum->weights) : std::nullopt);
    }
    if (const auto* choice = std::get_if<work::RouteCall>(&call)) {
      const std::optional<TensorView> cotangent = gradient(choice->out.weights);
      if (const std::optional<TensorView> term = cotangent ? term_for(choice->logits) : std::nullopt)
        of_route(builder_, choice->logits, choice->options, cotangent.value(), *term);
    }
    for (const auto& [tensor, term] : std::exchange(terms_, {})) {
      if (builder_.root(term).is_written) seed(tensor, term);
    }
  }
}

}  // namespace gemmsmith::gradient
