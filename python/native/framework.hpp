#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "bindings.hpp"
#include "gemmsmith/work.hpp"

namespace gemmsmith::python {

/// What a call does with a tensor. Describing it touches no memory.
enum class Use : std::uint8_t { read, write, describe };

/// How to treat one Python type of tensor. The work is done by an adapter, as in `_frameworks.py`, except that
/// ordinary PyTorch tensors are read here, without running any Python code.
class Framework {
 public:
  /// Null if `object` is not a tensor.
  static const Framework* of(nb::handle object);
  /// `object` as an int or a float, or None.
  static nb::object as_number(nb::handle object);

  bool same_as(const Framework& other) const { return adapter_.is(other.adapter_); }
  nb::handle adapter() const { return adapter_; }

  /// Whether it follows calls, for gradients or tracing. Only then may the next four be asked.
  bool has_hooks() const { return !is_grad_enabled_.is_none(); }
  /// Whether every call has to go to the adapter's `call` just now.
  bool intercepts() const;
  /// A call on a type of tensor that has none always has to.
  bool has_own_memory() const { return has_own_memory_; }
  bool is_grad_enabled() const;
  /// False for anything that is no tensor of this framework.
  bool requires_grad(nb::handle object) const;

  /// Sets `view` if the tensor's memory can be used as it is. Otherwise `export_buffer` copies or refuses it.
  bool read_directly(nb::handle tensor, TensorView& view) const;
  /// A `Buffer`. The message of a ValueError or TypeError from here lacks its subject.
  nb::object export_buffer(nb::handle tensor, Use use) const;

  Stream stream(Device device) const;
  nb::object empty(nb::handle like, const Result& layout, Device device) const;
  /// Of what `empty` or `workspace` gave.
  void* address_of(nb::handle tensor) const;
  /// None if the engine should find the memory itself.
  nb::object workspace(nb::handle like, std::size_t bytes) const;
  /// Tells the framework that a caller's tensor has changed.
  void mark_written(nb::handle tensor) const;

  /// True where we cannot see the framework's streams. Calls then wait for the GPU, and `adopt` converts new outputs.
  bool is_foreign() const { return is_foreign_; }
  nb::object adopt(nb::handle like, nb::handle buffer) const;

 private:
  Framework(nb::handle type, nb::handle adapter);

  nb::object adapter_;
  /// Functions, each with what it gives while the framework intercepts nothing.
  std::vector<std::pair<nb::object, nb::object>> signs_;
  nb::object is_grad_enabled_;
  nb::object mark_written_;
  const DLPackExchangeAPI* exchange_ = nullptr;
  bool has_own_memory_;
  bool is_foreign_;
};

}  // namespace gemmsmith::python
