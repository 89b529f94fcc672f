#pragma once

#include <bitset>
#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "gemmsmith/epilogue.hpp"
#include "gemmsmith/export.hpp"
#include "gemmsmith/quantized.hpp"
#include "gemmsmith/sparse.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith {

namespace problem {
struct Validated;
}

/// A or B. Shapes and broadcasting are `numpy.matmul`'s.
class Operand {
 public:
  Operand() = default;
  Operand(const TensorView& tensor) : values_(tensor) {}
  Operand(const Tensor& tensor) : values_(tensor.view()) {}
  Operand(const Quantized& tensor) : values_(tensor.values), quantized_(std::make_shared<const Quantized>(tensor)) {}
  GEMMSMITH_API Operand(const Sparse24& tensor);

  /// The tensor, or the first part of a `concat`. Of a sparse one, these are the kept values.
  const TensorView& values() const { return values_; }
  /// Its shape in real values.
  Dims shape() const { return sparse_ ? sparse_->shape() : quantized_ ? quantized_->shape() : values_.shape; }
  /// The same with its scales, or null if it has none. If it is sparse, the values there give only type and shape.
  const Quantized* quantized() const { return quantized_.get(); }
  /// Null if it is dense.
  const Sparse24* sparse() const { return sparse_.get(); }

  struct Continuation {
    TensorView values;
    int axis = -1;
    /// Not null if the first part has scales too.
    std::shared_ptr<const Quantized> quantized = {};
    /// Not null if the first part is sparse too.
    std::shared_ptr<const Sparse24> sparse = {};
    /// The part after this one, or null.
    std::shared_ptr<const Continuation> next = {};

    Dims shape() const { return sparse ? sparse->shape() : quantized ? quantized->shape() : values.shape; }
  };
  /// The second part of a `concat`, or null.
  const Continuation* continuation() const { return continuation_.get(); }

 private:
  friend Operand concat(const std::vector<Operand>& parts, int axis);
  friend Operand concat(const TensorView& first, const TensorView& second, int axis);
  friend Operand concat(const Quantized& first, const Quantized& second, int axis);
  friend Operand concat(const Sparse24& first, const Sparse24& second, int axis);
  TensorView values_;
  std::shared_ptr<const Quantized> quantized_;
  std::shared_ptr<const Sparse24> sparse_;
  std::shared_ptr<const Continuation> continuation_;
};

/// Matrices of one kind as one operand: B along N (`axis` -1) or K (-2), or plain ones as A along K (-1). `matmul` and
/// a `Work` take any number of them. A `Problem` is one launch and takes two, as `fused` and a `Plan` therefore do.
GEMMSMITH_API Operand concat(const std::vector<Operand>& parts, int axis);

/// The same for two tensors. docs/epilogues.md says when a call has to join them in its workspace.
inline Operand concat(const TensorView& first, const TensorView& second, int axis) {
  Operand operand(first);
  operand.continuation_ = std::make_shared<const Operand::Continuation>(Operand::Continuation{second, axis});
  return operand;
}

/// Likewise for two weights that each have their own scales.
inline Operand concat(const Quantized& first, const Quantized& second, int axis) {
  Operand operand(first);
  operand.continuation_ = std::make_shared<const Operand::Continuation>(
      Operand::Continuation{second.values, axis, std::make_shared<const Quantized>(second)});
  return operand;
}

/// Likewise for two sparse weights, along N.
inline Operand concat(const Sparse24& first, const Sparse24& second, int axis) {
  Operand operand(first);
  const Operand rest(second);
  operand.continuation_ = std::make_shared<const Operand::Continuation>(
      Operand::Continuation{second.values, axis, rest.quantized_, rest.sparse_});
  return operand;
}

/// What a call supplies for one input of an epilogue: a tensor on the operands' device, or a number.
class Input {
 public:
  Input(const TensorView& tensor) : value_(tensor) {}
  Input(const Tensor& tensor) : value_(tensor.view()) {}
  Input(std::floating_point auto number) : value_(static_cast<double>(number)) {}
  /// An unsigned number from 2^63 on can only be a seed, and keeps its bits.
  Input(std::integral auto number)
      : value_(static_cast<std::int64_t>(number)), has_wrapped_(number > decltype(number){} && *integer() < 0) {}

  /// Exactly one of these is not null.
  const TensorView* tensor() const { return std::get_if<TensorView>(&value_); }
  const double* real() const { return std::get_if<double>(&value_); }
  const std::int64_t* integer() const { return std::get_if<std::int64_t>(&value_); }
  bool is_per_group() const { return per_group_; }
  /// Whether `integer()` holds the bits of such an unsigned number.
  bool has_wrapped() const { return has_wrapped_; }

 private:
  friend Input per_group(const TensorView& tensor);
  std::variant<TensorView, double, std::int64_t> value_;
  bool per_group_ = false;
  bool has_wrapped_ = false;
};

/// An input whose first axis is the group of a ragged product. Its other axes broadcast against one group's result.
inline Input per_group(const TensorView& tensor) {
  Input input(tensor);
  input.per_group_ = true;
  return input;
}

/// The tensors of one call of `outputs = epilogue(a · b, inputs)`.
struct Arguments {
  Operand a;
  Operand b;
  std::vector<Input> inputs = {};
  std::vector<TensorView> outputs = {};

  // These are vectors of int32 or int64 on the operands' device, which a GPU call never reads back.
  /// Ragged rows: E + 1 integers from 0. Rows from `offsets[e]` up to `offsets[e + 1]` meet `b[e]`, of (E, K, N).
  std::optional<TensorView> offsets = {};
  /// Ragged K, likewise: a is (M, K), b is (K, N), and the result is (E, M, N).
  std::optional<TensorView> k_offsets = {};
  /// Indices into a's rows, or under `k_offsets` into its columns. One that is out of range stands for zeros.
  std::optional<TensorView> gather = {};
  /// A promise that each group of `k_offsets` is one or more whole blocks of 128. Both operands must be fp8, with no
  /// `gather`. Their scales may then vary along K, and a GPU multiplies them as they are. A broken promise gives
  /// unspecified values, though nothing is accessed out of bounds.
  bool k_offsets_in_blocks = false;
};

enum class Precision : std::uint8_t {
  /// What the other interfaces call "default".
  standard,
  /// Allows tf32, fp8 sums that are not promoted to fp32, and the GPU's coarser tanh, good to about 5e-4.
  fast,
  /// Allows a GPU to round float32 operands to tf32, and nothing else.
  tf32
};

struct Options {
  Precision precision = Precision::standard;
  /// A speed hint: use at most this many of the GPU's SMs, leaving the others to other streams. The CPU ignores it.
  std::optional<int> max_sms = {};
  /// A speed hint: force a config, by the name that `explain` prints.
  std::string config = {};
  /// A bit per output: write zeros to its rows from the last of `offsets` on, which are otherwise left untouched.
  std::bitset<8> zero_unused_rows = {};
  /// A row's bits depend on nothing but that row: not on M, its position, its group's size or the config. It is refused
  /// with stochastic rounding, with `k_offsets`, and with a config that splits K.
  bool batch_invariant = false;
  /// A speed hint for offsets that are known to be good, as `sort_by_expert` makes them: a GPU does not launch the
  /// kernel that checks them. Bad ones then give unspecified values, though nothing is accessed out of bounds.
  bool trusts_offsets = false;

  bool operator==(const Options&) const = default;
};

struct OutputSpec {
  Dims shape;
  DType dtype;
  /// The layout that later products read fastest, which has no gaps. If it is empty, that is row-major. Any works.
  Dims strides = {};
};

/// The shape and default type of each output, for callers that allocate them. `arguments.outputs` is not read.
GEMMSMITH_API std::vector<OutputSpec> infer_outputs(const Epilogue& epilogue, const Arguments& arguments);

/// What to compute, validated: an epilogue, and the types, shapes, strides and alignments of a call's tensors.
/// It keeps no pointer, so `data` may be null, which counts as aligned. It is immutable and cheap to copy.
class GEMMSMITH_API Problem {
 public:
  Problem(const Epilogue& epilogue, const Arguments& arguments, const Options& options = {});

  /// For the library's own use.
  explicit Problem(std::shared_ptr<const problem::Validated> validated) : validated_(std::move(validated)) {}
  const problem::Validated& validated() const { return *validated_; }

 private:
  std::shared_ptr<const problem::Validated> validated_;
};

}  // namespace gemmsmith
