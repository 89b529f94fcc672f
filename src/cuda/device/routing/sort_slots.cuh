#pragma once

// What the two kernels that sort by expert read and write for a slot.

#include "cuda/device/routing/lines.cuh"

namespace gemmsmith::device {

/// A skipped slot sorts as expert `experts`.
template <class Index>
GEMMSMITH_DEVICE u32 sorted_as(Index id, u32 experts) {
  return id >= 0 && id < static_cast<Index>(experts) ? static_cast<u32>(id) : experts;
}

template <class Config>
GEMMSMITH_DEVICE void store_slot(const SortParameters& parameters, u32 slot, u32 token, u32 row, bool is_live) {
  const auto store = [&](const Lines& tensor, u32 index, u32 value) {
    *line_of<Config, int>(tensor, index) = is_live ? static_cast<int>(value) : -1;
  };
  store(parameters.rows, slot, row);
  store(parameters.tokens, row, token);
  if (parameters.slots.data != nullptr) store(parameters.slots, row, slot);
}

}  // namespace gemmsmith::device
