#include "cuda/plan/common/skeleton.hpp"

#include "cuda/plan/common/operand_formats.hpp"

namespace gemmsmith::cuda {
namespace {

/// The sums are the first operands of the `asm` statement.
std::string wgmma_text(const Skeleton::Factors& factors, int columns, std::string operands, bool a_k_major,
                       bool b_k_major) {
  const bool is_integer = factors.left == DType::int8;
  std::string sums;
  for (int i = 0; i < columns / 2; ++i)
    sums += fmt::format("{}%{}{}", i % 16 == 0 ? "\"\n        \"" : " ", i, i + 1 < columns / 2 ? "," : "");
  if (!is_integer) operands += ", 1, 1";
  if (size_of(factors.left) == 2)
    operands += fmt::format("{}, {:d}", factors.holds_left ? "" : a_k_major ? ", 0" : ", 1", !b_k_major);
  return fmt::format("wgmma.mma_async{}.sync.aligned.m64n{}k{}.{}.{}.{} {{{}}}, {};", factors.is_sparse ? ".sp" : "",
                     columns, factors.depth(), is_integer ? "s32" : "f32", ptx_type(factors.left),
                     ptx_type(factors.right), sums, operands);
}

std::string sum_constraints(const Skeleton::Factors& factors, int columns) {
  std::string text;
  for (int i = 0; i < columns / 2; ++i) {
    text += fmt::format("{}\"+{}\"(d[{}]){}", i > 0 && i % 8 == 0 ? "\n          " : " ",
                        factors.left == DType::int8 ? 'r' : 'f', i, i + 1 < columns / 2 ? "," : "");
  }
  return text;
}

std::string_view kind_of(const problem::Product& product) {
  constexpr std::string_view names[] = {"f16", "tf32", "f8f6f4", "i8", "mxf8f6f4", "mxf4", "mxf4nvf4"};
  if (product.scaled_kind) return names[static_cast<int>(*product.scaled_kind)];
  const DType a = product.a.dtype;
  return names[size_of(a) == 2 ? 0 : a == DType::float32 ? 1 : a == DType::int8 ? 3 : 2];
}

}  // namespace

std::string_view ptx_type(DType dtype) {
  switch (dtype) {
    case DType::float8_e4m3fn: return "e4m3";
    case DType::float8_e5m2: return "e5m2";
    case DType::float32: return "tf32";
    case DType::int8: return "s8";
    case DType::float4_e2m1fn_x2: return "e2m1";
    case DType::int4_x2: return "int4";
    case DType::nf4_x2: return "nf4";
    default: return dtype == DType::bfloat16 ? "bf16" : "f16";
  }
}

std::pair<DType, DType> multiplied_types(const problem::Product& product) {
  if (is_microscaled(product) || terms_of(product) > 1) return {DType::bfloat16, DType::bfloat16};
  return {product.a.dtype, expands(product) ? product.a.dtype : product.b.front().dtype};
}

void Skeleton::define_axes(const problem::Product& product) {
  constexpr std::string_view axes[] = {"none", "rows", "depth", "pieces"};
  const std::string_view axis = axes[static_cast<int>(ragged_axis(product))];
  define("batch_rank", batch_rank(product)).define("cuts_steps", cuts_steps(product));
  define("picks", product.picks.has_value());
  members += fmt::format("  static constexpr Ragged ragged = Ragged::{};\n", axis);
  if (product.groups) variant += fmt::format("_ragged_{}", axis);
  if (product.picks) variant += "_picks";
  if (gathers(product)) variant += "_gather";
  if (product.row_sum) variant += "_row_sum";
}

void Skeleton::define_runs(const Runs& runs) {
  define("tile_rows", runs.tile_rows).define("tile_width", runs.tile_width);
  define("run", runs.run).define("rows_per_thread", runs.rows_per_thread).define("rows_in_flight", runs.rows_in_flight);
  define("has_whole_runs", runs.are_whole);
}

void Skeleton::define_operands(const problem::Product& product, int stage_depth) {
  const int panels = static_cast<int>(product.b.size());
  const DType a = product.a.dtype;
  const DType b = product.b.front().dtype;
  define("panels", panels).define("interleave", product.epilogue.acc_lanes / panels);
  define("operand_bytes", size_of(a)).define("stage_depth", stage_depth);
  define_type("Activation", to_string(a));
  define_type("Weight", to_string(b));
  define_type("Wide", to_string(multiplied_types(product).second));
  define_type("Partial", a == DType::int8 ? "int" : "float");
  define_type("Sum", product.epilogue.acc_type == epilogue::Type::integer ? "int" : "float");
  variant += fmt::format("_{}", product.scaled_kind ? kind_of(product) : ptx_type(a));
  if (a != b) variant += fmt::format("_{}{}", is_microscaled(product) ? "mx" : "", ptx_type(b));
}

void Skeleton::define_stages(const problem::Product& product, std::string_view tile, bool splits_k) {
  const auto [a_k_major, b_k_major] = k_majors(product);
  define("splits_k", splits_k).define("segments", product.rest ? 2 : 1);
  define("expands", expands(product)).define("gathers", gathers(product));
  define("a_k_major", a_k_major).define("b_k_major", b_k_major).define("sparse_a", product.a_positions.has_value());
  define("promotes", promotes(product)).define("scales_rows", product.a_scales && !product.scaled_kind);
  define_operands(product, stage_depth_of(product));
  if (is_full_float32(product)) variant += "x3";
  if (product.is_sparse()) variant += "_sparse";
  variant += fmt::format("_{}{}_{}", a_k_major ? 'k' : 'm', b_k_major ? 'k' : 'n', tile);
  if (splits_k) variant += "_split";
  if (promotes(product)) variant += product.a_scales || has_column_scales(product) ? "_block_scaled" : "_promoted";
  if (is_quantizing(product)) variant += "_quantize";
  define_axes(product);
}

void Skeleton::define_wgmma(const Factors& factors, int columns, bool a_k_major, bool b_k_major) {
  const auto operand = [&](int index) { return fmt::format("%{}", columns / 2 + index); };
  const std::string a = factors.holds_left
                            ? fmt::format("{{{}, {}, {}, {}}}", operand(2), operand(3), operand(4), operand(5))
                            : operand(2);
  const std::string operands = fmt::format("{}, {}, {}p", a, operand(0), factors.is_sparse ? operand(3) + ", 0, " : "");
  members += fmt::format(
      "\n  static GEMMSMITH_DEVICE void wgmma(Partial (&d)[{}], {}, u64 b, u32 accumulate{}) {{\n"
      "    asm volatile(\n        \"{{.reg .pred p; setp.ne.b32 p, {}, 0; \"\n        \"{}}}\"\n"
      "        :{}\n        : \"l\"(b), \"r\"(accumulate), {}{});\n  }}\n",
      columns / 2, factors.holds_left ? "const u32 (&a)[4]" : "u64 a", factors.is_sparse ? ", u32 positions" : "",
      operand(1), wgmma_text(factors, columns, operands, a_k_major, b_k_major), sum_constraints(factors, columns),
      factors.holds_left ? R"x("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))x" : R"x("l"(a))x",
      factors.is_sparse ? ", \"r\"(positions)" : "");
}

void Skeleton::define_wgmmas(const Factors& factors, std::span<const int> widths, bool a_k_major) {
  std::string labels, cases;
  for (const int columns : widths) {
    labels += fmt::format("{}n{}", labels.empty() ? "" : ", ", columns);
    cases += fmt::format("        \"n{}: wgmma.fence.sync.aligned; \"\n", columns);
    for (int slice = 0; slice < device::stage_slices; ++slice) {
      cases += fmt::format("        \"{} add.u64 a, a, step; add.u64 b, b, {};\"\n",
                           wgmma_text(factors, columns, slice == 0 ? "a, b, p" : "a, b, 1", a_k_major, true),
                           device::slice_bytes / 16);
    }
    cases += "        \"wgmma.commit_group.sync.aligned; bra.uni done;\"\n";
  }
  const int count = widths.back() / 2;
  members += fmt::format(
      R"(
  static GEMMSMITH_DEVICE void wgmmas(Partial (&d)[{0}], u64 a, u64 a_step, u64 b, u32 accumulate, u32 width) {{
    asm volatile(
        "{{.reg .pred p; .reg .b64 a, b, step; mov.b64 a, %{0}; mov.b64 step, %{1}; mov.b64 b, %{2}; "
        "setp.ne.b32 p, %{3}, 0; widths: .branchtargets {5}; brx.idx.uni %{4}, widths; "
{6}        "done:}}"
        :{7}
        : "l"(a), "l"(a_step), "l"(b), "r"(accumulate), "r"(width));
  }}
)",
      count, count + 1, count + 2, count + 3, count + 4, labels, cases, sum_constraints(factors, widths.back()));
}

void Skeleton::define_mma(const Factors& factors) {
  const bool is_integer = factors.left == DType::int8;
  const bool sparse = factors.is_sparse;
  members += fmt::format(
      R"(
  static GEMMSMITH_DEVICE void mma(Partial (&d)[4], const u32 (&a)[4], const u32 (&b){parameters}) {{
    asm("mma{variant}.sync.aligned.m16n8k{depth}.row.col.{sum}.{left}.{right}.{sum} "
        "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9{more_words}}}, {{%0, %1, %2, %3}}{positions};"
        : "+{kind}"(d[0]), "+{kind}"(d[1]), "+{kind}"(d[2]), "+{kind}"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]){more_inputs});
  }}
)",
      fmt::arg("parameters", sparse ? "[4], u32 positions" : "[2]"),
      fmt::arg("variant", sparse ? ".sp::ordered_metadata" : ""), fmt::arg("depth", factors.depth()),
      fmt::arg("sum", is_integer ? "s32" : "f32"), fmt::arg("left", ptx_type(factors.left)),
      fmt::arg("right", ptx_type(factors.right)), fmt::arg("more_words", sparse ? ", %10, %11" : ""),
      fmt::arg("positions", sparse ? ", %12, 0" : ""), fmt::arg("kind", is_integer ? 'r' : 'f'),
      fmt::arg("more_inputs", sparse ? R"x(, "r"(b[2]), "r"(b[3]), "r"(positions))x" : ""));
}

void Skeleton::define_kind(const problem::Product& product) {
  members += fmt::format("  static constexpr MmaKind kind = MmaKind::{};\n", kind_of(product));
}

}  // namespace gemmsmith::cuda
