#pragma once

// A kernel's tensor parameters.

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "cuda/plan/common/traits.hpp"

namespace gemmsmith::cuda {

using device::Access;

/// What TMA moves at once: `lines` of `line_bytes`, swizzled at that width. A line runs along a row of the matrix, or
/// along a column if `transposed`.
struct Box {
  bool transposed = false;
  int line_bytes = 0;
  int lines = 0;
  /// Whether its tensor map shows windows for loads, or for stores: see `device::window_lines`.
  enum class Windows : std::uint8_t { none, starting, ending };
  Windows windows = Windows::none;
  /// Whether TMA rounds its float32 to tf32, whose low bits the tensor cores would otherwise cut off.
  bool rounds = false;
  /// Whether a row's last cache line may be read to its end, which is much faster than to have TMA fill it with zeros.
  bool ends_with_line = false;
  /// Whether TMA gathers its lines, which it does only from a map of two axes.
  bool gathers = false;
};

struct KernelTensor {
  problem::Matrix matrix;
  /// Operands count as `staged` or `staged_transposed`.
  Access access = Access::direct;
  int lanes = 1;
  /// Set if TMA moves it.
  std::optional<Box> box = {};
  /// Where it starts within its buffer in shared memory.
  int offset = 0;
  /// The box of a second tensor map, for what a whole box would overrun: an operand's last tile or last k step, or an
  /// output's half chunk.
  std::optional<Box> edge = {};
};

/// Those of an operand have k as their columns, so B's are transposed. B has a tensor of each kind for each panel,
/// and if it is several terms, all its panels for each of those.
struct KernelTensors {
  struct Segment {
    KernelTensor a;
    std::vector<KernelTensor> b = {};
  };
  /// One, two where B is joined along K, or none for a kernel that does not multiply.
  std::vector<Segment> segments;
  /// The scales that vary along k: A's, B's, and B's if they are MX scales.
  std::vector<KernelTensor> row_scales, column_scales, microscales;
  /// B's, which are subtracted as it is expanded.
  std::vector<KernelTensor> zero_points;
  /// One for each quantizing store.
  std::vector<KernelTensor> output_scales;
  /// Those of a sparse operand.
  std::vector<KernelTensor> positions;
  /// What `map` adds up in place of a product.
  std::vector<KernelTensor> sources;
  /// The epilogue's ports.
  std::vector<KernelTensor> inputs, outputs;
  /// All those of `Step::folds`.
  std::vector<KernelTensor> of_folds;

  const KernelTensor& a() const { return segments.front().a; }
  const KernelTensor& first_panel() const { return segments.front().b.front(); }
  int count_ports(Access access) const;

  /// Tensors that device code knows as `Epilogue::<kind>s`. It reaches those of no kind by their number.
  struct List {
    std::string_view kind;
    std::span<const KernelTensor> tensors;
  };
  /// Both are in the order of the kernel's parameters.
  std::vector<List> lists() const;
  std::vector<KernelTensor> all() const;
  /// How many have a `box`, or an `edge`. A kernel's tensor maps are those of all boxes, and then of all edges.
  int count_maps(std::optional<Box> KernelTensor::* kind) const;
};

/// `product`'s inputs and outputs, reached directly wherever there is a choice.
KernelTensors port_tensors(const problem::Product& product);
/// Those, and all else that a kernel that multiplies takes.
KernelTensors product_tensors(const problem::Product& product);

/// Has ports take wide accesses where they can, for threads that each take `run` adjacent base columns.
void access_by_runs(KernelTensors& tensors, int run);

}  // namespace gemmsmith::cuda
