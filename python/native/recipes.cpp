// The module's classes and functions that describe calls and their results.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "buffer.hpp"
#include "gemmsmith/gemmsmith.hpp"
#include "reader.hpp"

namespace gemmsmith::python {
namespace {

using namespace nb::literals;

/// The positions of the results that `is_chosen`.
template <class Predicate>
std::vector<int> results_where(const Work& work, const Predicate& is_chosen) {
  std::vector<int> positions;
  for (int i = 0; i < std::ssize(work.results()); ++i) {
    const std::optional<Result>& result = work.results()[i];
    if (result && is_chosen(*result)) positions.push_back(i);
  }
  return positions;
}

/// The sizes of a result, from the shapes of the leaves. They may be any objects with an integer's arithmetic.
nb::list shape_for(const Result& result, const nb::list& shapes) {
  nb::list shape;
  for (const Extent& extent : result.extents) {
    nb::object sum = nb::int_(extent.divisor - 1);
    for (const Extent::Term& term : extent.terms) {
      nb::object product = nb::int_(term.factor);
      for (const auto [leaf, axis] : term.axes) product = product * shapes[leaf][axis];
      sum = sum + product;
    }
    shape.append(sum.floor_div(nb::int_(extent.divisor)) * nb::int_(extent.multiple));
  }
  return shape;
}

/// Of a forward pass's leaves and results, those that its backward pass reads.
nb::tuple saved_among(const Work& work, const nb::tuple& leaves, const nb::tuple& results) {
  nb::tuple_builder saved(work.saved().size());
  for (const std::size_t i : work.saved()) saved.put(i < leaves.size() ? leaves[i] : results[i - leaves.size()]);
  return saved.commit();
}

/// Each leaf and result as a number, None, or a tensor's shape and type.
nb::list sketches_of(const Work& work) {
  nb::list all;
  const auto add = [&](const auto& tensor) {
    all.append(nb::make_tuple(to_tuple(tensor.shape), to_string(stored_type(tensor.dtype))));
  };
  for (const Leaf& leaf : work.arguments().leaves) {
    if (leaf && leaf->tensor() != nullptr) {
      add(*leaf->tensor());
    } else {
      all.append(!leaf ? nb::none() : leaf->real() != nullptr ? nb::cast(*leaf->real()) : nb::cast(*leaf->integer()));
    }
  }
  for (const std::optional<Result>& result : work.results()) result ? add(*result) : all.append(nb::none());
  return all;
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

/// `parts` are the values, and of a `Quantized` also the scales, zero points, global scale, block and format.
Operand read_weight(Reader& reader, const nb::tuple& parts) {
  TensorView values = reader.tensor(parts[0], "b");
  if (parts.size() == 1) return values;
  const Format format = parse_format(nb::cast<std::string_view>(parts[5]));
  Quantized weight{values, reader.tensor(parts[1], "b"), read_block(parts[4])};
  weight.values.dtype = dtype_of(format);
  if (info_of(format).group != 0) weight.scales.dtype = info_of(format).scales;
  if (!parts[2].is_none()) weight.zero_point = reader.tensor(parts[2], "b");
  if (!parts[3].is_none()) weight.global_scale = reader.tensor(parts[3], "b");
  return weight;
}

/// The layout of each tensor, and whether the values take fragment order.
std::tuple<nb::list, bool> packed_layouts(const nb::tuple& b) {
  Reader reader("pack", /*describe_only=*/true);
  const Operand weight = read_weight(reader, b);
  const PackedLayout layout = weight.quantized() ? packed_layout(*weight.quantized()) : packed_layout(weight.values());
  nb::list layouts;
  for (const auto& each : {std::optional(layout.values), layout.scales, layout.zero_point, layout.global_scale}) {
    if (!each) continue;
    layouts.append(nb::make_tuple(to_string(stored_type(each->dtype)), to_tuple(each->shape), to_tuple(each->strides),
                                  each->bytes));
  }
  return {layouts, layout.fragment_order};
}

}  // namespace

void bind_recipes(nb::module_& module) {
  bind_explanation(module);
  module.def("recipe_of", recipe_of,
             nb::sig("def recipe_of(write: object, constants: tuple[object, ...], /) -> Recipe"));
  nb::class_<Recipe>(module, "Recipe")
      .def(
          "__init__", [](Recipe* self, const nb::bytes& text) { new (self) Recipe({text.c_str(), text.size()}); },
          "text"_a)
      .def_static("kinds", &Recipe::kinds)
      .def_prop_ro("text", &Recipe::text)
      .def_prop_ro("kind", &Recipe::kind)
      .def_prop_ro("name", &Recipe::name)
      .def_prop_ro("has_backward", &Recipe::has_backward)
      .def_prop_ro("is_training", [](const Recipe& self) { return !self.wanted().empty(); })
      .def_prop_ro(
          "parameters",
          [](const Recipe& self) {
            std::vector<std::pair<std::string, bool>> all;
            for (const auto& [name, is_operand] : self.parameters()) all.emplace_back(name, is_operand);
            return all;
          },
          "The name of each, and whether it is an operand.")
      .def("training", &Recipe::training, "wanted"_a);
  nb::class_<Result>(module, "Result")
      .def_prop_ro("dtype", [](const Result& self) { return to_string(stored_type(self.dtype)); })
      .def_prop_ro("shape", [](const Result& self) { return to_tuple(self.shape); })
      .def_ro("is_column_major", &Result::is_column_major)
      .def_ro("leaf", &Result::leaf)
      .def("shape_for", shape_for, "shapes"_a);
  nb::class_<Work>(module, "Work")
      .def_prop_ro("recipe", &Work::recipe, nb::rv_policy::copy)
      .def_prop_ro("forms", [](const Work& self) { return self.arguments().forms; })
      .def_prop_ro("results", &Work::results, nb::rv_policy::copy)
      .def_prop_ro(
          "kept",
          [](const Work& self) { return results_where(self, [](const Result& x) { return x.is_kept; }).size(); },
          "How many of the last results only the backward pass needs.")
      .def_prop_ro(
          "frozen",
          [](const Work& self) { return results_where(self, [](const Result& x) { return !x.is_differentiable; }); },
          "The positions of the results that have no derivative.")
      .def_prop_ro("saved", &Work::saved)
      .def("saved_among", saved_among)
      .def_prop_ro("sketches", sketches_of)
      .def_prop_ro("flops", &Work::flops)
      .def_prop_ro("problems", &Work::problems)
      .def("backward_recipe", &Work::backward_recipe, "accumulates"_a, "consumes"_a)
      .def("explain", &Work::explain, "arch"_a, nb::call_guard<Unlocked>());
  module.def("packed_layout", packed_layouts, "b"_a, "The type, shape, strides and bytes of each tensor.");
}

}  // namespace gemmsmith::python
