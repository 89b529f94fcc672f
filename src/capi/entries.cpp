// The functions of the C ABI, where exceptions become statuses.

#include <cstdio>
#include <new>

#include "capi/structs.hpp"
#include "core/arithmetic.hpp"
#include "core/in_call.hpp"
#include "ops/scratch.hpp"
#include "problem/tensor_checks.hpp"

namespace gemmsmith::capi {
namespace {

/// Of a fixed size, so that reporting a failure cannot fail.
thread_local char last_error[4096];

gemmsmith_status report(gemmsmith_status status, const char* message) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

/// Runs `action` with the place of the call `name`.
template <class Action>
gemmsmith_status guarded(const char* name, const Action& action) noexcept {
  try {
    action(Place{name});
    return GEMMSMITH_OK;
  } catch (const UnknownField& error) {
    return report(GEMMSMITH_UNKNOWN_FIELD, error.what());
  } catch (const InvalidType& error) {
    return report(GEMMSMITH_INVALID_TYPE, error.what());
  } catch (const InvalidArgument& error) {
    return report(GEMMSMITH_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return report(GEMMSMITH_OUT_OF_MEMORY, "The host's memory ran out. Free some, or split the call.");
  } catch (const std::exception& error) {
    return report(GEMMSMITH_FAILURE, error.what());
  } catch (...) {
    return report(GEMMSMITH_FAILURE, "An exception of an unknown type was thrown.");
  }
}

/// Where a new handle goes, which holds null until it is made.
template <class Handle>
Handle*& cleared(Handle** handle, const Place& place) {
  return require(handle, place) = nullptr;
}

}  // namespace
}  // namespace gemmsmith::capi

using namespace gemmsmith;
using namespace gemmsmith::capi;

const char* gemmsmith_last_error() { return last_error; }

const char* gemmsmith_version() { return GEMMSMITH_VERSION; }

gemmsmith_status gemmsmith_sparse24_layout(int32_t dtype, int32_t rank, const int64_t* shape, gemmsmith_layout* values,
                                           gemmsmith_layout* positions) {
  return guarded(__func__, [&](const Place& call) {
    const Sparse24Layout layout = sparse24_layout(to_shape(rank, shape, call), to_dtype(dtype, call.field("dtype")));
    known_bytes(positions, call.field("positions"));  // So that a refusal writes neither.
    write(to_layout(layout.values), values, call.field("values"));
    write(to_layout(layout.positions), positions, call.field("positions"));
  });
}

gemmsmith_status gemmsmith_sparse24(const gemmsmith_tensor* dense, const gemmsmith_operand* out, int32_t pruning,
                                    void* stream) {
  return guarded(__func__, [&](const Place& call) {
    const TensorView source = to_tensor(dense, call.field("dense"));
    const Operand stored = to_operand(out, call.field("out"));
    if (stored.sparse() == nullptr || stored.continuation() != nullptr) {
      call.field("out").refuse("must have 'positions' and no 'concat'. Lay it out as gemmsmith_sparse24_layout says.");
    }
    sparse24(source, *stored.sparse(), to_pruning(pruning, call.field("pruning")), stream);
  });
}

gemmsmith_status gemmsmith_quantize(const gemmsmith_tensor* x, const gemmsmith_operand* out, int32_t scaling,
                                    void* stream) {
  return guarded(__func__, [&](const Place& call) {
    const TensorView source = to_tensor(x, call.field("x"));
    quantize(source, to_quantized(out, call.field("out")), to_scaling(scaling, call.field("scaling")), stream);
  });
}

gemmsmith_status gemmsmith_dequantize(const gemmsmith_operand* x, const gemmsmith_tensor* out, void* stream) {
  return guarded(__func__, [&](const Place& call) {
    const Quantized source = to_quantized(x, call.field("x"));
    dequantize(source, to_tensor(out, call.field("out")), stream);
  });
}

gemmsmith_status gemmsmith_packed_layout(const gemmsmith_operand* b, int32_t part, gemmsmith_layout* layout) {
  return guarded(__func__, [&](const Place& call) {
    const Operand weight = to_single(b, call.field("b"));
    const PackedLayout all =
        weight.quantized() != nullptr ? packed_layout(*weight.quantized()) : packed_layout(weight.values());
    const std::optional<PackedTensor> chosen = part == 0   ? all.values
                                               : part == 1 ? all.scales
                                               : part == 2 ? all.zero_point
                                               : part == 3 ? all.global_scale
                                                           : std::nullopt;
    if (!chosen) call.field("part").refuse("is {}, but 'b' has no such part. Use a GEMMSMITH_PART_ constant.", part);
    write(to_layout(*chosen), layout, call.field("layout"));
  });
}

gemmsmith_status gemmsmith_pack(const gemmsmith_operand* b, const gemmsmith_operand* out, void* stream) {
  return guarded(__func__, [&](const Place& call) {
    const Operand source = to_single(b, call.field("b"));
    if (source.quantized() != nullptr) return pack(*source.quantized(), to_quantized(out, call.field("out")), stream);
    pack(source.values(), to_single(out, call.field("out")).values(), stream);
  });
}

gemmsmith_status gemmsmith_epilogue_create(const char* text, gemmsmith_epilogue** epilogue) {
  return guarded(__func__, [&](const Place& call) {
    gemmsmith_epilogue*& handle = cleared(epilogue, call.field("epilogue"));
    gemmsmith_epilogue made{Epilogue::parse(&require(text, call.field("text")))};
    for (const std::string& name : made.epilogue.inputs()) made.input_names.push_back(name.c_str());
    handle = new gemmsmith_epilogue(std::move(made));
  });
}

void gemmsmith_epilogue_destroy(gemmsmith_epilogue* epilogue) { delete epilogue; }

gemmsmith_status gemmsmith_epilogue_describe(const gemmsmith_epilogue* epilogue, gemmsmith_epilogue_info* info) {
  return guarded(__func__, [&](const Place& call) {
    const auto& [parsed, names] = require(epilogue, call.field("epilogue"));
    write({0, parsed.text().c_str(), names.data(), static_cast<int32_t>(names.size()), parsed.output_count()}, info,
          call.field("info"));
  });
}

gemmsmith_status gemmsmith_infer_output(const gemmsmith_epilogue* epilogue, const gemmsmith_arguments* arguments,
                                        int32_t index, gemmsmith_layout* layout) {
  return guarded(__func__, [&](const Place& call) {
    const Epilogue& parsed = require(epilogue, call.field("epilogue")).epilogue;
    if (index < 0 || index >= parsed.output_count()) {
      call.field("index").refuse("is {}, but the epilogue's outputs are from 0 to {}.", index,
                                 parsed.output_count() - 1);
    }
    const auto [shape, dtype, strides] =
        infer_outputs(parsed, to_arguments(arguments, call.field("arguments"), /*with_outputs=*/false))[index];
    const TensorView row_major(nullptr, dtype, shape);
    problem::check_tensor(call.name, "the output", row_major, {});
    const auto bytes = static_cast<size_t>(element_count(shape) * size_of(dtype));
    write(to_layout({dtype, shape, strides.empty() ? row_major.strides : strides, bytes}), layout,
          call.field("layout"));
  });
}

gemmsmith_status gemmsmith_plan_create(const gemmsmith_epilogue* epilogue, const gemmsmith_arguments* arguments,
                                       const gemmsmith_options* options, gemmsmith_plan** plan) {
  return guarded(__func__, [&](const Place& call) {
    gemmsmith_plan*& handle = cleared(plan, call.field("plan"));
    const Epilogue& parsed = require(epilogue, call.field("epilogue")).epilogue;
    const Arguments tensors = to_arguments(arguments, call.field("arguments"));
    handle = new gemmsmith_plan{Plan::cached(parsed, tensors, to_options(options, call.field("options")))};
  });
}

void gemmsmith_plan_destroy(gemmsmith_plan* plan) { delete plan; }

gemmsmith_status gemmsmith_plan_workspace_bytes(const gemmsmith_plan* plan, size_t* bytes) {
  return guarded(__func__, [&](const Place& call) {
    require(bytes, call.field("bytes")) = require(plan, call.field("plan")).plan.workspace_bytes();
  });
}

gemmsmith_status gemmsmith_plan_run(const gemmsmith_plan* plan, const gemmsmith_arguments* arguments, void* workspace,
                                    size_t workspace_bytes, void* stream) {
  return guarded(__func__, [&](const Place& call) {
    const Plan& steps = require(plan, call.field("plan")).plan;
    const Arguments tensors = to_arguments(arguments, call.field("arguments"));
    const auto run = [&](std::span<std::byte> memory) { steps.run(tensors, memory, stream); };
    if (const auto memory = to_workspace(workspace, workspace_bytes, call)) return run(*memory);
    ops::with_scratch(tensors.a.values().device, steps.workspace_bytes(), stream, run);
  });
}

gemmsmith_status gemmsmith_route(const gemmsmith_tensor* logits, const gemmsmith_tensor* ids,
                                 const gemmsmith_tensor* weights, const gemmsmith_route_options* options,
                                 void* stream) {
  return guarded(__func__, [&](const Place& call) {
    const TensorView scores = to_tensor(logits, call.field("logits"));
    const Routing out{to_tensor(ids, call.field("ids")), to_tensor(weights, call.field("weights"))};
    route(scores, out, to_route_options(options, call.field("options")), stream);
  });
}

gemmsmith_status gemmsmith_combine(const gemmsmith_tensor* y_rows, const gemmsmith_tensor* rows,
                                   const gemmsmith_tensor* weights, const gemmsmith_tensor* out, void* stream) {
  return guarded(__func__, [&](const Place& call) {
    const TensorView terms = to_tensor(y_rows, call.field("y_rows")), indices = to_tensor(rows, call.field("rows"));
    const std::optional<TensorView> factors = to_optional_tensor(weights, call.field("weights"));
    combine(terms, indices, factors, to_tensor(out, call.field("out")), {}, stream);
  });
}

gemmsmith_status gemmsmith_activation_create(const char* text, gemmsmith_activation** activation) {
  return guarded(__func__, [&](const Place& call) {
    gemmsmith_activation*& handle = cleared(activation, call.field("activation"));
    const std::string_view formula = &require(text, call.field("text"));
    handle = new gemmsmith_activation{in_call(call.name, [&] { return Activation::parse(formula); })};
  });
}

void gemmsmith_activation_destroy(gemmsmith_activation* activation) { delete activation; }

gemmsmith_status gemmsmith_moe_workspace_bytes(const gemmsmith_moe_arguments* arguments,
                                               const gemmsmith_moe_options* options, size_t* bytes) {
  return guarded(__func__, [&](const Place& call) {
    size_t& result = require(bytes, call.field("bytes"));
    const MoeCall layer = to_moe_call(arguments, options, call);
    result = moe_workspace_bytes(layer.arguments, layer.options);
  });
}

gemmsmith_status gemmsmith_moe(const gemmsmith_moe_arguments* arguments, const gemmsmith_moe_options* options,
                               void* workspace, size_t workspace_bytes, void* stream) {
  return guarded(__func__, [&](const Place& call) {
    const MoeCall layer = to_moe_call(arguments, options, call);
    if (const auto memory = to_workspace(workspace, workspace_bytes, call)) {
      return moe(layer.arguments, layer.options, *memory, stream);
    }
    moe(layer.arguments, layer.options, stream);
  });
}

gemmsmith_status gemmsmith_dtype_named(const char* name, int32_t* dtype) {
  return guarded(__func__, [&](const Place& call) {
    const DType type =
        in_call("gemmsmith_dtype_named", [&] { return parse_dtype(&require(name, call.field("name"))); });
    require(dtype, call.field("dtype")) = to_layout({type, {}, {}, 0}).dtype;
  });
}

gemmsmith_status gemmsmith_work_create(const gemmsmith_work_arguments* arguments, gemmsmith_work** work) {
  return guarded(__func__, [&](const Place& call) {
    gemmsmith_work*& handle = cleared(work, call.field("work"));
    handle = new gemmsmith_work{to_work(arguments, call.field("arguments"))};
  });
}

void gemmsmith_work_destroy(gemmsmith_work* work) { delete work; }

gemmsmith_status gemmsmith_work_describe(const gemmsmith_work* work, gemmsmith_work_info* info) {
  return guarded(__func__, [&](const Place& call) {
    const Work& own = require(work, call.field("work")).work;
    gemmsmith_work_info found{0, nullptr, nullptr, 0, static_cast<int32_t>(own.results().size())};
    if (!own.recipe().wanted().empty()) {
      found.backward = own.backward_recipe().text().c_str();  // The work keeps that recipe.
      found.saved = own.saved().data();
      found.saved_count = static_cast<int32_t>(own.saved().size());
    }
    write(found, info, call.field("info"));
  });
}

gemmsmith_status gemmsmith_work_result(const gemmsmith_work* work, int32_t index, gemmsmith_layout* layout) {
  return guarded(__func__, [&](const Place& call) {
    const std::vector<std::optional<Result>>& results = require(work, call.field("work")).work.results();
    if (index < 0 || index >= std::ssize(results))
      call.field("index").refuse("is {}, but the results are from 0 to {}.", index, results.size() - 1);
    const std::optional<Result>& result = results[index];
    const auto bytes = static_cast<size_t>(result ? element_count(result->shape) * size_of(result->dtype) : 0);
    write(result ? to_layout({result->dtype, result->shape, result->strides, bytes}) : gemmsmith_layout{}, layout,
          call.field("layout"));
  });
}

gemmsmith_status gemmsmith_work_workspace_bytes(const gemmsmith_work* work, size_t* bytes) {
  return guarded(__func__, [&](const Place& call) {
    require(bytes, call.field("bytes")) = require(work, call.field("work")).work.workspace_bytes();
  });
}

gemmsmith_status gemmsmith_work_run(const gemmsmith_work* work, void* workspace, size_t workspace_bytes, void* stream) {
  return guarded(__func__, [&](const Place& call) {
    const Work& own = require(work, call.field("work")).work;
    const auto run = [&](std::span<std::byte> memory) { own.run(memory, stream); };
    if (const auto memory = to_workspace(workspace, workspace_bytes, call)) return run(*memory);
    ops::with_scratch(own.device(), own.workspace_bytes(), stream, run);
  });
}
