#pragma once

// How the `quantize` kernel divides a quantization among its threads.

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "cuda/codegen/source.hpp"
#include "cuda/device/quantize/parameters.hpp"
#include "cuda/plan/common/target.hpp"
#include "problem/block_grid.hpp"

namespace gemmsmith::cuda {

/// The threads that hold one tile of the source, in the terms of the kernel's `Config`. All sizes are powers of two.
struct QuantizeTeam {
  /// Whether a scale covers several elements along each axis. At least one does.
  bool joins_rows = false, joins_columns = false;
  bool stores_down = false;
  /// Each thread has `rows` rows, with `runs` runs of each.
  int down = 1, across = 1, rows = 1, runs = 1;

  int threads() const { return std::max(down * across, 256); }
  int height() const { return down * rows; }
  int width() const { return across * runs * device::quantize_run; }
};

class QuantizePlan {
 public:
  QuantizePlan(const problem::Quantization& quantization, const Target& target);

  /// One for each launch.
  const std::vector<device::QuantizePhase>& phases() const { return phases_; }
  KernelSource source(device::QuantizePhase phase) const;
  const QuantizeTeam& team() const { return team_; }
  std::int64_t blocks() const { return blocks_; }
  std::int64_t workspace_bytes() const { return workspace_bytes_; }
  device::QuantizeParameters parameters(const problem::Bindings& bindings) const;

 private:
  /// The scales stand in for what a format lacks.
  std::array<const problem::Matrix*, device::QuantizeParameters::roles> matrices_by_role() const;
  void describe_tensors(const Dims& batch);
  void share_out(const problem::Quantization& quantization, const Target& target);

  problem::BlockGrid grid_;
  std::optional<problem::Matrix> global_scale_;
  std::optional<problem::Groups> groups_;
  QuantizeTeam team_;
  device::QuantizeParameters parameters_ = {};
  std::vector<device::QuantizePhase> phases_;
  std::int64_t blocks_ = 0, partials_offset_ = 0, workspace_bytes_ = 0;
};

}  // namespace gemmsmith::cuda
