#include "problem/scale_range.hpp"

#include "cuda/device/common/parameters.hpp"
#include "epilogue/builder.hpp"

namespace gemmsmith::problem {
namespace {

/// The greatest power of two by which any of its values can be multiplied within float16.
float headroom_of(DType values) {
  if (packing_of(values) > 1) return 4096;
  return values == DType::int8 ? 256 : values == DType::float8_e4m3fn ? 128 : 1;
}

/// The greatest of a column's scales, rounded up to a power of two, over the headroom.
epilogue::Program power_program(DType scales, DType values) {
  epilogue::Builder builder;
  const int size =
      builder.apply("minimum", {builder.apply("abs", {builder.input({.dtype = scales}, 0)}), builder.real(0x1p126F)});
  const int raised = builder.apply("+", {builder.apply("to_bits", {size}), builder.integer(0x7FFFFF)});
  const int power = builder.apply("from_bits", {builder.apply("&", {raised, builder.integer(0x7F800000)})});
  builder.store({.port = {.fold = epilogue::find_reducer("amax")},
                 .values = {builder.apply("*", {power, builder.real(1 / headroom_of(values))})},
                 .start = 0x1p-120F});
  return std::move(builder).finish();
}

epilogue::Program rest_program(DType scales) {
  epilogue::Builder builder;
  builder.store({{}, {builder.apply("/", {builder.input({.dtype = scales}, 0), builder.input({.argument = 1}, 0)})}});
  return std::move(builder).finish();
}

}  // namespace

bool needs_rescaling(const Matrix& scales, DType other) {
  return other == DType::float16 && scales.row_stride != 0 && !scales.is_mx_scales() &&
         scales.blocks.rows % device::stage_depth != 0;
}

Matrix rescale(Matrix& scales, DType values, Product& owner, std::vector<Preparation>& preparations) {
  const Matrix given = stored_elements(scales);
  Matrix like = given;
  like.dtype = DType::float32;
  // Lines stay contiguous along k, as a checkpoint has them.
  const Matrix rest = place_in_workspace(like.transposed(), owner).transposed();
  like.rows = 1;
  Matrix powers = place_in_workspace(like, owner);
  powers.rows = given.rows;
  const Dims batch = distinct(owner.batch, given);
  preparations.push_back({pointwise_product(batch, power_program(given.dtype, values), {given}, powers),
                          "find the greatest scale of each line, so that its values can be kept within float16"});
  preparations.push_back(
      {pointwise_product(batch, rest_program(given.dtype), {given, powers}, rest), "divide the scales by those"});
  powers = covering_like(scales, powers);
  powers.blocks = {1, scales.blocks.columns, 0, scales.blocks.first_column};
  scales = covering_like(scales, rest);
  return powers;
}

}  // namespace gemmsmith::problem
