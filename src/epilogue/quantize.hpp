#pragma once

// How `quantize` stands in a graph.

#include <optional>
#include <string_view>
#include <vector>

#include "core/formats.hpp"
#include "epilogue/graph.hpp"
#include "epilogue/program.hpp"
#include "gemmsmith/quantized.hpp"

namespace gemmsmith::epilogue {

void check_block(std::string_view call, const Block& block);
void check_quantize_options(std::string_view call, Format format, const QuantizeOptions& options);

/// How a format's scales are found.
Quantizing quantizing_rule(Format format, bool power_of_two);

/// Refuses a quantization whose parts are not all outputs, one after another.
std::vector<QuantizedOutput> find_quantized_outputs(const NodeList& list, std::string_view call);

}  // namespace gemmsmith::epilogue
