#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gemmsmith/export.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith {

GEMMSMITH_API std::string_view version();

/// The first GPU that the library has kernels for, or else the CPU.
GEMMSMITH_API Device default_device();

/// Waits for all work on `device`, and reports any fault of it.
GEMMSMITH_API void synchronize(Device device);

/// The median time of one `call`, in seconds. `call` gets a running count, to rotate its inputs by, and the stream to
/// work on. On a GPU at least `min_calls` of them are captured in a CUDA graph, whose replays are timed.
GEMMSMITH_API double measure(Device device, const std::function<void(int, Stream)>& call, int min_calls = 1);

/// The threads of the CPU back end. The default is GEMMSMITH_NUM_THREADS, or else the CPUs that this process may use.
GEMMSMITH_API int get_num_threads();
GEMMSMITH_API void set_num_threads(int count);

/// Lets this thread's long calls on the CPU be interrupted. While it exists, such a call runs `check` on this thread
/// about every 50 ms. If `check` throws, the call starts no more work, and passes the exception on with its outputs
/// partly written. `check` may itself call the library.
class GEMMSMITH_API InterruptCheck {
 public:
  explicit InterruptCheck(void (*check)());
  ~InterruptCheck();
  InterruptCheck(const InterruptCheck&) = delete;
  InterruptCheck& operator=(const InterruptCheck&) = delete;

 private:
  void (*outer_)();
};

/// Adds a folder in which to look for NVRTC and oneDNN. It counts only before they are first used.
GEMMSMITH_API void add_library_path(const std::filesystem::path& folder);

/// Ends the threads that compile kernels ahead of need, for good. They must end before the process does, which the
/// library sees to unless the process exits from a thread other than the main one, or the main thread neither loaded
/// nor called it.
GEMMSMITH_API void stop_compiling_ahead();

/// One thing that the library looks for on this machine.
struct Finding {
  std::string subject;
  bool found = false;
  /// What was found and where, or why nothing was.
  std::string detail;
  /// How to get it, if it is missing.
  std::string remedy = {};
};

/// Looks for the CPU libraries, the driver, each GPU, NVRTC and the kernel cache.
GEMMSMITH_API std::vector<Finding> diagnose();

/// For the front ends that come with the library. What is in here may change in any release.
namespace detail {

/// For tests: does as GEMMSMITH_EMULATE would have, or stops that for "". No other thread may be in the library.
GEMMSMITH_API void emulate(std::string_view architecture);

/// Kernels of a GPU that are no default until `gemmsmith verify` has proven them. `config` forces them.
struct UnprovenForm {
  std::string name, config;
  bool is_on = false;
};
GEMMSMITH_API std::vector<UnprovenForm> unproven_forms(int gpu);
/// Makes those forms, and no others, defaults in processes that start later. Returns the file that says so.
GEMMSMITH_API std::filesystem::path record_verified(int gpu, const std::vector<std::string>& forms);

/// The folder that holds the kernels' cache and the tuning records, if there is one.
GEMMSMITH_API std::optional<std::filesystem::path> cache_folder();
/// The content of a file below that folder, unless it is missing or a stranger could have written it.
GEMMSMITH_API std::optional<std::string> read_cached_code(const std::filesystem::path& file);
/// Writes such a file whole, if it can be written and would be read.
GEMMSMITH_API void cache_code(const std::filesystem::path& file, std::string_view bytes);

}  // namespace detail

}  // namespace gemmsmith
