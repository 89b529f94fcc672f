#include "call.hpp"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "buffer.hpp"
#include "gemmsmith/gemmsmith.hpp"

namespace gemmsmith::python {
namespace {

/// The fields of `gemmsmith._options.Options`, in order.
enum class Option : std::uint8_t {
  precision,
  max_sms,
  config,
  offsets,
  k_offsets,
  gather,
  guards_offsets,
  batch_invariant,
  count
};

bool is_sequence(nb::handle object) { return PyTuple_Check(object.ptr()) || PyList_Check(object.ptr()); }

bool is_empty(const TensorView& tensor) { return std::ranges::find(tensor.shape, 0) != tensor.shape.end(); }

/// The canonical text has a seed as the last argument of its cast.
bool is_seed(const Epilogue& epilogue, std::string_view input) {
  return epilogue.text().find(" seed=" + std::string(input) + ")") != std::string::npos;
}

/// What a uint8 tensor holds as that output, if it is part of an MX result.
std::optional<DType> bytes_of(const Epilogue& epilogue, std::size_t index) {
  for (const QuantizedOutput& output : epilogue.quantized_outputs()) {
    if (!is_mx(output.format)) continue;
    const auto values = static_cast<std::size_t>(output.values);
    if (index == values + 1) return DType::float8_e8m0fnu;
    if (index == values && output.format == Format::mxfp4) return DType::float4_e2m1fn_x2;
  }
  return std::nullopt;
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

bool has_quantized_input(const nb::tuple& inputs) {
  for (const nb::handle input : inputs) {
    if (is_quantized(input) || (is_per_group(input) && is_quantized(input.attr("tensor")))) return true;
  }
  return false;
}

Call::Call(const Request& request, bool describe_only)
    : request_(request), tensors_(request.epilogue.name, describe_only) {
  arguments_.a = tensors_.read_operand(request.a, "a");
  arguments_.b = tensors_.read_weight(request.b, "b");
  read_options();
  read_inputs();
  read_outputs();
}

void Call::read_options() {
  PyObject* const options = request_.options.ptr();
  if (options == Py_None) return;
  if (!PyTuple_Check(options) || PyTuple_GET_SIZE(options) != static_cast<Py_ssize_t>(Option::count)) {
    throw InvalidType(tensors_.message("options", "is " + shown(options) + ", but must be an Options."));
  }
  const auto get = [&](Option name) { return nb::handle(PyTuple_GET_ITEM(options, static_cast<Py_ssize_t>(name))); };
  options_ = python::read_options(tensors_, get(Option::precision), get(Option::max_sms), get(Option::config));
  options_.batch_invariant = get(Option::batch_invariant).ptr() == Py_True;
  const auto read_indices = [&](Option option, std::string_view name, std::optional<TensorView>& view) {
    if (!get(option).is_none()) view = tensors_.read(get(option), name);
  };
  read_indices(Option::offsets, "offsets", arguments_.offsets);
  read_indices(Option::k_offsets, "k_offsets", arguments_.k_offsets);
  read_indices(Option::gather, "gather", arguments_.gather);
  options_.trusts_offsets = get(Option::guards_offsets).ptr() != Py_True;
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
    if (is_per_group(input)) {
      const nb::object tensor = input.attr("tensor");
      tensors_.keep(tensor);
      return per_group(tensors_.read(tensor, name));
    }
    const nb::object number = Framework::as_number(input);
    if (!number.is_none()) return read_number(number, name);
    throw InvalidType(
        tensors_.message(name, "is of type " + kind_of(input) + ", but must be a tensor or a real number."));
  }
  const TensorView view = tensors_.read(input, name);
  const bool is_host_scalar = view.shape.empty() && !gpu_of(view.device) && gpu_of(tensors_.device());
  return is_host_scalar ? to_number(view) : Input(view);
}

Input Call::read_number(nb::handle number, std::string_view name) const {
  if (PyFloat_Check(number.ptr())) return PyFloat_AS_DOUBLE(number.ptr());
  std::int64_t value = 0;
  if (nb::try_cast(number, value)) return value;
  if (!is_seed(request_.epilogue.epilogue, name)) {
    throw InvalidArgument(tensors_.message(name, "is an integer of more than 64 bits. Pass it as a float."));
  }
  std::uint64_t seed = 0;
  if (nb::try_cast(number, seed)) return seed;
  throw InvalidArgument(tensors_.message(name, "is a seed of more than 64 bits. Pass it modulo 2**64."));
}

void Call::read_outputs() {
  const auto count = static_cast<std::size_t>(request_.epilogue.epilogue.output_count());
  const auto per_output = [&](nb::handle value, std::string_view name, bool may_repeat) {
    if (!is_sequence(value) && (count == 1 || may_repeat)) return repeated(value, count);
    if (is_sequence(value) && nb::len(value) == count) return nb::steal<nb::tuple>(PySequence_Tuple(value.ptr()));
    const std::string got = is_sequence(value) ? "has length " + std::to_string(nb::len(value)) : "is a single value";
    throw InvalidArgument(tensors_.message(name, got + ", but the number of outputs is " + std::to_string(count) +
                                                     ". Pass a tuple with one entry, which may be None, for each."));
  };
  const nb::tuple given = per_output(request_.out, "out", request_.out.is_none());
  std::optional<nb::tuple> dtypes;
  if (!request_.out_dtype.is_none()) dtypes = per_output(request_.out_dtype, "out_dtype", true);

  std::vector<OutputSpec> specs;
  arguments_.outputs.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    const auto default_spec = [&] {
      if (specs.empty()) specs = infer_outputs(request_.epilogue.epilogue, arguments_);
      options_.zero_unused_rows[i] = arguments_.offsets && !options_.trusts_offsets;
      return specs[i];
    };
    const std::string name = count == 1 ? "out" : "out[" + std::to_string(i) + "]";
    const nb::object dtype = dtypes ? nb::object((*dtypes)[i]) : nb::object(nb::none());
    arguments_.outputs.push_back(
        tensors_.output(given[i], name, dtype, default_spec, bytes_of(request_.epilogue.epilogue, i)));
  }
  for (const QuantizedOutput& output : request_.epilogue.epilogue.quantized_outputs()) {
    const Dims& shape = arguments_.outputs[static_cast<std::size_t>(output.values)].shape;
    if (!output.block || is_mx(output.format) || shape.size() >= 2) continue;
    throw InvalidArgument(tensors_.message("block", "is given for a result of " + to_string(shape) +
                                                        ", but blocks need two axes. Pass the vector as a matrix."));
  }
}

void Call::launch() {
  const Epilogue& epilogue = request_.epilogue.epilogue;
  Stream stream = tensors_.stream();
  std::optional<Plan> plan;
  {
    const Unlocked unlocked;
    plan = Plan::cached(epilogue, arguments_, options_);
    if (plan->workspace_bytes() == 0) return plan->run(arguments_, {}, stream);
  }
  const std::span<std::byte> workspace = tensors_.workspace(plan->workspace_bytes());
  const Unlocked unlocked;
  if (workspace.empty()) return fused(epilogue, arguments_, options_, stream);
  plan->run(arguments_, workspace, stream);
}

nb::tuple Call::run() {
  // A plan with nothing to do asks no back end, and only a back end knows its configs.
  if (!options_.config.empty() && std::ranges::all_of(arguments_.outputs, is_empty)) explain({});
  launch();
  return tensors_.finish();
}

Explanation Call::explain(std::string_view architecture) {
  const Unlocked unlocked;
  return gemmsmith::explain(Problem(request_.epilogue.epilogue, arguments_, options_), architecture);
}

}  // namespace gemmsmith::python
