#pragma once

#include <fmt/format.h>

#include <concepts>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "cuda/plan/common/traits.hpp"

namespace gemmsmith::cuda {

/// How threads share an epilogue that runs as in cuda/device/common/runs.cuh, whose `RunsConfig` explains the members.
struct Runs {
  int run = 0;
  int rows_per_thread = 0;
  int tile_rows = 0;
  int tile_width = 0;
  int rows_in_flight = 1;
  bool are_whole = false;
};

/// A kernel apart from its epilogue: a function of the device code, and the generated `Config` that it is given. Each
/// function has a concept that lists the members that it needs.
struct Skeleton {
  /// The function is `<name>_kernel`.
  std::string_view name;
  /// Its file under cuda/device.
  std::string header = fmt::format("{}/kernel.cuh", name);
  /// What follows `gemmsmith_<name>` in the kernel's name.
  std::string variant = {};
  std::string members = {};
  /// How many blocks an SM must have the registers for.
  int blocks_per_sm = 1;
  /// Under emulation: the file of cuda/model that has its instructions, and the statements around the function.
  struct Model {
    std::string_view header, before = {}, after = {};
  };
  std::optional<Model> model = {};

  template <std::integral T>
  Skeleton& define(std::string_view constant, T value) {
    members += fmt::format("  static constexpr {} {} = {};\n", std::same_as<T, bool> ? "bool" : "int", constant, value);
    return *this;
  }
  void define_type(std::string_view alias, std::string_view type) {
    members += fmt::format("  using {} = {};\n", alias, type);
  }

  /// These define the members of `AxesConfig`, `RunsConfig`, `OperandsConfig`, and those of `StagesConfig` that follow
  /// from the product. `define_stages` also calls the first and the third, and puts `tile` in the variant.
  void define_axes(const problem::Product& product);
  void define_runs(const Runs& runs);
  void define_operands(const problem::Product& product, int stage_depth);
  void define_stages(const problem::Product& product, std::string_view tile, bool splits_k);

  /// These define the tensor cores' instruction as a function, since PTX names its every register and type. Only its
  /// left operand can be sparse.
  struct Factors {
    DType left;
    DType right;
    bool is_sparse = false;
    /// Whether wgmma's left operand is in registers.
    bool holds_left = false;

    int depth() const { return device::slice_bytes / size_of(left) * (is_sparse ? 2 : 1); }
  };
  void define_wgmma(const Factors& factors, int columns, bool a_k_major, bool b_k_major);
  /// `wgmmas` issues and commits a whole k step's, for a K-major B whose width is the `width`-th of `widths`. A branch
  /// inside one `asm` statement compiles three times as fast as a loop for each width.
  void define_wgmmas(const Factors& factors, std::span<const int> widths, bool a_k_major);
  void define_mma(const Factors& factors);
  /// The `device::MmaKind` of Blackwell's instruction.
  void define_kind(const problem::Product& product);
};

std::string_view ptx_type(DType dtype);

/// The types in which the tensor cores get A and B.
std::pair<DType, DType> multiplied_types(const problem::Product& product);

}  // namespace gemmsmith::cuda
