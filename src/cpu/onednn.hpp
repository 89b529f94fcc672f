#pragma once

#include <string>

#include "cpu/multiplier.hpp"

namespace gemmsmith::cpu {

struct OneDnn {
  /// Null if no usable oneDNN was found.
  Multiply float32 = nullptr;
  /// Null unless this CPU also has instructions for bfloat16 products.
  Multiply bfloat16 = nullptr;
  /// Its version and path, or why there is none.
  std::string detail;
};

/// Opens the library on the first call.
const OneDnn& onednn();

}  // namespace gemmsmith::cpu
