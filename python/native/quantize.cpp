// The module's functions that quantize, dequantize and pack a tensor. PyTorch gets no gradient through any.

#include "gemmsmith/quantize.hpp"

#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "buffer.hpp"
#include "gemmsmith/error.hpp"
#include "tensors.hpp"

namespace gemmsmith::python {
namespace {

using namespace nb::literals;

/// `out` has a tensor or None for the values and, unless a `scale` is given, for the scales and any zero points.
nb::tuple run_quantize(nb::handle x, std::string_view format_name, nb::handle block, nb::handle scale,
                       bool power_of_two, const nb::tuple& out) {
  Tensors tensors("quantize");
  const Format format = parse_format(format_name);
  const TensorView source = tensors.read(x, "x");
  Quantized result{.values = {}, .scales = {}, .block = read_block(block)};
  if (result.block && !is_mx(format) && source.shape.size() < 2) {
    throw InvalidArgument(
        tensors.message("x", "is " + to_string(source.shape) + ", but a 'block' needs two axes. Leave 'block' out."));
  }
  const auto with_last_axis_in = [&](std::int64_t unit) {
    Dims shape = source.shape;
    if (!shape.empty()) shape[-1] = (shape[-1] + unit - 1) / unit;
    return shape;
  };
  const auto per_block = [&](std::size_t index, std::string_view name, DType dtype) {
    const auto spec = [&] {
      if (is_mx(format)) return OutputSpec{with_last_axis_in(result.block.value().columns), dtype};
      const ScaleLayout layout = scale_layout(source.shape, result.block);
      return OutputSpec{layout.shape, dtype, layout.strides};
    };
    return tensors.output(out[index], name, nb::none(), spec, DType::float8_e8m0fnu);
  };
  const auto values_spec = [&] {
    return OutputSpec{with_last_axis_in(format == Format::mxfp4 ? 2 : 1), dtype_of(format)};
  };
  result.values = tensors.output(out[0], "out.values", nb::none(), values_spec, DType::float4_e2m1fn_x2);
  const DType scale_type = is_mx(format) ? DType::float8_e8m0fnu : DType::float32;
  result.scales = scale.is_none() ? per_block(1, "out.scales", scale_type) : tensors.read(scale, "scale");
  if (out.size() == 3) result.zero_point = per_block(2, "out.zero_point", DType::int32);

  const Scaling scaling = !scale.is_none() ? Scaling::given : power_of_two ? Scaling::power_of_two : Scaling::fitted;
  const std::span<std::byte> workspace = tensors.workspace(quantize_workspace_bytes(source, result, scaling));
  Stream stream = tensors.stream();
  {
    const Unlocked unlocked;
    workspace.empty() ? quantize(source, result, scaling, stream)
                      : quantize(source, result, scaling, workspace, stream);
  }
  return tensors.finish();
}

nb::object run_dequantize(nb::handle x, std::string_view dtype) {
  Tensors tensors("dequantize");
  const Quantized source = tensors.read_quantized(x, "x");
  const TensorView result = tensors.new_output({source.shape(), parse_dtype(dtype)});
  Stream stream = tensors.stream();
  {
    const Unlocked unlocked;
    dequantize(source, result, stream);
  }
  return tensors.finish()[0];
}

nb::list packed_layouts(nb::handle b) {
  Tensors tensors("pack", /*describe_only=*/true);
  const Operand weight = tensors.read_operand(b, "b");
  const PackedLayout layout = weight.quantized() ? packed_layout(*weight.quantized()) : packed_layout(weight.values());
  nb::list layouts;
  for (const auto& each : {std::optional(layout.values), layout.scales, layout.zero_point}) {
    if (!each) continue;
    layouts.append(nb::make_tuple(to_string(stored_type(each->dtype)), to_tuple(each->shape), to_tuple(each->strides),
                                  each->bytes));
  }
  return layouts;
}

/// `out` is new, and of `b`'s kind.
void run_pack(nb::handle b, nb::handle out) {
  Tensors tensors("pack");
  const Operand source = tensors.read_operand(b, "b"), target = tensors.read_operand(out, "out");
  Stream stream = tensors.stream();
  {
    const Unlocked unlocked;
    source.quantized() ? pack(*source.quantized(), *target.quantized(), stream)
                       : pack(source.values(), target.values(), stream);
  }
  tensors.finish();
}

}  // namespace

void bind_quantize(nb::module_& module) {
  module.def("quantize", run_quantize, "x"_a.none(), "format"_a, "block"_a.none(), "scale"_a.none(), "power_of_two"_a,
             "out"_a);
  module.def("dequantize", run_dequantize, "x"_a, "dtype"_a);
  module.def("packed_layout", packed_layouts, "b"_a.none());
  module.def("pack", run_pack, "b"_a, "out"_a);
}

}  // namespace gemmsmith::python
