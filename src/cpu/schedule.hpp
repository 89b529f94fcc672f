#pragma once

#include <cstdint>
#include <vector>

#include "cpu/tiling.hpp"
#include "problem/offsets.hpp"

namespace gemmsmith::cpu {

/// The offsets of one run. Bad ones are refused.
std::vector<std::int64_t> read_offsets(const problem::Matrix& column, const device::OffsetRules& rules,
                                       const problem::Bindings& bindings);

/// The tiles of one run, and the tasks in which threads take them. A ragged product's are listed from its offsets, the
/// costliest first, so that threads finish together however the groups are skewed.
class Schedule {
 public:
  Schedule(const problem::Product& product, const Tiling& tiling, const problem::Bindings& bindings);

  std::int64_t count() const { return product_.has_listed_batch() ? std::ssize(listed_) : tiling_.count; }
  Tile tile(std::int64_t index) const;

  std::int64_t tasks() const;
  /// The indices of a task's tiles.
  Range task(std::int64_t index) const;

  /// Into how many parts each tile's k are split, and one of them.
  std::int64_t splits() const { return splits_; }
  Tile part(std::int64_t index, std::int64_t split) const;

  /// Those past the last offset.
  Range unused_rows() const { return unused_rows_; }

 private:
  void list_picks(const Block& picks);
  void list_group(std::int64_t group, Range span);
  void share_out();

  const problem::Product& product_;
  const Tiling& tiling_;
  std::int64_t splits_;
  std::vector<Tile> listed_;
  std::vector<Range> listed_tasks_;
  Range unused_rows_;
};

}  // namespace gemmsmith::cpu
