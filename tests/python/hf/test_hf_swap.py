"""A swap changes nothing but speed: a module is fused only where that is provably what its own code computes."""

import contextlib
import copy
import functools
import inspect
import pickle

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from support.checkpoints import tiny_model  # noqa: E402
from support.models import DEVICES, TOKENS, assert_same, error_of, results_of  # noqa: E402
from transformers.activations import ACT2FN  # noqa: E402

from gemmsmith import hf  # noqa: E402

nn, F = torch.nn, torch.nn.functional
SEEN = []


@pytest.fixture(autouse=True)
def fused(monkeypatch):
    """The options of each fused call."""
    seen, mlp = [], hf._mlps.mlp
    monkeypatch.setattr(hf._mlps, "mlp", lambda *given, **options: seen.append(options) or mlp(*given, **options))
    torch.manual_seed(0)
    torch.compiler.reset()
    return seen


class Config:
    limit = 0.7


class Block(nn.Module):
    def __init__(self, activation=F.gelu):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
        self.activation, self.config = activation, Config()

    def forward(self, x):
        return self.down(self.activation(self.up(x)))


def block_with(forward):
    return type("Own", (Block,), {"forward": forward})()


def twins(block):
    swapped = copy.deepcopy(block)
    return block, swapped, hf.swap_mlps(swapped)


def outcome(block, x):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    y = block(x)
    return y, torch.autograd.grad(y.square().sum(), [x, *block.parameters()], allow_unused=True)


def in_place(z):
    alias = z
    z *= 2
    return F.relu(alias, inplace=True) + z


ACTIVATIONS = {
    **{name: ACT2FN[name] for name in ("gelu", "gelu_10", "gelu_fast", "gelu_new", "gelu_python", "gelu_pytorch_tanh")},
    **{name: ACT2FN[name] for name in ("laplace", "leaky_relu", "linear", "quick_gelu", "relu2", "relu6", "silu")},
    "keyword": lambda z: F.gelu(input=z.contiguous()),
    "hardtanh": nn.Hardtanh(),
    "in-place": in_place,
    "clamps": lambda z: z.clamp(min=0) + z.clamp_max(1) + torch.clip(z, -1, 1) + z.clamp_min(-1),
    "extremes": lambda z: torch.maximum(z, -z) + z.minimum(z * z) + abs(z),
    "logic": lambda z: ((z > 0) & ~(z >= 1) | (z == -1)) * z + (z < 0).float() * z + z.where(z != 0, 1),
    "powers": lambda z: z**3 + (z * z + 1) ** -0.5 + (2 + z.abs()).reciprocal() + (1 + z.square()).sqrt().log(),
    "others": lambda z: torch.erf(z) - z.exp() / 3 + (1 + z * z).rsqrt() * z.sigmoid() + F.tanh(z),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_step_has_pytorchs_value_and_derivative_even_at_kinks(name, fused):
    block = Block(ACTIVATIONS[name])
    with torch.no_grad():
        block.up.weight.copy_(torch.eye(8).repeat(2, 1))
        block.up.bias.zero_()
    own, swapped, names = twins(block)
    x = torch.tensor([[0, 1, -1, 6, 0.5, -0.25, 2, -3.0]])
    torch.testing.assert_close(outcome(swapped, x), outcome(own, x), rtol=1e-5, atol=1e-5)
    assert names == [""] and len(fused) == 1


def keeps(self, x):
    self.kept = self.up(x).relu()
    return self.down(self.kept)


def appends(self, x):
    SEEN.append(1)
    return Block.forward(self, x)


def without_gradient(self, x):
    with torch.no_grad():
        h = self.up(x).relu()
    return self.down(h)


def in_autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        return Block.forward(self, x)


def hides_a_refusal(self, x):
    try:
        factor = x.shape[0]
    except Exception:
        factor = 1
    return self.down(self.up(x) * factor)


def writes_to_a_view(self, x):
    z = self.up(x)
    half = z[..., :8]
    half *= 0
    return self.down(z)


UNPROVABLE = {
    "shape": lambda self, x: self.down(self.up(x) * x.shape[1]),
    "length": lambda self, x: self.down(self.up(x) / len(x)),
    "rank": lambda self, x: self.down(self.up(x) * x.dim()),
    "device": lambda self, x: self.down(self.up(x) * (2 if x.is_cuda else 1)),
    "values": lambda self, x: self.down(self.up(x) * (2 if (x > 0).all() else 1)),
    "default": lambda self, x: self.down(self.up(x) * getattr(x, "ndim", 1)),
    "grad-mode": lambda self, x: self.down(self.up(x) * (2 if torch.is_grad_enabled() else 1)),
    "random": lambda self, x: self.down(self.up(x) * torch.rand(()).item()),
    "dropout": lambda self, x: self.down(F.dropout(self.up(x))),
    "unused-dropout": lambda self, x: [y := self.down(self.up(x)), F.dropout(y)][0],
    "shape-class": lambda self, x: self.down(self.up(x) * (2 if isinstance(x.shape, tuple) else 1)),
    "rounding": lambda self, x: self.down(self.up(x).to(torch.float16).float()),
    "result-type": lambda self, x: self.down(self.up(x)).to(torch.float64),
    "residual": lambda self, x: self.down(self.up(x)) + x,
    "input": lambda self, x: self.down(self.up(2 * x)),
    "parameter": lambda self, x: self.down(self.up(x) * self.up.bias),
    "weight": lambda self, x: self.down(F.linear(x, 2 * self.up.weight)),
    "no-gradient": lambda self, x: self.down((self.up(x) > 0).float()),
    "keyword": lambda self, x: self.down(torch.add(z := self.up(x), z, alpha=3)),
    "floor": lambda self, x: self.down(torch.div(self.up(x), 2, rounding_mode="floor")),
    **{f.__name__: f for f in (keeps, appends, without_gradient, in_autocast, hides_a_refusal, writes_to_a_view)},
}


@pytest.mark.parametrize("name", UNPROVABLE)
def test_what_cannot_be_proven_is_left_alone_and_untouched(name):
    block = block_with(UNPROVABLE[name])
    state, random = set(vars(block)), torch.get_rng_state()
    assert hf.swap_mlps(block) == []
    assert set(vars(block)) == state and not SEEN and torch.get_rng_state().equal(random)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Twice(nn.Module):
    def forward(self, weight):
        return 2 * weight


def patch_class(block):
    kind = hf._modules.own_class(block)
    kind.forward = lambda self, x: 3 * self.down(self.up(x))


def set_limit(block):
    block.config.limit = 0.1


def swap_class(block):
    block.up.__class__ = Doubled


CHANGES = {
    "config": (set_limit, True),
    "activation": (lambda block: setattr(block, "activation", torch.tanh), True),
    "bias": (lambda block: setattr(block.up, "bias", None), True),
    "class": (patch_class, False),
    "subclass": (swap_class, True),
    "forward": (lambda block: setattr(block.down, "forward", lambda h: h[..., :8]), False),
    "pre-hook": (lambda block: block.up.register_forward_pre_hook(lambda _, x: 2 * x[0]), False),
    "hook": (lambda block: block.down.register_forward_hook(lambda *given: 2 * given[2]), False),
    "backward-hook": (lambda block: block.up.register_full_backward_pre_hook(lambda _, dy: (2 * dy[0],)), False),
    "wrapper": (lambda block: setattr(block, "up", nn.Sequential(block.up, nn.LayerNorm(16))), False),
    "parametrization": (
        lambda block: nn.utils.parametrize.register_parametrization(block.up, "weight", Twice()),
        False,
    ),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_call_takes_effect(name, is_compiled, fused, monkeypatch):
    change, stays_fused = CHANGES[name]
    own, swapped, _ = twins(
        block_with(lambda self, x: self.down(self.activation(self.up(x)).clamp(max=self.config.limit)))
    )
    if is_compiled:
        monkeypatch.undo()
        swapped.compile(backend="aot_eager")
    x = torch.randn(2, 5, 8)
    torch.testing.assert_close(outcome(swapped, x), outcome(own, x))
    change(own), change(swapped)
    torch.testing.assert_close(outcome(swapped, x), outcome(own, x))
    assert is_compiled or len(fused) == 1 + stays_fused


def test_equal_blocks_share_compiled_code_that_is_fused(monkeypatch):
    monkeypatch.undo()
    graphs, x = [], torch.randn(5, 8)
    for _ in range(3):
        own, swapped, _ = twins(Block())
        if not graphs:
            compiled = torch.compile(
                lambda f, x: f(x), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
            )
        torch.testing.assert_close(compiled(swapped, x), own(x))
    assert len(graphs) == 1 and "gemmsmith.mlp" in graphs[0].code


def test_a_change_inside_compiled_code_takes_effect():
    def run(block, x):
        block.config.limit = 0.1
        return block(x)

    own, swapped, _ = twins(block_with(lambda self, x: self.down(self.up(x).clamp(max=self.config.limit))))
    x = torch.randn(5, 8)
    torch.testing.assert_close(torch.compile(run, backend="aot_eager", fullgraph=True)(swapped, x), run(own, x))


def test_a_global_hook_runs():
    own, swapped, _ = twins(Block())
    x = torch.randn(5, 8)
    with nn.modules.module.register_module_forward_hook(lambda *given: given[2] + 1):
        torch.testing.assert_close(swapped(x), own(x))


def test_a_number_that_keeps_changing_is_not_compiled_for_ever(fused):
    own, swapped, _ = twins(block_with(lambda self, x: self.down(self.up(x).relu() * self.config.limit)))
    x = torch.randn(5, 8)
    for step in range(20):
        own.config.limit = swapped.config.limit = step / 7
        torch.testing.assert_close(swapped(x), own(x))
    assert 0 < len(fused) < 5


@pytest.mark.parametrize("is_warm", [False, True])
def test_an_adapter_is_never_dropped_under_compile(is_warm, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.undo()
    model = tiny_model("llama", num_hidden_layers=1)
    hf.swap_mlps(model)
    mlp, x = model.model.layers[0].mlp, torch.randn(4, 128)
    compiled = torch.compile(lambda x: mlp(x), backend="aot_eager")
    before = (compiled if is_warm else mlp)(x)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    expected = hf._modules.own_class(mlp).forward(mlp, x)
    assert error_of(before.detach(), expected.detach()) > 0.01
    torch.testing.assert_close(compiled(x), expected)


class Loud(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        return 2 * result if function is F.linear else result


class LoudMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return 2 * result if function is F.linear else result


def with_loud_weight(block, x):
    block.up._parameters["weight"] = block.up.weight.detach().as_subclass(Loud)
    return block(x)


def in_mode(block, x):
    with LoudMode():
        return block(x)


def with_tangent(block, x):
    with torch.autograd.forward_ad.dual_level():
        return tuple(torch.autograd.forward_ad.unpack_dual(block(torch.autograd.forward_ad.make_dual(x, x))))


def flops(block, x):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        block(x)
    return counter.get_total_flops()


def penalty(block, x):
    (dx,) = torch.autograd.grad(block(x.requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), [x, *block.parameters()])


def vmap_of_backward(block, x):
    y = block(x.requires_grad_())
    return torch.vmap(lambda dy: torch.autograd.grad(y, x, dy, retain_graph=True))(torch.ones(3, *y.shape))


def refusal(block, x):
    with pytest.raises(RuntimeError) as error:
        block(x)
    return [ord(letter) for letter in str(error.value)]


USES = {
    "float64": lambda block, x: block.double()(x.double()),
    "complex": lambda block, x: block.to(torch.complex64)(x.to(torch.complex64)),
    "meta": lambda block, x: block.to("meta")(x.to("meta")).shape,
    "subclass": lambda block, x: block(x.as_subclass(Loud)),
    "nested": lambda block, x: block(torch.nested.nested_tensor([x, x[:2]])).unbind(),
    "jagged": lambda block, x: block(torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)).values(),
    "vector": lambda block, x: block(x[0]),
    "empty": lambda block, x: outcome(block, x[:0]),
    "keyword": lambda block, x: block(x=x),
    "signature": lambda block, x: len(inspect.signature(block.forward).parameters),
    "vmap": lambda block, x: torch.vmap(block)(x),
    "jacrev": lambda block, x: torch.func.jacrev(block)(x),
    "jacobian": lambda block, x: torch.autograd.functional.jacobian(block, x, vectorize=True),
    "hessian": lambda block, x: torch.autograd.functional.hessian(lambda x: block(x).square().sum(), x, vectorize=True),
    "trace": lambda block, x: torch.jit.trace(block, x)(2 * x),
    "script": lambda block, x: torch.jit.script(block)(x),
    "fx": lambda block, x: torch.fx.symbolic_trace(block)(x),
    "export": lambda block, x: len(torch.export.export(block, (x,)).graph.nodes),
    "wrong-type": lambda block, x: refusal(block, x.half()),
    "wrong-width": lambda block, x: refusal(block, x[:, :4]),
    **{f.__name__: f for f in (with_loud_weight, in_mode, with_tangent, flops, penalty, vmap_of_backward)},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", USES)
def test_what_worked_before_a_swap_gives_the_same_after_it(name):
    own, swapped, names = twins(Block(nn.Tanh()))
    x = torch.randn(3, 8)
    assert names == [""]
    torch.testing.assert_close(USES[name](swapped, x.clone()), USES[name](own, x.clone()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "gpt_oss"])
def test_a_model_keeps_its_second_derivatives_transforms_and_float64(architecture, device):
    model, tokens = tiny_model(architecture, num_hidden_layers=1).to(device), TOKENS.to(device)
    model.set_attn_implementation("eager")

    def results():
        parameters = dict(model.named_parameters())
        first = torch.autograd.grad(model(tokens, labels=tokens).loss, list(parameters.values()), create_graph=True)
        second = torch.autograd.grad(sum(x.square().sum() for x in first), list(parameters.values()))
        loss = functools.partial(torch.func.functional_call, model, args=tokens, kwargs={"labels": tokens})
        functional = torch.func.grad(lambda given: loss(given).loss)(parameters)
        wide = copy.deepcopy(model).double()(tokens).logits
        return dict(enumerate(x.detach() for x in (*second, *functional.values(), wide)))

    model.set_experts_implementation("eager")
    expected = results()
    with contextlib.suppress(ValueError):  # A dense model has none.
        model.set_experts_implementation("gemmsmith")
    hf.swap_mlps(model)
    assert_same(results(), expected, 1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_and_checkpointing_are_fused(device, fused):
    own, swapped, _ = twins(Block().to(device))
    x = torch.randn(40, 8, device=device)
    with torch.autocast(device, torch.bfloat16), torch.device(device):
        ours = outcome(swapped, x)
        torch.testing.assert_close(ours, outcome(own, x), rtol=0.03, atol=0.03)
        recomputed = torch.utils.checkpoint.checkpoint(swapped, x, use_reentrant=False)
        assert torch.autograd.grad(recomputed.square().sum(), swapped.up.weight)[0].equal(ours[1][1])
    assert len(fused) == 3


def test_restore_gives_back_the_classes(fused):
    model = tiny_model("deepseek_v3")
    expected, before = results_of(model), [(type(x), set(vars(x))) for x in model.modules()]
    names = hf.swap_mlps(model, max_sms=3)
    assert hf.restore(model) == names != [] == hf.restore(model)
    assert [(type(x), set(vars(x))) for x in model.modules()] == before
    assert_same(results_of(model), expected, 0)
    assert not fused and b"gemmsmith" not in pickle.dumps(model.model.layers[0].mlp)


def test_restore_reaches_under_another_tools_class(fused):
    _, block, _ = twins(Block())
    block.__class__ = type("Sharded", (type("Mixin", (), {}), type(block)), {})
    assert hf.restore(block) == [""]
    block(torch.ones(8))
    assert not fused and [kind.__name__ for kind in type(block).__mro__[:3]] == ["Sharded", "Mixin", "Block"]


def test_options_reach_the_products(fused, monkeypatch):
    import gemmsmith as gs

    moe = gs.moe
    monkeypatch.setattr(gs, "moe", lambda *given, **options: fused.append(options) or moe(*given, **options))
    model, options = tiny_model("deepseek_v3"), {"precision": "fast", "batch_invariant": True, "max_sms": 7}
    model.set_experts_implementation("gemmsmith")
    hf.swap_mlps(model, **options)
    copy.deepcopy(model)(TOKENS)
    assert len(fused) == 3 and all(options.items() <= own.items() for own in fused)
    for bad in {"precision": "high"}, {"max_sms": 0}, {"batch_invariant": 1}:
        with pytest.raises((TypeError, ValueError), match=f"swap_mlps: '{next(iter(bad))}'"):
            hf.swap_mlps(model, **bad)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_checkpoint_recomputes_as_its_forward_pass_did(architecture, where):
    from torch.utils.flop_counter import FlopCounterMode

    model = tiny_model(architecture, num_hidden_layers=1)
    expected = results_of(model)
    model.zero_grad()
    model.set_experts_implementation("eager" if architecture == "llama" else "gemmsmith")
    hf.swap_mlps(model)
    model.train().gradient_checkpointing_enable()
    around = {
        name: FlopCounterMode(display=False) if name == where else contextlib.nullcontext()
        for name in ("forward", "backward")
    }
    with around["forward"]:
        loss = model(TOKENS, labels=TOKENS).loss
    with around["backward"]:
        loss.backward()
    assert_same({name: x.grad for name, x in model.named_parameters()}, expected)


def test_experts_honour_a_function_mode():
    model = tiny_model("qwen3_moe", num_hidden_layers=1)
    results = []
    for name in "eager", "gemmsmith":
        model.set_experts_implementation(name)
        with LoudMode():
            results.append(model(TOKENS).logits)
    torch.testing.assert_close(*results)


def test_classes_that_watch_their_subclasses_or_calls_are_left_alone():
    registered = type("Registered", (Block,), {"__init_subclass__": classmethod(lambda kind: SEEN.append(kind))})()
    block = Block()
    block.up.__class__ = type("Own", (nn.Linear,), {"_call_impl": lambda self, x: 2 * self.forward(x)})
    assert hf.swap_mlps(registered) == hf.swap_mlps(block) == SEEN == []


def test_many_classes_can_each_be_compiled(monkeypatch):
    monkeypatch.undo()
    for factor in range(10):
        own, swapped, _ = twins(block_with(lambda self, x, k=factor + 1: self.down(self.up(x) * k)))
        swapped.compile(backend="eager", fullgraph=True)
        torch.testing.assert_close(swapped(torch.ones(8)), own(torch.ones(8)))


def test_an_mlp_that_could_work_in_chunks():
    from transformers.models.distilbert.modeling_distilbert import FFN, DistilBertConfig

    own, swapped, names = twins(FFN(DistilBertConfig(dim=8, hidden_dim=16)).eval())
    x = torch.randn(2, 4, 8)
    for own.chunk_size_feed_forward in 0, 2:
        swapped.chunk_size_feed_forward = own.chunk_size_feed_forward
        torch.testing.assert_close(swapped(x), own(x))
    assert names == [""]
