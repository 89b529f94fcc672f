// The module's functions that build epilogues.

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "bindings.hpp"
#include "gemmsmith/gemmsmith.hpp"

namespace gemmsmith::python {
namespace {

Value cast_by_name(const Value& value, std::string_view dtype, bool stochastic, const std::optional<Value>& seed) {
  return cast(value, parse_dtype(dtype), stochastic ? Rounding::stochastic : Rounding::nearest, seed);
}

Value reduce_by_name(std::string_view name, const Value& value, const std::vector<int>& axes, bool keepdims,
                     const std::optional<Value>& initial, bool per_group) {
  return reduce(name, value, {axes, keepdims, initial, per_group});
}

std::vector<Value> quantize_value(const Value& value, std::string_view format, nb::handle block, bool power_of_two,
                                  bool symmetric) {
  return quantize(value, parse_format(format), QuantizeOptions{read_block(block), power_of_two, symmetric});
}

Value quantize_value_with(const Value& value, std::string_view format, const Value& scale, nb::handle block) {
  return quantize(value, parse_format(format), scale, read_block(block));
}

/// As `gemmsmith._ops.quantized_outputs.Packing`s.
nb::tuple packings_of(const Epilogue& self) {
  nb::list packings;
  for (const QuantizedOutput& each : self.quantized_outputs()) {
    const nb::object block =
        each.block ? nb::object(nb::make_tuple(each.block->rows, each.block->columns)) : nb::none();
    const int count = each.zero_point ? 3 : each.scales ? 2 : 1;
    packings.append(
        nb::make_tuple(to_string(each.format), block, each.values, count, each.scale_input, each.scale_constant));
  }
  return nb::tuple(packings);
}

auto vjp_of(const std::function<std::vector<Value>(std::vector<Value>)>& function, const std::vector<Value>& primals) {
  Vjp found = vjp(function, primals);
  return std::pair(std::move(found.outputs), std::move(found.pullback));
}

void bind_values(nb::module_& module) {
  const nb::class_<Value> node(module, "Node");
  module.def("boolean", [](bool value) { return Value(value); });
  module.def("integer", [](std::int64_t value) { return Value(value); });
  module.def("real", [](double value) { return Value(value); });
  module.def("acc", acc);
  module.def("input", input);
  module.def("row", row);
  module.def("column", column);
  module.def("call", call);
  module.def("cast", cast_by_name, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("quantize_value", quantize_value, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
  module.def("quantize_value_with", quantize_value_with, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("reduce", reduce_by_name, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  module.def("halves", halves);
  module.def("pairs", pairs);
  module.def("join_halves", join_halves);
  module.def("join_pairs", join_pairs);
  module.def("parts", parts);
  module.def("heads", heads);
  module.def("join_heads", join_heads);
  module.def("vjp", vjp_of);
}

void bind_functions(nb::module_& module) {
  nb::class_<FunctionInfo>(module, "FunctionInfo")
      .def_ro("name", &FunctionInfo::name)
      .def_ro("summary", &FunctionInfo::summary)
      .def_ro("positional", &FunctionInfo::positional)
      .def_ro("is_activation", &FunctionInfo::is_activation)
      .def_prop_ro("parameters", [](const FunctionInfo& function) {
        std::vector<std::pair<std::string_view, std::optional<double>>> parameters;
        parameters.reserve(function.parameters.size());
        for (const auto& [name, default_value] : function.parameters) parameters.emplace_back(name, default_value);
        return parameters;
      });
  module.def("functions", functions, nb::rv_policy::copy);
}

Epilogue for_matmul(bool has_bias, std::optional<std::string_view> activation, bool gate_in_pairs) {
  return matmul_epilogue({.bias = has_bias ? std::optional<Input>(0.0) : std::nullopt,
                          .activation = activation,
                          .gate_layout = gate_in_pairs ? GateLayout::pairs : GateLayout::halves});
}

}  // namespace

void bind_epilogue(nb::module_& module) {
  bind_values(module);
  bind_functions(module);
  nb::class_<Epilogue>(module, "Epilogue")
      .def(nb::init<const std::vector<Value>&, const std::vector<Value>&, std::string_view>())
      .def_static("parse", [](const nb::bytes& text,
                              std::string_view name) { return Epilogue::parse({text.c_str(), text.size()}, name); })
      .def_static("for_matmul", for_matmul, nb::arg(), nb::arg().none(), nb::arg())
      .def_prop_ro("name", &Epilogue::name)
      .def_prop_ro("text", &Epilogue::text)
      .def_prop_ro("inputs", &Epilogue::inputs)
      .def_prop_ro("is_elementwise", &Epilogue::is_elementwise)
      .def("reads_elementwise", &Epilogue::reads_elementwise)
      .def("apply", &Epilogue::apply)
      .def_prop_ro("packings", packings_of)
      .def_prop_ro("output_count", &Epilogue::output_count);
}

}  // namespace gemmsmith::python
