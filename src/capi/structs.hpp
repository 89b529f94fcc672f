#pragma once

// Between the structs of the C ABI and the C++ API. Only what C++ could not express is refused here.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "capi/tagged.hpp"
#include "gemmsmith/experts.hpp"
#include "gemmsmith/gemmsmith.h"
#include "gemmsmith/work.hpp"

struct gemmsmith_epilogue {
  gemmsmith::Epilogue epilogue;
  std::vector<const char*> input_names = {};
};

struct gemmsmith_plan {
  gemmsmith::Plan plan;
};

struct gemmsmith_work {
  gemmsmith::Work work;
};

struct gemmsmith_activation {
  gemmsmith::Activation activation;
};

namespace gemmsmith::capi {

DType to_dtype(std::int32_t dtype, const Place& place);
Pruning to_pruning(std::int32_t pruning, const Place& place);
/// `owner` is the call or struct that has both `rank` and `shape`.
Dims to_shape(std::int32_t rank, const std::int64_t* shape, const Place& owner);
TensorView to_tensor(const gemmsmith_tensor* given, const Place& place);
std::optional<TensorView> to_optional_tensor(const gemmsmith_tensor* given, const Place& place);
Operand to_operand(const gemmsmith_operand* given, const Place& place, bool is_left = false);
/// An operand that is neither sparse nor a concat.
Operand to_single(const gemmsmith_operand* given, const Place& place);
Quantized to_quantized(const gemmsmith_operand* given, const Place& place);
Scaling to_scaling(std::int32_t scaling, const Place& place);
Work to_work(const gemmsmith_work_arguments* given, const Place& place);
Arguments to_arguments(const gemmsmith_arguments* given, const Place& place, bool with_outputs = true);
Options to_options(const gemmsmith_options* given, const Place& place);
RouteOptions to_route_options(const gemmsmith_route_options* given, const Place& place);

struct MoeCall {
  MoeArguments arguments;
  MoeOptions options;
};
MoeCall to_moe_call(const gemmsmith_moe_arguments* arguments, const gemmsmith_moe_options* options, const Place& call);

/// None if the caller leaves it to the library.
std::optional<std::span<std::byte>> to_workspace(void* workspace, std::size_t bytes, const Place& call);

gemmsmith_layout to_layout(const PackedTensor& tensor);

}  // namespace gemmsmith::capi
