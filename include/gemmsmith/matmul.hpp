#pragma once

#include <optional>

#include "gemmsmith/activation.hpp"
#include "gemmsmith/epilogue.hpp"
#include "gemmsmith/export.hpp"
#include "gemmsmith/problem.hpp"

namespace gemmsmith {

/// Computes `outputs = epilogue(a · b, inputs)` on `stream`, with a cached plan. Any workspace comes from the
/// stream's memory pool, so the call may be captured in a CUDA graph.
GEMMSMITH_API void fused(const Epilogue& epilogue, const Arguments& arguments, const Options& options = {},
                         Stream stream = nullptr);

struct MatmulOptions {
  std::optional<Input> bias = {};
  /// A gated one halves the width.
  std::optional<Activation> activation = {};
  GateLayout gate_layout = GateLayout::halves;
  /// Adds the result into `out`.
  bool accumulate = false;
  Options options = {};
  /// As in `Arguments`. With `offsets`, a bias is (N) or (E, N).
  std::optional<TensorView> offsets = {};
  std::optional<TensorView> k_offsets = {};
  std::optional<TensorView> gather = {};
};

/// Computes `out = activation(a · b + bias)`. A weight is (…, K, N), with any strides.
GEMMSMITH_API void matmul(const Operand& a, const Operand& b, const TensorView& out, const MatmulOptions& options = {},
                          Stream stream = nullptr);

/// The epilogue that `matmul` runs. Its inputs are the bias if there is one, then `out` if it accumulates.
GEMMSMITH_API Epilogue matmul_epilogue(const MatmulOptions& options);

}  // namespace gemmsmith
