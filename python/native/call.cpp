#include "call.hpp"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <climits>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>

#include "buffer.hpp"
#include "gemmsmith/gemmsmith.hpp"

namespace gemmsmith::python {
namespace {

std::string kind_of(nb::handle object) { return Py_TYPE(object.ptr())->tp_name; }
std::string shown(nb::handle object) { return nb::repr(object).c_str(); }

bool is_text(nb::handle object, const char* text) {
  return PyUnicode_Check(object.ptr()) && PyUnicode_CompareWithASCIIString(object.ptr(), text) == 0;
}

bool is_sequence(nb::handle object) { return PyTuple_Check(object.ptr()) || PyList_Check(object.ptr()); }

bool is_concat(nb::handle object) {
  // Guarded by the GIL, and never released, because that would happen after the interpreter has gone.
  static nb::handle type;
  if (!type) type = nb::object(nb::module_::import_("gemmsmith._concat").attr("Concat")).release();
  return nb::isinstance(object, type);
}

/// The canonical text has a seed as the last argument of its cast.
bool is_seed(const Epilogue& epilogue, std::string_view input) {
  return epilogue.text().find(" seed=" + std::string(input) + ")") != std::string::npos;
}

nb::tuple repeated(nb::handle value, std::size_t count) {
  nb::tuple_builder values(count);
  for (std::size_t i = 0; i < count; ++i) values.put(value);
  return values.commit();
}

template <class Element>
Element load(const TensorView& scalar) {
  Element value;
  std::memcpy(&value, scalar.data, sizeof value);
  return value;
}

/// The value of a tensor with no axes on the CPU.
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

Call::Call(const Request& request, bool describe_only) : request_(request), describe_only_(describe_only) {
  read_options();
  arguments_.a = read_tensor(request.a, "a", Use::read);
  arguments_.b = read_weight();
  read_inputs();
  read_outputs();
}

std::string Call::message(std::string_view name, const std::string& predicate) const {
  return request_.epilogue.name + ": '" + std::string(name) + "' " + predicate;
}

void Call::read_options() {
  if (is_text(request_.precision, "fast")) {
    options_.precision = Precision::fast;
  } else if (!is_text(request_.precision, "default")) {
    throw InvalidArgument(
        message("precision", "is " + shown(request_.precision) + ", but must be 'default' or 'fast'."));
  }
  if (const nb::handle count = request_.max_sms; !count.is_none()) {
    if (!PyIndex_Check(count.ptr()) || PyBool_Check(count.ptr())) {
      throw InvalidType(message("max_sms", "is " + shown(count) + ", but must be an integer or None."));
    }
    const Py_ssize_t value = PyNumber_AsSsize_t(count.ptr(), nullptr);
    if (PyErr_Occurred()) throw nb::python_error();
    options_.max_sms = static_cast<int>(std::clamp<Py_ssize_t>(value, INT_MIN, INT_MAX));
  }
  if (const nb::handle name = request_.config; !name.is_none() && !nb::try_cast(name, options_.config)) {
    throw InvalidType(message("config", "is " + shown(name) + ", but must be None or a name that explain() prints."));
  }
}

TensorView Call::read_tensor(nb::handle tensor, std::string_view name, Use use) {
  const Framework* framework = Framework::of(tensor);
  if (!framework) {
    throw InvalidType(message(name, "is of type " + kind_of(tensor) +
                                        ", but must be a PyTorch, NumPy or CuPy tensor, or have a __dlpack__ method."));
  }
  if (!framework_) framework_ = framework;
  needs_gradient_ = needs_gradient_ || framework->needs_gradient(tensor);

  TensorView view;
  if (!framework->read_directly(tensor, view)) {
    try {
      buffers_.push_back(framework->export_buffer(tensor, describe_only_ ? Use::describe : use));
    } catch (const nb::python_error& error) {
      if (error.matches(PyExc_TypeError)) throw InvalidType(message(name, nb::str(error.value()).c_str()));
      if (error.matches(PyExc_ValueError)) throw InvalidArgument(message(name, nb::str(error.value()).c_str()));
      throw;
    }
    view = nb::cast<const Buffer&>(buffers_.back()).view;
  }
  if (!framework->same_as(*framework_) && gpu_of(view.device) && view.device == device()) {
    throw InvalidType(message(name, "is of type " + kind_of(tensor) + " and 'a' is of type " + kind_of(request_.a) +
                                        ", but GPU tensors must come from one framework, whose stream orders the call. "
                                        "Convert one with that framework's from_dlpack."));
  }
  return view;
}

Operand Call::read_weight() {
  const nb::handle b = request_.b;
  if (Framework::of(b) || !is_concat(b)) return read_tensor(b, "b", Use::read);
  const nb::tuple parts(b.attr("parts"));
  buffers_.push_back(parts);  // Another thread could replace them while the call runs.
  const TensorView first = read_tensor(parts[0], "b.parts[0]", Use::read);
  return concat(first, read_tensor(parts[1], "b.parts[1]", Use::read), nb::cast<int>(b.attr("axis")));
}

void Call::read_inputs() {
  const std::vector<std::string>& names = request_.epilogue.epilogue.inputs();
  if (request_.inputs.size() != names.size()) {
    std::string expected = "a, b";
    for (const std::string& name : names) expected += ", " + name;
    throw InvalidType(request_.epilogue.name + ": got " + std::to_string(request_.inputs.size() + 2) +
                      " positional arguments, but takes (" + expected + ").");
  }
  arguments_.inputs.reserve(names.size());
  for (std::size_t i = 0; i < names.size(); ++i) arguments_.inputs.push_back(read_input(request_.inputs[i], names[i]));
}

Input Call::read_input(nb::handle input, std::string_view name) {
  if (PyFloat_CheckExact(input.ptr()) || PyLong_CheckExact(input.ptr())) return read_number(input, name);
  if (!Framework::of(input)) {
    const nb::object number = Framework::as_number(input);
    if (!number.is_none()) return read_number(number, name);
    throw InvalidType(message(name, "is of type " + kind_of(input) + ", but must be a tensor or a real number."));
  }
  const TensorView view = read_tensor(input, name, Use::read);
  const bool is_host_scalar = view.shape.empty() && !gpu_of(view.device) && gpu_of(device());
  return is_host_scalar ? to_number(view) : Input(view);
}

Input Call::read_number(nb::handle number, std::string_view name) const {
  if (PyFloat_Check(number.ptr())) return PyFloat_AS_DOUBLE(number.ptr());
  std::int64_t value = 0;
  if (nb::try_cast(number, value)) return value;
  if (!is_seed(request_.epilogue.epilogue, name)) {
    throw InvalidArgument(message(name, "is an integer of more than 64 bits. Pass it as a float."));
  }
  std::uint64_t seed = 0;
  if (nb::try_cast(number, seed)) return seed;
  throw InvalidArgument(message(name, "is a seed of more than 64 bits. Pass it modulo 2**64."));
}

void Call::read_outputs() {
  const auto count = static_cast<std::size_t>(request_.epilogue.epilogue.output_count());
  const auto per_output = [&](nb::handle value, std::string_view name, bool may_repeat) {
    if (!is_sequence(value) && (count == 1 || may_repeat)) return repeated(value, count);
    if (is_sequence(value) && nb::len(value) == count) return nb::steal<nb::tuple>(PySequence_Tuple(value.ptr()));
    const std::string got = is_sequence(value) ? "has length " + std::to_string(nb::len(value)) : "is a single value";
    throw InvalidArgument(message(name, got + ", but the number of outputs is " + std::to_string(count) +
                                            ". Pass a tuple with one entry, which may be None, for each."));
  };
  given_ = per_output(request_.out, "out", request_.out.is_none());
  std::optional<nb::tuple> dtypes;
  if (!request_.out_dtype.is_none()) dtypes = per_output(request_.out_dtype, "out_dtype", true);

  std::vector<OutputSpec> specs;
  nb::tuple_builder outputs(count);
  arguments_.outputs.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    const std::string name = count == 1 ? "out" : "out[" + std::to_string(i) + "]";
    std::optional<DType> dtype;
    if (dtypes && !(*dtypes)[i].is_none()) dtype = parse_dtype(nb::cast<std::string>((*dtypes)[i]));

    nb::object output = given_[i];
    if (output.is_none()) {
      if (specs.empty()) specs = infer_outputs(request_.epilogue.epilogue, arguments_);
      specs[i].dtype = dtype.value_or(specs[i].dtype);
      if (!describe_only_) output = framework_->empty(request_.a, specs[i], device());
    }
    const TensorView& view =
        arguments_.outputs.emplace_back(output.is_none() ? TensorView(nullptr, specs[i].dtype, specs[i].shape, device())
                                                         : read_tensor(output, name, Use::write));
    if (dtype && view.dtype != *dtype) {
      throw InvalidType(message(name, "is " + std::string(to_string(view.dtype)) + ", but 'out_dtype' asks for " +
                                          std::string(to_string(*dtype)) + ". Leave 'out_dtype' out."));
    }
    outputs.put(output);
  }
  outputs_ = outputs.commit();
}

void Call::launch() {
  const Epilogue& epilogue = request_.epilogue.epilogue;
  Stream stream = framework_->stream(device());
  std::optional<Plan> plan;
  {
    const nb::gil_scoped_release unlocked;
    plan = Plan::cached(epilogue, arguments_, options_);
    if (plan->workspace_bytes() == 0) return plan->run(arguments_, {}, stream);
  }
  // The framework's allocator orders reuse on this stream, so the workspace may be released once the work is enqueued.
  const nb::object workspace = framework_->workspace(request_.a, plan->workspace_bytes());
  void* memory = workspace.is_none() ? nullptr : read_tensor(workspace, "workspace", Use::write).data;
  const nb::gil_scoped_release unlocked;
  if (!memory) return fused(epilogue, arguments_, options_, stream);
  plan->run(arguments_, std::span(static_cast<std::byte*>(memory), plan->workspace_bytes()), stream);
}

nb::tuple Call::run() {
  launch();
  if (!request_.out.is_none()) {
    for (const nb::handle tensor : given_) {
      if (!tensor.is_none()) Framework::of(tensor)->mark_written(given_.size() == 1 ? given_ : repeated(tensor, 1));
    }
  }
  if (!framework_->is_foreign()) return outputs_;
  {
    const nb::gil_scoped_release unlocked;
    synchronize(device());
  }
  nb::tuple_builder adopted(outputs_.size());
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    const nb::object output = outputs_[i];
    adopted.put(given_[i].is_none() ? framework_->adopt(request_.a, output) : output);
  }
  return adopted.commit();
}

Explanation Call::explain(std::string_view architecture) {
  const nb::gil_scoped_release unlocked;
  return gemmsmith::explain(Problem(request_.epilogue.epilogue, arguments_, options_), architecture);
}

}  // namespace gemmsmith::python
