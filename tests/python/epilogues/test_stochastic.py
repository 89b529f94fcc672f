"""Stochastic rounding. Its statistics are measured on the CPU, and every back end must give the very same bits.

A statistic may be off by `SIGMAS` standard deviations. True random bits would pass each test with a probability above
1 - 1e-5. The seeds are fixed, so no test fails by chance.
"""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.case import BF16, FP16, FP32, Case, Data, Output, Tensor
from support.parameters import on_every_backend
from support.ranges import E4M3, E5M2, FP8, numpy_dtype
from support.table import CASES
from support.table.common import SEED

import gemmsmith as gs

SIGMAS = 6
SIDE = 512
EACH_TYPE = pytest.mark.parametrize("dtype", [BF16, FP16])


@gs.fuse
def _round(_, x, dtype, seed):
    return gs.cast(x, dtype, rounding="stochastic", seed=seed)


def rounded(values, dtype, seed=SEED):
    """The plainest call that rounds these values: all their rows in one matrix, on the CPU."""
    matrix = np.asarray(values, np.float32).reshape(-1, values.shape[-1])
    a, b = np.zeros((len(matrix), 1), np.float32), np.zeros((1, matrix.shape[1]), np.float32)
    return _round(a, b, matrix, dtype, seed).astype(np.float64).reshape(values.shape)


def coins(seed, dtype=BF16):
    """1 where a value halfway between two neighbours goes up, and -1 where it goes down."""
    half_gap = float(ml_dtypes.finfo(numpy_dtype(dtype)).eps) / 2
    return (rounded(np.full((SIDE, SIDE), 1 + half_gap), dtype, seed) - 1) / half_gap - 1


def assert_fair(signs):
    assert abs(signs.mean()) <= SIGMAS / signs.size**0.5


@on_every_backend(case for case in CASES if case.name.startswith("stochastic-"))
def test_bits_depend_only_on_the_seed_the_row_and_the_column(case, outputs_of):
    (result,) = outputs_of(case)
    without_cast = f"cast = lambda value, *_, **__: value\n{case.epilogue}"
    (values,) = Data(replace(case, epilogue=without_cast, outputs=(Output(FP32),))).expected()
    assert np.array_equal(values.low, values.high)
    seed = case.inputs.get("seed", SEED)
    plain = rounded(values.low, FP16 if f"'{FP16}'" in case.epilogue else BF16, getattr(seed, "values", seed))
    assert np.mean(plain != values.low) > 0.9
    np.testing.assert_array_equal(result.astype(np.float64), plain)


def edge_values(dtype):
    """Every value of the type, each moved up a little in fp32, and what lies beyond its range."""
    # Those of bf16 include every fp8 value, and many between them.
    wide = numpy_dtype(FP16 if dtype == FP16 else BF16)
    with np.errstate(invalid="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(wide).astype(np.float32).view(np.uint32)
    # The last are NaNs that adding or dropping low bits would turn into a zero or an infinity.
    beyond = [0x7F7FFFFF, 0xFF7FFFFF, 0x477FF000, 0x47800000, 0xC7800000, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF]
    bits = np.concatenate([every, every + 1, every + 0xFFF, np.resize(np.uint32(beyond), 2**12)])
    return bits.view(np.float32).reshape(-1, 256)


@on_every_backend(
    Case(
        f"8bit-{dtype}" if dtype in FP8 else dtype,
        "representable values and NaN stay, and the others become a finite neighbour",
        (len(values), 256, 8),
        f"return cast(x, '{dtype}', rounding='stochastic', seed={SEED})",
        {"x": Tensor("m, n", FP32, values=values)},
        (Output(dtype),),
    )
    for dtype, values in ((dtype, edge_values(dtype)) for dtype in (BF16, FP16, *FP8))
)
def test_the_edges_of_each_type(case, outputs_of):
    (result,) = outputs_of(case)
    values = case.inputs["x"].values
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(result.astype(np.float64), rounded(values, case.outputs[0].dtype))
    assert np.array_equal(np.signbit(result)[~np.isnan(values)], np.signbit(values)[~np.isnan(values)])


@pytest.mark.parametrize("share", [1 / 1024, 0.1, 0.5, 0.75, 1023 / 1024])
@pytest.mark.parametrize(
    ("dtype", "near", "gap"),
    [
        (BF16, 1, 2**-7),
        (BF16, -(2**60), -(2**53)),
        (BF16, 2 - 2**-7, 2**-7),
        (BF16, 0, 2**-133),
        (FP16, 1, 2**-10),
        (FP16, -65472, -32),
        (FP16, 2**-14 - 2**-24, 2**-24),
        (FP16, -3 * 2**-24, -(2**-24)),
        (FP16, 0, 2**-24),
        pytest.param(E4M3, 1, 2**-3, id="8bit-e4m3"),
        pytest.param(E4M3, -416, -32, id="8bit-e4m3-largest"),
        pytest.param(E4M3, 2**-6 - 2**-9, 2**-9, id="8bit-e4m3-subnormal"),
        pytest.param(E4M3, 0, -(2**-9), id="8bit-e4m3-zero"),
        pytest.param(E5M2, 1.75, 2**-2, id="8bit-e5m2"),
        pytest.param(E5M2, 49152, 8192, id="8bit-e5m2-largest"),
        pytest.param(E5M2, 0, 2**-16, id="8bit-e5m2-zero"),
    ],
)
def test_it_is_unbiased(dtype, near, gap, share):
    """A value that lies `share` of the way from one neighbour to the other becomes the other that often."""
    value = float(np.float32(near + share * gap))
    chance = (value - near) / gap
    moved = (rounded(np.full((SIDE, SIDE), value), dtype) - near) / gap
    assert np.unique(moved).tolist() == [0, 1]
    assert abs(moved.mean() - chance) <= SIGMAS * (chance * (1 - chance) / moved.size) ** 0.5


@EACH_TYPE
@pytest.mark.parametrize("seed", [0, 1, SEED])
def test_no_two_positions_are_correlated(dtype, seed):
    signs = coins(seed, dtype)
    # The mean product of the signs, at every distance down and across.
    correlations = np.fft.irfft2(np.abs(np.fft.rfft2(signs)) ** 2).ravel()[1:] / signs.size
    # There are 2^18 of them, so one more sigma. A distance of half the side counts each pair twice.
    assert np.abs(correlations).max() <= (SIGMAS + 1) / SIDE
    assert_fair(signs)
    assert_fair((signs * signs.T)[np.triu_indices(SIDE, 1)])
    assert_fair(signs[::2, ::2] * signs[1::2, ::2] * signs[::2, 1::2] * signs[1::2, 1::2])


@EACH_TYPE
def test_no_row_or_column_is_biased_or_like_another(dtype):
    for lines in (coins(SEED, dtype), coins(SEED, dtype).T):
        assert np.abs(lines.mean(1)).max() <= SIGMAS / SIDE**0.5
        assert np.abs(lines @ lines.T / SIDE - np.eye(SIDE)).max() <= (SIGMAS + 1) / SIDE**0.5


@pytest.mark.parametrize(
    "seeds", [(0, 1), (1, 2), (0, 2**32), (1, 2**32), (0, 2**32 + 1), (0, 2**63), (-1, 2**32 - 1)], ids=str
)
def test_no_seed_gives_a_shifted_copy_of_anothers_bits(seeds):
    first, second = (np.fft.rfft2(coins(seed)) for seed in seeds)
    assert np.abs(np.fft.irfft2(first * second.conj())).max() / SIDE**2 <= (SIGMAS + 1) / SIDE


def test_no_seed_gives_anothers_rows_in_a_new_order():
    rows = np.concatenate([coins(seed) for seed in (0, 1, 2, 3, 2**32)])
    assert len({row.tobytes() for row in rows}) == len(rows)


def test_one_position_is_unbiased_over_the_seeds_of_a_training_run():
    halfway = np.full((2, 2), 1 + 2**-8)
    signs = np.array([(rounded(halfway, BF16, step) - 1) * 2**8 - 1 for step in range(4096)])
    for series in signs.reshape(-1, 4).T:
        assert_fair(series)
        assert_fair(series[1:] * series[:-1])


@pytest.mark.parametrize("seed", [0, 7, -1, 2**31, -(2**31), 2**53 + 1, -(2**63), 2**63, 2**64 - 1])
def test_a_seed_means_the_same_in_every_form(seed):
    values = np.full((8, 64), 1 + 2**-8, np.float32)
    arguments = np.zeros((8, 1), np.float32), np.zeros((1, 64), np.float32), values
    constant = gs.fuse(lambda _, x: gs.cast(x, BF16, rounding="stochastic", seed=seed))
    signed = np.array(seed % 2**64, np.uint64).view(np.int64)
    forms = [seed, signed, signed.reshape(1), signed.reshape(1, 1, 1), *[signed.astype(np.int32)] * (abs(seed) < 2**31)]
    results = [constant(*arguments), gs.fuse(constant.text())(*arguments)]
    results += [_round(*arguments, BF16, form) for form in forms]
    assert len({(result.shape, result.tobytes()) for result in results}) == 1


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"dtype": BF16, "rounding": "stochastic"}, "seed"),
        ({"dtype": BF16, "seed": 1}, "seed"),
        ({"dtype": BF16, "rounding": "stochastic", "seed": 1.5}, "seed"),
        ({"dtype": BF16, "rounding": "stochastic", "seed": 2**64}, "seed"),
        ({"dtype": BF16, "rounding": "random", "seed": 1}, "rounding"),
        ({"dtype": FP32, "rounding": "stochastic", "seed": 1}, "dtype"),
        ({"dtype": "int32", "rounding": "stochastic", "seed": 1}, "dtype"),
        ({"dtype": "int8", "rounding": "stochastic", "seed": 1}, "dtype"),
    ],
    ids=str,
)
def test_a_bad_cast_is_refused(keywords, named):
    with pytest.raises((TypeError, ValueError), match=named):
        gs.fuse(lambda acc: gs.cast(acc, **keywords)).text()


def test_a_computed_seed_is_refused():
    with pytest.raises((TypeError, ValueError), match="seed"):
        gs.fuse(lambda acc, step: gs.cast(acc, BF16, rounding="stochastic", seed=step + 1)).text()


@pytest.mark.parametrize(
    "seed",
    [1.5, 2**64, np.ones((), np.float32), np.ones((), bool), np.ones(2, np.int64), np.ones(0, np.int64)],
    ids=repr,
)
def test_a_bad_seed_is_refused(seed):
    with pytest.raises((TypeError, ValueError), match="seed"):
        rounded(np.ones((2, 2)), BF16, seed)


def test_a_store_may_not_undo_the_rounding():
    ones = np.ones((8, 8), np.float16)
    with pytest.raises(TypeError, match="would undo a stochastic rounding"):
        gs.fuse("cast(acc, float16, stochastic, 1)")(ones, ones, out_dtype="bfloat16")
