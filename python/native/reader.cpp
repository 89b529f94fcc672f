#include "reader.hpp"

#include <nanobind/stl/pair.h>

#include <cstdint>
#include <cstring>
#include <utility>

#include "buffer.hpp"
#include "gemmsmith/error.hpp"

namespace gemmsmith::python {
namespace {

std::string kind_of(nb::handle object) { return Py_TYPE(object.ptr())->tp_name; }

template <class Element>
Element load(const TensorView& scalar) {
  Element value;
  std::memcpy(&value, scalar.data, sizeof value);
  return value;
}

Input to_number(const TensorView& scalar) {
  if (!scalar.data) return 0.0;  // It is only being described.
  switch (scalar.dtype) {
    case DType::float64: return load<double>(scalar);
    case DType::int32: return load<std::int32_t>(scalar);
    case DType::int64: return load<std::int64_t>(scalar);
    case DType::boolean: return std::int32_t{load<std::uint8_t>(scalar) != 0};
    default: return Tensor::copy_of(scalar, Device::cpu()).to_floats().front();
  }
}

}  // namespace

std::optional<Block> read_block(nb::handle block) {
  if (block.is_none()) return std::nullopt;
  const auto [rows, columns] = nb::cast<std::pair<std::int64_t, std::int64_t>>(block);
  return Block{rows, columns};
}

std::string Reader::message(std::string_view name, const std::string& predicate) const {
  return std::string(call_) + ": '" + std::string(name) + "' " + predicate;
}

TensorView Reader::tensor(nb::handle object, std::string_view name, Use use) {
  const Framework* framework = Framework::of(object);
  if (!framework) {
    if (nb::hasattr(object, "_flatten")) {
      throw InvalidType(message(name, "is a " + kind_of(object) +
                                          ", but that output has no scales. Pass a tensor, or "
                                          "return gs.quantize(...) from a function under gs.fuse."));
    }
    throw InvalidType(message(name, "is of type " + kind_of(object) +
                                        ", but must be a PyTorch, NumPy or CuPy tensor, or have a __dlpack__ method."));
  }
  TensorView view;
  if (!framework->read_directly(object, view)) {
    try {
      kept_.push_back(framework->export_buffer(object, describe_only_ ? Use::describe : use));
    } catch (const nb::python_error& error) {
      if (error.matches(PyExc_TypeError)) throw InvalidType(message(name, nb::str(error.value()).c_str()));
      if (error.matches(PyExc_ValueError)) throw InvalidArgument(message(name, nb::str(error.value()).c_str()));
      throw;
    }
    view = nb::cast<const Buffer&>(kept_.back()).view;
  }
  view.dtype = stored_type(view.dtype);
  if (!framework_) {
    first_ = object;
    first_name_ = name;
    framework_ = framework;
    device_ = view.device;
  } else if (!framework->same_as(*framework_) && gpu_of(view.device) && view.device == device_) {
    throw InvalidType(message(name, "is of type " + kind_of(object) + " and '" + first_name_ + "' is of type " +
                                        kind_of(first_) +
                                        ", but GPU tensors must come from one framework, whose stream orders the call. "
                                        "Convert one with that framework's from_dlpack."));
  }
  return view;
}

Input Reader::integer(nb::handle number, std::string_view name) const {
  if (std::int64_t value = 0; nb::try_cast(number, value)) return value;
  if (std::uint64_t seed = 0; nb::try_cast(number, seed)) return seed;
  throw InvalidArgument(
      message(name, "is an integer of more than 64 bits. Pass it as a float, or a seed modulo 2**64."));
}

Leaf Reader::leaf(nb::handle object, std::string_view name) {
  if (object.is_none()) return std::nullopt;
  if (PyFloat_CheckExact(object.ptr())) return PyFloat_AS_DOUBLE(object.ptr());
  if (PyLong_CheckExact(object.ptr())) return integer(object, name);
  if (Framework::of(object)) {
    const TensorView view = tensor(object, name);
    return view.shape.empty() && !gpu_of(view.device) && gpu_of(device_) ? to_number(view) : Input(view);
  }
  if (const nb::object number = Framework::as_number(object); !number.is_none()) return leaf(number, name);
  throw InvalidType(message(name, "is of type " + kind_of(object) +
                                      ", but must be a PyTorch, NumPy or CuPy tensor, or have a __dlpack__ method. An "
                                      "epilogue's input may also be a real number."));
}

Tensors Reader::outputs(nb::handle out) {
  Tensors views;
  if (out.is_none()) return views;
  for (const nb::handle each : out) {
    const std::string name = nb::len(out) == 1 ? "out" : "out[" + std::to_string(views.size()) + "]";
    views.push_back(each.is_none() ? std::nullopt : std::optional(tensor(each, name, Use::write)));
  }
  return views;
}

void Reader::finish() const {
  if (!framework_->is_foreign()) return;
  const Unlocked unlocked;
  synchronize(device_);
}

}  // namespace gemmsmith::python
