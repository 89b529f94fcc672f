// In a run of 16 bytes, the plain bytes 8j + q and 8j + q + 4 have the same four nibbles as the bytes 4q + j and
// 4q + j + 2 of fragment order, for j < 2 and q < 4. In either direction the two low halves make the first byte, and
// the two high halves the second.

#include "problem/fragment_order.hpp"

#include <vector>

#include "cuda/device/common/nibbles.hpp"
#include "epilogue/builder.hpp"

namespace gemmsmith::problem {
namespace {

constexpr std::int64_t run_bytes = device::fragment_run / 2;

/// The two bytes of each pair, with a column for each run, and with j and q as further batch axes.
std::vector<Matrix> pairs_in(Matrix bytes, bool fragment_order) {
  const std::int64_t step = bytes.column_stride;
  bytes.batch_strides.push_back(step * (fragment_order ? 1 : 8));
  bytes.batch_strides.push_back(step * (fragment_order ? 4 : 1));
  bytes.columns /= run_bytes;
  bytes.column_stride = bytes.columns > 1 ? step * run_bytes : 0;
  Matrix second = bytes;
  second.offset += step * (fragment_order ? 2 : 4);
  return {bytes, second};
}

/// Bytes are read and stored with a sign.
epilogue::Program exchanging_program() {
  epilogue::Builder builder;
  const auto with = [&](std::string_view operation, int value, int constant) {
    return builder.apply(operation, {value, builder.integer(constant)});
  };
  const int first = builder.input({.argument = 0, .dtype = DType::int8}, 0);
  const int second = builder.input({.argument = 1, .dtype = DType::int8}, 0);
  const int raised = with("*", with("-", with("^", with("&", second, 15), 8), 8), 16);
  const int lowered = with("high_product", with("&", first, 0xF0), 1 << 28);
  builder.store({{.argument = 0, .dtype = DType::int8}, {builder.apply("+", {raised, with("&", first, 15)})}});
  builder.store({{.argument = 1, .dtype = DType::int8}, {builder.apply("+", {with("&", second, -16), lowered})}});
  return std::move(builder).finish();
}

}  // namespace

Product reordering_product(Dims batch, const Matrix& from, const Matrix& to, bool to_fragments) {
  batch = distinct(batch, to);
  batch.push_back(2);
  batch.push_back(4);
  return pointwise_product(batch, exchanging_program(), pairs_in(from, !to_fragments), pairs_in(to, to_fragments));
}

}  // namespace gemmsmith::problem
