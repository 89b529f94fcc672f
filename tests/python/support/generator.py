"""Draws random cases: graph, types, layouts, misalignments, sizes and config together. A seed names one for good."""

import random
from dataclasses import replace

from support.architectures import TILES, as_portable
from support.case import BF16, FP16, FP32, Case, Concat, Output, Tensor, offsets_of
from support.four_bit import INT4, NF4, NVFP4
from support.memory import Layout
from support.microscaling import MXFP4, MXFP8, MXFP8_E5M2, STORED_TYPES
from support.ranges import E4M3, E5M2, FP8, INT8

# Each step makes a real from the previous value x and any other value y. They stay away from poles and overflow,
# where the reference would have to allow anything.
STEPS = (
    "{x} + {y}",
    "{y} - {x}",
    "{x} * {y}",
    "0.5 * {x} + 2 * {y}",
    "{x} / (abs({y}) + 1)",
    "-{x} + 0",
    "minimum({x}, {y})",
    "maximum({x}, {y})",
    "clamp({x}, -1.5, 2) ** 2",
    "exp(minimum({x}, 2))",
    "log(abs({x}) + 1.5)",
    "sqrt(abs({x}) + 0.5)",
    "rsqrt({x} * {x} + 1)",
    "tanh({x})",
    "erf({x})",
    "sigmoid({x}) * {y}",
    "relu({x})",
    "relu_sq({x})",
    "gelu({x})",
    "gelu_tanh({x})",
    "silu({x})",
    "glu({x}, {y})",
    "reglu({x}, {y})",
    "geglu({y}, {x})",
    "swiglu({x}, {y})",
    "swiglu_oai({x}, {y}, limit=2)",
    "where({x} > 0.3, {x}, {y})",
    "where(({x} < 0.7) ^ (row() % 3 == 0), 1 - {x}, {x})",
    "cast({x}, 'bfloat16') * 1",
    "cast(clamp({x}, -100, 100), 'float16') + 1",
    "{x} + cast({y} * 3.1, 'int32') // 2",
)
USED_AGAIN = (
    "{x} * rsqrt(sum({x} * {x}, axis=-1, keepdims=True) + 1)",
    "{x} - logsumexp({x}, keepdims=True)",
    "{x} / (absmax({x}, axis=-2, keepdims=True) + 1)",
    "{x} - amax({x} - sum({x}, axis=-1, keepdims=True) / 64, axis=-1, keepdims=True)",
    "where(column() <= argmax({x}, keepdims=True), {x}, 0.5)",
)
SIZES = (1, 2, 7, 8, 16, 24, 63, 64, 65, 72, 127, 128, 129, 136, 200, 256, 264)
DEPTHS = (0, 1, 8, 15, 16, 40, 64, 65, 72, 128, 200, 392)
INPUT_TYPES = (BF16, BF16, FP16, FP32, FP32, "float64", "int32", "int64", "bool")
ODD_LAYOUTS = ({"offset": 1}, {"offset": 4}, {"step": 2}, {"pitch": 3}, {"batch_gap": 1})
FINE_LAYOUTS = ({}, {}, {"pitch": 8}, {"pitch": 8, "offset": 8}, {"pitch": 8, "batch_gap": 16}, {"batch_inside": True})
# Seeds from this one on also draw reductions, stochastic rounding and weights in two parts.
FIRST_TRAINING_SEED = 1000
# And from this one on, offsets and indices.
FIRST_RAGGED_SEED = 2000
# And from this one on, 8-bit tensors.
FIRST_8BIT_SEED = 3000
# And from this one on, the thin kernel, a split K and the MX formats.
FIRST_SERVING_SEED = 4000
# And from this one on, weights in groups, of 4 bits or 8.
FIRST_4BIT_SEED = 4500
# And from this one on, any of those together with float32, sparse operands, batch invariance and every kind of tile.
FIRST_MIXED_SEED = 5000
PAIRINGS = (
    *[(E4M3, E4M3), (INT8, INT8)] * 4,
    *[(E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2), (E4M3, INT8), (INT8, E5M2)],
    *[(BF16, E4M3), (BF16, INT8), (FP16, INT8), (FP16, E5M2), (E4M3, BF16), (INT8, FP16)],
)


def random_case(seed, variation=0):
    """The variations of a mixed case have other sizes and data, and mostly the same kernels."""
    if seed >= FIRST_MIXED_SEED:
        draw = _MixedFourBitDraw if seed % 7 == 3 else _MIXED_DRAWS[seed % len(_MIXED_DRAWS)]
        return draw(seed, variation).case()
    if seed >= FIRST_4BIT_SEED:
        return _FourBitDraw(seed).case()
    if seed >= FIRST_SERVING_SEED:
        return _ServingDraw(seed).case()
    if seed >= FIRST_8BIT_SEED:
        return _EightBitDraw(seed).case()
    if seed >= FIRST_RAGGED_SEED:
        return _RaggedDraw(seed).case()
    return (_Draw if seed < FIRST_TRAINING_SEED else _TrainingDraw)(seed).case()


class _Draw:
    depths = DEPTHS
    input_types = INPUT_TYPES

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.pick = self.random.choice
        self.batch = [self.pick((2, 3)) for _ in range(self.pick((0, 0, 0, 1, 1, 2)))]
        self.lines, self.inputs, self.results = [], {}, []
        # The matrix inputs that an output of each width could overwrite.
        self.matrices = {}

    def chance(self, probability):
        return self.random.random() < probability

    def case(self):
        multiple = self.graph()
        mnk = self.sizes(SIZES[:10] if len(self.batch) > 1 else SIZES, multiple)
        a, b = self.operands(self.pick((BF16, BF16, FP16)))
        values, outputs = zip(*(self.output(*result) for result in self.results), strict=True)
        return Case(
            f"seed-{self.seed}",
            "features in a combination that nobody thought of",
            mnk,
            "\n".join([*self.lines, f"return {', '.join(values)}"]),
            self.inputs,
            outputs,
            a,
            b,
            data=self.pick(("exact", "exact", "normal")),
            precision="fast" if self.chance(0.1) else "default",
            config=self.config() if self.chance(0.6) else None,
            config_is_optional=True,
            max_sms=self.pick((None, 4, 4, 5, 8)),
        )

    def sizes(self, choices, multiple):
        return self.pick(choices), self.pick(choices) * multiple, self.pick(self.depths)

    def operands(self, dtype):
        whole, partial = self.random.sample([self.batch, self.some_batch_axes()], 2)
        return [self.tensor([*axes, shape], dtype) for axes, shape in ((whole, "m, k"), (partial, "k, n"))]

    def graph(self):
        """Write the statements, and return what N must be a multiple of."""
        start = self.assign("acc + (column() % 4 - 1)") if self.chance(0.15) else "acc"
        value, split = self.chain([start], "n"), self.pick(("halves", "pairs"))
        form = self.pick(("plain", "plain", "plain", "narrow", "narrow", "rejoin", "quarter", "widen"))
        if form == "plain" or self.chance(0.5):
            self.results.append((value, "n"))
        if form == "plain":
            self.results += [(self.chain([value], "n", least=1), "n") for _ in range(self.pick((0, 1, 2)))]
            return 1
        if form == "widen":
            self.lines.append(f"p, q = {split}({self.tensor_input('2 * n', ('m, {}', '{}'))})")
            left, right = self.assign(f"{value} * p"), self.chain([self.assign(f"{value} + q")], "n")
            self.results.append((f"join_{split}({left}, {right})", "2 * n"))
            return 1
        if form == "quarter":
            self.lines.append(f"p, q, r, s = pairs({value}, 4)")
            self.results.append((self.chain(["p", "q", self.assign("p - q + r * s")], "n // 4"), "n // 4"))
            return 4
        self.lines.append(f"p, q = {split}({value})")
        narrow = self.chain(["p", "q", self.assign(self.pick(("swiglu(p, q)", "p - 2 * q")))], "n // 2")
        self.results.append((narrow, "n // 2") if form == "narrow" else (f"join_{split}(q, {narrow})", "n"))
        return 2

    def assign(self, expression):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def chain(self, values, width, least=0):
        for _ in range(self.random.randint(least, 3)):
            step = self.pick(STEPS[:4] if self.chance(0.3) else STEPS)
            other = self.input(width) if "{y}" in step and self.chance(0.8) else self.pick(values)
            values.append(self.assign(step.format(x=values[-1], y=other)))
        return values[-1]

    def input(self, width):
        if self.chance(0.85):
            return self.tensor_input(width, ("1, 1", "1, {}", "m, 1", "m, {}", "m, {}"))
        name = f"x{len(self.inputs)}"
        self.inputs[name] = self.pick((-1.5, 0.25, 3))
        return name

    def tensor_input(self, width, shapes):
        name, shape = f"x{len(self.inputs)}", self.pick(shapes)
        batch = self.some_batch_axes() if "," in shape else []
        self.inputs[name] = self.tensor([*batch, shape.format(width)], self.pick(self.input_types))
        if shape == "m, {}" and batch == self.batch and self.inputs[name].dtype in (BF16, FP16, FP32):
            self.matrices[width] = name
        return name

    def output(self, value, width):
        if width in self.matrices and self.chance(0.4):
            name = self.matrices.pop(width)
            return value, Output(self.inputs[name].dtype, into=name)
        if "join" not in value and self.chance(0.1):
            text, dtype = self.pick((("{} > 0.3", "bool"), ("cast({} * 3.1, 'int32')", "int32")))
            return text.format(value), Output(dtype, self.layout())
        return value, Output(self.pick((BF16, BF16, FP16, FP32, FP32)), self.layout())

    def some_batch_axes(self):
        return [self.pick((size, size, 1)) for size in self.batch][self.pick((0, 0, 1, 2)) :]

    def tensor(self, axes, dtype):
        return Tensor(", ".join(map(str, axes)), dtype, self.layout())

    def layout(self):
        return Layout(column_major=self.chance(0.35), **self.pick(ODD_LAYOUTS if self.chance(0.2) else FINE_LAYOUTS))

    def config(self):
        schedule, rows = self.pick((("coop", 128), ("coop", 256), ("pingpong", 64), ("pingpong", 128)))
        columns = self.pick((32, 48, 64, 64, 96, 128, 128, 160, 192, 256))
        return f"hopper-{schedule}-{rows}x{columns}-{self.pick(('c1x1', 'c2x1', 'c1x2', 'c2x2'))}"


class _TrainingDraw(_Draw):
    def case(self):
        case = super().case()
        if case.config and self.chance(0.5):
            case = replace(case, config=case.config + self.pick(("-rolled", "-unrolled")))
        return replace(case, b=self.in_two_parts(case.b, *case.mnk[1:])) if self.chance(0.4) else case

    def graph(self):
        multiple = super().graph()
        self.results += self.results[-1:] * self.pick((0, 1))
        return multiple

    def output(self, value, width):
        if self.chance(0.55):
            return self.reduction(value, width)
        if self.chance(0.5):
            return super().output(value, width)
        seed = self.random.getrandbits(31)
        seed = self.constant_or_input(seed, Tensor(self.pick(("", "1")), self.pick(("int32", "int64")), values=seed))
        dtype = self.pick((BF16, FP16))
        return f"cast({value}, '{dtype}', rounding='stochastic', seed={seed})", Output(dtype, self.layout())

    def reduction(self, value, width):
        sizes, keepdims = [*self.batch, "m", width], self.chance(0.3)
        rank = len(sizes)
        axes = self.pick(([rank - 1], [rank - 2], self.random.sample(range(rank), self.random.randint(1, rank))))
        kept = [1 if axis in axes else size for axis, size in enumerate(sizes) if keepdims or axis not in axes]
        axis = None if len(axes) == rank else tuple(axis - self.pick((0, rank)) for axis in axes)
        return self.reduced(f"{value}, axis={axis}, keepdims={keepdims}", kept)

    def reduced(self, arguments, kept):
        call = f"{self.pick(('sum', 'sum', 'amax', 'absmax'))}({arguments}"
        dtype = self.pick((FP32, FP32, FP32, BF16))
        if self.chance(0.5):
            return f"{call})", Output(dtype, self.layout())
        initial = self.constant_or_input(1.5, self.tensor(kept, dtype))
        in_place = isinstance(self.inputs.get(initial), Tensor) and self.chance(0.5)
        return f"{call}, initial={initial})", Output(dtype, into=initial) if in_place else Output(dtype, self.layout())

    def constant_or_input(self, number, tensor):
        if self.chance(0.25):
            return repr(number)
        name = f"x{len(self.inputs)}"
        self.inputs[name] = self.pick((number, tensor, tensor))
        return name

    def in_two_parts(self, b, n, k):
        batch = b.shape.removesuffix("k, n")
        if self.chance(0.5):
            cut = self.pick((k // 2, k // 16 * 8, self.random.randint(0, k)))
            axis, shapes = -2, (f"{cut}, n", f"k - {cut}, n")
        else:
            cut = self.pick((n // 2, n // 2, self.random.randint(0, n)))
            axis, shapes = -1, (f"k, {cut}", f"k, n - {cut}")
        layouts = b.layout, self.pick((b.layout, self.layout()))
        return Concat(*(Tensor(batch + s, b.dtype, layout) for s, layout in zip(shapes, layouts, strict=True)), axis)


class _RaggedDraw(_TrainingDraw):
    def __init__(self, seed):
        super().__init__(seed)
        self.axis = self.pick(("offsets", "offsets", "offsets", "k_offsets", "k_offsets", None))
        self.gathers = not self.axis or self.chance(0.4)
        self.groups = self.pick((1, 2, 3, 5, 9, 37) if self.axis == "offsets" else (1, 2, 3, 5))
        self.batch = {"offsets": [], "k_offsets": [self.groups], None: self.batch}[self.axis]

    def case(self):
        case = super().case()
        m, n, k = case.mnk
        m *= self.pick((1, 2, 4)) if self.axis == "offsets" else 1
        changes = {"name": f"ragged-{case.name}", "mnk": (m, n, k), "config": self.with_suffixes(case.config)}
        if self.axis:
            changes[self.axis] = offsets_of(self.lengths(m if self.axis == "offsets" else k), *self.index_form())
        if self.gathers:
            changes["gather"] = Tensor("k" if self.axis == "k_offsets" else "m", *self.index_form())
        return replace(case, **changes)

    def operands(self, dtype):
        a, b = super().operands(dtype)
        if self.axis:
            a, b = replace(a, shape="m, k"), replace(b, shape="e, k, n" if self.axis == "offsets" else "k, n")
        if self.gathers:
            a = replace(a, shape=a.shape.replace("k" if self.axis == "k_offsets" else "m", str(self.pick(SIZES))))
        return a, b

    def lengths(self, extent):
        live = self.pick((extent, extent, self.random.randint(0, extent)))
        cuts = [self.random.randint(0, live) for _ in range(self.groups - 1)]
        cuts = sorted(self.pick((cut, cut, cut // 64 * 64, cuts[0], live)) for cut in cuts)
        return [end - start for start, end in zip([0, *cuts], [*cuts, live], strict=True)]

    def index_form(self):
        return self.pick(("int32", "int32", "int64")), Layout(step=self.pick((1, 1, 3)), offset=self.pick((0, 1)))

    def with_suffixes(self, config):
        gather = self.pick((None, "loadgather", "copygather")) if self.gathers else None
        return "-".join(filter(None, (config, self.pick((None, "static", "dynamic")), gather))) or None

    def tensor_input(self, width, shapes):
        if not self.axis or self.chance(0.65):
            return super().tensor_input(width, shapes)
        # A value that is split must have columns of its own.
        forms = ["e, {}", "e, 1, {}", *["e", "e, 1"] * ("1, 1" in shapes), *["e, m, {}"] * (self.axis == "k_offsets")]
        name, shape = f"x{len(self.inputs)}", self.pick(forms).format(width)
        tensor = self.tensor([shape], self.pick(self.input_types))
        self.inputs[name] = replace(tensor, per_group=True)
        return name

    def reduction(self, value, width):
        if not self.axis or self.chance(0.4):
            return super().reduction(value, width)
        choices = [(0, [width]), (-2, [width]), (None, []), ((1, 0), []), *[(-1, ["m"])] * (self.axis == "k_offsets")]
        axis, kept = self.pick(choices)
        return self.reduced(f"{value}, axis={axis}, per_group=True", ["e", *kept])


class _EightBitDraw(_RaggedDraw):
    depths = (0, 1, 16, 40, 128, 129, 144, 256, 272, 400, 656)
    input_types = (*INPUT_TYPES, E4M3, E5M2, INT8)

    def __init__(self, seed):
        super().__init__(seed)
        if self.chance(0.5):
            self.axis, self.gathers, self.batch = None, False, self.pick(([], [], [], [2], [3, 2]))
        self.types = self.pick(PAIRINGS)

    def case(self):
        case = super().case()
        is_stacked = getattr(case.b, "axis", -1) == -2
        varies = not is_stacked and self.axis != "k_offsets" and self.chance(0.5)
        # The steps of the graph are meant for reals, so an int8 a always has scales.
        a = self.operand(case.a, 0, self.types[0] != INT8 and self.chance(0.15), varies)
        is_plain = is_stacked or self.chance(0.15)
        parts = [self.operand(x, 1, is_plain, varies) for x in case.weights]
        if any(x.zero_point for x in parts):
            parts = [x if x.zero_point else x.shifted_by("") for x in parts]
        b = Concat(*parts, case.b.axis) if len(parts) > 1 else parts[0]
        # The model of fp8 sums needs to know where each instruction starts, unless they are exact.
        data = "exact" if is_stacked or self.axis == "k_offsets" else case.data
        return replace(case, name=f"8bit-seed-{self.seed}", a=a, b=b, data=data)

    def operand(self, tensor, side, is_plain, varies):
        """`varies` allows scales that vary along k."""
        tensor = replace(tensor, dtype=self.types[side])
        if is_plain or tensor.dtype in (BF16, FP16):
            return tensor
        form = self.pick((FP32, FP32, FP32, BF16, FP16, "float64")), self.layout()
        if varies and self.chance(0.8):
            depths = (128, 128, 256, *(1, 32, 50) * (self.types[1 - side] in (BF16, FP16)))
            block = self.pick((1, 1, 128, 128, 3, 64, 200, -1)), self.pick(depths)
            return tensor.in_blocks(block[::-1] if side else block, *form)
        *batch, rows, columns = tensor.shape.split(", ")
        batch = ["e"] if self.axis and not batch and self.chance(0.3) else batch
        lines = ("", "1, 1", *[f"1, {columns}" if side else f"{rows}, 1"] * 3)
        shapes = [", ".join([*self.pick((batch, batch, [])), x]) if x else "" for x in self.random.sample(lines, 2)]
        tensor = tensor.scaled(shapes[0], *form)
        if tensor.dtype == INT8 and not varies and self.chance(0.4):
            return tensor.shifted_by(shapes[1], self.pick(("int32", "int32", "int64", INT8)), self.layout())
        return tensor

    def output(self, value, width):
        if self.chance(0.6):
            return super().output(value, width)
        dtype = self.pick((E4M3, E4M3, E5M2, INT8))
        block = self.pick(((1, 128),) * 5 + (None, (1, -1), (-1, 1), (128, 128), (5, 24)))
        forms = [
            value,
            f"quantize({value}, '{dtype}', scale=0.03)",
            *[f"quantize({value}, '{dtype}', block={block}, power_of_two={self.chance(0.3)})"] * 4,
            *[f"cast({value}, '{dtype}', rounding='stochastic', seed=7)"] * (dtype in FP8),
        ]
        form = self.pick(forms)
        return form, Output(dtype, self.layout(), allocated="scale=" in form, scales_layout=self.layout())

    def layout(self):
        layout = super().layout()
        return replace(layout, pitch=16, offset=2 * layout.offset) if layout.pitch == 8 else layout

    def config(self):
        if self.chance(0.25):
            return super().config()
        tile = self.pick((*(f"128x{width}" for width in (64, 96, 128, 160, 192, 256, 256)), "256x128"))
        return f"hopper-coop-{tile}-{self.pick(('c1x1', 'c2x1', 'c1x2'))}"


class _ServingDraw(_EightBitDraw):
    depths = (32, 64, 96, 160, 288, 416, 1056)

    def __init__(self, seed):
        super().__init__(seed)
        self.kernel = self.pick(("thin", "thin", "split", "split", "mx"))
        if self.axis == "k_offsets" and self.kernel != "split":
            self.axis, self.batch = "offsets", []
        self.format = None
        if self.kernel == "mx" or (self.axis != "k_offsets" and self.chance(0.3)):
            self.format = self.pick((MXFP4, *STORED_TYPES))
            self.types = self.pick((BF16, BF16, BF16, FP16, FP16, E4M3, INT8)), E4M3
        elif self.chance(0.5):
            self.types = (self.pick((BF16, BF16, FP16)),) * 2

    def case(self):
        case = super().case()
        if self.kernel == "thin":
            weights = [self.k_major(x, column_major=True) for x in case.weights]
            b = Concat(*weights, case.b.axis) if len(weights) > 1 else weights[0]
            case = replace(case, a=self.k_major(case.a, column_major=False), b=b)
        return replace(case, name=f"{self.kernel}-seed-{self.seed}")

    def k_major(self, tensor, column_major):
        return replace(tensor, layout=Layout(column_major, pitch=16, offset=self.pick((0, 16))))

    def operand(self, tensor, side, is_plain, varies):
        if not self.format:
            return super().operand(tensor, side, is_plain, varies)
        if side == 0 and self.types[0] == E4M3 and self.chance(0.5):
            return tensor.in_mx(MXFP8, -1, self.layout())
        if side == 0:
            return replace(super().operand(tensor, side, is_plain, varies=False), zero_point=None)
        # Parts of a weight, and an odd N, would end inside a byte or a block.
        is_along_n = self.format != MXFP4 and tensor.shape.endswith("k, n") and self.chance(0.3)
        return tensor.in_mx(self.format, -1 if is_along_n else -2, self.pick((None, self.layout())))

    def in_two_parts(self, b, n, k):
        parts = super().in_two_parts(b, n, k)
        return b if parts.axis == -2 and (self.format or self.kernel == "thin") else parts

    def output(self, value, width):
        if self.chance(0.85):
            return super().output(value, width)
        format = self.pick((MXFP8, MXFP8_E5M2))
        output = Output(STORED_TYPES[format], self.layout(), scales_layout=self.layout())
        return f"quantize({value}, '{format}')", output

    def with_suffixes(self, config):
        if self.kernel == "thin":
            return "thin-16x32" + self.pick(("", "-w1", "-w2", "-w4", "-w8"))
        if self.kernel == "mx":
            tiles = ("coop-256x128-c1x2", "coop-128x256-c1x1", "coop-128x128-c1x1", "pingpong-64x128-c1x1")
            return super().with_suffixes(f"hopper-{self.pick(tiles)}")
        split = f"split{self.pick((2, 2, 3, 4, 7, 40))}"
        return super().with_suffixes(
            f"{config.removesuffix('-rolled').removesuffix('-unrolled')}-{split}" if config else split
        )


class _FourBitDraw(_ServingDraw):
    depths = (2, 32, 48, 64, 96, 160, 288, 416, 1056)

    def __init__(self, seed):
        super().__init__(seed)
        if self.axis == "k_offsets":
            self.axis, self.batch = "offsets", []
        self.kernel = self.pick(("thin", "split", "narrow", "narrow", "planned"))
        self.format = self.pick((INT4, INT4, NVFP4, NF4, MXFP4, INT8))
        self.types = self.pick((BF16, BF16, BF16, FP16, FP16, E4M3)), INT8
        self.has_outer_part = self.chance(0.6)
        self.is_across = self.chance(0.25)

    def sizes(self, choices, multiple):
        m, n, k = super().sizes(choices, multiple)
        return m, -(-n // 4) * 4 if self.is_across else n, k

    def in_two_parts(self, b, n, k):
        return b if self.is_across else super().in_two_parts(b, n, k)

    def operand(self, tensor, side, is_plain, varies):
        if side == 0:
            return super().operand(tensor, side, is_plain, varies)
        axis, tensor = -1 if self.is_across else -2, replace(tensor, is_packed=self.chance(0.5))
        if self.format == MXFP4:
            return tensor.in_mx(MXFP4, axis, self.layout())
        form = self.pick((FP32, BF16, FP16)), self.layout()
        if self.format == NVFP4:
            *batch, rows, columns = tensor.shape.split(", ")
            lines = ", ".join([*batch, self.pick((f"{rows}, 1" if self.is_across else f"1, {columns}", "1, 1"))])
            tensor = tensor.in_groups(NVFP4, axis, layout=self.layout())
            return tensor.times(self.pick((lines, lines, "")), *form) if self.has_outer_part else tensor
        length = self.pick((32, 64, 128, 128, -1))
        if self.format == INT8:
            is_across = self.is_across and self.types[0] != E4M3
            tensor = replace(tensor, dtype=INT8).in_blocks((1, length) if is_across else (length, 1), *form)
        else:
            tensor = tensor.in_groups(self.format, axis, length, *form)
        has_zero_points = self.has_outer_part and (
            self.format == INT4 or (self.format == INT8 and self.types[0] != E4M3)
        )
        return tensor.with_zero_points(self.pick(("int32", INT8)), self.layout()) if has_zero_points else tensor

    def with_suffixes(self, config):
        if self.kernel != "narrow":
            return None if self.kernel == "planned" else super().with_suffixes(config)
        tile = self.pick(("16x128-c1x1", "64x64-c1x1", "128x128-c1x2", "32x128-c1x1-kcluster-split3"))
        return f"narrow-{tile}"


class _Mixed:
    """Changes what another draw gives with no regard for the rules, so the library refuses some of its cases."""

    def __init__(self, seed, variation):
        super().__init__(seed)
        self.variation, self.own = variation, random.Random(-seed)
        self.sparse_side = self.own.choice(("a", "b", "b", *[None] * 11))
        self.reducing = random.Random(f"reductions {seed}")

    def chain(self, values, width, least=0):
        value = super().chain(values, width, least)
        if width != "n" or self.reducing.random() < 0.85:
            return value
        return self.assign(self.reducing.choice(USED_AGAIN).format(x=value))

    def reduced(self, arguments, kept):
        call, output = super().reduced(arguments, kept)
        return (f"logsumexp{call[call.index('(') :]}" if self.reducing.random() < 0.25 else call), output

    def sizes(self, choices, multiple):
        m, n, k = super().sizes(choices, multiple)
        if self.variation:
            other = random.Random(f"{self.seed} {self.variation}")
            m, n, k = other.randint(1, choices[-1]), n + 16 * multiple * other.randrange(4), k + 32 * other.randrange(4)
        return m, n, -(-k // 4) * 4 if self.sparse_side else k

    def case(self):
        case, pick = super().case(), self.own.choice
        a, weights = case.a, list(case.weights)
        if a.dtype in (BF16, FP16) and self.own.random() < 0.15:
            a, weights = replace(a, dtype=FP32), [replace(x, dtype=FP32) if x.dtype == a.dtype else x for x in weights]
        if self.sparse_side == "a" and not a.format and not (case.k_offsets and case.gather):
            a = replace(a, is_sparse=True)
        elif self.sparse_side and getattr(case.b, "axis", -1) == -1 and not weights[0].format:
            weights = [replace(x, is_sparse=True, is_packed=False) for x in weights]
        config, kind = case.config or "", pick((*["portable"] * 2, "swapped", "elastic", "order", "split", *[None] * 5))
        if kind == "portable":
            config = as_portable(config, pick((None, *TILES)))
        elif kind == "swapped":
            config = (
                f"hopper-{pick(('coop-128x96', 'pingpong-64x48', 'coop-256x144'))}-{pick(('c1x1', 'c1x2'))}-swapped"
            )
        elif kind == "elastic":
            tile = pick(("coop-128x256-c1x2", "coop-256x208-c1x2", "pingpong-64x64-c1x1", "pingpong-192x128-c1x2"))
            config = f"hopper-{tile}-swapped-elastic"
        elif kind == "split":
            tile = pick(("coop-128x64-c1x1", "coop-128x128-c2x1", "pingpong-64x64-c1x1", "pingpong-64x32-c1x1-swapped"))
            config = f"hopper-{tile}{pick(('-kcluster', '-kcluster', ''))}-split{pick((2, 3, 4))}"
        elif kind == "order":
            config = f"{_Draw.config(self)}-s3-{pick(('rows', 'columns'))}{pick((1, 2, 8))}"
        return replace(
            case,
            name=f"mixed-seed-{self.seed}-{self.variation}",
            a=a,
            b=Concat(*weights, case.b.axis) if len(weights) > 1 else weights[0],
            config=config or None,
            batch_invariant=self.own.random() < 0.1,
        )


class _MixedFourBitDraw(_Mixed, _FourBitDraw):
    pass


_MIXED_DRAWS = [
    type("Mixed", (_Mixed, draw), {}) for draw in (_Draw, _TrainingDraw, _RaggedDraw, _EightBitDraw, _ServingDraw)
]
