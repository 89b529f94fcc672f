"""MX tensors and `gs.pack` as Python objects: frameworks, checkpoints' shapes, views, outputs and errors.

The arithmetic is tested elsewhere. Sums here are exact in float32.
"""

import copy
import io
import pickle

import ml_dtypes
import numpy as np
import pytest
from formats.test_quantized_api import E4M3, assert_same, integers, powers, put, to_numpy, to_torch  # noqa: F401

import gemmsmith as gs

# ruff: noqa: F811

M, K, N, E = 24, 96, 40, 3
TYPES = {"mxfp8": ml_dtypes.float8_e4m3fn, "mxfp8_e5m2": ml_dtypes.float8_e5m2, "mxfp4": np.uint8}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
X = integers(M, K, dtype=ml_dtypes.bfloat16)


def checkpoint(format, *leading, k=K):
    """Values, scales and the real values."""
    random = np.random.default_rng((k, *leading))
    scales = random.integers(125, 129, (*leading, -(-k // 32)), np.uint8)
    if format == "mxfp4":
        codes = random.integers(0, 16, (*leading, k), np.uint8)
        values, elements = codes[..., ::2] | codes[..., 1::2] << 4, E2M1[codes]
    else:
        elements = integers(*leading, k)
        values = elements.astype(TYPES[format])
    return values, scales, elements * np.exp2(scales - np.float32(127)).repeat(32, -1)[..., :k]


def mx(format, *leading, k=K, put=lambda array: array):
    values, scales, real = checkpoint(format, *leading, k=k)
    return gs.Quantized(put(values), put(scales), format=format), real


def product(a, b, **options):
    return gs.matmul(a, b, out_dtype="float32", **options)


def test_a_checkpoint_of_experts_in_every_framework(put):
    values, scales, real = checkpoint("mxfp4", E, N)
    w = gs.Quantized(put(values.reshape(E, N, K // 32, 16)), put(scales), format="mxfp4")
    assert (w.shape, w.block, w.mT.shape, w.mT.block) == ((E, N, K), (1, 32), (E, K, N), (32, 1))
    assert (w[1].shape, w[1:].mT.shape, w[1].format) == ((N, K), (2, K, N), "mxfp4")
    assert_same(w.dequantize(), real)
    assert_same(w.mT[2].dequantize(), real[2].T)
    assert_same(product(put(X), w[1].T), to_numpy(X) @ real[1].T)
    assert_same(product(put(X), gs.pack(w.mT)[1]), to_numpy(X) @ real[1].T)


@pytest.mark.parametrize("format", TYPES)
def test_either_operand_either_way_with_a_short_last_block(format):
    (a, real_a), (w, real_w) = mx(format, M, k=74), mx(format, N, k=74)
    assert_same(product(a, w.T), real_a @ real_w.T)
    assert_same(product(X[:, :N], w), to_numpy(X[:, :N]) @ real_w)
    assert gs.matmul(a, w.T).dtype == ml_dtypes.bfloat16
    assert gs.matmul(real_a.astype(np.float16), w.T).dtype == np.float16
    vector, real = mx(format, k=74)
    assert_same(product(vector, w.T), real @ real_w.T)
    assert_same(product(a, vector), real_a @ real)


@pytest.mark.parametrize("format", TYPES)
def test_types_imply_the_format_and_nothing_is_copied(format):
    values, scales, real = checkpoint(format, N)
    for w in (
        gs.Quantized(values, scales),
        gs.Quantized(values, scales.view(ml_dtypes.float8_e8m0fnu)),
        gs.Quantized(values.view(np.uint8), scales, format=format, block=(1, 32)),
        gs.Quantized(values.T, scales.T, block=(32, 1)).T,
    ):
        assert (w.format, w.values.dtype, w.scales.dtype) == (format, TYPES[format], np.uint8)
        assert np.shares_memory(w.values, values)
        assert np.shares_memory(w.scales, scales)
        assert_same(w.dequantize(), real)


def test_pytorch_types():
    torch = pytest.importorskip("torch")
    values, scales, real = checkpoint("mxfp4", N)
    w = gs.Quantized(to_torch(values).view(torch.float4_e2m1fn_x2), to_torch(scales).view(torch.float8_e8m0fnu))
    assert (w.format, w.shape) == ("mxfp4", (N, K))
    assert_same(w.dequantize(), real)


def test_as_an_input():
    (c, real), b = mx("mxfp4", M, k=N), integers(K, N, dtype=X.dtype)
    assert_same(product(X, b, bias=c), to_numpy(X) @ to_numpy(b) + real)


@pytest.mark.parametrize("format", TYPES)
def test_quantize_keeps_values_that_the_format_has(put, format):
    real = checkpoint("mxfp4", M)[2]
    result = gs.quantize(put(real), format)
    assert (result.format, result.shape, result.block) == (format, (M, K), (1, 32))
    assert_same(result.dequantize(), real)
    assert gs.quantize(put(2 * real), format, out=result) is result
    assert_same(result.dequantize(), 2 * real)


@pytest.mark.parametrize("format", TYPES)
@pytest.mark.parametrize("rows", [slice(None), 0])
def test_quantize_in_an_epilogue_is_quantize_afterwards(format, rows):
    w, fused = mx("mxfp4", N)[0].T, gs.fuse(lambda acc: gs.quantize(acc, format))
    expected = gs.quantize(product(X[rows], w), format)
    out = gs.Quantized(np.zeros_like(expected.values), np.zeros_like(expected.scales))
    assert fused(X[rows], w, out=out) is out
    for found in (out, fused(X[rows], w), gs.fuse(fused.text())(X[rows], w)):
        assert (found.format, found.shape, found.block) == (format, expected.shape, (1, 32))
        np.testing.assert_array_equal(found.values.view(np.uint8), expected.values.view(np.uint8))
        np.testing.assert_array_equal(found.scales, expected.scales, strict=True)


def weights(put):
    """One of each kind, (E, K, N)."""
    zero_point = put(integers(E, 1, N, dtype=np.int8))
    return {
        "plain": put(integers(E, K, N, dtype=X.dtype)),
        "zero points": gs.Quantized(put(integers(E, K, N, dtype="int8")), put(powers(1, N)), zero_point=zero_point),
        "blocks": gs.Quantized(put(integers(E, K, N, dtype=E4M3)), put(powers(E, 1, 1)), block=(128, 128)),
        "mxfp8": mx("mxfp8", E, N, put=put)[0].mT,
        "blocks along n": mx("mxfp4", E, K, k=N, put=put)[0],
        "concat": gs.concat((mx("mxfp4", E, 8, put=put)[0], mx("mxfp4", E, N - 8, put=put)[0]), 1).mT,
    }


@pytest.mark.parametrize("kind", weights(np.asarray))
@pytest.mark.parametrize(
    "convert",
    [np.asarray, to_torch, pytest.param(lambda x: to_torch(x, "cuda"), marks=[pytest.mark.gpu, pytest.mark.long])],
    ids=["numpy", "torch", "gpu"],
)
def test_a_packed_weight_gives_the_same_products(convert, kind):
    w, x, offsets = weights(convert)[kind], convert(X), convert(np.array([0, 5, 5, M], np.int32))
    packed, expected = gs.pack(w), to_numpy(product(x, w))
    assert packed.shape == tuple(w.shape) == (E, K, N)
    assert gs.pack(packed) is packed
    for same in (packed, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed.mT)).mT, gs.pack(gs.pack(w.mT).mT)):
        assert_same(product(x, same), expected)
    assert_same(product(x, packed[-1]), expected[-1])
    assert_same(product(x, packed, offsets=offsets), np.concatenate([expected[0, :5], expected[2, 5:]]))


def test_a_packed_weight_is_an_aligned_copy():
    w, real = mx("mxfp4", N)
    packed = gs.pack(w.T)
    w.values[...] = 0
    assert repr(packed) == f"<gemmsmith.Packed shape=({K}, {N}), format='mxfp4', device='cpu'>"
    assert packed.to("cpu") is packed
    assert_same(product(X, gs.concat((packed, packed), -1)), np.tile(to_numpy(X) @ real.T, 2))
    for same in (packed, pickle.loads(pickle.dumps(packed))):
        values, scales = same._operand.values, same._operand.scales
        assert (values.ctypes.data % 128, values.strides, scales.strides) == (0, (1, 128), (48, 1))


def test_torch_save_and_load():
    torch, file = pytest.importorskip("torch"), io.BytesIO()
    w, real = mx("mxfp4", N, put=to_torch)
    torch.save([w.T, gs.pack(w.T)], file)
    file.seek(0)
    for loaded in torch.load(file, weights_only=True):
        assert_same(product(to_torch(X), loaded), to_numpy(X) @ real.T)


@pytest.mark.gpu
def test_a_packed_weight_moves_between_devices():
    w, real = mx("mxfp4", N, put=to_torch)
    packed = gs.pack(w.T).to("cuda")
    assert (packed.device.type, packed._operand.values.stride()) == ("cuda", (1, 128))
    assert_same(product(to_torch(X, "cuda"), packed), to_numpy(X) @ real.T)
    assert_same(product(to_torch(X), packed.to("cpu")), to_numpy(X) @ real.T)


V, S, _ = checkpoint("mxfp4", N)
W = gs.Quantized(V, S)
SPREAD = np.zeros((N, 3, 32), np.uint8)[..., :16]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: gs.Quantized(V, 1.0, format="mxfp4"), TypeError, "'scales' is 1.0.*uint8"),
        (lambda: gs.Quantized(V, powers(N, 3), format="mxfp4"), TypeError, "'scales' is float32"),
        (lambda: gs.Quantized(X, S, format="mxfp8"), TypeError, "'values' is bfloat16"),
        (lambda: gs.Quantized(V.view(ml_dtypes.float4_e2m1fn), S, format="mxfp4"), TypeError, "two elements in each"),
        (lambda: gs.Quantized(V, S[:, :2]), ValueError, r"need \(40, 3\).*'format'"),
        (lambda: gs.Quantized(V, S, block=(1, 16)), ValueError, r"'block' is \(1, 16\)"),
        (lambda: gs.Quantized(V, S, zero_point=1), TypeError, "only int8"),
        (lambda: gs.Quantized(SPREAD, S), ValueError, "must follow each other"),
        (lambda: gs.quantize(X, "mxfp8", scale=1.0), ValueError, "'scale' is given"),
        (lambda: gs.quantize(X, "mxfp8", block=(32, 1)), ValueError, r"'block' is \(32, 1\)"),
        (lambda: gs.quantize(X[:, 1:], "mxfp4"), ValueError, "must be even"),
        (lambda: gs.quantize(X, "mxfp8", out=W), TypeError, "'out' is mxfp4"),
        (lambda: gs.matmul(X, W), ValueError, r"\(40, 96\)"),
        (lambda: gs.matmul(X[:, :48], V.T), TypeError, "'b' is uint8.*gs.Quantized"),
        (lambda: gs.matmul(X, X.T, out=np.zeros((M, M), np.uint8)), TypeError, "'out' is uint8"),
        (lambda: gs.matmul(X, X.T, out_dtype="uint8"), ValueError, "'out_dtype' is 'uint8'"),
        (lambda: gs.matmul(X, X.T, batch_invariant=1), TypeError, "matmul: 'batch_invariant' is 1"),
        (lambda: gs.matmul(X, X.T, batch_invariant=True, k_offsets=np.array([0, K])), ValueError, "batch_invariant"),
        (lambda: gs.explain(X, X.T, batch_invariant=True, k_offsets=np.array([0, K])), ValueError, "batch_invariant"),
        (lambda: gs.pack([1]), TypeError, "pack: 'b' is of type list"),
        (lambda: gs.pack(X[0, 0, ...]), ValueError, "pack: 'b'"),
        (lambda: gs.pack(X[0]).mT, ValueError, "needs two axes"),
        (lambda: gs.pack(X)[0], TypeError, "only a stack"),
        (lambda: np.asarray(gs.pack(X)), TypeError, "not an array"),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        make()
