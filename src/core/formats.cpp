#include "core/formats.hpp"

#include <fmt/ranges.h>

#include <vector>

#include "core/fail.hpp"

namespace gemmsmith {

const FormatInfo& info_of(Format format) {
  const auto index = static_cast<std::size_t>(format);
  if (index >= std::size(formats)) fail<InvalidType>("{} is not a Format.", index);
  return formats[index];
}

std::string_view to_string(Format format) { return info_of(format).name; }

Format parse_format(std::string_view name) {
  const auto* found = std::ranges::find(formats, name, &FormatInfo::name);
  if (found == std::end(formats)) fail("{} is not a format. Use {}.", quoted_text(name), format_names());
  return static_cast<Format>(found - formats);
}

Format format_of(DType values, DType scales) {
  const auto nearness = [&](const FormatInfo& row) {
    const bool has_scales = row.group != 0 ? row.scales == scales : stored_type(scales) != DType::uint8;
    return (row.values == values ? 4 : 0) + (!has_scales ? 0 : row.group != 0 ? 2 : 1);
  };
  return static_cast<Format>(std::ranges::max_element(formats, {}, nearness) - formats);
}

bool is_group(const FormatInfo& format, const Block& block) {
  if (block.rows != 1) return false;
  if (format.group != 0) return block.columns == format.group;
  return block.columns == -1 || (block.columns > 0 && block.columns % group_step == 0);
}

std::string describe_groups(const FormatInfo& format) {
  if (format.group != 0) return fmt::format("(1, {})", format.group);
  return fmt::format("(1, g), where g is a multiple of {} or -1", group_step);
}

std::optional<Block> default_block(Format format) {
  const int size = info_of(format).default_group;
  return size == 0 ? group_of(format) : Block{1, size};
}

std::string format_names(bool (*chosen)(const FormatInfo&)) {
  std::vector<std::string_view> names;
  for (const FormatInfo& row : formats) {
    if (chosen == nullptr || chosen(row)) names.push_back(row.name);
  }
  if (names.size() == 1) return std::string(names.front());
  return fmt::format("{} or {}", fmt::join(names.begin(), names.end() - 1, ", "), names.back());
}

}  // namespace gemmsmith
