#include "problem/operand_scales.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "core/arithmetic.hpp"
#include "epilogue/builder.hpp"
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

/// Of the blocks of a matrix that has k as its rows, or 0 if it is the same for each k.
std::int64_t depth_of(const Matrix& cover) { return cover.row_stride != 0 ? cover.blocks.rows : 0; }

class ScalePlacement {
 public:
  ScalePlacement(Product& product, const Arguments& arguments, std::vector<Preparation>& preparations)
      : product_(product), arguments_(arguments), preparations_(preparations) {}

  OperandPorts run(epilogue::Type sums_type) && {
    epilogue::Corrections& ports = result_.corrections;
    ports.type = sums_type;
    const Quantized* a = arguments_.a.quantized();
    const Quantized* b = arguments_.b.quantized();
    for (int slot = Slot::a; slot <= Slot::rest_of_b; ++slot) {
      if (quantized_in(arguments_, slot) != nullptr) scales_[slot] = given(Slot::scales, slot);
    }
    if (a != nullptr && a->global_scale && !fold_global_scales(Slot::a, Slot::a))
      ports.a_global_scale = per_row(given(Slot::global_scale, Slot::a));
    if (b != nullptr && b->global_scale && !fold_global_scales(Slot::b, last_of_b()))
      ports.b_global_scale = per_column(panels(Slot::global_scale));
    if (a != nullptr) place_a_scales();
    if (b != nullptr) place_b_scales();
    if (subtracts_) product_.b_zero_points = panels(Slot::zero_point);
    const bool shifts_a = a != nullptr && a->zero_point;
    const bool shifts_b = b != nullptr && b->zero_point && !subtracts_;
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
  int last_of_b() const { return arguments_.b.continuation() == nullptr ? Slot::b : Slot::rest_of_b; }

  /// `kind` is `Slot::scales`, `Slot::zero_point` or `Slot::global_scale`.
  Matrix given(int kind, int operand_slot) const {
    const Quantized& operand = *quantized_in(arguments_, operand_slot);
    const TensorView tensor = kind == Slot::scales       ? operand.scales
                              : kind == Slot::zero_point ? operand.zero_point.value()
                                                         : operand.global_scale.value();
    Matrix matrix = operand_cover(operand, tensor, operand_slot, kind + operand_slot, product_.batch);
    if (kind == Slot::global_scale) matrix.blocks = {};
    matrix.gathered = operand_slot == Slot::a && gathers_rows() && matrix.row_stride != 0;
    return matrix;
  }

  /// The same with any global scale that has been folded in.
  Matrix cover(int kind, int operand_slot) const {
    return kind == Slot::scales ? scales_[operand_slot] : given(kind, operand_slot);
  }

  /// The epilogue cannot apply a global scale that varies along k. If one of these parts has such, all are multiplied
  /// into their scales. Returns whether they were.
  bool fold_global_scales(int first, int last) {
    bool varies = false;
    for (int slot = first; slot <= last; ++slot) {
      const Matrix global = given(Slot::global_scale, slot);
      varies = varies || (slot == Slot::a ? global.column_stride : global.row_stride) != 0;
    }
    for (int slot = first; varies && slot <= last; ++slot)
      scales_[slot] = folded(scales_[slot], given(Slot::global_scale, slot));
    return varies;
  }

  Matrix folded(const Matrix& scales, Matrix global) {
    const Matrix groups = stored_elements(scales);
    global = stored_elements(global);
    Matrix like = groups;
    like.dtype = DType::float32;
    like.rows = std::max(groups.rows, global.rows);
    like.columns = std::max(groups.columns, global.columns);
    vary_with(like, global);
    const bool turns = groups.is_column_major();
    const auto turned = [&](const Matrix& matrix) { return turns ? matrix.transposed() : matrix; };
    const Matrix placed = place_in_workspace(turned(like), product_);
    epilogue::Builder builder;
    const int scale = builder.input({.dtype = groups.dtype}, 0);
    builder.store({{}, {builder.apply("*", {scale, builder.input({.argument = 1, .dtype = global.dtype}, 0)})}});
    preparations_.push_back({pointwise_product(distinct(product_.batch, placed), std::move(builder).finish(),
                                               {turned(groups), turned(global)}, placed),
                             "multiply the scales by the global scale, which varies along K"});
    return covering_like(scales, turned(placed));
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
      // A back end keeps 4-bit weights in range by itself.
      if (product_.b.front().is_packed() || !needs_rescaling(scales.front(), product_.a.dtype)) return;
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
    const Matrix own = given(Slot::zero_point, Slot::a);
    if (own.gathered || !gathers_rows()) return own;
    Matrix spread = place_in_workspace(
        {.dtype = DType::int32, .rows = 1, .columns = own.rows, .batch_strides = own.batch_strides}, product_);
    preparations_.push_back(
        {copy_product(product_.batch, own, spread), "give each row of 'a' its own zero point, to be gathered"});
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
    if (comes_in_halves(arguments_.b) && count > 1 && (kind == Slot::global_scale || halves_agree(kind))) {
      add_panels(first, count / 2, found);
      add_panels(second, count / 2, found);
    } else if (first.is_mx_scales()) {
      add_panels(join_in_workspace(product_, first, second, /*along_k=*/false, joining, preparations_), count, found);
    } else {
      add_panels(joined(first, second, kind == Slot::zero_point ? DType::int32 : DType::float32), count, found);
    }
    return found;
  }

  /// Whether the two parts' tensors of this kind can be read where they lie.
  bool halves_agree(int kind) const {
    const auto agree = [&](int each) {
      const Matrix first = cover(each, Slot::b), second = cover(each, Slot::rest_of_b);
      if (each == Slot::zero_point && subtracts_ && first.dtype != second.dtype) return false;
      return (first.row_stride == 0 && second.row_stride == 0) || first.is_mx_scales() || are_alike(first, second);
    };
    // Zero points that are subtracted must keep the blocks of the scales.
    return subtracts_ ? agree(Slot::scales) && agree(Slot::zero_point) : agree(kind);
  }

  /// The greatest k that divides every block of both parts of B.
  std::int64_t common_depth() const {
    std::int64_t depth = 0;
    for (const int slot : {Slot::b, Slot::rest_of_b}) {
      depth = std::gcd(depth, depth_of(scales_[slot]));
      if (subtracts_) depth = std::gcd(depth, depth_of(given(Slot::zero_point, slot)));
    }
    return depth;
  }

  /// Those of two weights side by side in the workspace, with an element for each column.
  Matrix joined(Matrix first, Matrix second, DType dtype) {
    const std::int64_t depth = depth_of(first) != 0 || depth_of(second) != 0 ? common_depth() : 0;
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
  bool subtracts_ = subtracts_zero_points(arguments_);
  /// By the operand's slot.
  std::array<Matrix, Slot::rest_of_b + 1> scales_;
  OperandPorts result_;
};

}  // namespace

Matrix operand_cover(const Quantized& operand, const TensorView& tensor, int operand_slot, int slot,
                     const Dims& batch) {
  return as_operand(scales_matrix(tensor, slot, operand.shape(), operand.block, batch), operand_slot, operand.values);
}

std::int64_t depth_of_blocks(const Quantized& operand, const TensorView& tensor, int slot) {
  const Matrix cover = operand_cover(operand, tensor, slot, slot, {});
  return depth_of(slot == Slot::a ? cover.transposed() : cover);
}

bool subtracts_zero_points(const Arguments& arguments) {
  const Quantized* first = arguments.b.quantized();
  if (first == nullptr || !first->zero_point) return false;
  if (packing_of(first->values.dtype) > 1) return true;
  if (arguments.a.values().dtype == DType::int8 || arguments.a.sparse() != nullptr || arguments.k_offsets) return false;
  return std::ranges::any_of(std::array{Slot::b, Slot::rest_of_b}, [&](int slot) {
    const Quantized* part = quantized_in(arguments, slot);
    return part != nullptr && part->zero_point &&
           (depth_of_blocks(*part, part->scales, slot) != 0 || depth_of_blocks(*part, *part->zero_point, slot) != 0);
  });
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
