#pragma once

// For the `gemmsmith` command: work on one line of a list of problems, for a GPU that need not be there.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gemmsmith/export.hpp"

namespace gemmsmith::detail {

/// Puts the line's kernels in the disk cache, and returns a hash of each. `sms` is by default the architecture's usual.
GEMMSMITH_API std::vector<std::size_t> warm(std::string_view line, std::string_view architecture,
                                            std::optional<int> sms);

/// One launch of a product, with all that does not depend on addresses.
struct ExportedLaunch {
  std::string kernel, purpose, config, source;
  /// The initialiser of its `device::Geometry`.
  std::string geometry;
  /// The members of export_entry.cu.in's `Shape`, and of each `Tensor` and `Map`, in order.
  std::vector<std::int64_t> shape;
  std::vector<std::vector<std::int64_t>> tensors, maps;
};

struct Exported {
  int capability = 0;
  /// GEMMSMITH_ARCH.
  int level = 0;
  std::size_t workspace_bytes = 0;
  std::vector<ExportedLaunch> launches = {};
};

/// The line is of a product with no groups, gather or quantized result.
GEMMSMITH_API Exported export_launches(std::string_view line, std::string_view architecture, std::optional<int> sms);
/// The text of a header that kernels include.
GEMMSMITH_API std::string_view device_header(std::string_view name);

}  // namespace gemmsmith::detail
