"""A concat as `a`, and one of any number of parts: results, gradients and launches, against the joined tensors."""

import pytest

torch = pytest.importorskip("torch")

import gemmsmith as gs  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def integers(*shape, dtype=torch.float32, device="cpu"):
    """Products of these are exact."""
    return torch.randint(-2, 3, shape).to(device, dtype)


def in_parts(whole, sizes, axis):
    """Each part has memory and strides of its own."""
    if sizes is None:
        return whole
    return gs.concat([part.clone(memory_format=torch.contiguous_format) for part in whole.split(sizes, axis)], axis)


def assert_as_joined(function, a, b, a_cut, b_cut, b_axis, *inputs, order=1, **indices):
    found = []
    for is_cut in True, False:
        leaves = [x.clone().requires_grad_() for x in (a, b, *inputs)]
        left, right = in_parts(leaves[0], a_cut if is_cut else None, -1), leaves[1]
        results = function(left, in_parts(right, b_cut if is_cut else None, b_axis), *leaves[2:], **indices)
        results = results if isinstance(results, tuple) else (results,)
        found.append(list(results))
        for remaining in reversed(range(order)):
            torch.manual_seed(1)
            loss = sum((x * integers(*x.shape, dtype=x.dtype, device=x.device)).sum() for x in results)
            results = torch.autograd.grad(loss, leaves, create_graph=remaining > 0, materialize_grads=True)
            found[-1] += results
    for ours, expected in zip(*found, strict=True):
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)


CUTS = {
    "a": ([16, 8], None, -1),
    "a at an odd k": ([5, 19], None, -1),
    "a with an empty part": ([0, 24], None, -1),
    "both at one k": ([16, 8], [16, 8], -2),
    "both at different k": ([16, 8], [7, 17], -2),
    "a beside halves": ([16, 8], [16, 16], -1),
    "a beside unequal parts": ([16, 8], [24, 8], -1),
    "three of a": ([8, 3, 13], None, -1),
    "three of both": ([8, 3, 13], [8, 3, 13], -2),
    "many of both": ([8, 0, 3, 13], [1, 2, 3, 4, 14], -2),
    "many along both axes": ([8, 3, 13], [16, 8, 8], -1),
    "one part": ([24], [32], -1),
    "unequal": (None, [31, 1], -1),
    "q, k and v": (None, [16, 8, 8], -1),
    "five along n": (None, [3, 0, 9, 9, 11], -1),
    "five along k": (None, [3, 0, 9, 9, 3], -2),
}
each_cut = pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
EPILOGUES = {
    "columnwise": "return relu(acc + bias) * x, acc + row()",
    "by column": "acc * column() + bias + x",
    "reduced": "return sum(acc * x, axis=-1), sum(acc + bias, axis=-2)",
}


@each_cut
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_results_and_gradients(cut, epilogue):
    function = gs.fuse(EPILOGUES[epilogue])
    bias, x = integers(32), integers(2, 7, 32)
    inputs = (x, bias) if epilogue == "reduced" else (bias, x)
    assert_as_joined(function, integers(2, 7, 24), integers(24, 32), *cut, *inputs)


@each_cut
@pytest.mark.parametrize("gate_layout", ["halves", "pairs"])
def test_a_gate_spans_the_parts_to_the_second_derivative(cut, gate_layout):
    def gated(a, b):
        return gs.matmul(a, b, activation="reglu", gate_layout=gate_layout)

    assert_as_joined(gated, integers(7, 24), integers(24, 32), *cut, order=2)


@each_cut
@pytest.mark.parametrize("kind", ["offsets", "k_offsets", "gather", "batches"])
@pytest.mark.parametrize("activation", [None, "reglu"])
def test_ragged_gathered_and_batched_products(cut, kind, activation):
    indices = {
        "offsets": {"offsets": torch.tensor([0, 2, 2, 7]), "gather": torch.tensor([6, 0, 0, 3, 9, 1, 2])},
        "k_offsets": {"k_offsets": torch.tensor([0, 10, 10, 24])},
        "gather": {"gather": torch.tensor([6, 0, 0, 9])},
        "batches": {},
    }[kind]
    b = integers(3, 24, 32) if kind in ("offsets", "batches") else integers(24, 32)
    inputs = [integers(3, 32) if kind == "offsets" else integers(32)]

    def product(a, b, bias, **indices):
        return gs.matmul(a, b, bias=bias, activation=activation, **indices)

    assert_as_joined(product, integers(7, 24), b, *cut, *inputs, **indices)


@each_cut
@pytest.mark.parametrize("epilogue", ["acc", "acc + column()"])
def test_int8_sums_stay_exact_and_out_is_added_to(cut, epilogue):
    a, b = torch.randint(-128, 128, (5, 24), dtype=torch.int8), torch.randint(-128, 128, (24, 32), dtype=torch.int8)
    function, out = gs.fuse(epilogue + " + old"), torch.full((5, 32), 2**30 + 1, dtype=torch.int32)
    expected = function(a, b, out)
    function(in_parts(a, cut[0], -1), in_parts(b, cut[1], cut[2]), out, out=out)
    assert out.equal(expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("a_cut", "b_cut"), [([128, 16], None), ([64, 72, 8], [96, 16, 16])])
def test_in_16_bits(a_cut, b_cut, device):
    a, b = (integers(*shape, dtype=torch.bfloat16, device=device) for shape in ((70, 144), (144, 128)))
    assert_as_joined(gs.matmul, a, b, a_cut, b_cut, -1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.parametrize(("format", "block"), [("int4", (1, 32)), ("nvfp4", None), ("float8_e4m3fn", (1, -1))])
def test_quantized_parts_keep_their_own_scales(format, block, activation, device):
    weights = [torch.randn(n, 64, device=device) * scale for n, scale in ((64, 1), (32, 0.1), (32, 3))]
    parts = [gs.quantize(w, format, block=block) for w in weights]
    x = torch.randn(5, 64, device=device, requires_grad=True)
    whole = torch.cat([part.dequantize(torch.float32) for part in parts]).T
    found = []
    for a, b in (in_parts(x, [48, 16], -1), gs.pack(gs.concat(parts, 0).T)), (x, whole):
        y = gs.matmul(a, b, activation=activation)
        found.append((y, *torch.autograd.grad(y.sum(), x)))
    for ours, expected in zip(*found, strict=True):
        assert (ours - expected).norm() < 1e-5 * expected.norm()


def test_experts_in_three_parts():
    x, w_in, w_out = integers(6, 16), integers(3, 16, 32), integers(3, 16, 16)
    ids, weights = torch.randint(3, (6, 2)), torch.ones(6, 2)

    def layer(x, w_in):
        return gs.moe(x, ids, weights, w_in, w_out, activation="reglu")

    assert_as_joined(layer, x, w_in, None, [16, 12, 4], -1)


@pytest.mark.parametrize(
    "epilogue", ["quantize(acc, e4m3, block=(1, 16))", "cast(acc / 3, bfloat16, rounding=stochastic, seed=7)"]
)
def test_blocks_and_random_bits_do_not_see_the_seams(epilogue):
    def bits(x):
        return [own.float() for own in ((x.values, x.scales) if isinstance(x, gs.Quantized) else (x,))]

    function, a, b = gs.fuse(epilogue), integers(7, 24), integers(24, 32)
    torch.testing.assert_close(bits(function(a, in_parts(b, [20, 6, 6], -1))), bits(function(a, b)), rtol=0, atol=0)


def test_sparse_parts():
    parts = [gs.sparse24(integers(64, n, dtype=torch.bfloat16), prune=True) for n in (16, 8, 8)]
    x, whole = integers(5, 64, dtype=torch.bfloat16), torch.cat([part.to_dense() for part in parts], 1)
    assert gs.matmul(in_parts(x, [48, 16], -1), gs.concat(parts, -1)).equal(x @ whole)


def test_it_is_compiled_with_symbolic_sizes():
    def product(first, second, *weights):
        return gs.matmul(gs.concat((first, second), -1), gs.concat(weights, 0).T)

    compiled = torch.compile(product, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in 5, 9:
        tensors = [integers(rows, 8), integers(rows, 4), *(integers(n, 12) for n in (6, 3, 2))]
        assert compiled(*tensors).equal(torch.cat(tensors[:2], 1) @ torch.cat(tensors[2:]).T)


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize(
    ("a_cut", "b_cut", "b_axis", "launches"),
    [
        ([512, 16], None, -1, 1),
        ([512, 16], [512, 16], -2, 1),
        (None, [512, 128, 128], -1, 1),
        (None, [512, 256], -1, 1),
        ([256, 256, 16], [256, 256, 16], -2, 2),
    ],
)
def test_nothing_is_copied(a_cut, b_cut, b_axis, launches):
    a, b = torch.zeros(2048, 528, dtype=torch.bfloat16), torch.zeros(528, 768, dtype=torch.bfloat16)
    explanation = gs.explain(in_parts(a, a_cut, -1), in_parts(b, b_cut, b_axis), arch="sm_90")
    assert (len(explanation.steps), explanation.workspace_bytes) == (launches, 0)


@pytest.mark.parametrize(
    ("parts", "axis", "message"),
    [
        ([integers(2, 8), integers(3, 8)], 0, "along K, their last axis"),
        ([integers(5, 4), integers(5, 3)], 1, "a concat of 7 columns"),
        ([integers(5, 4), integers(5, 2), integers(5, 2).half()], 1, "must have one type"),
        ([gs.quantize(integers(5, 4), "int8")] * 2, 1, "must be plain"),
    ],
)
def test_parts_of_a_that_do_not_fit_are_refused(parts, axis, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gs.matmul(gs.concat(parts, axis), integers(8, 4))


def test_an_output_that_is_a_later_part_is_refused():
    a, b = [integers(4, 4) for _ in range(3)], integers(12, 4)
    with pytest.raises(ValueError, match=r"'out' shares memory with 'a.parts\[2\]'"):
        gs.matmul(gs.concat(a, -1), b, out=a[2])
