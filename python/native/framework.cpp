#include "framework.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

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
      signs_(nb::cast<decltype(signs_)>(adapter.attr("signs"))),
      is_grad_enabled_(adapter.attr("is_grad_enabled")),
      mark_written_(adapter.attr("mark_written")),
      exchange_(exchange_table(adapter.attr("exchange_api")(type))),
      has_own_memory_(is_true(adapter.attr("has_own_memory")(type))),
      is_foreign_(is_true(adapter.attr("is_foreign"))) {}

const Framework* Framework::of(nb::handle object) {
  // Guarded by the GIL, and never destroyed, because that would happen after the interpreter has gone.
  static auto& by_type = *new std::unordered_map<PyObject*, std::optional<Framework>>;
  static std::pair<PyObject*, const Framework*> last;
  const nb::handle type = object.type();
  if (last.first == type.ptr()) return last.second;
  auto entry = by_type.find(type.ptr());
  if (entry == by_type.end()) {
    const nb::object adapter = frameworks_module().attr("adapter_for")(type);
    auto framework = adapter.is_none() ? std::nullopt : std::optional(Framework(type, adapter));
    type.inc_ref();  // No other type may take its address.
    entry = by_type.emplace(type.ptr(), std::move(framework)).first;
  }
  last = {type.ptr(), entry->second ? &*entry->second : nullptr};
  return last.second;
}

nb::object Framework::as_number(nb::handle object) { return frameworks_module().attr("as_number")(object); }

bool Framework::intercepts() const {
  return std::ranges::any_of(signs_, [](const auto& sign) { return !sign.first().is(sign.second); });
}

bool Framework::is_grad_enabled() const { return is_true(is_grad_enabled_()); }

bool Framework::requires_grad(nb::handle object) const {
  static const nb::handle name = PyUnicode_InternFromString("requires_grad");
  const Framework* own = of(object);
  return own != nullptr && own->same_as(*this) && is_true(object.attr(name));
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

nb::object Framework::empty(nb::handle like, const Result& layout, Device device) const {
  static const nb::handle name = PyUnicode_InternFromString("empty");
  const DType dtype = stored_type(layout.dtype);
  if (!is_foreign_)
    return adapter_.attr(name)(like, to_tuple(layout.shape), to_tuple(layout.strides), to_string(dtype));
  const Tensor tensor(layout.shape, dtype, device);
  Buffer buffer{.view = tensor.view(), .memory = tensor};
  buffer.view.strides = layout.strides;
  return nb::cast(buffer);
}

void* Framework::address_of(nb::handle tensor) const {
  DLTensor borrowed;
  if (exchange_ && exchange_->dltensor_from_py_object_no_sync(tensor.ptr(), &borrowed) == 0)
    return static_cast<char*>(borrowed.data) + borrowed.byte_offset;
  PyErr_Clear();
  return nb::cast<const Buffer&>(export_buffer(tensor, Use::write)).view.data;
}

nb::object Framework::workspace(nb::handle like, std::size_t bytes) const {
  return adapter_.attr("workspace")(like, bytes);
}

void Framework::mark_written(nb::handle tensor) const {
  if (!mark_written_.is_none()) mark_written_(nb::make_tuple(tensor));
}

nb::object Framework::adopt(nb::handle like, nb::handle buffer) const { return adapter_.attr("adopt")(like, buffer); }

}  // namespace gemmsmith::python
