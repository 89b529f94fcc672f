#include "cpu/cover.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/number_formats.hpp"
#include "cpu/scratch.hpp"
#include "epilogue/cpu_functions.hpp"

namespace gemmsmith::cpu {

Cover::Cover(const problem::Matrix& matrix, const problem::Product& product, const problem::Bindings& bindings,
             std::int64_t index)
    : tensor_(block_of(matrix, bindings, product.batch, index)),
      blocks_(matrix.blocks),
      fragment_order_(matrix.fragment_order) {
  if (matrix.gathered && product.gather) indices_ = block_of(*product.gather, bindings, {}, 0);
}

Cover Cover::from(std::int64_t row, std::int64_t column) const {
  Cover part = *this;
  if (indices_) {
    part.indices_ = indices_->part({row, indices_->rows - row}, {0, 1});
  } else {
    part.blocks_.first_row += row;
  }
  part.blocks_.first_column += column;
  return part;
}

Cover Cover::transposed() const {
  Cover result = *this;
  result.tensor_ = tensor_.transposed();
  result.blocks_ = blocks_.transposed();
  return result;
}

Block Cover::stored(std::int64_t rows, std::int64_t columns) const {
  const auto touched = [](std::int64_t first, std::int64_t count, std::int64_t size) {
    return Range{first / size, ceil_div(first + count, size) - first / size};
  };
  return tensor_.part(touched(blocks_.first_row, rows, blocks_.rows),
                      touched(blocks_.first_column, columns, blocks_.columns));
}

std::optional<std::int64_t> Cover::position_of(std::int64_t row) const {
  if (indices_) {
    row = indices_->integer_at(row, 0);
    if (row < 0 || row >= tensor_.rows) return std::nullopt;
  }
  return blocks_.first_row + row;
}

std::optional<std::int64_t> Cover::tensor_row(std::int64_t row) const {
  const std::optional<std::int64_t> position = position_of(row);
  if (!position) return std::nullopt;
  return tensor_.row_stride == 0 ? 0 : *position / blocks_.rows;
}

void Cover::unpack_row(std::int64_t row, std::int64_t count, float* to, int step) const {
  const std::optional<std::int64_t> position = position_of(row);
  if (!position) return void(std::fill_n(to, count, 0.0F));
  const auto nibble_of = [&](std::int64_t element) {
    return fragment_order_ ? device::fragment_nibble(element) : element;
  };
  const std::int64_t line = blocks_.rows == 2 ? nibble_of(*position) : *position;
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(tensor_.data) + line / blocks_.rows * tensor_.row_stride;
  const std::int64_t stride = tensor_.column_stride, first = blocks_.first_column;
  const auto& unpacked = codec_of(tensor_.dtype)->numbers;
  if (blocks_.rows == 2) {
    for (std::int64_t i = 0; i < count; ++i) to[i] = unpacked[bytes[(first + i * step) * stride]][line % 2];
    return;
  }
  const auto unpack_singly = [&](std::int64_t from, std::int64_t end) {
    for (std::int64_t i = from; i < end; ++i) {
      const std::int64_t nibble = nibble_of(first + i * step);
      to[i] = unpacked[bytes[nibble / 2 * stride]][nibble % 2];
    }
  };
  // Whole bytes, or whole runs of fragment order, lie between `head` and `tail`.
  const std::int64_t unit = fragment_order_ ? device::fragment_run : 2;
  const std::int64_t head = step == 1 ? std::min(count, round_up(first, unit) - first) : count;
  const std::int64_t tail = head + (count - head) / unit * unit;
  unpack_singly(0, head);
  unpack_singly(tail, count);
  const std::uint8_t* byte = bytes + (first + head) / 2 * stride;
  if (!fragment_order_) {
    for (std::int64_t i = head; i < tail; i += 2, byte += stride)
      std::memcpy(to + i, unpacked[*byte].data(), 2 * sizeof(float));
    return;
  }
  for (float* run = to + head; run < to + tail; run += device::fragment_run) {
#pragma GCC unroll 16
    for (int index = 0; index < device::fragment_run / 2; ++index, byte += stride) {
      const int element = index % 2 * 16 + index / 2;
      run[element] = unpacked[*byte][0];
      run[element + 8] = unpacked[*byte][1];
    }
  }
}

void Cover::load_real_row(std::int64_t row, std::int64_t count, float* to) const {
  load_row(row, count, to);
  if (epilogue::type_of(tensor_.dtype) != epilogue::Type::integer) return;
  epilogue::vectorised([=] {
    for (std::int64_t i = 0; i < count; ++i) to[i] = static_cast<float>(std::bit_cast<std::int32_t>(to[i]));
  });
}

void Cover::load_row(std::int64_t row, std::int64_t count, float* to, int step) const {
  if (packing_of(tensor_.dtype) > 1) return unpack_row(row, count, to, step);
  const std::optional<std::int64_t> own = tensor_row(row);
  if (!own) return void(std::fill_n(to, count, 0.0F));
  const std::int64_t size = blocks_.columns;
  const std::int64_t first = blocks_.first_column / size;
  if (size == 1) return load(tensor_.part({*own, 1}, {first, count * step}).lane(0, step), to, count);

  thread_local Scratch scratch;
  const std::int64_t touched = (blocks_.first_column + (count - 1) * step) / size - first + 1;
  float* elements = scratch.reserve(touched);
  load(tensor_.part({*own, 1}, {first, touched}), elements, touched);
  for (std::int64_t block = 0, done = 0; block < touched; ++block) {
    const std::int64_t end = std::min(count, ceil_div((first + block + 1) * size - blocks_.first_column, step));
    std::fill(to + done, to + end, elements[block]);
    done = end;
  }
}

}  // namespace gemmsmith::cpu
