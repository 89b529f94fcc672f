"""`linear_cross_entropy` against PyTorch's linear layer and loss."""

import itertools

import pytest

torch = pytest.importorskip("torch")

from support.backends import compiler_complaints  # noqa: E402
from support.models import DEVICES  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import gemmsmith as gs  # noqa: E402
from gemmsmith import _native  # noqa: E402
from gemmsmith.torch import linear_cross_entropy  # noqa: E402

F = torch.nn.functional
REDUCTIONS = ["mean", "sum", "none"]
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


def plain(x, weight, target, bias=None, *, softcap=None, chunk_tokens=None, **options):
    z = F.linear(x, weight, bias)
    z = z if z.dtype == torch.float64 else z.float()
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    loss = F.cross_entropy(z.reshape(-1, z.shape[-1]), target.reshape(-1).long(), **options)
    return loss.reshape(target.shape) if options.get("reduction") == "none" else loss


def head(dtype=torch.float32, device="cpu", tokens=(3, 15), classes=203, width=40, spread=3.0):
    """x, the weight, the target and the bias. Every fifth token is ignored."""
    torch.manual_seed(0)
    x, weight = torch.randn(*tokens, width), torch.randn(classes, width) * spread / width**0.5
    target = torch.randint(classes, tokens)
    target.view(-1)[1::5] = -100
    x, weight, bias = (t.to(device, dtype) for t in (x, weight, torch.randn(classes)))
    return x, weight, target.to(device), bias


def both_passes(function, arguments, wanted=(0, 1, 3), cotangent=0.37, dtype=None, **options):
    """The loss and the gradients. Each token's cotangent is another multiple of `cotangent`."""
    arguments = list(arguments)
    for i in 0, 1, 3:
        if isinstance(arguments[i], torch.Tensor):
            arguments[i] = arguments[i].detach().to(dtype).requires_grad_(i in wanted)
    loss = function(*arguments, **options)
    given = torch.linspace(1, -2, loss.numel(), device=loss.device).reshape(loss.shape) * cotangent
    return loss.detach(), *torch.autograd.grad(loss, [arguments[i] for i in wanted], given.to(loss.dtype))


def error(found, exact):
    return float((found.double() - exact).norm() / exact.norm())


def check(arguments, function=linear_cross_entropy, **options):
    """Its error against float64 may be little more than that of PyTorch in the same type."""
    exact = both_passes(plain, arguments, dtype=torch.float64, **options)
    theirs, ours = both_passes(plain, arguments, **options), both_passes(function, arguments, **options)
    for found, peer, expected in zip(ours, theirs, exact, strict=True):
        assert (found.shape, found.dtype) == (peer.shape, peer.dtype)
        assert error(found, expected) <= 1.5 * error(peer, expected) + 2e-6


@each_reduction
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("chunk_tokens", [None, 16])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "softcap": 5.0}], ids=["plain", "smooth-capped"])
def test_matches_pytorch(reduction, dtype, chunk_tokens, options):
    check(head(dtype), reduction=reduction, chunk_tokens=chunk_tokens, **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "reduction", "chunk_tokens"),
    [(torch.bfloat16, "mean", 128), (torch.float16, "none", 128), (torch.bfloat16, "none", None)],
    ids=str,
)
def test_an_odd_vocabulary(device, dtype, reduction, chunk_tokens):
    arguments = head(dtype, device, tokens=(200,), classes=50257, width=16 if device == "cpu" else 256)
    check(arguments, reduction=reduction, chunk_tokens=chunk_tokens, cotangent=1024.0)


def large_head(device, spread=3.0):
    """It has enough logits to be found as odds."""
    return *head(torch.bfloat16, device, (340,), 50257, 16 if device == "cpu" else 128, spread)[:3], None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("spread", "options"),
    [
        (3.0, {"chunk_tokens": 256}),
        (9.0, {"chunk_tokens": 128, "reduction": "sum", "wanted": (0,)}),
        (30.0, {"softcap": 30.0}),
        (300.0, {"softcap": 200.0}),
    ],
    ids=["usual", "some losses over 55", "capped", "capped over 55"],
)
def test_odds_in_place_of_a_pass(device, spread, options):
    check(large_head(device, spread), **{"wanted": (0, 1)} | options)


@pytest.mark.parametrize("device", DEVICES)
def test_odds_of_tokens_that_are_certain_ignored_or_wrong(device):
    x, weight, _, _ = large_head(device, 12.0)
    target = (x.float() @ weight.float().T).argmax(-1)
    check((x, weight, target, None), wanted=(0, 1))
    x[1], target[1], target[2] = torch.inf, -100, 50257
    loss, dx = both_passes(linear_cross_entropy, (x, weight, target, None), wanted=(0,))
    assert loss.isnan() and not dx[1].any() and dx[2].isnan().all() and dx[3:].isfinite().all()


@pytest.mark.parametrize("size", [2.0**-70, 2.0**70])
def test_odds_leave_room_for_huge_and_tiny_weights(size):
    x, weight, target, _ = large_head("cpu", 12.0)
    check((x / size, weight * size, target, None), wanted=(0, 1))


def test_a_head_of_odds_has_a_second_derivative():
    found = []
    for function, dtype in (plain, torch.float64), (linear_cross_entropy, torch.bfloat16):
        x, weight, target, _ = large_head("cpu")
        x = x.to(dtype).requires_grad_()
        (dx,) = torch.autograd.grad(function(x, weight.to(dtype), target, reduction="sum"), x, create_graph=True)
        found += torch.autograd.grad(dx.float().square().sum(), x)
    assert error(found[1], found[0]) < 2**-5


@pytest.mark.usefixtures("nvrtc")
def test_odds_leave_no_pass_over_the_logits():
    leaves = [([2048, 768], "bfloat16"), ([50257, 768], "bfloat16"), ([2048], "int64")]
    work = _native.describe(_native.Recipe(b"linear_cross_entropy wanted=11"), "", leaves, None)
    assert not any("a=bfloat16[2048,0] b=bfloat16[0,50257]" in line for line in work.problems)
    assert "put" in work.problems and not compiler_complaints(work.explain("sm_90"))


@each_reduction
@pytest.mark.parametrize("wanted", [(0,), (1,), (3,), (0, 3), (1, 3)], ids=str)
def test_any_gradients(reduction, wanted):
    for chunk_tokens in 32, None:
        check(head(), reduction=reduction, wanted=wanted, chunk_tokens=chunk_tokens)


@each_reduction
def test_strided_arguments(reduction):
    x, weight, target, bias = head(torch.bfloat16)
    shifted = x[:, :-1], weight.T.contiguous().T, target[:, 1:], bias
    check(shifted, reduction=reduction, chunk_tokens=16)
    check((x[0, 0], weight, target[0, 0].int(), None), reduction=reduction, wanted=(0, 1))


@each_reduction
def test_large_and_masked_logits(reduction):
    x, weight, target, bias = head(torch.bfloat16, spread=300.0)
    bias[100:] = -torch.inf
    check((x, weight, target % 100, bias), reduction=reduction, ignore_index=7)


@each_reduction
@pytest.mark.parametrize("tokens", [(0,), (2, 4)], ids=str)
def test_no_token_counts(reduction, tokens):
    x, weight, target, bias = head(torch.float16, tokens=tokens)
    arguments = x, weight, target.fill_(-100), bias
    expected = both_passes(plain, arguments, reduction=reduction)
    torch.testing.assert_close(
        both_passes(linear_cross_entropy, arguments, reduction=reduction), expected, equal_nan=True
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_target_out_of_range_gives_nan(device):
    x, weight, _, bias = head(torch.bfloat16, device, tokens=(5,))
    arguments = x, weight, torch.tensor([203, 0, -1, 2**32 + 5, -100], device=device), bias
    bad = [True, False, True, True, False]
    assert linear_cross_entropy(*arguments, reduction="none").isnan().tolist() == bad
    loss, dx, dw, _ = both_passes(linear_cross_entropy, arguments)
    assert loss.isnan() and dw.isnan().all() and dx.isnan().any(-1).tolist() == bad


@pytest.mark.parametrize("wanted", [(0,), (0, 1)], ids=str)
def test_an_ignored_token_passes_on_no_cotangent(wanted):
    x, weight, target, _ = head()
    x.requires_grad_(), weight.requires_grad_(1 in wanted)
    loss = linear_cross_entropy(x, weight, target, reduction="none")
    loss.backward(torch.where(target < 0, torch.nan, 1.0))
    assert x.grad.isfinite().all() and (weight.grad is None or weight.grad.isfinite().all())


@each_reduction
@pytest.mark.parametrize(("size", "cotangent"), [(2.0**10, 2.0**-18), (2.0**-10, 2.0**18)])
def test_float16_gradients_of_logits_may_lie_outside_its_range(reduction, size, cotangent):
    x, weight, target, _ = head(tokens=(8,))
    for wanted, scale in ((0,), 1 / size), ((1,), size):
        arguments = (x * scale).half(), (weight / scale).half(), target, None
        options = {"wanted": wanted, "cotangent": cotangent, "reduction": reduction}
        exact = both_passes(plain, arguments, dtype=torch.float64, **options)[1]
        assert error(both_passes(linear_cross_entropy, arguments, **options)[1], exact) < 3e-3


@each_reduction
def test_an_overflowing_loss_scale_shows_in_the_gradients(reduction):
    for cotangent in 2.0**40, torch.inf:
        _, *gradients = both_passes(linear_cross_entropy, head(torch.float16), reduction=reduction, cotangent=cotangent)
        assert not any(gradient.isfinite().all() for gradient in gradients)


@each_reduction
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", ["int8", "int4", "nf4", "packed", "sparse"])
def test_a_frozen_head(reduction, dtype, form):
    x, weight, target, bias = head(dtype, width=64, spread=1.0)
    if form == "packed":
        frozen = gs.pack(weight.T).T
    elif form == "sparse":
        weight = weight * torch.tensor([1, 0, 0, 1]).repeat(16)
        frozen = gs.sparse24(weight.T).T
    else:
        frozen = gs.quantize(weight, form, block=(1, -1) if form == "int8" else (1, 32), symmetric=form != "int8")
        weight = frozen.dequantize(torch.float32)
    options = {"wanted": (0, 3), "reduction": reduction, "chunk_tokens": 32}
    exact = both_passes(plain, (x, weight, target, bias), dtype=torch.float64, **options)
    for found, expected in zip(
        both_passes(linear_cross_entropy, (x, frozen, target, bias), **options), exact, strict=True
    ):
        assert error(found, expected) < 2 * torch.finfo(dtype).eps


@each_reduction
def test_a_tied_head_under_autocast_and_retain_graph(reduction):
    _, weight, target, _ = head()
    results = []
    for function in plain, linear_cross_entropy:
        table = weight.clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            loss = function(table[target.abs().flip(0)], table, target, reduction=reduction).sum()
        (first,) = torch.autograd.grad(loss, table, retain_graph=True)
        loss.backward()
        assert torch.equal(first, table.grad) and loss.dtype == torch.float32
        results.append((loss.detach(), first))
    assert error(results[1][0], results[0][0]) < 1e-5 and error(results[1][1], results[0][1]) < 2**-7


@pytest.mark.parametrize(("reduction", "dynamic"), [("mean", True), ("none", None)])
def test_compiles_for_one_chunk_and_for_several(reduction, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(linear_cross_entropy, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for tokens in (2, 5), (2, 7), (3, 15):
        check(head(tokens=tokens), compiled, reduction=reduction, softcap=5.0, chunk_tokens=16)


@pytest.mark.parametrize(
    ("reduction", "tokens", "is_frozen", "products"),
    [
        ("mean", 20000, False, 3),
        ("sum", 20000, True, 2),
        ("none", 20000, True, 2),
        ("none", 4096, False, 3),
        ("none", 20000, False, 4),
    ],
)
def test_products_on_the_meta_device(reduction, tokens, is_frozen, products):
    x, weight = (torch.empty(rows, 64, device="meta", dtype=torch.bfloat16) for rows in (tokens, 50257))
    target = torch.empty(tokens, device="meta", dtype=torch.int64)
    with FlopCounterMode(display=False) as counter:
        loss = linear_cross_entropy(
            x.requires_grad_(), weight.requires_grad_(not is_frozen), target, reduction=reduction
        )
        loss.sum().backward()
    assert x.grad.shape == x.shape and counter.get_total_flops() == products * 2 * tokens * 50257 * 64


def test_the_loss_is_the_same_without_gradients():
    for dtype, reduction in itertools.product([torch.bfloat16, torch.float32], REDUCTIONS):
        expected = both_passes(linear_cross_entropy, head(dtype), reduction=reduction)[0]
        assert torch.equal(linear_cross_entropy(*head(dtype), reduction=reduction), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_a_tokens_loss_does_not_depend_on_its_batch(device):
    x, weight, target, bias = head(torch.bfloat16, device, tokens=(150,), classes=3001, width=256)
    whole = both_passes(linear_cross_entropy, (x, weight, target, bias), reduction="none")[0]
    assert torch.equal(linear_cross_entropy(x[70:73], weight, target[70:73], bias, reduction="none"), whole[70:73])


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize(("fields", "products"), [("", 1), ("wanted=1101 softcap=30 label_smoothing=0.1", 3)])
def test_hopper_copies_no_operand_and_spills_nothing(fields, products):
    leaves = [([2048, 768], "bfloat16"), ([50257, 768], "bfloat16"), ([2048], "int64"), ([50257], "bfloat16")]
    plan = _native.describe(_native.Recipe(f"linear_cross_entropy {fields}".encode()), "", leaves, None).explain(
        "sm_90"
    )
    assert sum(step.config.startswith("hopper") for step in plan.steps) == products
    assert plan.workspace_bytes < 2048 * 50257 // 2 and not compiler_complaints(plan)


@each_reduction
def test_a_subclass_gets_pytorchs_functions(reduction):
    class Marked(torch.Tensor):
        pass

    x, *others = head()
    loss = linear_cross_entropy(x.as_subclass(Marked), *others, reduction=reduction, softcap=3)
    assert type(loss) is Marked
    torch.testing.assert_close(loss.as_subclass(torch.Tensor), plain(x, *others, reduction=reduction, softcap=3))


@each_reduction
@pytest.mark.parametrize("wanted", [(0,), (0, 1, 3)], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-5)], ids=str)
@pytest.mark.parametrize("chunk_tokens", [None, 16])
def test_second_derivatives(reduction, wanted, dtype, tolerance, chunk_tokens):
    def with_penalty(function):
        def penalized(*arguments, **options):
            loss = function(*arguments, **options).square().sum()
            gradients = torch.autograd.grad(loss, [arguments[i] for i in wanted], create_graph=True)
            return loss + sum(gradient.square().sum() for gradient in gradients)

        return penalized

    options = {
        "wanted": wanted,
        "reduction": reduction,
        "chunk_tokens": chunk_tokens,
        "softcap": 5.0,
        "label_smoothing": 0.1,
    }
    exact = both_passes(with_penalty(plain), head(dtype), dtype=torch.float64, **options)
    for found, expected in zip(
        both_passes(with_penalty(linear_cross_entropy), head(dtype), **options), exact, strict=True
    ):
        assert error(found, expected) < tolerance


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reduction": "max"}, "'reduction'.*mean, sum, none"),
        ({"label_smoothing": 1.5}, "'label_smoothing' is 1.5"),
        ({"softcap": 0}, "'softcap' is 0"),
        ({"softcap": float("nan")}, "'softcap' is nan"),
        ({"ignore_index": 0.5}, "'ignore_index' is 0.5"),
        ({"chunk_tokens": 0}, "'chunk_tokens'"),
        ({"target": torch.zeros(3, 15)}, "'target' is float32"),
        ({"target": torch.zeros(15, 3, dtype=torch.int64)}, "one class for each token"),
        ({"weight": torch.zeros(203, 41)}, "41 columns"),
        ({"weight": torch.zeros(203, 40).half()}, "one type"),
        ({"weight": torch.zeros(0, 40), "bias": None}, "no rows"),
        ({"bias": torch.zeros(202)}, "'bias'"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = dict(zip(("x", "weight", "target", "bias"), head(), strict=True))
    with pytest.raises((TypeError, ValueError), match=f"linear_cross_entropy: .*{message}"):
        linear_cross_entropy(**arguments | change)
