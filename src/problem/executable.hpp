#pragma once

#include <cstddef>

#include "problem/product.hpp"

namespace gemmsmith::problem {

/// What a back end makes of a product. `run` may be called from several threads at once.
class Executable {
 public:
  virtual ~Executable() = default;
  /// The bytes that `run` needs in `Slot::workspace`, which is aligned to 256.
  virtual std::size_t workspace_bytes() const { return 0; }
  virtual void run(const Bindings& bindings, Stream stream) const = 0;
};

}  // namespace gemmsmith::problem
