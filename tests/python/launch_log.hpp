// Prints each launch with its parameters, and each tensor map. With LOG_DRIVER it stands in for those functions of the
// driver, and otherwise for CUDA's runtime, so that the library's launches can be compared with an exported source's.
// TENSOR_COUNTS has one character for each launch, counted from '0'.

#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include "cuda/device/common/parameters.hpp"

inline int log_map(void* /*map*/, int type, unsigned rank, void* data, const uint64_t* sizes, const uint64_t* strides,
                   const unsigned* box, const unsigned* /*steps*/, int interleave, int swizzle, int promotion,
                   int fill) {
  std::printf("log: map %d %p %d %d %d %d", type, data, interleave, swizzle, promotion, fill);
  for (unsigned i = 0; i < rank; ++i) std::printf(" %lu:%lu:%u", sizes[i], i > 0 ? strides[i - 1] : 0, box[i]);
  std::printf("\n");
  return 0;
}

template <class Parameter>
void log_words(Parameter parameter) {
  __builtin_clear_padding(&parameter);
  std::printf("log:");
  for (size_t i = 0; i < sizeof parameter / 4; ++i) std::printf(" %x", reinterpret_cast<unsigned*>(&parameter)[i]);
  std::printf("\n");
}

inline int log_launch(unsigned blocks, unsigned threads, size_t shared_bytes, unsigned attributes, void** parameters) {
  static const char* count = std::getenv("TENSOR_COUNTS");
  std::printf("log: launch %u %u %zu %u\n", blocks, threads, shared_bytes, attributes);
  log_words(*static_cast<gemmsmith::device::Geometry*>(parameters[0]));
  for (int i = 0; i < *count - '0'; ++i) log_words(static_cast<gemmsmith::device::Strided*>(parameters[1])[i]);
  ++count;
  return std::fflush(stdout);
}

constexpr uintptr_t workspace_address = uintptr_t{100} << 32;

#ifdef LOG_DRIVER
#include "cuda/runtime/driver.hpp"

extern "C" {
int cuTensorMapEncodeTiled(void* map, int type, unsigned rank, void* data, const uint64_t* sizes,
                           const uint64_t* strides, const unsigned* box, const unsigned* steps, int interleave,
                           int swizzle, int promotion, int fill) {
  return log_map(map, type, rank, data, sizes, strides, box, steps, interleave, swizzle, promotion, fill);
}
int cuLaunchKernelEx(const gemmsmith::cuda::LaunchConfig* config, void* /*kernel*/, void** parameters) {
  return log_launch(config->grid[0], config->block[0], config->shared_bytes, config->attribute_count, parameters);
}
int cuMemAllocAsync(uintptr_t* address) { return *address = workspace_address, 0; }
}
#else
#include <cuda_runtime.h>

#undef __launch_bounds__
#define __launch_bounds__(...)

cudaError_t cudaGetDevice(int* gpu) { return *gpu = 0, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return *value = which == cudaDevAttrComputeCapabilityMajor ? 9 : 0, cudaSuccess;
}
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t) { return cudaErrorUnknown; }
cudaError_t cudaOccupancyMaxActiveClusters(int* count, const void*, const cudaLaunchConfig_t*) {
  return *count = 1, cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int*, const void*, int, size_t) { return cudaErrorUnknown; }
cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  return *function = reinterpret_cast<void*>(log_map), cudaSuccess;
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void** parameters) {
  log_launch(config->gridDim.x, config->blockDim.x, config->dynamicSmemBytes, config->numAttrs, parameters);
  return cudaSuccess;
}
#endif
