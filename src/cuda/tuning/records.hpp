#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/plan/common/target.hpp"
#include "problem/product.hpp"

namespace gemmsmith::cuda::tuning {

/// What a record is for. Each part is one readable line.
struct Key {
  std::string gpu;
  std::string problem;
  /// The types and layouts of the other tensors, and a hash of the epilogue's code.
  std::string details;

  /// The lines of a record that hold it.
  std::string text() const;
};

/// The greatest M that shares records with `rows`. From 64 on there are four buckets to each doubling.
std::int64_t bucket_of(std::int64_t rows);
Key key_of(const problem::Product& product, const Options& options, std::string_view gpu, const Target& target);

struct Record {
  /// Empty if the default won.
  std::string config;
  double seconds = 0;
  double default_seconds = 0;
};

/// Records on disk, at `<folder>/<hash of the key>/<serial number>-<random>.txt`. A file is put in place by a rename
/// and is never changed or removed, so nobody takes a lock, and copying one folder into another merges them.
class Records {
 public:
  explicit Records(std::filesystem::path folder) : folder_(std::move(folder)) {}
  /// GEMMSMITH_TUNING_DIR, or else `tuning` beside the kernel cache. With no home either, the folder is empty.
  static Records standard();

  /// The configs of the records that are whole, of this version and for this key, with the latest first.
  std::vector<std::string> find(const Key& key) const;
  /// Returns the file. If that cannot be written it returns none, and only this process will find the record.
  std::optional<std::filesystem::path> store(const Key& key, const Record& record) const;

  const std::filesystem::path& folder() const { return folder_; }

 private:
  std::filesystem::path folder_;
};

}  // namespace gemmsmith::cuda::tuning
