#pragma once

// Each single thing that the library can do, checked and ready for its back end. A recipe is a list of these.

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "cuda/plan/common/target.hpp"
#include "gemmsmith/experts.hpp"
#include "gemmsmith/plan.hpp"
#include "gemmsmith/quantize.hpp"
#include "problem/executable.hpp"
#include "problem/problem_list.hpp"
#include "problem/scatter.hpp"
#include "problem/tile_cast.hpp"
#include "problem/validated.hpp"

namespace gemmsmith::ops {

/// What a back end prepares at once.
struct Part {
  std::variant<problem::OffsetsCheck, problem::Product, problem::Quantization> what;
  Options options = {};
  /// For `explain`. It is empty for the call's own product.
  std::string_view purpose = {};
};

/// A kind of GPU, or nothing for the CPU.
using Hardware = std::optional<cuda::Target>;
Hardware hardware_of(Device device);
/// "cpu", an architecture such as "sm_90", or with no name that of `device`.
Hardware hardware_named(std::string_view arch, Device device);

/// What a problem runs, in order. Running, `explain`, `warm` and export all follow this list.
std::vector<Part> parts_of(const problem::Validated& problem, const Hardware& hardware);
/// Compiles and loads their kernels.
std::unique_ptr<problem::Executable> prepare(const std::vector<Part>& parts, Device device);

struct Job {
  struct Use {
    int slot;
    TensorView tensor;
    bool is_written = false;
  };
  std::vector<Use> tensors;
  /// In a list of problems. It is empty if there is nothing to compute.
  std::string line = {};
  /// A job has one of these two, or neither if there is nothing to compute.
  std::function<std::vector<Part>(const Hardware&)> parts = {};
  std::function<std::unique_ptr<problem::Executable>()> direct = {};

  /// Adds a tensor in the next slot, which stays unused if that is null.
  Job& use(const TensorView* tensor, bool is_written = false);
  /// Makes it this one part.
  Job& being(const Part& part, const problem::Entry& entry);
  /// Has it call `run` with the tensors at their addresses, by slot, and with `bytes` of workspace.
  using Run = std::function<void(const std::vector<TensorView>& tensors, std::byte* workspace, Stream stream)>;
  Job& calling(const Run& run, std::size_t bytes = 0);

  int slots = 0;
};

/// The products of jobs that a GPU runs in shared launches.
struct SideBySide {
  std::vector<problem::Product> products;
  Options options;
};
/// None unless there are several jobs, each is one dense product and no more, and all have the same options.
std::optional<SideBySide> side_by_side(std::span<const Job> jobs, const Hardware& hardware);
std::optional<Explanation> explain_side_by_side(std::span<const Job> jobs, const Hardware& hardware);
/// Jobs that do not depend on each other, as one. See `Executable::run_side_by_side`.
std::unique_ptr<problem::Executable> prepare(std::span<const Job> jobs, Device device);

/// The jobs that a call would have with other numbers of tokens, where they are no mere resizing of its own.
struct OtherJobs {
  /// It differs wherever they do.
  std::string key;
  std::function<std::vector<Job>()> make;
};
/// Starts to compile them in the background, once for each key.
void compile_ahead(const OtherJobs& others, Device device);

/// It is checked only as it is prepared.
Job multiplying(const Epilogue& epilogue, const Arguments& arguments, const Options& options,
                const std::optional<TensorView>& picks = {});
/// None if one stride does not walk the leading axes of each tensor. A `residual`, in the shape of `out`, is added.
/// Each token reads `y_rows` as if that started `token_stride` elements after the previous token's.
std::optional<Job> combining(const TensorView& y_rows, const TensorView& rows, const std::optional<TensorView>& weights,
                             const TensorView& out, const Options& options,
                             const std::optional<TensorView>& residual = {}, std::int64_t token_stride = 0);
Job scattering(const problem::Scatter& call);
Job putting(const problem::Put& call);
/// A bias is float32, and `sigmoid` comes with no softmax.
Job routing(const TensorView& logits, const Routing& out, const RouteOptions& options);
Job sorting(const TensorView& ids, const SortedSlots& out);
/// It only reads a global scale.
Job quantizing(const TensorView& x, const Quantized& out, Scaling scaling, const Options& options);
Job casting(const problem::TileCast& cast, const Options& options);
Job dequantizing(const Quantized& x, const TensorView& out);
/// A change in the order of 4-bit values, which are packed along `axis`: -1 or -2.
struct Reordering {
  int axis = -1;
  bool to_fragments = true;
};
/// Copies one tensor, bit for bit.
Job packing(const TensorView& source, const TensorView& target, std::optional<Reordering> reordering = {});
Job compressing(const TensorView& dense, const Sparse24& out, Pruning pruning);
Job importing(const TensorView& packed, const TensorView& meta, const Sparse24& out);
Job expanding(const Sparse24& sparse, const TensorView& out);

}  // namespace gemmsmith::ops
