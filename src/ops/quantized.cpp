#include "gemmsmith/quantized.hpp"

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/formats.hpp"
#include "epilogue/quantize.hpp"
#include "gemmsmith/quantize.hpp"
#include "problem/scales.hpp"
#include "problem/tensor_checks.hpp"

namespace gemmsmith {
namespace {

/// Axes that broadcasting would add come first, so that those which exist keep their meaning.
TensorView transposed_cover(TensorView tensor) {
  if (tensor.shape.empty()) return tensor;
  if (tensor.shape.size() > 1) return tensor.transposed();
  return {tensor.data, tensor.dtype, {tensor.shape[0], 1}, {tensor.strides[0], 1}, tensor.device};
}

/// `part` of an MX tensor as `dtype`, which it may be already.
TensorView viewed_as(DType dtype, TensorView part, std::string_view name, Format format) {
  if (part.dtype != dtype && part.dtype != DType::uint8) {
    fail<InvalidType>("Quantized: '{}' is {}, but for {} it must be uint8 or {}. View its bytes as one of them.", name,
                      to_string(part.dtype), to_string(format), to_string(dtype));
  }
  part.dtype = dtype;
  return part;
}

/// Packed values that have an axis for the bytes of each block, without it.
TensorView with_blocks_merged(TensorView values, const FormatInfo& format) {
  const std::int64_t bytes = format.group / packing_of(format.values);
  problem::check_tensor("Quantized", "'values'", values, values.device);
  if (values.shape[-1] != bytes) {
    fail(
        "Quantized: 'values' is {} and has one axis more than 'scales', so its last must hold the {} bytes of a block. "
        "Give it the shape (..., N, K / 32, 16) or (..., N, K / 2).",
        to_string(values.shape), bytes);
  }
  if (values.shape[-2] > 1 && element_count(values.shape) > 0 && values.strides[-2] != bytes * values.strides[-1]) {
    fail("Quantized: 'values' is {} with strides {}, but each block must follow the one before. Make it contiguous.",
         to_string(values.shape), to_string(values.strides));
  }
  values.shape[-2] *= bytes;
  values.strides[-2] = values.strides[-1];
  values.shape = Dims(std::span(values.shape.begin(), values.shape.end() - 1));
  values.strides = Dims(std::span(values.strides.begin(), values.strides.end() - 1));
  return values;
}

}  // namespace

DType dtype_of(Format format) { return info_of(format).values; }

Quantized Quantized::mx(Format format, const TensorView& values, const TensorView& scales) {
  const FormatInfo& info = info_of(format);
  if (!gemmsmith::is_mx(format)) {
    fail("Quantized::mx: 'format' is {}, but it must be {}.", info.name,
         format_names([](const FormatInfo& row) { return row.scales == DType::float8_e8m0fnu; }));
  }
  const bool has_block_axis =
      packing_of(info.values) > 1 && !scales.shape.empty() && values.shape.size() == scales.shape.size() + 1;
  return {viewed_as(info.values, has_block_axis ? with_blocks_merged(values, info) : values, "values", format),
          viewed_as(info.scales, scales, "scales", format), group_of(format)};
}

Format Quantized::format() const { return format_of(values.dtype, scales.dtype); }

Dims Quantized::shape() const {
  Dims real = values.shape;
  if (!real.empty()) real[problem::group_axis(*this)] *= packing_of(values.dtype);
  return real;
}

Quantized Quantized::transposed() const {
  return {values.transposed(),
          transposed_cover(scales),
          block ? std::optional(Block{block->columns, block->rows}) : std::nullopt,
          zero_point ? std::optional(transposed_cover(*zero_point)) : std::nullopt,
          global_scale ? std::optional(transposed_cover(*global_scale)) : std::nullopt,
          fragment_order};
}

ScaleLayout scale_layout(const Dims& shape, const std::optional<Block>& block) {
  if (block) epilogue::check_block("scale_layout", *block);
  const OutputSpec spec = problem::scales_spec(shape, block);
  return {spec.shape, spec.strides.empty() ? TensorView(nullptr, spec.dtype, spec.shape).strides : spec.strides};
}

}  // namespace gemmsmith
