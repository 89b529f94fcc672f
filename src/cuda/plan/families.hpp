#pragma once

// The table of kernel families. A family is a kernel that multiplies, with its device code in cuda/device/<name> and
// the functions of its row in cuda/plan/<name>. The planner, the tuner and the parser of names know only that row.

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/plan/common/config.hpp"
#include "cuda/plan/common/costs.hpp"
#include "cuda/plan/common/forms.hpp"
#include "cuda/plan/common/orientation.hpp"
#include "cuda/plan/common/step.hpp"

namespace gemmsmith::cuda {

/// One config of a family that fits a product.
struct Choice {
  /// Its name, without a strategy.
  std::string tile;
  Oriented computes;
  /// Per thread. If its kernel spills, the planner goes on to choices with fewer.
  int accumulators = 0;
  Cost cost;
  /// Makes the launch and its source. The product is `computes`.
  std::function<Step(const problem::Product&, const Strategy&)> step;
};

/// A config that the tuner may try, with what it needs to know to vary the strategy.
struct TuningTile {
  std::string name;
  /// The numbers of parts of K to try it with. Unless it `must_split`, it is also tried whole.
  std::vector<int> splits = {};
  bool must_split = false;
  bool can_gather = true;
};

/// What a kernel can load. The planner copies any other operand into the workspace first.
struct OperandRules {
  /// Converts B and the scales to what the kernel can apply, and A where those need it.
  std::vector<Step> (*convert_b)(problem::Product&, const Request&, const Target&);
  /// Whether a copy is to gather A although `loader_can_gather` holds.
  bool (*copies_gather)(const problem::Product&, const Request&, const Target&);
  /// Which operands must be contiguous along K.
  KMajors (*needs_k_major)(const problem::Product&);
  /// Whether only A can be sparse, so that a sparse B is multiplied as Bᵀ·Aᵀ.
  bool is_only_a_sparse = false;
  /// Whether it takes float32 as float_operands.hpp says.
  bool holds_float_a = false;
};

struct Family {
  /// What the names of its configs start with.
  std::string_view name;
  /// Checks the tile of a config's name. None if it is malformed.
  std::optional<TileName> (*read_tile)(const Request&);
  /// Why it cannot run the product, or nothing if it can.
  std::string_view (*misfit)(const problem::Product&, const Target&);
  /// None if it takes operands only where they lie.
  std::optional<OperandRules> operands = {};
  /// The few configs to choose among at any M, so that a model compiles few kernels. The last argument is the number of
  /// parts of K, if that was asked for.
  std::vector<Choice> (*menu)(const Oriented&, const Target&, std::optional<int> splits);
  /// The tile that was asked for. It calls `refuse_config` if that does not fit.
  Choice (*force)(const Request&, const Oriented&, const Target&, int splits);
  /// They need not fit.
  std::vector<TuningTile> (*tuning_tiles)(const problem::Product&, const Target&);

  /// Where this holds, it replaces the default family if its cost is lower. A specialist is never the default.
  bool (*contends)(const problem::Product&, const Target&) = nullptr;
  bool is_specialist = false;
  /// Set if it has quantizing stores: whether the tile that was asked for, or else some tile, can serve the product's.
  bool (*can_quantize)(const problem::Product&, const Request&) = nullptr;
  /// Whether its names may end in a `Strategy`, and whether it heeds that one's `dynamic`.
  bool takes_strategy = true;
  bool claims_tiles = false;
  /// Whether the tuner also times those of its kernels that spill.
  bool tolerates_spills = true;
  /// Set if it is no default until its form for the product has been proven.
  Form (*form_of)(const problem::Product&) = nullptr;

  bool is_open_to(const problem::Product& product, const Target& target) const {
    return form_of == nullptr || is_proven(form_of(product), target);
  }
};

extern const Family thin_family, narrow_family, hopper_family, blackwell_family, block_scaled_family, portable_family;

/// A product's default family is the first that fits it, is open to it and is no specialist. The last one fits all.
inline constexpr const Family* families[] = {&thin_family,      &narrow_family,       &hopper_family,
                                             &blackwell_family, &block_scaled_family, &portable_family};

}  // namespace gemmsmith::cuda
