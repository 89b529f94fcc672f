"""8-bit products: faults that users have reported against other libraries, conversions, plans and refusals."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.backends import explain_for_hopper, menu_of, quantized
from support.case import BF16, COLUMN_MAJOR, FP32, ROW_MAJOR, SHIFTED, SHIFTED_COLUMNS, Case, Data, Output, Tensor
from support.late_fill import assert_waits_for
from support.parameters import CPU_CONFIGS, on_every_backend
from support.ranges import E4M3, E5M2, FP8, INT8, largest, numpy_dtype
from support.table import CASES, eight_bit_outputs
from support.table.common import SWIGLU
from support.table.eight_bit import (
    BYTE_ROWS,
    IN_FP32,
    SHORT_NAMES,
    TILE,
    a_of,
    b_of,
    by_block,
    by_line,
    by_strip,
    case,
    integers,
    per_column,
    per_row,
    plain,
    ragged,
)

import gemmsmith as gs

ONES_A = Tensor("m, k", E4M3, values=1)
ONES_B = Tensor("k, n", E4M3, COLUMN_MAJOR, values=1)
LONGEST_INT8_SUM = 131071


def known_results():
    """Cases in which every element has one right value, and that value."""
    lines = {"a": per_row(ONES_A, values=1), "b": per_column(ONES_B, values=1)}
    blocks = {"a": ONES_A.in_blocks((1, 128), values=1), "b": ONES_B.in_blocks((128, 128), values=1)}
    for m, (name, operands) in itertools.product((1, 257, 8352), {"rows": lines, "blocks": blocks}.items()):
        why = "the last step of k and the last tile read nothing past the end"
        fields = {"mnk": (m, 16 if m > 257 else 256, 2880), "max_sms": None, "runs_on_cpu": m <= 257}
        yield case(f"past-the-end-{name}-{m}", why, **operands, **fields), 2880

    ones = {"a": ONES_A, "b": ONES_B}
    fields = {"epilogue": "return acc * alpha", "inputs": {"alpha": 0.25}}
    yield case("alpha", "a factor is not ignored", (64, 64, 64), **ones, **fields), 16
    scaled = {"a": ONES_A.scaled("", values=1.5), "b": ONES_B.scaled("1, 1", values=0.75)}
    yield case("scale-values", "no scale is rounded to a power of two", (128, 128, 128), **scaled), 144
    blocks = {"a": ONES_A.in_blocks((1, 128), values=1.5), "b": ONES_B.in_blocks((128, 128), values=0.75)}
    yield case("scale-values-blocks", "nor is a block's", (128, 128, 128), **blocks), 144

    terms = np.where(np.arange(8192) < 128, 8, 1 / 32)
    steep = {"a": replace(ONES_A, values=terms), "b": replace(ONES_B, values=terms[:, None]), "outputs": IN_FP32}
    for name, config in {"forced": TILE, "planned": None}.items():
        yield case(f"sums-{name}", "small terms survive a large sum", (8, 16, 8192), **steep, config=config), 8199.875

    for first, second in ((-128, -128), (-128, 127)):
        a, b = replace(a_of(INT8), values=first), replace(b_of(INT8), values=second)
        fields = {"a": a, "b": b, "outputs": (Output("int32"),), "mnk": (3, 8, LONGEST_INT8_SUM)}
        yield case(f"longest-{second}", "the sum just fits int32", **fields), first * second * LONGEST_INT8_SUM


KNOWN_RESULTS = dict(known_results())


@on_every_backend(KNOWN_RESULTS)
def test_known_result(case, outputs_of):
    (result,) = outputs_of(case)
    assert np.unique(result.astype(np.float64)).tolist() == [KNOWN_RESULTS[case]]


@pytest.mark.long
@pytest.mark.parametrize("backend", CPU_CONFIGS, indirect=True)
@pytest.mark.parametrize("case", [case for case in KNOWN_RESULTS if not case.runs_on_cpu], ids=lambda case: case.name)
def test_known_result_that_is_slow_on_the_cpu(case, outputs_of):
    test_known_result(case, outputs_of)


def odd_sizes():
    for m in (1, 3, 5):
        yield case(f"decode-{m}", "the caller pads nothing", (m, 2112, 7168), **by_block(), config=None, max_sms=None)


def shifted_tensors():
    why = "a view that starts one element into its buffer gives the same bits"
    for kind, scaling in {"line": by_line, "block": by_block}.items():
        given = scaling(a_of(layout=ROW_MAJOR), b_of(layout=COLUMN_MAJOR))
        for (name, x), layout in zip(given.items(), (SHIFTED, SHIFTED_COLUMNS), strict=True):
            moved = replace(x, scales=replace(x.scales, layout=SHIFTED_COLUMNS))
            yield case(f"shifted-{kind}-{name}-scales", why, (64, 256, 256), **given | {name: moved})
            yield case(f"shifted-{kind}-{name}", why, (64, 256, 256), **given | {name: replace(x, layout=layout)})


@on_every_backend([*itertools.islice(odd_sizes(), 1), *shifted_tensors()], itertools.islice(odd_sizes(), 1, None))
def test_hard_case(case, check):
    check(case)


def every_value(dtype):
    size = numpy_dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(numpy_dtype(dtype)).reshape(16**size, -1)


def assert_same_bits(result, right):
    """Any NaN may stand for another."""
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(right.astype(np.float32))
        assert np.array_equal(np.isnan(result.astype(np.float32)), is_nan)
    assert result[~is_nan].tobytes() == right[~is_nan].tobytes()


def conversion(name, values, dtypes, layout=BYTE_ROWS):
    fields = {"inputs": {"x": Tensor("m, n", values.dtype.name, layout, values)}, "rare": layout is not BYTE_ROWS}
    fields |= {
        "epilogue": "return " + ", ".join("x" * len(dtypes)),
        "outputs": tuple(Output(x, layout) for x in dtypes),
    }
    return case(f"convert-{name}{'-direct' * fields['rare']}", "every value of a type", (*values.shape, 8), **fields)


def conversions():
    with np.errstate(invalid="ignore"):
        bits = every_value(BF16).astype(np.float32).view(np.uint32)
    # Rounding twice would take these to the wrong side of a tie.
    beside = np.concatenate([bits - 1, bits + 1]).view(np.float32)
    for layout in (BYTE_ROWS, SHIFTED):
        yield conversion("bf16", every_value(BF16), (*FP8, INT8), layout)
        yield conversion("fp32", beside, (*FP8, INT8), layout)
        for dtype in FP8:
            yield conversion(SHORT_NAMES[dtype], every_value(dtype), (FP32, BF16, *FP8), layout)


@on_every_backend(conversions())
def test_conversions_match_ml_dtypes(case, outputs_of):
    with np.errstate(invalid="ignore"):
        values = case.inputs["x"].values.astype(np.float32)
        for result, output in zip(outputs_of(case), case.outputs, strict=True):
            if output.dtype == INT8:
                right = np.nan_to_num(np.clip(np.rint(values), -128, 127))
            else:
                limit = largest(output.dtype) if output.dtype in FP8 else np.inf
                right = np.clip(values, -limit, limit)
            assert_same_bits(result, right.astype(result.dtype))


def every_code_in_an_operand():
    for dtype, other in ((E4M3, E4M3), (E5M2, E4M3), (E4M3, BF16), (E5M2, BF16), (INT8, BF16)):
        b = replace(b_of(dtype), values=every_value(dtype).reshape(1, -1))
        fields = {"a": replace(a_of(other), values=1), "b": b, "outputs": IN_FP32, "rare": dtype == E5M2}
        yield case(f"codes-{SHORT_NAMES[dtype]}-{SHORT_NAMES[other]}", "subnormals and NaN too", (8, 256, 1), **fields)


@on_every_backend(every_code_in_an_operand())
def test_one_times_every_code_is_that_code(case, outputs_of):
    (result,) = outputs_of(case)
    np.testing.assert_array_equal(result, np.broadcast_to(case.b.values.astype(np.float32), result.shape))


def _menu_problems():
    sizes = (264, 2048, 1040)
    gated = {"epilogue": SWIGLU.format(split="halves"), "inputs": {"bias": Tensor("n")}, "outputs": (Output(),) * 2}
    quantized = {"epilogue": f"return {eight_bit_outputs.IN_BLOCKS.format('acc')}", "outputs": (Output(E4M3),)}
    problems = {
        "block": by_block(),
        "line": by_line(),
        "fast": by_line() | {"precision": "fast"},
        "int8": integers(),
        "strip": by_strip(),
        "gated": by_block() | gated,
        "quantized": by_block() | quantized,
        "ragged": ragged(by_block, n=1024, k=1040),
    }
    for name, fields in problems.items():
        problem = case(f"menu-{name}", "", **{"mnk": sizes, "config": None, "max_sms": None, **fields})
        yield pytest.param(problem, id=problem.name, marks=[pytest.mark.long] * (name != "block"))


@pytest.mark.gpu
@pytest.mark.parametrize("problem", list(_menu_problems()))
def test_every_config_of_the_menu(problem, check):
    menu = menu_of(problem)
    assert 1 <= len(menu) <= 16
    check(*(problem.variant(config, why="the planner may return this config", config=config) for config in menu))


def purposes(name):
    (found,) = [case for case in CASES if case.name == name]
    return [step.purpose for step in explain_for_hopper(found).steps]


def _fused_cases():
    for fused in eight_bit_outputs.fused_quantization():
        is_usual = fused.name == "8bit-fused-plain-halves-experts"
        yield pytest.param(fused, id=fused.name, marks=[pytest.mark.long] * (not is_usual))


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("fused", list(_fused_cases()))
def test_blocks_of_1_by_128_come_out_of_the_products_own_launch(fused):
    configs = [
        step.config for step in explain_for_hopper(fused).steps if step.config not in ("schedule", "check-offsets")
    ]
    assert configs[0].startswith("hopper-")
    assert configs[1:] == [] or "absmax" in fused.epilogue
    assert not any("quantiz" in config for config in configs[1:])


@pytest.mark.usefixtures("nvrtc")
def test_explain_says_that_an_8bit_operand_is_transposed():
    *copies, _ = purposes("8bit-size-block-n-major")
    assert len(copies) == 1
    assert "transpos" in copies[0].lower()
    assert len(purposes("8bit-default-scaled-int8")) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["8bit-scales-row-column", "8bit-block", "8bit-zero-both", "8bit-weights-block"])
def test_dependent_launch_waits_for_scales_and_zero_points(backend, name):
    (problem,) = [case for case in CASES if case.name == name]
    data = Data(problem)
    tensor_of = data.with_scales(lambda guarded: backend.upload(guarded)[0], quantized)
    options = {"out_dtype": problem.outputs[0].dtype, **backend.options(problem)}
    for side, part in itertools.product(range(2), ("scales", "zero_point")):
        operands = tensor_of(data.a), tensor_of(data.weights[0])
        if (late := getattr(operands[side], part, None)) is not None:
            call = partial(gs.matmul, *operands, **options)
            assert_waits_for(late, 0x4000 * (part == "scales"), call, f"the {part} of operand {side}")


def ones(*shape, dtype=E4M3):
    return np.ones(shape, numpy_dtype(dtype))


def in_blocks(shape, block, dtype=E4M3, zero_point=None):
    counts = [-(-size // length) for size, length in zip(shape, block, strict=True)]
    return gs.Quantized(ones(*shape, dtype=dtype), ones(*counts, dtype=FP32), block=block, zero_point=zero_point)


def refusals():
    """Each is a function that makes a, b and the options, and what the error must say."""
    a, b, offsets = ones(8, 256), ones(256, 8), np.array([0, 128, 256], np.int32)
    a8, b8, one = ones(8, 256, dtype=INT8), ones(256, 8, dtype=INT8), ones(dtype=FP32)
    deep = ones(1, LONGEST_INT8_SUM + 1, dtype=INT8)
    return {
        "scale-shape": (lambda: (gs.Quantized(a, ones(8, 2, dtype=FP32)), b, {}), r"\(8, 2\).*\(8, 1\)"),
        "block-count": (
            lambda: (gs.Quantized(a, ones(8, 3, dtype=FP32), block=(1, 128)), b, {}),
            r"\(8, 3\).*\(8, 2\)",
        ),
        "block-depth": (lambda: (in_blocks(a.shape, (1, 32)), b, {}), "'a'.*128"),
        "block-depth-192": (lambda: (a, in_blocks(b.shape, (192, 2)), {}), "'b'.*128"),
        "per-k": (lambda: (a, gs.Quantized(b, ones(256, 1, dtype=FP32)), {}), r"'b'.*\(1, 8\)"),
        "ragged-k-blocks": (lambda: (in_blocks(a.shape, (1, 128)), b, {"k_offsets": offsets}), "k_offsets"),
        "group-axis": (lambda: (gs.Quantized(a, ones(3, 1, 1, dtype=FP32)), b, {"k_offsets": offsets}), r"\(3, 1, 1\)"),
        "group-axis-dense": (lambda: (gs.Quantized(a, ones(3, 1, 1, dtype=FP32)), b, {}), r"\(3, 1, 1\)"),
        "integer-scales": (lambda: (gs.Quantized(a, ones(dtype="int32")), b, {}), "scales.*int32"),
        "wide-values": (lambda: (gs.Quantized(ones(8, 256, dtype=BF16), one), b, {}), "bfloat16"),
        "zero-fp8": (lambda: (gs.Quantized(a, one, zero_point=1), b, {}), "zero_point"),
        "zero-real": (lambda: (gs.Quantized(a8, one, zero_point=one), b8, {}), "zero_point"),
        "zero-along-k": (lambda: (gs.Quantized(a8, one, zero_point=ones(1, 256, dtype="int32")), b8, {}), "zero.point"),
        "zero-blocks": (
            lambda: (gs.Quantized(a8, one, zero_point=1), in_blocks(b.shape, (128, 1), INT8), {}),
            "zero.point",
        ),
        "int8-too-deep": (lambda: (deep, deep.T, {}), "131072.*131071|131071.*131072"),
        "two-wide-types": (lambda: (ones(8, 256, dtype=BF16), ones(256, 8, dtype="float16"), {}), "float16"),
    }


@pytest.mark.parametrize("name", refusals(), ids="8bit-{}".format)
def test_a_bad_operand_is_refused_before_anything_is_written(name):
    make, message = refusals()[name]
    outs = []

    def call():
        a, b, options = make()
        outs.append(np.full((*[2] * len(options), a.shape[0], b.shape[1]), 7, np.float32))
        gs.matmul(a, b, out=outs[0], **options)

    with pytest.raises((TypeError, ValueError), match=message):
        call()
    assert all((out == 7).all() for out in outs)


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (lambda acc: gs.quantize(acc, E4M3) + 1, "quantize|Quantized"),
        (lambda acc: gs.quantize(acc, BF16), "format"),
        (lambda acc: gs.quantize(acc, E4M3, symmetric=False), "symmetric"),
        (lambda acc: gs.quantize(acc, E4M3, block=(0, 128)), "block"),
        (lambda acc: gs.quantize(acc, E4M3, scale=2.0, power_of_two=True), "power_of_two"),
        (lambda acc: gs.quantize(acc, INT8, scale=2.0, symmetric=False), "symmetric"),
    ],
    ids=[f"8bit-{name}" for name in ("not-an-output", "format", "symmetric", "block", "given-power", "given-zero")],
)
def test_a_bad_quantize_is_refused(epilogue, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gs.fuse(epilogue)(ones(8, 16), ones(16, 8))


def test_an_8bit_output_may_not_share_memory_with_an_operands_scales():
    memory = ones(8, 8, dtype=FP32)
    with pytest.raises(ValueError, match="'out'"):
        gs.matmul(gs.Quantized(ones(8, 16), memory[:, :1]), ones(16, 8), out=memory)
    assert (memory == 1).all()


@pytest.mark.parametrize("config", ["hopper-pingpong-128x192-c1x1", "hopper-coop-256x192-c1x1"], ids="8bit-{}".format)
def test_a_tile_with_no_room_for_promotion_is_refused(config):
    with pytest.raises(ValueError, match=config):
        explain_for_hopper(Case("promoted", "", (512, 512, 512), **plain(), config=config))
