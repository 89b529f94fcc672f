#pragma once

// A problem as the back ends see it: broadcasting is strides of zero, and every tensor is a batch of matrices.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "cuda/device/blackwell/operations.hpp"
#include "epilogue/program.hpp"
#include "gemmsmith/problem.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith::problem {

/// Where each tensor or number of a call stands in `Bindings`.
struct Slot {
  static constexpr int a = 0;
  static constexpr int b = 1;
  static constexpr int rest_of_b = 2;
  /// Of either ragged axis.
  static constexpr int offsets = 3;
  static constexpr int gather = 4;
  /// Each of these is followed by those of `b` and of `rest_of_b`.
  static constexpr int scales = 5;
  static constexpr int zero_point = 8;
  static constexpr int positions = 11;
  static constexpr int global_scale = 14;
  /// It has no scales and no positions.
  static constexpr int rest_of_a = 17;
  static constexpr int picks = 18;
  static constexpr int first_input = 19;
  static constexpr int first_output = first_input + 16;
  static constexpr int workspace = first_output + 8;
  static constexpr int count = workspace + 1;
};

/// What changes between runs of one plan: a tensor's address, or a number from the host.
struct Binding {
  std::byte* data = nullptr;
  float real = 0;
  std::int64_t integer = 0;
};
using Bindings = std::array<Binding, Slot::count>;

/// Lets each element of a tensor stand for a block of a larger matrix, as a scale does. The matrix's element (r, c) is
/// the tensor's ((first_row + r) / rows, (first_column + c) / columns). An axis with stride 0 has the defaults.
struct Blocks {
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  /// Less than the block's size.
  std::int64_t first_row = 0;
  std::int64_t first_column = 0;

  Blocks transposed() const { return {columns, rows, first_column, first_row}; }
  bool operator==(const Blocks&) const = default;
};

/// A batch of strided matrices within one slot. Strides count elements, and are 0 along any axis of size 1.
struct Matrix {
  int slot = 0;
  /// Bytes from the slot's address to the first element.
  std::int64_t offset = 0;
  DType dtype = DType::float32;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  /// One per axis of `Product::batch`.
  Dims batch_strides = {};
  /// Whether the slot's address is a multiple of 16 bytes. It is always a multiple of the element's size.
  bool slot_aligned = true;
  /// For a port that folds: an element's further terms follow it at this stride, up to `terms_end` from the first
  /// element.
  std::int64_t term_stride = 0;
  std::int64_t terms_end = 0;
  /// For an output that keeps ragged rows: whether the rows from the last offset on become zeros.
  bool zero_unused_rows = false;
  /// Only for scales, input ports and 4-bit values. `rows` and `columns` count the larger matrix, and strides step the
  /// tensor. The parts of an MX tensor have theirs even along a stride of 0: 32 for its scales, and 2 for the bytes of
  /// fp4, where an element at an odd position, counted from `first_row` or `first_column`, is the high half.
  Blocks blocks = {};
  /// For the scales and zero points of a gathered A: row r is the row `Product::gather[r]` of this matrix, which has as
  /// many as `Product::a`. An index outside them gives 0. It is never set where the row stride is 0.
  bool gathered = false;
  /// For 4-bit values: element e of the packed axis, counted from `first_row` or `first_column`, lies at the nibble
  /// `device::fragment_nibble(e)` in place of e. `offset` is then that of a whole run of 32, the first row or column
  /// may be up to 31, and the stride of that axis is never 0. No back end writes such a matrix: `pack` moves nibbles
  /// with a pointwise product over bytes.
  bool fragment_order = false;

  std::byte* data(const Bindings& bindings) const { return bindings[slot].data + offset; }
  bool is_packed() const { return packing_of(dtype) > 1; }
  bool is_mx_scales() const { return dtype == DType::float8_e8m0fnu; }
  Matrix transposed() const;
  /// Whether its rows lie closer together than its columns.
  bool is_column_major() const;
};

/// The operands for a further range of k.
struct Segment {
  Matrix a;
  std::vector<Matrix> b;
};

/// The groups of a ragged product. They are its one batch axis, which stays even if its size is 1.
struct Groups {
  enum class Axis : std::uint8_t {
    /// Group e has the rows from `offsets[e]` up to `offsets[e + 1]`. Rows count from the start of the whole matrix, so
    /// only B and what is per group have a batch stride. Tiles start at their group's first row.
    rows,
    /// Likewise for k. Neither operand has a batch stride.
    depth,
    /// For a product that folds the partial results of ragged rows, which lie one `row_stride` apart. The piece of
    /// `piece_rows` rows that starts at row r of group e is number `r / piece_rows + e`, so numbers may go unused.
    /// Each group's matrix starts at its first piece, and its terms end with its last.
    pieces
  };
  Axis axis = Axis::rows;
  /// A column of int32 or int64, one longer than there are groups.
  Matrix offsets;
  /// What no offset may exceed.
  std::int64_t extent = 0;
  std::int64_t piece_rows = 1;
  /// See `Arguments::k_offsets_in_blocks`.
  bool in_blocks = false;

  /// One group that spans them all.
  Groups merged() const;
};

/// What a product with no `depth` has in place of zeros: at row m, the sum over j, in order and in fp32, of
/// `weights[m, j]` times the row `indices[m, j]` of `source`. An index outside `source` adds nothing, whatever its
/// weight.
struct RowSum {
  /// Any float type or int8, with `width` columns. Of the three, only this has batch strides other than 0. Row m reads
  /// it as if it started m times its `term_stride` later.
  Matrix source;
  Matrix indices;
  std::optional<Matrix> weights = {};
};

/// `stores = epilogue(a · b, inputs)` for each index of `batch`.
struct Product {
  /// The batch axes, merged wherever every tensor allows it, and into `rows` where B is shared. None has size 1.
  Dims batch;
  std::int64_t rows = 0;
  /// The number of base columns: see epilogue/program.hpp.
  std::int64_t width = 0;
  /// K. It may be 0, and then the epilogue runs on zeros.
  std::int64_t depth = 0;
  /// `rows` × `depth`, less the k that `rest` has.
  Matrix a;
  /// Panels: one per lane of the product, or a single one of all lanes if they are interleaved.
  std::vector<Matrix> b;
  /// Where A or B is two parts joined along K.
  std::optional<Segment> rest;
  /// Scales that vary along k, and all MX scales, in the shape of `a` and of each panel. All others are inputs of the
  /// epilogue. They come with no `rest`, and no ragged depth unless that is `in_blocks`. A and B may differ in type;
  /// the sums are int32 if the epilogue says so.
  std::optional<Matrix> a_scales;
  std::vector<Matrix> b_scales;
  /// In the shape of each panel, and of any integer type: all zero points of an int4 B, and those of an int8 B beside
  /// a float A that vary along k. They are subtracted before any scale. Their strides may be 0 where those of the
  /// scales are not, and `b_scales` may be empty. Along an axis on which both vary, they have the same blocks.
  std::vector<Matrix> b_zero_points;
  /// Where one operand is 2:4 sparse along k. Its `a`, or each panel, then has only the kept half of k, in order. These
  /// have the operand's whole shape, in blocks of 64 k, and are int64: one *record* for each block and line, whose
  /// nibble j is `i0 + 4·i1` if the j-th 4 k keep the places i0 < i1. Valid records go on to a multiple of 128 k, and
  /// where lines are adjacent, to an even number of them. On a GPU, each such run and each line of values starts on
  /// 16 bytes. A sparse product has no `rest`, ragged depth, MX or float32, its scales' blocks along k are multiples of
  /// 128, and a sparse `a` is neither ragged nor gathered.
  std::optional<Matrix> a_positions;
  std::vector<Matrix> b_positions;
  std::optional<Groups> groups;
  /// A column of int32 or int64 that picks a's rows, or under ragged `depth` its columns. `a` keeps its own number of
  /// those, and an index outside them stands for zeros.
  std::optional<Matrix> gather;
  /// A column of indices into the only batch axis. Only the matrices that it names are computed, each once, and an
  /// index outside the batch names none. The other results are unspecified.
  std::optional<Matrix> picks;
  std::optional<RowSum> row_sum;
  /// Whether a GPU may leave fp8 sums unpromoted. Its planner sets this.
  Precision precision = Precision::standard;
  /// The planner sets this where tensor cores apply both operands' scales. 4-bit values then count as bytes of e4m3,
  /// and `depth` counts those.
  std::optional<device::MmaKind> scaled_kind = {};
  /// Whether each row's sums, and its reductions, must take one order whatever the other rows and the config.
  bool batch_invariant = false;
  epilogue::Program epilogue;
  /// One per input port and one per store, each `rows` × (`width` × the port's lanes). For a number on the host only
  /// `slot` means anything.
  std::vector<Matrix> inputs;
  std::vector<Matrix> outputs;
  /// Each store's initial value, where it has one. Like a reduced output, it has stride 0 along the reduced axes.
  std::vector<Matrix> initials;
  /// Each store's scales, in its shape, where it is `quantizing`. It is empty if no store is.
  std::vector<Matrix> output_scales;
  /// How much of the workspace is taken.
  std::int64_t workspace_bytes = 0;

  bool is_ragged(Groups::Axis axis) const { return groups && groups->axis == axis; }
  /// Whether what is in memory decides which tiles there are.
  bool has_listed_batch() const { return groups || picks; }
  bool is_sparse() const { return a_positions || !b_positions.empty(); }
  /// The most matrices of the batch that it computes.
  std::int64_t matrices() const;
  /// A product with none may still have reductions to write.
  bool has_positions() const;
  /// Whether there is nothing to write. Back ends are never asked to run such a product.
  bool empty() const { return outputs.empty(); }
  /// Takes more of the workspace, and returns the offset.
  std::int64_t reserve(std::int64_t bytes);
};

/// Finds the scales of `source` block by block, and stores them and the quantized values. With m for a block's greatest
/// magnitude, and 4-bit values in plain order, packed along the axis of the blocks:
/// - int4 is as int8, with 7 for 127, a range of 15 steps for 255, and -8 for -128: each nibble is
///   `clamp(nearest(x / scale) + zero_point, -8, 7) + 8`, where `nearest` gives 0 for NaN.
/// - nf4 is as fp8, with a `largest` of 1: each nibble is `device::to_normal_float4(x * (1 / scale))`.
/// - nvfp4's scale is `m / (6 * global_scale)`, rounded to e4m3 as any store is. With s for that times the global
///   scale, each value is `x * (s == 0 ? 0 : 1 / s)`. The rule's floor is 0.
struct Quantization {
  Dims batch;
  /// Any float type.
  Matrix source;
  Matrix values;
  /// float32, or the type of a format with groups, in the shape of `source`. All the elements that one of them stands
  /// for are its block, so along an axis with stride 0, a batch axis too, the block is the whole axis.
  Matrix scales;
  /// int32, with the same blocks, if the range of integer values is not to be symmetric.
  std::optional<Matrix> zero_points = {};
  epilogue::Quantizing rule = {};
  /// One group of ragged rows, over a batch of {1}. Rows from its end on are in no block. They are left untouched, or
  /// zeroed in each matrix that asks for it, as are the scales of blocks that have no other rows.
  std::optional<Groups> groups = {};
  /// How much of the workspace is taken.
  std::int64_t workspace_bytes = 0;
  /// Of nvfp4, where none means 1. It is only read: one float32 for each matrix, so only its batch strides are not 0.
  std::optional<Matrix> global_scale = {};
};

Dims zeros_like(const Dims& dims);
/// `batch` with 1 for each axis along which `matrix` stays the same.
Dims distinct(Dims batch, const Matrix& matrix);
/// For a matrix that is yet to be placed in the workspace: it broadcasts along no batch axis that `other` does not.
void vary_with(Matrix& like, const Matrix& other);

/// A product with K = 0 that runs `program`, which has one store, at each element of `output`.
Product pointwise_product(const Dims& batch, epilogue::Program program, std::vector<Matrix> inputs,
                          const Matrix& output, const std::optional<Groups>& groups = {});
/// The same with a store for each of `outputs`, which have one shape.
Product pointwise_product(const Dims& batch, epilogue::Program program, std::vector<Matrix> inputs,
                          std::vector<Matrix> outputs, const std::optional<Groups>& groups = {});

/// For a copy. A conversion to fp8 would saturate infinities, so 8-bit elements are moved as integers. For 4-bit
/// values, which must start with a whole byte or run, this is the smaller matrix of its bytes.
Matrix as_bits(Matrix matrix);

/// `matrix` itself, or for a port that reads one word of each of its int64, the matrix of those words.
Matrix as_read_by(const epilogue::Port& port, Matrix matrix);

/// The tensor behind a matrix that has `blocks` or is `gathered`, with each of its elements once. And the inverse:
/// `elements` in the place of that tensor.
Matrix stored_elements(Matrix cover);
Matrix covering_like(const Matrix& cover, Matrix elements);

/// Copies each distinct matrix of `to` from the one of `from`.
Product copy_product(Dims batch, const Matrix& from, const Matrix& to);

/// Stores `sum`, plus any `addend`, in each distinct matrix of `to`. With `groups`, only as far as their last offset.
Product row_sum_product(Dims batch, const RowSum& sum, const Matrix& to, const std::optional<Groups>& groups = {},
                        const std::optional<Matrix>& addend = {});

/// Room in `owner`'s workspace for `like`, with rows of whole cache lines. Its broadcast batch axes stay broadcast.
Matrix place_in_workspace(const Matrix& like, Product& owner);

/// The same product over as few batch axes as its strides allow.
Product with_merged_batch(Product product);

/// The same results computed as Bᵀ·Aᵀ, with rows and columns exchanged. It needs an epilogue of one lane throughout,
/// and no ragged rows, gather, row sum, `b_zero_points` or quantizing store.
bool can_transpose(const Product& product);
Product transposed(const Product& product);

/// Whether the stored outputs' rows lie closer together than their columns, so that the transposed product writes in
/// order.
bool outputs_are_column_major(const Product& product);

}  // namespace gemmsmith::problem
