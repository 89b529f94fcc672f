#pragma once

// Copies the scales that the tensor cores apply, a word of four at a time. A row's lie side by side, from 4 bytes on.

#include "cuda/device/common/ports.cuh"
#include "cuda/device/common/shared.cuh"

namespace gemmsmith::device {

/// Starts to copy a row's `words` words of the k step at `k`, and has `place(word)` say where each goes. The scales
/// past `end` become zeros, which are finite, and so do all of `no_row`.
template <u32 words, class Port, class Place>
GEMMSMITH_DEVICE void copy_scale_words(const GlobalMatrix<Port>& matrix, u32 row, u32 k, u32 end, const Place& place) {
  constexpr u32 group = line_bytes / (4 * words);
  const u32 count = row == no_row ? 0 : divide_up(end - min(k, end), group);
  const auto* first = matrix.start_of(count > 0 ? row : 0);
#pragma unroll
  for (u32 word = 0; word < words; ++word) {
    const u32 bytes = min(count - min(4 * word, count), 4U);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(place(word))),
                 "l"(first + (bytes > 0 ? k / group + 4 * word : 0)), "r"(bytes)
                 : "memory");
  }
}

}  // namespace gemmsmith::device
