"""`gs.sparse24`: what it keeps and refuses, its stored form, and PyTorch's packed one."""

import io
import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from support.compat import on_both  # noqa: E402
from torch.sparse import SparseSemiStructuredTensorCUSPARSELT, SparseSemiStructuredTensorCUTLASS  # noqa: E402
from torch.sparse._semi_structured_conversions import sparse_semi_structured_from_dense_cutlass  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of SparseSemiStructuredTensor")
TYPES = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8"]


def any_bits(shape, dtype, seed=0):
    """Every bit pattern is as likely as any other, and so are NaN, infinity, -0 and -128."""
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    return np.random.default_rng(seed).integers(0, 256**dtype.itemsize, shape, f"u{dtype.itemsize}").view(dtype)


def bits_of(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor.view(f"i{tensor.itemsize}")
    return tensor.cpu().view(torch.int8 if tensor.itemsize == 1 else torch.int16).numpy()


def in_torch(array, device="cpu"):
    return torch.from_numpy(bits_of(array)).view(getattr(torch, array.dtype.name)).to(device)


def pruned(weight):
    *batch, depth, columns = weight.shape
    groups = weight.reshape(*batch, depth // 4, 4, columns)
    with np.errstate(invalid="ignore"):
        magnitudes = np.nan_to_num(np.abs(groups.astype(np.float64)), nan=1e301, posinf=1e300)
    ranks = np.argsort(np.argsort(-magnitudes, -2, kind="stable"), -2)
    return np.where(ranks < 2, bits_of(groups), 0).view(weight.dtype).reshape(weight.shape)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(bits_of(actual), bits_of(expected), strict=True)


@on_both
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(4, 1), (132, 7), (2, 3, 68, 6), (520, 301), (0, 5), (8, 0), (0, 8, 3)], ids=str)
def test_pruning_keeps_the_two_greatest_and_every_bit(device, dtype, shape):
    weight = any_bits(shape, dtype)
    expected = pruned(weight)
    for source in (in_torch(weight, device), in_torch(weight.swapaxes(-1, -2).copy(), device).mT):
        sparse = gs.sparse24(source, prune=True)
        assert (sparse.shape, sparse.ndim, sparse.dtype) == (shape, len(shape), source.dtype)
        assert sparse.device == source.device
        assert_same_bits(sparse.to_dense(), expected)
        assert_same_bits(sparse.mT.to_dense(), expected.swapaxes(-1, -2))
        assert torch.equal(gs.sparse24(sparse.to_dense()).to_dense().float().isnan(), sparse.to_dense().float().isnan())


@on_both
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2"])
def test_every_order_of_special_values(device, dtype):
    values = [0.0, -0.0, 1.0, -1.0, np.inf, np.nan, -np.nan]
    weight = np.array(list(itertools.product(values, repeat=4))).T.astype(getattr(ml_dtypes, dtype))
    assert_same_bits(gs.sparse24(in_torch(weight, device), prune=True).to_dense(), pruned(weight))


@pytest.mark.parametrize("dtype", TYPES)
def test_numpy_weights_with_any_strides(dtype):
    weight = any_bits((3, 40, 12), dtype)
    for view in (weight, weight[::-1, ::-2, 1::3], np.broadcast_to(weight[0, :, :1], (2, 40, 5))):
        sparse = gs.sparse24(view, prune=True)
        assert (sparse.dtype, sparse.device) == (weight.dtype, "cpu")
        assert_same_bits(sparse.to_dense(), pruned(view))
        assert_same_bits(sparse[::-1].to_dense(), pruned(view)[::-1])


def test_a_bare_dlpack_producer():
    class Bare:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

        __dlpack__ = None

    weight, x = any_bits((2, 12, 3), "int8"), np.ones((1, 12), np.int8)
    sparse = gs.sparse24(Bare(weight), prune=True)
    assert (sparse.shape, sparse.dtype, sparse.device) == (weight.shape, "int8", "cpu")
    assert_same_bits(np.from_dlpack(sparse[1].to_dense()), pruned(weight)[1])
    np.testing.assert_array_equal(gs.matmul(x, sparse), x.astype(np.int32) @ pruned(weight))


@on_both
def test_the_stored_form(device):
    weight = torch.zeros(68, 3, dtype=torch.bfloat16)
    weight[[1, 3, 6, 7, 66], 2] = torch.tensor([1.0, 2, 3, 4, 5], dtype=torch.bfloat16)
    sparse = gs.sparse24(weight.to(device))
    assert sparse._values.shape == (3, 40) and sparse._values.data_ptr() % 16 == 0
    assert sparse._values[2].tolist() == [1, 2, 3, 4, *[0] * 28, 0, 5, *[0] * 6]
    padding = 0x4444444444444444
    assert sparse._positions.tolist() == [
        [padding, padding, 0x44444444444444ED, padding],
        [padding, padding, 0x4444444444444448, padding],
    ]


@on_both
def test_the_first_bad_group_is_named(device):
    weight = torch.zeros(3, 200, 70, dtype=torch.bfloat16, device=device)
    weight[0, :4, 0] = torch.tensor([-0.0, -0.0, 1, float("nan")])
    gs.sparse24(weight)
    weight[2, :4, 0] = weight[1, :4, 6] = weight[1, 196:, 5] = 1
    weight[1, 132:136, 5] = torch.tensor([1.5, 0, -2, float("nan")])
    with pytest.raises(ValueError, match=r"sparse24: .*b\[1, 132:136, 5\] is \[1.5, 0, -2, nan\].*'prune'"):
        gs.sparse24(weight)


@on_both
def test_scales_carry_over_and_follow_views(device, make):
    values = in_torch(pruned(any_bits((3, 256, 6), "int8")), device)
    for scales, block in ((make(3, 1, 6), None), (make(6), None), (make(1, 1, 1), None), (make(3, 2, 2), (128, 4))):
        weight = gs.Quantized(values, scales, block=block)
        sparse = gs.sparse24(weight)
        for view in (lambda x: x, lambda x: x.mT, lambda x: x[1], lambda x: x.mT[-1].T, lambda x: x[1:].to("cpu")):
            actual, expected = view(sparse).to_dense(), view(weight)
            assert (view(sparse).shape, actual.block) == (expected.shape, expected.block)
            assert torch.equal(actual.to("cpu").dequantize(), expected.to("cpu").dequantize())


@pytest.mark.gpu
def test_moving_between_devices_keeps_the_layout():
    weight = any_bits((2, 36, 5), "bfloat16")
    there = gs.sparse24(in_torch(weight), prune=True).to("cuda")
    assert there.device.type == "cuda"
    assert_same_bits(there.to_dense(), pruned(weight))
    assert_same_bits(there[1].to("cpu").to_dense(), pruned(weight)[1])


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_saving_and_loading(dtype):
    weight = any_bits((12, 5), dtype)
    sparse, file = gs.sparse24(in_torch(weight), prune=True).T, io.BytesIO()
    torch.save(sparse, file)
    file.seek(0)
    in_numpy = gs.sparse24(weight, prune=True).T
    for copy in (torch.load(file), pickle.loads(pickle.dumps(sparse)), pickle.loads(pickle.dumps(in_numpy))):
        assert_same_bits(copy.to_dense(), pruned(weight).T)


def test_what_is_sparse_already_is_returned(make):
    sparse = gs.sparse24(gs.pack(make(8, 4)), prune=True)
    both = gs.concat((sparse, sparse), -1)
    assert gs.pack(sparse) is sparse and gs.sparse24(sparse) is sparse and gs.pack(both) is both
    assert repr(sparse.T) == "<gemmsmith.Sparse24 shape=(4, 8), dtype=bfloat16, sparse_axis=-1, device='cpu'>"
    assert gs.sparse24(torch.empty(8, 3, dtype=torch.int8, device="meta")).to_dense().shape == (8, 3)


def semi_structured(kind, packed, meta):
    return kind(torch.Size((len(packed), 2 * packed.shape[1])), packed, meta, None, None, None)


@on_both
@pytest.mark.parametrize(
    ("dtype", "shape"), [("float16", (32, 64)), ("bfloat16", (96, 192)), ("int8", (16, 128)), ("int8", (48, 384))]
)
def test_pytorchs_packed_form(device, dtype, shape):
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(-2, 3, shape[::-1], generator=generator).to(getattr(torch, dtype))
    matrix = gs.sparse24(values, prune=True).T.to_dense()
    packed, meta = (x.to(device) for x in sparse_semi_structured_from_dense_cutlass(matrix))
    theirs = semi_structured(SparseSemiStructuredTensorCUTLASS, packed, meta)
    for source in (theirs, (packed, meta), (packed.T.contiguous().T, meta.T.contiguous().T)):
        assert torch.equal(gs.sparse24(source).to_dense().cpu(), matrix)
    assert torch.equal(gs.sparse24(theirs.t()).to_dense().cpu(), matrix.T)
    if device == "cpu":
        x = torch.ones(3, shape[1], dtype=matrix.dtype)
        assert torch.equal(gs.matmul(x, gs.sparse24(theirs.t())), gs.matmul(x, matrix.T))
        with pytest.raises(TypeError, match=r"'b' is a SparseSemiStructuredTensor, .* gs.sparse24"):
            gs.matmul(x, theirs.t())
    if device == "cpu" and dtype != "bfloat16":
        np.testing.assert_array_equal(gs.sparse24((packed.numpy(), meta.numpy())).to_dense(), matrix.numpy())


@on_both
@pytest.mark.parametrize("nibble", [0x0, 0x1, 0x6, 0xF])
def test_an_invalid_nibble_is_refused(device, nibble):
    packed, meta = sparse_semi_structured_from_dense_cutlass(torch.zeros(32, 64, dtype=torch.float16))
    meta[0, 0] = 0x4404 | nibble << 4
    with pytest.raises(ValueError, match=r"'meta' has an invalid nibble for the elements \[0, 4:8\]"):
        gs.sparse24((packed.to(device), meta.to(device)))


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def int8(*shape):
    return zeros(*shape, dtype=torch.int8)


@pytest.mark.parametrize(
    ("b", "error", "words"),
    [
        (lambda: [1, 2], TypeError, "'b' is of type list"),
        (lambda: zeros(8, 2).float(), TypeError, "'b' is float32, but must be one of bfloat16"),
        (lambda: zeros(8), ValueError, "needs two axes"),
        (lambda: zeros(6, 8), ValueError, "K is 6, but it must be a multiple of 4"),
        (lambda: zeros(8, 2).requires_grad_(), RuntimeError, "requires grad"),
        (lambda: gs.sparse24(zeros(8, 4)).T, ValueError, "sparse along its last axis"),
        (lambda: gs.Quantized(int8(8, 2), 1.0, zero_point=3), ValueError, "has a zero_point"),
        (lambda: gs.Quantized(int8(8, 2), zeros(8, 1)), ValueError, "change every 1 k"),
        (lambda: gs.Quantized(int8(128, 2), zeros(2, 2), block=(64, 1)), ValueError, "change every 64 k"),
        (lambda: gs.quantize(zeros(2, 32), "mxfp8").T, TypeError, "no MX format"),
        (lambda: semi_structured(SparseSemiStructuredTensorCUSPARSELT, zeros(32, 32), None), TypeError, "cuSPARSELt"),
        (lambda: (zeros(32, 32), None), TypeError, "cuSPARSELt"),
        (lambda: (zeros(32, 32),), ValueError, "the pair"),
        (lambda: (zeros(32, 32), zeros(32, 4)), TypeError, "'meta' is bfloat16, .* int16"),
        (lambda: (zeros(32, 32), zeros(32, 2).short()), ValueError, r"needs \(32, 4\)"),
        (lambda: (zeros(16, 32), zeros(16, 4).short()), ValueError, "multiples of 32 rows"),
    ],
)
def test_refusals(b, error, words):
    with pytest.raises(error, match=f"^sparse24: .*{words}"):
        gs.sparse24(b())


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_sparse_weight_has_scales_of_its_own(convert):
    values, scales = (convert(x) for x in (np.ones((8, 4), np.int8), np.full((1, 4), 2, np.float32)))
    weight = gs.sparse24(gs.Quantized(values, scales), prune=True)
    scales *= 4
    assert (gs.matmul(convert(np.ones((1, 8), np.int8)), weight, out_dtype="float32") == 8).all()


def test_a_coordinate_list_is_refused():
    with pytest.raises(TypeError, match=r"sparse24: 'b' has the layout torch.sparse_coo.*to_dense"):
        gs.sparse24(torch.eye(8, dtype=torch.bfloat16).to_sparse())


def test_an_invariant_sum_along_gated_rows_has_one_order_on_hopper():
    weight = gs.sparse24(torch.zeros(128, 512, dtype=torch.bfloat16))
    fused = gs.fuse("z = swiglu(*halves(acc)) * s; z, sum(z, axis=-1)")

    def widths(m):
        a, s = torch.zeros(m, 128, dtype=torch.bfloat16), torch.zeros(256, m).T
        steps = fused.explain(a, weight, s, batch_invariant=True, arch="sm_90", max_sms=1).steps
        return [step.config.split("x")[-1] for step in steps if step.config.startswith("map")]

    assert widths(1)[0] == widths(2)[0]
    assert len(widths(1)) == len(widths(2))


def test_an_invariant_sum_has_a_tile_for_one_sm():
    a, b = gs.sparse24(torch.zeros(128, 64, dtype=torch.bfloat16)).T, torch.zeros(128, 64, dtype=torch.bfloat16)
    plan = gs.fuse("sum(acc, axis=-1)").explain(a, b, batch_invariant=True, arch="sm_90", max_sms=1)
    assert "x128-c1x1" in plan.steps[0].config
