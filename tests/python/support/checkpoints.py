"""Tiny random models, and their checkpoints in each quantized format. The arithmetic here is PyTorch's alone."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
_COMMON = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "head_dim": 32}
_COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 48, "qk_rope_head_dim": 32, "qk_nope_head_dim": 16, "v_head_dim": 16}
_SETTINGS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 160},
    "mixtral": _EXPERTS,
    "deepseek_v3": {**_EXPERTS, **_LATENT, "n_routed_experts": 4, "moe_intermediate_size": 128}
    | {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1},
    "gpt_oss": {**_EXPERTS, "intermediate_size": 96, "sliding_window": 8},
    "llama": {"mlp_bias": True},
    "llama4_text": {**_EXPERTS, "intermediate_size": 64, "intermediate_size_mlp": 64, "attention_chunk_size": 16},
}
MOE_ARCHITECTURES = ("qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss")
_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def tiny_model(architecture, **settings):
    """Its weights are large enough for the experts to matter, and for gpt-oss's clamps to bind."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **_COMMON | _SETTINGS.get(architecture, {}) | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            torch.nn.init.normal_(parameter, std=0.4 if architecture == "gpt_oss" and "gate_up" in name else 0.08)
    return model.eval()


def _by_blocks(weight, block, largest, dtype):
    """The values, their scales, and what those stand for."""
    rows, columns = (size or whole for size, whole in zip(block, weight.shape, strict=True))
    greatest = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    scales = (greatest / largest).bfloat16().float()
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
    values = (weight / spread).clamp(-largest, largest)
    values = (values.round() if dtype == torch.int8 else values).to(dtype)
    return values, scales, values.float() * spread


def _fp8(key, weight):
    values, scales, real = _by_blocks(weight, (128, 128), 448, FP8)
    return {key: values, key + "_scale_inv": scales}, real


def _mxfp4(key, weight):
    lines = weight.mT.unflatten(-1, (-1, 32))
    exponents = (lines.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = (lines.abs()[..., None] / 2 ** exponents[..., None] - _MAGNITUDES).abs().argmin(-1)
    real = (_MAGNITUDES[codes] * lines.sign() * 2**exponents).flatten(-2).mT
    codes = (codes + 8 * (lines < 0)).to(torch.uint8)
    scales = (exponents[..., 0] + 127).to(torch.uint8)
    return {key + "_blocks": codes[..., ::2] | codes[..., 1::2] << 4, key + "_scales": scales}, real


def _compressed_tensors(kind, strategy, inputs):
    def convert(key, weight):
        block = {"channel": (1, None), "tensor": (None, None), "block": (128, 128)}[strategy]
        values, scales, real = _by_blocks(weight, block, *((127, torch.int8) if kind == "int" else (448, FP8)))
        tensors = {key: values, key + "_scale": (scales[0] if strategy == "tensor" else scales).bfloat16()}
        if not inputs["dynamic"]:
            tensors[key.removesuffix("weight") + "input_scale"] = torch.tensor([2**-4]).bfloat16()
        if not inputs["dynamic"] and not inputs["symmetric"]:
            tensors[key.removesuffix("weight") + "input_zero_point"] = torch.tensor([-9], dtype=torch.int8)
        return tensors, real

    both = {"num_bits": 8, "type": kind, "symmetric": True}
    weights = {
        **both,
        "strategy": strategy,
        "dynamic": False,
        "block_structure": [128, 128] if strategy == "block" else None,
    }
    inputs = both | inputs
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    fields = {"quant_method": "compressed-tensors", "format": f"{kind}-quantized", "quantization_status": "compressed"}
    return {**fields, "config_groups": {"group_0": group}, "ignore": ["lm_head", "re:.*gate$"]}, LINEAR, convert


LINEAR = r".*(_proj(_with_mqa)?|\.w\d)\.weight"
_DYNAMIC, _STATIC = {"strategy": "token", "dynamic": True}, {"strategy": "tensor", "dynamic": False}
FORMATS = {
    "mxfp4": ({"quant_method": "mxfp4"}, r".*experts\.\w+_proj", _mxfp4),
    "fp8": ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}, LINEAR, _fp8),
    "w8a8-int8": _compressed_tensors("int", "channel", _DYNAMIC),
    "w8a8-int8-static": _compressed_tensors("int", "tensor", {**_STATIC, "symmetric": False}),
    "w8a8-fp8": _compressed_tensors("float", "channel", _DYNAMIC),
    "w8a8-fp8-static": _compressed_tensors("float", "tensor", _STATIC),
    "w8a8-fp8-block": _compressed_tensors("float", "block", {"strategy": "group", "group_size": 128, "dynamic": True}),
}


def edit_json(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


def edit_fields(folder, change):
    edit_json(folder / "config.json", lambda config: change(config["quantization_config"]))


def edit_tensors(folder, change, name="model.safetensors"):
    tensors = {key: x.clone() for key, x in load_file(folder / name).items()}
    change(tensors)
    save_file({key: x.clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / name)


def from_pretrained(path, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(path, experts_implementation="eager", **options)


def write_llama4(format, folder):
    """As `write`, with the experts of the quantized checkpoint one by one. With no format they stay in floats."""
    quantized, plain = write(tiny_model("llama4_text", num_hidden_layers=1), format or "fp8", folder)
    stem, real = "model.layers.0.feed_forward.experts", load_file(plain / "model.safetensors")
    stacks = {name: real.pop(f"{stem}.{name}").clone() for name in ("gate_up_proj", "down_proj")}
    views = zip(("gate", "up", "down"), (*stacks["gate_up_proj"].chunk(2, -1), stacks["down_proj"]), strict=True)
    experts = {}
    for name, view in views:
        for e, weight in enumerate(view.mT):
            key = f"{stem}.{e}.{name}_proj.weight"
            own, values = FORMATS[format][2](key, weight) if format else ({key: weight}, weight)
            experts |= own
            weight.copy_(values)

    def separate(tensors):
        others = {key: x for key, x in (tensors if format else real).items() if not key.startswith(stem)}
        tensors.clear()
        tensors |= others | experts

    edit_tensors(quantized, separate)
    edit_tensors(plain, lambda tensors: tensors.update({f"{stem}.{name}": x for name, x in stacks.items()}))
    if not format:
        edit_json(quantized / "config.json", lambda config: config.pop("quantization_config"))
    return quantized, plain


def write(model, format, folder, shards=1, pattern=None):
    """The folders of the quantized checkpoint, and of a plain one with the values that it stands for.

    `format` is a name in `FORMATS`, or a row like those.
    """
    fields, usual, convert = FORMATS[format] if isinstance(format, str) else format
    pattern = pattern or usual
    quantized, plain = folder / "quantized é", folder / "plain"
    model.save_pretrained(plain)
    tensors, stored = load_file(plain / "model.safetensors"), {}
    for key, weight in tensors.items():
        own, tensors[key] = convert(key, weight) if re.fullmatch(pattern, key) else ({key: weight}, weight)
        stored |= own
    save_file({key: x.clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}, plain / "new")
    (plain / "new").replace(plain / "model.safetensors")

    model.config.save_pretrained(quantized)
    edit_json(quantized / "config.json", lambda config: config.update(quantization_config=fields))
    names = (
        [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    files = {key: names[i % shards] for i, key in enumerate(stored)}  # It parts weights from their scales.
    for name in names:
        save_file({key: x.contiguous() for key, x in stored.items() if files[key] == name}, quantized / name)
    if shards > 1:
        (quantized / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return quantized, plain
