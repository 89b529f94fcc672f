#pragma once

#include <string>

#include "cpu/multiplier.hpp"

namespace gemmsmith::cpu {

struct OneDnn {
  /// Null if no usable oneDNN was found.
  Multiply float32 = nullptr;
  /// Version 3 has these on CPUs with AVX-512, and that of bfloat16 only where there are instructions for it.
  NativeProducts native = {};
  /// Its version and path, or why there is none.
  std::string detail;
};

/// Opens the library on the first call.
const OneDnn& onednn();

}  // namespace gemmsmith::cpu
