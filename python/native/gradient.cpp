// The module's functions that differentiate.

#include "gemmsmith/gradient.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bindings.hpp"

namespace gemmsmith::python {
namespace {

using detail::differentiate;
using detail::Gradient;
using detail::GradientRequest;

using namespace nb::literals;

struct NamedGradient : Gradient {
  std::string name;

  std::optional<NamedEpilogue> epilogue_of(const std::optional<Pass>& pass, const char* suffix) const {
    return pass ? std::optional(NamedEpilogue{pass->epilogue, name + suffix}) : std::nullopt;
  }
  std::vector<std::optional<int>> sources(std::optional<int> Source::* field) const {
    std::vector<std::optional<int>> found;
    found.reserve(gradients.size());
    for (const Source& source : gradients) found.push_back(source.*field);
    return found;
  }
};

std::vector<int> arguments_of(const std::optional<Gradient::Pass>& pass) {
  return pass ? pass->arguments : std::vector<int>();
}

nb::list reductions_of(const NamedGradient& gradient) {
  nb::list reductions;
  for (const std::optional<Gradient::Reduction>& r : gradient.reduced) {
    if (!r) {
      reductions.append(nb::none());
      continue;
    }
    const nb::object axes = r->axes.empty() ? nb::object(nb::none()) : nb::object(nb::tuple(nb::cast(r->axes)));
    reductions.append(
        nb::make_tuple(r->kind, axes, r->keepdims, r->initial_input, r->initial_constant, r->columns, r->per_group));
  }
  return reductions;
}

NamedGradient differentiate_call(const NamedEpilogue& epilogue, std::int64_t n, int rank,
                                 const std::vector<std::vector<std::int64_t>>& input_shapes,
                                 const std::vector<bool>& wanted, const std::vector<bool>& has_cotangent,
                                 const std::vector<bool>& reusable, const std::vector<bool>& per_group,
                                 const std::vector<std::string_view>& output_types, std::string_view gradient_type) {
  GradientRequest request{n, rank, {}, wanted, has_cotangent, reusable, per_group, {}, parse_dtype(gradient_type)};
  for (const std::string_view name : output_types) request.output_types.push_back(parse_dtype(name));
  for (const std::vector<std::int64_t>& shape : input_shapes) request.input_shapes.emplace_back(shape);
  return {differentiate(epilogue.epilogue, request), epilogue.name};
}

}  // namespace

void bind_gradient(nb::module_& module) {
  using Self = const NamedGradient&;
  module.def("vjp", [](const nb::callable& function, const std::vector<Value>& primals) {
    const auto apply = [&](const std::vector<Value>& leaves) {
      return nb::cast<std::vector<Value>>(function(nb::cast(leaves, nb::rv_policy::copy)));
    };
    Vjp found = vjp(apply, primals);
    return std::pair(std::move(found.outputs), std::move(found.pullback));
  });
  nb::class_<NamedGradient>(module, "Gradient")
      .def_prop_ro("forward", [](Self self) { return NamedEpilogue{self.forward, self.name}; })
      .def_prop_ro("saved", [](Self self) { return self.saved; })
      .def_prop_ro("saved_type", [](Self self) { return to_string(self.saved_type); })
      .def_prop_ro("product_gradient_type", [](Self self) { return to_string(self.product_gradient_type); })
      .def_prop_ro("backward", [](Self self) { return self.epilogue_of(self.backward, "_backward"); })
      .def_prop_ro("backward_arguments", [](Self self) { return arguments_of(self.backward); })
      .def_prop_ro("gradients", [](Self self) { return self.sources(&Gradient::Source::output); })
      .def_prop_ro("unchanged", [](Self self) { return self.sources(&Gradient::Source::cotangent); })
      .def_prop_ro("reduced", reductions_of)
      .def_prop_ro("unreduced", [](Self self) { return self.epilogue_of(self.unreduced, "_unreduced"); })
      .def_prop_ro("unreduced_arguments", [](Self self) { return arguments_of(self.unreduced); });
  module.def("differentiate", differentiate_call, "epilogue"_a, "n"_a, "rank"_a, "input_shapes"_a, "wanted"_a,
             "has_cotangent"_a, "reusable"_a, "per_group"_a = std::vector<bool>(), "output_types"_a = nb::tuple(),
             "gradient_type"_a = "float32");
}

}  // namespace gemmsmith::python
