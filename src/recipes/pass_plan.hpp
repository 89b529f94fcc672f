#pragma once

// Divides an epilogue into passes, where it uses the result of a reduction again or looks at its columns as heads.
//
// A pass is a plain epilogue. The first is on the product, and the others are on a K of 0 and read what earlier ones
// have stored. A value is stored only where it must be: the product, the result of a reduction, and what changes shape.

#include <optional>
#include <string>
#include <vector>

#include "recipes/product.hpp"

namespace gemmsmith::recipes {

struct PassPlan {
  /// A tensor that one pass leaves for later ones.
  struct Stored {
    DType dtype;
    Sizes sizes;
    TensorView tensor;
    std::optional<TensorView> gradient = {};
  };
  /// What the passes' epilogues know by one name: a view of an input of the call, or of a stored tensor.
  struct Source {
    std::string name;
    int input = -1;
    int stored = -1;
    Sizes sizes = {};
    bool is_per_group = false;
  };
  /// The positions that a pass runs over.
  struct Domain {
    /// Whether they are the product's. Otherwise they are those of `sizes`.
    bool is_product = false;
    Sizes sizes = {};
    /// Whether the first axis is the groups of a ragged product, or its rows.
    bool has_groups = false;
    bool has_ragged_rows = false;
    /// Offsets can only bound the rows of a matrix. With heads, the pass takes all rows, and masks the unused ones.
    bool is_masked = false;
  };
  /// One of the two is set.
  struct Target {
    int output = -1;
    int stored = -1;
  };
  struct Pass {
    Domain domain;
    bool multiplies = false;
    Epilogue epilogue = {};
    /// For each output of the epilogue.
    std::vector<Target> targets = {};
  };
  struct Output {
    DType dtype;
    /// Of its real values.
    Sizes sizes;
  };

  /// The arguments of a pass, which read the stored tensors as they now are.
  Roles roles_of(const Builder& builder, const Pass& pass) const;

  Roles whole;
  /// Of the product, with the batch axes that inputs add.
  Sizes sizes = {};
  bool has_rows = true;
  bool has_columns = true;
  std::vector<Source> sources = {};
  std::vector<Stored> stored = {};
  /// In the order in which they run.
  std::vector<Pass> passes = {};
  std::vector<Output> outputs = {};
};

/// Each stored tensor is a temporary of `builder`. No job is added.
PassPlan plan_passes(Builder& builder, const Roles& roles);

}  // namespace gemmsmith::recipes
