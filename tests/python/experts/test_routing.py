"""`route`, `sort_by_expert` and `combine`, against plain loops in float64."""

import math

import numpy as np
import pytest
from support.case import BF16, FP16, FP32
from support.memory import INDEX_POISON, POISON, poisoned_allocations
from support.ranges import numpy_dtype

import gemmsmith as gs

on_each_device = pytest.mark.parametrize(
    "backend", ["cpu-eigen", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
MODES = [(softmax, renormalize) for softmax in ("after", "before", None) for renormalize in (False, True)]


def expected_routing(logits, top_k, softmax, renormalize):
    ids, weights = [], []
    for row in logits.astype(np.float64).reshape(-1, logits.shape[-1]):
        order = sorted(range(len(row)), key=lambda e, row=row: (0, 0) if math.isnan(row[e]) else (1, -row[e]))[:top_k]
        with np.errstate(invalid="ignore"):
            terms = np.exp(row - row[order[0]]) if softmax else row
            chosen = terms[order] / {"after": terms[order].sum(), "before": terms.sum(), None: 1}[softmax]
            weights.append(chosen / chosen.sum() if renormalize else chosen)
        ids.append(order)
    shape = (*logits.shape[:-1], top_k)
    return np.reshape(ids, shape), np.reshape(weights, shape)


def check_routing(backend, logits, top_k, softmax="after", renormalize=False):
    expected = expected_routing(backend.to_numpy(logits), top_k, softmax, renormalize)
    for poison in (POISON, INDEX_POISON):
        with poisoned_allocations(poison):
            ids, weights = map(backend.to_numpy, gs.route(logits, top_k, softmax=softmax, renormalize=renormalize))
        assert (ids.dtype, weights.dtype) == (np.int32, np.float32)
        np.testing.assert_array_equal(ids, expected[0])
        np.testing.assert_allclose(weights, expected[1], rtol=4e-6, atol=1e-30)


def scores(backend, *shape, dtype=BF16):
    """Positive, so that a sum of them cancels nothing, and with many ties."""
    return backend.from_numpy(np.random.default_rng(0).integers(1, 200, shape) / 32, dtype)


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "experts", "top_ks"),
    [
        (BF16, 1, [1]),
        (BF16, 32, [4, 32]),
        (BF16, 100, [1, 3, 8, 33, 64, 100]),
        (FP16, 128, [8]),
        (FP32, 65, [7, 65]),
        (BF16, 513, [2, 513]),
        (BF16, 32768, [70]),
        pytest.param(FP16, 40, [6], marks=pytest.mark.long),
        pytest.param(FP32, 256, [8], marks=pytest.mark.long),
        pytest.param(BF16, 384, [8], marks=pytest.mark.long),
        pytest.param(FP32, 2000, [2000], marks=pytest.mark.long),
    ],
)
def test_route_in_every_mode(backend, dtype, experts, top_ks):
    logits = scores(backend, 1 if experts > 2000 else 11, experts, dtype=dtype)
    for top_k in top_ks:
        for mode in MODES:
            check_routing(backend, logits, top_k, *mode)


@on_each_device
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_route_ranks_special_values(backend, dtype):
    logits = np.full((7, 100), -np.inf)
    logits[0, [70, 3, 40]] = -np.nan, np.nan, np.inf
    logits[1, [9, 5, 80]] = 0.0, -0.0, -1e-7
    logits[2, [99, 33]] = -3, -2
    logits[3] = np.nan
    logits[4, 50] = np.inf
    logits[5] = -np.arange(100) % 7 - 3
    tensor = backend.from_numpy(logits, dtype)
    for softmax in ("after", "before", None):
        check_routing(backend, tensor, 4, softmax)
    ids, weights = map(backend.to_numpy, gs.route(tensor, 4))
    assert ids[:3].tolist() == [[3, 70, 40, 0], [5, 9, 80, 0], [33, 99, 0, 1]]
    assert weights[2, 2:].tolist() == [0, 0]


@on_each_device
def test_route_takes_any_leading_axes_and_strides(backend):
    logits = scores(backend, 3, 5, 7, 200)
    for view in (logits[..., ::2], logits.swapaxes(0, 2)[1:, :, :, 3:103], logits[0, 0, 0, :99], logits[:, :0, :, :99]):
        check_routing(backend, view, 5)
    check_routing(backend, scores(backend, 100, 2100).T, 8, "before")


def expected_order(ids, experts):
    flat = ids.ravel().astype(np.int64)
    live = [slot for slot, expert in enumerate(flat.tolist()) if 0 <= expert < experts]
    live.sort(key=flat.__getitem__)
    slots, rows = np.full(flat.size, -1), np.full(flat.size, -1)
    slots[: len(live)], rows[live] = live, range(len(live))
    offsets = np.searchsorted(flat[live], np.arange(experts + 1))
    return offsets, slots // max(ids.shape[-1], 1), slots, rows.reshape(ids.shape)


def check_sort(backend, ids, experts):
    order = expected_order(backend.to_numpy(ids), experts)
    for poison in (POISON, INDEX_POISON):
        with poisoned_allocations(poison):
            results = gs.sort_by_expert(ids, experts)
        for actual, expected in zip(results, order, strict=True):
            np.testing.assert_array_equal(backend.to_numpy(actual), expected.astype(np.int32), strict=True)


@on_each_device
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"),
    [
        (0, 4, 8),
        (5, 0, 8),
        (1, 1, 1),
        (1, 8, 128),
        (11, 3, 255),
        (25, 4, 3),
        (32, 8, 128),
        (32, 8, 256),
        (257, 1, 128),
        (256, 8, 128),
        (683, 3, 32),
        (8192, 8, 128),
        (30000, 5, 3),
        (700, 7, 510),
        (700, 7, 511),
        (9, 2, 32768),
        (3000, 3, 32768),
        (20000, 2, 2000),
    ],
)
def test_sort_by_expert(backend, tokens, top_k, experts):
    ids = np.random.default_rng(0).integers(-1, experts + 1, (tokens, top_k))
    check_sort(backend, backend.indices(ids), experts)


@on_each_device
@pytest.mark.parametrize("count", [10, 40, 5000])
def test_sort_of_skewed_skipped_and_strided_ids(backend, count):
    wide = np.random.default_rng(0).choice([0, 2, 2, 5, -1, 6, 2**31 - 1, -(2**31), 2**32 + 1, -(2**63)], (count, 2, 6))
    ids = backend.indices(wide, "int64")
    for view in (ids, ids[::2, :, 1:4], ids.swapaxes(0, 1), ids[:, 0, 0], ids * 0 + 5, ids * 0 - 1):
        check_sort(backend, view, 6)


@on_each_device
def test_combine_weighs_skips_and_writes_to_out(backend):
    y_rows = backend.from_numpy(np.arange(5)[:, None] * np.ones(64) + [[0], [0], [0], [np.nan], [0]], BF16)
    rows = backend.indices([[1, 4], [-1, 5], [2, 2], [2**31 - 1, 4]])
    weights = backend.from_numpy([[2, 0.5], [np.nan, 1], [1, 3], [np.inf, -1]], FP32)
    assert backend.to_numpy(gs.combine(y_rows, rows))[:, 0].tolist() == [5, 0, 4, 4]
    out = backend.from_numpy(np.full((4, 64), np.nan), BF16)
    assert gs.combine(y_rows, rows, weights, out=out) is out
    assert backend.to_numpy(out)[:, -1].tolist() == [4, 0, 8, -4]


def test_combine_takes_leading_axes_with_any_strides():
    random = np.random.default_rng(0)
    y_rows, weights = (random.integers(-4, 5, shape).astype(np.float32) for shape in ((7, 5), (2, 3, 4, 2)))
    rows = random.integers(0, 7, weights.shape)
    expected = (y_rows[rows] * weights[..., None]).sum(-2)
    assert np.array_equal(gs.combine(y_rows, rows, weights), expected)
    assert np.array_equal(gs.combine(y_rows, np.asfortranarray(rows), weights), expected)
    assert np.array_equal(gs.combine(y_rows, rows[1, 2, 3], weights[1, 2, 3]), expected[1, 2, 3])


class Producer:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    __dlpack__ = None  # A producer is known by its type.


def test_any_dlpack_producer():
    logits = np.random.default_rng(0).standard_normal((6, 4), np.float32)
    ids, weights = gs.route(Producer(logits), 2)
    order = gs.sort_by_expert(ids, 4)
    y = gs.combine(Producer(np.ones((12, 3), np.float32)), order.rows, weights, out_dtype="float16")
    np.testing.assert_array_equal(np.from_dlpack(ids), gs.route(logits, 2).ids)
    np.testing.assert_array_equal(np.from_dlpack(y), np.ones((6, 3), numpy_dtype(FP16)), strict=True)


LOGITS, IDS = np.zeros((3, 4), np.float32), np.zeros((3, 2), np.int32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gs.route(LOGITS, 5), ValueError, r"route: 'top_k' is 5 and 'logits' is \(3, 4\)"),
        (lambda: gs.route(LOGITS, 0), ValueError, "route: 'top_k' is 0"),
        (lambda: gs.route(LOGITS, 2.0), TypeError, "route: 'top_k' is 2.0"),
        (lambda: gs.route(LOGITS, True), TypeError, "route: 'top_k' is True"),
        (lambda: gs.route(LOGITS, 2, softmax=True), ValueError, "route: 'softmax' is True"),
        (lambda: gs.route(LOGITS, 2, renormalize="no"), TypeError, "route: 'renormalize' is 'no'"),
        (lambda: gs.route(IDS, 2), TypeError, "route: 'logits' is int32"),
        (lambda: gs.route(None, 2), TypeError, "route: 'logits' is None"),
        (lambda: gs.route(np.zeros((), np.float32), 1), ValueError, "route: 'logits' has no axes"),
        (lambda: gs.route(np.zeros(32769, np.float32), 1), ValueError, "route: 'logits' .* from 1 to 32768"),
        (lambda: gs.sort_by_expert(LOGITS, 4), TypeError, "sort_by_expert: 'ids' is float32"),
        (lambda: gs.sort_by_expert(IDS, 32769), ValueError, "sort_by_expert: 'num_experts' is 32769"),
        (lambda: gs.sort_by_expert(np.broadcast_to(IDS[0], (2**30, 2)), 4), ValueError, r"from 0 to 2\^31 - 1. Split"),
        (lambda: gs.combine(LOGITS, IDS[0, 0, ...]), ValueError, r"combine: 'rows' has no axes"),
        (lambda: gs.combine(LOGITS, IDS, LOGITS), ValueError, r"combine: 'weights' is \(3, 4\)"),
        (lambda: gs.combine(LOGITS.astype(np.uint8), IDS), TypeError, "combine: 'y_rows' is uint8"),
        (lambda: gs.combine(LOGITS, IDS, IDS.astype(np.uint8)), TypeError, "combine: 'weights' is uint8"),
        (lambda: gs.combine(LOGITS, IDS, out=LOGITS), ValueError, "combine: 'out' shares memory"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
