#include <algorithm>
#include <cstdlib>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "problem/overlap.hpp"
#include "problem/shapes.hpp"
#include "problem/validated.hpp"

namespace gemmsmith::problem {
namespace {

using epilogue::Graph;

template <class Visit>
void for_each_tensor(const Arguments& arguments, const Visit& visit) {
  visit(arguments.a.values(), Slot::a);
  visit(arguments.b.values(), Slot::b);
  for (int i = 0; i < std::ssize(arguments.inputs); ++i) {
    if (const TensorView* tensor = arguments.inputs[i].tensor()) visit(*tensor, Slot::first_input + i);
  }
  for (int i = 0; i < std::ssize(arguments.outputs); ++i) visit(arguments.outputs[i], Slot::first_output + i);
}

void check_address(const Graph& graph, const TensorView& tensor, int slot) {
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  if ((address != 0 && address % size_of(tensor.dtype) == 0) || element_count(tensor.shape) == 0) return;
  fail("{}: {} starts at address {}, but it must be memory that is aligned to its {}-byte elements.", graph.name,
       slot_name(graph, slot), fmt::ptr(tensor.data), size_of(tensor.dtype));
}

/// Whether each element of the input is read at the base column at which the output overwrites it.
bool read_where_written(const epilogue::Program& program, int input, int output) {
  return std::ranges::all_of(program.inputs, [&](const epilogue::Port& port) {
    return port.argument != input || std::ranges::all_of(program.stores, [&](const epilogue::Store& store) {
             return store.port.argument != output || store.port.lanes == port.lanes;
           });
  });
}

void check_sharing(const Validated& problem, const Arguments& arguments, int output) {
  const Graph& graph = problem.epilogue.graph();
  const TensorView& written = arguments.outputs[output];
  const int own_slot = Slot::first_output + output;
  for_each_tensor(arguments, [&](const TensorView& other, int slot) {
    if (slot >= own_slot) return;
    const bool is_input = slot >= Slot::first_input && slot < Slot::first_output;
    if (is_input && same_elements(other, written) &&
        read_where_written(problem.product.epilogue, slot - Slot::first_input, output)) {
      return;
    }
    if (!overlap(other, written)) return;
    fail(
        "{}: {} shares memory with {}. An output may only be an epilogue input, element for element and split in the "
        "same way. Write to another tensor.",
        graph.name, slot_name(graph, own_slot), slot_name(graph, slot));
  });
}

}  // namespace

void Signature::assign(const Arguments& arguments) {
  words_.assign({std::ssize(arguments.inputs), std::ssize(arguments.outputs)});
  aligned_ = 0;
  for (const Input& input : arguments.inputs) {
    words_.push_back(input.tensor() != nullptr ? 0 : is_int32(input) ? 1 : 2);
  }
  for_each_tensor(arguments, [this](const TensorView& tensor, int slot) { add(tensor, slot); });
}

void Signature::add(const TensorView& tensor, int slot) {
  words_.insert(words_.end(), {static_cast<int>(tensor.dtype), static_cast<int>(tensor.device.kind),
                               tensor.device.index, tensor.shape.size(), tensor.strides.size()});
  for (int axis = 0; axis < tensor.shape.size(); ++axis) {
    words_.push_back(tensor.shape[axis]);
    words_.push_back(tensor.shape[axis] > 1 ? tensor.strides[axis] : 0);
  }
  if (slot < Slot::count && reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0) aligned_ |= 1ULL << slot;
}

std::size_t Signature::hash() const {
  const std::string_view bytes(reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(std::int64_t));
  return std::hash<std::string_view>()(bytes) ^ aligned_;
}

Bindings bind(const Validated& problem, const Arguments& arguments) {
  const Graph& graph = problem.epilogue.graph();
  thread_local Signature signature;
  signature.assign(arguments);
  if (!problem.signature.admits(signature)) {
    fail(
        "{}: the arguments differ from those that the plan was made for, in number, type, device, shape, strides or "
        "16-byte alignment. Make a plan for them, or use Plan::cached.",
        graph.name);
  }
  Bindings bindings;
  for_each_tensor(arguments, [&](const TensorView& tensor, int slot) {
    check_address(graph, tensor, slot);
    bindings[slot].data = static_cast<std::byte*>(tensor.data);
  });
  for (int i = 0; i < std::ssize(arguments.inputs); ++i) {
    Binding& binding = bindings[Slot::first_input + i];
    if (const double* real = arguments.inputs[i].real()) binding.real = static_cast<float>(*real);
    if (const std::int64_t* integer = arguments.inputs[i].integer()) {
      binding = {nullptr, static_cast<float>(*integer), *integer};
    }
  }
  for (int output = 0; output < std::ssize(arguments.outputs); ++output) check_sharing(problem, arguments, output);
  return bindings;
}

}  // namespace gemmsmith::problem
