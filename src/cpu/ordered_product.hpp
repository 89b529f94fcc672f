#pragma once

#include "cpu/multiplier.hpp"

namespace gemmsmith::cpu {

/// An fp32 product in which every sum takes its terms one at a time, in the order of k. Its bits therefore depend on
/// neither the sizes and layouts of the blocks, nor on how k is cut into calls, nor on the instruction set.
void ordered_multiply(const Factor& a, const Factor& b, const Sums& sums, bool add);

}  // namespace gemmsmith::cpu
