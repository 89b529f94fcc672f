#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "cuda/runtime/gpu.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith::cuda {

std::shared_ptr<void> allocate(int device, std::size_t bytes);

/// Copies after all pending work of the GPUs involved, and returns when the copy is done.
void copy(void* to, Device to_device, const void* from, Device from_device, std::size_t bytes);

/// Memory that a stream owns from this object's making to its end, in stream order. It may be captured in a graph.
class StreamBuffer {
 public:
  StreamBuffer(int device, std::size_t bytes, Stream stream);
  StreamBuffer(const StreamBuffer&) = delete;
  StreamBuffer& operator=(const StreamBuffer&) = delete;
  ~StreamBuffer();

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  CurrentGpu current_;
  Stream stream_;
  std::span<std::byte> bytes_;
};

}  // namespace gemmsmith::cuda
