// Tensors on the GPU if there is one, and otherwise on the CPU.

#pragma once

#include <vector>

#include "core/arithmetic.hpp"
#include "gemmsmith/gemmsmith.hpp"

namespace gemmsmith {

using Floats = std::vector<float>;

inline Tensor tensor(const Floats& values, const Dims& shape, DType dtype = DType::bfloat16) {
  return Tensor::from_floats(values, shape, dtype, default_device());
}

inline Tensor filled(const Dims& shape, float value, DType dtype = DType::bfloat16) {
  return tensor(Floats(element_count(shape), value), shape, dtype);
}

inline Floats real_values(const Quantized& x) {
  const Tensor real(x.shape(), DType::float32, x.values.device);
  dequantize(x, real);
  return real.to_floats();
}

}  // namespace gemmsmith
