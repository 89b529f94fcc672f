"""Cases that put each kind of epilogue on ragged and gathered products."""

import itertools
from dataclasses import replace

from support.case import (
    COLUMN_MAJOR,
    FP16,
    FP32,
    PADDED,
    PADDED_COLUMNS,
    SHIFTED,
    SPREAD,
    Case,
    Output,
    Tensor,
)
from support.table.common import (
    LINEAR,
    RAGGED_TILES,
    SEED,
    SMALL_TILE,
    SWIGLU,
    SWIGLU_BACKWARD,
    linear_inputs,
    ragged_k,
    ragged_rows,
    side_by_side,
    stacked,
)
from support.table.ragged import AXES, EDGES, FEW, LOADER

TWO = (Output(),) * 2
GROUP_BIAS = {"bias": Tensor("e, n", per_group=True)}


def _on_each_tile(case):
    """`case` in every tile, with and without a loop in its epilogue."""
    for (index, tile), loop in itertools.product(enumerate(RAGGED_TILES), ("rolled", "unrolled")):
        name = f"{tile}-{('c1x2', 'c2x1')[index % 2]}-{loop}-{('dynamic', 'static')[(index + len(loop) // 2) % 2]}"
        yield case.variant(name, config=f"hopper-{name}", long_on_gpu=True, runs_on_cpu=False)


def matrices_and_vectors():
    for axis, make in AXES.items():
        is_rows, given = axis == "rows", make(FEW, unused=9)

        def case(name, why, epilogue, inputs, outputs=TWO, *, axis=axis, given=given, **fields):
            return Case(
                f"ragged-{axis}-{name}",
                why,
                epilogue=epilogue,
                inputs=inputs,
                outputs=outputs,
                max_sms=2,
                **given | fields,
            )

        linear = case("linear", "scalars, both vectors, a matrix and two outputs", LINEAR, linear_inputs())
        yield linear
        yield from _on_each_tile(linear)
        yield linear.variant("allocated", why="only one output is given", outputs=(Output(), Output(allocated=True)))
        yield linear.variant(
            "odd", why="the same on the direct path", **make(FEW, 77, 45, unused=9), long_on_gpu=not is_rows
        )
        mixed = (Output(FP32, COLUMN_MAJOR), Output(FP16))
        yield linear.variant("mixed", why="outputs of both majors and sizes", outputs=mixed, long_on_gpu=True)
        gathered = make(FEW, unused=9, gather="int32")
        yield linear.variant(
            "gather", why="inputs follow the output's row", **gathered, config=LOADER, long_on_gpu=not is_rows
        )
        transposed = linear.variant(
            "transposed",
            why="column-major matrices, whose groups of rows start off 16-byte boundaries",
            inputs=linear_inputs(PADDED_COLUMNS),
            outputs=(Output(layout=PADDED_COLUMNS), Output(FP32, PADDED_COLUMNS)),
        )
        yield transposed

        grouped = {"scale": Tensor("e", FP32, SPREAD), "bias": Tensor("e, n"), "shift": Tensor("e, 1, 1", "int32")}
        if not is_rows:
            grouped |= {"shift": Tensor("e, m, 1"), "c": Tensor("e, m, n")}
        grouped = {name: replace(tensor, per_group=True) for name, tensor in grouped.items()}
        source = f"return acc * {' + '.join(grouped)} + row() - 2 * column()"
        per_group = case(
            "per-group", "inputs change with the group, and row() does not", source, grouped, (Output(FP32),)
        )
        yield per_group
        yield from _on_each_tile(per_group)
        yield per_group.variant("edges", **make(EDGES, unused=70), config=SMALL_TILE, runs_on_cpu=False)
        yield per_group.variant("one-group", why="the group axis has size 1", **make((200,)), long_on_gpu=True)
        yield per_group.variant("text", why="the same from text", call="text")
        nothing = make(FEW, k=0, unused=9) if is_rows else make((0, 0, 0))
        empty = per_group.variant("empty-sum", why="K is 0, and the epilogue still runs over the groups", **nothing)
        yield empty
        yield empty.variant("allocated", outputs=(Output(allocated=True),), long_on_gpu=not is_rows)

        shape = "m, n" if is_rows else "e, m, n"
        for name, layout in {"staged": PADDED, "transposed": PADDED_COLUMNS, "direct": SHIFTED}.items():
            why = "no element is computed twice, where one group's tile covers the next group"
            inputs, outputs = {"c": Tensor(shape, FP32, layout)}, (Output(FP32, into="c"),)
            in_place = case(f"in-place-{name}", why, "return acc + 2 * c", inputs, outputs, **make(EDGES, unused=70))
            yield replace(in_place, config=SMALL_TILE, long_on_gpu=name != "staged")
            if name == "staged":
                yield from _on_each_tile(in_place)

        for split in ("halves", "pairs"):
            source = SWIGLU.format(split=split)
            gated = case(split, "a gated activation", source, GROUP_BIAS, **make(FEW, n=272, unused=9))
            gated = replace(gated, long_on_gpu=not is_rows)
            yield gated
            yield gated.variant("allocated", outputs=(Output(allocated=True),) * 2)
            yield gated.variant("odd", why="the half is odd", **make(FEW, n=154, unused=9), long_on_gpu=True)
            yield gated.variant(
                "gather",
                **make(FEW, n=272, unused=9, gather="int32"),
                config="loadgather",
                long_on_gpu=not is_rows or split == "pairs",
            )
        discrete = (Output("int32"), Output("bool"))
        source = "return cast(acc * 16, 'int32') - row(), acc > 0"
        yield case("discrete", "int32 and bool outputs", source, {}, discrete, long_on_gpu=True)
    yield Case(
        "ragged-rows-zeros-of-every-type",
        "unused rows are zeros in outputs of each size",
        epilogue="return cast(acc, 'float32'), cast(acc, 'int32'), cast(acc > 0, 'bool'), join_halves(acc, acc)",
        outputs=tuple(Output(dtype, allocated=True) for dtype in (FP32, "int32", "bool", "bfloat16")),
        **ragged_rows(FEW, 77, unused=300),
    )


def reductions():
    def reduce(name, why, results, given, inputs=(), outputs=None, **fields):
        source, outputs = f"v = acc + 3\nreturn {', '.join(results)}", outputs or (Output(FP32),) * len(results)
        return Case(
            f"ragged-{name}", why, epilogue=source, inputs=dict(inputs), outputs=outputs, max_sms=4, **given | fields
        )

    many = (3, 0, 17, 1, 0) * 210
    for axis, make in AXES.items():
        is_rows, given = axis == "rows", make(EDGES, n=72, unused=70)
        results = ["sum(v, axis=0, per_group=True)", "amax(v - 99, per_group=True)"]
        results += [] if is_rows else ["absmax(v, axis=-1, keepdims=True, per_group=True)"]
        grouped = reduce(f"{axis}-reduce-per-group", "an empty group gives the identity", results, given)
        results = ["v", "sum(v, axis=-1)", "sum(v, axis=0)", "amax(v - 99)"]
        whole = reduce(f"{axis}-reduce", "only live rows count", results, given)
        for case in (grouped, replace(whole, long_on_gpu=not is_rows)):
            pinned = replace(case, config="hopper-pingpong-128x192-c1x2-dynamic")
            yield pinned
            yield pinned.variant(
                "allocated",
                outputs=(Output(FP32, allocated=True),) * len(case.outputs)
                if case is grouped
                else (Output(allocated=True), *[Output(FP32, allocated=True)] * 3),
            )
            yield pinned.variant("all-empty", **make((0, 0, 0), n=72, unused=70))
            yield pinned.variant("many", why="over 1000 groups", **make(many, n=8, **{"k" if is_rows else "m": 8}))
            yield pinned.variant(
                "giant",
                why="thousands of partials in one group",
                **make((1, 40000, 0, 5), n=8, **{"k" if is_rows else "m": 8}),
            )
            yield from _on_each_tile(case)
            rare = [
                case.variant("text", why="the same from text", call="text"),
                case.variant("odd", why="the direct path", **make(FEW, 77, 45, unused=9)),
                case.variant("one-group", why="the group axis has size 1", **make((200,), unused=9)),
                case.variant("gather", why="a row of zeros still counts", **make(FEW, unused=9, gather="int32")),
                case.variant("no-extent", why="there is no row or no k", **make((0, 0))),
            ]
            yield from (replace(other, long_on_gpu=True) for other in rare)
            if is_rows:
                yield case.variant("empty-sum", why="K is 0", **make(EDGES, 72, 0, unused=70))
        yield grouped.variant("nan", why="a NaN stays in its group", nan_groups=(2, 8, 11), config=pinned.config)
        yield reduce(
            f"{axis}-reduce-initial",
            "an initial value counts once in each group, and may be the output",
            ["sum(v, axis=-2, per_group=True, initial=total)", "absmax(v, keepdims=True, per_group=True, initial=4.5)"],
            make(FEW, unused=9),
            {"total": Tensor("e, n", FP32)},
            (Output(FP32, into="total"), Output(FP16, SPREAD)),
            long_on_gpu=True,
        )
        for split in ("halves", "pairs"):
            results = [f"sum({split}(v)[1], axis=0, per_group=True)", f"sum(join_{split}(v, 1 - v), 0, per_group=True)"]
            yield reduce(f"{axis}-reduce-{split}", "a narrow value", results[:1], given, long_on_gpu=True)
            yield reduce(f"{axis}-reduce-join-{split}", "a wide value", results[1:], given, long_on_gpu=True)
    yield reduce(
        "rows-reduce-running",
        "a sum for each row adds to its output, whose unused rows keep their values",
        ["sum(v, axis=-1, initial=total)", "amax(v, axis=-1, keepdims=True, initial=1)"],
        ragged_rows(FEW, unused=9),
        {"total": Tensor("m", FP32)},
        (Output(FP32, into="total"), Output(FP32, allocated=True)),
        long_on_gpu=True,
    )
    for split in ("halves", "pairs"):
        source = SWIGLU_BACKWARD.format(split=split).replace("return", "dz, h =")
        backward = Case(
            f"gather-ragged-rows-backward-{split}",
            "an expert layer's backward step, with the gradients of its routing weights and its bias",
            epilogue=f"{source}\nreturn dz * scale, h * scale, sum(h * acc, axis=-1), sum(dz, 0, per_group=True)",
            inputs={"z": Tensor("m, 2 * n"), "scale": Tensor("m, 1", FP32)},
            outputs=(*TWO, Output(FP32), Output(FP32)),
            max_sms=2,
            long_on_gpu=split == "pairs",
            **ragged_rows(FEW, unused=9, majors="kn", gather="int32"),
        )
        yield backward
        yield from _on_each_tile(backward)


def stochastic_rounding():
    """test_stochastic.py finds these by name, and checks that no bit depends on the groups."""
    source = f"return cast(acc + {21845 / 65536}, 'bfloat16', rounding='stochastic', seed={SEED})"
    why = "rows count on through the groups"
    yield Case("stochastic-ragged-rows", why, epilogue=source, **ragged_rows(FEW))
    yield Case("stochastic-ragged-k", why, epilogue=source, **ragged_k(FEW), long_on_gpu=True)
    yield Case("stochastic-gather", why, epilogue=source, **ragged_rows(FEW, gather="int64"), long_on_gpu=True)


def matmul_calls():
    def call(name, why, result, keywords, inputs, given):
        output = Output(FP32, into="c") if "c" in inputs else Output(allocated=True)
        fields = {"data": "normal", "call": keywords, "long_on_gpu": "c" not in inputs and name != "rows-swiglu"}
        return Case(
            f"ragged-matmul-{name}",
            why,
            epilogue=f"return {result}",
            inputs=inputs,
            outputs=(output,),
            **given | fields,
        )

    rows, bias, adding = ragged_rows(FEW, 144, unused=9), {"bias": Tensor("n")}, {"accumulate": True}
    yield call("rows-bias", "one bias for all", "acc + bias", {}, bias, rows)
    square = ragged_rows((2, 0, 1, 1), 8)
    yield call("rows-square", "a 2-D bias is per group, even if E equals M", "acc + bias", {}, GROUP_BIAS, square)
    gathered = ragged_rows(FEW, 144, unused=9, gather="int32")
    gated = "swiglu(*halves(acc + bias))"
    yield call("rows-swiglu", "an expert's first layer", gated, {"activation": "swiglu"}, GROUP_BIAS, gathered)
    yield call("rows-accumulate", "matmul adds into out", "c + acc", adding, {"c": Tensor("m, n", FP32)}, rows)
    depth, gradient = ragged_k(FEW, unused=9), {"c": Tensor("e, m, n", FP32)}
    yield call("k-accumulate", "an empty group keeps its old values", "c + acc", adding, gradient, depth)
    yield call("k-bias", "one bias for all", "acc + bias", {}, bias, depth)


def concats():
    for axis, make in AXES.items():
        batch, layouts = ("e, ", (PADDED_COLUMNS,) * 2) if axis == "rows" else ("", (PADDED,) * 2)
        given = make(FEW, n=272, unused=9) | {"b": side_by_side(layouts=layouts, batch=batch)}
        gated = Case(f"ragged-{axis}-concat-n", "gate and up are two weights", **given, max_sms=2)
        gated = replace(gated, epilogue=SWIGLU.format(split="halves"), inputs=GROUP_BIAS, outputs=TWO)
        yield replace(gated, long_on_gpu=axis == "k")
        unequal = side_by_side("77", "n - 77", layouts, batch)
        yield gated.variant("unequal", why="the split is not where the parts meet", b=unequal, long_on_gpu=True)
        for gather in (None, "int32"):
            given = make(FEW, unused=9, gather=gather, **{"k": 200} if axis == "rows" else {})
            given["b"] = stacked(72, (PADDED,) * 2, batch)
            name, why = f"ragged-{axis}-concat-k{'-gather' if gather else ''}", "the parts meet inside a stage"
            yield Case(name, why, **given, max_sms=2, long_on_gpu=axis == "k")
