#include "work/parts.hpp"

#include "core/fail.hpp"

namespace gemmsmith::work {

std::string_view kind_of(const Operand& operand) {
  return operand.sparse() != nullptr ? "sparse" : operand.quantized() != nullptr ? "quantized" : "dense";
}

bool is_plain(const Operand& operand) { return kind_of(operand) == "dense" && operand.continuation() == nullptr; }

std::vector<Operand> parts_of(const Operand& operand) {
  const auto part = [](const TensorView& values, const Quantized* quantized, const Sparse24* sparse) {
    return sparse != nullptr ? Operand(*sparse) : quantized != nullptr ? Operand(*quantized) : Operand(values);
  };
  std::vector parts = {part(operand.values(), operand.quantized(), operand.sparse())};
  if (const Operand::Continuation* rest = operand.continuation())
    parts.push_back(part(rest->values, rest->quantized.get(), rest->sparse.get()));
  return parts;
}

int joint_of(const Operand& operand) {
  const int axis = operand.continuation() == nullptr ? -1 : operand.continuation()->axis;
  return axis < 0 ? axis : axis - operand.values().shape.size();
}

Dims shape_of(const Operand& operand) {
  Dims shape = operand.shape();
  if (const Operand::Continuation* rest = operand.continuation()) shape[rest->axis] += rest->shape()[rest->axis];
  return shape;
}

Operand joined(const std::vector<Operand>& parts, int axis) {
  if (parts.size() == 1) return parts[0];
  const Operand &first = parts[0], &second = parts[1];
  if (kind_of(first) != kind_of(second)) {
    fail<InvalidType>("a concat joins a {} and a {} weight, but its parts must be of one kind. Convert one of them.",
                      kind_of(first), kind_of(second));
  }
  if (first.sparse() != nullptr) return concat(*first.sparse(), *second.sparse(), axis);
  if (first.quantized() != nullptr) return concat(*first.quantized(), *second.quantized(), axis);
  return concat(first.values(), second.values(), axis);
}

Operand transposed(const Operand& operand) {
  std::vector<Operand> parts = parts_of(operand);
  for (Operand& part : parts) {
    part = part.sparse() != nullptr      ? Operand(part.sparse()->transposed())
           : part.quantized() != nullptr ? Operand(part.quantized()->transposed())
                                         : Operand(part.values().transposed());
  }
  return joined(parts, -3 - joint_of(operand));
}

}  // namespace gemmsmith::work
