#include "cuda/runtime/memory.hpp"

#include <algorithm>
#include <bit>

namespace gemmsmith::cuda {

std::shared_ptr<void> allocate(int device, std::size_t bytes) {
  const CurrentGpu current(device);
  Address address = 0;
  check(driver().cuMemAlloc_v2(&address, std::max<std::size_t>(bytes, 1)), "allocating memory");
  // The driver finds the context from the address.
  return {std::bit_cast<void*>(address), [](void* data) { try_driver().cuMemFree_v2(std::bit_cast<Address>(data)); }};
}

void copy(void* to, Device to_device, const void* from, Device from_device, std::size_t bytes) {
  if (from_device.kind == Device::Kind::cuda) synchronize(from_device.index);
  const int device = (to_device.kind == Device::Kind::cuda ? to_device : from_device).index;
  const CurrentGpu current(device);
  check(driver().cuMemcpy(std::bit_cast<Address>(to), std::bit_cast<Address>(from), bytes), "copying memory");
  synchronize(device);
}

StreamBuffer::StreamBuffer(int device, std::size_t bytes, Stream stream) : current_(device), stream_(stream) {
  Address address = 0;
  check(driver().cuMemAllocAsync(&address, bytes, stream), "allocating workspace");
  bytes_ = {std::bit_cast<std::byte*>(address), bytes};
}

StreamBuffer::~StreamBuffer() { try_driver().cuMemFreeAsync(std::bit_cast<Address>(bytes_.data()), stream_); }

}  // namespace gemmsmith::cuda
