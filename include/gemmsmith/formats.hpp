#pragma once

// The table of formats for narrow values with scales. The library, its C interface and the Python package all read it.

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <string_view>

#include "gemmsmith/export.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith {

enum class Format : std::uint8_t { float8_e4m3fn, float8_e5m2, int8, mxfp8, mxfp8_e5m2, mxfp4, int4, nvfp4, nf4 };

struct FormatInfo {
  std::string_view name;
  /// The type of its values, which gives their bits, their packing and their decoder.
  DType values;
  /// The greatest magnitude of a value.
  float largest;
  /// The type of the scales that `quantize` finds. Without groups, given ones may be any floats.
  DType scales = DType::float32;
  /// How many neighbours along one axis share a scale. With 0, blocks are of the caller's choice, but those of 4-bit
  /// values lie along their packed axis, and are all of it or a multiple of `group_step` long.
  int group = 0;
  bool has_zero_points = false;
  /// Whether a further scale, for whole rows or matrices, multiplies those of its groups.
  bool has_global_scale = false;
  /// For 4-bit values with no `group`: the one that `quantize` takes if it is given no block.
  int default_group = 0;
};

constexpr int group_step = 32;

/// In the order of `Format`. The C interface numbers them from 1.
inline constexpr FormatInfo formats[] = {
    {"float8_e4m3fn", DType::float8_e4m3fn, 448},
    {"float8_e5m2", DType::float8_e5m2, 57344},
    {.name = "int8", .values = DType::int8, .largest = 127, .has_zero_points = true},
    {"mxfp8", DType::float8_e4m3fn, 448, DType::float8_e8m0fnu, 32},
    {"mxfp8_e5m2", DType::float8_e5m2, 57344, DType::float8_e8m0fnu, 32},
    {"mxfp4", DType::float4_e2m1fn_x2, 6, DType::float8_e8m0fnu, 32},
    {.name = "int4", .values = DType::int4_x2, .largest = 7, .has_zero_points = true, .default_group = 128},
    {"nvfp4", DType::float4_e2m1fn_x2, 6, DType::float8_e4m3fn, 16, false, true},
    {.name = "nf4", .values = DType::nf4_x2, .largest = 1, .default_group = 64},
};

GEMMSMITH_API const FormatInfo& info_of(Format format);
GEMMSMITH_API std::string_view to_string(Format format);
GEMMSMITH_API Format parse_format(std::string_view name);

/// Whether its scales are powers of two in a byte.
constexpr bool is_mx(Format format) {
  const auto index = static_cast<std::size_t>(format);
  return index < std::size(formats) && formats[index].scales == DType::float8_e8m0fnu;
}

}  // namespace gemmsmith
