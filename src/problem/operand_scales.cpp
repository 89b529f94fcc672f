#include "problem/operand_scales.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/arithmetic.hpp"
#include "problem/operand_sums.hpp"
#include "problem/operands.hpp"
#include "problem/scale_range.hpp"
#include "problem/scales.hpp"

namespace gemmsmith::problem {
namespace {

using Ports = epilogue::Corrections::Ports;

constexpr std::string_view joining = "copy the scales or zero points of a part of 'b' beside the other's";

/// Whether one kernel could read both as the scales along k of its panels.
bool are_alike(const Matrix& first, const Matrix& second) {
  return first.dtype == second.dtype && first.blocks == second.blocks && first.row_stride != 0 &&
         second.row_stride != 0 && (first.column_stride == 0) == (second.column_stride == 0);
}

class ScalePlacement {
 public:
  ScalePlacement(Product& product, const Arguments& arguments, std::vector<Preparation>& preparations)
      : product_(product), arguments_(arguments), preparations_(preparations) {}

  OperandPorts run(epilogue::Type sums_type) && {
    epilogue::Corrections& ports = result_.corrections;
    ports.type = sums_type;
    const Quantized* a = arguments_.a.quantized();
    const Quantized* b = arguments_.b.quantized();
    if (a != nullptr) place_a_scales();
    if (b != nullptr) place_b_scales();
    const bool shifts_a = a != nullptr && a->zero_point;
    const bool shifts_b = b != nullptr && b->zero_point;
    OperandSums sums(product_, preparations_);
    if (shifts_a) {
      ports.a_zero_point = per_row(a_zero_point());
      ports.b_sums = per_column(sums.of_b());
    }
    if (shifts_b) {
      ports.b_zero_point = per_column(panels(Slot::zero_point));
      ports.a_sums = per_row(sums.of_a());
    }
    if (shifts_a && shifts_b) ports.depth = per_row(sums.of_ones());
    return std::move(result_);
  }

 private:
  /// `kind` is `Slot::scales` or `Slot::zero_point`.
  Matrix cover(int kind, int operand_slot) const {
    const Quantized& operand = *quantized_in(arguments_, operand_slot);
    const TensorView& tensor = kind == Slot::scales ? operand.scales : operand.zero_point.value_or(TensorView());
    Matrix matrix = operand_cover(operand, tensor, operand_slot, kind + operand_slot, product_.batch);
    matrix.gathered = operand_slot == Slot::a && gathers_rows() && matrix.row_stride != 0;
    return matrix;
  }

  bool gathers_rows() const { return product_.gather && !product_.is_ragged(Groups::Axis::depth); }

  void place_a_scales() {
    const Matrix scales = cover(Slot::scales, Slot::a);
    if (scales.column_stride != 0 || scales.is_mx_scales()) {
      Matrix along_k = scales.transposed();
      if (needs_rescaling(along_k, product_.b.front().dtype))
        result_.corrections.a_scales =
            per_row(rescale(along_k, product_.a.dtype, product_, preparations_).transposed());
      product_.a_scales = along_k.transposed();
    } else {
      result_.corrections.a_scales = per_row(scales);
    }
  }

  void place_b_scales() {
    const std::vector<Matrix> scales = panels(Slot::scales);
    if (scales.front().row_stride != 0 || scales.front().is_mx_scales()) {
      product_.b_scales = scales;
      if (!needs_rescaling(scales.front(), product_.a.dtype)) return;
      std::vector<Matrix> powers;
      powers.reserve(scales.size());
      for (Matrix& panel : product_.b_scales)
        powers.push_back(rescale(panel, product_.b.front().dtype, product_, preparations_));
      result_.corrections.b_scales = per_column(powers);
    } else {
      result_.corrections.b_scales = per_column(scales);
    }
  }

  /// A row that the gather does not find must have a zero point of 0, so one for all rows is spread over them first.
  Matrix a_zero_point() {
    const Matrix given = cover(Slot::zero_point, Slot::a);
    if (given.gathered || !gathers_rows()) return given;
    Matrix spread = place_in_workspace(
        {.dtype = DType::int32, .rows = 1, .columns = given.rows, .batch_strides = given.batch_strides}, product_);
    preparations_.push_back(
        {copy_product(product_.batch, given, spread), "give each row of 'a' its own zero point, to be gathered"});
    spread = spread.transposed();
    spread.row_stride = 1;
    spread.gathered = true;
    return spread;
  }

  /// For each of B's panels.
  std::vector<Matrix> panels(int kind) {
    const auto count = static_cast<int>(product_.b.size());
    const Matrix first = cover(kind, Slot::b);
    std::vector<Matrix> found;
    if (arguments_.b.continuation() == nullptr) {
      add_panels(first, count, found);
      return found;
    }
    const Matrix second = cover(kind, Slot::rest_of_b);
    const bool along_k = first.row_stride != 0 || second.row_stride != 0;
    if (comes_in_halves(arguments_.b) && count > 1 && (!along_k || first.is_mx_scales() || are_alike(first, second))) {
      add_panels(first, count / 2, found);
      add_panels(second, count / 2, found);
    } else if (first.is_mx_scales()) {
      add_panels(join_in_workspace(product_, first, second, /*along_k=*/false, joining, preparations_), count, found);
    } else {
      add_panels(joined(first, second, kind == Slot::scales ? DType::float32 : DType::int32), count, found);
    }
    return found;
  }

  /// Those of two weights side by side in the workspace, with an element for each column.
  Matrix joined(Matrix first, Matrix second, DType dtype) {
    const auto depth_of = [](const Matrix& part) { return part.row_stride != 0 ? part.blocks.rows : 0; };
    const std::int64_t depth = std::gcd(depth_of(first), depth_of(second));
    Matrix whole{.dtype = dtype,
                 .rows = depth != 0 ? ceil_div(product_.depth, depth) : 1,
                 .columns = first.columns + second.columns,
                 .batch_strides = first.batch_strides};
    vary_with(whole, second);
    whole = place_in_workspace(whole, product_);
    for (Matrix* part : {&first, &second}) {
      if (part->row_stride != 0) part->blocks.rows /= depth;
    }
    copy_side_by_side(product_.batch, first, second, whole, joining, preparations_);
    whole.rows = product_.depth;
    whole.blocks.rows = std::max<std::int64_t>(depth, 1);
    return whole;
  }

  /// `matrix` is the same in all its columns.
  Ports per_row(Matrix matrix) {
    if (!matrix.gathered) matrix.rows = product_.rows;
    matrix.columns = product_.width;
    return {result_.add(matrix, 1)};
  }

  /// Each of `panels` is the same in all its rows.
  Ports per_column(std::vector<Matrix> panels) {
    const auto is_one_number = [&](const Matrix& panel) {
      return panel.column_stride == 0 && panel.slot == panels.front().slot && panel.offset == panels.front().offset;
    };
    if (std::ranges::all_of(panels, is_one_number)) return per_row(panels.front());
    Ports ports;
    for (Matrix& panel : panels) {
      panel.rows = product_.rows;
      ports.push_back(result_.add(panel, product_.epilogue.acc_interleaved ? product_.epilogue.acc_lanes : 1));
    }
    return ports;
  }

  Product& product_;
  const Arguments& arguments_;
  std::vector<Preparation>& preparations_;
  OperandPorts result_;
};

}  // namespace

Matrix operand_cover(const Quantized& operand, const TensorView& tensor, int operand_slot, int slot,
                     const Dims& batch) {
  return as_operand(scales_matrix(tensor, slot, operand.shape(), operand.block, batch), operand_slot, operand.values);
}

epilogue::Port OperandPorts::add(const Matrix& matrix, int lanes) {
  matrices.push_back(matrix);
  return {.argument = -static_cast<int>(matrices.size()), .lanes = lanes, .dtype = matrix.dtype};
}

OperandPorts place_scales(Product& product, const Arguments& arguments, const Shapes& shapes,
                          std::vector<Preparation>& preparations) {
  if (product.depth > 0 && product.has_positions())
    return ScalePlacement(product, arguments, preparations).run(shapes.sums_type);
  OperandPorts none;
  none.corrections.type = acc_type(arguments, shapes);
  return none;
}

epilogue::Type acc_type(const Arguments& arguments, const Shapes& shapes) {
  const bool has_scales = arguments.a.quantized() != nullptr || arguments.b.quantized() != nullptr;
  return has_scales ? epilogue::Type::real : shapes.sums_type;
}

}  // namespace gemmsmith::problem
