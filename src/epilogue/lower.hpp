#pragma once

#include <vector>

#include "epilogue/graph.hpp"
#include "epilogue/program.hpp"
#include "epilogue/widths.hpp"
#include "gemmsmith/problem.hpp"

namespace gemmsmith::epilogue {

/// The types with which one call uses a graph.
struct CallTypes {
  struct Input {
    DType dtype = DType::float32;
    bool on_host = false;
  };
  std::vector<Input> inputs;
  std::vector<DType> outputs;
  Precision precision = Precision::standard;
};

Program lower(const Graph& graph, const Widths& widths, const CallTypes& types);

}  // namespace gemmsmith::epilogue
