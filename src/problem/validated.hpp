#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "gemmsmith/problem.hpp"
#include "problem/product.hpp"

namespace gemmsmith::problem {

/// A number from the host is an integer to the epilogue if it fits 32 bits, and otherwise a float.
inline bool is_int32(const Input& input) {
  return input.integer() != nullptr && *input.integer() == static_cast<std::int32_t>(*input.integer());
}

/// All that a plan depends on in a call's arguments, as a list of integers: types, devices, shapes, strides,
/// alignments.
class Signature {
 public:
  /// Replaces the contents, reusing their memory.
  void assign(const Arguments& arguments);
  /// Whether a plan made for this signature can run `other`, which may be better aligned.
  bool admits(const Signature& other) const { return words_ == other.words_ && (aligned_ & ~other.aligned_) == 0; }
  std::size_t hash() const;
  bool operator==(const Signature&) const = default;

 private:
  void add(const TensorView& tensor, int slot);
  std::vector<std::int64_t> words_;
  std::uint64_t aligned_ = 0;
};

/// What a `Problem` points to.
struct Validated {
  Epilogue epilogue;
  Options options;
  Device device;
  Signature signature;
  Product product;
};

/// Checks what may differ between runs of one plan, the addresses above all, and collects it.
Bindings bind(const Validated& problem, const Arguments& arguments);

}  // namespace gemmsmith::problem
