"""`gs.route` with sigmoids, a bias, groups and a scale, and `gs.moe` with a residual."""

import itertools

import pytest

torch = pytest.importorskip("torch")

from support.models import DEVICES  # noqa: E402

import gemmsmith as gs  # noqa: E402

MODES = [{"sigmoid": True}, {"softmax": "before"}, {"softmax": "after"}, {"softmax": None}]
each_device = pytest.mark.parametrize("device", DEVICES)


def reference(
    logits, top_k, softmax="after", renormalize=False, sigmoid=False, bias=0, groups=1, top_groups=1, scale=1
):
    terms = logits.sigmoid() if sigmoid else logits.softmax(-1) if softmax == "before" else logits
    scores = (terms + bias).unflatten(-1, (groups, -1))
    best = scores.topk(min(2, scores.shape[-1])).values.sum(-1).topk(top_groups).indices
    is_left = torch.ones_like(scores[..., 0], dtype=torch.bool).scatter(-1, best, False)
    ids = scores.masked_fill(is_left[..., None], -torch.inf).flatten(-2).topk(top_k).indices
    weights = terms.gather(-1, ids).softmax(-1) if softmax == "after" and not sigmoid else terms.gather(-1, ids)
    return ids, scale * (weights / weights.sum(-1, keepdim=True) if renormalize else weights)


def logits_of(experts, device):
    """Without ties."""
    torch.manual_seed(0)
    return (torch.rand(3, 11, experts).argsort() * (5 / experts) + torch.rand(3, 11, experts) / experts).to(device)


@each_device
@pytest.mark.parametrize(
    ("experts", "top_k", "groups", "top_groups"), [(256, 8, 8, 4), (12, 3, None, None), (6, 2, 6, 3), (1040, 32, 2, 1)]
)
def test_choices_weights_and_gradients(experts, top_k, groups, top_groups, device):
    logits = logits_of(experts, device).requires_grad_()
    bias, dy = torch.randn(experts, device=device) / 8, torch.randn(3, 11, top_k, device=device)
    for mode, renormalize, has_bias in itertools.product(MODES, (False, True), (False, True)):
        options = mode | {"renormalize": renormalize, "scale": -2.5} | ({"bias": bias} if has_bias else {})
        options |= {"groups": groups, "top_groups": top_groups} if groups else {}
        (ids, weights), expected = gs.route(logits, top_k, **options), reference(logits.double(), top_k, **options)
        assert torch.equal(ids.long(), expected[0]), options
        torch.testing.assert_close(weights, expected[1].float())
        torch.testing.assert_close(*(torch.autograd.grad(y, logits, dy.to(y))[0] for y in (weights, expected[1])))


@each_device
def test_16_bits_ties_and_special_values(device):
    logits = (
        torch.tensor([[0, 0, 0, 0], [9, -torch.inf, 1, 1], [1, 1, torch.nan, -5], [-200] * 4]).to(device).bfloat16()
    )
    options = {"sigmoid": True, "renormalize": True, "bias": logits[0], "groups": 2, "top_groups": 1}
    ids, weights = gs.route(logits, 2, **options)
    assert ids.tolist() == [[0, 1], [2, 3], [2, 3], [0, 1]]
    assert weights[:2].eq(0.5).all() and weights[2].isnan().all() and not weights[3].any()


def test_a_bias_may_change_before_the_backward_pass_and_gets_no_gradient():
    logits, bias = logits_of(12, "cpu").requires_grad_(), torch.randn(12, requires_grad=True)
    expected = torch.autograd.grad(reference(logits, 3, sigmoid=True, bias=bias)[1].sum(), logits)[0]
    weights = gs.route(logits, 3, sigmoid=True, bias=bias).weights
    with torch.no_grad():
        bias.neg_()
    weights.sum().backward()
    torch.testing.assert_close(logits.grad, expected)
    assert bias.grad is None


def test_second_derivatives():
    logits, bias = logits_of(12, "cpu").requires_grad_(), torch.randn(12)

    def second(route):
        weights = route(logits, 3, sigmoid=True, renormalize=True, bias=bias, scale=2.0)[1]
        (first,) = torch.autograd.grad(weights.square().sum(), logits, create_graph=True)
        return torch.autograd.grad(first.square().sum(), logits)[0]

    torch.testing.assert_close(second(gs.route), second(reference))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"groups": 4}, "each needs the other"),
        ({"groups": 5, "top_groups": 2}, "divide the 64 experts"),
        ({"groups": 64, "top_groups": 40}, "from 1 to 32"),
        ({"groups": 4, "top_groups": 2}, "hold the 33 experts"),
        ({"groups": 4, "top_groups": 5}, "at most 'groups'"),
        ({"bias": torch.zeros(64)}, "must be at most 32"),
        ({"bias": torch.zeros(63)}, "a value for each expert"),
        ({"bias": torch.zeros(64).int()}, "a float type"),
        ({"scale": 0}, "finite and not 0"),
        ({"scale": "2"}, "must be a number"),
    ],
)
def test_refusals(options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        gs.route(torch.zeros(2, 64), 33, **options)


@each_device
@pytest.mark.parametrize("is_input", [False, True])
def test_a_residual(is_input, device):
    torch.manual_seed(0)
    shapes = (2, 9, 24), (2, 9, 2), (4, 24, 32), (4, 16, 24), (24, 9, 2)
    x, weights, w_in, w_out, other = leaves = [torch.randn(s, device=device).div(3).requires_grad_() for s in shapes]
    ids, residual = torch.randint(-1, 4, (2, 9, 2), device=device), x if is_input else other.permute(2, 1, 0)

    def results(y):
        first = torch.autograd.grad(y.square().sum(), leaves, create_graph=True, materialize_grads=True)
        return y, first, torch.autograd.grad(first[0].square().sum(), leaves, materialize_grads=True)

    found = results(gs.moe(x, ids, weights, w_in, w_out, residual=residual))
    torch.testing.assert_close(found, results(gs.moe(x, ids, weights, w_in, w_out) + residual), atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match=r"'residual' is .* the shape of 'x'"):
        gs.moe(x, ids, weights, w_in, w_out, residual=other)
