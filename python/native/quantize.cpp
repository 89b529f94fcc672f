// The module's functions that quantize a tensor, and dequantize one. PyTorch gets no gradient through either.

#include "gemmsmith/quantize.hpp"

#include <nanobind/stl/string_view.h>

#include <span>
#include <string_view>

#include "gemmsmith/error.hpp"
#include "tensors.hpp"

namespace gemmsmith::python {
namespace {

using namespace nb::literals;

/// `out` has a tensor or None for the values and, unless a `scale` is given, for the scales and any zero points.
nb::tuple run_quantize(nb::handle x, std::string_view format, nb::handle block, nb::handle scale, bool power_of_two,
                       const nb::tuple& out) {
  Tensors tensors("quantize");
  const TensorView source = tensors.read(x, "x");
  Quantized result{.values = {}, .scales = {}, .block = read_block(block)};
  if (result.block && source.shape.size() < 2) {
    throw InvalidArgument(
        tensors.message("x", "is " + to_string(source.shape) + ", but a 'block' needs two axes. Leave 'block' out."));
  }
  const auto per_block = [&](std::size_t index, std::string_view name, DType dtype) {
    return tensors.output(out[index], name, nb::none(), [&] {
      const ScaleLayout layout = scale_layout(source.shape, result.block);
      return OutputSpec{layout.shape, dtype, layout.strides};
    });
  };
  result.values = tensors.output(out[0], "out.values", nb::none(),
                                 [&] { return OutputSpec{source.shape, dtype_of(parse_format(format))}; });
  result.scales = scale.is_none() ? per_block(1, "out.scales", DType::float32) : tensors.read(scale, "scale");
  if (out.size() == 3) result.zero_point = per_block(2, "out.zero_point", DType::int32);

  const Scaling scaling = !scale.is_none() ? Scaling::given : power_of_two ? Scaling::power_of_two : Scaling::fitted;
  const std::span<std::byte> workspace = tensors.workspace(quantize_workspace_bytes(source, result, scaling));
  Stream stream = tensors.stream();
  {
    const nb::gil_scoped_release unlocked;
    workspace.empty() ? quantize(source, result, scaling, stream)
                      : quantize(source, result, scaling, workspace, stream);
  }
  return tensors.finish();
}

nb::object run_dequantize(nb::handle x, std::string_view dtype) {
  Tensors tensors("dequantize");
  const Quantized source = tensors.read_quantized(x, "x");
  const TensorView result = tensors.new_output({source.values.shape, parse_dtype(dtype)});
  Stream stream = tensors.stream();
  {
    const nb::gil_scoped_release unlocked;
    dequantize(source, result, stream);
  }
  return tensors.finish()[0];
}

}  // namespace

void bind_quantize(nb::module_& module) {
  module.def("quantize", run_quantize, "x"_a.none(), "format"_a, "block"_a.none(), "scale"_a.none(), "power_of_two"_a,
             "out"_a);
  module.def("dequantize", run_dequantize, "x"_a, "dtype"_a);
}

}  // namespace gemmsmith::python
