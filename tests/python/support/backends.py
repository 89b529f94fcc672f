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
from support.case import FP32, ROW_MAJOR, Data
from support.checker import assert_within
from support.memory import POISON, Guarded
from support.microscaling import BLOCKS, BYTE
from support.quantized import QuantizedOutput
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
        if tensor.is_floating_point() and tensor.itemsize <= 2:
            bits = tensor.view(self.torch.int16 if tensor.itemsize == 2 else self.torch.int8)
            return bits.cpu().numpy().view(numpy_dtype(str(tensor.dtype).removeprefix("torch.")))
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


def quantized(values, scales, *, block, zero_point, format):
    """A gs.Quantized, whose MX blocks may lie along either axis."""
    if not format:
        if len(values.shape) > 1 and values.shape[-2] == values.shape[-1]:  # Beside these a vector is refused.
            scales, zero_point = (x[None] if getattr(x, "ndim", 0) == 1 else x for x in (scales, zero_point))
        return gs.Quantized(values, scales, block=block, zero_point=zero_point)
    if block == BLOCKS[-1]:
        return gs.Quantized(values, scales, format=format)
    return gs.Quantized(values.swapaxes(-1, -2), scales.swapaxes(-1, -2), format=format).mT


def _call(data, outputs, tensor_of, options, *, explain=False):
    case, tensor_of = data.case, data.with_scales(tensor_of, quantized)
    a, b = tensor_of(data.a), data.b(tensor_of, gs.concat)
    # gs.matmul knows a bias for each group by its shape.
    inputs = data.arguments(tensor_of, lambda x: x if isinstance(case.call, dict) else gs.per_group(x))
    if any(outputs):
        out = tuple(output and tensor_of(output) for output in outputs)
        options = {**options, "out": out if len(out) > 1 else out[0]}
    options = {**options, "precision": case.precision, **{name: tensor_of(x) for name, x in data.indices.items()}}
    options |= {"batch_invariant": True} if case.batch_invariant else {}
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
    for guarded, scaling in data.scalings.items():
        parts = {scaling.scales: "scales", scaling.zero_point: "zero points"}
        labels |= {x: f"the {name} of {labels[guarded]}" for x, name in parts.items() if isinstance(x, Guarded)}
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
    results, written = [], {}

    def check(guarded, tensor, allowed, dtype, label):
        __tracebackhide__ = True
        result = guarded.view() if guarded else backend.to_numpy(tensor)
        if result.dtype.name == "float8_e8m0fnu":
            result = result.view(BYTE)
        assert result.dtype.name == dtype
        assert_within(result, anything_where(allowed.unused, allowed) if guarded else allowed, label)
        written[guarded] = ~allowed.unused
        return result

    for index, (output, tensor, allowed) in enumerate(zip(outputs, tensors, expected, strict=True)):
        label, allowed_values = f"{case.name} on {backend.name}: output {index}", allowed
        if isinstance(allowed, QuantizedOutput):
            given, zeros = data.scalings.get(output), None
            assert tensor.block == allowed.rule.block
            scale_type = BYTE if allowed.rule.format else FP32
            scales = check(given and given.scales, tensor.scales, allowed.scales, scale_type, f"{label}'s scales")
            if not allowed.rule.symmetric:
                allowed_zeros, name = allowed.zero_points(scales), f"{label}'s zero points"
                zeros = check(given and given.zero_point, tensor.zero_point, allowed_zeros, "int32", name)
            allowed_values = allowed.values(scales, zeros)
        values = tensor.values if isinstance(tensor, gs.Quantized) else tensor
        results.append(check(output, values, allowed_values, case.outputs[index].dtype, label))
    for guarded, label in labels.items():
        guarded.assert_unchanged(before[guarded], f"{case.name}: {label}", except_elements=written.get(guarded, False))
    return results
