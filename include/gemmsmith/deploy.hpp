#pragma once

// Work done ahead of time, for a GPU that need not be there: see docs/deployment.md.

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gemmsmith/export.hpp"
#include "gemmsmith/work.hpp"

namespace gemmsmith {

/// Puts the kernels of one line of a list of problems in the disk cache, and returns a hash of each. `arch` is such as
/// "sm_90", and `sms` is by default that of its most common GPU.
GEMMSMITH_API std::vector<std::size_t> warm(std::string_view line, std::string_view arch, std::optional<int> sms = {});

struct ExportOptions {
  /// As for `warm`.
  std::string arch;
  std::optional<int> sms = {};
  /// The entry's name: two or more lower-case words joined by underscores.
  std::string name = "exported_gemm";
  /// Adds a `main` that times the entry, and checks it against what the CPU computes during the export.
  bool with_main = false;
};

struct Exported {
  std::string source;
  /// nvcc and its flags.
  std::string command;
  /// The config of each launch.
  std::vector<std::string> configs = {};
};

/// A work of one dense product of matrices as a CUDA source that builds with nvcc alone. Its tensors are row-major or
/// column-major with no gaps, and need no memory. The entry then also takes larger strides.
GEMMSMITH_API Exported export_source(const Work& work, const ExportOptions& options);

}  // namespace gemmsmith
