"""Sparse operands in products, expert layers, autograd and compiled graphs.

Operands are multiples of 1/8, so sums are exact, and a sparse call must equal the same call on the expanded operand.
"""

import functools

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from support.compat import assert_near, assert_rounded, on_both, sweep, wide  # noqa: E402

import gemmsmith.torch as gst  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*torch.jit.script.*:DeprecationWarning")
compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


def sparse(weight):
    return gs.sparse24(weight, prune=True)


def expanded(operand):
    if isinstance(operand, gs.Concat):
        return gs.concat([part.to_dense() for part in operand.parts], operand.axis)
    return operand.to_dense() if isinstance(operand, gs.Sparse24) else operand


def real(operand):
    if isinstance(operand, gs.Concat):
        return torch.cat([real(part) for part in operand.parts], operand.axis)
    operand = expanded(operand)
    return wide(operand.to("cpu").dequantize() if isinstance(operand, gs.Quantized) else operand)


def integers(make, *shape):
    return (make(*shape) * 8).to(torch.int8)


def scaled(make, *shape, scales, block=None, zero_point=None):
    return gs.Quantized(integers(make, *shape), make(*scales).float(), block=block, zero_point=zero_point)


def joined(*weights):
    return gs.concat([sparse(weight) for weight in weights], -1)


FP8 = torch.float8_e4m3fn
PRODUCTS = {
    "b": lambda m: (m(37, 200), sparse(m(200, 45))),
    "a": lambda m: (sparse(m(200, 45)).T, m(200, 37)),
    "one_column": lambda m: (m(5, 4), sparse(m(4, 1))),
    "vector_a": lambda m: (m(72), sparse(m(72, 9))),
    "vector_b": lambda m: (sparse(m(72, 9)).T, m(72)),
    "several_tiles": lambda m: (m(300, 1100), sparse(m(1100, 531))),
    "split_k": lambda m: (m(40, 9004), sparse(m(9004, 33))),
    "no_k": lambda m: (m(3, 0), sparse(m(0, 5))),
    "no_rows": lambda m: (m(0, 8), joined(m(8, 3), m(8, 2))),
    "float16": lambda m: (m(9, 72, dtype=torch.float16), sparse(m(72, 7, dtype=torch.float16))),
    "fp8": lambda m: (m(9, 136, dtype=FP8), sparse(m(136, 7, dtype=FP8))),
    "fp8_beside_bfloat16": lambda m: (m(9, 136), sparse(m(136, 7, dtype=FP8))),
    "bfloat16_beside_int8": lambda m: (integers(m, 9, 136), sparse(m(136, 7))),
    "int8": lambda m: (integers(m, 9, 2100), sparse(integers(m, 2100, 7))),
    "batches": lambda m: (m(2, 1, 5, 68), sparse(m(3, 68, 7))),
    "shared_b": lambda m: (m(4, 5, 68), sparse(m(68, 7))),
    "batched_a_and_shared_b": lambda m: (sparse(m(3, 64, 5)).mT, m(64, 7)),
    "single_rows_of_a": lambda m: (sparse(m(3, 64, 1)).mT, m(64, 7)),
    "every_other_matrix": lambda m: (m(5, 68), sparse(m(5, 68, 7))[1::2]),
    "column_scales": lambda m: (m(9, 72), sparse(scaled(m, 72, 7, scales=(1, 7)))),
    "block_scales": lambda m: (
        scaled(m, 9, 300, scales=(9, 3), block=(1, 128)),
        sparse(scaled(m, 300, 7, scales=(3, 2), block=(128, 4))),
    ),
    "scaled_a": lambda m: (sparse(scaled(m, 300, 7, scales=(3, 7), block=(128, 1))).T, m(300, 5)),
    "zero_point_of_a": lambda m: (scaled(m, 9, 72, scales=(9, 1), zero_point=3), sparse(integers(m, 72, 7))),
    "zero_point_of_b": lambda m: (sparse(integers(m, 72, 7)).T, scaled(m, 72, 9, scales=(), zero_point=-2)),
    "concat_odd_even": lambda m: (m(9, 136), joined(m(2, 136, 5), m(2, 136, 4))),
    "concat_odd_odd": lambda m: (m(9, 136), joined(m(136, 1), m(136, 3))),
    "concat_empty": lambda m: (m(9, 136), joined(m(136, 0), m(136, 3))),
    "concat_scaled": lambda m: (m(9, 72), joined(scaled(m, 72, 5, scales=(1, 5)), scaled(m, 72, 2, scales=()))),
    "a_and_dense_concat": lambda m: (sparse(m(72, 9)).T, gs.concat((m(72, 5), m(72, 2)), -1)),
}


@sweep("name", PRODUCTS, on_gpu=["b", "a", "zero_point_of_a", "concat_odd_even"])
def test_products(device, make, name):
    a, b = PRODUCTS[name](make)
    expected = real(a) @ real(b)
    assert_rounded(gs.matmul(a, b, out_dtype="float32"), expected)
    if device == "cpu" and expected.dim() > 1:
        assert_rounded(gs.matmul(a, b, out=torch.empty(expected.mT.shape).mT), expected)


GATED = {
    "halves": lambda m: (sparse(m(136, 12)), "halves"),
    "odd_halves": lambda m: (sparse(m(2, 136, 10)), "halves"),
    "single_columns": lambda m: (sparse(m(136, 2)), "halves"),
    "pairs": lambda m: (sparse(m(136, 10)), "pairs"),
    "concat": lambda m: (joined(m(136, 5), m(136, 5)), "halves"),
    "uneven_concat": lambda m: (joined(m(136, 3), m(136, 7)), "halves"),
    "concat_in_pairs": lambda m: (joined(m(136, 5), m(136, 5)), "pairs"),
    "scaled": lambda m: (sparse(scaled(m, 136, 10, scales=(2, 10), block=(128, 1))), "halves"),
}


@sweep("name", GATED, on_gpu=["odd_halves"])
def test_gating(device, make, name):
    a, (b, layout) = make(9, 136), GATED[name](make)
    z = real(a) @ real(b)
    gate, up = z.chunk(2, -1) if layout == "halves" else (z[..., ::2], z[..., 1::2])
    assert_near(gs.matmul(a, b, activation="reglu", gate_layout=layout, out_dtype="float32"), gate.relu() * up)


def test_ragged_rows_with_a_gather(make):
    a, b = make(6, 72), sparse(make(3, 72, 7))
    options = {"offsets": torch.tensor([0, 4, 4, 9]), "gather": torch.tensor([5, 0, -1, 2, 2, 1, 3, 4, 0, 1])}
    assert torch.equal(gs.matmul(a, b, **options), gs.matmul(a, b.to_dense(), **options))


@pytest.mark.parametrize("is_left", [False, True])
def test_batch_invariance(is_left):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(shape, generator=generator).bfloat16() for shape in ((300, 1100), (1100, 70)))

    def product(rows):
        operands = (sparse(rows.T).T, b) if is_left else (rows, sparse(b))
        return gs.matmul(*operands, batch_invariant=True, out_dtype="float32")

    whole = product(a)
    for rows in (slice(0, 1), slice(250, 270)):
        assert torch.equal(product(a[rows]), whole[rows])


def test_plans_tell_sparse_operands_from_dense_ones(make):
    a, b = make(8, 8), sparse(make(8, 8))
    for right in (b.to_dense(), b, b.to_dense()):
        assert_rounded(gs.matmul(a, right), real(a) @ real(b))
    assert [step.config for step in gs.explain(a, b).steps] == ["cpu-eigen"]


OFFSETS = torch.tensor([0, 4, 8])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda m, s: gs.matmul(s, m(8, 8)), ValueError, r"'a' .* along axis -2, .* sparse24\(a.mT\).mT"),
        (lambda m, s: gs.matmul(m(8, 8), s.T), ValueError, r"'b' .* along axis -1, .* sparse24\(w.mT\)"),
        (lambda m, s: gs.matmul(s.T, s), ValueError, "both 2:4 sparse"),
        (lambda m, s: gs.matmul(m(8, 8), s, k_offsets=OFFSETS), ValueError, "'k_offsets' operands must be dense"),
        (lambda m, s: gs.matmul(s.T, m(2, 8, 8), offsets=OFFSETS), ValueError, "with 'offsets' only 'b'"),
        (lambda m, s: gs.matmul(s.T, m(8, 8), gather=OFFSETS), ValueError, "with 'gather' only 'b'"),
        (lambda m, s: gs.matmul(m(8, 16), gs.concat((s, s), 0)), ValueError, "only be joined along N"),
        (lambda m, s: gs.matmul(s.T, gs.concat((m(4, 8), m(4, 8)), 0)), ValueError, "only be joined along N"),
        (lambda m, s: gs.concat((s, m(8, 8)), 1), TypeError, "one part is sparse"),
        (lambda m, s: gs.matmul(m(8, 8).float(), sparse(integers(m, 8, 8))), TypeError, "other operand is float32"),
        (lambda m, s: gs.matmul(gs.quantize(m(8, 8), "mxfp8"), s), TypeError, "other operand is mxfp8"),
        (lambda m, s: gs.matmul(scaled(m, 8, 8, scales=(1, 8)), s), ValueError, "with a sparse operand that must be"),
        (lambda m, s: gs.matmul(m(8, 8), m(8, 8), bias=s), TypeError, "'bias' is a Sparse24"),
        (lambda m, s: gs.matmul(m(8, 8), m(8, 8), out=s), TypeError, "'out' is a Sparse24"),
        (lambda m, s: gs.matmul(m(8, 8), s, out=s._values), ValueError, "'out' shares memory with 'b'"),
        (
            lambda m, s: gs.matmul(m(4, 8), s, out=s._positions.view(torch.float32).view(4, 8)),
            ValueError,
            "shares memory with 'b.positions'",
        ),
        (
            lambda m, s: gs.matmul(m(8, 8), joined(integers(m, 8, 2), scaled(m, 8, 2, scales=()))),
            ValueError,
            "one part has scales",
        ),
    ],
)
def test_refusals(make, call, error, words):
    with pytest.raises(error, match=words):
        call(make, sparse(make(8, 8)))


@gs.fuse
def biased(acc, bias):
    return gs.relu(acc + bias)


def assert_same_as_dense(function, tensors, operands, traced=None):
    """`function` takes `tensors`, which get gradients, and then `operands`."""
    results = []
    for run, given in ((traced or function, operands), (function, [expanded(x) for x in operands])):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        y = run(*leaves, *given)
        results.append([y, *torch.autograd.grad(y, leaves, torch.ones_like(y))])
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert_near(actual, wide(expected))


def layer(x, weights, w_in, w_out, **options):
    ids = torch.arange(weights.numel(), device=x.device).view(weights.shape) % 4 - 1
    return gs.moe(x, ids, weights, w_in, w_out, activation="reglu", **options)


GRADIENTS = {
    "b": lambda m: (lambda x, bias, w: biased(x, w, bias), [m(2, 9, 72), m(7)], [sparse(m(72, 7))]),
    "a": lambda m: (lambda x, bias, w: biased(w, x, bias), [m(72, 9), m(9)], [sparse(m(72, 7)).T]),
    "scaled_a": lambda m: (lambda x, w: gs.matmul(w, x), [m(72, 9)], [sparse(scaled(m, 72, 7, scales=(7,))).T]),
    "scaled": lambda m: (gs.matmul, [m(9, 136)], [sparse(scaled(m, 136, 7, scales=(2, 7), block=(128, 1)))]),
    "concat": lambda m: (lambda x, w: gs.matmul(x, w, activation="reglu"), [m(9, 8)], [joined(m(8, 3), m(8, 3))]),
    "ragged": lambda m: (lambda x, w: gs.matmul(x, w, offsets=OFFSETS), [m(9, 72)], [sparse(m(2, 72, 7))]),
    "linear": lambda m: (gst.linear, [m(9, 72)], [sparse(m(72, 7)).T]),
    "mlp": lambda m: (gst.mlp, [m(9, 8)], [sparse(m(8, 12)).T, sparse(m(8, 12)).T, sparse(m(12, 8)).T]),
    "moe": lambda m: (layer, [m(9, 16), m(9, 2)], [sparse(m(3, 16, 16)), sparse(m(3, 8, 16))]),
    "moe_with_concat": lambda m: (layer, [m(9, 16), m(9, 2)], [joined(m(3, 16, 8), m(3, 16, 8)), m(3, 8, 16)]),
    "moe_in_8_bits": lambda m: (
        functools.partial(layer, quantize_activations="int8"),
        [m(9, 256), m(9, 2)],
        [
            sparse(scaled(m, 3, 256, 16, scales=(3, 2, 1), block=(128, 128))),
            sparse(scaled(m, 3, 8, 256, scales=(3, 1, 256))),
        ],
    ),
}


@sweep("name", GRADIENTS, on_gpu=["b"])
def test_gradients_pass_through(device, make, name):
    assert_same_as_dense(*GRADIENTS[name](make))


@pytest.mark.parametrize(
    "name",
    [x if x in ("a", "scaled", "moe") else pytest.param(x, marks=pytest.mark.long) for x in GRADIENTS],
)
def test_compiled_calls(make, name):
    torch.compiler.reset()
    function, tensors, operands = GRADIENTS[name](make)
    assert_same_as_dense(function, tensors, operands, compiled(lambda *x: function(*x), dynamic=name == "scaled"))


def test_converting_inside_a_graph(make):
    def function(x, weight):
        operand = sparse(weight)
        return gs.matmul(x, operand), operand.to_dense()

    x, weight = make(5, 72), make(72, 7)
    assert all(map(torch.equal, compiled(function)(x, weight), function(x, weight)))


def test_export(make):
    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            return gs.matmul(x, weight)

    x, first, second = make(5, 72), *(sparse(scaled(make, 72, 7, scales=(7,))) for _ in range(2))
    assert torch.equal(torch.export.export(Layer(), (x, first)).module()(x, second), gs.matmul(x, second))


def test_autocast_converts_both_operands(make):
    x, weight = make(5, 72).float(), sparse(make(72, 7, dtype=torch.float16))
    with torch.autocast("cpu", torch.bfloat16):
        y = gs.matmul(x, weight)
    assert y.dtype == torch.bfloat16
    assert_rounded(y, real(x) @ real(weight))


@on_both
def test_an_expert_layer(device, make):
    _, tensors, weights = GRADIENTS["moe"](make)
    on_cpu = [x.cpu() for x in (*tensors, *map(expanded, weights))]
    assert_near(layer(*tensors, *weights), wide(layer(*on_cpu)))


def test_an_expert_layer_names_its_own_arguments(make):
    x, weights, w_in = make(9, 32), make(9, 2), sparse(integers(make, 3, 32, 64))
    with pytest.raises(ValueError, match=r"moe: 'w_out' is .* sparse along axis -1"):
        layer(x, weights, w_in, sparse(make(3, 32, 32)).mT)
    with pytest.raises(TypeError, match="moe: 'x' is float32 and 'w_in' is 2:4 sparse"):
        layer(x.float(), weights, w_in, integers(make, 3, 32, 32))
    with pytest.raises(ValueError, match="moe: 'w_out' is a concat along K"):
        layer(x, weights, w_in, gs.concat([sparse(make(3, 16, 32))] * 2, -2))
    with pytest.raises(ValueError, match="moe: 'quantize_activations' is mxfp8 and 'w_in' is 2:4 sparse"):
        layer(x, weights, w_in, integers(make, 3, 32, 32), quantize_activations="mxfp8")
