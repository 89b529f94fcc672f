#pragma once

// The jobs of a `Work` for one layout of its arguments, their memory, and the one function that runs them.

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/mutex.hpp"
#include "gemmsmith/work.hpp"
#include "work/builder.hpp"

namespace gemmsmith::work {

/// A value that is made on first use. No lock is held meanwhile, so two threads may both make it.
template <class Value>
class Lazy {
 public:
  ~Lazy() { delete value_.load(); }

  template <class Make>
  const Value& get(const Make& make) const {
    const Value* known = value_.load();
    if (known != nullptr) return *known;
    auto made = std::make_unique<const Value>(make());
    return value_.compare_exchange_strong(known, made.get()) ? *made.release() : *known;
  }

 private:
  mutable std::atomic<const Value*> value_ = nullptr;
};

/// The compiled jobs, and when and where each root has memory.
struct Schedule {
  struct Launch {
    struct Place {
      int slot;
      int root;
      std::int64_t offset;
    };
    /// A job, or several side by side.
    struct Call {
      const Step* step;
      std::vector<Place> places = {};
    };
    std::unique_ptr<problem::Executable> executable;
    std::vector<Call> calls = {};
    /// The roots that get memory just before it, and those that give theirs up after it.
    std::vector<int> first_uses = {}, last_uses = {};
  };
  struct Memory {
    /// Its position among the results, or -1 for a temporary.
    int result = -1;
    std::size_t bytes = 0;
    /// In one workspace for all the temporaries.
    std::size_t offset = 0;
  };
  std::vector<Launch> launches;
  /// By root, and then for the workspace of each launch.
  std::vector<Memory> memory;
  std::size_t workspace_bytes = 0;
};

struct Planned {
  Builder builder;
  /// The stand-ins of the leaves, and what errors call them.
  std::vector<Leaf> leaves = {};
  std::vector<std::string> leaf_names = {};
  std::vector<std::optional<Result>> results = {};
  struct Target {
    /// -1 for a result that needs no memory.
    int root = -1;
    std::string name = {};
    bool is_given = false;
    /// Whether the caller's tensor is added to.
    bool accumulates = false;
    /// The leaves that may be that same tensor.
    std::vector<int> in_place = {};
  };
  /// Per result.
  std::vector<Target> targets = {};
  /// The leaves that some job uses, and those that one writes.
  std::vector<int> used = {}, consumed = {};

  /// Drops the jobs that no result depends on, and finds `used` and `consumed`.
  void prune();
  const Schedule& schedule() const;
  /// With a `workspace`, the temporaries lie in that.
  void run(const std::vector<Leaf>& arguments, const Tensors& outputs, Allocator& allocator,
           const std::span<std::byte>* workspace, Stream stream) const;

  Lazy<Schedule> compiled = {};
  Lazy<std::vector<int>> saved = {};
  mutable Mutex mutex = {};
  /// By the arguments of `Work::backward_recipe`.
  mutable std::map<std::pair<std::vector<bool>, bool>, Recipe> backward_recipes = {};
};

}  // namespace gemmsmith::work
