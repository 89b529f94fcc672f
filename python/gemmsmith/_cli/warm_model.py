"""The problems of a transformer's layers, from its config.json."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from gemmsmith import _native
from gemmsmith._cli.buffers import placeholder
from gemmsmith._cli.files import read_text
from gemmsmith._epilogue.activations import Activation, activation_field
from gemmsmith._epilogue.functions import TABLE
from gemmsmith._ops.experts import moe_text, route_text
from gemmsmith._ops.matmul import matmul_text

TYPES = ("bfloat16", "float16", "float32")
Layer: TypeAlias = Callable[[int], list[str]]
"""Gives the lines for a number of tokens."""

_OPTIONS = "default", False, None
_MAX_BYTES = 2**20
RECORD = "Record a run of the model with GEMMSMITH_RECORD instead."
# The plain activation and the gated one, by the names that configs use.
_ACTIVATIONS: dict[str, tuple[str, Activation]] = {
    **dict.fromkeys(("silu", "swish"), ("silu", "swiglu")),
    "gelu": ("gelu", lambda gate, up: TABLE["gelu"](gate) * up),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), ("gelu_tanh", "geglu")),
    "relu": ("relu", "reglu"),
}
_GATED = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text", "phi3")
_PLAIN = ("gpt2", "gpt_neox", "bert")
# Where a setting has several keys, these are the ones that a model's own config uses.
_USUAL_KEYS = ("hidden_act",)
_OWN_KEYS = {
    "gpt2": ("activation_function", "n_embd", "n_head", "n_inner"),
    "qwen3_moe": ("hidden_act", "num_experts"),
    **dict.fromkeys(("gemma2", "gemma3_text"), ("hidden_activation",)),
}


class _Config:
    def __init__(self, path: Path) -> None:
        self.path = path / "config.json" if path.is_dir() else path
        text = read_text(self.path, _MAX_BYTES, "Check that it is the model's config.json.")
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.path} is not JSON: {error}.") from None
        if not isinstance(values, dict):
            raise ValueError(f"{self.path} holds no JSON object, so it is no model's config.")
        inner = values.get("text_config")
        self.values: dict[str, Any] = values | inner if isinstance(inner, dict) else values

    def _key(self, keys: tuple[str, ...]) -> str:
        """The first that has a value, or else the one that this kind of model should have had."""
        own = _OWN_KEYS.get(str(self.values.get("model_type")), _USUAL_KEYS)
        present = [key for key in keys if self.values.get(key) is not None]
        return (present or [key for key in keys if key in own] or keys)[0]

    def size(self, *keys: str, default: int | None = None) -> int:
        key = self._key(keys)
        value = self.values.get(key)
        if value is None and default is not None:
            return default
        if type(value) is not int or not 1 <= value < 2**24:
            raise ValueError(f"{self.path}: '{key}' is {_shown(value)}, but must be an integer from 1 to 2^24 - 1.")
        return value

    def choice(self, keys: tuple[str, ...], names: tuple[str, ...], remedy: str) -> str:
        key = self._key(keys)
        value = self.values.get(key)
        if value not in names:
            raise ValueError(
                f"{self.path}: '{key}' is {_shown(value)}, but must be one of {', '.join(names)}. {remedy}"
            )
        return str(value)


def _shown(value: object) -> str:
    return "missing" if value is None else json.dumps(value)[:60]


def _layer(write: Callable[..., str], constants: tuple[Any, ...], arguments: Callable[[int], tuple[Any, ...]]) -> Layer:
    recipe = _native.recipe_of(write, constants)
    return lambda m: _native.describe(recipe, "", arguments(m)).problems


def _tensor(dtype: str, *shape: int, layout: str = "row") -> _native.Buffer:
    return placeholder(shape, dtype, 0, layout)


def _linear(
    dtype: str,
    k: int,
    n: int,
    bias: bool,
    activation: Activation | None = None,
    *,
    gated: bool = False,
    is_conv: bool = False,
) -> Layer:
    """GPT-2's Conv1D holds its weight as (K, N), and a linear layer as (N, K)."""
    columns = 2 * n if gated else n
    fixed = _tensor(dtype, k, columns, layout="row" if is_conv else "column"), _tensor(dtype, columns) if bias else None
    constants = activation_field("matmul", activation), "halves", False, False, None, None, *_OPTIONS
    return _layer(matmul_text, constants, lambda m: (_tensor(dtype, m, k), *fixed, None, None, None))


def _expert_layers(config: _Config, dtype: str, hidden: int, activation: Activation) -> dict[str, Layer]:
    experts, top_k = config.size("num_local_experts", "num_experts"), config.size("num_experts_per_tok")
    inner = config.size("moe_intermediate_size", "intermediate_size")
    weights = [_tensor(dtype, experts, *shape, layout="column") for shape in ((hidden, 2 * inner), (inner, hidden))]

    def route(of: str) -> Layer:
        return _layer(route_text, (top_k, "after", False), lambda m: (_tensor(of, m, experts),))

    def arguments(m: int) -> tuple[Any, ...]:
        return _tensor(dtype, m, hidden), _tensor("int32", m, top_k), _tensor("float32", m, top_k), *weights, None, None

    return {
        "the router": _linear(dtype, hidden, experts, False),
        "routing": route(dtype),
        "routing in float32": route("float32"),
        "the experts": _layer(
            moe_text, (activation_field("moe", activation), "halves", None, None, None, *_OPTIONS), arguments
        ),
    }


def is_described(path: Path) -> bool:
    """Whether it is a kind of model that `layers_of` knows."""
    values = _Config(path).values
    return values.get("model_type") in (*_GATED, *_PLAIN) and not values.get("quantization_config")


def layers_of(path: Path, dtype: str | None) -> dict[str, Layer]:
    config = _Config(path)
    kind = config.choice(("model_type",), (*_GATED, *_PLAIN), RECORD)
    if config.values.get("quantization_config"):
        raise ValueError(f"{config.path} has a 'quantization_config', whose layouts it does not give. {RECORD}")
    dtype = dtype or config.choice(("dtype", "torch_dtype"), TYPES, "Add --dtype.")
    names = ("hidden_activation", "hidden_act", "activation_function")
    plain, gated = _ACTIVATIONS[config.choice(names, tuple(_ACTIVATIONS), RECORD)]
    hidden, heads = config.size("hidden_size", "n_embd"), config.size("num_attention_heads", "n_head")
    head = config.size("head_dim", default=hidden // heads)
    queries, keys = heads * head, config.size("num_key_value_heads", default=heads) * head
    inner = config.size("intermediate_size", "n_inner", default=4 * hidden if kind == "gpt2" else None)
    out_bias = bool(config.values.get("attention_bias", kind in _PLAIN))
    in_bias, mlp_bias = out_bias or kind == "qwen2", bool(config.values.get("mlp_bias", kind in _PLAIN))
    is_conv = kind == "gpt2"

    layers = {
        "q, k and v": _linear(dtype, hidden, queries + 2 * keys, in_bias, is_conv=is_conv),
        "attention's output": _linear(dtype, queries, hidden, out_bias, is_conv=is_conv),
        "the vocabulary": _linear(dtype, hidden, config.size("vocab_size"), kind == "bert"),
    }
    if not is_conv:
        layers |= {"q": _linear(dtype, hidden, queries, in_bias), "k or v": _linear(dtype, hidden, keys, in_bias)}
    if kind in ("mixtral", "qwen3_moe"):
        layers |= _expert_layers(config, dtype, hidden, gated)
        if not config.values.get("mlp_only_layers") and config.size("decoder_sparse_step", default=1) == 1:
            return layers
    activation = gated if kind in _GATED else plain
    return layers | {
        "up": _linear(dtype, hidden, inner, mlp_bias, is_conv=is_conv),
        "up with its activation": _linear(
            dtype, hidden, inner, mlp_bias, activation, gated=kind in _GATED, is_conv=is_conv
        ),
        "down": _linear(dtype, inner, hidden, mlp_bias, is_conv=is_conv),
    }
