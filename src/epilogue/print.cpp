// Writes the canonical text form. A node gets a line of its own if it is used twice or would nest deeply.

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "core/formats.hpp"
#include "epilogue/graph.hpp"

namespace gemmsmith::epilogue {
namespace {

using Kind = Operation::Kind;

constexpr int deepest_phrase = 6;

struct Phrase {
  std::string text;
  Precedence precedence = Precedence::call;
  int depth = 0;

  std::string bracketed_if(bool needed) const { return needed ? "(" + text + ")" : text; }
};

Phrase constant_phrase(const Operation& constant) {
  if (constant.dtype == DType::boolean) return {constant.bits != 0 ? "True" : "False"};
  std::string text = constant.dtype == DType::float32
                         ? fmt::format("{}", std::bit_cast<float>(static_cast<std::uint32_t>(constant.bits)))
                     : constant.is_unsigned ? fmt::to_string(constant.bits)
                                            : fmt::to_string(static_cast<std::int64_t>(constant.bits));
  if (constant.dtype == DType::float32 && text.find_first_of(".en") == std::string::npos) text += ".0";
  return {text, text.front() == '-' ? Precedence::unary : Precedence::call};
}

Phrase function_phrase(const Function& function, const std::vector<Phrase>& operands) {
  const Precedence own = function.precedence;
  const std::string_view name = function.info.name;
  if (own == Precedence::unary) {
    return {fmt::format("{}{}", name, operands[0].bracketed_if(operands[0].precedence <= own)), own};
  }
  if (own != Precedence::call) {
    const bool chains = own != Precedence::power && own != Precedence::comparison;
    const Phrase& left = operands[0];
    return {fmt::format("{} {} {}", left.bracketed_if(chains ? left.precedence < own : left.precedence <= own), name,
                        operands[1].bracketed_if(operands[1].precedence <= own)),
            own};
  }
  std::vector<std::string> arguments;
  for (int i = 0; i < function.arity(); ++i) {
    const bool by_keyword = i >= function.info.positional;
    arguments.push_back((by_keyword ? fmt::format("{}=", function.info.parameters[i].name) : "") + operands[i].text);
  }
  return {fmt::format("{}({})", name, fmt::join(arguments, ", "))};
}

Phrase cast_phrase(DType dtype, const std::vector<Phrase>& operands) {
  const std::string rounding = operands.size() > 1 ? ", rounding=stochastic, seed=" + operands[1].text : "";
  return {fmt::format("cast({}, {}{})", operands[0].text, to_string(dtype), rounding)};
}

Phrase reduction_phrase(const Operation& operation, const std::vector<Phrase>& operands) {
  std::string text = fmt::format("{}({}", operation.reducer->name, operands[0].text);
  if (operation.axes.empty() && operation.reducer->is_by_row) text += ", axis=None";
  if (operation.axes.size() == 1) text += fmt::format(", axis={}", operation.axes.front());
  if (operation.axes.size() > 1) text += fmt::format(", axis=({})", fmt::join(operation.axes, ", "));
  if (operation.keepdims) text += ", keepdims=True";
  if (operation.per_group) text += ", per_group=True";
  if (operands.size() > 1) text += ", initial=" + operands[1].text;
  return {text + ")"};
}

Phrase quantize_phrase(const Operation& operation, const std::vector<Phrase>& operands) {
  std::string text = fmt::format("quantize({}, {}", operands[0].text, to_string(operation.format));
  if (operation.block() && !group_of(operation.format))
    text += fmt::format(", block=({}, {})", operation.block_rows, operation.block_columns);
  if (operands.size() > 1) text += ", scale=" + operands[1].text;
  if (operation.power_of_two) text += ", power_of_two=True";
  if (operation.parts == 3) text += ", symmetric=False";
  return {text + ")"};
}

/// One call gives all the parts of a quantization, and is written for the first.
bool is_implied(const Node& node) { return node.operation.kind == Kind::quantize && node.operation.part > 0; }

Phrase phrase_of(const Operation& operation, const std::vector<Phrase>& operands) {
  const std::string_view split = operation.split == Split::halves ? "halves" : "pairs";
  switch (operation.kind) {
    case Kind::acc: return {"acc"};
    case Kind::input: return {operation.input_name};
    case Kind::constant: return constant_phrase(operation);
    case Kind::row: return {"row()"};
    case Kind::column: return {"column()"};
    case Kind::function: return function_phrase(*operation.function, operands);
    case Kind::cast: return cast_phrase(operation.dtype, operands);
    case Kind::reduce: return reduction_phrase(operation, operands);
    case Kind::quantize: return quantize_phrase(operation, operands);
    case Kind::heads: return {fmt::format("heads({}, {})", operands[0].text, operation.parts)};
    case Kind::part: return {fmt::format("parts({}, {})[{}]", operands[0].text, operation.parts, operation.part)};
    case Kind::join_heads: return {fmt::format("join_heads({})", operands[0].text)};
    case Kind::split:
      return {fmt::format("{}({}{})[{}]", split, operands[0].text, operation.parts == 4 ? ", 4" : "", operation.part)};
    case Kind::join: return {fmt::format("join_{}({}, {})", split, operands[0].text, operands[1].text)};
  }
  return {};
}

}  // namespace

std::string print(const NodeList& list, const std::vector<std::string>& inputs) {
  std::vector<int> uses(list.nodes.size());
  for (const Node& node : list.nodes) {
    if (is_implied(node)) continue;
    for (const int operand : node.operands) ++uses[operand];
  }
  for (const int output : list.outputs) ++uses[output];

  std::string text = fmt::format("version {}\n", text_version);
  if (!inputs.empty()) text += fmt::format("inputs {}\n", fmt::join(inputs, ", "));
  std::vector<Phrase> phrases;
  int named = 0;
  for (const Node& node : list.nodes) {
    std::vector<Phrase> operands;
    int depth = 0;
    for (const int operand : node.operands) {
      operands.push_back(phrases[operand]);
      depth = std::max(depth, phrases[operand].depth + 1);
    }
    Phrase phrase = phrase_of(node.operation, operands);
    phrase.depth = depth;
    if (!is_implied(node) && (depth >= deepest_phrase || (depth > 0 && uses[phrases.size()] > 1))) {
      std::string name = fmt::format("v{}", ++named);
      while (std::ranges::count(inputs, name) != 0) name = fmt::format("v{}", ++named);
      text += fmt::format("{} = {}\n", name, phrase.text);
      phrase = {name};
    }
    phrases.push_back(std::move(phrase));
  }
  std::vector<std::string> outputs;
  outputs.reserve(list.outputs.size());
  for (const int output : list.outputs) {
    if (!is_implied(list.nodes[output])) outputs.push_back(phrases[output].text);
  }
  return text + fmt::format("return {}\n", fmt::join(outputs, ", "));
}

}  // namespace gemmsmith::epilogue
