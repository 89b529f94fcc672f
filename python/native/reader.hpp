#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "framework.hpp"
#include "gemmsmith/work.hpp"

namespace gemmsmith::python {

/// Reads the tensors and numbers of one call from Python. The first tensor chooses the device, and the framework that
/// supplies the stream and the memory. Every member needs the GIL, and views last as long as this object.
class Reader {
 public:
  /// `call` is for messages. With `describe_only`, nothing is copied.
  explicit Reader(std::string_view call, bool describe_only = false) : call_(call), describe_only_(describe_only) {}

  TensorView tensor(nb::handle object, std::string_view name, Use use = Use::read);
  /// None, a number or a tensor. A tensor with no axes on the CPU is a number to a call on a GPU.
  Leaf leaf(nb::handle object, std::string_view name);
  /// `out` is None, or has a tensor or None for each result.
  Tensors outputs(nb::handle out);

  /// Null until a tensor has been read.
  const Framework* framework() const { return framework_; }
  nb::handle first() const { return first_; }
  Device device() const { return device_; }
  Stream stream() const { return framework_->stream(device_); }
  /// Waits for the GPU if the framework's streams cannot be seen.
  void finish() const;

 private:
  /// "matmul: 'a' " followed by `predicate`.
  std::string message(std::string_view name, const std::string& predicate) const;
  Input integer(nb::handle number, std::string_view name) const;

  std::string_view call_;
  bool describe_only_;
  nb::handle first_;
  std::string first_name_;
  const Framework* framework_ = nullptr;
  Device device_ = Device::cpu();
  /// Copies, and whatever else holds the memory of a view.
  std::vector<nb::object> kept_;
};

}  // namespace gemmsmith::python
