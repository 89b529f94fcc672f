// XLA's FFI handlers, over the C ABI. _handlers.py compiles this against the installed jaxlib.

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gemmsmith/gemmsmith.h"
#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
using Integers = ffi::Span<const std::int64_t>;

/// Where a call runs. On the CPU the library finds its own workspace.
struct Place {
  std::int32_t device = GEMMSMITH_CPU;
  std::int32_t index = 0;
  void* stream = nullptr;
  ffi::ScratchAllocator* scratch = nullptr;
};

template <class Struct>
Struct sized() {
  Struct value{};
  value.size = sizeof(Struct);
  return value;
}

void check(gemmsmith_status status) {
  if (status == GEMMSMITH_OK) return;
  const bool is_ours = status == GEMMSMITH_FAILURE || status == GEMMSMITH_OUT_OF_MEMORY;
  throw ffi::Error(is_ours ? ffi::ErrorCode::kInternal : ffi::ErrorCode::kInvalidArgument, gemmsmith_last_error());
}

template <class Value>
Value value_of(ffi::ErrorOr<Value> found) {
  if (!found.has_value()) throw ffi::Error(found.error());
  return *found;
}

/// Handles are kept for the life of the process, as XLA keeps its executables.
template <class Handle, gemmsmith_status (*create)(const char*, Handle**)>
const Handle* handle_of(std::string_view text) {
  static std::mutex mutex;
  static auto& handles = *new std::map<std::string, Handle*, std::less<>>;
  const std::scoped_lock lock(mutex);
  if (const auto found = handles.find(text); found != handles.end()) return found->second;
  Handle* handle = nullptr;
  check(create(std::string(text).c_str(), &handle));
  return handles.emplace(text, handle).first->second;
}

/// A call's buffers. Its attributes give each a role, which is a letter, a type, and whether its last two axes are
/// exchanged. _calls.py has the letters.
class Call {
 public:
  Call(const Place& place, const ffi::RemainingArgs& arguments, const ffi::RemainingRets& results,
       const ffi::Dictionary& attributes)
      : place_(place), attributes_(attributes), config_(text("config")) {
    const std::string_view roles = text("roles");
    const Integers types = integers("types");
    const Integers turned = integers("turned");
    for (std::size_t i = 0; i < roles.size(); ++i) {
      const ffi::AnyBuffer buffer = i < arguments.size() ? value_of(arguments.get<ffi::AnyBuffer>(i))
                                                         : *value_of(results.get<ffi::AnyBuffer>(i - arguments.size()));
      add(roles[i], buffer, types[i], turned[i] != 0);
    }
    options_.precision = number("precision");
    options_.max_sms = number("max_sms");
    options_.batch_invariant = number("batch_invariant");
    options_.config = config_.empty() ? nullptr : config_.c_str();
  }

  void product() {
    std::deque<gemmsmith_input> inputs;
    std::vector<const gemmsmith_input*> input_pointers;
    std::vector<const gemmsmith_tensor*> outputs;
    for (const Tensor& each : tensors_) {
      if (each.role == 'y') outputs.push_back(&each.tensor);
      if (each.role != 'i' && each.role != 'e') continue;
      gemmsmith_input& input = inputs.emplace_back(sized<gemmsmith_input>());
      input.kind = each.role == 'e' ? GEMMSMITH_INPUT_PER_GROUP : GEMMSMITH_INPUT_TENSOR;
      input.tensor = &each.tensor;
      input_pointers.push_back(&input);
    }
    const gemmsmith_operand a = operand(0), b = operand(1);
    auto arguments = sized<gemmsmith_arguments>();
    arguments.a = &a;
    arguments.b = &b;
    arguments.inputs = input_pointers.data();
    arguments.outputs = outputs.data();
    arguments.input_count = static_cast<std::int32_t>(inputs.size());
    arguments.output_count = static_cast<std::int32_t>(outputs.size());
    arguments.offsets = find('o');
    arguments.k_offsets = find('k');
    arguments.gather = find('g');
    if (arguments.offsets != nullptr) options_.zero_unused_rows = (1U << outputs.size()) - 1;

    gemmsmith_plan* made = nullptr;
    const auto* epilogue = handle_of<gemmsmith_epilogue, gemmsmith_epilogue_create>(text("text"));
    check(gemmsmith_plan_create(epilogue, &arguments, &options_, &made));
    const std::unique_ptr<gemmsmith_plan, void (*)(gemmsmith_plan*)> plan(made, gemmsmith_plan_destroy);
    std::size_t bytes = 0;
    if (place_.scratch != nullptr) check(gemmsmith_plan_workspace_bytes(made, &bytes));
    check(gemmsmith_plan_run(made, &arguments, workspace(bytes), bytes, place_.stream));
  }

  void moe() {
    const gemmsmith_operand w_in = operand(0), w_out = operand(1);
    auto arguments = sized<gemmsmith_moe_arguments>();
    arguments.x = find('x');
    arguments.ids = find('g');
    arguments.weights = find('w');
    arguments.w_in = &w_in;
    arguments.w_out = &w_out;
    arguments.out = find('y');
    arguments.bias_in = find('i');
    arguments.bias_out = find('o');
    auto options = sized<gemmsmith_moe_options>();
    options.activation = handle_of<gemmsmith_activation, gemmsmith_activation_create>(text("text"));
    options.gate_layout = number("gate_layout");
    options.quantize_activations = number("format");
    options.products = &options_;
    std::size_t bytes = 0;
    if (place_.scratch != nullptr) check(gemmsmith_moe_workspace_bytes(&arguments, &options, &bytes));
    check(gemmsmith_moe(&arguments, &options, workspace(bytes), bytes, place_.stream));
  }

 private:
  struct Tensor {
    char role = 0;
    std::vector<std::int64_t> shape;
    std::vector<std::int64_t> strides;
    gemmsmith_tensor tensor = sized<gemmsmith_tensor>();
  };

  std::string_view text(const char* name) const { return value_of(attributes_.get<std::string_view>(name)); }
  std::int32_t number(const char* name) const { return value_of(attributes_.get<std::int32_t>(name)); }
  Integers integers(const char* name) const { return value_of(attributes_.get<Integers>(name)); }

  void add(char role, const ffi::AnyBuffer& buffer, std::int64_t type, bool is_turned) {
    Tensor& added = tensors_.emplace_back();
    added.role = role;
    added.shape.assign(buffer.dimensions().begin(), buffer.dimensions().end());
    const std::size_t rank = added.shape.size();
    added.strides.assign(rank, 1);
    for (std::size_t axis = rank; axis > 1; --axis)
      added.strides[axis - 2] = added.strides[axis - 1] * added.shape[axis - 1];
    if (is_turned) {
      std::swap(added.shape[rank - 1], added.shape[rank - 2]);
      std::swap(added.strides[rank - 1], added.strides[rank - 2]);
    }
    added.tensor.data = buffer.untyped_data();
    added.tensor.dtype = static_cast<std::int32_t>(type);
    added.tensor.rank = static_cast<std::int32_t>(rank);
    added.tensor.shape = added.shape.data();
    added.tensor.strides = added.strides.data();
    added.tensor.device = place_.device;
    added.tensor.device_index = place_.index;
  }

  const gemmsmith_tensor* find(char role) const {
    for (const Tensor& each : tensors_) {
      if (each.role == role) return &each.tensor;
    }
    return nullptr;
  }

  gemmsmith_operand operand(std::size_t which) const {
    const std::string_view roles = which == 0 ? "asz" : "bSZ";
    auto result = sized<gemmsmith_operand>();
    result.values = find(roles[0]);
    result.scales = find(roles[1]);
    result.zero_point = find(roles[2]);
    result.block_rows = integers("blocks")[2 * which];
    result.block_columns = integers("blocks")[2 * which + 1];
    return result;
  }

  void* workspace(std::size_t bytes) const {
    if (bytes == 0) return nullptr;
    const std::optional<void*> memory = place_.scratch->Allocate(bytes);
    if (!memory) throw ffi::Error(ffi::ErrorCode::kResourceExhausted, "gemmsmith: no GPU memory for a workspace");
    return *memory;
  }

  Place place_;
  const ffi::Dictionary& attributes_;
  std::string config_;
  gemmsmith_options options_ = sized<gemmsmith_options>();
  std::deque<Tensor> tensors_;
};

ffi::Error run(const Place& place, const ffi::RemainingArgs& arguments, const ffi::RemainingRets& results,
               const ffi::Dictionary& attributes) try {
  Call call(place, arguments, results, attributes);
  attributes.contains("gate_layout") ? call.moe() : call.product();
  return ffi::Error::Success();
} catch (const ffi::Error& error) {
  return error;
} catch (const std::exception& error) {
  return ffi::Error::Internal(error.what());
}

ffi::Error on_cpu(ffi::RemainingArgs arguments, ffi::RemainingRets results, ffi::Dictionary attributes) {
  return run({}, arguments, results, attributes);
}

ffi::Error on_gpu(void* stream, std::int32_t index, ffi::ScratchAllocator scratch, ffi::RemainingArgs arguments,
                  ffi::RemainingRets results, ffi::Dictionary attributes) {
  return run({GEMMSMITH_CUDA, index, stream, &scratch}, arguments, results, attributes);
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(gemmsmith_xla_cpu, on_cpu, ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(gemmsmith_xla_cuda, on_gpu,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .Ctx<ffi::ScratchAllocator>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs());
