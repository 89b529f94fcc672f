#pragma once

#include <span>
#include <string>

#include "cuda/plan/step.hpp"

namespace gemmsmith::cuda {

struct Header {
  const char* name;
  const char* text;
};

/// The files of src/cuda/device, as they were when the library was built.
std::span<const Header> device_headers();

struct KernelSource {
  std::string name;
  std::string text;
};

/// A kernel's whole source, apart from the headers. It holds no size and nothing that a user named.
KernelSource generate(const Step& step);

}  // namespace gemmsmith::cuda
