#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>

#include "bindings.hpp"
#include "gemmsmith/problem.hpp"

namespace gemmsmith::python {

/// What a call does with a tensor. Describing it touches no memory.
enum class Use : std::uint8_t { read, write, describe };

/// How to treat one Python type of tensor. The work is done by an adapter from `_frameworks.py`, except that
/// ordinary PyTorch tensors are read here, without running any Python code.
class Framework {
 public:
  /// Null if `object` is not a tensor.
  static const Framework* of(nb::handle object);
  /// `object` as an int or a float, or None.
  static nb::object as_number(nb::handle object);

  bool same_as(const Framework& other) const { return adapter_.is(other.adapter_); }
  bool needs_gradient(nb::handle tensor) const;

  /// Sets `view` if the tensor's memory can be used as it is. Otherwise `export_buffer` copies or refuses it.
  bool read_directly(nb::handle tensor, TensorView& view) const;
  /// A `Buffer`. The message of a ValueError or TypeError from here lacks its subject.
  nb::object export_buffer(nb::handle tensor, Use use) const;

  Stream stream(Device device) const;
  nb::object empty(nb::handle like, const OutputSpec& spec, Device device) const;
  /// None if the engine should find the memory itself.
  nb::object workspace(nb::handle like, std::size_t bytes) const;
  /// Tells the framework that the caller's `tensors`, a tuple, have changed.
  void mark_written(nb::handle tensors) const;

  /// True where we cannot see the framework's streams. Calls then wait for the GPU, and `adopt` converts new outputs.
  bool is_foreign() const { return is_foreign_; }
  nb::object adopt(nb::handle like, nb::handle buffer) const;

 private:
  Framework(nb::handle type, nb::handle adapter);

  nb::object adapter_;
  nb::object is_grad_enabled_;
  nb::object mark_written_;
  const DLPackExchangeAPI* exchange_ = nullptr;
  bool is_foreign_;
};

}  // namespace gemmsmith::python
