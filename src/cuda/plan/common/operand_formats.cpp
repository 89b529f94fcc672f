#include "cuda/plan/common/operand_formats.hpp"

#include <algorithm>
#include <numeric>
#include <optional>

#include "core/fail.hpp"
#include "cuda/plan/common/costs.hpp"
#include "epilogue/builder.hpp"

namespace gemmsmith::cuda {
namespace {

using problem::Matrix;
using problem::Product;

bool is_narrow(DType dtype) { return size_of(dtype) == 1; }
bool is_microscale(const Matrix& scales) { return scales.dtype == DType::float8_e8m0fnu; }

/// Whether B has scales along k that the tensor cores do not apply.
bool has_own_scales(const Product& product) { return !product.b_scales.empty() && !product.scaled_kind; }

/// The greatest k that divides the length of every block of scales along k, and the place where each starts.
std::int64_t depth_of(const std::vector<Matrix>& b_scales) {
  std::int64_t depth = 0;
  for (const Matrix& scales : b_scales) {
    if (scales.row_stride != 0) depth = std::gcd(depth, std::gcd(scales.blocks.rows, scales.blocks.first_row));
  }
  return depth;
}

/// Whether promotion cannot apply these scales, which have k as their rows.
bool are_fine(const std::vector<Matrix>& scales) {
  return is_microscale(scales.front()) || depth_of(scales) % device::stage_depth != 0;
}

/// Whether each of `groups` equal parts of a packet of B has one element of `cover`, and the next part the next one.
bool cuts_packets(const Matrix& cover, int groups, const Product& product, bool k_major) {
  const Matrix lines = k_major ? cover.transposed() : cover;
  const int part = 128 / bits_of(product.b.front().dtype) / groups;
  const problem::Blocks& blocks = lines.blocks;
  return lines.column_stride == 0 ||
         ((groups == 1 ? blocks.columns % part == 0 : blocks.columns == part) && blocks.first_column % part == 0);
}

/// A sparse `mma.sync` that converts its fp8 has the registers only for the smallest tile, which many rows outweigh.
bool outgrows_sparse_fp8(const Product& product, const Target& target) {
  const bool is_portable = !target.has_wgmma() || product.groups || product.gather;
  const Sizes sizes = sizes_of(product);
  return product.is_sparse() && product.a.dtype != DType::int8 && target.converts_fp8() && is_portable &&
         !product.batch_invariant && (product.a_positions ? sizes.columns : sizes.rows) >= rows_limit::widen_sparse_fp8;
}

/// The type to widen 8-bit operands to, which holds their values exactly. None if they are multiplied as they are.
std::optional<DType> wide_type(const Product& product, const Target& target) {
  const DType a = product.a.dtype;
  const DType b = product.b.front().dtype;
  if (product.scaled_kind) return std::nullopt;
  if (a == DType::float32 || b == DType::float32) return DType::float32;
  if (scales_weights(product) && exceeds_float16(product)) return DType::bfloat16;
  if (product.a_scales && is_microscale(*product.a_scales)) return DType::bfloat16;
  if (!is_narrow(a) || !is_narrow(b)) return is_narrow(a) ? b : a;
  if (packing_of(a) > 1 || packing_of(b) > 1 || !product.b_zero_points.empty() || outgrows_sparse_fp8(product, target))
    return DType::bfloat16;
  // A k step of 8-bit operands has one scale.
  if (depth_of(product.b_scales) % device::line_bytes != 0) return DType::bfloat16;
  // 8-bit lines must run along k, and no copy can start those where a group does.
  const bool is_known = a == DType::int8 ? b == a : b != DType::int8 && target.multiplies_fp8();
  const bool native = is_known && !cuts_steps(product);
  return native ? std::nullopt : std::optional(DType::bfloat16);
}

/// What is applied to an operand's values as they are copied.
struct Corrections {
  const Matrix* scales = nullptr;
  const Matrix* zero_points = nullptr;
};

class Converter {
 public:
  Converter(Product& product, const Target& target)
      : product_(product), target_(target), wide_(wide_type(product, target)) {}

  std::optional<DType> wide() const { return wide_; }

  /// Widens `operand` if it is narrow and must not stay so. Returns whether it did.
  bool convert(Matrix& operand, std::string_view name, Corrections corrections = {}) {
    if (!wide_ || !is_narrow(operand.dtype)) return false;
    operand = copy(operand, *wide_, corrections);
    steps_.back().purpose =
        fmt::format("{} '{}' to {} in the workspace", corrections.scales != nullptr ? "dequantize" : "widen", name,
                    to_string(*wide_));
    return true;
  }

  void convert_scales(Matrix& scales, std::string_view name) {
    if (scales.dtype == DType::float32 || is_microscale(scales)) return;
    scales = problem::covering_like(scales, copy(problem::stored_elements(scales), DType::float32));
    steps_.back().purpose = fmt::format("convert the scales of '{}' to float32", name);
  }

  /// Makes a float16 operand the exact sum of two in bfloat16, and returns the second.
  Matrix as_two_terms(Matrix& operand, std::string_view name) {
    const Matrix whole = operand;
    Matrix rest;
    for (Matrix* part : {&operand, &rest}) {
      *part = copy(whole, DType::bfloat16, {}, part == &rest);
      steps_.back().purpose =
          fmt::format("copy half the bits of '{}' to bfloat16, which has the range of the scales", name);
    }
    return rest;
  }

  std::vector<Step> steps() && { return std::move(steps_); }

 private:
  /// `from`, corrected, in the workspace. It keeps its major. With `lost`, it is what rounding to `dtype` loses.
  Matrix copy(const Matrix& from, DType dtype, Corrections corrections = {}, bool lost = false) {
    const bool column_major = from.is_column_major() || (from.columns == 1 && from.rows > 1);
    const auto oriented = [&](const Matrix& matrix) { return column_major ? matrix.transposed() : matrix; };
    std::vector<Matrix> inputs = {oriented(from)};
    Matrix to = inputs.front();
    to.dtype = dtype;
    to.blocks = {};
    to.fragment_order = false;
    epilogue::Builder builder;
    int value = builder.input({.dtype = from.dtype}, 0);
    for (const auto& [operation, by] : {std::pair("-", corrections.zero_points), {"*", corrections.scales}}) {
      if (by == nullptr) continue;
      const int input = builder.input({.argument = static_cast<int>(inputs.size()), .dtype = by->dtype}, 0);
      value = builder.apply(operation, {value, input});
      inputs.emplace_back(oriented(*by)).gathered = false;
      problem::vary_with(to, *by);
    }
    if (lost) {
      const int difference = builder.apply("-", {value, builder.cast(value, dtype)});
      value = builder.apply("where", {builder.apply("==", {difference, difference}), difference, builder.real(0)});
    }
    builder.store({{.dtype = dtype}, {value}});
    to = problem::place_in_workspace(to, product_);
    const Dims batch = problem::distinct(product_.batch, to);
    steps_.push_back(map_step(problem::pointwise_product(batch, std::move(builder).finish(), inputs, to), target_));
    return oriented(to);
  }

  Product& product_;
  const Target& target_;
  std::optional<DType> wide_;
  std::vector<Step> steps_;
};

}  // namespace

std::vector<Step> convert_a(Product& product, const Target& target) {
  Converter converter(product, target);
  const bool dequantizes =
      product.a_scales && converter.wide() && is_narrow(product.a.dtype) && are_fine({product.a_scales->transposed()});
  if (dequantizes && product.groups && product.a.slot == problem::Slot::a && product.a_scales->batch_strides[0] != 0) {
    fail("'a' has scales per group in blocks of {} along K, but on a GPU those need a multiple of 128. Dequantize it.",
         depth_of({product.a_scales->transposed()}));
  }
  converter.convert(product.a, "a", {.scales = dequantizes ? &*product.a_scales : nullptr});
  if (dequantizes) product.a_scales.reset();
  if (product.rest) converter.convert(product.rest->a, "a");
  if (product.a.dtype == DType::bfloat16 && product.b.front().dtype == DType::float16) {
    problem::Segment& rest = product.rest.emplace(problem::Segment{product.a, {}});
    for (Matrix& panel : product.b) rest.b.push_back(converter.as_two_terms(panel, "b"));
  }
  return std::move(converter).steps();
}

std::vector<Step> convert_b(Product& product, bool stays_narrow, const Target& target) {
  if (product.scaled_kind) return {};
  Converter converter(product, target);
  const bool dequantizes = scales_weights(product);
  const bool a_has_two_terms = product.a.dtype == DType::float16 && dequantizes && exceeds_float16(product);
  bool is_copied = false;
  for (std::size_t panel = 0; panel < product.b.size() && !stays_narrow; ++panel) {
    is_copied = converter.convert(product.b[panel], "b",
                                  {dequantizes ? &product.b_scales[panel] : nullptr,
                                   product.b_zero_points.empty() ? nullptr : &product.b_zero_points[panel]});
    if (product.rest) converter.convert(product.rest->b[panel], "b");
  }
  if (is_copied) product.b_zero_points.clear();
  if (is_copied && dequantizes) product.b_scales.clear();
  if (a_has_two_terms) product.rest = {converter.as_two_terms(product.a, "a"), product.b};
  if (product.a_scales) converter.convert_scales(*product.a_scales, "a");
  for (Matrix& scales : product.b_scales) {
    // Decoders read any type that fits a register.
    if (!dequantizes || scales.dtype == DType::float64) converter.convert_scales(scales, "b");
  }
  return std::move(converter).steps();
}

int bits_of(DType dtype) { return 8 * size_of(dtype) / packing_of(dtype); }

double bytes_per_element(const Product& product, bool of_a) {
  const double bytes = (of_a ? bits_of(product.a.dtype) : bits_of(product.b.front().dtype) * terms_of(product)) / 8.0;
  const bool is_sparse = of_a ? product.a_positions.has_value() : !product.b_positions.empty();
  return is_sparse ? bytes / 2 + 1.0 * device::record_bytes / device::record_depth : bytes;
}

bool has_whole_packets(const Matrix& lines) {
  const bool packs_along_rows = lines.blocks == problem::Blocks{.columns = bits_of(lines.dtype) == 4 ? 2 : 1};
  return packs_along_rows && has_aligned_rows(lines) && lines.columns * bits_of(lines.dtype) % 128 == 0;
}

int groups_per_packet(const Product& product, bool k_major) {
  const auto suits = [&](int groups) {
    return std::ranges::all_of(product.b_scales, [&](const Matrix& scales) {
      return scales.dtype == product.b_scales.front().dtype && cuts_packets(scales, groups, product, k_major);
    });
  };
  return suits(1) ? 1 : product.b.front().is_packed() && suits(2) ? 2 : 0;
}

bool has_readable_panels(const Product& product, bool k_major) {
  const auto is_readable = [&](const Matrix& panel) {
    return has_whole_packets(k_major ? panel.transposed() : panel) &&
           panel.fragment_order == product.b.front().fragment_order;
  };
  return std::ranges::all_of(product.b, is_readable) &&
         std::ranges::all_of(product.b_zero_points,
                             [&](const Matrix& zero_points) { return cuts_packets(zero_points, 1, product, k_major); });
}

bool is_microscaled(const Product& product) {
  return has_own_scales(product) && is_microscale(product.b_scales.front());
}

bool has_column_scales(const Product& product) { return has_own_scales(product) && !scales_weights(product); }

bool scales_weights(const Product& product) {
  if (!has_own_scales(product) || !is_narrow(product.b.front().dtype)) return false;
  return are_fine(product.b_scales) || (product.b.front().is_packed() && product.a.dtype != DType::float16);
}

bool exceeds_float16(const Product& product) {
  if (product.b_scales.empty()) return false;
  // The scales of 8-bit values are brought into range beforehand: see `problem::rescale`.
  const auto fits = [](const Matrix& scales) { return scales.dtype == DType::float8_e4m3fn; };
  return is_microscaled(product) || (product.b.front().is_packed() && !std::ranges::all_of(product.b_scales, fits));
}

bool widens_b(const Product& product, const Target& target) {
  return is_narrow(product.b.front().dtype) && wide_type(product, target);
}

bool is_full_float32(const Product& product) {
  return product.a.dtype == DType::float32 && product.precision == Precision::standard;
}

bool promotes(const Product& product) {
  if (product.scaled_kind) return false;
  if (product.a_scales || has_column_scales(product) || terms_of(product) > 1) return true;
  // Widened integers are exact in fp32 over one step.
  if (product.epilogue.acc_type == epilogue::Type::integer) return product.a.dtype != DType::int8;
  return is_narrow(product.a.dtype) && product.precision != Precision::fast;
}

}  // namespace gemmsmith::cuda
