#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "bindings.hpp"
#include "framework.hpp"
#include "gemmsmith/plan.hpp"

namespace gemmsmith::python {

/// The Python arguments of one product, borrowed from a caller who keeps them alive.
struct Request {
  const NamedEpilogue& epilogue;
  nb::handle a, b;
  const nb::tuple& inputs;
  nb::handle out, out_dtype, precision, max_sms, config;
};

/// One product, converted to the engine's terms. It holds the copies that conversion made, and the outputs.
class Call {
 public:
  /// With `describe_only`, no tensor is copied or allocated, and only `explain` may follow.
  explicit Call(const Request& request, bool describe_only = false);

  /// True if PyTorch is recording a graph that some argument belongs to.
  bool needs_gradient() const { return needs_gradient_; }
  /// Runs on the framework's current stream, and returns the outputs.
  nb::tuple run();
  Explanation explain(std::string_view architecture);

  const Arguments& arguments() const { return arguments_; }
  const Options& options() const { return options_; }

 private:
  void read_options();
  Operand read_weight();
  void read_inputs();
  Input read_input(nb::handle input, std::string_view name);
  Input read_number(nb::handle number, std::string_view name) const;
  void read_outputs();
  TensorView read_tensor(nb::handle tensor, std::string_view name, Use use);
  void launch();

  Device device() const { return arguments_.a.values().device; }
  /// "matmul: 'a' " followed by `predicate`.
  std::string message(std::string_view name, const std::string& predicate) const;

  const Request& request_;
  const bool describe_only_;
  /// The framework of `a`, which supplies the stream and the memory.
  const Framework* framework_ = nullptr;
  Arguments arguments_;
  Options options_;
  /// For each output, the caller's tensor or None; and the same with new tensors in place of None.
  nb::tuple given_, outputs_;
  std::vector<nb::object> buffers_;
  bool needs_gradient_ = false;
};

}  // namespace gemmsmith::python
