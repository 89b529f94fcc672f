"""`gs.quantize`, `gs.pack` and `dequantize` of the 4-bit formats give the CPU's bits on a GPU."""

import numpy as np
import pytest
from support.case import BF16, FP16, FP32
from support.ranges import numpy_dtype

import gemmsmith as gs
from gemmsmith._operands.packed import unpacked

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", ["gpu"], indirect=True)]

RULES = {
    "int4": {"format": "int4"},
    "int4-zero-points": {"format": "int4", "block": (1, 32), "symmetric": False},
    "nvfp4": {"format": "nvfp4"},
    "nf4": {"format": "nf4"},
    "int4-rows": {"format": "int4", "block": (1, -1), "symmetric": False},
    "int4-powers": {"format": "int4", "block": (1, 96), "power_of_two": True},
    "nf4-rows": {"format": "nf4", "block": (1, -1)},
}
USUAL = ("int4", "int4-zero-points", "nvfp4", "nf4")
F = np.float32


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def drawn(shape):
    random = np.random.default_rng(0)
    return random.normal(size=shape) * np.exp(2 * random.normal(size=(*shape[:-1], 1)) - 4)


def assert_same(backend, on_gpu, on_cpu):
    """NaN's sign and payload are free."""
    result = backend.to_numpy(on_gpu)
    assert result.dtype == on_cpu.dtype
    np.testing.assert_array_equal(result.astype(F), on_cpu.astype(F))


def assert_same_parts(backend, on_gpu, on_cpu):
    for name in ("scales", "zero_point", "global_scale", "values"):
        if (part := getattr(on_cpu, name)) is not None:
            assert_same(backend, getattr(on_gpu, name), part)


def quantized_twice(backend, x, dtype, rule, view=lambda x: x):
    """The GPU's result and the CPU's, which must agree."""
    x = x.astype(F)
    on_gpu = gs.quantize(view(backend.from_numpy(x, dtype)), **RULES[rule])
    on_cpu = gs.quantize(view(x.astype(numpy_dtype(dtype))), **RULES[rule])
    assert_same_parts(backend, on_gpu, on_cpu)
    return on_gpu, on_cpu


@pytest.mark.parametrize("rule", [rule if rule in USUAL else long(rule) for rule in RULES])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 37, 1120), BF16), ((5, 70), BF16), long((3, 40000), FP16), long((3, 2), "float64")]
)
def test_quantize(backend, rule, shape, dtype):
    quantized_twice(backend, drawn(shape), dtype, rule)


@pytest.mark.parametrize("rule", ["int4-zero-points", *map(long, ("int4", "nvfp4", "nf4", "int4-rows"))])
def test_quantize_in_any_layout(backend, rule):
    for view in (lambda x: x.swapaxes(-1, -2), lambda x: x[..., 1:131], lambda x: x[::2, 1:, ::2]):
        quantized_twice(backend, drawn((3, 134, 264)), BF16, rule, view)


@pytest.mark.parametrize("rule", USUAL)
def test_quantize_near_ties(backend, rule):
    """A group's extremes leave it unscaled. Its other values lie on and beside a midpoint between two codes."""
    low, high = {"int4": (-7, 7), "int4-zero-points": (-5, 10), "nvfp4": (-6, 6), "nf4": (-1, 1)}[rule]
    levels = np.arange(2 * low, 2 * high + 1, dtype=F) / 2
    if rule == "nf4":
        levels = np.unique(
            gs.Quantized(np.arange(16, dtype=np.uint8)[None], 1.0, format="nf4", block=(1, 32)).dequantize()
        )
    ties = np.concatenate([levels, (levels[1:] + levels[:-1]) / 2])
    x = np.zeros((len(ties), 128), F)
    x[:, :5] = np.stack(
        [ties, np.nextafter(ties, F(low)), np.nextafter(ties, F(high)), 0 * ties + low, 0 * ties + high], -1
    )
    quantized_twice(backend, x, FP32, rule)


@pytest.mark.parametrize("rule", USUAL)
def test_quantize_at_the_ends_of_the_range(backend, rule):
    """Each matrix has one size, since nvfp4's global scale follows it, and its rows shrink from there."""
    sizes = np.array([0, 2.0**-149, 2.0**-126, 2.0**-110, 2.0**-99, 2 - 2.0**-23, 2.0**120, 2.0**127, np.finfo(F).max])
    x = sizes[:, None, None] * 0.6 ** np.arange(40)[:, None] * np.cos(np.arange(256))
    spoiled = np.stack([drawn(x.shape[1:])] * 3)
    spoiled[:, 3, 5] = np.nan, np.inf, -np.inf
    quantized_twice(backend, np.concatenate([x, spoiled]), FP32, rule)


@pytest.mark.parametrize("rule", USUAL)
@pytest.mark.parametrize("shape", [(2, 37, 1120), long((1, 32)), long((5, 70))])
def test_pack_and_dequantize(backend, rule, shape):
    on_gpu, on_cpu = (x.mT for x in quantized_twice(backend, drawn(shape), BF16, rule))
    packed = unpacked(gs.pack(on_gpu))
    assert_same_parts(backend, packed, unpacked(gs.pack(on_cpu)))
    for weight in (on_gpu, packed):
        assert_same(backend, weight.dequantize(), on_cpu.dequantize())
    assert_same(backend, packed.mT.dequantize(BF16), on_cpu.mT.dequantize(BF16))
