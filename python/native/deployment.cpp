// The module's functions for `gemmsmith warm` and `gemmsmith export`.

#include "../../src/ops/deployment.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"

namespace gemmsmith::python {

void bind_deployment(nb::module_& module) {
  using namespace nb::literals;
  using namespace detail;
  nb::class_<ExportedLaunch>(module, "ExportedLaunch")
      .def_ro("kernel", &ExportedLaunch::kernel)
      .def_ro("purpose", &ExportedLaunch::purpose)
      .def_ro("config", &ExportedLaunch::config)
      .def_ro("source", &ExportedLaunch::source)
      .def_ro("geometry", &ExportedLaunch::geometry)
      .def_ro("shape", &ExportedLaunch::shape)
      .def_ro("tensors", &ExportedLaunch::tensors)
      .def_ro("maps", &ExportedLaunch::maps);
  nb::class_<Exported>(module, "Exported")
      .def_ro("capability", &Exported::capability)
      .def_ro("level", &Exported::level)
      .def_ro("workspace_bytes", &Exported::workspace_bytes)
      .def_ro("launches", &Exported::launches);
  module.def("warm", warm, "line"_a, "arch"_a, "sms"_a.none(), nb::call_guard<nb::gil_scoped_release>());
  module.def("export_launches", export_launches, "line"_a, "arch"_a, "sms"_a.none());
  module.def("device_header", device_header, "name"_a);
}

}  // namespace gemmsmith::python
