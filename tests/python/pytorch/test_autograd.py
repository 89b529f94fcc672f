"""Gradients of fused calls under PyTorch's autograd, and autocast."""

import functools
import random
import subprocess
import sys

import numpy as np
import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from support.torch_twin import (  # noqa: E402
    ON_EACH_DEVICE,
    TOLERANCE,
    TWIN,
    Work,
    assert_close,
    check_epilogue,
    check_gradients,
    in_float64,
    leaves,
    saved_by,
)

M, K, N = 24, 16, 32
ACTIVATIONS = {info.name: info.positional for info in gs._native.functions() if info.is_activation}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "layout"),
    [(name, layout) for name, count in ACTIVATIONS.items() for layout in ("halves", "pairs")[:count]],
)
def test_every_activation(name, layout, dtype):
    options = {"limit": 1.1} if name == "swiglu_oai" else {}
    activation = functools.partial(gs.swiglu_oai, **options) if options else name

    def theirs(a, b, bias):
        z = a @ b + bias
        return getattr(TWIN, name)(*(getattr(TWIN, layout)(z) if ACTIVATIONS[name] == 2 else [z]), **options)

    # On this grid the product is exact in 16 bits, so that rounding moves no value across a kink.
    a, b, bias = ((2 * x).detach().round().div(2).requires_grad_() for x in leaves((M, K), (K, N), (N,), dtype=dtype))
    check_gradients(
        lambda a, b, bias: gs.matmul(a, b, bias=bias, activation=activation, gate_layout=layout), theirs, a, b, bias
    )


@pytest.mark.gpu
def test_fp32_gradients_keep_their_accuracy_on_a_gpu():
    tensors = leaves((M, K), (K, N), (N,), device="cuda", dtype=torch.float32)
    check_epilogue(lambda f, acc, bias: f.gelu_tanh(acc + bias), *tensors)


@ON_EACH_DEVICE
def test_inputs_of_every_shape(device, dtype):
    def epilogue(f, acc, bias, scale, residual, gain, number):
        return f.gelu_tanh(acc * number + bias) * scale * gain + residual

    tensors = leaves((2, M, K), (K, N), (N,), (2, M, 1), (2, M, N), (), device=device, dtype=dtype)
    # A sum over everything cancels too much to be judged against itself in 16 bits.
    tensors[-1].requires_grad_(dtype == torch.float32)
    check_epilogue(epilogue, *tensors, 0.75)


@pytest.mark.parametrize(
    ("a", "b", "bias"),
    [
        ((3, M, K), (K, N), (N,)),
        ((M, K), (3, K, N), (3, 1, N)),
        ((2, 1, M, K), (3, K, N), (2, 1, M, 1)),
        ((2, 3, M, K), (2, 1, K, N), (3, 1, 1)),
        ((1, M, K), (1, 1, K, N), (M, N)),
        ((M, K), (K, N), (3, M, N)),
        ((1, K), (K, N), (N,)),
        ((M, K), (K, 1), (1,)),
        ((K,), (K, N), (N,)),
        ((K,), (3, K, N), (3, 1)),
        ((M, K), (K,), (M,)),
        ((3, M, K), (K,), (3, 1)),
        ((K,), (K,), ()),
        ((K,), (K,), (3,)),
        ((0, K), (K, N), (N,)),
        ((0, M, K), (K, N), (N,)),
        ((M, 0), (0, N), (N,)),
        ((M, K), (K, 0), (M, 1)),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "epilogue", [lambda f, acc, c: acc + c, lambda f, acc, c: f.tanh(acc * c)], ids=["add", "tanh"]
)
def test_broadcasting(a, b, bias, epilogue):
    check_epilogue(epilogue, *leaves(a, b, bias))


def test_a_gate_of_one_column():
    check_epilogue(lambda f, acc, c: f.swiglu(*f.halves(acc)) * c, *leaves((M, K), (K, 2), (M, 1)))


@pytest.mark.parametrize("frozen", range(3))
def test_some_arguments_may_be_frozen(frozen):
    tensors = leaves((M, K), (K, N), (N,))
    tensors[frozen].requires_grad_(False)
    check_epilogue(lambda f, acc, c: f.silu(acc) * c, *tensors)


def test_text_is_differentiable():
    fused = gs.fuse("g, u = pairs(acc + bias); return swiglu(g, u), sum(g, axis=-1)")

    def theirs(a, b, bias):
        g, u = TWIN.pairs(a @ b + bias)
        return TWIN.swiglu(g, u), g.sum(-1)

    check_gradients(fused, theirs, *leaves((M, K), (K, N), (N,)))


@pytest.mark.parametrize(
    ("a", "first", "second", "axis"),
    [
        ((2, M, K), (K, N), (K, N), -1),
        ((M, K), (K, 8), (K, N), -1),
        ((2, M, K + 8), (K, N), (8, N), -2),
        ((M, K), (3, K, N), (3, K, N), -1),
        ((2 * K,), (K, N), (K, N), -2),
    ],
    ids=str,
)
def test_both_parts_of_a_concat(a, first, second, axis):
    check_gradients(
        lambda a, *parts: gs.matmul(a, gs.concat(parts, axis), activation="swiglu"),
        lambda a, *parts: TWIN.swiglu(*TWIN.halves(a @ torch.cat(parts, axis))),
        *leaves(a, first, second),
    )


@pytest.mark.parametrize("kind", ["sum", "amax", "absmax"])
@pytest.mark.parametrize(
    ("axis", "keepdims", "initial"),
    [(-1, False, (2, M)), (-2, True, (N,)), (None, False, ()), ((0, 1), False, (N,)), (0, True, (1,))],
    ids=str,
)
def test_reductions_and_their_initial_values(kind, axis, keepdims, initial):
    def epilogue(f, acc, c, start):
        return getattr(f, kind)(acc * c, axis, keepdims=keepdims, initial=start)

    a, b, c = leaves((2, M, K), (K, N), (N,))
    start = leaves(initial, scale=1.5, seed=2)[0]
    check_epilogue(epilogue, a, b, c, start)
    check_epilogue(epilogue, a.detach(), b.detach(), c.detach(), start)


def test_an_initial_value_may_be_used_elementwise_too():
    def epilogue(f, acc, c):
        return f.sum(acc * c, -1, initial=c), f.amax(acc + c, -2, initial=c)

    check_epilogue(epilogue, *leaves((N, K), (K, N), (N,)))


@pytest.mark.parametrize(("a", "b"), [((K,), (K, N)), ((M, K), (K,))], ids=str)
def test_reductions_of_a_vector(a, b):
    check_epilogue(lambda f, acc: (f.sum(acc * acc), f.amax(acc, -1)), *leaves(a, b))


@pytest.mark.parametrize("kind", ["amax", "absmax"])
def test_ties_share_the_gradient(kind):
    a = torch.tensor([[2.0, 2, -2, 1], [1, 1, 1, 1], [0, 0, 0, 0]], requires_grad=True)
    check_epilogue(lambda f, acc: getattr(f, kind)(acc, -1, initial=1.0), a, torch.eye(4))


def random_epilogue(seed):
    """A function for `check_epilogue`, and the shapes of its inputs."""
    rng = random.Random(seed)
    split, join = rng.choice([("halves", "join_halves"), ("pairs", "join_pairs"), (None, None)])
    unary = [
        *(lambda f, x, name=name: getattr(f, name)(x) for name in ("tanh", "sigmoid", "erf", "abs")),
        *(lambda f, x, name=name: getattr(f, name)(x) for name, count in ACTIVATIONS.items() if count == 1),
        lambda f, x: f.exp(-x * x),
        lambda f, x: f.log(x * x + 1) + f.sqrt(x * x + 2) - f.rsqrt(x * x + 1),
        lambda f, x: f.clamp(x, -0.5, 0.75),
    ]
    binary = [
        lambda f, x, y: x + y,
        lambda f, x, y: x - 2 * y,
        lambda f, x, y: x * y,
        lambda f, x, y: x / (y * y + 1),
        lambda f, x, y: (f.sigmoid(x) + 1) ** f.tanh(y),
        lambda f, x, y: f.maximum(x, y) + 0.5 * f.minimum(x, y),
        lambda f, x, y: f.where(y > 0.1, x * y, -x),
        lambda f, x, y: f.swiglu(x, y),
        lambda f, x, y: f.geglu(y, x),
    ]
    shapes = [rng.choice([(), (n,), (M, 1), (M, n), (2, 1, n), (2, M, n)]) for n in (N, *[N // 2 if split else N] * 2)]
    first, steps = rng.choice(binary), [(rng.choice(unary), rng.choice(binary), rng.random()) for _ in range(4)]
    reduction, axis = rng.choice(["sum", "amax", "absmax"]), rng.choice([-1, -2, None, (0, 1)])
    joins, returns_z = split and rng.random() < 0.5, rng.random() < 0.5

    def epilogue(f, acc, *inputs):
        z = first(f, acc, inputs[0])
        values = list(getattr(f, split)(z)) if split else [z]
        for i, (one, two, choice) in enumerate(steps):
            other = inputs[1 + i // 2] if i % 2 else values[int(choice * len(values))]
            values.append(two(f, one(f, values[-1]), other))
        y = getattr(f, join)(values[-1], values[-2]) if joins else values[-1]
        # A maximum is taken of a value that cannot saturate, because float32 would see ties where float64 does not.
        return y, getattr(f, reduction)(y if reduction == "sum" else acc, axis), *[z] * returns_z

    return epilogue, shapes


@pytest.mark.parametrize("seed", range(100))
def test_random_graphs(seed):
    epilogue, shapes = random_epilogue(seed)
    check_epilogue(epilogue, *leaves((2, M, K), (K, N), *shapes, seed=seed))


def test_outputs_may_go_unused_or_hold_integers():
    fused = gs.fuse(lambda acc, c, mask: (gs.cast(acc > 0, "bool"), gs.exp(acc), gs.where(mask, acc * c, 0.0)))
    a, b, c = leaves((M, K), (K, N), (N,))
    mask = torch.arange(N) % 3 == 0
    assert not fused(a, b, c, mask)[0].requires_grad
    check_gradients(lambda *x: fused(*x)[2], lambda a, b, c, mask: torch.where(mask, a @ b * c, 0.0), a, b, c, mask)


def test_rounding_passes_the_gradient_straight_through():
    fused = gs.fuse(lambda acc, seed: gs.cast(acc, "bfloat16", rounding="stochastic", seed=seed))
    for seed in (7, torch.tensor([7])):
        check_gradients(fused, lambda a, b, seed: a @ b, *leaves((M, K), (K, N)), seed, tolerance=2**-7)


def test_each_gradient_has_the_precision_of_its_own_tensor():
    a, b = leaves((M, K), (K, N), dtype=torch.bfloat16)
    (residual,), (bias,) = leaves((M, N)), leaves((N,), dtype=torch.float64)
    dy = torch.randn(M, N)
    gs.fuse(lambda acc, c, bias: (acc + c + bias) * 3)(a, b, residual, bias, out_dtype="float32").backward(dy)
    assert_close(residual.grad, 3 * dy.double(), 1e-6)
    assert_close(bias.grad, 3 * dy.double().sum(0), 1e-6)


def test_equal_gradients_share_no_memory():
    a, b, first, second = leaves((1, K), (K, N), (N,), (N,))
    for _ in range(2):
        gs.fuse(lambda acc, x, y: acc + x + y)(a, b, first, second).backward(torch.ones(1, N))
    assert first.grad.tolist() == second.grad.tolist() == [2] * N


# What is saved, and what runs


def addresses(*tensors):
    return [tensor.data_ptr() for tensor in tensors]


def test_a_linear_epilogue_saves_only_the_operands():
    a, b, residual = leaves((M, K), (K, N), (M, N))
    assert addresses(*saved_by(lambda: gs.matmul(a, b, bias=residual))[1]) == addresses(a, b)
    assert addresses(*saved_by(lambda: gs.matmul(a, b.detach()))[1]) == addresses(b)


def test_the_pre_activation_is_saved_in_the_type_of_a():
    a, b = leaves((M, K), (K, N), dtype=torch.bfloat16)
    _, saved = saved_by(lambda: gs.matmul(a, b, activation="gelu", out_dtype="float32"))
    assert [(x.shape, x.dtype) for x in saved[2:]] == [((M, N), torch.bfloat16)]


def test_an_output_that_holds_the_pre_activation_is_reused():
    a, b, bias, residual = leaves((M, K), (K, N), (N,), (M, N))
    fused = gs.fuse(lambda acc, bias, residual: (acc + bias, gs.gelu(acc + bias) + residual))
    (z, _), saved = saved_by(lambda: fused(a, b, bias, residual))
    assert addresses(*saved) == addresses(a, b, z)


@pytest.mark.parametrize(("activation", "maps"), [(None, 0), ("gelu", 1), ("swiglu", 1)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_backward_is_one_map_and_two_products(activation, maps, is_transposed):
    x, weight, bias = leaves((3, M, K), (N, K) if is_transposed else (K, N), (N,))
    y = gs.matmul(x, weight.T if is_transposed else weight, bias=bias if maps else None, activation=activation)
    dy = torch.ones_like(y)
    with Work() as work:
        gradients = torch.autograd.grad(y, (x, weight, bias), dy, allow_unused=True)
    assert work.steps == ["map"] * maps + ["product"] * 2
    assert gradients[1].stride() == weight.stride()


def test_the_result_may_be_changed_in_place():
    check_gradients(
        lambda a, b: gs.matmul(a, b, activation="silu").mul_(2),
        lambda a, b: 2 * TWIN.silu(a @ b),
        *leaves((M, K), (K, N)),
    )


# Other modes


def test_second_derivatives():
    def penalty(function):
        def gradients(*tensors):
            return torch.autograd.grad(function(*tensors).sum(), tensors, create_graph=True)

        return gradients

    check_gradients(
        penalty(lambda a, b, bias: gs.matmul(a, b, bias=bias, activation="swiglu")),
        penalty(lambda a, b, bias: TWIN.swiglu(*TWIN.halves(a @ b + bias))),
        *leaves((2, M, K), (K, N), (N,)),
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")
@pytest.mark.parametrize("name", ["a", "b", "bias", "out"])
def test_a_tangent_is_never_dropped_silently(name):
    forward_ad = torch.autograd.forward_ad
    arguments = {"a": torch.ones(M, K), "b": torch.ones(K, N), "bias": torch.ones(N), "out": torch.ones(M, N)}
    with forward_ad.dual_level():
        assert gs.matmul(**arguments)[0, 0] == K + 1
        arguments[name] = forward_ad.make_dual(arguments[name], arguments[name].clone())
        with pytest.raises(NotImplementedError, match="forward-mode"):
            gs.matmul(**arguments)


def test_functorch_is_refused():
    with pytest.raises(TypeError, match="no memory of its own"):
        torch.func.grad(lambda a: gs.matmul(a, torch.ones(K, N)).sum())(torch.ones(M, K))


def test_other_frameworks_do_not_mix_with_gradients():
    with pytest.raises(TypeError, match="requires grad, so all the others must be PyTorch"):
        gs.matmul(np.ones((M, K), np.float32), *leaves((K, N)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    a, b = leaves((M, K), (K, N))
    layer = functools.partial(gs.matmul, activation="gelu")
    expected = torch.autograd.grad(layer(a, b).sum(), (a, b))
    torch.utils.checkpoint.checkpoint(layer, a, b, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close((a.grad, b.grad), expected, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autocast(device):
    def ours(a, b, bias):
        with torch.autocast(device, torch.bfloat16):
            with torch.no_grad():
                assert gs.matmul(a, b).dtype == torch.matmul(a, b).dtype
            y = gs.matmul(a, b, bias=bias)
        assert y.dtype == torch.bfloat16
        return y

    tensors = leaves((M, K), (K, N), (N,), device=device)
    check_gradients(ours, lambda a, b, bias: a @ b + bias, *tensors, tolerance=TOLERANCE[torch.bfloat16])


def test_autocast_leaves_alone_what_torch_does():
    a, b = leaves((M, K), (K, N))
    y = gs.matmul(a, b)
    with torch.autocast("cpu", torch.bfloat16):
        y.sum().backward()
        out = gs.matmul(a.detach(), b.detach(), out=torch.empty(M, N))
        assert gs.matmul(a.detach().numpy(), b.detach().numpy()).dtype == np.float32
    assert_close(out, in_float64(a) @ in_float64(b), 1e-6)
    assert_close(a.grad, in_float64(b).sum(1).expand(M, K), 1e-6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_first_call_may_be_inside_a_backward_pass(device):
    """On a GPU that is another thread, on which nothing may have made a context current."""
    code = f"""
import torch, gemmsmith as gs
x = torch.ones(16, 16, dtype=torch.bfloat16, device="{device}", requires_grad=True)
x.register_hook(lambda dx: gs.matmul(dx, x))
x.backward(torch.ones_like(x), create_graph=False)
print(x.grad.float().mean().item())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "16.0\n"), done.stderr


def test_errors_give_the_real_shapes():
    with pytest.raises(ValueError, match=r"'a' is \(24, 16\) and 'b' is \(32, 16\)"):
        gs.matmul(*leaves((M, K), (N, K)))
    a, b, bias = leaves((M, K), (K, N), (N + 9,))
    with pytest.raises(ValueError, match=r"'bias'.*41"):
        gs.matmul(a, b, bias=bias)


def gradient_of_b(function, a, b, *inputs, dtype=torch.bfloat16):
    a, b = torch.tensor(a, dtype=dtype), torch.tensor(b, dtype=dtype, requires_grad=True)
    results = gs.fuse(function)(a, b, *inputs)
    (results[0] if isinstance(results, tuple) else results).sum().backward()
    return b.grad.tolist()


def test_the_derivative_is_taken_after_biases_and_scales():
    # The product, 256.5, is no bfloat16, and 115200 is no float16.
    assert gradient_of_b(lambda acc, bias: gs.relu_sq(acc + bias), [[1, 1]], [[256], [0.5]], -256.0) == [[1], [1]]
    scaled = gradient_of_b(lambda acc: gs.silu(acc / 1024), [[240]], [[480]], dtype=torch.float16)
    assert scaled == [[240 / 1024]]


def test_a_product_returned_in_float32_is_the_one_saved():
    def layer(acc):
        return gs.where(acc > 256, acc, 0), gs.cast(acc, "float32")

    assert gradient_of_b(layer, [[1, 1]], [[256], [0.5]]) == [[1], [1]]


def test_rounding_makes_no_ties_for_a_maximum():
    assert gradient_of_b(lambda acc: gs.amax(acc), [[1, 1]], [[256, 256], [0, 0.5]]) == [[0, 1], [0, 1]]
