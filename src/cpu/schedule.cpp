#include "cpu/schedule.hpp"

#include <algorithm>
#include <functional>
#include <set>

#include "core/arithmetic.hpp"

namespace gemmsmith::cpu {

using Axis = problem::Groups::Axis;

std::vector<std::int64_t> read_offsets(const problem::Matrix& column, const device::OffsetRules& rules,
                                       const problem::Bindings& bindings) {
  const Block offsets = block_of(column, bindings, {}, 0);
  std::vector<std::int64_t> values(offsets.rows);
  for (std::int64_t i = 0; i < offsets.rows; ++i) values[i] = offsets.integer_at(i, 0);
  problem::check_offsets(rules, values);
  return values;
}

Schedule::Schedule(const problem::Product& product, const Tiling& tiling, const problem::Bindings& bindings)
    : product_(product), tiling_(tiling), splits_(tiling.splits) {
  if (product.picks) list_picks(block_of(*product.picks, bindings, {}, 0));
  if (!product.groups) return;
  const bool has_int32_sums = product.epilogue.acc_type == epilogue::Type::integer;
  const std::vector<std::int64_t> offsets =
      read_offsets(product.groups->offsets, problem::rules_for(*product.groups, has_int32_sums), bindings);
  for (std::int64_t group = 0; group + 1 < std::ssize(offsets); ++group) {
    list_group(group, {offsets[group], offsets[group + 1] - offsets[group]});
  }
  if (product.is_ragged(Axis::rows)) unused_rows_ = {offsets.back(), product.rows - offsets.back()};
  share_out();
}

void Schedule::list_picks(const Block& picks) {
  std::set<std::int64_t> matrices;
  for (std::int64_t i = 0; i < picks.rows; ++i) matrices.insert(picks.integer_at(i, 0));
  for (const std::int64_t matrix : matrices) {
    if (matrix >= 0 && matrix < product_.batch[0]) list_group(matrix, {});
  }
  share_out();
}

void Schedule::list_group(std::int64_t group, Range span) {
  const Range rows = product_.is_ragged(Axis::rows) ? span : Range{0, product_.rows};
  const Range columns{0, product_.width};
  Tile tile{group, {}, {}, product_.is_ragged(Axis::depth) ? span : Range{0, product_.depth}};
  if (product_.is_ragged(Axis::pieces)) {
    const std::int64_t piece_rows = product_.groups->piece_rows;
    tile.pieces = {span.first / piece_rows + group, ceil_div(span.size, piece_rows)};
  }
  for (std::int64_t row = rows.first; row < rows.end(); row += tiling_.rows) {
    tile.rows = rows.piece(row, tiling_.rows);
    for (std::int64_t column = 0; column < columns.end(); column += tiling_.columns) {
      tile.columns = columns.piece(column, tiling_.columns);
      listed_.push_back(tile);
    }
  }
}

void Schedule::share_out() {
  if (listed_.empty()) return;
  const auto cost_of = [&](const Tile& tile) { return tile_cost(product_, tile); };
  std::ranges::stable_sort(listed_, std::greater(), cost_of);
  splits_ = choose_splits(product_, listed_.front(), count());
  Range task;
  std::int64_t cost = 0;
  for (const Tile& tile : listed_) {
    ++task.size;
    cost += cost_of(tile);
    if (cost < task_cost) continue;
    listed_tasks_.push_back(task);
    task = {task.end(), 0};
    cost = 0;
  }
  // What is left is not worth a thread of its own.
  if (listed_tasks_.empty()) listed_tasks_.emplace_back();
  listed_tasks_.back().size += task.size;
}

Tile Schedule::tile(std::int64_t index) const {
  if (product_.has_listed_batch()) return listed_[index];
  const std::int64_t across = ceil_div(product_.width, tiling_.columns);
  const std::int64_t down = ceil_div(product_.rows, tiling_.rows);
  return {.batch = index / across / down,
          .rows = Range{0, product_.rows}.piece(index / across % down * tiling_.rows, tiling_.rows),
          .columns = Range{0, product_.width}.piece(index % across * tiling_.columns, tiling_.columns),
          .depth = {0, product_.depth}};
}

std::int64_t Schedule::tasks() const {
  return product_.has_listed_batch() ? std::ssize(listed_tasks_) : ceil_div(tiling_.count, tiling_.per_task);
}

Range Schedule::task(std::int64_t index) const {
  if (product_.has_listed_batch()) return listed_tasks_[index];
  return Range{0, tiling_.count}.piece(index * tiling_.per_task, tiling_.per_task);
}

Tile Schedule::part(std::int64_t index, std::int64_t split) const {
  Tile result = tile(index);
  const Range depth = result.depth;
  const auto start = [&](std::int64_t part) { return std::min(depth.size, round_up(depth.size * part / splits_, 32)); };
  result.depth = {depth.first + start(split), start(split + 1) - start(split)};
  return result;
}

}  // namespace gemmsmith::cpu
