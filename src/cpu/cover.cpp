#include "cpu/cover.hpp"

#include <algorithm>

#include "cpu/scratch.hpp"

namespace gemmsmith::cpu {

Cover::Cover(const problem::Matrix& matrix, const problem::Product& product, const problem::Bindings& bindings,
             std::int64_t index)
    : tensor_(block_of(matrix, bindings, product.batch, index)), blocks_(matrix.blocks) {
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

std::optional<std::int64_t> Cover::tensor_row(std::int64_t row) const {
  if (indices_) {
    row = indices_->integer_at(row, 0);
    if (row < 0 || row >= tensor_.rows) return std::nullopt;
  }
  return tensor_.row_stride == 0 ? 0 : (blocks_.first_row + row) / blocks_.rows;
}

void Cover::load_row(std::int64_t row, std::int64_t count, float* to, int step) const {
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
