#pragma once

// Moves four matrices of 8 lines of 16 bytes between shared memory and a warp's registers. Thread t names line t % 8 of
// matrix t / 8, and holds word t % 4 of line t / 4 of each. They can be transposed on the way, as 16-bit elements.

#include "cuda/device/common/basics.hpp"

namespace gemmsmith::device {

template <bool transposed>
GEMMSMITH_DEVICE void load_matrices(u32 line, u32 (&words)[4]) {
  if constexpr (transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(line));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(line));
  }
}

template <bool transposed>
GEMMSMITH_DEVICE void store_matrices(u32 line, const u32 (&words)[4]) {
  if constexpr (transposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(line), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3]));
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(line), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3]));
  }
}

}  // namespace gemmsmith::device
