"""No optional argument is ignored: each changes the result or is refused, eager and compiled, on each device."""

import inspect
from typing import NamedTuple

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from support.compat import on_both  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

E4M3 = "float8_e4m3fn"
SIZE, EXPERTS = 64, 4
REQUIRED = {
    gs.matmul: {"a": "$matrix", "b": "$weight"},
    gs.moe: {"x": "$matrix", "ids": "$ids", "weights": "$weights", "w_in": "$w_in", "w_out": "$experts"},
    gs.route: {"logits": "$matrix", "top_k": 2},
    gs.combine: {"y_rows": "$matrix", "rows": "$ids"},
    gs.quantize: {"x": "$matrix", "format": E4M3},
}


def tensors_on(device):
    """What a value that starts with $ stands for. Every call gives the same numbers in new memory."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, dtype=torch.bfloat16, scale=1):
        return (scale * torch.randn(shape, generator=generator)).to(device, dtype)

    def indices(values):
        return torch.as_tensor(values).to(device, torch.int32)

    tensors = {
        "matrix": normal(SIZE, SIZE),
        "weight": normal(SIZE, SIZE, scale=1 / 8).T,
        "w_in": normal(EXPERTS, 2 * SIZE, SIZE, scale=1 / 8).mT,
        "experts": normal(EXPERTS, SIZE, SIZE, scale=1 / 8).mT,
        "weights": normal(SIZE, 2, dtype=torch.float32),
        "bias": normal(SIZE),
        "wide_bias": normal(2 * SIZE),
        "out": normal(SIZE, SIZE),
        "ids": indices(torch.randint(EXPERTS, (SIZE, 2), generator=generator)),
        "offsets": indices([0, 8, 8, 40, SIZE]),
        "other_offsets": indices([0, 16, 32, 48, SIZE]),
        "reversed": indices(range(SIZE - 1, -1, -1)),
    }
    tensors |= {f"{name}_fp8": tensors[name].to(torch.float8_e4m3fn) for name in ("w_in", "experts", "out")}
    # The factor takes more bits than tf32 has.
    return tensors | {f"{name}_fp32": 1.01 * tensors[name].float() for name in ("matrix", "weight", "w_in", "experts")}


class Row(NamedTuple):
    """`name=value` is added to a call that has the required arguments and `base`."""

    function: object
    name: str
    value: object
    base: dict

    def __str__(self):
        return "-".join([self.function.__name__, f"{self.name}={self.value}".replace("$", ""), *self.base])

    def call(self, device, *, is_given=True, wrap=lambda call: call):
        """Return the type and values of each tensor in the result, and of those that may be passed as `out`."""
        tensors, function = tensors_on(device), self.function
        given = REQUIRED[function] | self.base | ({self.name: self.value} if is_given else {})
        arguments = {name: tensors[x[1:]] if str(x).startswith("$") else x for name, x in given.items()}
        result = wrap(lambda arguments: function(**arguments))(arguments)
        parts = (result.values, result.scales, result.zero_point) if isinstance(result, gs.Quantized) else result
        seen = [x for x in tree_leaves([parts, tensors["out"], tensors["out_fp8"]]) if torch.is_tensor(x)]
        return [(x.dtype, x.cpu().double().numpy().tobytes()) for x in seen]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def row(function, base=None, **argument):
    return Row(function, *argument.popitem(), base or {})


CHANGES = [
    row(gs.matmul, bias="$bias"),
    row(gs.matmul, activation="relu"),
    row(gs.matmul, {"activation": "swiglu"}, gate_layout="pairs"),
    row(gs.matmul, {"out": "$out"}, accumulate=True),
    row(gs.matmul, out="$out"),
    row(gs.matmul, out_dtype="float32"),
    row(gs.matmul, {"b": "$experts", "offsets": "$other_offsets"}, offsets="$offsets"),
    row(gs.matmul, {"k_offsets": "$other_offsets"}, k_offsets="$offsets"),
    row(gs.matmul, gather="$reversed"),
    row(gs.moe, activation="reglu"),
    row(gs.moe, gate_layout="pairs"),
    row(gs.moe, bias_in="$wide_bias"),
    row(gs.moe, bias_out="$bias"),
    row(gs.moe, {"w_in": "$w_in_fp8", "w_out": "$experts_fp8"}, quantize_activations=E4M3),
    row(gs.moe, residual="$weight"),
    row(gs.moe, fp8="row:always"),
    row(gs.moe, out="$out"),
    row(gs.moe, out_dtype="float32"),
    row(gs.route, softmax="before"),
    row(gs.route, softmax=None),
    row(gs.route, {"softmax": "before"}, renormalize=True),
    row(gs.route, sigmoid=True),
    row(gs.route, bias="$bias"),
    row(gs.route, {"groups": 4, "top_groups": 4}, top_groups=1),
    row(gs.route, {"groups": 4, "top_groups": 1}, groups=8),
    row(gs.route, scale=2.5),
    row(gs.combine, weights="$weights"),
    row(gs.combine, out="$out"),
    row(gs.combine, out_dtype="float32"),
    row(gs.quantize, block=(1, -1)),
    row(gs.quantize, scale=0.5),
    row(gs.quantize, {"block": (1, -1)}, power_of_two=True),
    row(gs.quantize, {"format": "int8", "block": (1, -1)}, symmetric=False),
    row(gs.quantize, {"scale": 0.5}, out="$out_fp8"),
]
# These allow less precision, which the CPU does not make use of.
CHANGES_ON_A_GPU = [
    row(gs.matmul, {"a": "$matrix_fp32", "b": "$weight_fp32"}, precision="fast"),
    row(gs.moe, {"x": "$matrix_fp32", "w_in": "$w_in_fp32", "w_out": "$experts_fp32"}, precision="fast"),
]
REFUSALS = [
    row(gs.matmul, gate_layout="pairs"),
    row(gs.matmul, {"activation": "relu"}, gate_layout="pairs"),
    row(gs.matmul, accumulate=True),
    row(gs.matmul, {"out": "$out"}, out_dtype="float16"),
    row(gs.matmul, precision="exact"),
    row(gs.matmul, {"k_offsets": "$offsets"}, batch_invariant=True),
    row(gs.matmul, max_sms=0),
    row(gs.matmul, config="hopper-coop-256x256-c1x1"),
    row(gs.moe, {"w_in": "$experts", "activation": "relu"}, gate_layout="pairs"),
    row(gs.moe, quantize_activations=E4M3),
    row(gs.moe, precision="exact"),
    row(gs.moe, batch_invariant="yes"),
    row(gs.moe, max_sms=0),
    row(gs.moe, fp8="rows"),
    row(gs.moe, {"out": "$out"}, out_dtype="float16"),
    row(gs.combine, {"out": "$out"}, out_dtype="float16"),
    row(gs.quantize, symmetric=False),
    row(gs.quantize, {"scale": 0.5}, power_of_two=True),
    row(gs.quantize, {"format": "int8", "scale": 0.5}, symmetric=False),
    row(gs.quantize, {"format": "mxfp8"}, scale=0.5),
    row(gs.quantize, {"format": "mxfp8"}, block=(1, -1)),
]


@pytest.mark.parametrize("function", REQUIRED, ids=lambda function: function.__name__)
def test_every_optional_argument_has_a_row(function):
    optional = {name for name, x in inspect.signature(function).parameters.items() if x.default is not x.empty}
    assert {row.name for row in CHANGES + REFUSALS if row.function is function} == optional
    for hint in optional & {"max_sms", "config"}:
        assert f"{hint}: A speed hint" in function.__doc__


def assert_changes_the_result(row, device):
    eager = row.call(device)
    assert eager != row.call(device, is_given=False)
    assert eager == row.call(device, wrap=compiled)


@on_both
@pytest.mark.parametrize("row", CHANGES, ids=str)
def test_an_argument_changes_the_result(row, device):
    assert_changes_the_result(row, device)


@pytest.mark.gpu
@pytest.mark.parametrize("row", CHANGES_ON_A_GPU, ids=str)
def test_a_fast_precision_changes_the_result_on_a_gpu(row):
    assert_changes_the_result(row, "cuda")


@on_both
@pytest.mark.parametrize("row", REFUSALS, ids=str)
def test_an_argument_that_cannot_take_effect_is_refused(row, device):
    message = f"{row.function.__name__}: .*'{row.name}'"
    with pytest.raises((TypeError, ValueError), match=message):
        row.call(device)
    # The compiler wraps an error that it meets while tracing in one of its own.
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        row.call(device, wrap=compiled)


@gs.fuse
def scaled(acc, alpha):
    return acc * alpha


@on_both
def test_a_factor_beside_fp8_operands_is_not_ignored(device):
    ones = torch.ones(SIZE, SIZE, device=device).to(torch.float8_e4m3fn)

    def product(ones):
        return scaled(ones, ones.T, 0.25)

    assert [call(ones).float().unique().tolist() for call in (product, compiled(product))] == [[16]] * 2
