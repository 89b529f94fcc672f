// Runs every kind of call on small integers, whose results are exact. The argument is cpu, cuda, or mock for a driver
// that runs no kernel.

#include <dlfcn.h>

#include "check.h"

enum { M = 24, N = 32, K = 128, E = 2, most_bytes = 1 << 16 };

static int device, compares;
static void* stream;
static int (*allocate_on_gpu)(void**, size_t);
static int (*copy_on_gpu)(void*, const void*, size_t);

#define LOAD(function, name) CHECK((*(void**)& function = dlsym(driver, name)) != NULL)

static void open_gpu(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context = NULL;
  int (*initialize)(unsigned), (*retain)(void**, int), (*push)(void*), (*create_stream)(void**, unsigned);
  CHECK(driver != NULL);
  LOAD(initialize, "cuInit");
  LOAD(retain, "cuDevicePrimaryCtxRetain");
  LOAD(push, "cuCtxPushCurrent_v2");
  LOAD(create_stream, "cuStreamCreate");
  LOAD(allocate_on_gpu, "cuMemAlloc_v2");
  LOAD(copy_on_gpu, "cuMemcpy");
  // Copies and this stream wait for each other.
  CHECK(initialize(0) == 0 && retain(&context, 0) == 0 && push(context) == 0 && create_stream(&stream, 0) == 0);
  device = GEMMSMITH_CUDA;
}

static void copy(void* to, const void* from, size_t bytes) {
  if (device == GEMMSMITH_CPU) memcpy(to, from, bytes);
  if (device == GEMMSMITH_CUDA) CHECK(copy_on_gpu(to, from, bytes) == 0);
}

static void* allocate(size_t bytes) {
  void* memory = NULL;
  if (device == GEMMSMITH_CUDA) CHECK(allocate_on_gpu(&memory, bytes + 1) == 0);
  return memory != NULL ? memory : (void*)(((uintptr_t)malloc(bytes + 129) + 127) / 128 * 128);
}

/// A tensor, and on the host the numbers that it started with.
typedef struct {
  gemmsmith_tensor view;
  gemmsmith_layout layout;
  int count;
  float numbers[most_bytes];
} Tensor;

static Tensor* with_layout(gemmsmith_layout layout) {
  Tensor* t = calloc(1, sizeof *t);
  t->layout = layout;
  t->view = MAKE(tensor, .data = allocate(layout.bytes), .dtype = layout.dtype, .rank = layout.rank,
                 .shape = t->layout.shape, .strides = t->layout.strides, .device = device);
  t->count = 1;
  for (int axis = 0; axis < layout.rank; ++axis) t->count *= layout.shape[axis];
  return t;
}

static void upload(const Tensor* t) {
  static unsigned char bytes[4 * most_bytes];
  for (int i = 0; i < t->count; ++i) {
    const int32_t whole = (int32_t)t->numbers[i];
    if (t->view.dtype == GEMMSMITH_FLOAT32)
      memcpy(bytes + 4 * i, &t->numbers[i], 4);
    else if (t->view.dtype == GEMMSMITH_INT32)
      memcpy(bytes + 4 * i, &whole, 4);
    else if (t->view.dtype == GEMMSMITH_BFLOAT16)
      memcpy(bytes + 2 * i, (const char*)&t->numbers[i] + 2, 2);
    else
      bytes[i] = (unsigned char)whole;
  }
  copy(t->view.data, bytes, t->layout.bytes);
}

/// Row-major, with random integers from `least` to `most`.
static Tensor* drawn(int least, int most, int32_t dtype, int32_t rank, const int64_t* shape) {
  gemmsmith_layout layout = MAKE(layout, .dtype = dtype, .rank = rank, .bytes = 1);
  if (dtype == GEMMSMITH_FLOAT32 || dtype == GEMMSMITH_INT32) layout.bytes = 4;
  if (dtype == GEMMSMITH_BFLOAT16) layout.bytes = 2;
  for (int axis = 0; axis < rank; ++axis) layout.bytes *= layout.shape[axis] = shape[axis];
  Tensor* t = with_layout(layout);
  t->view.strides = NULL;
  for (int i = 0; i < t->count; ++i) t->numbers[i] = least + rand() % (most - least + 1);
  upload(t);
  return t;
}

#define BF16(...) drawn(-1, 1, GEMMSMITH_BFLOAT16, SHAPE(__VA_ARGS__))
#define POISONED(dtype, ...) drawn(999, 999, dtype, SHAPE(__VA_ARGS__))

static Tensor* offsets_of(int first, int second) {
  Tensor* t = drawn(0, 0, GEMMSMITH_INT32, SHAPE(E + 1));
  t->numbers[1] = first;
  t->numbers[2] = second;
  upload(t);
  return t;
}

/// The same memory with its two axes exchanged.
static const gemmsmith_tensor* transposed(const Tensor* t) {
  Tensor* turned = with_layout(t->layout);
  turned->view.data = t->view.data;
  for (int axis = 0; axis < 2; ++axis) {
    turned->layout.shape[axis] = t->layout.shape[1 - axis];
    turned->layout.strides[axis] = t->view.strides != NULL ? t->view.strides[1 - axis] : axis ? t->layout.shape[1] : 1;
  }
  return &turned->view;
}

static float dot(const float* a, const float* b, int b_stride, int count) {
  float sum = 0;
  for (int k = 0; k < count; ++k) sum += a[k] * b[k * b_stride];
  return sum;
}

/// Compares a row-major float32 tensor with a formula of the row i, counted over all leading axes, and the column j.
#define EXPECT(t, formula)                                                             \
  do {                                                                                 \
    const int width = (t)->layout.shape[(t)->layout.rank - 1];                         \
    copy((t)->numbers, (t)->view.data, (t)->layout.bytes);                             \
    for (int i = 0; compares && i < (t)->count / width; ++i)                           \
      for (int j = 0; j < width; ++j) CHECK((t)->numbers[i * width + j] == (formula)); \
  } while (0)

/// Infers the one output of `text`, and plans and runs it with the caller's workspace.
static Tensor* product(const char* text, gemmsmith_arguments arguments, const gemmsmith_options* options) {
  gemmsmith_epilogue* epilogue;
  gemmsmith_plan* plan;
  gemmsmith_layout layout = MAKE(layout, .rank = 0);
  size_t bytes;
  OK(gemmsmith_epilogue_create(text, &epilogue));
  OK(gemmsmith_infer_output(epilogue, &arguments, 0, &layout));
  Tensor* out = drawn(999, 999, GEMMSMITH_FLOAT32, layout.rank, layout.shape);
  arguments.outputs = OUTPUTS(&out->view);
  arguments.output_count = 1;
  OK(gemmsmith_plan_create(epilogue, &arguments, options, &plan));
  gemmsmith_epilogue_destroy(epilogue);
  OK(gemmsmith_plan_workspace_bytes(plan, &bytes));
  OK(gemmsmith_plan_run(plan, &arguments, (char*)allocate(bytes) + 1, bytes, stream));
  gemmsmith_plan_destroy(plan);
  return out;
}

static void dense(void) {
  const Tensor *a = BF16(M, K), *w = BF16(N, K), *bias = BF16(N);
  gemmsmith_epilogue* epilogue;
  gemmsmith_epilogue_info info = MAKE(epilogue_info, .text = NULL);
  OK(gemmsmith_epilogue_create("z = alpha * acc + bias + shift; return cast(z, float32), sum(z, axis=-1)", &epilogue));
  OK(gemmsmith_epilogue_describe(epilogue, &info));
  CHECK(info.input_count == 3 && info.output_count == 2 && strcmp(info.input_names[1], "bias") == 0);
  CHECK(strstr(info.text, "inputs alpha, bias, shift") != NULL);

  gemmsmith_input alpha = MAKE(input, .kind = GEMMSMITH_INPUT_REAL, .real = 1);
  gemmsmith_tensor rows = a->view;
  gemmsmith_arguments arguments = MAKE(arguments, .a = DENSE(&rows), .b = DENSE(transposed(w)), .input_count = 3,
                                       .inputs = INPUTS(&alpha, &MAKE(input, .tensor = &bias->view),
                                                        &MAKE(input, .kind = GEMMSMITH_INPUT_INTEGER, .integer = 3)));
  gemmsmith_layout layout = MAKE(layout, .rank = 0);
  OK(gemmsmith_infer_output(epilogue, &arguments, 0, &layout));
  CHECK(layout.dtype == GEMMSMITH_FLOAT32 && layout.rank == 2 && layout.shape[0] == M && layout.shape[1] == N);
  CHECK(layout.strides[0] == N && layout.strides[1] == 1 && layout.bytes == 4 * M * N);
  Tensor* z = with_layout(layout);
  OK(gemmsmith_infer_output(epilogue, &arguments, 1, &layout));
  CHECK(layout.rank == 1 && layout.shape[0] == M);
  Tensor* sums = with_layout(layout);
  arguments.outputs = OUTPUTS(&z->view, &sums->view);
  arguments.output_count = 2;

  // A plan needs no memory, and serves any numbers.
  gemmsmith_plan* plan;
  rows.data = NULL;
  OK(gemmsmith_plan_create(epilogue, &arguments, NULL, &plan));
  rows.data = a->view.data;
  alpha.real = 0.5;
  OK(gemmsmith_plan_run(plan, &arguments, NULL, 0, stream));
  EXPECT(z, 0.5F * dot(a->numbers + i * K, w->numbers + j * K, 1, K) + bias->numbers[j] + 3);
  EXPECT(sums, dot(z->numbers + j * N, &(float){1}, 0, N));
  gemmsmith_plan_destroy(plan);
  gemmsmith_epilogue_destroy(epilogue);
}

static void ragged_and_gathered_rows(void) {
  const Tensor *a = BF16(7, K), *b = BF16(E, K, N), *bias = BF16(E, N);
  const Tensor* gather = drawn(0, 6, GEMMSMITH_INT32, SHAPE(M));
  Tensor* y = product("acc + bias",
                      MAKE(arguments, .a = DENSE(&a->view), .b = DENSE(&b->view), .input_count = 1,
                           .inputs = INPUTS(&MAKE(input, .kind = GEMMSMITH_INPUT_PER_GROUP, .tensor = &bias->view)),
                           .offsets = &offsets_of(5, 20)->view, .gather = &gather->view),
                      &MAKE(options, .zero_unused_rows = 1));
  EXPECT(y, i >= 20 ? 0
                    : dot(a->numbers + (int)gather->numbers[i] * K, b->numbers + (i >= 5) * K * N + j, N, K) +
                          bias->numbers[(i >= 5) * N + j]);
}

static void ragged_k(void) {
  const Tensor *a = BF16(M, K), *b = BF16(K, N);
  Tensor* y = product(
      "acc", MAKE(arguments, .a = DENSE(&a->view), .b = DENSE(&b->view), .k_offsets = &offsets_of(64, K)->view), NULL);
  CHECK(y->count == E * M * N);
  EXPECT(y, dot(a->numbers + i % M * K + i / M * 64, b->numbers + i / M * 64 * N + j, N, 64));
}

static void quantized(void) {
  const Tensor *a = drawn(-4, 4, GEMMSMITH_INT8, SHAPE(M, K)), *w = drawn(-4, 4, GEMMSMITH_INT8, SHAPE(N, K));
  const Tensor *rows = drawn(1, 3, GEMMSMITH_FLOAT32, SHAPE(M, 1)), *zero = drawn(-2, 2, GEMMSMITH_INT32, SHAPE(M, 1));
  const Tensor* columns = drawn(1, 3, GEMMSMITH_FLOAT32, SHAPE(1, N));
  const gemmsmith_operand left = MAKE(operand, .values = &a->view, .scales = &rows->view, .zero_point = &zero->view);
  const gemmsmith_operand right =
      MAKE(operand, .values = transposed(w), .scales = &columns->view, .block_rows = -1, .block_columns = 1);
  Tensor* y = product("acc", MAKE(arguments, .a = &left, .b = &right), NULL);
  EXPECT(y, (dot(w->numbers + j * K, a->numbers + i * K, 1, K) - dot(w->numbers + j * K, zero->numbers + i, 0, K)) *
                rows->numbers[i] * columns->numbers[j]);
}

static void mxfp4(void) {
  // These bytes are 1 and 0.5, and those scales are 2, 4 or 8.
  const Tensor *a = BF16(M, K), *codes = drawn(0x12, 0x12, GEMMSMITH_FLOAT4_E2M1FN_X2, SHAPE(N, K / 2));
  const Tensor* scales = drawn(128, 130, GEMMSMITH_FLOAT8_E8M0FNU, SHAPE(N, K / 32));
  const gemmsmith_operand b =
      MAKE(operand, .values = transposed(codes), .scales = transposed(scales), .block_rows = 32, .block_columns = 1);
  float w[N * K];
  for (int i = 0; i < N * K; ++i) w[i] = (1 << ((int)scales->numbers[i / 32] - 127)) * (i % 2 ? 0.5F : 1);
  Tensor* y = product("acc", MAKE(arguments, .a = DENSE(&a->view), .b = &b), NULL);
  EXPECT(y, dot(a->numbers + i * K, w + j * K, 1, K));
}

static void packed_nvfp4(void) {
  // Each byte has a code from 0 to 7 and then the code of 1. The byte 0x40 is 2 in e4m3.
  const float numbers[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
  const Tensor *a = BF16(M, K), *codes = drawn(0x20, 0x27, GEMMSMITH_FLOAT4_E2M1FN_X2, SHAPE(N, K / 2));
  const Tensor* scales = drawn(0x40, 0x40, GEMMSMITH_FLOAT8_E4M3FN, SHAPE(N, K / 16));
  const Tensor* global = drawn(1, 3, GEMMSMITH_FLOAT32, SHAPE(1, N));
  const gemmsmith_operand b = MAKE(operand, .values = transposed(codes), .scales = transposed(scales), .block_rows = 16,
                                   .block_columns = 1, .global_scale = &global->view);
  gemmsmith_operand packed = b;
  const gemmsmith_tensor** parts[] = {&packed.values, &packed.scales, NULL, &packed.global_scale};
  for (int part = GEMMSMITH_PART_VALUES; part <= GEMMSMITH_PART_GLOBAL_SCALE; ++part) {
    gemmsmith_layout layout = MAKE(layout, .rank = 0);
    if (parts[part] == NULL) continue;
    OK(gemmsmith_packed_layout(&b, part, &layout));
    *parts[part] = &with_layout(layout)->view;
  }
  packed.fragment_order = 1;
  OK(gemmsmith_pack(&b, &packed, stream));
  float w[N * K];
  for (int i = 0; i < N * K; ++i) w[i] = 2 * (i % 2 ? 1 : numbers[(int)codes->numbers[i / 2] % 16]);
  Tensor* y = product("acc", MAKE(arguments, .a = DENSE(&a->view), .b = &packed), NULL);
  EXPECT(y, global->numbers[j] * dot(a->numbers + i * K, w + j * K, 1, K));
}

static void concatenated(void) {
  const Tensor *a = BF16(M, K), *gate = BF16(K, N), *up = BF16(K, N);
  const gemmsmith_operand b = MAKE(operand, .values = &gate->view, .concat = DENSE(&up->view), .concat_axis = -1);
  Tensor* y = product("g, u = halves(acc); g - 2 * u", MAKE(arguments, .a = DENSE(&a->view), .b = &b), NULL);
  EXPECT(y, dot(a->numbers + i * K, gate->numbers + j, N, K) - 2 * dot(a->numbers + i * K, up->numbers + j, N, K));
}

static void sparse(void) {
  Tensor *a = BF16(M, K), *w = BF16(K, N);
  for (int i = 0; i < K * N; ++i) w->numbers[i] *= (i / N + i % N) % 2;
  upload(w);
  gemmsmith_layout of_values = MAKE(layout, .rank = 0), of_positions = of_values;
  OK(gemmsmith_sparse24_layout(GEMMSMITH_BFLOAT16, SHAPE(K, N), &of_values, &of_positions));
  const Tensor *values = with_layout(of_values), *positions = with_layout(of_positions);
  const gemmsmith_operand b = MAKE(operand, .values = &values->view, .positions = &positions->view);
  OK(gemmsmith_sparse24(&w->view, &b, GEMMSMITH_PRUNING_BY_MAGNITUDE, stream));
  Tensor* y = product("acc", MAKE(arguments, .a = DENSE(&a->view), .b = &b), NULL);
  EXPECT(y, dot(a->numbers + i * K, w->numbers + j, N, K));
  if (device != GEMMSMITH_CPU) return;

  const gemmsmith_operand left = MAKE(operand, .values = transposed(values), .positions = transposed(positions));
  y = product("acc", MAKE(arguments, .a = &left, .b = DENSE(transposed(a))), NULL);
  EXPECT(y, dot(a->numbers + j * K, w->numbers + i, N, K));
}

enum { H = 16, I = 16 };

/// One expert's result for a token, at column j.
static float expert(const float* x, const float* w_in, const float* w_out, int j) {
  float sum = 0;
  for (int i = 0; i < I; ++i) {
    const float gate = dot(x, w_in + 2 * i, 2 * I, H), up = dot(x, w_in + 2 * i + 1, 2 * I, H);
    sum += (up - (gate > 0 ? gate : 0)) * w_out[i * H + j];
  }
  return sum;
}

static void expert_layer(void) {
  const Tensor *x = BF16(M, H), *w_in = BF16(E, H, 2 * I), *w_out = BF16(E, I, H), *bias = BF16(H);
  const Tensor *logits = drawn(1, 4, GEMMSMITH_FLOAT32, SHAPE(M, E)), *ids = POISONED(GEMMSMITH_INT32, M, 1);
  Tensor *weights = POISONED(GEMMSMITH_FLOAT32, M, 1), *y = POISONED(GEMMSMITH_FLOAT32, M, H);
  int chosen[M];
  for (int i = 0; i < M; ++i) chosen[i] = logits->numbers[i * E + 1] > logits->numbers[i * E];
  OK(gemmsmith_route(&logits->view, &ids->view, &weights->view, &MAKE(route_options, .softmax = GEMMSMITH_SOFTMAX_NONE),
                     stream));
  EXPECT(weights, logits->numbers[i * E + chosen[i]]);

  gemmsmith_activation* activation;
  size_t bytes;
  OK(gemmsmith_activation_create("up - relu(gate)", &activation));
  const gemmsmith_moe_options options =
      MAKE(moe_options, .activation = activation, .gate_layout = GEMMSMITH_GATE_PAIRS);
  const gemmsmith_moe_arguments layer =
      MAKE(moe_arguments, .x = &x->view, .ids = &ids->view, .weights = &weights->view, .w_in = DENSE(&w_in->view),
           .w_out = DENSE(&w_out->view), .out = &y->view, .bias_out = &bias->view);
  OK(gemmsmith_moe_workspace_bytes(&layer, &options, &bytes));
  for (int own = 0; own < 2; ++own) {
    memset(y->numbers, 0, y->layout.bytes);
    upload(y);
    OK(gemmsmith_moe(&layer, &options, own ? allocate(bytes) : NULL, own ? bytes : 0, stream));
    EXPECT(y,
           weights->numbers[i] * (bias->numbers[j] + expert(x->numbers + i * H, w_in->numbers + chosen[i] * H * 2 * I,
                                                            w_out->numbers + chosen[i] * I * H, j)));
  }
  gemmsmith_activation_destroy(activation);
}

static void conversions(void) {
  Tensor *x = drawn(-3, 3, GEMMSMITH_FLOAT32, SHAPE(K, N)), *y = POISONED(GEMMSMITH_FLOAT32, K, N);
  const Tensor *values = POISONED(GEMMSMITH_INT8, K, N), *scales = POISONED(GEMMSMITH_FLOAT32, 1, N);
  gemmsmith_operand weight =
      MAKE(operand, .values = &values->view, .scales = &scales->view, .block_rows = -1, .block_columns = 1);
  gemmsmith_operand packed = weight;
  gemmsmith_layout layout = MAKE(layout, .rank = 0);
  OK(gemmsmith_quantize(&x->view, &weight, GEMMSMITH_SCALING_POWER_OF_TWO, stream));
  OK(gemmsmith_packed_layout(&weight, GEMMSMITH_PART_VALUES, &layout));
  CHECK(layout.strides[0] == 1);
  packed.values = &with_layout(layout)->view;
  OK(gemmsmith_packed_layout(&weight, GEMMSMITH_PART_SCALES, &layout));
  packed.scales = &with_layout(layout)->view;
  OK(gemmsmith_pack(&weight, &packed, stream));
  OK(gemmsmith_dequantize(&packed, &y->view, stream));
  EXPECT(y, x->numbers[i * N + j]);

  const Tensor* rows = drawn(0, K - 1, GEMMSMITH_INT32, SHAPE(M, 2));
  y = POISONED(GEMMSMITH_FLOAT32, M, N);
  OK(gemmsmith_combine(&x->view, &rows->view, NULL, &y->view, stream));
  EXPECT(y, x->numbers[(int)rows->numbers[2 * i] * N + j] + x->numbers[(int)rows->numbers[2 * i + 1] * N + j]);
}

#define LEAF(t) &MAKE(input, .tensor = &(t)->view)

static void backward_pass(void) {
  const Tensor *x = drawn(-1, 1, GEMMSMITH_FLOAT32, SHAPE(M, K)), *w = drawn(-1, 1, GEMMSMITH_FLOAT32, SHAPE(N, K));
  const Tensor* dy = drawn(-1, 1, GEMMSMITH_FLOAT32, SHAPE(M, N));
  Tensor* y = POISONED(GEMMSMITH_FLOAT32, M, N);
  gemmsmith_work *forward, *backward;
  gemmsmith_work_info info = MAKE(work_info, .result_count = 0);
  gemmsmith_layout layout = MAKE(layout, .rank = 0);
  size_t bytes;
  gemmsmith_work_arguments call =
      MAKE(work_arguments, .recipe = "linear wanted=10", .leaves = INPUTS(LEAF(x), LEAF(w), LEAF(y), LEAF(dy)),
           .outputs = OUTPUTS(&y->view), .leaf_count = 2, .output_count = 1);
  OK(gemmsmith_work_create(&call, &forward));
  OK(gemmsmith_work_run(forward, NULL, 0, stream));
  EXPECT(y, dot(x->numbers + i * K, w->numbers + j * K, 1, K));
  OK(gemmsmith_work_describe(forward, &info));
  CHECK(info.result_count == 1 && info.saved_count == 1 && info.saved[0] == 1);

  call.recipe = info.backward, call.leaf_count = 4, call.output_count = 0;
  OK(gemmsmith_work_create(&call, &backward));
  OK(gemmsmith_work_result(backward, 1, &layout));
  CHECK(layout.bytes == 0);
  OK(gemmsmith_work_result(backward, 0, &layout));
  gemmsmith_work_destroy(backward);
  Tensor* dx = with_layout(layout);
  call.outputs = OUTPUTS(&dx->view, NULL), call.output_count = 2;
  OK(gemmsmith_work_create(&call, &backward));
  OK(gemmsmith_work_workspace_bytes(backward, &bytes));
  OK(gemmsmith_work_run(backward, allocate(bytes), bytes, stream));
  EXPECT(dx, dot(dy->numbers + i * N, w->numbers + j, K, N));
  gemmsmith_work_destroy(backward);
  gemmsmith_work_destroy(forward);
}

static void in_parts(void) {
  const Tensor *left = BF16(M, K), *right = BF16(M, K), *w = BF16(2 * K, N), *v = BF16(K, N);
  const gemmsmith_operand a = MAKE(operand, .values = &left->view, .concat = DENSE(&right->view), .concat_axis = -1);
  Tensor* y = product("acc", MAKE(arguments, .a = &a, .b = DENSE(&w->view)), NULL);
  EXPECT(y,
         dot(left->numbers + i * K, w->numbers + j, N, K) + dot(right->numbers + i * K, w->numbers + K * N + j, N, K));

  y = POISONED(GEMMSMITH_FLOAT32, M, N);
  const gemmsmith_work_arguments call =
      MAKE(work_arguments, .recipe = "matmul", .forms = "concat:-1:3,t,t,t,concat:-2,t,t,",
           .leaves = INPUTS(LEAF(left), LEAF(right), LEAF(left), LEAF(w), LEAF(v)), .outputs = OUTPUTS(&y->view),
           .leaf_count = 5, .output_count = 1);
  gemmsmith_work* work;
  OK(gemmsmith_work_create(&call, &work));
  OK(gemmsmith_work_run(work, NULL, 0, stream));
  gemmsmith_work_destroy(work);
  EXPECT(y, dot(left->numbers + i * K, w->numbers + j, N, K) +
                dot(right->numbers + i * K, w->numbers + K * N + j, N, K) +
                dot(left->numbers + i * K, v->numbers + j, N, K));
}

int main(int count, char** words) {
  CHECK(count == 2);
  compares = strcmp(words[1], "mock") != 0;
  if (strcmp(words[1], "cpu") != 0) open_gpu();
  dense();
  ragged_and_gathered_rows();
  quantized();
  sparse();
  expert_layer();
  conversions();
  backward_pass();
  if (device == GEMMSMITH_CPU) {
    ragged_k();
    mxfp4();
    packed_nvfp4();
    concatenated();
    in_parts();
  }
  printf("gemmsmith %s passed\n", gemmsmith_version());
  return 0;
}
