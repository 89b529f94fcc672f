"""`gemmsmith.hf.load_model` on checkpoints of packed weights, against transformers on the values they stand for."""

import copy
import functools
import io
import json
import pickle
import re
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402
from support.checkpoints import edit_fields, edit_json, edit_tensors, from_pretrained, tiny_model, write  # noqa: E402
from support.models import DEVICES, TOKENS, assert_same, error_of, results_of  # noqa: E402
from support.packed_checkpoints import GPTQMODEL, PACKED, gptq  # noqa: E402
from support.processes import result_of, start_module  # noqa: E402

import gemmsmith as gs  # noqa: E402
from gemmsmith import hf  # noqa: E402

Q, MLP = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp"
ONE_OF_EACH = ["awq", "gptq-reordered", "w4a16", "w8a16-shifted", "modelopt-nvfp4", "mxfp4-linear", "nf4-nested"]


def on_a_gpu(*rows):
    return [pytest.param(*row, "cuda", marks=pytest.mark.gpu) for row in rows]


def on_the_cpu(*rows):
    return [(*row, "cpu") for row in rows]


def written(folder, format, architecture="llama", shards=1, pattern=None, **settings):
    model = tiny_model(architecture, **{"num_hidden_layers": 1} | settings)
    return write(model, PACKED[format] if isinstance(format, str) else format, folder, shards, pattern)


def assert_loads(folder, plain, device="cpu"):
    model = hf.load_model(folder, quantize_activations=False, device_map=device)
    assert_same(results_of(model), results_of(from_pretrained(plain).to(device)))
    return model


def saved_and_loaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **options)


def assert_compressed(model):
    assert [name for name, _ in model.named_parameters() if re.search(r"(_proj|\.w\d)(\.weight)?$", name)] == []


@pytest.mark.parametrize(
    ("architecture", "format", "device"),
    on_the_cpu(
        *(("llama", format) for format in PACKED if format != "modelopt-mixed"),
        *(("qwen3_moe", format) for format in PACKED),
        *(("mixtral", format) for format in ("awq", "nvfp4", "nf4")),
        ("gpt_oss", "modelopt-nvfp4"),
        ("llama4_text", "modelopt-nvfp4"),
    )
    + on_a_gpu(("llama", "gptq-reordered"), ("qwen3_moe", "awq"), ("gpt_oss", "modelopt-nvfp4")),
)
def test_logits_and_gradients_are_those_of_the_real_values(architecture, format, device, tmp_path):
    """Rows of 160 have a short last group, and NF4's blocks cross them."""
    assert_compressed(assert_loads(*written(tmp_path, format, architecture, shards=1 + len(format) % 3), device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("format", "dtype"),
    [(x, "bfloat16") for x in (*ONE_OF_EACH, "nvfp4", "mxfp8", "modelopt-fp8")]
    + [(x, "float16") for x in ("awq", "gptq", "nvfp4", "nf4")],
)
def test_each_layer_and_its_gradient_in_16_bits(format, dtype, architecture, device, tmp_path):
    """Layer by layer, since rounding may change a token's experts."""
    folder, plain = written(tmp_path, format, architecture)
    model = hf.load_model(folder, quantize_activations=False, dtype=dtype, device_map=device)
    reference = from_pretrained(plain).to(device)
    x, dy = torch.randn(2, 40, 128, device=device).to(model.dtype)
    routing = torch.rand(40, 4).argsort()[:, :2].to(device), torch.rand(40, 2, device=device)
    for name, others in ({Q: (), MLP: ()} if architecture == "llama" else {f"{MLP}.experts": routing}).items():
        results = []
        for own in model, reference:
            y = own.get_submodule(name)(given := x.to(own.dtype, copy=True).requires_grad_(), *others)
            results.append((y.detach(), *torch.autograd.grad(y, given, dy.to(y.dtype))))
        assert results[0][0].dtype == getattr(torch, dtype) and max(map(error_of, *results)) < 0.01, name


def test_only_routed_experts_may_be_quantized(tmp_path):
    """As in Kimi-K2."""
    folder, plain = written(tmp_path, "w4a16", "deepseek_v3", 2, r".*\.experts\..*", first_k_dense_replace=0)
    assert not list(assert_loads(folder, plain).get_submodule(f"{MLP}.experts").parameters())


def test_a_checkpoint_may_be_a_pickle(tmp_path):
    folder, plain = written(tmp_path, "awq")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").rename(tmp_path / "unused")
    assert_loads(folder, plain)


@pytest.mark.parametrize("format", ONE_OF_EACH)
def test_weights_are_as_pack_leaves_them_and_mlps_are_fused(format, tmp_path, monkeypatch):
    model = hf.load_model(written(tmp_path, format)[0])
    weight = model.get_submodule(Q).quantized().mT
    packed = gs.pack(weight)._operand
    assert weight._static() == packed._static() and torch.equal(weight.values, packed.values)
    assert weight.scales.stride() == packed.scales.stride()
    hf.restore(model)
    hf.swap_mlps(model)
    seen, mlp = [], hf._mlps.mlp
    monkeypatch.setattr(hf._mlps, "mlp", lambda *given, **options: seen.append(0) or mlp(*given, **options))
    model(TOKENS)
    assert len(seen) == ("reordered" not in format)


@pytest.mark.parametrize(("format", "device"), on_the_cpu(*zip(ONE_OF_EACH)) + on_a_gpu(["awq"], ["nvfp4"]))
def test_a_loaded_model_survives_casts_copies_pickles_and_state_dicts(format, device, tmp_path):
    folder, _ = written(tmp_path, format, "qwen3_moe")
    model = hf.load_model(folder, device_map=device)
    expected, state = results_of(model), model.state_dict()
    assert {x.data_ptr() for x in state.values()} <= {x.data_ptr() for x in (*model.parameters(), *model.buffers())}
    assert_same(results_of(copy.deepcopy(model).to(torch.float64).to(torch.float32).cpu().to(device)), expected, 0)
    twin = copy.deepcopy(model)
    twin.model.layers = saved_and_loaded(model.model.layers)
    assert_same(results_of(twin), expected, 0)
    for tensor in twin.state_dict().values():
        tensor.copy_(torch.zeros((), device=device))
    twin.load_state_dict(saved_and_loaded(state, map_location="cpu"))
    assert_same(results_of(twin), expected, 0)


@pytest.mark.parametrize("format", ["awq", "nvfp4", "mxfp8", "modelopt-fp8"])
def test_a_layer_survives_plain_pickling_and_a_cast_of_all_its_tensors(format, tmp_path):
    layer, x = hf.load_model(written(tmp_path, format)[0]).get_submodule(Q), torch.randn(3, 128)
    expected, types = layer(x), {name: x.dtype for name, x in layer.named_buffers()}
    for twin in pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).type(torch.float64).float(), layer:
        assert {name: x.dtype for name, x in twin.named_buffers()} == types and torch.equal(twin(x), expected)


def test_a_state_dict_may_have_values_in_plain_order(tmp_path):
    folder, _ = written(tmp_path, "mxfp4-linear")
    layer, stored = hf.load_model(folder).get_submodule(Q), load_file(folder / "model.safetensors")
    x = torch.randn(3, 128)
    expected = layer(x)
    assert list(layer.state_dict()) == ["fragments", "scales"]
    layer.storage.zero_()
    layer.load_state_dict({"values": stored[f"{Q}.weight_packed"], "scales": stored[f"{Q}.weight_scale"]})
    assert torch.equal(layer(x), expected)


@pytest.mark.parametrize(
    ("architecture", "format"), [("llama", "awq"), ("qwen3_moe", "nvfp4"), ("qwen3_moe", "gptq-reordered")]
)
def test_a_loaded_layer_compiles(architecture, format, tmp_path):
    model = hf.load_model(written(tmp_path, format, architecture)[0])
    expected = results_of(model)
    torch.compiler.reset()
    model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_same(results_of(model), expected)


@pytest.mark.parametrize("format", ["gptq-reordered", "nf4"])
def test_a_router_and_some_experts_get_their_real_values(format, tmp_path):
    pattern = r".*(mlp\.gate|experts\.[012]\.\w+|lm_head)\.weight"
    assert_loads(*written(tmp_path, format, "qwen3_moe", pattern=pattern, num_experts=8))


@pytest.mark.parametrize("format", ["awq", "gptq-reordered", "nf4"])
def test_conv1d_is_stored_as_a_linear_layer(format, tmp_path):
    fields, _, convert = PACKED[format]

    def turned(key, weight):
        tensors, real = convert(key, weight.T)
        return tensors, real.T

    assert_loads(*written(tmp_path, (fields, r".*\.c_\w+\.weight", turned), "gpt2"))


def test_gptqs_dynamic_changes_single_layers(tmp_path):
    (fields, _, usual), (_, _, wide) = gptq(4, 128), gptq(8, 32, sym=False, least_zero=1)
    changes = {"-:.*k_proj": {}, r"+:.*\.(k|up)_proj": {"bits": 8, "group_size": 32, "sym": False}}

    def convert(key, weight):
        return (wide if "up_proj" in key else usual)(key, weight)

    assert_loads(*written(tmp_path, (fields | {"dynamic": changes}, r".*[^k]_proj\.weight", convert)))


def test_a_bias_of_zeros_may_stand_where_the_model_has_none(tmp_path):
    folder, plain = written(tmp_path, "gptq")
    edit_tensors(folder, lambda x: x.update({f"{Q}.bias": torch.zeros(128)}))
    assert_loads(folder, plain)


@pytest.mark.parametrize("format", ["modelopt-nvfp4", "modelopt-fp8"])
def test_modelopts_config_in_a_file_of_its_own(format, tmp_path):
    folder, plain = written(tmp_path, format)
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    own = {"quant_algo": PACKED[format][0]["quant_algo"], "kv_cache_quant_algo": "FP8", "exclude_modules": ["*.up_*"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": own}))
    assert_loads(folder, plain)
    edit_tensors(folder, lambda x: x.pop(f"{MLP}.up_proj.input_scale"))
    model = hf.load_model(folder)
    assert (model.get_submodule(Q).inputs is not None) == (format == "modelopt-fp8")
    assert model.get_submodule(MLP).up_proj.inputs is None


@pytest.mark.parametrize("format", ["modelopt-nvfp4", "nf4"])
def test_an_older_config_names_no_method(format, tmp_path):
    folder, plain = written(tmp_path, format)
    edit_fields(folder, lambda x: x.pop("quant_method"))
    assert_loads(folder, plain)


def weights_of(fields):
    return fields["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("format", "change", "words"),
    [
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("awq", {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        ("awq", {"bits": 8}, "bits is 8"),
        ("awq", {"group_size": 16}, "group_size is 16, but .* multiple of 32"),
        ("awq", {"group_size": 64}, r"scales' is \(6, 128\), but \(3, 128\) would fit"),
        ("awq", {"quant_method": "gptq"}, r"scales' is \(6, 128\)"),
        ("awq", {"quant_method": "fp8"}, "qweight' is quantized, but the checkpoint has no"),
        ("gptq", {"bits": 3}, "bits is 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format is True"),
        ("gptq", {"checkpoint_format": "gptq", "format": "gptq_v2"}, "format and its checkpoint_format differ"),
        ("gptq", {"format": "gptq_v2"}, "qzeros' is not what symmetric weights have in the format 'gptq_v2'"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        ("gptq", {"rotation": "hadamard"}, "rotation is 'hadamard'"),
        ("gptq", {"dynamic": {"+:.*": {"bits": 2}}}, "bits is 2"),
        ("gptq", {"dynamic": {"-:.*q_proj": {}}}, "q_proj.qweight' is quantized, but the config's 'dynamic'"),
        ("gptq-shifted", {"meta": None}, "qzeros' has a zero point of 0, which is ambiguous"),
        ("gptq-shifted", {"meta": {"quantizer": ["gptqmodel:99.0.0"]}}, "ambiguous"),
        ("gptq-shifted", {"sym": True, **GPTQMODEL}, "not what symmetric weights have"),
        ("w4a16", {"format": "marlin-24"}, "format is 'marlin-24'"),
        ("w4a16", lambda x: weights_of(x).update(num_bits=3), "weights.num_bits is 3"),
        ("w4a16", lambda x: weights_of(x).update(num_bits=8), "weight_shape' says"),
        ("w4a16", lambda x: weights_of(x).update(strategy="block"), "weights.strategy is 'block'"),
        ("w4a16", lambda x: weights_of(x).update(symmetric=False), "has no .*weight_zero_point'"),
        ("w4a16", lambda x: weights_of(x).update(actorder="group"), "has no .*weight_g_idx'"),
        ("w4a16", lambda x: weights_of(x).update(type="float"), "is I32, but its scheme says mxfp4"),
        ("w4a16-shifted", lambda x: weights_of(x).update(symmetric=True), "weight_zero_point' is not zero"),
        ("w4a16-reordered", lambda x: weights_of(x).update(actorder=None), "weight_g_idx' reorders"),
        ("nvfp4", lambda x: weights_of(x).update(group_size=64), "weights.group_size is 64"),
        ("nvfp4", lambda x: weights_of(x).update(symmetric=False), "weights.symmetric is False"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ("modelopt-nvfp4", {"group_size": 32}, "group_size is 32"),
        ("modelopt-nvfp4", {"quant_algo": "FP8"}, "is U8, but its scheme says float8_e4m3fn"),
        ("modelopt-mixed", {}, "down_proj' is quantized, but is not among the checkpoint's quantized_layers"),
        ("nf4", {"bnb_4bit_quant_type": "fp4"}, "bnb_4bit_quant_type is 'fp4'"),
        ("nf4", lambda x: x.pop("bnb_4bit_quant_type"), "bnb_4bit_quant_type is 'fp4'"),
        ("nf4", {"load_in_4bit": False, "load_in_8bit": True}, "load_in_8bit is True"),
    ],
)
def test_an_unknown_or_ambiguous_variant_is_refused_by_name(format, change, words, tmp_path):
    folder, _ = written(tmp_path, format)
    edit_fields(folder, change if callable(change) else lambda x: x.update(change))
    with pytest.raises(ValueError, match=words):
        hf.load_model(folder)


@pytest.mark.parametrize(
    ("format", "name", "change", "words"),
    [
        ("awq", "qzeros", None, f"has no '{Q}.qzeros'"),
        ("awq", "qweight", torch.Tensor.long, "qweight' is I64, but must be I32"),
        ("awq", "bias", lambda _: torch.ones(128), f"no place for the checkpoint's '{Q}.bias'"),
        ("gptq-reordered", "g_idx", None, f"has no '{Q}.g_idx'"),
        ("gptq-reordered", "g_idx", torch.zeros_like, "g_idx' does not put the 128 inputs in groups of 64"),
        ("w4a16", "weight_scale", lambda x: x.T, r"weight_scale' is \(4, 128\), but \(128, 4\)"),
        ("nvfp4", "weight_global_scale", None, f"has no '{Q}.weight_global_scale'"),
        ("nvfp4", "weight_global_scale", lambda x: x.repeat(2), "not one number"),
        ("nvfp4", "weight_scale", lambda x: x[:, :4], "weight_scale' does not fit"),
        ("modelopt-nvfp4", "pre_quant_scale", lambda _: torch.ones(128), "no place for .*pre_quant_scale"),
        ("nf4", "weight.quant_map", lambda x: x.flip(0), "quant_map' is not the table of NF4"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", lambda x: x[:9], "__nf4' is not JSON"),
        ("nf4", "weight", lambda x: x[1:], "has 8190 bytes"),
        ("nf4-nested", "weight.nested_absmax", None, "has no .*nested_absmax'"),
    ],
)
def test_a_tensor_that_is_missing_or_does_not_fit_is_refused_by_name(format, name, change, words, tmp_path):
    (folder, _), key = written(tmp_path, format), f"{Q}.{name}"
    edit_tensors(folder, lambda x: x.update({key: change(x.get(key))}) if change else x.pop(key))
    with pytest.raises(ValueError, match=words):
        hf.load_model(folder)


def test_packed_weights_need_a_quantization_config(tmp_path):
    folder, _ = written(tmp_path, "gptq")
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    with pytest.raises(ValueError, match="qweight' is I32, but the config has no quantization_config"):
        hf.load_model(folder)


def write_large(format, architecture, folder):
    """About 100 MB, of which no projection is more than a fiftieth. All weights of one shape are the same."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "moe_intermediate_size": 512, "num_hidden_layers": 28}
    config = tiny_model(architecture).config
    config.update(sizes | {"dtype": "bfloat16"})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {key: x.shape for key, x in model.state_dict().items() if ".experts." not in key}
    for key in [key for key in shapes if key.endswith("mlp.gate.weight")]:
        for name, shape in {"gate": (512, 1024), "up": (512, 1024), "down": (1024, 512)}.items():
            shapes |= {key.replace("gate", f"experts.{e}.{name}_proj"): shape for e in range(config.num_experts)}
    (fields, pattern, convert), tensors = PACKED[format], {}
    converted = functools.cache(lambda shape: convert("weight", torch.empty(shape))[0])
    for key, shape in shapes.items():
        own = converted(shape) if re.fullmatch(pattern, key) else {"": torch.zeros(shape, dtype=torch.bfloat16)}
        stem = key.removesuffix("weight") if re.fullmatch(pattern, key) else key
        tensors |= {stem + name: x.clone(memory_format=torch.contiguous_format) for name, x in own.items()}
    config.quantization_config = fields
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("architecture", "format"),
    [
        ("qwen3_moe", "awq"),
        *(pytest.param("llama", format, marks=pytest.mark.long) for format in ONE_OF_EACH),
        *(pytest.param("qwen3_moe", format, marks=pytest.mark.long) for format in ONE_OF_EACH[1:]),
    ],
)
@pytest.mark.timeout(300)
def test_peak_memory_stays_near_the_compressed_size(architecture, format, device, tmp_path):
    """In bfloat16 the weights would take 3.5 times as much."""
    if "VmHWM" not in Path("/proc/self/status").read_text() and device == "cpu":
        pytest.skip("needs the peak of memory from /proc")
    size, small = write_large(format, architecture, tmp_path / "large"), written(tmp_path, format, architecture)[0]
    growth = result_of(start_module("support.loading_memory", device, small, tmp_path / "large"))
    print(f"the peak grew by {growth / size:.2f} times the file's size")
    assert 0.8 * size < growth < 1.35 * size
