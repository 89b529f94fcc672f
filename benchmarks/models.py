"""Measures four decoder layers of real models under gemmsmith.hf, and under transformers' built-in experts."""

import argparse
import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import timing
import torch
import transformers
from model_data import FullCache, decode
from safetensors.torch import save_file
from torch import Tensor
from workloads import normal

import gemmsmith as gs
import gemmsmith.hf

LAYERS, SEQUENCES, CONTEXT = 4, 8, 1024
OURS = "gemmsmith"
# With no embedding or head to run, the vocabulary only takes memory.
SHORTENED = {"num_hidden_layers": LAYERS, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
# Against float32, our experts may be this many times as far off as the built-in ones are.
TOLERANCE = 1.5


def qwen3() -> tuple[Any, Any]:
    """Ours and theirs, which here are one model."""
    config = transformers.Qwen3MoeConfig(**SHORTENED, head_dim=128, norm_topk_prob=True)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model, model


def gpt_oss() -> tuple[Any, Any]:
    """Both from one MXFP4 checkpoint. Without kernels from the hub, transformers expands it to bfloat16."""
    config = transformers.GptOssConfig(**SHORTENED, num_local_experts=32)
    with torch.device("cuda"):
        tensors = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).state_dict()
    for key in [key for key in tensors if key.endswith("_proj")]:
        weight = gs.quantize(tensors.pop(key).mT, "mxfp4")
        tensors[key + "_blocks"], tensors[key + "_scales"] = weight.values.unflatten(-1, (-1, 16)), weight.scales
    config.quantization_config = {"quant_method": "mxfp4"}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, Path(folder, "model.safetensors"))
        options = {"device_map": "cuda", "dtype": torch.bfloat16}
        expand = transformers.Mxfp4Config(dequantize=True)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=expand, **options)
        return gemmsmith.hf.load_model(folder, **options), theirs


MODELS: dict[str, Callable[[], tuple[Any, Any]]] = {"qwen3": qwen3, "gpt-oss": gpt_oss}


@torch.no_grad()
def prefill(model: Any, x: Tensor) -> Tensor:
    return model.model(inputs_embeds=x, use_cache=False).last_hidden_state


def train(model: Any, x: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    y = model.model(inputs_embeds=x, use_cache=False).last_hidden_state
    return torch.autograd.grad(y, [x, *model.model.layers.parameters()], dy)


def under(name: str, model: Any, step: Callable[..., Any], *arguments: Any) -> Any:
    model.config._experts_implementation = name
    return step(model, *arguments)


@torch.no_grad()
def check(ours: Any, theirs: Any) -> None:
    """On given routing, since a rounding that changes a token's experts would hide all else."""
    experts, reference = (model.model.layers[0].mlp.experts for model in (ours, theirs))
    for tokens in (1, 32, 2048):
        x = normal(tokens, ours.config.hidden_size)
        ids, weights = gs.route(normal(tokens, experts.num_experts), ours.config.num_experts_per_tok)
        routing = ids.long(), weights
        exact = under("eager", theirs, lambda _, *given: reference.float()(*given), x.float(), *routing)
        peer = under("grouped_mm", theirs, lambda _, *given: reference.bfloat16()(*given), x, *routing)
        found = under(OURS, ours, lambda _, *given: experts(*given), x, *routing)
        if not (found - exact).norm() <= TOLERANCE * (peer - exact).norm():
            raise SystemExit(f"the experts are wrong at {tokens} tokens")


def workloads(title: str, model: Any) -> Iterator[tuple[str, Callable[..., Any], list[tuple[Any, ...]], list[str]]]:
    """With the built-in choices that can run each. `batched_mm` copies an expert for each slot, and `eager` waits."""
    hidden = model.config.hidden_size
    x = normal(SEQUENCES, CONTEXT, hidden)
    yield "prefill", prefill, [(x,)], ["grouped_mm", "eager"]
    for batch in (1, 32):
        rotation = model.model.rotary_emb(x, torch.full((batch, 1), CONTEXT - 1, device="cuda"))
        cache = FullCache(model.config, batch, CONTEXT)
        sets = [(normal(batch, 1, hidden), cache, rotation) for _ in range(2)]
        yield f"decode, batch {batch}", decode, sets, ["grouped_mm", "batched_mm"]
    if title == "qwen3":
        yield "training step", train, [(x.requires_grad_(), normal(*x.shape))], ["grouped_mm"]


def measure(title: str) -> dict[str, Any]:
    ours, theirs = MODELS[title]()
    check(ours, theirs)
    rows = {}
    for name, step, sets, peers in workloads(title, theirs):
        models = {OURS: ours} | dict.fromkeys(peers, theirs)
        contenders = {choice: functools.partial(under, choice, model, step) for choice, model in models.items()}
        if step is decode:
            times = timing.time_on_gpu(contenders, sets, rounds=7)
        else:
            times = timing.time_eagerly(contenders, sets[0], rounds=5)
        rows[name] = {}
        for choice, model in models.items():
            weights = sum(tensor.nbytes for tensor in model.model.layers.state_dict().values())
            peak = weights + timing.peak_bytes(contenders[choice], sets[0])
            rows[name][choice] = {"microseconds": times[choice], "peak_bytes": peak}
        figures = (
            f"{choice} {x['microseconds']:.0f} us, {x['peak_bytes'] / 1e9:.3f} GB" for choice, x in rows[name].items()
        )
        print(
            f"{title}, {name}: {min(times[peer] for peer in peers) / times[OURS]:.3f};", "; ".join(figures), flush=True
        )
        torch.cuda.empty_cache()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the results as JSON")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    torch.manual_seed(0)
    setting = {
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    results = {title: measure(title) for title in args.models}
    if args.output:
        args.output.write_text(json.dumps({"setting": setting, "results": results}, indent=2) + "\n")


if __name__ == "__main__":
    main()
