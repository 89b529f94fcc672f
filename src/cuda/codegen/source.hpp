#pragma once

#include <span>
#include <string>

#include "cuda/plan/common/step.hpp"

namespace gemmsmith::cuda {

struct Header {
  const char* name;
  const char* text;
};

/// The files of src/cuda/device, as they were when the library was built, and then any of src/cuda/model.
std::span<const Header> device_headers(bool with_model = false);

struct KernelSource {
  std::string name;
  std::string text;
  bool is_modelled = false;
};

/// A kernel's whole source, apart from the headers. It holds no size and nothing that a user named.
KernelSource generate(const Step& step);
/// The source of a kernel that has no epilogue, and takes one struct of the type `parameters`.
KernelSource plain_source(const Skeleton& skeleton, std::string_view parameters, int threads);

/// What a source is made of. All but the header lie in the namespace `gemmsmith::device`.
struct KernelParts {
  std::string name, header, types, signature, body = {};
};
KernelParts generate_parts(const Step& step);
/// Among its types: a struct for each of the step's tensors, and `Epilogue`, which lists them and computes one
/// position.
std::string epilogue_source(const Step& step);

}  // namespace gemmsmith::cuda
