#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "gemmsmith/problem.hpp"
#include "problem/product.hpp"

namespace gemmsmith::problem {

/// A number from the host is an integer to the epilogue if it fits 32 bits, and otherwise a float.
inline bool is_int32(const Input& input) {
  return input.integer() != nullptr && *input.integer() == static_cast<std::int32_t>(*input.integer());
}

/// The operand or part in `slot`, if it has scales.
inline const Quantized* quantized_in(const Arguments& arguments, int slot) {
  if (slot != Slot::rest_of_b) return (slot == Slot::a ? arguments.a : arguments.b).quantized();
  return arguments.b.continuation() != nullptr ? arguments.b.continuation()->quantized.get() : nullptr;
}

/// The operand or part in `slot`, if it is sparse.
inline const Sparse24* sparse_in(const Arguments& arguments, int slot) {
  if (slot != Slot::rest_of_b) return (slot == Slot::a ? arguments.a : arguments.b).sparse();
  return arguments.b.continuation() != nullptr ? arguments.b.continuation()->sparse.get() : nullptr;
}

/// Calls `visit(tensor, slot)` for each tensor of a call.
template <class Visit>
void for_each_tensor(const Arguments& arguments, const Visit& visit) {
  visit(arguments.a.values(), Slot::a);
  if (const Operand::Continuation* rest = arguments.a.continuation()) visit(rest->values, Slot::rest_of_a);
  visit(arguments.b.values(), Slot::b);
  if (const Operand::Continuation* rest = arguments.b.continuation()) visit(rest->values, Slot::rest_of_b);
  for (int part = Slot::a; part <= Slot::rest_of_b; ++part) {
    if (const Sparse24* sparse = sparse_in(arguments, part)) visit(sparse->positions, Slot::positions + part);
    const Quantized* quantized = quantized_in(arguments, part);
    if (quantized == nullptr) continue;
    visit(quantized->scales, Slot::scales + part);
    if (quantized->zero_point) visit(*quantized->zero_point, Slot::zero_point + part);
    if (quantized->global_scale) visit(*quantized->global_scale, Slot::global_scale + part);
  }
  if (arguments.offsets) visit(*arguments.offsets, Slot::offsets);
  if (arguments.k_offsets) visit(*arguments.k_offsets, Slot::offsets);
  if (arguments.gather) visit(*arguments.gather, Slot::gather);
  for (int i = 0; i < std::ssize(arguments.inputs); ++i) {
    if (const TensorView* tensor = arguments.inputs[i].tensor()) visit(*tensor, Slot::first_input + i);
  }
  for (int i = 0; i < std::ssize(arguments.outputs); ++i) visit(arguments.outputs[i], Slot::first_output + i);
}

/// All that a plan depends on in a call's arguments: types, devices, shapes, strides, blocks and alignments.
class Signature {
 public:
  /// Replaces the contents, reusing their memory.
  void assign(const Arguments& arguments);
  /// Whether a plan made for this signature can run `other`, which may be better aligned, or have other kinds of
  /// number.
  bool admits(const Signature& other) const { return words_ == other.words_ && (aligned_ & ~other.aligned_) == 0; }
  /// What is in a slot of a product's arguments, for errors.
  std::string describe(int slot) const;
  void append_to(std::vector<std::int64_t>& key) const;

 private:
  void add(const TensorView& tensor, int slot);
  /// A header, and then for each tensor its slot, type, device, ranks, and each axis's size and stride.
  std::vector<std::int64_t> words_;
  /// One bit per slot. Alignment matters only on a GPU.
  std::uint64_t aligned_ = 0;
  /// Two bits per input.
  std::uint64_t number_kinds_ = 0;
};

}  // namespace gemmsmith::problem
