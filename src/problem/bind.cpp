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

void check_signature(const Validated& problem, const Arguments& arguments) {
  thread_local Signature given;
  given.assign(arguments);
  if (problem.signature.admits(given)) return;
  const Graph& graph = problem.epilogue.graph();
  constexpr std::string_view remedy = "Make a plan for these arguments, or use Plan::cached.";
  if (arguments.inputs.size() == graph.inputs.size() && arguments.outputs.size() == graph.outputs.size()) {
    for (int slot = 0; slot < Slot::workspace; ++slot) {
      if (given.describe(slot) == problem.signature.describe(slot)) continue;
      fail("{}: {} is {}, but the plan was made for {}. {}", graph.name, slot_name(graph, slot), given.describe(slot),
           problem.signature.describe(slot), remedy);
    }
  }
  fail("{}: the plan was made for {} input(s) and {} output(s), and another concat or none, but got {} and {}. {}",
       graph.name, graph.inputs.size(), graph.outputs.size(), arguments.inputs.size(), arguments.outputs.size(),
       remedy);
}

/// A number that the epilogue takes as a float may be of either kind.
void check_integers(const Validated& problem, const Arguments& arguments) {
  for (const epilogue::Port& port : problem.product.epilogue.inputs) {
    if (!port.on_host || port.dtype != DType::int32) continue;
    const Input& input = arguments.inputs[port.argument];
    if (port.role == epilogue::Port::Role::elements ? is_int32(input) : input.integer() != nullptr) continue;
    const Graph& graph = problem.epilogue.graph();
    fail<InvalidType>("{}: '{}' is a float or too large, but the plan was made for an integer. Make a plan for it.",
                      graph.name, graph.inputs[port.argument]);
  }
}

void check_address(const Graph& graph, const TensorView& tensor, int slot) {
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  if ((address != 0 && address % size_of(tensor.dtype) == 0) || element_count(tensor.shape) == 0) return;
  fail("{}: {} starts at address {}, but it must be memory that is aligned to its {}-byte elements.", graph.name,
       slot_name(graph, slot), fmt::ptr(tensor.data), size_of(tensor.dtype));
}

/// Whether each element of the input has been read by the time that the output overwrites it.
bool read_before_written(const epilogue::Program& program, int input, int output) {
  for (const epilogue::Store& store : program.stores) {
    if (store.port.argument != output) {
      if (store.initial && store.initial->argument == input) return false;
    } else if (store.port.fold == epilogue::Fold::none) {
      const auto is_read_elsewhere = [&](const epilogue::Port& port) {
        return port.argument == input &&
               (port.lanes != store.port.lanes || port.role != epilogue::Port::Role::elements);
      };
      if (std::ranges::any_of(program.inputs, is_read_elsewhere)) return false;
    }
  }
  return true;
}

void check_sharing(const Validated& problem, const Arguments& arguments, int output) {
  const Graph& graph = problem.epilogue.graph();
  const TensorView& written = arguments.outputs[output];
  const int own_slot = Slot::first_output + output;
  for_each_tensor(arguments, [&](const TensorView& other, int slot) {
    if (slot >= own_slot) return;
    const bool is_input = slot >= Slot::first_input && slot < Slot::first_output;
    if (is_input && same_elements(other, written) &&
        read_before_written(problem.product.epilogue, slot - Slot::first_input, output)) {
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

Bindings bind(const Validated& problem, const Arguments& arguments) {
  const Graph& graph = problem.epilogue.graph();
  check_signature(problem, arguments);
  check_integers(problem, arguments);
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
