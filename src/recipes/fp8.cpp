#include "recipes/fp8.hpp"

#include <bit>

#include "core/fail.hpp"
#include "gradient/multiply.hpp"
#include "recipes/sums.hpp"

namespace gemmsmith::recipes {
namespace {

constexpr std::int64_t tile = device::cast_tile;
/// Both copies, their scales, a fingerprint, and room to align each.
constexpr std::int64_t cache_bytes_of_a_tile = std::int64_t{34} * 1024;

std::int64_t tiles_in(std::int64_t length) { return ceil_div(length, tile); }

}  // namespace

Fp8::Fp8(Fields& fields, std::vector<gemmsmith::Recipe::Parameter>& parameters)
    : has_dynamic_sizes_(flag_in(fields, "dynamic_sizes")) {
  if (fields.has("fp8")) {
    const int choice =
        choice_in(fields, "fp8", {"tensor", "row", "block", "tensor:always", "row:always", "block:always"});
    recipe_ = static_cast<Recipe>(choice % 3), is_always_ = choice >= 3;
    for (auto& [name, is_operand] : parameters) is_operand = is_operand && (name == "x" || name == "branch");
  }
  parameters.push_back({"fp8_cache"});
}

void Fp8::adopt(Call& call, std::size_t weight, DType dtype) const {
  Argument& own = call.arguments[weight];
  if (!recipe_ || !own.value || !is_plain_float(dtype)) return;
  if (recipe_ == Recipe::tensor && call.stage.options.batch_invariant)
    fail("'batch_invariant' is true, but with 'fp8' of tensor all tokens share a scale. Use row or block.");
  std::vector<Operand> parts = work::parts_of(*own.value);
  if (!std::ranges::all_of(parts,
                           [](const Operand& x) { return work::is_plain(x) && is_plain_float(x.values().dtype); }))
    return;
  own.master = own.value;
  for (Operand& part : parts) {
    // A framework then saves the same tensors at any size and with any cache, and notices if they have changed since.
    call.builder.relied_on.push_back(part.values());
    part = gradient::widened(call.builder, part, dtype);
  }
  own.value = work::joined(parts, work::joint_of(*own.value));
}

bool Fp8::takes(const Call& call, std::int64_t rows, std::int64_t n, std::int64_t k, std::int64_t matrices) const {
  if (!recipe_ || std::min({rows, n, k, matrices}) == 0) return false;
  // Each cost on an H100, over the time that three products in fp8 save.
  const auto m = static_cast<double>(rows), weight = static_cast<double>(n) * static_cast<double>(k);
  const double activations = 620 * static_cast<double>(n + k) / weight;
  const double weights = 1100 * static_cast<double>(matrices) / m, launches = 1.5e10 / (m * weight);
  const bool gains = activations + (call.stage.options.batch_invariant ? 0 : weights + launches) < 1;
  if ((gains || is_always_) && call.is_differentiated)
    fail("a layer in fp8 has no second derivative. Leave 'fp8' out, or make no graph of its backward pass.");
  return gains || is_always_;
}

QuantizeOptions Fp8::row_options() const {
  if (recipe() == Recipe::tensor) return {};
  return {.block = Block{1, recipe() == Recipe::row ? -1 : tile}, .power_of_two = true};
}

PaddedGroups::PaddedGroups(Builder& builder, const TensorView& row_offsets, std::int64_t rows) : offsets(row_offsets) {
  const std::int64_t count = offsets.shape[0] - 1, most = tiles_in(rows) + count;
  const TensorView before = builder.empty(DType::float32, {count + 1});
  // An empty group gets a block of zeros.
  builder.map(Epilogue::parse("sum(where(column() < row(), maximum((end - begin + 127) // 128, 1), 0) * 1.0, axis=-1)",
                              builder.name),
              {sliced(offsets, 0, 1, count), sliced(offsets, 0, 0, count)}, {before}, {count + 1, count});
  builder.map("cast(before, int32) * 128", {before}, starts = builder.empty(DType::int32, before.shape));
  builder.map(Epilogue::parse("sum(where(end <= row(), 1.0, 0.0), axis=-1)", builder.name),
              {sliced(before, 0, 1, count)}, {tile_groups = builder.empty(DType::float32, {most})}, {most, count});
}

Fp8Copies::Fp8Copies(Builder& builder, const Fp8& fp8, Kind kind, std::vector<TensorView> parts, const Rows& rows)
    : builder_(builder),
      recipe_(fp8.recipe()),
      kind_(kind),
      is_stack_(parts.front().shape.size() == 3),
      parts_(std::move(parts)),
      rows_(rows) {
  for (TensorView& part : parts_) {
    part = with_rank(part, 3);
    starts_.push_back(starts_.back() + round_up(part.shape[2], tile));
  }
}

void Fp8Copies::place(int way, const Allocate& allocate) {
  const auto take = [&](DType dtype, const Dims& shape) {
    return allocate ? allocate(dtype, shape) : builder_.empty(dtype, shape);
  };
  const std::int64_t matrices = parts_[0].shape[0], rows = rows_.gather ? rows_.gather->shape[0] : parts_[0].shape[1];
  const std::int64_t padded = tile * (rows_.groups != nullptr ? rows_.groups->tile_groups.shape[0] : tiles_in(rows));
  const std::int64_t lines = way == 0 ? rows : starts_.back(), length = way == 0 ? starts_.back() : padded;
  const bool in_blocks = recipe_ == Fp8::Recipe::block;
  const DType dtype =
      recipe_ == Fp8::Recipe::tensor && kind_ == Kind::gradient ? DType::float8_e5m2 : DType::float8_e4m3fn;
  const TensorView values = take(dtype, {matrices, lines, length});
  // A product reads the scales of neighbouring lines fastest if they are adjacent.
  const TensorView scales = take(DType::float32, {matrices, in_blocks ? length / tile : 1,
                                                  in_blocks && kind_ == Kind::weight ? tiles_in(lines) : lines});
  copies_[way] = {sliced(values, 2, 0, way == 1 && rows_.groups == nullptr ? rows : length), scales.transposed()};
}

Fp8Copies& Fp8Copies::place_rows(const Allocate& allocate) { return place(0, allocate), *this; }
Fp8Copies& Fp8Copies::place_columns(const Allocate& allocate) { return place(1, allocate), *this; }

bool Fp8Copies::place_in_cache(Keeper& keeper) {
  const Argument& cache = keeper.call().arguments.back();
  if (!cache) return false;
  const std::int64_t tiles = parts_[0].shape[0] * tiles_in(parts_[0].shape[1]) * starts_.back() / tile;
  std::int64_t next = std::exchange(keeper.cached_bytes, keeper.cached_bytes + tiles * cache_bytes_of_a_tile);
  const TensorView& all = cache.tensor();
  if (all.dtype != DType::int32 || !is_contiguous(all) || std::bit_cast<std::uintptr_t>(all.data) % 16 != 0 ||
      4 * element_count(all.shape) < keeper.cached_bytes) {
    fail("'fp8_cache' is {} {}, but must be dense and aligned int32, with {} bytes for each tile of the weights.",
         to_string(all.dtype), to_string(all.shape), cache_bytes_of_a_tile);
  }
  const auto allocate = [&](DType dtype, const Dims& shape) {
    const std::int64_t start = std::exchange(next, next + round_up(element_count(shape) * size_of(dtype), 128));
    return TensorView(static_cast<std::byte*>(all.data) + start, dtype, shape, all.device);
  };
  place_rows(allocate).place_columns(allocate);
  fingerprints_ = allocate(DType::int64, {tiles});
  return true;
}

Fp8Copies::Copy Fp8Copies::columns_of(int way, std::int64_t first, std::int64_t count) const {
  const auto& [values, scales] = copies_[way].value();
  const int axis = 2 - way;
  const bool has_tiles = recipe_ == Fp8::Recipe::block && (way == 0 || kind_ == Kind::weight);
  return {sliced(values, axis, first, count), has_tiles  ? sliced(scales, axis, first / tile, tiles_in(count))
                                              : way == 1 ? sliced(scales, axis, first, count)
                                                         : scales};
}

Quantized Fp8Copies::quantized(const Copy& copy) const {
  const auto own = [&](const TensorView& tensor) { return is_stack_ ? tensor : without_axis(tensor, 0); };
  const bool in_blocks = recipe_ == Fp8::Recipe::block;
  return {own(copy.values), own(copy.scales),
          Block{in_blocks && kind_ == Kind::weight ? tile : 1, in_blocks ? tile : -1}};
}

Quantized Fp8Copies::by_rows() const { return quantized(columns_of(0, 0, starts_.end()[-2] + parts_.back().shape[2])); }

Quantized Fp8Copies::by_columns(std::size_t part) const {
  return quantized(columns_of(1, starts_[part], parts_[part].shape[2]));
}

/// For each way, the greatest magnitude of each line, as a column.
std::array<TensorView, 2> Fp8Copies::measure() {
  using Role = problem::TileCast::Role;
  const std::int64_t matrices = parts_[0].shape[0], rows = parts_[0].shape[1], columns = starts_.back();
  const bool is_whole = recipe_ == Fp8::Recipe::tensor;
  const TensorView all = builder_.empty(DType::float32, {matrices, is_whole ? 1 : rows + columns, 1});
  builder_.fill_zeros(builder_.reshape(all, {element_count(all.shape)}));
  const TensorView lines = expanded(all, {matrices, rows + columns, 1});
  const std::array maxima = {sliced(lines, 1, 0, rows), sliced(lines, 1, rows, columns)};
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    const bool turns = is_column_major(parts_[i]) && !rows_.live;
    problem::TileCast job{.scaling = problem::TileCast::Scaling::measure, .rounds = rounds(parts_[i])};
    job.tensors[Role::source] = turns ? parts_[i].transposed() : parts_[i];
    job.tensors[Role::gather] = rows_.live;
    if (is_whole || copies_[0]) job.tensors[Role::maxima + (turns ? 1 : 0)] = maxima[0];
    if (!is_whole && copies_[1])
      job.tensors[Role::maxima + (turns ? 0 : 1)] = sliced(maxima[1], 1, starts_[i], parts_[i].shape[2]);
    builder_.add({ops::casting(job, builder_.options)});
  }
  return maxima;
}

/// Where the lines of the only copy are contiguous in the source too, a kernel that holds them whole needs no maxima.
bool Fp8Copies::quantize_whole_lines() {
  const int way = copies_[0] ? 0 : 1;
  const auto is_along = [&](const TensorView& part) { return is_column_major(part) == (way == 1) && !rounds(part); };
  if (recipe_ != Fp8::Recipe::row || copies_[1 - way] || rows_.groups != nullptr || (way == 0 && parts_.size() > 1) ||
      !std::ranges::all_of(parts_, is_along))
    return false;
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    const TensorView source = way == 0 ? parts_[i] : parts_[i].transposed();
    builder_.add({ops::quantizing(is_stack_ ? source : without_axis(source, 0), way == 0 ? by_rows() : by_columns(i),
                                  Scaling::power_of_two, builder_.options)});
  }
  return true;
}

void Fp8Copies::cast(const TensorView& source, std::int64_t first, const std::array<TensorView, 2>& maxima) {
  using Role = problem::TileCast::Role;
  using enum problem::TileCast::Scaling;
  const bool turns = is_column_major(source) && rows_.groups == nullptr;
  const std::int64_t count = source.shape[2], tiles_down = source.shape[0] * tiles_in(source.shape[1]);
  problem::TileCast job{.scaling = recipe_ != Fp8::Recipe::block ? given
                                   : kind_ == Kind::weight       ? of_tiles
                                                                 : of_lines,
                        .power_of_two = recipe_ != Fp8::Recipe::tensor,
                        .rounds = rounds(source)};
  job.tensors[Role::source] = turns ? source.transposed() : source;
  for (int way = 0; way < 2; ++way) {
    if (!copies_[way]) continue;
    const auto [values, scales] = columns_of(way, first, count);
    const int own = turns ? 1 - way : way;
    job.tensors[Role::values + own] = values, job.tensors[Role::scales + own] = scales;
    if (job.scaling == given)
      job.tensors[Role::maxima + own] = way == 0 ? maxima[0] : sliced(maxima[1], 1, first, count);
  }
  if (const PaddedGroups* groups = rows_.groups) {
    job.tensors[Role::offsets] = groups->offsets, job.tensors[Role::starts] = groups->starts;
    job.tensors[Role::tile_groups] = groups->tile_groups, job.tensors[Role::gather] = rows_.gather;
  }
  if (fingerprints_)
    job.tensors[Role::fingerprints] =
        sliced(*fingerprints_, 0, tiles_down * first / tile, tiles_down * tiles_in(count));
  builder_.add({ops::casting(job, builder_.options)});
}

Fp8Copies& Fp8Copies::fill(const std::vector<TensorView>& parts) {
  for (std::size_t i = 0; i < parts.size(); ++i) parts_[i] = with_rank(parts[i], 3);
  if ((!copies_[0] && !copies_[1]) || quantize_whole_lines()) return *this;
  // Neighbours in memory that need no padding between them take the same launches.
  const std::vector<TensorView> apart = parts_;
  const std::vector<std::int64_t> starts = starts_;
  for (std::size_t i = parts_.size() - 1; i > 0 && kind_ != Kind::weight; --i) {
    const std::optional<TensorView> both = as_one_matrix(parts_[i - 1], parts_[i]);
    if (!both || parts_[i - 1].shape[2] % tile != 0) continue;
    parts_[i - 1] = *both;
    parts_.erase(parts_.begin() + static_cast<std::ptrdiff_t>(i));
    starts_.erase(starts_.begin() + static_cast<std::ptrdiff_t>(i));
  }
  const std::array<TensorView, 2> maxima = recipe_ == Fp8::Recipe::block ? std::array<TensorView, 2>() : measure();
  for (std::size_t i = 0; i < parts_.size(); ++i) cast(parts_[i], starts_[i], maxima);
  parts_ = apart, starts_ = starts;
  return *this;
}

Fp8Weights::Fp8Weights(Builder& builder, const Fp8& fp8, const std::vector<TensorView>& masters, Keeper& keeper)
    : count_(masters.size()),
      copies_(builder, fp8, Fp8Copies::Kind::weight, masters, {}),
      is_cached_(copies_.place_in_cache(keeper)) {}

std::vector<Operand> Fp8Weights::forward() {
  if (!is_cached_) copies_.place_columns();
  copies_.fill();
  std::vector<Operand> weights(count_);
  for (std::size_t i = 0; i < weights.size(); ++i) weights[i] = work::transposed(copies_.by_columns(i));
  return weights;
}

Operand Fp8Weights::backward() {
  if (!is_cached_) copies_.place_rows().fill();
  return work::transposed(copies_.by_rows());
}

}  // namespace gemmsmith::recipes
