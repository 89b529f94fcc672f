"""The reference and the checker themselves: they accept honest fp32 arithmetic, and reject subtle faults."""

import numpy as np
import pytest
from support import backends, ranges, reference
from support.case import BF16, FP32, PADDED, Case, Data, Output
from support.checker import assert_within, sharp_share
from support.generator import random_case
from support.memory import POISON, Guarded, poisoned_allocations
from support.parameters import with_each_poison
from support.table import CASES
from support.table.common import ragged_k, ragged_rows

import gemmsmith as gs
from gemmsmith._frameworks import Adapter, adapter_for

bfloat16 = ranges.numpy_dtype(BF16)
RANDOM = np.random.default_rng(0)
A = RANDOM.standard_normal((40, 200)).astype(bfloat16).astype(np.float32)
B = (RANDOM.standard_normal((200, 56)) / 14).astype(bfloat16).astype(np.float32)
X = np.linspace(-5, 5, 56, dtype=np.float32)
STOCHASTIC = "return cast(acc, 'bfloat16', rounding='stochastic', seed=0)"


def allowed(source, dtype=FP32, **inputs):
    return reference.evaluate(source, A, B, inputs, [dtype])[0]


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(np.float32(0.7978845608) * (x + np.float32(0.044715) * x**3)))


def truncated_to_bfloat16(x):
    return (x.view(np.uint32) & 0xFFFF0000).view(np.float32)


def rows_of(vector):
    return np.broadcast_to(vector, (40, 56))


@pytest.mark.parametrize(
    ("source", "dtype", "result"),
    [
        pytest.param("return acc", FP32, A @ B, id="blas"),
        pytest.param("return acc", FP32, sum(np.outer(A[:, k], B[k]) for k in range(200)), id="one-term-at-a-time"),
        pytest.param("return gelu_tanh(acc + x)", BF16, gelu_tanh(A @ B + X).astype(bfloat16), id="gelu"),
        pytest.param("return sum(acc, -1, initial=2)", FP32, (A @ B).cumsum(-1)[:, -1] + 2, id="sum"),
        pytest.param("return absmax(acc, 0, keepdims=True)", FP32, np.abs(A @ B).max(0, keepdims=True), id="absmax"),
        pytest.param(STOCHASTIC, BF16, truncated_to_bfloat16(A @ B), id="either-neighbour"),
    ],
)
def test_fp32_arithmetic_is_accepted(source, dtype, result):
    assert allowed(source, dtype, x=X).allows(result.astype(np.float64)).all()


@pytest.mark.parametrize(
    ("source", "dtype", "result"),
    [
        pytest.param("return acc", BF16, (A[:, :-1] @ B[:-1]).astype(bfloat16), id="last-k-dropped"),
        pytest.param("return acc", BF16, truncated_to_bfloat16(A @ B), id="store-truncates"),
        pytest.param("return acc", FP32, (A @ B).astype(np.float16), id="sum-kept-in-fp16"),
        pytest.param("return acc + x", BF16, ((A @ B).astype(bfloat16) + X).astype(bfloat16), id="rounded-twice"),
        pytest.param("return gelu(acc)", FP32, gelu_tanh(A @ B), id="the-other-gelu"),
        pytest.param("return exp(x)", FP32, rows_of(np.exp(X) * np.float32(1 + 3e-6)), id="exp-off-by-3e-6"),
        pytest.param("return gelu_tanh(x)", FP32, rows_of(gelu_tanh(X) * (1 + 2**-13)), id="coarse-in-fp32"),
        pytest.param("return relu(log(x))", FP32, rows_of(np.log(np.maximum(X, 1))), id="relu-drops-nan"),
        pytest.param("return sum(acc, 0)", FP32, (A @ B)[:-1].sum(0), id="last-row-dropped"),
        pytest.param("return sum(acc, 0)", FP32, (A @ B).astype(bfloat16).sum(0, np.float32), id="terms-rounded"),
        pytest.param("return amax(acc - 9, 0)", FP32, np.zeros(56), id="maximum-starts-at-0"),
        pytest.param("return amax(log(x), -1)", FP32, np.full(40, np.log(X[-1])), id="maximum-drops-nan"),
        pytest.param(STOCHASTIC, BF16, (A @ B * (1 + 2**-7)).astype(bfloat16), id="past-the-neighbour"),
    ],
)
def test_a_subtle_fault_is_rejected(source, dtype, result):
    with pytest.raises(AssertionError, match="are wrong"):
        assert_within(result, allowed(source, dtype, x=X))


def test_small_integers_leave_no_tolerance():
    a, b = np.rint(2 * A), np.rint(16 * B)
    (result,) = reference.evaluate("return 0.5 * acc + x * 3", a, b, {"x": b[0]}, [FP32])
    assert np.array_equal(result.low, 0.5 * (a @ b) + b[0] * 3)
    assert np.array_equal(result.low, result.high)


def hopper_fp8_sums(a, b, run, fraction_bits=ranges.FP8_SUM_FRACTION_BITS):
    """The tensor cores' arithmetic, one instruction at a time."""

    def cut(terms, largest):
        unit = 2.0 ** (np.floor(np.log2(np.maximum(largest, 2.0**-40))) - fraction_bits)
        return np.trunc(terms / unit) * unit

    products, total = a.astype(float)[:, None] * b.astype(float).T, np.float32(0)
    for start in range(0, len(b), run):
        sums = np.zeros(products.shape[:2])
        for k in range(start, min(start + run, len(b)), 32):
            terms = np.concatenate([sums[..., None], products[..., k : k + 32]], -1)
            sums = cut(terms, np.abs(terms).max(-1, keepdims=True)).sum(-1)
            sums = cut(sums, np.abs(sums))
        total = total + sums.astype(np.float32)
    return total


def test_the_model_of_8bit_sums_accepts_hoppers_and_rejects_coarser_ones():
    a, b = np.abs(np.random.default_rng(0).standard_normal((2, 16, 2048))).astype(ranges.numpy_dtype(ranges.E4M3))

    def share_allowed(run, fast, **options):
        (result,) = reference.evaluate("return acc", a, b.T, {}, [FP32], fast=fast)
        return result.allows(hopper_fp8_sums(a, b.T, run, **options)).mean()

    assert (share_allowed(128, fast=False), share_allowed(2048, fast=True)) == (1, 1)
    assert share_allowed(2048, fast=False) == 0
    assert share_allowed(128, fast=False, fraction_bits=10) == 0


def tf32(x, *, rounds):
    """Ties go away from zero."""
    return ((x.view(np.uint32) + 0x1000 * rounds) & 0xFFFFE000).view(np.float32)


def test_the_model_of_fp32_products_accepts_tf32_parts_and_rejects_fewer_or_cut_ones():
    a, b = np.random.default_rng(0).standard_normal((2, 96, 96), np.float32)
    a[0], b[:, 0] = 1 + 2.0**-11, 1 + 2.0**-11  # Ties.
    (a_high, b_high), (a_cut, b_cut) = ([tf32(x, rounds=rounds) for x in (a, b)] for rounds in (True, False))
    a_low, b_low = tf32(a - a_high, rounds=False), tf32(b - b_high, rounds=False)
    (default,), (fast,) = (reference.evaluate("return acc", a, b, {}, [FP32], fast=x) for x in (False, True))
    assert default.allows(a_low @ b_high + a_high @ b_low + a_high @ b_high).all()
    assert default.allows(a_high @ b_low + a_high @ b_high).mean() < 0.5
    assert fast.allows(a_high @ b_high).all()
    assert fast.allows(a_cut @ b_cut).mean() < 0.5


def test_cases_of_small_integers_leave_no_tolerance():
    names = ("8bit-block", "8bit-fast-e4m3", "8bit-ragged-int8", "8bit-weights-groups-32")
    for case in CASES:
        if case.name in (*names, "fp32-default-kk-integers", "fp32-fast-kk-integers", "sparse-b-e4m3-pairs"):
            (result,) = Data(case).expected()
            assert np.array_equal(result.low, result.high), case.name


def test_zero_times_an_unknown_value_may_be_zero():
    unknown = ranges.anything_where(np.array(True), ranges.exactly(1.0))
    with np.errstate(invalid="ignore"):
        assert ranges.multiply(unknown, ranges.exactly(0.0)).allows(np.array([0, np.nan])).all()


def test_a_doubtful_comparison_allows_both_branches_and_a_clear_one_does_not():
    result = allowed("return where(acc > x, 1, 0)", x=(A @ B)[0])
    assert result.low[0].max() == 0
    assert result.high[0].min() == 1
    assert (result.low == result.high)[1:].mean() > 0.99


def test_a_report_names_the_rows_and_columns():
    result = A @ B
    result[8:16, [3, 40, 41]] = np.nan
    with pytest.raises(AssertionError, match=r"24 of 2240 are wrong, 24 as NaN\s+rows: 8-15\s+columns: 3, 40-41\s"):
        assert_within(result, allowed("return acc"))


@pytest.mark.parametrize("distance", [-1, 5, 2 * 8 + 5])
def test_a_stray_write_is_seen(distance):
    guarded = Guarded((3, 5), FP32, PADDED)
    before = guarded.bytes.copy()
    guarded.view()[...] = 1
    guarded.bytes.view(np.float32)[guarded.start + distance] = 1
    with pytest.raises(AssertionError, match=f"1 stray writes.*: {distance}$"):
        guarded.assert_unchanged(before, "out", except_elements=True)


@pytest.mark.parametrize("dtype", [BF16, "bool"])
def test_an_output_that_is_never_written_fails(dtype, monkeypatch):
    case = Case("idle", "the library does nothing", (4, 4, 4), "return acc > 0", outputs=(Output(dtype),))
    monkeypatch.setattr(backends, "_call", lambda *_: None)
    with pytest.raises(AssertionError, match="16 of 16 are wrong"):
        backends.run_and_check(backends.Cpu("cpu-eigen"), case, Data(case).expected())


def test_a_write_to_an_unused_row_is_seen_even_if_it_is_nan(monkeypatch):
    case = Case("unused", "", **ragged_rows((2, 1), 4, 4, unused=1))
    expected = Data(case).expected()

    def write_every_row(_data, outputs, *_):
        outputs[0].view()[...] = np.where(expected[0].unused, np.nan, expected[0].low)

    monkeypatch.setattr(backends, "_call", write_every_row)
    with pytest.raises(AssertionError, match=r"4 stray writes.*: 12-15$"):
        backends.run_and_check(backends.Cpu("cpu-eigen"), case, expected)


@pytest.mark.parametrize("make", [ragged_rows, ragged_k])
def test_groups_and_indices_mean_what_a_loop_over_terms_gives(make):
    data = Data(Case("loop", "", **make((9, 0, 14), 8, 8, unused=3, gather="int64"), outputs=(Output(FP32),)))
    a, b, gather = (x.view().astype(float) for x in (data.a, *data.weights, data.indices["gather"]))
    (result,) = data.expected()
    sums = np.zeros(result.shape)
    for line, (group, source) in enumerate(zip([0] * 9 + [2] * 14, map(int, gather), strict=False)):
        if make is ragged_rows and 0 <= source < len(a):
            sums[line] = a[source] @ b[group]
        elif make is ragged_k and 0 <= source < a.shape[1]:
            sums[group] += np.outer(a[:, source], b[line])
    assert np.isnan(a).any()
    assert np.isnan(b).any()
    assert np.array_equal(result.low, sums)
    assert np.array_equal(result.high, sums)


def test_the_workspace_is_poisoned_and_a_write_past_it_is_seen(monkeypatch):
    def overrun(*_):
        workspace = Adapter().workspace(None, 64)
        assert (workspace.view(np.uint8) == POISON).all()
        np.lib.stride_tricks.as_strided(workspace, (17,))[:] = 0

    case = Case("overrun", "", (4, 4, 4))
    monkeypatch.setattr(backends, "_call", overrun)
    with pytest.raises(AssertionError, match=r"the workspace.*1 stray writes.*: 16$"):
        backends.run_and_check(backends.Cpu("cpu-eigen"), case, Data(case).expected())


@with_each_poison
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_what_an_adapter_allocates_is_poisoned(framework, poison):
    like = pytest.importorskip(framework).ones(1)
    adapter = adapter_for(type(like))
    with poisoned_allocations(poison):
        tensors = [adapter.workspace(like, 64), adapter.empty(like, (3, 5), (1, 3), FP32)]
    assert [set(np.asarray(tensor).tobytes()) for tensor in tensors] == [{poison}] * 2


def test_the_reference_has_every_function_of_the_library():
    assert {function.name for function in gs._native.functions()} <= set(reference.namespace())


@pytest.mark.long
def test_no_case_passes_because_its_ranges_are_wide():
    shares = {case.name: min(map(sharp_share, Data(case).expected())) for case in CASES}
    assert {name: share for name, share in shares.items() if share < 0.97} == {}
    assert np.mean([min(map(sharp_share, Data(random_case(seed)).expected())) for seed in range(40)]) > 0.97
