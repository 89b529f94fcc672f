#include "problem/scales.hpp"

#include <algorithm>
#include <string>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/formats.hpp"
#include "cuda/device/common/nibbles.hpp"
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
  if (values.dtype != format.values || (format.group != 0 ? scales.dtype != format.scales : tensor.is_mx())) {
    fail<InvalidType>(
        "{}: the values of {} are {} and its scales {}, but no format has those. Give their format, or convert the "
        "scales to float32.",
        call, name, to_string(values.dtype), to_string(scales.dtype));
  }
  if (values.shape.empty()) {
    fail("{}: {} has no axes, but {} needs one for its blocks. Reshape it.", call, name, to_string(tensor.format()));
  }
  const bool is_matrix = values.shape.size() > 1;
  if (!block || !(is_group(format, *block) || (is_matrix && is_group(format, {block->columns, block->rows})))) {
    const std::string given = block ? fmt::format("blocks of ({}, {})", block->rows, block->columns) : "no block";
    if (!tensor.is_mx()) {
      fail("{}: {} has {}, but {} needs blocks of {}, or their transpose in a matrix. Give it its block.", call, name,
           given, format.name, describe_groups(format));
    }
    fail(
        "{0}: {1} has {2}, but {3} scales are for blocks of (1, {4}), or ({4}, 1) in a matrix. Give its format, or "
        "convert the scales to float32.",
        call, name, given, to_string(scales.dtype), format.group);
  }
  if (tensor.shape()[group_axis(tensor)] > INT32_MAX) {
    fail("{}: {} is {}, but each size must be from 0 to 2^31 - 1. Split the call.", call, name,
         to_string(tensor.shape()));
  }
}

void check_floats(std::string_view call, std::string_view name, std::string_view verb, const TensorView& tensor) {
  if (epilogue::type_of(tensor.dtype) == epilogue::Type::real && !epilogue::is_only_storage(tensor.dtype)) return;
  fail<InvalidType>("{}: {} {} {}, but must be floats. Convert them.", call, name, verb, to_string(tensor.dtype));
}

void check_order(std::string_view call, std::string_view name, const Quantized& tensor) {
  if (!tensor.fragment_order || has_fragments(tensor)) return;
  fail(
      "{}: {} is {} {} in fragment order, but that is for 4-bit values whose packed axis is a multiple of {} long. "
      "Take the order from packed_layout.",
      call, name, to_string(tensor.format()), to_string(tensor.shape()), device::fragment_run);
}

/// `global_name` is what errors call the global scale.
void check_global_scale(std::string_view call, std::string_view global_name, const Quantized& tensor,
                        std::optional<std::int64_t> groups) {
  const TensorView& scale = tensor.global_scale.value();
  if (!info_of(tensor.format()).has_global_scale) {
    fail<InvalidType>("{}: {} is given for {}, but only {} may have one. Multiply it into the scales.", call,
                      global_name, to_string(tensor.format()),
                      format_names([](const FormatInfo& row) { return row.has_global_scale; }));
  }
  check_floats(call, global_name, "is", scale);
  Dims lines = tensor.shape();
  lines[group_axis(tensor)] = 1;
  if (covers(scale.shape, lines, {})) return;
  if (groups && lines.size() == 2 && covers(scale.shape, {*groups, lines[0], lines[1]}, {})) return;
  fail("{}: the shape of {} is {}, but it must broadcast to {}, which has 1 along the packed axis. Reshape it.", call,
       global_name, to_string(scale.shape), to_string(lines));
}

}  // namespace

bool has_fragments(const Quantized& tensor) {
  return packing_of(tensor.values.dtype) > 1 && tensor.shape()[group_axis(tensor)] % device::fragment_run == 0;
}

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
  if (has_groups(tensor.format()) || tensor.is_mx()) {
    check_groups(call, name, tensor);
  } else if (!takes_any_blocks(values.dtype)) {
    fail<InvalidType>("{}: the values of {} are {}, but must be {}, unless its format has groups. Use quantize.", call,
                      name, to_string(values.dtype),
                      format_names([](const FormatInfo& row) { return !has_groups(row); }));
  }
  const std::string scales_name = fmt::format("the scales of {}", name);
  check_tensor(call, scales_name, scales, device, first);
  if (!tensor.is_mx()) check_floats(call, scales_name, "are", scales);
  check_cover(call, scales_name, scales.shape, tensor.shape(), block, groups);
  check_order(call, name, tensor);
  if (global_scale) {
    const std::string global_name = fmt::format("the global_scale of {}", name);
    check_tensor(call, global_name, *global_scale, device, first);
    check_global_scale(call, global_name, tensor, groups);
  }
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
  if (!zero_point->shape.empty()) check_cover(call, zero_name, zero_point->shape, tensor.shape(), block, groups);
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

OutputSpec grouped_values_spec(std::string_view call, std::string_view name, const Dims& shape, Format format) {
  if (shape.empty())
    fail("{}: {} has no axes, but {} needs one for its blocks. Reshape it.", call, name, to_string(format));
  const FormatInfo& info = info_of(format);
  OutputSpec values{shape, info.values};
  if (shape[-1] % packing_of(info.values) != 0) {
    fail("{}: {} is {}, but {} packs two elements in a byte, so the last axis must be even. Pad it.", call, name,
         to_string(shape), info.name);
  }
  values.shape[-1] /= packing_of(info.values);
  return values;
}

OutputSpec scales_spec(const Dims& shape, const std::optional<Block>& block, Format format) {
  if (const std::optional<Block> own = group_of(format))
    return {with_blocks_counted(shape, *own), info_of(format).scales};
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
