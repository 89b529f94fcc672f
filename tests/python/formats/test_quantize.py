"""`gs.quantize` of tensors and `dequantize`, bit for bit against their formulas in NumPy."""

import numpy as np
import pytest
from support.case import BF16, FP16, FP32
from support.ranges import numpy_dtype

import gemmsmith as gs

on_each_device = pytest.mark.parametrize(
    "backend", ["cpu-eigen", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
E4M3, E5M2, INT8 = "float8_e4m3fn", "float8_e5m2", "int8"
LARGEST = {E4M3: 448, E5M2: 57344, INT8: 127}
F = np.float32


def long(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.long)


def per_block(fold, x, block):
    if block is None:
        return fold.reduce(x, axis=None)
    for axis, size in zip((-2, -1), block, strict=True):
        x = fold.reduceat(x, [0] if size == -1 else range(0, x.shape[axis], size), axis)
    return x


def spread(entries, block, shape):
    for axis, size in zip((-2, -1), block or (), strict=False):
        entries = entries if size == -1 else entries.take(np.arange(shape[axis]) // size, axis)
    return entries


def fitted(x, format, block=None, power_of_two=False, symmetric=True):
    high, low = per_block(np.maximum, np.maximum(x, 0), block), per_block(np.minimum, np.minimum(x, 0), block)
    floor = F(2.0**-100)
    extent, limit = (np.maximum(high, -low), LARGEST[format]) if symmetric else (high - low, 255)
    scales = np.maximum(extent, floor) / F(limit)
    if power_of_two:
        scales = np.exp2(np.ceil(np.log2(scales.astype(np.float64)))).astype(F)
    return scales, None if symmetric else np.nan_to_num(np.rint(F(-128) - low / scales))


def codes(x, format, scales, zero_points=0):
    if format == INT8:
        return np.clip(np.nan_to_num(np.rint(x / scales)) + zero_points, -128, 127)
    return np.clip(x * (F(1) / scales), -LARGEST[format], LARGEST[format]).astype(numpy_dtype(format)).astype(F)


def check(backend, x, format, block=None, out=None, dequantizes=False, **rule):
    result = gs.quantize(x, format, block=block, out=out, **rule)
    x = backend.to_numpy(x).astype(F)
    with np.errstate(invalid="ignore", over="ignore"):
        scales, zero_points = fitted(x, format, block, **rule)
        each_scale = spread(scales, block, x.shape)
        each_zero = 0 if zero_points is None else spread(zero_points, block, x.shape)
        values = codes(x, format, each_scale, each_zero)
    np.testing.assert_array_equal(backend.to_numpy(result.scales), scales, strict=True)
    np.testing.assert_array_equal(backend.to_numpy(result.values).astype(F), values)
    if zero_points is not None:
        np.testing.assert_array_equal(backend.to_numpy(result.zero_point), zero_points)
    if dequantizes:
        np.testing.assert_array_equal(backend.to_numpy(result.dequantize()), (values - each_zero) * each_scale)


def drawn(shape):
    """Magnitudes vary by row and by column, so that no two blocks have one scale."""
    random = np.random.default_rng(0)
    rows = np.exp(random.normal(size=(*shape[:-1], 1)))
    return random.normal(0.3, size=shape) * rows * np.exp(random.normal(size=shape[-1:]))


@on_each_device
@pytest.mark.parametrize(
    ("shape", "dtype", "format", "block", "rule"),
    [
        pytest.param((2, 37, 392), BF16, E4M3, (1, 128), {"dequantizes": True}, id="row blocks"),
        pytest.param((5, 261), BF16, E4M3, (1, 128), {"power_of_two": True}, id="odd rows"),
        pytest.param((2, 130, 264), BF16, E4M3, (128, 128), {}, id="squares"),
        pytest.param((259, 136), BF16, E4M3, (128, 1), {}, id="column blocks"),
        pytest.param((3, 5000), FP16, INT8, (1, -1), {}, id="rows"),
        pytest.param((3, 32768), FP32, INT8, (1, -1), {"symmetric": False}, id="the longest rows of one launch"),
        pytest.param((2, 700, 200), BF16, E4M3, None, {}, id="a whole tensor"),
        pytest.param((2, 700, 200), BF16, E4M3, (-1, -1), {}, id="whole matrices"),
        long((3, 40003), BF16, E5M2, (1, -1), {}, id="longer rows"),
        long((2100, 40), BF16, INT8, (-1, 1), {"symmetric": False, "dequantizes": True}, id="long columns"),
        long((600, 24), FP32, E4M3, (-1, 1), {}, id="short columns"),
        long((70, 100), FP16, E5M2, (1, 32), {"power_of_two": True}, id="short row blocks"),
        long((20, 50), "float64", INT8, (3, 5), {"dequantizes": True}, id="odd blocks"),
        long((9, 11), BF16, E4M3, (1, 1), {}, id="single elements"),
        long((500, 700), BF16, INT8, (200, 300), {"symmetric": False, "power_of_two": True}, id="large blocks"),
        long((20000,), BF16, E4M3, None, {}, id="a vector"),
    ],
)
def test_fitted_scales(backend, shape, dtype, format, block, rule):
    check(backend, backend.from_numpy(drawn(shape), dtype), format, block, **rule)


@on_each_device
@pytest.mark.parametrize("block", [(1, 128), (128, 1), long((128, 128), id="squares"), long((1, -1), id="rows")])
@pytest.mark.parametrize("shape", [(136, 264), (131, 259)])
def test_either_major_and_nothing_outside_the_values(backend, shape, block):
    def laid_out(array, dtype, transposed):
        return backend.from_numpy(array.T.copy(), dtype).T if transposed else backend.from_numpy(array, dtype)

    for source_transposed in (False, True):
        x = laid_out(drawn(shape), BF16, source_transposed)
        for values_transposed in (False, True):
            memory = laid_out(np.ones((shape[0] + 16, shape[1] + 16)), E4M3, values_transposed)
            scales = laid_out(per_block(np.maximum, np.zeros(shape), block), FP32, values_transposed)
            check(backend, x, E4M3, block, out=gs.Quantized(memory[8:-8, 8:-8], scales, block=block))
            border = backend.to_numpy(memory).astype(F)
            border[8:-8, 8:-8] = 1
            assert (border == 1).all()


@on_each_device
def test_strided_and_unaligned_sources(backend):
    x = backend.from_numpy(drawn((3, 4, 6, 640)), BF16)
    for view in (x[..., 1:257], x[..., ::2], x[::2, 1:, ::2], x.swapaxes(0, 2)):
        check(backend, view, E4M3, (1, 128))


@on_each_device
@pytest.mark.parametrize(
    ("format", "rule"), [(E4M3, {}), (E4M3, {"power_of_two": True}), (INT8, {}), (INT8, {"symmetric": False})]
)
def test_special_values_stay_in_their_blocks(backend, format, rule):
    x = drawn((8, 256))
    x[0], x[1], x[2] = 0, x[1] * 1e-35, x[2] * 1e35
    x[3, 5], x[4, 130], x[5, 0] = np.nan, np.inf, -np.inf
    x[6], x[7] = -abs(x[6]), np.arange(256) % 128 - 0.5
    x[7, 0] = 127
    check(backend, backend.from_numpy(x, BF16), format, (1, 128), **rule)


@on_each_device
@pytest.mark.parametrize(
    ("format", "block", "scales"), [(E4M3, None, ()), (INT8, None, (2, 9, 1)), (E5M2, (4, 128), (3, 2))]
)
def test_given_scales(backend, format, block, scales):
    x = drawn((2, 9, 200))
    x[0, 0, :3] = np.nan, np.inf, -1e30
    x, scales = backend.from_numpy(x, BF16), np.random.default_rng(1).uniform(0.01, 0.1, scales).astype(F)
    result = gs.quantize(x, format, block=block, scale=backend.from_numpy(scales, FP32))
    expected = codes(backend.to_numpy(x).astype(F), format, spread(scales, block, x.shape))
    np.testing.assert_array_equal(backend.to_numpy(result.values).astype(F), expected)


@on_each_device
def test_empty_tensors(backend):
    assert gs.quantize(backend.from_numpy(np.zeros((0, 256)), BF16), E4M3, block=(1, 128)).scales.shape == (0, 2)
    result = gs.quantize(backend.from_numpy(np.zeros((0, 3, 8)), BF16), E4M3)
    assert backend.to_numpy(result.scales) == F(2.0**-100) / F(448)
    assert result.dequantize().shape == (0, 3, 8)
