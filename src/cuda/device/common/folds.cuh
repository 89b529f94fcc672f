#pragma once

// The last stage of small reductions, inside the kernel that runs the first. Each block counts itself out as it ends,
// and the last one folds all partial results. It runs the code of the `map` steps that larger ones take, in their
// order.

#include "cuda/device/common/runs.cuh"
#include "cuda/device/common/shared.cuh"

namespace gemmsmith::device {

/// All `threads` that wrote a block's partial results call this last. Each of `Folds` has the `Config` and `Epilogue`
/// of a `map` step, and its `first_tensor` among the kernel's.
template <u32 threads, class... Folds>
GEMMSMITH_DEVICE void fold_in_last_block(const Parameters& parameters, u32 thread, FoldList<Folds...> /*folds*/) {
  if constexpr (sizeof...(Folds) > 0) {
    const auto any = [](bool vote) { return any_at_barrier<threads>(3, vote); };
    any(false);
    u32 before = ~0U;
    // The last increment wraps to zero, for the next launch.
    if (thread == 0) {
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(before)
                   : "l"(parameters.geometry.folds.ended_blocks), "r"(block_count(parameters.geometry) - 1)
                   : "memory");
    }
    if (!any(before == block_count(parameters.geometry) - 1)) return;
    const FoldSizes::Matrix* size = parameters.geometry.folds.of;
    const auto fold = [&]<class Fold>(Fold) {
      const Geometry geometry{.rows = size->rows, .width = size->width};
#pragma unroll 1
      for (u32 i = thread; i < geometry.rows * geometry.width; i += threads) {
        map_rows<typename Fold::Config, typename Fold::Epilogue>(
            {geometry, parameters.tensors + Fold::first_tensor, nullptr},
            {.row = i / geometry.width, .column = i % geometry.width, .row_end = geometry.rows}, [](auto&...) {});
      }
      ++size;
      any(false);
    };
    (fold(Folds()), ...);
  }
}

}  // namespace gemmsmith::device
