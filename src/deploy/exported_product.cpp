#include "deploy/exported_product.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "problem/signature.hpp"

namespace gemmsmith::deploy {
namespace {

using problem::Slot;

void check_name(std::string_view name) {
  constexpr std::string_view keywords[] = {"co_await", "co_return", "co_yield", "static_assert", "thread_local"};
  const bool is_words = name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == name.npos &&
                        name.find('_') != name.npos && name.find("__") == name.npos && name[0] >= 'a' &&
                        name.back() != '_';
  const bool is_taken = name.ends_with("_t") || name.ends_with("_cast") || name.ends_with("_eq") ||
                        std::ranges::count(keywords, name) > 0;
  if (is_words && !is_taken && name.size() <= 64) return;
  fail(
      "'name' is {}, but must be two or more lower-case words joined by underscores, of at most 64 characters, and not "
      "one of C++'s own. Take one such as up_gemm.",
      quoted_text(name));
}

/// `label` is its name in errors.
Parameter parameter_of(std::string name, std::string_view label, int slot, const Input& value) {
  const TensorView* tensor = value.tensor();
  if (value.integer() != nullptr && !problem::is_int32(value))
    fail("'{}' is an integer of more than 32 bits, which cannot be exported. Pass it as a float.", label);
  if (tensor == nullptr) return {std::move(name), slot, value};
  const Dims& shape = tensor->shape;
  if (shape.size() > 2)
    fail("'{}' has {} axes, but only matrices can be exported. Use the library.", label, shape.size());
  const bool has_stride = shape.size() == 2 && shape[0] > 1 && shape[1] > 1;
  const bool is_column_major = has_stride && tensor->strides[0] == 1;
  TensorView dense(nullptr, tensor->dtype, shape, Device::cuda());
  if (is_column_major) dense.strides = {1, shape[0]};
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0) fail("'{}' is empty, which cannot be exported. Use the library.", label);
    if (shape[axis] == 1 || tensor->strides[axis] == dense.strides[axis]) continue;
    fail("'{}' has the strides {}, but must have no gaps. Give larger strides to the entry.", label,
         to_string(tensor->strides));
  }
  return {std::move(name), slot, dense, has_stride ? dense.strides[is_column_major ? 1 : 0] : 0, is_column_major};
}

}  // namespace

ExportedProduct::ExportedProduct(const work::ProductCall& call, const ExportOptions& options)
    : epilogue(call.epilogue), call_options(call.options), options(options) {
  const Arguments& arguments = call.arguments;
  check_name(options.name);
  if (!epilogue.quantized_outputs().empty()) fail("the epilogue's quantize(...) cannot be exported. Use the library.");
  if (arguments.offsets || arguments.k_offsets || arguments.gather)
    fail("'offsets', 'k_offsets' and 'gather' cannot be exported. Use the library.");
  for (const auto& [name, slot, operand] : {std::tuple("a", Slot::a, &arguments.a), {"b", Slot::b, &arguments.b}}) {
    const bool is_plain =
        operand->quantized() == nullptr && operand->sparse() == nullptr && operand->continuation() == nullptr;
    if (!is_plain || operand->shape().size() != 2 || !is_float(operand->values().dtype))
      fail("'{}' cannot be exported: only a plain matrix of bfloat16, float16 or float32 can. Use the library.", name);
    parameters.push_back(parameter_of(name, name, slot, operand->values()));
  }
  for (int i = 0; i < std::ssize(arguments.inputs); ++i)
    parameters.push_back(
        parameter_of(fmt::format("in{}", i), epilogue.inputs()[i], Slot::first_input + i, arguments.inputs[i]));
  for (int i = 0; i < std::ssize(arguments.outputs); ++i) {
    const std::string name = fmt::format("out{}", i);
    parameters.push_back(parameter_of(name, name, Slot::first_output + i, arguments.outputs[i]));
  }
  m = arguments.a.shape()[0];
  k = arguments.a.shape()[1];
  n = arguments.b.shape()[1];
}

Arguments ExportedProduct::arguments(const std::function<Input(const Parameter&)>& value_of) const {
  Arguments call;
  for (const Parameter& each : parameters) {
    const Input value = value_of(each);
    if (each.is_output()) {
      call.outputs.push_back(*value.tensor());
    } else if (each.slot >= Slot::first_input) {
      call.inputs.push_back(value);
    } else {
      (each.slot == Slot::a ? call.a : call.b) = *value.tensor();
    }
  }
  return call;
}

std::string ExportedProduct::filled(std::string_view text, std::map<std::string, std::string> values) const {
  values.insert({{"name", options.name}, {"m", std::to_string(m)}, {"n", std::to_string(n)}, {"k", std::to_string(k)}});
  std::string result;
  for (std::size_t open = 0; (open = text.find('@')) != text.npos;) {
    const std::size_t close = text.find('@', open + 1);
    result.append(text, 0, open).append(values.at(std::string(text.substr(open + 1, close - open - 1))));
    text.remove_prefix(close + 1);
  }
  return result.append(text);
}

}  // namespace gemmsmith::deploy
