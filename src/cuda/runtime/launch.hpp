#pragma once

#include <vector>

#include "cuda/plan/step.hpp"
#include "cuda/runtime/kernel.hpp"

namespace gemmsmith::cuda {

/// A step with its loaded kernel, and all of the kernel's parameters that do not depend on addresses.
class Launch {
 public:
  Launch(const Step& step, LoadedKernel kernel);

  /// The caller makes the GPU current.
  void run(const problem::Bindings& bindings, Stream stream) const;

 private:
  /// The arguments of cuTensorMapEncodeTiled.
  struct MapSpec {
    std::size_t tensor = 0;
    int type = 0;
    std::uint32_t rank = 2;
    std::uint64_t sizes[5] = {1, 1, 1, 1, 1};
    std::uint64_t strides[4] = {};
    std::uint32_t box[5] = {1, 1, 1, 1, 1};
    int swizzle = 0;
  };

  static MapSpec describe_map(const problem::Matrix& matrix, const Box& box, const Dims& batch);
  void launch(device::Strided* tensors, Stream stream) const;

  Handle kernel_;
  LaunchShape shape_;
  unsigned blocks_;
  device::Geometry geometry_;
  std::vector<KernelTensor> tensors_;
  std::vector<device::Strided> strides_;
  std::vector<MapSpec> maps_;
  /// The batch axes beyond the kernel's own.
  Dims outer_batch_;
};

}  // namespace gemmsmith::cuda
