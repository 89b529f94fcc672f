#include "problem/sparse_checks.hpp"

#include <string>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/formats.hpp"
#include "problem/operands.hpp"
#include "problem/row_major.hpp"
#include "problem/signature.hpp"
#include "problem/tensor_checks.hpp"

namespace gemmsmith::problem {
namespace {

constexpr int line_alignment = 16;

/// `unit_axis` must be contiguous, and its runs aligned.
void check_lines(std::string_view call, std::string_view name, const TensorView& tensor, int unit_axis) {
  if (element_count(tensor.shape) == 0) return;
  const bool on_cpu = tensor.device.kind == Device::Kind::cpu;
  bool fits = on_cpu || reinterpret_cast<std::uintptr_t>(tensor.data) % line_alignment == 0;
  for (int axis = -tensor.shape.size(); axis < 0; ++axis) {
    const std::int64_t stride = tensor.strides[axis];
    if (tensor.shape[axis] == 1) continue;
    const bool is_aligned = stride * size_of(tensor.dtype) % line_alignment == 0 && (on_cpu || stride >= 0);
    fits = fits && (axis == unit_axis ? stride == 1 : is_aligned);
  }
  if (fits) return;
  fail(
      "{}: {} are {} with strides {} at address {}, but they must be contiguous along axis {}, in runs that start on "
      "{} bytes and on a GPU ascend. Lay them out as sparse24_layout says.",
      call, name, to_string(tensor.shape), to_string(tensor.strides), fmt::ptr(tensor.data), unit_axis, line_alignment);
}

/// `other` is the dense operand.
void check_company(std::string_view call, const Arguments& arguments, std::string_view name, const Operand& other) {
  const std::string described = fmt::format("{}: {} is 2:4 sparse", call, name);
  if (other.values().dtype == DType::float32) {
    fail<InvalidType>("{}, but the other operand is float32, and it must have 16 or 8 bits. Convert it.", described);
  }
  if (other.quantized() != nullptr && has_groups(other.quantized()->format())) {
    fail<InvalidType>("{}, but the other operand is {}, and it cannot have an MX format or 4 bits. Dequantize it.",
                      described, to_string(other.quantized()->format()));
  }
  if (arguments.k_offsets) fail("{}, but with 'k_offsets' operands must be dense. Expand it with to_dense.", described);
}

}  // namespace

Sparse24Layout checked_sparse_layout(std::string_view call, std::string_view name, const Dims& shape, DType dtype,
                                     bool is_transposed) {
  if (dtype != DType::bfloat16 && dtype != DType::float16 && !takes_any_blocks(dtype)) {
    fail<InvalidType>("{}: {} is {}, but a sparse operand is bfloat16, float16, fp8 or int8. Convert it.", call, name,
                      to_string(dtype));
  }
  if (shape.size() < 2) {
    fail("{}: {} is {}, but a sparse operand needs two axes. Reshape it to (K, 1).", call, name, to_string(shape));
  }
  check_tensor(call, name, TensorView(nullptr, dtype, shape, zeros_like(shape), {}), {});
  const std::int64_t depth = shape[is_transposed ? -1 : -2], lines = shape[is_transposed ? -2 : -1];
  if (depth % 4 != 0) {
    fail("{}: {} is {}, so K is {}, but it must be a multiple of 4. Pad both operands with zeros.", call, name,
         to_string(shape), depth);
  }
  Dims padded = shape, records = shape;
  padded[-2] = lines;
  padded[-1] = round_up(depth / 2, line_alignment / size_of(dtype));
  records[-2] = 2 * ceil_div(depth, 128);
  records[-1] = round_up(lines, 2);
  Sparse24Layout layout{row_major(padded, dtype), row_major(records, DType::int64)};
  layout.values.shape[-1] = depth / 2;
  PackedTensor& turned = is_transposed ? layout.positions : layout.values;
  const TensorView view = turned.at(nullptr, {}).transposed();
  turned.shape = view.shape;
  turned.strides = view.strides;
  return layout;
}

void check_sparse(std::string_view call, std::string_view name, const Sparse24& sparse, Device device,
                  std::string_view first) {
  const std::string values = fmt::format("the values of {}", name),
                    positions = fmt::format("the positions of {}", name);
  check_tensor(call, name, sparse.values, device, first);
  check_tensor(call, positions, sparse.positions, device, first);
  const Dims expected =
      checked_sparse_layout(call, name, sparse.shape(), sparse.values.dtype, sparse.is_transposed).positions.shape;
  if (sparse.positions.dtype != DType::int64) {
    fail<InvalidType>("{}: {} are {}, but they must be int64. Make them with sparse24.", call, positions,
                      to_string(sparse.positions.dtype));
  }
  if (sparse.positions.shape != expected) {
    fail("{}: {} are {}, but an operand of {} needs {}. Lay them out as sparse24_layout says.", call, positions,
         to_string(sparse.positions.shape), to_string(sparse.shape()), to_string(expected));
  }
  check_lines(call, values, sparse.values, sparse.is_transposed ? -1 : -2);
  check_lines(call, positions, sparse.positions, sparse.is_transposed ? -2 : -1);
  if (sparse.scales && sparse.scales->dtype == DType::float8_e8m0fnu) {
    fail<InvalidType>("{}: {} has MX scales, but those of a sparse operand must be floats. Quantize it to fp8 or int8.",
                      call, name);
  }
}

void check_sparse_axis(std::string_view call, std::string_view name, const Sparse24& sparse, bool is_left) {
  if (sparse.is_transposed == is_left) return;
  fail("{}: {} is {} and 2:4 sparse along axis {}, but it must be so along K, its axis {}. {}", call, name,
       to_string(sparse.shape()), is_left ? -2 : -1, is_left ? -1 : -2,
       is_left ? "A sparse left operand is a transposed weight: pass sparse24(a.mT).mT."
               : "For a linear layer's weight w, pass sparse24(w.mT), and not sparse24(w).mT.");
}

void check_sparse_operands(const epilogue::Graph& graph, const Arguments& arguments) {
  const std::string_view call = graph.name;
  for (int slot = Slot::a; slot <= Slot::rest_of_b; ++slot) {
    const Sparse24* sparse = sparse_in(arguments, slot);
    if (sparse == nullptr) continue;
    const std::string name = slot_name(graph, arguments, slot);
    check_sparse(call, name, *sparse, arguments.a.values().device, "'a'");
    check_sparse_axis(call, name, *sparse, slot == Slot::a);
  }
  if (arguments.a.sparse() != nullptr) {
    if (arguments.b.sparse() != nullptr) {
      fail("{}: 'a' and 'b' are both 2:4 sparse, but only one may be. Expand the other with to_dense.", call);
    }
    if (arguments.offsets || arguments.gather) {
      fail("{}: 'a' is 2:4 sparse, but with {} only 'b' may be. Expand it with to_dense.", call,
           arguments.offsets ? "'offsets'" : "'gather'");
    }
    check_company(call, arguments, "'a'", arguments.b);
  } else if (arguments.b.sparse() != nullptr) {
    check_company(call, arguments, "'b'", arguments.a);
  } else {
    return;
  }
  const Operand::Continuation* rest = arguments.b.continuation();
  if (rest == nullptr) return;
  if (!joins_columns(arguments.b)) {
    fail(
        "{}: 'b' is a concat along axis {}, but with a sparse operand its parts can only be joined along N. Join them "
        "first, or add up two products.",
        call, rest->axis);
  }
  if ((rest->quantized == nullptr) != (arguments.b.quantized() == nullptr)) {
    fail("{}: 'b' is a concat in which one part has scales, but both or neither must. Give the other a scale of 1.",
         call);
  }
}

}  // namespace gemmsmith::problem
