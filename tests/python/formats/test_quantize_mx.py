"""`gs.quantize` to the MX formats and `dequantize` from them, bit for bit against their formulas in NumPy."""

import numpy as np
import pytest
from support.case import BF16, FP16, FP32
from support.microscaling import BLOCKS, BYTE, E2M1_VALUES, MXFP4, MXFP8, MXFP8_E5M2, STORED_TYPES, expanded
from support.ranges import numpy_dtype

import gemmsmith as gs

on_each_device = pytest.mark.parametrize(
    "backend", ["cpu-eigen", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
LARGEST = {MXFP4: 6, MXFP8: 448, MXFP8_E5M2: 57344}
F = np.float32


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def e2m1_bytes(x):
    even_first = np.array([0, 2, 4, 6, 1, 3, 5, 7])
    distances = abs(abs(x)[..., None] - E2M1_VALUES[even_first])
    codes = (even_first[distances.argmin(-1)] + 8 * np.signbit(x)).astype(BYTE)
    return codes[..., ::2] | codes[..., 1::2] << 4


def expected_parts(x, format):
    with np.errstate(all="ignore"):
        ratios = np.maximum.reduceat(abs(x), range(0, x.shape[-1], 32), -1) / F(LARGEST[format])
        exponents = np.maximum(np.ceil(np.log2(ratios.astype(np.float64))), -126)
        scales = np.where(np.isfinite(ratios), np.where(ratios == 0, 0, exponents + 127), 255).astype(BYTE)
        inverses = np.where((scales == 0) | (scales == 255), 0, np.exp2(-exponents)).astype(F)
        scaled = x * inverses.repeat(32, -1)[..., : x.shape[-1]]
    scaled[np.isnan(scaled)] = np.nan
    return e2m1_bytes(scaled) if format == MXFP4 else scaled.astype(numpy_dtype(STORED_TYPES[format])), scales


def check(backend, x, format, out=None, dequantizes=False):
    result = gs.quantize(x, format, out=out)
    values, scales = expected_parts(backend.to_numpy(x).astype(F), format)
    np.testing.assert_array_equal(backend.to_numpy(result.scales), scales, strict=True)
    np.testing.assert_array_equal(backend.to_numpy(result.values).astype(F), values.astype(F))
    if dequantizes:
        real = expanded(values, scales, BLOCKS[-1])
        np.testing.assert_array_equal(backend.to_numpy(result.dequantize()), real)
        np.testing.assert_array_equal(backend.to_numpy(result.mT.dequantize()), real.swapaxes(-1, -2))


def drawn(shape):
    random = np.random.default_rng(0)
    return random.normal(size=shape) * np.exp(3 * random.normal(size=(*shape[:-1], 1)) - 4)


@on_each_device
@pytest.mark.parametrize(
    ("shape", "dtype", "format"),
    [
        ((2, 37, 1120), BF16, MXFP4),
        ((5, 70), BF16, MXFP4),
        ((2, 37, 1120), BF16, MXFP8),
        ((5, 69), BF16, MXFP8),
        long((70, 100), FP16, MXFP8_E5M2),
        long((3, 2), BF16, MXFP4),
        long((1, 20), "float64", MXFP4),
        long((9, 1), BF16, MXFP8),
    ],
)
def test_shapes_and_types(backend, shape, dtype, format):
    check(backend, backend.from_numpy(drawn(shape), dtype), format, dequantizes=True)


@on_each_device
@pytest.mark.parametrize("format", [MXFP4, MXFP8, long(MXFP8_E5M2)])
def test_every_scale_and_its_neighbours(backend, format):
    with np.errstate(over="ignore"):
        exact = np.ldexp(float(LARGEST[format]), np.arange(-165, 128)).astype(F)
    greatest = np.concatenate([exact, np.nextafter(exact, F(0)), np.nextafter(exact, F(np.inf)), F([np.nan, -np.inf])])
    x = np.zeros((len(greatest), 64), F)
    x[:, :32] = np.nan_to_num(greatest, posinf=1, neginf=1)[:, None] * np.linspace(-1, 1, 32, dtype=F)
    x[:, 5] = greatest
    check(backend, backend.from_numpy(x, FP32), format, dequantizes=True)


@on_each_device
def test_four_bits_round_ties_to_even(backend):
    ties = np.arange(-23, 24, dtype=F) / 4
    x = np.full((len(ties), 64), 6, F)
    x[:, :3] = np.stack([ties, np.nextafter(ties, F(-6)), np.nextafter(ties, F(6))], -1)
    check(backend, backend.from_numpy(x, FP32), MXFP4)


@on_each_device
@pytest.mark.parametrize("format", [MXFP4, long(MXFP8)])
@pytest.mark.parametrize("shape", [(136, 1056), (131, 262), long((40, 4))])
def test_either_major_and_nothing_outside_the_values(backend, format, shape):
    def laid_out(array, dtype, transposed):
        return backend.from_numpy(array.T.copy(), dtype).T if transposed else backend.from_numpy(array, dtype)

    rows, columns = shape[0], shape[1] // (2 if format == MXFP4 else 1)
    for source_transposed in (False, True):
        x = laid_out(drawn(shape), BF16, source_transposed)
        for transposed in (False, True):
            memory = laid_out(np.ones((rows + 16, columns + 16)), STORED_TYPES[format], transposed)
            scales = laid_out(np.ones((rows, -(-shape[1] // 32))), BYTE, transposed)
            check(backend, x, format, out=gs.Quantized(memory[8:-8, 8:-8], scales, format=format))
            border = backend.to_numpy(memory).astype(F)
            border[8:-8, 8:-8] = 1
            assert (border == 1).all()


@on_each_device
def test_strided_unaligned_and_empty_sources(backend):
    x = backend.from_numpy(drawn((3, 4, 6, 640)), BF16)
    for view in (x[..., 1:257], x[..., ::2], x[::2, 1:, ::2], x.swapaxes(0, 2)):
        check(backend, view, MXFP4)
    assert gs.quantize(x[:, :, :0], MXFP4).dequantize().shape == (3, 4, 0, 640)
    assert gs.quantize(x[..., :0], MXFP4).scales.shape == (3, 4, 6, 0)
