#pragma once

// The parts of a mixture-of-experts layer around its ragged products.

#include <optional>

#include "gemmsmith/export.hpp"
#include "gemmsmith/problem.hpp"

namespace gemmsmith {

/// Computes `out[t] = Σ_j weights[t, j] · y_rows[rows[t, j]]` in fp32, with j ascending. `rows` is (T, k), and an entry
/// outside `y_rows`, such as -1, adds nothing. Of `options`, only `max_sms` matters.
GEMMSMITH_API void combine(const TensorView& y_rows, const TensorView& rows, const std::optional<TensorView>& weights,
                           const TensorView& out, const Options& options = {}, Stream stream = nullptr);

}  // namespace gemmsmith
