"""Tensors of each framework: what is taken as it is, what is copied, what is refused, and whose stream is used."""

import gc
import subprocess
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gemmsmith as gs

A = np.arange(35, dtype=np.float32).reshape(5, 7) % 5 - 2
B = np.arange(56, dtype=np.float32).reshape(7, 8) % 3 - 1
Z = A @ B
ON_EACH_DEVICE = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
scaled = gs.fuse(lambda acc, scale: acc * scale)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def operands(torch, device="cpu"):
    return (torch.tensor(x, dtype=torch.bfloat16, device=device) for x in (A, B))


def values(tensor):
    return tensor.detach().float().cpu().clone().numpy()


def test_no_framework_is_imported():
    code = """
import sys, numpy, gemmsmith
gemmsmith.matmul(numpy.ones((2, 2), "float32"), numpy.ones((2, 2), "float32"), out_dtype="float16")
print(sorted({"torch", "cupy", "jax", "nvidia", "safetensors"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")


# NumPy


def misaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def in_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("flag", np.uint8)])
    records["value"] = array
    return records["value"]


def byte_swapped(array):
    return array.view(f"u{array.itemsize}").byteswap().view(array.dtype.newbyteorder())


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def reversed_in_memory(array):
    return array[::-1, ::-1].copy()[::-1, ::-1]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("form", [misaligned, in_records, byte_swapped, read_only, reversed_in_memory])
def test_numpy_inputs_in_any_form(form, dtype):
    a, b, bias = (form(x.astype(dtype)) for x in (A, B, Z))
    assert_array_equal(gs.matmul(a, b, bias=bias), (2 * Z).astype(dtype), strict=True)


@pytest.mark.parametrize("form", [misaligned, in_records, byte_swapped, read_only])
def test_a_numpy_out_that_cannot_be_written_in_place_is_refused(form):
    out = form(np.zeros_like(Z))
    with pytest.raises(ValueError, match="matmul: 'out'"):
        gs.matmul(A, B, out=out)
    assert not out.any()


def test_a_numpy_out_may_have_negative_strides():
    assert_array_equal(gs.matmul(A, B, out=reversed_in_memory(np.zeros_like(Z))), Z)


def test_a_mask_is_not_ignored():
    with pytest.raises(TypeError, match="'b' is a masked array"):
        gs.matmul(A, np.ma.masked_less(B, 0))


def test_too_many_axes():
    with pytest.raises(ValueError, match="'a' has 9 axes"):
        gs.matmul(A.reshape((1,) * 7 + A.shape), B)


# Any DLPack producer


class Producer:
    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__(stream=stream)


class StandardProducer(Producer):
    def __array_namespace__(self):
        return StandardProducer

    @staticmethod
    def from_dlpack(source):
        return StandardProducer(np.from_dlpack(source))


@pytest.mark.parametrize("kind", [Producer, OldProducer, StandardProducer])
def test_any_dlpack_producer(kind):
    result = np.from_dlpack(gs.matmul(kind(A), kind(np.asfortranarray(B)), bias=kind(Z[0])))
    gc.collect()
    assert_array_equal(result, Z + Z[0])
    out = kind(np.zeros_like(Z))
    assert gs.matmul(kind(A), kind(B), out=out) is out
    assert_array_equal(out.tensor, Z)


def test_a_producer_with_a_namespace_gets_its_own_kind_back():
    assert isinstance(gs.matmul(StandardProducer(A), B), StandardProducer)


def test_a_producer_that_cannot_serve_is_refused():
    with pytest.raises(ValueError, match=r"'out' .*read-?only"):
        gs.matmul(A, B, out=Producer(read_only(Z)))
    with pytest.raises(TypeError, match="'a' has DLPack type code"):
        gs.matmul(Producer(A.astype(np.complex64)), B)


@pytest.mark.parametrize("wrap", [lambda x: x, Producer, OldProducer])
def test_no_argument_is_kept_alive(wrap):
    a, out = A.copy(), Z.copy()
    references = [weakref.ref(a), weakref.ref(out)]
    gs.matmul(wrap(a), B, out=wrap(out))
    del a, out
    assert [reference() for reference in references] == [None, None]


@pytest.mark.gpu
def test_a_dlpack_producer_on_the_gpu(torch):
    a, b = operands(torch, "cuda")
    result = torch.from_dlpack(gs.matmul(Producer(a), Producer(b)))
    assert (result.device, result.dtype) == (a.device, a.dtype)
    assert_array_equal(values(result), Z)


# PyTorch


@pytest.fixture(params=["exchange API", "fallback"])
def tensor_kind(request, torch):
    """Converts a tensor to a type that is read with or without DLPack's C exchange API."""
    if request.param == "exchange API":
        return lambda tensor: tensor
    without = type("Without", (torch.Tensor,), {"__dlpack_c_exchange_api__": None})
    return lambda tensor: tensor.as_subclass(without)


@ON_EACH_DEVICE
def test_torch_results_are_ordinary_tensors(torch, tensor_kind, device):
    a, b = map(tensor_kind, operands(torch, device))
    result = gs.matmul(a[1:], b.T.contiguous().T, out_dtype=torch.float32)
    assert (type(result), result.device, result.dtype) == (type(a), a.device, torch.float32)
    assert_array_equal(values(result), Z[1:])
    assert result.resize_(100).numel() == 100
    assert gs.matmul(a[:0], b).shape == (0, 8)
    assert gs.matmul(a.expand(2, 5, 7), b[:, :0]).stride() == torch.empty(2, 5, 0).stride()
    with torch.inference_mode():
        assert gs.matmul(a[1:], b.T.contiguous().T, out_dtype=torch.float32).is_inference()


def test_the_default_device_does_not_move_the_result(torch):
    a, b = operands(torch)
    with torch.device("meta"):
        result = gs.matmul(a, b)
    assert_array_equal(values(result), Z)


def test_values_that_torch_keeps_lazily(torch, tensor_kind):
    a, b = torch.tensor(A), torch.tensor(B)
    negated = tensor_kind(torch.complex(a, a).conj().imag)
    assert negated.is_neg()
    assert_array_equal(values(gs.matmul(negated, b)), -Z)
    assert_array_equal(values(gs.matmul(a, b, bias=torch._efficientzerotensor((5, 8)))), Z)
    with pytest.raises(ValueError, match="'out' is a lazily negated"):
        gs.matmul(a, torch.eye(7), out=negated)


@pytest.mark.filterwarnings("ignore:.*(nested|[Ss]parse)")
@pytest.mark.parametrize(
    ("convert", "error", "words"),
    [
        (lambda torch, b: b.to_sparse(), TypeError, "sparse_coo"),
        (lambda torch, b: b.to_sparse_csr(), TypeError, "sparse_csr"),
        (lambda torch, b: torch.nested.nested_tensor([b, b]), TypeError, "nested"),
        (lambda torch, b: b.to(torch.complex64).conj(), TypeError, "complex64"),
        (lambda torch, b: b.to(torch.float8_e4m3fnuz), TypeError, "float8_e4m3fnuz"),
        (lambda torch, b: (b.untyped_storage().resize_(0), b)[1], ValueError, "freed"),
    ],
)
def test_torch_tensors_without_plain_memory_are_refused(torch, convert, error, words):
    a, b = operands(torch)
    with pytest.raises(error, match=f"matmul: 'b' .*{words}"):
        gs.matmul(a, convert(torch, b))


def test_vmap_is_refused(torch):
    a, b = operands(torch)
    with pytest.raises(TypeError, match="vmap"):
        torch.vmap(lambda row: gs.matmul(row, b))(a)


@pytest.mark.parametrize("name", ["a", "b", "bias", "out"])
def test_out_with_a_gradient_is_refused(torch, name):
    a, b = operands(torch)
    arguments = {"a": a, "b": b, "bias": torch.zeros(8), "out": torch.zeros(5, 8)}
    arguments[name] = torch.nn.Parameter(arguments[name])
    with pytest.raises(RuntimeError, match=r"requires grad.*torch\.no_grad"):
        gs.matmul(**arguments)
    assert not arguments["out"].any()
    assert gs.explain(**arguments).arch == "cpu"
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_array_equal(values(gs.matmul(**arguments)), Z)


def test_autograd_notices_that_out_was_overwritten(torch, tensor_kind):
    a, b = operands(torch)
    saved = tensor_kind(torch.ones(5, 8))
    loss = (torch.ones(5, 8, requires_grad=True) * saved).sum()
    gs.fuse(lambda acc: (acc, -acc))(a, b, out=(None, saved))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_frameworks_mix_on_the_cpu(torch):
    result = gs.matmul(torch.tensor(A), B, bias=Z)
    assert isinstance(result, torch.Tensor)
    assert_array_equal(values(result), 2 * Z)


def test_torch_inside_a_traced_function_is_explained(torch):
    bias = torch.ones(8)
    for function in (torch.relu, torch.nn.functional.gelu, torch.nn.SiLU()):
        with pytest.raises(TypeError, match=r"PyTorch's .* gs\.gelu"):
            gs.matmul(A, B, activation=function)
    for function in (lambda acc: acc + bias, lambda acc: bias + acc):
        with pytest.raises(TypeError, match="add a parameter"):
            gs.fuse(function)(A, B)


def test_explain_takes_tensors_with_no_memory(torch):
    a = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    assert gs.explain(a, a.T, bias=a[0], arch="sm_90").arch == "sm_90"


@ON_EACH_DEVICE
def test_a_scalar_may_live_on_the_host_or_the_device(torch, device):
    a, b = operands(torch, device)
    on_host = [torch.tensor(2, dtype=dtype) for dtype in (torch.bfloat16, torch.float64, torch.int64)]
    for scale in (2.0, np.float32(2), np.array(2, np.int32), *on_host, torch.tensor(2.0, device=device)):
        assert_array_equal(values(scaled(a, b, scale)), 2 * Z)


@pytest.mark.gpu
def test_operands_on_different_devices(torch):
    a, b = operands(torch, "cuda")
    for arguments in ({"b": b.cpu()}, {"b": b, "bias": Z[0]}, {"b": b, "out": torch.empty(5, 8)}):
        with pytest.raises(ValueError, match=r"cpu.*cuda:0|cuda:0.*cpu"):
            gs.matmul(a, **arguments)


# An odd row length makes the plan copy `a`, which takes a workspace.
DEPTHS = pytest.mark.parametrize("k", [128, 129])


@pytest.mark.gpu
@DEPTHS
def test_torch_calls_follow_the_current_stream(torch, tensor_kind, k):
    a = tensor_kind(torch.zeros(64, k, dtype=torch.float16, device="cuda"))
    b = torch.ones(k, 64, dtype=torch.float16, device="cuda")
    gs.matmul(a, b)  # Compiling must not use up the delay below.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        a.fill_(2)
        assert_array_equal(values(gs.matmul(a, b)), np.full((64, 64), 2 * k))


@pytest.mark.gpu
@DEPTHS
def test_torch_calls_can_be_captured(torch, k):
    a = torch.zeros(64, k, dtype=torch.float16, device="cuda")
    b = torch.ones(k, 72, dtype=torch.float16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = scaled(a, b, 0.5)
    for value in (2, 4):
        a.fill_(value)
        graph.replay()
        assert_array_equal(values(result), np.full((64, 72), value * k / 2))


# CuPy


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_cupy_arrays(cupy, dtype):
    if dtype is not np.float16 and int(cupy.__version__.partition(".")[0]) < 14:
        pytest.skip("needs CuPy 14 for bfloat16")
    a, b = cupy.asarray(A.astype(dtype)), cupy.asarray(B.astype(dtype))
    result = gs.matmul(a[::-1], b, bias=cupy.asarray(Z[0]))
    assert (type(result), result.dtype, result.device) == (cupy.ndarray, dtype, a.device)
    assert_array_equal(result.get().astype(np.float32), Z[::-1] + Z[0])
    assert gs.matmul(a[:0], b).shape == (0, 8)


@pytest.mark.gpu
@DEPTHS
def test_cupy_calls_follow_the_current_stream_and_can_be_captured(cupy, k):
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        a, b = cupy.zeros((64, k), cupy.float16), cupy.ones((k, 64), cupy.float16)
        out = gs.matmul(a, b)
        stream.begin_capture()
        gs.matmul(a, b, out=out)
        graph = stream.end_capture()
        a.fill(2)
        assert not out.get().any()  # Work on any other stream would have run already, and not be in the graph.
        graph.launch(stream)
        assert_array_equal(out.get(), np.full((64, 64), 2 * k))


@pytest.mark.gpu
def test_frameworks_do_not_mix_on_the_gpu(torch, cupy):
    with pytest.raises(TypeError, match="one framework"):
        gs.matmul(torch.tensor(A, dtype=torch.float16, device="cuda"), cupy.asarray(B.astype(np.float16)))
