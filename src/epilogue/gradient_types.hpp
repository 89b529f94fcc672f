#pragma once

// Where a backward pass may keep values in 16 bits, and still be right whenever the forward pass is.

#include <cstdint>
#include <span>

#include "epilogue/graph.hpp"

namespace gemmsmith::epilogue {

/// What the derivative of some outputs needs of the stored value from which it is computed.
enum class Need : std::uint8_t {
  nothing,
  /// Only its sign matters beyond float16's range, as for GELU.
  sign,
  /// A small relative error stays small, as in a product.
  range,
  /// Rounding is amplified or changes a decision, as in `exp`, a difference or a comparison.
  precision
};

Need need_of(std::span<const Value> outputs, const Value& stored);

constexpr bool meets(DType type, Need need) {
  return type == DType::float32 || need <= (type == DType::float16 ? Need::sign : Need::range);
}

/// Whether the product's gradient is about as large as the cotangents, so that their type can hold it.
bool keeps_magnitudes(std::span<const Value> outputs);

}  // namespace gemmsmith::epilogue
