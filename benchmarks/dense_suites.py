"""The suites of dense products."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from results import OURS, Row
from timing import ArgumentSet, Contender, rotation, time_on_gpu
from torch import Tensor
from torch.nn import functional
from verify import verify
from workloads import CUBLAS, GPU, Options, Workloads, compiled, configs, label, normal, row

import gemmsmith as gs

Shape = tuple[int, int, int]
DENSE_SHAPES = [  # M, N, K
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (8192, 6144, 4096),
    (8192, 4096, 14336),
    (2048, 2048, 2048),
    (1000, 5000, 3000),
    (512, 4096, 14336),
    (16384, 2048, 768),
]
MLP_SHAPES = [(8192, 14336, 4096), (16384, 3072, 768), (16384, 768, 2048)]  # tokens, inner, hidden


def dense(_: Options) -> Workloads:
    for shape in DENSE_SHAPES:
        yield label(shape), partial(_dense_row, shape, "KK", torch.bfloat16)
    square = DENSE_SHAPES[0]
    for majors in ("KN", "MK", "MN"):
        name = f"{label(square)}, {majors[0]}-major A, {majors[1]}-major B"
        yield name, partial(_dense_row, square, majors, torch.bfloat16)
    yield f"{label(square)}, fp16", partial(_dense_row, square, "KK", torch.float16)


def portable(_: Options) -> Workloads:
    for shape in DENSE_SHAPES:
        yield label(shape), partial(_dense_row, shape, "KK", torch.bfloat16, config="portable")


def _dense_row(shape: Shape, majors: str, dtype: torch.dtype, name: str, config: str | None = None) -> Row:
    m, n, k = shape

    def make() -> ArgumentSet:
        a = normal(m, k, dtype=dtype) if majors[0] == "K" else normal(k, m, dtype=dtype).T
        b = normal(n, k, dtype=dtype).T if majors[1] == "K" else normal(k, n, dtype=dtype)
        return a, b, torch.empty(m, n, dtype=dtype, device=GPU)

    contenders: dict[str, Contender] = {OURS: lambda a, b, out: gs.matmul(a, b, out=out, config=config), **CUBLAS}
    sets = rotation(make)
    a, b, out = sets[0]
    verify(contenders, sets[0], a.float() @ b.float(), out)
    return row(name, configs(gs.explain(a, b, out=out, config=config)), time_on_gpu(contenders, sets), 2 * m * n * k)


@gs.fuse
def _our_gelu(acc: Any, bias: Any) -> Any:
    z = acc + bias
    return z, gs.gelu_tanh(z)


@gs.fuse
def _our_swiglu(acc: Any) -> Any:
    return acc, gs.swiglu(*gs.halves(acc))


@gs.fuse
def _our_dswiglu(acc: Any, z: Any) -> Any:
    h, pullback = gs.vjp(gs.swiglu, *gs.halves(z))
    return gs.join_halves(*pullback(acc)), h


def _torch_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    z = functional.linear(x, weight, bias)
    return z, functional.gelu(z, approximate="tanh")


def _torch_swiglu(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    z = functional.linear(x, weight)
    gate, up = z.chunk(2, dim=-1)
    return z, functional.silu(gate) * up


def _torch_dswiglu(dy: Tensor, weight: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    dh = functional.linear(dy, weight).float()
    gate, up = z.float().chunk(2, dim=-1)
    opening = gate.sigmoid()
    silu = gate * opening
    dz = torch.cat([dh * up * (opening + silu * (1 - opening)), dh * silu], dim=-1)
    return dz.to(z.dtype), (silu * up).to(z.dtype)


# Each layer takes x, an (N, K) weight as `functional.linear` does, and then the inputs of its epilogue.
def _gelu_arguments(tokens: int, inner: int, hidden: int) -> ArgumentSet:
    return normal(tokens, hidden), normal(inner, hidden, scale=0.02), normal(inner)


def _swiglu_arguments(tokens: int, inner: int, hidden: int) -> ArgumentSet:
    return normal(tokens, hidden), normal(2 * inner, hidden, scale=0.02)


def _dswiglu_arguments(tokens: int, inner: int, hidden: int) -> ArgumentSet:
    return normal(tokens, hidden), normal(hidden, inner, scale=0.02).T, normal(tokens, 2 * inner)


def fused(options: Options) -> Workloads:
    layers = {
        "bias+GELU": (_our_gelu, _torch_gelu, _gelu_arguments),
        "SwiGLU": (_our_swiglu, _torch_swiglu, _swiglu_arguments),
        "dSwiGLU": (_our_dswiglu, _torch_dswiglu, _dswiglu_arguments),
    }
    for layer, (ours, theirs, make) in layers.items():
        for shape in MLP_SHAPES:
            yield f"{layer} {label(shape)}", partial(_fused_row, ours, theirs, partial(make, *shape), options)


def _fused_row(ours: Any, theirs: Contender, make: Callable[[], ArgumentSet], options: Options, name: str) -> Row:
    contenders: dict[str, Contender] = {
        OURS: lambda x, weight, *inputs: ours(x, weight.T, *inputs),
        **compiled(theirs, options),
    }
    sets = rotation(make)
    x, weight, *inputs = sets[0]
    verify(contenders, sets[0], theirs(*(tensor.float() for tensor in sets[0])))
    contenders["bare product"] = lambda x, weight, *_: x @ weight.T
    times = time_on_gpu(contenders, sets)
    return row(name, configs(ours.explain(x, weight.T, *inputs)), times, 2 * len(x) * weight.numel(), ("bare product",))
