"""The Python front end, on NumPy arrays: arguments, tracing and errors. The numerics are tested elsewhere."""

import functools
import inspect
import math
import pickle
import threading
import time

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gemmsmith as gs


def integers(*shape, dtype=np.float32):
    """Values so small that every product here is exact."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


A, B, BIAS = integers(5, 7), integers(7, 8), integers(8)
Z = A @ B


@gs.fuse
def add_bias(acc, bias):
    """Adds a bias."""
    z = acc + bias
    return z, gs.relu(z)


def test_the_public_names():
    public = [name for name, value in vars(gs).items() if not name.startswith("_") and not inspect.ismodule(value)]
    assert sorted(public) == sorted(gs.__all__)
    assert set(gs.__annotations__) <= set(gs.__all__)
    assert [name for name in gs.__all__ if not getattr(gs, name).__doc__] == []
    assert str(inspect.signature(gs.swiglu_oai)) == "(gate, up, *, limit, alpha=1.702)"


@pytest.mark.parametrize(
    ("a", "b"), [((7,), (7, 8)), ((5, 7), (7,)), ((7,), (7,)), ((2, 1, 5, 7), (3, 7, 8)), ((0, 7), (7, 8))]
)
def test_shapes_follow_numpy(a, b):
    assert_array_equal(gs.matmul(integers(*a), integers(*b)), integers(*a) @ integers(*b), strict=True)


@pytest.mark.parametrize("bias", [BIAS, 2, 2.5, np.float32(2.5), np.int8(2), ml_dtypes.bfloat16(2), np.array(2.5)])
def test_a_bias_is_a_tensor_or_any_kind_of_number(bias):
    assert_array_equal(gs.matmul(A, B, bias=bias), Z + np.float32(bias))


@pytest.mark.parametrize("activation", ["relu", gs.relu, lambda x: gs.maximum(x, 0), lambda x, low=0: gs.clamp(x, low)])
def test_an_activation_is_a_name_or_a_function(activation):
    out = np.ones_like(Z)
    assert gs.matmul(A, B, bias=BIAS, activation=activation, accumulate=True, out=out) is out
    assert_array_equal(out, np.maximum(Z + BIAS, 0) + 1)


@pytest.mark.parametrize("activation", ["reglu", gs.reglu, lambda gate, up: gs.relu(gate) * up])
def test_a_gated_activation_halves_the_width(activation):
    assert_array_equal(gs.matmul(A, B, activation=activation), np.maximum(Z[:, :4], 0) * Z[:, 4:])
    in_pairs = gs.matmul(A, B, activation=activation, gate_layout="pairs")
    assert_array_equal(in_pairs, np.maximum(Z[:, ::2], 0) * Z[:, 1::2])


def test_an_activation_with_parameters():
    gate, up = np.minimum(Z[:, :4], 7), np.clip(Z[:, 4:], -7, 7)
    result = gs.matmul(A, B, activation=functools.partial(gs.swiglu_oai, limit=7))
    assert_allclose(result, (up + 1) * gate / (1 + np.exp(-1.702 * gate)), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "bf16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)])
def test_a_dtype_is_an_object_or_a_name(dtype):
    assert gs.matmul(A, B, out_dtype=dtype).dtype == ml_dtypes.bfloat16
    assert gs.fuse(lambda acc: gs.cast(acc, dtype))(A, B).dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"precision": "high"}, ValueError, "'precision' is 'high'"),
        ({"precision": None}, ValueError, "'precision' is None"),
        ({"max_sms": 1.5}, TypeError, "'max_sms' is 1.5"),
        ({"max_sms": 0}, ValueError, "max_sms"),
        ({"config": 3}, TypeError, "'config' is 3"),
        ({"config": "best"}, ValueError, "best"),
        ({"activation": "swish"}, ValueError, "swish"),
        ({"activation": 3}, TypeError, "'activation' is 3"),
        ({"activation": ["relu"]}, TypeError, "a name, a function or None"),
        ({"gate_layout": ["pairs"]}, ValueError, "must be 'halves' or 'pairs'"),
        ({"activation": "swiglu_oai"}, ValueError, "geglu, swiglu. Write any other, or one that needs a limit"),
        ({"out_dtype": "mxfp8"}, ValueError, "float32, int8, int32, bool"),
        ({"activation": lambda x: (x, x)}, TypeError, "activation's result"),
        ({"gate_layout": "rows"}, ValueError, "'gate_layout' is 'rows'"),
        ({"gate_layout": "pairs", "activation": "relu"}, ValueError, "gate_layout"),
        ({"gate_layout": "pairs", "activation": lambda x: x}, ValueError, "gate_layout"),
        ({"accumulate": True}, ValueError, "no 'out'"),
        ({"bias": True}, TypeError, "'bias' is of type bool"),
        ({"bias": [1.0] * 8}, TypeError, "'bias' is of type list"),
        ({"bias": 1j}, TypeError, "'bias' is of type complex"),
        ({"bias": 2**70}, ValueError, "64 bits"),
        ({"bias": integers(3)}, ValueError, "bias"),
        ({"out_dtype": "float8"}, ValueError, "'out_dtype' is 'float8'"),
        ({"out_dtype": np.int16}, TypeError, "'out_dtype'"),
        ({"out_dtype": "float16", "out": np.empty_like(Z)}, TypeError, "'out' is float32"),
        ({"out": np.empty((5, 9), np.float32)}, ValueError, "out"),
        ({"offsets": integers(3)}, TypeError, "offsets"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, error, words):
    with pytest.raises(error, match="matmul") as raised:
        gs.matmul(A, B, **options)
    assert words in str(raised.value)


@pytest.mark.parametrize("operand", [None, 2.0, A.tolist(), A.astype(np.float64), A.astype(np.int16), A.astype(object)])
def test_a_bad_operand_is_a_type_error(operand):
    with pytest.raises(TypeError, match="matmul: 'a'"):
        gs.matmul(operand, B)


def test_each_output_has_its_own_out_and_type():
    y = np.empty_like(Z)
    pre, post = add_bias(A, B, BIAS, out=(None, y), out_dtype=("float16", None))
    assert post is y
    assert_array_equal(pre, (Z + BIAS).astype(np.float16), strict=True)
    assert_array_equal(post, np.maximum(Z + BIAS, 0))
    assert [x.dtype for x in add_bias(A, B, BIAS, out_dtype="float16")] == [np.float16] * 2
    for out in (y, (y,), [y, y, y]):
        with pytest.raises(ValueError, match=r"add_bias: 'out' .* number of outputs is 2"):
            add_bias(A, B, BIAS, out=out)


def test_a_tuple_of_one_stays_a_tuple():
    result = gs.fuse(lambda acc: (acc,))(A, B)
    assert isinstance(result, tuple)
    assert_array_equal(result, [Z])


# Each runs on traced values and on arrays, with `i` an integer that is never zero.
OPERATORS = [
    "z + 2, 2 + z, z - 2, 2 - z, z * 3, 3 * z, z / 4, 4 / i",
    "-z, +z, abs(z), z**2, 2.0**i, abs(z) ** 0.5",
    "i // 2, -7 // i, (i - 4) % 3, -7 % i",
    "z < 1, z <= 1, z > 1, z >= 1, z == 1, z != 1, 1 < z",
    "(z > 0) & (i > 2), (z > 0) | (i > 2), (z > 0) ^ (i > 2), ~(z > 0), True & (z > 0), np.True_ ^ (z > 0)",
    "np.float32(2) * z, z * np.float32(2), np.float64(2) - z, np.int64(2) + z, np.float32(1) < z, np.int32(9) // i",
]


@pytest.mark.parametrize("expressions", OPERATORS)
def test_operators_mean_what_they_mean_on_arrays(expressions):
    function = eval(f"lambda z, i: [value * 1.0 for value in ({expressions})]")
    i = np.arange(1, 9, dtype=np.int32)
    for found, expected in zip(gs.fuse(function)(A, B, i), function(Z, i), strict=True):
        assert_allclose(found, np.broadcast_to(expected, found.shape), rtol=2e-6)


def test_indices_splits_and_joins():
    @gs.fuse
    def rearranged(acc):
        left, right = gs.halves(gs.where(gs.column() <= gs.row(), acc, 0))
        return gs.join_halves(right, left)

    assert_array_equal(rearranged(A, B), np.roll(np.tril(Z), 4, axis=1))
    swapped = gs.fuse(lambda acc: gs.join_pairs(*reversed(gs.pairs(acc))))(A, B)
    assert_array_equal(swapped, Z.reshape(5, 4, 2)[..., ::-1].reshape(5, 8))
    assert_array_equal(gs.fuse(lambda acc: gs.pairs(acc, 4)[3])(A, B), Z[:, 3::4])


@pytest.mark.parametrize("bounds", [{"min": -1}, {"max": 2}, {"min": -1, "max": 2}, {"min": None, "max": 2}])
def test_clamp_takes_either_bound(bounds):
    assert_array_equal(gs.fuse(lambda acc: gs.clamp(acc, **bounds))(A, B), Z.clip(bounds.get("min"), bounds.get("max")))


def test_static_arguments_trace_once_for_each_value_and_numbers_never_again():
    traces = []

    @gs.fuse
    def f(acc, bias, negate, mode, scale):
        traces.append((negate, mode))
        z = acc * scale if bias is None else acc * scale + bias
        return getattr(gs, mode)(-z if negate else z)

    for scale in (2, 0.5, np.float32(3), integers(5, 1)):
        assert_array_equal(f(A, B, None, False, "abs", scale), abs(Z * scale))
        assert_array_equal(f(A, B, BIAS, np.True_, "relu", scale), np.maximum(-(Z * scale + BIAS), 0))
    assert traces == [(False, "abs"), (True, "relu")]


def test_defaults_of_every_kind():
    @gs.fuse
    def f(acc, scale=2, bias=BIAS, extra=None, activation=gs.relu, *, shift=1):
        return activation(acc * scale + bias) + (shift if extra is None else extra)

    assert_array_equal(f(A, B), np.maximum(Z * 2 + BIAS, 0) + 1)
    assert_array_equal(f(A, B, 3), np.maximum(Z * 3 + BIAS, 0) + 1)
    assert_array_equal(f(A, B, 3, 0, 5), np.maximum(Z * 3, 0) + 5)


@pytest.mark.parametrize("name", ["acc", "inputs", "version", "inf", "nan", "größe", "x" * 65, "gelu", "float32", "v0"])
def test_any_parameter_name_works_and_survives_as_text(name):
    f = gs.fuse(eval(f"lambda z, {name}, input0, *more: z * {name} + input0 + more[0] - more[1]"))
    assert_array_equal(f(A, B, 2, 3, BIAS, 1), Z * 2 + 2 + BIAS)
    assert_array_equal(gs.fuse(f.text(2, 3, BIAS, 1))(A, B, 2, 3, BIAS, 1), Z * 2 + 2 + BIAS)


def test_text_is_an_epilogue_too():
    parsed = gs.fuse("z = acc + bias; return z, relu(z)")
    assert parsed.text() == add_bias.text() == gs.fuse(add_bias.text()).text()
    assert_array_equal(parsed(A, B, BIAS), add_bias(A, B, BIAS))
    assert_array_equal(gs.fuse("2 * acc")(A, B), 2 * Z, strict=True)
    with pytest.raises(ValueError, match="glue"):
        gs.fuse("glue(acc)")


@pytest.mark.parametrize("function", [add_bias, gs.fuse("acc + bias")])
@pytest.mark.parametrize("inputs", [(), (BIAS, BIAS)])
def test_the_wrong_number_of_inputs(function, inputs):
    with pytest.raises(TypeError, match=r"\(a, b, bias\)"):
        function(A, B, *inputs)


@pytest.mark.parametrize(
    ("function", "error", "remedy"),
    [
        (lambda z: z if z > 0 else 0, TypeError, "gs.where"),
        (lambda z: max(z, 0), TypeError, "gs.maximum"),
        (lambda z: z + BIAS, TypeError, "add a parameter"),
        (lambda z: BIAS + z, TypeError, "add a parameter"),
        (lambda z: np.exp(z), TypeError, "numpy.exp .* gs.exp"),
        (lambda z: np.where(z > 0, z, 0), TypeError, "numpy.where .* gs.where"),
        (lambda z: math.exp(z), TypeError, "math module"),
        (lambda z: z[:, ::2], TypeError, "gs.pairs"),
        (lambda z: z.relu(), AttributeError, "'.relu'"),
        (lambda z: z + "1", TypeError, "real number"),
        (lambda z: None, TypeError, "returned None"),
        (lambda z: gs.clamp(z), ValueError, "at least one bound"),
        (lambda z: gs.pairs(z, 3), ValueError, "2 or 4"),
        (lambda z: gs.swiglu_oai(*gs.halves(z)), TypeError, "limit"),
        (lambda z, *, bias: z, TypeError, "keyword-only"),
        (lambda: 1, TypeError, "no positional parameter"),
    ],
)
def test_a_mistake_in_a_traced_function_is_explained(function, error, remedy):
    with pytest.raises(error, match=remedy):
        gs.fuse(function)(A, B)


@pytest.mark.parametrize("function", [add_bias, gs.fuse("z = acc + bias; return z, relu(z)")])
def test_a_fused_function_can_be_sent_to_another_process(function):
    assert_array_equal(pickle.loads(pickle.dumps(function))(A, B, BIAS), add_bias(A, B, BIAS))


def test_a_fused_function_keeps_its_name_and_docstring():
    assert (add_bias.__name__, add_bias.__doc__) == ("add_bias", "Adds a bias.")


def test_explain_on_the_cpu_names_a_config_that_can_be_forced():
    plan = add_bias.explain(A, B, BIAS)
    assert (plan.arch, plan.steps[0].source) == ("cpu", "")
    assert plan.steps[0].config in str(plan)
    assert_array_equal(add_bias(A, B, BIAS, config=plan.steps[0].config)[0], Z + BIAS)


def test_explain_for_a_gpu_needs_none_and_allocates_no_output():
    tall = np.empty((2**20, 8), np.float16)  # The result would take 2 TiB.
    plan = gs.explain(tall, tall.T, activation="gelu", arch="sm_90")
    assert plan.arch == "sm_90"
    assert plan.steps[-1].config in plan.menu
    assert plan.steps[-1].kernel in plan.steps[-1].source
    with pytest.raises(ValueError, match="sm_1"):
        gs.explain(A, B, arch="sm_1")


def test_the_number_of_threads():
    before = gs.get_num_threads()
    try:
        gs.set_num_threads(np.int64(3))
        assert gs.get_num_threads() == 3
        with pytest.raises(ValueError, match="0"):
            gs.set_num_threads(0)
    finally:
        gs.set_num_threads(before)


def test_other_threads_run_during_a_product():
    a, span, ticks = np.ones((2048, 2048), np.float32), [], []

    def multiply():
        span.append(time.monotonic())
        gs.matmul(a, a)
        span.append(time.monotonic())

    worker = threading.Thread(target=multiply)
    worker.start()
    while worker.is_alive():
        ticks.append(time.monotonic())
        time.sleep(0.001)
    start, end = span
    assert any(start + (end - start) / 4 < tick < end - (end - start) / 4 for tick in ticks)


def test_a_view_of_freed_storage_is_refused():
    torch = pytest.importorskip("torch")
    whole = torch.ones(16, 8, dtype=torch.bfloat16)
    view = whole[4:8]
    whole.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="'a' starts at address 0x0"):
        gs.matmul(view, torch.ones(8, 8, dtype=torch.bfloat16))


OFFSETS, WEIGHTS = np.array([0, 1, 1, 4]), integers(3, 7, 8)
GROUP_OF_ROW = [0, 2, 2, 2]
RAGGED = np.einsum("mk,mkn->mn", A[:4], WEIGHTS[GROUP_OF_ROW])


class Opaque:
    """A DLPack producer with no shape."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    __dlpack__ = None


@pytest.mark.parametrize("wrap", [np.asarray, gs.per_group, Opaque])
def test_a_matrix_of_biases_has_a_row_for_each_group(wrap):
    bias = integers(3, 8)
    assert_array_equal(gs.matmul(A, WEIGHTS, bias=wrap(bias), offsets=OFFSETS)[:4], RAGGED + bias[GROUP_OF_ROW])


def test_unused_rows_are_zero_only_in_new_outputs():
    z, y = add_bias(A, WEIGHTS, BIAS, offsets=OFFSETS, out=(None, np.full((5, 8), 9, np.float32)))
    assert_array_equal(z, [*(RAGGED + BIAS), np.zeros(8)])
    assert_array_equal(y, [*np.maximum(RAGGED + BIAS, 0), np.full(8, 9)])


def test_a_default_may_be_per_group():
    scales = gs.per_group(np.array([2, 3, 4], np.float32))
    scaled = gs.fuse(lambda acc, scale=scales: acc * scale)
    assert_array_equal(scaled(A, WEIGHTS, offsets=OFFSETS)[:4], RAGGED * [[2], [4], [4], [4]])


def test_ragged_calls_are_explained():
    assert gs.explain(A, WEIGHTS, bias=integers(3, 8), offsets=OFFSETS, gather=np.arange(6)).steps
    assert add_bias.explain(A, B, gs.per_group(integers(3)), k_offsets=OFFSETS).steps


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gs.matmul(A, WEIGHTS, offsets=[0, 1, 1, 4]), TypeError, "matmul: 'offsets' is of type list"),
        (lambda: gs.matmul(A, B, k_offsets=3), TypeError, "matmul: 'k_offsets' is a number"),
        (lambda: add_bias(A, B, BIAS, gather=BIAS), TypeError, "add_bias: 'gather' is float32"),
        (lambda: add_bias(A, B, gs.per_group(BIAS)), ValueError, "add_bias: 'bias' is per_group, but .* no groups"),
        (lambda: gs.matmul(A, gs.per_group(WEIGHTS), offsets=OFFSETS), TypeError, "'b' is per_group"),
        (lambda: gs.per_group(2.0), TypeError, "per_group: 'tensor' is of type float"),
        (lambda: gs.per_group(gs.per_group(BIAS)), TypeError, "per_group: 'tensor' is of type PerGroup"),
        (lambda: gs.fuse(lambda acc, x: acc + gs.per_group(x))(A, B, BIAS), TypeError, "Mark the argument"),
        (lambda: gs.fuse(lambda acc: gs.sum(acc, per_group=1))(A, B), TypeError, "sum: 'per_group' is 1"),
        (lambda: add_bias(A, B, bias=BIAS), TypeError, r"'bias' was passed by keyword.*add_bias\(a, b, bias\)"),
        (lambda: gs.fuse("acc + c").explain(A, B, c=BIAS), TypeError, "fused: 'c' was passed by keyword"),
        (lambda: add_bias(A, B, BIAS, offset=OFFSETS), TypeError, "'offset' is not an option.* offsets, k_offsets"),
        (lambda: gs.matmul(A[:0], B, config="quickest"), ValueError, "matmul: 'config' is 'quickest'"),
    ],
)
def test_misused_keywords_and_groups(call, error, message):
    with pytest.raises(error, match=message):
        call()
