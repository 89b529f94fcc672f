#include "gemmsmith/quantized.hpp"

#include "core/fail.hpp"
#include "epilogue/quantize.hpp"
#include "gemmsmith/quantize.hpp"
#include "problem/scales.hpp"

namespace gemmsmith {
namespace {

/// Axes that broadcasting would add come first, so that those which exist keep their meaning.
TensorView transposed_cover(TensorView tensor) {
  if (tensor.shape.empty()) return tensor;
  if (tensor.shape.size() > 1) return tensor.transposed();
  return {tensor.data, tensor.dtype, {tensor.shape[0], 1}, {tensor.strides[0], 1}, tensor.device};
}

}  // namespace

DType dtype_of(Format format) { return epilogue::values_type(format); }

std::string_view to_string(Format format) { return to_string(dtype_of(format)); }

Format parse_format(std::string_view name) {
  for (const Format format : {Format::float8_e4m3fn, Format::float8_e5m2, Format::int8}) {
    if (to_string(format) == name) return format;
  }
  fail("{} is not a format. The formats are float8_e4m3fn, float8_e5m2 and int8.", quoted_text(name));
}

Quantized Quantized::transposed() const {
  return {values.transposed(), transposed_cover(scales),
          block ? std::optional(Block{block->columns, block->rows}) : std::nullopt,
          zero_point ? std::optional(transposed_cover(*zero_point)) : std::nullopt};
}

ScaleLayout scale_layout(const Dims& shape, const std::optional<Block>& block) {
  if (block) epilogue::check_block("scale_layout", *block);
  const OutputSpec spec = problem::scales_spec(shape, block);
  return {spec.shape, spec.strides.empty() ? TensorView(nullptr, spec.dtype, spec.shape).strides : spec.strides};
}

}  // namespace gemmsmith
