"""The graph rewriting of torch.compile(backend="gemmsmith"), with eager mode in Inductor's place."""

import random

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from support.compiler import Rewritten, assert_close, check  # noqa: E402
from support.torch_twin import TOLERANCE  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.sparse._semi_structured_conversions import sparse_semi_structured_from_dense_cutlass  # noqa: E402

from gemmsmith.torch._compiler import fusion_pass  # noqa: E402

F = torch.nn.functional
M, K, N = 24, 16, 32
BF16 = torch.bfloat16


def randn(*shapes, dtype=torch.float32, grad=False):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_(grad) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(BF16, marks=pytest.mark.long)])
def test_a_gelu_layer_forward_and_backward(dtype):
    def layer(x, w1, b1, w2):
        return x + F.linear(F.gelu(F.linear(x, w1, b1), approximate="tanh"), w2)

    forward, backward = check(layer, *randn((2, M, K), (N, K), (N,), (K, N), dtype=dtype, grad=True))
    assert "fused 2 of 2" in forward and "tanh" in forward
    assert "fused 2 of 4" in backward


def test_gate_and_up_are_one_call_for_any_number_of_rows():
    def mlp(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    ours = Rewritten(mlp)
    for batch, rows in (2, M), (3, 7):
        x, *weights = randn((batch, rows, K), (N, K), (N, K), (K, N), dtype=BF16, grad=True)
        torch._dynamo.mark_dynamic(x, (0, 1))
        forward, backward = ours.check(x, *weights)
    assert " and mm_1" in forward and "fused 2 of 6" in backward


def int8():
    """cuBLAS multiplies int8 only if both operands are K-major."""
    a, b = ((20 * x).to(torch.int8) for x in randn((M, 2 * K), (N, 2 * K)))
    return a, b.T


def scaled():
    """On the CPU, PyTorch has only one scale for each tensor."""
    a, b, scale_a, scale_b, bias = randn((M, K), (N, K), (), (), (N,))
    return a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).T, scale_a, scale_b, bias.to(BF16)


def grouped(a, b):
    return *randn(a, b, b, dtype=BF16), torch.tensor([8, 8, 24], dtype=torch.int32)


def nans(*shapes):
    *others, last = randn(*shapes)
    return *others, last * torch.nan


def masked(a, b, c):
    y = a @ b
    keep = (y > 0.1) & ~(c >= y)
    return torch.where(keep, y, 0.0).clamp(max=3) / 2, keep


def mutates(a, b, c):
    y = (a @ b).relu() + c
    c.mul_(2)
    return y + c


DENSE = (M, K), (K, N)
FUSED = {
    "addmm": (lambda a, b, c: torch.addmm(c, a, b, alpha=0.5, beta=-2).tanh(), lambda: randn(*DENSE, (M, 1))),
    "beta=0": (lambda a, b, c: torch.addmm(c, a, b, beta=0).relu(), lambda: nans(*DENSE, (N,))),
    "baddbmm": (lambda a, b, c: torch.baddbmm(c, a, b).sigmoid(), lambda: randn((3, M, K), (3, K, N), (M, N))),
    "batched pair": (lambda a, b, c: (a @ b).relu() * (a @ c), lambda: randn((3, M, K), (3, K, N), (3, K, N))),
    "int_mm": (
        lambda a, b, s: ((torch._int_mm(a, b) - 3) * s).to(BF16),
        lambda: (*int8(), *randn((N,))),
    ),
    "scaled_mm": (lambda *x: torch._scaled_mm(*x, out_dtype=BF16).relu(), scaled),
    "grouped rows": (
        lambda a, b, c, ends: torch._grouped_mm(a, b, ends).relu() * torch._grouped_mm(a, c, ends),
        lambda: grouped((M, K), (3, K, N)),
    ),
    "grouped k": (lambda a, b, _, ends: torch._grouped_mm(a, b, ends) + 1, lambda: grouped((K, M), (M, N))),
    "masks": (masked, lambda: randn(*DENSE, (N,), dtype=BF16)),
    "rows": (lambda a, b, s, c: (a @ b) * s + c, lambda: randn((2, M, K), (K, N), (2, M, 1), (1, 1, N))),
    "mutation": (mutates, lambda: randn(*DENSE, (M, N))),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", FUSED)
def test_is_fused(name, device):
    function, arguments = FUSED[name]
    (report,) = check(function, *[x.to(device) for x in arguments()])
    assert "\n  fused" in report and "\n  left" not in report


def softmax_numerator(a, b):
    y = a @ b
    return y - y.amax(-1, keepdim=True)


LEFT = {
    "its a is float64": (lambda a, b: (a @ b).relu(), lambda: randn(*DENSE, dtype=torch.float64)),
    "sin is no step": (lambda a, b: (a @ b).sin(), lambda: randn(*DENSE)),
    "comes after the product": (softmax_numerator, lambda: randn(*DENSE)),
    "only some of the axes": (lambda a, b, c: a @ b + c, lambda: randn((2, M, K), (K, N), (M, N))),
    "number of rows or columns": (lambda a, b, c: a @ b + c, lambda: randn(*DENSE, (2, M, N))),
    "not contiguous": (lambda a, b, c: c.T + a @ b, lambda: randn(*DENSE, (N, M))),
    "rules for int8": (lambda a, b: torch._int_mm(a, b).to(torch.int8), int8),
    "would cost more": (lambda a, b: (a @ b).float().exp().sum(), lambda: randn(*DENSE, dtype=BF16)),
    "past the last group": (
        lambda a, b, _, ends: torch.where(a[:, :1] > 0, torch._grouped_mm(a, b, ends), 1.0),
        lambda: grouped((M, K), (3, K, N)),
    ),
}


@pytest.mark.parametrize("reason", LEFT)
def test_is_left_with_its_reason(reason):
    function, arguments = LEFT[reason]
    (report,) = check(function, *arguments())
    assert "fused 0 of 1" in report and reason in report


def test_an_epilogue_ends_at_its_limits():
    def many(a, b, *terms):
        results = [a @ b]
        for term in terms:
            results.append(results[-1] * term)
        return results

    (report,) = check(many, *randn(*DENSE, *[(N,)] * 9))
    assert "fused 1 of 1" in report and "the epilogue is full" in report


def test_a_weight_may_start_at_any_byte():
    a, b = randn(*DENSE)
    mapped = torch.frombuffer(bytearray(1 + b.nbytes), dtype=b.dtype, offset=1).view(b.shape).copy_(b)
    assert_close(Rewritten(lambda a, b: (a @ b).relu()).compiled(a, mapped), (a @ b).relu(), TOLERANCE[b.dtype])


def without_eager_mode(function, *arguments):
    """For a product that PyTorch cannot run on the CPU."""
    module = make_fx(function, tracing_mode="fake")(*arguments)
    fusion_pass.FusionPass()(module.graph)
    module.recompile()
    return module(*arguments)


def test_scales_of_rows_and_columns():
    (a, b, *_), scales = scaled(), randn((M, 1), (1, N))
    result = without_eager_mode(lambda *x: torch._scaled_mm(*x, out_dtype=BF16), a, b, *scales)
    assert_close(result, ((a.float() * scales[0]) @ (b.float() * scales[1])).to(BF16), TOLERANCE[BF16])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("rows", "columns"), [(1, 128), (1, 1), (128, 1)])
def test_scales_of_blocks(rows, columns, device):
    a, b, *scales = (x.to(device) for x in randn((256, 512), (384, 512), (4, 256 // rows), (384 // columns, 4)))
    a, b, scales = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).T, [x.T for x in scales]
    result = without_eager_mode(lambda *x: torch._scaled_mm(*x, out_dtype=BF16).relu(), a, b, *scales)
    real_a, real_b = (
        x.double() * torch.kron(scale.contiguous(), scale.new_ones(block))
        for x, scale, block in zip((a, b), scales, [(rows, 128), (128, columns)], strict=True)
    )
    assert_close(result, (real_a @ real_b).relu().to(BF16), TOLERANCE[BF16])


def test_the_sparse_product():
    weight, x, bias = randn((64, 32), (64, 16), (32,), dtype=BF16)
    dense = gs.sparse24(weight, prune=True).to_dense().T.contiguous()
    arguments = bias, *sparse_semi_structured_from_dense_cutlass(dense), x
    result = without_eager_mode(lambda *x: torch._sparse_semi_structured_addmm(*x).relu(), *arguments)
    assert_close(result, (dense @ x + bias[:, None]).relu(), TOLERANCE[BF16])


@pytest.mark.parametrize(("times", "outcome"), [((1, 2), "fused 1 of 1"), ((2, 1), "fused 0 of 1")])
def test_the_loser_of_a_contest_is_dropped(monkeypatch, times, outcome):
    monkeypatch.setattr(fusion_pass, "contest", lambda rewrite: times)
    ours = Rewritten(lambda a, b, c: a @ b + c, is_tuning=True)
    (report,) = ours.check(*randn((2, M, K), (K, N), (2, M, N)))
    assert outcome in report and "against Inductor's" in report
    assert ("gemmsmith" in ours.code) == (times[0] < times[1])


STEPS = [
    lambda x, y: x + y,
    lambda x, y: torch.sub(x, y, alpha=0.5),
    lambda x, y: x * y.tanh(),
    lambda x, y: x / (1 + y**2),
    lambda x, y: torch.where(y > 0.25, x, -1.5),
    lambda x, y: torch.maximum(x, y / 3),
    lambda x, y: F.silu(x) * y,
    lambda x, y: F.gelu(x) + F.leaky_relu(y),
    lambda x, y: (x.abs() + 1).rsqrt() - (y.abs() + 1).log(),
    lambda x, y: 1 - x.clamp(-1, 2) + y.sigmoid(),
    lambda x, y: (x.reshape(-1, K) + y.expand_as(x).reshape(-1, K).relu()).view(x.shape),
    lambda x, y: x - x.mean(-1, keepdim=True) + y.sin(),
    lambda x, y: x.flip(0) + y,
]


@pytest.mark.long
@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed):
    draw = random.Random(seed)
    program = [
        (draw.choice([None, None, *STEPS][: draw.choice([3, 99])]), *draw.sample(range(99), 2)) for _ in range(9)
    ]

    def function(x, w0, w1, *others):
        values = [x, x @ w0 / 4]
        for step, i, j in program:
            first, operands = values[-1 - i % 2], [*others, *values, *values]
            values.append(step(first, operands[j % len(operands)]) if step else values[i % 2] @ (w0, w1)[j % 2] / 4)
        return values[-1], values[-2], values[2 + seed % 7]

    shapes = (3, 5, K), (K, K), (K, K), (K,), (3, 5, 1), (5, K), (3, 5, K), ()
    arguments = randn(*shapes, grad=seed % 4 > 0)
    if seed % 3 == 0:
        torch._dynamo.maybe_mark_dynamic(arguments[0], (0, 1))
    check(function, *arguments)
