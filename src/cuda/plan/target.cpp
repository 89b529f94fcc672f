#include "cuda/plan/target.hpp"

#include "core/fail.hpp"

namespace gemmsmith::cuda {

Target typical_target(std::string_view architecture) {
  if (architecture == "sm_90" || architecture == "sm_90a") return {.capability = 90, .sms = 132};
  fail("the architecture is {}, but gemmsmith has kernels for 'sm_90' (Hopper) and 'cpu' only.",
       quoted_text(architecture));
}

}  // namespace gemmsmith::cuda
