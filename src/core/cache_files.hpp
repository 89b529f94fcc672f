#pragma once

// Files that processes share through a cache folder. Nothing here throws for the state of the disk.

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gemmsmith {

/// GEMMSMITH_CACHE_DIR, or else `gemmsmith` under XDG_CACHE_HOME or ~/.cache. None if there is no home either.
std::optional<std::filesystem::path> cache_root();

/// FNV-1a, which unlike std::hash is the same in every build.
std::string digest(std::string_view bytes);
/// In the order of their names. None if the folder cannot be read.
std::vector<std::filesystem::path> files_in(const std::filesystem::path& folder, std::string_view extension);

/// The first folder from `folder` up to `root` that every user may write.
std::optional<std::filesystem::path> open_to_all(const std::filesystem::path& root, std::filesystem::path folder);

/// The content of a file of code, unless a stranger could have put it there: if every user may write the file or a
/// folder from there up to `root`, or may write one above `root` and the file is neither this user's nor root's.
std::optional<std::string> read_code(const std::filesystem::path& root, const std::filesystem::path& file);

/// Makes `file` appear whole or not at all, by renaming a `.tmp` file of `staging`. Neither it nor a folder that is
/// made for it is writable by all, whatever the umask.
bool write_whole(const std::filesystem::path& file, std::string_view bytes, const std::filesystem::path& staging);

}  // namespace gemmsmith
