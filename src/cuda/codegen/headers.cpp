#include "cuda/codegen/source.hpp"

namespace gemmsmith::cuda {

std::span<const Header> device_headers() {
  static constexpr Header headers[] = {
#include "device_headers.inc"
  };
  return headers;
}

}  // namespace gemmsmith::cuda
