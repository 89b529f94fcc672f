"""`swap_layers(fp8=...)` is as far from the exact model as a plain one whose linear layers follow the recipe."""

import copy
import functools

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from support.decoders import pair  # noqa: E402
from support.fp8 import RECIPES, Layers  # noqa: E402
from support.models import DEVICES, TOKENS, assert_same, error_of, results_of  # noqa: E402

from gemmsmith import hf  # noqa: E402


def emulating(model, recipe):
    def forward(layer, x):
        y = Layers.apply(recipe, x.flatten(0, -2), layer.weight).unflatten(0, x.shape[:-1])
        return y if layer.bias is None else y + layer.bias

    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = functools.partial(forward, layer)
    return model


def assert_as_far_off(found, plain, recipe):
    exact, emulated = results_of(plain), results_of(emulating(copy.deepcopy(plain), recipe))
    for name in (name for name in found if name.endswith("proj.weight") or name == "logits"):
        assert 0.4 < error_of(found[name], exact[name]) / error_of(emulated[name], exact[name]) < 2, name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "recipe"), [*(("Llama", x) for x in RECIPES), ("Qwen3", "block"), ("Phi3", "row"), ("Gemma2", "block")]
)
def test_logits_and_gradients(name, recipe, device):
    plain, ours = pair(name, device)
    hf.swap_layers(ours, fp8=f"{recipe}:always")
    assert_as_far_off(results_of(ours), plain, recipe)


@torch.no_grad()
def test_experts_are_in_fp8():
    plain, ours = pair("Mixtral")
    hf.swap_layers(ours, fp8="block:always")
    x = torch.randn(1, 50, plain.config.hidden_size)
    found, exact = (model.model.layers[0].mlp(x) for model in (ours, plain))
    assert 0.02 < error_of(found, exact) < 0.1


def test_small_layers_and_a_later_swap_are_exact():
    plain, ours = pair()
    hf.swap_layers(ours, fp8="row")
    assert_same(results_of(ours), results_of(plain))
    hf.swap_layers(ours, fp8="row:always")
    hf.swap_layers(ours)
    assert_same(results_of(ours), results_of(plain))


def test_checkpointing_and_accumulation_change_no_bit():
    _, ours = pair()
    hf.swap_layers(ours, fp8="block:always")
    expected = {name: x.clone() for name, x in results_of(ours).items()}
    ours.zero_grad()
    ours.gradient_checkpointing_enable()
    for _ in range(2):
        ours.train()(TOKENS, labels=TOKENS).loss.backward()
    for name, x in ours.model.layers.named_parameters("model.layers"):
        assert torch.equal(x.grad, 2 * expected[name]), name


def test_fsdp2_through_an_optimizers_step():
    from torch.distributed.fsdp import fully_shard

    whole, sharded = (pair("Qwen3")[1] for _ in range(2))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        for module in (*sharded.model.layers, sharded):
            fully_shard(module, mesh=mesh)
        for model in (whole, sharded):
            hf.swap_layers(model, fp8="row:always")
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(2):
                model.train()(TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            model(TOKENS, labels=TOKENS).loss.backward()
        for (name, x), y in zip(sharded.named_parameters(), whole.parameters(), strict=True):
            assert error_of(x.grad.full_tensor(), y.grad) < 1e-5, name
    finally:
        torch.distributed.destroy_process_group()
