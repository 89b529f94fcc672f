#include "gemmsmith/matmul.hpp"

#include "core/fail.hpp"
#include "gemmsmith/plan.hpp"
#include "ops/activation.hpp"
#include "ops/scratch.hpp"

namespace gemmsmith {

void fused(const Epilogue& epilogue, const Arguments& arguments, const Options& options, Stream stream) {
  const Plan plan = Plan::cached(epilogue, arguments, options);
  ops::with_scratch(arguments.a.values().device, plan.workspace_bytes(), stream,
                    [&](std::span<std::byte> workspace) { plan.run(arguments, workspace, stream); });
}

Epilogue matmul_epilogue(const MatmulOptions& options) {
  static const auto& none = *new Activation([](const Value& x) { return x; });
  const Activation& activation = options.activation ? *options.activation : none;
  if (!activation.is_gated() && options.gate_layout != GateLayout::halves)
    fail("matmul: 'gate_layout' is pairs, but there is no gated activation. Choose one, such as swiglu.");
  return detail::TracedActivation::of(activation)
      .epilogue(
          {.has_bias = options.bias.has_value(), .layout = options.gate_layout, .accumulates = options.accumulate});
}

void matmul(const Operand& a, const Operand& b, const TensorView& out, const MatmulOptions& options, Stream stream) {
  Arguments arguments{a, b, {}, {out}, options.offsets, options.k_offsets, options.gather};
  if (options.bias) {
    const TensorView* tensor = options.bias->tensor();
    const bool has_group_axis = options.offsets && tensor != nullptr && tensor->shape.size() == 2;
    arguments.inputs.push_back(has_group_axis ? per_group(*tensor) : *options.bias);
  }
  if (options.accumulate) arguments.inputs.emplace_back(out);
  fused(matmul_epilogue(options), arguments, options.options, stream);
}

}  // namespace gemmsmith
