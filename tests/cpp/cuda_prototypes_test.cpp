// Holds the library's own declarations of the driver's and NVRTC's API against the toolkit's headers.

#include <gtest/gtest.h>

#ifndef GEMMSMITH_HAVE_CUDA_HEADERS

TEST(CudaPrototypes, MatchTheHeaders) { GTEST_SKIP() << "needs the CUDA toolkit's headers"; }

#else

#include <cuda.h>
#include <nvrtc.h>

#include <cstddef>
#include <type_traits>

#include "cuda/device/common/parameters.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/nvrtc.hpp"

namespace gemmsmith::cuda {
namespace {

/// Whether a function that is passed `Ours` sees a `Real`.
template <class Ours, class Real>
constexpr bool passes_as() {
  if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Real>) {
    using To = std::remove_cv_t<std::remove_pointer_t<Ours>>;
    using RealTo = std::remove_cv_t<std::remove_pointer_t<Real>>;
    if constexpr (std::is_void_v<To>) {
      return std::is_void_v<RealTo> || std::is_class_v<RealTo>;
    } else {
      return passes_as<To, RealTo>();
    }
  } else {
    return sizeof(Ours) == sizeof(Real) && std::is_pointer_v<Ours> == std::is_pointer_v<Real> &&
           std::is_floating_point_v<Ours> == std::is_floating_point_v<Real>;
  }
}

template <class... Ours, class Status, class... Real>
constexpr bool same_abi(int (* /*ours*/)(Ours...), Status (* /*real*/)(Real...)) {
  return passes_as<int, Status>() && (passes_as<Ours, Real>() && ...);
}

TEST(CudaPrototypes, MatchTheHeaders) {
#define GEMMSMITH_COMPARE(symbol, parameters) \
  EXPECT_TRUE(same_abi(static_cast<int(*) parameters>(nullptr), static_cast<decltype(&::symbol)>(nullptr))) << #symbol;
  GEMMSMITH_DRIVER_FUNCTIONS(GEMMSMITH_COMPARE)
  GEMMSMITH_NVRTC_FUNCTIONS(GEMMSMITH_COMPARE)
}

TEST(CudaPrototypes, ConstantsMatchTheHeaders) {
#define GEMMSMITH_COMPARE_CONSTANT(name, header_name, value) EXPECT_EQ(constant::name, header_name);
  GEMMSMITH_DRIVER_CONSTANTS(GEMMSMITH_COMPARE_CONSTANT)
}

TEST(CudaPrototypes, StructsMatchTheHeaders) {
  EXPECT_EQ(sizeof(device::TensorMap), sizeof(CUtensorMap));
  EXPECT_EQ(sizeof(LaunchAttribute), sizeof(CUlaunchAttribute));
  EXPECT_EQ(offsetof(LaunchAttribute, value), offsetof(CUlaunchAttribute, value));
  EXPECT_EQ(offsetof(LaunchConfig, block), offsetof(CUlaunchConfig, blockDimX));
  EXPECT_EQ(offsetof(LaunchConfig, shared_bytes), offsetof(CUlaunchConfig, sharedMemBytes));
  EXPECT_EQ(offsetof(LaunchConfig, stream), offsetof(CUlaunchConfig, hStream));
  EXPECT_EQ(offsetof(LaunchConfig, attributes), offsetof(CUlaunchConfig, attrs));
  EXPECT_EQ(offsetof(LaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));
}

}  // namespace
}  // namespace gemmsmith::cuda

#endif
