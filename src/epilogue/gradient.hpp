#pragma once

// The derivative of a whole epilogue.

#include <cstdint>
#include <optional>
#include <vector>

#include "epilogue/graph.hpp"

namespace gemmsmith::epilogue {

/// What `differentiate` needs to know of a call. Its answer holds for any sizes that are 1 where these are, and give
/// the same widths.
struct GradientRequest {
  /// The product's columns.
  std::int64_t n = 0;
  /// Of the result, with a vector operand counted as a matrix.
  int rank = 2;
  /// A number has no axes.
  std::vector<Dims> input_shapes = {};
  /// For the product, and then for each input.
  std::vector<bool> wanted = {};
  /// Per output.
  std::vector<bool> has_cotangent = {};
  /// Per output, whether the backward pass may read it in place of the product, if its type is precise enough.
  std::vector<bool> reusable = {};
  /// Per input, or empty. The shape of one that is `per_group` leaves out its first axis, and its gradient is a
  /// `per_group` sum that keeps the axes of a matrix. If it has ragged rows, its gradient is that of a plain input.
  std::vector<bool> per_group = {};
  /// Per output, or empty for float32.
  std::vector<DType> output_types = {};
  /// In which the operands' gradients are multiplied.
  DType gradient_type = DType::float32;
};

/// How to run a fused call so that it can be differentiated, and how to get from its outputs' cotangents to the
/// gradients of its product and inputs.
struct Gradient {
  /// An epilogue for a product of the result's shape with a K of 0.
  struct Pass {
    Epilogue epilogue;
    /// Its inputs, as positions in the list of: the call's inputs, the saved output if there is one, and the cotangent
    /// of each output that has one. That of a reduction is given as the cotangent of the value that it reduces.
    std::vector<int> arguments;
  };
  /// Where a gradient is. With neither field set, it is zero or was not wanted.
  struct Source {
    /// An output of `backward`. For an input that broadcasts, it is a sum that keeps its axes.
    std::optional<int> output = {};
    /// An output of the call, whose cotangent is this gradient as it stands.
    std::optional<int> cotangent = {};
  };
  struct Reduction {
    const Reducer* reducer = nullptr;
    /// At most one of these is set. An input's gradient leaves out its use as an initial value.
    std::optional<int> initial_input = {};
    std::optional<double> initial_constant = {};
    /// Of the value that is reduced.
    std::int64_t columns = 0;
    bool per_group = false;
  };

  /// The call's epilogue, with the pre-activation as one more output if none of its own can be `saved`.
  Epilogue forward = {};
  /// The output of `forward` that the passes read, if they need the product. `has_cotangent` does not affect it.
  std::optional<int> saved = {};
  DType saved_type = DType::float32;
  /// The request's `gradient_type`, or float32 if the product's gradient could leave float16's range although the
  /// cotangents do not. The caller then scales it into that range.
  DType product_gradient_type = DType::float32;
  std::optional<Pass> backward = {};
  /// For the product, and then for each input.
  std::vector<Source> gradients = {};
  /// Per output of the call.
  std::vector<std::optional<Reduction>> reduced = {};
  /// Gives the operand of each reduction that is not linear, in order, from which the caller finds each term's share.
  std::optional<Pass> unreduced = {};
};

Gradient differentiate(const Epilogue& epilogue, const GradientRequest& request);

}  // namespace gemmsmith::epilogue
