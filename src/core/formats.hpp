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

/// Whether its blocks are groups: runs of neighbours along one axis.
constexpr bool has_groups(const FormatInfo& row) { return row.group != 0 || packing_of(row.values) > 1; }
inline bool has_groups(Format format) { return has_groups(info_of(format)); }

/// Whether values of this type take scales in any blocks.
constexpr bool takes_any_blocks(DType values) {
  return std::ranges::any_of(formats, [&](const FormatInfo& row) { return row.values == values && !has_groups(row); });
}

/// Whether `block` is a group of the format that lies along a row.
bool is_group(const FormatInfo& format, const Block& block);
/// For an error: which blocks those are.
std::string describe_groups(const FormatInfo& format);
/// What `quantize` takes if it is given no block.
std::optional<Block> default_block(Format format);

/// The block of a format whose groups have one length, along rows.
inline std::optional<Block> group_of(Format format) {
  const int size = info_of(format).group;
  return size == 0 ? std::nullopt : std::optional(Block{1, size});
}

/// For an error: "a, b or c", of the formats that are `chosen`.
std::string format_names(bool (*chosen)(const FormatInfo&) = nullptr);

}  // namespace gemmsmith
