"""Runs a case on one back end, and checks its results and every byte around them."""

import contextlib
import ctypes
import functools
import importlib.util
import mmap
import re
import zlib
from unittest import mock

import numpy as np

import gemmsmith as gs
from gemmsmith._frameworks import Adapter
from support import architectures, reference
from support.architectures import HOPPER
from support.case import FP32, ROW_MAJOR, Data
from support.checker import assert_within
from support.four_bit import FOUR_BIT
from support.memory import POISON, Guarded, poisoned_allocations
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


class Gpu:
    """The GPU, called with PyTorch tensors."""

    name = "gpu"
    device = "cuda"

    def __init__(self):
        self.torch = importlib.import_module("torch")

    def options(self, case=None):
        options = gpu_options(case) if case else {}
        return options | ({"config": for_this_gpu(case.config)} if "config" in options else {})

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
    return None if cuda.is_available() and cuda.get_device_capability() >= (8, 0) else "needs a GPU from Ampere on"


@functools.cache
def architecture():
    """What the GPU tests plan for."""
    if emulated := architectures.emulated_by_environment():
        return emulated
    return HOPPER if missing_gpu() else "sm_{}{}".format(*importlib.import_module("torch").cuda.get_device_capability())


def for_this_gpu(config):
    return architectures.as_portable(config) if config.startswith("hopper-") and architecture() != HOPPER else config


@functools.cache
def has_onednn():
    square = np.ones((64, 64), np.float32)
    return "cpu-onednn" in gs.explain(square, square).menu


@functools.cache
def _fused(source, input_names):
    return gs.fuse(reference.python_function(source, input_names, {n: getattr(gs, n) for n in gs.__all__}))


def quantized(values, scales, *, block, zero_point, format, global_scale=None):
    """A gs.Quantized, whose groups may lie along either axis."""
    if format in FOUR_BIT:
        parts = {"zero_point": zero_point, "global_scale": global_scale}
        return gs.Quantized(values, scales, block=block, format=format, **parts)
    if not format:
        if len(values.shape) > 1 and values.shape[-2] == values.shape[-1]:  # Beside these a vector is refused.
            scales, zero_point = (x[None] if getattr(x, "ndim", 0) == 1 else x for x in (scales, zero_point))
        return gs.Quantized(values, scales, block=block, zero_point=zero_point)
    if block == BLOCKS[-1]:
        return gs.Quantized(values, scales, format=format)
    return gs.Quantized(values.swapaxes(-1, -2), scales.swapaxes(-1, -2), format=format).mT


def sparse(operand, axis):
    """The compressed form of an operand that is 2:4 along `axis`."""
    if axis == -2:
        return gs.sparse24(operand)
    return gs.sparse24(operand.mT if isinstance(operand, gs.Quantized) else operand.swapaxes(-1, -2)).mT


def _call(data, outputs, tensor_of, options, *, explain=False):
    case, tensor_of = data.case, data.with_scales(tensor_of, quantized)

    def operand(guarded):
        if guarded in data.packed:
            # A backward pass meets the transpose of a packed weight.
            weight = tensor_of(guarded)
            return gs.pack(weight.mT).mT if weight.block[0] == 1 else gs.pack(weight)
        axis = data.sparse_axes.get(guarded)
        return sparse(tensor_of(guarded), axis) if axis else tensor_of(guarded)

    a, b = operand(data.a), data.b(operand, gs.concat)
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


def explain_for(name, case, expected=None):
    """Plan and compile a case as that architecture would run it. This needs no GPU, and fills the kernel cache."""
    data = Data(case)
    outputs = data.outputs(expected or data.expected())
    return _call(data, outputs, Guarded.view, {**gpu_options(case), "arch": name}, explain=True)


explain_for_hopper = functools.partial(explain_for, HOPPER)


def menu_of(case):
    return explain_for(architecture(), case).menu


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


class Trial:
    """A case's tensors on one back end, where it can run any number of times."""

    def __init__(self, backend, case, expected):
        self.backend, self.case, self.expected = backend, case, expected
        self.data = data = Data(case)
        self.outputs = data.outputs(expected)
        labels = {data.a: "a", **dict(zip(data.weights, ("b", "the second part of b"), strict=False))}
        labels |= {x: name for name, x in (data.inputs | data.indices).items() if isinstance(x, Guarded)}
        labels |= {output: f"output {index}" for index, output in enumerate(self.outputs) if output}
        self._targets = set(filter(None, self.outputs))
        for guarded, scaling in data.scalings.items():
            parts = {scaling.scales: "scales", scaling.zero_point: "zero points", scaling.global_scale: "global scale"}
            parts = {x: f"the {name} of {labels[guarded]}" for x, name in parts.items() if isinstance(x, Guarded)}
            labels |= parts
            self._targets.update(parts if guarded in self._targets else ())
        self._labels = labels
        self._before = {guarded: guarded.bytes.copy() for guarded in labels}
        self._uploads = {guarded: backend.upload(guarded) for guarded in labels}
        self._has_run = False
        self.kernels = set()

    def run(self, options):
        """Compare the results with the expected ones, and return them as NumPy arrays that the next run overwrites."""
        __tracebackhide__ = True
        if self._has_run:
            for guarded in self._targets:
                guarded.bytes[...] = self._before[guarded]
                self._uploads[guarded] = self.backend.upload(guarded)
        self._has_run = True

        with poisoned_allocations(), _guarded_workspace(self.backend):
            returned = _call(self.data, self.outputs, self._tensor_of, options)

        self._download(self._targets)
        results, written = self._check_outputs(returned if isinstance(returned, tuple) else [returned])
        self._assert_unchanged(self._targets, written)
        return results

    def run_as(self, name):
        """Run on a GPU that is, or emulates, that architecture."""
        __tracebackhide__ = True
        options = gpu_options(self.case)

        def explain(config):
            return _call(self.data, self.outputs, self._tensor_of, options | {"config": config}, explain=True)

        config, explanation = architectures.first_accepted(self.case, name, explain)
        print(f"steps as {name}:", *(step.config for step in explanation.steps))
        assert explanation.arch == name
        self.kernels |= {zlib.crc32(step.source.encode()) for step in explanation.steps}
        return self.run(options | {"config": config})

    def assert_inputs_unchanged(self):
        __tracebackhide__ = True
        inputs = [guarded for guarded in self._labels if guarded not in self._targets]
        self._download(inputs)
        self._assert_unchanged(inputs, {})

    def assert_nothing_changed(self):
        __tracebackhide__ = True
        self._download(self._labels)
        self._assert_unchanged(self._labels, {})

    def _tensor_of(self, guarded):
        return self._uploads[guarded][0]

    def _download(self, tensors):
        for guarded in tensors:
            self._uploads[guarded][1]()

    def _assert_unchanged(self, tensors, written):
        __tracebackhide__ = True
        for guarded in tensors:
            label = f"{self.case.name}: {self._labels[guarded]}"
            guarded.assert_unchanged(self._before[guarded], label, except_elements=written.get(guarded, False))

    def _check_outputs(self, tensors):
        """Return the results, and a mask of the elements that each given tensor was to receive."""
        __tracebackhide__ = True
        case, results, written = self.case, [], {}

        def check(guarded, tensor, allowed, dtype, label):
            __tracebackhide__ = True
            result = guarded.view() if guarded else self.backend.to_numpy(tensor)
            if result.dtype.name == "float8_e8m0fnu":
                result = result.view(BYTE)
            assert result.dtype.name == dtype
            assert_within(result, anything_where(allowed.unused, allowed) if guarded else allowed, label)
            written[guarded] = ~allowed.unused
            return result

        for index, (output, tensor, allowed) in enumerate(zip(self.outputs, tensors, self.expected, strict=True)):
            label, allowed_values = f"{case.name} on {self.backend.name}: output {index}", allowed
            if isinstance(allowed, QuantizedOutput):
                given, zeros = self.data.scalings.get(output), None
                assert tensor.block == allowed.rule.block
                scale_type = BYTE if allowed.rule.format else FP32
                scales = check(given and given.scales, tensor.scales, allowed.scales, scale_type, f"{label}'s scales")
                if not allowed.rule.symmetric:
                    allowed_zeros, name = allowed.zero_points(scales), f"{label}'s zero points"
                    zeros = check(given and given.zero_point, tensor.zero_point, allowed_zeros, "int32", name)
                allowed_values = allowed.values(scales, zeros)
            values = tensor.values if isinstance(tensor, gs.Quantized) else tensor
            results.append(check(output, values, allowed_values, case.outputs[index].dtype, label))
        return results, written


def run_and_check(backend, case, expected):
    """Run `case`, compare it with `expected`, and return its results as NumPy arrays."""
    __tracebackhide__ = True
    trial = Trial(backend, case, expected)
    is_hopper_or_cpu = isinstance(backend, Cpu) or architecture() == HOPPER
    results = trial.run(backend.options(case)) if is_hopper_or_cpu else trial.run_as(architecture())
    trial.assert_inputs_unchanged()
    return results


def run_and_check_as(backend, case, names):
    """Take `case` through each of these architectures by emulation. A wrong result in one does not stop the others."""
    __tracebackhide__ = True
    trial, failures = Trial(backend, case, Data(case).expected()), {}
    for name in names:
        with architectures.emulating(name):
            try:
                trial.run_as(name)
            except (AssertionError, ValueError, TypeError) as failure:
                failures[name] = failure
    if failures:
        passed = [name for name in names if name not in failures]
        print(f"It fails as {', '.join(failures)}, and passes as {', '.join(passed) or 'none'}.")
        raise next(iter(failures.values()))
    trial.assert_inputs_unchanged()
