#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <string_view>

#include "../../src/core/in_call.hpp"
#include "gemmsmith/activation.hpp"
#include "gemmsmith/epilogue.hpp"
#include "gemmsmith/system.hpp"

namespace gemmsmith::python {

namespace nb = nanobind;

/// Runs Python's handlers of pending signals, and throws what they raise. Only the main thread has any.
void handle_signals();

/// Releases the GIL for a call of the engine, which Ctrl-C can still interrupt on the CPU.
struct Unlocked {
  nb::gil_scoped_release released;
  InterruptCheck interrupts{handle_signals};
};

/// An epilogue, with the name that errors give to its calls.
struct NamedEpilogue {
  Epilogue epilogue;
  std::string name;
};

/// The activation with that name or function, which is an argument of `call`.
template <class Definition>
Activation activation_for(std::string_view call, const Definition& definition) {
  return in_call(call, [&] { return Activation(definition); });
}

void bind_buffer(nb::module_& module);
void bind_deployment(nb::module_& module);
void bind_epilogue(nb::module_& module);
void bind_experts(nb::module_& module);
void bind_gradient(nb::module_& module);
void bind_products(nb::module_& module);
void bind_quantize(nb::module_& module);
void bind_sparse(nb::module_& module);
void bind_tuning(nb::module_& module);

}  // namespace gemmsmith::python
