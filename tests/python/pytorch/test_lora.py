"""`lora_linear` against the same formula in float64."""

import pytest

torch = pytest.importorskip("torch")

import gemmsmith as gs  # noqa: E402
from gemmsmith import _native  # noqa: E402
from gemmsmith._operands.protocol import untracked  # noqa: E402
from gemmsmith.torch import lora_linear  # noqa: E402

F32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
# Three roundings of operands and one of the result, as a share of the norm.
BOUNDS = {F32: 1e-6, BF16: 2 * 2**-8, FP16: 2 * 2**-11}
FORMS = {
    "plain": lambda w: w,
    "nf4": lambda w: gs.pack(gs.quantize(w, "nf4", block=(1, 64)).T).T,
    "int4": lambda w: gs.quantize(w, "int4", block=(1, 32), symmetric=False),
    "mxfp4": lambda w: gs.quantize(w, "mxfp4"),
    "int8": lambda w: gs.quantize(w, "int8", block=(1, -1), symmetric=False),
    "sparse": lambda w: gs.sparse24(w.T, prune=True).T,
}


def tensors(dtype, adapters=F32, rank=8, device="cpu", rows=(3, 11)):
    torch.manual_seed(0)
    shapes = (*rows, 128), (96, 128), (rank, 128), (96, rank), (96,)
    types, scales = (dtype, dtype, adapters, adapters, dtype), (1, 0.1, 0.1, 0.3, 1)
    return [(torch.randn(s, device=device) * k).to(t) for s, t, k in zip(shapes, types, scales, strict=True)]


def formula(x, w, a, b, bias, scale=0.7, keep=1.0):
    return x @ w.T + bias + scale * (x * keep) @ a.T @ b.T


def assert_close(ours, expected, dtype):
    for index, (own, exact) in enumerate(zip(ours, expected, strict=True)):
        assert (own.double() - exact).norm() <= BOUNDS[dtype] * exact.norm(), index


def check(given, form="plain", dropout=0.0, dy_scale=1.0, wanted=(0, 1, 2, 3, 4)):
    x, weight = given[0], FORMS[form](given[1])
    real = given[1] if form == "plain" else gs.matmul(torch.eye(128).to(x), weight.T, out_dtype=F32).T
    wanted = [i for i in wanted if i != 1 or form == "plain"]
    ours, exact = [x, weight, *given[2:]], [t.double() for t in (x, real, *given[2:])]
    for i in wanted:
        ours[i].requires_grad_(), exact[i].requires_grad_()
    dy = (torch.randn(*x.shape[:-1], 96, device=x.device) * dy_scale).to(x.dtype)
    torch.manual_seed(1)
    y = lora_linear(*ours, scale=0.7, dropout=dropout)
    torch.manual_seed(1)
    keep = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - dropout).double() / max(1 - dropout, 1e-9)
    z = formula(*exact, keep=keep)
    gradients = torch.autograd.grad(y, [ours[i] for i in wanted], dy)
    assert [t.dtype for t in (y, *gradients)] == [t.dtype for t in (x, *[given[i] for i in wanted])]
    assert_close((y, *gradients), (z, *torch.autograd.grad(z, [exact[i] for i in wanted], dy.double())), x.dtype)


@pytest.mark.parametrize("dropout", [0.0, 0.25, 1.0])
@pytest.mark.parametrize("rank", [0, 1, 4, 16])
@pytest.mark.parametrize(("dtype", "adapters"), [(F32, F32), (BF16, F32), (BF16, BF16), (FP16, F32), (FP16, FP16)])
def test_results_and_gradients(dtype, adapters, rank, dropout):
    check(tensors(dtype, adapters, rank), dropout=dropout)


@pytest.mark.parametrize("form", [form for form in FORMS if form != "plain"])
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_frozen_weights_in_narrow_formats(form, dtype, dropout):
    check(tensors(dtype), form, dropout)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "form", "dropout"), [(BF16, "plain", 0), (FP16, "plain", 0.25), (BF16, "nf4", 0)])
def test_on_a_gpu(dtype, form, dropout):
    check(tensors(dtype, rank=16, device="cuda", rows=(2, 150)), form, dropout, wanted=(0, 2, 3))


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("rows", [(), (3, 11)])
def test_without_a_weight_the_term_is_added_to_a_result(dtype, rows):
    x, _, a, b, _ = tensors(dtype, rows=rows)
    ours = [t.requires_grad_() for t in (x, a, b, torch.randn(*rows, 96).to(dtype))]
    exact, dy = [t.detach().double().requires_grad_() for t in ours], torch.randn(*rows, 96).to(dtype)
    torch.manual_seed(1)
    y = lora_linear(x, None, *ours[1:], scale=0.7, dropout=0.5)
    torch.manual_seed(1)
    keep = torch.empty_like(x, dtype=torch.bool).bernoulli_(0.5) * 2
    z = formula(exact[0], torch.zeros(96, 128).double(), *exact[1:], keep=keep)
    assert_close((y, *torch.autograd.grad(y, ours, dy)), (z, *torch.autograd.grad(z, exact, dy.double())), dtype)


@pytest.mark.parametrize("wanted", [(0,), (2,), (3,), (2, 3)])
@pytest.mark.parametrize("rows", [(), (0,), (5,)])
def test_any_gradients_of_any_rows(wanted, rows):
    check(tensors(BF16, rows=rows), wanted=wanted)


@pytest.mark.parametrize(("a", "b", "dy"), [(1, 0, 1), (1, 1e-7, 1e-2), (1e6, 1e-6, 1), (1e-7, 1e7, 1), (1, 1e-5, 3e3)])
def test_float16_keeps_the_range_of_float32_adapters(a, b, dy):
    given = tensors(FP16)
    given[2] *= a
    given[3] *= b
    check(given, dy_scale=dy, wanted=(0, 2, 3))


@pytest.mark.parametrize("dtype", [F32, FP16])
def test_second_derivatives(dtype):
    found = []
    for function, kind in (lambda *x: lora_linear(*x, scale=0.7), None), (formula, torch.float64):
        leaves = [x.to(kind or x.dtype).requires_grad_() for x in tensors(dtype, rows=(5,))]
        first = torch.autograd.grad(function(*leaves).square().mean() * 100, leaves, create_graph=True)
        found.append(torch.autograd.grad(sum(x.double().square().sum() for x in first), leaves))
    assert_close(*found, dtype)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast_gives_adapters_unrounded_gradients(is_compiled):
    run = torch.compile(lora_linear, backend="aot_eager", fullgraph=True, dynamic=True) if is_compiled else lora_linear
    for scale in 0.7, 2.0:
        ours, exact = ([x.to(kind).requires_grad_() for x in tensors(F32)] for kind in (F32, torch.float64))
        with torch.autocast("cpu", BF16):
            y = run(*ours, scale=scale)
        z = formula(*exact, scale)
        gradients = torch.autograd.grad(y.sum(), ours)
        assert y.dtype == BF16
        assert not gradients[2].equal(gradients[2].bfloat16().float())
        assert_close((y, *gradients), (z, *torch.autograd.grad(z.sum(), exact)), BF16)


def test_it_saves_no_copy_of_x_or_of_the_weight():
    given, saved = tensors(BF16), []
    for i in 0, 2, 3:
        given[i].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        lora_linear(*given, dropout=0.1)
    own = [x for x in saved if all(x.data_ptr() != other.data_ptr() for other in given)]
    assert sorted((x.numel(), x.itemsize) for x in own) == [(33 * 8, 2), (33 * 128, 1)]


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize(("form", "launches"), [("plain", 2), ("nf4", 3)])
def test_launches(form, launches):
    x, w, a, b = (torch.zeros(shape, dtype=BF16) for shape in ((64, 512), (512, 512), (16, 512), (512, 16)))
    work = _native.describe(_native.Recipe(b"lora"), *untracked((x, FORMS[form](w), a, b)), None)
    assert len(work.explain("sm_90").steps) == launches


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x[..., :5], "must end in the 128 columns"),
        (1, lambda w: w.half(), "must have one type"),
        (1, lambda w: None, "must be a layer's result"),
        (2, lambda a: a.T, r"must be \(rank, 128\) and \(96, rank\)"),
        (3, lambda b: b[:, :3], r"must be \(rank, 128\) and \(96, rank\)"),
        (3, lambda b: b.int(), "'lora_b' is int32"),
        (4, lambda bias: bias[:5], "one value for each row"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(index, change, message):
    given = tensors(BF16)
    given[index] = change(given[index])
    with pytest.raises((TypeError, ValueError), match=message):
        lora_linear(*given)


def test_options_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match=r"'dropout' is 1\.5"):
        lora_linear(*tensors(BF16), dropout=1.5)
    with pytest.raises(ValueError, match="needs no gradient"):
        lora_linear(*tensors(BF16), scale=torch.ones((), requires_grad=True))
