#include "cuda/plan/operand_formats.hpp"

#include <fmt/format.h>

#include <numeric>
#include <optional>

#include "core/fail.hpp"
#include "cuda/plan/map_step.hpp"
#include "epilogue/builder.hpp"

namespace gemmsmith::cuda {
namespace {

using problem::Matrix;
using problem::Product;

bool is_narrow(DType dtype) { return size_of(dtype) == 1; }

/// The type to widen 8-bit operands to, which holds their values exactly. None if they are multiplied as they are.
std::optional<DType> wide_type(const Product& product) {
  const DType a = product.a.dtype;
  const DType b = product.b.front().dtype;
  if (!is_narrow(a) || !is_narrow(b)) return is_narrow(a) ? b : a;
  // 8-bit lines must run along k, and TMA cannot start those where a group does.
  const bool native = (a == DType::int8) == (b == DType::int8) && !product.is_ragged(problem::Groups::Axis::depth);
  return native ? std::nullopt : std::optional(DType::bfloat16);
}

class Converter {
 public:
  Converter(Product& product, const Target& target) : product_(product), target_(target), wide_(wide_type(product)) {}

  /// `scales` are the operand's, if they vary along k. Returns whether they have been multiplied in.
  bool convert(Matrix& operand, Matrix* scales, std::string_view name, std::int64_t scale_depth) {
    const bool dequantizes = scales != nullptr && wide_ && scale_depth % device::stage_depth != 0;
    if (dequantizes && product_.groups && name == "a" && scales->batch_strides[0] != 0) {
      fail(
          "'a' has scales per group in blocks of {} along K, but on a GPU those need a multiple of 128. Dequantize it.",
          scale_depth);
    }
    if (wide_ && is_narrow(operand.dtype)) {
      operand = copy(operand, dequantizes ? scales : nullptr, *wide_);
      steps_.back().purpose =
          fmt::format("{} '{}' to {} in the workspace", dequantizes ? "dequantize" : "widen", name, to_string(*wide_));
    }
    if (scales != nullptr && !dequantizes && scales->dtype != DType::float32) {
      widen_scales(*scales);
      steps_.back().purpose = fmt::format("convert the scales of '{}' to float32", name);
    }
    return dequantizes;
  }

  std::vector<Step> steps() && { return std::move(steps_); }

 private:
  /// `from`, times `scales` if there are any, in the workspace. It keeps its major.
  Matrix copy(const Matrix& from, const Matrix* scales, DType dtype) {
    const bool column_major = from.is_column_major() || (from.columns == 1 && from.rows > 1);
    const auto oriented = [&](const Matrix& matrix) { return column_major ? matrix.transposed() : matrix; };
    std::vector<Matrix> inputs = {oriented(from)};
    Matrix to = inputs.front();
    to.dtype = dtype;
    epilogue::Builder builder;
    int value = builder.input({.dtype = from.dtype}, 0);
    if (scales != nullptr) {
      inputs.emplace_back(oriented(*scales)).gathered = false;
      value = builder.apply("*", {value, builder.input({.argument = 1, .dtype = scales->dtype}, 0)});
      problem::vary_with(to, *scales);
    }
    builder.store({{.dtype = dtype}, {value}});
    to = problem::place_in_workspace(to, product_);
    const Dims batch = problem::distinct(product_.batch, to);
    steps_.push_back(map_step(problem::pointwise_product(batch, std::move(builder).finish(), inputs, to), target_));
    return oriented(to);
  }

  void widen_scales(Matrix& scales) {
    const auto count = [](std::int64_t size, std::int64_t stride, std::int64_t first, std::int64_t block) {
      return stride == 0 ? 1 : (first + size + block - 1) / block;
    };
    Matrix tensor = scales;
    tensor.rows = count(scales.rows, scales.row_stride, scales.blocks.first_row, scales.blocks.rows);
    tensor.columns = count(scales.columns, scales.column_stride, scales.blocks.first_column, scales.blocks.columns);
    tensor.blocks = {};
    tensor.gathered = false;
    Matrix widened = copy(tensor, nullptr, DType::float32);
    widened.rows = scales.rows;
    widened.columns = scales.columns;
    widened.blocks = scales.blocks;
    widened.gathered = scales.gathered;
    scales = widened;
  }

  Product& product_;
  const Target& target_;
  std::optional<DType> wide_;
  std::vector<Step> steps_;
};

/// What all blocks along k start and end at a multiple of.
std::int64_t depth_of(const std::vector<Matrix>& b_scales) {
  std::int64_t depth = 0;
  for (const Matrix& scales : b_scales) {
    if (scales.row_stride != 0) depth = std::gcd(depth, scales.blocks.rows);
  }
  return depth;
}

}  // namespace

std::vector<Step> convert_operands(Product& product, const Target& target) {
  Converter converter(product, target);
  Matrix* a_scales = product.a_scales ? &*product.a_scales : nullptr;
  if (converter.convert(product.a, a_scales, "a", a_scales != nullptr ? depth_of({a_scales->transposed()}) : 0)) {
    product.a_scales.reset();
  }
  const std::int64_t depth = depth_of(product.b_scales);
  bool dequantized = false;
  for (std::size_t panel = 0; panel < product.b.size(); ++panel) {
    dequantized =
        converter.convert(product.b[panel], product.b_scales.empty() ? nullptr : &product.b_scales[panel], "b", depth);
  }
  if (dequantized) product.b_scales.clear();
  if (product.rest) {
    converter.convert(product.rest->a, nullptr, "a", 0);
    for (Matrix& panel : product.rest->b) converter.convert(panel, nullptr, "b", 0);
  }
  return std::move(converter).steps();
}

bool promotes(const Product& product) {
  if (product.a_scales || !product.b_scales.empty()) return true;
  // Widened integers are exact in fp32 over one step.
  if (product.epilogue.acc_type == epilogue::Type::integer) return product.a.dtype != DType::int8;
  return is_narrow(product.a.dtype) && product.precision != Precision::fast;
}

}  // namespace gemmsmith::cuda
