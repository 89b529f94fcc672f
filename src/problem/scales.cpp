#include "problem/scales.hpp"

#include <algorithm>
#include <string>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/formats.hpp"
#include "epilogue/quantize.hpp"
#include "problem/operands.hpp"
#include "problem/tensor_checks.hpp"

namespace gemmsmith::problem {
namespace {

/// `axis` counts from the end, and one that `shape` lacks has size 1.
std::int64_t size_along(const Dims& shape, int axis) { return -axis <= shape.size() ? shape[axis] : 1; }

std::int64_t count_blocks(std::int64_t size, std::int64_t block) { return block == -1 ? 1 : ceil_div(size, block); }

Dims with_blocks_counted(Dims shape, const Block& block) {
  if (!shape.empty()) shape[-1] = count_blocks(shape[-1], block.columns);
  if (shape.size() > 1) shape[-2] = count_blocks(shape[-2], block.rows);
  return shape;
}

bool covers(const Dims& scales, const Dims& shape, const std::optional<Block>& block) {
  const Dims full = block ? with_blocks_counted(shape, *block) : shape;
  for (int axis = -std::max(scales.size(), 2); axis < 0; ++axis) {
    const std::int64_t size = size_along(scales, axis);
    if (size != size_along(full, axis) && (size != 1 || (block && axis >= -2))) return false;
  }
  return true;
}

/// The usual layouts, for an error to list.
std::string usual_shapes(const Dims& shape) {
  std::string usual = "() for one in all";
  if (shape.size() < 2) return usual;
  usual += fmt::format(", {} for one per row, {} for one per column", to_string(with_blocks_counted(shape, {1, -1})),
                       to_string(with_blocks_counted(shape, {-1, 1})));
  for (const Block& block : {Block{1, 128}, Block{128, 1}, Block{128, 128}}) {
    usual += fmt::format(", {} with block=({}, {})", to_string(with_blocks_counted(shape, block)), block.rows,
                         block.columns);
  }
  return usual;
}

/// The values with the real shape, in which the stride of a packed axis steps two elements.
TensorView real_view(const Quantized& tensor) {
  TensorView view = tensor.values;
  view.shape = tensor.shape();
  // The stride of a single byte may be anything, and is no part of a plan's key.
  if (view.shape != tensor.values.shape && tensor.values.shape[group_axis(tensor)] == 1)
    view.strides[group_axis(tensor)] = 1;
  return view;
}

void check_groups(std::string_view call, std::string_view name, const Quantized& tensor) {
  const auto& [values, scales, block, zero_point, global_scale, fragment_order] = tensor;
  const FormatInfo& format = info_of(tensor.format());
  if (values.dtype != format.values || scales.dtype != format.scales) {
    fail<InvalidType>(
        "{}: the values of {} are {} and its scales {}, but no format has those. Give their format, or convert the "
        "scales to float32.",
        call, name, to_string(values.dtype), to_string(scales.dtype));
  }
  if (values.shape.empty()) {
    fail("{}: {} has no axes, but {} needs one for its blocks. Reshape it.", call, name, to_string(tensor.format()));
  }
  if (block != Block{1, format.group} && (block != Block{format.group, 1} || values.shape.size() < 2)) {
    fail(
        "{0}: {1} has {2}, but {3} scales are for blocks of (1, {4}), or ({4}, 1) in a matrix. Give its format, or "
        "convert the scales to float32.",
        call, name, block ? fmt::format("blocks of ({}, {})", block->rows, block->columns) : "no block",
        to_string(scales.dtype), format.group);
  }
  if (tensor.shape()[group_axis(tensor)] > INT32_MAX) {
    fail("{}: {} is {}, but each size must be from 0 to 2^31 - 1. Split the call.", call, name,
         to_string(tensor.shape()));
  }
}

}  // namespace

void check_cover(std::string_view call, std::string_view name, const Dims& scales, const Dims& shape,
                 const std::optional<Block>& block, std::optional<std::int64_t> groups) {
  if (block) epilogue::check_block(call, *block);
  if (covers(scales, shape, block)) return;
  const bool may_add_groups = groups && shape.size() == 2;
  if (may_add_groups && covers(scales, {*groups, shape[0], shape[1]}, block)) return;
  const std::string of_groups =
      may_add_groups ? fmt::format(" A first axis of {} gives each group its own.", *groups) : "";
  if (block) {
    fail("{}: the shape of {} is {}, but values of {} in blocks of ({}, {}) need {}. Change it, or the block.{}", call,
         name, to_string(scales), to_string(shape), block->rows, block->columns,
         to_string(with_blocks_counted(shape, *block)), of_groups);
  }
  fail("{}: the shape of {} is {}, but with no block it must broadcast to the values', {}. Use {}.{}", call, name,
       to_string(scales), to_string(shape), usual_shapes(shape), of_groups);
}

void check_quantized(std::string_view call, std::string_view name, const Quantized& tensor, Device device,
                     std::string_view first, std::optional<std::int64_t> groups) {
  const auto& [values, scales, block, zero_point, global_scale, fragment_order] = tensor;
  check_tensor(call, name, values, device, first);
  const bool has_groups = tensor.group() != 0 || tensor.is_mx();
  if (has_groups) {
    check_groups(call, name, tensor);
  } else if (!takes_any_blocks(values.dtype)) {
    fail<InvalidType>("{}: the values of {} are {}, but must be {}, unless its format has groups. Use quantize.", call,
                      name, to_string(values.dtype),
                      format_names([](const FormatInfo& row) { return row.group == 0; }));
  }
  const std::string scales_name = fmt::format("the scales of {}", name);
  check_tensor(call, scales_name, scales, device, first);
  if (!has_groups &&
      (epilogue::type_of(scales.dtype) != epilogue::Type::real || epilogue::is_only_storage(scales.dtype))) {
    fail<InvalidType>("{}: {} are {}, but must be floats. Convert them.", call, scales_name, to_string(scales.dtype));
  }
  check_cover(call, scales_name, scales.shape, tensor.shape(), block, groups);
  if (!zero_point) return;
  const std::string zero_name = fmt::format("the zero_point of {}", name);
  check_tensor(call, zero_name, *zero_point, device, first);
  if (!info_of(tensor.format()).has_zero_points) {
    fail<InvalidType>("{}: {} is {} and has a zero_point, but only {} may have one. Leave it out.", call, name,
                      to_string(values.dtype), format_names([](const FormatInfo& row) { return row.has_zero_points; }));
  }
  if (epilogue::type_of(zero_point->dtype) != epilogue::Type::integer) {
    fail<InvalidType>("{}: {} is {}, but it must be int8, int32 or int64. Convert it.", call, zero_name,
                      to_string(zero_point->dtype));
  }
  if (!zero_point->shape.empty()) check_cover(call, zero_name, zero_point->shape, values.shape, block, groups);
}

int group_axis(const Quantized& tensor) {
  return tensor.block && tensor.block->rows != 1 && tensor.values.shape.size() > 1 ? -2 : -1;
}

Matrix values_matrix(const Quantized& tensor, int slot, const Dims& batch) {
  Matrix matrix = scales_matrix(real_view(tensor), slot, tensor.shape(), {}, batch);
  matrix.fragment_order = tensor.fragment_order;
  if (matrix.is_packed())
    (group_axis(tensor) == -1 ? matrix.blocks.columns : matrix.blocks.rows) = packing_of(matrix.dtype);
  return matrix;
}

Matrix scales_matrix(const Quantized& tensor, int slot, const Dims& batch) {
  return scales_matrix(tensor.scales, slot, tensor.shape(), tensor.block, batch);
}

std::pair<OutputSpec, OutputSpec> grouped_specs(std::string_view call, std::string_view name, const Dims& shape,
                                                Format format) {
  if (shape.empty())
    fail("{}: {} has no axes, but {} needs one for its blocks. Reshape it.", call, name, to_string(format));
  const FormatInfo& info = info_of(format);
  OutputSpec values{shape, info.values};
  if (shape[-1] % packing_of(info.values) != 0) {
    fail("{}: {} is {}, but {} packs two elements in a byte, so the last axis must be even. Pad it.", call, name,
         to_string(shape), info.name);
  }
  values.shape[-1] /= packing_of(info.values);
  return {values, {with_blocks_counted(shape, {1, info.group}), info.scales}};
}

OutputSpec scales_spec(const Dims& shape, const std::optional<Block>& block) {
  if (!block) return {{}, DType::float32};
  OutputSpec spec{with_blocks_counted(shape, *block), DType::float32};
  if (shape.size() < 2 || block->rows != 1 || spec.shape[-1] <= 1) return spec;
  const Dims exchanged = TensorView(nullptr, spec.dtype, spec.shape).transposed().shape;
  spec.strides = TensorView(nullptr, spec.dtype, exchanged).transposed().strides;
  return spec;
}

Matrix scales_matrix(const TensorView& scales, int slot, const Dims& shape, const std::optional<Block>& block,
                     const Dims& batch) {
  Matrix matrix = matrix_of(scales, slot, Shapes().axes_of(scales), batch);
  matrix.rows = size_along(shape, -2);
  matrix.columns = size_along(shape, -1);
  if (block && (matrix.row_stride != 0 || matrix.is_mx_scales())) matrix.blocks.rows = block->rows;
  if (block && (matrix.column_stride != 0 || matrix.is_mx_scales())) matrix.blocks.columns = block->columns;
  return matrix;
}

}  // namespace gemmsmith::problem
