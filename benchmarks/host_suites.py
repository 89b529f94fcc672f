"""The host's time for eager calls, and for compiled code with no CUDA graphs."""

import copy
import functools
import os
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import timing
import torch
import torch.nn.functional as F
import workloads
from results import OURS, Row
from timing import Contender
from torch import Tensor, nn
from verify import verify, wrong_rows
from workloads import Options, Workloads, configs, normal, row

import gemmsmith as gs
from gemmsmith import _libraries
from gemmsmith.torch import MLP, Linear
from gemmsmith.torch._compiler import backend

ROWS, WIDTH = 16, 1024
BERT_LAYERS, BERT_WIDTH, BERT_BATCHES = 6, 768, (64, 1)
FROM_CPP = "from C++"


def _settle() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


@functools.cache
def _times_from_cpp() -> dict[str, float]:
    """By the name of the row. The program is part of `make build`'s stage."""
    program = Path(gs.__file__).parents[1] / "bin/host_time"
    variables = {**os.environ, "GEMMSMITH_LIBRARY_PATH": ":".join(_libraries.library_folders())}
    lines = subprocess.run([program], env=variables, capture_output=True, text=True, check=True).stdout.splitlines()
    return {name: float(time) for name, time in (line.split("\t") for line in lines)}


def _timed(name: str, contenders: dict[str, Contender], x: Tensor, calls: int) -> Row:
    """A burst is shorter than the driver's queue, so no call waits for the GPU."""
    times = timing.time_on_host(contenders, [(x,)], calls=calls, rounds=21, settle=_settle)
    return row(name, "", times | {FROM_CPP: _times_from_cpp()[name]}, context=(FROM_CPP,))


def host(_: Options) -> Workloads:
    def measure(name: str) -> Row:
        a, b, out = arguments = normal(64, 256), normal(256, 256), normal(64, 256)
        contenders: dict[str, Contender] = {
            OURS: lambda a, b, out: gs.matmul(a, b, out=out),
            "torch.mm": lambda a, b, out: torch.mm(a, b, out=out),
        }
        verify(contenders, arguments, a.float() @ b.float(), out)
        times = timing.time_on_host(contenders, [arguments], calls=500, rounds=15, settle=_settle)
        return row(name, configs(gs.explain(a, b, out=out)), times)

    yield "64×256×256 with out=", measure


class _PlainMlp(nn.Module):
    def __init__(self, ours: MLP) -> None:
        super().__init__()
        self.gate, self.up, self.down = (copy.deepcopy(layer) for layer in ours.children())

    def forward(self, x: Tensor) -> Any:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def _twins(kind: str) -> tuple[nn.Module, nn.Module]:
    where: Any = {"device": workloads.GPU, "dtype": torch.bfloat16}
    if kind == "MLP":
        block = MLP(WIDTH, WIDTH, **where)
        return block, _PlainMlp(block)
    ours, theirs = Linear(WIDTH, WIDTH, **where), nn.Linear(WIDTH, WIDTH, **where)
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def host_wide(_: Options) -> Workloads:
    weight, bias = normal(WIDTH, WIDTH, scale=WIDTH**-0.5).T, normal(WIDTH)
    narrow = gs.quantize(weight, "float8_e4m3fn", block=(-1, 1))
    widened = narrow.dequantize(torch.bfloat16)
    fused = gs.fuse(lambda acc, bias, residual: gs.gelu(acc + bias) + residual)
    pairs: dict[str, tuple[Contender, Contender]] = {
        "matmul": (lambda x: gs.matmul(x, weight), lambda x: torch.mm(x, weight)),
        "matmul on an fp8 weight": (lambda x: gs.matmul(x, narrow), lambda x: torch.mm(x, widened)),
        "fused bias, GELU and residual": (
            lambda x: fused(x, weight, bias, x),
            lambda x: F.gelu(torch.addmm(bias, x, weight)) + x,
        ),
        "Linear": _twins("Linear"),
        "MLP": _twins("MLP"),
    }

    @torch.no_grad()
    def measure(name: str) -> Row:
        x, (ours, theirs) = normal(ROWS, WIDTH), pairs[name]
        verify({OURS: ours}, (x,), theirs(x).float(), count_wrong=wrong_rows)
        return _timed(name, {OURS: ours, "PyTorch": theirs}, x, calls=100)

    yield from ((name, measure) for name in pairs)


def _autograd_row(kind: str, goes_backward: bool, name: str) -> Row:
    x, dy = normal(ROWS, WIDTH).requires_grad_(), normal(ROWS, WIDTH)

    def step(layer: nn.Module) -> Contender:
        leaves = [x, *layer.parameters()]
        return (lambda x: torch.autograd.grad(layer(x), leaves, dy)) if goes_backward else layer

    ours, theirs = map(step, _twins(kind))
    verify({OURS: ours}, (x,), theirs(x), count_wrong=wrong_rows)
    return _timed(name, {OURS: ours, "PyTorch": theirs}, x, calls=30 if goes_backward else 100)


def host_autograd(_: Options) -> Workloads:
    for kind in "Linear", "MLP":
        yield f"{kind}, forward", partial(_autograd_row, kind, False)
        yield f"{kind}, forward and backward", partial(_autograd_row, kind, True)


class _BertLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Any:
        heads = [layer(x).unflatten(-1, (-1, 64)).transpose(1, 2) for layer in (self.query, self.key, self.value)]
        x = self.norm1(x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)))
        return self.norm2(x + self.down(F.gelu(self.up(x))))


@torch.no_grad()
def _bert_row(batch: int, name: str) -> Row:
    model = nn.Sequential(*(_BertLayer(BERT_WIDTH) for _ in range(BERT_LAYERS))).to(workloads.GPU, torch.bfloat16)
    x = normal(batch, 128, BERT_WIDTH)
    torch.compiler.reset()
    compile_with = partial(torch.compile, model, dynamic=False, fullgraph=True)
    contenders: dict[str, Contender] = {OURS: compile_with(backend=backend), "Inductor": compile_with()}
    verify(contenders, (x,), copy.deepcopy(model).float()(x.float()), count_wrong=wrong_rows)
    return row(name, "", timing.time_eagerly(contenders, (x,), rounds=31, calls=10))


def backend_eager(_: Options) -> Workloads:
    for batch in BERT_BATCHES:
        yield f"{BERT_LAYERS} BERT-base layers, {batch}×128 tokens", partial(_bert_row, batch)
