#include "cuda/runtime/context.hpp"

#include <bit>
#include <mutex>
#include <utility>
#include <vector>

#include "cuda/runtime/gpu.hpp"

namespace gemmsmith::cuda {
namespace {

/// Zeroed memory of the current context, or null. It waits for none of the caller's streams, and needs no SM.
void* allocate_zeros(std::size_t bytes) {
  const Driver& api = driver();
  Address address = 0;
  if (api.cuMemAlloc_v2(&address, bytes) != 0) return nullptr;
  const std::vector<std::byte> zeros(bytes);
  Handle stream = nullptr;
  const bool is_zeroed = api.cuStreamCreate(&stream, constant::stream_non_blocking) == 0 &&
                         api.cuMemcpyAsync(address, std::bit_cast<Address>(zeros.data()), bytes, stream) == 0 &&
                         api.cuStreamSynchronize(stream) == 0;
  if (stream != nullptr) api.cuStreamDestroy_v2(stream);
  if (!is_zeroed) api.cuMemFree_v2(address);
  return is_zeroed ? std::bit_cast<void*>(address) : nullptr;
}

}  // namespace

Context& Context::of(Stream stream) {
  Handle handle = nullptr;
  check(driver().cuStreamGetCtx(stream, &handle), "asking for a stream's context");
  return with_handle(handle);
}

Context& Context::current() {
  Handle handle = nullptr;
  check(driver().cuCtxGetCurrent(&handle), "asking for the current context");
  return with_handle(handle);
}

Context& Context::with_handle(Handle handle) {
  using Key = std::pair<Handle, unsigned long long>;
  Key key{handle, 0};
  check(driver().cuCtxGetId(handle, &key.second), "asking about a context");
  thread_local std::pair<Key, Context*> last;
  if (last.second != nullptr && last.first == key) return *last.second;
  static Mutex mutex;
  static auto& contexts = *new std::map<Key, Context>;
  const std::lock_guard lock(mutex);
  last = {key, &contexts.try_emplace(key, key.first).first->second};
  return *last.second;
}

std::uint32_t* Context::counters_for(Stream stream, std::size_t count) {
  unsigned long long id = 0;
  const bool is_captured = is_capturing(stream);
  if (!is_captured) check(driver().cuStreamGetId(stream, &id), "asking about a stream");
  const std::lock_guard lock(mutex_);
  if (is_captured) return take_counters(count).data();
  std::span<std::uint32_t>& own = counters_[id];
  if (own.size() < count) own = take_counters(std::bit_ceil(count));
  return own.data();
}

std::span<std::uint32_t> Context::take_counters(std::size_t count) {
  constexpr std::size_t batch = 1 << 16;
  if (unused_counters_.size() < count) {
    const CurrentContext current(*this);
    const RelaxedCapture relaxed;
    void* memory = allocate_zeros(batch * sizeof(std::uint32_t));
    if (memory == nullptr) return {};
    unused_counters_ = {static_cast<std::uint32_t*>(memory), batch};
  }
  return std::exchange(unused_counters_, unused_counters_.subspan(count)).first(count);
}

bool is_capturing(Stream stream) {
  int status = 0;
  // The default stream gives an error while a stream that it waits for is being captured.
  return driver().cuStreamIsCapturing(stream, &status) != 0 || status != 0;
}

}  // namespace gemmsmith::cuda
