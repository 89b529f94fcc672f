#pragma once

#include <cstdint>
#include <map>
#include <span>

#include "core/mutex.hpp"
#include "cuda/runtime/driver.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith::cuda {

/// What the library keeps in one CUDA context. A GPU may have several, with different numbers of SMs, so loaded kernels
/// and their occupancy belong to a context too. It is never destroyed, and a later context never gets the same one.
class Context {
 public:
  /// The context in which work on `stream` runs. For a default stream that is the current one.
  static Context& of(Stream stream);
  static Context& current();

  explicit Context(Handle handle) : handle_(handle) {}
  Handle handle() const { return handle_; }

  /// `count` counters of zero for a launch on `stream`, which its kernel leaves at zero. Null if there is no memory.
  ///
  /// Launches that may run at the same time never share them. Each stream has its own. So has each launch that is
  /// captured, since its graph may be replayed on any stream.
  std::uint32_t* counters_for(Stream stream, std::size_t count);

 private:
  static Context& with_handle(Handle handle);
  std::span<std::uint32_t> take_counters(std::size_t count);

  Handle handle_;
  Mutex mutex_;
  std::span<std::uint32_t> unused_counters_;
  /// By the stream's id, which unlike its handle is never used again.
  std::map<unsigned long long, std::span<std::uint32_t>> counters_;
};

/// Makes a context current on this thread for a while.
class CurrentContext {
 public:
  explicit CurrentContext(const Context& context) {
    check(driver().cuCtxPushCurrent_v2(context.handle()), "making its context current");
  }
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext() {
    Handle popped = nullptr;
    try_driver().cuCtxPopCurrent_v2(&popped);
  }
};

/// Whether work on `stream` goes into a CUDA graph, or would break a capture.
bool is_capturing(Stream stream);

}  // namespace gemmsmith::cuda
