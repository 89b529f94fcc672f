#pragma once

// Copies that convert operands to types that a kernel can multiply together, and scales to types that it can apply.
// A is converted first, since B may then stay as it is.

#include <vector>

#include "cuda/plan/common/step.hpp"

namespace gemmsmith::cuda {

/// Widens an 8-bit A unless the tensor cores take it together with B.
std::vector<Step> convert_a(problem::Product& product, const Target& target);
/// Converts B and all scales. A narrow B beside a wide A is widened, unless it `stays_narrow` for the kernel to expand.
std::vector<Step> convert_b(problem::Product& product, bool stays_narrow, const Target& target);

/// Whether B is narrow and must reach the tensor cores in 16 bits, one way or the other.
bool widens_b(const problem::Product& product, const Target& target);
/// Whether each float32 is the sum of two tf32, so that a product takes three instructions.
bool is_full_float32(const problem::Product& product);
/// Whether each k step's sums are made afresh and added to the totals, in a product that has been converted.
bool promotes(const problem::Product& product);
/// Whether B's scales along k are multiplied into its values as those are widened, which may round them. Otherwise they
/// are applied by promotion, which suits only groups of whole k steps, and is worth its cost for 4-bit values only
/// beside float16.
bool scales_weights(const problem::Product& product);
/// Whether B's values times those scales may leave float16's range, so that A must become two terms of bfloat16.
bool exceeds_float16(const problem::Product& product);
/// Whether B has scales that promotion applies.
bool has_column_scales(const problem::Product& product);
/// Whether B has MX scales.
bool is_microscaled(const problem::Product& product);

int bits_of(DType dtype);
/// The bytes that A, or B, takes in memory for each element of the dense operand.
double bytes_per_element(const problem::Product& product, bool of_a);
/// Whether the rows of an operand are contiguous, and made of whole, aligned packets of 16 bytes.
bool has_whole_packets(const problem::Matrix& lines);
/// Whether all of B's panels are such packets, along k or else across it, in one order and with one zero point each.
bool has_readable_panels(const problem::Product& product, bool k_major);
/// How many of B's scales each of those packets has: 1, or 2 for groups of 16 nibbles. 0 if no decoder can apply them.
int groups_per_packet(const problem::Product& product, bool k_major);

}  // namespace gemmsmith::cuda
