"""peft's adapters on a model from `gemmsmith.hf.load_model`, against the same on the values that it stands for."""

import copy
import shutil

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from support.checkpoints import edit_json, edit_tensors, from_pretrained, tiny_model, write, write_llama4  # noqa: E402
from support.models import DEVICES, TOKENS, assert_same, error_of, results_of  # noqa: E402
from support.packed_checkpoints import PACKED  # noqa: E402

from gemmsmith import hf  # noqa: E402

BOTH = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CASES = {
    "both projections": ("qwen3_moe", "fp8", BOTH),
    "one projection": ("mixtral", "w8a8-int8", {**BOTH, "target_parameters": ["experts.down_proj"]}),
    "transposed experts": ("gpt_oss", "mxfp4", BOTH),
    "experts one by one": ("llama4_text", "w8a8-fp8", BOTH),
    "experts by their layers' names": ("qwen3_moe", "fp8", {"target_modules": r".*\.(q|gate|up|down)_proj"}),
    "all linear layers": ("deepseek_v3", "fp8", {"target_modules": "all-linear"}),
    "a layer's weight": ("llama", "fp8", {"target_modules": ["q_proj"], "target_parameters": ["up_proj.weight"]}),
    "part of an MLP": ("llama", "w8a8-int8", {"target_modules": ["q_proj", "up_proj"]}),
    "DoRA": ("llama", "fp8", {"target_modules": ["q_proj"], "use_dora": True}),
    "4-bit layers": ("llama", PACKED["nf4-nested"], {"target_modules": "all-linear"}),
    "4-bit experts": ("qwen3_moe", PACKED["nvfp4"], BOTH),
    "reordered inputs": ("mixtral", PACKED["gptq-reordered"], BOTH),
    "modules to save": ("qwen3_moe", "fp8", {"target_modules": ["q_proj"], "modules_to_save": ["o_proj", "experts"]}),
}


def config_of(case):
    return peft.LoraConfig(r=2, init_lora_weights=False, **copy.deepcopy(CASES[case][2]))


def adapted(case, folder):
    """The quantized checkpoint's folder, and the reference with an adapter, which is saved in "adapter"."""
    architecture, format, _ = CASES[case]
    if architecture == "llama4_text":
        quantized, plain = write_llama4(format, folder)
    else:
        model = tiny_model(architecture, num_hidden_layers=1, first_k_dense_replace=0)
        quantized, plain = write(model, format, folder)
    reference = peft.get_peft_model(from_pretrained(plain), config_of(case)).eval()
    for name, parameter in reference.named_parameters():
        if "modules_to_save" in name:
            parameter.data *= 1.5
    reference.save_pretrained(folder / "adapter")
    return quantized, reference


def load(folder, **options):
    return hf.load_model(folder, quantize_activations=False, **options)


def assert_same_logits(model, reference):
    with torch.no_grad():
        assert error_of(*(x(TOKENS.to(x.device)).logits.cpu() for x in (model, reference))) < 1e-4


def trained(model):
    return {name: x.shape for name, x in model.named_parameters() if x.requires_grad}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_a_saved_adapter_runs_trains_and_merges(case, device, tmp_path):
    folder, reference = adapted(case, tmp_path)
    model = peft.PeftModel.from_pretrained(load(folder, device_map=device), tmp_path / "adapter", is_trainable=True)
    assert trained(model) == trained(reference)
    assert_same(results_of(model.eval()), results_of(reference.to(device)))
    assert_same_logits(copy.deepcopy(model).merge_and_unload(safe_merge=True), reference)
    assert_same_logits(model.merge_and_unload(), reference)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", ["nf4-nested", "gptq-reordered"])
def test_qlora_learns_and_leaves_the_weights_compressed(format, device, tmp_path):
    folder, _ = write(tiny_model("llama", num_hidden_layers=1), PACKED[format], tmp_path)
    model = load(folder, dtype=torch.bfloat16, device_map=device)
    if format == "nf4-nested":  # It makes all parameters float32, and computes each layer again in the backward pass.
        model = peft.prepare_model_for_kbit_training(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    frozen = {name: x.clone() for name, x in model.state_dict().items() if "lora" not in name}
    optimizer, tokens, losses = torch.optim.Adam(model.train().parameters(), lr=0.01), TOKENS.to(device), []
    for _ in range(12):
        with torch.autocast(device, torch.bfloat16):
            losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.6 * losses[0]
    assert sum(hasattr(x, "quantized") for x in model.modules()) == 7
    assert all(torch.equal(x.float(), model.state_dict()[name].float()) for name, x in frozen.items())


@pytest.mark.parametrize("case", ["both projections", "modules to save"])
def test_the_other_ways_to_add_an_adapter(case, tmp_path):
    folder, reference = adapted(case, tmp_path)
    assert trained(peft.get_peft_model(load(folder), config_of(case))) == trained(reference)
    models = load(folder), from_pretrained(tmp_path / "plain")
    for model in models:
        model.load_adapter(str(tmp_path / "adapter"))
    assert_same_logits(*models)


def test_an_adapter_of_experts_after_one_of_layers(tmp_path):
    folder, reference = adapted("both projections", tmp_path)
    model = peft.get_peft_model(load(folder), peft.LoraConfig(target_modules=["k_proj"]))
    model.load_adapter(tmp_path / "adapter", "second")
    model.set_adapter("second")
    assert_same_logits(model, reference)


def test_only_what_an_adapter_needs_is_expanded(tmp_path):
    folder, _ = adapted("both projections", tmp_path)
    before = dict((model := load(folder)).named_parameters())
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    after = dict(peft.get_peft_model(model, config).unload().named_parameters())
    assert after.keys() - before.keys() == {"model.layers.0.mlp.experts.down_proj"}


def test_merging_into_a_layer_with_accelerates_hook(tmp_path):
    hooks = pytest.importorskip("accelerate.hooks")
    folder, reference = adapted("part of an MLP", tmp_path)
    model = load(folder)
    hooks.add_hook_to_module(model.model.layers[0].mlp.up_proj, hooks.AlignDevicesHook("cpu"))
    assert_same_logits(peft.PeftModel.from_pretrained(model, tmp_path / "adapter").merge_and_unload(), reference)


@pytest.mark.parametrize("is_quantized", [True, False])
@pytest.mark.parametrize("where", ["alone", "beside the weights", "in a subfolder"])
def test_a_folder_that_holds_an_adapter(where, is_quantized, tmp_path):
    folder, reference = adapted("both projections", tmp_path)
    folder, adapter, options = folder if is_quantized else tmp_path / "plain", tmp_path / "adapter", {}
    if where == "alone":
        edit_json(adapter / "adapter_config.json", lambda x: x.update(base_model_name_or_path=str(folder)))
        folder = adapter
    else:
        adapter = shutil.copytree(adapter, folder, dirs_exist_ok=True)
    if where == "in a subfolder":
        folder, options = tmp_path, {"subfolder": folder.name}
    assert_same_logits(load(folder, **options), reference)
    if is_quantized:
        key = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"
        edit_tensors(adapter, lambda x: x.update({key.replace("q_", "k_"): x[key]}), "adapter_model.safetensors")
        with pytest.raises(ValueError, match=r"no place for .*k_proj\.lora_B"):
            load(folder, **options)
        edit_tensors(adapter, lambda x: x.pop(key), "adapter_model.safetensors")
        with pytest.raises(ValueError, match=r"nothing for .*q_proj\.lora_B"):
            load(folder, **options)


def test_an_adapter_that_cannot_be_loaded_is_refused(tmp_path, monkeypatch):
    folder, _ = adapted("part of an MLP", tmp_path)
    with pytest.raises(ValueError, match=r"finds no adapter in .* where 'adapter_kwargs' says"):
        load(folder, adapter_kwargs={"subfolder": "tuned"})
    shutil.copytree(tmp_path / "adapter", folder, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter/adapter_config.json", lambda x: x.update(base_model_name_or_path=str(folder)))
    with pytest.raises(ValueError, match="must name a model with no adapter of its own"):
        load(tmp_path / "adapter")
    monkeypatch.setattr("gemmsmith.hf._loading.is_peft_available", lambda: False)
    with pytest.raises(ValueError, match="Install peft"):
        load(folder)


def test_merging_into_part_of_an_mlp_that_has_not_run(tmp_path):
    folder, reference = adapted("part of an MLP", tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(load(folder), tmp_path / "adapter").merge_and_unload(), reference)


@pytest.mark.parametrize("targets", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_an_adapter_that_is_saved_with_the_head(targets, tmp_path):
    folder, plain = write(tiny_model("llama", num_hidden_layers=1), "fp8", tmp_path, pattern=r"lm_head\.weight")
    reference = peft.get_peft_model(from_pretrained(plain), peft.LoraConfig(init_lora_weights=False, **targets))
    reference.base_model.model.lm_head.weight.data *= 1.5
    reference.save_pretrained(tmp_path / "adapter")
    assert_same_logits(peft.PeftModel.from_pretrained(load(folder), tmp_path / "adapter"), reference)
