"""GPUs other than Hopper: their kernels compile with no spill, and under emulation give the bits that Hopper's do."""

from dataclasses import replace

import numpy as np
import pytest
from support import backends
from support.architectures import emulating
from support.case import BF16, Case, Output, Tensor
from support.table import CASES

import gemmsmith as gs

# One architecture for each level of instructions.
LEVELS = ["sm_80", "sm_89", "sm_120"]
ARCHITECTURES = ["sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_103", "sm_110", "sm_120", "sm_121"]
# The first NVRTC that makes machine code for each, where that is not 12.0.
FIRST_NVRTC = {"sm_100": (12, 8), "sm_103": (12, 9), "sm_110": (13, 0), "sm_120": (12, 8), "sm_121": (12, 9)}

CONVERSIONS = "return cast(acc + x, 'float8_e4m3fn'), cast(acc + x, 'float8_e5m2'), y * 1.5, z * 1.5"
CONVERTING = Case(
    "conversions",
    "`map` converts both kinds of fp8 both ways",
    (64, 64, 0),
    CONVERSIONS,
    {"x": Tensor("m, n"), "y": Tensor("m, n", "float8_e4m3fn"), "z": Tensor("m, n", "float8_e5m2")},
    (Output("float8_e4m3fn"), Output("float8_e5m2"), Output(), Output()),
)
PLAIN = Case("plain", "the planner's choice for a large product", (1024, 1024, 64), config="portable")


def named(name, **changes):
    (case,) = [case for case in CASES if case.name == name]
    return replace(case, **changes)


# With the kernels that each must take. `route` and the sorts have no `explain`, and are compiled by the C++ tests.
FAMILIES = [
    (CONVERTING, {"map"}),
    (named("thin-halves-fp8-block"), {"thin"}),
    (named("thin-group-pairs-bf16-mxfp4"), {"thin"}),
    (named("thin-quantize-blocks"), {"thin", "quantize"}),
    (named("ragged-k-pingpong-192x128-c1x1-dynamic-loadgather", config="portable-loadgather"), {"portable"}),
    (named("ragged-rows-halves-gather", config="portable"), {"portable"}),
    (named("8bit-size-block-n-major", config="portable"), {"portable"}),
    (named("8bit-default-scaled-int8", config="portable"), {"portable"}),
    (named("mx-layer-pairs", config="portable"), {"portable"}),
    (named("split-ragged-rows", config="portable-split3"), {"portable"}),
]


def kernels_of(explanation):
    return {step.kernel.split("_")[1] for step in explanation.steps}


def assert_compiles_cleanly(explanation):
    (found,) = [detail for subject, _, detail, _ in gs._native.diagnose() if subject == "NVRTC"]
    if tuple(map(int, found.split()[0].split("."))) < FIRST_NVRTC.get(explanation.arch, (12, 0)):
        pytest.skip(f"this NVRTC makes only PTX for {explanation.arch}")
    for step in explanation.steps:
        assert f"for '{explanation.arch}" in step.compiler_log
        assert "warning" not in step.compiler_log
    assert backends.compiler_complaints(explanation) == []


@pytest.mark.parametrize("arch", [x if x in LEVELS else pytest.param(x, marks=pytest.mark.long) for x in ARCHITECTURES])
@pytest.mark.parametrize(("case", "kernels"), FAMILIES, ids=[case.name for case, _ in FAMILIES])
def test_family_compiles_cleanly(nvrtc, case, kernels, arch):
    explanation = backends.explain_for(arch, case)
    assert kernels <= kernels_of(explanation)
    assert_compiles_cleanly(explanation)


@pytest.mark.parametrize("arch", ["sm_80", *(pytest.param(x, marks=pytest.mark.long) for x in ("sm_89", "sm_90"))])
@pytest.mark.parametrize(
    "name",
    [
        "thin-int4-zeros-beside-float16",
        "thin-nf4-beside-bfloat16",
        "thin-nvfp4-beside-bfloat16-plain",
        "thin-layer-int8-32-halves",
        "portable-int4-32-along-128x128-w2x4",
        "portable-nvfp4-across-beside-bfloat16",
        "portable-nf4-along-beside-bfloat16-plain",
    ],
)
def test_weights_in_groups_are_decoded_in_the_kernel(nvrtc, name, arch):
    explanation = backends.explain_for(arch, named(name))
    assert "map" not in kernels_of(explanation)
    assert_compiles_cleanly(explanation)


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("case", [PLAIN, CONVERTING], ids=lambda case: case.name)
def test_every_architecture_is_compiled_for(nvrtc, case, arch):
    explanation = backends.explain_for(arch, case)
    assert explanation.arch == arch
    assert_compiles_cleanly(explanation)


@pytest.mark.parametrize(("case", "kernel"), [(replace(PLAIN, config=None), "portable"), (CONVERTING, "map")])
def test_a_later_gpu_is_compiled_for_without_ptxas(nvrtc, case, kernel):
    explanation = backends.explain_for("sm_990", case)
    assert kernels_of(explanation) == {kernel}
    assert "registers" not in explanation.steps[0].compiler_log


@pytest.mark.parametrize("name", ["sm_75", "sm_", "ampere"])
def test_an_old_or_unknown_name_is_refused(name):
    with pytest.raises(ValueError, match=f"'{name}'.*from sm_80"):
        backends.explain_for(name, CONVERTING)
    with pytest.raises(ValueError, match=f"'{name}'.*from sm_80"):
        gs._native._emulate(name)


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_switch_of_emulation_drops_plans(backend):
    ones, config = backend.from_numpy(np.ones((320, 320)), BF16), "hopper-pingpong-64x32-c1x1"
    gs.matmul(ones, ones, config=config)
    with emulating("sm_86"), pytest.raises(ValueError, match=config):
        gs.matmul(ones, ones, config=config)


def assert_same_bits_under_emulation(torch, arch, call):
    expected = call()
    with emulating(arch):
        results = call()
    for result, wanted in zip(results, expected, strict=True):
        assert torch.equal(result.contiguous().view(torch.uint8), wanted.contiguous().view(torch.uint8))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("arch", ["sm_80", "sm_130"])
def test_fp8_conversions_give_the_bits_of_the_instructions(backend, arch):
    torch = backend.torch
    # Every tie has zeros in its low half, so these are all the ties and their neighbours, and every kind of NaN.
    words = np.arange(2**16, dtype=np.uint32)[:, None] << 16 | np.array([0, 1, 0x8000, 0xFFFF], np.uint32)
    x = torch.from_numpy(words.view(np.float32).reshape(512, 512)).cuda()
    codes = torch.arange(512 * 512).to(torch.uint8).reshape(512, 512).cuda()
    y, z = codes.view(torch.float8_e4m3fn), codes.view(torch.float8_e5m2)
    empty = backend.from_numpy(np.ones((512, 0)), BF16)
    fused = gs.fuse("return cast(x - acc, float8_e4m3fn), cast(x - acc, float8_e5m2), y - acc, z - acc")
    assert_same_bits_under_emulation(torch, arch, lambda: fused(empty, empty.T, x, y, z))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("arch", ["sm_80", "sm_130"])
@pytest.mark.parametrize("tokens", [4, 3000])
def test_kernels_without_epilogues_give_the_same_bits(backend, arch, tokens):
    logits = backend.from_numpy(np.random.default_rng(0).standard_normal((tokens, 128)), BF16)

    def call():
        routing, quantized = gs.route(logits, 4), gs.quantize(logits, "float8_e4m3fn", block=(1, 128))
        slots = gs.sort_by_expert(routing.ids, 128)
        return *routing, slots.offsets, slots.tokens, slots.rows, quantized.values, quantized.scales

    assert_same_bits_under_emulation(backend.torch, arch, call)
