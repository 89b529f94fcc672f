#include "cpu/onednn.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <array>
#include <csignal>
#include <vector>

#include "core/fail.hpp"
#include "core/shared_library.hpp"
#include "cpu/onednn_matmul.hpp"
#include "cpu/packed_weights.hpp"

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
// Later instruction sets, AMX among them, include these bits.
constexpr int avx512_isa = 0x27;
constexpr int avx512_bf16_isa = 0xE7;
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

template <DType dtype>
void multiply_packed(const Factor& a, const void* b, std::int64_t columns, float* sums, bool add) {
  const InOneDnn guard;
  onednn_matmul(dtype, a, b, columns, sums, add);
}

void multiply_row(const void* a, const Factor& b, float* sums, bool add) {
  const InOneDnn guard;
  onednn_row_matmul(a, b, sums, add);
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

/// Whether `multiply` sets and then adds a product of small integers exactly, at sizes that leave every tail. It takes
/// A and B, which have `dtype`, no gaps and the same major.
template <class Candidate>
bool multiplies_exactly(DType dtype, std::int64_t m, bool column_major, const Candidate& multiply) {
  constexpr std::int64_t n = 83, k = 67;
  std::vector<float> values(k * n), typed(k * n), sums(m * n, 1);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i * i % 13) - 6;
  auto* data = reinterpret_cast<std::byte*>(typed.data());
  store({data, dtype, 1, k * n, 0, 1}, values.data(), 0);
  const auto matrix = [&](std::int64_t rows, std::int64_t columns) {
    return Block{data, dtype, rows, columns, column_major ? 1 : columns, column_major ? rows : 1};
  };
  const auto at = [&](const Block& x, std::int64_t i, std::int64_t j) {
    return values[i * x.row_stride + j * x.column_stride];
  };
  const Block a = matrix(m, k), b = matrix(k, n);
  for (const bool add : {false, true}) multiply(a, b, sums.data(), add);
  for (std::int64_t i = 0; i < m; ++i) {
    for (std::int64_t j = 0; j < n; ++j) {
      for (std::int64_t l = 0; l < k; ++l) sums[i * n + j] -= 2 * at(a, i, l) * at(b, l, j);
      if (sums[i * n + j] != 0) return false;
    }
  }
  return true;
}

/// A CPU may claim instructions that its system does not allow, so a product is tried before it is trusted.
template <class Candidate>
bool works(DType dtype, std::int64_t m, const Candidate& multiply) {
  try {
    return multiplies_exactly(dtype, m, false, multiply) && multiplies_exactly(dtype, m, true, multiply);
  } catch (const Error&) {
    return false;
  }
}

template <DType dtype>
MultiplyPacked checked_packed_product() {
  const auto multiply = [](const Block& a, const Block& b, float* sums, bool add) {
    Scratch scratch;
    if (const void* packed = pack_weights({b}, dtype, scratch))
      multiply_packed<dtype>(*in_place(a), packed, b.columns, sums, add);
  };
  return works(dtype, 35, multiply) ? multiply_packed<dtype> : nullptr;
}

MultiplyRow checked_row_product() {
  const auto multiply = [](const Block& a, const Block& b, float* sums, bool add) {
    multiply_row(a.data, *in_place(b), sums, add);
  };
  return works(DType::bfloat16, 1, multiply) ? multiply_row : nullptr;
}

NativeProducts native_products(const SharedLibrary& library) {
  int (*isa)() = nullptr;
  if (!library.find("dnnl_get_effective_cpu_isa", isa)) return {};
  const auto has = [&](int wanted) { return (isa() & wanted) == wanted; };
  if (!has(avx512_isa) || !load_onednn_matmul(library)) return {};
  return {.float32 = checked_packed_product<DType::float32>(),
          .bfloat16 = has(avx512_bf16_isa) ? checked_packed_product<DType::bfloat16>() : nullptr,
          .bfloat16_row = has(avx512_bf16_isa) ? checked_row_product() : nullptr};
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
  const NativeProducts native = native_products(library);
  return {.float32 = multiply_float32,
          .native = native,
          .detail = fmt::format("{}.{}.{} at {}{}", version.major, version.minor, version.patch, path,
                                native.bfloat16 != nullptr ? ", with native bfloat16" : "")};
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
