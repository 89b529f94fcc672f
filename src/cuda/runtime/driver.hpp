#pragma once

// The little of the CUDA driver's API that the library uses, declared here so that building needs no toolkit.
// tests/cpp/cuda_prototypes_test.cpp holds these declarations against the real headers.

#include <cstddef>
#include <cstdint>
#include <string>

namespace gemmsmith::cuda {

/// Any of the driver's opaque pointers.
using Handle = void*;
using Address = unsigned long long;

struct LaunchAttribute {
  int id = 0;
  alignas(8) unsigned value[16] = {};
};

struct LaunchConfig {
  unsigned grid[3] = {1, 1, 1};
  unsigned block[3] = {1, 1, 1};
  unsigned shared_bytes = 0;
  Handle stream = nullptr;
  LaunchAttribute* attributes = nullptr;
  unsigned attribute_count = 0;
};

// X(our name, the header's name, value)
#define GEMMSMITH_DRIVER_CONSTANTS(X)                                              \
  X(sm_count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                        \
  X(capability_major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)            \
  X(capability_minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)            \
  X(block_shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97) \
  X(static_shared_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, 1)                   \
  X(max_dynamic_shared_bytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)  \
  X(cluster_dimension, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 4)                   \
  X(dependent_launch, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)    \
  X(capture_relaxed, CU_STREAM_CAPTURE_MODE_RELAXED, 2)                            \
  X(stream_non_blocking, CU_STREAM_NON_BLOCKING, 1)                                \
  X(host_portable, CU_MEMHOSTREGISTER_PORTABLE, 1)                                 \
  X(host_mapped, CU_MEMHOSTREGISTER_DEVICEMAP, 2)                                  \
  X(already_registered, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, 712)            \
  X(map_uint8, CU_TENSOR_MAP_DATA_TYPE_UINT8, 0)                                   \
  X(map_uint16, CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                                 \
  X(map_uint32, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2)                                 \
  X(map_tfloat32, CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, 11)                            \
  X(map_swizzle_none, CU_TENSOR_MAP_SWIZZLE_NONE, 0)                               \
  X(map_swizzle_32, CU_TENSOR_MAP_SWIZZLE_32B, 1)                                  \
  X(map_swizzle_64, CU_TENSOR_MAP_SWIZZLE_64B, 2)                                  \
  X(map_swizzle_128, CU_TENSOR_MAP_SWIZZLE_128B, 3)                                \
  X(map_promote_128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)

// X(symbol, parameters). Each returns a status, which is 0 for success.
#define GEMMSMITH_DRIVER_FUNCTIONS(X)                                                                      \
  X(cuInit, (unsigned))                                                                                    \
  X(cuDriverGetVersion, (int*))                                                                            \
  X(cuGetErrorString, (int, const char**))                                                                 \
  X(cuDeviceGetCount, (int*))                                                                              \
  X(cuDeviceGet, (int*, int))                                                                              \
  X(cuDeviceGetName, (char*, int, int))                                                                    \
  X(cuDeviceGetAttribute, (int*, int, int))                                                                \
  X(cuDevicePrimaryCtxRetain, (Handle*, int))                                                              \
  X(cuCtxGetDevice, (int*))                                                                                \
  X(cuCtxGetCurrent, (Handle*))                                                                            \
  X(cuCtxGetId, (Handle, unsigned long long*))                                                             \
  X(cuCtxPushCurrent_v2, (Handle))                                                                         \
  X(cuCtxPopCurrent_v2, (Handle*))                                                                         \
  X(cuCtxSynchronize, ())                                                                                  \
  X(cuThreadExchangeStreamCaptureMode, (int*))                                                             \
  X(cuModuleLoadData, (Handle*, const void*))                                                              \
  X(cuModuleUnload, (Handle))                                                                              \
  X(cuModuleGetFunction, (Handle*, Handle, const char*))                                                   \
  X(cuFuncSetAttribute, (Handle, int, int))                                                                \
  X(cuFuncGetAttribute, (int*, int, Handle))                                                               \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, (int*, Handle, int, std::size_t))                         \
  X(cuOccupancyMaxActiveClusters, (int*, Handle, const LaunchConfig*))                                     \
  X(cuLaunchKernelEx, (const LaunchConfig*, Handle, void**, void**))                                       \
  X(cuTensorMapEncodeTiled, (void*, int, std::uint32_t, void*, const std::uint64_t*, const std::uint64_t*, \
                             const std::uint32_t*, const std::uint32_t*, int, int, int, int))              \
  X(cuMemAlloc_v2, (Address*, std::size_t))                                                                \
  X(cuMemFree_v2, (Address))                                                                               \
  X(cuMemAllocAsync, (Address*, std::size_t, Handle))                                                      \
  X(cuMemFreeAsync, (Address, Handle))                                                                     \
  X(cuMemHostRegister_v2, (void*, std::size_t, unsigned))                                                  \
  X(cuMemHostGetDevicePointer_v2, (Address*, void*, unsigned))                                             \
  X(cuMemcpy, (Address, Address, std::size_t))                                                             \
  X(cuMemcpyAsync, (Address, Address, std::size_t, Handle))                                                \
  X(cuStreamSynchronize, (Handle))                                                                         \
  X(cuStreamIsCapturing, (Handle, int*))                                                                   \
  X(cuStreamGetCtx, (Handle, Handle*))                                                                     \
  X(cuStreamGetId, (Handle, unsigned long long*))                                                          \
  X(cuStreamCreate, (Handle*, unsigned))                                                                   \
  X(cuStreamDestroy_v2, (Handle))                                                                          \
  X(cuStreamBeginCapture_v2, (Handle, int))                                                                \
  X(cuStreamEndCapture, (Handle, Handle*))                                                                 \
  X(cuGraphInstantiateWithFlags, (Handle*, Handle, unsigned long long))                                    \
  X(cuGraphLaunch, (Handle, Handle))                                                                       \
  X(cuGraphDestroy, (Handle))                                                                              \
  X(cuGraphExecDestroy, (Handle))                                                                          \
  X(cuEventCreate, (Handle*, unsigned))                                                                    \
  X(cuEventRecord, (Handle, Handle))                                                                       \
  X(cuEventSynchronize, (Handle))                                                                          \
  X(cuEventElapsedTime, (float*, Handle, Handle))                                                          \
  X(cuEventDestroy_v2, (Handle))

namespace constant {
#define GEMMSMITH_DEFINE(name, header_name, value) constexpr int name = value;
GEMMSMITH_DRIVER_CONSTANTS(GEMMSMITH_DEFINE)
#undef GEMMSMITH_DEFINE
}  // namespace constant

struct Driver {
#define GEMMSMITH_DECLARE(symbol, parameters) int(*symbol) parameters = nullptr;
  GEMMSMITH_DRIVER_FUNCTIONS(GEMMSMITH_DECLARE)
#undef GEMMSMITH_DECLARE
  /// 13000 for a driver of CUDA 13.0.
  int version = 0;
  /// Why the driver cannot be used, or empty if it can.
  std::string failure;
};

/// Loads and initialises the driver on first use. It does not throw: see `Driver::failure`.
const Driver& try_driver();
/// The same, or an `Error` that says why there is none.
const Driver& driver();

/// As `Driver::version`, or 0 if there is no driver. It initialises nothing, so the process may still fork.
int installed_driver_version();

/// Throws an `Error` if `status`, from the driver while `doing` something, is not success.
void check(int status, const char* doing);

}  // namespace gemmsmith::cuda
