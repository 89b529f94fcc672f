// XLA's FFI handlers, over the C ABI. _handlers.py compiles this against the installed jaxlib.

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gemmsmith/gemmsmith.h"
#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;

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

/// The leaves or the results of a call. _calls.py writes a few words for each: "none", "integer VALUE", "array TYPE",
/// "turned TYPE" for an array whose last two axes are exchanged, or "unread TYPE RANK SIZES...".
class Leaves {
 public:
  template <class NextBuffer>
  Leaves(const Place& place, std::string_view text, const NextBuffer& next_buffer) {
    std::istringstream words{std::string(text)};
    for (std::string kind, type; words >> kind;) {
      Leaf& leaf = leaves_.emplace_back();
      inputs.push_back(kind == "none" ? nullptr : &leaf.input);
      tensors.push_back(kind == "none" ? nullptr : &leaf.tensor);
      if (kind == "integer") {
        leaf.input.kind = GEMMSMITH_INPUT_INTEGER;
        words >> leaf.input.integer;
      } else if (kind != "none" && words >> type) {
        check(gemmsmith_dtype_named(type.c_str(), &leaf.tensor.dtype));
        if (std::size_t rank = 0; kind == "unread" && words >> rank) {
          while (leaf.shape.size() < rank) words >> leaf.shape.emplace_back();
        } else {
          const ffi::AnyBuffer buffer = next_buffer();
          leaf.shape.assign(buffer.dimensions().begin(), buffer.dimensions().end());
          leaf.tensor.data = buffer.untyped_data();
        }
        leaf.lay_out(place, kind == "turned");
      }
    }
  }

  std::vector<const gemmsmith_input*> inputs;
  std::vector<const gemmsmith_tensor*> tensors;

 private:
  struct Leaf {
    void lay_out(const Place& place, bool is_turned) {
      const std::size_t rank = shape.size();
      strides.assign(rank, 1);
      for (std::size_t axis = rank; axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
      if (is_turned) {
        std::swap(shape[rank - 1], shape[rank - 2]);
        std::swap(strides[rank - 1], strides[rank - 2]);
      }
      tensor.rank = static_cast<std::int32_t>(rank);
      tensor.shape = shape.data();
      tensor.strides = strides.data();
      tensor.device = place.device;
      tensor.device_index = place.index;
      input.tensor = &tensor;
    }

    std::vector<std::int64_t> shape;
    std::vector<std::int64_t> strides;
    gemmsmith_tensor tensor = sized<gemmsmith_tensor>();
    gemmsmith_input input = sized<gemmsmith_input>();
  };
  std::deque<Leaf> leaves_;
};

ffi::Error run(const Place& place, const ffi::RemainingArgs& arguments, const ffi::RemainingRets& results,
               const ffi::Dictionary& attributes) try {
  const auto text = [&](const char* name) { return std::string(value_of(attributes.get<std::string_view>(name))); };
  std::size_t read = 0, written = 0;
  const Leaves leaves(place, text("leaves"), [&] { return value_of(arguments.get<ffi::AnyBuffer>(read++)); });
  const Leaves outputs(place, text("results"), [&] { return *value_of(results.get<ffi::AnyBuffer>(written++)); });
  const std::string recipe = text("recipe"), forms = text("forms");
  auto call = sized<gemmsmith_work_arguments>();
  call.recipe = recipe.c_str();
  call.forms = forms.c_str();
  call.leaves = leaves.inputs.data();
  call.outputs = outputs.tensors.data();
  call.leaf_count = static_cast<std::int32_t>(leaves.inputs.size());
  call.output_count = static_cast<std::int32_t>(outputs.tensors.size());

  gemmsmith_work* made = nullptr;
  check(gemmsmith_work_create(&call, &made));
  const std::unique_ptr<gemmsmith_work, void (*)(gemmsmith_work*)> work(made, gemmsmith_work_destroy);
  std::size_t bytes = 0;
  if (place.scratch != nullptr) check(gemmsmith_work_workspace_bytes(made, &bytes));
  const std::optional<void*> workspace = bytes == 0 ? nullptr : place.scratch->Allocate(bytes);
  if (!workspace) return {ffi::ErrorCode::kResourceExhausted, "gemmsmith: no GPU memory for a workspace"};
  check(gemmsmith_work_run(made, *workspace, bytes, place.stream));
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
