#pragma once

// A model of sm_120's `mma.sync` with scales of blocks.

#include "cuda/model/elements.hpp"
#include "cuda/model/places.hpp"

namespace gemmsmith::device {
namespace model {

inline __device__ __noinline__ float4 multiply_fragments(float4 d, uint4 a, uint2 b, u32 a_scales, u32 b_scales,
                                                         MmaKind kind, Element a_type, Element b_type, u32 byte) {
  const u32 thread = threadIdx.x % warp_size;
  const u32 rows[2] = {sum_row(thread, 0), sum_row(thread, 2)};
  const u32 columns[2] = {sum_column(thread, 0), sum_column(thread, 1)};
  const ElementReader read_a(a_type), read_b(b_type);
  const bool is_e8m0 = kind != MmaKind::mxf4nvf4;
  const u32 block_words = depth_words / scales_per_row(kind);
  float sums[4] = {d.x, d.y, d.z, d.w};

#pragma unroll 1
  for (u32 word = 0; word < depth_words; ++byte) {
    float dots[4] = {};
#pragma unroll 1
    for (const u32 end = word + block_words; word < end; ++word) {
      u32 a_words[2], b_words[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        // All threads want the same register, so each can offer the one that it wants.
        const Register in_a = a_register(rows[i], word), in_b = b_register(columns[i], word);
        const u32 offered = in_a.index == 0 ? a.x : in_a.index == 1 ? a.y : in_a.index == 2 ? a.z : a.w;
        a_words[i] = __shfl_sync(~0U, offered, in_a.thread);
        b_words[i] = __shfl_sync(~0U, in_b.index == 0 ? b.x : b.y, in_b.thread);
      }
#pragma unroll 1
      for (u32 bit = 0; bit < 32; bit += read_a.bits()) {
#pragma unroll
        for (int i = 0; i < 4; ++i) dots[i] = fmaf(read_a(a_words[i / 2], bit), read_b(b_words[i % 2], bit), dots[i]);
      }
    }
    const float a_scale = scale_of(is_e8m0, a_scales, byte), b_scale = scale_of(is_e8m0, b_scales, byte);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] = add_scaled(sums[i], dots[i], __shfl_sync(~0U, a_scale, a_scale_thread(rows[i / 2])),
                           __shfl_sync(~0U, b_scale, b_scale_thread(columns[i % 2])));
    }
  }
  return {sums[0], sums[1], sums[2], sums[3]};
}

}  // namespace model

template <MmaKind kind, bool a_is_e5m2, bool b_is_e5m2, int byte>
GEMMSMITH_DEVICE void scaled_mma(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], u32 a_scales, u32 b_scales) {
  using model::Element;
  static_assert(has_scales(kind));
  static_assert(byte >= 0 && byte < 4 && byte % model::scales_per_row(kind) == 0, "The ISA has no such byte-id");
  constexpr bool is_fp8 = kind == MmaKind::mxf8f6f4;
  constexpr Element a_type = !is_fp8 ? Element::e2m1 : a_is_e5m2 ? Element::e5m2 : Element::e4m3;
  constexpr Element b_type = !is_fp8 ? Element::e2m1 : b_is_e5m2 ? Element::e5m2 : Element::e4m3;
  const float4 sums = model::multiply_fragments({d[0], d[1], d[2], d[3]}, {a[0], a[1], a[2], a[3]}, {b[0], b[1]},
                                                a_scales, b_scales, kind, a_type, b_type, byte);
  d[0] = sums.x;
  d[1] = sums.y;
  d[2] = sums.z;
  d[3] = sums.w;
}

}  // namespace gemmsmith::device
