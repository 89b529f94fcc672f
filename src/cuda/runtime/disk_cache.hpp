#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

#include "cuda/runtime/nvrtc.hpp"

namespace gemmsmith::cuda {

/// Compiled kernels on disk, one file each, at `<folder>/<hash of the key>/nvrtc-<version>.kernel`.
///
/// A file holds its whole key and a checksum, and is put in place by a rename. So nobody takes a lock or waits, and
/// a collision, a killed writer or a damaged file is only a miss. So is a file that a stranger could have written: see
/// `read_code`. Nothing here throws for the state of the disk.
class DiskCache {
 public:
  /// `root` is `folder` or lies above it, and is the folder that the user chose.
  DiskCache(std::filesystem::path root, std::filesystem::path folder)
      : root_(std::move(root)), folder_(std::move(folder)) {}
  explicit DiskCache(const std::filesystem::path& folder) : DiskCache(folder, folder) {}

  /// `kernels` in `cache_root()`, if there is one.
  static std::optional<DiskCache> standard();
  /// GEMMSMITH_CACHE_MIB in bytes, or else 2 GiB. A value that is no number is refused.
  static std::uintmax_t standard_limit();

  /// The cubin by that version of the compiler or, if `compiler` is empty, by the oldest version whose code a driver
  /// of `driver_version` loads.
  std::optional<Cubin> find(const Compilation& compilation, std::string_view compiler, int driver_version = 0) const;
  void store(const Compilation& compilation, const Cubin& cubin) const;
  /// Removes the entries that were used longest ago, until the others take at most `bytes`. It touches no other file.
  void shrink_to(std::uintmax_t bytes) const;

  const std::filesystem::path& folder() const { return folder_; }
  /// A folder of the cache that every user may write. The cache is then neither read nor written.
  std::optional<std::filesystem::path> open_folder() const;

 private:
  std::filesystem::path root_;
  std::filesystem::path folder_;
};

}  // namespace gemmsmith::cuda
