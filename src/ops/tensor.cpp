// The owning tensor.

#include <cstring>
#include <new>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/number_formats.hpp"
#include "cuda/runtime/memory.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith {
namespace {

constexpr std::align_val_t host_alignment{64};

std::size_t bytes_of(const Dims& shape, DType dtype) {
  std::int64_t bytes = size_of(dtype);
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) {
      fail("Tensor: the shape is {}, but sizes cannot be negative, and must fit in memory.", to_string(shape));
    }
  }
  return bytes;
}

std::shared_ptr<void> allocate(std::size_t bytes, Device device) {
  if (device.kind == Device::Kind::cuda) return cuda::allocate(device.index, bytes);
  return {operator new(bytes, host_alignment), [](void* memory) { operator delete(memory, host_alignment); }};
}

/// Calls `visit` with a typed pointer to the elements, and the conversions from and to float.
template <class Visit>
void with_elements(const TensorView& view, const Visit& visit) {
  const auto plain = [&]<class T>(T* data) {
    visit(data, [](float value) { return static_cast<T>(value); }, [](T value) { return static_cast<float>(value); });
  };
  const auto whole = [&]<class T>(T* data) {
    visit(data, to_int32, [](T value) { return static_cast<float>(value); });
  };
  switch (view.dtype) {
    case DType::bfloat16: return visit(static_cast<std::uint16_t*>(view.data), to_bfloat16, from_bfloat16);
    case DType::float16: return visit(static_cast<std::uint16_t*>(view.data), to_float16, from_float16);
    case DType::float8_e4m3fn:
      return visit(static_cast<std::uint8_t*>(view.data), to_float8_e4m3fn, from_float8_e4m3fn);
    case DType::float8_e5m2: return visit(static_cast<std::uint8_t*>(view.data), to_float8_e5m2, from_float8_e5m2);
    case DType::int8:
      return visit(static_cast<std::int8_t*>(view.data), to_int8,
                   [](std::int8_t value) { return static_cast<float>(value); });
    case DType::float8_e8m0fnu:
      return visit(static_cast<std::uint8_t*>(view.data), to_float8_e8m0fnu, from_float8_e8m0fnu);
    case DType::uint8:
      return visit(
          static_cast<std::uint8_t*>(view.data), [](float value) { return to_int8(value - 128) + 128; },
          [](std::uint8_t value) { return static_cast<float>(value); });
    default: throw Error("Packed elements have no conversion of their own.");
    case DType::float32: return plain(static_cast<float*>(view.data));
    case DType::float64: return plain(static_cast<double*>(view.data));
    case DType::boolean: return plain(static_cast<bool*>(view.data));
    case DType::int32: return whole(static_cast<std::int32_t*>(view.data));
    case DType::int64: return whole(static_cast<std::int64_t*>(view.data));
  }
}

}  // namespace

Tensor::Tensor(const Dims& shape, DType dtype, Device device) : view_(nullptr, dtype, shape, device) {
  view_.owner_ = allocate(bytes_of(shape, dtype), device);
  view_.data = view_.owner_.get();
}

Tensor Tensor::from_floats(std::span<const float> values, const Dims& shape, DType dtype, Device device) {
  const int per_element = packing_of(dtype);
  if (values.size() * size_of(dtype) != bytes_of(shape, dtype) * per_element) {
    fail("Tensor::from_floats: got {} values, but the shape {} holds {}.", values.size(), to_string(shape),
         element_count(shape) * per_element);
  }
  const Tensor host(shape, dtype);
  if (per_element == 2) {
    auto* bytes = static_cast<std::uint8_t*>(host.view().data);
    for (std::size_t i = 0; i < values.size(); i += 2)
      bytes[i / 2] = codec_of(dtype)->byte_of(values[i], values[i + 1]);
  } else {
    with_elements(host.view(), [&](auto* data, auto from_float, auto /*to_float*/) {
      std::ranges::transform(values, data, from_float);
    });
  }
  return device.kind == Device::Kind::cpu ? host : copy_of(host, device);
}

Tensor Tensor::copy_of(const TensorView& source, Device device) {
  Tensor result(source.shape, source.dtype, device);
  const std::size_t bytes = bytes_of(source.shape, source.dtype);
  if (bytes == 0) return result;
  for (int axis = 0; axis < source.shape.size(); ++axis) {
    if (source.shape[axis] > 1 && source.strides[axis] != result.view_.strides[axis]) {
      fail("Tensor::copy_of: 'source' is {} with strides {}, but it must be contiguous.", to_string(source.shape),
           to_string(source.strides));
    }
  }
  if (source.device.kind == Device::Kind::cpu && device.kind == Device::Kind::cpu) {
    std::memcpy(result.view_.data, source.data, bytes);
  } else {
    cuda::copy(result.view_.data, device, source.data, source.device, bytes);
  }
  return result;
}

std::vector<float> Tensor::to_floats() const {
  const Tensor host = view_.device.kind == Device::Kind::cpu ? *this : copy_of(view_, Device::cpu());
  std::vector<float> values(element_count(view_.shape) * packing_of(view_.dtype));
  if (packing_of(view_.dtype) == 2) {
    const auto* bytes = static_cast<const std::uint8_t*>(host.view().data);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = codec_of(view_.dtype)->numbers[bytes[i / 2]][i % 2];
    return values;
  }
  with_elements(host.view(), [&](auto* data, auto /*from_float*/, auto to_float) {
    std::transform(data, data + values.size(), values.begin(), to_float);
  });
  return values;
}

}  // namespace gemmsmith
