#pragma once

#include "cuda/device/routing/parameters.hpp"

namespace gemmsmith::device {

/// A line's first element. Only a kernel whose config is `nested` takes lines that span more than one axis.
template <class Config, class Element>
GEMMSMITH_DEVICE Element* line_of(const Lines& lines, u32 line) {
  auto* start = static_cast<Element*>(lines.data);
  int axis = 0;
#pragma unroll 1
  for (; Config::nested && axis + 1 < lines.axes; ++axis) {
    start += line % lines.sizes[axis] * lines.strides[axis];
    line /= lines.sizes[axis];
  }
  return start + line * lines.strides[axis];
}

/// For a kernel that takes less time than a launch: lets the next one be launched even before this one's wait is over.
/// That one's own wait still lasts until this one has ended.
GEMMSMITH_DEVICE void release_next_kernel() {
#if GEMMSMITH_ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// It may come before the wait, since L2 is coherent. There it has the address computed and translated ahead of time.
GEMMSMITH_DEVICE void prepare_access(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address) : "memory");
}

}  // namespace gemmsmith::device
