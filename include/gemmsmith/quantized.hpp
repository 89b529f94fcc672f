#pragma once

// 8-bit tensors with scales.

#include <cstdint>
#include <optional>
#include <string_view>

#include "gemmsmith/export.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith {

enum class Format : std::uint8_t { float8_e4m3fn, float8_e5m2, int8 };

GEMMSMITH_API std::string_view to_string(Format format);
GEMMSMITH_API Format parse_format(std::string_view name);

/// The elements of a matrix that share a scale. -1 is a whole axis. Blocks start at index 0, and the last may be short.
struct Block {
  std::int64_t rows = 1;
  std::int64_t columns = 1;

  bool operator==(const Block&) const = default;
};

/// A tensor whose real values are `(values - zero_point) · scales`.
struct GEMMSMITH_API Quantized {
  /// float8_e4m3fn, float8_e5m2 or int8.
  TensorView values;
  /// Any float type. Without a `block` they broadcast against `values`. With one, their last two axes count blocks.
  TensorView scales;
  std::optional<Block> block = {};
  /// Of int8 only: integers, laid out by the same rule as the scales.
  std::optional<TensorView> zero_point = {};

  /// The same memory with the last two axes exchanged.
  Quantized transposed() const;
};

/// How scales are found from the values that they cover.
struct QuantizeOptions {
  /// Without one, the whole tensor has one scale.
  std::optional<Block> block = {};
  /// Rounds each scale up to a power of two.
  bool power_of_two = false;
  /// If not, int8 also gets zero points.
  bool symmetric = true;
};

}  // namespace gemmsmith
