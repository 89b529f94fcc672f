#ifndef GEMMSMITH_H
#define GEMMSMITH_H

// The C ABI: `outputs = epilogue(A·B, inputs)`, layers and their backward passes, on a GPU or the CPU. It needs C99.
//
// Every struct starts with `size`, which the caller sets to its `sizeof`, and a field that is zero has its default.
// Later releases only add fields at the end. Those that a shorter struct lacks count as zero, and a longer struct is
// refused unless all that this release does not know of it is zero.
//
// No pointer is kept after a call returns, but the memory of tensors must last until its stream has run it. A `stream`
// is a `cudaStream_t` or `CUstream`, which calls on the CPU ignore. Handles are immutable, and any thread may use them.

#include <stddef.h>
#include <stdint.h>

#include "gemmsmith/export.hpp"

#ifdef __cplusplus
extern "C" {
#endif

// Statuses

typedef int32_t gemmsmith_status;
enum {
  GEMMSMITH_OK = 0,
  /// An argument breaks a rule, or has a type that the call does not take. No tensor has been written.
  GEMMSMITH_INVALID_ARGUMENT = 1,
  GEMMSMITH_INVALID_TYPE = 2,
  /// A struct sets a field of a later release. No tensor has been written.
  GEMMSMITH_UNKNOWN_FIELD = 3,
  /// The host's memory ran out.
  GEMMSMITH_OUT_OF_MEMORY = 4,
  /// Any other failure, such as a missing driver or a launch that the GPU refused.
  GEMMSMITH_FAILURE = 5
};

/// The message of this thread's latest call that failed, or "". It lasts until the next one fails.
GEMMSMITH_API const char* gemmsmith_last_error(void);
/// The library's release, such as "0.2.0".
GEMMSMITH_API const char* gemmsmith_version(void);

// Tensors

enum {
  GEMMSMITH_FLOAT32 = 1,
  GEMMSMITH_BFLOAT16 = 2,
  GEMMSMITH_FLOAT16 = 3,
  GEMMSMITH_FLOAT64 = 4,
  GEMMSMITH_INT32 = 5,
  GEMMSMITH_INT64 = 6,
  GEMMSMITH_BOOL = 7,
  GEMMSMITH_FLOAT8_E4M3FN = 8,
  GEMMSMITH_FLOAT8_E5M2 = 9,
  GEMMSMITH_INT8 = 10,
  GEMMSMITH_UINT8 = 11,
  GEMMSMITH_FLOAT8_E8M0FNU = 12,
  /// A byte of two numbers, the first in its low half. Shapes and strides count bytes.
  GEMMSMITH_FLOAT4_E2M1FN_X2 = 13,
  /// Two in a byte as well. The nibble n is n - 8.
  GEMMSMITH_INT4_X2 = 14,
  /// Two in a byte as well. A nibble is an index into NormalFloat4's table.
  GEMMSMITH_NF4_X2 = 15
};

/// The constant of a type, by its name in NumPy, such as "bfloat16".
GEMMSMITH_API gemmsmith_status gemmsmith_dtype_named(const char* name, int32_t* dtype);

enum { GEMMSMITH_CPU = 0, GEMMSMITH_CUDA = 1 };
enum { GEMMSMITH_MAX_RANK = 8 };

/// A strided window on the caller's memory.
typedef struct gemmsmith_tensor {
  size_t size;
  /// Calls that read no element take null, which counts as aligned.
  void* data;
  int32_t dtype;
  int32_t rank;
  const int64_t* shape;
  /// In elements, and of any sign. Null is row-major.
  const int64_t* strides;
  /// GEMMSMITH_CPU or GEMMSMITH_CUDA, and which GPU.
  int32_t device;
  int32_t device_index;
} gemmsmith_tensor;

/// A tensor for the caller to allocate, with `bytes` of memory. The library fills in all but `size`.
typedef struct gemmsmith_layout {
  size_t size;
  int32_t dtype;
  int32_t rank;
  int64_t shape[GEMMSMITH_MAX_RANK];
  int64_t strides[GEMMSMITH_MAX_RANK];
  size_t bytes;
} gemmsmith_layout;

/// A, of (…, M, K), or a weight, of (…, K, N). A dense one has only `values`.
typedef struct gemmsmith_operand {
  size_t size;
  const gemmsmith_tensor* values;
  /// With these, the real values are `(values - zero_point) · scales`. Scales of float8_e8m0fnu make it an MX tensor.
  const gemmsmith_tensor* scales;
  const gemmsmith_tensor* zero_point;
  /// The elements that share a scale, with -1 for a whole axis. If both are 0, scales broadcast against the values.
  int64_t block_rows;
  int64_t block_columns;
  /// With these it is 2:4 sparse along K, and `values` are the kept ones: see `gemmsmith_sparse24`.
  const gemmsmith_tensor* positions;
  /// A second part of the same kind, which continues b along N (`concat_axis` -1) or K (-2), or a along K (-1).
  /// `gemmsmith_work_*` takes any number of parts.
  const struct gemmsmith_operand* concat;
  int64_t concat_axis;
  /// Of nvfp4, whose values are float4_e2m1fn_x2 and whose scales are float8_e4m3fn: a further factor. Null is 1.
  const gemmsmith_tensor* global_scale;
  /// 1 for 4-bit values in fragment order: see `gemmsmith_pack`.
  int64_t fragment_order;
} gemmsmith_operand;

/// The tensors of a 2:4 sparse weight of `shape`, (…, K, N). Their memory must start on 16 bytes.
GEMMSMITH_API gemmsmith_status gemmsmith_sparse24_layout(int32_t dtype, int32_t rank, const int64_t* shape,
                                                         gemmsmith_layout* values, gemmsmith_layout* positions);

/// What becomes of four k with more than two values that are not zero. On a GPU, refusing waits for the check.
enum { GEMMSMITH_PRUNING_REFUSE = 0, GEMMSMITH_PRUNING_BY_MAGNITUDE = 1 };

/// Stores the weight `dense` in the values and positions of `out`. Their transposes are a sparse A.
GEMMSMITH_API gemmsmith_status gemmsmith_sparse24(const gemmsmith_tensor* dense, const gemmsmith_operand* out,
                                                  int32_t pruning, void* stream);

/// Where the scales of `gemmsmith_quantize` come from: the greatest magnitudes, those rounded up to powers of two, or
/// `out` itself.
enum { GEMMSMITH_SCALING_FITTED = 0, GEMMSMITH_SCALING_POWER_OF_TWO = 1, GEMMSMITH_SCALING_GIVEN = 2 };

/// Stores `x` in the values, scales, zero points and global scale of `out`, whose types and block give the format.
GEMMSMITH_API gemmsmith_status gemmsmith_quantize(const gemmsmith_tensor* x, const gemmsmith_operand* out,
                                                  int32_t scaling, void* stream);
/// Stores the real values of `x` in `out`, which is float32, bfloat16 or float16.
GEMMSMITH_API gemmsmith_status gemmsmith_dequantize(const gemmsmith_operand* x, const gemmsmith_tensor* out,
                                                    void* stream);

enum {
  GEMMSMITH_PART_VALUES = 0,
  GEMMSMITH_PART_SCALES = 1,
  GEMMSMITH_PART_ZERO_POINT = 2,
  GEMMSMITH_PART_GLOBAL_SCALE = 3
};

/// The layout in which products read one part of the weight `b` fastest. Its memory must start on 128 bytes.
GEMMSMITH_API gemmsmith_status gemmsmith_packed_layout(const gemmsmith_operand* b, int32_t part,
                                                       gemmsmith_layout* layout);
/// Copies `b` to `out`, whose parts have those layouts. Every value keeps its bits. 4-bit values are read fastest if
/// `out` has `fragment_order`, which it may if their packed axis is a multiple of 32 elements long.
GEMMSMITH_API gemmsmith_status gemmsmith_pack(const gemmsmith_operand* b, const gemmsmith_operand* out, void* stream);

// Epilogues

typedef struct gemmsmith_epilogue gemmsmith_epilogue;

/// Reads text such as "z = acc + bias; return z, gelu(z)". That of a plain product is "acc".
/// Like every call that makes a handle, it leaves null there if it fails.
GEMMSMITH_API gemmsmith_status gemmsmith_epilogue_create(const char* text, gemmsmith_epilogue** epilogue);
/// Like every call that destroys a handle, it takes null, and leaves what was made from the handle usable.
GEMMSMITH_API void gemmsmith_epilogue_destroy(gemmsmith_epilogue* epilogue);

/// The library fills in all but `size`. The strings last as long as the epilogue.
typedef struct gemmsmith_epilogue_info {
  size_t size;
  /// The canonical text form.
  const char* text;
  /// In the order in which calls supply them.
  const char* const* input_names;
  int32_t input_count;
  int32_t output_count;
} gemmsmith_epilogue_info;

GEMMSMITH_API gemmsmith_status gemmsmith_epilogue_describe(const gemmsmith_epilogue* epilogue,
                                                           gemmsmith_epilogue_info* info);

// Products

enum {
  GEMMSMITH_INPUT_TENSOR = 0,
  /// A tensor whose first axis is the group of a ragged product.
  GEMMSMITH_INPUT_PER_GROUP = 1,
  GEMMSMITH_INPUT_REAL = 2,
  GEMMSMITH_INPUT_INTEGER = 3
};

/// What a call supplies for one input of an epilogue. The fields that `kind` does not name must be zero.
typedef struct gemmsmith_input {
  size_t size;
  int64_t kind;
  const gemmsmith_tensor* tensor;
  double real;
  int64_t integer;
} gemmsmith_input;

/// The tensors of one product. Shapes and broadcasting are `numpy.matmul`'s.
typedef struct gemmsmith_arguments {
  size_t size;
  const gemmsmith_operand* a;
  const gemmsmith_operand* b;
  /// Arrays of pointers.
  const gemmsmith_input* const* inputs;
  const gemmsmith_tensor* const* outputs;
  int32_t input_count;
  int32_t output_count;
  /// Ragged rows: E + 1 integers from 0. Rows from `offsets[e]` up to `offsets[e + 1]` meet `b[e]`, of (E, K, N).
  const gemmsmith_tensor* offsets;
  /// Ragged K, likewise: a is (M, K), b is (K, N), and the result is (E, M, N).
  const gemmsmith_tensor* k_offsets;
  /// Indices into a's rows, or under `k_offsets` into its columns. One that is out of range stands for zeros.
  const gemmsmith_tensor* gather;
} gemmsmith_arguments;

/// Fast allows tf32, fp8 sums that are not promoted to fp32, and the GPU's coarser tanh, good to about 5e-4. TF32
/// allows only the first.
enum { GEMMSMITH_PRECISION_DEFAULT = 0, GEMMSMITH_PRECISION_FAST = 1, GEMMSMITH_PRECISION_TF32 = 2 };

/// Here and below, a null pointer to options gives the defaults.
typedef struct gemmsmith_options {
  size_t size;
  int32_t precision;
  /// A speed hint: use at most this many of the GPU's SMs.
  int32_t max_sms;
  /// A bit per output: write zeros to its rows from the last of `offsets` on, which are otherwise left untouched.
  uint32_t zero_unused_rows;
  /// If 1, a row's bits depend on nothing but that row.
  int32_t batch_invariant;
  /// A speed hint: force a config, by the name that `gemmsmith explain` prints.
  const char* config;
} gemmsmith_options;

/// The shape, default type and fastest strides of one output. It reads neither `arguments->outputs` nor any element.
GEMMSMITH_API gemmsmith_status gemmsmith_infer_output(const gemmsmith_epilogue* epilogue,
                                                      const gemmsmith_arguments* arguments, int32_t index,
                                                      gemmsmith_layout* layout);

typedef struct gemmsmith_plan gemmsmith_plan;

/// Plans and compiles a product, or finds it in the process's cache. It reads no element.
GEMMSMITH_API gemmsmith_status gemmsmith_plan_create(const gemmsmith_epilogue* epilogue,
                                                     const gemmsmith_arguments* arguments,
                                                     const gemmsmith_options* options, gemmsmith_plan** plan);
GEMMSMITH_API void gemmsmith_plan_destroy(gemmsmith_plan* plan);
GEMMSMITH_API gemmsmith_status gemmsmith_plan_workspace_bytes(const gemmsmith_plan* plan, size_t* bytes);

/// Enqueues the product, without compiling or synchronising. `arguments` must have the plan's types, shapes and
/// strides, and be as well aligned. `workspace` is on their device, may hold anything and may start at any address. If
/// it is null and `workspace_bytes` is 0, any that is needed comes from the stream's memory pool, or the host's heap.
GEMMSMITH_API gemmsmith_status gemmsmith_plan_run(const gemmsmith_plan* plan, const gemmsmith_arguments* arguments,
                                                  void* workspace, size_t workspace_bytes, void* stream);

// Expert layers

/// Whether the softmax is of the chosen logits or of all of them. With none, the weights are the chosen logits.
enum { GEMMSMITH_SOFTMAX_AFTER = 0, GEMMSMITH_SOFTMAX_BEFORE = 1, GEMMSMITH_SOFTMAX_NONE = 2 };

typedef struct gemmsmith_route_options {
  size_t size;
  int32_t softmax;
  /// If 1, each token's weights are divided by their sum.
  int32_t renormalize;
  /// These are as in experts.hpp. With 0 there is no bias, there are no groups, and the scale is 1.
  const gemmsmith_tensor* bias;
  int32_t sigmoid;
  int32_t groups;
  int32_t top_groups;
  float scale;
} gemmsmith_route_options;

/// Chooses the greatest k of each token's `logits`, (…, E). `ids` is int32 and `weights` is float32, both (…, k).
GEMMSMITH_API gemmsmith_status gemmsmith_route(const gemmsmith_tensor* logits, const gemmsmith_tensor* ids,
                                               const gemmsmith_tensor* weights, const gemmsmith_route_options* options,
                                               void* stream);

/// Computes `out[t] = Σ_j weights[t, j] · y_rows[rows[t, j]]`. Null `weights` are ones, and a row out of range is
/// zeros.
GEMMSMITH_API gemmsmith_status gemmsmith_combine(const gemmsmith_tensor* y_rows, const gemmsmith_tensor* rows,
                                                 const gemmsmith_tensor* weights, const gemmsmith_tensor* out,
                                                 void* stream);

typedef struct gemmsmith_activation gemmsmith_activation;

/// Reads epilogue text with one output, whose inputs are `gate` and `up` or else `x`, such as "gelu(gate) * up".
GEMMSMITH_API gemmsmith_status gemmsmith_activation_create(const char* text, gemmsmith_activation** activation);
GEMMSMITH_API void gemmsmith_activation_destroy(gemmsmith_activation* activation);

typedef struct gemmsmith_moe_arguments {
  size_t size;
  /// (…, H).
  const gemmsmith_tensor* x;
  /// (…, k), from any router. A choice whose id is outside [0, E) adds nothing.
  const gemmsmith_tensor* ids;
  const gemmsmith_tensor* weights;
  /// (E, H, 2I), or (E, H, I) with an activation of `x`.
  const gemmsmith_operand* w_in;
  /// (E, I, H).
  const gemmsmith_operand* w_out;
  /// (…, H).
  const gemmsmith_tensor* out;
  /// Optional: a value per column of its weight, (E, columns) or (columns).
  const gemmsmith_tensor* bias_in;
  const gemmsmith_tensor* bias_out;
  /// Optional: (…, H), which is added to the result.
  const gemmsmith_tensor* residual;
} gemmsmith_moe_arguments;

/// Where gate and up are: in the left and right halves, or in even and odd columns.
enum { GEMMSMITH_GATE_HALVES = 0, GEMMSMITH_GATE_PAIRS = 1 };

enum {
  GEMMSMITH_FORMAT_NONE = 0,
  GEMMSMITH_FORMAT_FLOAT8_E4M3FN = 1,
  GEMMSMITH_FORMAT_FLOAT8_E5M2 = 2,
  GEMMSMITH_FORMAT_INT8 = 3,
  GEMMSMITH_FORMAT_MXFP8 = 4,
  GEMMSMITH_FORMAT_MXFP8_E5M2 = 5
};

typedef struct gemmsmith_moe_options {
  size_t size;
  /// Null is "swiglu(gate, up)".
  const gemmsmith_activation* activation;
  int32_t gate_layout;
  /// For 8-bit or MX weights: the format to which x and the activation are quantized.
  int32_t quantize_activations;
  /// Their `config` and `zero_unused_rows` must be zero.
  const gemmsmith_options* products;
} gemmsmith_moe_options;

/// It reads no element, and compiles the layer's products.
GEMMSMITH_API gemmsmith_status gemmsmith_moe_workspace_bytes(const gemmsmith_moe_arguments* arguments,
                                                             const gemmsmith_moe_options* options, size_t* bytes);

/// Computes `out[t] = Σ_j weights[t, j] · (activation(x[t] · w_in[e] + bias_in[e]) · w_out[e] + bias_out[e])`, where
/// e is `ids[t, j]`. It never synchronises. `workspace` is as for `gemmsmith_plan_run`.
GEMMSMITH_API gemmsmith_status gemmsmith_moe(const gemmsmith_moe_arguments* arguments,
                                             const gemmsmith_moe_options* options, void* workspace,
                                             size_t workspace_bytes, void* stream);

// Recipes: any call, layer or backward pass, as docs/recipes.md describes them

typedef struct gemmsmith_work_arguments {
  size_t size;
  /// Text such as "mlp wanted=1111 activation=gelu".
  const char* recipe;
  /// How the leaves make up quantized, sparse or joined operands. Null if each is an argument by itself.
  const char* forms;
  /// Arrays of pointers, of which any may be null. There is an output for each result, or none at all.
  const gemmsmith_input* const* leaves;
  const gemmsmith_tensor* const* outputs;
  int32_t leaf_count;
  int32_t output_count;
} gemmsmith_work_arguments;

/// A recipe applied to tensors. Unlike other handles it keeps their `data`. Making one for each call is cheap.
typedef struct gemmsmith_work gemmsmith_work;

/// Checks the call. It reads no element, and compiles nothing.
GEMMSMITH_API gemmsmith_status gemmsmith_work_create(const gemmsmith_work_arguments* arguments, gemmsmith_work** work);
GEMMSMITH_API void gemmsmith_work_destroy(gemmsmith_work* work);

/// The library fills in all but `size`. What it points to lasts as long as the work.
typedef struct gemmsmith_work_info {
  size_t size;
  /// For a recipe with `wanted`, that of its backward pass; and otherwise null. The leaves of that are this work's,
  /// then its results, then a cotangent or null for each result. It has a result for each of this work's leaves.
  const char* backward;
  /// The positions among those of the leaves and results that it reads. The others need no `data`.
  const int32_t* saved;
  int32_t saved_count;
  int32_t result_count;
} gemmsmith_work_info;

GEMMSMITH_API gemmsmith_status gemmsmith_work_describe(const gemmsmith_work* work, gemmsmith_work_info* info);
/// The layout to allocate for one result. It is all zeros for a gradient that is zero or not wanted.
GEMMSMITH_API gemmsmith_status gemmsmith_work_result(const gemmsmith_work* work, int32_t index,
                                                     gemmsmith_layout* layout);
/// It compiles the kernels.
GEMMSMITH_API gemmsmith_status gemmsmith_work_workspace_bytes(const gemmsmith_work* work, size_t* bytes);
/// Enqueues a work that was made with its outputs. `workspace` is as for `gemmsmith_plan_run`.
GEMMSMITH_API gemmsmith_status gemmsmith_work_run(const gemmsmith_work* work, void* workspace, size_t workspace_bytes,
                                                  void* stream);

#ifdef __cplusplus
}
#endif

#endif
