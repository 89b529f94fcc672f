#include "cpu/onednn.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <array>
#include <csignal>
#include <vector>

#include "core/fail.hpp"
#include "core/number_formats.hpp"
#include "core/shared_library.hpp"
#include "cpu/onednn_matmul.hpp"

namespace gemmsmith::cpu {
namespace {

// These declarations hold for oneDNN 2 and 3.
struct Version {
  int major, minor, patch;
  const char* hash;
  unsigned cpu_runtime;
};
constexpr unsigned sequential_runtime = 1;
constexpr unsigned openmp_runtime = 2;
constexpr int avx512_bf16_isa = 0xE7;  // Later instruction sets, AMX among them, include these bits.
using Gemm = int(char transpose_a, char transpose_b, std::int64_t m, std::int64_t n, std::int64_t k, float alpha,
                 const void* a, std::int64_t a_stride, const void* b, std::int64_t b_stride, float beta, float* c,
                 std::int64_t c_stride);

struct OpenMp {
  int (*get_threads)() = nullptr;
  void (*set_threads)(int) = nullptr;
};

struct Functions {
  Gemm* float32 = nullptr;
  /// The runtime that oneDNN was linked with, and the process's global one, which the loader prefers if there is one.
  std::array<OpenMp, 2> openmp = {};
};
Functions functions;

/// Keeps oneDNN on the calling thread. Its own threads would make the bits depend on their number, and libgomp's hang
/// after a fork. OpenMP's count belongs to the thread, so putting it back leaves PyTorch's setting as it was.
class SingleThreaded {
 public:
  explicit SingleThreaded(const OpenMp& runtime) : runtime_(runtime) {
    if (runtime_.get_threads != nullptr && runtime_.set_threads != nullptr) previous_ = runtime_.get_threads();
    if (previous_ != 1) runtime_.set_threads(1);
  }
  ~SingleThreaded() {
    if (previous_ != 1) runtime_.set_threads(previous_);
  }
  SingleThreaded(const SingleThreaded&) = delete;
  SingleThreaded& operator=(const SingleThreaded&) = delete;

 private:
  OpenMp runtime_;
  int previous_ = 1;
};

/// Holds back this thread's signals. Some of oneDNN's kernels point the stack at a heap buffer while they run, so a
/// handler's frame would overwrite whatever lies below that buffer.
class SignalsDeferred {
 public:
  SignalsDeferred() {
    sigset_t deferred;
    sigfillset(&deferred);
    // A fault cannot wait, and would end the process without its handler.
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&deferred, fault);
    pthread_sigmask(SIG_BLOCK, &deferred, &previous_);
  }
  ~SignalsDeferred() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }
  SignalsDeferred(const SignalsDeferred&) = delete;
  SignalsDeferred& operator=(const SignalsDeferred&) = delete;

 private:
  sigset_t previous_{};
};

/// Every product of oneDNN's runs while one of these exists.
struct InOneDnn {
  SingleThreaded linked{functions.openmp[0]};
  SingleThreaded global{functions.openmp[1]};
  SignalsDeferred signals;
};

void multiply_bfloat16(const Factor& a, const Factor& b, const Sums& sums, bool add) {
  const InOneDnn guard;
  onednn_matmul(DType::bfloat16, a, b, sums, add);
}

void multiply_float32(const Factor& a, const Factor& b, const Sums& sums, bool add) {
  const InOneDnn guard;
  const int status =
      functions.float32(a.column_major ? 'T' : 'N', b.column_major ? 'T' : 'N', a.rows, b.columns, a.columns, 1, a.data,
                        a.stride, b.data, b.stride, add ? 1 : 0, sums.data, sums.stride);
  if (status != 0) {
    fail<Error>("oneDNN failed with status {} on a {}x{}x{} block. Pass config=\"cpu-eigen\" to do without it.", status,
                a.rows, b.columns, a.columns);
  }
}

/// Whether `candidate` sets and then adds a product of small integers exactly, at sizes that leave every tail.
bool multiplies_bfloat16(Multiply candidate, bool a_column_major, bool b_column_major) {
  constexpr std::int64_t m = 35, n = 51, k = 67, stride = 69;
  std::vector<std::uint16_t> values(stride * stride);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = to_bfloat16(static_cast<float>(i * i % 13) - 6);
  const auto at = [&](bool column_major, std::int64_t row, std::int64_t column) {
    return from_bfloat16(values[column_major ? column * stride + row : row * stride + column]);
  };
  std::vector<float> sums(m * stride, 1);
  for (const bool add : {false, true}) {
    candidate({values.data(), m, k, stride, a_column_major}, {values.data(), k, n, stride, b_column_major},
              {sums.data(), stride}, add);
  }
  for (std::int64_t i = 0; i < m; ++i) {
    for (std::int64_t j = 0; j < n; ++j) {
      for (std::int64_t l = 0; l < k; ++l)
        sums[i * stride + j] -= 2 * at(a_column_major, i, l) * at(b_column_major, l, j);
      if (sums[i * stride + j] != 0) return false;
    }
  }
  return true;
}

/// A CPU may claim instructions that its system does not allow, so the product is tried before it is trusted.
Multiply native_bfloat16(const SharedLibrary& library) {
  int (*isa)() = nullptr;
  if (!library.find("dnnl_get_effective_cpu_isa", isa) || (isa() & avx512_bf16_isa) != avx512_bf16_isa) return nullptr;
  if (!load_onednn_matmul(library)) return nullptr;
  const Multiply candidate = multiply_bfloat16;
  try {
    for (int majors = 0; majors < 4; ++majors) {
      if (!multiplies_bfloat16(candidate, (majors & 1) != 0, (majors & 2) != 0)) return nullptr;
    }
  } catch (const Error&) {
    return nullptr;
  }
  return candidate;
}

OneDnn adopt(const SharedLibrary& library) {
  const std::string path = library.path().string();
  const Version* (*get_version)() = nullptr;
  if (!library.find("dnnl_version", get_version) || !library.find("dnnl_sgemm", functions.float32)) {
    return {.detail = path + " has no dnnl_sgemm"};
  }
  const Version& version = *get_version();
  auto& [linked, global] = functions.openmp;
  library.find("omp_get_max_threads", linked.get_threads);
  library.find("omp_set_num_threads", linked.set_threads);
  global.get_threads = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_max_threads"));
  global.set_threads = reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "omp_set_num_threads"));
  if (version.cpu_runtime != sequential_runtime && version.cpu_runtime != openmp_runtime) {
    return {.detail = path + " is neither an OpenMP nor a sequential build, so it cannot be kept to one thread"};
  }
  const Multiply bfloat16 = native_bfloat16(library);
  return {.float32 = multiply_float32,
          .bfloat16 = bfloat16,
          .detail = fmt::format("{}.{}.{} at {}{}", version.major, version.minor, version.patch, path,
                                bfloat16 != nullptr ? ", with native bfloat16" : "")};
}

OneDnn search() {
  std::vector<std::filesystem::path> folders = library_folders();
  folders.emplace_back();  // A bare name goes through the loader's search.
  OneDnn found{.detail = "no libdnnl.so.3 or libdnnl.so.2 in the library folders or on the loader's path"};
  for (const std::filesystem::path& folder : folders) {
    for (const char* name : {"libdnnl.so.3", "libdnnl.so.2"}) {
      std::string error;
      std::error_code ignored;
      if (const auto library = SharedLibrary::open(folder / name, &error)) {
        found = adopt(*library);
        if (found.float32 != nullptr) return found;
      } else if (!folder.empty() && std::filesystem::exists(folder / name, ignored)) {
        found.detail = error;
      }
    }
  }
  return found;
}

}  // namespace

const OneDnn& onednn() {
  static const OneDnn library = search();
  return library;
}

}  // namespace gemmsmith::cpu
