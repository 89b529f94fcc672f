"""`gs.Quantized` and `gs.quantize` as Python objects: frameworks, views, outputs and errors.

The arithmetic is tested elsewhere. Values here are small integers and scales are powers of two, so results are exact.
"""

import copy
import io
import pickle

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs

E4M3 = "float8_e4m3fn"
FORMATS = {E4M3: ml_dtypes.float8_e4m3fn, "float8_e5m2": ml_dtypes.float8_e5m2, "int8": np.int8}
M, K, N = 24, 256, 160


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(FORMATS.get(dtype, dtype))


def powers(*shape):
    return np.asarray(2.0 ** np.random.default_rng((1, *shape)).integers(-2, 2, shape), np.float32)


class Producer:
    """A tensor that has nothing but DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    def __dlpack__(self):
        """Each instance has its own."""


def to_torch(array, device="cpu"):
    torch = pytest.importorskip("torch")
    storage = torch.from_numpy(array.copy(order="K").view(f"i{array.itemsize}"))
    return storage.view(getattr(torch, array.dtype.name)).to(device)


def to_numpy(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor.astype(np.float32)
    if type(tensor).__module__ == "cupy":
        return tensor.get().astype(np.float32)
    return pytest.importorskip("torch").from_dlpack(tensor).cpu().float().numpy()


def to_cupy(array):
    cupy = pytest.importorskip("cupy")
    try:
        return cupy.asarray(array.view(f"i{array.itemsize}")).view(array.dtype)
    except (TypeError, ValueError):
        pytest.skip(f"this CuPy has no {array.dtype}")


CONVERTERS = {
    "numpy": lambda array: array,
    "torch": to_torch,
    "dlpack": lambda array: Producer(to_torch(array)),
    "torch-gpu": lambda array: to_torch(array, "cuda"),
    "cupy-gpu": to_cupy,
}


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.gpu] * name.endswith("gpu")) for name in CONVERTERS])
def put(request):
    return CONVERTERS[request.param]


def real(quantized):
    values, scales = to_numpy(quantized.values), to_numpy(quantized.scales)
    zero_point = np.zeros_like(scales) if quantized.zero_point is None else to_numpy(quantized.zero_point)
    for axis, size in zip((-2, -1), quantized.block or (), strict=False):
        blocks = np.arange(values.shape[axis]) // (values.shape[axis] if size == -1 else size)
        scales, zero_point = scales.take(blocks, axis), zero_point.take(blocks, axis)
    return (values - zero_point) * scales


def assert_same(tensor, expected):
    np.testing.assert_array_equal(to_numpy(tensor), expected)


def weight(put=lambda array: array, dtype=E4M3, batch=()):
    return gs.Quantized(put(integers(*batch, N, K, dtype=dtype)), put(powers(*batch, N, 1)))


X = integers(M, K, dtype=ml_dtypes.bfloat16)


@pytest.mark.parametrize("dtype", FORMATS)
def test_plain_tensors_as_operands_inputs_and_outputs(put, dtype):
    a, b, c = integers(M, 16, dtype=dtype), integers(N, 16, dtype=dtype).T, integers(M, N, dtype=dtype)
    expected = np.clip(to_numpy(a) @ to_numpy(b) + to_numpy(c), -128, 127).astype(FORMATS[dtype])
    assert_same(gs.matmul(put(a), put(b), bias=put(c), out_dtype=FORMATS[dtype]), expected)
    out = put(np.zeros_like(c))
    assert gs.matmul(put(a), put(b), bias=put(c), out=out) is out
    assert_same(out, expected)


def test_default_types():
    fp8, int8 = integers(8, 8, dtype=E4M3), integers(8, 8, dtype="int8")
    assert gs.matmul(fp8, fp8).dtype == gs.matmul(gs.Quantized(int8, 0.5), int8).dtype == ml_dtypes.bfloat16
    assert gs.matmul(int8, int8).dtype == np.int32
    assert gs.matmul(int8, int8, bias=0.5).dtype == np.float32
    assert gs.matmul(int8.astype(np.float16), gs.Quantized(fp8, 2)).dtype == np.float16


@pytest.mark.parametrize(("scales", "block"), [((N, 1), None), ((2, 2), (128, 128)), ((), None)])
def test_a_checkpoint_as_it_is(put, scales, block):
    w = gs.Quantized(put(integers(N, K, dtype=E4M3)), put(powers(*scales)), block=block)
    assert (w.shape, w.T.shape, w.format) == ((N, K), (K, N), E4M3)
    assert_same(gs.matmul(put(X), w.T, out_dtype="float32"), to_numpy(X) @ real(w).T)
    assert_same(w.T.dequantize(), real(w).T)


def test_stacked_experts(put):
    w, offsets = weight(put, batch=(3,)), np.array([0, 5, 5, M], np.int32)
    expected = np.concatenate([to_numpy(X[:5]) @ real(w)[0].T, to_numpy(X[5:]) @ real(w)[2].T])
    assert_same(gs.matmul(put(X), w.mT, offsets=put(offsets), out_dtype="float32"), expected)
    for index in (0, -1, slice(1, None)):
        np.testing.assert_array_equal(real(w[index]), real(w)[index])


@pytest.mark.parametrize("scales", [(), (K,), (N, 1), (1, 1, K), (3, 1, 1)])
def test_views_keep_scales_that_broadcast(scales):
    w = gs.Quantized(integers(3, N, K, dtype="int8"), powers(*scales), zero_point=integers(*scales, dtype=np.int32))
    np.testing.assert_array_equal(real(w.mT), real(w).swapaxes(1, 2))
    np.testing.assert_array_equal(real(w[2].T), real(w)[2].T)
    np.testing.assert_array_equal(real(w[1:]), real(w)[1:])
    assert np.shares_memory(w.mT.values, w.values)
    assert np.shares_memory(w.mT.scales, w.scales)


def test_numbers_and_uint8_storage(put):
    values = integers(N, K, dtype="int8")
    w = gs.Quantized(put(values.view(np.uint8)), 0.25, zero_point=2, format="int8")
    np.testing.assert_array_equal(real(w), (values - 2) / 4)
    w = gs.Quantized(put(values.astype(FORMATS[E4M3]).view(np.uint8)), 2, block=(128, 128), format=FORMATS[E4M3])
    np.testing.assert_array_equal(real(w), values * 2)


def test_a_concat_of_two_with_their_own_scales():
    gate, up = weight(), gs.Quantized(integers(K, N, dtype=E4M3).T, powers(N)[:, None])
    result = gs.matmul(X, gs.concat((gate, up), 0).T, activation=lambda g, u: g - u, out_dtype="float32")
    assert_same(result, to_numpy(X) @ (real(gate) - real(up)).T)
    with pytest.raises(TypeError, match="one part is a Quantized"):
        gs.concat((gate, up.values), 0)


@pytest.mark.parametrize(
    ("scales", "options"),
    [((M, 1), {}), ((N,), {"zero_point": 1}), ((M, 1), {"block": (1, -1)}), ((M, 2), {"block": (1, 128)})],
)
def test_as_an_input(scales, options):
    residual, w = gs.Quantized(integers(M, N, dtype="int8"), powers(*scales), **options), weight()
    expected = to_numpy(X) @ real(w).T + real(residual)
    assert_same(gs.matmul(X, w.T, bias=residual, out_dtype="float32"), expected)
    for f in (gs.fuse(lambda acc, q0_values, s: acc + q0_values * s), gs.fuse("acc + r * s")):
        assert_same(f(X, w.T, residual, 1.0, out_dtype="float32"), expected)
        assert f.explain(X, w.T, residual, 1.0).steps


def test_as_an_input_that_must_be_one_tensor():
    w, start = weight(batch=(2,)), gs.Quantized(integers(2, N, dtype="int8"), 0.5)
    sums = gs.fuse(lambda acc, start: gs.sum(acc, axis=-2, initial=start))(X, w.mT, start)
    assert_same(sums, (to_numpy(X) @ real(w.mT)).sum(1) + real(start))
    biased = gs.matmul(X, w.mT, bias=start, offsets=np.array([0, 0, M]), out_dtype="float32")
    assert_same(biased, to_numpy(X) @ real(w[1]).T + real(start)[1])


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_copying_pickling_and_repr(framework):
    put = CONVERTERS[framework]
    w = gs.Quantized(put(integers(N, K, dtype=E4M3)), put(powers(N, 2)), block=(1, 128)).T
    assert repr(w).startswith(f"<gemmsmith.Quantized shape=({K}, {N}), format='{E4M3}', scales=float32[2, {N}], block=")
    for other in (copy.copy(w), copy.deepcopy(w), pickle.loads(pickle.dumps(w)), w.to("cpu")):
        assert (other.block, other.format, other.values.dtype) == ((128, 1), E4M3, w.values.dtype)
        np.testing.assert_array_equal(real(other), real(w))
    assert copy.copy(w).scales is w.scales
    assert copy.deepcopy(w).scales is not w.scales


def test_torch_save_and_load():
    torch, file = pytest.importorskip("torch"), io.BytesIO()
    torch.save({"w": weight(to_torch)}, file)
    file.seek(0)
    np.testing.assert_array_equal(real(torch.load(file, weights_only=True)["w"]), real(weight()))


@pytest.mark.gpu
def test_moving_between_devices():
    w = weight(to_torch).to("cuda")
    assert w.values.is_cuda
    assert w.scales.is_cuda
    np.testing.assert_array_equal(real(w.to("cpu")), real(weight()))
    with pytest.raises(ValueError, match="'scales' is on cpu and 'values' is on cuda"):
        gs.Quantized(w.values, w.scales.cpu())


V = integers(N, K, dtype=E4M3)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: gs.Quantized([1], 1), TypeError, "'values' is of type list"),
        (lambda: gs.Quantized(X, 1), TypeError, "'values' is bfloat16.*gs.quantize"),
        (lambda: gs.Quantized(V.view(np.uint8), 1), TypeError, "uint8.*'format'"),
        (lambda: gs.Quantized(V, 1, format="int8"), TypeError, "'format' is 'int8'"),
        (lambda: gs.Quantized(V, 1, format="float16"), ValueError, "'format' is 'float16'"),
        (lambda: gs.Quantized(V, None), TypeError, "'scales' is of type NoneType"),
        (lambda: gs.Quantized(V, np.ones((N, 1), np.int32)), TypeError, "'scales' is int32"),
        (lambda: gs.Quantized(V, powers(N)), ValueError, r"\(160, 1\) per row, \(1, 256\) per column"),
        (lambda: gs.Quantized(V, powers(2, N), block=(1, 128)), ValueError, r"need \(160, 2\).*Transpose it"),
        (lambda: gs.Quantized(V, 1, block=128), TypeError, "'block' is 128"),
        (lambda: gs.Quantized(V, 1, block=(0, 128)), ValueError, r"'block' is \(0, 128\)"),
        (lambda: gs.Quantized(V[0], 1, block=(1, 128)), ValueError, "needs two axes"),
        (lambda: gs.Quantized(V, 1, zero_point=1), TypeError, "only int8"),
        (lambda: gs.Quantized(V.view(np.int8), 1, zero_point=0.5), TypeError, "'zero_point' is 0.5"),
        (lambda: weight(batch=(2,)).T, ValueError, r"Use \.mT"),
        (lambda: weight()[0], TypeError, "only a stack"),
        (lambda: weight(batch=(2,))[2], IndexError, "has 2 entries"),
        (lambda: weight().to("cuda"), ValueError, "'device' is 'cuda'"),
        (lambda: weight(to_torch).to(to_torch(X).dtype), TypeError, "must be a device"),
        (lambda: np.asarray(weight()), TypeError, "not an array"),
        (lambda: gs.fuse("quantize(acc, int8, block=(1, 128))")(X[0], V.T), ValueError, "blocks need two axes"),
        (lambda: weight().dequantize("int8"), TypeError, "'dtype' is int8"),
        (lambda: gs.matmul(V, V.T, out=gs.Quantized(V[:, :N], 1)), TypeError, "'out' is a Quantized.*gs.quantize"),
        (lambda: gs.quantize(X, "int3"), ValueError, "'format' is 'int3'"),
        (lambda: gs.quantize(weight(), E4M3), TypeError, "Quantized already"),
        (lambda: gs.quantize(X, E4M3, symmetric=False), ValueError, "only int8"),
        (lambda: gs.quantize(X, E4M3, scale=1, power_of_two=True), ValueError, "'power_of_two'.*'scale'"),
        (lambda: gs.quantize(X, E4M3, scale=powers(M)), ValueError, r"'scale' is \(24,\) and 'x' is"),
        (lambda: gs.quantize(X[0], E4M3, block=(1, 128)), ValueError, "need two axes"),
        (lambda: gs.quantize(X, E4M3, out=V), TypeError, "Pass a gs.Quantized"),
        (lambda: gs.quantize(X, "int8", out=weight()), TypeError, "the result is int8"),
        (lambda: gs.quantize(X, E4M3, block=(1, 128), out=weight()), ValueError, "has block=None"),
        (lambda: gs.quantize(X, "int8", symmetric=False, out=weight(dtype="int8")), ValueError, "no zero points"),
        (lambda: gs.quantize(X, E4M3, scale=powers(K), out=weight()), ValueError, "copy of the given scale"),
        (lambda: gs.fuse(lambda acc: gs.quantize(acc, E4M3) * 2).text(), TypeError, "can only be returned"),
        (lambda: gs.fuse(lambda acc: gs.relu(gs.quantize(acc, E4M3))).text(), TypeError, "can only be returned"),
        (lambda: gs.fuse(lambda acc: gs.quantize(acc, E4M3, out=V)).text(), TypeError, "inside gs.fuse"),
        (lambda: gs.fuse(lambda acc: gs.quantize(acc, E4M3))(X, X.T, out_dtype="int8"), TypeError, "'out_dtype'"),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        make()


def assert_identical(found, expected):
    assert (found.format, found.block) == (expected.format, expected.block)
    assert (found.zero_point is None) == (expected.zero_point is None)
    for name in ("values", "scales", "zero_point"):
        if getattr(expected, name) is not None:
            assert_same(getattr(found, name), to_numpy(getattr(expected, name)))


LAYOUTS = [
    (E4M3, {"block": (1, 128)}, (M, 2)),
    pytest.param(E4M3, {"power_of_two": True}, (), id="tensor"),
    pytest.param("int8", {"block": (1, -1), "symmetric": False}, (M, 1), id="zero-points"),
]


@pytest.mark.parametrize(("dtype", "options", "scales"), LAYOUTS)
def test_quantize_gives_the_same_on_tensors_and_in_an_epilogue(put, dtype, options, scales):
    w = weight(put)
    product = to_numpy(X) @ real(w).T
    expected = gs.quantize(product, dtype, **options)
    assert expected.scales.shape == scales
    assert np.abs(real(expected) - product).max() <= np.abs(product).max() / 16
    assert_identical(gs.quantize(put(product), dtype, **options), expected)

    f = gs.fuse(lambda acc: (gs.quantize(acc, dtype, **options), acc))
    found, plain = f(put(X), w.T, out_dtype="float32")
    assert_identical(found, expected)
    assert_same(plain, product)
    assert_identical(gs.fuse(f.text())(put(X), w.T, out_dtype="float32")[0], expected)

    out = gs.quantize(put(product * 3 + 1), dtype, **options)
    assert f(put(X), w.T, out=(out, None), out_dtype="float32")[0] is out
    assert_identical(out, expected)
    assert gs.quantize(put(-product), dtype, **options, out=out) is out
    assert_identical(out, gs.quantize(-product, dtype, **options))


def test_scales_of_row_blocks_have_adjacent_rows():
    for found in (gs.quantize(X, E4M3, block=(1, 128)), gs.fuse(f"quantize(acc, {E4M3}, block=(1, 128))")(X, V.T)):
        assert found.scales.strides == (4, 4 * M)


@pytest.mark.parametrize(("scale", "block"), [(0.5, None), (powers(M, 1), None), (powers(M, 2), (1, 128))])
def test_a_given_scale(scale, block):
    product = to_numpy(X) @ to_numpy(V).T
    expected = gs.quantize(product, "int8", scale=scale, block=block)
    assert expected.scales is scale or expected.scales == scale
    steps = real(gs.Quantized(np.ones((M, N), np.int8), scale, block=block))
    assert_same(expected.values, np.clip(np.rint(product / steps), -128, 127))

    f = gs.fuse(lambda acc, s: gs.quantize(acc, "int8", scale=s, block=block))
    assert_identical(f(X, V.T, scale), expected)
    out = gs.Quantized(np.zeros((M, N), np.int8), np.zeros_like(expected.scales), block=block)
    assert f(X, V.T, scale, out=out) is out
    assert_identical(out, expected)
    assert f(X, V.T, scale, out=out.values).values is out.values


@pytest.mark.parametrize(
    "options",
    [
        {"format": E4M3, "block": (1, 128)},
        {"format": "int8", "block": (1, -1), "symmetric": False},
        {"format": "mxfp4"},
    ],
)
def test_matmul_quantizes_into_out(options):
    plain = gs.matmul(X, V.T, bias=1, activation="relu", out_dtype="float32")
    out = gs.quantize(plain * 0, **options)
    assert gs.explain(X, V.T, bias=1, activation="relu", out=out).steps
    assert gs.matmul(X, V.T, bias=1, activation="relu", out=out) is out
    assert_identical(out, gs.quantize(plain, **options))
    with pytest.raises(TypeError, match="'accumulate' needs a plain tensor"):
        gs.matmul(X, V.T, out=out, accumulate=True)


def test_matmul_quantizes_into_out_when_compiled():
    torch = pytest.importorskip("torch")
    a, b = torch.arange(32.0).view(4, 8), torch.ones(8, 64)
    compiled = torch.compile(lambda out: gs.matmul(a, b, out=out), backend="aot_eager", fullgraph=True)
    for columns in (32, 16):  # The second makes the block a symbol.
        out = gs.quantize(torch.zeros(4, 64), E4M3, block=(1, columns))
        compiled(out)
        torch.testing.assert_close(out.dequantize(), a @ b)
    with pytest.raises(ValueError, match="groups lie along its rows"):
        gs.matmul(a, b, out=gs.quantize(torch.zeros(64, 4), "mxfp8").T)


def test_a_constant_scale_and_one_for_each_group():
    assert gs.fuse(lambda acc: gs.quantize(acc, E4M3, scale=4))(X, V.T).scales == 4
    f = gs.fuse(lambda acc, s: gs.quantize(acc, E4M3, scale=s))
    found = f(X, weight(batch=(2,)).mT, gs.per_group(powers(2)), offsets=np.array([0, 9, M]))
    assert_same(found.scales, powers(2)[:, None, None])


def test_casts():
    f = gs.fuse(lambda acc, s: (gs.cast(acc, np.int8), gs.cast(acc, "float8_e5m2", rounding="stochastic", seed=s)))
    product, (nearest, random) = to_numpy(X) @ to_numpy(V).T, f(X, V.T, 7)
    assert (nearest.dtype, random.dtype) == (np.int8, ml_dtypes.float8_e5m2)
    assert_same(nearest, np.clip(product, -128, 127))
    assert (np.abs(to_numpy(random) - product) <= np.abs(product) / 4).all()


def test_explain_takes_what_a_call_takes():
    out = gs.Quantized(np.zeros((M, N), np.int8), 1.0)
    assert gs.fuse(lambda acc: gs.quantize(acc, "int8")).explain(X, weight().T, out=out).steps
    assert gs.explain(gs.Quantized(V, 2.0), weight().T).steps


@pytest.mark.parametrize(
    ("k", "value", "zero_points"),
    [
        (40000, 127, (-128, -128)),
        (4096, 100, (-20000, -20000)),
        (4096, 100, (-20000, None)),
        (4096, 100, (None, 20000)),
    ],
)
def test_zero_points_may_take_sums_past_int32(k, value, zero_points):
    a, b = (gs.Quantized(np.full((2, k), value, np.int8), 1.0, zero_point=z) for z in zero_points)
    expected = k * (value - (zero_points[0] or 0)) * (value - (zero_points[1] or 0))
    np.testing.assert_allclose(gs.matmul(a, b.T, out_dtype="float32"), np.full((2, 2), expected), rtol=2**-22)


def test_small_sums_stay_exact_beside_large_corrections():
    values = np.full((1, 100001), 127, np.int8)
    a = gs.Quantized(values, 1.0, zero_point=126)
    assert gs.matmul(a, a.T, out_dtype="float32").item() == 100001


def test_a_group_too_long_for_int32_is_refused():
    a = np.full((1, 131073), -128, np.int8)
    assert gs.matmul(a, a.T, k_offsets=np.array([0, 2, 131073])).ravel().tolist() == [2 << 14, 131071 << 14]
    with pytest.raises(ValueError, match=r"matmul: .*group 1 of 'k_offsets' has 131072 k, but above 131071"):
        gs.matmul(a, a.T, k_offsets=np.array([0, 1, 131073]))


def test_a_vector_beside_square_values_is_refused():
    values, scales = integers(4, 4, dtype="int8"), powers(4)
    for call in (
        lambda: gs.Quantized(values, scales),
        lambda: gs.Quantized(values[None], scales),
        lambda: gs.Quantized(values, 1.0, zero_point=values[0]),
        lambda: gs.quantize(integers(4, 4), "int8", scale=scales),
    ):
        with pytest.raises(ValueError, match=r"\[:, None\] for one per row, or \w+\[None\]"):
            call()
    for fitting in (scales[:, None], scales[None], scales[:1]):
        assert np.array_equal(gs.Quantized(values, fitting).dequantize(), values * fitting)


def test_a_square_result_with_a_vector_of_scales_can_be_pickled():
    f = gs.fuse(lambda acc, s: gs.quantize(acc, "int8", scale=s))
    result = f(integers(4, 8), integers(8, 4), powers(4))
    assert np.array_equal(pickle.loads(pickle.dumps(result)).dequantize(), result.dequantize())


def test_scales_along_k_are_blamed_for_refusing_a_zero_point():
    w = gs.Quantized(integers(N, K, dtype="int8"), powers(N, 2), block=(1, 128), zero_point=3)
    with pytest.raises(ValueError, match="change every 128 k, but then there can be no zero points"):
        gs.matmul(integers(M, K, dtype="int8"), w.T)


def test_ndim_counts_the_real_axes():
    w = gs.Quantized(np.zeros((3, 8, 2, 16), np.uint8), np.zeros((3, 8, 2), np.uint8))
    assert (w.ndim, w[0].ndim, gs.pack(w.mT).ndim) == (3, 2, 3)
