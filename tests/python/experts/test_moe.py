"""`gs.moe`, against a loop over slots in float64."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import backends
from support.case import BF16, FP32
from support.memory import poisoned_allocations
from support.parameters import with_each_poison

import gemmsmith as gs

on_each_device = pytest.mark.parametrize(
    "backend", ["cpu-eigen", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
E, H, INNER = 4, 64, 64


def swiglu(z):
    gate, up = np.split(z, 2)
    return gate / (1 + np.exp(-gate)) * up


def gpt_oss(z):
    gate, up = np.minimum(z[::2], 1), np.clip(z[1::2], -1, 1)
    return gate / (1 + np.exp(-1.702 * gate)) * (up + 1)


def layer_of(backend, tokens=(70,), top_k=2, *, experts=E, hidden=H, inner=INNER, gated=True, bias=False, seed=0):
    """Weights lie as linear layers keep them. Some slots are skipped, and some tokens choose an expert twice."""
    random = np.random.default_rng(seed)
    columns = inner * (1 + gated)

    def normal(*shape, scale=1.0, dtype=BF16):
        return backend.from_numpy(scale * random.standard_normal(shape), dtype)

    return {
        "x": normal(*tokens, hidden),
        "ids": backend.indices(random.integers(-1, experts + 1, (*tokens, top_k))),
        "weights": normal(*tokens, top_k, dtype=FP32),
        "w_in": normal(experts, columns, hidden, scale=1 / 8).swapaxes(1, 2),
        "w_out": normal(experts, hidden, inner, scale=1 / 8).swapaxes(1, 2),
        "bias_in": normal(experts, columns) if bias else None,
        "bias_out": normal(experts, hidden) if bias else None,
    }


def check_layer(backend, layer, activate=swiglu, **changes):
    """`changes` are options, or other forms of the same tensors."""
    x, ids, weights, w_in, w_out, *biases = (
        None if tensor is None else backend.to_numpy(tensor).astype(np.float64) for tensor in layer.values()
    )
    bias_in, bias_out = (
        np.broadcast_to(0 if bias is None else bias, w.shape[::2])
        for bias, w in zip(biases, (w_in, w_out), strict=True)
    )
    expected, sizes = np.zeros(x.shape), np.zeros(x.shape)
    for slot in np.ndindex(ids.shape):
        if 0 <= (e := int(ids[slot])) < len(w_in):
            h = activate(x[slot[:-1]] @ w_in[e] + bias_in[e])
            expected[slot[:-1]] += weights[slot] * (h @ w_out[e] + bias_out[e])
            sizes[slot[:-1]] += abs(weights[slot]) * (abs(h) @ abs(w_out[e]) + abs(bias_out[e]))
    with poisoned_allocations():
        actual = backend.to_numpy(gs.moe(**{**layer, **changes}))
    assert actual.shape == expected.shape
    # The activation, an expert's result and the sum are each rounded by up to 2^-8 of the terms' sizes.
    assert (abs(actual.astype(np.float64) - expected) <= 3 * 2**-8 * sizes).all()


@on_each_device
@pytest.mark.parametrize(("tokens", "top_k"), [((70,), 2), ((1,), 3), ((), 2), ((2, 3, 5), 1), ((0,), 2), ((6,), 0)])
def test_any_number_of_tokens_and_choices(backend, tokens, top_k):
    check_layer(backend, layer_of(backend, tokens, top_k))


@on_each_device
@pytest.mark.parametrize("n_major", [False, True])
@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(1, 10, 600), (4, 8, 5), (3, 2, 1), (2, 17, 600)])
def test_a_few_tokens(backend, tokens, top_k, experts, n_major):
    """Up to 32 slots are not sorted, and may repeat an expert."""
    layer = layer_of(backend, (tokens,), top_k, experts=experts, inner=32, bias=True)
    if n_major:
        layer |= {name: backend.from_numpy(backend.to_numpy(layer[name]), BF16) for name in ("w_in", "w_out")}
    check_layer(backend, layer)
    check_layer(backend, layer | {"ids": backend.indices(np.full((tokens, top_k), -1))})


@on_each_device
@with_each_poison
def test_an_expert_harms_only_the_tokens_that_chose_it(backend, poison):
    x, weights = backend.from_numpy(np.ones((3, 64)), BF16), backend.from_numpy(np.array([[1, np.nan]] * 3), FP32)
    w_in = backend.from_numpy(np.array([1, np.nan, 3])[:, None, None] * np.ones((64, 64)), BF16).swapaxes(1, 2)
    w_out = backend.from_numpy(np.tile(np.eye(64), (3, 1, 1)), BF16).swapaxes(1, 2)
    ids = backend.indices([[2, -1], [1, 3], [0, 2**32 + 1]], "int64")
    with poisoned_allocations(poison):
        y = backend.to_numpy(gs.moe(x, ids, weights, w_in, w_out, activation=gs.abs, residual=x))
    np.testing.assert_array_equal(y.astype(np.float32), np.array([[193], [np.nan], [65]]).repeat(64, 1))


def test_an_activation_cannot_know_its_row():
    x, ids, w = np.ones((1, 4), np.float32), np.zeros((1, 1), np.int32), np.ones((2, 4, 4), np.float32)
    with pytest.raises(ValueError, match=r"moe: 'activation' uses row\(\)"):
        gs.moe(x, ids, x[:, :1], w, w, activation=lambda z: z + gs.row())


@on_each_device
def test_more_slots_than_one_block_sorts(backend):
    check_layer(backend, layer_of(backend, (700,), 4))


@on_each_device
def test_biases_and_a_function_of_pairs(backend):
    layer = layer_of(backend, bias=True)
    check_layer(backend, layer, gpt_oss, activation=lambda g, u: gs.swiglu_oai(g, u, limit=1), gate_layout="pairs")


@pytest.mark.parametrize(
    "backend", ["cpu-eigen", pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.long])], indirect=True
)
def test_odd_sizes_shared_biases_and_other_types(backend):
    layer = layer_of(backend, hidden=21, inner=13, gated=False, bias=True)
    layer.update(bias_in=layer["bias_in"][0], bias_out=layer["bias_out"][1])
    layer.update(ids=backend.indices(backend.to_numpy(layer["ids"]), "int64"))
    layer.update(weights=backend.from_numpy(backend.to_numpy(layer["weights"]), BF16))
    check_layer(backend, layer, np.tanh, activation=gs.tanh, out_dtype="float32", max_sms=3)
    check_layer(backend, layer_of(backend, inner=0, bias=True))


@on_each_device
def test_gate_and_up_as_a_concat(backend):
    layer = layer_of(backend)
    check_layer(backend, layer, w_in=gs.concat((layer["w_in"][..., :INNER], layer["w_in"][..., INNER:]), -1))


@on_each_device
def test_leading_axes_that_do_not_merge_and_out(backend):
    layer = layer_of(backend, (5, 14))
    layer.update({name: layer[name].swapaxes(0, 1) for name in ("x", "ids", "weights")})
    buffer = backend.from_numpy(np.full((14, 5, 2 * H), 7), BF16)
    check_layer(backend, layer, out=buffer[..., H:])
    assert (backend.to_numpy(buffer)[..., :H] == 7).all()


@on_each_device
@with_each_poison
def test_skipped_slots(backend, poison):
    x, weights = backend.from_numpy(np.ones((5, 64)), BF16), backend.from_numpy(np.ones((5, 2)), FP32)
    w_in = backend.from_numpy(np.arange(1, 5)[:, None, None] * np.ones((64, 64)), BF16).swapaxes(1, 2)
    w_out = backend.from_numpy(np.tile(np.eye(64), (4, 1, 1)), BF16).swapaxes(1, 2)
    ids = backend.indices([[0, -1], [-1, -1], [3, 4], [2, 2], [1, 2147483647]])
    with poisoned_allocations(poison) as allocated:
        y = backend.to_numpy(gs.moe(x, ids, weights, w_in, w_out, activation="relu"))
    assert len(allocated) == 2, "the result and the workspace"
    assert y.tolist() == [[value] * 64 for value in (64, 0, 256, 384, 128)]


def in_new_process(call, **variables):
    """The items that a function of this file returns, as text."""
    path = os.pathsep.join(
        [str(Path(__file__).parent), str(Path(__file__).parents[1]), str(Path(gs.__file__).parents[1]), *sys.path]
    )
    command = [sys.executable, "-c", f"import test_moe; print(*test_moe.{call})"]
    return subprocess.check_output(command, env={**os.environ, "PYTHONPATH": path, **variables}, text=True).split()


def hashes_of_repeated_calls(backend_name):
    backend = backends.named(backend_name)
    layer = layer_of(backend, (300 if backend_name == "gpu" else 20,), 8, experts=16)
    logits = backend.from_numpy(np.random.default_rng(0).standard_normal((len(layer["x"]), 16)), BF16)
    results = (gs.moe(**{**layer, **gs.route(logits, 8)._asdict()}) for _ in range(100))
    return {hashlib.sha256(backend.to_numpy(y).tobytes()).hexdigest() for y in results}


@on_each_device
def test_a_layer_repeats_its_bits_in_two_processes(backend):
    (ours,) = hashes_of_repeated_calls(backend.name)
    assert in_new_process(f"hashes_of_repeated_calls({backend.name!r})") == [ours]


@pytest.mark.gpu
def test_one_graph_serves_any_routing(backend):
    torch, layer = backend.torch, layer_of(backend, (256,), 1)
    logits = torch.zeros(256, E, dtype=torch.bfloat16, device="cuda")

    def run():
        return gs.moe(**{**layer, **gs.route(logits, 1, softmax="before")._asdict()})

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run()
    gs.moe(**layer_of(backend, (700,), 4))
    for sizes in [[64, 64, 64, 64], [256, 0, 0, 0], [0, 1, 0, 255]] * 4:
        chosen = backend.indices(np.random.default_rng(0).permutation(np.repeat(range(E), sizes)), "int64")
        logits.uniform_().scatter_(1, chosen[:, None], 2)
        layer["x"].normal_()
        graph.replay()
        assert torch.equal(replayed, run())


def kernels_after_each_routing():
    layer, counts = layer_of(backends.named("gpu"), (700,), 4), []
    for routing in range(100):
        layer["ids"].random_(-1, 1 + routing % E)
        gs.moe(**layer)
        counts.append(len(list(Path(os.environ["GEMMSMITH_CACHE_DIR"]).rglob("*.kernel"))))
    return counts


@pytest.mark.gpu
def test_only_the_first_routing_compiles(tmp_path):
    counts = in_new_process("kernels_after_each_routing()", GEMMSMITH_CACHE_DIR=str(tmp_path))
    assert len(counts) == 100
    assert set(counts) == {counts[0]} != {"0"}


@pytest.mark.gpu
def test_cupy(backend):
    cupy, layer = pytest.importorskip("cupy"), layer_of(backend, (700,), 4)
    logits = backend.from_numpy(np.random.default_rng(0).standard_normal((700, 100)), FP32)
    ids, weights = gs.route(cupy.from_dlpack(logits), 4)
    rows = gs.sort_by_expert(ids, 100).rows
    assert isinstance(weights, cupy.ndarray)
    np.testing.assert_array_equal(rows.get(), gs.sort_by_expert(gs.route(logits, 4).ids, 100).rows.cpu())
    with pytest.raises(TypeError, match="one framework"):
        gs.moe(**{**layer, "ids": ids})


def changed(name, change):
    return lambda layer: {name: change(layer[name])}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (changed("x", lambda x: x[:, :8]), ValueError, r"'w_in' is \(4, 64, 128\) and 'x' is \(70, 8\)"),
        (changed("x", lambda x: x.astype(np.float32)), TypeError, "'x' is float32 and 'w_in' is bfloat16"),
        (changed("x", lambda x: x.astype(np.int32)), TypeError, "'x' is int32"),
        (changed("ids", lambda x: x[:3]), ValueError, r"'ids' is \(3, 2\)"),
        (changed("ids", lambda x: x[:, 0]), ValueError, r"'ids' is \(70,\).* \(70, 1\)"),
        (changed("ids", lambda x: x.astype(np.float32)), TypeError, "'ids' is float32"),
        (changed("weights", lambda x: x[:, :1]), ValueError, r"'weights' is \(70, 1\)"),
        (changed("weights", lambda x: None), TypeError, "'weights' is None"),
        (changed("w_in", lambda x: x[0]), ValueError, r"'w_in' is \(64, 128\)"),
        (changed("w_in", lambda x: x[:0]), ValueError, "'w_in' .* 0 experts"),
        (changed("w_in", lambda x: x.swapaxes(1, 2)), ValueError, r"'w_in' is \(4, 128, 64\).* \.mT"),
        (changed("w_out", lambda x: x[:3]), ValueError, r"'w_out' is \(3, 64, 64\)"),
        (changed("bias_in", lambda x: x[:, :64]), ValueError, r"'bias_in' is \(4, 64\)"),
        (changed("bias_out", lambda x: x[:2]), ValueError, r"'bias_out' is \(2, 64\)"),
        (changed("out", lambda x: x[:5]), ValueError, r"'out' is \(5, 64\)"),
        (lambda layer: {"x": layer["out"]}, ValueError, "'out' shares memory with 'x'"),
        (lambda _: {"activation": "relu"}, ValueError, "'w_in' .* an ungated activation"),
        (lambda _: {"activation": "relu", "gate_layout": "pairs"}, ValueError, "'gate_layout' is pairs"),
        (lambda _: {"activation": "swish"}, ValueError, "'activation' is 'swish'"),
        (lambda _: {"activation": gs.swiglu_oai}, ValueError, "'activation' is 'swiglu_oai'.* limit"),
        (lambda _: {"activation": None}, TypeError, "'activation' is None"),
        (lambda _: {"activation": lambda a, b, c: a}, TypeError, r"'activation' .* \(gate, up\)"),
        (lambda _: {"gate_layout": "rows"}, ValueError, "'gate_layout' is 'rows'"),
        (lambda _: {"precision": "high"}, ValueError, "'precision' is 'high'"),
        (lambda _: {"max_sms": 0}, ValueError, "'max_sms' is 0"),
        (lambda _: {"out_dtype": "float32"}, TypeError, "'out' is bfloat16"),
    ],
)
def test_refusals_are_in_the_layers_terms_and_write_nothing(change, error, message):
    backend = backends.named("cpu-eigen")
    out = backend.from_numpy(np.full((70, H), 7), BF16)
    layer = {**layer_of(backend, bias=True), "out": out}
    with pytest.raises(error, match=f"^moe: {message}"):
        gs.moe(**{**layer, **change(layer)})
    assert (out == 7).all()
