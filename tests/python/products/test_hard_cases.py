"""Kinds of fault that users have reported against other GEMM libraries, each with a small input and its right result.

Those about arguments, the kernel cache, processes and streams have files of their own.
"""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.backends import menu_of
from support.case import BF16, COLUMN_MAJOR, FP16, FP32, SHIFTED, SHIFTED_COLUMNS, Case, Data, Output, Tensor
from support.memory import Layout
from support.parameters import on_every_backend
from support.table.common import SMALL_TILE, SWIGLU, operands, side_by_side, stacked

import gemmsmith as gs

ADD = "return acc + c"


def empty_problems():
    bias = {"bias": Tensor("n")}
    for name, mnk in {"k": (5, 24, 0), "m": (0, 24, 16), "n": (5, 0, 16), "all": (0, 0, 0)}.items():
        case = Case(f"empty-{name}", "a size is 0", mnk, "return acc + bias", bias, call={})
        yield case
        yield case.variant("allocated", outputs=(Output(allocated=True),))
    yield Case("empty-batch", "the batch is empty", (5, 24, 16), **operands("2, 0, m, k"))
    yield Case("empty-k-plain", "an empty sum with no epilogue still writes zeros", (5, 24, 0))


def empty_reductions():
    source = "v = acc + 3\nreturn sum(v, axis=-1), amax(v, axis=-2), absmax(v), sum(v, axis=0, initial=start)"
    case = Case("empty", "an empty reduction still writes 0, -inf or its initial value", (5, 24, 16), source)
    case = replace(case, inputs={"start": Tensor("", FP32, values=7)}, outputs=(Output(FP32),) * 4)
    yield case.variant("reduced-m", mnk=(0, 24, 16))
    yield case.variant("reduced-n", mnk=(5, 0, 16))
    yield case.variant("reduced-all", mnk=(0, 0, 0), outputs=(Output(FP32, allocated=True),) * 4)
    yield case.variant("reduced-batch", **operands("0, m, k"), long_on_gpu=True)


def parts_of_a_weight():
    for name, b in {"n": side_by_side(), "k": stacked(8)}.items():
        yield Case(f"empty-m-concat-{name}", "there is nothing to join the parts for", (0, 24, 16), b=b)
    yield Case("empty-n-concat", "both parts are empty", (5, 0, 16), b=side_by_side())
    # Infinity times the zeros that pad the first part's last stage would be NaN.
    a = Tensor("m, k", values=np.where(np.arange(136) == 72, np.inf, 1))
    b = replace(stacked(72), second=Tensor("k - 72, n", layout=COLUMN_MAJOR, values=1))
    why = "the first part's last stage must not read the columns of a that belong to the second"
    yield Case("concat-k-infinity", why, (72, 136, 136), outputs=(Output(FP32),), a=a, b=b, config=SMALL_TILE)


def strides_and_offsets():
    plain = Case(
        "strides",
        "the result is bit-equal to the contiguous one",
        (64, 64, 64),
        "return acc + bias",
        {"bias": Tensor("n", FP16)},
        (Output(FP16),),
        Tensor("m, k", FP16),
        Tensor("k, n", FP16, COLUMN_MAJOR),
        call={},
    )
    yield plain.variant("65", a=Tensor("m, k", FP16, Layout(pitch=65)))
    yield plain.variant("shifted-a", a=Tensor("m, k", FP16, SHIFTED))
    yield plain.variant("shifted-b", b=Tensor("k, n", FP16, SHIFTED_COLUMNS))
    yield plain.variant("shifted-out", outputs=(Output(FP16, SHIFTED),))
    yield plain.variant("shifted-bias", inputs={"bias": Tensor("n", FP16, SHIFTED)})
    yield plain.variant("odd-sizes", why="the caller pads nothing", mnk=(1, 105, 107), data="normal")


def broadcast_inputs():
    addends = {"scalar": Tensor("", values=3), "row": Tensor("n"), "column": Tensor("m, 1"), "matrix": Tensor("m, n")}
    addends["transposed"] = Tensor("m, n", layout=COLUMN_MAJOR)
    why = "M equals N, so only the addend's shape says which way it runs"
    for name, addend in addends.items():
        yield Case(f"broadcast-{name}", why, (64, 64, 64), ADD, {"c": addend}, a=Tensor("m, k", values=0))


def gated_variant(split):
    gate_and_up = np.array([(10, 10), (1, -10), (-1, 0), (-10, 0)])
    return Case(
        f"swiglu-oai-{split}",
        "the gate is clamped only from above, and its far tail keeps its relative accuracy",
        (1, 8, 1),
        f"return swiglu_oai(*{split}(acc), limit=7)",
        outputs=(Output(FP32),),
        a=Tensor("m, k", values=1),
        b=Tensor("k, n", values=(gate_and_up if split == "pairs" else gate_and_up.T).ravel()),
    )


GATED_VARIANTS = [gated_variant("halves"), gated_variant("pairs")]
ONES = Case(
    "ones",
    "every config gives 72, alone, in poisoned memory",
    (257, 264, 72),
    a=Tensor("m, k", values=1),
    b=Tensor("k, n", layout=COLUMN_MAJOR, values=1),
)


GROUPS = (empty_problems, empty_reductions, parts_of_a_weight, strides_and_offsets, broadcast_inputs)


@on_every_backend([*(case for group in GROUPS for case in group()), *GATED_VARIANTS, ONES])
def test_hard_case(case, check):
    check(case)


@pytest.mark.parametrize("case", GATED_VARIANTS, ids=lambda case: case.name)
def test_the_gated_variants_are_held_to_their_known_values(case):
    (allowed,) = Data(case).expected()
    for bound in (allowed.low, allowed.high):
        assert bound[0] == pytest.approx([55.9996, -5.0748, -0.1542, -4.06e-7], rel=1e-3, abs=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "problem",
    [
        ONES,
        ONES.variant("portable", config="portable"),
        replace(ONES, name="large", mnk=(264, 2048, 1024), **operands()),
        Case("gated", "", (264, 2048, 256), SWIGLU.format(split="halves"), {"bias": Tensor("n")}, (Output(),) * 2),
        Case("portable", "", (264, 2048, 256), config="portable"),
        Case("fp32", "", (264, 2048, 72), **operands(dtype=FP32), outputs=(Output(FP32),), data="normal"),
    ],
    ids=lambda case: case.name,
)
def test_every_config_of_the_menu(problem, check):
    menu = menu_of(problem)
    assert 1 <= len(menu) <= 16
    check(*(problem.variant(config, why="the planner may return this config", config=config) for config in menu))


def test_an_output_alone_may_reach_past_32_bits(backend):
    out = backend.sparse_buffer(5 * 2**30).reshape(5, -1)[:, :64]
    out[...] = float("nan")
    ones = backend.from_numpy(np.ones((64, 64)), BF16)
    gs.matmul(ones[:5], ones.T, out=out, **backend.options())
    assert backend.to_numpy(out).astype(float).tolist() == [[64] * 64] * 5


@pytest.mark.parametrize("shift", [0, 1], ids=["aligned", "shifted"])
@pytest.mark.parametrize("shape", [(5, -1), (5, 1, -1)], ids=["rows", "batch"])
def test_offsets_past_32_bits(backend, shape, shift):
    """a, c and out are column slices of one buffer, whose rows are 2^30 elements apart."""
    buffer = backend.sparse_buffer(5 * 2**30).reshape(shape)
    a, c, out = (buffer[..., start + shift :][..., :64] for start in (0, 128, 256))
    scales = np.arange(1, 6).reshape(shape)
    a[...], c[...], out[...] = backend.from_numpy(scales, BF16), backend.from_numpy(4 * scales, BF16), float("nan")
    gs.fuse(ADD)(a, backend.from_numpy(np.ones((64, 64)), BF16), c, out=out, **backend.options())
    assert np.array_equal(backend.to_numpy(out).astype(float), np.broadcast_to(68 * scales, out.shape))


@pytest.mark.gpu
def test_a_weight_of_more_than_2_to_the_32_elements(backend):
    torch = backend.torch
    weights = backend.sparse_buffer(513 * 2048 * 4096).view(513, 2048, 4096)
    values = (torch.arange(513, device=backend.device) % 7 + 1).view(513, 1, 1)
    weights.copy_(values.to(weights.dtype))
    result = gs.matmul(backend.from_numpy(np.ones((1, 4096)), BF16), weights.mT)
    assert result[[255, 256, 512], 0, 0].tolist() == [16384, 20480, 8192]
    assert bool((result == 4096 * values).all())


@pytest.mark.gpu
def test_an_output_of_more_than_2_to_the_32_elements(backend):
    size = 66_000
    values = np.arange(size)[:, None] % 7 + 1
    a, weight = backend.from_numpy(values * np.ones(8), BF16), backend.from_numpy(np.ones((size, 8)), BF16)
    out = backend.sparse_buffer(size * size).view(size, size).fill_(float("nan"))
    gs.matmul(a, weight.T, out=out)
    for extreme in (out.amin(1, keepdim=True), out.amax(1, keepdim=True)):
        assert np.array_equal(backend.to_numpy(extreme).astype(float), 8 * values)


def test_an_output_with_a_stride_of_zero_is_refused(backend):
    ones = backend.from_numpy(np.ones((8, 8)), FP16)
    row = backend.from_numpy(np.zeros(8), FP16)
    out = row.expand(8, 8) if backend.name == "gpu" else np.lib.stride_tricks.as_strided(row, (8, 8), (0, 2))
    with pytest.raises(ValueError, match="'out'"):
        gs.matmul(ones, ones, out=out, **backend.options())
    assert not backend.to_numpy(row).any()


def test_a_cached_plan_takes_new_numbers_addresses_and_alignments(backend):
    """Calls that differ in nothing but these look alike to a cache of plans."""
    scaled = gs.fuse("return acc * scale + c")
    values = np.arange(4 * 4200).reshape(4, 4200) % 5 - 2.0
    buffers = backend.from_numpy(values, BF16)
    for scale, start in [(0.25, 0), (2.0, 8), (0.25, 1), (-1.0, 16)]:
        a, b, c, out = (buffers[i, start : start + 4096].reshape(64, 64) for i in range(4))
        scaled(a, b, scale, c, out=out, **backend.options())
        a, b, c, _ = (values[i, start : start + 4096].reshape(64, 64) for i in range(4))
        assert np.array_equal(backend.to_numpy(out), (a @ b * scale + c).astype(backend.to_numpy(out).dtype))


def test_nothing_links_to_pytorch():
    binaries = [path for path in Path(gs.__file__).parent.rglob("*.so*") if path.is_file()]
    assert binaries
    for path in binaries:
        assert not re.search(rb"libtorch|libc10|_ZNK?(2at|3c10|5torch)\d", path.read_bytes()), path
