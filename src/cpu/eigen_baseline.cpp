#define Eigen gemmsmith_eigen_baseline  // NOLINT(readability-identifier-naming)
#include "cpu/eigen_product.hpp"

namespace gemmsmith::cpu {

void eigen_multiply(const Factor& a, const Factor& b, const Sums& sums, bool add) {
  Eigen::product::multiply(a, b, sums, add);
}

}  // namespace gemmsmith::cpu
