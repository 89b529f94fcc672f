#pragma once

#include <dlpack/dlpack.h>

#include <optional>

#include "bindings.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith::python {

/// A tensor as Python code hands it to the engine: a view, and whatever keeps its memory alive.
struct Buffer {
  TensorView view;
  nb::object owner = {};
  std::optional<Tensor> memory = {};
  bool is_read_only = false;
};

/// Sets `view`, unless the engine lacks the tensor's type, rank or kind of device.
bool read_dlpack(const DLTensor& tensor, TensorView& view);

/// Python names a device by the index of a GPU, or by None for the CPU.
inline Device device_of(std::optional<int> gpu) { return gpu ? Device::cuda(*gpu) : Device::cpu(); }
inline std::optional<int> gpu_of(Device device) {
  return device.kind == Device::Kind::cuda ? std::optional(device.index) : std::nullopt;
}

nb::tuple to_tuple(const Dims& dims);

}  // namespace gemmsmith::python
