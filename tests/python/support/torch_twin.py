"""gemmsmith's epilogue functions written in plain PyTorch, and a check of gradients against them in float64."""

import functools
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import gemmsmith as gs
from gemmsmith.torch._ops import operators

ON_EACH_DEVICE = pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.float32),
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float32, marks=[pytest.mark.gpu, pytest.mark.long]),
    ],
    ids=["cpu", "cpu-bfloat16", "cuda", "cuda-fp32"],
)
# Of the greatest expected value. In 16 bits a gradient has been through up to five roundings of 2^-9 each.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 2e-2}


def _reduction(reduce, combine):
    def function(v, axis=None, *, keepdims=False, initial=None):
        result = reduce(v, tuple(range(v.dim())) if axis is None else axis, keepdim=keepdims)
        return result if initial is None else combine(result, torch.as_tensor(initial, dtype=v.dtype))

    return function


def _swiglu_oai(gate, up, *, limit, alpha=1.702):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


_gelu_tanh = functools.partial(F.gelu, approximate="tanh")
TWIN = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("exp", "log", "tanh", "erf", "sigmoid", "sqrt", "rsqrt", "abs")},
    **{name: getattr(torch, name) for name in ("minimum", "maximum", "clamp", "where", "relu")},
    relu_sq=lambda x: F.relu(x) ** 2,
    gelu=F.gelu,
    gelu_tanh=_gelu_tanh,
    silu=F.silu,
    glu=lambda gate, up: torch.sigmoid(gate) * up,
    reglu=lambda gate, up: F.relu(gate) * up,
    geglu=lambda gate, up: _gelu_tanh(gate) * up,
    swiglu=lambda gate, up: F.silu(gate) * up,
    swiglu_oai=_swiglu_oai,
    halves=lambda v: v.chunk(2, -1),
    pairs=lambda v, n=2: tuple(v[..., i::n] for i in range(n)),
    join_halves=lambda a, b: torch.cat((a, b), -1),
    join_pairs=lambda a, b: torch.stack((a, b), -1).flatten(-2),
    heads=lambda v, size: v.unflatten(-1, (-1, size)),
    join_heads=lambda v: v.flatten(-2),
    sum=_reduction(torch.sum, torch.add),
    amax=_reduction(torch.amax, torch.maximum),
    logsumexp=lambda v, axis=-1, **options: _reduction(torch.logsumexp, torch.logaddexp)(v, axis, **options),
    absmax=_reduction(lambda v, axis, keepdim: v.abs().amax(axis, keepdim=keepdim), torch.maximum),
)


def leaves(*shapes, device="cpu", dtype=torch.float32, scale=0.5, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [(scale * torch.randn(shape, generator=generator)).to(device, dtype).requires_grad_() for shape in shapes]


def in_float64(value):
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return value
    return value.detach().to("cpu", torch.float64).requires_grad_(value.requires_grad)


def assert_close(actual, expected, tolerance, what="value"):
    assert actual.shape == expected.shape, what
    limit = tolerance * expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(in_float64(actual), expected, rtol=0, atol=limit, msg=lambda text: f"{what}: {text}")


def check_gradients(ours, theirs, *arguments, tolerance=None):
    """Compares outputs, and gradients under random cotangents, with those of `theirs` in float64."""
    tolerance = tolerance or TOLERANCE[arguments[0].dtype]
    twins = [in_float64(x) for x in arguments]
    outputs, expected = (x if isinstance(x, tuple) else (x,) for x in (ours(*arguments), theirs(*twins)))
    for i, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
        assert_close(actual, wanted, tolerance, f"output {i}")

    cotangents = leaves(*(x.shape for x in outputs), dtype=torch.bfloat16, seed=1)
    places = [i for i, x in enumerate(arguments) if isinstance(x, torch.Tensor) and x.requires_grad]

    def gradients(results, sources):
        pairs = [(y, dy.detach().to(y)) for y, dy in zip(results, cotangents, strict=True) if y.requires_grad]
        ys, dys = zip(*pairs, strict=True)
        return torch.autograd.grad(ys, [sources[i] for i in places], dys, materialize_grads=True)

    for i, actual, wanted in zip(places, gradients(outputs, arguments), gradients(expected, twins), strict=True):
        assert_close(actual, wanted, tolerance, f"gradient of argument {i}")


def check_epilogue(epilogue, *arguments, wrap=lambda function: function):
    """`epilogue` takes a namespace of functions, then `acc` and the inputs."""
    fused = gs.fuse(functools.partial(epilogue, gs))
    check_gradients(wrap(fused), lambda a, b, *inputs: epilogue(TWIN, a @ b, *inputs), *arguments)


def saved_by(function):
    """The result of `function()`, and the tensors that autograd saved meanwhile."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()) or saved[-1], lambda x: x):
        return function(), saved


class Work(TorchDispatchMode):
    """Lists what touches memory: "product", "map" for a product with K = 0, or the name of another job or operator."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "gemmsmith":
            lines = operators._work_of(*args).problems
            self.steps += ["map" if re.search(r" a=\w+\[[\d,]*\b0\]", x) else x.split()[0] for x in lines]
        elif not operator.is_view and "empty" not in operator.name():
            self.steps.append(operator.name())
        return operator(*args, **(kwargs or {}))


def check_operators(function, **options):
    """Puts each operator of ours that `function()` calls through PyTorch's own checks, and gives their names."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.extend([(operator, args)] * (operator.namespace == "gemmsmith"))
            return operator(*args, **(kwargs or {}))

    with Recorder():
        function()
    for operator, args in calls:
        args = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), args)
        assert set(torch.library.opcheck(operator, args, **options).values()) == {"SUCCESS"}
    return [operator.overloadpacket.__name__ for operator, _ in calls]
