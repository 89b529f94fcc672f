#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/mutex.hpp"
#include "cuda/runtime/gpu.hpp"
#include "cuda/tuning/session.hpp"

namespace gemmsmith {

/// All that a cached value depends on.
struct LayoutKey : std::vector<std::int64_t> {
  void add(std::string_view text) {
    push_back(std::ssize(text));
    const std::size_t start = size();
    resize(start + text.size() / sizeof(std::int64_t) + 1);
    text.copy(reinterpret_cast<char*>(data() + start), text.size());
  }

  struct Hash {
    std::size_t operator()(const LayoutKey& key) const {
      return std::hash<std::string_view>()({reinterpret_cast<const char*>(key.data()), key.size() * sizeof(key[0])});
    }
  };
};

/// What was prepared lately for calls, found by their tensors' layouts. A `Value` is cheap to copy.
///
/// When the young generation is full it becomes the old one, and what that held is dropped. Kernels outlive what uses
/// them, so a dropped value is made again in microseconds. Never destroy a cache, since other threads may still be
/// calling as the process exits: `static auto& cache = *new LayoutCache<Value>`.
template <class Value>
class LayoutCache {
 public:
  /// The value for `key`, from `make()` if it is new. That may change the key, use other caches, or throw.
  template <class Make>
  Value get(const LayoutKey& key, const Make& make) {
    if (std::optional<Value> found = find(key)) return *std::move(found);
    LayoutKey own = key;
    Value value = make();
    const std::lock_guard lock(mutex_);
    return add(std::move(own), std::move(value));
  }

 private:
  static constexpr std::size_t generation_size = 2048;

  std::optional<Value> find(const LayoutKey& key) {
    const std::lock_guard lock(mutex_);
    // Both only rise, so their sum changes whenever either does.
    if (const int count = cuda::emulation_count() + cuda::tuning::changes; count != change_count_) {
      change_count_ = count;
      young_.clear();
      old_.clear();
    }
    if (const auto found = young_.find(key); found != young_.end()) return found->second;
    if (const auto found = old_.find(key); found != old_.end()) return add(key, found->second);
    return std::nullopt;
  }

  Value add(LayoutKey key, Value value) {
    if (young_.size() == generation_size) old_ = std::exchange(young_, {});
    return young_.emplace(std::move(key), std::move(value)).first->second;
  }

  Mutex mutex_;
  int change_count_ = 0;
  std::unordered_map<LayoutKey, Value, LayoutKey::Hash> young_, old_;
};

}  // namespace gemmsmith
