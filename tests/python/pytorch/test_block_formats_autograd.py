"""MX and packed weights, and `batch_invariant`, in autograd, `gemmsmith.torch`, torch.compile and torch.export."""

import io

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from formats.test_block_formats_api import checkpoint  # noqa: E402
from formats.test_quantized_api import to_torch  # noqa: E402
from test_quantized_autograd import (  # noqa: E402, F401
    assert_identical,
    assert_same_gradients,
    device,
    fresh_compiler,
    integers,
    leaf,
    tensors_in,
)

from gemmsmith.torch import linear, mlp  # noqa: E402

# ruff: noqa: F811

M, K, N, E = 24, 96, 64, 3


def weight(kind, *leading, k=K):
    """(..., k) as a checkpoint has it, and its real values in float64."""
    where = torch.empty(0).device
    values, scales, real = (to_torch(x, where) for x in checkpoint("mxfp8" if "8" in kind else "mxfp4", *leading, k=k))
    w = real.bfloat16() if "plain" in kind else gs.Quantized(values, scales)
    return gs.pack(w.mT).mT if "packed" in kind else w, real.double()


def long(*values):
    return [pytest.param(value, marks=pytest.mark.long) for value in values]


@pytest.mark.parametrize("kind", ["packed mxfp4", *long("mxfp4", "mxfp8", "packed plain")])
@pytest.mark.parametrize("form", ["dense", "ragged", "gathered", *long("both", "batched", "concat")])
def test_the_gradient_of_the_input(device, form, kind):
    x, (w, real) = leaf(M, K), weight(kind, E, N)
    offsets, gather = torch.tensor([0, 5, 5, M]), torch.arange(M) // 2
    rows = x.double()[gather] if form in ("gathered", "both") else x.double()
    options = {"gather": gather} if form in ("gathered", "both") else {}
    if form in ("ragged", "both"):
        found = gs.matmul(x, w.mT, offsets=offsets, **options)
        expected = torch.cat([rows[:5] @ real[0].T, rows[5:] @ real[2].T])
    elif form == "batched":
        found, expected = gs.matmul(x, w.mT), rows @ real.mT
    elif form == "concat":
        found, expected = gs.matmul(x, gs.concat((w[0], w[2]), 0).T), rows @ real[::2].flatten(0, 1).T
    else:
        found, expected = gs.matmul(x, w[1].T, **options), rows @ real[1].T
    assert_same_gradients(found, expected, (x,))


def test_gradients_beside_an_mx_a_and_an_mx_vector():
    (a, real_a), (vector, real_vector), w = weight("mxfp4", M), weight("mxfp4"), leaf(N, K)
    assert_same_gradients(gs.matmul(a, w.T), real_a @ w.double().T, (w,))
    assert_same_gradients(gs.matmul(vector, w.T), real_vector @ w.double().T, (w,))
    assert_same_gradients(gs.matmul(w, vector), w.double() @ real_vector, (w,))


def test_pack_refuses_a_weight_that_wants_a_gradient():
    with pytest.raises(RuntimeError, match="pack: 'b' requires grad"):
        gs.pack(leaf(K, N))
    with torch.no_grad():
        packed = gs.pack(torch.ones(K, N, requires_grad=True))
    assert not gs.matmul(torch.ones(M, K), packed).requires_grad


@pytest.mark.parametrize("kind", ["mxfp4", "packed mxfp8", "packed plain"])
def test_linear_and_mlp(kind):
    x, bias, (first, real), (down, real_down) = leaf(2, M, K), leaf(N), weight(kind, 2, N), weight(kind, K, k=N)
    assert_same_gradients(linear(x, first[1], bias, main_grad=True), x.double() @ real[1].T + bias, (x, bias))
    found = mlp(x, first[0], first[1], down, up_bias=bias, activation="relu")
    expected = ((x.double() @ real[0].T).relu() * (x.double() @ real[1].T + bias)) @ real_down.T
    cotangent = integers(2, M, K)
    gradients = [torch.autograd.grad(y, (x, bias), cotangent.to(y.dtype)) for y in (found, expected)]
    for ours, theirs in [(found, expected), *zip(*gradients, strict=True)]:
        assert (ours - theirs).norm() <= 2**-7 * theirs.norm()  # Four roundings to bfloat16 at most.


narrowed = gs.fuse(lambda acc: (gs.quantize(gs.relu(acc), "mxfp8"), acc, gs.quantize(acc, "mxfp4")))


class Block(torch.nn.Module):
    """Has MX tensors and packed weights in every place where one can be."""

    def __init__(self):
        super().__init__()
        self.up, self.down = weight("packed mxfp4", N)[0], weight("mxfp8", K, k=N)[0]
        self.pair = gs.pack(gs.concat((integers(K, N), integers(K, N)), 1))
        experts = weight("mxfp4", E, N)[0]
        self.register_buffer("blocks", experts.values.view(E, N, -1, 16))
        self.register_buffer("scales", experts.scales)

    def forward(self, x, w):
        h, y, h4 = narrowed(x, w.T, batch_invariant=True)
        experts, x4 = gs.Quantized(self.blocks, self.scales, format="mxfp4"), gs.quantize(x, "mxfp4")
        y = gs.matmul(x, experts[1].T, bias=y + gs.matmul(x, self.pair, activation="reglu"))
        y = linear(y, self.down) + mlp(x, w, self.up, self.down, activation="relu")
        return y, h, h4, x4, x4.dequantize(), gs.matmul(h4, self.down.T)


def assert_same_block(traced, block, rows):
    x, w = leaf(rows, K), weight("packed mxfp4", N)[0]
    found, expected = traced(x, w), block(x, w)
    assert_identical(found, expected)
    ours, theirs = (torch.autograd.grad(y[0].sum(), x)[0].float() for y in (found, expected))
    assert (ours - theirs).norm() <= 2**-7 * theirs.norm()  # Four terms, added in bfloat16 in either order.


@pytest.mark.long
def test_compile():
    block = Block()
    assert_same_block(torch.compile(block, fullgraph=True, backend="aot_eager"), block, M)


@pytest.mark.long
def test_compile_with_inductor_and_dynamic_sizes(device):
    block = Block()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    assert_same_block(compiled, block, M)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_block(compiled, block, M + 5)


def test_compile_with_out_and_pack():
    x, w = integers(M, K), weight("mxfp4", N)[0]

    def step(x, first, second):
        gs.quantize(x, "mxfp4", out=first)
        return first, narrowed(first, gs.pack(w.T), out=(second, None, None))

    def fresh():
        return gs.quantize(torch.zeros(M, K), "mxfp4"), gs.quantize(torch.zeros(M, N), "mxfp8")

    assert_identical(torch.compile(step, fullgraph=True, backend="aot_eager")(x, *fresh()), step(x, *fresh()))


@pytest.mark.filterwarnings("ignore:No complete tensor found")
@pytest.mark.parametrize("strict", [False, *long(True)])
def test_export(strict):
    block, file = Block(), io.BytesIO()
    torch.export.save(torch.export.export(block, (leaf(M, K), weight("packed mxfp4", N)[0]), strict=strict), file)
    program = torch.export.load(file)
    assert_same_block(program.module(), block, M)
    first = next(node for node in program.graph.nodes if node.target is torch.ops.gemmsmith.fused.default)
    assert "batch_invariant=1" in first.args[0]


@pytest.mark.parametrize("shape", [(2, M, K), (K,)])
def test_traced_results_have_the_real_layout(shape):
    from torch._subclasses import FakeTensorMode

    def layouts():
        x = torch.zeros(shape)
        results = gs.quantize(x, "mxfp4"), gs.quantize(x, "mxfp8_e5m2"), narrowed(x, torch.zeros(K, 70))
        return [(t.shape, t.stride(), t.dtype) for t in tensors_in(results)]

    with FakeTensorMode():
        traced = layouts()
    assert traced == layouts()


def test_batch_invariant_reaches_the_engine_beside_autograd():
    with pytest.raises(ValueError, match="batch_invariant"):
        gs.matmul(leaf(M, K), leaf(K, N), k_offsets=torch.tensor([0, K]), batch_invariant=True)
    x, (w, real) = leaf(M, K), weight("mxfp4", N)
    assert_same_gradients(gs.matmul(x, w.T, batch_invariant=True), x.double() @ real.T, (x,))
