#pragma once

// What the Python module takes from the library beyond its public API.

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "gemmsmith/export.hpp"

namespace gemmsmith::detail {

/// For tests: does as GEMMSMITH_EMULATE would have, or stops that for "". No other thread may be in the library.
GEMMSMITH_API void emulate(std::string_view architecture);

/// The folder that holds the kernels' cache and the tuning records, if there is one.
GEMMSMITH_API std::optional<std::filesystem::path> cache_folder();
/// The content of a file below that folder, unless it is missing or a stranger could have written it.
GEMMSMITH_API std::optional<std::string> read_cached_code(const std::filesystem::path& file);
/// Writes such a file whole, if it can be written and would be read.
GEMMSMITH_API void cache_code(const std::filesystem::path& file, std::string_view bytes);

}  // namespace gemmsmith::detail
