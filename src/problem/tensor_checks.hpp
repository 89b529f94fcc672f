#pragma once

// The rules that tensors keep in every call. `name` is what errors call the tensor, with its quotes.

#include <cstdint>
#include <string_view>

#include "gemmsmith/problem.hpp"

namespace gemmsmith::problem {

/// Checks the sizes and strides, and that the tensor is on `device`, as the call's tensor `first` is.
void check_tensor(std::string_view call, std::string_view name, const TensorView& tensor, Device device,
                  std::string_view first = "'a'");

/// Checks that the type is int32 or int64.
void check_index_type(std::string_view call, std::string_view name, const TensorView& tensor);

/// Checks that an output has `shape`, and that no two of its elements share memory.
void check_output(std::string_view call, std::string_view name, const TensorView& tensor, const Dims& shape);

/// Whether the tensor is empty, or starts at memory that is aligned to its elements.
bool has_usable_address(const TensorView& tensor);
void check_address(std::string_view call, std::string_view name, const TensorView& tensor);

void check_options(std::string_view call, const Options& options);

}  // namespace gemmsmith::problem
