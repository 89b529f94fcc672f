#include "problem/outputs.hpp"

#include <string>

#include "core/fail.hpp"
#include "core/formats.hpp"
#include "problem/operand_scales.hpp"
#include "problem/scales.hpp"
#include "problem/signature.hpp"
#include "problem/tensor_checks.hpp"

namespace gemmsmith {
namespace problem {
namespace {

using epilogue::Graph;
using epilogue::Operation;

/// `fallback` is the type of an output that has none of its own.
OutputSpec spec_of(const Graph& graph, const Shapes& shapes, int output, DType fallback) {
  const Operation& last = graph.expanded.nodes[graph.expanded.outputs[output]].operation;
  if (has_groups(last.format) && last.part == 0)
    return grouped_values_spec(graph.name, "the value to quantize", shapes.output_shape(output), last.format);
  if (last.finds_scales() && last.part > 0) {
    OutputSpec spec = scales_spec(shapes.output_shape(output), last.block(), last.format);
    if (last.part == 2) spec.dtype = DType::int32;
    return spec;
  }
  const bool has_type = last.kind == Operation::Kind::cast || last.kind == Operation::Kind::reduce ||
                        last.kind == Operation::Kind::quantize;
  return {shapes.output_shape(output), has_type ? last.dtype : fallback};
}

void check_type(const Graph& graph, const epilogue::Node& last, std::string_view name, DType dtype, DType inferred) {
  if (last.operation.kind == Operation::Kind::quantize && dtype != inferred) {
    constexpr std::string_view parts[] = {"values", "scales", "zero points"};
    fail<InvalidType>("{}: {} is {}, but the {} of its quantize are {}. Pass a tensor of that type.", graph.name, name,
                      to_string(dtype), parts[last.operation.part], to_string(inferred));
  }
  if (epilogue::is_only_storage(dtype) && !has_groups(last.operation.format)) {
    fail<InvalidType>(
        "{}: {} is {}, but only the parts of an MX or 4-bit tensor may be. Use another type, or quantize in the "
        "epilogue.",
        graph.name, name, to_string(dtype));
  }
  if (size_of(dtype) > 4) {
    fail<InvalidType>(
        "{}: {} is {}, but outputs have at most 32 bits. Use bfloat16, float16, float32, int32, bool or an 8-bit "
        "type.{}",
        graph.name, name, to_string(dtype),
        dtype == DType::int64 ? " An integer that meets an int64 tensor becomes one, so give its output a type." : "");
  }
  const bool is_stochastic = last.operation.kind == Operation::Kind::cast && last.operands.size() > 1;
  if (is_stochastic && epilogue::is_narrow_float(dtype) && size_of(dtype) <= size_of(inferred) && dtype != inferred) {
    fail<InvalidType>("{}: {} is {}, which would undo a stochastic rounding to {}. Give both one type.", graph.name,
                      name, to_string(dtype), to_string(inferred));
  }
}

}  // namespace

std::vector<epilogue::CallTypes::Input> input_types(const Arguments& arguments) {
  std::vector<epilogue::CallTypes::Input> types;
  for (const Input& input : arguments.inputs) {
    if (const TensorView* tensor = input.tensor()) {
      types.push_back({tensor->dtype, false});
    } else {
      types.push_back({is_int32(input)              ? DType::int32
                       : input.integer() != nullptr ? DType::int64
                                                    : DType::float32,
                       true});
    }
  }
  return types;
}

void check_outputs(const Graph& graph, const Arguments& arguments, const Shapes& shapes) {
  if (arguments.outputs.size() != graph.expanded.outputs.size()) {
    fail("{}: got {} output(s), but the epilogue has {}. Pass one for each.", graph.name, arguments.outputs.size(),
         graph.expanded.outputs.size());
  }
  for (int i = 0; i < std::ssize(arguments.outputs); ++i) {
    const TensorView& output = arguments.outputs[i];
    const std::string name = slot_name(graph, arguments, Slot::first_output + i);
    const OutputSpec spec = spec_of(graph, shapes, i, output.dtype);
    check_tensor(graph.name, name, output, arguments.a.values().device);
    check_output(graph.name, name, output, spec.shape);
    check_type(graph, graph.expanded.nodes[graph.expanded.outputs[i]], name, output.dtype, spec.dtype);
  }
}

}  // namespace problem

std::vector<OutputSpec> infer_outputs(const Epilogue& epilogue, const Arguments& arguments) {
  const epilogue::Graph& graph = epilogue.graph();
  const problem::Shapes shapes = problem::infer_shapes(graph, arguments);
  DType fallback = arguments.a.values().dtype;
  std::vector<DType> types;
  const bool b_has_groups = arguments.b.quantized() != nullptr && has_groups(arguments.b.quantized()->format());
  if (fallback == DType::int8 && arguments.a.quantized() == nullptr && !b_has_groups) {
    types = epilogue::output_types(graph, problem::acc_type(arguments, shapes), problem::input_types(arguments));
  } else if (size_of(fallback) == 1) {
    fallback = DType::bfloat16;
  }
  std::vector<OutputSpec> specs;
  for (int i = 0; i < epilogue.output_count(); ++i) {
    if (!types.empty()) fallback = types[i];
    specs.push_back(problem::spec_of(graph, shapes, i, fallback));
  }
  return specs;
}

}  // namespace gemmsmith
