"""`gemmsmith.hf.load_model` on files that a format's own package has written, against what that package reads in them.

`make test` installs bitsandbytes and ModelOpt in a folder apart, and names it in WRITERS. AutoAWQ and GPTQModel need
much more, and are checked if they are in that folder or installed.
"""

import copy
import importlib.machinery
import os
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.checkpoints import from_pretrained, tiny_model  # noqa: E402
from support.models import SMALL_LLAMA, TOKENS, error_of, perplexity, pretrained  # noqa: E402
from support.processes import environment_with, result_of, start_module  # noqa: E402
from support.writers import CASES  # noqa: E402

from gemmsmith import hf  # noqa: E402

FOLDERS = [str(Path(path).resolve()) for path in os.environ.get("WRITERS", "").split()]


def assert_same_logits(model, reference, tolerance=1e-5):
    with torch.no_grad():
        assert error_of(model(TOKENS).logits, reference(TOKENS).logits) < tolerance


@pytest.mark.parametrize("package", [pytest.param(x, marks=[pytest.mark.long] * (x == "gptqmodel")) for x in CASES])
def test_files_of_a_package(package, tmp_path, subtests):
    if importlib.machinery.PathFinder.find_spec(package, FOLDERS + sys.path) is None:
        pytest.skip(f"needs {package}")
    path = os.pathsep.join([*FOLDERS, environment_with()["PYTHONPATH"]])
    variables = {"PYTHONPATH": path, "HF_HUB_OFFLINE": 1, "CUDA_VISIBLE_DEVICES": ""}
    for case, count in result_of(start_module("support.writers", package, tmp_path, **variables)).items():
        with subtests.test(case):
            model = hf.load_model(tmp_path / case / "quantized", quantize_activations=False, dtype=torch.float32)
            assert_same_logits(model, from_pretrained(tmp_path / case / "plain", dtype=torch.float32))
            assert count > 1 and (case == "Conv1D" or any(hasattr(x, "quantized") for x in model.modules()))


def compress(model, preset, folder, ignore=("lm_head",), **changes):
    """Rounds to nearest. compressed-tensors finds the scales from each group's range, and writes the files."""
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = library.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    config = library.QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore))
    library.apply_quantization_config(model, config)
    for layer in (x for x in model.modules() if hasattr(x, "weight_scale")):
        groups, outer = layer.weight.data.reshape(*torch.atleast_2d(layer.weight_scale).shape, -1), None
        if hasattr(layer, "weight_global_scale"):
            outer = layer.weight_global_scale.data = generate_gparam(groups.min(), groups.max())
        scales, zero_points = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, outer)
        layer.weight_scale.data.copy_(scales.view(layer.weight_scale.shape))
        layer.weight_zero_point.data.copy_(zero_points.view(layer.weight_scale.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return compressor


def expanded(folder):
    """transformers' model, with the weights that compressed-tensors reads."""
    config = transformers.CompressedTensorsConfig(dequantize=True)
    return from_pretrained(folder, quantization_config=config).to(torch.float32)


CHANNEL, TENSOR = ({"strategy": name, "group_size": None} for name in ("channel", "tensor"))


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        *((preset, {}) for preset in ("W4A16", "W4A16_ASYM", "W8A16", "NVFP4A16", "MXFP4A16", "MXFP8A16")),
        *(("W4A16_ASYM", changes) for changes in (CHANNEL, TENSOR, {"num_bits": 8}, {"num_bits": 8, **CHANNEL})),
    ],
    ids=str,
)
def test_files_of_compressed_tensors(preset, changes, tmp_path):
    """It rounds NVFP4's real values to bfloat16."""
    compress(tiny_model("llama", num_hidden_layers=1, intermediate_size=256), preset, tmp_path, **changes)
    assert_same_logits(hf.load_model(tmp_path), expanded(tmp_path), 0.01 if preset == "NVFP4A16" else 1e-5)


@pytest.mark.parametrize("preset", ["W4A16", "NVFP4A16"])
def test_experts_of_compressed_tensors(preset, tmp_path):
    """It quantizes linear layers, so each expert becomes an MLP first, as in llm-compressor."""
    reference = tiny_model("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=128)
    model = copy.deepcopy(reference)
    stacks, make = reference.model.layers[0].mlp.experts, transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeMLP
    experts = model.model.layers[0].mlp.experts = torch.nn.ModuleList(make(model.config, 128) for _ in range(4))
    compressor = compress(model, preset, tmp_path, ignore=["lm_head", "re:.*self_attn.*"])
    compressor.decompress_model(model)
    with torch.no_grad():
        stacks.gate_up_proj.copy_(torch.stack([torch.cat((x.gate_proj.weight, x.up_proj.weight)) for x in experts]))
        stacks.down_proj.copy_(torch.stack([x.down_proj.weight for x in experts]))
    assert_same_logits(hf.load_model(tmp_path), reference, 0.01 if preset == "NVFP4A16" else 1e-5)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("W4A16_ASYM", {"group_size": 64}),
        pytest.param("W4A16", {"group_size": 32}, marks=pytest.mark.long),
        pytest.param("W8A16", CHANNEL, marks=pytest.mark.long),
        *(pytest.param(preset, {}, marks=pytest.mark.long) for preset in ("NVFP4A16", "MXFP4A16", "MXFP8A16")),
    ],
    ids=str,
)
def test_a_pretrained_model_has_the_perplexity_that_it_has_in_transformers(preset, changes, tmp_path):
    model, tokenizer = pretrained(SMALL_LLAMA)
    compress(model, preset, tmp_path, **changes)
    ours, theirs = perplexity(hf.load_model(tmp_path), tokenizer), perplexity(expanded(tmp_path), tokenizer)
    print(f"{preset}: {ours:.4f}, and {theirs:.4f} in transformers")
    assert abs(ours / theirs - 1) < (1e-3 if preset == "NVFP4A16" else 1e-5)
