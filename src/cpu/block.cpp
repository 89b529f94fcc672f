#include "cpu/block.hpp"

#include <cstdlib>
#include <utility>
#include <vector>

#include "core/arithmetic.hpp"
#include "core/number_formats.hpp"
#include "epilogue/cpu_functions.hpp"
#include "gemmsmith/error.hpp"

namespace gemmsmith::cpu {
namespace {

template <class Element>
constexpr Element unchanged(Element value) {
  return value;
}
constexpr float narrowed(double value) { return static_cast<float>(value); }
constexpr std::int32_t from_int8(std::int8_t value) { return value; }
template <class Integer>
constexpr float real_from(Integer value) {
  return static_cast<float>(value);
}
constexpr std::int8_t clamped(std::int32_t value) { return static_cast<std::int8_t>(std::clamp(value, -128, 127)); }
constexpr std::int32_t from_boolean(std::uint8_t byte) { return byte != 0 ? 1 : 0; }
constexpr std::uint8_t to_boolean(std::int32_t value) { return value != 0 ? 1 : 0; }

template <auto convert, class From, class To>
[[gnu::always_inline]] inline void copy_run(const From* from, std::int64_t from_stride, To* __restrict to,
                                            std::int64_t to_stride, std::int64_t count) {
  if (to_stride == 1 && from_stride == 1) {
    for (std::int64_t i = 0; i < count; ++i) to[i] = convert(from[i]);
  } else if (to_stride == 1 && from_stride == 0) {
    std::fill_n(to, count, convert(*from));
  } else {
    for (std::int64_t i = 0; i < count; ++i) to[i * to_stride] = convert(from[i * from_stride]);
  }
}

bool is_one_run(const Block& block) { return block.row_stride == block.columns * block.column_stride; }

template <auto convert, class From, class To>
void copy_rows(To (* /*signature*/)(From), const Block& from, const Block& to) {
  const bool one_run = is_one_run(from) && is_one_run(to);
  const std::int64_t runs = one_run ? 1 : from.rows;
  const std::int64_t length = one_run ? from.rows * from.columns : from.columns;
  epilogue::vectorised([&] {
    for (std::int64_t run = 0; run < runs; ++run) {
      copy_run<convert>(reinterpret_cast<const From*>(from.data) + run * from.row_stride, from.column_stride,
                        reinterpret_cast<To*>(to.data) + run * to.row_stride, to.column_stride, length);
    }
  });
}

template <auto convert>
void copy(const Block& from, const Block& to) {
  copy_rows<convert>(convert, from, to);
}

/// The tensor's block and its 32-bit counterpart, both transposed if that lets a copy follow the tensor's memory.
std::pair<Block, Block> in_memory_order(const Block& block, void* elements, std::int64_t stride) {
  const Block dense{static_cast<std::byte*>(elements), DType::float32, block.rows, block.columns, stride, 1};
  return block.column_major() ? std::pair(block.transposed(), dense.transposed()) : std::pair(block, dense);
}

}  // namespace

Block Block::part(Range some_rows, Range some_columns) const {
  const std::int64_t offset = some_rows.first * row_stride + some_columns.first * column_stride;
  return {data + offset * size_of(dtype), dtype, some_rows.size, some_columns.size, row_stride, column_stride};
}

Block Block::lane(int index, int lanes) const {
  if (lanes == 1) return *this;
  return {
      data + index * column_stride * size_of(dtype), dtype, rows, columns / lanes, row_stride, column_stride * lanes};
}

bool Block::column_major() const {
  if (rows == 1 || columns == 1) return rows > 1;
  return row_stride != 0 && std::abs(row_stride) < std::abs(column_stride);
}

std::int64_t Block::integer_at(std::int64_t row, std::int64_t column) const {
  const std::int64_t at = row * row_stride + column * column_stride;
  return dtype == DType::int32 ? reinterpret_cast<const std::int32_t*>(data)[at]
                               : reinterpret_cast<const std::int64_t*>(data)[at];
}

Block block_of(const problem::Matrix& matrix, const problem::Bindings& bindings, const Dims& batch,
               std::int64_t index) {
  std::byte* data = matrix.data(bindings) + offset_of(index, batch, matrix.batch_strides) * size_of(matrix.dtype);
  return {data, matrix.dtype, matrix.rows, matrix.columns, matrix.row_stride, matrix.column_stride};
}

void load(const Block& block, void* to, std::int64_t stride) {
  const auto [tensor, dense] = in_memory_order(block, to, stride);
  switch (block.dtype) {
    case DType::float32: return copy<unchanged<float>>(tensor, dense);
    case DType::bfloat16: return copy<from_bfloat16>(tensor, dense);
    case DType::float16: return copy<from_float16>(tensor, dense);
    case DType::float8_e4m3fn: return copy<from_float8_e4m3fn>(tensor, dense);
    case DType::float8_e5m2: return copy<from_float8_e5m2>(tensor, dense);
    case DType::int8: return copy<from_int8>(tensor, dense);
    case DType::float64: return copy<narrowed>(tensor, dense);
    case DType::int32: return copy<unchanged<std::int32_t>>(tensor, dense);
    case DType::int64: return copy<saturated>(tensor, dense);
    case DType::boolean: return copy<from_boolean>(tensor, dense);
    case DType::float8_e8m0fnu: return copy<from_float8_e8m0fnu>(tensor, dense);
    default: throw Error("Bytes that are not one number each were loaded as numbers.");
  }
}

void load_real(const Block& block, float* to, std::int64_t stride) {
  const auto [tensor, dense] = in_memory_order(block, to, stride);
  switch (block.dtype) {
    case DType::int8: return copy<real_from<std::int8_t>>(tensor, dense);
    case DType::int32: return copy<real_from<std::int32_t>>(tensor, dense);
    case DType::int64: return copy<real_from<std::int64_t>>(tensor, dense);
    default: return load(block, to, stride);
  }
}

void store(const Block& block, void* from, std::int64_t stride) {
  const auto [tensor, dense] = in_memory_order(block, from, stride);
  switch (block.dtype) {
    case DType::float32: return copy<unchanged<float>>(dense, tensor);
    case DType::bfloat16: return copy<to_bfloat16>(dense, tensor);
    case DType::float16: return copy<to_float16>(dense, tensor);
    case DType::int32: return copy<unchanged<std::int32_t>>(dense, tensor);
    case DType::float8_e4m3fn: return copy<to_float8_e4m3fn>(dense, tensor);
    case DType::float8_e5m2: return copy<to_float8_e5m2>(dense, tensor);
    case DType::int8: return copy<clamped>(dense, tensor);
    case DType::boolean: return copy<to_boolean>(dense, tensor);
    case DType::float8_e8m0fnu: return copy<to_float8_e8m0fnu>(dense, tensor);
    default: throw Error("An output of a type that cannot be stored passed validation.");
  }
}

void prefetch(const Block& block) {
  constexpr std::int64_t cache_line = 64;
  const Block lines = block.column_major() ? block.transposed() : block;
  const std::int64_t size = size_of(lines.dtype);
  if (lines.column_stride != 1) return;
  for (std::int64_t line = 0; line < lines.rows; ++line) {
    for (std::int64_t byte = 0; byte < lines.columns * size; byte += cache_line)
      __builtin_prefetch(lines.data + line * lines.row_stride * size + byte);
  }
}

void clear(const Block& block) {
  std::vector<float> zeros(block.columns);
  store(block, zeros.data(), 0);
}

}  // namespace gemmsmith::cpu
