// Null and malformed arguments, and the structs of other releases.

#define _DEFAULT_SOURCE
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"

#define FAILS(call, status, words) CHECK((call) == GEMMSMITH_##status && strstr(gemmsmith_last_error(), words) != NULL)
#define REFUSED(call, words) FAILS(call, INVALID_ARGUMENT, words)
/// Makes `check` with one field changed.
#define WITH(object, field, value, check)   \
  do {                                      \
    unsigned char before[sizeof object];    \
    memcpy(before, &object, sizeof object); \
    object.field = value;                   \
    check;                                  \
    memcpy(&object, before, sizeof object); \
  } while (0)
#define FLOATS(numbers, ...) MAKE(tensor, .data = numbers, .dtype = GEMMSMITH_FLOAT32, SHAPE(__VA_ARGS__))

static gemmsmith_epilogue* epilogue;
static gemmsmith_plan* plan;
static gemmsmith_tensor a, b, y;
static gemmsmith_operand left, right;
static gemmsmith_input shift;
static gemmsmith_arguments arguments;
static gemmsmith_options options;
static gemmsmith_layout layout;
static float ones[4] = {1, 1, 1, 1}, result[4];

static gemmsmith_status run(void) { return gemmsmith_plan_run(plan, &arguments, NULL, 0, NULL); }

static gemmsmith_status make_plan(void) {
  gemmsmith_plan* made = plan;
  const gemmsmith_status status = gemmsmith_plan_create(epilogue, &arguments, &options, &made);
  CHECK((made != NULL) == (status == GEMMSMITH_OK));
  gemmsmith_plan_destroy(made);
  return status;
}

static void nulls(void) {
  gemmsmith_epilogue* no_epilogue = epilogue;
  gemmsmith_activation* activation;
  gemmsmith_plan* no_plan;
  size_t bytes;
  REFUSED(gemmsmith_epilogue_create(NULL, &no_epilogue), "gemmsmith_epilogue_create: 'text' is null");
  CHECK(no_epilogue == NULL);
  REFUSED(gemmsmith_epilogue_create("acc", NULL), "'epilogue' is null");
  REFUSED(gemmsmith_epilogue_describe(NULL, &MAKE(epilogue_info, .text = NULL)), "'epilogue' is null");
  REFUSED(gemmsmith_epilogue_describe(epilogue, NULL), "'info' is null");
  REFUSED(gemmsmith_infer_output(NULL, &arguments, 0, &layout), "'epilogue' is null");
  REFUSED(gemmsmith_infer_output(epilogue, NULL, 0, &layout), "'arguments' is null");
  REFUSED(gemmsmith_infer_output(epilogue, &arguments, 0, NULL), "'layout' is null");
  REFUSED(gemmsmith_plan_create(NULL, &arguments, NULL, &no_plan), "'epilogue' is null");
  REFUSED(gemmsmith_plan_create(epilogue, NULL, NULL, &no_plan), "'arguments' is null");
  REFUSED(gemmsmith_plan_create(epilogue, &arguments, NULL, NULL), "'plan' is null");
  REFUSED(gemmsmith_plan_workspace_bytes(NULL, &bytes), "'plan' is null");
  REFUSED(gemmsmith_plan_workspace_bytes(plan, NULL), "'bytes' is null");
  REFUSED(gemmsmith_plan_run(NULL, &arguments, NULL, 0, NULL), "'plan' is null");
  REFUSED(gemmsmith_plan_run(plan, NULL, NULL, 0, NULL), "'arguments' is null");
  REFUSED(gemmsmith_plan_run(plan, &arguments, NULL, 64, NULL), "'workspace' is null");
  REFUSED(gemmsmith_sparse24_layout(GEMMSMITH_INT8, 2, NULL, &layout, &layout), "'shape' is null");
  REFUSED(gemmsmith_sparse24_layout(GEMMSMITH_INT8, SHAPE(4, 4), NULL, &layout), "'values' is null");
  REFUSED(gemmsmith_sparse24_layout(GEMMSMITH_INT8, SHAPE(4, 4), &layout, NULL), "'positions' is null");
  REFUSED(gemmsmith_sparse24(NULL, &right, 0, NULL), "'dense' is null");
  REFUSED(gemmsmith_sparse24(&a, NULL, 0, NULL), "'out' is null");
  REFUSED(gemmsmith_route(NULL, &a, &a, NULL, NULL), "'logits' is null");
  REFUSED(gemmsmith_route(&a, NULL, &a, NULL, NULL), "'ids' is null");
  REFUSED(gemmsmith_route(&a, &a, NULL, NULL, NULL), "'weights' is null");
  REFUSED(gemmsmith_activation_create(NULL, &activation), "'text' is null");
  REFUSED(gemmsmith_activation_create("x", NULL), "'activation' is null");
  REFUSED(gemmsmith_moe_workspace_bytes(NULL, NULL, &bytes), "'arguments' is null");
  REFUSED(gemmsmith_moe_workspace_bytes(NULL, NULL, NULL), "'bytes' is null");
  REFUSED(gemmsmith_moe(NULL, NULL, NULL, 0, NULL), "'arguments' is null");
  WITH(arguments, a, NULL, REFUSED(run(), "gemmsmith_plan_run: 'arguments->a' is null"));
  WITH(arguments, inputs, NULL, REFUSED(run(), "'arguments->inputs' is null"));
  WITH(arguments, outputs, NULL, REFUSED(run(), "'arguments->outputs' is null"));
  WITH(arguments, outputs, OUTPUTS(NULL), REFUSED(run(), "'arguments->outputs[0]' is null"));
  WITH(right, values, NULL, REFUSED(run(), "'arguments->b->values' is null"));
  WITH(b, shape, NULL, REFUSED(run(), "'arguments->b->values->shape' is null"));
  WITH(b, data, NULL, REFUSED(run(), "'b' starts at address 0x0"));
  gemmsmith_epilogue_destroy(NULL);
  gemmsmith_plan_destroy(NULL);
  gemmsmith_activation_destroy(NULL);
  CHECK(layout.rank == 0);
}

static void malformed_products(void) {
  gemmsmith_epilogue* none;
  REFUSED(gemmsmith_epilogue_create("acc +", &none), "line 1, column");
  REFUSED(gemmsmith_infer_output(epilogue, &arguments, 1, &layout), "'index' is 1");
  REFUSED(gemmsmith_infer_output(epilogue, &arguments, -1, &layout), "'index' is -1");
  REFUSED(gemmsmith_sparse24(&a, &right, 0, NULL), "'out' must have 'positions'");
  WITH(a, dtype, 0, FAILS(run(), INVALID_TYPE, "'arguments->a->values->dtype' is 0"));
  WITH(a, dtype, 257, FAILS(run(), INVALID_TYPE, "dtype' is 257"));
  WITH(a, dtype, GEMMSMITH_BOOL, FAILS(make_plan(), INVALID_TYPE, "bool"));
  WITH(a, rank, 9, REFUSED(run(), "rank' is 9"));
  WITH(a, rank, -1, REFUSED(run(), "rank' is -1"));
  WITH(a, rank, 0, REFUSED(make_plan(), "'a'"));
  WITH(a, shape, ((int64_t[]){-2, 2}), REFUSED(make_plan(), "(-2, 2)"));
  WITH(a, shape, ((int64_t[]){1, 2}), REFUSED(run(), "the plan was made for"));
  WITH(a, device, 2, REFUSED(run(), "device' is 2"));
  WITH(a, device_index, 1, REFUSED(run(), "device_index' is 1"));
  WITH(b, device, GEMMSMITH_CUDA, REFUSED(make_plan(), "must share a device"));
  WITH(y, data, ones, REFUSED(run(), "shares memory"));
  WITH(arguments, input_count, -1, REFUSED(run(), "input_count' is -1"));
  WITH(arguments, input_count, 0, REFUSED(make_plan(), "the epilogue takes 1"));
  WITH(arguments, output_count, 9, REFUSED(run(), "output_count' is 9"));
  WITH(shift, kind, 4, REFUSED(run(), "'arguments->inputs[0]->kind' is 4"));
  WITH(shift, kind, GEMMSMITH_INPUT_INTEGER, REFUSED(run(), "real' is set"));
  WITH(right, block_rows, 2, REFUSED(run(), "scales' is null"));
  WITH(right, zero_point, &a, REFUSED(run(), "scales' is null"));
  WITH(right, global_scale, &a, REFUSED(run(), "global_scale' is set"));
  WITH(right, fragment_order, 2, REFUSED(run(), "fragment_order' is 2"));
  WITH(right, positions, &a, FAILS(make_plan(), INVALID_TYPE, "sparse"));
  WITH(right, concat_axis, -1, REFUSED(run(), "concat' is null"));
  WITH(right, concat, &left, REFUSED(run(), "concat_axis' is 0"));
  right.concat_axis = -1;
  WITH(right, concat, &right, REFUSED(run(), "at most two parts"));
  WITH(right, concat, &MAKE(operand, .values = &b, .scales = &b), REFUSED(run(), "is quantized and the first part"));
  right.concat_axis = 0;
  WITH(options, precision, 3, REFUSED(make_plan(), "'options->precision' is 3"));
  WITH(options, max_sms, -1, REFUSED(make_plan(), "'max_sms' is -1"));
  WITH(options, zero_unused_rows, 256, REFUSED(make_plan(), "is 0x100"));
  WITH(options, batch_invariant, 2, REFUSED(make_plan(), "batch_invariant' is 2"));
  WITH(options, config, "nonesuch", REFUSED(make_plan(), "nonesuch"));

  // The test hides every GPU.
  a.device = b.device = y.device = GEMMSMITH_CUDA;
  CHECK(make_plan() != GEMMSMITH_OK && strlen(gemmsmith_last_error()) > 20);
  a.device = b.device = y.device = GEMMSMITH_CPU;
  CHECK(result[0] == 0);
}

static void every_type_is_the_one_it_names(void) {
  const char* names[] = {"float32", "bfloat16",       "float16",         "float64",     "int32",
                         "int64",   "bool",           "float8_e4m3fn",   "float8_e5m2", "int8",
                         "uint8",   "float8_e8m0fnu", "float4_e2m1fn_x2"};
  for (int dtype = GEMMSMITH_BFLOAT16; dtype <= GEMMSMITH_FLOAT4_E2M1FN_X2; ++dtype) {
    char words[40];
    snprintf(words, sizeof words, "is %s (2, 2)", names[dtype - 1]);
    WITH(a, dtype, dtype, REFUSED(run(), words));
  }
}

static void malformed_layers(void) {
  const char* texts[] = {"gate", "x + acc", "x, x", "gate * up * scale", "1.0"};
  gemmsmith_activation* activation;
  for (int i = 0; i < 5; ++i) REFUSED(gemmsmith_activation_create(texts[i], &activation), "from 'gate' and 'up'");
  REFUSED(gemmsmith_route(&a, &a, &a, &MAKE(route_options, .softmax = 3), NULL), "softmax' is 3");
  REFUSED(gemmsmith_route(&a, &a, &a, &MAKE(route_options, .renormalize = -1), NULL), "renormalize' is -1");

  int32_t zeros[2] = {0};
  float out[4];
  char little[8];
  const gemmsmith_operand* w = DENSE(&FLOATS(ones, 1, 2, 2));
  gemmsmith_moe_arguments layer =
      MAKE(moe_arguments, .x = &a, .ids = &MAKE(tensor, .data = zeros, .dtype = GEMMSMITH_INT32, SHAPE(2, 1)),
           .weights = &FLOATS(ones, 2, 1), .w_in = w, .w_out = w, .out = &FLOATS(out, 2, 2));
  REFUSED(gemmsmith_moe(&layer, NULL, NULL, 0, NULL), "a gated activation needs two columns");
  OK(gemmsmith_activation_create("x * x", &activation));
  gemmsmith_moe_options chosen = MAKE(moe_options, .activation = activation, .products = &options);
#define MOE gemmsmith_moe(&layer, &chosen, NULL, 0, NULL)
  WITH(layer, bias_in, &FLOATS(ones, 2), OK(MOE));
  CHECK(out[3] == 18);
  REFUSED(gemmsmith_moe(&layer, &chosen, little, sizeof little, NULL), "'workspace' has 8 bytes");
  WITH(layer, w_out, NULL, REFUSED(MOE, "gemmsmith_moe: 'arguments->w_out' is null"));
  WITH(chosen, gate_layout, 2, REFUSED(MOE, "gate_layout' is 2"));
  WITH(chosen, quantize_activations, 6, REFUSED(MOE, "quantize_activations' is mxfp4"));
  WITH(options, config, "any", REFUSED(MOE, "'options->products' sets 'config'"));
  WITH(options, max_sms, -1, REFUSED(MOE, "'max_sms' is -1"));
  const char* formats[] = {"is float8_e4m3fn ", "is float8_e5m2 ", "is int8 ", "is mxfp8 ", "is mxfp8_e5m2 "};
  for (int i = 0; i < 5; ++i) WITH(chosen, quantize_activations, i + 1, FAILS(MOE, INVALID_TYPE, formats[i]));
  gemmsmith_activation_destroy(activation);
}

/// The first `size` bytes of a struct, with that as its size, right before memory that cannot be touched.
static void* shortened(const void* whole, size_t size) {
  const size_t page = sysconf(_SC_PAGESIZE);
  char* pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
  memcpy(pages + page - size, whole, size);
  return memcpy(pages + page - size, &size, sizeof size);
}

static void other_releases(void) {
  const size_t bad_sizes[] = {0, 4, sizeof a - 4, 1 << 20};
  for (int i = 0; i < 4; ++i) WITH(a, size, bad_sizes[i], REFUSED(run(), "'arguments->a->values->size' is"));
  WITH(arguments, size, sizeof(size_t), REFUSED(run(), "'arguments->a' is null"));

  gemmsmith_arguments older = arguments;
  older.a = shortened(DENSE(shortened(&a, offsetof(gemmsmith_tensor, strides))), offsetof(gemmsmith_operand, scales));
  OK(gemmsmith_plan_run(plan, shortened(&older, offsetof(gemmsmith_arguments, offsets)), NULL, 0, NULL));
  CHECK(result[0] == 5 && result[3] == 5);
  gemmsmith_layout* brief = shortened(&layout, offsetof(gemmsmith_layout, strides));
  OK(gemmsmith_infer_output(epilogue, &arguments, 0, brief));
  CHECK(brief->size == offsetof(gemmsmith_layout, strides) && brief->rank == 2 && brief->shape[1] == 2);

  struct {
    gemmsmith_tensor known;
    int32_t later[2];
  } newer = {b, {0, 0}};
  newer.known.size = sizeof newer;
  WITH(right, values, &newer.known, OK(run()));
  newer.later[1] = 1;
  WITH(right, values, &newer.known, FAILS(run(), UNKNOWN_FIELD, "'arguments->b->values' sets byte 52 of its 56"));
}

static int64_t any_size(void) {
  return (int64_t[]){2, 2, 2, 2, 1, 4, 32, 64, 0, -1, INT32_MAX, INT64_MAX}[rand() % 12];
}

/// Half of them are `usual`. The others last for the next 63 calls.
static const gemmsmith_tensor* any_tensor(const gemmsmith_tensor* usual) {
  static struct {
    gemmsmith_tensor view;
    int64_t shape[4], strides[4];
  } pool[64];
  static int next;
  if (rand() % 2) return usual;
  const int i = next++ % 64;
  for (int axis = 0; axis < 4; ++axis) pool[i].shape[axis] = any_size(), pool[i].strides[axis] = any_size();
  pool[i].view = MAKE(tensor, .dtype = 1 + rand() % 13, .rank = rand() % 4, .shape = pool[i].shape,
                      .strides = rand() % 4 ? NULL : pool[i].strides);
  return &pool[i].view;
}

static const gemmsmith_tensor* seldom(void) { return rand() % 4 ? NULL : any_tensor(NULL); }

static gemmsmith_operand any_operand(const gemmsmith_tensor* usual) {
  gemmsmith_operand operand = MAKE(operand, .values = any_tensor(usual), .scales = any_tensor(NULL));
  operand.positions = seldom();
  if (operand.scales != NULL) operand.zero_point = seldom();
  if (operand.scales != NULL && rand() % 2) operand.block_rows = any_size(), operand.block_columns = any_size();
  return operand;
}

static void random_descriptions_get_a_status(void) {
  const gemmsmith_tensor stack = FLOATS(NULL, 1, 2, 2), ids = MAKE(tensor, .dtype = GEMMSMITH_INT32, SHAPE(2, 2));
  size_t bytes;
  for (int i = 0; i < 20000; ++i) {
    gemmsmith_operand first = any_operand(i % 2 ? &a : &stack), second = any_operand(&stack),
                      rest = any_operand(&stack);
    if (i % 5 == 0) second.concat = &rest, second.concat_axis = -1 - rand() % 2;
    gemmsmith_arguments odd = arguments;
    odd.a = &first, odd.b = &second, odd.offsets = seldom(), odd.k_offsets = seldom(), odd.gather = seldom();
    gemmsmith_layout inferred = MAKE(layout, .rank = 0);
    CHECK(gemmsmith_infer_output(epilogue, &odd, 0, &inferred) <= GEMMSMITH_INVALID_TYPE);
    CHECK(gemmsmith_plan_run(plan, &odd, NULL, 0, NULL) != GEMMSMITH_OK);
    const gemmsmith_moe_arguments layer = MAKE(moe_arguments, .x = &a, .ids = &ids, .weights = &a, .w_in = &second,
                                               .w_out = &first, .out = &a, .bias_in = seldom());
    CHECK(gemmsmith_moe_workspace_bytes(&layer, NULL, &bytes) <= GEMMSMITH_INVALID_TYPE);
  }
}

static void* fail_in_a_thread(void* unused) {
  CHECK(gemmsmith_last_error()[0] == 0);
  REFUSED(gemmsmith_plan_workspace_bytes(plan, NULL), "'bytes'");
  return unused;
}

static void types_have_their_constants(void) {
  int32_t dtype = 0;
  CHECK(gemmsmith_dtype_named("float32", &dtype) == GEMMSMITH_OK && dtype == GEMMSMITH_FLOAT32);
  CHECK(gemmsmith_dtype_named("bool", &dtype) == GEMMSMITH_OK && dtype == GEMMSMITH_BOOL);
  CHECK(gemmsmith_dtype_named("float4_e2m1fn_x2", &dtype) == GEMMSMITH_OK && dtype == GEMMSMITH_FLOAT4_E2M1FN_X2);
  CHECK(gemmsmith_dtype_named("float7", &dtype) == GEMMSMITH_INVALID_TYPE);
}

int main(void) {
  types_have_their_constants();
  a = FLOATS(ones, 2, 2), b = a, y = FLOATS(result, 2, 2);
  left = *DENSE(&a), right = *DENSE(&b);
  shift = MAKE(input, .kind = GEMMSMITH_INPUT_REAL, .real = 3);
  arguments = MAKE(arguments, .a = &left, .b = &right, .inputs = INPUTS(&shift), .input_count = 1,
                   .outputs = OUTPUTS(&y), .output_count = 1);
  options.size = sizeof options, layout.size = sizeof layout;
  OK(gemmsmith_epilogue_create("acc + shift", &epilogue));
  OK(gemmsmith_plan_create(epilogue, &arguments, NULL, &plan));
  nulls();
  malformed_products();
  every_type_is_the_one_it_names();
  malformed_layers();
  random_descriptions_get_a_status();
  other_releases();

  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, fail_in_a_thread, NULL) == 0 && pthread_join(thread, NULL) == 0);
  CHECK(strstr(gemmsmith_last_error(), "sets byte 52") != NULL);
  return 0;
}
