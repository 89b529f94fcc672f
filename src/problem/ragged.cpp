#include "problem/ragged.hpp"

#include "core/fail.hpp"
#include "cuda/device/common/ragged.hpp"
#include "problem/tensor_checks.hpp"

namespace gemmsmith::problem {
namespace {

void check_vector(std::string_view call, std::string_view name, const TensorView& tensor, Device device) {
  check_tensor(call, name, tensor, device);
  check_index_type(call, name, tensor);
  if (tensor.shape.size() != 1) {
    fail("{}: {} is {}, but it must have one axis. Reshape it.", call, name, to_string(tensor.shape));
  }
}

std::int64_t count_groups(std::string_view call, std::string_view name, const TensorView& offsets, Device device) {
  check_vector(call, name, offsets, device);
  const std::int64_t groups = offsets.shape[0] - 1;
  if (groups < 1 || groups > max_groups) {
    fail("{}: {} is {}, but it must have E + 1 entries, for E from 1 to {} groups. {}", call, name,
         to_string(offsets.shape), max_groups, groups < 1 ? "Put a 0 before the groups' ends." : "Split the call.");
  }
  return groups;
}

void check_ragged_rows(std::string_view call, const Dims& a, const Dims& b, std::int64_t groups) {
  if (a.size() != 2) {
    fail("{}: 'a' is {}, but with 'offsets' it must be (M, K). Put all groups' rows in one matrix.", call,
         to_string(a));
  }
  if (b.size() != 3) {
    fail("{}: 'b' is {}, but with 'offsets' it must be (E, K, N). Expand a weight that the groups share.", call,
         to_string(b));
  }
  if (b[0] != groups) {
    fail("{}: 'offsets' has {} entries and 'b' is {}, but {} groups need {}. Pass 0 and then each group's end.", call,
         groups + 1, to_string(b), b[0], b[0] + 1);
  }
}

void check_blocks(std::string_view call, const Arguments& arguments) {
  const auto is_fp8 = [](const Operand& operand) {
    const DType dtype = operand.values().dtype;
    return (dtype == DType::float8_e4m3fn || dtype == DType::float8_e5m2) && operand.continuation() == nullptr;
  };
  if (!arguments.k_offsets || arguments.gather || !is_fp8(arguments.a) || !is_fp8(arguments.b) ||
      arguments.a.shape()[-1] % device::group_block != 0) {
    fail(
        "{}: 'k_offsets_in_blocks' is true, but that needs 'k_offsets', two fp8 operands whose K is a multiple of {}, "
        "and no 'gather'. Leave it out.",
        call, device::group_block);
  }
}

}  // namespace

void check_ragged(std::string_view call, const Arguments& arguments, Shapes& shapes) {
  const TensorView& a = arguments.a.values();
  const TensorView& b = arguments.b.values();
  if (arguments.offsets && arguments.k_offsets) {
    fail("{}: got both 'offsets' and 'k_offsets', but only one axis can be ragged. Leave one out.", call);
  }
  if (arguments.offsets) {
    shapes.ragged = Groups::Axis::rows;
    shapes.batch = {count_groups(call, "'offsets'", *arguments.offsets, a.device)};
    check_ragged_rows(call, arguments.a.shape(), arguments.b.shape(), shapes.batch[0]);
  } else if (arguments.k_offsets) {
    shapes.ragged = Groups::Axis::depth;
    shapes.batch = {count_groups(call, "'k_offsets'", *arguments.k_offsets, a.device)};
    if (a.shape.size() != 2 || b.shape.size() != 2) {
      fail("{}: 'a' is {} and 'b' is {}, but with 'k_offsets' they must be (M, K) and (K, N). Join the groups along K.",
           call, to_string(a.shape), to_string(b.shape));
    }
  }
  if (arguments.k_offsets_in_blocks) check_blocks(call, arguments);
  if (!arguments.gather) return;
  check_vector(call, "'gather'", *arguments.gather, a.device);
  if (a.shape.size() < 2) {
    fail("{}: 'a' is {}, but with 'gather' it must have rows to pick from. Give it the shape (1, K).", call,
         to_string(a.shape));
  }
}

void check_per_group(std::string_view call, std::string_view name, const TensorView& tensor, const Shapes& shapes) {
  if (!shapes.ragged) {
    fail("{}: '{}' is per_group, but the product has no groups. Pass 'offsets' or 'k_offsets', or a plain tensor.",
         call, name);
  }
  if (tensor.shape.empty() || tensor.shape.size() > 3 || tensor.shape[0] != shapes.batch[0]) {
    fail(
        "{}: '{}' is {}, but an input per group has a first axis of {}, the number of groups, and at most two more. "
        "Reshape or expand it.{}",
        call, name, to_string(tensor.shape), shapes.batch[0],
        call == "matmul" ? " With 'offsets' a bias is (N), or (E, N) with a row for each group." : "");
  }
}

void check_ragged_input(std::string_view call, std::string_view name, const Input& input, const Shapes& shapes) {
  const Dims& shape = input.tensor()->shape;
  if (input.is_per_group() || shape.size() <= 2) return;
  if (shapes.ragged == Groups::Axis::rows) {
    fail("{}: '{}' is {}, but with 'offsets' an input has at most 2 axes. If its first is the group, use per_group.",
         call, name, to_string(shape));
  }
  if (shape.size() > 3 || (shape[0] != 1 && shape[0] != shapes.batch[0])) {
    fail("{}: '{}' is {}, but with 'k_offsets' it must broadcast to (E, M, N), and E is {}. Reshape it.", call, name,
         to_string(shape), shapes.batch[0]);
  }
}

TensorView broadcastable(const Input& input, int rank) {
  const TensorView& tensor = *input.tensor();
  if (!input.is_per_group() || tensor.shape.size() >= rank) return tensor;
  TensorView result(tensor.data, tensor.dtype, {tensor.shape[0]}, {tensor.strides[0]}, tensor.device);
  for (int own = tensor.shape.size() - rank + 1; own < tensor.shape.size(); ++own) {
    result.shape.push_back(own > 0 ? tensor.shape[own] : 1);
    result.strides.push_back(own > 0 ? tensor.strides[own] : 0);
  }
  return result;
}

}  // namespace gemmsmith::problem
