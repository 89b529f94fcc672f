"""`load_model`. transformers loads all that is not quantized, and a quantizer of ours puts the rest in its place."""

import collections
import functools
import os
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import gemmsmith as gs
from gemmsmith.hf._checkpoint import Checkpoint, Place, Places, Stored
from gemmsmith.hf._compressed import CompressedLinear, CompressedStack
from gemmsmith.hf._experts import NAME, experts_forward
from gemmsmith.hf._mlps import swap_mlps
from gemmsmith.hf._modules import set_forward
from gemmsmith.hf._schemes import Scheme, read_schemes, refuse, scheme_for

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


@register_quantization_config(NAME)
class _Config(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, checkpoint: dict[str, Any], quantize_activations: bool, **_: Any) -> None:
        self.quant_method: Any = NAME
        self.checkpoint, self.quantize_activations = checkpoint, quantize_activations


def _check_shape(stored: Stored, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if shape != wanted:
        raise ValueError(f"load_model: '{stored.values}' holds a weight of {shape}, but the config asks for {wanted}.")


def _fill_linear(layer: CompressedLinear, files: Checkpoint, stored: Stored, scheme: Scheme) -> None:
    device, weight = layer.values.device, files.read(stored, scheme)
    _check_shape(stored, weight.shape, (layer.out_features, layer.in_features))
    layer.fill(weight.to(device))
    if scheme.inputs and scheme.inputs.is_static:
        scale = files.number(stored, "input_scale", "activation_scale")
        layer.register_buffer("input_scale", scale.to(device, torch.float32))
        if not scheme.inputs.is_symmetric:
            layer.register_buffer("input_zero_point", files.number(stored, "input_zero_point").to(device, torch.int32))


def _fill_stack(
    part: Any, files: Checkpoint, pieces: list[Stored], scheme: Scheme, shape: tuple[int, ...], turn: bool
) -> None:
    """`pieces` is the whole stack, or has one for each expert."""
    device, weights = part.values.device, [files.read(stored, scheme) for stored in pieces]
    part.values = part.values.new_empty(0)
    if weights[0].ndim == 3:
        weight = weights[0].mT if turn else weights[0]
        _check_shape(pieces[0], weight.shape, shape)
        part.block = weight.block
        part.fill(weight.to(device))
        return
    for stored, weight in zip(pieces, weights, strict=True):
        _check_shape(stored, weight.shape, shape[1:])
    values = torch.stack([weight.values.view(torch.uint8).to(device) for weight in weights])
    scales = torch.stack([weight.scales for weight in weights]).to(device)
    part.fill(gs.Quantized(values, scales, block=scheme.block, format=scheme.format))


@register_quantizer(NAME)
class _Quantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True
    is_trainable = is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        transformers.logging.get_logger("transformers.gemmsmith").warning(
            "gemmsmith cannot save compressed weights. Keep their checkpoint, and save trained parameters apart."
        )
        return False

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        config: Any = self.quantization_config
        schemes = read_schemes(config.checkpoint, config.quantize_activations)
        files, places = Checkpoint(checkpoint_files), Places(model)
        by_parameter: dict[str, dict[Place, Stored]] = collections.defaultdict(dict)
        for stored in files.weights():
            if place := places.of(stored.name):
                by_parameter[place.parameter][place] = stored
        if not by_parameter:
            refuse("the config says that the checkpoint is quantized, but it has no quantized weight of this model")

        self._fills: list[Callable[[], None]] = []
        ignored = set(model._keys_to_ignore_on_load_unexpected or ())
        for parameter, pieces in by_parameter.items():
            path, name = parameter.rsplit(".", 1)
            module = model.get_submodule(path)
            own = {scheme_for(stored.layer, schemes)._replace(targets=()) for stored in pieces.values()}
            scheme = own.pop()
            if own:
                refuse(f"the experts of '{parameter}' have different schemes")
            if name == "weight" and type(module).forward is torch.nn.Linear.forward:
                layer = CompressedLinear(module, scheme)
                model.set_submodule(path, layer)
                self._fills.append(functools.partial(_fill_linear, layer, files, next(iter(pieces.values())), scheme))
            elif name in _PROJECTIONS and hasattr(module, "is_transposed"):
                self._replace_projection(module, name, files, pieces, scheme)
            else:
                refuse(f"'{parameter}' is quantized, but belongs to a {type(module).__name__}")
            stem = re.escape(path.removeprefix(f"{model.base_model_prefix}."))
            ignored.add(re.sub(r"\d+", r"\\d+", stem) + r"\.(?!\w*bias$)")
        model._keys_to_ignore_on_load_unexpected = ignored
        self._types = {name: parameter.dtype for name, parameter in model.named_parameters()}

    def _replace_projection(
        self, module: Any, name: str, files: Checkpoint, pieces: dict[Place, Stored], scheme: Scheme
    ) -> None:
        first, weight = next(iter(pieces)), module._parameters.pop(name)
        experts, rows, columns = weight.mT.shape if module.is_transposed else weight.shape
        stack = CompressedStack(scheme, first.parts, weight.numel())
        module.add_module(name, stack)
        module._is_hf_initialized = True
        # No other implementation could read these weights.
        set_forward(module, experts_forward)
        for index, part in enumerate(stack):
            wanted = [
                first._replace(part=index, expert=e) for e in ([None] if first.expert is None else range(experts))
            ]
            if missing := [place.expert for place in wanted if place not in pieces]:
                raise ValueError(
                    f"load_model: the checkpoint lacks a quantized weight of expert {missing[0]} for "
                    f"'{first.parameter}'. Check that all its shards are there."
                )
            shape, turn = (experts, rows // first.parts, columns), module.is_transposed and scheme.format != "mxfp4"
            own = [pieces[place] for place in wanted]
            self._fills.append(functools.partial(_fill_stack, part, files, own, scheme, shape, turn))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        while self._fills:
            self._fills.pop()()
        # transformers 5.17 takes a parameter that it has renamed for a quantized one, and leaves it the file's type.
        in_float32 = *(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())
        for name, parameter in model.named_parameters():
            if not any(re.search(pattern, name) for pattern in in_float32):
                parameter.data = parameter.data.to(self._types.get(name, parameter.dtype))
        for module in model.modules():
            stacks = [x for x in module.children() if isinstance(x, CompressedStack)]
            # An expert layer multiplies in 8 bits throughout, or not at all.
            if stacks and (len(stacks) < 2 or stacks[0].activation_format != stacks[1].activation_format):
                for stack in stacks:
                    stack.activation_format = None
        return model


def load_model(path: str | os.PathLike[str], *, quantize_activations: bool = True, **options: Any) -> Any:
    """Loads a causal language model whose experts, MLPs and quantized layers run on gemmsmith.

    The weights of gpt-oss MXFP4, FP8 and compressed-tensors W8A8 checkpoints stay compressed and frozen. Any other
    quantization is refused, and a checkpoint with none loads as usual.

    Args:
        path: A folder, or a name on the Hugging Face hub.
        quantize_activations: Whether 8-bit layers quantize their inputs, where the checkpoint asks for that.
            Otherwise their results are those of the dequantized model.
        options: For `AutoModelForCausalLM.from_pretrained`, such as `device_map` and `dtype`.
    """
    if not isinstance(quantize_activations, bool):
        raise TypeError(f"load_model: 'quantize_activations' is {quantize_activations!r}, but must be True or False.")
    for name in ("config", "quantization_config", "experts_implementation"):
        if name in options:
            raise TypeError(f"load_model: '{name}' is its own choice. Leave it out, or use from_pretrained.")
    hub = {name: options.pop(name) for name in (*_HUB_OPTIONS, "trust_remote_code") if name in options}
    dtype = {name: options.pop(name) for name in ("dtype", "torch_dtype") if name in options}
    config, options = transformers.AutoConfig.from_pretrained(path, return_unused_kwargs=True, **hub, **options)
    owner = config if getattr(config, "quantization_config", None) else config.get_text_config(decoder=True)
    if fields := getattr(owner, "quantization_config", None):
        read_schemes(fields, quantize_activations)  # It refuses before any weight is downloaded.
        for name in options.keys() & {"distributed_config", "tp_plan", "device_mesh"}:
            raise ValueError(f"load_model: '{name}' would shard compressed weights, which it cannot. Use 'device_map'.")
        owner.quantization_config = _Config(fields, quantize_activations).to_dict()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        path, config=config, experts_implementation=NAME, **hub, **dtype, **options
    )
    swap_mlps(model)
    return model
