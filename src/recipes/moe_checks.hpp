#pragma once

#include <cstdint>
#include <optional>

#include "recipes/rule.hpp"

namespace gemmsmith::recipes {

/// The arguments of an expert layer, whose types and shapes agree, and its sizes.
struct MoeLayer {
  /// `format` is that of the activations, if they are quantized.
  MoeLayer(const Call& call, bool is_gated, std::optional<Format> format);

  const Argument &x, &ids, &weights, &w_in, &w_out, &bias_in, &bias_out, &residual;
  std::int64_t tokens = 0, slots = 0, experts = 0, hidden = 0, inner = 0;
};

}  // namespace gemmsmith::recipes
