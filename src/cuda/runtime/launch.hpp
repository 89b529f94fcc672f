#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "cuda/plan/common/step.hpp"
#include "cuda/runtime/kernel.hpp"

namespace gemmsmith::cuda {

/// All of a step's parameters that do not depend on addresses.
class Launch {
 public:
  /// The arguments of cuTensorMapEncodeTiled.
  struct MapSpec {
    std::size_t tensor = 0;
    /// Where the map starts, in bytes from the tensor.
    std::int64_t origin = 0;
    int type = 0;
    std::uint32_t rank = 2;
    std::uint64_t sizes[5] = {1, 1, 1, 1, 1};
    std::uint64_t strides[4] = {};
    std::uint32_t box[5] = {1, 1, 1, 1, 1};
    int swizzle = 0;
    /// The first size, if the tensor starts on a cache line.
    std::uint64_t aligned_size = 1;
    /// Whether its tensor spans less than 128 KiB on a Blackwell. Drivers up to CUDA 13.1 set a bit in such a map with
    /// which TMA may fault, and CUTLASS and Triton clear it too.
    bool is_mended = false;
  };

  explicit Launch(const Step& step);

  /// `kernel` is the step's, and `context` the stream's. `calls` has the bindings of each `Step::call`. The caller
  /// makes the GPU current.
  void run(const Launchable& kernel, Context& context, std::span<const problem::Bindings> calls, Stream stream) const;

  /// How many to launch in a context that runs so many clusters at once.
  unsigned blocks(int resident_clusters) const;
  const std::vector<device::Strided>& strides() const { return strides_; }
  const std::vector<MapSpec>& maps() const { return maps_; }

 private:
  MapSpec describe_map(const problem::Product& product, std::size_t tensor, const Box& box) const;
  /// `counters` may be null unless it needs some.
  device::Geometry bound_geometry(const problem::Bindings& bindings, device::u32* counters) const;
  /// For one index of the batch axes that are left to the host.
  void bind_tensors(const problem::Bindings& bindings, std::int64_t outer, device::Strided* tensors) const;
  void encode_maps(const device::Strided* tensors, device::TensorMap* maps) const;
  int counters_taken() const { return std::max(counters_, takes_tickets_ ? device::fixed_counters : 0); }

  int call_;
  std::vector<Launch> beside_;
  /// Of the whole launch.
  struct Totals {
    std::size_t tensors = 0, maps = 0, counters = 0;
    bool needs_counters = false;
  };
  Totals totals_;
  LaunchShape shape_;
  int clusters_;
  bool takes_tickets_;
  int counters_;
  /// Where the parts of a split K meet in the workspace.
  std::int64_t sums_;
  device::Geometry geometry_;
  /// What the geometry's pointers point at.
  std::optional<problem::Matrix> offsets_;
  std::optional<problem::Matrix> indices_;
  std::optional<std::int64_t> schedule_;
  std::vector<KernelTensor> tensors_;
  std::vector<device::Strided> strides_;
  std::vector<MapSpec> maps_;
  /// No two different maps of the process have the same serial number.
  std::uint64_t first_map_serial_ = 0;
  /// The batch axes beyond the kernel's own.
  Dims outer_batch_;
};

}  // namespace gemmsmith::cuda
