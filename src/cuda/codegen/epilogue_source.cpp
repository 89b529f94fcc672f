#include <fmt/ranges.h>

#include <bit>

#include "cuda/codegen/source.hpp"

namespace gemmsmith::cuda {
namespace {

using epilogue::Instruction;
using epilogue::Type;
using Kind = Instruction::Kind;

std::string_view name_of(Access access) {
  constexpr std::string_view names[] = {"host_number",   "direct",   "counter",           "reduced",     "folded",
                                        "vector",        "adjacent", "per_run",           "last_output", "row_vector",
                                        "column_vector", "staged",   "staged_transposed", "shifted"};
  static_assert(std::size(names) == static_cast<int>(Access::shifted) + 1);
  return names[static_cast<int>(access)];
}

std::string_view name_of(Type type) { return type == Type::real ? "float" : type == Type::integer ? "int" : "bool"; }

std::string fold_members(const epilogue::Port& port) {
  if (port.fold == nullptr) return "";
  const Type reals[] = {Type::real, Type::real};
  return fmt::format(
      "  static constexpr u32 identity = {:#x};\n  static GEMMSMITH_DEVICE float combine(float a, float b) {{ return "
      "{}; }}\n",
      std::bit_cast<std::uint32_t>(port.fold->identity),
      fmt::format(fmt::runtime(epilogue::find_primitive(port.fold->combine, reals)->device), "a", "b"));
}

/// `scales` counts the quantizing stores so far.
std::string output_members(const epilogue::Store& store, int& scales) {
  std::string text = fmt::format("  static constexpr bool quantizes = {};\n", store.quantizing.has_value());
  if (store.quantizing) {
    text += fmt::format(
        "  using Scales = OutputScale{};\n  static constexpr int block_columns = {};\n  static constexpr float floor = "
        "{:a}F;\n  static constexpr bool "
        "power_of_two = {};\n",
        scales++, store.quantizing->columns, store.quantizing->floor, store.quantizing->power_of_two);
  }
  if (store.port.fold == nullptr) return text;
  return text + fold_members(store.port) +
         fmt::format("  static constexpr bool across_rows = {}, across_columns = {};\n", store.across_rows,
                     store.across_columns);
}

/// Returns a struct for each of a step's tensors, and adds to `lists` a `PortList` of each kind.
std::string declare_ports(const Step& step, std::string& lists) {
  const epilogue::Program& program = step.product.epilogue;
  std::string structs;
  int number = 0, map = 0, edge_map = step.tensors.count_maps(&KernelTensor::box), scales = 0;
  for (const auto& [kind, tensors] : step.tensors.lists()) {
    std::vector<std::string> names;
    int word = 0;
    for (const KernelTensor& tensor : tensors) {
      const std::size_t i = names.size();
      const DType dtype = tensor.matrix.dtype;
      const std::string members = kind == "Input"    ? fold_members(program.inputs[i])
                                  : kind == "Output" ? output_members(program.stores[i], scales)
                                                     : "";
      const std::string text = fmt::format(
          "struct {} {{\n  using Element = {};\n  static constexpr Access access = Access::{};\n"
          "  static constexpr int lanes = {}, word = {}, tensor = {}, map = {}, edge_map = {}, offset = {};\n"
          "  static constexpr bool blocked = {}, gathered = {}, fragment_order = {};\n{}}};\n\n",
          names.emplace_back(fmt::format("{}{}", kind, i)), dtype == DType::boolean ? "boolean" : to_string(dtype),
          name_of(tensor.access), tensor.lanes, word, number++, tensor.box ? map++ : -1, tensor.edge ? edge_map++ : -1,
          tensor.offset, tensor.matrix.blocks != problem::Blocks(), tensor.matrix.gathered,
          tensor.matrix.fragment_order, members);
      if (!kind.empty()) structs += text;
      word += tensor.lanes;
    }
    if (!kind.empty()) lists += fmt::format("  using {}s = PortList<{}>;\n", kind, fmt::join(names, ", "));
  }
  return structs;
}

std::string from_word(Type type, std::string_view word) {
  return fmt::format("{}({})", type == Type::real ? "__uint_as_float" : name_of(type), word);
}

std::string expression(const Instruction& instruction) {
  switch (instruction.kind) {
    case Kind::acc:
      return fmt::format("{}(acc[{}])", instruction.type == Type::integer ? "__float_as_int" : "", instruction.lane);
    case Kind::input:
      return from_word(instruction.type, fmt::format("in[Input{}::word + {}]", instruction.port, instruction.lane));
    case Kind::constant: return from_word(instruction.type, fmt::format("0x{:X}U", instruction.bits));
    case Kind::row: return "at.row";
    case Kind::column: return "at.column";
    case Kind::width: return "at.width";
    case Kind::primitive: break;
  }
  const auto operand = [&](int i) { return fmt::format("v{}", instruction.operands[i]); };
  return fmt::format(fmt::runtime(instruction.primitive->device), operand(0), operand(1), operand(2), operand(3));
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
  std::string lists;
  std::string structs = declare_ports(step, lists);
  std::vector<std::string> folds;
  std::size_t first_tensor = step.tensors.all().size() - step.tensors.of_folds.size();
  for (const Step& fold : step.folds) {
    structs +=
        fmt::format("struct {} {{\nstatic constexpr int first_tensor = {};\nstruct Config {{\n{}}};\n\n{}}};\n\n",
                    folds.emplace_back(fmt::format("Fold{}", folds.size())), first_tensor, fold.kernel.members,
                    epilogue_source(fold));
    first_tensor += fold.tensors.all().size();
  }
  lists += fmt::format("  using Folds = FoldList<{}>;\n", fmt::join(folds, ", "));
  return fmt::format(
      "{}struct Epilogue {{\n{}\n"
      "  static GEMMSMITH_DEVICE void apply(Position at, const float* acc, const u32* in, u32* out) {{\n"
      "{}  }}\n}};\n",
      structs, lists, body(step.product.epilogue));
}

}  // namespace gemmsmith::cuda
