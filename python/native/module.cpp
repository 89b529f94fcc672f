// gemmsmith._native: the public C++ API as the Python package needs it. The build generates its stub.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <exception>
#include <string>
#include <string_view>

#include "bindings.hpp"
#include "buffer.hpp"
#include "gemmsmith/gemmsmith.hpp"

namespace gemmsmith::python {
namespace {

/// Messages may quote paths, which need not be UTF-8.
nb::object decoded(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
}

void translate_error(const std::exception_ptr& pointer, void* /*payload*/) {
  try {
    std::rethrow_exception(pointer);
  } catch (const InvalidType& error) {
    PyErr_SetObject(PyExc_TypeError, decoded(error.what()).ptr());
  } catch (const InvalidArgument& error) {
    PyErr_SetObject(PyExc_ValueError, decoded(error.what()).ptr());
  } catch (const Error& error) {
    PyErr_SetObject(PyExc_RuntimeError, decoded(error.what()).ptr());
  }
}

void bind_system(nb::module_& module) {
  module.def("version", version);
  module.def("formats", [] {
    std::vector<
        std::tuple<std::string_view, std::string_view, std::string_view, int, std::string_view, int, bool, bool, int>>
        rows;
    for (const auto& [name, values, largest, scales, group, has_zero_points, has_global_scale, default_group] :
         formats) {
      rows.emplace_back(name, to_string(values), to_string(stored_type(values)), packing_of(values), to_string(scales),
                        group, has_zero_points, has_global_scale, default_group);
    }
    return rows;
  });
  module.def("default_gpu", [] { return gpu_of(default_device()); });
  module.def("_emulate", detail::emulate);
  module.def("unproven_forms", [](int gpu) {
    nb::list forms;
    for (const auto& [name, config, is_on] : detail::unproven_forms(gpu))
      forms.append(nb::make_tuple(name, config, is_on));
    return forms;
  });
  module.def("record_verified", detail::record_verified);
  module.def("cache_folder", detail::cache_folder);
  module.def("read_cached_code", [](const std::filesystem::path& file) {
    const std::string code = detail::read_cached_code(file).value_or("");
    return nb::bytes(code.data(), code.size());
  });
  module.def("cache_code", [](const std::filesystem::path& file, const nb::bytes& code) {
    detail::cache_code(file, {code.c_str(), code.size()});
  });
  module.def("get_num_threads", get_num_threads);
  module.def("set_num_threads", set_num_threads, nb::call_guard<nb::gil_scoped_release>());
  module.def("add_library_path",
             [](const nb::bytes& path) { add_library_path(std::string(path.c_str(), path.size())); });
  module.def("stop_compiling_ahead", stop_compiling_ahead, nb::call_guard<nb::gil_scoped_release>());
  module.def("diagnose", [] {
    nb::list findings;
    for (const Finding& finding : diagnose()) {
      findings.append(
          nb::make_tuple(decoded(finding.subject), finding.found, decoded(finding.detail), decoded(finding.remedy)));
    }
    return findings;
  });
}

}  // namespace

void handle_signals() {
  if (gettid() != getpid()) return;
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace gemmsmith::python

NB_MODULE(_native, module) {
  using namespace gemmsmith::python;
  // The table of frameworks lasts as long as the process, and keeps this module's types alive with it.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error);
  bind_system(module);
  bind_buffer(module);
  bind_epilogue(module);
  bind_recipes(module);
  bind_running(module);
  bind_deployment(module);
  bind_tuning(module);
}
