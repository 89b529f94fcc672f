#pragma once

// Collects the jobs of a `Work`. A recipe runs once for each layout, on stand-ins: a tensor is a view whose address
// names its *root*, the piece of memory that it lies in, and a number's value is the position of its leaf.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "core/views.hpp"
#include "gemmsmith/work.hpp"
#include "ops/jobs.hpp"
#include "work/parts.hpp"

namespace gemmsmith::work {

/// -1 for null.
int root_of(const void* address);
/// Bytes from the first element of the root.
std::int64_t offset_in_root(const void* address);
/// The leaf that a number stands for.
int leaf_of(const Input& number);

struct Root {
  /// Of its elements, and of all that the builder allocates.
  DType dtype = DType::float32;
  std::size_t bytes = 0;
  /// Once a gradient has been written, what else is written to it is added.
  bool is_gradient = false;
  bool is_written = false;
  /// The root that it is a plain copy of, while no other job uses it.
  std::optional<int> copy_of = {};
  /// For `place_for`: the target, and the view of this root that goes there once it is written.
  std::optional<std::pair<TensorView, TensorView>> contribution = {};
};

struct ProductCall {
  Epilogue epilogue;
  Arguments arguments;
  Options options;
  /// Whether it is ragged and as a rule has no rows, so that its operations are not counted.
  bool is_rare = false;
  /// See `problem::Product::picks`. Each stands for one row's operations.
  std::optional<TensorView> picks = {};
};

/// `combine`, or its transpose.
struct RowSumCall : problem::Scatter {
  bool scatters = false;
};

struct RouteCall {
  TensorView logits;
  Routing out;
  RouteOptions options;
};

struct Step {
  ops::Job job;
  /// What it computes, if that has a derivative.
  std::variant<std::monostate, ProductCall, RowSumCall, RouteCall> call = {};
  /// Neighbours that have the same one, other than 0, run side by side.
  std::size_t company = 0;
};

/// The indices of a product that is ragged or gathered, as in `Arguments`.
struct Indices {
  std::optional<TensorView> offsets = {};
  std::optional<TensorView> k_offsets = {};
  std::optional<TensorView> gather = {};
  bool k_offsets_in_blocks = false;
};

/// Jobs whose results nothing reads are dropped in the end, so a recipe need not ask what is wanted before each.
class Builder {
 public:
  /// The stand-in for the caller's next tensor or number. The leaves come first, so that each has the root of its
  /// position.
  Leaf adopt(const Leaf& leaf);
  TensorView empty(DType dtype, const Dims& shape, bool column_major = false);
  /// A matrix whose rows start on 16 bytes, as TMA needs. Long ones start on cache lines, where it is faster.
  TensorView padded(DType dtype, std::int64_t rows, std::int64_t columns);
  Root& root(const TensorView& tensor) { return roots[root_of(tensor.data)]; }

  void add(Step step);
  /// Without `own` options it has `options`, and zeroes its unused ragged rows unless those trust the offsets.
  void product(const Epilogue& epilogue, const Arguments& arguments, const std::optional<Options>& own = {});
  /// The arguments, but for the outputs, of an epilogue by itself: on a product of `shape` whose K is 0.
  Arguments alone(const std::vector<Input>& inputs, const Dims& shape, const Indices& indices) const;
  void map(const Epilogue& epilogue, const std::vector<Input>& inputs, const std::vector<TensorView>& outputs,
           const Dims& shape, const Indices& indices = {});
  /// For epilogue text with one output, which has the product's shape.
  void map(std::string_view text, const std::vector<Input>& inputs, const TensorView& out, const Indices& indices = {});
  void combine(const TensorView& y_rows, const TensorView& rows, const std::optional<TensorView>& weights,
               const TensorView& out, const std::optional<TensorView>& residual = {});
  /// The transpose of `combine`, into a matrix.
  void scatter(const TensorView& terms, const TensorView& rows, const std::optional<TensorView>& weights,
               const TensorView& out);
  void route(const TensorView& logits, const Routing& out, const RouteOptions& choice);
  void fill_zeros(const TensorView& tensor);
  /// Calls `strand` with each index below `count`, to add jobs. Unless one strand writes what another uses, their first
  /// products then share a launch where a GPU can do that, their second ones too, and so on. The temporaries of all
  /// strands then live at once.
  void side_by_side(int count, const std::function<void(int)>& strand);

  /// A contiguous copy. float64 becomes float32.
  TensorView copy(const TensorView& tensor, std::optional<DType> dtype = {});
  /// A view, or else a copy.
  TensorView reshape(const TensorView& tensor, const Dims& shape);
  TensorView dequantize(const Quantized& tensor, DType dtype);
  /// The dense values of a sparse operand, with its scales. Any other operand stays as it is.
  Operand dense(const Operand& operand);

  /// Whether what goes into `target` has to be added to it.
  bool adds_to(const TensorView& target) { return root(target).is_gradient && root(target).is_written; }
  /// Puts `value` into the gradient `target`: reshaped, or summed over the axes along which that broadcasts.
  void contribute(TensorView target, TensorView value);
  /// Where the next job is to write a `value` of `shape` for that. It is `target`'s own memory if it can be.
  TensorView place_for(const TensorView& target, const Dims& shape, bool is_dense = false);

  /// Of the call, for errors.
  std::string name;
  Device device;
  Options options;
  std::vector<Root> roots = {};
  std::vector<Step> steps = {};
  /// Tensors of the caller's that count as read, though no job may read them.
  std::vector<TensorView> relied_on = {};
  std::optional<ops::OtherJobs> other_jobs = {};
  /// Whether a tape records the jobs, so that each needs a derivative and must leave its inputs as they are.
  bool is_taped = false;

 private:
  void* new_root(const Root& root);
};

}  // namespace gemmsmith::work
