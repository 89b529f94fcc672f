#include "buffer.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "gemmsmith/error.hpp"

namespace gemmsmith::python {
namespace {

using namespace nb::literals;
using Integers = std::vector<std::int64_t>;

struct DLPackType {
  DType dtype;
  std::uint8_t code, bits;
};

constexpr DLPackType dlpack_types[] = {{DType::bfloat16, kDLBfloat, 16},
                                       {DType::float16, kDLFloat, 16},
                                       {DType::float32, kDLFloat, 32},
                                       {DType::float64, kDLFloat, 64},
                                       {DType::int32, kDLInt, 32},
                                       {DType::int64, kDLInt, 64},
                                       {DType::boolean, kDLBool, 8},
                                       {DType::int8, kDLInt, 8},
                                       {DType::float8_e4m3fn, kDLFloat8_e4m3fn, 8},
                                       {DType::float8_e5m2, kDLFloat8_e5m2, 8},
                                       {DType::uint8, kDLUInt, 8},
                                       {DType::float8_e8m0fnu, kDLFloat8_e8m0fnu, 8}};

DLPackType dlpack_type(DType dtype) { return *std::ranges::find(dlpack_types, stored_type(dtype), &DLPackType::dtype); }

Buffer with_view(Buffer buffer, const TensorView& view) {
  buffer.view = view;
  return buffer;
}

Buffer viewed(Buffer buffer, std::string_view dtype) {
  buffer.view.dtype = parse_dtype(dtype);
  return buffer;
}

/// `offset` counts elements. The caller keeps the result within `buffer`.
Buffer window(const Buffer& buffer, std::int64_t offset, const Integers& shape, const Integers& strides) {
  const TensorView& view = buffer.view;
  const char* first = view.data ? static_cast<char*>(view.data) + offset * size_of(view.dtype) : nullptr;
  return with_view(buffer, {first, view.dtype, Dims(shape), Dims(strides), view.device});
}

Buffer owning(const Tensor& tensor) { return {.view = tensor.view(), .memory = tensor}; }

/// The capsule is kept rather than consumed, so its own destructor releases the tensor.
Buffer from_dlpack(nb::handle capsule) {
  Buffer buffer{.view = {}, .owner = nb::borrow(capsule)};
  const DLTensor* tensor = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned")) {
    const auto* managed =
        static_cast<const DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
    if (managed->version.major != DLPACK_MAJOR_VERSION) {
      throw InvalidType("uses version " + std::to_string(managed->version.major) + " of DLPack, but only 1 is known.");
    }
    buffer.is_read_only = (managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) != 0;
    tensor = &managed->dl_tensor;
  } else if (PyCapsule_IsValid(capsule.ptr(), "dltensor")) {
    tensor = &static_cast<const DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))->dl_tensor;
  } else {
    throw InvalidType("has a __dlpack__ that did not return an unused DLPack capsule.");
  }
  if (!read_dlpack(*tensor, buffer.view)) {
    throw InvalidType("has DLPack type code " + std::to_string(tensor->dtype.code) + " of " +
                      std::to_string(tensor->dtype.bits) + " bits, device type " +
                      std::to_string(tensor->device.device_type) + " and " + std::to_string(tensor->ndim) +
                      " axes. Tensors must be bfloat16, float16, float32, float64, float8_e4m3fn, float8_e5m2, int8, "
                      "int32, int64 or bool, on the CPU "
                      "or a CUDA device, with at most 8 axes.");
  }
  return buffer;
}

nb::ndarray<nb::array_api> share(nb::handle self) {
  const TensorView& view = nb::cast<const Buffer&>(self).view;
  const DLPackType type = dlpack_type(view.dtype);
  const std::vector<std::size_t> shape(view.shape.begin(), view.shape.end());
  return {view.data,
          shape.size(),
          shape.data(),
          self,
          view.strides.begin(),
          nb::dlpack::dtype{type.code, type.bits, 1},
          gpu_of(view.device) ? kDLCUDA : kDLCPU,
          view.device.index};
}

nb::bytes to_bytes(const Buffer& buffer) {
  const Tensor copy = Tensor::copy_of(buffer.view, Device::cpu());
  const Dims& shape = copy.view().shape;
  const std::int64_t size =
      std::accumulate(shape.begin(), shape.end(), std::int64_t{size_of(copy.view().dtype)}, std::multiplies());
  return nb::bytes(copy.view().data, static_cast<std::size_t>(size));
}

}  // namespace

bool read_dlpack(const DLTensor& tensor, TensorView& view) {
  const auto* type = std::ranges::find_if(dlpack_types, [&](const DLPackType& known) {
    return known.code == tensor.dtype.code && known.bits == tensor.dtype.bits;
  });
  if (type == std::end(dlpack_types) || tensor.dtype.lanes != 1 || tensor.ndim > Dims::max_rank) return false;
  switch (tensor.device.device_type) {
    case kDLCPU:
    case kDLCUDAHost: view.device = Device::cpu(); break;
    case kDLCUDA:
    case kDLCUDAManaged: view.device = Device::cuda(tensor.device.device_id); break;
    default: return false;
  }
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  view.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  view.dtype = type->dtype;
  view.shape = Dims(std::span(tensor.shape, rank));
  // Before DLPack 1.2, a contiguous tensor could leave its strides out.
  view.strides =
      tensor.strides ? Dims(std::span(tensor.strides, rank)) : TensorView(nullptr, view.dtype, view.shape).strides;
  return true;
}

nb::tuple to_tuple(const Dims& dims) {
  nb::tuple_builder values(dims.size());
  for (const std::int64_t value : dims) values.put(value);
  return values.commit();
}

void bind_buffer(nb::module_& module) {
  nb::class_<Buffer>(module, "Buffer")
      .def_static(
          "borrow",
          [](nb::object owner, std::uintptr_t address, std::string_view dtype, const Integers& shape,
             const Integers& strides, std::optional<int> gpu) {
            const TensorView view(reinterpret_cast<void*>(address), parse_dtype(dtype), Dims(shape), Dims(strides),
                                  device_of(gpu));
            return Buffer{.view = view, .owner = std::move(owner)};
          },
          "owner"_a.none(), "address"_a, "dtype"_a, "shape"_a, "strides"_a, "gpu"_a.none())
      .def_static("from_dlpack", from_dlpack, "capsule"_a)
      .def_static(
          "empty",
          [](const Integers& shape, std::string_view dtype, std::optional<int> gpu) {
            return owning(Tensor(Dims(shape), parse_dtype(dtype), device_of(gpu)));
          },
          "shape"_a, "dtype"_a, "gpu"_a.none())
      .def_prop_ro("shape", [](const Buffer& self) { return to_tuple(self.view.shape); })
      .def_prop_ro("strides", [](const Buffer& self) { return to_tuple(self.view.strides); })
      .def_prop_ro("gpu", [](const Buffer& self) { return gpu_of(self.view.device); })
      .def_ro("is_read_only", &Buffer::is_read_only)
      .def_prop_ro("dtype", [](const Buffer& self) { return to_string(self.view.dtype); })
      .def(
          "copy",
          [](const Buffer& self, std::optional<int> gpu) { return owning(Tensor::copy_of(self.view, device_of(gpu))); },
          "gpu"_a.none())
      .def("transposed", [](const Buffer& self) { return with_view(self, self.view.transposed()); })
      .def("viewed", viewed)
      .def("window", window)
      .def("share", share)
      .def("to_bytes", to_bytes);
  module.def("dtype_name", [](std::string_view name) { return to_string(parse_dtype(name)); });
}

}  // namespace gemmsmith::python
