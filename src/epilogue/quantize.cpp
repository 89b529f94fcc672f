#include "epilogue/quantize.hpp"

#include "core/fail.hpp"
#include "core/formats.hpp"

namespace gemmsmith {

using epilogue::Operation;

void epilogue::check_block(std::string_view call, const Block& block) {
  const auto is_size = [](std::int64_t size) { return size == -1 || (size >= 1 && size <= INT32_MAX); };
  if (is_size(block.rows) && is_size(block.columns)) return;
  fail("{}: 'block' is ({}, {}), but each size must be from 1 to 2^31 - 1. For a whole axis, use -1.", call, block.rows,
       block.columns);
}

void epilogue::check_quantize_options(std::string_view call, Format format, const QuantizeOptions& options) {
  if (options.block) check_block(call, *options.block);
  const FormatInfo& info = info_of(format);
  if (has_groups(info) && options.block && !is_group(info, *options.block)) {
    fail("{}: 'block' is ({}, {}), but {} has blocks of {}. Leave it out, and for the other axis transpose first.",
         call, options.block->rows, options.block->columns, info.name, describe_groups(info));
  }
  if (options.power_of_two && info.has_global_scale)
    fail("{}: 'power_of_two' is true, but the scales of {} are {}. Leave it out.", call, info.name,
         to_string(info.scales));
  if (!options.symmetric && !info.has_zero_points) {
    const std::string others = format_names([](const FormatInfo& row) { return row.has_zero_points; });
    fail("{}: 'symmetric' is false for {}, but only {} can have zero points. Leave it out, or use {}.", call,
         to_string(format), others, others);
  }
}

epilogue::Quantizing epilogue::quantizing_rule(Format format, bool power_of_two) {
  // The floor keeps the scale of a block of zeros, and its inverse, finite. A scale of one byte has its own limits.
  Quantizing rule{group_of(format) ? 0 : 0x1p-100F, power_of_two || is_mx(format)};
  if (info_of(format).group != 0) rule.columns = info_of(format).group;
  return rule;
}

std::vector<QuantizedOutput> epilogue::find_quantized_outputs(const NodeList& list, std::string_view call) {
  std::vector<QuantizedOutput> found;
  for (int i = 0; i < std::ssize(list.outputs); ++i) {
    Node expected = list.nodes[list.outputs[i]];
    Operation& operation = expected.operation;
    if (operation.kind != Operation::Kind::quantize) continue;
    for (operation.part = 0; operation.part < operation.parts; ++operation.part) {
      const int output = i + operation.part;
      if (output < std::ssize(list.outputs) && list.nodes[list.outputs[output]] == expected) continue;
      fail("{}: output {} is a result of quantize, but its others do not stand beside it. Return all {}, in order.",
           call, i, operation.parts);
    }
    QuantizedOutput& output = found.emplace_back(QuantizedOutput{operation.format, operation.block(), i});
    if (operation.parts > 1) output.scales = ++i;
    if (operation.parts > 2) output.zero_point = ++i;
    if (operation.finds_scales()) continue;
    const Node& scale = list.nodes[expected.operands[1]];
    if (scale.input >= 0) {
      output.scale_input = scale.input;
    } else {
      output.scale_constant = real_value(scale.operation);
    }
  }
  return found;
}

namespace {

Operation quantization(Format format, int parts, const std::optional<Block>& block) {
  return {.kind = Operation::Kind::quantize,
          .dtype = info_of(format).values,
          .parts = parts,
          .block_rows = block ? block->rows : 0,
          .block_columns = block ? block->columns : 0,
          .format = format};
}

}  // namespace

std::vector<Value> quantize(const Value& value, Format format, const QuantizeOptions& options) {
  epilogue::check_quantize_options("quantize", format, options);
  if (info_of(format).has_global_scale) {
    fail("quantize: an epilogue cannot give {}, whose global scale needs the whole result first. Quantize the result.",
         to_string(format));
  }
  Operation operation =
      quantization(format, options.symmetric ? 2 : 3, options.block ? options.block : default_block(format));
  operation.power_of_two = options.power_of_two && !is_mx(format);
  std::vector<Value> parts;
  for (; operation.part < operation.parts; ++operation.part) parts.push_back(epilogue::make_value(operation, {value}));
  return parts;
}

Value quantize(const Value& value, Format format, const Value& scale, const std::optional<Block>& block) {
  if (has_groups(format))
    fail("quantize: 'scale' is given, but {} finds its own scales. Leave it out.", to_string(format));
  if (block) epilogue::check_block("quantize", *block);
  const Operation::Kind kind = scale.expression().operation.kind;
  if (kind != Operation::Kind::input && kind != Operation::Kind::constant) {
    fail("quantize: 'scale' is a computed value, but must be a number or an input. Compute it before the call.");
  }
  if (block && kind == Operation::Kind::constant) {
    fail(
        "quantize: 'scale' is a number, but with a 'block' it must be an input with one per block. Leave 'block' out.");
  }
  return epilogue::make_value(quantization(format, 1, block), {value, scale});
}

}  // namespace gemmsmith
