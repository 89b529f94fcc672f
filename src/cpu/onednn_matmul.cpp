#include "cpu/onednn_matmul.hpp"

#include <array>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "core/fail.hpp"
#include "core/mutex.hpp"

namespace gemmsmith::cpu {
namespace {

using Handle = void*;
using Owned = std::unique_ptr<void, int (*)(Handle)>;

struct Argument {
  int role;
  Handle memory;
};

// X(symbol, parameters). Each returns a status, which is 0 for success.
#define GEMMSMITH_ONEDNN_FUNCTIONS(X)                                                                    \
  X(dnnl_engine_create, (Handle*, int, std::size_t))                                                     \
  X(dnnl_stream_create, (Handle*, Handle, unsigned))                                                     \
  X(dnnl_stream_destroy, (Handle))                                                                       \
  X(dnnl_memory_desc_create_with_strides, (Handle*, int, const std::int64_t*, int, const std::int64_t*)) \
  X(dnnl_memory_desc_create_with_tag, (Handle*, int, const std::int64_t*, int, int))                     \
  X(dnnl_memory_desc_destroy, (Handle))                                                                  \
  X(dnnl_memory_create, (Handle*, Handle, Handle, void*))                                                \
  X(dnnl_memory_set_data_handle, (Handle, void*))                                                        \
  X(dnnl_memory_destroy, (Handle))                                                                       \
  X(dnnl_post_ops_create, (Handle*))                                                                     \
  X(dnnl_post_ops_append_sum, (Handle, float, std::int32_t, int))                                        \
  X(dnnl_post_ops_destroy, (Handle))                                                                     \
  X(dnnl_primitive_attr_create, (Handle*))                                                               \
  X(dnnl_primitive_attr_set_post_ops, (Handle, Handle))                                                  \
  X(dnnl_primitive_attr_destroy, (Handle))                                                               \
  X(dnnl_matmul_primitive_desc_create, (Handle*, Handle, Handle, Handle, Handle, Handle, Handle))        \
  X(dnnl_primitive_desc_query, (Handle, int, int, void*))                                                \
  X(dnnl_primitive_desc_next_impl, (Handle))                                                             \
  X(dnnl_primitive_desc_destroy, (Handle))                                                               \
  X(dnnl_primitive_create, (Handle*, Handle))                                                            \
  X(dnnl_primitive_execute, (Handle, Handle, int, const Argument*))                                      \
  X(dnnl_primitive_destroy, (Handle))

constexpr int cpu_engine = 1;
constexpr unsigned in_order = 1;
constexpr int bfloat16_code = 2;
constexpr int float32_code = 3;
constexpr int implementation_name = 8;
constexpr std::array roles = {/*source*/ 1, /*weights*/ 33, /*destination*/ 17};
constexpr std::size_t most_primitives = 512;

struct Api {
#define GEMMSMITH_DECLARE(symbol, parameters) int(*symbol) parameters = nullptr;
  GEMMSMITH_ONEDNN_FUNCTIONS(GEMMSMITH_DECLARE)
#undef GEMMSMITH_DECLARE
  Handle engine = nullptr;
  /// The layouts of packed weights.
  int float32_tag = 0;
  int bfloat16_tag = 0;
};
Api api;

void check(int status) {
  if (status != 0) fail<Error>("oneDNN failed with status {}. Pass config=\"cpu-eigen\" to do without it.", status);
}

template <class Create, class... Arguments>
Owned make(Create create, int (*destroy)(Handle), Arguments... arguments) {
  Handle handle = nullptr;
  check(create(&handle, arguments...));
  return {handle, destroy};
}

/// The numbers of layouts change between versions, and their names do not. It is 0 if there is no such layout.
int tag_named(const char* (*name_of)(int), std::string_view name) {
  for (int tag = 1; !std::string_view(name_of(tag)).starts_with("unknown"); ++tag) {
    if (name_of(tag) == name) return tag;
  }
  return 0;
}

struct MatmulShape {
  DType dtype;
  std::int64_t m, n, k;
  bool a_column_major;
  bool add;
  /// Both are 0 for packed weights.
  std::int64_t b_row_stride = 0;
  std::int64_t b_column_stride = 0;

  bool is_packed() const { return b_row_stride == 0; }
  auto operator<=>(const MatmulShape&) const = default;
};

/// Those of the source, the weights and the destination. Version 3.2 has its fast kernels only for ones without gaps.
std::array<Owned, 3> describe(const MatmulShape& shape) {
  using Pair = std::array<std::int64_t, 2>;
  const auto [dtype, m, n, k, a_column_major, add, b_row_stride, b_column_stride] = shape;
  const int type = dtype == DType::bfloat16 ? bfloat16_code : float32_code;
  const int tag = dtype == DType::bfloat16 ? api.bfloat16_tag : api.float32_tag;
  const auto strided = [](const Pair& sizes, int code, const Pair& strides) {
    return make(api.dnnl_memory_desc_create_with_strides, api.dnnl_memory_desc_destroy, 2, sizes.data(), code,
                strides.data());
  };
  return {strided({m, k}, type, a_column_major ? Pair{1, m} : Pair{k, 1}),
          shape.is_packed() ? make(api.dnnl_memory_desc_create_with_tag, api.dnnl_memory_desc_destroy, 2,
                                   Pair{k, n}.data(), type, tag)
                            : strided({k, n}, type, {b_row_stride, b_column_stride}),
          strided({m, n}, float32_code, {n, 1})};
}

bool is_named(Handle description, std::string_view part) {
  const char* name = nullptr;
  check(api.dnnl_primitive_desc_query(description, implementation_name, 0, static_cast<void*>(&name)));
  return std::string_view(name).find(part) != std::string_view::npos;
}

/// A primitive shares scratch memory with the others of its thread, so it runs only on the one that made it.
class Primitive {
 public:
  explicit Primitive(const MatmulShape& shape) {
    // oneDNN locks its cache of kernels, which the child of a fork must not find locked.
    static Mutex creating;
    const std::scoped_lock lock(creating);
    const std::array<Owned, 3> descriptions = describe(shape);
    for (const Owned& description : descriptions)
      memories_.push_back(
          make(api.dnnl_memory_create, api.dnnl_memory_destroy, description.get(), api.engine, nullptr));
    const Owned after = make(api.dnnl_post_ops_create, api.dnnl_post_ops_destroy);
    if (shape.add) check(api.dnnl_post_ops_append_sum(after.get(), 1, 0, 0));
    const Owned attributes = make(api.dnnl_primitive_attr_create, api.dnnl_primitive_attr_destroy);
    check(api.dnnl_primitive_attr_set_post_ops(attributes.get(), after.get()));
    const Owned description =
        make(api.dnnl_matmul_primitive_desc_create, api.dnnl_primitive_desc_destroy, api.engine, descriptions[0].get(),
             descriptions[1].get(), nullptr, descriptions[2].get(), attributes.get());
    // Only the implementation over BLAS has a matrix-vector kernel. Those before it would copy the weights.
    while (!shape.is_packed() && !is_named(description.get(), "gemm:jit"))
      check(api.dnnl_primitive_desc_next_impl(description.get()));
    primitive_ = make(api.dnnl_primitive_create, api.dnnl_primitive_destroy, description.get());
  }

  void run(const std::array<const void*, 3>& data) const {
    std::array<Argument, 3> arguments{};
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      check(api.dnnl_memory_set_data_handle(memories_[i].get(), const_cast<void*>(data[i])));
      arguments[i] = {roles[i], memories_[i].get()};
    }
    check(api.dnnl_primitive_execute(primitive_.get(), stream_.get(), arguments.size(), arguments.data()));
  }

 private:
  Owned stream_ = make(api.dnnl_stream_create, api.dnnl_stream_destroy, api.engine, in_order);
  std::vector<Owned> memories_;
  Owned primitive_{nullptr, nullptr};
};

const Primitive& primitive_for(const MatmulShape& shape) {
  thread_local std::map<MatmulShape, Primitive> primitives;
  if (primitives.size() == most_primitives && !primitives.contains(shape)) primitives.clear();
  return primitives.try_emplace(shape, shape).first->second;
}

}  // namespace

bool load_onednn_matmul(const SharedLibrary& library) {
#define GEMMSMITH_FIND(symbol, parameters) \
  if (!library.find(#symbol, api.symbol)) return false;
  GEMMSMITH_ONEDNN_FUNCTIONS(GEMMSMITH_FIND)
#undef GEMMSMITH_FIND
  const char* (*name_of)(int) = nullptr;
  if (!library.find("dnnl_fmt_tag2str", name_of)) return false;
  api.float32_tag = tag_named(name_of, "BA16a64b");
  api.bfloat16_tag = tag_named(name_of, "BA16a64b2a");
  return api.engine != nullptr || api.dnnl_engine_create(&api.engine, cpu_engine, 0) == 0;
}

void onednn_matmul(DType dtype, const Factor& a, const void* b, std::int64_t columns, float* sums, bool add) {
  primitive_for({dtype, a.rows, columns, a.columns, a.column_major, add}).run({a.data, b, sums});
}

void onednn_row_matmul(const void* a, const Factor& b, float* sums, bool add) {
  primitive_for(
      {DType::bfloat16, 1, b.columns, b.rows, false, add, b.column_major ? 1 : b.stride, b.column_major ? b.stride : 1})
      .run({a, b.data, sums});
}

}  // namespace gemmsmith::cpu
