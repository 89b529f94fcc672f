#pragma once

// What planners ask about a product and its matrices.

#include <cstdint>
#include <utility>
#include <vector>

#include "cuda/device/common/parameters.hpp"
#include "problem/product.hpp"

namespace gemmsmith::cuda {

/// Along a ragged axis, these are the mean group's.
struct Sizes {
  std::int64_t batch = 1;
  std::int64_t rows = 0;
  /// B's columns, not base columns.
  std::int64_t columns = 0;
  std::int64_t depth = 0;

  auto operator<=>(const Sizes&) const = default;
};

Sizes sizes_of(const problem::Product& product);

device::Ragged ragged_axis(const problem::Product& product);
/// Whether a group of a ragged K may start or end within a k step.
inline bool cuts_steps(const problem::Product& product) {
  return product.groups && product.groups->axis == problem::Groups::Axis::depth && !product.groups->in_blocks;
}
/// How many batch axes its kernel is compiled for.
int batch_rank(const problem::Product& product);
/// Whether the kernel's loader gathers A. The planner marks such an A as `gathered`, along either axis.
inline bool gathers(const problem::Product& product) { return product.a.gathered; }
/// How many matrices of terms each panel of B is. They lie one `term_stride` apart.
inline int terms_of(const problem::Product& product) {
  return product.b.front().term_stride != 0 ? device::float_terms : 1;
}
/// Whether a kernel must expand B's elements to A's width.
inline bool expands(const problem::Product& product) {
  return size_of(product.b.front().dtype) < size_of(product.a.dtype) && terms_of(product) == 1;
}
/// Whether a kernel that starts early can tell which weights it needs. A product whose groups or picks share their
/// A tends to follow the kernel that writes those.
inline bool can_guess_weights(const problem::Product& product) {
  return product.picks ? product.a.batch_strides[0] != 0 : !(product.groups && product.gather);
}

/// The k that one stage holds, which is one k step.
inline int stage_depth_of(const problem::Product& product) { return device::line_bytes / size_of(product.a.dtype); }
/// The k steps that all of K takes.
std::int64_t k_step_count(const problem::Product& product);
std::vector<problem::Segment> segments_of(const problem::Product& product);
/// Each panel of each segment.
std::vector<problem::Matrix*> parts_of_b(problem::Product& product);
/// Whether a kernel reads A, and B, in lines that run along k.
struct KMajors {
  bool a = false, b = false;
};
KMajors k_majors(const problem::Product& product);
/// The bytes that a stage needs for the positions of that many sparse lines.
inline int position_bytes(const problem::Product& product, int lines) {
  return lines * stage_depth_of(product) / device::record_depth * device::record_bytes;
}

/// Whether tiles of this width keep a product batch invariant. The order of a sum along a row follows from the width.
bool is_invariant(int tile_columns, const problem::Product& product);
bool reduces_rows(const problem::Product& product);
bool is_quantizing(const problem::Product& product);

/// Whether `matrix` is neither gathered nor made of blocks, so that its elements are its tensor's.
bool is_plain(const problem::Matrix& matrix);
/// Whether each row of `matrix` is contiguous and starts on a multiple of 16 bytes, as TMA and wide loads need.
bool has_aligned_rows(const problem::Matrix& matrix);

}  // namespace gemmsmith::cuda
