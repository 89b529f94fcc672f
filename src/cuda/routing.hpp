#pragma once

// `route`, `sort_by_expert`, `scatter` and `put` on a GPU, for arguments that have been checked.

#include <cstddef>
#include <cstdint>

#include "cuda/codegen/source.hpp"
#include "gemmsmith/experts.hpp"
#include "problem/scatter.hpp"

namespace gemmsmith::cuda {

/// A `nested` kernel also takes tensors whose leading axes do not merge.
KernelSource route_source(DType logits, std::int64_t experts, bool nested, bool steered);
void route(const TensorView& logits, const Routing& out, const RouteOptions& options, Stream stream);

/// How a sort is divided among blocks, in the terms of `device::SortParameters`.
struct SortGrid {
  SortGrid(std::int64_t slots, std::int64_t experts);
  std::size_t workspace_bytes() const;

  std::int64_t ranges, bins, chunks, run;
};

KernelSource sort_source(DType ids, bool nested);
KernelSource few_slots_source(DType ids, std::int64_t experts, bool nested);
/// `workspace` is aligned to 4 bytes.
void sort_by_expert(const TensorView& ids, const SortedSlots& out, std::byte* workspace, Stream stream);

KernelSource scatter_source(DType terms, DType out);
/// `workspace` has 4 aligned bytes for each slot.
void scatter(const problem::Scatter& job, std::byte* workspace, Stream stream);

KernelSource put_source();
void put(const problem::Put& job, Stream stream);

}  // namespace gemmsmith::cuda
