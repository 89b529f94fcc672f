"""`load_model`: its options, and the calls of `from_pretrained` that they lead to."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import transformers
from transformers import modeling_utils
from transformers.utils import cached_file, find_adapter_config_file, is_peft_available

from gemmsmith._dispatch import Precision
from gemmsmith.hf._accounts import refuse_left_over, refuse_missing, refuse_shape
from gemmsmith.hf._checkpoint import listed
from gemmsmith.hf._experts import NAME
from gemmsmith.hf._layers import swap_layers
from gemmsmith.hf._quantizer import Checked, Request
from gemmsmith.hf._readers import modelopt, reader_for
from gemmsmith.torch._ops.modes import check_options

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_SHARDING = ("distributed_config", "tp_plan", "tp_size", "device_mesh")


def _base_of(path: str, hub: dict[str, Any], adapter_options: dict[str, Any]) -> tuple[str, bool]:
    """Where the model's config and weights are, and whether `path` has an adapter for them."""
    own = {name: adapter_options[name] for name in _HUB_OPTIONS if name in adapter_options}
    file = find_adapter_config_file(path, **hub | own)
    if file is None:
        if own.keys() & {"subfolder", "revision"}:
            raise ValueError(
                f"load_model: transformers finds no adapter in '{path}' where 'adapter_kwargs' says. "
                "Correct that, or load the model first and then call load_adapter."
            )
        return path, False
    if not is_peft_available():
        raise ValueError(f"load_model: '{path}' holds an adapter, which only peft can load. Install peft.")
    if Path(path, "config.json").exists():
        return path, True
    base = json.loads(Path(file).read_bytes()).get("base_model_name_or_path")
    if not base or find_adapter_config_file(base, **hub):
        raise ValueError(
            f"load_model: the adapter's base_model_name_or_path is {base!r}, but must name a model with no adapter of "
            "its own. Load its model first, and then call load_adapter."
        )
    return base, True


def _check_adapter(path: str, report: dict[str, Any]) -> None:
    """With an adapter, transformers' report is of that alone."""
    faults = {
        "nothing for": report["missing_keys"],
        "another shape for": [name for name, *_ in report["mismatched_keys"]],
        "no place for": report["unexpected_keys"],
    }
    for fault, names in faults.items():
        if names:
            raise ValueError(
                f"load_model: in the adapter of '{path}', transformers finds {fault} {listed(sorted(names))}. "
                "If it is this model's, load the model alone and then call peft's PeftModel.from_pretrained."
            )


def _owner(config: Any) -> Any:
    """The config, or the part of it, that has the quantization_config."""
    text = config.get_text_config(decoder=True)
    has_own = getattr(config, "quantization_config", None) or not getattr(text, "quantization_config", None)
    return config if has_own else text


def _fields_beside(base: str, hub: dict[str, Any]) -> dict[str, Any] | None:
    """Older releases of ModelOpt leave config.json alone, and write a file of their own."""
    own = {name: hub[name] for name in _HUB_OPTIONS if name in hub}
    optional = {f"_raise_exceptions_for_{x}": False for x in ("missing_entries", "connection_errors", "gated_repo")}
    file = cached_file(base, modelopt.CONFIG_FILE, **own, **optional)
    return {"quant_method": "modelopt", **json.loads(Path(file).read_bytes())} if file else None


def _from_pretrained(path: str, config: Any, request: Request | None, options: dict[str, Any]) -> Any:
    config = copy.deepcopy(config)
    if request is not None:
        _owner(config).quantization_config = request.to_dict()
    # A weight of another shape is then reported to us, and not raised without its name.
    own = {"experts_implementation": NAME, "output_loading_info": True, "ignore_mismatched_sizes": True}
    return transformers.AutoModelForCausalLM.from_pretrained(path, config=config, **options | own)


def _has_plain_files(base: str, options: dict[str, Any]) -> bool:
    """Not a GGUF file or the shards of torch.distributed, which transformers reads with no quantizer but its own."""
    find_shards = getattr(modeling_utils, "get_distributed_checkpoint_dir", None)
    return not options.get("gguf_file") and not (
        find_shards and find_shards(base, options.get("subfolder", ""), None, None)
    )


def _needs_quantizer(path: str, config: Any, request: Request, options: dict[str, Any]) -> bool:
    """Checks a checkpoint that is not quantized. Only a quantizer gets to see the files beside the empty model."""
    request = copy.copy(request)
    request.only_checks = True
    try:
        _from_pretrained(path, config, request, {k: x for k, x in options.items() if k not in _SHARDING})
    except Checked as checked:
        return checked.needs_quantizer
    raise AssertionError("transformers did not call the quantizer")


def load_model(
    path: str | os.PathLike[str],
    *,
    quantize_activations: bool = True,
    precision: Precision | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
    **options: Any,
) -> Any:
    """Loads a causal language model whose experts and quantized layers run on gemmsmith, and calls `swap_layers` on it.

    The weights of AWQ, GPTQ, compressed-tensors, ModelOpt, bitsandbytes NF4, FP8 and gpt-oss MXFP4 checkpoints stay
    compressed and frozen. Any other quantization is refused, and so is any checkpoint with a tensor too few or too
    many for its model.

    Args:
        path: A folder, or a name on the Hugging Face hub. It may hold an adapter of peft's.
        quantize_activations: Whether 8-bit layers quantize their inputs, where the checkpoint asks for that.
            Otherwise their results are those of the dequantized model.
        precision: With `batch_invariant` and `max_sms`, as for `swap_layers`.
        options: For `AutoModelForCausalLM.from_pretrained`, such as `device_map` and `dtype`.
    """
    if not isinstance(quantize_activations, bool):
        raise TypeError(f"load_model: 'quantize_activations' is {quantize_activations!r}, but must be True or False.")
    check_options("load_model", precision, batch_invariant, max_sms)
    for name in ("config", "quantization_config", "experts_implementation", "output_loading_info"):
        if name in options:
            raise TypeError(f"load_model: '{name}' is its own choice. Leave it out, or use from_pretrained.")
    path, layers = os.fspath(path), options.get("num_hidden_layers")
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    if hub.get("subfolder") and Path(path, hub["subfolder"], "adapter_config.json").exists():
        path = os.path.join(path, hub.pop("subfolder"))  # transformers 5.17 looks for no adapter in a local subfolder.
    base, has_adapter = _base_of(path, hub, options.get("adapter_kwargs") or {})
    hub |= {name: options.pop(name) for name in ("trust_remote_code",) if name in options}
    dtype = {name: options.pop(name) for name in ("dtype", "torch_dtype") if name in options}
    config, options = transformers.AutoConfig.from_pretrained(base, return_unused_kwargs=True, **hub, **options)
    options |= hub | dtype

    fields = getattr(_owner(config), "quantization_config", None) or _fields_beside(base, hub)
    if fields:
        reader_for(fields)  # It refuses before any weight is downloaded.
        quantize_activations = quantize_activations and not fields.get("dequantize")
    reading = {name: options[name] for name in ("key_mapping", "weights_only") if name in options}
    request = Request(fields, quantize_activations, config.model_type, layers=layers, **reading)
    is_ours = fields is not None
    if not is_ours and _has_plain_files(base, options):
        is_ours = _needs_quantizer(path, config, request, options)
        options.pop("force_download", None)
    for name in options.keys() & _SHARDING if is_ours else ():
        raise ValueError(f"load_model: '{name}' would shard this model's weights, which it cannot. Use 'device_map'.")
    model, report = _from_pretrained(path, config, request if is_ours else None, options)

    if has_adapter:
        _check_adapter(path, report)
    else:  # A second opinion, and the only one on files that no quantizer saw.
        for mismatch in sorted(report["mismatched_keys"]):
            refuse_shape(*mismatch)
        refuse_missing(report["missing_keys"])
        refuse_left_over([] if _has_plain_files(base, options) else sorted(report["unexpected_keys"]))
    swap_layers(model, precision=precision, batch_invariant=batch_invariant, max_sms=max_sms)
    return model
