#pragma once

#include "cpu/config.hpp"
#include "cpu/schedule.hpp"
#include "cpu/strip_program.hpp"
#include "problem/executable.hpp"

namespace gemmsmith::cpu {

/// Shares a product's tiles out among threads. Each is multiplied and then finished while it is still in cache.
class TiledProduct final : public problem::Executable {
 public:
  TiledProduct(const problem::Product& product, const Config& config);

  void run(const problem::Bindings& bindings, Stream stream) const override;
  std::size_t workspace_bytes() const override { return product_.workspace_bytes; }
  /// What must run after it, to finish its reductions.
  const std::vector<problem::Product>& finishing() const { return finishing_; }
  /// One line for `explain`.
  std::string describe() const;

 private:
  void run_whole(const Schedule& schedule, const problem::Bindings& bindings, int threads) const;
  void run_split(const Schedule& schedule, const problem::Bindings& bindings, int threads) const;
  void clear_rows(Range rows, const problem::Bindings& bindings, int threads) const;

  problem::Product product_;
  Config config_;
  Tiling tiling_;
  std::vector<problem::Product> finishing_;
  StripProgram strips_;
  /// The elements in a row of a tile's sums, and in all of them.
  std::int64_t sums_stride_;
  std::int64_t sums_size_;
};

}  // namespace gemmsmith::cpu
