#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gemmsmith/export.hpp"
#include "gemmsmith/problem.hpp"

namespace gemmsmith {

/// How a problem is carried out.
struct Explanation {
  struct Step {
    /// What the step does and, for a copy, why it is needed.
    std::string purpose;
    /// The name that `Options::config` takes.
    std::string config;
    /// The kernel's name in profilers, and its generated source. Both are empty on the CPU.
    std::string kernel = {};
    std::string source = {};
    /// The compiler's report of registers and spills. It is empty where nothing could be compiled.
    std::string compiler_log = {};
  };
  /// "cpu", or a GPU architecture such as "sm_90".
  std::string arch;
  std::vector<Step> steps = {};
  std::size_t workspace_bytes = 0;
  /// The configs that the planner chooses among for this N, K, these types and this epilogue, at any M.
  std::vector<std::string> menu = {};
};

/// A few lines for people to read, without the sources.
GEMMSMITH_API std::string to_string(const Explanation& explanation);

/// Describes the plan for `problem` on its own device, or on a named `arch` ("sm_90", "cpu") whatever device
/// its tensors are on. A named architecture needs no GPU. Kernels are compiled, and cached, if NVRTC is there.
GEMMSMITH_API Explanation explain(const Problem& problem, std::string_view arch = {});

/// The steps for one problem, compiled and loaded. It is immutable, cheap to copy, and may run on any number of
/// threads and streams at once.
class GEMMSMITH_API Plan {
 public:
  explicit Plan(const Problem& problem);
  /// The plan for this call from a process-wide cache, which makes it if it is new.
  static Plan cached(const Epilogue& epilogue, const Arguments& arguments, const Options& options = {});

  /// Scratch memory that `run` needs on the problem's device. It is 0 for most problems.
  std::size_t workspace_bytes() const;

  /// Enqueues the steps on `stream`, without compiling, synchronising or allocating GPU memory. `arguments` must have
  /// the problem's types, shapes and strides, and be as well aligned. `workspace` may hold anything.
  void run(const Arguments& arguments, std::span<std::byte> workspace = {}, Stream stream = nullptr) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace gemmsmith
