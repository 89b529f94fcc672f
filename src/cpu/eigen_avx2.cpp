// cmake/CpuVariants.cmake compiles this file for AVX2 and FMA, and checks that it shares no function with the others.

#ifdef GEMMSMITH_EIGEN_AVX2

#define Eigen gemmsmith_eigen_avx2  // NOLINT(readability-identifier-naming)
#include "cpu/eigen_product.hpp"

namespace gemmsmith::cpu {

void eigen_multiply_avx2(const Factor& a, const Factor& b, const Sums& sums, bool add) {
  Eigen::product::multiply(a, b, sums, add);
}

}  // namespace gemmsmith::cpu

#endif
