#include "gemmsmith/matmul.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

#include "core/fail.hpp"
#include "core/mutex.hpp"
#include "gemmsmith/plan.hpp"
#include "ops/scratch.hpp"

namespace gemmsmith {
namespace {

const FunctionInfo& require_activation(std::string_view name) {
  std::vector<std::string_view> names;
  for (const FunctionInfo& info : functions()) {
    if (!info.is_activation) continue;
    if (info.name == name) return info;
    names.push_back(info.name);
  }
  fail("matmul: 'activation' is {}, but the named ones are {}. Write any other as a function.", quoted_text(name),
       fmt::join(names, ", "));
}

Value activate(const Value& value, const MatmulOptions& options) {
  const FunctionInfo* info = options.activation.empty() ? nullptr : &require_activation(options.activation);
  if (info == nullptr || info->positional == 1) {
    if (options.gate_layout != GateLayout::halves) {
      fail("matmul: 'gate_layout' is pairs, but there is no gated activation. Choose one, such as swiglu.");
    }
    return info == nullptr ? value : call(info->name, {value});
  }
  for (const FunctionInfo::Parameter& parameter : std::span(info->parameters).subspan(2)) {
    if (!parameter.default_value) {
      fail("matmul: the activation {} needs a value for '{}'. Call it from a function of your own.", info->name,
           parameter.name);
    }
  }
  if (options.gate_layout == GateLayout::pairs) return call(info->name, pairs(value));
  const auto [gate, up] = halves(value);
  return call(info->name, {gate, up});
}

Epilogue build_epilogue(const MatmulOptions& options) {
  std::vector<Value> inputs;
  Value value = acc();
  if (options.bias) value = value + inputs.emplace_back(input("bias"));
  value = activate(value, options);
  if (options.accumulate) value = value + inputs.emplace_back(input("out"));
  return {inputs, {value}, "matmul"};
}

}  // namespace

void fused(const Epilogue& epilogue, const Arguments& arguments, const Options& options, Stream stream) {
  const Plan plan = Plan::cached(epilogue, arguments, options);
  ops::with_scratch(arguments.a.values().device, plan.workspace_bytes(), stream,
                    [&](std::span<std::byte> workspace) { plan.run(arguments, workspace, stream); });
}

Epilogue matmul_epilogue(const MatmulOptions& options) {
  static Mutex mutex;
  static std::map<std::tuple<bool, std::string, GateLayout, bool>, Epilogue> built;
  const std::tuple key(options.bias.has_value(), options.activation, options.gate_layout, options.accumulate);
  const std::lock_guard lock(mutex);
  const auto found = built.find(key);
  return found != built.end() ? found->second : built.emplace(key, build_epilogue(options)).first->second;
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
