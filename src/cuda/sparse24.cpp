#include "cuda/sparse24.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "cuda/runtime/kernel.hpp"
#include "cuda/runtime/memory.hpp"

namespace gemmsmith::cuda {

KernelSource sparse24_source(DType dtype) {
  const int bits = 8 * size_of(dtype);
  Skeleton skeleton{.name = "sparse24", .variant = fmt::format("_{}_bits", bits)};
  skeleton.define_type("Bits", fmt::format("u{}", bits));
  return plain_source(skeleton, "Sparse24Parameters", device::sparse24_threads);
}

device::u64 run_sparse24(device::Sparse24Parameters parameters, DType dtype, int gpu, Stream stream) {
  constexpr std::int64_t most_blocks = 1 << 16;
  const auto jobs = static_cast<std::int64_t>(parameters.jobs());
  const Launchable kernel(sparse24_source(dtype), {device::sparse24_threads}, gpu);
  const std::int64_t blocks = std::min(ceil_div(jobs, device::sparse24_threads), most_blocks);
  device::u64 fault = device::no_fault;
  if (!parameters.is_check()) {
    kernel.run(blocks, &parameters, stream);
    return fault;
  }
  const std::shared_ptr<void> word = allocate(gpu, sizeof fault);
  parameters.first_fault = static_cast<device::u64*>(word.get());
  copy(word.get(), Device::cuda(gpu), &fault, Device::cpu(), sizeof fault);
  kernel.run(blocks, &parameters, stream);
  copy(&fault, Device::cpu(), word.get(), Device::cuda(gpu), sizeof fault);
  return fault;
}

}  // namespace gemmsmith::cuda
