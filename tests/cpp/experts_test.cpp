// Routing and expert layers through the public API, on the GPU if there is one, and the compilation of their kernels.

#include "gemmsmith/experts.hpp"

#include <gtest/gtest.h>

#include <vector>

#include "core/arithmetic.hpp"
#include "cuda/device/routing/parameters.hpp"
#include "cuda/routing.hpp"
#include "cuda/runtime/kernel.hpp"
#include "gemmsmith/gemmsmith.hpp"
#include "tensors.hpp"

namespace gemmsmith {
namespace {

TEST(Experts, RouteAndSortWriteToAnyStrides) {
  const Tensor ids = filled({2, 3}, 9, DType::int32);
  const Tensor weights = filled({2, 3}, 9, DType::float32);
  const Routing routing{ids.view().transposed(), weights.view().transposed()};
  route(tensor({1, 3, 2, 5, 5, 5, 0, 1, 3}, {3, 3}), routing, {.softmax = Softmax::none});
  EXPECT_EQ(ids.to_floats(), (Floats{1, 0, 2, 2, 1, 1}));
  EXPECT_EQ(weights.to_floats(), (Floats{3, 5, 3, 2, 5, 1}));

  const Tensor offsets = filled({3}, 9, DType::int32);
  const Tensor tokens = filled({6}, 9, DType::int32);
  const Tensor rows = filled({2, 3}, 9, DType::int32);
  sort_by_expert(routing.ids, {.offsets = offsets, .tokens = tokens, .slots = {}, .rows = rows.view().transposed()});
  EXPECT_EQ(offsets.to_floats(), (Floats{0, 1, 4}));
  EXPECT_EQ(tokens.to_floats(), (Floats{1, 0, 1, 2, -1, -1}));
  EXPECT_EQ(rows.to_floats(), (Floats{1, 0, -1, -1, 2, 3}));
}

TEST(Experts, ALayerRunsInPoisonedWorkspaceAtAnyAddress) {
  const Tensor out = filled({3, 8}, 9);
  const MoeArguments arguments{.x = filled({3, 8}, 1),
                               .routing = {tensor({0, 1, -1, 2, 1, 5}, {3, 2}, DType::int32), filled({3, 2}, 0.5)},
                               .w_in = filled({2, 8, 16}, 0.25),
                               .w_out = filled({2, 8, 8}, 1),
                               .out = out};
  const MoeOptions options{.activation = [](const Value& gate, const Value& up) { return gate * up + 1; },
                           .bias_out = filled({2, 8}, 2)};
  Floats expected(24, 0);
  std::fill_n(expected.begin(), 8, 42);
  std::fill_n(expected.begin() + 16, 8, 21);

  const std::size_t bytes = moe_workspace_bytes(arguments, options);
  const Tensor memory = filled({static_cast<std::int64_t>(bytes / 4 + 2)}, -1, DType::int32);
  const std::span workspace(static_cast<std::byte*>(memory.view().data) + 1, bytes);
  EXPECT_THROW(moe(arguments, options, workspace.first(bytes - 1), nullptr), InvalidArgument);
  EXPECT_EQ(out.to_floats(), Floats(24, 9));
  moe(arguments, options, workspace, nullptr);
  EXPECT_EQ(out.to_floats(), expected);
  EXPECT_EQ(memory.to_floats().back(), -1);

  moe(arguments, {.activation = "reglu"});
  EXPECT_EQ(out.to_floats().front(), 32);
}

TEST(Experts, ASortsBlocksCoverEverySlotAndExpert) {
  for (const std::int64_t slots : {0, 1, 2048, 2049, 65'536, 655'361, INT32_MAX}) {
    for (const std::int64_t experts : {1, 128, 510, 511, 1022, 32'768}) {
      const cuda::SortGrid grid(slots, experts);
      const std::int64_t covered = grid.chunks * device::sort_warps * grid.run;
      EXPECT_TRUE(covered >= slots && covered < UINT32_MAX) << slots << " " << experts;
      EXPECT_TRUE(grid.bins <= device::sort_threads && grid.ranges * (grid.bins - 1) > experts) << experts;
      EXPECT_EQ(grid.workspace_bytes() == 0, slots <= 2048 || experts == 32'768) << slots << " " << experts;
    }
  }
}

TEST(Experts, KernelsCompileWithoutSpills) {
  if (!cuda::nvrtc().failure.empty()) GTEST_SKIP() << cuda::nvrtc().failure;
  for (const cuda::KernelSource& source :
       {cuda::route_source(DType::bfloat16, 128, false, false), cuda::route_source(DType::float16, 1, true, false),
        cuda::route_source(DType::float32, 32'768, false, false), cuda::route_source(DType::float32, 256, false, true),
        cuda::route_source(DType::bfloat16, 1024, false, true), cuda::sort_source(DType::int32, false),
        cuda::sort_source(DType::int64, true), cuda::few_slots_source(DType::int32, 128, false),
        cuda::few_slots_source(DType::int64, 32'768, true)}) {
    const cuda::Cubin& cubin = *cuda::Kernel::get(source, cuda::typical_target("sm_90")).cubin(true);
    EXPECT_NE(cubin.log.find(" 0 bytes stack frame, 0 bytes spill stores"), std::string::npos) << cubin.log;
  }
}

}  // namespace
}  // namespace gemmsmith
