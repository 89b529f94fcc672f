"""`gs.parts`, and products that share a launch: against the same products, each in a call of its own."""

import re

import pytest

torch = pytest.importorskip("torch")

from support.architectures import emulating  # noqa: E402

import gemmsmith as gs  # noqa: E402

WIDTHS = (1024, 136, 264)
FORMULAS = {
    "inputs and types": ("p + bias", "cast(q * 2, bfloat16)", "r * x + column()"),
    "halves and reductions": ("halves(p)[0] - 2 * halves(p)[1]", "sum(q, axis=-1)", "sum(r * x, axis=-2)"),
    "kept results": ("relu(p) * p * bias", "q * q", "r * r * x"),
    "passes": ("p * amax(p + bias, axis=-1, keepdims=True)", "join_heads(heads(q, 8) * 3)", "r - sum(r * x)"),
}


def integers(*shape, dtype=torch.float32, device="cpu"):
    """Products of these are exact."""
    return torch.randint(-2, 3, shape, device=device).to(dtype)


def fused(formulas, order=(0, 1, 2)):
    return gs.fuse(f"inputs bias, x\np, q, r = parts(acc, 3)\nreturn {', '.join(formulas[i] for i in order)}")


def apart(formulas, a, weights, *inputs, **options):
    functions = [gs.fuse(f"inputs bias, x\n{name} = acc\nreturn {x}") for name, x in zip("pqr", formulas, strict=True)]
    used = [
        [x if name in formula else 0 for name, x in zip(("bias", "* x"), inputs, strict=True)] for formula in formulas
    ]
    return [f(a, w, *own, **options) for f, w, own in zip(functions, weights, used, strict=True)]


def assert_same(ours, expected):
    for x, y in zip(ours, expected, strict=True):
        torch.testing.assert_close(x, y, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("frozen", [(), (0, 1, 4), (0, 2, 3, 5)], ids=["none frozen", "first frozen", "others frozen"])
@pytest.mark.parametrize("name", FORMULAS)
def test_results_and_two_derivatives(name, frozen):
    tensors = [integers(5, 3), *(integers(3, n) for n in (6, 8, 4)), integers(6), integers(5, 4)]
    found = []
    for is_whole in True, False:
        a, *weights, bias, x = leaves = [t.clone().requires_grad_(i not in frozen) for i, t in enumerate(tensors)]
        if is_whole:
            third, first, second = fused(FORMULAS[name], (2, 0, 1))(a, gs.concat(weights, -1), bias, x)
        results = [first, second, third] if is_whole else apart(FORMULAS[name], a, weights, bias, x)
        found.append(list(results))
        for _ in range(2):
            torch.manual_seed(1)
            loss = sum((y * integers(*y.shape)).sum() for y in results)
            if not loss.requires_grad:
                break
            wanted = [t for t in leaves if t.requires_grad]
            results = torch.autograd.grad(loss, wanted, create_graph=True, materialize_grads=True)
            found[-1] += results
    assert_same(*found)


def test_ragged_rows_and_quantized_outputs():
    formulas = "p + bias", "quantize(q, int8, block=(1, -1))", "r"
    a, weights, offsets = integers(9, 16), [integers(2, 16, n) for n in (6, 8, 4)], torch.tensor([0, 3, 7])
    ours = fused(formulas)(a, gs.concat(weights, -1), integers(1) * 0 + 1, 0, offsets=offsets)
    expected = apart(formulas, a, weights, 1, 0, offsets=offsets)
    assert_same(
        [ours[0], ours[1].values, ours[1].scales, ours[2]], [expected[0], *expected[1]._children()[:2], expected[2]]
    )


def test_outputs_of_the_caller_and_their_types():
    a, weights, x = integers(5, 3), [integers(3, n) for n in (4, 8, 4)], integers(5, 4)
    function, b = fused(("p", "q", "r + x"), (2, 1, 0)), gs.concat(weights, -1)
    expected = [a @ weights[2] + x, (a @ weights[1]).half(), a @ weights[0]]
    ours = function(a, b, 0, x, out=(x, None, None), out_dtype=(None, torch.float16, None))
    assert ours[0] is x
    assert_same(ours, expected)
    with pytest.raises(ValueError, match=r"'out\[0\]' shares memory with 'x'"):
        fused(("p + x", "q", "r + x"))(a, b, 0, x, out=(x, None, None))


def test_it_is_compiled_with_symbolic_sizes():
    @gs.fuse
    def scaled(acc):
        first, second = gs.parts(acc, 2)
        return first * 2, second

    compiled = torch.compile(
        lambda a, *weights: scaled(a, gs.concat(weights, 0).T), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for rows, width in (5, 6), (7, 9):
        a, first, second = integers(rows, 4), integers(width, 4), integers(3, 4)
        assert_same(compiled(a, first, second), [a @ first.T * 2, a @ second.T])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "p, q, r = parts(acc, 3)\nreturn p",
            "takes 3 parts, so 'b' must be a concat of that many along N, but it is one of 2",
        ),
        ("p, q = parts(acc, 2)\nreturn p * q", "follows from parts 0 and 1"),
        ("p, q = parts(acc, 2)\nreturn p, acc", "both 'acc' and its parts"),
        ("p, q = parts(acc, 2)\nreturn p + sum(acc)", "both 'acc' and its parts"),
        ("p, q = parts(acc, 2)\nreturn p, row()", "output 1 follows from no part"),
        ("p, q = parts(acc + 1, 2)\nreturn p", "takes 'acc' itself"),
        ("return parts(acc, 9)[0]", "'n' is 9, but must be from 2 to 8"),
        ("p, q = parts(acc, 2)\nreturn p, halves(q)[0]", "part 1: "),
    ],
)
def test_what_does_not_fit_is_refused(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        gs.fuse(text)(integers(2, 4), gs.concat([integers(4, 6), integers(4, 3)], -1))


@pytest.mark.parametrize("b", [lambda w: w, lambda w: gs.concat([w[:2], w[2:]], 0)], ids=["plain", "along k"])
def test_only_a_concat_along_n_has_parts(b):
    with pytest.raises(ValueError, match="but it is no such concat"):
        gs.fuse("return parts(acc, 2)[0]")(integers(2, 4), b(integers(4, 6)))


def operands(rows, kind, device):
    """A, the weights in that kind, the same in bfloat16, and the inputs."""
    a, *plain = (integers(n, 1024, dtype=torch.bfloat16, device=device) for n in (rows, *WIDTHS))

    def stored(w):
        if kind == "fp8 blocks":
            scales = 2 ** integers(-(-len(w) // 48), 8, device=device).clamp(0, 1)
            weight = gs.Quantized(w.to(torch.float8_e4m3fn), scales, block=(48, 128))
            w *= scales.repeat_interleave(48, 0).repeat_interleave(128, 1)[: len(w)]
            return weight.mT
        if kind == "int4":
            nibbles = (w + 8).to(torch.uint8)
            values, scales = nibbles[:, ::2] | nibbles[:, 1::2] << 4, torch.ones_like(w[:, ::128])
            return gs.pack(gs.Quantized(values, scales, block=(1, 128), format="int4").mT)
        return gs.Quantized(w.to(torch.int8), torch.ones_like(w[:, :1])).mT if kind == "int8" else w.mT

    inputs = integers(WIDTHS[0], device=device), integers(rows, WIDTHS[2], device=device)
    return a, [stored(w) for w in plain], [w.mT for w in plain], inputs


LAUNCHES = [
    *[(rows, kind, {}) for rows in (1, 70, 5000) for kind in ("bfloat16", "int4")],
    (300, "bfloat16", {"config": "hopper-coop-128x128-c2x1-dynamic"}),
    (300, "bfloat16", {"config": "hopper-coop-128x128-c1x1-split3"}),
    (70, "bfloat16", {"config": "hopper-pingpong-64x64-c1x1-kcluster-split2"}),
    (300, "bfloat16", {"config": "portable-64x64-w2x2-split2"}),
    (20, "int8", {"config": "thin-16x32-w8"}),
    (20, "int8", {"config": "narrow-16x128-c1x1-split2"}),
    (3, "fp8 blocks", {}),
    (300, "fp8 blocks", {}),
    (300, "int4", {"batch_invariant": True}),
]


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("name", ["inputs and types", "halves and reductions"])
@pytest.mark.parametrize(("rows", "kind", "options"), LAUNCHES, ids=str)
def test_one_launch_on_a_gpu(rows, kind, options, name):
    a, weights, plain, inputs = operands(rows, kind, "cuda")
    function, b = fused(FORMULAS[name]), gs.concat(weights, -1)
    types = torch.float32, None, torch.float32
    expected = apart(FORMULAS[name], a.float().cpu(), [w.float().cpu() for w in plain], *(x.cpu() for x in inputs))
    assert function.explain(a, b, *inputs, out_dtype=types, **options).steps[0].kernel.endswith("_x3")
    for _ in range(2):  # The first must leave its counters at zero.
        assert_same(function(a, b, *inputs, out_dtype=types, **options), expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function(a, b, *inputs, out_dtype=types, **options)
    graph.replay()
    assert_same(results, expected)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("architecture", ["sm_90", "sm_80"])
@pytest.mark.parametrize("rows", [3, 200])
def test_later_passes_on_a_gpu(rows, architecture):
    formulas = [f"join_heads(heads({x}, 8) * amax(heads({x}, 8), axis=-1, keepdims=True))" for x in "pqr"]
    a, weights, plain, inputs = operands(rows, "int8", "cuda")
    with emulating(architecture):
        results = fused(formulas)(a, gs.concat(weights, -1), *inputs, out_dtype=torch.float32)
    assert_same(results, apart(formulas, a.float().cpu(), [w.float().cpu() for w in plain], 0, 0))


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize(
    ("rows", "kind", "arch"), [(1, "int4", "sm_90"), (5000, "bfloat16", "sm_90"), (1, "int8", "sm_80")]
)
def test_three_formulas_are_one_kernel_that_does_not_spill(rows, kind, arch):
    a, weights, _, inputs = operands(rows, kind, "cpu")
    (step,) = fused(FORMULAS["inputs and types"]).explain(a, gs.concat(weights, -1), *inputs, arch=arch).steps
    assert step.kernel.endswith("_x3")
    assert " 0 bytes spill stores" in step.compiler_log
