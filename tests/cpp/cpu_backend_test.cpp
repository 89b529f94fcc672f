// These tests build products by hand, to reach layouts and configs that the front end would choose for itself.
// Operands are small integers unless a test says otherwise, so results compare exactly. Those of oneDNN are
// skipped unless it is on the loader's path or in GEMMSMITH_LIBRARY_PATH.

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <list>
#include <random>
#include <thread>

#include "core/cpu_features.hpp"
#include "core/environment.hpp"
#include "core/number_formats.hpp"
#include "core/shared_library.hpp"
#include "cpu/backend.hpp"
#include "cpu/onednn.hpp"
#include "cpu/tiled_product.hpp"
#include "gemmsmith/error.hpp"

namespace gemmsmith::cpu {
namespace {

using epilogue::Instruction;
using problem::Matrix;
using problem::Slot;
using Kind = Instruction::Kind;
using Index = std::int64_t;

enum class Layout : std::uint8_t { rows, columns, padded, reversed, scattered, one_row, one_column };
constexpr Layout writable_layouts[] = {Layout::rows, Layout::columns, Layout::padded, Layout::reversed,
                                       Layout::scattered};

std::pair<Index, Index> strides_of(Layout layout, Index rows, Index columns) {
  switch (layout) {
    case Layout::rows: return {columns, 1};
    case Layout::columns: return {1, rows};
    case Layout::padded: return {columns + 3, 1};
    case Layout::reversed: return {-columns, -1};
    case Layout::scattered: return {2, 2 * rows + 1};
    case Layout::one_row: return {0, 1};
    default: return {1, 0};
  }
}

struct Shape {
  const char* why;
  Index batch, m, n, k;
};

/// A product, its memory, and a naive way to read and write that memory.
class Call {
 public:
  explicit Call(const Shape& shape, DType dtype = DType::float32, Layout a = Layout::rows, Layout b = Layout::rows,
                int lanes = 1, bool interleaved = false)
      : batch_(shape.batch) {
    product.batch = batch_ > 1 ? Dims{batch_} : Dims{};
    product.rows = shape.m;
    product.width = shape.n;
    product.depth = shape.k;
    product.epilogue.acc_lanes = lanes;
    product.epilogue.acc_interleaved = interleaved;
    product.a = allocate(Slot::a, dtype, shape.m, shape.k, a);
    whole_b_ = allocate(Slot::b, dtype, shape.k, shape.n * lanes, b);
    for (int panel = 0; panel < (interleaved ? 1 : lanes); ++panel) {
      product.b.push_back(whole_b_);
      product.b.back().columns = interleaved ? shape.n * lanes : shape.n;
      product.b.back().offset += panel * shape.n * whole_b_.column_stride * size_of(dtype);
    }
    randomise(product.a);
    randomise(whole_b_);
  }

  int emit(const Instruction& instruction) {
    product.epilogue.code.push_back(instruction);
    return static_cast<int>(product.epilogue.code.size()) - 1;
  }
  int acc(int lane = 0) { return emit({.kind = Kind::acc, .lane = lane}); }
  int constant(float value) { return emit({.kind = Kind::constant, .bits = std::bit_cast<std::uint32_t>(value)}); }
  int apply(std::string_view name, const std::vector<int>& operands) {
    Instruction instruction{.kind = Kind::primitive};
    std::vector<epilogue::Type> types;
    for (const int operand : operands) {
      instruction.operands[types.size()] = operand;
      types.push_back(product.epilogue.code[operand].type);
    }
    instruction.primitive = epilogue::find_primitive(name, types);
    instruction.type = instruction.primitive->result();
    return emit(instruction);
  }
  /// Adds a port, and returns its first lane's value. The other lanes' follow.
  int input(DType dtype, Layout layout = Layout::rows, int lanes = 1, bool on_host = false) {
    const int port = static_cast<int>(product.inputs.size());
    product.inputs.push_back(allocate(Slot::first_input + port, dtype, product.rows, product.width * lanes, layout));
    randomise(product.inputs.back());
    product.epilogue.inputs.push_back({.argument = port, .lanes = lanes, .dtype = dtype, .on_host = on_host});
    const int first = static_cast<int>(product.epilogue.code.size());
    for (int lane = 0; lane < lanes; ++lane) {
      emit({.kind = Kind::input, .type = epilogue::type_of(dtype), .port = port, .lane = lane});
    }
    return first;
  }
  void output(const std::vector<int>& values, DType dtype = DType::float32, Layout layout = Layout::rows) {
    const int index = static_cast<int>(product.outputs.size());
    const int lanes = static_cast<int>(values.size());
    product.outputs.push_back(allocate(Slot::first_output + index, dtype, product.rows, product.width * lanes, layout));
    product.epilogue.stores.push_back({{.argument = index, .lanes = lanes, .dtype = dtype}, values});
  }

  void run(const std::string& config = {}) const { prepare(product, {.config = config})->run(bindings, nullptr); }

  double sum(Index e, Index i, Index column) const {
    double total = 0;
    for (Index k = 0; k < product.depth; ++k) total += get(product.a, e, i, k) * get(whole_b_, e, k, column);
    return total;
  }
  double in(int port, Index e, Index i, Index j) const { return get(product.inputs[port], e, i, j); }

  /// Checks every element of an output, and that the poison between and around them is intact.
  void expect(int index, const std::function<double(Index, Index, Index)>& wanted) const {
    const Matrix& out = product.outputs[index];
    std::vector<std::byte> rest = memory_[out.slot];
    Index wrong = 0;
    for_each(out, [&](Index e, Index i, Index j) {
      if (get(out, e, i, j) != wanted(e, i, j) && wrong++ == 0) {
        ADD_FAILURE() << "(" << e << ", " << i << ", " << j << ") is " << get(out, e, i, j) << ", not "
                      << wanted(e, i, j);
      }
      std::fill_n(rest.begin() + (address(out, e, i, j) - memory_[out.slot].data()), size_of(out.dtype), poison);
    });
    EXPECT_EQ(std::ranges::count(rest, poison), std::ssize(rest));
  }
  void expect_product() const {
    expect(0, [&](Index e, Index i, Index j) { return sum(e, i, j); });
  }
  const std::vector<std::byte>& output_bytes() const { return memory_[Slot::first_output]; }

  /// Gives the operands values whose sums round, so that the order of a sum shows in its bits.
  void make_inexact() {
    randomise(product.a, 0.37);
    randomise(whole_b_, 0.91);
  }
  /// Moves an operand by one element, to another alignment.
  void shift(int slot) {
    const int size = size_of(product.a.dtype);
    std::shift_right(memory_[slot].begin(), memory_[slot].end(), size);
    bindings[slot].data += size;
  }
  template <class Element>
  Element& element(const Matrix& matrix, Index e, Index i, Index j) const {
    return *reinterpret_cast<Element*>(address(matrix, e, i, j));
  }

  problem::Product product;
  problem::Bindings bindings;

 private:
  static constexpr std::byte poison{0xFF};

  Matrix allocate(int slot, DType dtype, Index rows, Index columns, Layout layout) {
    const auto [down, across] = strides_of(layout, rows, columns);
    const Index span = std::max<Index>(rows - 1, 0) * std::abs(down) + columns * std::max<Index>(std::abs(across), 1);
    constexpr Index guard = 64;
    memory_[slot].assign((batch_ * span + 2 * guard) * size_of(dtype), poison);
    bindings[slot].data = memory_[slot].data() + guard * size_of(dtype);
    return {.slot = slot,
            .offset = layout == Layout::reversed ? (span - 1) * size_of(dtype) : 0,
            .dtype = dtype,
            .rows = rows,
            .columns = columns,
            .row_stride = rows == 1 ? 0 : down,
            .column_stride = columns == 1 ? 0 : across,
            .batch_strides = batch_ > 1 ? Dims{span} : Dims{}};
  }

  std::byte* address(const Matrix& matrix, Index e, Index i, Index j) const {
    const Index offset = (e > 0 ? e * matrix.batch_strides[0] : 0) + i * matrix.row_stride + j * matrix.column_stride;
    return matrix.data(bindings) + offset * size_of(matrix.dtype);
  }

  void for_each(const Matrix& matrix, const std::function<void(Index, Index, Index)>& visit) const {
    for (Index e = 0; e < batch_; ++e) {
      for (Index i = 0; i < matrix.rows; ++i) {
        for (Index j = 0; j < matrix.columns; ++j) visit(e, i, j);
      }
    }
  }

  double get(const Matrix& matrix, Index e, Index i, Index j) const {
    switch (matrix.dtype) {
      case DType::float32: return element<float>(matrix, e, i, j);
      case DType::bfloat16: return from_bfloat16(element<std::uint16_t>(matrix, e, i, j));
      case DType::float16: return from_float16(element<std::uint16_t>(matrix, e, i, j));
      case DType::float64: return element<double>(matrix, e, i, j);
      case DType::int32: return element<std::int32_t>(matrix, e, i, j);
      case DType::int64: return static_cast<double>(element<std::int64_t>(matrix, e, i, j));
      default: return element<std::uint8_t>(matrix, e, i, j);
    }
  }

  void randomise(const Matrix& matrix, double scale = 1) {
    for_each(matrix, [&](Index e, Index i, Index j) {
      const auto value = static_cast<float>((static_cast<int>(random_() % 7) - 3) * scale);
      switch (matrix.dtype) {
        case DType::float32: element<float>(matrix, e, i, j) = value; break;
        case DType::bfloat16: element<std::uint16_t>(matrix, e, i, j) = to_bfloat16(value); break;
        case DType::float16: element<std::uint16_t>(matrix, e, i, j) = to_float16(value); break;
        case DType::float64: element<double>(matrix, e, i, j) = value; break;
        case DType::int32: element<std::int32_t>(matrix, e, i, j) = static_cast<int>(value); break;
        case DType::int64: element<std::int64_t>(matrix, e, i, j) = static_cast<int>(value); break;
        default: element<std::uint8_t>(matrix, e, i, j) = static_cast<int>(value); break;
      }
    });
  }

  Index batch_;
  Matrix whole_b_;
  std::array<std::vector<std::byte>, Slot::count> memory_;
  std::minstd_rand random_;
};

constexpr Shape shapes[] = {
    {"one element", 1, 1, 1, 1},
    {"an empty sum", 2, 19, 21, 0},
    {"an outer product", 1, 40, 50, 1},
    {"many tiny matrices, in several tasks", 1000, 3, 5, 2},
    {"ragged tiles and blocks of K", 1, 131, 70, 270},
    {"one row, several tiles", 1, 1, 4200, 70},
    {"one column, several tiles", 2, 4200, 1, 20},
    {"a few rows, several tiles", 1, 6, 1100, 70},
    {"a few rows, K split", 1, 3, 40, 12001},
    {"one small tile, K split", 2, 9, 11, 16003},
    {"a dot product, K split", 1, 1, 1, 250001},
};
constexpr Shape several_strips = {"several strips", 2, 37, 45, 6};
constexpr Shape several_tasks = {"several tasks", 1, 130, 140, 250};

/// Each test runs once per config, and is skipped for one that this machine lacks.
class CpuBackend : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (std::ranges::count(config_names(), GetParam()) == 0) GTEST_SKIP() << onednn().detail;
    set_thread_count(3);
  }
  void TearDown() override { set_thread_count(threads_before_); }

 private:
  int threads_before_ = thread_count();
};
INSTANTIATE_TEST_SUITE_P(, CpuBackend, testing::Values("cpu-eigen", "cpu-onednn"),
                         [](const auto& info) { return std::string(info.param + std::strlen("cpu-")); });

TEST_P(CpuBackend, MultipliesEveryShapeTypeAndMajor) {
  for (const Shape& shape : shapes) {
    for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
      for (int majors = 0; majors < 4; ++majors) {
        SCOPED_TRACE(testing::Message() << shape.why << ", " << to_string(dtype) << ", majors " << majors);
        Call call(shape, dtype, Layout(majors % 2), Layout(majors / 2));
        call.output({call.acc()});
        call.run(GetParam());
        call.expect_product();
      }
    }
  }
}

TEST_P(CpuBackend, TakesOperandsAndOutputsOfAnyStrides) {
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    for (int layouts = 0; layouts < 7 * 7; ++layouts) {
      SCOPED_TRACE(testing::Message() << to_string(dtype) << ", layouts " << layouts);
      Call call(several_strips, dtype, Layout(layouts % 7), Layout(layouts / 7));
      call.output({call.acc()}, dtype, writable_layouts[layouts % 5]);
      call.run(GetParam());
      call.expect_product();
    }
  }
}

TEST_P(CpuBackend, FindsEachLaneInPanelsAndInInterleavedColumns) {
  for (const Shape& shape : {several_strips, Shape{"several tiles", 1, 5, 600, 9}, Shape{"K split", 1, 2, 5, 20000}}) {
    for (const bool interleaved : {false, true}) {
      for (const int lanes : {2, 4}) {
        SCOPED_TRACE(testing::Message() << shape.why << ", " << lanes << " lanes, interleaved " << interleaved);
        Call call(shape, DType::bfloat16, Layout::rows, Layout(lanes / 4), lanes, interleaved);
        const int pair = call.input(DType::float16, Layout::columns, 2);
        call.output({call.apply("+", {call.acc(lanes - 1), pair}), call.apply("+", {call.acc(0), pair + 1})});
        call.run(GetParam());
        call.expect(0, [&](Index e, Index i, Index j) {
          const Index lane = j % 2 == 0 ? lanes - 1 : 0;
          return call.sum(e, i, interleaved ? j / 2 * lanes + lane : lane * shape.n + j / 2) + call.in(0, e, i, j);
        });
      }
    }
  }
}

TEST_P(CpuBackend, BitsDependOnNeitherThreadsNorAlignment) {
  for (const Shape& shape : shapes) {
    for (int majors = 0; majors < 4; ++majors) {
      SCOPED_TRACE(testing::Message() << shape.why << ", majors " << majors);
      Call call(shape, DType::float32, Layout(majors % 2), Layout(majors / 2));
      call.make_inexact();
      call.output({call.acc()});
      set_thread_count(1);
      call.run(GetParam());
      const std::vector<std::byte> first = call.output_bytes();
      for (const int threads : {2, 3, 8}) {
        set_thread_count(threads);
        call.shift(threads % 2 == 0 ? Slot::a : Slot::b);
        call.run(GetParam());
        EXPECT_TRUE(call.output_bytes() == first) << threads << " threads";
      }
    }
  }
}

TEST_P(CpuBackend, ServesEightCallersAtOnce) {
  std::list<Call> calls;
  {
    std::vector<std::jthread> callers;
    for (int i = 0; i < 8; ++i) {
      Call& call = calls.emplace_back(i % 2 == 0 ? several_tasks : Shape{"K split", 1, 9, 11, 32000});
      call.output({call.acc()});
      callers.emplace_back([&call] { call.run(GetParam()); });
    }
  }
  for (const Call& call : calls) call.expect_product();
}

TEST_P(CpuBackend, RunsInTheChildOfAFork) {
  Call call(several_tasks);
  call.output({call.acc()});
  call.run(GetParam());
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    call.make_inexact();
    const std::vector<std::byte> before = call.output_bytes();
    call.run(GetParam());
    _exit(call.output_bytes() != before ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_P(CpuBackend, ReachesPastThirtyTwoBitOffsets) {
  constexpr Index stride = Index{1} << 30, bytes = 5 * stride * 4;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) GTEST_SKIP() << "no room for a sparse mapping of 20 GiB";
  Call call({"rows far apart", 1, 5, 64, 64});
  call.output({call.acc()});
  call.run(GetParam());
  Call far = call;  // B is still the original's.
  far.bindings[Slot::a].data = static_cast<std::byte*>(memory);
  far.bindings[Slot::first_output].data = static_cast<std::byte*>(memory) + 1024;
  far.product.a.row_stride = far.product.outputs[0].row_stride = stride;
  for (Index i = 0; i < 5; ++i) {
    std::copy_n(&call.element<float>(call.product.a, 0, i, 0), 64, &far.element<float>(far.product.a, 0, i, 0));
  }
  far.run(GetParam());
  call.expect(0, [&](Index e, Index i, Index j) { return far.element<float>(far.product.outputs[0], e, i, j); });
  call.expect_product();
  munmap(memory, bytes);
}

TEST(CpuProduct, TheBaselineBuildOfEigenIsRightToo) {
  for (const Shape& shape : shapes) {
    for (int majors = 0; majors < 4; ++majors) {
      SCOPED_TRACE(testing::Message() << shape.why << ", majors " << majors);
      Call call(shape, DType::float32, Layout(majors % 2), Layout(majors / 2));
      call.output({call.acc()});
      TiledProduct(call.product, {.name = "baseline", .float32 = eigen_multiply}).run(call.bindings, nullptr);
      call.expect_product();
    }
  }
}

TEST(CpuProduct, NativeProductsGetNoWidenedBlocks) {
  const Multiply refuse = [](const Factor&, const Factor&, const Sums&, bool) { throw Error("widened"); };
  const NativeProducts native = onednn().native;
  if (native.float32 == nullptr) GTEST_SKIP() << "needs AVX-512 and oneDNN 3: " << onednn().detail;
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    for (const Shape& shape : {Shape{"packed", 2, 70, 83, 1101}, Shape{"row by row", 2, 2, 83, 1101}}) {
      for (int majors = 0; majors < 4; ++majors) {
        SCOPED_TRACE(testing::Message() << shape.why << ", " << to_string(dtype) << ", majors " << majors);
        Call call(shape, dtype, Layout(majors % 2), Layout(majors / 2));
        call.output({call.acc()});
        TiledProduct(call.product, {.name = "native", .float32 = refuse, .native = native}).run(call.bindings, nullptr);
        call.expect_product();
      }
    }
  }
}

// A product that fails its check at first use is left out silently, which would show only as a slow call.
TEST(CpuProduct, OneDnn3TakesPackedWeightsWhereTheCpuCan) {
  if (!onednn().detail.starts_with("3.") || instruction_set() != InstructionSet::avx512 ||
      environment("ONEDNN_MAX_CPU_ISA")) {
    GTEST_SKIP() << "needs AVX-512 and oneDNN 3: " << onednn().detail;
  }
  EXPECT_NE(onednn().native.float32, nullptr);
#ifdef __x86_64__
  EXPECT_EQ(onednn().native.bfloat16 != nullptr, __builtin_cpu_supports("avx512bf16") != 0);
#endif
}

TEST(CpuProduct, LeavesTheCallersOpenMpSettingAlone) {
  const bool has_onednn = onednn().float32 != nullptr;
  const auto openmp = SharedLibrary::already_loaded("libgomp.so.1");
  if (!has_onednn || !openmp) GTEST_SKIP() << "needs oneDNN over libgomp: " << onednn().detail;
  int (*get_threads)() = nullptr;
  void (*set_threads)(int) = nullptr;
  ASSERT_TRUE(openmp->find("omp_get_max_threads", get_threads) && openmp->find("omp_set_num_threads", set_threads));
  set_threads(5);
  Call call(several_strips);
  call.output({call.acc()});
  call.run("cpu-onednn");
  EXPECT_EQ(get_threads(), 5);
}

TEST(CpuProduct, SkinnyShapesAreSharedOutAndSmallOnesAreNot) {
  const auto tasks = [](Index m, Index n, Index k, Layout b) {
    problem::Product product = Call({"", 1, 2, 2, 2}, DType::float32, Layout::rows, b).product;
    product.rows = m;
    product.width = n;
    product.depth = k;
    const Tiling tiling = choose_tiling(product);
    return tiling.count * tiling.splits / tiling.per_task;
  };
  for (const Layout b : {Layout::rows, Layout::columns}) {
    EXPECT_GE(tasks(1, 4096, 4096, b), 16);
    EXPECT_GE(tasks(16, 4096, 4096, b), 16);
    EXPECT_GE(tasks(8, 8, 1'000'000, b), 16);
    EXPECT_EQ(tasks(1, 256, 256, b), 1);
    EXPECT_EQ(tasks(100, 100, 100, b), 1);
  }
}

TEST(CpuProduct, ExplainsItsConfigAndRefusesUnknownOnes) {
  Call call(several_tasks);
  call.output({call.acc()});
  const Explanation chosen = explain(call.product, {});
  EXPECT_EQ(chosen.steps.at(0).config, chosen.menu.back());
  EXPECT_EQ(explain(call.product, {.config = "cpu-eigen"}).steps.at(0).config, "cpu-eigen");
  try {
    call.run("fastest");
    FAIL() << "an unknown config ran";
  } catch (const InvalidArgument& error) {
    for (const std::string& name : chosen.menu) EXPECT_NE(std::string(error.what()).find(name), std::string::npos);
  }
}

TEST(CpuEpilogue, ReadsEveryTypeInEveryLayout) {
  for (const DType dtype :
       {DType::float32, DType::bfloat16, DType::float16, DType::float64, DType::int32, DType::int64, DType::boolean}) {
    for (int layout = 0; layout < 7; ++layout) {
      SCOPED_TRACE(testing::Message() << to_string(dtype) << ", layout " << layout);
      Call call(several_strips);
      const int value = call.input(dtype, Layout(layout));
      const DType stored = dtype == DType::float64 ? DType::float32 : dtype == DType::int64 ? DType::int32 : dtype;
      call.output({value}, stored, writable_layouts[(layout + 2) % 5]);
      call.run();
      call.expect(0, [&](Index e, Index i, Index j) {
        return dtype == DType::boolean ? (call.in(0, e, i, j) != 0 ? 1 : 0) : call.in(0, e, i, j);
      });
    }
  }
}

TEST(CpuEpilogue, SaturatesWideIntegersAndReadsHostNumbers) {
  Call call({"", 1, 1, 2, 1});
  call.output({call.input(DType::int64)}, DType::int32);
  call.output({call.input(DType::int32, Layout::rows, 1, true)}, DType::int32);
  call.output({call.input(DType::float32, Layout::rows, 1, true)});
  call.element<Index>(call.product.inputs[0], 0, 0, 0) = Index{1} << 32;
  call.element<Index>(call.product.inputs[0], 0, 0, 1) = INT64_MIN;
  call.bindings[Slot::first_input + 1] = {.integer = -7};
  call.bindings[Slot::first_input + 2] = {.real = 2.5F};
  call.run();
  call.expect(0, [](Index, Index, Index j) { return j == 0 ? INT32_MAX : INT32_MIN; });
  call.expect(1, [](Index, Index, Index) { return -7; });
  call.expect(2, [](Index, Index, Index) { return 2.5; });
}

TEST(CpuEpilogue, NumbersRowsAndColumnsAcrossTiles) {
  for (const Layout layout : {Layout::rows, Layout::columns}) {
    Call call({"several tiles", 2, 530, 540, 1});
    const auto index = [&](Kind kind) { return call.emit({.kind = kind, .type = epilogue::Type::integer}); };
    const int position =
        call.apply("+", {call.apply("*", {index(Kind::row), index(Kind::width)}), index(Kind::column)});
    call.output({position}, DType::int32, layout);
    call.run();
    call.expect(0, [](Index, Index i, Index j) { return i * 540 + j; });
  }
}

TEST(CpuEpilogue, TwoTensorsMaySwapInPlace) {
  Call call(several_tasks);
  const int x = call.input(DType::float32);
  const int y = call.input(DType::float32);
  call.output({call.apply("+", {y, call.acc()})});
  call.output({x});
  call.run();
  problem::Product in_place = call.product;
  in_place.outputs = in_place.inputs;
  prepare(in_place, {})->run(call.bindings, nullptr);
  for (const int index : {0, 1}) call.expect(index, [&](Index e, Index i, Index j) { return call.in(index, e, i, j); });
}

TEST(CpuEpilogue, ALongChainKeepsItsHoistedValuesAndFewRegisters) {
  Call call(several_strips);
  const int bias = call.input(DType::float32, Layout::one_row);
  const int step = call.apply("*", {call.apply("+", {bias, call.constant(1)}), call.constant(2)});
  int value = call.acc();
  for (int i = 0; i < 1000; ++i) value = call.apply("+", {value, i % 2 == 0 ? step : bias});
  call.output({value});
  call.output({step});
  call.run();
  call.expect(0, [&](Index e, Index i, Index j) { return call.sum(e, i, j) + 1500 * call.in(0, e, i, j) + 1000; });
  call.expect(1, [&](Index e, Index i, Index j) { return 2 * call.in(0, e, i, j) + 2; });
  EXPECT_EQ(arrange(call.product).hoisted.size(), 5);
  EXPECT_LE(arrange(call.product).registers, 4);
}

}  // namespace
}  // namespace gemmsmith::cpu
