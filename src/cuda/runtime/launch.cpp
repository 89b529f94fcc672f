#include "cuda/runtime/launch.hpp"

#include <algorithm>
#include <atomic>
#include <bit>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"

namespace gemmsmith::cuda {
namespace {

/// Room for `size` elements that belongs to this thread, and is kept between launches.
template <class T>
T* scratch(std::size_t size) {
  thread_local std::vector<T> elements;
  if (elements.size() <= size) elements.resize(size + 1);
  return elements.data();
}

struct EncodedMap {
  device::TensorMap map;
  /// The serial number of its `MapSpec`, and its address.
  std::pair<std::uint64_t, std::uintptr_t> key;
};
constexpr std::size_t remembered_maps = 1024;

/// An integer's offset picks its word, as it would in memory.
device::u64 number_bits(const problem::Binding& binding, const problem::Matrix& matrix) {
  if (matrix.dtype == DType::float32) return std::bit_cast<std::uint32_t>(binding.real);
  return binding.integer >> 8 * matrix.offset;
}

device::Indices describe_indices(const problem::Matrix& matrix, std::int64_t limit) {
  const int size = size_of(matrix.dtype);
  return {nullptr, matrix.row_stride * size, matrix.column_stride * size, size == 8 ? 1U : 0U,
          static_cast<device::u32>(limit)};
}

bool is_small(const Launch::MapSpec& map, int element_bytes) {
  std::uint64_t bytes = map.sizes[0] * element_bytes;
  for (std::uint32_t axis = 1; axis < map.rank; ++axis) bytes += (map.sizes[axis] - 1) * map.strides[axis - 1];
  return bytes < std::uint64_t{128} * 1024;
}

}  // namespace

Launch::Launch(const Step& step)
    : call_(step.call),
      beside_(step.beside.begin(), step.beside.end()),
      shape_(step.shape),
      clusters_(step.clusters),
      takes_tickets_(step.takes_tickets),
      counters_(step.needed_counters()),
      sums_(step.join.offset),
      geometry_(step.geometry),
      schedule_(step.schedule),
      tensors_(step.tensors.all()) {
  const problem::Product& product = step.product;
  if (product.groups)
    geometry_.offsets = describe_indices(offsets_.emplace(product.groups->offsets), product.groups->extent);
  if (product.row_sum) {
    geometry_.indices = describe_indices(indices_.emplace(product.row_sum->indices), product.row_sum->source.rows);
  } else if (product.picks) {
    geometry_.indices = describe_indices(indices_.emplace(*product.picks), product.batch[0]);
  } else if (const auto gathered = std::ranges::find_if(tensors_, &problem::Matrix::gathered, &KernelTensor::matrix);
             product.gather && gathered != tensors_.end()) {
    const problem::Matrix& source = gathered->matrix;
    geometry_.indices =
        describe_indices(indices_.emplace(*product.gather),
                         product.is_ragged(problem::Groups::Axis::depth) ? source.columns : source.rows);
  }

  const Dims& batch = product.batch;
  for (int axis = 0; axis < batch.size() - device::batch_axes; ++axis) outer_batch_.push_back(batch[axis]);
  for (const KernelTensor& tensor : tensors_) {
    device::Strided strided{.number = tensor.matrix.zero_unused_rows ? 1U : 0U,
                            .row_stride = tensor.matrix.row_stride,
                            .column_stride = tensor.matrix.column_stride,
                            .term_stride = tensor.matrix.term_stride,
                            .block_rows = device::Divisor::of(tensor.matrix.blocks.rows),
                            .block_columns = device::Divisor::of(tensor.matrix.blocks.columns),
                            .first_row = static_cast<device::u32>(tensor.matrix.blocks.first_row),
                            .first_column = static_cast<device::u32>(tensor.matrix.blocks.first_column)};
    for (int axis = 0; axis < std::min(batch.size(), device::batch_axes); ++axis) {
      strided.batch_strides[axis] = tensor.matrix.batch_strides[-1 - axis];
    }
    strides_.push_back(strided);
  }
  for (const auto member : {&KernelTensor::box, &KernelTensor::edge}) {
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      if (const std::optional<Box>& box = tensors_[i].*member) maps_.push_back(describe_map(product, i, *box));
    }
  }
  for (MapSpec& map : maps_)
    map.is_mended = step.mends_small_maps && is_small(map, size_of(tensors_[map.tensor].matrix.dtype));
  static std::atomic<std::uint64_t> next_serial = 1;
  first_map_serial_ = next_serial.fetch_add(maps_.size());

  totals_ = {tensors_.size(), maps_.size(), static_cast<std::size_t>(counters_taken()), counters_ > 0};
  for (const Launch& other : beside_) {
    totals_ = {totals_.tensors + other.totals_.tensors, totals_.maps + other.totals_.maps,
               totals_.counters + other.totals_.counters, totals_.needs_counters || other.totals_.needs_counters};
  }
}

Launch::MapSpec Launch::describe_map(const problem::Product& product, std::size_t tensor, const Box& box) const {
  const problem::Matrix matrix = box.transposed ? tensors_[tensor].matrix.transposed() : tensors_[tensor].matrix;
  const Dims& batch = product.batch;
  const int size = size_of(matrix.dtype);
  MapSpec map{.tensor = tensor};
  map.type = size == 1 ? constant::map_uint8 : size == 2 ? constant::map_uint16 : constant::map_uint32;
  if (box.rounds) map.type = constant::map_tfloat32;
  map.rank = 2 + (box.gathers ? 0 : batch_rank(product));
  map.sizes[0] = matrix.columns;
  map.sizes[1] = matrix.rows;
  // An axis of size 1 is never stepped along, but needs a legal stride.
  std::ranges::fill(map.strides, round_up(matrix.columns * size, 16));
  if (matrix.rows > 1) map.strides[0] = matrix.row_stride * size;
  for (int axis = 0; axis < std::min(batch.size(), device::batch_axes); ++axis) {
    if (matrix.batch_strides[-1 - axis] == 0) continue;
    map.sizes[2 + axis] = batch[-1 - axis];
    map.strides[1 + axis] = matrix.batch_strides[-1 - axis] * size;
  }
  if (box.windows != Box::Windows::none) {
    const int lines_above = box.windows == Box::Windows::ending ? device::window_lines : 0;
    map.origin = -lines_above * static_cast<std::int64_t>(map.strides[0]);
    map.sizes[1] = device::window_lines;
    map.sizes[2] = matrix.rows + lines_above;
    map.strides[1] = map.strides[0];
  }
  const auto is_whole = [](std::uint64_t stride) { return stride % device::line_bytes == 0; };
  const bool reads_on =
      box.ends_with_line && is_whole(map.strides[0]) &&
      std::ranges::all_of(matrix.batch_strides, [&](std::int64_t stride) { return is_whole(stride * size); });
  map.aligned_size = reads_on ? round_up(matrix.columns, device::line_bytes / size) : matrix.columns;
  map.box[0] = box.line_bytes / size;
  map.box[1] = box.lines;
  map.swizzle = box.line_bytes == 128  ? constant::map_swizzle_128
                : box.line_bytes == 64 ? constant::map_swizzle_64
                : box.line_bytes == 32 ? constant::map_swizzle_32
                                       : constant::map_swizzle_none;
  return map;
}

device::Geometry Launch::bound_geometry(const problem::Bindings& bindings, device::u32* counters) const {
  device::Geometry geometry = geometry_;
  if (offsets_) geometry.offsets.data = reinterpret_cast<const device::u8*>(offsets_->data(bindings));
  if (indices_) geometry.indices.data = reinterpret_cast<const device::u8*>(indices_->data(bindings));
  if (schedule_)
    geometry.longest_first =
        reinterpret_cast<device::RankedGroup*>(bindings[problem::Slot::workspace].data + *schedule_);
  if (counters_taken() > 0) geometry.bind(counters, takes_tickets_, bindings[problem::Slot::workspace].data + sums_);
  return geometry;
}

unsigned Launch::blocks(int resident_clusters) const {
  const int clusters = shape_.persistent ? std::clamp(resident_clusters, 1, clusters_) : clusters_;
  return std::min<unsigned>(clusters, geometry_.order.count) * shape_.cluster;
}

void Launch::run(const Launchable& kernel, Context& context, std::span<const problem::Bindings> calls,
                 Stream stream) const {
  const LoadedKernel loaded = kernel.loaded_in(context);
  device::u32* all_counters = totals_.counters > 0 ? context.counters_for(stream, totals_.counters) : nullptr;
  // Without tickets, clusters take their tiles in turn.
  if (all_counters == nullptr && totals_.needs_counters)
    fail<Error>("the GPU is out of memory for a kernel's counters. Free some.");
  auto* geometries = scratch<device::Geometry>(1 + beside_.size());
  auto* arguments = scratch<void*>(3 * (1 + beside_.size()));
  for (std::int64_t outer = 0; outer < element_count(outer_batch_); ++outer) {
    auto* tensors = scratch<device::Strided>(totals_.tensors);
    auto* maps = scratch<device::TensorMap>(totals_.maps);
    device::u32* counters = all_counters;
    device::u32 end = 0;
    for (std::size_t i = 0; i <= beside_.size(); ++i) {
      const Launch& own = i == 0 ? *this : beside_[i - 1];
      geometries[i] = own.bound_geometry(calls[own.call_], counters);
      geometries[i].blocks = {end, end + own.blocks(loaded.resident_clusters)};
      own.bind_tensors(calls[own.call_], outer, tensors);
      own.encode_maps(tensors, maps);
      std::ranges::copy(std::array<void*, 3>{&geometries[i], tensors, maps}, arguments + 3 * i);
      end = geometries[i].blocks.end;
      tensors += own.tensors_.size();
      maps += own.maps_.size();
      if (counters != nullptr) counters += own.counters_taken();
    }
    kernel.launch(loaded, end, arguments, stream);
  }
}

void Launch::bind_tensors(const problem::Bindings& bindings, std::int64_t outer, device::Strided* tensors) const {
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    const problem::Matrix& matrix = tensors_[i].matrix;
    const std::int64_t offset = offset_of(outer, outer_batch_, matrix.batch_strides) * size_of(matrix.dtype);
    tensors[i] = strides_[i];
    tensors[i].data = matrix.data(bindings) + offset;
    // A counter has no memory, so its place along the outer axes travels as a number.
    if (tensors_[i].access == Access::counter) tensors[i].number = offset / size_of(matrix.dtype);
    if (tensors_[i].access == Access::host_number) tensors[i].number = number_bits(bindings[matrix.slot], matrix);
    // The terms end where they did, however far the outer axes have moved the first.
    tensors[i].terms_end = matrix.terms_end - offset / size_of(matrix.dtype);
  }
}

void Launch::encode_maps(const device::Strided* tensors, device::TensorMap* maps) const {
  const Driver& api = driver();
  constexpr std::uint32_t every_element[] = {1, 1, 1, 1, 1};
  // Encoding is a large part of a launch's time, and weights and a caching allocator's blocks keep their addresses.
  auto* remembered = scratch<EncodedMap>(remembered_maps);
  for (std::size_t i = 0; i < maps_.size(); ++i) {
    const MapSpec& map = maps_[i];
    std::byte* start = static_cast<std::byte*>(tensors[map.tensor].data) + map.origin;
    const std::pair key(first_map_serial_ + i, std::bit_cast<std::uintptr_t>(start));
    EncodedMap& known = remembered[((key.first + key.second) * 0x9E3779B97F4A7C15 >> 32) % remembered_maps];
    if (known.key != key) {
      std::array sizes = std::to_array(map.sizes);
      if (key.second % device::line_bytes == 0) sizes[0] = map.aligned_size;
      // L2 promotion to 256 bytes gains nothing, and costs 10% where rows do not start on a cache line.
      check(api.cuTensorMapEncodeTiled(&maps[i], map.type, map.rank, start, sizes.data(), map.strides, map.box,
                                       every_element, 0, map.swizzle, constant::map_promote_128, 0),
            "describing a tensor to TMA");
      if (map.is_mended && api.version <= 13010)
        reinterpret_cast<std::uint64_t*>(&maps[i])[1] &= ~(std::uint64_t{1} << 21);
      known = {maps[i], key};
    }
    maps[i] = known.map;
  }
}

}  // namespace gemmsmith::cuda
