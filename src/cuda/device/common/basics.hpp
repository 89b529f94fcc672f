#pragma once

// The .hpp files under cuda/device are compiled both by NVRTC, which has no standard headers, and into the library.

#ifdef __CUDACC__
#define GEMMSMITH_DEVICE __device__ __forceinline__
#define GEMMSMITH_SHARED __host__ __device__ __forceinline__ constexpr
#else
#define GEMMSMITH_SHARED constexpr
#endif

namespace gemmsmith::device {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

template <bool first, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool first, class First, class Second>
using Either = typename Choice<first, First, Second>::Type;

template <class First, class Second>
constexpr bool is_same = false;
template <class Type>
constexpr bool is_same<Type, Type> = true;

/// For the concepts that list what a generated `Config` must have. It is never called.
template <class... Types, class... Constants>
GEMMSMITH_SHARED void has(Constants... /*constants*/) {}

constexpr int warp_size = 32;

GEMMSMITH_SHARED u32 divide_up(u32 number, u32 divisor) { return (number + divisor - 1) / divisor; }

}  // namespace gemmsmith::device
