"""The layers follow PyTorch's switches, hooks and subclasses, and take the options of a product."""

import pickle
from collections import namedtuple

import pytest

torch = pytest.importorskip("torch")

from support.models import DEVICES, error_of  # noqa: E402

import gemmsmith as gs  # noqa: E402
from gemmsmith import _native  # noqa: E402
from gemmsmith._operands.protocol import untracked  # noqa: E402
from gemmsmith.torch import MLP, Linear  # noqa: E402

nn, F = torch.nn, torch.nn.functional
Options = namedtuple("Options", "precision batch_invariant max_sms")
LAYERS = {
    "linear": lambda **given: Linear(64, 64, activation="gelu", **given),
    "mlp": lambda **given: MLP(64, 96, **given),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


@pytest.fixture
def products(monkeypatch):
    """The options of each call with a K that reaches the engine."""
    seen, run, launch = [], _native.run, _native.launch

    def note(work):
        for line in work.problems:
            own = dict(field.partition("=")[::2] for field in line.partition(" epilogue=")[0].split())
            if "product" in own and not own["a"].partition("]")[0].endswith(",0"):
                sms = own.get("max_sms") and int(own["max_sms"])
                seen.append(Options("tf32" if "tf32" in own else "default", "batch_invariant" in own, sms))

    def spy_on_run(write, constants, arguments, out):
        note(_native.describe(_native.recipe_of(write, constants), *untracked(arguments), out))
        return run(write, constants, arguments, out)

    def spy_on_launch(*arguments):
        note(_native.describe(*arguments))
        return launch(*arguments)

    monkeypatch.setattr(_native, "run", spy_on_run)
    monkeypatch.setattr(_native, "launch", spy_on_launch)
    torch.compiler.reset()
    return seen


@pytest.fixture
def high_precision():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@each_layer
@pytest.mark.parametrize("main_grad", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_options_reach_every_product(make, is_compiled, main_grad, products):
    layer = pickle.loads(pickle.dumps(make(precision="tf32", batch_invariant=True, max_sms=5, main_grad=main_grad)))
    for weight in layer.parameters():
        weight.main_grad = torch.zeros_like(weight)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if is_compiled else layer
    y = run(torch.ones(3, 64, requires_grad=True))
    assert products and all(options.batch_invariant for options in products)
    y.sum().backward()
    assert len(products) >= 3 and {(options.precision, options.max_sms) for options in products} == {("tf32", 5)}


def test_the_compile_back_end_takes_options(products):
    from gemmsmith.torch._compiler import backend

    x, options = torch.randn(8, 64), {"precision": "tf32", "batch_invariant": True, "max_sms": 5}
    y = torch.compile(lambda x: x @ x.T, backend=lambda *given: backend(*given, options=options))(x)
    torch.testing.assert_close(y, x @ x.T)
    assert [(own.precision, own.batch_invariant, own.max_sms) for own in products] == [("tf32", True, 5)]
    with pytest.raises(ValueError, match="'max_sms' is 0"):
        backend(None, [], options={"max_sms": 0})


@pytest.mark.gpu
@each_layer
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_layer_follows_the_tf32_switch(make, is_compiled, products, high_precision):
    layer, x = make(device="cuda"), torch.randn(200, 64, device="cuda", requires_grad=True)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if is_compiled else layer
    results = []
    for switch, precision in ("high", "tf32"), ("highest", "default"):
        torch.set_float32_matmul_precision(switch)
        products.clear()
        results.append(torch.autograd.grad(run(x).square().sum(), [x, *layer.parameters()]))
        assert {options.precision for options in products} == {precision}
    assert 1e-5 < max(map(error_of, *results)) < 5e-3


@each_layer
def test_the_switch_means_nothing_to_the_cpu_or_to_a_given_precision(make, products, high_precision):
    make()(torch.ones(3, 64))
    assert {options.precision for options in products} == {"default"}
    with pytest.raises(ValueError, match="'precision' is 'high'"):
        make(precision="high")


HOOKS = {
    "pre": lambda layer: layer.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "forward": lambda layer: layer.register_forward_hook(lambda *given: given[2] + 1),
    "backward": lambda layer: layer.register_full_backward_pre_hook(lambda _, dy: (3 * dy[0],)),
    "global": lambda layer: nn.modules.module.register_module_forward_hook(lambda own, _, y: y * (1 + (own is layer))),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["gate_proj", "down_proj"])
@pytest.mark.parametrize("hook", HOOKS)
def test_an_mlp_honours_hooks_on_its_layers(hook, name, device):
    block, x = MLP(8, 16, bias=True, device=device), torch.randn(4, 8, device=device, requires_grad=True)
    with HOOKS[hook](getattr(block, name)):
        results = block(x), block.down_proj(F.silu(block.gate_proj(x)) * block.up_proj(x))
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), [x, *block.parameters()])) for y in results])


def test_an_mlp_takes_an_adapter():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["up_proj", "down_proj"], init_lora_weights=False)
    model, x = nn.Sequential(MLP(8, 16)), torch.randn(4, 8)
    before = model(x).detach()
    model = peft.get_peft_model(model, config)
    adapted = model(x).detach()
    assert error_of(adapted, before) > 0.01
    torch.testing.assert_close(model.merge_and_unload()(x), adapted)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        return 2 * result if function is F.linear else result


class Tagged(torch.Tensor):
    pass


def test_a_subclass_of_tensors_is_honoured_or_refused():
    layer, block, x = Linear(8, 8, activation="gelu"), MLP(8, 16), torch.randn(4, 8)
    expected = F.gelu(2 * F.linear(x, layer.weight, layer.bias)), 2 * block(x)
    for own in layer, block.down_proj:
        own._parameters["weight"] = own.weight.detach().as_subclass(Doubling)
    torch.testing.assert_close((layer(x), block(x)), expected)
    assert type(Linear(8, 8)(x.as_subclass(Tagged))) is Tagged
    with pytest.raises(TypeError, match="is a Tagged"):
        MLP(8, 16)(x.as_subclass(Tagged))
    with pytest.raises(TypeError, match="tensor subclass"):
        Linear(8, 8, batch_invariant=True)(x.as_subclass(Doubling))


def test_no_tool_takes_an_activated_layer_for_a_plain_one():
    peft = pytest.importorskip("peft")
    model, x = nn.Sequential(Linear(8, 8, activation=gs.relu), Linear(8, 8)), torch.randn(4, 8)
    expected = model(x)
    with pytest.raises(TypeError, match="has the activation 'relu'"):
        model[0] = nn.Linear(8, 8)
    with pytest.raises(TypeError, match="has the activation 'relu'"):
        peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0"]))
    with pytest.raises(TypeError, match="has the activation 'relu'"):
        model[0] = nn.ParameterList([torch.ones(8, 8)])
    assert model(x).equal(expected)
    model[0], model[1] = Linear(8, 8, activation="gelu"), nn.Linear(8, 8)
    model[0] = nn.Identity()


@each_layer
def test_main_grad_may_be_replaced_between_the_passes(make):
    layer = make(main_grad=True)
    weights = [x for x in layer.parameters() if x.dim() == 2]
    for weight in weights:
        weight.main_grad = torch.zeros_like(weight)
    y = layer(torch.randn(3, 64))
    for weight in weights:
        weight.main_grad = torch.zeros_like(weight)
    y.sum().backward()
    assert all(weight.main_grad.any() for weight in weights)


def test_a_backward_hook_on_an_activation_is_refused():
    layer = Linear(8, 8, activation=nn.Identity())
    layer(torch.ones(8))
    layer.activation.register_full_backward_hook(lambda *_: None)
    with pytest.raises(TypeError, match="backward hook"):
        layer(torch.ones(8))


@pytest.mark.gpu
def test_decoding_under_autocast_casts_each_weight_once():
    layer, x = Linear(1024, 1024, device="cuda"), torch.ones(1, 1024, device="cuda")
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        first = layer(x)
        torch.cuda.reset_peak_memory_stats()
        assert layer(x).equal(first)
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**20
