#pragma once

// The derivatives of `combine`, `scatter` and `route`.

#include <optional>

#include "work/builder.hpp"

namespace gemmsmith::gradient {

void of_row_sum(work::Builder& builder, const work::RowSumCall& call, const TensorView& cotangent,
                const std::optional<TensorView>& to_terms, const std::optional<TensorView>& to_weights);

/// Callers edit ids and weights in place, so this chooses them again. `cotangent` is that of the weights.
void of_route(work::Builder& builder, const TensorView& logits, RouteOptions options, const TensorView& cotangent,
              const TensorView& target);

}  // namespace gemmsmith::gradient
