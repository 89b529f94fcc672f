#pragma once

// What the formats of quantized values mean, and how `quantize` stands in a graph.

#include <optional>
#include <string_view>
#include <vector>

#include "epilogue/graph.hpp"
#include "epilogue/program.hpp"
#include "gemmsmith/quantized.hpp"

namespace gemmsmith::epilogue {

constexpr bool is_quantized_type(DType dtype) {
  return dtype == DType::float8_e4m3fn || dtype == DType::float8_e5m2 || dtype == DType::int8;
}

/// The elements that share an MX scale.
constexpr int mx_block_size = 32;
constexpr Block mx_block{1, mx_block_size};
constexpr Quantizing mx_rule{.floor = 0, .power_of_two = true, .columns = mx_block_size};

/// The type of a format's values, and its inverse.
DType values_type(Format format);
Format format_of(DType values, bool mx = false);

void check_block(std::string_view call, const Block& block);
void check_quantize_options(std::string_view call, Format format, const QuantizeOptions& options);

/// How scales other than MX ones are found. The floor keeps the scale of a block of zeros, and its inverse, finite.
constexpr Quantizing quantizing_rule(bool power_of_two) { return {0x1p-100F, power_of_two}; }
Quantizing quantizing_rule(const Operation& quantization);

/// Refuses a quantization whose parts are not all outputs, one after another.
std::vector<QuantizedOutput> find_quantized_outputs(const NodeList& list, std::string_view call);

}  // namespace gemmsmith::epilogue
