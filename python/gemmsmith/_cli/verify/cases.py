"""The table of cases.

Sizes end within a tile and within a stage, yet keep lines aligned, so that no copy stands in for the kernel's loader.
Most small products get four SMs. Each block then has several tiles, and its pipelines wrap on a GPU of any size.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gemmsmith._cli.quantized import Described
from gemmsmith._cli.verify.machines import Form
from gemmsmith._cli.verify.problems import Product, Routine, Tensor

BASELINE = "portable"
_Types = tuple[Described, Described]
_Row = tuple[str, str | None, Product | Routine]
"""A label, a config and a problem."""


class Case(NamedTuple):
    family: str
    label: str
    config: str | None
    problem: Product | Routine
    is_timed: bool = False
    form: str | None = None
    """The unproven form whose kernel it runs."""

    @property
    def name(self) -> str:
        return f"{self.family}.{self.label}"

    @property
    def configs(self) -> list[str | None]:
        """Its own, after the one that it has to beat if there is one."""
        return [BASELINE, self.config] if self.is_timed and self.form else [self.config]

    @property
    def is_exact(self) -> bool:
        text = self.problem.epilogue if isinstance(self.problem, Product) else self.problem.text
        return not any(word in text for word in ("gelu", "swiglu", "exp(", "rsqrt", "softmax"))


def _both(dtype: str, block_a: str | None = None, block_b: str | None = None) -> _Types:
    return Described(dtype, block_a, False), Described(dtype, block_b, False)


def _beside_bf16(dtype: str, block: str, *, has_zero_point: bool = False) -> _Types:
    return _BF16[0], Described(dtype, block, has_zero_point)


_BF16, _FP16, _FP32, _INT8 = map(_both, ("bfloat16", "float16", "float32", "int8"))
_FP8_LINES, _INT8_LINES = (_both(dtype, "row", "column") for dtype in ("float8_e4m3fn", "int8"))
_FP8_MIXED = Described("float8_e5m2", "tensor", False), Described("float8_e4m3fn", "tensor", False)
_FP8_BLOCKS = _both("float8_e4m3fn", "1x128", "128x128")
_MXFP8, _MXFP4, _NVFP4 = _both("mxfp8", "1x32", "32x1"), _both("mxfp4", "1x32", "32x1"), _both("nvfp4", "1x16", "16x1")
_BY_INT4 = _beside_bf16("int4", "128x1", has_zero_point=True)
_BY_MXFP4, _BY_NVFP4 = _beside_bf16("mxfp4", "32x1"), _beside_bf16("nvfp4", "16x1")
_BY_FP8, _BY_INT8 = _beside_bf16("float8_e4m3fn", "128x128"), _beside_bf16("int8", "column")

_SUMS = "cast(acc, float32)"
_BIAS = "acc + bias"
_LINEAR = "z = acc + bias; return z, relu(z) * weight + residual"
_GELU = "gelu(acc / 256 + bias / 8)"
_GATED = "cast(reglu(*halves(acc + bias)), bfloat16)"
_SWIGLU = "swiglu(*pairs(acc / 256))"
_REDUCED = "return acc, sum(acc, axis=0), amax(acc, axis=-1), absmax(acc)"
_TO_FP8 = "quantize(acc, float8_e4m3fn, block=(1, 128), power_of_two=True)"
_TO_MX = "quantize(acc, mxfp8)"
_NORM = "acc * rsqrt(sum(acc * acc, axis=-1, keepdims=True)) * bias"
_SOFTMAX = "z = acc / 256; return exp(z - logsumexp(z, keepdims=True)), argmax(acc)"

_LARGE = 4096, 4096, 4096
_CONTESTS = _LARGE, (1024, 6144, 2048), (256, 8192, 4096)
"""The sizes at which a form has to be faster."""


def _small(types: _Types, epilogue: str = "acc", m: int = 601, n: int = 560, k: int = 1056, **rest: Any) -> Product:
    return Product(types, m, n, k, epilogue, **{"max_sms": 4, **rest})


def _wide(types: _Types, epilogue: str = "acc", **rest: Any) -> Product:
    """More of the largest tiles than any GPU runs at once, for blocks that claim their tiles."""
    return Product(types, 4099, 3088, 288, epilogue, **rest)


def _weight_gradient(**rest: Any) -> Product:
    return _small(_BF16, m=328, n=264, k=1501, layouts="crr", ragged="k", **rest)


def _experts(types: _Types, epilogue: str = _BIAS, **rest: Any) -> Product:
    return _small(types, epilogue, ragged="m", gather=300, **rest)


def _layer(tokens: int) -> Routine:
    slots, weights = (tokens, 2), [Tensor(shape, layout="column") for shape in ((7, 264, 272), (7, 136, 264))]
    routing = Tensor(slots, "int32", 6), Tensor(slots, "float32", 2)
    return Routine("moe version=1 activation=reglu", (Tensor((tokens, 264), largest=2), *routing, *weights))


def _quantizing(fields: str, shape: tuple[int, int] = (601, 1056)) -> Routine:
    return Routine(f"quantize version=1 {fields}", (Tensor(shape, "float32", 4095),))


_PROVEN: dict[str, list[_Row]] = {
    "portable": [
        ("bf16", "portable-128x128-w2x2", _small(_BF16, _LINEAR)),
        ("fp16-transposed", "portable-64x128-w2x2", _small(_FP16, _SUMS, m=600, layouts="crc", largest=2047)),
        ("unaligned-batch", "portable", _small(_BF16, _GELU, m=131, n=77, k=203, batch=3)),
        ("float32", "portable", _small(_FP32, largest=4095)),
        ("tf32", "portable", _small(_FP32, largest=2047, precision="tf32")),
        ("fp8-blocks", "portable", _small(_FP8_BLOCKS, _GATED, n=512)),
        ("int8", "portable", _small(_INT8)),
        ("int4", "portable", _small(_BY_INT4, k=1152, b_form="packed")),
        ("mxfp4", "portable", _small(_MXFP4, _SUMS)),
        ("sparse", "portable", _small(_BF16, b_form="sparse")),
        ("split-k", "portable-64x64-w2x2-split4", _small(_BF16, _REDUCED, m=70, n=136, k=4128, max_sms=None)),
        ("experts", "portable-loadgather", _experts(_BF16, _SWIGLU)),
        ("ragged-k", "portable", _weight_gradient()),
    ],
    "thin": [
        ("bf16", "thin-16x32", _small(_BF16, _BIAS, m=13, k=4128)),
        ("int4", "thin-16x32", _small(_BY_INT4, m=3, k=4224)),
        ("mxfp4-experts", "thin-16x32", _experts(_BY_MXFP4, _GATED, m=45)),
    ],
    "hopper": [
        ("coop", "hopper-coop-128x256-c2x1", _small(_BF16, _LINEAR)),
        ("pingpong", "hopper-pingpong-64x128-c1x2-static", _small(_FP16, _SUMS, m=600, layouts="crc", largest=2047)),
        ("swapped", "hopper-coop-128x32-c1x1-swapped", _small(_BF16, _GELU, m=27, n=2056)),
        ("cluster-k", "hopper-coop-128x64-c1x1-kcluster-split3", _small(_BF16, m=130, k=4128, max_sms=None)),
        ("split-k", "hopper-coop-128x128-c1x1-split4", _small(_BF16, _REDUCED, m=130, k=4128, max_sms=None)),
        ("float32", "hopper-coop-128x64-c1x1", _small(_FP32, largest=4095)),
        ("fp8-blocks", "hopper-coop-128x128-c1x1", _small(_FP8_BLOCKS, _TO_FP8, n=640)),
        ("int8", "hopper-coop-128x128-c1x1", _small(_INT8_LINES, _GATED, b_form="concat")),
        ("sparse", None, _small(_BF16, b_form="sparse")),
        ("experts", "hopper-coop-128x128-c1x1-loadgather", _experts(_BF16, _SWIGLU)),
        ("ragged-k", "hopper-coop-128x128-c1x1", _weight_gradient()),
    ],
    "narrow": [
        ("int4", "narrow", _small(_BY_INT4, _BIAS, m=13, k=4224, b_form="packed", max_sms=None)),
        ("nvfp4", "narrow", _small(_BY_NVFP4)),
        ("fp8", "narrow", _small(_BY_FP8, m=70)),
        ("int8", "narrow", _small(_BY_INT8, _LINEAR)),
        ("mxfp4-experts", "narrow", _experts(_BY_MXFP4, _GATED, b_form="packed")),
    ],
    "small": [
        ("norm", BASELINE, _small(_BF16, _NORM)),
        ("softmax", BASELINE, _small(_BF16, _SOFTMAX)),
        ("reductions", BASELINE, _small(_BF16, _REDUCED, m=1301, k=96, batch=2)),
        ("quantize-fp8", None, _quantizing("format=float8_e4m3fn block=[1,128] power_of_two=1")),
        ("quantize-int8", None, _quantizing("format=int8 power_of_two=1")),
        ("quantize-mxfp4", None, _quantizing("format=mxfp4 block=[1,32]")),
        ("route", None, Routine("route version=1 top_k=4 softmax=after", (Tensor((1001, 60), largest=16),))),
        ("sort", None, Routine("sort_by_expert version=1 num_experts=60", (Tensor((5003, 4), "int32", 59),))),
        ("moe-decode", None, _layer(3)),
        ("moe", None, _layer(701)),
    ],
}
_TIMED: dict[str, list[_Row]] = {
    "portable": [("large", "portable", Product(_BF16, *_LARGE))],
    "thin": [("decode", "thin-16x32", Product(_BY_INT4, 4, 8192, 4096))],
    "hopper": [("large", None, Product(_BF16, *_LARGE)), ("large-fp8", None, Product(_FP8_LINES, *_LARGE))],
    "narrow": [("decode", "narrow", Product(_BY_INT4, 16, 8192, 4096, b_form="packed"))],
    "small": [("quantize-large", None, _quantizing("format=mxfp8 block=[1,32]", (4096, 4096)))],
}


def _tf32(epilogue: str = "acc", **rest: Any) -> Product:
    return _small(_FP32, epilogue, precision="tf32", **rest)


# Here a config is what follows "blackwell". Any other form's config stands alone, and leaves the tile to the planner.
_UNPROVEN: dict[str, list[_Row]] = {
    "16-bit": [
        ("one-block", "-128x128-static", _small(_BF16, _SUMS, largest=255)),
        ("pair", "-256x256-static", _small(_BF16, _LINEAR)),
        ("one-block-dynamic", "-128x256-dynamic", _wide(_BF16, _GELU)),
        ("pair-dynamic", "-256x128-dynamic", _wide(_FP16, _BIAS)),
        ("m-major", "-128x64", _small(_FP16, _SUMS, m=600, layouts="ccc", largest=2047)),
        ("n-major", "-256x128", _small(_BF16, _REDUCED, layouts="rrr")),
        ("few-rows", "-128x32", _small(_BF16, _BIAS, m=7, n=1001)),
        ("batch", "-256x32", _small(_BF16, m=300, n=104, k=40, batch=5)),
        ("concat", "-256x64", _small(_BF16, _GATED, b_form="concat")),
        ("quantized", "", _small(_BF16, _TO_FP8, n=640)),
        ("experts", "-loadgather", _experts(_BF16, _SWIGLU)),
        ("experts-pair", "-256x128-copygather", _experts(_BF16, _GATED, n=2080, m=3001, k=288, max_sms=None)),
        ("ragged-k", "", _weight_gradient()),
        ("ragged-k-gather", "-loadgather", _weight_gradient(gather=700)),
    ],
    "tf32": [
        ("one-block", "-128x128-static", _tf32(largest=2047)),
        ("pair-dynamic", "-256x256-dynamic", _wide(_FP32, _BIAS, precision="tf32")),
        ("transposed", "", _tf32(_REDUCED, m=600, layouts="crr")),
        ("experts", "", _experts(_FP32, _GATED, precision="tf32")),
    ],
    "fp8": [
        ("one-block", "-128x128-static", _small(_FP8_LINES, _SUMS, largest=15)),
        ("pair-dynamic", "-256x256-dynamic", _wide(_FP8_LINES, _LINEAR)),
        ("e5m2", "-256x64", _small(_FP8_MIXED, _TO_MX, n=640)),
        ("experts", "", _experts(_FP8_LINES, _GATED)),
    ],
    "int8": [
        ("one-block", "-128x128-static", _small(_INT8)),
        ("pair-dynamic", "-256x256-dynamic", _wide(_INT8_LINES, _BIAS)),
        ("experts", "", _experts(_INT8_LINES, _GATED)),
    ],
    "block-scaled": [
        ("mxfp8", "-128x128-static", _small(_MXFP8, _SUMS, largest=15)),
        ("mxfp4", "-128x128-static", _small(_MXFP4, _SUMS, k=2080)),
        ("nvfp4", "-128x128-static", _small(_NVFP4, _SUMS, k=2080)),
        ("mxfp8-wide", "-256x128-dynamic", _wide(_MXFP8, _TO_MX)),
        ("mxfp4-batch", "-256x128-static", _small(_MXFP4, _BIAS, m=300, batch=3)),
        ("nvfp4-wide", "-256x128-dynamic", _wide(_NVFP4, _LINEAR)),
        ("mxfp4-experts", "", _experts(_MXFP4, _GATED)),
        ("nvfp4-concat", "", _small(_NVFP4, _GATED, b_form="concat")),
    ],
}
# The operands of each of the contests.
_CONTENDERS = {
    "16-bit": (_BF16, _FP16, _BF16),
    "tf32": (_FP32,) * 3,
    "fp8": (_FP8_LINES,) * 3,
    "int8": (_INT8_LINES,) * 3,
    "block-scaled": (_MXFP8, _NVFP4, _MXFP4),
}


def _cases_of(form: Form) -> Iterator[Case]:
    for label, suffix, problem in _UNPROVEN.get(form.name, ()):
        config = f"{form.config}{suffix}" if form.config == "blackwell" else form.config
        yield Case(form.name, label, config, problem, form=form.name)
    for types, (m, n, k) in zip(_CONTENDERS.get(form.name, ()), _CONTESTS, strict=False):
        problem = Product(types, m, n, k, precision="tf32" if form.name == "tf32" else "default")
        yield Case(form.name, f"{types[0].dtype}-{m}x{n}x{k}", form.config, problem, is_timed=True, form=form.name)


def table_for(arch: str, forms: Sequence[Form]) -> list[Case]:
    proven = [
        Case(family, *row, is_timed=rows is _TIMED)
        for family in _PROVEN
        if arch == "sm_90" or family not in ("hopper", "narrow")
        for rows in (_PROVEN, _TIMED)
        for row in rows[family]
    ]
    return proven + [case for form in forms for case in _cases_of(form)]
