#pragma once

#include <string_view>

#include "bindings.hpp"
#include "gemmsmith/plan.hpp"
#include "tensors.hpp"

namespace gemmsmith::python {

/// The Python arguments of one product, borrowed from a caller who keeps them alive.
struct Request {
  const NamedEpilogue& epilogue;
  nb::handle a, b;
  const nb::tuple& inputs;
  nb::handle out, out_dtype;
  /// A `gemmsmith._options.Options`, or None for the defaults.
  nb::handle options;
};

/// The engine's inputs are tensors and numbers, so Python has to take such a one apart first.
bool has_quantized_input(const nb::tuple& inputs);

/// One product, converted to the engine's terms.
class Call {
 public:
  /// With `describe_only`, no tensor is copied or allocated, and only `explain` may follow.
  explicit Call(const Request& request, bool describe_only = false);

  /// True if PyTorch is recording a graph that some argument belongs to.
  bool needs_gradient() const { return tensors_.needs_gradient(); }
  /// Runs on the framework's current stream, and returns the outputs.
  nb::tuple run();
  Explanation explain(std::string_view architecture);

  const Arguments& arguments() const { return arguments_; }
  const Options& options() const { return options_; }

 private:
  void read_options();
  void read_inputs();
  Input read_input(nb::handle input, std::string_view name);
  Input read_number(nb::handle number, std::string_view name) const;
  void read_outputs();
  void launch();

  const Request& request_;
  Tensors tensors_;
  Arguments arguments_;
  Options options_;
};

}  // namespace gemmsmith::python
