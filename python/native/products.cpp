// The module's functions that run, explain and time a product.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

#include "buffer.hpp"
#include "call.hpp"
#include "gemmsmith/gemmsmith.hpp"

namespace gemmsmith::python {
namespace {

using namespace nb::literals;

nb::object run_product(const NamedEpilogue& epilogue, nb::handle a, nb::handle b, const nb::tuple& inputs,
                       nb::handle out, nb::handle out_dtype, nb::handle options) {
  if (has_quantized_input(inputs)) return nb::none();
  const Request request{epilogue, a, b, inputs, out, out_dtype, options};
  Call call(request);
  if (call.needs_gradient()) return nb::none();
  return call.run();
}

Explanation explain_product(const NamedEpilogue& epilogue, nb::handle a, nb::handle b, const nb::tuple& inputs,
                            nb::handle out, nb::handle out_dtype, nb::handle options, std::string_view architecture) {
  const Request request{epilogue, a, b, inputs, out, out_dtype, options};
  return Call(request, /*describe_only=*/true).explain(architecture);
}

nb::list infer_output_specs(const NamedEpilogue& epilogue, nb::handle a, nb::handle b, const nb::tuple& inputs,
                            nb::handle options) {
  const Request request{epilogue, a, b, inputs, nb::none(), nb::none(), options};
  const Call call(request, /*describe_only=*/true);
  nb::list specs;
  for (const TensorView& output : call.arguments().outputs) {
    specs.append(nb::make_tuple(to_tuple(output.shape), to_string(stored_type(output.dtype))));
  }
  return specs;
}

/// a, b, the inputs and the outputs, all `Buffer`s or numbers, so that their memory outlives the conversion.
using TensorSet = std::tuple<nb::object, nb::object, nb::tuple, nb::tuple>;

double measure_product(const NamedEpilogue& epilogue, const std::vector<TensorSet>& sets, nb::handle options) {
  std::vector<Arguments> arguments;
  std::vector<Plan> plans;
  std::size_t bytes = 0;
  for (const auto& [a, b, inputs, outputs] : sets) {
    const Request request{epilogue, a, b, inputs, outputs, nb::none(), options};
    const Call call(request);
    arguments.push_back(call.arguments());
    plans.push_back(Plan::cached(epilogue.epilogue, call.arguments(), call.options()));
    bytes = std::max(bytes, plans.back().workspace_bytes());
  }
  const Unlocked unlocked;
  const Device device = arguments.at(0).a.values().device;
  const Tensor scratch({static_cast<std::int64_t>(bytes / 4 + 1)}, DType::int32, device);
  const std::span workspace(static_cast<std::byte*>(scratch.view().data), bytes);
  const auto run_next = [&](int count, Stream stream) {
    const std::size_t i = static_cast<std::size_t>(count) % plans.size();
    plans[i].run(arguments[i], workspace, stream);
  };
  return measure(device, run_next, static_cast<int>(plans.size()));
}

void bind_explanation(nb::module_& module) {
  using Step = Explanation::Step;
  nb::class_<Explanation> explanation(module, "Explanation", "How a product is carried out. Print it for a summary.");
  nb::class_<Step>(explanation, "Step", "One kernel launch, or one pass on the CPU.")
      .def_ro("purpose", &Step::purpose, "What the step does and, for a copy, why it is needed.")
      .def_ro("config", &Step::config, "The name that the `config` option takes.")
      .def_ro("kernel", &Step::kernel, "The kernel's name in profilers. It is empty on the CPU.")
      .def_ro("source", &Step::source, "The kernel's generated source. It is empty on the CPU.")
      .def_ro("compiler_log", &Step::compiler_log, "Registers and spills, if the kernel could be compiled.")
      .def("__repr__", [](const Step& step) { return "<Step " + step.config + ": " + step.purpose + ">"; });
  const auto summary = [](const Explanation& self) { return to_string(self); };
  explanation.def_ro("arch", &Explanation::arch, "'cpu', or a GPU architecture such as 'sm_90'.")
      .def_ro("steps", &Explanation::steps, "The steps, in the order in which they run.")
      .def_ro("workspace_bytes", &Explanation::workspace_bytes, "Scratch memory that a call needs.")
      .def_ro("menu", &Explanation::menu, "The configs that the planner chooses among, at any number of rows.")
      .def("__str__", summary)
      .def("__repr__", summary);
}

}  // namespace

void bind_products(nb::module_& module) {
  bind_explanation(module);
  module.def("run", run_product, "epilogue"_a, "a"_a.none(), "b"_a.none(), "inputs"_a, "out"_a.none(),
             "out_dtype"_a.none(), "options"_a.none());
  module.def("explain", explain_product, "epilogue"_a, "a"_a.none(), "b"_a.none(), "inputs"_a, "out"_a.none(),
             "out_dtype"_a.none(), "options"_a.none(), "arch"_a);
  module.def("infer_outputs", infer_output_specs, "epilogue"_a, "a"_a, "b"_a, "inputs"_a, "options"_a = nb::none());
  module.def("measure", measure_product, "epilogue"_a, "sets"_a, "options"_a.none());
}

}  // namespace gemmsmith::python
