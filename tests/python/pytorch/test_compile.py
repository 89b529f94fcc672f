"""Fused calls under torch.compile, torch.export and opcheck."""

import functools
import subprocess
import sys
import warnings

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from support.torch_twin import ON_EACH_DEVICE, TOLERANCE, TWIN, check_epilogue, check_gradients, check_operators, leaves  # noqa: E402
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*torch.jit.script.*:DeprecationWarning")
M, K, N = 24, 16, 32
compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@ON_EACH_DEVICE
def test_one_graph_serves_every_number_of_rows(device, dtype):
    counter = CompileCounterWithBackend("aot_eager")
    ours = compiled(lambda x, w, bias: gs.matmul(x, w.T, bias=bias, activation="swiglu"), backend=counter, dynamic=True)
    for rows in (M, 40):
        tensors = leaves((3, rows, K), (N, K), (N,), device=device, dtype=dtype)
        check_gradients(ours, lambda x, w, bias: TWIN.swiglu(*TWIN.halves(x @ w.T + bias)), *tensors)
    assert counter.frame_count == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_splits_reductions_and_several_outputs(dynamic):
    def epilogue(f, acc, scale, c, start):
        even, odd = f.pairs(acc)
        z = f.join_pairs(even * c, f.tanh(odd))
        return z * scale, f.sum(even, -1, initial=start), f.absmax(z, -2, keepdims=True)

    tensors = leaves((2, M, K), (K, N), (M, 1), (N // 2,), (2, M))
    check_epilogue(epilogue, *tensors, wrap=lambda fused: compiled(lambda *x: fused(*x), dynamic=dynamic))


@pytest.mark.parametrize(("a", "b"), [((K,), (3, K, N)), ((3, M, K), (K,)), ((2, 1, M, K), (3, K, N))], ids=str)
def test_vectors_and_broadcasting(a, b):
    ours = compiled(lambda a, b: gs.matmul(a, b, activation=gs.gelu), dynamic=True)
    check_gradients(ours, lambda a, b: TWIN.gelu(a @ b), *leaves(a, b))


def test_concat():
    check_gradients(
        compiled(lambda x, gate, up: gs.matmul(x, gs.concat((gate, up), 0).T, activation="swiglu"), dynamic=True),
        lambda x, gate, up: TWIN.swiglu(x @ gate.T, x @ up.T),
        *leaves((M, K), (N, K), (N, K)),
    )


def test_numbers_stay_run_time():
    counter = CompileCounterWithBackend("aot_eager")
    fused = gs.fuse("return tanh(acc * scale) + shift")
    ours = compiled(lambda *arguments: fused(*arguments), backend=counter)
    for scale, shift in ((0.5, 2), (0.25, 3), (0.75, 4), (1.5, 5)):
        check_gradients(ours, lambda a, b, s, t: torch.tanh(a @ b * s) + t, *leaves((M, K), (K, N)), scale, shift)
    # The first graph takes every number as a constant, as it does for PyTorch's own operators.
    assert counter.frame_count == 2


def test_seeds_keep_all_their_bits():
    fused = gs.fuse("return cast(acc, bfloat16, rounding=stochastic, seed=seed)")
    ours = compiled(lambda *arguments: fused(*arguments))
    a, b = leaves((M, K), (K, N))
    for seed in (2**64 - 5, 2**40, 2**40 + 1, torch.tensor([9])):
        assert torch.equal(ours(a, b, seed), fused(a, b, seed))


def test_static_arguments_and_defaults():
    ones = torch.ones(N)

    @gs.fuse
    def layer(acc, name, bias=None, scale=2.0, shift=ones):
        return getattr(gs, name)(acc if bias is None else acc + bias) * scale + shift

    def calls(a, b, bias):
        return layer(a, b, "relu"), layer(a, b, "silu", bias, 3), layer(a, b, "gelu", out_dtype=torch.float16)

    tensors = leaves((M, K), (K, N), (N,))
    torch.testing.assert_close(compiled(calls)(*tensors), calls(*tensors), rtol=0, atol=0)


def test_a_graph_is_not_reused_for_another_epilogue():
    def scaled(factor):
        return lambda x: x * factor

    a, b = leaves((M, K), (K, N))
    call = compiled(lambda fused: fused(a, b))
    for fused in (gs.fuse(scaled(2)), gs.fuse(scaled(3)), gs.fuse("-acc")):
        assert torch.equal(call(fused), fused(a, b))
    activate = compiled(lambda activation: gs.matmul(a, b, activation=activation))
    limited = [functools.partial(gs.swiglu_oai, limit=limit) for limit in (0.5, 1.0)]
    for activation in (gs.relu, gs.gelu, scaled(2), scaled(3), "relu", "silu", *limited):
        assert torch.equal(activate(activation), gs.matmul(a, b, activation=activation))


def test_an_activation_may_be_written_in_the_compiled_code():
    ours = compiled(lambda a, b: gs.matmul(a, b, activation=lambda x: x * gs.tanh(x)))
    check_gradients(ours, lambda a, b: a @ b * torch.tanh(a @ b), *leaves((M, K), (K, N)))


def test_out_and_accumulate():
    both = gs.fuse(lambda acc: (acc, -acc))

    def calls(a, b, total, out):
        gs.matmul(a, b, out=total[:, :N], accumulate=True)
        return both(a, b, out=(None, out))[0]

    a, b = (x.detach() for x in leaves((M, K), (K, N)))
    ours, theirs = ([torch.ones(M, 2 * N), torch.ones(M, N, dtype=torch.float16)] for _ in range(2))
    torch.testing.assert_close((compiled(calls)(a, b, *ours), ours), (calls(a, b, *theirs), theirs), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        compiled(calls)(a.requires_grad_(), b, *ours)


def test_autocast():
    def layer(a, b):
        with torch.autocast("cpu", torch.bfloat16):
            return gs.matmul(a, b, activation="silu")

    a, b = leaves((M, K), (K, N))
    assert compiled(layer)(a, b).dtype == torch.bfloat16
    check_gradients(compiled(layer), lambda a, b: TWIN.silu(a @ b), a, b, tolerance=TOLERANCE[torch.bfloat16])


def test_an_exported_graph_can_be_trained():
    class Layer(torch.nn.Module):
        def forward(self, a, b):
            return gs.matmul(a, b, activation="gelu")

    shapes = ({0: torch.export.Dim("rows")}, None)
    program = torch.export.export(Layer(), tuple(leaves((M, K), (K, N))), dynamic_shapes=shapes)
    check_gradients(program.module(), lambda a, b: TWIN.gelu(a @ b), *leaves((M + 5, K), (K, N)))


def test_errors_give_the_real_shapes():
    with pytest.raises(RuntimeError, match=r"'a' is \(24, 16\) and 'b' is \(32, 16\)"):
        compiled(gs.matmul, dynamic=True)(*leaves((M, K), (N, K)))


def test_opcheck():
    a, left, right, bias = leaves((2, M, K), (K, N), (K, N), (2 * N,))
    text = "g, u = halves(acc * s + bias); return swiglu(g, u) + i, sum(g, axis=-1)"
    fused = gs.fuse(text)

    def calls():
        y, sums = fused(a, gs.concat((left, right), -1), 0.5, bias, 3)
        (y.sum() + sums.sum()).backward()
        gs.matmul(a.detach(), left.detach(), bias=torch.ones(N), out=torch.zeros(2, M, N))

    assert check_operators(calls) == ["fused", "backward", "into"]


def test_the_first_call_may_be_compiled_by_inductor():
    code = """
import sys, warnings, torch, gemmsmith as gs
warnings.simplefilter("error")
warnings.filterwarnings("ignore", ".*torch.jit.script")
scaled = gs.fuse(lambda acc, bias, scale: gs.gelu(acc + bias) * scale)

def step(x, w, bias, total):
    gs.matmul(x.detach().T, x.detach(), out=total, accumulate=True)
    return scaled(x, w.T, bias, 0.5)

def results(function, rows):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((rows, 8), (16, 8), (16,))]
    torch._dynamo.mark_dynamic(leaves[0], 0)
    total = torch.ones(8, 8)
    y = function(*leaves, total)
    return y, total, torch.autograd.grad(y, leaves, torch.ones_like(y))

assert "gemmsmith.torch" not in sys.modules
compiled = torch.compile(step, fullgraph=True)
torch.testing.assert_close(results(compiled, 5), results(step, 5))
with torch.compiler.set_stance("fail_on_recompile"):
    torch.testing.assert_close(results(compiled, 9), results(step, 9))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")


def test_older_tracers_record_the_call_or_are_refused():
    from torch.fx.experimental.proxy_tensor import make_fx

    def layer(x):
        return gs.matmul(x, x)

    ones = torch.ones(8, 8)
    for pre_dispatch in (False, True):
        assert (make_fx(layer, pre_dispatch=pre_dispatch)(ones)(2 * ones) == 32).all()
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match="cannot record"):
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.jit.trace(layer, ones)


def test_no_argument_in_a_graph_has_a_line_break():
    """Inductor prints the nodes around a Triton kernel in a comment."""
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda a, b: gs.matmul(a, b, bias=1.0, activation="gelu"))
    nodes = graph(torch.ones(4, 4), torch.ones(4, 4)).graph.nodes
    assert [x.format_node().count("\n") for x in nodes if "gemmsmith" in str(x.target)] == [0]


def test_an_error_survives_a_graph_break():
    y, rows = torch.ones(4, 8), torch.zeros(2, 2, dtype=torch.int32)
    compiled = torch.compile(lambda: gs.combine(y, rows, out_dtype="float15"), backend="eager")
    with pytest.raises(ValueError, match="'out_dtype' is 'float15'"):
        compiled()
