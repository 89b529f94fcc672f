#pragma once

// `route` and `sort_by_expert` on the CPU, for arguments that have been checked.

#include "gemmsmith/experts.hpp"

namespace gemmsmith::cpu {

void route(const TensorView& logits, const Routing& out, const RouteOptions& options);
void sort_by_expert(const TensorView& ids, const SortedSlots& out);

}  // namespace gemmsmith::cpu
