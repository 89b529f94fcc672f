#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <string_view>

#include "../../src/core/in_call.hpp"
#include "gemmsmith/activation.hpp"
#include "gemmsmith/epilogue.hpp"

namespace gemmsmith::python {

namespace nb = nanobind;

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
