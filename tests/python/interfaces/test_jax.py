"""gemmsmith.jax against jax.numpy in float32, under jit, grad and vmap."""

import functools
import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

import gemmsmith as gs

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
jax = pytest.importorskip("jax")
gj = pytest.importorskip("gemmsmith.jax", exc_type=ModuleNotFoundError)
jnp = jax.numpy

M, K, N, E = 10, 16, 24, 3
OFFSETS, K_OFFSETS = np.array([0, 4, 4, 8]), np.array([0, 5, 5, 14])
GATHER = np.array([3, -1, 0, 3, 9, 40, 2, 2, 1, 7])
GROUP = np.searchsorted(OFFSETS[1:], np.arange(M), "right")
IS_LIVE = (GROUP < E)[:, None]
IN_GROUP = (np.arange(E)[:, None] == GROUP)[..., None]
IDS = np.array([[0, 2], [2, -1], [3, 7], [2, 2], [0, 2]] * 2)


@pytest.fixture(autouse=True, params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def platform(request):
    if request.param == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA plugin")
    with jax.default_device(jax.devices(request.param)[0]), jax.default_matmul_precision("float32"):
        yield request.param


def arrays(*shapes, dtype="float32"):
    generator = np.random.default_rng(0)
    return [jnp.asarray(generator.normal(size=shape).astype("float32") / 2).astype(dtype) for shape in shapes]


def assert_close(actual, expected, tolerance=2e-5):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours, "float32"), np.asarray(theirs, "float32")
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max(initial=1e-3))


def with_gradients(function):
    def both(*arguments):
        results, pullback = jax.vjp(function, *arguments)
        cotangents = jax.tree.map(lambda y: np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype), results)
        return results, pullback(cotangents)

    return both


def check(ours, theirs, *arguments, tolerance=2e-5):
    expected = jax.jit(with_gradients(theirs))(*(x.astype("float32") for x in arguments))
    assert_close(ours(*arguments), expected[0], tolerance)
    assert_close(jax.jit(with_gradients(ours))(*arguments), expected, tolerance)


def swiglu(z):
    gate, up = jnp.split(z, 2, -1)
    return jax.nn.silu(gate) * up


def picked(a, indices=GATHER):
    return jnp.where(
        ((indices >= 0) & (indices < a.shape[-2]))[:, None], a[..., indices.clip(0, a.shape[-2] - 1), :], 0
    )


def ragged(a, b):
    return (a @ b * IN_GROUP).sum(0)


def ragged_k(a, b):
    return jnp.stack([a[:, first:last] @ b[first:last] for first, last in itertools.pairwise(K_OFFSETS)])


PRODUCTS = {
    "bias-gelu": (
        lambda a, b, c: gj.matmul(a, b.T, bias=c, activation="gelu"),
        lambda a, b, c: jax.nn.gelu(a @ b.T + c, approximate=False),
        [(2, M, K), (N, K), (N,)],
    ),
    "gated": (lambda a, b: gj.matmul(a, b, activation="swiglu"), lambda a, b: swiglu(a @ b), [(M, K), (K, N)]),
    "broadcast": (gj.matmul, jnp.matmul, [(2, 1, M, K), (3, K, N)]),
    "wider-bias": (lambda a, b, c: gj.matmul(a, b, bias=c), lambda a, b, c: a @ b + c, [(M, K), (K, N), (2, 1, N)]),
    "vector-a": (lambda a, b, c: gj.matmul(a, b, bias=c), lambda a, b, c: a @ b + c, [(K,), (2, K, N), (2, N)]),
    "vector-b": (lambda a, b, c: gj.matmul(a, b, bias=c), lambda a, b, c: a @ b + c, [(M, K), (K,), (M,)]),
    "empty": (gj.matmul, jnp.matmul, [(0, K), (K, N)]),
    "gather": (lambda a, b: gj.matmul(a, b, gather=GATHER), lambda a, b: picked(a) @ b, [(2, M, K), (K, N)]),
    "offsets": (
        lambda a, b, c: gj.matmul(a, b, bias=c, activation="silu", offsets=OFFSETS, gather=GATHER),
        lambda a, b, c: jax.nn.silu(ragged(picked(a), b) + c[GROUP.clip(0, E - 1)]) * IS_LIVE,
        [(M, K), (E, K, N), (E, N)],
    ),
    "k-offsets": (lambda a, b: gj.matmul(a, b, k_offsets=K_OFFSETS), ragged_k, [(M, K), (K, N)]),
    "k-gather": (
        lambda a, b: gj.matmul(a, b, k_offsets=K_OFFSETS, gather=np.resize(GATHER, K)),
        lambda a, b: ragged_k(picked(a.T, np.resize(GATHER, K)).T, b),
        [(M, 12), (K, N)],
    ),
    "outputs": (
        lambda a, b, c, r: gj.fuse(lambda acc, c, r, s: (acc + c, gs.tanh(acc + c) * s + r))(a, b, c, r, 0.5),
        lambda a, b, c, r: (a @ b + c, jnp.tanh(a @ b + c) * 0.5 + r),
        [(M, K), (K, N), (M, 1), (M, N)],
    ),
    "reductions": (
        gj.fuse("sum(acc * acc, axis=-1), amax(acc, axis=0, initial=c), absmax(acc)"),
        lambda a, b, c: (((a @ b) ** 2).sum(-1), jnp.maximum((a @ b).max(0), c), abs(a @ b).max()),
        [(M, K), (K, N), (N,)],
    ),
    "passes": (
        gj.fuse("q = heads(acc + c, 4); return join_heads(exp(q - logsumexp(q, keepdims=True))), log(sum(q * q))"),
        lambda a, b, c: (jax.nn.softmax(q := (a @ b + c).reshape(M, -1, 4)).reshape(M, N), jnp.log((q * q).sum())),
        [(M, K), (K, N), (N,)],
    ),
    "per-group": (
        lambda a, b, c: gj.fuse("z = acc * c; return z, sum(z * z, axis=0, per_group=True), amax(z, axis=1)")(
            a, b, gs.per_group(c), offsets=OFFSETS
        ),
        lambda a, b, c: (z := (a @ b * c * IN_GROUP).sum(0), (z * z * IN_GROUP).sum(1), z.max(1) * IS_LIVE[:, 0]),
        [(M, K), (E, K, N), (E, M, N)],
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_and_its_gradients(name):
    ours, theirs, shapes = PRODUCTS[name]
    check(ours, theirs, *arrays(*shapes))


def test_bfloat16_keeps_its_type():
    ours, theirs, shapes = PRODUCTS["bias-gelu"]
    arguments = arrays(*shapes, dtype="bfloat16")
    check(ours, theirs, *arguments, tolerance=2**-6)
    assert {x.dtype for x in jax.tree.leaves(with_gradients(ours)(*arguments))} == {jnp.dtype("bfloat16")}


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("bias-gelu", (1, None, None)),
        ("bias-gelu", (None, 2, 0)),
        ("vector-b", (0, 0, None)),
        ("reductions", (0, 0, None)),
    ],
)
def test_vmap_inside_and_outside_grad(name, axes):
    ours, theirs, shapes = PRODUCTS[name]
    arguments = arrays(
        *(s if axis is None else (*s[:axis], 3, *s[axis:]) for s, axis in zip(shapes, axes, strict=True))
    )
    check(jax.vmap(ours, axes), jax.vmap(theirs, axes), *arguments)
    assert_close(*(jax.jit(jax.vmap(with_gradients(f), axes))(*arguments) for f in (ours, theirs)))


@pytest.mark.parametrize("name", ["bias-gelu", "outputs", "wider-bias"])
def test_gradients_for_each_example_need_no_loop(name):
    ours, theirs, shapes = PRODUCTS[name]
    arguments, axes = arrays((3, *shapes[0]), *shapes[1:]), (0, *[None] * (len(shapes) - 1))
    ours, theirs = (jax.jit(jax.vmap(with_gradients(f), axes)) for f in (ours, theirs))
    assert_close(ours(*arguments), theirs(*arguments))
    assert "while" not in ours.lower(*arguments).as_text()


def test_joined_weights():
    ours = lambda a, gate, up: gj.matmul(a, gs.concat((gate, up), -1), activation="swiglu")  # noqa: E731
    check(ours, lambda a, gate, up: jax.nn.silu(a @ gate) * (a @ up), *arrays((M, K), (K, N), (K, N)))


def test_a_mapped_layer_is_one_product_and_copies_no_weight():
    x, w = arrays((5, K), (N, K))
    layer = jax.vmap(lambda x, w: gj.matmul(x, w.T), (0, None))
    text = jax.jit(layer).lower(x, w).compile().as_text()
    assert text.count('custom_call_target="gemmsmith"') == 1 and f"[{K},{N}]" not in text
    assert f"5x{K}x{N}" not in jax.jit(jax.grad(lambda w: layer(x, w).sum())).lower(w).as_text()


def test_second_derivatives_scan_and_remat():
    def twice(layer):
        def loss(x, w):
            return jax.lax.scan(lambda x, _: (jax.checkpoint(layer)(x, w), None), x, length=2)[0].sum()

        return jax.jit(jax.grad(lambda x, w: (jax.grad(loss)(x, w) ** 2).sum(), (0, 1)))(*arrays((M, K), (K, K)))

    assert_close(twice(functools.partial(gj.matmul, activation="silu")), twice(lambda x, w: jax.nn.silu(x @ w)), 1e-4)


@pytest.mark.parametrize(
    ("format", "block"),
    [("float8_e4m3fn", (128, 128)), ("int8", (1, -1)), ("mxfp4", None), ("nvfp4", None), ("int4", (1, 32))],
)
def test_quantized_weights_pass_gradients_on(format, block):
    x, w = arrays((M, 256), (160, 256))
    quantized = gs.quantize(np.asarray(w), format, block=block, symmetric=format != "int4")
    parts = {name: getattr(quantized, name) for name in ("values", "scales", "zero_point", "global_scale")}
    on_device = gs.Quantized(**jax.tree.map(jnp.asarray, parts), block=block, format=format)
    check(lambda x: gj.matmul(x, on_device.T), lambda x: x @ quantized.dequantize().T, x)
    assert_close(jax.jit(lambda w: gj.matmul(x, w.T))(on_device), x @ quantized.dequantize().T)


@pytest.mark.parametrize("options", ["int8, block=(1, 128)", "mxfp4", "nf4", "float8_e4m3fn, scale=0.5"])
def test_quantized_outputs(options):
    a, b = (jnp.round(4 * x) for x in arrays((M, K), (K, 256)))
    fused = gs.fuse(f"quantize(acc, {options})")
    ours, theirs = jax.jit(gj.fuse(fused))(a, b), fused(np.asarray(a), np.asarray(b))
    assert_close(jax.tree.map(np.asarray, ours).dequantize(), theirs.dequantize(), 0)


def plain_moe(x, weights, w_in, w_out, bias_in, bias_out, ids=IDS):
    by_expert = swiglu(x @ w_in + bias_in[:, None]) @ w_out + bias_out
    return jnp.einsum("tke,tk,eth->th", ids[..., None] == np.arange(E), weights, by_expert)


def our_moe(x, weights, w_in, w_out, bias_in, bias_out, ids=IDS):
    return gj.moe(x, ids, weights, w_in, w_out, bias_in=bias_in, bias_out=bias_out)


MOE_SHAPES = [(M, K), (M, 2), (E, K, 2 * N), (E, N, K), (E, 2 * N), (K,)]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 2**-5)])
def test_moe_and_its_gradients(dtype, tolerance):
    check(our_moe, plain_moe, *arrays(*MOE_SHAPES, dtype=dtype), tolerance=tolerance)


def test_moe_with_a_residual_under_vmap():
    def ours(x, residual, weights, w_in, w_out, bias_in, bias_out):
        return gj.moe(x, IDS, weights, w_in, w_out, bias_in=bias_in, bias_out=bias_out, residual=residual)

    def plain(x, residual, *rest):
        return plain_moe(x, *rest) + residual

    axes = (None, 0, *[None] * 5)
    check(jax.vmap(ours, axes), jax.vmap(plain, axes), *arrays(MOE_SHAPES[0], (2, M, K), *MOE_SHAPES[1:]))


@pytest.mark.parametrize("mapped", [0, 3])
def test_moe_under_vmap(mapped):
    axes = tuple(0 if i == mapped else None for i in range(6))
    arguments = arrays(*((2, *shape) if i == mapped else shape for i, shape in enumerate(MOE_SHAPES)))
    check(jax.vmap(our_moe, axes), jax.vmap(plain_moe, axes), *arguments)


def test_moe_takes_what_the_library_does():
    x, weights, w_in, w_out = map(np.asarray, arrays((M, 128), (M, 2), (E, 256, 128), (E, 128, 128)))
    w_in, w_out = (gs.quantize(w, "mxfp4").mT for w in (w_in, w_out))
    options = {"activation": lambda g, u: gs.swiglu_oai(g, u, limit=1.0), "gate_layout": "pairs"}
    assert_close(gj.moe(x, IDS, weights, w_in, w_out, **options), gs.moe(x, IDS, weights, w_in, w_out, **options))


def test_refusals_name_their_cause():
    a, b = arrays((M, K), (K, N))
    weight = gs.Quantized(b.astype("int8"), jnp.ones(()))
    for call, error, words in [
        (lambda: jax.jit(gj.matmul)(a, a), ValueError, r"matmul: .*\(10, 16\)"),
        (lambda: jax.jit(gs.matmul)(a, b), TypeError, r"gemmsmith\.jax"),
        (lambda: gj.matmul(a, b, out=a), TypeError, "'out' is not an option"),
        (lambda: gj.matmul(a, gs.pack(np.asarray(b))), TypeError, "of type Packed"),
        (lambda: gj.matmul(a, b, precision="best"), ValueError, "'precision'"),
        (lambda: gj.matmul(a.astype("int16"), b), TypeError, "int16"),
        (lambda: gj.moe(a, IDS, a, b, b), ValueError, "moe: "),
        (lambda: jax.grad(lambda w: gj.matmul(a, w).sum(), allow_int=True)(weight), TypeError, "stop_gradient"),
        (lambda: gj.matmul(a, b, config="nonsense").block_until_ready(), Exception, "nonsense"),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_sums_the_gradients_of_what_devices_share(platform, check_vma):
    mesh, rows = jax.sharding.Mesh(jax.devices(platform)[:2], ("rows",)), jax.P("rows")

    def sharded(function, *split):
        def call(*arguments):
            specs = tuple(rows if i in split else jax.P() for i in range(len(arguments)))
            return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=check_vma)(*arguments)

        return call

    ours, theirs, shapes = PRODUCTS["bias-gelu"]
    check(sharded(ours, 0), theirs, *arrays(*shapes))
    check(lambda *x: sharded(our_moe, 0, 1, 6)(*x, IDS), plain_moe, *arrays(*MOE_SHAPES))


def test_the_handlers_come_from_the_cache_unless_they_are_damaged(tmp_path, platform):
    if platform == "gpu":
        pytest.skip("the same on any platform")
    (tmp_path / "jax").mkdir()
    environment = {**os.environ, "GEMMSMITH_CACHE_DIR": str(tmp_path), "CXX": "/nonexistent/c++"}

    def imported(length):
        for kept in gs._native.cache_folder().glob("jax/*.so"):
            (tmp_path / "jax" / kept.name).write_bytes(kept.read_bytes()[:length])
        command = [sys.executable, "-c", "import gemmsmith.jax, sys; assert 'torch' not in sys.modules"]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    assert imported(None).returncode == 0
    assert "Install g++" in imported(5000).stderr


def test_wide_numbers_are_kept_or_refused():
    one = jnp.ones((1, 1))
    assert float(gj.fuse("acc / (p * q)")(one, one, 50000, 50000)[0, 0]) == pytest.approx(4e-10)
    assert gj.fuse("acc * (p - q) + c")(one, one, 2**40 + 500, 2**40, one) == 501
    for inputs, options in ((np.array([2**40]),), {}), ((1e300,), {}), ((1.0,), {"gather": np.array([2**32])}):
        with pytest.raises(ValueError, match="JAX would narrow"):
            gj.fuse("acc * p")(one, one, *inputs, **options)


@pytest.mark.parametrize("batch", [(), (E,)])
def test_transposed_operands_and_their_gradients_cost_no_copy(batch):
    def gradients(matmul):
        return jax.jit(jax.grad(lambda x, w: jnp.sin(matmul(x.mT, w.mT)).sum(), (0, 1)))

    operands = arrays((*batch, K, M), (*batch, N, K))
    program = gradients(gj.matmul).lower(*operands).compile().as_text()
    assert " transpose(" not in program and " copy(" not in program
    for ours, expected in zip(gradients(gj.matmul)(*operands), gradients(jnp.matmul)(*operands), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)
