"""Cases for the kernel of few rows."""

import itertools
from dataclasses import replace

from support.case import BF16, FP16, Case, Output, Tensor
from support.memory import Layout
from support.table import four_bit
from support.table.eight_bit import IN_FP32, a_of, integers, plain
from support.table.features import epilogue_kinds, experts, formats, gated, grouped_epilogue_kinds, side_by_side

THIN = "thin-16x32"
# With short last steps and tiles, and a K that is a whole number of 16 bytes in every format.
SIZES = (9, 136, 608)
HEIGHTS = (1, 7, 8, 9, 16, 17, 40)
GROUPS = (1, 0, 0, 17, 8, 3, 0, 40, 16, 0)
MANY_GROUPS = (0, 0, 1, 0, 2, 0, 0, 9, 0, 0, 0, 18, 0) * 21
USUAL_FORMATS = (
    *("bf16", "fp16", "fp8-line", "fp8-block", "fp8-strip", "int8", "bf16-fp8", "fp16-int8"),
    *("bf16-mxfp4", "fp16-mxfp4", "bf16-mxfp8", "fp16-mxfp8-e5m2"),
)


def case(name, why, mnk=SIZES, *, rare=False, warps=4, **fields):
    defaults = {"config": f"{THIN}-w{warps}", "outputs": IN_FP32, "long_on_gpu": rare, "runs_on_cpu": False}
    return Case(f"thin-{name}", why, mnk, **defaults | fields)


def formats_and_sizes():
    for name, operands in formats().items():
        base = case(name, "each format", **operands, rare=name not in USUAL_FORMATS)
        yield base.variant("normal", why="every bit of both types counts", data="normal", runs_on_cpu=True)
        yield base.variant("planned", config=None, mnk=(2, 264, 1024), long_on_gpu=name not in ("bf16", "bf16-mxfp4"))
        sizes = [(m, 72, 288) for m in HEIGHTS] + [(3, 1, 32), (5, 33, 96), (16, 31, 2880), (1, 264, 4128)]
        is_main = name in ("bf16", "fp8-block", "bf16-mxfp4")
        # With one row, a scale for each row is a scalar, and that is another kernel.
        base = replace(base, long_on_gpu=base.long_on_gpu or name in ("int8", "fp16-int8"))
        for mnk in sizes if is_main else (sizes[0], sizes[5], sizes[9]):
            yield base.variant("x".join(map(str, mnk)), why="rows, columns and k end inside a tile", mnk=mnk)
    for name, depths in {"bf16": (8, 24, 72), "fp8-block": (16, 144), "bf16-mxfp8": (16, 304)}.items():
        for k in depths:
            yield case(f"{name}-k{k}", "K ends with one 16-byte word", (7, 40, k), **formats()[name])
    yield case("integers", "int32 results", **integers(plain), outputs=(Output("int32"),), data="normal", rare=True)
    yield case("fast", "one run of sums", **formats()["fp8-line"], precision="fast", rare=True)
    shifted = formats()["int8"]
    shifted = {"a": shifted["a"].shifted_by("m, 1"), "b": shifted["b"].shifted_by("1, n")}
    yield case("zero-points", "corrections beside the product", **shifted, data="normal", rare=True)
    for name in ("fp8-block", "bf16-mxfp4"):
        a, b = formats()[name].values()
        b = replace(b, scales=replace(b.scales, layout=Layout(step=3, offset=1)))
        yield case(f"{name}-strided-scales", "scales in any order", a=a, b=b, rare=name == "fp8-block")


def weights_in_groups():
    # It does not apply float64 scales to weights.
    kinds = {name: b for name, b in four_bit.weights().items() if name != "int4-96"}
    activations = {BF16: a_of(BF16), FP16: a_of(FP16), "fp8-block": a_of().in_blocks((1, 128))}
    usual = {BF16: four_bit.USUAL, FP16: ("int4-zeros", "int4-32"), "fp8-block": ("nvfp4",)}
    for (name, b), (own, a) in itertools.product(kinds.items(), activations.items()):
        why = "scales go into the weights, or into the sums of a line or half a line"
        base = case(f"{name}-beside-{own}", why, a=a, b=b.packed(), rare=name not in usual[own])
        yield base
        yield base.variant("normal", why="every bit counts", mnk=(3, 33, 2880), data="normal")
        yield base.variant("plain", why="pairs are not neighbours", b=b, long_on_gpu=(name, own) != ("nvfp4", BF16))
    for name, split in itertools.product((*four_bit.USUAL, "int8-32"), ("halves", "pairs")):
        b = four_bit.weights("e, k, n")[name].packed()
        given = (
            experts("bf16", GROUPS, 272, 288, gather="int32") | {"b": b} | grouped_epilogue_kinds()[f"group-{split}"]
        )
        is_rare = (name, split) != ("int4-zeros", "halves")
        yield case(f"layer-{name}-{split}", "each expert and panel has its scales", **given, warps=2, rare=is_rare)


def warps_and_batches():
    for name, warps in itertools.product(("bf16", "fp8-block", "bf16-mxfp4", "int8"), (1, 2, 8)):
        is_rare = name != "bf16" and (name, warps) not in (("fp8-block", 8), ("bf16-mxfp4", 1))
        base = case(f"{name}-w{warps}", "the warps' shares of k", **formats()[name], warps=warps, rare=is_rare)
        yield base.variant("long", mnk=(17, 296, 2880), max_sms=2)
        yield base.variant("short", why="some warps have no k", mnk=(8, 40, 32))
    any_warps = case("any-warps", "the planner picks the warps", (4, 136, 4096), config=THIN)
    yield any_warps
    for count in (1, 3):
        yield case(f"sms-{count}", "a block takes many tiles", (40, 1096, 288), **formats()["bf16"], max_sms=count)
    yield case("wide", "more tiles than the GPU holds at once", (3, 140000, 32), **formats()["bf16"])
    batches = {"both": ("3, m, k", "3, k, n"), "crossed": ("2, 1, m, k", "3, k, n"), "a": ("5, m, k", "k, n")}
    for (name, shapes), format in itertools.product(batches.items(), ("bf16", "fp8-block", "bf16-mxfp4")):
        is_rare = format != "bf16" and (name, format) != ("both", "bf16-mxfp4")
        yield case(f"batch-{name}-{format}", "batch axes", (7, 72, 288), **formats(*shapes)[format], rare=is_rare)


def groups_and_gathers():
    for name in ("bf16", "fp8-block", "bf16-mxfp4", "fp8-line", "fp8-strip", "int8", "bf16-int8", "fp16-mxfp8"):
        why = "empty groups and unused rows are NaN, and groups of more than a tile's rows"
        base = case(f"ragged-{name}", why, **experts(name, GROUPS, 72, 288), rare=name not in ("bf16", "bf16-mxfp4"))
        yield replace(base, nan_groups=(4,))
        yield base.variant("many", why="more groups than a block has threads", **experts(name, MANY_GROUPS, 40, 32))
        yield base.variant("one-sm", max_sms=1)
        yield base.variant("nothing", why="every group is empty", **experts(name, (0, 0, 0), 72, 288))
        is_rare = name not in ("bf16", "fp8-block")
        gathered = experts(name, GROUPS, 72, 288, gather="int32")
        yield base.variant("gather", why="scales follow the source row", **gathered, long_on_gpu=is_rare)
        zeroed = {**experts(name, GROUPS, 72, 288, unused=70), "outputs": (Output(allocated=True),), "call": {}}
        if "fp16" not in name:
            yield base.variant("allocated", why="unused rows become zeros", **zeroed, long_on_gpu=name != "bf16")
    planned = experts("bf16", (1, 0, 0, 2, 0, 1, 0, 0), 264, 512, unused=0, gather="int64")
    yield case("ragged-planned", "the planner's config at decode", **planned, config=None)
    yield case("gather", "indices with no groups", **formats("90, k")["bf16"], gather=Tensor("m", "int64"))


def epilogues():
    usual = ("linear", "in-place", "halves", "pairs", "quads", "backward-halves", "reduce")
    usual += ("rounding", "quantize-blocks", "quantize-mx", "transposed")
    for name, fields in epilogue_kinds((19, 296, 288)).items():
        fields = {"outputs": (Output(),), **fields}
        base = case(name, "each kind of epilogue", **fields, rare=name not in usual)
        yield base
        yield base.variant("one-warp", config=f"{THIN}-w1", long_on_gpu=True)
        yield base.variant("ragged", **experts("bf16", (1, 0, 17, 0), 296, 288, unused=1), long_on_gpu=True)
    for name, fields in grouped_epilogue_kinds().items():
        for format in ("bf16", "bf16-mxfp4", "fp8-block"):
            given = experts(format, GROUPS, 272, 288, gather="int32" if name == "group-pairs" else None)
            is_usual = (name, format) in (("per-group", "bf16"), ("group-sums", "bf16"), ("group-pairs", "bf16-mxfp4"))
            yield case(f"{name}-{format}", "inputs and sums of each group", **given, **fields, rare=not is_usual)
    for format in ("bf16", "fp8-block", "bf16-mxfp4"):
        a, fields = formats()[format]["a"], {"mnk": (9, 400, 288), **gated("halves")}
        why = "the second half starts inside a tile and a block"
        yield case(f"halves-{format}", why, **formats()[format], **fields, rare=format != "fp8-block")
        yield case(f"concat-{format}", why, a=a, b=side_by_side(format), **fields, rare=format != "bf16")
        yield case(f"concat-{format}-unequal", "the parts meet in a tile", a=a, b=side_by_side(format, "40"), rare=True)
