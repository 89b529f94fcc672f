"""A number that a fused function or an activation reads from its surroundings takes effect when it changes."""

import dataclasses
import functools
import math
import types

import numpy as np
import pytest

import gemmsmith as gs

ONE = np.ones((1, 1), np.float32)
FACTOR = 2.0


def by_closure():
    factor = 2.0

    def change(value):
        nonlocal factor
        factor = value

    return lambda x: x * factor, change


def by_global():
    globals()["FACTOR"] = 2.0
    return lambda x: x * FACTOR, lambda value: globals().update(FACTOR=value)


def by_attribute():
    config = types.SimpleNamespace(inner=types.SimpleNamespace(factor=2.0))
    return lambda x: x * config.inner.factor, functools.partial(setattr, config.inner, "factor")


def by_item():
    table = {"factors": [2.0]}
    return lambda x: x * table["factors"][0], functools.partial(table["factors"].__setitem__, 0)


def by_helper():
    inner, change = by_closure()
    return lambda x: gs.relu(inner(x)), change


def by_object():
    @dataclasses.dataclass
    class Scale:
        square: float = 4.0

        @property
        def factor(self):
            return math.sqrt(self.square)

        def __call__(self, x):
            return x * self.factor

    scale = Scale()
    return scale, lambda value: setattr(scale, "square", value**2)


def by_lookup():
    table = {}
    return lambda x: x * table.get("factor", 2.0), lambda value: table.update(factor=value)


def by_method():
    class Base:
        def scale(self, x):
            return x * self.factor

    class Scale(Base):
        factor = 2.0

        def scale(self, x):
            return gs.relu(super().scale(x))

    scale = Scale()
    return scale.scale, functools.partial(setattr, scale, "factor")


def by_partial():
    function = functools.partial(lambda x, *, factor: x * factor, factor=2.0)
    return function, lambda value: function.keywords.update(factor=value)


def by_array():
    factors = np.array([2.0])
    return lambda x: x * float(factors[0]), factors.fill


def by_branch():
    state = types.SimpleNamespace(value=2)
    return lambda x: x + x if state.value == 2 else x * state.value, functools.partial(setattr, state, "value")


def by_module():
    torch = pytest.importorskip("torch")

    class Scale(torch.nn.Module):
        factor = 2.0

        def forward(self, x):
            return x * self.factor

    scale = Scale()
    return scale, functools.partial(setattr, scale, "factor")


CAPTURES = (
    by_closure,
    by_global,
    by_attribute,
    by_item,
    by_helper,
    by_object,
    by_lookup,
    by_method,
    by_partial,
    by_array,
    by_branch,
    by_module,
)


def follows(call, change):
    results = [float(call().sum())]
    for value in 3.0, 5.0, 2.0, 0.5:
        change(value)
        results.append(float(call().sum()))
    return results == [2, 3, 5, 2, 0.5]


def calls_of(function, one, ids):
    fused, stack = gs.fuse(lambda acc: function(acc)), one[None]
    return {
        "fuse": lambda: fused(one, one),
        "matmul": lambda: gs.matmul(one, one, activation=function),
        "moe": lambda: gs.moe(one, ids, one, stack, stack, activation=function),
    }


@pytest.mark.parametrize("call", ["fuse", "matmul", "moe"])
@pytest.mark.parametrize("capture", CAPTURES)
def test_a_call_follows_the_number(capture, call):
    function, change = capture()
    assert follows(calls_of(function, ONE, np.zeros((1, 1), np.int32))[call], change)


@pytest.mark.parametrize("call", ["fuse", "matmul", "moe", "mlp"])
@pytest.mark.parametrize("mode", ["gradient", "compiled"])
@pytest.mark.parametrize("capture", [by_closure, by_attribute, by_module, by_method, by_array])
def test_pytorch_follows_the_number(capture, mode, call):
    torch = pytest.importorskip("torch")
    from gemmsmith.torch import mlp

    function, change = capture()
    one = torch.ones(1, 1, requires_grad=mode == "gradient")
    calls = calls_of(function, one, torch.zeros(1, 1, dtype=torch.int32))
    run = {**calls, "mlp": lambda: mlp(one, None, one, one, activation=function)}[call]
    if mode == "compiled":
        torch.compiler.reset()
        assert follows(torch.compile(run, backend="aot_eager", fullgraph=True), change)
    else:
        uses = {"mlp": 3, "moe": 4}.get(call, 2)
        assert follows(lambda: torch.autograd.grad(run(), one)[0] / uses, change)


def test_compiled_code_that_sets_the_number_itself():
    torch = pytest.importorskip("torch")
    state = types.SimpleNamespace(factor=2.0)
    fused, one = gs.fuse(lambda acc: acc * state.factor), torch.ones(1, 1)

    def run(x):
        state.factor = 3.0
        first = fused(x, x)
        state.factor = 5.0
        return first, fused(x, x)

    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager")
    assert [y.item() for _ in range(2) for y in compiled(one)] == [3, 5, 3, 5]


@pytest.mark.parametrize("call", ["fuse", "matmul", "moe"])
def test_jax_follows_the_number(call):
    jnp = pytest.importorskip("jax.numpy")
    import gemmsmith.jax as gj

    function, change = by_attribute()
    one, fused = jnp.ones((1, 1)), gj.fuse(lambda acc: function(acc))
    calls = {
        "fuse": lambda: fused(one, one),
        "matmul": lambda: gj.matmul(one, one, activation=function),
        "moe": lambda: gj.moe(one, jnp.zeros((1, 1), jnp.int32), one, one[None], one[None], activation=function),
    }
    assert follows(calls[call], change)


def test_a_number_that_keeps_changing_needs_only_one_more_kernel():
    function, change = by_closure()
    fused, x, sources = gs.fuse(function), np.ones((64, 64), np.float16), set()
    for step in range(6):
        change(2.0 + step)
        assert fused(ONE, ONE) == 2 + step
        sources.add(fused._specialise(())[0].text)
    assert len(sources) == 2 and fused(x, x)[0, 0] == 7 * 64


def test_the_sign_of_a_zero_counts_as_a_change():
    function, change = by_closure()
    for zero, expected in (0.0, np.inf), (-0.0, -np.inf):
        change(zero)
        assert gs.matmul(ONE, ONE, activation=lambda x: 1 / function(x)) == expected


def test_a_function_that_reads_its_own_effect_is_traced_in_every_call():
    counts = []
    fused = gs.fuse(lambda acc: counts.append(1) or acc * len(counts))
    assert [fused(ONE, ONE).item() == len(counts) for _ in range(4)] == [True] * 4


def test_a_function_that_only_counts_its_traces_is_traced_once(capsys):
    count, state = 0, types.SimpleNamespace(traces=0, log=[], factor=2.0)

    def function(acc):
        nonlocal count
        count += 1
        state.traces += 1
        state.log.append("traced")
        print("traced")
        return acc * state.factor

    fused = gs.fuse(function)
    assert [fused(ONE, ONE).item() for _ in range(3)] == [2] * 3
    assert (count, state.traces, state.log, capsys.readouterr().out) == (1, 1, ["traced"], "traced\n")
    state.factor = 3.0
    assert fused(ONE, ONE) == 3


@pytest.mark.parametrize("kind", ["item", "tensor"])
def test_compiled_code_that_changes_what_cannot_be_followed(kind):
    torch = pytest.importorskip("torch")
    table, factor, one = {"t": 1.0}, torch.ones(()), torch.ones(1, 1)
    fused = gs.fuse(lambda acc: acc * (sum(table.values()) if kind == "item" else factor.item()))

    def step(x, t):
        table.update(t=t) if kind == "item" else factor.fill_(t)
        return fused(x, x)

    torch.compiler.reset()
    assert [torch.compile(step, backend="aot_eager")(one, t).item() for t in (2.0, 3.0, 4.0)] == [2, 3, 4]


def test_jax_differentiates_what_it_computed():
    jax = pytest.importorskip("jax")
    import gemmsmith.jax as gj

    (function, change), one, ids = by_attribute(), jax.numpy.ones((1, 1)), np.zeros((1, 1), np.int32)
    _, pullback = jax.vjp(lambda x: gj.moe(x, ids, one, one[None], one[None], activation=function), one)
    change(7.0)
    assert pullback(one)[0] == 2
