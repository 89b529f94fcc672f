#include "work/parts.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/views.hpp"

namespace gemmsmith {

Operand concat(const std::vector<Operand>& parts, int axis) {
  if (parts.empty()) fail("concat: 'parts' is empty, but must have at least one.");
  Operand whole = parts.front();
  for (std::size_t i = parts.size(); i-- > 0;) {
    const Operand& part = parts[i];
    if (part.continuation() != nullptr)
      fail<InvalidType>("a part of a concat is a concat. Pass all parts in one list.");
    if (work::kind_of(part) != work::kind_of(whole)) {
      fail<InvalidType>("a concat joins a {} and a {} weight, but its parts must be of one kind. Convert one of them.",
                        work::kind_of(whole), work::kind_of(part));
    }
    if (i == 0) break;
    whole.continuation_ = std::make_shared<const Operand::Continuation>(
        Operand::Continuation{part.values_, axis, part.quantized_, part.sparse_, whole.continuation_});
  }
  return whole;
}

namespace work {

std::string_view kind_of(const Operand& operand) {
  return operand.sparse() != nullptr ? "sparse" : operand.quantized() != nullptr ? "quantized" : "dense";
}

bool is_plain(const Operand& operand) { return kind_of(operand) == "dense" && operand.continuation() == nullptr; }

std::vector<Operand> parts_of(const Operand& operand) {
  const auto part = [](const TensorView& values, const Quantized* quantized, const Sparse24* sparse) {
    return sparse != nullptr ? Operand(*sparse) : quantized != nullptr ? Operand(*quantized) : Operand(values);
  };
  std::vector parts = {part(operand.values(), operand.quantized(), operand.sparse())};
  for (const Operand::Continuation* rest = operand.continuation(); rest != nullptr; rest = rest->next.get())
    parts.push_back(part(rest->values, rest->quantized.get(), rest->sparse.get()));
  return parts;
}

int joint_of(const Operand& operand) {
  const int axis = operand.continuation() == nullptr ? -1 : operand.continuation()->axis;
  return axis < 0 ? axis : axis - operand.values().shape.size();
}

Dims shape_of(const Operand& operand) {
  Dims shape = operand.shape();
  for (const Operand::Continuation* rest = operand.continuation(); rest != nullptr; rest = rest->next.get())
    shape[rest->axis] += rest->shape()[rest->axis];
  return shape;
}

Operand joined(const std::vector<Operand>& parts, int axis) { return concat(parts, axis); }

Operand transposed(const Operand& operand) {
  std::vector<Operand> parts = parts_of(operand);
  for (Operand& part : parts) {
    part = part.sparse() != nullptr      ? Operand(part.sparse()->transposed())
           : part.quantized() != nullptr ? Operand(part.quantized()->transposed())
                                         : Operand(part.values().transposed());
  }
  return joined(parts, -3 - joint_of(operand));
}

Operand range_of(const Operand& operand, int axis, std::int64_t first, std::int64_t count) {
  std::vector<Operand> parts;
  std::int64_t start = 0;
  const bool is_joint = joint_of(operand) == axis;
  for (const Operand& part : parts_of(operand)) {
    const std::int64_t size = part.shape()[axis];
    const std::int64_t from = std::max<std::int64_t>(first - start, 0), to = std::min(first + count - start, size);
    if (from < to) parts.emplace_back(sliced(part.values(), axis, from, to - from));
    if (is_joint) start += size;
  }
  if (parts.empty()) {
    for (const Operand& part : parts_of(operand)) parts.emplace_back(sliced(part.values(), axis, 0, 0));
  }
  return joined(parts, joint_of(operand));
}

}  // namespace work
}  // namespace gemmsmith
