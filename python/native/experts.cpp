// The module's functions for expert layers. Each gives None, with nothing computed, if PyTorch wants a gradient.

#include "gemmsmith/experts.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <functional>
#include <numeric>
#include <string>

#include "gemmsmith/error.hpp"
#include "tensors.hpp"

namespace gemmsmith::python {
namespace {

using namespace nb::literals;

/// A tensor with no axes gets one, so that the engine is reached, which refuses it.
Dims with_last(Dims shape, std::int64_t size) {
  if (shape.empty()) return {0};
  shape[-1] = size;
  return shape;
}

template <class Action>
auto without_gil(const Action& action) {
  const Unlocked unlocked;
  return action();
}

nb::object run_route(nb::handle logits, std::int64_t top_k, std::string_view softmax, bool renormalize) {
  Tensors tensors("route");
  const TensorView scores = tensors.read(logits, "logits");
  if (tensors.needs_gradient()) return nb::none();
  if (!scores.shape.empty() && top_k > scores.shape[-1]) {
    throw InvalidArgument(tensors.message("top_k", "is " + std::to_string(top_k) + " and 'logits' is " +
                                                       to_string(scores.shape) +
                                                       ", but it can be at most the size of that last axis."));
  }
  const Dims shape = with_last(scores.shape, top_k);
  const Routing out{tensors.new_output({shape, DType::int32}), tensors.new_output({shape, DType::float32})};
  const Softmax mode = softmax == "after" ? Softmax::after : softmax == "before" ? Softmax::before : Softmax::none;
  Stream stream = tensors.stream();
  without_gil([&] { route(scores, out, {mode, renormalize}, stream); });
  return tensors.finish();
}

nb::object run_sort(nb::handle expert_ids, std::int64_t experts) {
  Tensors tensors("sort_by_expert");
  const TensorView ids = tensors.read(expert_ids, "ids");
  const std::size_t bytes = sort_by_expert_workspace_bytes(ids, experts);
  const std::int64_t slots = std::accumulate(ids.shape.begin(), ids.shape.end(), std::int64_t{1}, std::multiplies());
  const auto indices = [&](const Dims& shape) { return tensors.new_output({shape, DType::int32}); };
  const SortedSlots out{indices({experts + 1}), indices({slots}), indices({slots}), indices(ids.shape)};
  const std::span<std::byte> workspace = tensors.workspace(bytes);
  Stream stream = tensors.stream();
  without_gil(
      [&] { workspace.empty() ? sort_by_expert(ids, out, stream) : sort_by_expert(ids, out, workspace, stream); });
  return tensors.finish();
}

nb::object run_combine(nb::handle y_rows, nb::handle rows, nb::handle weights, nb::handle out, nb::handle out_dtype,
                       nb::handle max_sms) {
  Tensors tensors("combine");
  const TensorView terms = tensors.read(y_rows, "y_rows");
  const TensorView indices = tensors.read(rows, "rows");
  const std::optional<TensorView> factors = tensors.read_optional(weights, "weights");
  const Options options = read_options(tensors, nb::str("default"), max_sms);
  if (tensors.needs_gradient()) return nb::none();
  const TensorView result = tensors.output(out, "out", out_dtype, [&] {
    return OutputSpec{with_last(indices.shape, terms.shape.size() == 2 ? terms.shape[1] : 0), terms.dtype};
  });
  if (tensors.needs_gradient()) return nb::none();
  Stream stream = tensors.stream();
  without_gil([&] { combine(terms, indices, factors, result, {options.max_sms}, stream); });
  return tensors.finish();
}

nb::object run_moe(nb::handle x, nb::handle ids, nb::handle weights, nb::handle w_in, nb::handle w_out,
                   nb::handle bias_in, nb::handle bias_out, bool in_pairs, nb::handle precision, nb::handle max_sms,
                   nb::handle out_dtype, nb::handle format, bool batch_invariant, const Activation& activation,
                   nb::handle out, bool check_only) {
  Tensors tensors("moe", check_only);
  MoeArguments arguments{tensors.read(x, "x"),
                         {tensors.read(ids, "ids"), tensors.read(weights, "weights")},
                         tensors.read_weight(w_in, "w_in"),
                         tensors.read_weight(w_out, "w_out"),
                         {}};
  const Options common = read_options(tensors, precision, max_sms);
  const MoeOptions options{
      activation,
      in_pairs ? GateLayout::pairs : GateLayout::halves,
      tensors.read_optional(bias_in, "bias_in"),
      tensors.read_optional(bias_out, "bias_out"),
      common.precision,
      common.max_sms,
      format.is_none() ? std::nullopt : std::optional(parse_format(nb::cast<std::string_view>(format))),
      batch_invariant};
  const OutputSpec spec{arguments.x.shape, arguments.x.dtype};
  if (out.is_none() && (tensors.needs_gradient() || check_only)) {
    const DType dtype = out_dtype.is_none() ? spec.dtype : parse_dtype(nb::cast<std::string_view>(out_dtype));
    arguments.out = TensorView(nullptr, dtype, spec.shape, tensors.device());
    detail::check_moe(arguments, options);
    return nb::none();
  }
  arguments.out = tensors.output(out, "out", out_dtype, [&] { return spec; });
  if (tensors.needs_gradient()) return nb::none();

  const std::size_t bytes = without_gil([&] { return moe_workspace_bytes(arguments, options); });
  const std::span<std::byte> workspace = tensors.workspace(bytes);
  Stream stream = tensors.stream();
  without_gil(
      [&] { workspace.empty() ? moe(arguments, options, stream) : moe(arguments, options, workspace, stream); });
  return tensors.finish();
}

}  // namespace

void bind_experts(nb::module_& module) {
  nb::class_<Activation>(module, "Activation")
      .def_static("named", [](std::string_view name) { return activation_for("moe", name); })
      .def_static("plain", [](const std::function<Value(Value)>& function) { return activation_for("moe", function); })
      .def_static("gated",
                  [](const std::function<Value(Value, Value)>& function) { return activation_for("moe", function); })
      .def_prop_ro("is_gated", &Activation::is_gated);
  module.def("route", run_route, "logits"_a.none(), "top_k"_a, "softmax"_a, "renormalize"_a);
  module.def("sort_by_expert", run_sort, "ids"_a.none(), "num_experts"_a);
  module.def("combine", run_combine, "y_rows"_a.none(), "rows"_a.none(), "weights"_a.none(), "out"_a.none(),
             "out_dtype"_a.none(), "max_sms"_a.none());
  module.def("moe", run_moe, "x"_a.none(), "ids"_a.none(), "weights"_a.none(), "w_in"_a.none(), "w_out"_a.none(),
             "bias_in"_a.none(), "bias_out"_a.none(), "in_pairs"_a, "precision"_a.none(), "max_sms"_a.none(),
             "out_dtype"_a.none(), "format"_a.none(), "batch_invariant"_a, "activation"_a, "out"_a.none(),
             "check_only"_a);
}

}  // namespace gemmsmith::python
