"""Has a format's own package quantize tiny models: python -m support.writers PACKAGE FOLDER.

Each case becomes a checkpoint, and a plain one of the values that the package itself reads in it. It takes a process of
its own, since these packages patch transformers as they are imported.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.checkpoints import edit_json, from_pretrained, tiny_model

_SIZES = {"num_hidden_layers": 1, "intermediate_size": 256, "moe_intermediate_size": 128, "mlp_bias": False}
_SAMPLES = torch.randint(3, 96, (8, 64), generator=torch.Generator().manual_seed(0))


def _tensors_in(folder):
    return {key: x for file in folder.glob("*.safetensors") for key, x in load_file(file).items()}


def _stems(tensors, ending):
    return [key.removesuffix(ending) for key in tensors if key.endswith(ending)]


def _bitsandbytes(original, folder, **options):
    from bitsandbytes import functional

    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    model = from_pretrained(original, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder, max_shard_size="100KB")
    layers = {name: x for name, x in model.named_modules() if hasattr(x, "quant_state")}
    real = {name: functional.dequantize_4bit(x.weight.data, x.weight.quant_state) for name, x in layers.items()}
    return {name + ".weight": x.T if model.config.model_type == "gpt2" else x for name, x in real.items()}


def _read_by_modelopt(values, scales, outer):
    """Whole stacks are stored as (E, K, N)."""
    from modelopt.torch.quantization import qtensor

    if values.dim() == 3 and outer is not None:
        experts = zip(values.mT.contiguous(), scales.mT, strict=True)
        return torch.stack([_read_by_modelopt(*own, outer) for own in experts]).mT
    if values.dtype == torch.uint8:
        kind, shape = qtensor.MXFP4QTensor if outer is None else qtensor.NVFP4QTensor, (len(values), 2 * len(values.T))
        blocks = {-1: shape[1] // scales.shape[1]}
        return kind(shape, torch.float32, values).dequantize(scale=scales, double_scale=outer, block_sizes=blocks)
    kind = qtensor.MXFP8QTensor if scales.dtype == torch.uint8 else qtensor.FP8QTensor
    blocks = {-2: 128, -1: 128} if scales.dim() == 4 else None
    scales = scales[:, None] if scales.dim() == 1 else scales.flatten(1) if blocks else scales
    return kind(values.shape, torch.float32, values).dequantize(scale=scales, block_sizes=blocks)


def _modelopt(original, folder, recipe, cache=None):
    import modelopt.torch.quantization as library
    from modelopt.torch.export import export_hf_checkpoint

    model, config = from_pretrained(original), getattr(library, recipe)
    config = {**config, "quant_cfg": config["quant_cfg"] + (getattr(library, cache)["quant_cfg"] if cache else [])}
    library.quantize(model, config, lambda model: model(_SAMPLES))
    export_hf_checkpoint(model, export_dir=folder)
    own = _tensors_in(folder)
    keys = {stem: stem + "weight" if stem.endswith(".") else stem[:-1] for stem in _stems(own, "weight_scale")}
    return {
        key: _read_by_modelopt(own[key], own[stem + "weight_scale"], own.get(stem + "weight_scale_2"))
        for stem, key in keys.items()
    }


def _awq(original, folder, group_size):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(str(original), device_map="cpu")
    config = {"zero_point": True, "q_group_size": group_size, "w_bit": 4, "version": "GEMM"}
    model.quantize(None, config, calib_data=_SAMPLES.tolist(), max_calib_seq_len=64)
    model.save_quantized(str(folder))
    own = _tensors_in(folder)
    return {
        stem + "weight": dequantize_gemm(
            own[stem + "qweight"], own[stem + "qzeros"], own[stem + "scales"].float(), 4, group_size
        ).T
        for stem in _stems(own, "qweight")
    }


def _gptqmodel(original, folder, **options):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # On two cores it chooses fewer than it needs.
    import tokenizers
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(96)}, "0"))
    special = {"pad_token": "0", "bos_token": "1", "eos_token": "2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(original)
    config = QuantizeConfig(device="cpu", offload_to_disk=False, **options)
    model = GPTQModel.load(str(original), config)
    model.quantize([{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in _SAMPLES], backend=BACKEND.TORCH)
    model.save(str(folder))
    model, real = GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model, {}
    for name, layer in model.named_modules():
        if hasattr(layer, "qweight"):
            layer.scales = layer.scales.float()
            real[name + ".weight"] = layer.dequantize_weight().T
    return real


_NESTED = {"bnb_4bit_use_double_quant": True}
_REORDERED = {"desc_act": True, "act_group_aware": False}
WRITERS = {"bitsandbytes": _bitsandbytes, "modelopt": _modelopt, "awq": _awq, "gptqmodel": _gptqmodel}
CASES = {
    "bitsandbytes": {
        "nf4": ("llama", {}),
        "nested": ("llama", _NESTED),
        "stored as floats": ("llama", {**_NESTED, "bnb_4bit_quant_storage": "float32"}),
        "Conv1D": ("gpt2", {}),
        "beside plain experts": ("qwen3_moe", _NESTED),
    },
    "modelopt": {
        "nvfp4": ("llama", {"recipe": "NVFP4_DEFAULT_CFG", "cache": "FP8_KV_CFG"}),
        "nvfp4 weights": ("llama", {"recipe": "W4A16_NVFP4_CFG"}),
        "nvfp4 experts": ("qwen3_moe", {"recipe": "NVFP4_DEFAULT_CFG"}),
        "nvfp4 stacks": ("gpt_oss", {"recipe": "NVFP4_MLP_ONLY_CFG"}),
        "fp8": ("llama", {"recipe": "FP8_DEFAULT_CFG", "cache": "FP8_KV_CFG"}),
        "fp8 by channel": ("llama", {"recipe": "FP8_PER_CHANNEL_PER_TOKEN_CFG"}),
        "fp8 in blocks": ("llama", {"recipe": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"}),
        "fp8 experts": ("mixtral", {"recipe": "FP8_DEFAULT_CFG"}),
        "fp8 stacks": ("llama4_text", {"recipe": "FP8_DEFAULT_CFG"}),
        "mxfp4": ("llama", {"recipe": "MXFP4_DEFAULT_CFG"}),
        "mxfp8": ("llama", {"recipe": "MXFP8_DEFAULT_CFG"}),
    },
    "awq": {"128": ("llama", {"group_size": 128}), "32": ("llama", {"group_size": 32})},
    "gptqmodel": {
        "v1": ("llama", {"bits": 4, "group_size": 128}),
        "v1 shifted": ("llama", {"bits": 4, "group_size": 32, "sym": False, **_REORDERED}),
        "v2": ("llama", {"bits": 4, "group_size": 64, "sym": False, "format": "gptq_v2", **_REORDERED}),
        "8 bits": ("llama", {"bits": 8, "group_size": 32, "sym": False}),
        "experts": ("qwen3_moe", {"bits": 4, "group_size": 32, **_REORDERED}),
    },
}


def _write_plain(quantized, real, folder):
    owned = tuple(key.removesuffix("weight") for key in real)
    others = {key: x for key, x in _tensors_in(quantized).items() if key.endswith("bias") or not key.startswith(owned)}
    folder.mkdir()
    save_file({key: x.float().contiguous() for key, x in (others | real).items()}, folder / "model.safetensors")
    shutil.copy(quantized / "config.json", folder)
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))


def write_all(package, folder):
    """How many weights each case has quantized."""
    os.chdir(folder)  # GPTQModel writes its logs there.
    counts = {}
    for case, (architecture, options) in CASES[package].items():
        own = Path(folder, case)
        tiny_model(architecture, **_SIZES).save_pretrained(own / "original")
        real = WRITERS[package](own / "original", own / "quantized", **options)
        _write_plain(own / "quantized", real, own / "plain")
        counts[case] = len(real)
    return counts


if __name__ == "__main__":
    print("\n" + json.dumps(write_all(*sys.argv[1:])))
