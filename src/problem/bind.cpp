#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "problem/overlap.hpp"
#include "problem/ragged.hpp"
#include "problem/shapes.hpp"
#include "problem/tensor_checks.hpp"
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
      fail("{}: {} is {}, but the plan was made for {}. {}", graph.name, slot_name(graph, arguments, slot),
           given.describe(slot), problem.signature.describe(slot), remedy);
    }
  }
  fail("{}: the plan was made for {} input(s) and {} output(s), and another concat or none, but got {} and {}. {}",
       graph.name, graph.inputs.size(), graph.outputs.size(), arguments.inputs.size(), arguments.outputs.size(),
       remedy);
}

/// A number that the epilogue takes as a float may be of either kind.
void check_integers(const Validated& problem, const Arguments& arguments) {
  for (const epilogue::Port& port : problem.task.product.epilogue.inputs) {
    if (!port.on_host || port.dtype != DType::int32) continue;
    const Input& input = arguments.inputs[port.argument];
    if (port.role == epilogue::Port::Role::elements ? is_int32(input) : input.integer() != nullptr) continue;
    const Graph& graph = problem.epilogue.graph();
    fail<InvalidType>("{}: '{}' is a float or too large, but the plan was made for an integer. Make a plan for it.",
                      graph.name, graph.inputs[port.argument]);
  }
}

/// Whether each element of the input has been read by the time that the output overwrites it.
bool read_before_written(const epilogue::Program& program, int input, int output) {
  for (const epilogue::Store& store : program.stores) {
    if (store.port.argument != output) {
      if (store.initial && store.initial->argument == input) return false;
    } else if (store.port.fold == nullptr) {
      const auto is_read_elsewhere = [&](const epilogue::Port& port) {
        return port.argument == input &&
               (port.lanes != store.port.lanes || port.block || port.role != epilogue::Port::Role::elements);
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
    if (is_input && is_in_place(problem, arguments, slot - Slot::first_input, output)) return;
    if (!overlap(other, written)) return;
    fail(
        "{}: {} shares memory with {}. An output may only be an epilogue input, element for element and split in the "
        "same way. Write to another tensor.",
        graph.name, slot_name(graph, arguments, own_slot), slot_name(graph, arguments, slot));
  });
}

}  // namespace

bool is_in_place(const Validated& problem, const Arguments& arguments, int input, int output) {
  if (problem.in_one_pass) return false;  // Its first pass may write before its second reads.
  const Input& given = arguments.inputs[input];
  const TensorView& written = arguments.outputs[output];
  const epilogue::NodeList& list = problem.epilogue.graph().expanded;
  const epilogue::Operation& last = list.nodes[list.outputs[output]].operation;
  if (last.finds_scales() && last.part > 0) return false;
  if (given.is_per_group()) {
    const bool has_group_axis = arguments.k_offsets || last.per_group;
    if (!has_group_axis || !same_elements(broadcastable(given, written.shape.size()), written)) return false;
  } else if (!same_elements(*given.tensor(), written)) {
    return false;
  }
  return read_before_written(problem.task.product.epilogue, input, output);
}

void bind_number(const Graph& graph, int input, const Input& number, Bindings& bindings) {
  Binding& binding = bindings[Slot::first_input + input];
  if (const double* real = number.real()) {
    binding.real = static_cast<float>(*real);
    if (!std::isinf(binding.real) || std::isinf(*real)) return;
    fail("{}: '{}' is {}, which does not fit float32, in which epilogues compute. Rescale it, or pass infinity.",
         graph.name, graph.inputs[input], *real);
  }
  if (number.has_wrapped() && graph.input_is_used[input]) {
    fail("{}: '{}' is an integer of 2^63 or more, which only a seed may be. Pass it as a float.", graph.name,
         graph.inputs[input]);
  }
  binding = {nullptr, static_cast<float>(*number.integer()), *number.integer()};
}

Bindings bind(const Validated& problem, const Arguments& arguments) {
  const Graph& graph = problem.epilogue.graph();
  check_signature(problem, arguments);
  check_integers(problem, arguments);
  Bindings bindings;
  for_each_tensor(arguments, [&](const TensorView& tensor, int slot) {
    if (!has_usable_address(tensor)) check_address(graph.name, slot_name(graph, arguments, slot), tensor);
    bindings[slot].data = static_cast<std::byte*>(tensor.data);
  });
  for (int i = 0; i < std::ssize(arguments.inputs); ++i) {
    if (arguments.inputs[i].tensor() == nullptr) bind_number(graph, i, arguments.inputs[i], bindings);
  }
  for (int output = 0; output < std::ssize(arguments.outputs); ++output) check_sharing(problem, arguments, output);
  return bindings;
}

}  // namespace gemmsmith::problem
