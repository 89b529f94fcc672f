#pragma once

// Converts between dense and 2:4 sparse matrices. Each step is a list of independent jobs, which the `sparse24` kernel
// and the CPU both run. A *line* is all the k of one column of a weight.

#include "cuda/device/common/basics.hpp"

namespace gemmsmith::device {

constexpr int sparse24_threads = 256;
constexpr u32 groups_per_record = 16;
constexpr u64 no_fault = ~0ULL;

/// The rows of positions, which go on to a multiple of 128 k.
GEMMSMITH_SHARED u32 records_per_line(u32 depth) { return 2 * divide_up(depth, 128); }

GEMMSMITH_SHARED u32 nibble_in(u64 record, u32 group) { return record >> group % groups_per_record * 4 & 15; }
GEMMSMITH_SHARED u32 first_place(u32 nibble) { return nibble & 3; }
GEMMSMITH_SHARED u32 second_place(u32 nibble) { return nibble >> 2; }

/// The nibble that keeps the two greatest, and of equal ones the first.
GEMMSMITH_SHARED u32 greatest_two(const u32 (&magnitudes)[4]) {
  u32 nibble = 0;
  for (int place = 3; place >= 0; --place) {
    int ahead = 0;
    for (int other = 0; other < 4; ++other) ahead += magnitudes[other] + (other < place ? 1 : 0) > magnitudes[place];
    if (ahead < 2) nibble = nibble << 2 | place;
  }
  return nibble;
}

/// Where CUTLASS puts the word of metadata for a row and a column of words, counted in words.
template <class Word>
GEMMSMITH_SHARED u64 cutlass_word_index(u32 row, u32 column, u32 rows) {
  constexpr u32 band = 64 / sizeof(Word);
  const u32 moved = row / band * band + row % 8 * (band / 8) + row % band / 8;
  return 2ULL * rows * (column / 2) + 2ULL * (moved / 2 * 2 + column % 2) + moved % 2;
}

enum class Sparse24Step : int { check_dense, compress, check_cutlass, import_cutlass, expand };

struct StridedLines {
  static constexpr int max_batch_axes = 6;
  void* data;
  i64 line_stride, k_stride;
  i64 batch_strides[max_batch_axes];
};

struct Sparse24Parameters {
  Sparse24Step step;
  /// `other` is the dense matrix, or CUTLASS's packed values.
  StridedLines values, positions, other;
  const void* meta;
  int batch_axes;
  u32 batch[StridedLines::max_batch_axes];
  u64 matrices;
  u32 lines, depth;
  /// The least magnitude that is NaN, as bits. It is 0 for int8.
  u32 least_nan;
  /// A check lowers this to the number of the first bad group, counting by matrix, line and k.
  u64* first_fault;

  GEMMSMITH_SHARED bool is_check() const {
    return step == Sparse24Step::check_dense || step == Sparse24Step::check_cutlass;
  }
  GEMMSMITH_SHARED u32 groups() const { return depth / 4; }
  GEMMSMITH_SHARED u32 even_lines() const { return lines + lines % 2; }
  /// Expanding has one for each group, and the other steps one for each record, padding included.
  GEMMSMITH_SHARED u64 jobs() const {
    if (step == Sparse24Step::expand) return matrices * lines * groups();
    return matrices * records_per_line(depth) * even_lines();
  }
};

/// One line of every tensor. `Bits` is the unsigned type of an element's size.
template <class Bits>
class Sparse24Line {
 public:
  GEMMSMITH_SHARED Sparse24Line(const Sparse24Parameters& parameters, u64 matrix, u32 line)
      : parameters_(parameters), line_(line) {
    values_ = line * parameters.values.line_stride;
    positions_ = line * parameters.positions.line_stride;
    other_ = line * parameters.other.line_stride;
    for (int axis = parameters.batch_axes - 1; axis >= 0; --axis) {
      const auto index = static_cast<i64>(matrix % parameters.batch[axis]);
      matrix /= parameters.batch[axis];
      values_ += index * parameters.values.batch_strides[axis];
      positions_ += index * parameters.positions.batch_strides[axis];
      other_ += index * parameters.other.batch_strides[axis];
    }
  }

  GEMMSMITH_SHARED u64& record(u32 index) const { return at<u64>(parameters_.positions, positions_, index); }

  GEMMSMITH_SHARED bool is_too_dense(u32 group) const {
    int count = 0;
    for (u32 place = 0; place < 4; ++place) count += magnitude(4 * group + place) != 0;
    return count > 2;
  }

  GEMMSMITH_SHARED bool has_bad_nibble(u32 group) const {
    const u32 nibble = cutlass_nibble(group);
    return first_place(nibble) >= second_place(nibble);
  }

  /// This and the next store a group's values, and return its nibble.
  GEMMSMITH_SHARED u32 compress(u32 group) const {
    const u32 k = 4 * group;
    const u32 magnitudes[4] = {magnitude(k), magnitude(k + 1), magnitude(k + 2), magnitude(k + 3)};
    const u32 nibble = greatest_two(magnitudes);
    value(2 * group) = other(k + first_place(nibble));
    value(2 * group + 1) = other(k + second_place(nibble));
    return nibble;
  }

  GEMMSMITH_SHARED u32 import_cutlass(u32 group) const {
    value(2 * group) = other(2 * group);
    value(2 * group + 1) = other(2 * group + 1);
    return cutlass_nibble(group);
  }

  GEMMSMITH_SHARED void expand(u32 group) const {
    const u32 nibble = nibble_in(record(group / groups_per_record), group);
    const Bits first = value(2 * group), second = value(2 * group + 1);
    for (u32 place = 0; place < 4; ++place) {
      other(4 * group + place) = place == first_place(nibble) ? first : place == second_place(nibble) ? second : 0;
    }
  }

 private:
  template <class Element>
  static GEMMSMITH_SHARED Element& at(const StridedLines& tensor, i64 start, u32 index) {
    return static_cast<Element*>(tensor.data)[start + index * tensor.k_stride];
  }
  GEMMSMITH_SHARED Bits& value(u32 index) const { return at<Bits>(parameters_.values, values_, index); }
  GEMMSMITH_SHARED Bits& other(u32 index) const { return at<Bits>(parameters_.other, other_, index); }

  /// A number in the order of the magnitudes, which is the same for every NaN.
  GEMMSMITH_SHARED u32 magnitude(u32 k) const {
    constexpr u32 sign = 1U << (8 * sizeof(Bits) - 1);
    const u32 bits = other(k), least_nan = parameters_.least_nan;
    if (least_nan == 0) return bits < sign ? bits : 2 * sign - bits;
    return bits % sign < least_nan ? bits % sign : least_nan;
  }

  GEMMSMITH_SHARED u32 cutlass_nibble(u32 group) const {
    using Word = Either<sizeof(Bits) == 1, u32, u16>;
    constexpr u32 per_word = 2 * sizeof(Word);
    const u64 index = cutlass_word_index<Word>(line_, group / per_word, parameters_.lines);
    return nibble_in(static_cast<const Word*>(parameters_.meta)[index], group % per_word);
  }

  const Sparse24Parameters& parameters_;
  u32 line_;
  i64 values_ = 0, positions_ = 0, other_ = 0;
};

/// Returns the number of the first bad group that a check finds, or `no_fault`.
template <class Bits>
GEMMSMITH_SHARED u64 run_sparse24_job(const Sparse24Parameters& parameters, u64 job) {
  using Step = Sparse24Step;
  const Step step = parameters.step;
  const u32 groups = parameters.groups(), lines = parameters.lines;
  if (step == Step::expand) {
    Sparse24Line<Bits>(parameters, job / groups / lines, job / groups % lines).expand(job % groups);
    return no_fault;
  }

  const u32 even_lines = parameters.even_lines(), records = records_per_line(parameters.depth);
  const u32 line = job % even_lines, record = job / even_lines % records;
  const u64 matrix = job / even_lines / records;
  const Sparse24Line<Bits> tensors(parameters, matrix, line);
  const u32 first = record * groups_per_record;
  const u32 count = line >= lines || first >= groups ? 0 : groups - first;
  if (parameters.is_check()) {
    for (u32 i = 0; i < groups_per_record && i < count; ++i) {
      const bool is_bad =
          step == Step::check_dense ? tensors.is_too_dense(first + i) : tensors.has_bad_nibble(first + i);
      if (is_bad) return (matrix * lines + line) * groups + first + i;
    }
    return no_fault;
  }

  constexpr u32 padding = 0x4;
  u64 nibbles = 0;
  for (u32 i = 0; i < groups_per_record; ++i) {
    u64 nibble = padding;
    if (i < count) nibble = step == Step::compress ? tensors.compress(first + i) : tensors.import_cutlass(first + i);
    nibbles |= nibble << 4 * i;
  }
  tensors.record(record) = nibbles;
  return no_fault;
}

}  // namespace gemmsmith::device
