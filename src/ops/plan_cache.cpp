#include <mutex>
#include <optional>
#include <unordered_map>

#include "core/mutex.hpp"
#include "epilogue/graph.hpp"
#include "gemmsmith/plan.hpp"
#include "problem/validated.hpp"

namespace gemmsmith {
namespace {

/// The plans used lately. When the young generation is full it becomes the old one, and what that held is dropped.
/// Kernels outlive their plans, so a dropped plan is made again in microseconds.
class PlanCache {
 public:
  struct Key {
    const epilogue::Graph& graph;
    const problem::Signature& signature;
    const Options& options;

    std::size_t hash() const { return graph.hash ^ signature.hash(); }
    bool matches(const problem::Validated& problem) const {
      const epilogue::Graph& other = problem.epilogue.graph();
      return signature == problem.signature && options == problem.options &&
             (&graph == &other || (graph.name == other.name && graph.text == other.text));
    }
  };
  struct Entry {
    Problem problem;
    Plan plan;
  };

  std::optional<Plan> find(const Key& key) {
    const std::size_t hash = key.hash();
    const std::lock_guard lock(mutex_);
    if (const Entry* entry = find_in(young_, hash, key)) return entry->plan;
    if (const Entry* entry = find_in(old_, hash, key)) return add(hash, *entry);
    return std::nullopt;
  }

  Plan insert(const Key& key, const Entry& entry) {
    const std::lock_guard lock(mutex_);
    return add(key.hash(), entry);
  }

 private:
  using Generation = std::unordered_multimap<std::size_t, Entry>;
  static constexpr std::size_t generation_size = 2048;

  static const Entry* find_in(const Generation& generation, std::size_t hash, const Key& key) {
    for (auto [entry, end] = generation.equal_range(hash); entry != end; ++entry) {
      if (key.matches(entry->second.problem.validated())) return &entry->second;
    }
    return nullptr;
  }

  Plan add(std::size_t hash, Entry entry) {
    if (young_.size() == generation_size) old_ = std::exchange(young_, {});
    return young_.emplace(hash, std::move(entry))->second.plan;
  }

  Mutex mutex_;
  Generation young_;
  Generation old_;
};

}  // namespace

Plan Plan::cached(const Epilogue& epilogue, const Arguments& arguments, const Options& options) {
  static auto& cache = *new PlanCache;  // Never destroyed: other threads may still be calling as the process exits.
  thread_local problem::Signature signature;
  signature.assign(arguments);
  const PlanCache::Key key{epilogue.graph(), signature, options};
  if (const std::optional<Plan> plan = cache.find(key)) return *plan;
  const Problem problem(epilogue, arguments, options);
  return cache.insert(key, {problem, Plan(problem)});
}

}  // namespace gemmsmith
