#include "work/planned.hpp"

#include <algorithm>
#include <bit>
#include <ranges>
#include <set>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/in_call.hpp"
#include "cuda/offsets.hpp"
#include "ops/scratch.hpp"
#include "problem/overlap.hpp"
#include "problem/problem_list.hpp"
#include "problem/tensor_checks.hpp"
#include "work/side_by_side.hpp"

namespace gemmsmith {

std::shared_ptr<void> Allocator::scratch(std::size_t bytes, Device device, Stream stream) {
  if (device.kind == Device::Kind::cpu) return std::make_shared_for_overwrite<std::byte[]>(bytes);
  const auto buffer = std::make_shared<cuda::StreamBuffer>(device.index, bytes, stream);
  return {buffer, buffer->bytes().data()};
}

namespace work {
namespace {

/// Up to this size the temporaries are one allocation, which saves the host time. Beyond it each has its own for as
/// long as it is used, so that a result can take the memory of one that has ended.
constexpr std::size_t most_shared_bytes = std::size_t{1} << 20;

/// Gives each temporary the lowest offset that is free for the whole of its use.
void lay_out(Schedule& schedule) {
  std::set<std::pair<std::size_t, std::size_t>> taken;
  const auto range_of = [&](int root) {
    const Schedule::Memory& memory = schedule.memory[root];
    return std::pair(memory.offset, memory.offset + memory.bytes);
  };
  for (const Schedule::Launch& launch : schedule.launches) {
    for (const int root : launch.first_uses) {
      Schedule::Memory& memory = schedule.memory[root];
      if (memory.result >= 0) continue;
      for (const auto& [start, end] : taken) {
        if (start >= memory.offset + memory.bytes) break;
        memory.offset = round_up(static_cast<std::int64_t>(end), ops::workspace_alignment);
      }
      taken.insert(range_of(root));
      schedule.workspace_bytes = std::max(schedule.workspace_bytes, range_of(root).second);
    }
    for (const int root : launch.last_uses) taken.erase(range_of(root));
  }
  schedule.workspace_bytes = ops::with_alignment_slack(schedule.workspace_bytes);
}

Schedule compile(const Planned& planned) {
  Schedule schedule;
  for (const Root& root : planned.builder.roots) schedule.memory.push_back({.bytes = root.bytes});
  for (int i = 0; i < std::ssize(planned.targets); ++i) {
    const Planned::Target& target = planned.targets[i];
    if (target.root >= 0 && !target.is_given) schedule.memory[target.root].result = i;
  }
  const Device device = planned.builder.device;
  if (const auto& others = planned.builder.other_jobs) ops::compile_ahead(*others, device);
  std::map<int, std::size_t> last_uses;
  for (const Company& company : companies_of(planned.builder.steps)) {
    Schedule::Launch& launch = schedule.launches.emplace_back(ops::prepare(company.jobs(), device));
    if (problem::is_recording() && !company.line().empty()) problem::record(company.line());
    const int workspace = static_cast<int>(schedule.memory.size());
    schedule.memory.push_back({.bytes = launch.executable->workspace_bytes()});
    for (const Step& step : company.steps) {
      std::vector<Schedule::Launch::Place>& places = launch.calls.emplace_back(&step).places;
      for (const auto& [slot, tensor, is_written] : step.job.tensors) {
        if (tensor.data != nullptr) places.push_back({slot, root_of(tensor.data), offset_in_root(tensor.data)});
      }
      if (schedule.memory[workspace].bytes > 0) places.push_back({problem::Slot::workspace, workspace, 0});
      for (const Schedule::Launch::Place& place : places) {
        const Schedule::Memory& memory = schedule.memory[place.root];
        if (memory.bytes == 0 && memory.result < 0) continue;  // It is empty, or the caller's.
        if (last_uses.insert_or_assign(place.root, schedule.launches.size() - 1).second)
          launch.first_uses.push_back(place.root);
      }
    }
  }
  for (const auto& [root, launch] : last_uses) {
    if (schedule.memory[root].result < 0) schedule.launches[launch].last_uses.push_back(root);
  }
  lay_out(schedule);
  return schedule;
}

/// The caller's tensors of one run.
class Addresses {
 public:
  Addresses(const Planned& planned, const std::vector<Leaf>& leaves, const Tensors& outputs,
            const std::span<std::byte>* workspace)
      : planned_(planned), by_root_(planned.schedule().memory.size()) {
    if (workspace != nullptr) {
      const auto bytes = static_cast<std::int64_t>(planned.schedule().workspace_bytes);
      workspace_ = TensorView(workspace->data(), DType::boolean, {bytes});
    }
    for (const int leaf : planned.used) add(leaf, planned.leaf_names[leaf], *leaves[leaf].value().tensor());
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (const std::optional<TensorView>& output = outputs[i]) add_output(*output, i, leaves, outputs);
    }
  }

  std::byte*& operator[](int root) { return by_root_[root]; }

 private:
  void add(int root, std::string_view name, const TensorView& tensor) {
    problem::check_address(planned_.builder.name, name, tensor);
    if (workspace_ && problem::overlap(tensor, *workspace_)) refuse("'workspace'", name, "it must have its own.");
    // A stand-in starts as far from a multiple of 16 as its tensor.
    if (root >= 0)
      by_root_[root] = static_cast<std::byte*>(tensor.data) - std::bit_cast<std::uintptr_t>(tensor.data) % 16;
  }

  void add_output(const TensorView& output, std::size_t index, const std::vector<Leaf>& leaves,
                  const Tensors& outputs) {
    constexpr std::string_view rule =
        "an output must have its own, or be an epilogue input, element for element and split in the same way. Write "
        "to another tensor.";
    const Planned::Target& target = planned_.targets[index];
    add(target.root, target.name, output);
    for (const int leaf : planned_.used) {
      const TensorView& tensor = *leaves[leaf].value().tensor();
      if (tensor.data == output.data && std::ranges::count(target.in_place, leaf) != 0) continue;
      if (problem::overlap(tensor, output)) refuse(target.name, planned_.leaf_names[leaf], rule);
    }
    for (std::size_t i = 0; i < index; ++i) {
      const std::optional<TensorView>& other = outputs[i];
      if (other && !(target.accumulates && planned_.targets[i].accumulates) && problem::overlap(*other, output))
        refuse(target.name, planned_.targets[i].name, rule);
    }
  }

  [[noreturn]] void refuse(std::string_view first, std::string_view second, std::string_view rule) const {
    fail("{}: {} shares memory with {}, but {}", planned_.builder.name, first, second, rule);
  }

  const Planned& planned_;
  std::vector<std::byte*> by_root_;
  std::optional<TensorView> workspace_;
};

}  // namespace

void Planned::prune() {
  std::set<int> needed;
  for (const Target& target : targets) needed.insert(target.root);
  needed.erase(-1);
  std::vector<Step> live;
  for (Step& step : std::views::reverse(builder.steps)) {
    const auto is_needed = [&](const ops::Job::Use& use) {
      return use.is_written && needed.contains(root_of(use.tensor.data));
    };
    if (std::ranges::none_of(step.job.tensors, is_needed)) continue;
    for (const auto& [slot, tensor, is_written] : step.job.tensors) {
      if (tensor.data != nullptr) needed.insert(root_of(tensor.data));
      if (is_written && root_of(tensor.data) < std::ssize(leaves)) consumed.push_back(root_of(tensor.data));
    }
    live.push_back(std::move(step));
  }
  builder.steps.assign(std::make_move_iterator(live.rbegin()), std::make_move_iterator(live.rend()));
  for (const TensorView& tensor : builder.relied_on) needed.insert(root_of(tensor.data));
  used.assign(needed.begin(), needed.lower_bound(static_cast<int>(leaves.size())));
}

const Schedule& Planned::schedule() const {
  return compiled.get([&] { return in_call(builder.name, [&] { return compile(*this); }); });
}

void Planned::run(const std::vector<Leaf>& arguments, const Tensors& outputs, Allocator& allocator,
                  const std::span<std::byte>* workspace, Stream stream) const {
  const auto& [launches, memory, bytes] = schedule();
  cuda::raise_reported(builder.name, builder.device);
  if (workspace != nullptr && workspace->size() < bytes) {
    fail("{}: 'workspace' has {} bytes, but the call needs {}. Pass that much memory on {}.", builder.name,
         workspace->size(), bytes, to_string(builder.device));
  }
  Addresses addresses(*this, arguments, outputs, workspace);
  std::map<int, std::shared_ptr<void>> held;
  const auto take = [&](int owner, std::size_t count) {
    const std::shared_ptr<void>& taken = held[owner] = allocator.scratch(count, builder.device, stream);
    return ops::aligned_start({static_cast<std::byte*>(taken.get()), count}, ops::workspace_alignment);
  };
  std::byte* shared = nullptr;
  if (workspace != nullptr) shared = ops::aligned_start(*workspace, ops::workspace_alignment);
  if (workspace == nullptr && bytes > 0 && bytes <= most_shared_bytes) shared = take(-1, bytes);

  const auto bindings_of = [&](const Schedule::Launch::Call& call) {
    problem::Bindings bindings;
    for (const auto& [slot, root, offset] : call.places) bindings[slot].data = addresses[root] + offset;
    if (const auto* product = std::get_if<ProductCall>(&call.step->call)) {
      for (int input = 0; const Input& given : product->arguments.inputs) {
        if (given.tensor() == nullptr)
          problem::bind_number(product->epilogue.graph(), input, arguments[leaf_of(given)].value(), bindings);
        ++input;
      }
    }
    return bindings;
  };

  for (const Schedule::Launch& launch : launches) {
    for (const int root : launch.first_uses) {
      const auto& [result, count, offset] = memory[root];
      addresses[root] = result >= 0         ? static_cast<std::byte*>(allocator.result(result, results[result].value()))
                        : shared != nullptr ? shared + offset
                                            : take(root, ops::with_alignment_slack(count));
    }
    if (launch.calls.size() == 1) {
      const problem::Bindings bindings = bindings_of(launch.calls.front());
      in_call(builder.name, [&] { launch.executable->run(bindings, stream); });
    } else {
      std::array<problem::Bindings, problem::most_side_by_side> each;
      std::ranges::transform(launch.calls, each.begin(), bindings_of);
      in_call(builder.name, [&] { launch.executable->run_side_by_side({each.data(), launch.calls.size()}, stream); });
    }
    for (const int root : launch.last_uses) held.erase(root);
  }
}

}  // namespace work
}  // namespace gemmsmith
