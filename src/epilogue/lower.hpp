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
  struct Output {
    DType dtype = DType::float32;
    bool reduces_columns = false;
  };
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  Precision precision = Precision::standard;
  bool b_in_halves = false;
};

Program lower(const Graph& graph, const Widths& widths, const CallTypes& types);

/// The second stage of a store that folds: its first input port has the partials, and a second one any initial value.
Program finishing_program(const Store& reduced);

}  // namespace gemmsmith::epilogue
