"""Runs a case on one back end, and checks its results and every byte around them."""

import contextlib
import ctypes
import functools
import importlib.util
import mmap
import re
from unittest import mock

import numpy as np

import gemmsmith as gs
from gemmsmith._frameworks import Adapter
from support import reference
from support.case import ROW_MAJOR, Data
from support.checker import assert_within
from support.memory import POISON, Guarded
from support.ranges import anything_where, numpy_dtype


class Cpu:
    """One CPU config, called with NumPy arrays."""

    def __init__(self, config):
        self.name = config

    def options(self, case=None):
        return {"config": self.name}

    def upload(self, guarded):
        """Return the tensor to call with, and a function that brings its buffer back into `guarded`."""
        return guarded.view(), lambda: None

    def from_numpy(self, array, dtype):
        return np.array(array).astype(numpy_dtype(dtype))

    def indices(self, values, dtype="int32"):
        return np.array(values, dtype)

    def to_numpy(self, tensor):
        return np.asarray(tensor)

    def sparse_buffer(self, count):
        """Memory for `count` bf16 elements, of which only the pages that are touched need exist."""
        return np.frombuffer(mmap.mmap(-1, 2 * count), numpy_dtype("bfloat16"))

    def poison_allocator(self, sizes):
        """NumPy's allocator keeps no blocks that a test could reach."""


class Gpu:
    """The GPU, called with PyTorch tensors."""

    name = "gpu"
    device = "cuda"

    def __init__(self):
        self.torch = importlib.import_module("torch")

    def options(self, case=None):
        return gpu_options(case) if case else {}

    def upload(self, guarded):
        host = self.torch.from_numpy(guarded.bytes)
        buffer = host.to(self.device, copy=True)
        elements = buffer.view(getattr(self.torch, guarded.dtype))
        return elements.as_strided(guarded.shape, guarded.strides, guarded.start), lambda: host.copy_(buffer)

    def from_numpy(self, array, dtype):
        return self.torch.tensor(np.array(array, np.float32), dtype=getattr(self.torch, dtype), device=self.device)

    def indices(self, values, dtype="int32"):
        return self.torch.from_numpy(np.array(values, dtype)).to(self.device)

    def sparse_buffer(self, count):
        return self.torch.empty(count, dtype=self.torch.bfloat16, device=self.device)

    def to_numpy(self, tensor):
        if tensor.dtype == self.torch.bfloat16:
            return tensor.view(self.torch.int16).cpu().numpy().view(numpy_dtype("bfloat16"))
        return tensor.cpu().numpy()

    def poison_allocator(self, sizes):
        """Leave poison in the blocks that PyTorch will hand out next for these sizes in bytes."""
        blocks = [self.torch.full((size,), POISON, dtype=self.torch.uint8, device=self.device) for size in sizes]
        blocks.clear()


def named(name):
    return Gpu() if name == "gpu" else Cpu(name)


def gpu_options(case):
    return {name: value for name in ("config", "max_sms") if (value := getattr(case, name)) is not None}


@functools.cache
def missing_gpu():
    """Why the GPU tests cannot run here, or None."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "needs an NVIDIA GPU"
    if not importlib.util.find_spec("torch"):
        return "needs PyTorch"
    cuda = importlib.import_module("torch").cuda
    return None if cuda.is_available() and cuda.get_device_capability() == (9, 0) else "needs a Hopper GPU"


@functools.cache
def has_onednn():
    square = np.ones((64, 64), np.float32)
    return "cpu-onednn" in gs.explain(square, square).menu


@functools.cache
def _fused(source, input_names):
    return gs.fuse(reference.python_function(source, input_names, {n: getattr(gs, n) for n in gs.__all__}))


def _call(data, outputs, tensor_of, options, *, explain=False):
    case = data.case
    a, b = tensor_of(data.a), data.b(tensor_of, gs.concat)
    # gs.matmul knows a bias for each group by its shape.
    inputs = data.arguments(tensor_of, lambda x: x if isinstance(case.call, dict) else gs.per_group(x))
    if any(outputs):
        out = tuple(output and tensor_of(output) for output in outputs)
        options = {**options, "out": out if len(out) > 1 else out[0]}
    options = {**options, "precision": case.precision, **{name: tensor_of(x) for name, x in data.indices.items()}}
    if isinstance(case.call, dict):
        return (gs.explain if explain else gs.matmul)(a, b, bias=inputs.get("bias"), **case.call, **options)
    fused = gs.fuse(case.epilogue) if case.call == "text" else _fused(case.epilogue, tuple(inputs))
    return (fused.explain if explain else fused)(a, b, *inputs.values(), **options)


def explain_for_hopper(case, expected=None):
    """Plan and compile a case as an H100 would run it. This needs no GPU, and fills the kernel cache."""
    data = Data(case)
    outputs = data.outputs(expected or data.expected())
    return _call(data, outputs, Guarded.view, {**gpu_options(case), "arch": "sm_90"}, explain=True)


def compiler_complaints(explanation):
    """The lines in which ptxas reports a spill, or a wgmma that it had to serialise."""
    complaint = re.compile(r"\bC75\d\d\b|\b[1-9]\d* bytes spill")
    lines = [(step.config, line) for step in explanation.steps for line in step.compiler_log.splitlines()]
    return [f"{config}: {line.strip()}" for config, line in lines if complaint.search(line)]


@contextlib.contextmanager
def _guarded_workspace(backend):
    """Calls within it get a poisoned workspace, and must stay inside that."""
    given = []

    def workspace(_adapter, _like, size):
        guarded = Guarded([-(-size // 4)], "int32", ROW_MAJOR)
        tensor, download = backend.upload(guarded)
        given.append((guarded, download))
        return tensor

    with mock.patch.object(Adapter, "workspace", workspace):
        yield
    for guarded, download in given:
        download()
        guarded.assert_unchanged(np.full_like(guarded.bytes, POISON), "the workspace", except_elements=True)


def run_and_check(backend, case, expected):
    """Run `case`, compare it with `expected`, and return its results as NumPy arrays."""
    __tracebackhide__ = True
    data = Data(case)
    outputs = data.outputs(expected)
    labels = {data.a: "a", **dict(zip(data.weights, ("b", "the second part of b"), strict=False))}
    labels |= {x: name for name, x in (data.inputs | data.indices).items() if isinstance(x, Guarded)}
    labels |= {output: f"output {index}" for index, output in enumerate(outputs) if output}
    before = {guarded: guarded.bytes.copy() for guarded in labels}
    uploads = {guarded: backend.upload(guarded) for guarded in labels}
    sizes = [
        allowed.low.size * numpy_dtype(o.dtype).itemsize for o, allowed in zip(case.outputs, expected, strict=True)
    ]
    backend.poison_allocator([size for size, output in zip(sizes, outputs, strict=True) if not output])

    with _guarded_workspace(backend):
        returned = _call(data, outputs, lambda guarded: uploads[guarded][0], backend.options(case))

    for _, download in uploads.values():
        download()
    tensors = returned if isinstance(returned, tuple) else [returned]
    results = [output.view() if output else backend.to_numpy(x) for output, x in zip(outputs, tensors, strict=True)]
    assert [result.dtype.name for result in results] == [output.dtype for output in case.outputs]
    for index, (result, allowed, output) in enumerate(zip(results, expected, outputs, strict=True)):
        label = f"{case.name} on {backend.name}: output {index}"
        assert_within(result, anything_where(allowed.unused, allowed) if output else allowed, label)
    written = {output: ~allowed.unused for output, allowed in zip(outputs, expected, strict=True)}
    for guarded, label in labels.items():
        guarded.assert_unchanged(before[guarded], f"{case.name}: {label}", except_elements=written.get(guarded, False))
    return results
