#pragma once

// The `map` kernel with one float32 input, whose terms are its three outputs.

#include "cuda/device/common/terms.cuh"
#include "cuda/device/map/kernel.cuh"

namespace gemmsmith::device {

template <class Ports>
struct StoresTerms : Ports {
  static GEMMSMITH_DEVICE void apply(Position /*at*/, const float* /*acc*/, const u32* in, u32* out) {
    store_terms(__uint_as_float(in[0]), out);
  }
};

template <class Config, class Ports>
GEMMSMITH_DEVICE void terms_kernel(const Parameters& parameters) {
  map_kernel<Config, StoresTerms<Ports>>(parameters);
}

}  // namespace gemmsmith::device
