"""`gemmsmith.torch`: linear layers and MLP blocks."""

import copy
import dataclasses
import functools
import runpy
from pathlib import Path

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from support.torch_twin import (  # noqa: E402
    ON_EACH_DEVICE,
    TOLERANCE,
    TWIN,
    Work,
    assert_close,
    check_gradients,
    in_float64,
    leaves,
    saved_by,
)

from gemmsmith.torch import MLP, Linear, linear, mlp  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*torch.jit.script.*:DeprecationWarning")
ROOT = Path(__file__).parents[3]
ROWS, HIDDEN, INNER = 24, 16, 64
X = (2, ROWS, HIDDEN)
WEIGHTS = (INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)
BIASES = (INNER,), (INNER,), (HIDDEN,)


def ours(x, gate, up, down, gate_bias=None, up_bias=None, down_bias=None, **options):
    return mlp(x, gate, up, down, gate_bias=gate_bias, up_bias=up_bias, down_bias=down_bias, **options)


def theirs(x, gate, up, down, gate_bias=None, up_bias=None, down_bias=None, activation=TWIN.swiglu):
    parts = [F.linear(x, weight, bias) for weight, bias in ((gate, gate_bias), (up, up_bias)) if weight is not None]
    return F.linear(activation(*parts), down, down_bias)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


EAGER_AND_COMPILED = pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])


@ON_EACH_DEVICE
@pytest.mark.parametrize("biases", [(), BIASES], ids=["plain", "biased"])
def test_a_gated_mlp(device, dtype, biases):
    check_gradients(ours, theirs, *leaves(X, *WEIGHTS, *biases, device=device, dtype=dtype))


@pytest.mark.parametrize(
    ("activation", "twin", "has_gate", "up_rows"),
    [
        ("gelu_tanh", TWIN.geglu, True, INNER),
        ("reglu", TWIN.reglu, True, INNER),
        (functools.partial(gs.swiglu_oai, limit=1.0), functools.partial(TWIN.swiglu_oai, limit=1.0), True, INNER),
        (lambda x: x * gs.tanh(x), lambda gate, up: gate * gate.tanh() * up, True, INNER),
        ("gelu", TWIN.gelu, False, INNER),
        (gs.relu_sq, TWIN.relu_sq, False, INNER),
        ("swiglu", lambda z: TWIN.swiglu(*TWIN.halves(z)), False, 2 * INNER),
    ],
)
def test_activations(activation, twin, has_gate, up_rows):
    x, gate, up, down, up_bias = leaves(X, WEIGHTS[0], (up_rows, HIDDEN), WEIGHTS[2], (up_rows,))
    arguments = x, gate if has_gate else None, up, down, None, up_bias
    check_gradients(
        functools.partial(ours, activation=activation), functools.partial(theirs, activation=twin), *arguments
    )


@pytest.mark.parametrize("trained", range(7))
def test_one_tensor_is_trained(trained):
    tensors = [x.requires_grad_(i == trained) for i, x in enumerate(leaves(X, *WEIGHTS, *BIASES))]
    check_gradients(ours, theirs, *tensors)


@pytest.mark.parametrize("shape", [(HIDDEN,), (0, HIDDEN), (2, 3, 5, HIDDEN)], ids=str)
def test_any_leading_axes(shape):
    check_gradients(ours, theirs, *leaves(shape, *WEIGHTS, *BIASES))


@EAGER_AND_COMPILED
def test_only_the_input_and_the_pre_activation_are_saved(wrap):
    tensors = leaves(X, *WEIGHTS, *BIASES)
    function = wrap(ours)
    check_gradients(function, theirs, *tensors)
    _, saved = saved_by(lambda: function(*tensors))
    known = {x.data_ptr() for x in tensors[:4]}
    assert [x.shape for x in saved if x.data_ptr() not in known] == [(2 * ROWS, 2 * INNER)]


@EAGER_AND_COMPILED
def test_inference(wrap):
    tensors = leaves(X, *WEIGHTS, *BIASES)
    with torch.inference_mode():
        y = wrap(ours)(*tensors)
    assert_close(y, theirs(*map(in_float64, tensors)), TOLERANCE[torch.float32])


def test_nothing_runs_but_products():
    tensors = leaves(X, *WEIGHTS, *BIASES[:2])
    dy = torch.ones(X)
    with Work() as work:
        gradients = torch.autograd.grad(ours(*tensors), tensors, dy)
    assert work.steps == ["product"] * 7
    assert [x.stride() for x in gradients] == [x.stride() for x in tensors]


def test_the_pre_activation_is_overwritten_only_by_the_last_backward_pass():
    tensors = leaves(X, *WEIGHTS)
    y = ours(*tensors)
    z = y.grad_fn.saved_tensors[-1].detach()
    y, before = y.sum(), z.clone()
    first = torch.autograd.grad(y, tensors, retain_graph=True)
    assert torch.equal(z, before)
    torch.testing.assert_close(torch.autograd.grad(y, tensors), first, rtol=0, atol=0)
    assert not torch.equal(z, before)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    tensors = leaves(X, *WEIGHTS)
    expected = torch.autograd.grad(ours(*tensors).sum(), tensors)
    torch.utils.checkpoint.checkpoint(ours, *tensors, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close([x.grad for x in tensors], list(expected), rtol=0, atol=0)


@EAGER_AND_COMPILED
def test_autocast(wrap):
    function = wrap(torch.autocast("cpu", torch.bfloat16)(ours))
    tensors = leaves(X, *WEIGHTS, *BIASES)
    assert function(*tensors).dtype == torch.bfloat16
    check_gradients(function, theirs, *tensors, tolerance=TOLERANCE[torch.bfloat16])


def check_main_grad(function, twin, x, weights, *, is_pipelined):
    for weight in weights:
        weight.main_grad = torch.ones_like(weight, dtype=torch.float32)
    results = (function(x, *weights) for _ in range(2))
    for y in list(results) if is_pipelined else results:
        y.backward(torch.ones_like(y))
    twins = [in_float64(tensor) for tensor in (x, *weights)]
    (2 * twin(*twins)).sum().backward()
    assert_close(x.grad, twins[0].grad, TOLERANCE[x.dtype])
    for weight, expected in zip(weights, twins[1:], strict=True):
        assert weight.grad is None
        assert_close(weight.main_grad - 1, expected.grad, TOLERANCE[x.dtype])


@ON_EACH_DEVICE
def test_mlp_adds_into_main_grad(device, dtype):
    x, *weights = leaves(X, *WEIGHTS, device=device, dtype=dtype)
    check_main_grad(functools.partial(mlp, main_grad=True), theirs, x, weights, is_pipelined=True)


def test_a_compiled_mlp_adds_into_main_grad():
    x, *weights = leaves(X, *WEIGHTS)
    check_main_grad(compiled(lambda *tensors: mlp(*tensors, main_grad=True)), theirs, x, weights, is_pipelined=False)


@EAGER_AND_COMPILED
def test_linear_adds_into_main_grad(wrap):
    x, weight = leaves(X, WEIGHTS[0])
    function = wrap(lambda x, weight: linear(x, weight, activation="gelu", main_grad=True))
    check_main_grad(
        function, lambda x, weight: F.gelu(F.linear(x, weight)), x, [weight], is_pipelined=wrap is not compiled
    )


def test_main_grad_is_summed_in_float32():
    layer = Linear(8, 8, bias=False, dtype=torch.bfloat16, main_grad=True)
    layer.weight.main_grad = torch.full((8, 8), 4096.0)
    layer(torch.ones(257, 8, dtype=torch.bfloat16)).sum().backward()
    assert layer.weight.main_grad.unique().tolist() == [4096 + 257]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"main_grad": True}, ValueError, "'gate_weight' has no .main_grad"),
        ({"activation": "soft"}, ValueError, "the named ones are"),
        ({"activation": None}, TypeError, "a name or a function"),
        ({"gate_weight": torch.ones(8, HIDDEN)}, ValueError, "must match 'up_weight'"),
        ({"gate_weight": None, "gate_bias": torch.ones(INNER)}, ValueError, "each row of 'gate_weight'"),
        ({"down_weight": torch.ones(2, HIDDEN, INNER)}, ValueError, "must be a matrix"),
        ({"down_weight": torch.ones(INNER, HIDDEN)}, ValueError, "a column for each of the activation's 64"),
        ({"x": torch.ones(ROWS, HIDDEN).half()}, TypeError, "'x' is float16 and 'gate_weight' is"),
        (
            {"down_weight": gs.sparse24(torch.zeros(INNER, HIDDEN).half()).T},
            TypeError,
            "'down_weight' is float16",
        ),
        ({"x": torch.ones(ROWS, 8)}, ValueError, "must end in the 16 columns"),
    ],
)
def test_bad_arguments(change, error, words):
    arguments = dict(zip(("x", "gate_weight", "up_weight", "down_weight"), leaves(X, *WEIGHTS), strict=True))
    with pytest.raises(error, match=words):
        mlp(**arguments | change)


@EAGER_AND_COMPILED
@pytest.mark.parametrize("bias", [False, True])
def test_state_dicts_match(wrap, bias):
    sizes = {"gate_proj": (HIDDEN, INNER), "up_proj": (HIDDEN, INNER), "down_proj": (INNER, HIDDEN)}
    llama = torch.nn.ModuleDict({name: torch.nn.Linear(*size, bias) for name, size in sizes.items()})
    block, layer = MLP(HIDDEN, INNER, bias=bias), Linear(HIDDEN, INNER, bias, activation=gs.relu)
    block.load_state_dict(llama.state_dict())
    layer.load_state_dict(llama.up_proj.state_dict())
    assert list(block.state_dict()) == list(llama.state_dict())

    (x,) = leaves(X)
    model = wrap(torch.nn.Sequential(copy.deepcopy(block), layer))
    expected = llama.up_proj(llama.down_proj(F.silu(llama.gate_proj(x)) * llama.up_proj(x))).relu()
    torch.testing.assert_close(model(x), expected)


def test_an_ungated_module_has_no_gate():
    assert list(MLP(HIDDEN, INNER, gated=False).state_dict()) == ["up_proj.weight", "down_proj.weight"]


def test_a_transformer_learns_as_it_does_in_plain_pytorch():
    train = runpy.run_path(str(ROOT / "examples" / "train_transformer.py"))["train"]
    fused, plain = torch.tensor(list(train(steps=40, device="cpu"))).T
    torch.testing.assert_close(fused, plain, rtol=0.01, atol=0)
    assert fused[-1] < 0.5 * fused[0]


def test_modules_refuse_what_they_would_get_wrong():
    for make in (Linear, MLP):
        with pytest.raises(ValueError, match="'gleu'"):
            make(8, 16, activation="gleu")
    block = MLP(8, 16, main_grad=True)
    torch.nn.utils.spectral_norm(block.up_proj)
    with pytest.raises(RuntimeError, match="a layer has a hook"):
        block(torch.ones(2, 8))


def test_a_gated_activation_without_a_gate_layer_packs_both_in_one():
    block, x = MLP(8, 16, activation="swiglu", gated=False), torch.randn(2, 8)
    gate, up = block.up_proj(x).chunk(2, -1)
    torch.testing.assert_close(block(x), block.down_proj(torch.nn.functional.silu(gate) * up))


def test_an_activation_needs_no_hash():
    @dataclasses.dataclass
    class Scaled:
        factor: float

        def __call__(self, z):
            return z * self.factor

    x, w = torch.ones(2, 4, requires_grad=True), torch.ones(4, 4)
    ids, weights = torch.zeros(2, 1, dtype=torch.int32), torch.ones(2, 1)
    assert (gs.matmul(x, w, activation=Scaled(2)) == 8).all()
    assert (mlp(x, None, w, w, activation=Scaled(2)) == 32).all()
    assert (gs.moe(x, ids, weights, w[None], w[None], activation=Scaled(2)) == 32).all()
