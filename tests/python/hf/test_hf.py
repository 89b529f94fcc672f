"""gemmsmith.hf's experts and MLPs, against transformers' own code."""

import copy
import pickle
import types

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.checkpoints import MOE_ARCHITECTURES, tiny_model  # noqa: E402
from support.models import DEVICES, SMALL_LLAMA, TOKENS, assert_same, error_of, pretrained, results_of  # noqa: E402

import gemmsmith as gs  # noqa: E402
from gemmsmith import hf  # noqa: E402

F = torch.nn.functional


@pytest.fixture
def layers(monkeypatch):
    """The weights that each call of `gs.moe` got."""
    seen, moe = [], gs.moe
    monkeypatch.setattr(
        gs, "moe", lambda *arguments, **options: seen.append(arguments[3:]) or moe(*arguments, **options)
    )
    return seen


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", MOE_ARCHITECTURES)
def test_experts_give_the_models_own_logits_and_gradients(architecture, device, layers):
    model = tiny_model(architecture).to(device)
    expected = results_of(model)
    model.set_experts_implementation("gemmsmith")
    ours = results_of(model)
    assert ours.keys() == expected.keys()
    assert_same(ours, expected)
    experts = model.model.layers[-1].mlp.experts
    assert [x.data_ptr() for x in layers[-1]] == [experts.gate_up_proj.data_ptr(), experts.down_proj.data_ptr()]

    model.gradient_checkpointing_enable()
    assert_same(results_of(model.train()), expected)


def experts_of(architecture, device="cpu"):
    """A module of experts, and a function that gives its result and gradients under an implementation."""
    experts = tiny_model(architecture, num_hidden_layers=2).model.layers[-1].mlp.experts.to(device)
    x, weights, ids = torch.randn(9, 128), torch.rand(9, 2), torch.rand(9, 4).argsort()[:, :2]

    def run(implementation, ids=ids, weights=weights, dtype=torch.float32):
        experts.config._experts_implementation = implementation
        leaves = [t.to(device, dtype).requires_grad_() for t in (x.clone(), weights.clone())]
        y = experts.to(dtype)(leaves[0], ids.to(device), leaves[1])
        assert y.dtype == dtype
        gradients = torch.autograd.grad(y.float().square().sum(), [*leaves, *experts.parameters()])
        return dict(enumerate((y.detach(), *gradients)))

    return experts, run, ids, weights


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", MOE_ARCHITECTURES)
def test_bfloat16_is_no_further_from_float32_than_the_models_own(architecture, device):
    _, run, _, _ = experts_of(architecture, device)
    ours, theirs = (run(name, dtype=torch.bfloat16) for name in ("gemmsmith", "eager"))
    for i, exact in run("eager").items():
        assert error_of(ours[i], exact) <= 1.5 * error_of(theirs[i], exact)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.relu())
    backward = staticmethod(lambda ctx, dy: dy)


FUSED_GATES = {
    "up-first": lambda self, z: z[..., :160] * F.gelu(z[..., 160:], approximate="tanh"),
    "pairs": lambda self, z: F.leaky_relu(z[:, 1::2], 0.2) * (1 - z[:, ::2]).square(),
    "softcap": lambda self, z: (torch.tanh((p := z.float().split(160, -1))[0] / 3) * p[1].clamp(max=0.5)).to(z.dtype),
    "where": lambda self, z: torch.where((p := z.chunk(2, -1))[0] > 0, p[1], p[0].sigmoid()),
}
UNFUSED_GATES = {
    "norm": lambda self, z: (h := z[..., :160] * z[..., 160:]) / h.norm(dim=-1, keepdim=True),
    "parameter": lambda self, z: z[..., :160] * z[..., 160:] * self.down_proj[0, 0],
    "shifted": lambda self, z: z[..., 1:161] * z[..., 160:],
    "no-gradient": lambda self, z: z[..., :160] * torch.no_grad()(torch.sigmoid)(z[..., 160:]),
    "detached": lambda self, z: z[..., :160] * z[..., 160:].detach(),
    "own-gradient": lambda self, z: StraightThrough.apply(z[..., :160]) * z[..., 160:],
    "in-place": lambda self, z: z[..., :160].clone().relu_() * z[..., 160:],
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [*FUSED_GATES, *UNFUSED_GATES])
def test_a_models_own_gate_is_traced_or_else_run(name, device, layers):
    experts, run, ids, weights = experts_of("qwen3_moe", device)
    run("gemmsmith")
    layers.clear()
    experts._apply_gate = types.MethodType((FUSED_GATES | UNFUSED_GATES)[name], experts)
    assert_same(run("gemmsmith"), run("batched_mm"))
    assert bool(layers) == (name in FUSED_GATES)

    is_foreign = ids >= 2  # As expert parallelism marks the slots of other ranks.
    ours, expected = run("gemmsmith", ids.masked_fill(is_foreign, 4)), run("batched_mm", ids, weights * ~is_foreign)
    expected[2] *= ~is_foreign.to(device)
    assert_same(ours, expected)


def test_a_changed_number_is_traced_again():
    experts, run, _, _ = experts_of("gpt_oss")
    before = run("gemmsmith")
    experts.limit = 0.5
    assert_same(run("gemmsmith"), run("eager"))
    assert error_of(before[0], run("eager")[0]) > 0.1


def test_a_hook_on_the_activation_runs():
    experts, run, _, _ = experts_of("mixtral")
    run("gemmsmith")
    experts.act_fn.register_forward_hook(lambda module, arguments, y: 2 * y)
    assert_same(run("gemmsmith"), run("eager"))


def test_a_swapped_mlp_follows_its_activation_and_its_mode():
    activation = torch.nn.Sequential(torch.nn.LeakyReLU(), torch.nn.Dropout(1.0))
    block, x = torch.nn.Sequential(torch.nn.Linear(8, 16), activation, torch.nn.Linear(16, 8)).eval(), torch.randn(4, 8)
    assert hf.swap_mlps(block) == [""]
    activation[0].negative_slope = 0.5
    torch.testing.assert_close(block(x), block[2](F.leaky_relu(block[0](x), 0.5)))
    torch.compiler.reset()
    for run in torch.compile(block.train(), backend="eager"), block:
        torch.testing.assert_close(run(x), block[2].bias.expand(4, -1))
    replica = block._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


def test_equal_mlps_share_one_proof(monkeypatch):
    blocks = [torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8)) for _ in range(3)]
    assert hf.swap_mlps(torch.nn.ModuleList(blocks)) == ["0", "1", "2"]
    blocks[0](torch.ones(2, 8))
    monkeypatch.setattr(hf._mlps, "_block", None)
    assert all(block(torch.ones(3, 8)).grad_fn.work.recipe.kind == "mlp" for block in blocks)


def test_experts_with_no_gate_or_with_a_norm_after_them(layers):
    experts, run, _, _ = experts_of("mixtral")
    experts.has_gate, experts.up_proj = False, torch.nn.Parameter(experts.gate_up_proj[:, :192].detach())
    del experts.gate_up_proj
    assert_same(run("gemmsmith"), run("batched_mm"))
    assert layers
    if hasattr(experts, "has_post_expert_norm"):
        experts.has_post_expert_norm = True
        experts._apply_post_expert_norm = lambda y, ids: F.rms_norm(y, [128]) * (1 + ids[:, None])
        assert_same(run("gemmsmith"), run("batched_mm"))


@pytest.mark.parametrize("device", DEVICES)
def test_transformers_own_fp8_experts(device):
    experts, _run, ids, weights = experts_of("deepseek_v3", device)
    fp8 = transformers.integrations.finegrained_fp8
    narrow = fp8.FP8Experts(experts.config, block_size=(128, 128)).to(device)
    narrow.is_transposed = False
    for name in ("gate_up_proj", "down_proj"):
        weight = gs.quantize(getattr(experts, name).detach(), "float8_e4m3fn", block=(128, 128))
        getattr(narrow, name).data, getattr(narrow, name + "_scale_inv").data = weight.values, weight.scales
        getattr(experts, name).data = weight.dequantize()
    arguments = torch.randn(9, 128, device=device), ids.to(device), weights.to(device)
    assert error_of(fp8.ALL_FP8_EXPERTS_FUNCTIONS["gemmsmith"](narrow, *arguments), experts(*arguments).detach()) < 0.06


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("architecture", "settings", "names"),
    [
        ("llama", {}, ["model.layers.0.mlp", "model.layers.1.mlp"]),
        ("deepseek_v3", {}, ["model.layers.0.mlp", "model.layers.1.mlp.shared_experts"]),
        ("phi3", {"num_hidden_layers": 1}, ["model.layers.0.mlp"]),
        ("gpt2", {"num_hidden_layers": 1}, ["transformer.h.0.mlp"]),
        ("gemma2", {"num_hidden_layers": 1}, ["model.layers.0.mlp"]),
        ("bitnet", {"num_hidden_layers": 1}, []),
    ],
)
def test_swapped_mlps_give_the_models_own_logits_and_gradients(architecture, settings, names, device):
    model = tiny_model(architecture, **settings).to(device)
    expected, keys = results_of(model), list(model.state_dict())
    assert hf.swap_mlps(model) == hf.swap_mlps(model) == names and list(model.state_dict()) == keys
    assert_same(results_of(model), expected)
    for name in names:
        y = model.get_submodule(name)(torch.randn(4, 128, device=device))
        assert y.grad_fn.work.recipe.kind == "mlp"


def test_a_swapped_mlp_keeps_its_dropout_hooks_and_copies():
    model = tiny_model("gpt2", num_hidden_layers=1, resid_pdrop=0.5)
    hf.swap_mlps(model)
    block, x = model.transformer.h[0].mlp, torch.randn(8, 128)
    assert 0.4 < (block.train()(x) == 0).float().mean() < 0.6
    for other in copy.deepcopy(block.eval()), pickle.loads(pickle.dumps(block)):
        other.c_proj.bias.data += 1
        torch.testing.assert_close(other(x), block(x) + 1)
    block.c_fc.register_forward_hook(lambda layer, arguments, y: 0 * y)
    torch.testing.assert_close(block(x), block.c_proj.bias.expand(8, -1))


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_model_compiles_to_one_graph(is_warm):
    model = tiny_model("deepseek_v3")
    expected = results_of(model)
    model.set_experts_implementation("gemmsmith")
    hf.swap_mlps(model)
    if is_warm:
        model(TOKENS)
    torch.compiler.reset()
    model.model.layers[1].mlp.compile(backend="aot_eager", fullgraph=True)
    assert_same(results_of(model), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_generate(architecture, device):
    model, prompt = tiny_model(architecture).to(device), TOKENS.to(device)
    expected = model.generate(prompt, max_new_tokens=6, do_sample=False)
    model.set_experts_implementation("gemmsmith")
    assert model.generate(prompt, max_new_tokens=6, do_sample=False).equal(expected)


@pytest.mark.gpu
@pytest.mark.timeout(150)
def test_generate_with_cuda_graphs():
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_manager

    model, prompt = tiny_model("qwen3_moe", mlp_only_layers=[0]).cuda(), TOKENS.cuda()
    expected = model.generate(prompt, max_new_tokens=8, do_sample=False)
    model.set_experts_implementation("gemmsmith")
    hf.swap_mlps(model)
    torch.compiler.reset()
    counters.clear()
    assert model.generate(prompt, max_new_tokens=8, do_sample=False, cache_implementation="static").equal(expected)
    assert not counters["graph_break"] and not counters["inductor"]["cudagraph_skips"]
    assert get_manager(0, create_if_none_exists=False).new_graph_id().id > 0


@pytest.mark.parametrize(("name", "count"), [("openai-community/gpt2", 12), (SMALL_LLAMA, 30)])
def test_a_pretrained_model_keeps_its_greedy_output(name, count):
    model, tokenizer = pretrained(name)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=16, do_sample=False)
    assert len(hf.swap_mlps(model)) == count
    assert model.generate(**prompt, max_new_tokens=16, do_sample=False).equal(expected)
