"""Whole models under `swap_layers`, beside transformers in bfloat16: decoding, generation and training."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import timing
import torch
from model_data import (
    GROUP,
    FullCache,
    decode,
    projections,
    quantize_and_load,
    random_model,
    rounded_to_fp8,
    swapped,
    through_layers,
    training_as_in_fp8,
    twin,
)
from results import OURS, READING, Row
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from verify import WrongResultError
from workloads import Options, Workloads, compiled, label, normal, reading, row

from gemmsmith.torch import linear_cross_entropy

LLAMA, QWEN2, QWEN3, OTHERS = "Llama-3-8B", "Qwen2-7B", "Qwen3-0.6B", ("Gemma-7B", "Phi-3-mini")
PLAIN, PEFT, BARE = "transformers", "peft", f"{OURS}, no preamble"
DECODE_LAYERS, DECODE_BATCHES, CONTEXT = 4, (1, 32), 512
GENERATE_LAYERS, PROMPT, NEW_TOKENS = {LLAMA: 4, QWEN3: 8}, 16, 48
VOCABULARY = 32000
# The layers, the sequences and their length.
TRAINING = {LLAMA: (2, 4, 2048), QWEN3: (8, 8, 2048)}
SMALL_TRAINING, LORA_TRAINING, RANK = (8, 2, 512), (2, 2, 2048), 16
SMALL, SMALL_LAYERS, SIZES = "SmolLM2-135M", 4, ((1, 7), (3, 333), (16, 1024))
TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "float32": torch.float32}
# Without it, as without a GradScaler, float16's gradients would underflow on both sides.
LOSS_SCALE = 4096.0
# Against float32, a result may be this many times as far off as the plain model's, which counts as at least the second.
TOLERANCE, LEAST_ERROR = 1.5, 2**-10
# cuDNN's attention builds a plan for each new length, which would hide all else in a first generation.
_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Trial:
    """One row, ready to be checked and timed."""

    config: str
    contenders: dict[str, timing.Contender]
    sets: Sequence[timing.ArgumentSet]
    # The relative error against float32 of each of a contender's results.
    errors_of: Callable[[timing.Contender], dict[str, float]]
    # The plain model, with the roundings that ours is entitled to.
    yardstick: timing.Contender
    is_graphed: bool = False
    # A call's time is divided by this.
    steps: int = 1
    has_memory: bool = False
    weight_bytes: int = 0

    def check(self) -> dict[str, float]:
        """Each contender's greatest error."""
        allowed, worst = self.errors_of(self.yardstick), {}
        for name, contender in self.contenders.items():
            errors = allowed if contender is self.yardstick else self.errors_of(contender)
            for key, error in errors.items():
                if not error <= (limit := TOLERANCE * max(allowed[key], LEAST_ERROR)):
                    raise WrongResultError(
                        f"{name}: the relative error of {key} is {error:.2e}, and may be {limit:.2e}"
                    )
            worst[name] = max(errors.values())
        return worst

    def times(self, rounds: int = 9) -> dict[str, float]:
        if self.is_graphed:
            context = {READING: reading(self.weight_bytes)} if self.weight_bytes else {}
            return timing.time_on_gpu(self.contenders | context, self.sets, rounds=rounds)
        times = timing.time_eagerly(self.contenders, self.sets[0], rounds=rounds, calls=1 if self.steps > 1 else 2)
        return {name: us / self.steps for name, us in times.items()}

    def peaks(self) -> dict[str, int]:
        names = [name for name in self.contenders if self.has_memory and name != BARE]
        return {name: timing.peak_bytes(self.contenders[name], self.sets[0]) for name in names}


def _measure(prepare: Callable[[], Trial], name: str) -> Row:
    trial = prepare()
    errors = trial.check()
    times = trial.times()
    measured = row(name, trial.config, times, context=tuple(key for key in (READING, BARE) if key in times))
    return replace(measured, peak_bytes=trial.peaks(), errors={f"{OURS} error": errors[OURS]})


def _errors(results: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    return {key: float((results[key] - right).norm() / right.norm()) for key, right in expected.items()}


def _compiled(function: Callable[..., Any], options: Options) -> dict[str, Callable[..., Any]]:
    modes = compiled(function, options)
    return {name: x for name, x in modes.items() if not (options.without and re.search(options.without, name))}


def _with_fp8_inputs(model: Any) -> Any:
    def round_input(_: Any, arguments: tuple[Tensor]) -> Tensor:
        values, scales = rounded_to_fp8(arguments[0].unflatten(-1, (-1, GROUP)), (-1,))
        return (values.float() * scales).flatten(-2).to(arguments[0].dtype)

    for layer in projections(model).values():
        layer.register_forward_pre_hook(round_input)
    return model


def _for_inference(exact: Any, format: str) -> tuple[str, Any, Any, Any]:
    """How ours is made, ours, the plain model and the yardstick. All have the real values of ours' weights."""
    loaded = None if format == "bf16" else quantize_and_load(exact, format)
    plain = twin(exact, torch.bfloat16)
    if loaded is None:
        return "swap_layers", swapped(twin(plain)), plain, plain
    return "load_model", loaded, plain, _with_fp8_inputs(twin(plain)) if format == "fp8" else plain


def decoding(model: str, batch: int, format: str, options: Options) -> Trial:
    exact = random_model(model, DECODE_LAYERS, vocabulary=8)  # With no embedding or head to run, it only takes memory.
    config, ours, plain, yardstick = _for_inference(exact, format)
    inputs = [normal(batch, 1, exact.config.hidden_size) for _ in range(2)]
    rotation = plain.model.rotary_emb(inputs[0], torch.full((batch, 1), CONTEXT - 1, device=exact.device))
    sets = [(x, FullCache(exact.config, batch, CONTEXT), rotation) for x in inputs]
    expected = decode(exact, inputs[0].float(), sets[0][1].in_float32(), [table.float() for table in rotation])
    contenders = {OURS: partial(decode, ours), PLAIN: partial(decode, plain)}
    return Trial(
        config,
        contenders | _compiled(lambda *arguments: decode(plain, *arguments), options),
        sets,
        lambda contender: _errors({"the result": contender(*sets[0])}, {"the result": expected}),
        partial(decode, yardstick),
        is_graphed=True,
        weight_bytes=sum(tensor.nbytes for tensor in ours.model.layers.state_dict().values()),
    )


def _generate(model: Any, prompt: Tensor, **options: Any) -> Any:
    with sdpa_kernel(_ANY_LENGTH):
        mask = torch.ones_like(prompt)
        return model.generate(prompt, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False, **options)


def generation(model: str, format: str) -> Trial:
    exact = random_model(model, GENERATE_LAYERS[model], VOCABULARY)
    config, ours, plain, yardstick = _for_inference(exact, format)
    prompt = torch.randint(VOCABULARY, (1, PROMPT), device=exact.device)

    @torch.no_grad()
    def errors_of(contender: timing.Contender) -> dict[str, float]:
        """On the contender's own tokens, since a rounding may change which is the likeliest."""
        output = contender(prompt, output_logits=True, return_dict_in_generate=True)
        expected = exact(output.sequences[:, :-1], logits_to_keep=NEW_TOKENS).logits
        return _errors({"the logits": torch.stack(output.logits, 1)}, {"the logits": expected})

    contenders = {OURS: partial(_generate, ours), PLAIN: partial(_generate, plain)}
    return Trial(config, contenders, [(prompt,)], errors_of, partial(_generate, yardstick), steps=NEW_TOKENS)


def _own_loss(model: Any, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens, use_cache=False).loss


def _last_states(model: Any, rotation: Any, tokens: Tensor) -> Tensor:
    """Without the model's preamble, which makes the rotation's tables and waits for the GPU to choose a mask."""
    return model.model.norm(through_layers(model, model.model.embed_tokens(tokens), None, rotation))


def _loss_in_one_graph(model: Any, rotation: Any, tokens: Tensor) -> Tensor:
    return model.loss_function(model.lm_head(_last_states(model, rotation, tokens)), tokens, model.config.vocab_size)


def _bare_loss(model: Any, rotation: Any, tokens: Tensor) -> Tensor:
    labels = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)
    return linear_cross_entropy(_last_states(model, rotation, tokens), model.lm_head.weight, labels)


def _step(model: Any, loss_of: Callable[[Tensor], Tensor] | None = None) -> timing.Contender:
    """A function of the tokens, which gives the loss and the scaled gradient of each parameter that trains."""
    parameters = {name: x for name, x in model.train().named_parameters() if x.requires_grad}
    seed = torch.tensor(LOSS_SCALE, device=model.device)

    def step(tokens: Tensor) -> dict[str, Tensor]:
        loss = loss_of(tokens) if loss_of else _own_loss(model, tokens)
        gradients = torch.autograd.grad(loss, list(parameters.values()), seed)
        return {"the loss": loss.detach(), **dict(zip(parameters, gradients, strict=True))}

    return step


def _training(exact: Any, ours: Any, peers: dict[str, timing.Contender], batch: int, length: int) -> Trial:
    """The first peer is the yardstick."""
    tokens, step = torch.randint(VOCABULARY, (batch, length), device=exact.device), _step(exact)
    expected: dict[str, Tensor] = {}
    for sequence in tokens.split(1):  # In float32, attention holds all its scores.
        expected = {key: x / batch + expected.get(key, 0) for key, x in step(sequence).items()}
    return Trial(
        "swap_layers",
        {OURS: _step(ours), **peers},
        [(tokens,)],
        lambda contender: _errors(contender(tokens), expected),
        next(iter(peers.values())),
        has_memory=True,
    )


def training(
    model: str,
    sizes: tuple[int, int, int],
    options: Options | None,
    dtype: torch.dtype = torch.bfloat16,
    fp8: str | None = None,
) -> Trial:
    """Without `options`, no peer is compiled."""
    layers, batch, length = sizes
    exact = random_model(model, layers, VOCABULARY)
    plain = twin(exact, dtype)
    rotation = plain.model.rotary_emb(normal(1), torch.arange(length, device=exact.device)[None])
    losses = _compiled(lambda tokens: _loss_in_one_graph(plain, rotation, tokens), options) if options else {}
    peers = {PLAIN: _step(plain)} | {name: _step(plain, loss_of) for name, loss_of in losses.items()}
    ours = swapped(twin(plain), fp8=fp8)
    context = {BARE: _step(ours, partial(_bare_loss, ours, rotation))} if options else {}
    trial = _training(exact, ours, peers | context, batch, length)
    return replace(trial, config=f"fp8={fp8}", yardstick=_step(training_as_in_fp8(twin(plain)))) if fp8 else trial


@torch.no_grad()
def _last_logits(model: Any, tokens: Tensor) -> dict[str, Tensor]:
    return {"the logits": model(tokens, logits_to_keep=1).logits}


def prefill(model: str, sizes: tuple[int, int, int], dtype: torch.dtype) -> Trial:
    exact = random_model(model, sizes[0], VOCABULARY)
    plain, tokens = twin(exact, dtype), torch.randint(VOCABULARY, sizes[1:], device=exact.device)
    contenders: dict[str, timing.Contender] = {
        OURS: partial(_last_logits, swapped(twin(plain))),
        PLAIN: partial(_last_logits, plain),
    }
    expected = _last_logits(exact, tokens)
    return Trial("swap_layers", contenders, [(tokens,)], lambda x: _errors(x(tokens), expected), contenders[PLAIN])


def lora_training(adapters: torch.dtype) -> Trial:
    import peft  # The other suites do not need it.

    layers, batch, length = LORA_TRAINING
    settings = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    exact = peft.get_peft_model(random_model(LLAMA, layers, VOCABULARY), settings)
    for parameter in (x for x in exact.parameters() if x.requires_grad):  # peft starts B at zero.
        parameter.data = normal(*parameter.shape, scale=exact.config.initializer_range).float()
    plain = twin(exact, torch.bfloat16)
    for parameter in (x for x in plain.parameters() if x.requires_grad):
        parameter.data = parameter.data.to(adapters)
    return _training(exact, swapped(twin(plain)), {PEFT: _step(plain)}, batch, length)


def _decoding_row(model: str, batch: int, format: str, options: Options) -> tuple[str, Callable[[str], Row]]:
    return f"{model} at batch {batch}, {format}", partial(_measure, partial(decoding, model, batch, format, options))


def _training_row(model: str, sizes: tuple[int, int, int], options: Options | None) -> tuple[str, Callable[[str], Row]]:
    name = f"{sizes[0]} layers of {model} at {label(sizes[1:])}"
    return name, partial(_measure, partial(training, model, sizes, options))


def model_decode(options: Options) -> Workloads:
    for format in ("bf16", "fp8", "int4"):
        yield from (
            _decoding_row(model, batch, format, options) for model in (LLAMA, QWEN2) for batch in DECODE_BATCHES
        )


def model_generate(_: Options) -> Workloads:
    for format in ("bf16", "fp8"):
        for model, layers in GENERATE_LAYERS.items():
            yield f"{layers} layers of {model}, {format}", partial(_measure, partial(generation, model, format))


def model_train(options: Options) -> Workloads:
    yield from (_training_row(model, sizes, options) for model, sizes in TRAINING.items())


def model_train_fp8(options: Options) -> Workloads:
    for recipe in ("row", "block"):
        yield f"{LLAMA}, {recipe}", partial(_measure, partial(training, LLAMA, TRAINING[LLAMA], options, fp8=recipe))


def model_train_small(_: Options) -> Workloads:
    yield _training_row(QWEN3, SMALL_TRAINING, None)


def model_lora(_: Options) -> Workloads:
    for name, dtype in (("float32", torch.float32), ("bf16", torch.bfloat16)):
        yield f"adapters in {name}", partial(_measure, partial(lora_training, dtype))


def model_sizes(_: Options) -> Workloads:
    for (name, dtype), size in itertools.product(TYPES.items(), SIZES):
        sizes = SMALL_LAYERS, *size
        yield f"prefill at {label(size)}, {name}", partial(_measure, partial(prefill, SMALL, sizes, dtype))
        yield f"training at {label(size)}, {name}", partial(_measure, partial(training, SMALL, sizes, None, dtype))


def model_others(options: Options) -> Workloads:
    for model in OTHERS:
        yield _decoding_row(model, 1, "bf16", options)
        yield _training_row(model, TRAINING[LLAMA], options)
