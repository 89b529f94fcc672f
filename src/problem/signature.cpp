#include "problem/signature.hpp"

#include <fmt/format.h>

#include <string_view>

namespace gemmsmith::problem {
namespace {

/// The last has a bit for each slot that is marked: an input as per group, the offsets as those of K, positions as
/// transposed, or values as in fragment order.
constexpr std::size_t header_words = 8;
/// Where the header has the blocks of a, b and the rest of b.
constexpr std::size_t first_block_word = 4;
constexpr std::size_t tensor_words = 6;

std::int64_t join_of(const Operand& operand) {
  const Operand::Continuation* rest = operand.continuation();
  return rest == nullptr ? INT64_MIN : rest->next != nullptr ? INT64_MAX : rest->axis;
}

/// A block's two sizes, or 0 for none. Sizes that are out of range give one that is refused too.
std::int64_t block_of(const Arguments& arguments, int slot) {
  const Quantized* quantized = quantized_in(arguments, slot);
  if (quantized == nullptr || !quantized->block) return 0;
  const auto half = [](std::int64_t size) { return size >= -1 && size != 0 && size <= INT32_MAX ? size : -2; };
  return half(quantized->block->rows) << 32 | (half(quantized->block->columns) & UINT32_MAX);
}

}  // namespace

void Signature::assign(const Arguments& arguments) {
  aligned_ = 0;
  number_kinds_ = 0;
  std::int64_t marked = arguments.k_offsets ? 1 << Slot::offsets : 0;
  if (arguments.k_offsets_in_blocks) marked |= 1 << Slot::gather;
  for (int i = 0; i < std::ssize(arguments.inputs); ++i) {
    const Input& input = arguments.inputs[i];
    number_kinds_ = number_kinds_ << 2 | (is_int32(input) ? 2 : input.integer() != nullptr ? 1 : 0);
    if (input.is_per_group() && Slot::first_input + i < Slot::first_output)
      marked |= std::int64_t{1} << (Slot::first_input + i);
  }
  for (int part = Slot::a; part <= Slot::rest_of_b; ++part) {
    const Sparse24* sparse = sparse_in(arguments, part);
    if (sparse != nullptr && sparse->is_transposed) marked |= 1 << (Slot::positions + part);
    const Quantized* quantized = quantized_in(arguments, part);
    if (quantized != nullptr && quantized->fragment_order) marked |= 1 << part;
  }
  words_.assign({std::ssize(arguments.inputs), std::ssize(arguments.outputs), join_of(arguments.a),
                 join_of(arguments.b), block_of(arguments, Slot::a), block_of(arguments, Slot::b),
                 block_of(arguments, Slot::rest_of_b), marked});
  for_each_tensor(arguments, [this](const TensorView& tensor, int slot) { add(tensor, slot); });
}

void Signature::add(const TensorView& tensor, int slot) {
  words_.insert(words_.end(), {slot, static_cast<int>(tensor.dtype), static_cast<int>(tensor.device.kind),
                               tensor.device.index, tensor.strides.size(), tensor.shape.size()});
  for (int axis = 0; axis < tensor.shape.size(); ++axis) {
    words_.push_back(tensor.shape[axis]);
    words_.push_back(tensor.shape[axis] > 1 ? tensor.strides[axis] : 0);
  }
  const bool aligned =
      tensor.device.kind == Device::Kind::cpu || reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0;
  if (slot < Slot::count && aligned) aligned_ |= 1ULL << slot;
}

std::string Signature::describe(int slot) const {
  for (std::size_t at = header_words; at < words_.size(); at += tensor_words + 2 * words_[at + tensor_words - 1]) {
    if (words_[at] != slot) continue;
    Dims shape;
    Dims strides;
    for (std::int64_t axis = 0; axis < words_[at + tensor_words - 1]; ++axis) {
      shape.push_back(words_[at + tensor_words + 2 * axis]);
      strides.push_back(words_[at + tensor_words + 2 * axis + 1]);
    }
    const Device device{static_cast<Device::Kind>(words_[at + 2]), static_cast<int>(words_[at + 3])};
    const bool is_marked = (words_[header_words - 1] >> slot & 1) != 0;
    const std::string_view mark = slot <= Slot::rest_of_b    ? " in fragment order"
                                  : slot == Slot::offsets    ? " along K"
                                  : slot < Slot::first_input ? " transposed"
                                                             : " per group";
    const bool is_scales = slot >= Slot::scales && slot < Slot::zero_point;
    const std::int64_t block = is_scales ? words_[first_block_word + slot - Slot::scales] : 0;
    const std::string blocks =
        block == 0 ? "" : fmt::format(" of ({}, {}) blocks", block >> 32, static_cast<std::int32_t>(block));
    return fmt::format("{} {}{} with strides {} on {}{}", to_string(static_cast<DType>(words_[at + 1])),
                       to_string(shape), is_marked ? mark : blocks, to_string(strides), to_string(device),
                       (aligned_ >> slot & 1) != 0 ? "" : ", not aligned to 16 bytes");
  }
  return "no tensor";
}

void Signature::append_to(std::vector<std::int64_t>& key) const {
  key.insert(key.end(), {static_cast<std::int64_t>(aligned_), static_cast<std::int64_t>(number_kinds_)});
  key.insert(key.end(), words_.begin(), words_.end());
}

}  // namespace gemmsmith::problem
