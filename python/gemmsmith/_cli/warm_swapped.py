"""The problems of a model under `gemmsmith.hf`, from its own runs on the meta device. This needs transformers."""

import functools
import inspect
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from gemmsmith import hf
from gemmsmith._cli import problem_list
from gemmsmith._cli.sweeps import Calls, Sweeps, lines_of
from gemmsmith.torch._ops.rehearsal import calls_of

_ATTENTION = "gemmsmith_rehearsal"
_LOAD = "import sys, gemmsmith.hf; gemmsmith.hf.load_model(sys.argv[1], dtype=sys.argv[2], use_kernels=False)"
# The orders in memory of the axes (batch, head, position, feature).
_BY_POSITION, _BY_HEAD, _TURNED = (0, 2, 1, 3), (0, 1, 2, 3), (0, 1, 3, 2)
_FUSED = _BY_POSITION, _BY_POSITION, _BY_POSITION
_GRADIENT_ORDERS = _FUSED, (_BY_POSITION, _BY_HEAD, _BY_HEAD), (_BY_HEAD,) * 3, (_BY_HEAD, _TURNED, _BY_HEAD)
"""Of Q, K and V: from a fused attention, from that behind a cache or repeated heads, and from the unfused ones."""
_SEVERAL = 3


class Use(NamedTuple):
    """How the model will be run."""

    dtype: str | None
    adapter: Path | None
    trains: bool
    max_tokens: int


class _Run(NamedTuple):
    """One way to call it. The size that varies is 0 here."""

    batch: int
    length: int
    has_positions: bool = False
    """Whether each sequence has its own, as in `generate`."""
    orders: Any = None
    """Of attention's gradients, if it trains."""
    sums_loss: bool = False


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, orders: Any, q: Any, k: Any, v: Any) -> Any:
        ctx.layouts = [(x.shape, order, x.dtype) for x, order in zip((q, k, v), orders, strict=True)]
        return v.new_empty(len(q), q.shape[2], q.shape[1], v.shape[3])

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        return None, *(torch.empty_permuted(*own, dtype=dtype, device=dy.device) for *own, dtype in ctx.layouts)


def _call(model: Any, run: _Run, size: int) -> None:
    def attend(module: Any, q: Any, k: Any, v: Any, *_: Any, **__: Any) -> Any:
        return _Attend.apply(run.orders or _FUSED, q, k, v), None  # type: ignore[no-untyped-call]

    transformers.AttentionInterface.register(_ATTENTION, attend)
    model.train(run.orders is not None)
    tokens = torch.empty(run.batch or size, run.length or size, dtype=torch.int64, device="meta")
    options: dict[str, Any] = {"position_ids": torch.empty_like(tokens)} if run.has_positions else {}
    if run.orders is None:
        if run.has_positions and "logits_to_keep" in inspect.signature(model.forward).parameters:
            options["logits_to_keep"] = 1
        with torch.no_grad():
            model(tokens, **options)
        return
    if run.sums_loss:  # As `Trainer` asks.
        options["num_items_in_batch"] = tokens.new_empty(())
    output = model(tokens, labels=tokens, use_cache=False, **options)
    output.logits.clone()
    # Under gradient checkpointing, as with a graph that is retained, a backward pass may not overwrite what was kept.
    for retains in (True, False):
        output.loss.backward(retain_graph=retains)
        model.zero_grad()


def _runs(use: Use) -> Iterable[tuple[_Run, Sequence[int]]]:
    """One sequence has every length. A batch has the same products, so some sizes are enough for what else it has."""
    every = range(1, use.max_tokens + 1)

    def some(run: _Run) -> tuple[_Run, Sequence[int]]:
        sizes = every[: use.max_tokens // (run.batch or run.length)]
        return run, [n for n in sizes if n % (1 << max(0, n.bit_length() - 6)) < 2 or n == sizes[-1]]

    yield _Run(1, 0), every
    shapes = (1, 0), (_SEVERAL, 0), (0, _SEVERAL)
    yield from (some(_Run(*shape, own)) for shape in (*shapes, (0, 1)) for own in (False, True))
    if use.trains:
        yield from ((_Run(1, 0, False, _FUSED, sums_loss), every) for sums_loss in (False, True))
        yield from (some(_Run(*shape, False, orders)) for shape in shapes for orders in _GRADIENT_ORDERS)
        yield from (some(_Run(*shape, True, _FUSED, sums_loss=True)) for shape in shapes[1:])


def _shorten(model: Any) -> None:
    """Keeps the layers up to the last that is unlike all before it, and a second, whose input needs a gradient."""
    for layers in [x for x in model.modules() if type(x) is torch.nn.ModuleList]:
        if len(layers) == model.config.get_text_config().num_hidden_layers and hasattr(
            layers[0], "gradient_checkpointing"
        ):
            kinds = [(str(x), [(y.dtype, y.shape) for y in x.state_dict().values()]) for x in layers]
            del layers[max((kinds.index(kind, 1) for kind in kinds[1:]), default=0) + 1 :]


def _loaded(folder: Path, dtype: str | None) -> tuple[Any, list[str]]:
    """A quantized model with its weights' layouts and no values, and the problems of loading it."""
    model = hf.load_model(folder, dtype=dtype or "auto", use_kernels=False)
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, x in [item for item in tensors.items() if item[1] is not None]:
                empty = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
                tensors[name] = torch.nn.Parameter(empty, x.requires_grad) if tensors is module._parameters else empty
    with tempfile.TemporaryDirectory() as place:  # Only a new process can start to record.
        record = Path(place, "list")
        settings = os.environ | {"GEMMSMITH_RECORD": str(record), "PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run(
            [sys.executable, "-c", _LOAD, folder, dtype or "auto"], env=settings, capture_output=True, check=True
        )
        lines = list(problem_list.read(record)) if record.exists() else []
    # The CPU reads tensors where they lie in their file, and a GPU gets copies.
    return model, lines + [line.replace(":unaligned", "") for line in lines]


def _model(path: Path, dtype: str | None) -> tuple[Any, list[str]]:
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    if "linear_attention" in (getattr(config.get_text_config(), "layer_types", None) or ()):
        raise ValueError("it has recurrent layers, which run token by token")
    if getattr(config, "quantization_config", None) or (path.parent / "hf_quant_config.json").exists():
        model, lines = _loaded(path.parent, dtype)
    else:
        if not (dtype or config.dtype):
            raise ValueError("it does not give the model's type. Add --dtype")
        with torch.device("meta"):
            options = {
                "dtype": dtype or config.dtype,
                "experts_implementation": "gemmsmith",
                "trust_remote_code": False,
            }
            model, lines = transformers.AutoModelForCausalLM.from_config(config, **options), []
    _shorten(model)
    for module in model.modules():
        if isinstance(getattr(module, "config", None), transformers.PreTrainedConfig):
            module.config._attn_implementation = _ATTENTION
            module.config.pad_token_id = None  # Or the model may look for it among the tokens.
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):  # These read the positions' values.
            module.rope_type = "default"
    return model, lines


def _adapted(model: Any, adapter: Path) -> Any:
    import peft

    settings = peft.PeftConfig.from_pretrained(str(adapter))
    settings.inference_mode, settings.init_lora_weights = False, False  # type: ignore[attr-defined,unused-ignore]
    settings.base_model_name_or_path = None
    return peft.get_peft_model(model, settings)


def problems_of(path: Path, use: Use) -> list[Iterable[str]]:
    """In parts, and none if the model makes no call. `path` is its config.json."""
    model, lines = _model(path, use.dtype)
    dtype, sweeps, runs = model.dtype, Sweeps(), list(_runs(use))
    model = _adapted(model, use.adapter) if use.adapter else model

    def calls_at(run: _Run, size: int) -> Calls:
        return calls_of(functools.partial(_call, model, run, size))

    def sweep(runs: list[tuple[_Run, Sequence[int]]]) -> None:
        for run, sizes in runs:
            sweeps.add(functools.partial(calls_at, run), sizes)

    hf.swap_layers(model)
    if not calls_at(_Run(1, 0), 1):
        return []
    sweep(runs)
    if use.adapter and dtype is not torch.float32:  # peft widens an adapter to float32, unless it is told not to.
        for parameter in (x for x in model.parameters() if x.requires_grad):
            parameter.data = parameter.data.to(dtype)
        sweep(runs)
    hf.restore(model)
    hf.swap_mlps(model)
    sweep([(run, sizes) for run, sizes in runs if run.batch == 1 or run.orders in (None, _FUSED)])
    return [lines, *map(lines_of, sweeps.parts())]
