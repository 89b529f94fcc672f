#include "framework.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <optional>
#include <unordered_map>

#include "buffer.hpp"

namespace gemmsmith::python {
namespace {

nb::object frameworks_module() { return nb::module_::import_("gemmsmith._frameworks"); }

/// The table of the version that we were compiled for, which a newer producer chains behind its own.
const DLPackExchangeAPI* exchange_table(nb::handle capsule) {
  constexpr const char* name = "dlpack_exchange_api";
  if (!PyCapsule_IsValid(capsule.ptr(), name)) return nullptr;
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), name));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  const auto* table = reinterpret_cast<const DLPackExchangeAPI*>(header);
  return table && table->dltensor_from_py_object_no_sync && table->current_work_stream ? table : nullptr;
}

bool is_true(const nb::object& value) { return value.ptr() == Py_True; }

}  // namespace

Framework::Framework(nb::handle type, nb::handle adapter)
    : adapter_(nb::borrow(adapter)),
      is_grad_enabled_(adapter.attr("is_grad_enabled")),
      mark_written_(adapter.attr("mark_written")),
      exchange_(exchange_table(adapter.attr("exchange_api")(type))),
      is_foreign_(is_true(adapter.attr("is_foreign"))) {}

const Framework* Framework::of(nb::handle object) {
  // Guarded by the GIL, and never destroyed, because that would happen after the interpreter has gone.
  static auto& by_type = *new std::unordered_map<PyObject*, std::optional<Framework>>;
  const nb::handle type = object.type();
  auto entry = by_type.find(type.ptr());
  if (entry == by_type.end()) {
    const nb::object adapter = frameworks_module().attr("adapter_for")(type);
    auto framework = adapter.is_none() ? std::nullopt : std::optional(Framework(type, adapter));
    type.inc_ref();  // No other type may take its address.
    entry = by_type.emplace(type.ptr(), std::move(framework)).first;
  }
  return entry->second ? &*entry->second : nullptr;
}

nb::object Framework::as_number(nb::handle object) { return frameworks_module().attr("as_number")(object); }

bool Framework::needs_gradient(nb::handle tensor) const {
  static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  return !is_grad_enabled_.is_none() && is_true(tensor.attr(requires_grad)) && is_true(is_grad_enabled_());
}

bool Framework::read_directly(nb::handle tensor, TensorView& view) const {
  if (!exchange_) return false;
  DLTensor borrowed;
  if (exchange_->dltensor_from_py_object_no_sync(tensor.ptr(), &borrowed) != 0) {
    PyErr_Clear();  // The adapter gives the reason in the caller's terms.
    return false;
  }
  if (!read_dlpack(borrowed, view)) return false;
  // A view of storage that was freed, as FSDP frees parameters, has its bare offset for an address. The engine refuses
  // a null one. Real addresses are seldom this low, so the call is seldom made.
  const auto address = reinterpret_cast<std::uintptr_t>(view.data);
  if (address != 0 && address < std::uintptr_t{1} << 40 &&
      address == nb::cast<std::uintptr_t>(tensor.attr("storage_offset")()) * size_of(view.dtype)) {
    view.data = nullptr;
  }
  if (address % size_of(view.dtype) != 0) return false;  // The adapter copies it.
  // PyTorch keeps some tensors of zeros without memory, and some negations as a flag. DLPack shows neither.
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  const bool is_empty = std::ranges::find(view.shape, 0) != view.shape.end();
  return (borrowed.data || is_empty) && !is_true(tensor.attr(is_neg)());
}

nb::object Framework::export_buffer(nb::handle tensor, Use use) const {
  return adapter_.attr("export")(tensor, use == Use::read ? "read" : use == Use::write ? "write" : "describe");
}

Stream Framework::stream(Device device) const {
  if (device.kind != Device::Kind::cuda) return nullptr;
  if (!exchange_) return reinterpret_cast<Stream>(nb::cast<std::uintptr_t>(adapter_.attr("stream")(device.index)));
  Stream stream = nullptr;
  if (exchange_->current_work_stream(kDLCUDA, device.index, &stream) != 0) throw nb::python_error();
  return stream;
}

nb::object Framework::empty(nb::handle like, const OutputSpec& spec, Device device) const {
  if (is_foreign_) {
    const Tensor tensor(spec.shape, spec.dtype, device);
    Buffer buffer{.view = tensor.view(), .memory = tensor};
    if (!spec.strides.empty()) buffer.view.strides = spec.strides;
    return nb::cast(buffer);
  }
  if (spec.strides.empty()) return adapter_.attr("empty")(like, to_tuple(spec.shape), to_string(spec.dtype));
  return adapter_.attr("empty_strided")(like, to_tuple(spec.shape), to_tuple(spec.strides), to_string(spec.dtype));
}

nb::object Framework::workspace(nb::handle like, std::size_t bytes) const {
  return adapter_.attr("workspace")(like, bytes);
}

void Framework::mark_written(nb::handle tensors) const {
  if (!mark_written_.is_none()) mark_written_(tensors);
}

nb::object Framework::adopt(nb::handle like, nb::handle buffer) const { return adapter_.attr("adopt")(like, buffer); }

}  // namespace gemmsmith::python
