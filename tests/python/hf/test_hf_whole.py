"""`gemmsmith.hf.load_model` gives the model that a checkpoint stands for, or an error that names what does not fit."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file  # noqa: E402
from support.checkpoints import (  # noqa: E402
    FP8,
    edit_fields,
    edit_json,
    edit_tensors,
    from_pretrained,
    tiny_model,
    write,
    write_llama4,
)
from support.models import DEVICES, TOKENS, assert_same, error_of, results_of  # noqa: E402

from gemmsmith import hf  # noqa: E402

Q, EXPERTS = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts"


def written(folder, format, architecture="qwen3_moe", pattern=None, **settings):
    """With no format, both folders are the plain one."""
    model = tiny_model(architecture, **{"num_hidden_layers": 1} | settings)
    quantized, plain = write(model, format or "fp8", folder, pattern=pattern)
    return quantized if format else plain, plain


def assert_loads(folder, plain, device="cpu", **options):
    model = hf.load_model(folder, quantize_activations=False, device_map=device, **options)
    assert_same(results_of(model), results_of(from_pretrained(plain).to(device)))
    return model


def put(key, tensor):
    return lambda tensors: tensors.update({key: tensor})


def drop(part):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if part in key]


def repeat(old, new):
    return lambda tensors: tensors.update({key.replace(old, new): x for key, x in tensors.items() if old in key})


def move(old, new):
    return lambda tensors: tensors.update({key.replace(old, new): tensors.pop(key) for key in list(tensors)})


def cast(key, dtype):
    return lambda tensors: tensors.update({key: tensors[key].to(dtype)})


OF_ANY_CHECKPOINT = [
    (put(f"{Q}.bias", torch.ones(128)), f"no place for the checkpoint's '{Q}.bias'"),
    (put(f"{EXPERTS}.1.up_proj.bias", torch.ones(160)), "no place for .*experts.1.up_proj.bias"),
    (put("model.layers.0.self_attn.k_scale", torch.ones(1)), "no place for .*k_scale"),
    (put("visual.proj.weight", torch.ones(2, 2)), "no place for .*visual"),
    (repeat("layers.0.", "layers.1."), "no place for .*layers.1"),
    (repeat("experts.3.", "experts.4."), "no place for .*experts.4"),
    (repeat("model.norm.", "norm."), "both 'model.norm.weight' and 'norm.weight'"),
    (put(f"{EXPERTS}.down_proj", torch.ones(4, 128, 160)), "both .*0.down_proj.weight' and .*experts.down_proj'"),
    (move("experts.2.", "experts.7."), "lacks a weight of expert 2"),
    (drop("experts.2.up_proj"), "lacks a weight of expert 2"),
    (drop("up_proj"), "lacks a weight of expert 0"),
    (drop("down_proj"), "nothing for .*experts.down_proj"),
    (drop("q_proj"), f"nothing for '{Q}.weight'"),
    (drop("lm_head"), "nothing for 'lm_head.weight'"),
    (put("model.norm.weight", torch.ones(1)), r"'model.norm.weight' holds a weight of \(1,\)"),
    (cast("model.embed_tokens.weight", FP8), "'model.embed_tokens.weight' is (quantized, but|F8_E4M3)"),
    (cast("model.layers.0.mlp.gate.weight", torch.int8), "mlp.gate.weight' is (quantized, but|I8)"),
    (cast("model.norm.weight", torch.int32), "'model.norm.weight' is (quantized, but|I32)"),
]
OF_A_QUANTIZED_ONE = [
    (drop("experts.2.up_proj.weight_scale"), "has no '.*experts.2.up_proj.weight_scale_inv'"),
    (move("q_proj.weight_scale", "q_proj.scales"), f"has no '{Q}.weight_scale_inv' or"),
    (repeat("q_proj.weight_scale", "q_proj.weight_scale_inv"), f"no place for .*{Q}.weight_scale'"),
    (cast(f"{Q}.weight", torch.float32), f"no place for .*{Q}.weight_scale'"),
    (put(f"{Q}.weight_zero_point", torch.ones(128, 1, dtype=torch.int8)), "weight_zero_point' is not zero"),
    (put(f"{EXPERTS}.0.up_proj.weight_zero_point", torch.ones(160, 1)), "weight_zero_point' is not zero"),
    (put(f"{Q}.weight_g_idx", torch.arange(128) % 2), "weight_g_idx' reorders"),
    (put(f"{Q}.weight_shape", torch.tensor([128, 256])), r"weight_shape' says \[128, 256\]"),
    (put(f"{Q}.input_scale", torch.ones(1)), "input_scale' is a static scale"),
    (put(f"{EXPERTS}.0.up_proj.input_scale", torch.ones(1)), "input_scale' is a static scale"),
    (put(f"{Q}.input_zero_point", torch.ones(1)), "input_zero_point' is not zero"),
    (put(f"{Q}.weight_global_scale", torch.ones(1)), "no place for .*weight_global_scale"),
]


@pytest.mark.parametrize(
    ("format", "change", "words"),
    [
        *((format, *case) for format in (None, "w8a8-int8") for case in OF_ANY_CHECKPOINT),
        *(("w8a8-int8", *case) for case in OF_A_QUANTIZED_ONE),
        ("w8a8-int8-static", drop("q_proj.input_zero_point"), f"has no '{Q}.input_zero_point'"),
        (None, put(f"{EXPERTS}.1.up_proj.weight", torch.ones(8, 128)), r"1.up_proj.weight' holds a weight of \(8, 128"),
    ],
)
def test_a_tensor_too_many_too_few_or_of_another_kind_is_refused(format, change, words, tmp_path):
    folder, _ = written(tmp_path, format)
    edit_tensors(folder, change)
    with pytest.raises(ValueError, match=words):
        hf.load_model(folder, ignore_mismatched_sizes=True)


def test_8_bit_weights_need_a_quantization_config(tmp_path):
    folder, _ = written(tmp_path, "fp8")
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    with pytest.raises(ValueError, match="is F8_E4M3, but the config has no quantization_config"):
        hf.load_model(folder)


def test_shards_must_all_be_there_and_agree(tmp_path):
    folder, plain = write(tiny_model("llama", num_hidden_layers=1), "fp8", tmp_path, shards=2)
    shards = sorted(folder.glob("*.safetensors"))
    key, tensor = next((key, x.clone()) for key, x in load_file(shards[0]).items() if x.dtype == torch.float32)
    edit_tensors(folder, put(key, tensor), shards[1].name)
    assert_loads(folder, plain)
    edit_tensors(folder, put(key, tensor + 1), shards[1].name)
    with pytest.raises(ValueError, match=f"'{key}' is in .* with other values"):
        hf.load_model(folder)
    shards[1].unlink()
    with pytest.raises(ValueError, match=r"lacks its shard .*00002-of"):
        hf.load_model(folder)


def test_tensors_that_say_nothing_or_that_the_model_disowns_are_accepted(tmp_path):
    folder, plain = written(tmp_path, "w8a8-fp8", "deepseek_v3")
    layer = "model.layers.0.mlp.up_proj"
    idle = {"weight_zero_point": torch.zeros(192, 1).to(FP8), "weight_shape": torch.tensor([192, 128])}
    idle |= {"weight_g_idx": torch.full((128,), -1), "input_zero_point": torch.zeros(1), "input_scale": torch.ones(1)}
    edit_tensors(folder, lambda tensors: tensors.update({f"{layer}.{name}": x for name, x in idle.items()}))
    edit_tensors(folder, repeat("layers.0.", "layers.61."))  # DeepSeek's layer for predicting further tokens.
    edit_tensors(folder, put("model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(16)))
    assert_loads(folder, plain)


def test_what_a_model_disowns_never_covers_a_layer_that_it_has(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keys_to_ignore_on_load_unexpected", [r"layers\.0"])
    folder, _ = written(tmp_path, "fp8", "llama")
    edit_tensors(folder, put(f"{Q}.output_scale", torch.ones(1)))
    with pytest.raises(ValueError, match=r"no place for .*output_scale"):
        hf.load_model(folder)


def test_options_that_rename_keys_or_leave_out_layers(tmp_path):
    folder, plain = written(tmp_path, "fp8", "llama")
    edit_tensors(folder, repeat("layers.0.", "layers.1."))
    edit_tensors(folder, move(".mlp.", ".ffn."))
    edit_json(folder / "config.json", lambda config: config.update(num_hidden_layers=2))
    assert_loads(folder, plain, num_hidden_layers=1, key_mapping={r"\.ffn\.": ".mlp."})


def test_a_pickled_checkpoint_is_checked_too(tmp_path):
    folder, plain = written(tmp_path, "w8a8-int8", "llama")
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    assert_loads(folder, plain)
    torch.save(tensors | {"extra": torch.ones(1)}, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="no place for the checkpoint's 'extra'"):
        hf.load_model(folder)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("architecture", "format", "pattern"),
    [
        ("qwen3_moe", "w8a8-int8", r".*(embed_tokens|gate|lm_head|_proj)\.weight"),
        ("qwen3_moe", "fp8", r".*(experts\.[012]\.\w+|q_proj)\.weight"),
        ("mixtral", "w8a8-fp8", r".*w[12]\.weight"),
        ("gpt2", "w8a8-fp8", r".*\.c_\w+\.weight"),
    ],
    ids=["embedding and router", "some experts", "gate but not up", "Conv1D"],
)
def test_weights_that_no_product_takes_compressed_get_their_real_values(
    architecture, format, pattern, device, tmp_path
):
    model = assert_loads(*written(tmp_path, format, architecture, pattern), device)
    assert_same(results_of(copy.deepcopy(model)), results_of(model))
    pickle.dumps((model.hf_quantizer, model._weight_conversions))  # Neither holds on to the files.
    halved = hf.load_model(tmp_path / "quantized é", dtype=torch.bfloat16)
    assert {x.dtype for x in halved.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("stored", ["embed_tokens", "lm_head", "both"])
def test_a_quantized_weight_that_is_tied(stored, tmp_path):
    """As in transformers, a head that is stored with other values than its embedding is not tied to it."""
    pattern = r".*(q_proj|lm_head)\.weight" if stored == "both" else r".*(q_proj|embed_tokens)\.weight"
    folder, plain = written(tmp_path, "w8a8-int8", "llama", pattern, tie_word_embeddings=stored != "both")
    edit_json(folder / "config.json", lambda config: config.update(tie_word_embeddings=True))
    if stored == "lm_head":
        edit_tensors(folder, move("model.embed_tokens", "lm_head"))
    model = assert_loads(folder, plain)
    model.tie_weights()
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (stored != "both")


@pytest.mark.parametrize("format", ["mxfp4", "w8a8-int8"])
def test_a_layer_that_is_offloaded_to_disk(format, tmp_path):
    pytest.importorskip("accelerate")
    own = ("gpt_oss",) if format == "mxfp4" else ("qwen3_moe", r".*(gate|_proj)\.weight")
    folder, plain = written(tmp_path, format, *own)
    devices = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options = {"device_map": devices | {"model.layers": "disk"}, "offload_folder": tmp_path / "disk"}
    with torch.no_grad():
        ours = hf.load_model(folder, quantize_activations=False, **options)(TOKENS).logits
        assert error_of(ours, from_pretrained(plain)(TOKENS).logits) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", ["w8a8-fp8", "fp8", None])
def test_llama4s_experts_stored_one_by_one(format, device, tmp_path):
    folder, plain = write_llama4(format, tmp_path)
    model, tokens = hf.load_model(folder, quantize_activations=False, device_map=device), TOKENS.to(device)
    with torch.no_grad():
        assert error_of(model(tokens).logits, from_pretrained(plain).to(device)(tokens).logits) < 1e-4
    assert hasattr(model, "hf_quantizer") == hasattr(model.config, "quantization_config") == bool(format)


def test_a_model_for_text_leaves_out_the_vision_tower(tmp_path):
    folder, plain = write_llama4("w8a8-fp8", tmp_path)

    def nest(config):
        text = dict(config)
        config.clear()
        config.update(model_type="llama4", quantization_config=text.pop("quantization_config"), text_config=text)

    edit_json(folder / "config.json", nest)
    edit_tensors(folder, lambda x: x.update({f"language_model.{key}": x.pop(key) for key in list(x)}))
    edit_tensors(folder, put("vision_model.class_embedding", torch.ones(8)))
    edit_tensors(folder, put("multi_modal_projector.linear_1.weight", torch.ones(8, 8).to(FP8)))
    with torch.no_grad():
        ours = hf.load_model(folder, quantize_activations=False)(TOKENS).logits
        assert error_of(ours, from_pretrained(plain)(TOKENS).logits) < 1e-4
    edit_tensors(folder, repeat("layers.0.", "layers.1."))
    with pytest.raises(ValueError, match=r"no place for .*layers\.1"):
        hf.load_model(folder)


@pytest.mark.parametrize("in_floats", [False, True])
@pytest.mark.parametrize("format", ["w8a8-int8-static", "w8a8-fp8", "w8a8-fp8-block"])
def test_the_status_frozen(format, in_floats, tmp_path):
    """Its weights may be those from before the rounding, which the stored scales then do."""
    model = tiny_model("qwen3_moe", num_hidden_layers=1)
    folder, plain = write(model, format, tmp_path)
    edit_fields(folder, lambda x: x.update(quantization_status="frozen"))
    if in_floats:
        model.save_pretrained(tmp_path / "unrounded")
        edit_tensors(folder, lambda x: x.update(load_file(tmp_path / "unrounded/model.safetensors")))
        edit_fields(folder, lambda x: x.update(format="dense"))
    assert hasattr(assert_loads(folder, plain).get_submodule(Q), "scales")
    if in_floats:
        edit_tensors(folder, drop("q_proj.weight_scale"))
        with pytest.raises(ValueError, match=f"'{Q}.weight' is quantized, but the checkpoint has no"):
            hf.load_model(folder)
