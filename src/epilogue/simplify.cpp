#include "epilogue/simplify.hpp"

#include <algorithm>
#include <span>

namespace gemmsmith::epilogue {
namespace {

/// How often each instruction is used by stores, and by instructions that stores need.
std::vector<int> count_uses(const Program& program) {
  std::vector<int> uses(program.code.size());
  for (const Store& store : program.stores) {
    for (const int value : store.values) ++uses[value];
  }
  for (auto i = std::ssize(program.code) - 1; i >= 0; --i) {
    if (uses[i] == 0) continue;
    for (const int operand : operands_of(program.code[i])) ++uses[operand];
  }
  return uses;
}

/// Copies a program one instruction at a time, following the instructions to their new positions.
class Rewriter {
 public:
  explicit Rewriter(const Program& source) : result(source), moved_(source.code.size()) { result.code.clear(); }

  int append(const Instruction& instruction) {
    result.code.push_back(instruction);
    return static_cast<int>(result.code.size()) - 1;
  }
  Instruction renumbered(Instruction instruction) const {
    for (std::size_t i = 0; i < operands_of(instruction).size(); ++i) {
      instruction.operands[i] = moved_[instruction.operands[i]];
    }
    return instruction;
  }
  void replace(std::size_t old_position, const Instruction& instruction) { moved_[old_position] = append(instruction); }
  Program finish() && {
    for (Store& store : result.stores) {
      for (int& value : store.values) value = moved_[value];
    }
    return std::move(result);
  }

  Program result;

 private:
  std::vector<int> moved_;
};

const Primitive* real_primitive(std::string_view name, int arity) {
  constexpr Type reals[] = {Type::real, Type::real, Type::real};
  return find_primitive(name, std::span(reals).first(arity));
}

Instruction real_instruction(std::string_view name, int arity, const std::array<int, max_arity>& operands) {
  return {.kind = Instruction::Kind::primitive, .primitive = real_primitive(name, arity), .operands = operands};
}

}  // namespace

bool Program::uses(Instruction::Kind kind) const { return std::ranges::count(code, kind, &Instruction::kind) != 0; }

Program without_dead_code(const Program& program) {
  const std::vector<int> uses = count_uses(program);
  Rewriter rewriter(program);
  std::vector<Port>& ports = rewriter.result.inputs;
  ports.clear();
  for (std::size_t i = 0; i < program.code.size(); ++i) {
    if (uses[i] == 0) continue;
    Instruction instruction = rewriter.renumbered(program.code[i]);
    if (instruction.kind == Instruction::Kind::input) {
      const Port& port = program.inputs[instruction.port];
      instruction.port = static_cast<int>(std::ranges::find(ports, port) - ports.begin());
      if (instruction.port == std::ssize(ports)) ports.push_back(port);
    }
    rewriter.replace(i, instruction);
  }
  return std::move(rewriter).finish();
}

Program with_fused_multiply_adds(const Program& program) {
  const Primitive* plus = real_primitive("+", 2);
  const Primitive* minus = real_primitive("-", 2);
  const Primitive* times = real_primitive("*", 2);
  const std::vector<int> uses = count_uses(program);
  const auto is_own_product = [&](int value) { return program.code[value].primitive == times && uses[value] == 1; };

  Rewriter rewriter(program);
  for (std::size_t i = 0; i < program.code.size(); ++i) {
    const Instruction& old = program.code[i];
    Instruction instruction = rewriter.renumbered(old);
    const bool is_sum = old.primitive == plus || old.primitive == minus;
    if (is_sum && (is_own_product(old.operands[0]) || is_own_product(old.operands[1]))) {
      const int side = is_own_product(old.operands[0]) ? 0 : 1;
      std::array<int, max_arity> operands = rewriter.result.code[instruction.operands[side]].operands;
      operands[2] = instruction.operands[1 - side];
      if (old.primitive == minus) {
        int& subtracted = operands[side == 0 ? 2 : 0];
        subtracted = rewriter.append(real_instruction("-", 1, {subtracted}));
      }
      instruction = real_instruction("fma", 3, operands);
    }
    rewriter.replace(i, instruction);
  }
  return std::move(rewriter).finish();
}

}  // namespace gemmsmith::epilogue
