"""A few layers of real models with random weights, their quantized checkpoints, and a cache to decode with."""

import copy
import inspect
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
import workloads
from safetensors.torch import save_file
from torch import Tensor
from workloads import normal

import gemmsmith.hf

_SIZES = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"
# The model's type, those sizes, and whether the head is the embedding.
ARCHITECTURES = {
    "Llama-3-8B": ("llama", (4096, 14336, 32, 8, 128), False),
    "Qwen2-7B": ("qwen2", (3584, 18944, 28, 4, 128), False),
    "Qwen3-0.6B": ("qwen3", (1024, 3072, 16, 8, 128), True),
    "Gemma-7B": ("gemma", (3072, 24576, 16, 16, 256), True),
    "Phi-3-mini": ("phi3", (3072, 8192, 32, 32, 96), False),
    "SmolLM2-135M": ("llama", (576, 1536, 9, 3, 64), True),
}
WEIGHT_DEVIATION = 0.02
GROUP = 128
FP8 = torch.float8_e4m3fn
_CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"


@torch.no_grad()
def random_model(name: str, layers: int, vocabulary: int) -> Any:
    """In float32, with values that bfloat16 holds. No norm's weight is all ones, and no bias is zero."""
    kind, sizes, is_tied = ARCHITECTURES[name]
    fields = dict(zip(_SIZES, sizes, strict=True)) | {"num_hidden_layers": layers, "vocab_size": vocabulary}
    fields |= {"tie_word_embeddings": is_tied, "initializer_range": WEIGHT_DEVIATION}
    config = transformers.AutoConfig.for_model(kind, **fields, bos_token_id=None, eos_token_id=None, pad_token_id=None)
    with torch.device(workloads.GPU):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.copy_(
            (parameter + torch.randn_like(parameter) / 10 if parameter.dim() == 1 else parameter).bfloat16()
        )
    return model.eval()


def twin(model: Any, dtype: torch.dtype | None = None) -> Any:
    """A copy whose parameters share the model's memory, unless they get another type. Buffers keep theirs."""
    own = {id(x): torch.nn.Parameter(x.detach().to(dtype or x.dtype), x.requires_grad) for x in model.parameters()}
    return copy.deepcopy(model, own)


def swapped(model: Any, **options: Any) -> Any:
    gemmsmith.hf.swap_layers(model, **options)
    return model


def projections(model: Any) -> dict[str, torch.nn.Linear]:
    return {name: x for name, x in model.named_modules() if isinstance(x, torch.nn.Linear) and name != "lm_head"}


def rounded_to_fp8(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The values, and a scale for each run of elements along those axes."""
    scales = x.abs().amax(axes, keepdim=True).float() / torch.finfo(FP8).max
    return (x / scales).to(FP8), scales


def _as_in_fp8(x: Tensor) -> Tensor:
    values, scales = rounded_to_fp8(x.detach(), (-1,))
    return x + ((values.float() * scales).nan_to_num() - x.detach()).to(x.dtype)


def training_as_in_fp8(model: Any) -> Any:
    """Each projection rounds its input, its weight and its result's gradient."""

    def forward(layer: torch.nn.Linear, x: Tensor) -> Tensor:
        y = torch.nn.functional.linear(_as_in_fp8(x), _as_in_fp8(layer.weight), layer.bias)
        y.register_hook(_as_in_fp8)  # type: ignore[no-untyped-call]
        return y

    for layer in projections(model).values():
        layer.forward = partial(forward, layer)  # type: ignore[method-assign]
    return model


def _fp8(weight: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    values, scales = rounded_to_fp8(weight.unflatten(1, (-1, GROUP)).unflatten(0, (-1, GROUP)), (1, 3))
    return {"weight": values.view_as(weight), "weight_scale_inv": scales[:, 0, :, 0]}, values.float() * scales


def _int4(weight: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    groups = weight.unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / 7).bfloat16()
    levels = (groups / scales).round()
    codes = (levels + 8).to(torch.uint8).view_as(weight)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    tensors = {"weight_packed": packed, "weight_scale": scales[..., 0], "weight_shape": torch.tensor(weight.shape)}
    return tensors, levels * scales


_INT4_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}
# A checkpoint's quantization_config, and what gives a weight's tensors and their real values.
CHECKPOINTS: dict[str, tuple[dict[str, Any], Callable[[Tensor], tuple[dict[str, Tensor], Tensor]]]] = {
    "fp8": ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [GROUP, GROUP]}, _fp8),
    "int4": (
        {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
        | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4_WEIGHTS}}, "ignore": ["lm_head"]},
        _int4,
    ),
}


@torch.no_grad()
def quantize_and_load(model: Any, format: str) -> Any:
    """Rounds the float32 model's projections in place, and gives what `load_model` makes of their checkpoint."""
    fields, convert = CHECKPOINTS[format]
    tensors = {name: x.bfloat16() for name, x in model.named_parameters()}
    for name, layer in projections(model).items():
        stored, real = convert(layer.weight)
        layer.weight.copy_(real.view_as(layer.weight))
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{key}": x.contiguous() for key, x in stored.items()}
    config = copy.deepcopy(model.config)
    config.quantization_config = fields
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        save_file(tensors, Path(folder, "model.safetensors"))
        return gemmsmith.hf.load_model(folder, device_map=workloads.GPU, dtype=torch.bfloat16, use_kernels=False)


class FullCache:
    """Random keys and values of a context that is one token short, so that every step writes the last place."""

    def __init__(self, config: Any, batch: int, context: int) -> None:
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        lengths = [context if kind == "full_attention" else config.sliding_window for kind in kinds]
        shapes = [(batch, config.num_key_value_heads, length, config.head_dim) for length in lengths]
        self.keys, self.values = ([normal(*shape) for shape in shapes] for _ in range(2))
        self.places = [torch.tensor([length - 1], device=workloads.GPU) for length in lengths]

    def in_float32(self) -> "FullCache":
        wide = copy.copy(self)
        wide.keys, wide.values = ([x.float() for x in tensors] for tensors in (self.keys, self.values))
        return wide

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """As transformers' static cache does it."""
        place = self.places[layer]
        return self.keys[layer].index_copy_(2, place, keys), self.values[layer].index_copy_(2, place, values)


def through_layers(model: Any, x: Tensor, cache: FullCache | None, rotation: Any) -> Tensor:
    """With no mask, attention is causal and takes its fastest kernel. Under torch.compile a model would make one."""
    for layer in model.model.layers:
        x = layer(x, attention_mask=None, position_embeddings=rotation, **{_CACHE: cache})
    return x


decode = torch.no_grad()(through_layers)
