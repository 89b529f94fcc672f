#include "cuda/tile_cast.hpp"

#include <bit>

#include "cuda/runtime/gpu.hpp"
#include "cuda/runtime/kernel.hpp"

namespace gemmsmith::cuda {
namespace {

class Caster final : public problem::Executable {
 public:
  Caster(const problem::TileCast& cast, const Target& target)
      : parameters_(cast.parameters()),
        blocks_(std::min<std::int64_t>(cast.tiles(), target.limited ? target.sms : INT32_MAX)),
        kernel_(CastKernel::of(cast).source(), {device::cast_threads}, cast.source().device.index) {}

  void run(const problem::Bindings& bindings, Stream stream) const override {
    device::CastParameters parameters = parameters_;
    for (int role = 0; role < device::CastRole::count; ++role)
      parameters.tensors[role].data = reinterpret_cast<device::u8*>(bindings[role].data);
    kernel_.run(blocks_, &parameters, stream);
  }

 private:
  device::CastParameters parameters_;
  std::int64_t blocks_;
  Launchable kernel_;
};

}  // namespace

CastKernel CastKernel::of(const problem::TileCast& cast) {
  const TensorView& x = cast.source();
  const auto is_aligned = [&](int axis) { return x.shape[axis] == 1 || x.strides[axis] * size_of(x.dtype) % 16 == 0; };
  const bool in_vectors = std::bit_cast<std::uintptr_t>(x.data) % 16 == 0 && x.strides[2] == 1 && x.shape[2] % 8 == 0 &&
                          is_aligned(0) && is_aligned(1);
  return {x.dtype,      cast.dtype(),
          cast.scaling, (cast.has_way(0) ? 1 : 0) | (cast.has_way(1) ? 2 : 0),
          in_vectors,   cast.tensors[device::CastRole::fingerprints].has_value(),
          cast.rounds};
}

KernelSource CastKernel::source() const {
  const std::string_view name = std::array{"of_lines", "of_tiles", "given", "measure"}[static_cast<int>(scaling)];
  const bool measures = scaling == device::CastScaling::measure;
  Skeleton skeleton{"cast"};
  skeleton.variant = fmt::format("_{}{}_{}_{}", to_string(from), measures ? "" : fmt::format("_to_{}", to_string(to)),
                                 name, std::array{"rows", "columns", "both"}[ways - 1]);
  skeleton.define_type("Source", to_string(from));
  skeleton.define_type("Values", to_string(to));
  skeleton.members += fmt::format("  static constexpr CastScaling scaling = CastScaling::{};\n", name);
  skeleton.define("ways", ways).define("in_vectors", in_vectors).define("has_fingerprints", has_fingerprints);
  skeleton.define("rounds", rounds);
  // As many as have registers for their elements, so that some load while others compute.
  skeleton.blocks_per_sm = size_of(from) != 2 || !in_vectors ? 2 : measures ? 4 : 3;
  return plain_source(skeleton, "CastParameters", device::cast_threads);
}

std::unique_ptr<problem::Executable> prepare(const problem::TileCast& cast, const Options& options) {
  return std::make_unique<Caster>(cast, supported_target(cast.source().device.index).limited_to(options.max_sms));
}

}  // namespace gemmsmith::cuda
