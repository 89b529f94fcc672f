#pragma once

#include <memory>

#include "cuda/codegen/source.hpp"
#include "problem/executable.hpp"
#include "problem/tile_cast.hpp"

namespace gemmsmith::cuda {

/// All that the `cast` kernel is compiled for.
struct CastKernel {
  static CastKernel of(const problem::TileCast& cast);
  KernelSource source() const;

  DType from, to;
  device::CastScaling scaling;
  /// A bit for each.
  int ways;
  bool in_vectors, has_fingerprints, rounds = false;
};

std::unique_ptr<problem::Executable> prepare(const problem::TileCast& cast, const Options& options);

}  // namespace gemmsmith::cuda
