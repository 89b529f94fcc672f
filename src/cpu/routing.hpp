#pragma once

// `route`, `sort_by_expert`, `scatter` and `put` on the CPU, for arguments that have been checked.

#include "gemmsmith/experts.hpp"
#include "problem/scatter.hpp"

namespace gemmsmith::cpu {

void route(const TensorView& logits, const Routing& out, const RouteOptions& options);
void sort_by_expert(const TensorView& ids, const SortedSlots& out);
void scatter(const problem::Scatter& job);
void put(const problem::Put& job);

}  // namespace gemmsmith::cpu
