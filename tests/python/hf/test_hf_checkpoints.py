"""`gemmsmith.hf.load_model` on checkpoints in each format, against transformers on the values that they stand for."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.checkpoints import FORMATS, edit_fields, from_pretrained, tiny_model, write  # noqa: E402
from support.models import DEVICES, SMALL_LLAMA, TOKENS, assert_same, error_of, perplexity, pretrained, results_of  # noqa: E402

from gemmsmith import hf  # noqa: E402

CHECKPOINTS = [
    ("gpt_oss", "mxfp4"),
    *((model, format) for model in ("qwen3_moe", "mixtral", "deepseek_v3") for format in ("fp8", "w8a8-int8")),
    *(("llama", format) for format in FORMATS if format != "mxfp4"),
    ("qwen3_moe", "w8a8-fp8-static"),
]


def bytes_of(model):
    return sum(x.nbytes for x in model.state_dict().values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("architecture", "format"), CHECKPOINTS)
def test_logits_and_gradients_are_those_of_the_real_values(architecture, format, device, tmp_path):
    quantized, plain = write(tiny_model(architecture), format, tmp_path, shards=3 if format != "w8a8-int8" else 1)
    model = hf.load_model(quantized, quantize_activations=False, device_map=device)
    assert_same(results_of(model), results_of(from_pretrained(plain).to(device)))
    assert bytes_of(model) < 1.02 * sum(file.stat().st_size for file in quantized.glob("*.safetensors"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("architecture", "format"), CHECKPOINTS)
def test_each_layer_in_bfloat16_with_its_activations_quantized(architecture, format, device, tmp_path):
    """Layer by layer, since rounding may change a token's experts. e4m3 rounds by 2.7% on average, twice in a block."""
    quantized, plain = write(tiny_model(architecture), format, tmp_path)
    model, reference = hf.load_model(quantized, dtype=torch.bfloat16).to(device), from_pretrained(plain).to(device)
    names = [name for name, module in model.named_modules() if hasattr(module, "inputs") or name.endswith(".experts")]
    for name in names[-8:]:
        ours, theirs = model.get_submodule(name), reference.get_submodule(name)
        x = torch.randn(40, getattr(theirs, "in_features", 128), device=device).bfloat16()
        routing = (torch.rand(40, 4).argsort()[:, :2].to(device), torch.rand(40, 2, device=device))
        results = []
        for module, given in (ours, x), (copy.deepcopy(theirs).bfloat16(), x), (theirs, x.float()):
            given = given.clone().requires_grad_()
            y = module(given, *routing * name.endswith(".experts"))
            results.append((y.detach(), *torch.autograd.grad(y, given, torch.ones_like(y))))
        errors, of_bfloat16 = (list(map(error_of, own, results[2])) for own in results[:2])
        if format == "mxfp4":  # Its clamps make a gradient jump where bfloat16 rounds across them.
            assert all(error <= 1.5 * own for error, own in zip(errors, of_bfloat16, strict=True)), name
        else:
            assert max(errors) < (0.06 if "fp8" in format else 0.03), name
        assert errors[0] > 0.004 or format == "mxfp4", f"{name} did not quantize its input"
    assert model.generate(TOKENS.to(device), min_new_tokens=3, max_new_tokens=3).shape == (2, 14)


@pytest.mark.parametrize(("architecture", "format"), [("gpt_oss", "mxfp4"), ("qwen3_moe", "fp8"), ("mixtral", "fp8")])
def test_transformers_reads_these_checkpoints_as_we_do(architecture, format, tmp_path):
    pytest.importorskip("accelerate")
    sizes = {"moe_intermediate_size": 128, "intermediate_size": 128}
    quantized, _ = write(tiny_model(architecture, **sizes), format, tmp_path)
    expand = (transformers.Mxfp4Config if format == "mxfp4" else transformers.FineGrainedFP8Config)(dequantize=True)
    theirs = from_pretrained(quantized, quantization_config=expand, dtype=torch.float32).float()
    assert_same(results_of(hf.load_model(quantized, quantize_activations=False)), results_of(theirs))


@pytest.mark.parametrize("format", [format for format in FORMATS if format.startswith("w8a8")])
def test_compressed_tensors_rounds_inputs_as_we_do(format, tmp_path):
    """Its dynamic int8 scale is the greatest magnitude over 127.5, and ours that over 127."""
    pytest.importorskip("compressed_tensors")
    quantized, _ = write(tiny_model("llama", num_hidden_layers=1, intermediate_size=256), format, tmp_path)
    models = hf.load_model(quantized), from_pretrained(quantized, dtype=torch.float32)
    models[1](TOKENS)  # It expands its weights in its first call.
    x = torch.randn(40, 128)
    with torch.no_grad():
        ours, theirs = (model.model.layers[0].mlp.up_proj(x) for model in models)
    assert error_of(ours, theirs) < (0.01 if format == "w8a8-int8" else 1e-5)


def test_a_loaded_model_survives_casts_copies_and_the_compiler(tmp_path):
    model = hf.load_model(write(tiny_model("qwen3_moe", num_hidden_layers=1), "fp8", tmp_path)[0])
    expected = results_of(model)
    assert_same(results_of(copy.deepcopy(model).to(torch.float64).to(torch.float32)), expected, 0)
    torch.compiler.reset()
    model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_same(results_of(model), expected)
    weight = model.model.layers[0].self_attn.q_proj.weight
    assert (weight.shape, weight.dtype) == ((128, 128), torch.float32)
    with pytest.raises(TypeError, match="without calling the layer"):
        torch.nn.functional.linear(torch.ones(128), weight)
    with pytest.raises(ValueError, match="serializ"):
        model.save_pretrained(tmp_path / "saved")


def test_a_plain_checkpoint_loads_as_usual(tmp_path):
    (original := tiny_model("deepseek_v3")).save_pretrained(tmp_path)
    model = hf.load_model(tmp_path)
    assert model.config._experts_implementation == "gemmsmith" and "model.layers.0.mlp" in hf.restore(model)
    assert_same(results_of(model), results_of(original))


def group_of(fields):
    return fields["config_groups"]["group_0"]


@pytest.mark.parametrize(
    ("format", "change", "words"),
    [
        ("fp8", lambda x: x.update(quant_method="hqq"), "quant_method is 'hqq', but must be one of awq, "),
        ("fp8", lambda x: x.update(fmt="e5m2"), "fmt is 'e5m2'"),
        ("fp8", lambda x: x.update(weight_block_size=[64, 64]), "weight_scale_inv' does not fit"),
        ("fp8", lambda x: x.update(quant_method="mxfp4"), "is F8_E4M3, but its scheme says mxfp4"),
        ("w8a8-int8", lambda x: x.update(format="lut-b"), "format is 'lut-b'"),
        ("fp8", lambda x: x.update(expert_dtype="fp4"), "expert_dtype is 'fp4'"),
        ("w8a8-int8", lambda x: x.update(quantization_status="calibration"), "status is 'calibration'"),
        ("w8a8-int8", lambda x: x.update(ignore=["re:*.gate"]), "ignore has '.*gate', which is no regular"),
        ("w8a8-int8", lambda x: x.update(kv_cache_scheme={"num_bits": 8}), "kv_cache_scheme"),
        ("w8a8-int8", lambda x: group_of(x)["weights"].update(num_bits=4), "weights.num_bits is 4"),
        ("w8a8-fp8", lambda x: group_of(x)["weights"].update(symmetric=False), "weights.symmetric is False"),
        ("w8a8-int8", lambda x: group_of(x)["input_activations"].update(dynamic=False), "strategy is 'token'"),
    ],
)
def test_an_unknown_scheme_is_refused_by_name(format, change, words, tmp_path):
    quantized, _ = write(tiny_model("llama", num_hidden_layers=1), format, tmp_path)
    edit_fields(quantized, change)
    with pytest.raises(ValueError, match=words):
        hf.load_model(quantized)


def test_a_pretrained_model_keeps_its_perplexity_with_8_bit_weights(tmp_path):
    model, tokenizer = pretrained(SMALL_LLAMA)
    ours = hf.load_model(write(model, "w8a8-int8", tmp_path)[0], quantize_activations=False)
    assert abs(perplexity(ours, tokenizer) / perplexity(model, tokenizer) - 1) < 0.02
