#include "problem/operands.hpp"

#include <algorithm>
#include <utility>

#include "core/fail.hpp"
#include "cuda/device/common/nibbles.hpp"
#include "problem/fragment_order.hpp"
#include "problem/scales.hpp"

namespace gemmsmith::problem {
namespace {

/// The values of the operand, or the part of one, in `slot`.
Matrix operand_matrix(const Arguments& arguments, int slot, const Dims& batch) {
  const TensorView& values = slot == Slot::rest_of_b ? arguments.b.continuation()->values
                                                     : (slot == Slot::a ? arguments.a : arguments.b).values();
  const Quantized* quantized = sparse_in(arguments, slot) == nullptr ? quantized_in(arguments, slot) : nullptr;
  return as_operand(quantized != nullptr ? values_matrix(*quantized, slot, batch)
                                         : matrix_of(values, slot, Shapes().axes_of(values), batch),
                    slot, values);
}

/// Side by side, the MX blocks of two weights must stay whole.
void check_seam(std::string_view call, const Operand& b) {
  const Quantized* first = b.quantized();
  if (first == nullptr || !first->is_mx() || group_axis(*first) != -1) return;
  if (b.shape()[-1] % first->group() == 0 || b.continuation()->shape()[-1] == 0) return;
  fail(
      "{}: 'b' is a concat of {} and {} in {} with blocks along N, which this call must join, but the first part ends "
      "within a block of {}. Join the weights before quantizing them, or quantize along K.",
      call, to_string(b.shape()), to_string(b.continuation()->shape()), to_string(first->format()), first->group());
}

/// Sets the depth too, since a gather with nothing to pick from leaves nothing to multiply.
void place_indices(Product& product, const Arguments& arguments, const Shapes& shapes) {
  const bool has_no_source = arguments.gather && (arguments.k_offsets ? product.a.columns : product.a.rows) == 0;
  product.depth = has_no_source ? 0 : shapes.k;
  if (arguments.k_offsets && product.depth == 0) product.groups.reset();
  if (!arguments.gather) return;
  if (product.depth > 0) {
    product.gather = column_of(*arguments.gather, Slot::gather, shapes.batch);
  } else {
    product.a = matrix_of(arguments.a.values(), Slot::a, {{}, {}, shapes.m, 0}, shapes.batch);
  }
}

/// Whether the parts of A can be the two segments of K, beside rows of B.
bool can_be_segments(const Product& product, const Matrix& second, const Operand& b) {
  if (product.is_ragged(Groups::Axis::depth) || b.quantized() != nullptr || b.sparse() != nullptr) return false;
  const auto broadcast_alike = [](std::int64_t one, std::int64_t other) { return (one == 0) == (other == 0); };
  return std::ranges::equal(product.a.batch_strides, second.batch_strides, broadcast_alike) &&
         (b.continuation() == nullptr || joins_columns(b) || b.shape()[-2] == product.a.columns);
}

/// Gives `product` its A, or the first part of it, and then returns the second.
std::optional<Matrix> place_a(Product& product, const Arguments& arguments, const Shapes& shapes,
                              std::vector<Preparation>& copies) {
  product.a = operand_matrix(arguments, Slot::a, shapes.batch);
  std::optional<Matrix> second;
  if (const Operand::Continuation* rest = arguments.a.continuation())
    second = matrix_of(rest->values, Slot::rest_of_a, shapes.axes_of_a(rest->values), shapes.batch);
  if (second && product.a.columns == 0) product.a = std::exchange(second, std::nullopt).value();
  place_indices(product, arguments, shapes);
  if (!second || second->columns == 0 || product.depth == 0 || !product.has_positions()) return std::nullopt;
  if (can_be_segments(product, *second, arguments.b)) return second;
  constexpr std::string_view purpose =
      "copy a part of 'a' to the workspace: K is ragged, or 'b' is quantized, sparse or joined at another k";
  product.a =
      join_in_workspace(product, product.a.transposed(), second->transposed(), /*along_k=*/true, purpose, copies)
          .transposed();
  return std::nullopt;
}

/// Makes the rows of each panel beyond `product.a`'s columns a second segment, with `a`.
void cut_panels(Product& product, const Matrix& a) {
  Segment& rest = product.rest.emplace(Segment{a, {}});
  for (Matrix& panel : product.b) {
    rest.b.push_back(columns_of(panel.transposed(), product.a.columns, a.columns).transposed());
    panel = columns_of(panel.transposed(), 0, product.a.columns).transposed();
  }
}

}  // namespace

Matrix column_of(const TensorView& vector, int slot, const Dims& batch) {
  const std::int64_t size = vector.shape[0];
  return matrix_of(vector, slot, {{}, {}, size, 1, size > 1 ? vector.strides[0] : 0, 0}, batch);
}

void check_two_parts(std::string_view call, const Arguments& arguments) {
  for (const auto& [name, operand] : {std::pair("'a'", &arguments.a), std::pair("'b'", &arguments.b)}) {
    if (operand->continuation() == nullptr || operand->continuation()->next == nullptr) continue;
    fail("{}: {} is a concat of more than two parts, but one launch reads at most two. Use matmul, or a Work.", call,
         name);
  }
}

Matrix matrix_of(const TensorView& tensor, int slot, const Axes& axes, const Dims& batch) {
  Matrix matrix{slot, 0, tensor.dtype, axes.rows, axes.columns, axes.row_stride, axes.column_stride};
  for (int axis = -batch.size(); axis < 0; ++axis) {
    matrix.batch_strides.push_back(-axis <= axes.batch.size() ? axes.batch_strides[axis] : 0);
  }
  matrix.slot_aligned = reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0;
  return matrix;
}

Matrix columns_of(Matrix matrix, std::int64_t first, std::int64_t count) {
  Blocks& blocks = matrix.blocks;
  const bool in_runs = matrix.fragment_order && blocks.columns > 1;
  const std::int64_t start = blocks.first_column + first;
  blocks.first_column = start % (in_runs ? device::fragment_run : blocks.columns);
  matrix.offset += (start - blocks.first_column) / blocks.columns * matrix.column_stride * size_of(matrix.dtype);
  matrix.columns = count;
  if (count == 1 && !in_runs) {
    matrix.column_stride = 0;
    if (!matrix.is_packed() && !matrix.is_mx_scales()) blocks = {blocks.rows, 1, blocks.first_row, 0};
  }
  return matrix;
}

Matrix port_matrix(Matrix matrix, const epilogue::Port& port, const Product& product) {
  matrix.rows = product.rows;
  return columns_of(matrix, port.first * product.width, port.lanes * product.width);
}

bool joins_columns(const Operand& b) {
  const Operand::Continuation* rest = b.continuation();
  return rest != nullptr && (rest->axis == -1 || rest->axis == rest->values.shape.size() - 1);
}

void add_panels(const Matrix& b, int count, std::vector<Matrix>& panels) {
  const std::int64_t columns = b.columns / count;
  for (int panel = 0; panel < count; ++panel) panels.push_back(columns_of(b, panel * columns, columns));
}

bool comes_in_halves(const Operand& b) { return joins_columns(b) && b.shape()[-1] == b.continuation()->shape()[-1]; }

void copy_side_by_side(const Dims& batch, const Matrix& left, const Matrix& right, const Matrix& whole,
                       std::string_view purpose, std::vector<Preparation>& preparations) {
  for (const auto& [part, first] : {std::pair(left, std::int64_t{0}), std::pair(right, left.columns)}) {
    if (whole.rows * part.columns == 0) continue;
    preparations.push_back({copy_product(batch, part, columns_of(whole, first, part.columns)), purpose});
  }
}

Matrix join_in_workspace(Product& product, const Matrix& first, const Matrix& second, bool along_k,
                         std::string_view purpose, std::vector<Preparation>& copies) {
  const auto turned = [&](const Matrix& matrix) { return along_k ? matrix.transposed() : matrix; };
  const Matrix left = turned(as_bits(first)), right = turned(as_bits(second));
  Matrix whole = left;
  whole.columns += right.columns;
  vary_with(whole, right);
  const bool keeps_major =
      along_k ? !product.is_ragged(Groups::Axis::depth) : first.is_packed() && first.blocks.columns > 1;
  whole =
      keeps_major ? place_in_workspace(whole, product) : place_in_workspace(whole.transposed(), product).transposed();
  const std::size_t earlier = copies.size();
  copy_side_by_side(product.batch, left, right, whole, purpose, copies);
  if (first.fragment_order != second.fragment_order && copies.size() == earlier + 2) {
    // The whole has the plain order, which any width can have.
    const auto lines = [&](const Matrix& bytes) { return first.blocks.rows > 1 ? bytes.transposed() : bytes; };
    const Matrix& part = first.fragment_order ? left : right;
    const Matrix place = columns_of(whole, first.fragment_order ? 0 : left.columns, part.columns);
    copies[earlier + (first.fragment_order ? 0 : 1)].product =
        reordering_product(product.batch, lines(part), lines(place), /*to_fragments=*/false);
  }
  whole = turned(whole);
  whole.fragment_order = first.columns == 0 ? second.fragment_order
                                            : first.fragment_order && (second.fragment_order || second.columns == 0);
  whole.dtype = first.dtype;
  whole.blocks = first.blocks;
  whole.rows = first.rows + (along_k ? second.rows : 0);
  whole.columns = first.columns + (along_k ? 0 : second.columns);
  return whole;
}

Matrix as_operand(const Matrix& matrix, int slot, const TensorView& values) {
  return slot != Slot::a && values.shape.size() == 1 ? matrix.transposed() : matrix;
}

std::optional<Groups> groups_of(const Arguments& arguments, const Shapes& shapes) {
  if (!shapes.ragged) return std::nullopt;
  const TensorView& offsets = arguments.offsets ? *arguments.offsets : *arguments.k_offsets;
  return Groups{*shapes.ragged, column_of(offsets, Slot::offsets, shapes.batch),
                arguments.offsets ? shapes.m : shapes.k, 1, arguments.k_offsets_in_blocks};
}

std::vector<Preparation> place_operands(std::string_view call, Product& product, const Arguments& arguments,
                                        const Shapes& shapes) {
  const auto weight = [&](int slot) {
    Matrix matrix = operand_matrix(arguments, slot, shapes.batch);
    if (product.depth == 0) matrix.rows = 0;
    return matrix;
  };
  const int panels = product.epilogue.acc_interleaved ? 1 : product.epilogue.acc_lanes;
  std::vector<Preparation> copies;
  const std::optional<Matrix> rest_of_a = place_a(product, arguments, shapes, copies);
  const Matrix first = weight(Slot::b);
  const bool is_whole = arguments.b.continuation() == nullptr || !product.has_positions();
  const Matrix second = is_whole ? Matrix() : weight(Slot::rest_of_b);
  if (is_whole) {
    add_panels(first, panels, product.b);
  } else if (comes_in_halves(arguments.b) && panels > 1 && first.fragment_order == second.fragment_order) {
    add_panels(first, panels / 2, product.b);
    add_panels(second, panels / 2, product.b);
  } else if (joins_columns(arguments.b)) {
    check_seam(call, arguments.b);
    constexpr std::string_view purpose =
        "copy a part of 'b' to the workspace: the parts differ in width or order, or the product is split in pairs";
    add_panels(join_in_workspace(product, first, second, /*along_k=*/false, purpose, copies), panels, product.b);
  } else if (first.rows == 0 || second.rows == 0) {
    add_panels(first.rows == 0 ? second : first, panels, product.b);
  } else if (product.is_ragged(Groups::Axis::depth) || shapes.scales_along_k) {
    constexpr std::string_view purpose =
        "copy a part of 'b' to the workspace: a group, or a block of a's scales, may span both";
    add_panels(join_in_workspace(product, first, second, /*along_k=*/true, purpose, copies), panels, product.b);
  } else {
    const Matrix a = rest_of_a ? *rest_of_a : columns_of(product.a, first.rows, second.rows);
    product.a = columns_of(product.a, 0, first.rows);
    add_panels(first, panels, product.b);
    add_panels(second, panels, product.rest.emplace(Segment{a, {}}).b);
  }
  if (rest_of_a && !product.rest) cut_panels(product, *rest_of_a);
  return copies;
}

}  // namespace gemmsmith::problem
