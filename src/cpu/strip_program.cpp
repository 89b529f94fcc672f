#include "cpu/strip_program.hpp"

#include <algorithm>

namespace gemmsmith::cpu {
namespace {

using epilogue::Instruction;
using Kind = Instruction::Kind;

std::vector<bool> varies_by_row(const problem::Product& product) {
  std::vector<bool> varies;
  for (const Instruction& instruction : product.epilogue.code) {
    const bool reads_rows =
        instruction.kind == Kind::input && !product.epilogue.inputs[instruction.port].on_host &&
        (product.inputs[instruction.port].row_stride != 0 || product.inputs[instruction.port].is_packed());
    varies.push_back(instruction.kind == Kind::acc || instruction.kind == Kind::row || reads_rows ||
                     std::ranges::any_of(operands_of(instruction), [&](int operand) { return varies[operand]; }));
  }
  return varies;
}

/// How often each value is read. A read that must find the value again later, as a store does, or a repeated
/// instruction of a hoisted value, is counted here and never struck off.
std::vector<int> count_reads(const epilogue::Program& program) {
  std::vector<int> reads(program.code.size());
  for (const Instruction& instruction : program.code) {
    for (const int operand : operands_of(instruction)) ++reads[operand];
  }
  for (const epilogue::Store& store : program.stores) {
    for (const int value : store.values) ++reads[value];
  }
  return reads;
}

void assign_registers(const epilogue::Program& program, const std::vector<bool>& varies, StripProgram& strips) {
  std::vector<int> reads_left = count_reads(program);
  std::vector<int> unused;
  strips.register_of.resize(program.code.size());
  for (const std::vector<int>* phase : {&strips.hoisted, &strips.repeated}) {
    for (const int value : *phase) {
      // The result gets its register before the operands give theirs up, because primitives do not work in place.
      if (unused.empty()) unused.push_back(strips.registers++);
      strips.register_of[value] = unused.back();
      unused.pop_back();
      for (const int operand : operands_of(program.code[value])) {
        if (varies[operand] == varies[value] && --reads_left[operand] == 0)
          unused.push_back(strips.register_of[operand]);
      }
    }
  }
}

}  // namespace

StripProgram arrange(const problem::Product& product) {
  StripProgram strips;
  const std::vector<bool> varies = varies_by_row(product);
  for (int value = 0; value < std::ssize(varies); ++value) {
    (varies[value] ? strips.repeated : strips.hoisted).push_back(value);
  }
  assign_registers(product.epilogue, varies, strips);
  strips.tall_strips = std::ranges::any_of(product.inputs, &problem::Matrix::is_column_major) ||
                       std::ranges::any_of(product.outputs, &problem::Matrix::is_column_major);
  return strips;
}

}  // namespace gemmsmith::cpu
