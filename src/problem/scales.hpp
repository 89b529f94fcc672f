#pragma once

// How scales and zero points cover the tensor that they belong to. A tensor of one axis counts as a single row.
// `name` is what errors call a tensor, with its quotes.

#include <cstdint>
#include <optional>
#include <string_view>

#include "gemmsmith/problem.hpp"
#include "problem/product.hpp"

namespace gemmsmith::problem {

/// Checks that `scales` cover values of `shape`. With `groups` they may have a leading axis of that many besides.
void check_cover(std::string_view call, std::string_view name, const Dims& scales, const Dims& shape,
                 const std::optional<Block>& block, std::optional<std::int64_t> groups = {});

/// Checks the types, devices and shapes of all of `tensor`'s parts. `first` is the call's tensor that is on `device`.
void check_quantized(std::string_view call, std::string_view name, const Quantized& tensor, Device device,
                     std::string_view first = "'a'", std::optional<std::int64_t> groups = {});

/// The axis along which a tensor's groups lie: -1 or -2.
int group_axis(const Quantized& tensor);

/// Whether a checked tensor's values can be in fragment order.
bool has_fragments(const Quantized& tensor);

/// The values of a checked `tensor` as matrices of its real shape, with a stride for each axis of `batch`.
Matrix values_matrix(const Quantized& tensor, int slot, const Dims& batch);
/// Likewise its scales.
Matrix scales_matrix(const Quantized& tensor, int slot, const Dims& batch);

/// The row-major values that quantizing `shape` to a format with groups gives. It refuses what cannot be packed.
OutputSpec grouped_values_spec(std::string_view call, std::string_view name, const Dims& shape, Format format);

/// The scales that quantizing values of `shape` finds. They are float32, unless the format has a type of its own.
OutputSpec scales_spec(const Dims& shape, const std::optional<Block>& block, Format format = Format::int8);

/// Checked scales or zero points, as matrices in the shape of the values, with a stride for each axis of `batch`.
Matrix scales_matrix(const TensorView& scales, int slot, const Dims& shape, const std::optional<Block>& block,
                     const Dims& batch);

}  // namespace gemmsmith::problem
