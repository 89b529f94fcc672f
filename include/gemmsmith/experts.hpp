#pragma once

// A mixture-of-experts layer, and the parts around its ragged products. Choice j of token t is slot `t * k + j`.
// On a GPU none of these calls synchronises, and a captured CUDA graph serves any routing.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "gemmsmith/activation.hpp"
#include "gemmsmith/export.hpp"
#include "gemmsmith/matmul.hpp"
#include "gemmsmith/problem.hpp"

namespace gemmsmith {

/// Whether the softmax is of the chosen logits or of all of them. With `none`, the weights are the chosen logits.
enum class Softmax : std::uint8_t { after, before, none };

struct RouteOptions {
  Softmax softmax = Softmax::after;
  /// Divides each token's weights by their sum.
  bool renormalize = false;
  /// The weights are the chosen logits' sigmoids, and no softmax is taken.
  bool sigmoid = false;
  /// These three steer the choice, and not the weights. It goes by *scores*: the sigmoids, the softmax if that is taken
  /// `before`, or else the logits, plus this vector of E floats.
  std::optional<TensorView> bias = {};
  /// The experts are that many equal runs, of which only the `top_groups` with the greatest sums of their two best
  /// scores are chosen from.
  std::optional<int> groups = {}, top_groups = {};
  /// It multiplies the finished weights.
  float scale = 1;
};

/// Each token's k experts and their weights. Both are (…, k).
struct Routing {
  TensorView ids;
  TensorView weights;
};

/// Chooses the greatest k of each token's `logits`, (…, E), in falling order: NaN first, and of equal ones the lower
/// id. `out.ids` is int32, and `out.weights` is float32.
GEMMSMITH_API void route(const TensorView& logits, const Routing& out, const RouteOptions& options = {},
                         Stream stream = nullptr);

/// Slots in the order of their experts, in int32. A slot's place in that order is its row.
struct SortedSlots {
  /// (E + 1): each expert's first row, and then the number of live rows.
  TensorView offsets;
  /// Each row's token and slot, or -1 after the last live row. They have as many elements as the ids.
  TensorView tokens;
  std::optional<TensorView> slots;
  /// Each slot's row, or -1 if it is skipped. It has the shape of the ids.
  TensorView rows;
};

/// Sorts the slots of `ids`, (…, k), keeping their order within an expert. An id outside [0, E) is skipped.
GEMMSMITH_API void sort_by_expert(const TensorView& ids, const SortedSlots& out, Stream stream = nullptr);
/// The same with the caller's scratch memory, which may hold anything, in place of some from the stream's pool.
GEMMSMITH_API void sort_by_expert(const TensorView& ids, const SortedSlots& out, std::span<std::byte> workspace,
                                  Stream stream);
GEMMSMITH_API std::size_t sort_by_expert_workspace_bytes(const TensorView& ids, std::int64_t experts);

struct CombineOptions {
  std::optional<int> max_sms = {};
};

/// Computes `out[t] = Σ_j weights[t, j] · y_rows[rows[t, j]]` in fp32, with j ascending. `rows` is (…, k), and an entry
/// outside `y_rows`, such as -1, adds nothing.
GEMMSMITH_API void combine(const TensorView& y_rows, const TensorView& rows, const std::optional<TensorView>& weights,
                           const TensorView& out, const CombineOptions& options = {}, Stream stream = nullptr);

/// The tensors of an expert layer. All may have any strides, but the leading axes of `out` must be viewable as one.
struct MoeArguments {
  /// (…, H).
  TensorView x;
  /// From `route` or any other router. A slot whose id is outside [0, E) adds nothing.
  Routing routing;
  /// (E, H, 2I), or (E, H, I) with an activation that is not gated. Either weight has x's type, 8 bits or an MX format.
  Operand w_in;
  /// (E, I, H).
  Operand w_out;
  /// (…, H).
  TensorView out;
  /// (…, H). It is added to the result, before that is rounded.
  std::optional<TensorView> residual = {};
};

struct MoeOptions {
  Activation activation = "swiglu";
  GateLayout gate_layout = GateLayout::halves;
  /// A value per column of its weight: (E, columns), or (columns) for every expert.
  std::optional<TensorView> bias_in = {};
  std::optional<TensorView> bias_out = {};
  Precision precision = Precision::standard;
  std::optional<int> max_sms = {};
  /// For 8-bit or MX weights: quantizes x, per row or in blocks of (1, 128) if `w_in`'s scales vary along H, and the
  /// activation in such blocks. MXFP8 has its own blocks for both.
  std::optional<Format> quantize_activations = {};
  /// A token's bits depend on nothing but its own features and routing.
  bool batch_invariant = false;
  /// A recipe for multiplying weights of floats in fp8: "tensor", "row" or "block". See docs/fp8.md.
  std::string fp8 = {};
};

/// Computes `out[t] = Σ_j weights[t, j] · (activation(x[t] · w_in[e] + bias_in[e]) · w_out[e] + bias_out[e])`, where
/// e is `ids[t, j]`. Each expert's result is rounded to x's type, as is the activation unless it is quantized.
GEMMSMITH_API void moe(const MoeArguments& arguments, const MoeOptions& options = {}, Stream stream = nullptr);
/// The same with the caller's scratch memory, which may hold anything, in place of some from the stream's pool.
GEMMSMITH_API void moe(const MoeArguments& arguments, const MoeOptions& options, std::span<std::byte> workspace,
                       Stream stream);
/// It reads no tensor, so `data` may be null, which counts as aligned. It compiles the layer's products.
GEMMSMITH_API std::size_t moe_workspace_bytes(const MoeArguments& arguments, const MoeOptions& options = {});

}  // namespace gemmsmith
