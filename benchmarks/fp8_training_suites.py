"""Training in fp8: one linear layer, and one expert layer."""

from dataclasses import replace
from functools import partial

import expert_peers
import timing
import torch
from eight_bit_suites import DEEPSEEK
from expert_suites import MODELS, TOKENS, Model
from results import OUR_BF16, OURS, Row
from torch import Tensor
from verify import verify, wrong_rows, wrong_rows_in_fp8
from workloads import Options, Step, Workloads, label, normal, row, training_step

import gemmsmith as gs
from gemmsmith.torch import linear

SHAPE = (8192, 14336, 4096)
# Around the sizes at which the default turns to fp8.
SMALL_SHAPES = [(m, n, k) for m in (1024, 2048, 8192) for n, k in ((1024, 1024), (3072, 1024), (4096, 4096))]
# The model, its tokens and `fp8`. Without ":always", the first two would stay in bf16.
LAYERS = {
    "DeepSeek-V3": (DEEPSEEK, 4096, "block:always"),
    "gpt-oss-20b": (MODELS["gpt-oss-20b"], TOKENS, "block:always"),
    "DeepSeek-V3, four times the tokens": (DEEPSEEK, 4 * 4096, "block"),
    "gpt-oss-20b, twice the tokens": (MODELS["gpt-oss-20b"], 2 * TOKENS, "block"),
}


def _measured(
    name: str, config: str, steps: dict[str, Step], exact: Step, arguments: tuple[Tensor, ...], flops: int
) -> Row:
    """The first of the `steps` is in fp8."""
    expected = exact(*(x.float() if x.is_floating_point() else x for x in arguments))
    for key, step in steps.items():
        verify({key: step}, arguments, expected, count_wrong=wrong_rows_in_fp8 if key == OURS else wrong_rows)
    del expected
    measured = row(name, config, timing.time_on_gpu(steps, [arguments]), 3 * flops)
    return replace(measured, peak_bytes={key: timing.peak_bytes(step, arguments) for key, step in steps.items()})


def _linear_row(shape: tuple[int, int, int], recipe: str, name: str) -> Row:
    m, n, k = shape
    plain = training_step(torch.nn.functional.linear)
    steps = {OURS: training_step(partial(linear, fp8=recipe)), "cuBLAS": plain}
    arguments = normal(m, n), normal(m, k), normal(n, k, scale=0.02)
    return _measured(name, f"fp8={recipe}", steps, plain, arguments, 2 * m * n * k)


def fp8_linear(_: Options) -> Workloads:
    for recipe in ("row", "block"):
        yield f"{label(SHAPE)}, {recipe}", partial(_linear_row, SHAPE, recipe)


def fp8_linear_sizes(_: Options) -> Workloads:
    for recipe in ("tensor", "row", "block"):
        for shape in SMALL_SHAPES:
            yield f"{label(shape)}, {recipe}", partial(_linear_row, shape, f"{recipe}:always")


def _layer_row(model: Model, tokens: int, fp8: str, name: str) -> Row:
    steps = {OURS: training_step(partial(gs.moe, fp8=fp8)), OUR_BF16: training_step(gs.moe)}
    arguments = normal(tokens, model.hidden), *model.inputs(model.even_ids(tokens)), *model.weights()
    return _measured(name, f"fp8={fp8}", steps, training_step(expert_peers.loop_layer), arguments, model.flops(tokens))


def moe_train_fp8(_: Options) -> Workloads:
    yield from ((name, partial(_layer_row, *layer)) for name, layer in LAYERS.items())
