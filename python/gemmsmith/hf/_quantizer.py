"""Our part in `from_pretrained`. transformers loads all that is not quantized, and this puts the rest in its place."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import gemmsmith.hf._peft  # noqa: F401  Whatever makes compressed weights needs it.
from gemmsmith.hf._accounts import Accounts, Piece
from gemmsmith.hf._checkpoint import Checkpoint
from gemmsmith.hf._compressed import CompressedLinear, CompressedStack, agree_on_inputs
from gemmsmith.hf._experts import NAME, experts_forward
from gemmsmith.hf._filling import fill_all, fill_linear, fill_stack
from gemmsmith.hf._llama4 import is_stacked, separate_experts, stacked_forward
from gemmsmith.hf._modules import set_forward
from gemmsmith.hf._places import Places
from gemmsmith.hf._readers import reader_for
from gemmsmith.hf._readers.fields import refuse
from gemmsmith.hf._weight import Compressed

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
# The parts of a model of text, images and sound that its class for text alone does not have.
_TOWERS = r"^(model\.)?\w*(vision|visual|audio|multi_modal|vqmodel)\w*\."
_TAKEN = "gemmsmith_has_taken_it"


@register_quantization_config(NAME)
class Request(QuantizationConfigMixin):  # type: ignore[misc]
    """What `load_model` asks of the quantizer. `checkpoint` is the checkpoint's own quantization_config, if any."""

    def __init__(
        self,
        checkpoint: dict[str, Any] | None,
        quantize_activations: bool,
        model_type: str,
        key_mapping: dict[str, str] | None = None,
        layers: int | None = None,
        weights_only: bool = True,
        only_checks: bool = False,
        **_: Any,
    ) -> None:
        self.quant_method: Any = NAME
        self.checkpoint, self.quantize_activations, self.model_type = checkpoint, quantize_activations, model_type
        self.key_mapping, self.layers, self.weights_only = key_mapping, layers, weights_only
        self.only_checks = only_checks
        self.dequantize = checkpoint is None  # transformers then leaves no mark of a quantizer on the model.


class Checked(Exception):
    """Ends a `from_pretrained` that was only to check the checkpoint, before it reads a weight."""

    def __init__(self, needs_quantizer: bool) -> None:
        self.needs_quantizer = needs_quantizer


class _Diversion(WeightRenaming):  # type: ignore[misc]
    """Gives exactly these keys other names, under which transformers does not load them."""

    def __init__(self) -> None:
        super().__init__(_TAKEN, _TAKEN)
        self.names: dict[str, str] = {}

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return self.names.get(source_key, source_key), None


def _expansion(source: str, places: Places, pieces: list[Piece], dtype: torch.dtype) -> Any:
    """A rule by which transformers gets the real values of a parameter, and places, ties or offloads them as usual."""

    class Expand(ConversionOps):  # type: ignore[misc]
        def convert(self, input_dict: dict[str, list[torch.Tensor]], **_: Any) -> dict[str, torch.Tensor]:
            device = next(iter(input_dict.values()))[0].device
            real = places.arranged((piece.place, piece.real(dtype)) for piece in pieces)
            return {name: x.contiguous().to(device) for name, x in real.items()}

    return WeightConverter(f".*{source}", pieces[0].place.parameter, [Expand()])


def _untie(model: Any, parameter: str, accounts: Accounts) -> bool:
    """Whether the weight is its own layer's alone. A tied head is, if the checkpoint has the embedding too."""
    tied = model.all_tied_weights_keys
    if parameter not in tied or parameter in tied.values():
        return parameter not in tied.values()
    is_head = model.get_submodule(parameter.removesuffix(".weight")) is model.get_output_embeddings()
    if not is_head or len(tied) > 1 or tied[parameter] not in accounts.pieces:
        return False
    tied.clear()
    model.config.tie_word_embeddings = model.config.get_text_config(decoder=True).tie_word_embeddings = False
    return True


@register_quantizer(NAME)
class _Quantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True
    is_trainable = is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        transformers.logging.get_logger("transformers.gemmsmith").warning(
            "gemmsmith cannot save compressed weights. Keep their checkpoint, and save trained parameters apart."
        )
        return False

    def _left_out(self, model: Any) -> list[str]:
        """Patterns of the keys that the caller has asked to do without."""
        request = self.quantization_config
        patterns = [_TOWERS] * (model.config.model_type != request.model_type)
        if request.layers is not None:
            patterns.append(rf"(^|\.)(layers|h|blocks)\.(?!({'|'.join(map(str, range(request.layers)))})\.)\d+\.")
        return patterns

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        request = self.quantization_config
        reader = reader_for(request.checkpoint) if request.checkpoint else None
        unread = reader.unread if reader else ()
        with torch.device("cpu"):  # transformers has made "meta" the default.
            files = Checkpoint(checkpoint_files, request.weights_only)
            has_changed = separate_experts(model, files.unclaimed())
            places = Places(model, request.key_mapping)
            accounts = Accounts(model, files, places)
            accounts.claim_scales(reader, request.quantize_activations)
            quantized = {name: pieces for name, pieces in accounts.pieces.items() if any(x.stored for x in pieces)}
            accounts.settle(self._left_out(model))
        if request.only_checks:
            raise Checked(has_changed)
        if reader and not quantized:
            refuse("the config says that the checkpoint is quantized, but it has no quantized weight of this model")

        in_float32 = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(model.config.dtype)]
        self._types = {
            name: torch.float32 if any(re.search(pattern, name) for pattern in in_float32) else x.dtype
            for name, x in model.named_parameters(remove_duplicate=False)
        }
        self._fills: list[Callable[[], None]] = []
        self._diversion = _Diversion()
        self._expansions: list[Any] = []
        for parameter, pieces in quantized.items():
            keys = [key for piece in pieces for key in (piece.stored.keys if piece.stored else (piece.key,))]
            self._diversion.names |= dict.fromkeys(keys, _TAKEN)
            if not self._compress(model, parameter, pieces, accounts):
                source = self._diversion.names[keys[0]] = f"gemmsmith_expands_{len(self._expansions)}_here"
                dtype = self._types.get(parameter, places.state[parameter].dtype)
                self._expansions.append(_expansion(source, places, pieces, dtype))
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *unread, _TAKEN}

    def _compress(self, model: Any, parameter: str, pieces: list[Piece], accounts: Accounts) -> bool:
        """Whether the parameter is one that our products can take as it is stored. If so, it is replaced."""
        (path, _, name), first = parameter.rpartition("."), pieces[0].place
        module, stored = model.get_submodule(path), [x.stored for x in pieces if x.stored]
        scheme, *others = {x.scheme for x in stored}
        if len(stored) < len(pieces) or len({x.scheme._replace(inputs=None) for x in stored}) > 1:
            return False
        if name == "weight" and type(module).forward is torch.nn.Linear.forward:
            if first.rule or not _untie(model, parameter, accounts):
                return False
            layer = CompressedLinear(module, scheme)
            model.set_submodule(path, layer)
            self._fills.append(functools.partial(fill_linear, layer, stored[0]))
            return True
        if name not in _PROJECTIONS or not hasattr(module, "is_transposed"):
            return False
        if first.rule and (module.is_transposed or not first.stacks_experts):
            return False
        scheme = scheme._replace(inputs=None) if others else scheme
        vars(module).setdefault("_gemmsmith_order", tuple(module._parameters))
        stack = CompressedStack(scheme, first.parts, module._parameters.pop(name))
        module.add_module(name, stack)
        module._is_hf_initialized = True
        # No other implementation could read these weights.
        set_forward(module, stacked_forward if is_stacked(module) else experts_forward)
        in_order = sorted(pieces, key=lambda piece: piece.place.number or 0)
        for index, part in enumerate(stack.parts()):
            own = [x.stored for x in in_order if x.stored and x.place.part == index]
            turn = module.is_transposed and not pieces[0].is_turned
            self._fills.append(functools.partial(fill_stack, part, own, turn))
        return True

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        return [self._diversion, *self._expansions, *weight_conversions]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for module in model.modules():
            if isinstance(module, Compressed):
                module.free_room()
        fill_all(self._fills)
        # An adapter may follow by the same rules, and the model must not keep the files open.
        self._diversion.names.clear()
        if hasattr(model, "_weight_conversions"):
            model._weight_conversions = [x for x in model._weight_conversions if x not in self._expansions]
        self._expansions.clear()
        # transformers 5.17 takes a parameter that it has renamed for a quantized one, and leaves it the file's type.
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data.to(self._types.get(name, parameter.dtype))
        for module in model.modules():
            agree_on_inputs(module)
        return model
