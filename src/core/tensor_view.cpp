#include <fmt/ranges.h>

#include <utility>

#include "core/fail.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith {
namespace {

struct DTypeInfo {
  std::string_view name;
  std::string_view alias;
  int size;
};

// In the order of `DType`.
constexpr DTypeInfo dtypes[] = {{"float32", "fp32", 4},
                                {"bfloat16", "bf16", 2},
                                {"float16", "fp16", 2},
                                {"float64", "fp64", 8},
                                {"int32", "int32", 4},
                                {"int64", "int64", 8},
                                {"bool", "bool", 1},
                                {"float8_e4m3fn", "e4m3", 1},
                                {"float8_e5m2", "e5m2", 1},
                                {"int8", "int8", 1},
                                {"uint8", "uint8", 1},
                                {"float8_e8m0fnu", "e8m0", 1},
                                {"float4_e2m1fn_x2", "e2m1x2", 1},
                                {"int4_x2", "int4x2", 1},
                                {"nf4_x2", "nf4x2", 1}};

static_assert(std::size(dtypes) == dtype_count);

const DTypeInfo& info(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= std::size(dtypes)) fail<InvalidType>("{} is not a DType.", index);
  return dtypes[index];
}

Dims row_major_strides(const Dims& shape) {
  Dims strides = shape;
  std::uint64_t stride = 1;  // A shape too large for this to hold is refused where it is used.
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<std::int64_t>(stride);
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return strides;
}

}  // namespace

std::string_view to_string(DType dtype) { return info(dtype).name; }

int size_of(DType dtype) { return info(dtype).size; }

DType parse_dtype(std::string_view name) {
  std::vector<std::string_view> known;
  for (const DTypeInfo& dtype : dtypes) {
    if (name == dtype.name || name == dtype.alias) return static_cast<DType>(known.size());
    known.push_back(dtype.name);
  }
  fail<InvalidType>("{} is not a type that gemmsmith knows. Use one of {}.", quoted_text(name), fmt::join(known, ", "));
}

std::string to_string(Device device) {
  return device.kind == Device::Kind::cpu ? "cpu" : fmt::format("cuda:{}", device.index);
}

namespace {

void require_rank(std::size_t rank) {
  if (rank > Dims::max_rank) fail("a tensor may have at most {} axes. Merge some of its batch axes.", Dims::max_rank);
}

}  // namespace

Dims::Dims(std::span<const std::int64_t> values) {
  require_rank(values.size());
  for (const std::int64_t value : values) values_[size_++] = value;
}

void Dims::push_back(std::int64_t value) {
  require_rank(size_ + 1);
  values_[size_++] = value;
}

std::string to_string(const Dims& dims) {
  return fmt::format("({}{})", fmt::join(dims, ", "), dims.size() == 1 ? "," : "");
}

TensorView::TensorView(const void* data, DType dtype, const Dims& shape, Device device)
    : TensorView(data, dtype, shape, row_major_strides(shape), device) {}

TensorView::TensorView(const void* data, DType dtype, const Dims& shape, const Dims& strides, Device device)
    : data(const_cast<void*>(data)), dtype(dtype), shape(shape), strides(strides), device(device) {}

TensorView TensorView::transposed() const {
  if (shape.size() < 2) fail("transposed: the tensor is {}, but it needs at least two axes.", to_string(shape));
  TensorView result = *this;
  std::swap(result.shape[-1], result.shape[-2]);
  std::swap(result.strides[-1], result.strides[-2]);
  return result;
}

}  // namespace gemmsmith
