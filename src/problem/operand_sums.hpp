#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "problem/validated.hpp"

namespace gemmsmith::problem {

/// Sums a product's operands along k into its workspace, as zero points need. Each sum is an earlier product with ones
/// in place of the other operand, so it follows the groups and the gather, and is exact for int8.
class OperandSums {
 public:
  OperandSums(Product& product, std::vector<Preparation>& preparations)
      : product_(product), preparations_(preparations) {}

  /// A column.
  Matrix of_a();
  /// A row for each panel.
  std::vector<Matrix> of_b();
  /// The number of terms, for operands that are both int8.
  Matrix of_ones();

 private:
  /// A product of the same operands and k, with no epilogue yet.
  Product factors() const;
  void replace_a(Product& factors);
  void replace_b(Product& factors);
  Matrix row_of_ones(DType dtype, std::int64_t count);
  std::vector<Matrix> add(Product factors, std::string_view purpose);

  Product& product_;
  std::vector<Preparation>& preparations_;
  std::map<DType, Matrix> ones_;
};

}  // namespace gemmsmith::problem
