"""GPU kernels through NVRTC, with no GPU: each family compiles, with no spill and no serialised wgmma.

`pytest --compile-only` does the same for every GPU case of every test file.
"""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.backends import compiler_complaints, explain_for_hopper
from support.case import BF16, Case, Output
from support.processes import run_scenario
from support.ranges import numpy_dtype
from support.table import CASES
from support.table.common import ragged_k, ragged_rows

import gemmsmith as gs

pytestmark = pytest.mark.usefixtures("nvrtc")

# One case for each way of reaching a tensor, with the planner's own config.
FAMILIES = [
    "float16-mn",
    "operands-copied-batch",
    "batch-three",
    "batch-inputs-direct",
    "inputs-int64",
    "inputs-16",
    "input-columns-float32",
    "linear-mixed",
    "linear-transposed",
    "out-discrete",
    "out-8",
    "in-place-staged-float32",
    "functions-powers",
    "functions-activations",
    "functions-integers",
    "halves-swiglu-kn",
    "pairs-swiglu",
    "halves-backward",
    "pairs-backward-odd",
    "quarters",
    "reduce-planned-allocated",
    "reduce-200x136x0",
    "reduce-transposed",
    "reduce-running",
    "reduce-join-pairs",
    "reduce-backward",
    "coop-128x256-c2x1-rolled-reduce",
    "stochastic-device",
    "stochastic-transposed",
    "concat-n-mixed",
    "concat-n-unequal",
    "coop-128x256-c2x1-concat-k",
    "dynamic-unragged",
    "ragged-rows-coop-128x256-c1x2-dynamic",
    "ragged-k-pingpong-128x192-c1x1-static",
    "ragged-k-pingpong-192x128-c1x1-dynamic-loadgather",
    "ragged-rows-halves-gather",
    "gather-ragged-rows-backward-halves",
    "8bit-size-block-n-major",
    "8bit-default-scaled-int8",
    "8bit-fused-plain-halves-experts",
    "thin-reduce",
    "thin-group-pairs-bf16-mxfp4",
    "thin-halves-fp8-block",
    "split-ragged-rows",
    "swapped-linear",
    "mx-layer-pairs",
    "narrow-reduce-256x128-c1x2",
    "narrow-pairs-32x64-c1x1-kcluster-g2-split3",
    "narrow-across-mxfp4",
    "narrow-gather-row-scales",
    "mx-fp16-mxfp4",
]

# The layers that speed is claimed for. Each config of their menus is compiled.
LAYERS = {
    "plain": ("return acc", 4096, []),
    "swiglu": ("gate, up = halves(acc); return acc, swiglu(gate, up)", 28672, []),
}
LONG_LAYERS = {
    "gelu": ("z = acc + bias; return z, gelu_tanh(z)", 14336, [(14336,)]),
    "gelu-erf": ("z = acc + bias; return z, gelu(z)", 3072, [(3072,)]),
    "residual": ("return acc + bias + residual", 768, [(768,), (8192, 768)]),
    "statistics": ("return acc, sum(acc * acc, axis=-1), sum(acc, axis=-2), absmax(acc)", 4096, []),
    "stochastic": ("return cast(acc, bfloat16, rounding=stochastic, seed=1)", 4096, []),
    "swiglu-backward": (
        "g, u = halves(z); s = sigmoid(g); return join_halves(acc * u * s * (1 + g * (1 - s)), acc * g * s), g * s * u",
        3072,
        [(8192, 6144)],
    ),
}


def untouched(*shape):
    """Planning reads no element, so these pages never come to exist."""
    return np.empty(shape, numpy_dtype(BF16))


def assert_compiles_cleanly(explanation):
    assert explanation.steps
    for step in explanation.steps:
        assert "registers" in step.compiler_log
        assert "spill" in step.compiler_log
    assert compiler_complaints(explanation) == []


@pytest.mark.parametrize("name", FAMILIES)
def test_family_compiles_cleanly(name):
    (case,) = [case for case in CASES if case.name == name]
    assert_compiles_cleanly(explain_for_hopper(case))


@pytest.mark.parametrize("name", [*LAYERS, *(pytest.param(name, marks=pytest.mark.long) for name in LONG_LAYERS)])
def test_every_config_of_the_menu_compiles_cleanly(name):
    source, n, input_shapes = (LAYERS | LONG_LAYERS)[name]
    arguments = [untouched(8192, 4096), untouched(n, 4096).T, *(untouched(*shape) for shape in input_shapes)]
    fused = gs.fuse(source)
    menu = fused.explain(*arguments, arch="sm_90").menu
    assert 1 <= len(menu) <= 16
    for config in menu:
        explanation = fused.explain(*arguments, arch="sm_90", config=config)
        assert re.sub(r"-w\d$", "", explanation.steps[0].config) == config
        assert (len(explanation.steps) > 1) == ("sum(" in source)
        assert explanation.workspace_bytes == 0 or "sum(" in source or re.search(r"(?<!kcluster)-split", config)
        assert_compiles_cleanly(explanation)


def test_kernels_without_timeouts_compile_cleanly():
    assert run_scenario("compile_layers", GEMMSMITH_CHECK=None) == []


def test_no_number_of_groups_is_compiled_in():
    config = "hopper-pingpong-64x128-c1x1-static"
    for make in (ragged_rows, ragged_k):
        cases = [Case("groups", "", **make(lengths), config=config) for lengths in ((64, 8), (8, 0) * 40)]
        assert len({explain_for_hopper(case).steps[-1].source for case in cases}) == 1


def test_no_size_is_compiled_in():
    case = Case("sizes", "", (200, 136, 72), config="hopper-pingpong-64x64-c1x1")
    others = [case, replace(case, mnk=(8, 1024, 4000), max_sms=7)]
    assert len({explain_for_hopper(other).steps[0].source for other in others}) == 1


def test_no_seed_or_initial_value_is_compiled_in():
    source = "return cast(acc, 'float16', rounding='stochastic', seed=x), sum(acc, initial=x)"
    outputs = (Output("float16"), Output("float32"))
    cases = [Case("numbers", "", (64, 64, 64), source, {"x": x}, outputs) for x in (1, 2**40)]
    assert len({tuple(step.source for step in explain_for_hopper(case).steps) for case in cases}) == 1


def test_a_pass_keeps_its_columns_in_registers():
    fused = gs.fuse("return where(column() == a, b, 0.0) + where(column() == c, d, 0.0) + acc")
    columns = [np.empty((4096, 1), dtype) for dtype in ("int32", "float32") * 2]
    (step,) = fused.explain(untouched(4096, 0), untouched(0, 128), *columns, arch="sm_90").steps
    assert " 0 bytes stack frame" in step.compiler_log


def test_only_a_fast_precision_uses_the_hardwares_tanh():
    precise = Case("silu", "", (64, 64, 64), "return silu(acc)", outputs=(Output("float32"),))
    cases = [precise, replace(precise, precision="fast"), replace(precise, outputs=(Output(BF16),))]
    assert ["coarse_tanh(" in explain_for_hopper(case).steps[0].source for case in cases] == [False, True, False]


@pytest.mark.parametrize(
    "config", ["hopper-coop-256x256-c1x1", "hopper-pingpong-128x256-c1x1", "hopper-coop-64x64-c1x1"]
)
def test_a_config_that_cannot_work_is_refused(config):
    with pytest.raises(ValueError, match=config):
        gs.explain(untouched(512, 512), untouched(512, 512), arch="sm_90", config=config)


@pytest.mark.parametrize(
    ("line", "is_complaint"),
    [
        ("0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", False),
        ("8 bytes stack frame, 40 bytes spill stores, 40 bytes spill loads", True),
        ("ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized", True),
    ],
)
def test_complaints_are_recognised(line, is_complaint):
    explanation = SimpleNamespace(steps=[SimpleNamespace(config="any", compiler_log=f"first line\n{line}\n")])
    assert bool(compiler_complaints(explanation)) == is_complaint


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_few_partial_results_are_folded_with_no_launch(arch):
    fused, weight = gs.fuse("return acc, sum(acc * acc, axis=-1), amax(acc)"), untouched(1024, 512).T
    assert [len(fused.explain(untouched(m, 512), weight, arch=arch).steps) for m in (1, 64)] == [1, 1]
    assert len(fused.explain(untouched(8192, 512), weight, arch=arch).steps) > 2


def test_every_config_that_a_gathered_product_lists_can_be_forced():
    a, b, gather = untouched(900, 512), untouched(4096, 512).T, np.zeros(700, np.int32)
    swapped = [name for name in gs.explain(a, b, gather=gather, arch="sm_90").menu if "c1x1-swapped" in name]
    for name in {*swapped, "hopper-pingpong-64x64-c1x1-swapped-elastic"}:
        assert name in gs.explain(a, b, gather=gather, arch="sm_90", config=name).steps[-1].config
