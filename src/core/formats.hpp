#pragma once

// Questions to the table of formats.

#include <algorithm>
#include <optional>
#include <string>

#include "gemmsmith/formats.hpp"
#include "gemmsmith/quantized.hpp"

namespace gemmsmith {

/// The format with groups that has these types, or else the one without. For other types it is the nearest.
Format format_of(DType values, DType scales = DType::float32);

/// Whether values of this type take scales in any blocks.
constexpr bool takes_any_blocks(DType values) {
  return std::ranges::any_of(formats, [&](const FormatInfo& row) { return row.values == values && row.group == 0; });
}

/// The block of a format with groups, along rows.
inline std::optional<Block> group_of(Format format) {
  const int size = info_of(format).group;
  return size == 0 ? std::nullopt : std::optional(Block{1, size});
}

/// For an error: "a, b or c", of the formats that are `chosen`.
std::string format_names(bool (*chosen)(const FormatInfo&) = nullptr);

}  // namespace gemmsmith
