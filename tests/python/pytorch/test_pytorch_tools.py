"""The counter of operations, the profiler and the meta device know every call and layer."""

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from torch.utils._pytree import tree_leaves  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from gemmsmith.torch import MLP, Linear  # noqa: E402

M, K, N, E, TOP_K = 6, 32, 64, 4, 2
PRODUCT = 2 * M * K * N
FUSED = gs.fuse("return gelu(acc), sum(acc, axis=0), quantize(acc, int8, block=(1, -1))")


def ones(*shape):
    return torch.ones(shape, requires_grad=True)


def ids(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def frozen(format="mxfp4"):
    return gs.quantize(torch.ones(N, K), format)


# The operator, the call, and its operations forward and backward.
CALLS = {
    "matmul": ("fused", lambda: gs.matmul(ones(3, M, K), ones(K, N), bias=ones(N)), 3 * PRODUCT, 6 * PRODUCT),
    "out": ("fused", lambda: gs.matmul(torch.ones(M, K), torch.ones(K, N), out=torch.empty(M, N)), PRODUCT, 0),
    "fuse": ("fused", lambda: FUSED(ones(M, K), ones(K, N)), PRODUCT, 2 * PRODUCT),
    "ragged": ("fused", lambda: gs.matmul(ones(M, K), ones(E, K, N), offsets=ids(E + 1)), PRODUCT, 2 * PRODUCT),
    "ragged-k": ("fused", lambda: gs.matmul(ones(M, K), ones(K, N), k_offsets=ids(E + 1)), PRODUCT, 2 * PRODUCT),
    "packed": ("fused", lambda: gs.matmul(ones(M, K).bfloat16(), gs.pack(frozen().T)), PRODUCT, PRODUCT),
    "linear": ("linear", lambda: Linear(K, N, activation="gelu")(ones(M, K)), PRODUCT, 2 * PRODUCT),
    "mlp": ("mlp", lambda: MLP(K, N)(ones(M, K)), 3 * PRODUCT, 6 * PRODUCT),
    "moe": (
        "moe",
        lambda: gs.moe(ones(M, K), ids(M, TOP_K), ones(M, TOP_K), ones(E, K, 2 * N), ones(E, N, K)),
        3 * TOP_K * PRODUCT,
        6 * TOP_K * PRODUCT,
    ),
    "route": ("route", lambda: gs.route(ones(M, E), TOP_K), 0, 0),
    "sort": ("sort_by_expert", lambda: gs.sort_by_expert(ids(M, TOP_K), E), 0, 0),
    "combine": ("combine", lambda: gs.combine(ones(M, N), ids(M, TOP_K), ones(M, TOP_K)), 0, 0),
    "quantize": ("quantize", lambda: gs.quantize(torch.ones(N, K), "int8", block=(1, 16)), 0, 0),
    "dequantize": ("dequantize", lambda: frozen().dequantize(), 0, 0),
    "sparse": ("to_dense", lambda: gs.sparse24(torch.ones(K, N).bfloat16(), prune=True).to_dense(), 0, 0),
}
each_call = pytest.mark.parametrize(("name", "call", "forward", "backward"), CALLS.values(), ids=CALLS)


def go_backward(results):
    losses = [x.sum() for x in tree_leaves(results) if x.requires_grad]
    if losses:
        sum(losses).backward()


@each_call
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_operations_are_counted(name, call, forward, backward, device):
    with torch.device(device), FlopCounterMode(display=False) as counter:
        results = call()
        assert counter.get_total_flops() == forward
        go_backward(results)
    assert counter.get_total_flops() == forward + backward


@each_call
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_profiler_sees_it(name, call, forward, backward, mode):
    with mode(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        go_backward(call())
    seen = [event.name for event in profile.events()]
    assert seen.count(f"gemmsmith::{name}") == 1
    assert "gemmsmith::backward" in seen or not backward or mode is not torch.enable_grad


@each_call
def test_the_meta_device_gives_the_real_layouts(name, call, forward, backward):
    real = tree_leaves(call())
    with torch.device("meta"):
        sketched = tree_leaves(call())
    assert all(x.is_meta for x in sketched)
    layouts = ([(x.shape, x.stride(), x.dtype, x.requires_grad) for x in each] for each in (real, sketched))
    assert next(layouts) == next(layouts)


@pytest.mark.parametrize("devices", [("cpu", "meta", "cpu"), ("meta", "cpu", "meta"), ("meta", "meta", "cpu")])
def test_a_tensor_with_no_values_never_reaches_a_real_result(devices):
    a, b, out = (torch.ones(4, 4, device=device) for device in devices)
    with pytest.raises(ValueError, match=r"matmul: the tensors are on (cpu and meta|meta and cpu)"):
        gs.matmul(a, b, out=out)


def test_the_experts_of_transformers_run_on_the_meta_device():
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("gemmsmith.hf")
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2}
    with torch.device("meta"):
        config = transformers.Qwen3MoeConfig(vocab_size=100, num_hidden_layers=1, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.set_experts_implementation("gemmsmith")
        assert model.model.layers[0].mlp(torch.empty(1, 4, 64)).shape == (1, 4, 64)
