"""peft's LoRA layers as one call each, against peft's own code."""

import contextlib
import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from support.checkpoints import tiny_model, write  # noqa: E402
from support.models import DEVICES, TOKENS, assert_same, error_of, results_of  # noqa: E402
from support.packed_checkpoints import PACKED  # noqa: E402

from gemmsmith import hf  # noqa: E402
from gemmsmith.hf import _lora  # noqa: E402

DEFAULTS = None, False, None


@pytest.fixture
def calls(monkeypatch):
    made, function = [], _lora.lora_linear
    monkeypatch.setattr(_lora, "lora_linear", lambda *x, **options: made.append(options) or function(*x, **options))
    return made


def config(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options})


def llama():
    return tiny_model("llama", num_hidden_layers=1, attention_bias=True)


def both(base=None, **options):
    reference = peft.get_peft_model(llama() if base is None else base, config(**options))
    model = copy.deepcopy(reference)
    assert len(_lora.swap_adapters(model, DEFAULTS)) == 7
    return model, reference


def seeded(model):
    torch.manual_seed(0)
    return results_of(model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "bias": "all"}])
def test_it_matches_peft(options, device, calls):
    model, reference = (x.to(device) for x in both(**options))
    assert_same(results_of(model), results_of(reference))
    assert len(calls) == 7


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_on_a_cpu_drops_what_pefts_does(is_training, is_checkpointed, calls):
    base = llama()
    if is_checkpointed:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    model, reference = (x.train(is_training) for x in both(base, lora_dropout=0.3))
    assert_same(seeded(model), seeded(reference))
    assert {options["dropout"] for options in calls} == {0.3 if is_training else 0}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_float32_adapters_beside_16_bits_are_as_close_as_pefts(dtype, is_autocast, calls):
    model, reference = both(llama().to(dtype))
    exact = copy.deepcopy(reference).float()

    def errors(own):
        with torch.autocast("cpu", dtype, enabled=is_autocast and own is not exact):
            output = own(TOKENS, labels=TOKENS)
        gradients = torch.autograd.grad(output.loss * 64, [x for x in own.parameters() if x.requires_grad])
        assert all(x.dtype == torch.float32 for x in gradients)
        return output.logits.detach().float(), torch.cat([x.flatten() for x in gradients])

    for ours, pefts, true in zip(*map(errors, (model, reference, exact)), strict=True):
        assert error_of(ours, true) < 1.5 * error_of(pefts, true)
    assert len(calls) == 7


@pytest.mark.parametrize("format", ["nf4-nested", "gptq-reordered", "w8a8-int8"])
def test_compressed_layers_stay_so(format, tmp_path, calls):
    folder, _ = write(tiny_model("llama", num_hidden_layers=1), PACKED.get(format, format), tmp_path)
    hf.restore(base := hf.load_model(folder))
    model, reference = both(base)
    assert_same(results_of(model), results_of(reference))
    assert len(calls) == 7
    assert sum(hasattr(x, "quantized") for x in model.modules()) == 7


def two_adapters(model):
    torch.manual_seed(0)
    model.add_adapter("other", config())
    model.base_model.set_adapter(["default", "other"])


def hook_on(name):
    def add(model):
        for own, module in model.named_modules():
            if own.endswith(name):
                module.register_forward_hook(lambda _, __, y: y * 2)

    return add


STATES = {
    "two adapters": ({}, two_adapters),
    "merged": ({}, lambda model: model.merge_adapter()),
    "disabled": ({}, lambda model: model.disable_adapter()),
    "DoRA": ({"use_dora": True}, lambda model: None),
    "a bias of its own": ({"lora_bias": True}, lambda model: None),
    **{f"a hook on {x}": ({}, hook_on(x)) for x in ("base_layer", "lora_A.default", "lora_dropout.default")},
}


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("state", STATES)
def test_anything_else_runs_pefts_own_code(state, calls):
    options, change = STATES[state]
    logits = []
    for model in both(**options):
        with change(model) or contextlib.nullcontext():
            logits.append(model(TOKENS).logits)
    assert logits[0].equal(logits[1])
    assert not calls


def test_it_follows_the_active_adapter_and_its_scale(calls):
    logits = []
    for model in both():
        torch.manual_seed(0)
        model.add_adapter("other", config(r=2, target_modules=["q_proj"]))
        model.set_adapter("other")
        with peft.helpers.rescale_adapter_scale(model, 0.25):
            logits.append(model(TOKENS).logits.detach())
    assert error_of(*logits) < 1e-5
    assert len(calls) == 1


def test_peft_after_the_swap_with_its_own_files_and_back(tmp_path, calls):
    base = llama()
    plain = copy.deepcopy(base)
    assert _lora.swap_adapters(base, (None, True, None)) == []
    model = peft.get_peft_model(base, config())
    model.save_pretrained(tmp_path)
    reference = peft.PeftModel.from_pretrained(plain, tmp_path, is_trainable=True)
    assert list(model.state_dict()) == list(reference.state_dict())
    assert_same(results_of(pickle.loads(pickle.dumps(model))), results_of(reference))
    assert [options["batch_invariant"] for options in calls] == [True] * 7
    assert len(_lora.swap_adapters(model, None)) == 7
    assert [type(x) for x in model.modules()] == [type(x) for x in reference.modules()]


def test_it_is_compiled_whole():
    model, reference = (x.base_model.model.model.layers[0].mlp for x in both())
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    x = torch.randn(5, model.up_proj.in_features)
    assert error_of(compiled(x).detach(), reference(x).detach()) < 1e-5
    assert graphs[0].code.count("gemmsmith.lora") == 3


def test_swap_mlps_leaves_adapters_alone(calls):
    model = peft.get_peft_model(llama(), config())
    hf.swap_mlps(model)
    model(TOKENS)
    assert not calls
