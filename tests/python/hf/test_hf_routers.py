"""`swap_layers` on routers, shared experts and Llama 4's blocks of experts."""

import copy
import inspect
import sys
import textwrap

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.decoders import SIZES  # noqa: E402
from support.models import DEVICES, TOKENS, assert_same, error_of, results_of  # noqa: E402

import gemmsmith as gs  # noqa: E402
from gemmsmith import hf  # noqa: E402

EXPERTS = {"num_experts": 8, "moe_intermediate_size": 32, "num_experts_per_tok": 3}
DEEPSEEK = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0, "head_dim": 8}
DEEPSEEK |= {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
LLAMA4 = {"num_local_experts": 4, "intermediate_size_mlp": 96}
MODELS = {
    "Qwen3Moe": EXPERTS | {"norm_topk_prob": True},
    "Qwen2Moe": EXPERTS | {"shared_expert_intermediate_size": 48},
    "Mixtral": {"num_local_experts": 4},
    "GptOss": {"num_local_experts": 8},
    "DeepseekV3": DEEPSEEK | {"num_key_value_heads": 4, "moe_intermediate_size": 32, "num_experts_per_tok": 3},
    "Llama4Text": LLAMA4,
    "Llama4Text top-2": LLAMA4 | {"num_experts_per_tok": 2},
}


def pair(name, device="cpu"):
    torch.manual_seed(0)
    config = getattr(transformers, f"{name.split()[0]}Config")(**SIZES | MODELS[name], initializer_range=0.1)
    plain = transformers.AutoModelForCausalLM.from_config(config)
    for path, tensor in plain.state_dict().items():
        if path.endswith("bias"):
            tensor += 0.2 * torch.randn_like(tensor)
    ours = copy.deepcopy(plain.to(device))
    hf.swap_layers(ours)
    return plain, ours


def block_of(model):
    layer = model.model.layers[0]
    return layer.mlp if hasattr(layer, "mlp") else layer.feed_forward


@pytest.fixture
def routings(monkeypatch):
    made, real = [], gs.route

    def route(logits, *others, **options):
        made.extend([] if logits.is_meta else [options])
        return real(logits, *others, **options)

    monkeypatch.setattr(gs, "route", route)
    return made


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in MODELS]
    + [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("DeepseekV3", "Llama4Text")],
)
def test_logits_and_gradients(name, device, routings):
    plain, ours = pair(name, device)
    assert_same(results_of(ours), results_of(plain))
    assert len(routings) == 2
    assert sum(x.fused in ((("route",),), (("moe",),)) for x in hf.explain_layers(ours).values()) == 2
    hf.restore(ours)
    assert [type(x) for x in ours.modules()] == [type(x) for x in plain.modules()]


@pytest.mark.parametrize("name", ["Qwen2Moe", "DeepseekV3"])
def test_the_combine_adds_a_shared_expert_unless_the_routed_ones_have_a_hook(name, monkeypatch):
    has_residual, real = [], gs.moe
    monkeypatch.setattr(gs, "moe", lambda *x, **y: has_residual.append(y["residual"] is not None) or real(*x, **y))
    plain, ours = pair(name)
    assert hf.explain_layers(ours)["model.layers.0.mlp"].fused == (("shared",),)
    assert_same(results_of(ours), results_of(plain))
    for model in (plain, ours):
        block_of(model).experts.register_forward_hook(lambda _, __, y: 2 * y)
    assert_same(results_of(ours), results_of(plain))
    assert has_residual == [True, True, False, True]


@pytest.mark.parametrize("name", ["Qwen3Moe", "GptOss"])
def test_the_auxiliary_loss_gets_the_logits(name, routings):
    def results(model):
        loss = model(TOKENS, output_router_logits=True).aux_loss
        loss.backward()
        return {"loss": loss.detach(), **{path: x.grad for path, x in model.named_parameters() if x.grad is not None}}

    plain, ours = pair(name)
    assert_same(results(ours), results(plain))
    assert len(routings) == 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("name", ["Qwen3Moe", "Mixtral", "GptOss", "DeepseekV3", "Llama4Text"])
@torch.no_grad()
def test_results_keep_their_types_in_16_bits(name, is_autocast, device, routings):
    def results(model):
        block = block_of(model if is_autocast else model.bfloat16())
        module = block if "Llama4" in name else getattr(block, "gate", None) or block.router
        with torch.autocast(device, torch.bfloat16, enabled=is_autocast):
            return module(x if is_autocast else x.bfloat16())

    x = torch.randn(40, SIZES["hidden_size"], device=device)
    expected, found = map(results, pair(name, device))
    assert [(y.dtype, y.shape) for y in found] == [(y.dtype, y.shape) for y in expected] and len(routings) == 1
    assert error_of(found[0], expected[0]) < 1e-2
    # Scores that 16 bits make equal may be chosen differently.
    assert torch.isclose(found[1].sort().values, expected[1].sort().values, 2e-2, 1e-2).all(-1).float().mean() > 0.8


@pytest.mark.parametrize("name", ["DeepseekV3", "Qwen2Moe", "Llama4Text"])
def test_compiled_and_checkpointed(name):
    plain, ours = pair(name)
    x = torch.randn(2, 9, SIZES["hidden_size"])
    torch.compiler.reset()
    found, expected = torch.compile(block_of(ours), backend="aot_eager", fullgraph=True)(x), block_of(plain)(x)
    assert error_of(found[0].detach(), expected[0].detach()) < 1e-5
    ours.gradient_checkpointing_enable()
    assert_same(results_of(ours.train()), results_of(plain.train()))


def edited(module, old, new):
    """Gives the module a class whose forward has that change."""
    kind = type(module)
    source, scope = textwrap.dedent(inspect.getsource(kind.forward)), dict(vars(sys.modules[kind.__module__]))
    if old not in source:
        pytest.skip("this transformers spells it differently")
    exec(source.replace(old, new).replace("super().forward(", "torch.nn.Linear.forward(self, "), scope)
    module.__class__ = type(kind.__name__, (kind,), {"forward": scope["forward"]})


@pytest.mark.parametrize(
    ("name", "part", "old", "new"),
    [
        ("Qwen3Moe", "gate", "float, dim=-1", "float, dim=0"),
        ("Qwen3Moe", "gate", "self.top_k, dim=-1", "self.top_k, dim=-1, largest=False"),
        ("Qwen3Moe", "gate", "sum(dim=-1,", "sum(dim=0,"),
        ("Qwen3Moe", "gate", "softmax(router_logits,", "softmax(router_logits * 2,"),
        ("DeepseekV3", "gate", 'float("-inf")', "0.0"),
        ("DeepseekV3", "gate", ".topk(2,", ".topk(1,"),
        ("DeepseekV3", "gate", "scores.gather", "scores_for_choice.gather"),
        ("DeepseekV3", "gate", "1e-20", "0.5"),
        ("DeepseekV3", "", "hidden_states + self", "hidden_states * self"),
        ("DeepseekV3", "", "shared_experts(residuals)", "shared_experts(residuals * 2)"),
        ("Qwen2Moe", "", "F.sigmoid(", "F.silu("),
        ("Qwen2Moe", "", "selected_experts, routing_weights)", "selected_experts, routing_weights * 2)"),
        ("Llama4Text", "router", 'float("-inf")', "0.0"),
        ("Llama4Text", "experts", "(up * self.act_fn(gate))", "(up + 1) * self.act_fn(gate + 1)"),
        ("Llama4Text", "", "self.shared_expert(hidden_states)", "self.shared_expert(hidden_states * 2)"),
    ],
)
def test_other_code_keeps_its_results(name, part, old, new):
    plain = pair(name)[0]
    edited(block_of(plain).get_submodule(part), old, new)
    hf.swap_layers(ours := copy.deepcopy(plain))
    assert_same(results_of(ours), results_of(plain))


def test_a_router_gets_the_type_that_the_block_gives_it():
    plain, x = pair("Qwen2Moe")[0].bfloat16(), torch.randn(1, 9, SIZES["hidden_size"]).bfloat16()
    block_of(plain).gate.float()
    edited(block_of(plain), "self.gate(hidden_states_reshaped)", "self.gate(hidden_states_reshaped.float())")
    hf.swap_layers(ours := copy.deepcopy(plain))
    with torch.no_grad():
        assert error_of(block_of(ours)(x), block_of(plain)(x)) < 2e-2


def test_a_hook_that_changes_llama_4s_scores_is_heeded():
    plain, ours = pair("Llama4Text")
    results_of(ours)
    for model in (plain, ours):
        block_of(model).router.register_forward_hook(lambda _, __, results: (results[0] + 0.5, results[1]))
    assert_same(results_of(ours), results_of(plain))


def test_llama_4_stays_fused_once_outputs_were_collected(routings):
    plain, ours = pair("Llama4Text")
    found, expected = (model(TOKENS, output_hidden_states=True).hidden_states[-1].detach() for model in (ours, plain))
    assert error_of(found, expected) < 1e-5 and len(routings) == 2
