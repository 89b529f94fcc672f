"""`gemmsmith.compat.triton_kernels` against that package's formulas, written with loops in float64."""

import copy
import dataclasses
import inspect
import itertools
import pickle
import types
import warnings

import pytest

torch = pytest.importorskip("torch")

from support.compat import NAN, assert_near, assert_rounded, on_both, poisoned, sweep, wide  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import gemmsmith as gs  # noqa: E402
from gemmsmith.compat import triton_kernels  # noqa: E402
from gemmsmith.compat.triton_kernels import swiglu  # noqa: E402
from gemmsmith.compat.triton_kernels.matmul_ogs import (  # noqa: E402
    Epilogue,
    FlexCtx,
    FnSpecs,
    FusedActivation,
    PrecisionConfig,
    matmul_ogs,
    matmul_ogs_set_idle_sms,
)
from gemmsmith.compat.triton_kernels.numerics import InFlexData  # noqa: E402
from gemmsmith.compat.triton_kernels.routing import (  # noqa: E402
    GatherIndx,
    RoutingData,
    ScatterIndx,
    compute_expt_data_torch,
    routing,
)

T, E, TOP_K, K, N = 70, 8, 4, 32, 80
R = T * TOP_K
FLOAT32 = PrecisionConfig(out_dtype=torch.float32)
SWIGLU = FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit"))


@pytest.fixture
def logits(make):
    """There are many ties, and expert 2 gets no token."""
    logits = make(T, E, bound=2)
    logits[:, 2] = -8
    return logits


def routed(logits, top_k, sm_first=False, expt_indx=None, simulated_ep=1, n_rows=None):
    """Each sorted row's expert, slot and weight, and the float64 logits that the weights depend on."""
    leaf = wide(logits).requires_grad_()
    scores = leaf.softmax(1) if sm_first else leaf
    ranked = (logits.softmax(1) if sm_first else logits).tolist()
    experts, rows = logits.shape[1] // simulated_ep, []
    for t, values in enumerate(ranked[: None if n_rows is None else int(n_rows)]):
        best = sorted(sorted(range(len(values)), key=lambda e: -values[e])[:top_k])
        chosen = best if expt_indx is None else expt_indx[t].tolist()
        weights = scores[t, chosen] if sm_first else scores[t, chosen].softmax(0)
        kept = [(e, weight) for e, weight in zip(chosen, weights, strict=True) if e < experts]
        rows += [(e, t * top_k + j, weight) for j, (e, weight) in enumerate(kept)]
    rows.sort(key=lambda row: row[:2])
    expert, slot, weight = zip(*rows, strict=True)
    return types.SimpleNamespace(expert=list(expert), slot=list(slot), weight=torch.stack(weight), leaf=leaf)


def assert_indices(actual, expected, length=0):
    assert actual.dtype == torch.int32
    assert actual.tolist() == expected + [-1] * (length - len(expected))


def assert_expt_data(data, hist, rows):
    assert_indices(data.hist, hist)
    assert_indices(data.token_offs_raw, [0, *itertools.accumulate(hist)])
    most = rows if rows <= len(hist) else len(hist) - 1 + -(-(rows - len(hist) + 1) // 16)
    assert list(data.token_offs_pad) == list(data.block_pid_map) == [16, 32, 64, 128]
    for size, owners in data.block_pid_map.items():
        tiles = [-(-count // size) for count in hist]
        assert_indices(data.token_offs_pad[size], [0, *itertools.accumulate(tiles)])
        assert_indices(owners, [65536 * i + e for e, count in enumerate(tiles) for i in range(count)], most)


def check_routing(logits, top_k, **options):
    logits = logits.detach().requires_grad_()
    expected, (data, gather, scatter) = routed(logits, top_k, **options), routing(logits, top_k, **options)
    rows, live, experts = len(logits) * top_k, len(expected.slot), logits.shape[1] // options.get("simulated_ep", 1)
    row_of_slot = [expected.slot.index(slot) if slot in expected.slot else -1 for slot in range(rows)]
    for slots, places in (gather.src_indx, gather.dst_indx), (scatter.dst_indx, scatter.src_indx):
        assert_indices(slots, expected.slot, rows)
        assert_indices(places, row_of_slot)
    hist = [expected.expert.count(e) for e in range(experts)]
    assert (data.n_expts_tot, data.n_expts_act, data.expected_tokens_per_expt) == (experts, top_k, None)
    assert_indices(data.expt_hist, hist)
    assert_expt_data(data.expt_data, hist, rows)
    assert data.n_blocks(rows, 16) == len(data.expt_data.block_pid_map[16])

    assert (data.gate_scal.dtype, data.gate_scal.shape) == (logits.dtype, (rows,))
    assert_near(data.gate_scal[:live], expected.weight.detach())
    assert not data.gate_scal[live:].any()
    if logits.dtype == torch.float32:
        cotangent = torch.arange(rows) % 5 - 2.0
        data.gate_scal.backward(cotangent.to(logits.device))
        expected.weight.backward(cotangent[:live].double())
        torch.testing.assert_close(wide(logits.grad), expected.leaf.grad, rtol=0, atol=4e-6)


@sweep(
    "case",
    itertools.product([False, True], [False, True], [1, 2], [None, "host", "device"]),
    on_gpu=[(False, False, 1, None), (True, False, 2, "device"), (False, True, 2, "host")],
)
def test_routing(logits, device, case):
    sm_first, has_indices, simulated_ep, n_rows = case
    order = torch.rand(T, E, generator=torch.Generator().manual_seed(1)).argsort(1)
    check_routing(
        logits.float(),
        TOP_K,
        sm_first=sm_first,
        expt_indx=order[:, :TOP_K].to(device, torch.int16) if has_indices else None,
        simulated_ep=simulated_ep,
        n_rows={None: None, "host": 33, "device": torch.tensor([33], dtype=torch.int32, device=device)}[n_rows],
    )


@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (2, 4), (T, 3), (T, E)])
@pytest.mark.parametrize("sm_first", [False, True])
def test_routing_of_16_bit_logits(logits, tokens, top_k, sm_first):
    # These are so close that a rounded softmax cannot tell many of them apart.
    check_routing(logits[:tokens] / 256, top_k, sm_first=sm_first)


def test_dropped_tokens_and_slots_reach_no_weight_or_gradient():
    logits = torch.tensor([[1.0, 2, 3], [0, 0, 0], [NAN, NAN, NAN]], requires_grad=True)
    data, gather, _ = routing(logits, 2, expt_indx=torch.tensor([[-1, 1], [3, -1], [0, 1]]), n_rows=2)
    assert_indices(gather.dst_indx, [-1, 0], 6)
    assert data.gate_scal.tolist() == [1, 0, 0, 0, 0, 0]
    data.gate_scal.sum().backward()
    assert not logits.grad.any()


@pytest.mark.parametrize("hist", [[0], [5], [0, 129, 0, 16, 17, 0], [1, 0, 1]], ids=str)
def test_compute_expt_data(hist):
    rows = sum(hist) + 1
    assert_expt_data(compute_expt_data_torch(torch.tensor(hist, dtype=torch.int32), len(hist), rows), hist, rows)


def test_results_behave_as_dataclasses(logits):
    results = routing(logits, TOP_K)
    for data, gather, scatter in copy.deepcopy(results), pickle.loads(pickle.dumps(results)):
        assert "block_pid_map" in repr(data)
        assert dataclasses.replace(data, gate_scal=None).expt_hist is data.expt_data.hist
        assert dataclasses.replace(gather).src_indx is scatter.dst_indx
        assert not hasattr(gather, "hist")


def test_signatures():
    names = "x w bias routing_data gather_indx scatter_indx precision_config betas gammas out_alpha y"
    for function, expected in {
        triton_kernels.matmul_ogs.matmul_ogs: f"{names} fused_activation epilogue",
        triton_kernels.routing.routing: "logits n_expts_act sm_first expt_indx simulated_ep n_rows",
        triton_kernels.swiglu.swiglu: "a alpha precision_config routing_data",
        RoutingData: "gate_scal expt_hist n_expts_tot n_expts_act expt_data expected_tokens_per_expt",
        PrecisionConfig: "max_num_imprecise_acc allow_tf32 flex_ctx acc_scale flexpoint_saturate_inf "
        "report_quantization_err_fn act_scale weight_scale out_scale out_dtype enforce_bitwise_invariance",
        Epilogue: "specs fn_arg_values_matmul fn_arg_values_finalize effective_itemsize",
        triton_kernels.numerics.OutFlexData: "dtype expected_scale actual_scale checksum_scale",
    }.items():
        assert list(inspect.signature(function).parameters) == expected.split()


def clamped_swiglu(z, alpha, limit):
    gate, up = z[..., 0::2], z[..., 1::2]
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + 1)


def formula(x, w, bias, plan, gather, scatter, betas=None, gammas=None, alpha=1.0, activation=lambda z: z):
    x, w = wide(x), wide(w)
    result = torch.zeros(T if scatter else R, activation(w[0, 0]).shape[0], dtype=torch.float64)
    for r, (e, slot) in enumerate(zip(plan.expert, plan.slot, strict=True)):
        z = x[slot // TOP_K if gather else r] @ w[e]
        if bias is not None:
            z = z + wide(bias[e]) * (1 if betas is None else betas[r].item())
        result[slot // TOP_K if scatter else r] += activation(z * alpha) * (1 if gammas is None else gammas[r].item())
    return result


def by_hand(plan, experts, device, has_expt_data):
    slots = torch.tensor(plan.slot + [-1] * (R - len(plan.slot)), dtype=torch.int32, device=device)
    rows = torch.full_like(slots, -1)
    rows[plan.slot] = torch.arange(len(plan.slot), dtype=torch.int32, device=device)
    hist = torch.tensor(plan.expert).bincount(minlength=experts).to(device, torch.int32)
    expt_data = compute_expt_data_torch(hist, experts, R) if has_expt_data else None
    return RoutingData(None, hist, experts, TOP_K, expt_data), GatherIndx(slots, rows), ScatterIndx(rows, slots)


@sweep(
    "case",
    itertools.product([False, True], [False, True], ["routing", "hand", "histogram"]),
    on_gpu=[(True, True, "routing"), (True, True, "hand")],
)
def test_every_term_of_a_ragged_product(make, logits, device, case):
    gather, scatter, source = case
    options = {"simulated_ep": 2, "n_rows": T - 3}
    plan = routed(logits, TOP_K, **options)
    if source == "routing":
        data, gather_indx, scatter_indx = routing(logits, TOP_K, **options)
    else:
        data, gather_indx, scatter_indx = by_hand(plan, E // 2, device, source == "hand")
    x, w, bias = make(T if gather else R, K), make(E // 2, K, N, transposed=True), make(E // 2, N, dtype=torch.float32)
    betas, gammas = make(2, R, dtype=torch.float32)
    betas[len(plan.slot) :] = gammas[len(plan.slot) :] = NAN
    expected = formula(x, w, bias, plan, gather, scatter, betas, gammas, 1.5, lambda z: clamped_swiglu(z, 1.1, 1.4))
    arguments = (x, w, bias, data, gather_indx if gather else None, scatter_indx if scatter else None)
    activation = FusedActivation(SWIGLU, (1.1, 1.4), 2)
    assert_near(matmul_ogs(*arguments, FLOAT32, betas, gammas, 1.5, None, activation), expected)

    y = poisoned(make(1, *expected.shape, dtype=torch.float32))
    result = matmul_ogs(*arguments, None, betas, gammas, 1.5, y, activation)
    written = T if scatter else len(plan.slot)
    assert (result.data_ptr(), result.shape) == (y.data_ptr(), expected.shape)
    assert_near(result[:written], expected[:written])
    assert result[written:].isnan().all()


def layer(x, logits, w1, b1, w2, b2):
    data, gather, scatter = routing(logits, TOP_K)
    h = matmul_ogs(x, w1, b1, data, gather, fused_activation=FusedActivation(SWIGLU, (1.702, 7.0), 2))
    return data, h, matmul_ogs(h, w2, b2, data, scatter_indx=scatter, gammas=data.gate_scal)


@pytest.fixture
def weights(make):
    b1, b2 = make(E, N, dtype=torch.float32, bound=8), make(E, K, dtype=torch.float32)
    return make(E, K, N, transposed=True), b1, make(E, N // 2, K, transposed=True), b2


@on_both
def test_two_layers(make, logits, weights):
    x, plan, (w1, b1, w2, b2) = make(T, K), routed(logits, TOP_K), weights
    data, h, y = layer(x, logits, *weights)
    assert (h.dtype, y.dtype) == (x.dtype, x.dtype)
    assert_near(h, formula(x, w1, b1, plan, True, False, activation=lambda z: clamped_swiglu(z, 1.702, 7)))
    # Each summand is rounded, and then their sum.
    rows = formula(h, w2, b2, plan, False, False, gammas=data.gate_scal)
    size = torch.zeros(T, K).double().index_add(0, torch.tensor(plan.slot) // TOP_K, rows.abs())
    error = wide(y) - formula(h, w2, b2, plan, False, True, gammas=data.gate_scal)
    assert (error.abs() <= torch.finfo(y.dtype).eps * size + 1e-4).all()


def test_two_layers_leave_no_work_to_pytorch(make, logits, weights):
    x, computed = make(T, K), []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "aten" and not operator.is_view and "empty" not in operator.name():
                computed.append(operator.name())
            return operator(*args, **kwargs or {})

    with Recorder():
        layer(x, logits, *weights)
    assert not computed


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_one_graph_serves_any_routing(make, logits, weights):
    x, graph = make(T, K), torch.cuda.CUDAGraph()
    layer(x, logits, *weights)
    with torch.cuda.graph(graph):
        data, _, y = layer(x, logits, *weights)
        owners, slots = data.expt_data.block_pid_map[16], routing(logits, TOP_K)[1].src_indx
    for _ in range(3):
        logits.copy_(make(T, E))
        graph.replay()
        data, _, expected = layer(x, logits, *weights)
        assert torch.equal(y, expected)
        assert torch.equal(owners, data.expt_data.block_pid_map[16])
        assert_indices(slots, routed(logits, TOP_K).slot)


@pytest.mark.parametrize("how", ["in place", "assigned"])
def test_changes_to_routings_indices_count(make, logits, how):
    x, w, plan = make(T, K), make(E, K, N), routed(logits, TOP_K)
    data, gather, scatter = routing(logits, TOP_K)
    if how == "in place":
        gather.dst_indx[:TOP_K] = -1
    else:
        scatter.src_indx = by_hand(plan, E, "cpu", False)[2].src_indx
        scatter.src_indx[:TOP_K] = -1
    expected = formula(x, w, None, plan, True, True)
    expected[0] = 0
    assert_rounded(matmul_ogs(x, w, None, data, gather, scatter, FLOAT32), expected)
    assert_indices(gather.src_indx, plan.slot)


@sweep("batch", [(), (1,), (3,)], on_gpu=[(3,)])
def test_plain_and_batched_products(make, batch):
    x, w, bias, (betas, gammas) = make(*batch, T, K), make(*batch, K, N), make(*batch, N), make(2, T)
    expected = (wide(x) @ wide(w) + wide(bias)[..., None, :] * wide(betas)[:, None]) * 0.25 * wide(gammas)[:, None]
    y = poisoned(make(*(batch or (1,)), T, N))
    assert_rounded(matmul_ogs(x, w, bias, betas=betas, gammas=gammas, out_alpha=0.25, y=y), expected)
    assert_rounded(y.view(expected.shape), expected)


def test_gather_and_scatter_without_groups(make):
    x, w, bias = make(5, K), make(1, K, N), make(1, N)
    rows = wide(x) @ wide(w[0]) + wide(bias)
    index = torch.tensor([4, -1, 4, 0, 1, 3], dtype=torch.int32)
    gathered = torch.where(index[:, None] < 0, wide(bias), rows[index])
    assert_rounded(matmul_ogs(x, w, bias, gather_indx=GatherIndx(index, None)), gathered)
    scattered = torch.where(index[:, None] < 0, 0, rows[index])
    assert_rounded(matmul_ogs(x, w, bias, scatter_indx=ScatterIndx(index, None)), scattered)
    result = matmul_ogs(x, w[0], bias[0], RoutingData(None, None, 1, 2), None, ScatterIndx(index, None), FLOAT32)
    assert_rounded(result, scattered.view(3, 2, N).sum(1))


def test_the_index_of_a_routing_without_its_data_holds_slots(make, logits):
    x, w = make(R, K), make(K, N)
    result = matmul_ogs(x, w, None, gather_indx=routing(logits, TOP_K)[1])
    assert_rounded(result, wide(x)[routed(logits, TOP_K).slot] @ wide(w))


def best_of_four(z, floor):
    a, b, c, d = gs.pairs(z, 4)
    return gs.maximum(gs.maximum(a, 2 * b), gs.maximum(c - d, floor))


ACTIVATIONS = {
    "one": (FusedActivation(FnSpecs("relu", gs.relu, ())), torch.relu),
    "no limit": (FusedActivation(SWIGLU, (1.702, None), 2), lambda z: clamped_swiglu(z, 1.702, None)),
    "four": (
        FusedActivation(FnSpecs("best", best_of_four, ("floor",)), (0.5,), 4),
        lambda z: torch.stack([z[0::4], 2 * z[1::4], z[2::4] - z[3::4]]).amax(0).clamp(min=0.5),
    ),
}


@sweep("case", itertools.product(ACTIVATIONS, [False, True]), on_gpu=[("four", True)])
def test_user_functions_come_in_the_order_of_the_formula(make, logits, case):
    (fused_activation, activation), scatter = ACTIVATIONS[case[0]], case[1]
    x, w, bias, gammas = make(T, K), make(E, K, N), make(E, N, bound=8), make(R)
    shift = make(N // fused_activation.reduction_n)
    told = []

    def square(o, factor, shift, target_dtype, pid):
        told.append(target_dtype)
        return factor * o * o + shift

    epilogue = Epilogue(FnSpecs("square", square, ("factor", "shift")), (0.5, shift), (0.25, shift))
    data, gather, scatter_indx = routing(logits, TOP_K)
    functions = {"fused_activation": fused_activation, "epilogue": epilogue}
    result = matmul_ogs(x, w, bias, data, gather, scatter_indx if scatter else None, gammas=gammas, **functions)
    o = formula(x, w, bias, routed(logits, TOP_K), True, scatter, gammas=gammas, activation=activation)
    assert (result.dtype, told) == (x.dtype, [x.dtype])
    assert_near(result, (0.25 if scatter else 0.5) * o * o + wide(shift))


@pytest.mark.parametrize(("tokens", "n", "k"), [(0, N, K), (T, 0, K), (T, N, 0)])
def test_empty_sizes(make, logits, tokens, n, k):
    bias = make(1, n).expand(E, n)
    data, gather, scatter = routing(logits[:tokens], TOP_K)
    assert_indices(gather.src_indx.sort().values, list(range(tokens * TOP_K)))
    result = matmul_ogs(make(tokens, k), make(E, k, n), bias, data, gather, scatter)
    assert_rounded(result, TOP_K * wide(bias[:1]).expand(tokens, n))


@sweep("limit", [None, 1.5], on_gpu=[1.5])
def test_swiglu_by_itself(make, logits, limit):
    a, config = make(2, R // 2, N, bound=4), swiglu.PrecisionConfig(limit)
    assert_near(swiglu.swiglu(a, 1.1, config), clamped_swiglu(wide(a), 1.1, limit))
    a = a.view(R, N)
    a[9 * TOP_K :] = NAN
    result = swiglu.swiglu(a, 1.1, config, routing(logits, TOP_K, n_rows=9)[0])
    assert_near(result, clamped_swiglu(wide(a), 1.1, limit).nan_to_num())


def test_hints_autocast_and_autograd_change_nothing(make):
    x, w = make(T, K, dtype=torch.float16).requires_grad_(), make(K, N, dtype=torch.float16)
    config = PrecisionConfig(32, False, FlexCtx(rhs_data=InFlexData()))
    matmul_ogs_set_idle_sms(4)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            result = matmul_ogs(
                x, w, None, None, None, None, config, None, None, None, None, FusedActivation(), Epilogue()
            )
    finally:
        matmul_ogs_set_idle_sms(0)
    assert (result.dtype, result.requires_grad) == (torch.float16, False)
    assert_rounded(result, wide(x) @ wide(w))


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def config(**fields):
    return {"precision_config": PrecisionConfig(**fields)}


ONE = torch.ones(1)
JIT_FUNCTION = type("JITFunction", (), {"__module__": "triton.runtime.jit", "__call__": lambda self, z: z})()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": zeros(T, K + 1)}, ValueError, r"matmul_ogs: 'x' is \(70, 33\) and 'w' is \(8, 32, 80\)"),
        ({"x": zeros(E, T, K)}, ValueError, "'routing_data' was given .* batched"),
        ({"x": zeros(T, K, dtype=torch.float16)}, TypeError, "'x' is torch.float16 and 'w' is torch.bfloat16"),
        ({"w": zeros(E - 1, K, N)}, ValueError, "with 8 experts"),
        ({"w": zeros(E, K // 2, N, dtype=torch.uint8)}, TypeError, "'w' is torch.uint8"),
        ({"routing_data": None}, ValueError, "without routing"),
        ({"routing_data": RoutingData(None, zeros(E), E, TOP_K)}, TypeError, "'routing_data.expt_hist' is torch.bf"),
        ({"gather_indx": torch.arange(R)}, TypeError, "'gather_indx' is a torch.Tensor, .*GatherIndx"),
        ({"scatter_indx": ScatterIndx(torch.arange(R - 1), None)}, ValueError, "279 entries"),
        ({"bias": zeros(R, N)}, ValueError, r"'bias' is .* \(8, 80\) or \(80,\)"),
        ({"betas": zeros(T)}, ValueError, r"'betas' is \(70,\), .* \(280,\)"),
        ({"gammas": zeros(R, 1)}, ValueError, "'gammas' is"),
        ({"out_alpha": ONE}, TypeError, "'out_alpha' is a Tensor"),
        ({"y": zeros(1, R, N)}, ValueError, r"'y' is .* \(1, 70, 80\)"),
        (config(out_dtype=torch.float32), ValueError, "'y' is torch.bfloat16"),
        (config(out_dtype="float8_e5m2"), TypeError, "out_dtype' is 'float8_e5m2'"),
        (config(acc_scale=0.25), ValueError, "acc_scale' is 0.25.* 'out_alpha'"),
        (config(max_num_imprecise_acc=-1), ValueError, "max_num_imprecise_acc' is -1"),
        ({"fused_activation": FusedActivation(SWIGLU, (1.0,), 2)}, ValueError, "'fused_activation.fn_args'"),
        ({"fused_activation": FusedActivation(SWIGLU, (1.0, 7.0), 8)}, ValueError, "reduction_n' is 8"),
        ({"fused_activation": FusedActivation(SWIGLU, (1.0, 7.0))}, ValueError, "make 40 columns, .* is 80"),
        ({"fused_activation": FusedActivation(reduction_n=2)}, ValueError, "reduction_n' is 2"),
        ({"epilogue": Epilogue(FnSpecs("jit", JIT_FUNCTION, ()))}, TypeError, "'epilogue.specs.fn' is a JITFunction"),
        ({"epilogue": Epilogue(FnSpecs("exp", lambda o: torch.exp(o), ()))}, TypeError, "gs.exp"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(make, logits, changes, error, message):
    arguments = dict(zip(("routing_data", "gather_indx", "scatter_indx"), routing(logits, TOP_K), strict=True))
    arguments |= {"x": make(T, K), "w": make(E, K, N), "bias": make(E, N), "y": zeros(1, T, N)}
    with pytest.raises(error, match=message):
        matmul_ogs(**arguments | changes)
    assert not arguments["y"].any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"logits": zeros(E)}, ValueError, r"routing: 'logits' is \(8,\)"),
        ({"logits": zeros(T, E, dtype=torch.int32)}, TypeError, "'logits' is torch.int32"),
        ({"n_expts_act": 9}, ValueError, "'n_expts_act' is 9, but must be from 1 to 8"),
        ({"n_expts_act": 2.0}, TypeError, "'n_expts_act' is 2.0"),
        ({"simulated_ep": 3}, ValueError, "must divide the 8 experts"),
        ({"expt_indx": zeros(T, 2, dtype=torch.int32)}, ValueError, r"'expt_indx' is \(70, 2\)"),
        ({"expt_indx": zeros(T, TOP_K)}, TypeError, "'expt_indx' is torch.bfloat16"),
        ({"n_rows": -1}, ValueError, "'n_rows' is -1"),
        ({"n_rows": torch.tensor([1, 2])}, ValueError, "must be one integer"),
    ],
)
def test_bad_arguments_of_routing(logits, changes, error, message):
    with pytest.raises(error, match=message):
        routing(**{"logits": logits, "n_expts_act": TOP_K} | changes)


def test_bad_arguments_of_swiglu():
    with pytest.raises(ValueError, match=r"swiglu: 'a' is \(3,\)"):
        swiglu.swiglu(zeros(3), 1.0, swiglu.PrecisionConfig(None))
    with pytest.raises(ValueError, match=r"flex_ctx\.inp_data\.scale"):
        swiglu.swiglu(zeros(4), 1.0, swiglu.PrecisionConfig(None, swiglu.FlexCtx(inp_data=InFlexData(scale=zeros(2)))))


def test_a_layer_compiles_whole_with_its_options_built_inside():
    x, logits, w = torch.randn(9, 8), torch.randn(9, 4), torch.randn(4, 8, 12)

    def layer(x, logits, fn):
        data, gather, scatter = routing(logits, 2)
        config = PrecisionConfig(flex_ctx=FlexCtx(rhs_data=InFlexData()))
        activation = FusedActivation(FnSpecs("gated", fn, ("alpha", "limit")), (1.702, 7.0), 2)
        h = matmul_ogs(x, w, None, data, gather, None, config, fused_activation=activation, epilogue=Epilogue())
        y = matmul_ogs(h, w[:, :6], None, data, None, scatter, PrecisionConfig(), gammas=data.gate_scal)
        return swiglu.swiglu(y, 1.0, swiglu.PrecisionConfig(None, swiglu.FlexCtx()))

    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*lru_cache")
        for fn in (swiglu.swiglu_fn, lambda z, alpha, limit: gs.pairs(z)[0] * alpha):
            assert torch.equal(compiled(x, logits, fn), layer(x, logits, fn))


@on_both
@pytest.mark.parametrize("allow_tf32", [None, True, False], ids="fp32-{}".format)
def test_allow_tf32(device, allow_tf32):
    x, w = torch.full((T, K), 1 + 2**-13, device=device), torch.ones(N, K, device=device).T
    config = None if allow_tf32 is None else PrecisionConfig(allow_tf32=allow_tf32)
    is_rounded = device == "cuda" and allow_tf32 is not False
    assert matmul_ogs(x, w, None, precision_config=config).unique().tolist() == [K if is_rounded else K + K * 2**-13]
