#pragma once

#include <vector>

#include "epilogue/graph.hpp"
#include "epilogue/lanes.hpp"
#include "epilogue/program.hpp"
#include "epilogue/widths.hpp"
#include "gemmsmith/problem.hpp"

namespace gemmsmith::epilogue {

/// The ports that make the product of the operands' real values out of the sums of their stored ones:
///
///     (sums - a_zero_point · b_sums - b_zero_point · (a_sums - a_zero_point · depth)) · b_scales · a_scales
///
/// and times the global scales. Each has no port, or one for all of the product's lanes, or one for each.
struct Corrections {
  using Ports = std::vector<Port>;
  /// Of the stored values' sums.
  Type type = Type::real;
  Ports a_scales, b_scales;
  Ports a_global_scale, b_global_scale;
  Ports a_zero_point, b_zero_point;
  /// Along k: of a's stored values, of b's, and of ones.
  Ports a_sums, b_sums, depth;
};

/// The types with which one call uses a graph.
struct CallTypes {
  struct Input {
    DType dtype = DType::float32;
    bool on_host = false;
  };
  struct Output {
    DType dtype = DType::float32;
    bool reduces_columns = false;
  };
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  Precision precision = Precision::standard;
  Corrections corrections = {};
};

/// A quantization that finds its scales becomes `quantizing` stores of its values, whatever its block.
Program lower(const Graph& graph, const Widths& widths, const LaneAssignment& lanes, const CallTypes& types);

/// The type that holds each output as it is computed.
std::vector<DType> output_types(const Graph& graph, Type acc, const std::vector<CallTypes::Input>& inputs);

/// The second stage of a store that folds: its first input port has the partials, and any others the initial value.
Program finishing_program(const Store& reduced);

}  // namespace gemmsmith::epilogue
