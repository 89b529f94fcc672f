"""Second and third derivatives of the layers, against plain PyTorch in float64."""

import contextlib

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from support.models import DEVICES  # noqa: E402
from support.torch_twin import leaves  # noqa: E402

from gemmsmith.torch import linear, mlp  # noqa: E402

T, H, INNER, E = 6, 8, 16, 3
IDS = torch.tensor([[0, 2], [2, 2], [-1, 0], [1, 0], [2, E], [0, 1]], dtype=torch.int32)
PICKS = torch.tensor([4, 0, 4, 2, 4], dtype=torch.int32)


def plain_moe(x, weights, w_in, w_out, bias_in, bias_out):
    gate, up = (x @ w_in + bias_in[:, None]).chunk(2, -1)
    chosen = (IDS[..., None] == torch.arange(E)).double()
    return torch.einsum("tke,tk,eth->th", chosen, weights, (F.silu(gate) * up) @ w_out + bias_out)


def plain_combine(y, weights):
    return (y[IDS.clamp(0, E - 1)] * (weights * ((IDS >= 0) & (IDS < E)))[..., None]).sum(1)


CASES = {
    "linear": (
        lambda x, w, c: linear(x, w, c, activation="gelu"),
        lambda x, w, c: F.gelu(F.linear(x, w, c)),
        [(2, T, H), (INNER, H), (INNER,)],
    ),
    "mlp": (
        lambda x, gate, up, down, c, d: mlp(x, gate, up, down, gate_bias=c, up_bias=c, down_bias=d),
        lambda x, gate, up, down, c, d: F.linear(F.silu(F.linear(x, gate, c)) * F.linear(x, up, c), down, d),
        [(T, H), (INNER, H), (INNER, H), (H, INNER), (INNER,), (H,)],
    ),
    "moe": (
        lambda x, s, w, v, c, d: gs.moe(x, IDS.to(x.device), s, w, v, bias_in=c, bias_out=d),
        plain_moe,
        [(T, H), (T, 2), (E, H, 2 * INNER), (E, INNER, H), (E, 2 * INNER), (H,)],
    ),
    "combine": (lambda y, s: gs.combine(y, IDS.to(y.device), s), plain_combine, [(E, H), (T, 2)]),
    "route": (
        lambda x: gs.route(4 * x, 2, softmax="before").weights,
        lambda x: (4 * x).softmax(-1).topk(2).values,
        [(T, 5)],
    ),
    "gather": (
        lambda a, b: gs.matmul(a, b, gather=PICKS.to(a.device), activation="silu"),
        lambda a, b: F.silu(a[PICKS] @ b),
        [(T, H), (H, INNER)],
    ),
    "maximum": (gs.fuse("amax(tanh(acc), axis=-1)"), lambda a, b: (a @ b).tanh().amax(-1), [(T, H), (H, INNER)]),
}


def derivatives(function, tensors, order):
    found = [function(*tensors)]
    for _ in range(order):
        found = torch.autograd.grad(sum(x.sin().sum() for x in found), tensors, create_graph=True)
    return [x.detach().double().cpu() for x in found]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "order"), [*((name, 2) for name in CASES), ("linear", 3), ("combine", 3)])
def test_a_derivative_of_a_derivative(name, order, device):
    ours, theirs, shapes = CASES[name]
    tensors = leaves(*shapes, scale=0.4, device=device)
    wide = [x.detach().double().cpu().requires_grad_() for x in tensors]
    for found, expected in zip(derivatives(ours, tensors, order), derivatives(theirs, wide, order), strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def two_layers(x, up, down):
    return torch.nn.functional.gelu(x @ up.T) @ down.T


def as_expert(x, up, down):
    ids, weights = x.new_zeros(len(x), 1, dtype=torch.int32), x.new_ones(len(x), 1)
    return gs.moe(x, ids, weights, up.T[None], down.T[None], activation="gelu")


def as_mlp(x, up, down, **options):
    return mlp(x, None, up, down, activation="gelu", **options)


def small_layer():
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in ((5, 8), (12, 8), (8, 12))]


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
@pytest.mark.parametrize("layer", [as_mlp, as_expert])
def test_a_later_backward_pass_leaves_what_an_earlier_graph_has_saved(layer, context):
    def directional(function):
        x, *weights = small_layer()
        with context():
            y = function(x, *weights)
            v = torch.zeros_like(y, requires_grad=True)
            (g,) = torch.autograd.grad(y, x, v, create_graph=True)
        y.sum().backward()
        return torch.autograd.grad(g, v, torch.ones_like(g))

    torch.testing.assert_close(directional(layer), directional(two_layers), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layer", [as_mlp, as_expert])
def test_hooks_may_share_what_is_saved(layer):
    def gradients(function):
        tensors, known = small_layer(), {}

        def pack(x):
            return known.setdefault((x.shape, x.detach().numpy().tobytes()), x.detach())

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            y = function(*tensors) + 2 * function(*tensors)
        return torch.autograd.grad(y.sum(), tensors)

    torch.testing.assert_close(gradients(layer), gradients(two_layers), rtol=1e-4, atol=1e-4)


def test_a_penalty_on_a_gradient_goes_into_main_grad_alone():
    def penalty(y, x):
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum()

    x, *weights = small_layer()
    expected = torch.autograd.grad(penalty(two_layers(x, *weights), x), weights)
    for weight in weights:
        weight.main_grad = torch.zeros_like(weight)
    loss = penalty(as_mlp(x, *weights, main_grad=True), x)
    for weight in weights:
        weight.main_grad = torch.zeros_like(weight)
    loss.backward()
    assert all(weight.grad is None for weight in weights)
    torch.testing.assert_close(tuple(weight.main_grad for weight in weights), expected, rtol=1e-4, atol=1e-3)
