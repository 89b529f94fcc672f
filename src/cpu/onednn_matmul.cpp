#include "cpu/onednn_matmul.hpp"

#include <array>
#include <map>
#include <memory>

#include "core/fail.hpp"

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
  X(dnnl_primitive_desc_destroy, (Handle))                                                               \
  X(dnnl_primitive_create, (Handle*, Handle))                                                            \
  X(dnnl_primitive_execute, (Handle, Handle, int, const Argument*))                                      \
  X(dnnl_primitive_destroy, (Handle))

constexpr int cpu_engine = 1;
constexpr unsigned in_order = 1;
constexpr int bfloat16_code = 2;
constexpr int float32_code = 3;
constexpr std::array roles = {/*source*/ 1, /*weights*/ 33, /*destination*/ 17};
constexpr std::size_t most_primitives = 64;

struct Api {
#define GEMMSMITH_DECLARE(symbol, parameters) int(*symbol) parameters = nullptr;
  GEMMSMITH_ONEDNN_FUNCTIONS(GEMMSMITH_DECLARE)
#undef GEMMSMITH_DECLARE
  Handle engine = nullptr;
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

/// Rows, columns, their two strides, and the type's code.
using Layout = std::array<std::int64_t, 5>;
using Layouts = std::array<Layout, 3>;

Layout layout_of(const Factor& factor, int type) {
  return {factor.rows, factor.columns, factor.column_major ? 1 : factor.stride, factor.column_major ? factor.stride : 1,
          type};
}

/// A primitive shares scratch memory with the others of its thread, so it runs only on the one that made it.
class Primitive {
 public:
  Primitive(const Layouts& layouts, bool add) {
    std::vector<Owned> descriptions;
    for (const Layout& layout : layouts) {
      descriptions.push_back(make(api.dnnl_memory_desc_create_with_strides, api.dnnl_memory_desc_destroy, 2, &layout[0],
                                  static_cast<int>(layout[4]), &layout[2]));
      memories_.push_back(
          make(api.dnnl_memory_create, api.dnnl_memory_destroy, descriptions.back().get(), api.engine, nullptr));
    }
    const Owned after = make(api.dnnl_post_ops_create, api.dnnl_post_ops_destroy);
    if (add) check(api.dnnl_post_ops_append_sum(after.get(), 1, 0, 0));
    const Owned attributes = make(api.dnnl_primitive_attr_create, api.dnnl_primitive_attr_destroy);
    check(api.dnnl_primitive_attr_set_post_ops(attributes.get(), after.get()));
    const Owned description =
        make(api.dnnl_matmul_primitive_desc_create, api.dnnl_primitive_desc_destroy, api.engine, descriptions[0].get(),
             descriptions[1].get(), nullptr, descriptions[2].get(), attributes.get());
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

}  // namespace

bool load_onednn_matmul(const SharedLibrary& library) {
#define GEMMSMITH_FIND(symbol, parameters) \
  if (!library.find(#symbol, api.symbol)) return false;
  GEMMSMITH_ONEDNN_FUNCTIONS(GEMMSMITH_FIND)
#undef GEMMSMITH_FIND
  return api.engine != nullptr || api.dnnl_engine_create(&api.engine, cpu_engine, 0) == 0;
}

void onednn_matmul(DType dtype, const Factor& a, const Factor& b, const Sums& sums, bool add) {
  thread_local std::map<std::pair<Layouts, bool>, Primitive> primitives;
  const int type = dtype == DType::bfloat16 ? bfloat16_code : float32_code;
  const Layouts layouts = {layout_of(a, type), layout_of(b, type),
                           Layout{a.rows, b.columns, sums.stride, 1, float32_code}};
  if (primitives.size() == most_primitives && !primitives.contains({layouts, add})) primitives.clear();
  primitives.try_emplace({layouts, add}, layouts, add).first->second.run({a.data, b.data, sums.data});
}

}  // namespace gemmsmith::cpu
