// The module's functions that apply a recipe to Python's tensors.

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "buffer.hpp"
#include "gemmsmith/error.hpp"
#include "reader.hpp"

namespace gemmsmith::python {
namespace {

using namespace nb::literals;

/// Takes a run's memory from the framework, whose allocator orders its reuse on the stream.
class FrameworkMemory final : public Allocator {
 public:
  FrameworkMemory(const Reader& reader, std::size_t count) : results(count), reader_(reader) {}

  void* result(int index, const Result& layout) override {
    const nb::gil_scoped_acquire locked;
    results[index] = reader_.framework()->empty(reader_.first(), layout, reader_.device());
    return reader_.framework()->address_of(results[index]);
  }

  std::shared_ptr<void> scratch(std::size_t bytes, Device device, Stream stream) override {
    const nb::gil_scoped_acquire locked;
    nb::object memory = reader_.framework()->workspace(reader_.first(), bytes);
    if (memory.is_none()) return Allocator::scratch(bytes, device, stream);
    void* address = reader_.framework()->address_of(memory);
    return {address, [owner = memory.release()](void* /*address*/) {
              const nb::gil_scoped_acquire again;
              owner.dec_ref();
            }};
  }

  std::vector<nb::object> results;

 private:
  const Reader& reader_;
};

/// One call, with its arguments taken apart into leaves.
class Call {
 public:
  Call(const Recipe& recipe, bool describe_only) : recipe_(recipe), reader_(recipe.name(), describe_only) {
    leaves_.reserve(16);
  }

  /// An operand, such as a `Quantized`, takes itself apart.
  void add_argument(nb::handle argument, std::size_t position) {
    static const nb::handle flatten = PyUnicode_InternFromString("_flatten");
    const bool is_leaf = argument.is_none() || Framework::of(argument) || !nb::hasattr(argument.type(), flatten);
    if (is_leaf) {
      bundle_.forms += "t,";
      leaves_.emplace_back(nb::borrow(argument), position);
      return;
    }
    const nb::tuple parts(argument.attr(flatten)());
    bundle_.forms += nb::cast<std::string_view>(parts[0]);
    for (const nb::handle leaf : parts[1]) leaves_.emplace_back(nb::borrow(leaf), position);
  }

  void add_leaves(std::string_view forms, nb::handle leaves) {
    bundle_.forms = forms;
    const std::size_t plain = std::min(forms.find_first_not_of("t,"), SIZE_MAX - 1) / 2;
    for (const nb::handle leaf : leaves)
      leaves_.emplace_back(nb::borrow(leaf), leaves_.size() < plain ? leaves_.size() : SIZE_MAX);
  }

  /// The framework of a leaf if that has hooks, and whether it wants this call for itself.
  std::pair<const Framework*, bool> hooked_framework(nb::handle out) const {
    const Framework* hooked = nullptr;
    bool is_claimed = bundle_.forms.find('!') != std::string::npos;  // An operand says so.
    const auto ask = [&](nb::handle object) {
      const Framework* framework = object.is_none() ? nullptr : Framework::of(object);
      if (framework == nullptr || !framework->has_hooks()) return;
      hooked = framework;
      is_claimed = is_claimed || !framework->has_own_memory();
    };
    for (const auto& [leaf, position] : leaves_) ask(leaf);
    if (!out.is_none()) std::ranges::for_each(nb::borrow<nb::tuple>(out), ask);
    return {hooked, hooked != nullptr && (is_claimed || hooked->intercepts())};
  }

  /// Which leaves need a gradient. It is empty if none does.
  std::vector<bool> wanted(const Framework& hooked) const {
    std::vector<bool> flags;
    if (!recipe_.has_backward() || !hooked.is_grad_enabled()) return flags;
    for (std::size_t i = 0; i < leaves_.size(); ++i) {
      if (!hooked.requires_grad(leaves_[i].first)) continue;
      flags.resize(leaves_.size());
      flags[i] = true;
    }
    return flags;
  }

  /// Whether all its tensors are of that framework.
  bool is_all_of(const Framework& framework) const {
    return std::ranges::all_of(leaves_, [&](const auto& leaf) {
      const Framework* own = Framework::of(leaf.first);
      return own == nullptr || own->same_as(framework);
    });
  }

  /// If `takes_sketches`, a tuple (shape, type) stands for a tensor that is not read. It may go on with strides,
  /// and then with how many bytes past a multiple of 16 it starts.
  void read(bool takes_sketches) {
    std::vector<std::size_t> sketches;
    bundle_.leaves.reserve(leaves_.size());
    for (const auto& [leaf, position] : leaves_) {
      const bool is_sketch = takes_sketches && PyTuple_Check(leaf.ptr());
      if (is_sketch) sketches.push_back(bundle_.leaves.size());
      const std::vector<Recipe::Parameter>& parameters = recipe_.parameters();
      const std::string_view name =
          position < parameters.size() ? std::string_view(parameters[position].name) : "an argument";
      bundle_.leaves.push_back(is_sketch ? Leaf() : reader_.leaf(leaf, name));
    }
    for (const std::size_t i : sketches) bundle_.leaves[i] = sketched(leaves_[i].first);
  }

  Work work(const Recipe& recipe, nb::handle out, bool takes_sketches = false) {
    Tensors outputs;
    if (!takes_sketches || out.is_none()) return {recipe, std::move(bundle_), reader_.outputs(out)};
    for (const nb::handle each : out) {
      outputs.push_back(PyTuple_Check(each.ptr()) ? sketched(each) : reader_.outputs(nb::make_tuple(each)).front());
    }
    return {recipe, std::move(bundle_), std::move(outputs)};
  }

  nb::tuple run(const Work& work, nb::handle out) {
    const Framework& framework = *reader_.framework();
    FrameworkMemory memory(reader_, work.results().size());
    Stream stream = reader_.stream();
    {
      const Unlocked unlocked;
      work.run(memory, stream);
    }
    reader_.finish();
    for (const int leaf : work.consumed()) Framework::of(leaves_[leaf].first)->mark_written(leaves_[leaf].first);
    nb::tuple_builder results(work.results().size());
    for (std::size_t i = 0; const std::optional<Result>& result : work.results()) {
      const nb::object given = !out.is_none() && i < nb::len(out) ? nb::object(out[i]) : nb::none();
      const nb::object& made = memory.results[i++];
      if (!given.is_none()) Framework::of(given)->mark_written(given);
      results.put(!given.is_none() || !result ? given
                  : result->leaf              ? leaves_[*result->leaf].first
                  : framework.is_foreign()    ? framework.adopt(reader_.first(), made)
                                              : made);
    }
    return results.commit();
  }

  nb::tuple leaves() const {
    nb::tuple_builder all(leaves_.size());
    for (const auto& [leaf, position] : leaves_) all.put(leaf);
    return all.commit();
  }

 private:
  TensorView sketched(nb::handle sketch) const {
    const auto dims = [&](std::size_t index) {
      Dims sizes;
      for (const nb::handle size : sketch[index]) sizes.push_back(nb::cast<std::int64_t>(size));
      return sizes;
    };
    TensorView view(nullptr, parse_dtype(nb::cast<std::string_view>(sketch[1])), dims(0), reader_.device());
    if (nb::len(sketch) > 2) view.strides = dims(2);
    if (nb::len(sketch) > 3) view.data = std::bit_cast<void*>(nb::cast<std::uintptr_t>(sketch[3]));
    return view;
  }

  const Recipe& recipe_;
  Reader reader_;
  Bundle bundle_;
  /// With the position of each one's argument.
  std::vector<std::pair<nb::object, std::size_t>> leaves_;
};

nb::object run_call(nb::handle write, const nb::tuple& constants, const nb::tuple& arguments, nb::handle out) {
  const nb::object recipe_object = recipe_of(write, constants);
  const auto& recipe = nb::cast<const Recipe&>(recipe_object);
  Call call(recipe, /*describe_only=*/false);
  for (std::size_t i = 0; i < arguments.size(); ++i) call.add_argument(arguments[i], i);
  const auto [hooked, is_claimed] = call.hooked_framework(out);
  const auto hand_over = [&] { return hooked->adapter().attr("call")(recipe_object, arguments, out); };
  if (is_claimed) return hand_over();
  const std::vector<bool> wanted = hooked != nullptr ? call.wanted(*hooked) : std::vector<bool>();
  if (hooked != nullptr && !out.is_none() && hooked->is_grad_enabled()) {
    const auto is_tracked = [&](nb::handle each) { return hooked->requires_grad(each); };
    if (!wanted.empty() || std::ranges::any_of(nb::borrow<nb::tuple>(out), is_tracked)) return hand_over();
  }
  if (!wanted.empty() && !call.is_all_of(*hooked)) return hand_over();
  std::optional<Work> work;
  try {
    call.read(/*takes_sketches=*/false);
    work = call.work(wanted.empty() ? recipe : recipe.training(wanted), out);
  } catch (const InvalidArgument&) {
    // The framework has its own words for a gradient that cannot be had, and can do without a tensor's values.
    if (hooked == nullptr ||
        (wanted.empty() && !nb::cast<bool>(hooked->adapter().attr("any_is_abstract")(call.leaves(), out))))
      throw;
    return hand_over();
  }
  nb::tuple results = call.run(*work, out);
  if (wanted.empty()) return results;
  static const nb::handle attach = PyUnicode_InternFromString("attach");
  return hooked->adapter().attr(attach)(std::move(*work), call.leaves(), results);
}

nb::tuple launch_leaves(const Recipe& recipe, std::string_view forms, nb::handle leaves, nb::handle out) {
  Call call(recipe, /*describe_only=*/false);
  call.add_leaves(forms, leaves);
  call.read(/*takes_sketches=*/true);
  Work work = call.work(recipe, out);
  const nb::tuple results = call.run(work, out);
  return nb::make_tuple(std::move(work), results);
}

Work describe_leaves(const Recipe& recipe, std::string_view forms, nb::handle leaves, nb::handle out) {
  Call call(recipe, /*describe_only=*/true);
  call.add_leaves(forms, leaves);
  call.read(/*takes_sketches=*/true);
  return call.work(recipe, out, /*takes_sketches=*/true);
}

double measure_works(const std::vector<Work>& works) {
  const Unlocked unlocked;
  std::size_t bytes = 0;
  for (const Work& work : works) bytes = std::max(bytes, work.workspace_bytes());
  const Device device = works.at(0).device();
  const Tensor scratch({static_cast<std::int64_t>(bytes / 4 + 1)}, DType::int32, device);
  const std::span workspace(static_cast<std::byte*>(scratch.view().data), bytes);
  const auto run_next = [&](int count, Stream stream) {
    works[static_cast<std::size_t>(count) % works.size()].run(workspace, stream);
  };
  return measure(device, run_next, static_cast<int>(works.size()));
}

}  // namespace

void bind_running(nb::module_& module) {
  module.def("run", run_call, "write"_a, "constants"_a, "arguments"_a, "out"_a.none(),
             nb::sig("def run(write: object, constants: tuple[object, ...], arguments: tuple[object, ...], out: "
                     "tuple[object, ...] | None) -> "
                     "tuple[typing.Any, ...]"),
             "Gives the results of a call. A framework's hooks get it if they ask, and attach any gradients.");
  module.def(
      "launch", launch_leaves, "recipe"_a, "forms"_a, "leaves"_a, "out"_a.none(),
      nb::sig(
          "def launch(recipe: Recipe, forms: str, leaves: object, out: object) -> tuple[Work, tuple[typing.Any, ...]]"),
      "The same for leaves, with no hooks. A tuple of a shape and a type stands for a tensor that is not read.");
  module.def("describe", describe_leaves, "recipe"_a, "forms"_a, "leaves"_a, "out"_a.none() = nb::none(),
             "The same without running it.");
  module.def("measure", measure_works, "works"_a,
             "The seconds of a run, in turns, of works on buffers that still exist.");
}

}  // namespace gemmsmith::python
