"""`linear` and `mlp` with `fp8`, against the recipes as PyTorch computes them."""

import functools

import pytest

torch = pytest.importorskip("torch")

from support.fp8 import RECIPES, Layers, error_of, results_of, uneven  # noqa: E402
from support.models import DEVICES  # noqa: E402

from gemmsmith import _native  # noqa: E402
from gemmsmith.torch import MLP, Linear, linear, mlp  # noqa: E402
from gemmsmith.torch._ops import fp8_cache  # noqa: E402

F, BF16 = torch.nn.functional, torch.bfloat16
# A GPU's tensor cores keep about 14 bits of a sum.
EXACT = {"cpu": 2e-6, "cuda": 5e-4}
# A sum that rounds the other way changes an element of the next operand by an eighth. fp8 itself is off by 5e-2.
CHAINED = 1.5e-2
each_recipe = pytest.mark.parametrize("recipe", RECIPES)
each_device = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(found, expected, tolerance):
    errors = [error_of(x, y) for x, y in zip(found, expected, strict=True)]
    assert all(error < tolerance for error in errors), errors


def assert_equal(found, expected):
    assert all(torch.equal(x, y) for x, y in zip(found, expected, strict=True))


def plain_mlp(recipe, x, gate, up, down):
    left, right = Layers.apply(recipe, x, gate, up).chunk(2, -1)
    return Layers.apply(recipe, F.silu(left) * right, down)


@each_device
@each_recipe
def test_the_least_update_moves_no_weight_that_came_from_bfloat16(device, recipe):
    weight, x = torch.randn(256, 256, device=device).to(BF16).float(), torch.eye(256, device=device)
    before, after = (linear(x, w, fp8=f"{recipe}:always") for w in (weight, weight * (1 + 1e-5 * weight.sign())))
    assert torch.equal(before, after)


def mlp_tensors(tokens=200, hidden=136, inner=200, **where):
    return uneven(tokens, hidden, **where) * 4, *(
        uneven(*x, **where) for x in [(inner, hidden)] * 2 + [(hidden, inner)]
    )


@each_device
@each_recipe
@pytest.mark.parametrize("shape", [(256, 384, 128), (1300, 136, 264), (1, 1, 1), (131, 7, 259)])
def test_all_three_products_follow_the_recipe(shape, recipe, device):
    m, n, k = shape
    tensors = uneven(m, k, device=device), uneven(n, k, device=device)
    found = results_of(functools.partial(linear, fp8=f"{recipe}:always"), *tensors)
    assert_close(found, results_of(functools.partial(Layers.apply, recipe), *tensors), EXACT[device])


@each_device
@each_recipe
@pytest.mark.parametrize(("dtype", "master"), [(BF16, BF16), (BF16, torch.float32), (torch.float16, torch.float32)])
@pytest.mark.parametrize("is_turned", [False, True])
def test_master_weights_of_any_type_and_layout(dtype, master, is_turned, recipe, device):
    x, weight = uneven(3, 50, 264, device=device, dtype=dtype), uneven(200, 264, device=device, dtype=master)
    if is_turned:
        x, weight = (tensor.mT.contiguous().mT for tensor in (x[0], weight))
    found = results_of(functools.partial(linear, fp8=f"{recipe}:always"), x, weight)
    expected = results_of(lambda x, w: Layers.apply(recipe, x.flatten(0, -2), w).view(*x.shape[:-1], -1), x, weight)
    assert [y.dtype for y in found] == [dtype, dtype, master]
    assert_close(found, expected, torch.finfo(dtype).eps)


@each_device
@each_recipe
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_a_bias_and_an_activation(activation, recipe, device):
    def plain(x, weight, bias):
        z = Layers.apply(recipe, x, weight) + bias
        return F.gelu(z) if activation == "gelu" else F.silu(z[:, :100]) * z[:, 100:]

    tensors = uneven(150, 136, device=device) * 4, uneven(200, 136, device=device), torch.randn(200, device=device)
    found = results_of(functools.partial(linear, activation=activation, fp8=f"{recipe}:always"), *tensors)
    assert_close(found, results_of(plain, *tensors), CHAINED)


@each_device
@each_recipe
@pytest.mark.parametrize("inner", [200, 256])
def test_an_mlp(inner, recipe, device):
    tensors = mlp_tensors(inner=inner, device=device)
    found = results_of(functools.partial(mlp, fp8=f"{recipe}:always"), *tensors)
    # An element of e5m2 changes by twice as much, half as often.
    tolerance = CHAINED * (2**0.5 if recipe == "tensor" else 1)
    assert_close(found, results_of(functools.partial(plain_mlp, recipe), *tensors), tolerance)


@each_device
@each_recipe
def test_gradients_of_1e_9_survive(recipe, device):
    tensors, layer = mlp_tensors(device=device, dtype=BF16), functools.partial(mlp, fp8=f"{recipe}:always")
    small = results_of(layer, *tensors, unit=2**-30)
    assert_equal([x * 2**30 for x in small[1:]], results_of(layer, *tensors)[1:])
    assert all(x.any() for x in small)


@each_device
@each_recipe
@pytest.mark.parametrize("value", [float("inf"), float("nan")])
def test_a_gradient_scaler_sees_an_overflow(value, recipe, device):
    x, weight = (uneven(size, 136, device=device).requires_grad_() for size in (150, 200))
    dy = torch.ones(150, 200, device=device)
    dy[140, 7] = value
    dx, dw = torch.autograd.grad(linear(x, weight, fp8=f"{recipe}:always"), (x, weight), dy)
    assert not dx[140].isfinite().any() and not dw[7].isfinite().any()


@each_recipe
def test_a_small_layer_stays_in_its_type(recipe):
    x, *weights = mlp_tensors(dtype=BF16)
    found = results_of(functools.partial(mlp, fp8=recipe), x, *(w.float() for w in weights))
    assert_equal([y.to(BF16) for y in found], results_of(mlp, x, *weights))
    empty = results_of(functools.partial(mlp, fp8=f"{recipe}:always"), x[:0], *weights)
    assert not any(y.any() for y in empty)


@pytest.mark.parametrize(
    ("shape", "options", "is_in_fp8"),
    [
        ((8192, 4096, 4096), "", True),
        ((2048, 4096, 4096), "", False),
        ((8192, 3072, 1024), "", False),
        ((65536, 512, 1024), "", False),
        ((1, 4096, 4096), "batch_invariant=1", True),
    ],
)
def test_which_layers_are_large_enough(shape, options, is_in_fp8):
    m, n, k = shape
    recipe = _native.Recipe(f"linear fp8=row {options}".encode())
    problems = _native.describe(recipe, "t,t,", (((m, k), "bfloat16"), ((n, k), "bfloat16"))).problems
    assert any("float8" in line for line in problems) == is_in_fp8


def test_only_fp8_is_saved_of_the_input():
    x, weight, saved = uneven(256, 128).requires_grad_(), uneven(384, 128).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y):
        linear(x, weight, fp8="block:always")
    assert [y.nbytes for y in saved] == [weight.nbytes, x.numel(), x.numel() // 128 * 4]


@each_recipe
def test_autocast_leaves_the_master_weights_alone(recipe):
    x, *weights = mlp_tensors()
    layer = functools.partial(mlp, fp8=f"{recipe}:always")
    found = results_of(torch.autocast("cpu", BF16)(layer), x, *weights)
    assert_equal(found, [y.to(z.dtype) for y, z in zip(results_of(layer, x.to(BF16), *weights), found, strict=True)])
    assert [y.dtype for y in found] == [BF16] + [torch.float32] * 4


@each_recipe
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant, recipe):
    layer, xs = MLP(136, 200, fp8=f"{recipe}:always"), [uneven(150, 136).requires_grad_() for _ in range(2)]

    def gradients(run):
        layer.zero_grad()
        for y in [run(x) for x in xs]:  # The second is computed again once there are gradients, and so with a cache.
            y.square().sum().backward()
        return [x.grad for x in layer.parameters()]

    checkpointed = functools.partial(torch.utils.checkpoint.checkpoint, layer, use_reentrant=is_reentrant)
    assert_equal(gradients(checkpointed), gradients(layer))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fp8", ["block:always", "row:always", "block"])
def test_compiled(fp8, dynamic):
    layer = functools.partial(mlp, fp8=fp8)
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: layer(*x), backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for tokens in (200, 300):
        tensors = mlp_tensors(tokens)
        assert_equal(results_of(compiled, *tensors), results_of(layer, *tensors))


def test_one_compiled_graph_serves_both_sides_of_the_rule():
    layer, weight = functools.partial(linear, fp8="block"), uneven(2048, 2048, dtype=BF16)
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: layer(*x), backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, is_in_fp8 in ((3, False), (12500, True)):
        x = uneven(tokens, 2048, dtype=BF16)
        found = results_of(compiled, x, weight)
        assert_equal(found, results_of(layer, x, weight))
        assert (error_of(found[0][:3], x[:3].float() @ weight.float().T) > 0.01) == is_in_fp8


def test_main_grad():
    layer, x = Linear(136, 200, fp8="row:always", main_grad=True), uneven(150, 136)
    layer.weight.main_grad = torch.zeros(200, 136)
    for _ in range(2):
        layer(x).sum().backward()
    (expected,) = torch.autograd.grad(linear(x, layer.weight, fp8="row:always").sum(), layer.weight)
    torch.testing.assert_close(layer.weight.main_grad, 2 * expected)
    assert layer.weight.grad is None and caches_of(layer.weight)


def caches_of(weight):
    return [entry.memory for entry in fp8_cache._entries.get(weight, {}).values()]


CHANGES = {
    "none": lambda layer: None,
    "an optimizer": lambda layer: torch.optim.AdamW(layer.parameters(), lr=0.01, fused=True).step(),
    "data": lambda layer: layer.up_proj.weight.data.mul_(1.5),
    "one sign": lambda layer: layer.down_proj.weight.data[130, 190].neg_(),
    "two elements swapped": lambda layer: (w := layer.up_proj.weight.data[0, :2]).copy_(w.flip(0)),
    "one outlier, which changes other tiles' scales": lambda layer: layer.gate_proj.weight.data[0, 0].fill_(50),
    "other memory": lambda layer: setattr(layer.gate_proj.weight, "data", layer.gate_proj.weight.data * 2),
}


@each_device
@each_recipe
def test_a_cached_weight_is_never_stale(recipe, device):
    layer, x = (
        MLP(136, 200, fp8=f"{recipe}:always", device=device, dtype=BF16),
        uneven(150, 136, device=device, dtype=BF16),
    )
    weights = list(layer.parameters())
    layer(x).sum().backward()
    assert not caches_of(weights[0])
    for name, change in CHANGES.items():
        layer(x).sum().backward()
        change(layer)
        y = layer(own := x.clone().requires_grad_())
        found = y, *torch.autograd.grad(y, (own, *weights), torch.ones_like(y))
        fresh = [tensor.detach().clone().requires_grad_() for tensor in (x, *weights)]
        y = mlp(*fresh, fp8=layer.fp8)
        assert len(caches_of(weights[0])) == 1, name
        assert_equal(found, (y, *torch.autograd.grad(y, fresh, torch.ones_like(y))))


@each_device
def test_an_unchanged_weight_is_not_cast_again(device):
    layer, x = Linear(128, 128, bias=False, device=device, fp8="block:always"), uneven(128, 128, device=device)
    for _ in range(2):
        layer(x).sum().backward()
    caches_of(layer.weight)[0][: 128 * 128 // 4] = 0  # The copy for the backward pass.
    assert not torch.autograd.grad(layer(x.requires_grad_()).sum(), x)[0].any()


def test_a_cache_is_kept_only_while_it_serves():
    layer, small, x = Linear(128, 128, fp8="row:always"), Linear(128, 128, fp8="row"), uneven(128, 128)
    for _ in range(2):
        small(layer(x)).sum().backward()
    assert caches_of(layer.weight) and not caches_of(small.weight)
    for _ in range(10):
        layer.zero_grad()
        layer(x).sum().backward()
    assert not caches_of(layer.weight)


def test_a_weight_that_changes_before_the_backward_pass_is_noticed():
    layer, x = Linear(128, 128, fp8="row:always"), uneven(128, 128).requires_grad_()
    layer(x).sum().backward()
    y = layer(x)
    with torch.no_grad():
        layer.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@each_device
def test_batch_invariance(device):
    x, *weights = mlp_tensors(device=device, dtype=BF16)
    layer = functools.partial(mlp, fp8="block:always", batch_invariant=True)
    assert torch.equal(layer(x, *weights)[150:153], layer(x[150:153], *weights))


def test_refusals():
    x, weight = uneven(8, 8).requires_grad_(), uneven(8, 8).requires_grad_()
    for bad in ("rows", True, "block always"):
        with pytest.raises(ValueError, match=r"'fp8' is .* must be None, 'tensor', 'row' or 'block'"):
            linear(x, weight, fp8=bad)
    with pytest.raises(ValueError, match="all tokens share a scale"):
        linear(x, weight, fp8="tensor", batch_invariant=True)
    with pytest.raises(ValueError, match="no second derivative"):
        torch.autograd.grad(linear(x, weight, fp8="row:always").sum(), x, create_graph=True)
    with pytest.raises(ValueError, match="'fp8_cache' is int32"):
        _native.describe(_native.Recipe(b"linear fp8=row"), "t,t,t,t,", (x, weight, None, torch.zeros(9).int()))
