#include "tensors.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <climits>
#include <cstdint>
#include <utility>

#include "buffer.hpp"
#include "gemmsmith/gemmsmith.hpp"

namespace gemmsmith::python {
namespace {

bool is_text(nb::handle object, const char* text) {
  return PyUnicode_Check(object.ptr()) && PyUnicode_CompareWithASCIIString(object.ptr(), text) == 0;
}

DType dtype_named(nb::handle name) { return parse_dtype(nb::cast<std::string_view>(name)); }

/// `type` is guarded by the GIL, and never released, because that would happen after the interpreter has gone.
bool is_instance(nb::handle object, nb::handle& type, const char* module, const char* name) {
  if (!type) type = nb::object(nb::module_::import_(module).attr(name)).release();
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

bool is_packed(nb::handle object) {
  static nb::handle type;
  return is_instance(object, type, "gemmsmith._packed", "Packed");
}

bool is_sparse(nb::handle object) {
  static nb::handle type;
  return is_instance(object, type, "gemmsmith._sparse", "Sparse24");
}

}  // namespace

bool is_quantized(nb::handle object) {
  static nb::handle type;
  return is_instance(object, type, "gemmsmith._quantized", "Quantized");
}

bool is_concat(nb::handle object) {
  static nb::handle type;
  return is_instance(object, type, "gemmsmith._concat", "Concat");
}

bool is_per_group(nb::handle object) {
  static nb::handle type;
  return is_instance(object, type, "gemmsmith._per_group", "PerGroup");
}

std::optional<Block> read_block(nb::handle block) {
  if (block.is_none()) return std::nullopt;
  const auto [rows, columns] = nb::cast<std::pair<std::int64_t, std::int64_t>>(block);
  return Block{rows, columns};
}

std::string kind_of(nb::handle object) { return Py_TYPE(object.ptr())->tp_name; }
std::string shown(nb::handle object) { return nb::repr(object).c_str(); }

std::string Tensors::message(std::string_view name, const std::string& predicate) const {
  return std::string(call_) + ": '" + std::string(name) + "' " + predicate;
}

TensorView Tensors::read(nb::handle tensor, std::string_view name, Use use, std::optional<DType> bytes_as) {
  const Framework* framework = Framework::of(tensor);
  if (!framework) {
    throw InvalidType(message(name, "is of type " + kind_of(tensor) +
                                        ", but must be a PyTorch, NumPy or CuPy tensor, or have a __dlpack__ method."));
  }
  needs_gradient_ = needs_gradient_ || framework->needs_gradient(tensor);

  TensorView view;
  if (!framework->read_directly(tensor, view)) {
    try {
      keep(framework->export_buffer(tensor, describe_only_ ? Use::describe : use));
    } catch (const nb::python_error& error) {
      if (error.matches(PyExc_TypeError)) throw InvalidType(message(name, nb::str(error.value()).c_str()));
      if (error.matches(PyExc_ValueError)) throw InvalidArgument(message(name, nb::str(error.value()).c_str()));
      throw;
    }
    view = nb::cast<const Buffer&>(kept_.back()).view;
  }
  if (stored_type(view.dtype) == DType::uint8) {
    if (!bytes_as) {
      throw InvalidType(message(name, "is " + std::string(to_string(view.dtype)) +
                                          ", which only holds the parts of a gs.Quantized. Make one, or convert it."));
    }
    view.dtype = *bytes_as;
  }
  if (!framework_) {
    first_ = tensor;
    first_name_ = name;
    framework_ = framework;
    device_ = view.device;
  } else if (!framework->same_as(*framework_) && gpu_of(view.device) && view.device == device_) {
    throw InvalidType(message(name, "is of type " + kind_of(tensor) + " and '" + first_name_ + "' is of type " +
                                        kind_of(first_) +
                                        ", but GPU tensors must come from one framework, whose stream orders the call. "
                                        "Convert one with that framework's from_dlpack."));
  }
  return view;
}

nb::handle Tensors::held(nb::handle object, nb::handle attribute) {
  keep(object.attr(attribute));
  return kept_.back();
}

Quantized Tensors::read_quantized(nb::handle object, std::string_view name, Use use) {
  static const nb::handle values = PyUnicode_InternFromString("values"), scales = PyUnicode_InternFromString("scales"),
                          block = PyUnicode_InternFromString("block"),
                          zero_point = PyUnicode_InternFromString("zero_point"),
                          origin = PyUnicode_InternFromString("_origin");
  const std::string prefix(name);
  if (use == Use::read && !object.attr(origin).is_none() && !needs_gradient_) {
    needs_gradient_ = nb::cast<bool>(nb::module_::import_("gemmsmith._quantized").attr("has_origin")(object));
  }
  Quantized result{read(held(object, values), prefix + ".values", use, DType::float4_e2m1fn_x2),
                   read(held(object, scales), prefix + ".scales", use, DType::float8_e8m0fnu),
                   read_block(object.attr(block))};
  if (const nb::handle tensor = held(object, zero_point); !tensor.is_none()) {
    result.zero_point = read(tensor, prefix + ".zero_point", use);
  }
  return result;
}

Sparse24 Tensors::read_sparse(nb::handle object, std::string_view name) {
  static const nb::handle values = PyUnicode_InternFromString("_values"),
                          positions = PyUnicode_InternFromString("_positions"),
                          scales = PyUnicode_InternFromString("_scales"), block = PyUnicode_InternFromString("_block"),
                          depth = PyUnicode_InternFromString("_depth"),
                          is_transposed = PyUnicode_InternFromString("_is_transposed");
  TensorView lines = read(held(object, values), name);
  const auto kept = nb::cast<std::int64_t>(object.attr(depth)) / 2;
  if (lines.shape.size() < 2 || kept > lines.shape[-1]) {
    throw InvalidArgument(message(name, "holds values of " + to_string(lines.shape) + ", but each line needs " +
                                            std::to_string(kept) + ". Make it with gs.sparse24."));
  }
  lines.shape[-1] = kept;
  const Sparse24 weight{lines.transposed(), read(held(object, positions), name),
                        read_optional(held(object, scales), name), read_block(object.attr(block))};
  return object.attr(is_transposed).ptr() == Py_True ? weight.transposed() : weight;
}

Operand Tensors::read_operand(nb::handle object, std::string_view name) {
  if (is_sparse(object)) return read_sparse(object, name);
  return is_quantized(object) ? Operand(read_quantized(object, name)) : Operand(read(object, name));
}

Operand Tensors::read_weight(nb::handle object, std::string_view name) {
  static const nb::handle operand = PyUnicode_InternFromString("_operand");
  if (is_packed(object)) object = held(object, operand);
  if (!is_concat(object)) return read_operand(object, name);
  const nb::tuple parts(object.attr("parts"));
  keep(parts);  // Another thread could replace them while the call runs.
  const Operand first = read_operand(parts[0], std::string(name) + ".parts[0]");
  const Operand second = read_operand(parts[1], std::string(name) + ".parts[1]");
  const int axis = nb::cast<int>(object.attr("axis"));
  if (!first.sparse() != !second.sparse()) {
    throw InvalidType(message(name, "joins a sparse and a dense weight, but both or neither must be. Use to_dense."));
  }
  if (first.sparse()) return concat(*first.sparse(), *second.sparse(), axis);
  if (!first.quantized() != !second.quantized()) {
    throw InvalidType(message(name,
                              "joins a Quantized and a plain tensor, but its parts must be of one kind. "
                              "Make the plain one a Quantized with a scale of 1."));
  }
  return first.quantized() ? concat(*first.quantized(), *second.quantized(), axis)
                           : concat(first.values(), second.values(), axis);
}

TensorView Tensors::new_output(OutputSpec spec, nb::handle dtype) {
  if (!dtype.is_none() && dtype_named(dtype) != stored_type(spec.dtype)) spec.dtype = dtype_named(dtype);
  if (describe_only_) {
    return spec.strides.empty() ? TensorView(nullptr, spec.dtype, spec.shape, device_)
                                : TensorView(nullptr, spec.dtype, spec.shape, spec.strides, device_);
  }
  const DType own = std::exchange(spec.dtype, stored_type(spec.dtype));
  outputs_.push_back({framework_->empty(first_, spec, device_), true});
  return read(outputs_.back().tensor, "out", Use::write, own);
}

TensorView Tensors::given_output(nb::handle tensor, std::string_view name, nb::handle dtype,
                                 std::optional<DType> bytes_as) {
  if (is_quantized(tensor)) {
    throw InvalidType(message(name,
                              "is a Quantized, but that output has no scales. Pass a tensor, or return "
                              "gs.quantize(...) from a function under gs.fuse."));
  }
  const TensorView view = read(tensor, name, Use::write, bytes_as);
  if (!dtype.is_none() && stored_type(view.dtype) != dtype_named(dtype)) {
    throw InvalidType(message(name, "is " + std::string(to_string(view.dtype)) + ", but 'out_dtype' asks for " +
                                        std::string(to_string(dtype_named(dtype))) + ". Leave 'out_dtype' out."));
  }
  outputs_.push_back({nb::borrow(tensor), false});
  return view;
}

std::span<std::byte> Tensors::workspace(std::size_t bytes) {
  if (bytes == 0) return {};
  // The framework's allocator orders reuse on this stream, so the memory may be released once the work is enqueued.
  const nb::object memory = framework_->workspace(first_, bytes);
  if (memory.is_none()) return {};
  keep(memory);
  return {static_cast<std::byte*>(read(memory, "workspace", Use::write).data), bytes};
}

nb::tuple Tensors::finish() {
  const bool is_foreign = framework_->is_foreign();
  if (is_foreign) {
    const Unlocked unlocked;
    synchronize(device_);
  }
  nb::tuple_builder results(outputs_.size());
  for (const auto& [tensor, is_new] : outputs_) {
    if (!is_new) Framework::of(tensor)->mark_written(nb::make_tuple(tensor));
    results.put(is_new && is_foreign ? framework_->adopt(first_, tensor) : tensor);
  }
  return results.commit();
}

Options read_options(const Tensors& tensors, nb::handle precision, nb::handle max_sms, nb::handle config) {
  Options options;
  if (is_text(precision, "fast")) {
    options.precision = Precision::fast;
  } else if (is_text(precision, "tf32")) {
    options.precision = Precision::tf32;
  } else if (!is_text(precision, "default")) {
    throw InvalidArgument(
        tensors.message("precision", "is " + shown(precision) + ", but must be 'default', 'tf32' or 'fast'."));
  }
  if (!max_sms.is_none()) {
    if (!PyIndex_Check(max_sms.ptr()) || PyBool_Check(max_sms.ptr())) {
      throw InvalidType(tensors.message("max_sms", "is " + shown(max_sms) + ", but must be an integer or None."));
    }
    const Py_ssize_t value = PyNumber_AsSsize_t(max_sms.ptr(), nullptr);
    if (PyErr_Occurred()) throw nb::python_error();
    options.max_sms = static_cast<int>(std::clamp<Py_ssize_t>(value, INT_MIN, INT_MAX));
  }
  if (!config.is_none() && !nb::try_cast(config, options.config)) {
    throw InvalidType(
        tensors.message("config", "is " + shown(config) + ", but must be None or a name that explain() prints."));
  }
  return options;
}

}  // namespace gemmsmith::python
