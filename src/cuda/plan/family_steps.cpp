// `plan_family`: prepares the operands by a family's rules, picks from its menu, and adds the steps around its kernel.

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/plan/common/float_operands.hpp"
#include "cuda/plan/common/operand_copies.hpp"
#include "cuda/plan/common/operand_formats.hpp"
#include "cuda/plan/common/split.hpp"
#include "cuda/plan/planner.hpp"

namespace gemmsmith::cuda {
namespace {

using problem::Product;

/// Adds to `plan` the copies that leave operands which the kernel can load, and notes in `strategy` who gathers.
Oriented prepare_operands(const OperandRules& rules, Product product, const Request& asked, const Target& target,
                          Strategy& strategy, Steps& plan) {
  plan.add(rules.convert_b(product, asked, target));
  product.a.gathered = product.gather.has_value();
  if (product.gather)
    strategy.copies_gather = !loader_can_gather(product) || rules.copies_gather(product, asked, target);
  if (strategy.copies_gather == true) plan.add(copy_gathered_operand(product, target));
  Oriented ready = orient(std::move(product), rules.is_only_a_sparse);
  if (rules.holds_float_a && can_hold_a(ready.product)) {
    ready = spare_larger_operand(ready);
    if (is_full_float32(ready.product)) plan.add(convert_to_terms(ready.product, target));
  }
  plan.add(copy_unaddressable_operands(ready.product, rules.needs_k_major(ready.product), target));
  plan.microseconds = copy_microseconds(plan.steps.size(), ready.product.workspace_bytes);
  return ready;
}

/// The fastest of `menu` that does not spill, or else the last that was tried. Each try has fewer accumulators, or as
/// many and no parts of K to join, which takes registers too.
Choice fastest_of(std::vector<Choice> menu, const std::function<bool(const Choice&)>& spills) {
  if (menu.empty()) fail("no tile fits this problem on the GPU. Split the epilogue, or use the CPU.");
  std::ranges::stable_sort(menu, {}, [](const Choice& choice) { return choice.cost.microseconds; });
  const auto pressure = [](const Choice& choice) { return std::pair(choice.accumulators, choice.cost.splits > 1); };
  Choice* tried = nullptr;
  for (Choice& choice : menu) {
    if (tried != nullptr && pressure(choice) >= pressure(*tried)) continue;
    tried = &choice;
    if (!spills(choice)) break;
  }
  return std::move(*tried);
}

std::string purpose_of(const Step& step, Orientation orientation) {
  const std::string cause = orientation == Orientation::swapped_tile ? fmt::format("{} rows to a tile", step.tile_width)
                            : orientation == Orientation::sparse_b   ? "as 'b' is sparse"
                            : orientation == Orientation::copied_a   ? "which spares a copy of 'b'"
                                                                     : "as the outputs are column-major";
  const device::Splits& splits = step.geometry.splits;
  const std::string parts = fmt::format(" in {} parts of K{}, join them {},", splits.parts.value,
                                        splits.whole_tiles > 0 ? " for the last wave" : "",
                                        step.join.counters > 0 ? "in the workspace" : "in a cluster");
  const int direct = step.tensors.count_ports(Access::direct) + step.tensors.count_ports(Access::adjacent);
  return fmt::format(
      "{}{}multiply{}{}{} and apply the epilogue{}", gathers(step.product) ? "gather 'a', " : "",
      expands(step.product) ? "decode 'b', " : "", step.product.is_sparse() ? " on the sparse tensor cores" : "",
      orientation == Orientation::plain ? "" : fmt::format(" with rows and columns exchanged, {},", cause),
      splits.parts.value > 1 ? parts : "",
      direct == 0 ? "" : fmt::format(", reaching {} of its tensors element by element", direct));
}

Step step_of(const Family& family, const Choice& choice, Strategy strategy) {
  if (choice.cost.splits > 1) strategy.splits = choice.cost.splits;
  Step step = choice.step(choice.computes.product, strategy);
  step.family = &family;
  step.config += to_string(strategy);
  if (step.purpose.empty()) step.purpose = purpose_of(step, choice.computes.orientation);
  return step;
}

/// Gives `multiply` a list of a ragged K's groups in `owner`'s workspace, and returns the step that fills it.
Step schedule_step(Step& multiply, Product& owner, const Target& target) {
  constexpr int threads = 256;
  const device::u32 groups = multiply.geometry.groups;
  multiply.schedule = owner.reserve(groups * std::int64_t{sizeof(device::RankedGroup)});
  Step step{.purpose = "order the groups, longest first",
            .config = "schedule",
            .kernel = {"schedule", "offsets/schedule.cuh", "_tiles"},
            .shape = {.threads = threads},
            .geometry = {.order = {}, .groups = groups},
            .clusters = target.sms,
            .schedule = multiply.schedule};
  step.product.groups = owner.groups;
  step.geometry.order.count = std::max<std::int64_t>(ceil_div(groups, threads / device::warp_size), 1);
  return step;
}

Steps plan_one_pass(const Family& family, Product& product, const Request& asked, const Target& target,
                    const Spills& spills) {
  Steps plan;
  Strategy strategy{.bands = asked.strategy.bands,
                    .dynamic = family.claims_tiles ? asked.strategy.dynamic : std::nullopt};
  if (!family.operands) product.a.gathered = product.gather.has_value();
  const Oriented ready =
      family.operands ? prepare_operands(*family.operands, product, asked, target, strategy, plan) : Oriented{product};
  if (asked.strategy.splits) strategy.splits = usable_splits(ready.product, *asked.strategy.splits);

  std::vector<Choice> menu = family.menu(ready, target, strategy.splits);
  for (const Choice& choice : menu) {
    const Strategy split{.splits = strategy.splits.value_or(choice.cost.splits)};
    plan.menu.push_back(choice.tile + (split.splits > 1 ? to_string(split) : ""));
  }
  // The planner's own tiles have no "-split1" in their names.
  if (asked.tile.empty() && strategy.splits == 1) strategy.splits.reset();
  const auto is_spilling = [&](const Choice& choice) {
    if (!spills) return false;
    const Step step = step_of(family, choice, strategy);
    return !step.kernel.model && spills(step);
  };
  const Choice choice = asked.tile.empty() ? fastest_of(std::move(menu), is_spilling)
                                           : family.force(asked, ready, target, strategy.splits.value_or(1));
  plan.microseconds += choice.cost.microseconds;

  Step multiply = step_of(family, choice, strategy);
  product = choice.computes.product;
  if (multiply.join.bytes > 0) multiply.join.offset = product.reserve(multiply.join.bytes);
  if (product.is_ragged(problem::Groups::Axis::depth)) plan.steps.push_back(schedule_step(multiply, product, target));
  plan.steps.push_back(std::move(multiply));
  return plan;
}

/// A product that only stores the sums of one panel of a sparse B, in the panel's order of columns.
Product panel_product(const Product& product, std::size_t panel, int lanes) {
  Product part = product;
  part.b = {product.b[panel]};
  part.b_positions = {product.b_positions[panel]};
  if (!product.b_scales.empty()) part.b_scales = {product.b_scales[panel]};
  part.width *= lanes;
  const epilogue::Type type = product.epilogue.acc_type;
  const DType dtype = type == epilogue::Type::integer ? DType::int32 : DType::float32;
  part.epilogue = {1, false, type, {}, {}, {}, {}};
  part.epilogue.code.push_back({.kind = epilogue::Instruction::Kind::acc, .type = type});
  part.epilogue.stores.push_back({{.dtype = dtype}, {0}});
  part.initials.clear();
  part.inputs.clear();
  const problem::Matrix sums{
      .dtype = dtype, .rows = part.rows, .columns = round_up(part.width, 4), .batch_strides = part.batch};
  part.outputs = {problem::place_in_workspace(sums, part)};
  return part;
}

/// In Bᵀ·Aᵀ, the columns that an epilogue splits or joins lie in different threads. So where a sparse B forces that
/// orientation, each panel's sums go to the workspace, and a `map` step runs the epilogue on them.
Steps plan_two_passes(const Family& family, Product& product, const Request& asked, const Target& target,
                      const Spills& spills) {
  epilogue::Program& program = product.epilogue;
  const int lanes = program.acc_lanes / static_cast<int>(product.b.size());
  const int first_port = static_cast<int>(program.inputs.size());
  Steps plan;
  for (std::size_t panel = 0; panel < product.b.size(); ++panel) {
    Product part = panel_product(product, panel, lanes);
    problem::Matrix& sums = product.inputs.emplace_back(part.outputs.front());
    sums.columns = part.width;
    program.inputs.push_back({.argument = -1, .lanes = lanes, .dtype = sums.dtype});
    Steps steps = plan_one_pass(family, part, asked, target, spills);
    plan.menu = std::move(steps.menu);
    plan.microseconds += steps.microseconds;
    steps.steps.back().purpose += ", which here only stores the sums";
    plan.add(std::move(steps.steps));
    product.workspace_bytes = part.workspace_bytes;
  }
  for (epilogue::Instruction& instruction : program.code) {
    if (instruction.kind != epilogue::Instruction::Kind::acc) continue;
    instruction.kind = epilogue::Instruction::Kind::input;
    instruction.port = first_port + instruction.lane / lanes;
    instruction.lane %= lanes;
  }
  plan.steps.emplace_back(map_step(product, target)).purpose =
      "apply the epilogue, as it splits or joins the columns of a sparse 'b'";
  return plan;
}

}  // namespace

Steps plan_family(const Family& family, Product& product, const Request& asked, const Target& target,
                  const Spills& spills) {
  const bool must_transpose = family.operands && family.operands->is_only_a_sparse && !product.b_positions.empty();
  const bool has_two_passes = must_transpose && !problem::can_transpose(product);
  return (has_two_passes ? plan_two_passes : plan_one_pass)(family, product, asked, target, spills);
}

}  // namespace gemmsmith::cuda
