// The module's functions for `gemmsmith warm` and `gemmsmith export`.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "gemmsmith/deploy.hpp"

namespace gemmsmith::python {

void bind_deployment(nb::module_& module) {
  using namespace nb::literals;
  const auto export_work = [](const Work& work, const std::string& arch, std::optional<int> sms,
                              const std::string& name,
                              bool with_main) { return export_source(work, {arch, sms, name, with_main}); };
  nb::class_<Exported>(module, "Exported")
      .def_ro("source", &Exported::source)
      .def_ro("command", &Exported::command)
      .def_ro("configs", &Exported::configs);
  module.def("warm", warm, "line"_a, "arch"_a, "sms"_a.none(), nb::call_guard<nb::gil_scoped_release>());
  module.def("export_source", export_work, "work"_a, "arch"_a, "sms"_a.none(), "name"_a, "with_main"_a,
             nb::call_guard<Unlocked>());
}

}  // namespace gemmsmith::python
