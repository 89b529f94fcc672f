"""int4, nvfp4 and nf4 by themselves: every code, the ends of their scales, quantizing, packing, views and errors.

The table of cases has their products at every size and layout.
"""

import copy
import io
import pickle

import ml_dtypes
import numpy as np
import pytest
from formats.test_quantized_api import E4M3, assert_same, integers, put, to_numpy, to_torch  # noqa: F401
from support import four_bit
from support.four_bit import FOUR_BIT, INT4, NF4, NVFP4, TABLES
from support.parameters import EVERY_BACKEND

import gemmsmith as gs

# ruff: noqa: F811

M, K, N, E = 24, 160, 40, 3
BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
GROUPS = {INT4: 64, NVFP4: 16, NF4: 64}
X = integers(M, K, dtype=BF16)
each_format = pytest.mark.parametrize("format", FOUR_BIT)
each_backend = pytest.mark.parametrize("backend", EVERY_BACKEND, indirect=True)


def checkpoint(format, *leading, k=K):
    """The arguments of a Quantized, and its real values. bfloat16 holds those, but for nf4's."""
    random, group = np.random.default_rng((k, *leading)), GROUPS[format]
    codes, counts = random.integers(0, 16, (*leading, k)), (*leading, -(-k // group))
    scales = np.exp2(random.integers(-2, 2, counts)).astype(FP8 if format == NVFP4 else np.float32)
    parts, zeros, outer = {"values": four_bit.bytes_of(codes), "scales": scales}, np.zeros(counts), 1
    if format == INT4:
        parts["zero_point"] = zeros = random.integers(-8, 8, counts, np.int8)
    if format == NVFP4:
        parts["global_scale"] = outer = np.exp2(random.integers(-2, 2, (*leading, 1))).astype(np.float32)
    zeros, scales = (x.astype(np.float64).repeat(group, -1)[..., :k] for x in (zeros, scales))
    return parts, ((TABLES[format][codes] - zeros) * scales * outer).astype(np.float32)


def weight(format, *leading, k=K, put=np.asarray):
    parts, real = checkpoint(format, *leading, k=k)
    return gs.Quantized(**{name: put(x) for name, x in parts.items()}, block=(1, GROUPS[format]), format=format), real


def product(a, b, **options):
    return gs.matmul(a, b, out_dtype="float32", **options)


def assert_product(found, a, real):
    """A weight may be rounded to bfloat16 twice, if that does not hold it."""
    a, real = to_numpy(a).astype(np.float64), real.astype(np.float64)
    slack = 0 if np.array_equal(real.astype(BF16), real) else 2.0**-7 * (np.abs(a) @ np.abs(real))
    assert (np.abs(to_numpy(found) - a @ real) <= slack).all()


def on(backend, array):
    return to_torch(array, "cuda") if backend.name == "gpu" else array


def check_every_code(backend, format, scales, dtype, *, zeros=None, outer=None, activation=1.0):
    """Each line has one of `scales`, and each code at each place of a run. Rows of the identity pick the weights."""
    lines = 16 * len(scales)
    codes = (np.arange(lines)[:, None] + np.arange(256) * 7 + np.arange(256) // 32) % 16
    count = 256 // GROUPS[format]
    parts = {"scales": scales.repeat(16)[:, None].repeat(count, 1)}
    shifted = TABLES[format][codes]
    if zeros is not None:
        parts["zero_point"] = zeros.repeat(16)[:, None].repeat(count, 1)
        shifted = shifted - parts["zero_point"][:, :1]
    real = shifted * parts["scales"][:, :1].astype(np.float64) * (1 if outer is None else np.float32(outer))
    parts = {name: on(backend, x) for name, x in {"values": four_bit.bytes_of(codes), **parts}.items()}
    plain = gs.Quantized(**parts, block=(1, GROUPS[format]), format=format, global_scale=outer).T
    for b in (plain, gs.pack(plain)):
        assert_same(gs.concat((b, b), -1).parts[0].dequantize(), real.T.astype(np.float32))
        for matrix, expected in ((b, real.T), (b.T, real)):
            for rows in (np.arange(len(expected)), np.array([37])):
                a = on(backend, (activation * np.eye(len(expected))[rows]).astype(dtype))
                found = to_numpy(product(a, matrix, **backend.options()))
                np.testing.assert_allclose(found, activation * expected[rows], rtol=2.0**-7, atol=0)
                if np.array_equal(real.astype(BF16), real):
                    np.testing.assert_array_equal(found, activation * expected[rows])


@each_backend
@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=["bf16", "fp16"])
class TestEveryCode:
    def test_of_int4_with_every_zero_point(self, backend, dtype):
        check_every_code(backend, INT4, np.full(16, 0.5, np.float32), dtype, zeros=np.arange(-8, 8, dtype=np.int8))

    def test_of_nvfp4_with_every_finite_scale(self, backend, dtype):
        scales = np.arange(256, dtype=np.uint8).view(FP8)
        check_every_code(backend, NVFP4, scales[np.isfinite(scales.astype(np.float32))], dtype, outer=0.25)

    @pytest.mark.parametrize("outer", [2.0**-100, 2.0**100])
    def test_of_nvfp4_at_the_ends_of_the_global_scale(self, backend, dtype, outer):
        check_every_code(backend, NVFP4, np.array([2.0**-9, 1, 3, 448], FP8), dtype, outer=outer)

    @pytest.mark.parametrize("format", [INT4, NF4])
    @pytest.mark.parametrize(
        "scales",
        [
            np.array([2.0**-120, 2.0**-70, 0, -1, 0.3, 2.0**70, 2.0**120, -(2.0**-100)], np.float32),
            np.array([2.0**-120, -3, 1.0078125, 2.0**120], BF16),
            np.array([2.0**-24, 2.0**-14, -0.3, 65504], np.float16),
        ],
        ids=lambda scales: scales.dtype.name,
    )
    def test_at_the_ends_of_the_scales(self, backend, dtype, format, scales):
        check_every_code(backend, format, scales, dtype)


@each_backend
@each_format
def test_a_nan_scale_spoils_only_its_column(backend, format):
    parts, real = checkpoint(format, N)
    parts["scales"][5, 1] = np.nan
    if format != NVFP4:
        parts["scales"].view(np.uint32)[5, 1] = 0x7FFFFFFF
    w = gs.Quantized(**{name: on(backend, x) for name, x in parts.items()}, block=(1, GROUPS[format]), format=format)
    found = to_numpy(product(on(backend, X), gs.pack(w.T), **backend.options()))
    assert np.isnan(found[:, 5]).all()
    assert_product(np.delete(found, 5, 1), X, np.delete(real, 5, 0).T)


@each_format
def test_a_checkpoint_of_experts_in_every_framework(put, format):
    (w, real), group = weight(format, E, N, put=put), GROUPS[format]
    assert (w.shape, w.block, w.mT.shape, w.mT.block) == ((E, N, K), (1, group), (E, K, N), (group, 1))
    assert (w[1].shape, w[1:].mT.shape, w[1].format) == ((N, K), (2, K, N), format)
    assert_same(w.dequantize(), real)
    assert_same(w.mT[2].dequantize(), real[2].T)
    assert_product(product(put(X), w[1].T), X, real[1].T)
    assert_product(product(put(X), gs.pack(w.mT)[1]), X, real[1].T)
    assert_product(product(put(X[:, :N]), gs.pack(w)[2]), X[:, :N], real[2])


@each_format
def test_vectors_and_inputs(format):
    parts, real = checkpoint(format)
    vector = gs.Quantized(**parts, block=(1, GROUPS[format]), format=format)
    assert_product(product(X, vector), X, real)
    assert_product(product(X, gs.pack(vector)), X, real)
    if format != INT4:  # Only b may have zero points in groups.
        assert_product(product(vector, X.T), X, real)
    (c, real), b = weight(format, M, k=N), integers(K, N, dtype=BF16)
    assert_same(product(X, b, bias=c), (to_numpy(X) @ to_numpy(b)).astype(np.float32) + real)
    assert gs.matmul(X.astype(np.int8), weight(format, N)[0].T).dtype == BF16


def test_nvfp4_takes_bytes_numbers_and_blocks_as_they_are_stored():
    parts, real = checkpoint(NVFP4, N)
    values, scales, real = parts["values"], parts["scales"], real / parts["global_scale"]
    for w, factor in (
        (gs.Quantized(values, scales), 1),
        (gs.Quantized(values, scales.view(np.uint8), format=NVFP4, global_scale=0.5), 0.5),
        (gs.Quantized(values.reshape(N, -1, 8), scales, global_scale=np.full(1, 4, np.float16)), 4),
        (gs.Quantized(values.T, scales.T, block=(16, 1), global_scale=np.full(N, 2.0)).T, 2),
    ):
        assert (w.format, w.shape, w.block, w.scales.dtype) == (NVFP4, (N, K), (1, 16), FP8)
        assert np.shares_memory(w.values, values)
        assert np.shares_memory(w.scales, scales)
        assert_same(w.dequantize(), real * np.float32(factor))


@each_format
def test_copies_keep_every_part_and_the_order(format):
    torch, file = pytest.importorskip("torch"), io.BytesIO()
    w, real = weight(format, N, put=to_torch)
    forms = [w.T, gs.pack(w.T), gs.pack(w).T, gs.concat((gs.pack(w.T),) * 2, -1).parts[0]]
    torch.save(forms, file)
    file.seek(0)
    copies = torch.load(file, weights_only=True), pickle.loads(pickle.dumps(forms)), copy.deepcopy(forms)
    for same in (*copies, map(copy.copy, forms), (x.to("cpu") for x in forms)):
        for b in same:
            assert_product(product(to_torch(X), b), X, real.T)


@each_format
def test_scales_in_fp8_can_be_pickled(format):
    torch, (parts, real) = pytest.importorskip("torch"), checkpoint(format, N)
    parts = {name: to_torch(x.astype(FP8) if "scale" in name else x) for name, x in parts.items()}
    w = gs.Quantized(**parts, block=(1, GROUPS[format]), format=format)
    same, packed = pickle.loads(pickle.dumps((w, gs.pack(w.T))))
    assert same.scales.dtype == torch.float8_e4m3fn
    assert_same(same.dequantize(), real)
    assert_product(product(to_torch(X), packed), X, real.T)


@pytest.mark.gpu
@each_format
def test_packing_on_a_gpu_writes_the_same_bytes(format):
    w, real = weight(format, E, N, put=to_torch)
    here, there = gs.pack(w.mT), gs.pack(w.to("cuda").mT)
    for moved in (there, here.to("cuda")):
        np.testing.assert_array_equal(moved._operand.values.cpu(), here._operand.values)
        assert_product(product(to_torch(X, "cuda"), moved[1]), X, real[1].T)


def test_the_packed_layout():
    w = weight(INT4, N)[0]
    w = gs.Quantized(w.values, w.scales.astype(BF16), block=w.block, zero_point=w.zero_point.astype(int), format=INT4)
    packed = gs.pack(w.T)._operand
    assert (packed.scales.dtype, packed.scales.strides) == (BF16, (2 * N, 2))
    assert (packed.zero_point.dtype, packed.zero_point.strides) == (np.int8, (48, 1))
    # Element 8i + 2q + h of a run lies at nibble 8q + 4h + i.
    runs = four_bit.codes_of(w.values).reshape(N, -1, 4, 4, 2)
    np.testing.assert_array_equal(four_bit.codes_of(packed.values.T), runs.transpose(0, 1, 3, 4, 2).reshape(N, K))
    short = weight(INT4, N, k=K - 2)[0].T
    np.testing.assert_array_equal(gs.pack(short)._operand.values, short.values)


def matrices(*shape):
    """Normal values whose sizes differ by group, row and matrix, with zeros and a group of one sign."""
    random = np.random.default_rng(shape)
    x = random.normal(size=shape) * np.exp2(random.integers(-6, 6, (*shape[:-1], 1)))
    x[..., 0, :64], x[..., 1, :64], x[..., 2, :16] = 0, np.abs(x[..., 1, :64]), 1e-9
    return (x * np.exp2(random.integers(-20, 20, (*shape[:-2], 1, 1)))).astype(np.float32)


@each_backend
@pytest.mark.parametrize("shape", [(N, K), (E, 37, 1090)], ids=str)
@pytest.mark.parametrize(
    ("format", "group", "symmetric"),
    [(INT4, 32, True), (INT4, 128, False), (INT4, -1, False), (NF4, 64, True), (NVFP4, 16, True)],
)
def test_quantize_follows_its_rules(backend, shape, format, group, symmetric):
    if backend.name == "cpu-onednn":
        pytest.skip("quantizing uses no library")
    x = matrices(*shape)
    codes, scales, zeros, outer = four_bit.quantized(x, format, group if group > 0 else shape[-1], symmetric)
    for source in (x, x.swapaxes(-1, -2).copy().swapaxes(-1, -2)):
        found = gs.quantize(on(backend, source), format, block=(1, group), symmetric=symmetric)
        assert (found.format, found.shape, found.block) == (format, shape, (1, group))
        np.testing.assert_array_equal(to_numpy(found.scales), scales.astype(np.float32))
        np.testing.assert_array_equal(
            TABLES[format][four_bit.codes_of(backend.to_numpy(found.values))], TABLES[format][codes]
        )
        for part, expected in ((found.zero_point, zeros), (found.global_scale, outer)):
            assert (part is None) == (expected is None)
            if expected is not None:
                np.testing.assert_array_equal(to_numpy(part), expected.reshape(part.shape))


@each_format
def test_quantize_has_defaults_and_takes_out(put, format):
    x = matrices(E, N, K)
    result = gs.quantize(put(x), format)
    assert result.block == (1, {INT4: 128, NVFP4: 16, NF4: 64}[format])
    assert format != NVFP4 or to_numpy(result.global_scale).shape == (E, 1, 1)
    first = to_numpy(result.dequantize())
    assert np.linalg.norm(first - x) < 0.13 * np.linalg.norm(x)
    assert gs.quantize(put(4 * x), format, out=result) is result
    np.testing.assert_array_equal(to_numpy(result.dequantize()), 4 * first)


@each_format
@pytest.mark.parametrize("shape", [(K,), (0, K), (N, 0), (0, N, K)], ids=str)
def test_quantize_takes_vectors_and_nothing(format, shape):
    x = np.ones(shape, np.float32)
    np.testing.assert_allclose(gs.quantize(x, format).dequantize(), x, rtol=1e-6, strict=True)


@each_format
@pytest.mark.parametrize("special", [np.inf, np.nan])
def test_quantize_hides_no_infinity_or_nan(format, special):
    x = matrices(2, N, K)
    x[1, 5, 7] = special
    real = gs.quantize(x, format).dequantize()
    assert not np.isfinite(real[1, 5, 7])
    assert np.isfinite(real[0]).all()


@pytest.mark.parametrize("options", [{"format": INT4}, {"format": INT4, "symmetric": False}, {"format": NF4}], ids=str)
@pytest.mark.parametrize("rows", [slice(None), 0])
def test_quantize_in_an_epilogue_is_quantize_afterwards(options, rows):
    b, fused = integers(K, 200, dtype=BF16), gs.fuse(lambda acc: gs.quantize(acc, **options))
    expected = gs.quantize(product(X[rows], b), **options)
    out = gs.quantize(np.zeros(expected.shape, np.float32), **options)
    for found in (gs.matmul(X[rows], b, out=out), fused(X[rows], b), gs.fuse(fused.text())(X[rows], b)):
        assert (found.format, found.shape, found.block) == (expected.format, expected.shape, expected.block)
        assert_same(found.dequantize(), expected.dequantize())


V, S = np.zeros((N, K // 2), np.uint8), np.ones((N, K // 32), np.float32)
S16, W = np.ones((N, K // 16), FP8), np.ones((N, K), np.float32)


def int4(**options):
    return gs.Quantized(V, S, **{"block": (1, 32), "format": INT4, **options})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: int4(block=None), ValueError, r"'block' is None, but int4 has blocks of \(1, g\)"),
        (lambda: int4(block=(1, 48)), ValueError, "a multiple of 32 or -1"),
        (lambda: int4(block=(32, 32), format=NF4), ValueError, "nf4 has blocks of"),
        (lambda: int4(block=(1, 64)), ValueError, r"need \(40, 3\).*two values in each"),
        (lambda: int4(zero_point=S), TypeError, "'zero_point' is float32"),
        (lambda: int4(zero_point=np.zeros((N, 1), np.int8)), ValueError, r"'zero_point' is \(40, 1\)"),
        (lambda: int4(zero_point=1, format=NF4), TypeError, "only int8 and int4 have a 'zero_point'"),
        (lambda: int4(zero_point=8), ValueError, "'zero_point' is 8, but those of int4 are from -8 to 7"),
        (lambda: int4(zero_point=-9), ValueError, "'zero_point' is -9"),
        (lambda: gs.Quantized(V, S16.view(np.uint8)), ValueError, "If the bytes hold another format, pass 'format'"),
        (lambda: int4(global_scale=2), TypeError, "only nvfp4 has a 'global_scale'"),
        (lambda: gs.Quantized(V.view(np.int8), S, block=(1, 32), format=INT4), TypeError, "two elements in each"),
        (lambda: gs.Quantized(V, S.astype(np.uint8), block=(1, 32), format=INT4), TypeError, "'scales' is uint8"),
        (lambda: gs.Quantized(V, S, format=NVFP4), TypeError, "must be uint8 or float8_e4m3fn"),
        (lambda: gs.Quantized(V, S16, global_scale=W[:1]), ValueError, r"must broadcast to \(40, 1\)"),
        (lambda: gs.Quantized(V, S16, global_scale=V[:, :1]), TypeError, "'global_scale' is uint8"),
        (lambda: gs.quantize(W[:, 1:], INT4), ValueError, "must be even"),
        (lambda: gs.quantize(W, INT4, block=(32, 1)), ValueError, r"for a weight of \(N, K\)"),
        (lambda: gs.quantize(W, INT4, scale=1.0), ValueError, "always found"),
        (lambda: gs.quantize(W, NF4, symmetric=False), ValueError, "only int8 or int4 can have zero points"),
        (lambda: gs.quantize(W, NVFP4, power_of_two=True), ValueError, "the scales of nvfp4 are float8_e4m3fn"),
        (lambda: gs.quantize(W, NVFP4, out=gs.Quantized(V, S16)), ValueError, "'out' has no global scale"),
        (
            lambda: gs.quantize(W, NVFP4, out=gs.Quantized(V, S16, global_scale=W[:, :1].copy())),
            ValueError,
            "each matrix",
        ),
        (lambda: gs.fuse(lambda acc: gs.quantize(acc, NVFP4))(W, W.T), ValueError, "an epilogue cannot give nvfp4"),
        (lambda: gs.matmul(int4(zero_point=1), W.T), ValueError, "there can be no zero points"),
        (lambda: gs.matmul(X, int4().T, k_offsets=np.array([0, K])), ValueError, "or 4 bits"),
        (lambda: gs.matmul(X, gs.concat((int4(), int4(format=NF4)), 0).T), TypeError, "concat of int4_x2 and nf4_x2"),
        (
            lambda: gs.matmul(X, gs.concat((gs.Quantized(V, S16), gs.Quantized(V, S16, global_scale=2)), 0).T),
            ValueError,
            "one part has a global_scale",
        ),
        (lambda: gs.sparse24(int4().T), TypeError, "'b' is int4"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
