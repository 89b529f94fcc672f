// The module's functions that convert 2:4 sparse operands. Each `out` is new, and of its source's framework.

#include "gemmsmith/sparse.hpp"

#include "tensors.hpp"

namespace gemmsmith::python {
namespace {

using namespace nb::literals;

/// Returns the call's outputs.
template <class Action>
nb::tuple convert(Tensors& tensors, const Action& action) {
  Stream stream = tensors.stream();
  {
    const Unlocked unlocked;
    action(stream);
  }
  return tensors.finish();
}

void run_sparse24(nb::handle b, nb::handle out, bool prune) {
  Tensors tensors("sparse24");
  const TensorView dense = tensors.read(b, "b");
  const Sparse24 target = tensors.read_sparse(out, "out");
  const Pruning pruning = prune ? Pruning::by_magnitude : Pruning::refuse;
  convert(tensors, [&](Stream stream) { sparse24(dense, target, pruning, stream); });
}

void run_from_cutlass(nb::handle packed, nb::handle meta, nb::handle out) {
  Tensors tensors("sparse24");
  const TensorView values = tensors.read(packed, "packed"), words = tensors.read(meta, "meta");
  const Sparse24 target = tensors.read_sparse(out, "out");
  convert(tensors, [&](Stream stream) { sparse24_from_cutlass(values, words, target, stream); });
}

/// The dense values, with K last whichever way the operand lies.
nb::object run_to_dense(nb::handle sparse) {
  Tensors tensors("to_dense");
  const Sparse24 given = tensors.read_sparse(sparse, "sparse");
  const Sparse24 source = given.is_transposed ? given : given.transposed();
  const TensorView result = tensors.new_output({source.shape(), source.values.dtype});
  return convert(tensors, [&](Stream stream) { to_dense(source, result, stream); })[0];
}

}  // namespace

void bind_sparse(nb::module_& module) {
  module.def("sparse24", run_sparse24, "b"_a, "out"_a, "prune"_a);
  module.def("sparse24_from_cutlass", run_from_cutlass, "packed"_a, "meta"_a, "out"_a);
  module.def("sparse24_lines", run_to_dense, "sparse"_a);
}

}  // namespace gemmsmith::python
