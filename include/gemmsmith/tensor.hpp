#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gemmsmith/export.hpp"

namespace gemmsmith {

/// Element types. float64 and int64 serve only as epilogue inputs, which are narrowed to 32 bits as they are read.
/// Conversions to the 8-bit types round to nearest even and saturate. NaN stays NaN, or in int8 gives 0.
enum class DType : std::uint8_t {
  float32,
  bfloat16,
  float16,
  float64,
  int32,
  int64,
  boolean,
  float8_e4m3fn,
  float8_e5m2,
  int8,
  /// The types from here on only hold the parts of a `Quantized`.
  uint8,
  /// The byte b is 2^(b - 127), and 255 is NaN.
  float8_e8m0fnu,
  /// A byte of two numbers, the first in its low half. Shapes and strides count bytes.
  float4_e2m1fn_x2,
  /// Two in a byte as well. The nibble n is n - 8.
  int4_x2,
  /// Two in a byte as well. A nibble is an index into NormalFloat4's table, which rises from -1 to 1.
  nf4_x2
};
/// The C interface numbers them from 1, so a new one goes last.
constexpr int dtype_count = static_cast<int>(DType::nf4_x2) + 1;

/// NumPy's and PyTorch's name for the type, such as "bfloat16" or "bool".
GEMMSMITH_API std::string_view to_string(DType dtype);
/// The inverse of `to_string`. It also takes "bf16", "fp16", "fp32", "e4m3" and "e5m2".
GEMMSMITH_API DType parse_dtype(std::string_view name);
/// Bytes per element.
GEMMSMITH_API int size_of(DType dtype);
/// Numbers per element.
constexpr int packing_of(DType dtype) { return dtype >= DType::float4_e2m1fn_x2 ? 2 : 1; }
/// uint8 for the types that only the parts of a `Quantized` have, which most frameworks hold as plain bytes.
constexpr DType stored_type(DType dtype) { return dtype > DType::uint8 ? DType::uint8 : dtype; }

/// Where a tensor's memory lives.
struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };
  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  bool operator==(const Device&) const = default;
};

/// "cpu" or "cuda:0".
GEMMSMITH_API std::string to_string(Device device);

/// A `cudaStream_t` or `CUstream`. Null is the default stream. Calls on the CPU ignore it and are synchronous.
using Stream = void*;

/// A shape or its strides: up to `max_rank` integers, held without allocation.
class GEMMSMITH_API Dims {
 public:
  static constexpr int max_rank = 8;

  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const std::int64_t> values);

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  /// A negative axis counts from the end.
  std::int64_t operator[](int axis) const { return values_[axis < 0 ? axis + size_ : axis]; }
  std::int64_t& operator[](int axis) { return values_[axis < 0 ? axis + size_ : axis]; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + size_; }
  void push_back(std::int64_t value);
  bool operator==(const Dims& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

 private:
  std::array<std::int64_t, max_rank> values_{};
  int size_ = 0;
};

/// "(512, 768)".
GEMMSMITH_API std::string to_string(const Dims& dims);

/// A strided window on memory. Strides count elements, and may be zero or negative. A view of a `Tensor` keeps that
/// tensor's memory alive; any other memory must outlive the view's use.
struct GEMMSMITH_API TensorView {
  TensorView() = default;
  /// A contiguous, row-major tensor.
  TensorView(const void* data, DType dtype, const Dims& shape, Device device = {});
  TensorView(const void* data, DType dtype, const Dims& shape, const Dims& strides, Device device);

  /// The same memory with the last two axes exchanged.
  TensorView transposed() const;

  void* data = nullptr;
  DType dtype = DType::float32;
  Dims shape;
  Dims strides;
  Device device;

 private:
  friend class Tensor;
  std::shared_ptr<void> owner_;
};

/// A contiguous tensor that owns its memory, for programs with no tensor library of their own. Copies share it.
class GEMMSMITH_API Tensor {
 public:
  /// Uninitialised memory.
  Tensor(const Dims& shape, DType dtype, Device device = {});
  /// `values`, in row-major order, rounded to `dtype`. An element of a 4-bit type takes two.
  static Tensor from_floats(std::span<const float> values, const Dims& shape, DType dtype, Device device = {});
  /// A copy of a contiguous tensor on any device. It waits for that device's pending work.
  static Tensor copy_of(const TensorView& source, Device device);

  /// The elements in row-major order. It waits for the device's pending work.
  std::vector<float> to_floats() const;
  const TensorView& view() const { return view_; }
  operator const TensorView&() const { return view_; }

 private:
  TensorView view_;
};

}  // namespace gemmsmith
