// Checks the conversions of 2:4 sparse operands, and hands them to their back end.

#include "gemmsmith/sparse.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/in_call.hpp"
#include "cpu/sparse24.hpp"
#include "cuda/sparse24.hpp"
#include "gemmsmith/problem.hpp"
#include "ops/call_checks.hpp"
#include "ops/jobs.hpp"
#include "problem/product.hpp"
#include "problem/sparse_checks.hpp"

namespace gemmsmith {
namespace {

using device::Sparse24Step;
using ops::CallChecks;

/// The scales of `sparse`, on values that have its whole shape and repeat its first element.
Quantized with_whole_shape(const Sparse24& sparse) {
  Quantized whole{sparse.values, sparse.scales.value_or(TensorView()), sparse.block};
  whole.values.shape = sparse.shape();
  whole.values.strides = problem::zeros_like(whole.values.shape);
  return whole;
}

device::u32 least_nan(DType dtype) {
  switch (dtype) {
    case DType::bfloat16: return 0x7F81;
    case DType::float16: return 0x7C01;
    case DType::float8_e4m3fn: return 0x7F;
    case DType::float8_e5m2: return 0x7D;
    default: return 0;
  }
}

std::string line_for(DType values) {
  return problem::Entry("sparse24").add("values", TensorView(nullptr, values, {})).line();
}

/// A job that calls `convert(sparse, first, second, stream)`. Either `sparse` is written, or else `first`.
template <class Convert>
ops::Job conversion_job(const Sparse24& sparse, bool is_written, const TensorView& first, const TensorView* second,
                        const Convert& convert) {
  ops::Job job{{}, line_for(sparse.values.dtype)};
  job.use(&sparse.values, is_written).use(&sparse.positions, is_written).use(&first, !is_written).use(second);
  return job.calling(
      [=, is_transposed = sparse.is_transposed](const std::vector<TensorView>& x, std::byte*, Stream stream) {
        convert(Sparse24{.values = x[0], .positions = x[1], .is_transposed = is_transposed}, x[2], x[3], stream);
      });
}

/// The steps between a checked sparse operand and `other`, whose axes lie the same way.
class Conversion {
 public:
  Conversion(std::string_view call, const Sparse24& sparse, const TensorView& other, Stream stream,
             const void* meta = nullptr)
      : call_(call), other_(other), shape_(sparse.shape()), k_axis_(sparse.is_transposed ? -1 : -2), stream_(stream) {
    parameters_.values = lines_of(sparse.values);
    parameters_.positions = lines_of(sparse.positions);
    parameters_.other = lines_of(other);
    parameters_.meta = meta;
    parameters_.batch_axes = shape_.size() - 2;
    parameters_.matrices = 1;
    for (int axis = 0; axis < parameters_.batch_axes; ++axis) {
      parameters_.batch[axis] = static_cast<device::u32>(shape_[axis]);
      parameters_.matrices *= shape_[axis];
    }
    parameters_.lines = static_cast<device::u32>(shape_[line_axis()]);
    parameters_.depth = static_cast<device::u32>(shape_[k_axis_]);
    parameters_.least_nan = least_nan(other.dtype);
  }

  /// For a check that fails, returns the index at which the first bad group starts.
  std::optional<Dims> run(Sparse24Step step) {
    parameters_.step = step;
    if (parameters_.jobs() == 0) return std::nullopt;
    if (problem::is_recording()) problem::record(line_for(other_.dtype));
    const device::u64 fault = in_call(call_, [&] {
      if (other_.device.kind == Device::Kind::cpu) return cpu::run_sparse24(parameters_, other_.dtype);
      return cuda::run_sparse24(parameters_, other_.dtype, other_.device.index, stream_);
    });
    return fault == device::no_fault ? std::nullopt : std::optional(index_of(static_cast<std::int64_t>(fault)));
  }

  /// "[1, 8:12, 5]".
  std::string subscript(const Dims& start) const {
    std::vector<std::string> indices;
    for (const std::int64_t index : start) indices.push_back(std::to_string(index));
    indices.end()[k_axis_] += fmt::format(":{}", start[k_axis_] + 4);
    return fmt::format("[{}]", fmt::join(indices, ", "));
  }

  /// The group of `other` at `start`.
  std::vector<float> group_at(const Dims& start) const {
    std::int64_t offset = 0;
    for (int axis = 0; axis < start.size(); ++axis) offset += start[axis] * other_.strides[axis];
    std::vector<float> values;
    for (int place = 0; place < 4; ++place, offset += other_.strides[k_axis_]) {
      const TensorView element(static_cast<std::byte*>(other_.data) + offset * size_of(other_.dtype), other_.dtype, {},
                               other_.device);
      const float value = Tensor::copy_of(element, Device::cpu()).to_floats().front();
      values.push_back(std::isnan(value) ? std::abs(value) : value);
    }
    return values;
  }

 private:
  int line_axis() const { return -3 - k_axis_; }

  device::StridedLines lines_of(const TensorView& tensor) const {
    device::StridedLines lines{tensor.data, tensor.strides[line_axis()], tensor.strides[k_axis_], {}};
    std::copy(tensor.strides.begin(), tensor.strides.end() - 2, lines.batch_strides);
    return lines;
  }

  Dims index_of(std::int64_t group) const {
    Dims index = shape_;
    const auto take = [&](std::int64_t count) { return std::exchange(group, group / count) % count; };
    index[k_axis_] = 4 * take(parameters_.groups());
    index[line_axis()] = take(parameters_.lines);
    for (int axis = parameters_.batch_axes - 1; axis >= 0; --axis) index[axis] = take(shape_[axis]);
    return index;
  }

  std::string_view call_;
  const TensorView& other_;
  Dims shape_;
  int k_axis_;
  Stream stream_;
  device::Sparse24Parameters parameters_ = {};
};

/// Returns the shape of the matrix.
Dims check_cutlass(const CallChecks& checks, const TensorView& packed, const TensorView& meta) {
  if (packed.shape.size() != 2) {
    fail("sparse24: 'packed' is {}, but it must be (M, K / 2). Pass one matrix.", to_string(packed.shape));
  }
  const Dims shape{packed.shape[0], 2 * packed.shape[1]};
  problem::checked_sparse_layout("sparse24", "'packed'", shape, packed.dtype, /*is_transposed=*/true);
  const int band = 16 * size_of(packed.dtype), run = 64 / size_of(packed.dtype);
  if (shape[0] % band != 0 || shape[1] % run != 0) {
    fail(
        "sparse24: 'packed' is {}, for a matrix of {}, but CUTLASS's form of {} has multiples of {} rows and {} "
        "columns. Pass the dense matrix.",
        to_string(packed.shape), to_string(shape), to_string(packed.dtype), band, run);
  }
  checks.require_type(meta, {DType::int32});
  checks.require_shape(meta, {shape[0], shape[1] / 32}, "32 bits for every 32 k of a row");
  if (element_count(meta.shape) > 0 &&
      (meta.strides[0] != meta.shape[1] || (meta.shape[1] > 1 && meta.strides[1] != 1))) {
    fail("sparse24: 'meta' is {} with strides {}, but it must be contiguous. Copy it.", to_string(meta.shape),
         to_string(meta.strides));
  }
  return shape;
}

void check_result(const CallChecks& checks, const Sparse24& out, const Dims& shape, const TensorView& source) {
  checks.require_type(out.values, {source.dtype});
  problem::check_sparse("sparse24", "'out'", out, source.device, checks.name_of(source));
  if (out.shape() != shape) {
    fail("sparse24: 'out' is {}, but the result is {}. Lay it out as sparse24_layout says.", to_string(out.shape()),
         to_string(shape));
  }
  checks.require_memory();
}

}  // namespace

Dims Sparse24::shape() const {
  Dims whole = values.shape;
  if (whole.size() > 1) whole[is_transposed ? -1 : -2] *= 2;
  return whole;
}

Sparse24 Sparse24::transposed() const {
  const Quantized scaled = with_whole_shape(*this).transposed();
  return {values.transposed(), positions.transposed(), scales ? std::optional(scaled.scales) : std::nullopt,
          scaled.block, !is_transposed};
}

Operand::Operand(const Sparse24& tensor)
    : values_(tensor.values),
      quantized_(tensor.scales ? std::make_shared<const Quantized>(with_whole_shape(tensor)) : nullptr),
      sparse_(std::make_shared<const Sparse24>(tensor)) {}

Sparse24Layout sparse24_layout(const Dims& shape, DType dtype) {
  return problem::checked_sparse_layout("sparse24_layout", "the weight", shape, dtype);
}

void sparse24(const TensorView& dense, const Sparse24& out, Pruning pruning, Stream stream) {
  const CallChecks::Argument arguments[] = {
      {"'b'", &dense}, {"'out.values'", &out.values}, {"'out.positions'", &out.positions}};
  const CallChecks checks("sparse24", arguments, 2);
  problem::checked_sparse_layout("sparse24", "'b'", dense.shape, dense.dtype, out.is_transposed);
  check_result(checks, out, dense.shape, dense);
  Conversion conversion("sparse24", out, dense, stream);
  if (const auto fault = pruning == Pruning::refuse ? conversion.run(Sparse24Step::check_dense) : std::nullopt) {
    fail(
        "sparse24: 'b' is {} and b{} is [{}], but at most two of every four k may differ from zero. Use 'prune' to "
        "keep the two greatest, or if K is the other axis, as in a linear layer's weight, pass the transpose.",
        to_string(dense.shape), conversion.subscript(*fault), fmt::join(conversion.group_at(*fault), ", "));
  }
  conversion.run(Sparse24Step::compress);
}

void sparse24_from_cutlass(const TensorView& packed, const TensorView& meta, const Sparse24& out, Stream stream) {
  const CallChecks::Argument arguments[] = {
      {"'packed'", &packed}, {"'meta'", &meta}, {"'out.values'", &out.values}, {"'out.positions'", &out.positions}};
  const CallChecks checks("sparse24", arguments, 2);
  const Dims shape = check_cutlass(checks, packed, meta);
  if (!out.is_transposed) fail("sparse24: 'out' is a weight, but CUTLASS's form has K last. Pass its transpose.");
  check_result(checks, out, shape, packed);
  Conversion conversion("sparse24", out, packed, stream, meta.data);
  if (const std::optional<Dims> fault = conversion.run(Sparse24Step::check_cutlass)) {
    fail(
        "sparse24: 'meta' has an invalid nibble for the elements {} of the matrix, but each must be 0x4, 0x8, 0x9, "
        "0xC, 0xD or 0xE. Pass the 'meta' that CUTLASS's form has with these values.",
        conversion.subscript(*fault));
  }
  conversion.run(Sparse24Step::import_cutlass);
}

void to_dense(const Sparse24& sparse, const TensorView& out, Stream stream) {
  const CallChecks::Argument arguments[] = {
      {"'sparse.values'", &sparse.values}, {"'sparse.positions'", &sparse.positions}, {"'out'", &out}};
  const CallChecks checks("to_dense", arguments, 1);
  problem::check_sparse("to_dense", "'sparse'", sparse, out.device, "'out'");
  checks.require_type(out, {sparse.values.dtype});
  checks.require_shape(out, sparse.shape(), "the shape of 'sparse'");
  checks.require_memory();
  Conversion("to_dense", sparse, out, stream).run(Sparse24Step::expand);
}

ops::Job ops::compressing(const TensorView& dense, const Sparse24& out, Pruning pruning) {
  return conversion_job(
      out, true, dense, nullptr,
      [pruning](const auto& to, const auto& from, const auto&, Stream stream) { sparse24(from, to, pruning, stream); });
}

ops::Job ops::importing(const TensorView& packed, const TensorView& meta, const Sparse24& out) {
  const CallChecks::Argument arguments[] = {{"'packed'", &packed}, {"'meta'", &meta}};
  check_cutlass(CallChecks("sparse24", arguments, 0), packed, meta);
  return conversion_job(out, true, packed, &meta,
                        [](const auto& to, const auto& from, const auto& nibbles, Stream stream) {
                          sparse24_from_cutlass(from, nibbles, to, stream);
                        });
}

ops::Job ops::expanding(const Sparse24& sparse, const TensorView& out) {
  return conversion_job(sparse, false, out, nullptr, [](const auto& from, const auto& to, const auto&, Stream stream) {
    to_dense(from, to, stream);
  });
}

}  // namespace gemmsmith
