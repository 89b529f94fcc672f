#pragma once

#include <string>

#include "cuda/plan/step.hpp"

namespace gemmsmith::cuda {

/// A struct for each of the step's ports, and `Epilogue`, which lists them and computes one position.
std::string epilogue_source(const Step& step);

}  // namespace gemmsmith::cuda
