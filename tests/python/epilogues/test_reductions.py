"""Reductions as outputs: special values, repeatability and refusals. Their ordinary cases are rows of the table."""

import numpy as np
import pytest
from support.case import BF16, FP32, Case, Tensor
from support.parameters import CPU_CONFIGS, on_every_backend
from support.table.common import LOGSUMEXPS, OTHER_REDUCERS, RAGGED, SCHEDULES, SMALL_TILE, reducing

import gemmsmith as gs


def special_values():
    rows = {
        "nan-first": {0: np.nan},
        "nan-last": {-1: np.nan},
        "infinity": {70: np.inf},
        "both-infinities": {0: -np.inf, -1: np.inf},
        "only-minus-infinity": {...: -np.inf},
    }
    for name, specials in rows.items():
        bias = np.zeros(RAGGED[1])
        for column, value in specials.items():
            bias[column] = value
        for suffix, reducers in {"": (), "-others": (OTHER_REDUCERS,), "-logsumexp": (LOGSUMEXPS,)}.items():
            fields = reducing(RAGGED, *reducers)
            fields["inputs"]["bias"] = Tensor("n", values=bias)
            yield Case(name + suffix, "it reaches the results that it is part of", **fields, config=SMALL_TILE)


@on_every_backend(special_values())
def test_special_values_spread(case, check):
    check(case)


@on_every_backend(
    Case(
        config,
        "sums that depend on their order",
        **reducing((776, 1040, 72), OTHER_REDUCERS),
        data="normal",
        config=f"{config}-rolled",
    )
    for config in SCHEDULES[::3]
)
def test_results_repeat_bit_for_bit(case, outputs_of):
    assert len({b"".join(output.tobytes() for output in outputs_of(case)[1:]) for _ in range(2)}) == 1


@pytest.fixture
def restored_threads():
    before = gs.get_num_threads()
    yield
    gs.set_num_threads(before)


@pytest.mark.usefixtures("restored_threads")
@pytest.mark.parametrize("backend", CPU_CONFIGS, indirect=True)
@pytest.mark.parametrize("shape", [(700, 900), (24, 3000), (3000, 24), (5, 130, 70)], ids=str)
def test_the_number_of_threads_changes_no_bit(backend, shape):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(size, np.float32) for size in ((*shape[:-1], 96), (96, shape[-1])))
    sums = gs.fuse(lambda acc: tuple(gs.sum(acc, axis) for axis in (-1, -2, 0, None)))
    results = set()
    for threads in (1, 2, 3, 8):
        gs.set_num_threads(threads)
        results.add(b"".join(result.tobytes() for result in sums(a, b, **backend.options())))
    assert len(results) == 1


def test_the_backward_step_of_a_scaled_gated_layer(backend):
    @gs.fuse
    def backward(acc, z, s):
        h, pullback = gs.vjp(gs.swiglu, *gs.halves(z))
        return gs.join_halves(*pullback(acc * s)), h * s, gs.sum(h * acc, axis=-1)

    torch, (m, n, k) = pytest.importorskip("torch"), RAGGED
    random = np.random.default_rng(0)
    arrays = [random.integers(-32, 33, shape) / 16 for shape in ((m, k), (k, n), (m, 2 * n), (m, 1))]
    results = backward(*(backend.from_numpy(array, BF16) for array in arrays), **backend.options())

    dy, weight, z, s = (torch.tensor(array, requires_grad=True) for array in arrays)
    h = torch.nn.functional.silu(z[:, :n]) * z[:, n:]
    (h * s @ weight.T).backward(dy)
    dz, scaled, ds = (backend.to_numpy(result) for result in results)
    assert (dz.dtype.name, scaled.dtype.name, ds.dtype.name) == (BF16, BF16, FP32)
    # One rounding to bfloat16, and the hardware's tanh on a product of up to 2^8.
    np.testing.assert_allclose(dz.astype(float), z.grad, rtol=2**-8, atol=2**-4)
    np.testing.assert_allclose(scaled.astype(float), (h * s).detach(), rtol=2**-8, atol=2**-8)
    magnitudes = (h * (dy @ weight)).abs().sum(-1).detach().numpy()
    assert (np.abs(ds - s.grad[:, 0].numpy()) <= 1e-5 * magnitudes).all()


A, B = np.ones((6, 4), np.float32), np.ones((4, 8), np.float32)


def test_the_text_of_a_reduction_reads_back():
    fused = gs.fuse(lambda acc, start: (gs.amax(acc, (0, -1), keepdims=True, initial=start), gs.sum(acc, initial=-2)))
    again = gs.fuse(fused.text())
    assert again.text() == fused.text()
    assert [result.tolist() for result in again(A, B, 5.0)] == [[[5]], 190]


def test_a_cached_plan_takes_a_new_initial_value():
    fused = gs.fuse(lambda acc, start: gs.sum(acc, initial=start))
    assert [fused(A, B, start).item() for start in (1.0, -2.5, 7)] == [193, 189.5, 199]


def test_one_out_dtype_applies_to_reductions_too():
    fused = gs.fuse(lambda acc: (acc, gs.sum(acc, -1)))
    assert [result.dtype.name for result in fused(A, B, out_dtype="float16")] == ["float16"] * 2


def test_a_reduction_may_be_reduced_or_cast():
    total, rounded = gs.fuse("return sum(sum(acc, axis=-1)), cast(sum(acc), 'float16')")(A, B)
    assert (total.item(), rounded.item(), rounded.dtype) == (192, 192, np.float16)


def test_a_reduction_as_an_initial_value_is_refused_with_a_remedy():
    with pytest.raises(ValueError, match=r"'initial'.*before the call"):
        gs.fuse("return sum(acc, initial=amax(acc))")(A, B)


@pytest.mark.parametrize("axis", [2, -3, (0, 0), (1, -1), (), 2**40, 1.0, "rows", (0, None)], ids=repr)
def test_a_bad_axis_is_refused(axis):
    with pytest.raises((TypeError, ValueError), match="axis"):
        gs.fuse(lambda acc: gs.sum(acc, axis))(A, B)


@pytest.mark.parametrize("shape", [(8,), (6, 1), (2, 6), (6, 8)], ids=str)
def test_an_initial_value_of_the_wrong_shape_is_refused(shape):
    with pytest.raises(ValueError, match="'start'"):
        gs.fuse(lambda acc, start: gs.sum(acc, -1, initial=start))(A, B, np.ones(shape, np.float32))


@pytest.mark.parametrize("initial", [lambda acc: acc, lambda _: gs.row(), lambda _: "zero"], ids=["acc", "row", "text"])
def test_an_initial_value_that_is_no_number_or_input_is_refused(initial):
    with pytest.raises((TypeError, ValueError), match="initial"):
        gs.fuse(lambda acc: gs.sum(acc, initial=initial(acc)))(A, B)


@pytest.mark.parametrize("shape", [(8,), (6, 1), (6, 8), ()], ids=str)
def test_an_output_of_the_wrong_shape_is_refused(shape):
    with pytest.raises(ValueError, match="'out'"):
        gs.fuse("return sum(acc, axis=-1)")(A, B, out=np.zeros(shape, np.float32))


# Each gives a, the input x and the outputs, from one buffer of 8 x 8.
OVERLAPS = {
    "operand": ("return sum(acc * x, axis=-1)", lambda buffer: (buffer, 2.0, buffer[0])),
    "matrix": ("return acc * x, sum(acc, axis=-1)", lambda buffer: (None, 2.0, (buffer, buffer[:, 0]))),
    "reduction": ("return sum(acc * x, axis=0), amax(acc, axis=0)", lambda buffer: (None, 2.0, (buffer[0],) * 2)),
    "shifted-initial": ("return sum(acc, axis=0, initial=x)", lambda buffer: (None, buffer[0], buffer.ravel()[1:9])),
    "broadcast-initial": ("return sum(acc, axis=0, initial=x)", lambda buffer: (None, buffer[0, :1], buffer[0])),
    "itself": (
        "return sum(acc * x, axis=0)",
        lambda buffer: (None, 2.0, np.lib.stride_tricks.as_strided(buffer, (8,), (0,))),
    ),
}


@pytest.mark.parametrize("name", OVERLAPS)
def test_an_output_that_shares_memory_is_refused_before_it_is_written(name):
    source, arguments = OVERLAPS[name]
    buffer, ones = np.ones((2, 8, 8), np.float32)
    a, x, out = arguments(buffer)
    with pytest.raises(ValueError, match="'out"):
        gs.fuse(source)(ones if a is None else a, ones, x, out=out)
    assert (buffer == 1).all()


def test_an_output_that_every_tile_reads_is_refused_or_written_last():
    x = np.ones(8, np.float32)
    try:
        gs.fuse("return sum(acc + x, axis=0, initial=x)")(A, B, x, out=x)
    except ValueError as refusal:
        assert "'out" in str(refusal)
    else:
        assert (x == 31).all()


def test_a_matrix_that_overwrites_an_initial_value_is_refused_or_leaves_it_its_old_values():
    fused = gs.fuse("return acc + x, sum(acc, axis=-1, keepdims=True, initial=x)")
    x = np.ones((6, 1), np.float32)
    try:
        _, total = fused(A, B[:, :1], x, out=(x, None))
    except ValueError as refusal:
        assert "'out" in str(refusal)
    else:
        assert (total == 5).all()
