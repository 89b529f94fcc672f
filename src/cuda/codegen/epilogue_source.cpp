#include "cuda/codegen/epilogue_source.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <span>

namespace gemmsmith::cuda {
namespace {

using epilogue::Instruction;
using epilogue::Type;
using Kind = Instruction::Kind;

std::string_view name_of(Access access) {
  switch (access) {
    case Access::host_number: return "host_number";
    case Access::direct: return "direct";
    case Access::counter: return "counter";
    case Access::reduced: return "reduced";
    case Access::folded: return "folded";
    case Access::vector: return "vector";
    case Access::row_vector: return "row_vector";
    case Access::column_vector: return "column_vector";
    case Access::staged: return "staged";
    case Access::staged_transposed: return "staged_transposed";
  }
  return {};
}

std::string_view name_of(Type type) { return type == Type::real ? "float" : type == Type::integer ? "int" : "bool"; }

/// The members that only a port of a reduction has.
std::string fold_members(const epilogue::Program& program, Access access, std::size_t port) {
  if (access == Access::folded) {
    return fmt::format("  static constexpr bool takes_maximum = {};\n",
                       program.inputs[port].fold == epilogue::Fold::maximum);
  }
  if (access != Access::reduced) return "";
  const epilogue::Store& store = program.stores[port];
  return fmt::format("  static constexpr bool takes_maximum = {}, across_rows = {}, across_columns = {};\n",
                     store.port.fold == epilogue::Fold::maximum, store.across_rows, store.across_columns);
}

/// Appends the structs of `count` tensors from `first` on to `text`, and returns their names.
std::vector<std::string> declare_ports(const Step& step, std::string_view kind, std::size_t first, std::size_t count,
                                       std::string& text) {
  std::vector<std::string> names;
  int word = 0;
  for (std::size_t index = first; index < first + count; ++index) {
    const KernelTensor& tensor = step.tensors[index];
    const auto map = std::ranges::count_if(std::span(step.tensors).first(index),
                                           [](const KernelTensor& earlier) { return earlier.box.has_value(); });
    const DType dtype = tensor.matrix.dtype;
    text += fmt::format(
        "struct {} {{\n  using Element = {};\n  static constexpr Access access = Access::{};\n"
        "  static constexpr int lanes = {}, word = {}, tensor = {}, map = {}, offset = {};\n{}}};\n\n",
        names.emplace_back(fmt::format("{}{}", kind, names.size())),
        dtype == DType::boolean ? "boolean" : to_string(dtype), name_of(tensor.access), tensor.lanes, word, index,
        tensor.box ? map : -1, tensor.offset, fold_members(step.product.epilogue, tensor.access, index - first));
    word += tensor.lanes;
  }
  return names;
}

std::string from_word(Type type, std::string_view word) {
  return fmt::format("{}({})", type == Type::real ? "__uint_as_float" : name_of(type), word);
}

std::string expression(const Instruction& instruction) {
  switch (instruction.kind) {
    case Kind::acc: return fmt::format("acc[{}]", instruction.lane);
    case Kind::input:
      return from_word(instruction.type, fmt::format("in[Input{}::word + {}]", instruction.port, instruction.lane));
    case Kind::constant: return from_word(instruction.type, fmt::format("0x{:X}U", instruction.bits));
    case Kind::row: return "at.row";
    case Kind::column: return "at.column";
    case Kind::width: return "at.width";
    case Kind::primitive: break;
  }
  const auto operand = [&](int i) { return fmt::format("v{}", instruction.operands[i]); };
  return fmt::format(fmt::runtime(instruction.primitive->device), operand(0), operand(1), operand(2));
}

std::string body(const epilogue::Program& program) {
  std::string text;
  for (std::size_t i = 0; i < program.code.size(); ++i) {
    const Instruction& instruction = program.code[i];
    const bool is_real_constant = instruction.kind == Kind::constant && instruction.type == Type::real;
    text += fmt::format("    const {} v{} = {};{}\n", name_of(instruction.type), i, expression(instruction),
                        is_real_constant ? fmt::format("  // {}", std::bit_cast<float>(instruction.bits)) : "");
  }
  for (std::size_t port = 0; port < program.stores.size(); ++port) {
    int lane = 0;
    for (const int value : program.stores[port].values) {
      text += fmt::format("    out[Output{}::word + {}] = {}(v{});\n", port, lane++,
                          program.code[value].type == Type::real ? "__float_as_uint" : "u32", value);
    }
  }
  return text;
}

}  // namespace

std::string epilogue_source(const Step& step) {
  const std::size_t inputs = step.product.inputs.size();
  const std::size_t outputs = step.product.outputs.size();
  const std::size_t operands = step.tensors.size() - inputs - outputs;
  std::string text;
  const std::vector<std::string> source_names =
      declare_ports(step, "Source", 0, step.product.row_sum ? operands : 0, text);
  const std::vector<std::string> input_names = declare_ports(step, "Input", operands, inputs, text);
  const std::vector<std::string> output_names = declare_ports(step, "Output", operands + inputs, outputs, text);
  return text + fmt::format(
                    "struct Epilogue {{\n  using Sources = PortList<{}>;\n  using Inputs = PortList<{}>;\n  using "
                    "Outputs = PortList<{}>;\n\n"
                    "  static GEMMSMITH_DEVICE void apply(Position at, const float* acc, const u32* in, u32* out) {{\n"
                    "{}  }}\n}};\n",
                    fmt::join(source_names, ", "), fmt::join(input_names, ", "), fmt::join(output_names, ", "),
                    body(step.product.epilogue));
}

}  // namespace gemmsmith::cuda
