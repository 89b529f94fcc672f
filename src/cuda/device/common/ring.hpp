#pragma once

#include "cuda/device/common/basics.hpp"

namespace gemmsmith::device {

/// A place in a ring of `size` buffers, with the parity of the laps made so far.
template <int size>
struct RingPosition {
  u32 slot = 0;
  u32 parity = 0;

  /// The ring may use fewer buffers than it has.
  GEMMSMITH_SHARED void step(u32 used) {
    if (++slot == used) {
      slot = 0;
      parity ^= 1;
    }
  }

  GEMMSMITH_SHARED void advance() { step(size); }

  GEMMSMITH_SHARED void advance(u32 count, u32 used = size) {
    count += slot;
    parity ^= count / used % 2;
    slot = count % used;
  }
};

}  // namespace gemmsmith::device
