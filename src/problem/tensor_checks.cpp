#include "problem/tensor_checks.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "problem/overlap.hpp"

namespace gemmsmith::problem {

void check_tensor(std::string_view call, std::string_view name, const TensorView& tensor, Device device,
                  std::string_view first) {
  if (tensor.device != device) {
    fail("{}: {} is on {} and {} is on {}, but a call's tensors must share a device. Move one of them.", call, name,
         to_string(tensor.device), first, to_string(device));
  }
  if (tensor.shape.size() != tensor.strides.size()) {
    fail("{}: {} has the shape {} and the strides {}, but it needs one stride per axis.", call, name,
         to_string(tensor.shape), to_string(tensor.strides));
  }
  double count = 1;
  double span = 0;
  for (int axis = 0; axis < tensor.shape.size(); ++axis) {
    const std::int64_t size = tensor.shape[axis];
    if (size < 0 || size > INT32_MAX) {
      fail("{}: {} is {}, but each size must be from 0 to 2^31 - 1. Split the call.", call, name,
           to_string(tensor.shape));
    }
    count *= static_cast<double>(std::max<std::int64_t>(size, 1));
    if (size > 1) span += static_cast<double>(size) * std::abs(static_cast<double>(tensor.strides[axis]));
  }
  if (std::max(count, span) * size_of(tensor.dtype) >= 0x1p60) {
    fail("{}: {} is {} with strides {}, which is more than 2^60 bytes. Check them.", call, name,
         to_string(tensor.shape), to_string(tensor.strides));
  }
}

void check_index_type(std::string_view call, std::string_view name, const TensorView& tensor) {
  if (tensor.dtype == DType::int32 || tensor.dtype == DType::int64) return;
  fail<InvalidType>("{}: {} is {}, but it must be int32 or int64. Convert it.", call, name, to_string(tensor.dtype));
}

void check_output(std::string_view call, std::string_view name, const TensorView& tensor, const Dims& shape) {
  if (tensor.shape != shape) {
    fail("{}: {} is {}, but the result is {}. Pass a tensor of that shape.", call, name, to_string(tensor.shape),
         to_string(shape));
  }
  if (overlaps_itself(tensor)) {
    fail("{}: {} is {} with strides {}, so some of its elements share memory. Pass a tensor that is not expanded.",
         call, name, to_string(tensor.shape), to_string(tensor.strides));
  }
}

bool has_usable_address(const TensorView& tensor) {
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  return (address != 0 && address % size_of(tensor.dtype) == 0) || element_count(tensor.shape) == 0;
}

void check_address(std::string_view call, std::string_view name, const TensorView& tensor) {
  if (has_usable_address(tensor)) return;
  fail("{}: {} starts at address {}, but it must be memory that is aligned to its {}-byte elements.", call, name,
       fmt::ptr(tensor.data), size_of(tensor.dtype));
}

void check_options(std::string_view call, const Options& options) {
  if (options.max_sms && *options.max_sms < 1) {
    fail("{}: 'max_sms' is {}, but it must be at least 1. Leave it out to use every SM.", call, *options.max_sms);
  }
}

}  // namespace gemmsmith::problem
