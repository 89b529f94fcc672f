#include "problem/operand_checks.hpp"

#include <string>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/formats.hpp"
#include "problem/offsets.hpp"
#include "problem/operand_scales.hpp"
#include "problem/operands.hpp"
#include "problem/scales.hpp"
#include "problem/signature.hpp"
#include "problem/tensor_checks.hpp"

namespace gemmsmith::problem {
namespace {

using epilogue::Graph;

/// Between two 8-bit operands, and with a sparse one, scales change only at multiples of this many k.
constexpr std::int64_t scaled_depth = 128;

/// `per_k` for each k of the operand in `slot`, and `other` for each of its rows or columns.
std::string in_order(int slot, std::int64_t per_k, std::int64_t other) {
  return to_string(slot == Slot::a ? Dims{other, per_k} : Dims{per_k, other});
}

/// `described` is the start of the error.
void refuse_zero_points(const Graph& graph, const Arguments& arguments, std::string_view described) {
  for (int slot = Slot::a; slot <= Slot::rest_of_b; ++slot) {
    const Quantized* tensor = quantized_in(arguments, slot);
    if (tensor == nullptr || !tensor->zero_point || (slot != Slot::a && subtracts_zero_points(arguments))) continue;
    fail("{}, but then there can be no zero points, and {} has some. Quantize it symmetrically.", described,
         slot_name(graph, arguments, slot));
  }
}

void check_grouped_operand(const Graph& graph, const Arguments& arguments, int slot) {
  const std::string described = fmt::format("{}: {} is {}", graph.name, slot_name(graph, arguments, slot),
                                            to_string(quantized_in(arguments, slot)->format()));
  if (arguments.k_offsets)
    fail("{}, but with 'k_offsets' operands cannot have an MX format or 4 bits. Dequantize it.", described);
  refuse_zero_points(graph, arguments, described);
}

void check_scales_along_k(const Graph& graph, const Arguments& arguments, const Shapes& shapes, int slot,
                          std::int64_t depth) {
  const Quantized& operand = *quantized_in(arguments, slot);
  const std::string described =
      fmt::format("{}: {} are {} and change every {} k", graph.name, slot_name(graph, arguments, Slot::scales + slot),
                  to_string(operand.scales.shape), depth);
  const std::int64_t side =
      slot == Slot::a ? shapes.axes_of_a(operand.values).rows : shapes.axes_of_b(operand.values).columns;
  if (arguments.k_offsets && !arguments.k_offsets_in_blocks) {
    fail("{}, but with 'k_offsets' scales cannot vary along K. Use () or {}, or dequantize it.", described,
         in_order(slot, 1, side));
  }
  refuse_zero_points(graph, arguments, described);
  const bool both_narrow = size_of(arguments.a.values().dtype) == 1 && size_of(arguments.b.values().dtype) == 1;
  const bool is_sparse = arguments.a.sparse() != nullptr || arguments.b.sparse() != nullptr;
  if (!(both_narrow || is_sparse) || depth % scaled_depth == 0) return;
  // A weight in groups is decoded to 16 bits, as a 4-bit one is.
  const bool in_groups = operand.block && operand.block->columns == 1 && depth % group_step == 0;
  if (slot != Slot::a && in_groups && !is_sparse) return;
  const std::int64_t blocks = ceil_div(shapes.k, scaled_depth);
  fail("{}, but {} that must be a multiple of {}. Use (), {}, {} with block={}, or {} with block={}.", described,
       is_sparse ? "with a sparse operand" : "between two 8-bit operands", scaled_depth, in_order(slot, 1, side),
       in_order(slot, blocks, side), in_order(slot, scaled_depth, 1),
       in_order(slot, blocks, ceil_div(side, scaled_depth)), in_order(slot, scaled_depth, scaled_depth));
}

void check_quantized_parts(const Graph& graph, const Arguments& arguments, const Quantized& second) {
  if (!joins_columns(arguments.b)) {
    fail(
        "{}: 'b' is a concat of quantized parts along K, but they can only be joined along N. Join their values and "
        "scales first, or add up two products.",
        graph.name);
  }
  const Quantized& first = *arguments.b.quantized();
  if (first.format() != second.format() && (has_groups(first.format()) || has_groups(second.format()))) {
    fail<InvalidType>("{}: 'b' is a concat of {} and {}, but its parts must have one format. Quantize both alike.",
                      graph.name, to_string(first.format()), to_string(second.format()));
  }
  if (has_groups(first.format()) && group_axis(first) != group_axis(second)) {
    fail(
        "{}: 'b' is a concat of {} parts with blocks along K in one and along N in the other, but they must agree. "
        "Quantize both alike.",
        graph.name, to_string(first.format()));
  }
  if (first.zero_point.has_value() != second.zero_point.has_value()) {
    fail("{}: 'b' is a concat in which one part has a zero_point, but both or neither must. Give the other one of 0.",
         graph.name);
  }
  if (first.global_scale.has_value() != second.global_scale.has_value()) {
    fail("{}: 'b' is a concat in which one part has a global_scale, but both or neither must. Give the other one of 1.",
         graph.name);
  }
}

void check_scales(const Graph& graph, const Arguments& arguments, Shapes& shapes, int slot) {
  const Quantized& operand = *quantized_in(arguments, slot);
  if (has_groups(operand.format())) {
    check_grouped_operand(graph, arguments, slot);
    shapes.scales_along_k = true;
  } else if (const std::int64_t depth = depth_of_blocks(operand, operand.scales, slot); depth != 0) {
    check_scales_along_k(graph, arguments, shapes, slot, depth);
    shapes.scales_along_k = true;
  }
  if (!operand.zero_point) return;
  if (slot != Slot::a && subtracts_zero_points(arguments)) {
    refuse_zero_points(graph, arguments, fmt::format("{}: the zero points of 'b' are in groups", graph.name));
    shapes.scales_along_k = true;
  } else if (depth_of_blocks(operand, *operand.zero_point, slot) != 0) {
    fail("{}: the zero_point of {} is {}, but here it cannot vary along K. Use one in all, or one per {}.", graph.name,
         slot_name(graph, arguments, slot), to_string(operand.zero_point->shape), slot == Slot::a ? "row" : "column");
  }
}

}  // namespace

void check_operands(std::string_view call, const Operand& a, const Operand& b) {
  for (const auto& [name, operand] : {std::pair("'a'", &a), std::pair("'b'", &b)}) {
    check_tensor(call, name, operand->values(), a.values().device);
    if (operand->values().shape.empty()) {
      fail("{}: {} has no axes, but an operand needs at least one. To scale by a number, use an epilogue.", call, name);
    }
    const DType dtype = operand->values().dtype;
    // The types of such values are checked with their scales.
    if (epilogue::is_only_storage(dtype) && operand->quantized() != nullptr) continue;
    if (!epilogue::is_narrow_float(dtype) && dtype != DType::float32 && dtype != DType::int8) {
      fail<InvalidType>(
          "{}: {} is {}, but operands are float32, bfloat16, float16, fp8 or int8. {}", call, name, to_string(dtype),
          epilogue::is_only_storage(dtype) ? "Convert it, or give it its scales in a Quantized." : "Convert it.");
    }
  }
  const DType left = a.values().dtype, right = b.values().dtype;
  if (left != right && size_of(left) > 1 && size_of(right) > 1) {
    fail<InvalidType>(
        "{}: 'a' is {} and 'b' is {}, but the operands must have one type, unless one has 8 bits. Convert one of them.",
        call, to_string(left), to_string(right));
  }
}

void check_narrow_operands(const Graph& graph, const Arguments& arguments, Shapes& shapes) {
  for (const Operand::Continuation* part = arguments.b.continuation(); part != nullptr; part = part->next.get()) {
    if (part->quantized != nullptr && arguments.b.quantized() != nullptr)
      check_quantized_parts(graph, arguments, *part->quantized);
  }
  for (int slot = Slot::a; slot <= Slot::rest_of_b; ++slot) {
    const Quantized* operand = quantized_in(arguments, slot);
    if (operand == nullptr) continue;
    check_quantized(graph.name, slot_name(graph, arguments, slot), *operand, arguments.a.values().device, "'a'",
                    shapes.ragged ? std::optional(shapes.batch[0]) : std::nullopt);
  }
  for (int slot = Slot::a; slot <= Slot::rest_of_b; ++slot) {
    if (quantized_in(arguments, slot) != nullptr) check_scales(graph, arguments, shapes, slot);
  }
  if (arguments.a.values().dtype != DType::int8 || arguments.b.values().dtype != DType::int8 || shapes.scales_along_k)
    return;
  shapes.sums_type = epilogue::Type::integer;
  if (shapes.k > exact_int8_depth && !arguments.k_offsets) {
    fail(
        "{}: 'a' and 'b' are int8 and K is {}, but above {} their sums could overflow int32. Split K, and add the "
        "results.",
        graph.name, shapes.k, exact_int8_depth);
  }
}

}  // namespace gemmsmith::problem
