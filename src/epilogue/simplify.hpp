#pragma once

#include "epilogue/program.hpp"

namespace gemmsmith::epilogue {

/// Drops the instructions and input ports that no store needs.
Program without_dead_code(const Program& program);

/// Merges each sum with a product that nothing else uses. Kernels are compiled with contraction off, so this alone
/// decides where a rounding is skipped, and every config of a problem rounds alike.
Program with_fused_multiply_adds(const Program& program);

}  // namespace gemmsmith::epilogue
