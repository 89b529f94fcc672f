#include "cuda/codegen/epilogue_source.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <span>

#include "cuda/plan/operand_formats.hpp"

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
    case Access::per_run: return "per_run";
    case Access::row_vector: return "row_vector";
    case Access::column_vector: return "column_vector";
    case Access::staged: return "staged";
    case Access::staged_transposed: return "staged_transposed";
  }
  return {};
}

std::string_view name_of(Type type) { return type == Type::real ? "float" : type == Type::integer ? "int" : "bool"; }

/// Writes a struct for each of a step's tensors, and a list of each kind.
class PortDeclarations {
 public:
  explicit PortDeclarations(const Step& step) : step_(step) {}

  void skip(std::size_t count) { next_ += count; }

  /// Declares the next `count` tensors. `members(i)` are those that only the i-th has.
  template <class Members>
  void add(std::string_view kind, std::size_t count, const Members& members) {
    std::vector<std::string> names;
    int word = 0;
    for (std::size_t i = 0; i < count; ++i, ++next_) {
      const KernelTensor& tensor = step_.tensors[next_];
      const auto earlier = std::span(step_.tensors).first(next_);
      const auto map = count_maps(earlier, &KernelTensor::box);
      const auto edge_map = count_maps(step_.tensors, &KernelTensor::box) + count_maps(earlier, &KernelTensor::edge);
      const DType dtype = tensor.matrix.dtype;
      structs_ += fmt::format(
          "struct {} {{\n  using Element = {};\n  static constexpr Access access = Access::{};\n"
          "  static constexpr int lanes = {}, word = {}, tensor = {}, map = {}, edge_map = {}, offset = {};\n"
          "  static constexpr bool blocked = {}, gathered = {};\n{}}};\n\n",
          names.emplace_back(fmt::format("{}{}", kind, i)), dtype == DType::boolean ? "boolean" : to_string(dtype),
          name_of(tensor.access), tensor.lanes, word, next_, tensor.box ? map : -1, tensor.edge ? edge_map : -1,
          tensor.offset, tensor.matrix.blocks != problem::Blocks(), tensor.matrix.gathered, members(i));
      word += tensor.lanes;
    }
    lists_ += fmt::format("  using {}s = PortList<{}>;\n", kind, fmt::join(names, ", "));
  }
  void add(std::string_view kind, std::size_t count) {
    add(kind, count, [](std::size_t) { return ""; });
  }

  const std::string& structs() const { return structs_; }
  const std::string& lists() const { return lists_; }

 private:
  const Step& step_;
  std::size_t next_ = 0;
  std::string structs_;
  std::string lists_;
};

std::string input_members(const epilogue::Port& port) {
  if (port.fold == epilogue::Fold::none) return "";
  return fmt::format("  static constexpr bool takes_maximum = {};\n", port.fold == epilogue::Fold::maximum);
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
  if (store.port.fold == epilogue::Fold::none) return text;
  return text + fmt::format("  static constexpr bool takes_maximum = {}, across_rows = {}, across_columns = {};\n",
                            store.port.fold == epilogue::Fold::maximum, store.across_rows, store.across_columns);
}

PortDeclarations declare_ports(const Step& step) {
  const problem::Product& product = step.product;
  const epilogue::Program& program = product.epilogue;
  const bool multiplies =
      !std::holds_alternative<MapKernel>(step.kernel) && !std::holds_alternative<ScheduleKernel>(step.kernel);
  PortDeclarations ports(step);
  if (multiplies) {
    ports.add("Activation", 1);
    ports.add("Weight", product.b.size());
    if (product.rest) ports.skip(1 + product.b.size());
    ports.add("RowScale", product.a_scales ? 1 : 0);
    ports.add("ColumnScale", is_microscaled(product) ? 0 : product.b_scales.size());
    ports.add("Microscale", is_microscaled(product) ? product.b_scales.size() : 0);
    ports.add("OutputScale", std::ranges::count_if(program.stores, [](const epilogue::Store& store) {
                return store.quantizing.has_value();
              }));
    ports.add("Record", product.a_positions ? 1 : product.b_positions.size());
  } else {
    ports.add("Source", step.tensors.size() - product.inputs.size() - product.outputs.size());
  }
  int scales = 0;
  ports.add("Input", product.inputs.size(), [&](std::size_t i) { return input_members(program.inputs[i]); });
  ports.add("Output", product.outputs.size(), [&](std::size_t i) { return output_members(program.stores[i], scales); });
  return ports;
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
  const PortDeclarations ports = declare_ports(step);
  return fmt::format(
      "{}struct Epilogue {{\n{}\n"
      "  static GEMMSMITH_DEVICE void apply(Position at, const float* acc, const u32* in, u32* out) {{\n"
      "{}  }}\n}};\n",
      ports.structs(), ports.lists(), body(step.product.epilogue));
}

}  // namespace gemmsmith::cuda
