#pragma once

#include <functional>
#include <vector>

#include "core/fail.hpp"
#include "cuda/offsets.hpp"
#include "cuda/plan/planner.hpp"
#include "cuda/quantize_plan.hpp"
#include "cuda/runtime/kernel.hpp"
#include "ops/jobs.hpp"

namespace gemmsmith::deploy {

/// Plans jobs as a GPU would, and collects what it would launch.
struct Rehearsal {
  Rehearsal(std::string_view architecture, std::optional<int> sms) : target(cuda::typical_target(architecture)) {
    target.sms = sms.value_or(target.sms);
    if (target.sms < 1) fail("'sms' is {}, but must be at least 1.", target.sms);
  }

  /// It gives a kernel's code, if there can be any.
  using Compiled = std::function<const cuda::Cubin*(const cuda::KernelSource&)>;

  void add(std::span<const problem::Product> side_by_side, const Options& options, const Compiled& compiled) {
    cuda::Steps plan = cuda::plan_side_by_side(side_by_side, options, target, [&](const cuda::Step& step) {
      const cuda::Cubin* cubin = compiled(cuda::generate(step));
      return cubin != nullptr && cuda::is_degraded(*cubin);
    });
    products.workspace_bytes = std::max(products.workspace_bytes, plan.workspace_bytes);
    products.add(std::move(plan.steps));
  }

  void add(const ops::Job& job, const Compiled& compiled) {
    for (const auto& [what, options, purpose] : job.parts ? job.parts(target) : std::vector<ops::Part>()) {
      if (std::holds_alternative<problem::OffsetsCheck>(what)) {
        others.push_back(cuda::check_offsets_source());
      } else if (const auto* quantization = std::get_if<problem::Quantization>(&what)) {
        const cuda::QuantizePlan plan(*quantization, target.limited_to(options.max_sms));
        for (const device::QuantizePhase phase : plan.phases()) others.push_back(plan.source(phase));
      } else if (const auto& product = std::get<problem::Product>(what); !product.empty()) {
        add({&product, 1}, options, compiled);
      }
    }
  }

  cuda::Target target;
  cuda::Steps products;
  /// The kernels that have no epilogue.
  std::vector<cuda::KernelSource> others;
};

}  // namespace gemmsmith::deploy
