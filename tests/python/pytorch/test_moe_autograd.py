"""The gradients of `route`, `combine` and `moe`, eager and compiled, against plain PyTorch in float64."""

import functools

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from support.torch_twin import ON_EACH_DEVICE, TOLERANCE, TWIN, check_gradients, check_operators, leaves, saved_by  # noqa: E402
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402

import gemmsmith.torch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*torch.jit.script.*:DeprecationWarning")
T, TOP_K, E, H, INNER = 70, 2, 4, 64, 32
compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def ids_of(*tokens, device="cpu"):
    """Some are skipped or repeated, and no token chooses expert 1."""
    choices = torch.tensor([-1, 0, 0, 2, 2, 3, 3, E], dtype=torch.int32)
    return choices[torch.randint(8, (*tokens, TOP_K), generator=torch.Generator().manual_seed(0))].to(device)


def tensors_of(*tokens, columns=2 * INNER, **placement):
    """x, the routing weights, both weights as linear layers keep them, and both biases."""
    shapes = (*tokens, H), (*tokens, TOP_K), (E, columns, H), (E, H, INNER), (E, columns), (E, H)
    return leaves(*shapes, scale=0.25, **placement)


def swiglu(z):
    return TWIN.swiglu(*TWIN.halves(z))


def twin(ids, x, weights, w_in, w_out, bias_in=None, bias_out=None, activate=swiglu):
    y = 0
    for e in range(E):
        h = activate(x @ w_in[e].T + (0 if bias_in is None else bias_in.expand(E, -1)[e]))
        result = h @ w_out[e].T + (0 if bias_out is None else bias_out.expand(E, -1)[e])
        y = y + (weights * (ids.cpu() == e)).sum(-1, keepdim=True) * result
    return y


def ours(ids, x, weights, w_in, w_out, bias_in=None, bias_out=None, **options):
    return gs.moe(x, ids, weights, w_in.mT, w_out.mT, bias_in=bias_in, bias_out=bias_out, **options)


def check_layer(ids, *tensors, layer=ours, activate=swiglu, **options):
    check_gradients(functools.partial(layer, ids, **options), functools.partial(twin, ids, activate=activate), *tensors)


def twin_route(logits, softmax, renormalize):
    ids = logits.sort(descending=True, stable=True).indices[..., :3]
    weights = (logits.softmax(-1) if softmax == "before" else logits).gather(-1, ids)
    weights = weights.softmax(-1) if softmax == "after" else weights
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights


@ON_EACH_DEVICE
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("softmax", ["after", "before", None])
def test_route(device, dtype, softmax, renormalize):
    modes = {"softmax": softmax, "renormalize": renormalize}
    logits = leaves((2, 9, 8), device=device, dtype=dtype)[0].detach().abs().requires_grad_()
    check_gradients(lambda x: gs.route(x, 3, **modes).weights, functools.partial(twin_route, **modes), logits)


@pytest.mark.parametrize("softmax", ["after", "before", None])
def test_routes_may_be_edited_in_place(softmax):
    def renormalized(logits):
        ids, weights = gs.route(logits, 3, softmax=softmax)
        ids -= 4
        weights /= weights.sum(-1, keepdim=True)
        return weights

    logits = leaves((9, 8))[0].detach().abs().requires_grad_()
    check_gradients(renormalized, functools.partial(twin_route, softmax=softmax, renormalize=True), logits)


@pytest.mark.parametrize("tokens", [(), (3, 2), (0,)])
def test_combine_has_two_derivatives_with_leading_axes(tokens):
    rows = ids_of(*tokens)
    chosen = (rows.unsqueeze(-1) == torch.arange(E)).double()

    def with_gradients(function, *tensors):
        y = function(*tensors)
        return y, *torch.autograd.grad(y.square().sum(), tensors, create_graph=True)

    check_gradients(
        functools.partial(with_gradients, lambda y, w: gs.combine(y, rows, w)),
        functools.partial(with_gradients, lambda y, w: (w.unsqueeze(-1) * chosen).sum(-2) @ y),
        *leaves((E, 20), (*tokens, TOP_K)),
    )


@pytest.mark.gpu
def test_the_backward_pass_of_combine_peaks_near_twice_its_rows():
    y_rows, weights = leaves((4096, 1024), (2048, 2), device="cuda", dtype=torch.bfloat16)
    y = gs.combine(y_rows, torch.randperm(4096, device="cuda").view(-1, 2), weights)
    dy = torch.ones_like(y)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(y, (y_rows, weights), dy)
    assert torch.cuda.max_memory_allocated() - before < 2.2 * y_rows.nbytes


@ON_EACH_DEVICE
def test_combine_with_repeated_and_skipped_rows(device, dtype):
    rows = ids_of(T, device=device)
    chosen = (rows.cpu().unsqueeze(-1) == torch.arange(E)).double()
    y_rows, weights = leaves((E, H), (T, TOP_K), device=device, dtype=dtype)
    check_gradients(lambda y, w: gs.combine(y, rows, w), lambda y, w: (w[:, None] @ chosen)[:, 0] @ y, y_rows, weights)
    check_gradients(lambda y: gs.combine(y, rows), lambda y: chosen.sum(1) @ y, y_rows)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["default", "fast"])
def test_a_layer_and_its_gradients_in_fp32(precision):
    # tf32 rounds 8 times as finely as bfloat16, and no more often.
    tolerance = TOLERANCE[torch.bfloat16] / 8 if precision == "fast" else None
    ids = ids_of(T, device="cuda")
    layers = functools.partial(ours, ids, precision=precision), functools.partial(twin, ids)
    check_gradients(*layers, *tensors_of(T, device="cuda", dtype=torch.float32), tolerance=tolerance)


@ON_EACH_DEVICE
def test_every_gradient_of_a_layer(device, dtype):
    check_layer(ids_of(T, device=device), *tensors_of(T, device=device, dtype=dtype))


def test_other_activations_layouts_and_leading_axes():
    def gpt_oss(f, gate, up):
        return f.swiglu_oai(gate, up, limit=0.5)

    activation = functools.partial(gpt_oss, gs)
    options = {"activation": activation, "gate_layout": "pairs", "activate": lambda z: gpt_oss(TWIN, *TWIN.pairs(z))}
    check_layer(ids_of(3, 5), *tensors_of(3, 5), **options)
    *tensors, bias_in, bias_out = tensors_of(T, columns=INNER)
    check_layer(ids_of(T), *tensors, bias_in[0], bias_out[0], activation="gelu", activate=TWIN.gelu)
    check_layer(ids_of(T), *tensors, activation=lambda z: z, activate=lambda z: z)
    check_layer(ids_of(0), *tensors_of(0))


@pytest.mark.parametrize("axis", [-1, -2])
def test_weights_in_two_parts(axis):
    def in_parts(ids, x, weights, *parameters):
        return gs.moe(x, ids, weights, *(gs.concat(w.mT.chunk(2, axis), axis) for w in parameters))

    check_layer(ids_of(T), *tensors_of(T)[:4], layer=in_parts)


@pytest.mark.parametrize("wanted", range(6))
def test_one_gradient_alone(wanted):
    check_layer(ids_of(T), *(x.requires_grad_(i == wanted) for i, x in enumerate(tensors_of(T))))


@pytest.mark.parametrize("transposed", [False, True])
def test_gradients_lie_as_their_weights_do(transposed):
    x, weights, *parameters = tensors_of(T)[:4]
    parameters = [w.mT if transposed else w.mT.contiguous() for w in parameters]
    gradients = torch.autograd.grad(gs.moe(x, ids_of(T), weights, *parameters).sum(), parameters)
    assert [gradient.stride() for gradient in gradients] == [w.stride() for w in parameters]


@ON_EACH_DEVICE
def test_nothing_of_a_skipped_slot_reaches_a_gradient(device, dtype):
    ids, tensors = ids_of(T, device=device), tensors_of(T, device=device, dtype=dtype)
    x, weights, *parameters = tensors
    is_skipped = (ids < 0) | (ids >= E)
    dy = torch.ones_like(x)
    clean = torch.autograd.grad(ours(ids, *tensors), tensors, dy)
    with torch.no_grad():
        for poisoned in (x, dy):
            poisoned[is_skipped.all(1)] = torch.nan
        weights[is_skipped] = torch.nan
        for parameter in parameters:
            parameter[1] = torch.nan
    gradients = torch.autograd.grad(ours(ids, *tensors), tensors, dy)
    assert all(map(torch.equal, gradients, clean))
    assert is_skipped.all(1).any()
    assert not gradients[1][is_skipped].any()
    assert not any(gradient[1].any() for gradient in gradients[2:])


def test_only_the_pre_activation_is_saved_for_each_slot():
    y, saved = saved_by(lambda: ours(ids_of(T), *tensors_of(T)))
    assert [x.shape for x in saved if x.dim() == 2 and len(x) == T * TOP_K] == [(T * TOP_K, 2 * INNER)]
    assert y.requires_grad


def test_a_retained_graph_gives_the_same_gradients_again():
    tensors = tensors_of(T)
    loss = ours(ids_of(T), *tensors).sum()
    first = torch.autograd.grad(loss, tensors, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, tensors, create_graph=True)))
    assert all(map(torch.equal, first, torch.autograd.grad(loss, tensors)))


@pytest.mark.parametrize(
    "wrap", [lambda f: f, pytest.param(compiled, marks=pytest.mark.long)], ids=["eager", "compiled"]
)
def test_autocast(wrap):
    ids, tensors, layer = ids_of(T), tensors_of(T), wrap(ours)

    def mixed(*arguments):
        with torch.autocast("cpu", torch.bfloat16):
            y = layer(ids, *arguments)
            with torch.no_grad():
                assert torch.equal(y, ours(ids, *arguments))
        assert y.dtype == torch.bfloat16
        return y

    check_gradients(mixed, functools.partial(twin, ids), *tensors, tolerance=2e-2)


def routed(x, logits, *parameters):
    ids, weights = gs.route(logits, TOP_K)
    return ours(ids, x, weights, *parameters)


def from_parts(x, logits, w_in, w_out, bias_in, bias_out):
    ids, weights = gs.route(logits, TOP_K)
    order = gs.sort_by_expert(ids, len(w_in))
    h = gs.matmul(x, w_in.mT, bias=bias_in, activation="swiglu", offsets=order.offsets, gather=order.tokens)
    return gs.combine(gs.matmul(h, w_out.mT, bias=bias_out, offsets=order.offsets), order.rows, weights)


def twin_routed(x, logits, *parameters):
    chosen, ids = logits.sort(descending=True, stable=True)
    return twin(ids[:, :TOP_K], x, chosen[:, :TOP_K].softmax(-1), *parameters)


@pytest.mark.parametrize("layer", [routed, from_parts])
@pytest.mark.parametrize("backend_name", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_one_graph_serves_every_number_of_tokens(layer, backend_name):
    counter = CompileCounterWithBackend(backend_name)
    function = compiled(layer, backend=counter, dynamic=True)
    for tokens in (T, 23):
        x, _, *parameters = tensors_of(tokens)
        check_gradients(function, twin_routed, x, *leaves((tokens, E), seed=2), *parameters)
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_a_training_step_is_captured_in_a_graph():
    x, _, *parameters = tensors_of(T, device="cuda", dtype=torch.bfloat16)
    tensors = x, *leaves((T, E), device="cuda", dtype=torch.bfloat16), *parameters
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = torch.autograd.grad(routed(*tensors).sum(), tensors)
    tensors[1].detach().normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, torch.autograd.grad(routed(*tensors).sum(), tensors)))


def test_compiled_inference_takes_options_and_out():
    def activation(gate, up):
        return gs.relu(gate) * up

    def layer(ids, out, *tensors):
        return ours(ids, *tensors, activation=activation, gate_layout="pairs", out=out, out_dtype=torch.float16)

    ids, tensors, outs = ids_of(3, 5), tensors_of(3, 5), torch.zeros(2, 3, 5, H, dtype=torch.float16)
    with torch.no_grad():
        layer(ids, outs[0], *tensors)
        compiled(layer)(ids, outs[1], *tensors)
    assert outs.any()
    assert torch.equal(*outs)


def test_an_exported_layer_can_be_trained():
    class Layer(torch.nn.Module):
        def forward(self, *tensors):
            return routed(*tensors)

    x, _, *parameters = tensors_of(T)
    tensors = x, *leaves((T, E), seed=2), *parameters
    check_gradients(torch.export.export(Layer(), tuple(x.detach() for x in tensors)).module(), twin_routed, *tensors)


def test_operators_keep_pytorchs_rules():
    y_rows, weights = leaves((E, H), (T, TOP_K))
    # PyTorch's check of compiled gradients cannot take an operator whose first output is an integer.
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    assert check_operators(lambda: gs.route(y_rows, 3, softmax="before"), test_utils=checks) == ["route"]
    assert check_operators(lambda: gs.sort_by_expert(ids_of(3, 5), E)) == ["sort_by_expert"]
    assert check_operators(lambda: gs.combine(y_rows, ids_of(T), weights, out_dtype="float16")) == ["combine"]


def test_refusals_with_gradients():
    ids, tensors = ids_of(T), tensors_of(T)
    with pytest.raises(ValueError, match=r"moe: 'ids' is \(3, 2\)"):
        ours(ids[:3], *tensors)
    with pytest.raises(Exception, match=r"moe: 'ids' is \(3, 2\)"):
        compiled(ours, dynamic=True)(ids[:3], *tensors)
    with pytest.raises(RuntimeError, match="moe: an argument requires grad"):
        ours(ids, *tensors, out=torch.empty(T, H))
    with pytest.raises(TypeError, match="moe: an argument requires grad"):
        ours(ids.numpy(), *tensors)
    with pytest.raises(RuntimeError, match="combine: an argument requires grad"):
        gs.combine(tensors[0], ids, out=torch.empty(T, H))
    with pytest.raises(TypeError, match="combine: an argument requires grad"):
        gs.combine(tensors[0], ids.numpy())
