#pragma once

// Any call, layer or backward pass as a list of jobs that is planned once. docs/recipes.md has the recipes.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gemmsmith/export.hpp"
#include "gemmsmith/plan.hpp"
#include "gemmsmith/problem.hpp"

namespace gemmsmith {

namespace work {
struct Stage;
struct Planned;
}  // namespace work

/// What to compute, apart from the tensors. It is immutable and cheap to copy.
class GEMMSMITH_API Recipe {
 public:
  /// Reads text such as "mlp precision=tf32 activation=gelu".
  explicit Recipe(std::string_view text);

  /// The words that a text may start with.
  static std::vector<std::string_view> kinds();

  const std::string& text() const;
  /// The first word of the text.
  std::string_view kind() const;
  /// What errors call it.
  const std::string& name() const;

  struct Parameter {
    std::string name;
    /// Whether it is multiplied, and so is what a framework's automatic mixed precision casts.
    bool is_operand = false;
  };
  /// In the order of the arguments. A backward pass has those of its forward pass.
  const std::vector<Parameter>& parameters() const;

  /// False for those that only sort or convert.
  bool has_backward() const;
  /// The same with further results that a backward pass needs, to find the gradient of each `wanted` leaf. A recipe
  /// that has such results already keeps them as they are.
  Recipe training(const std::vector<bool>& wanted) const;
  /// What `training` was given. It is empty for other recipes.
  const std::vector<bool>& wanted() const;

  /// For the library's own use.
  const work::Stage& stage() const { return *stage_; }

 private:
  std::shared_ptr<const work::Stage> stage_;
};

/// One tensor or number of a call, or nothing. A tensor that the call does not read may have null `data`.
using Leaf = std::optional<Input>;
/// Tensors, of which some may be left out.
using Tensors = std::vector<std::optional<TensorView>>;

/// The arguments of a call, as in `Bundle{x, quantized_weight, std::nullopt, 0.5}`, taken apart into leaves.
struct GEMMSMITH_API Bundle {
  Bundle() = default;
  Bundle(std::initializer_list<Bundle> arguments);
  template <std::convertible_to<Leaf> Argument>
  Bundle(const Argument& argument) : forms("t,") {
    leaves.emplace_back(argument);
  }
  template <std::convertible_to<Operand> Argument>
    requires(!std::convertible_to<Argument, Leaf>)
  Bundle(const Argument& argument) {
    add(argument);
  }

  /// How the leaves make up arguments. Each leaf that it does not cover is an argument by itself.
  std::string forms;
  std::vector<Leaf> leaves;

 private:
  void add(const Operand& operand);
};

/// One size of a result, as a formula that also holds for other sizes of the leaves, as long as the same ones are 1:
/// the sum of the terms, divided by `divisor` and rounded up, times `multiple`.
struct Extent {
  struct Axis {
    int leaf = 0;
    int axis = 0;
  };
  /// `factor` times the sizes of `axes`.
  struct Term {
    std::int64_t factor = 1;
    std::vector<Axis> axes = {};
  };
  std::vector<Term> terms;
  std::int64_t divisor = 1;
  std::int64_t multiple = 1;
};

/// One result of a `Work`. Its layout has no gaps, and on a GPU its memory must start on 16 bytes.
struct Result {
  DType dtype = DType::float32;
  Dims shape;
  Dims strides;
  std::vector<Extent> extents;
  /// Whether the strides are row-major with the last two axes exchanged.
  bool is_column_major = false;
  bool is_differentiable = false;
  /// Whether only the backward pass needs it. Such results come last.
  bool is_kept = false;
  /// Of a gradient that is a cotangent as it stands: that leaf. It needs no memory.
  std::optional<int> leaf = {};
};

/// Where a run gets its memory from, as it needs it.
class GEMMSMITH_API Allocator {
 public:
  virtual ~Allocator() = default;
  virtual void* result(int index, const Result& layout) = 0;
  /// Memory that later work on `stream` may reuse once the pointer is dropped. By default it is the stream's pool's.
  virtual std::shared_ptr<void> scratch(std::size_t bytes, Device device, Stream stream);
};

/// A recipe applied to arguments. Its jobs come from a process-wide cache, so making one for each call is cheap.
class GEMMSMITH_API Work {
 public:
  /// Checks the call, and reads no element. `outputs` is empty, or has a tensor or nothing for each result.
  Work(Recipe recipe, Bundle arguments, Tensors outputs = {});

  const Recipe& recipe() const { return recipe_; }
  const Bundle& arguments() const { return arguments_; }
  /// That of the first tensor.
  Device device() const;
  /// A backward pass has one for each leaf of the forward pass. It is empty for a gradient that is zero or not wanted.
  const std::vector<std::optional<Result>>& results() const;

  /// Enqueues the jobs, and gives the results. Those that are not among the `outputs` are new `Tensor`s.
  Tensors run(Stream stream = nullptr) const;
  /// The same for `outputs` that hold every result. `workspace` may hold anything and start at any address.
  void run(std::span<std::byte> workspace, Stream stream) const;
  void run(Allocator& allocator, Stream stream) const;
  /// It compiles the kernels.
  std::size_t workspace_bytes() const;

  /// For a recipe from `training`: what its backward pass reads, as positions among the leaves and then the results.
  const std::vector<int>& saved() const;
  /// The recipe of that pass. Its leaves are those of this work, then its results, then a cotangent or nothing for
  /// each result. Where `accumulates` is true, a leaf's gradient is added to its output. If the pass `consumes`, it
  /// may overwrite the kept results.
  Recipe backward_recipe(const std::vector<bool>& accumulates = {}, bool consumes = false) const;
  /// That pass itself. `cotangents` may stop before the last result.
  Work backward(const Tensors& results, const Tensors& cotangents, Tensors gradients = {}) const;
  /// The leaves that a run overwrites.
  const std::vector<int>& consumed() const;

  /// Twice the multiplications of all its products.
  double flops() const;
  /// Each job as a line of a list of problems, which `gemmsmith warm` and `gemmsmith export` read.
  std::vector<std::string> problems() const;
  /// The steps of its products, as `explain` gives them.
  Explanation explain(std::string_view arch = {}) const;

  /// For the library's own use.
  const work::Planned& planned() const { return *planned_; }

 private:
  Recipe recipe_;
  Bundle arguments_;
  Tensors outputs_;
  std::shared_ptr<const work::Planned> planned_;
};

}  // namespace gemmsmith
