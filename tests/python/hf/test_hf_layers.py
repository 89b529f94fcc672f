"""`swap_layers` changes nothing but speed and rounding."""

import copy
import io
import runpy
import weakref
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.checkpoints import FORMATS, tiny_model, write  # noqa: E402
from support.models import DEVICES, SMALL_LLAMA, TOKENS, assert_same, error_of, pretrained, results_of  # noqa: E402
from support.packed_checkpoints import PACKED  # noqa: E402

from gemmsmith import hf  # noqa: E402

EXAMPLES = Path(__file__).parents[3] / "examples"
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
HEAD = ("input_layernorm", *QKV, "rope")
NORMED = ("input_layernorm", QKV[0], "self_attn.q_norm", QKV[1], "self_attn.k_norm", QKV[2], "rope")
LATE_NORMS = ("input_layernorm", *QKV, "self_attn.q_norm", "self_attn.k_norm", "rope")
PACKED_HEAD = ("input_layernorm", "self_attn.qkv_proj", "rope")
OUT = ("self_attn.o_proj", "residual")
TAIL = (*OUT, "post_attention_layernorm", "mlp", "residual")
BETWEEN = ("self_attn.o_proj", "post_attention_layernorm", "residual", "pre_feedforward_layernorm")
NORMED_TAIL = (*BETWEEN, "mlp", "post_feedforward_layernorm", "residual")
EIGHT_BITS = [name for name in FORMATS if name != "mxfp4"]
LAYER, FINAL = ["norm_heads", "norm_mlp"], ["rms_norm"]
EXPERTS = {"num_experts_per_tok": 2}
ARCHITECTURES = {
    "Llama": ({"attention_bias": True, "mlp_bias": True}, (HEAD, TAIL)),
    "Mistral": ({"sliding_window": 4}, (HEAD, TAIL)),
    "Qwen2": ({}, (HEAD, TAIL)),
    "Qwen3": ({}, (NORMED, TAIL)),
    "Gemma": ({}, (HEAD, TAIL)),
    "Gemma2": (
        {"final_logit_softcapping": 2.0},
        (HEAD, NORMED_TAIL),
    ),
    "Gemma3Text": ({}, (LATE_NORMS, NORMED_TAIL)),
    "Phi3": ({}, (PACKED_HEAD, TAIL)),
    "Phi3 in part": ({"partial_rotary_factor": 0.75}, (PACKED_HEAD, TAIL)),
    "Olmo2": ({}, (NORMED[1:], NORMED_TAIL[:3] + NORMED_TAIL[4:])),
    "Qwen3Moe": (EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32}, (NORMED, OUT, TAIL[2:3])),
    "Mixtral": (EXPERTS | {"num_local_experts": 4}, (HEAD, OUT, TAIL[2:3])),
    "GptOss": (EXPERTS | {"num_local_experts": 4}, (HEAD, OUT, TAIL[2:3])),
}


def pair(name="Llama", device="cpu", dtype=torch.float32):
    """A plain model whose norms and biases matter, and a swapped copy."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{name.split()[0]}Config")(**SIZES, **ARCHITECTURES[name][0], initializer_range=0.1)
    plain = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in plain.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    ours = copy.deepcopy(plain.to(device, dtype))
    hf.swap_layers(ours)
    return plain, ours


def cache_keyword(model):
    return "cache" if "cache" in model.model.forward.__annotations__ else "past_key_values"


@pytest.fixture
def calls(monkeypatch):
    """The fused calls that took their values."""
    from gemmsmith.hf import _fused

    made = []

    def noting(name, function):
        return lambda *given: (results := function(*given)) and (made.append(name) or results)

    for name in ("rms_norm", "norm_linear", "norm_heads", "mlp", "norm_mlp", "residual_linear"):
        monkeypatch.setattr(_fused, name, noting(name, getattr(_fused, name)))
    return made


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in ARCHITECTURES]
    + [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("Phi3 in part", "Olmo2", "GptOss")],
)
def test_logits_and_gradients(name, device, calls):
    plain, ours = pair(name, device)
    expected = ARCHITECTURES[name][1]
    assert hf.explain_layers(ours)["model.layers.1"].fused == expected
    theirs, own = results_of(plain), results_of(ours)
    assert own.keys() == theirs.keys()
    assert_same(own, theirs)
    assert len(calls) == 2 * len(expected) + 1


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in ("Qwen3", "Gemma2", "Olmo2")]
    + [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("Llama", "Qwen3", "Gemma2")],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits_are_as_accurate_as_transformers(name, device, dtype, autocast, calls):
    plain, ours = pair(name, device, torch.float32 if autocast else dtype)
    exact = results_of(copy.deepcopy(plain).float())
    with torch.autocast(device, dtype, enabled=autocast):
        theirs, own = results_of(plain), results_of(ours)
    assert calls == LAYER * 2 + FINAL
    for key, value in exact.items():
        assert own[key].dtype == theirs[key].dtype
        assert error_of(own[key], value) <= 2 * error_of(theirs[key], value), key


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["Phi3 in part", "Olmo2", "GptOss"])
def test_other_rotations_in_16_bits(name, autocast, calls):
    plain, ours = pair(name, dtype=torch.float32 if autocast else torch.bfloat16)
    seen = []

    class Cache(transformers.DynamicCache):
        def update(self, keys, values, *others, **keywords):
            seen.append((keys.detach(), values.detach()))
            return super().update(keys, values, *others, **keywords)

    with torch.autocast("cpu", enabled=autocast):
        for model in (plain, ours):
            model(TOKENS, **{cache_keyword(model): Cache(config=model.config)})
    assert calls.count("norm_heads") == 2
    for theirs, own in zip(seen[0], seen[2], strict=True):
        assert own.dtype == theirs.dtype
        assert error_of(own, theirs) < 1e-2


@pytest.mark.parametrize(
    ("name", "cache"), [("Qwen3", "dynamic"), ("Qwen3", "static"), ("Llama", "static"), ("Phi3", "dynamic")]
)
def test_generate(name, cache, calls):
    plain, ours = pair(name)
    mask = torch.ones_like(TOKENS)
    mask[0, :3] = 0
    options = {"attention_mask": mask, "max_new_tokens": 4, "min_new_tokens": 4, "cache_implementation": cache}
    assert torch.equal(ours.eval().generate(TOKENS, **options), plain.eval().generate(TOKENS, **options))
    assert calls == (LAYER * 2 + FINAL) * 4


def test_each_layer_of_a_deep_model_is_traced_once(monkeypatch):
    from gemmsmith.hf import _layers

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 20}))
    hf.swap_layers(model)
    model(TOKENS)
    traced, trace = [], _layers._trace
    monkeypatch.setattr(_layers, "_trace", lambda *given: traced.append(1) or trace(*given))
    model(TOKENS)
    assert not traced


def test_a_cache_may_change_the_keywords_of_attention(calls):
    class Cache:
        def update(self, keys, values, *_, kwargs=None, **__):
            (kwargs if kwargs is not None else {})["is_causal"] = False
            return keys, 2 * values

    plain, ours = pair()
    x = torch.randn(2, 5, 64)
    keywords = {cache_keyword(plain): Cache(), "position_embeddings": plain.model.rotary_emb(x, torch.arange(5)[None])}
    torch.testing.assert_close(ours.model.layers[0](x, **keywords), plain.model.layers[0](x, **keywords))
    assert calls == ["norm_heads", "norm_mlp"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, calls):
    plain, ours = pair()
    enable = getattr(ours, "activation_checkpointing_enable", None) or ours.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
    assert_same(results_of(ours.train()), results_of(plain))
    assert calls.count("norm_heads") == 4


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("first", [{"is_causal": False}, {"attention_mask": TOKENS > 20}])
def test_a_checkpoint_recomputes_each_of_several_calls(first, is_whole):
    def both(model):
        return sum(model(TOKENS, labels=TOKENS, use_cache=False, **keywords).loss for keywords in (first, {}))

    plain, ours = pair()
    both(plain.train()).backward()
    if is_whole:
        loss = torch.utils.checkpoint.checkpoint(both, ours.train(), use_reentrant=False)
    else:
        enable = getattr(ours, "activation_checkpointing_enable", None) or ours.gradient_checkpointing_enable
        enable({"use_reentrant": False})
        loss = both(ours.train())
    (loss / 2).backward(retain_graph=True)
    (loss / 2).backward()
    assert_same(*[{name: x.grad for name, x in model.named_parameters()} for model in (ours, plain)])


def test_hidden_states_and_attentions(calls):
    plain, ours = pair()
    for model in (plain, ours):
        model.set_attn_implementation("eager")
    for key, count in (("hidden_states", 2), ("attentions", 0), ("hidden_states", 2)):
        calls.clear()
        torch.testing.assert_close(*[model(TOKENS, **{f"output_{key}": True})[key] for model in (ours, plain)])
        assert calls.count("norm_heads") == count


@pytest.mark.parametrize("name", [*NORMED[:-1], "self_attn", *TAIL[0:1], *TAIL[2:4], "mlp.up_proj"])
def test_a_hook_runs(name, calls):
    plain, ours = pair("Qwen3")
    results_of(ours)

    def doubled(_, __, result):
        return (2 * result[0], *result[1:]) if type(result) is tuple else 2 * result

    hooks = [model.model.layers[0].get_submodule(name).register_forward_hook(doubled) for model in (plain, ours)]
    assert_same(results_of(ours), results_of(plain))
    assert "hook" in hf.explain_layers(ours)["model.layers.0"].unfused[name.removesuffix(".up_proj")]
    hooks[1].remove()
    assert hf.explain_layers(ours)["model.layers.0"] == ((NORMED, TAIL), {})


def test_norms_that_differ_are_fused_apart():
    plain, ours = pair("Gemma2")
    for model in (plain, ours):
        model.model.layers[0].pre_feedforward_layernorm.eps = 0.5
    assert_same(results_of(ours), results_of(plain))
    apart = NORMED_TAIL[:1], NORMED_TAIL[1:3], NORMED_TAIL[3:4], NORMED_TAIL[4:5], NORMED_TAIL[5:]
    assert hf.explain_layers(ours)["model.layers.0"].fused == (HEAD, *apart)


def test_changed_code_and_numbers_are_followed(monkeypatch):
    plain, ours = pair()
    results_of(ours)
    for model in (plain, ours):
        model.model.layers[0].input_layernorm.variance_epsilon = 0.5
        model.model.layers[1].self_attn.scaling = 1.0
    assert_same(results_of(ours), results_of(plain))
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", lambda x: -x)
    assert_same(results_of(ours), results_of(plain))
    assert hf.explain_layers(ours)["model.layers.0"].fused == (HEAD[:-1], TAIL)


def test_a_number_that_keeps_changing_is_not_traced_for_ever(monkeypatch):
    from gemmsmith.hf import _layers

    monkeypatch.setattr(_layers, "_MOST_STATES", 3)
    plain, ours = pair()
    functions = len(vars(_layers.FUNCTIONS))
    for step in range(8):
        for model in (plain, ours):
            model.model.layers[0].self_attn.scaling = 0.31 + step / 10
        assert_same(results_of(ours), results_of(plain))
    assert len(vars(_layers.FUNCTIONS)) <= functions + 3 + 2  # The other layer and the final norm have one each.
    assert hf.explain_layers(ours)["model.layers.0"] == ((), {"": "what it reads keeps changing"})
    assert hf.explain_layers(ours)["model.layers.1"].fused == (HEAD, TAIL)
    hf.swap_layers(ours)
    assert hf.explain_layers(ours)["model.layers.0"].fused == (HEAD, TAIL)


def asks_for_none(self, x, **keywords):
    y, weights = self.self_attn(self.input_layernorm(x), **keywords)
    return x + y if weights is None else x


def adds_in_place(self, x, **keywords):
    y = self.self_attn(self.input_layernorm(x), **keywords)[0]
    y += x
    return y


def keeps_the_norm(self, x, **keywords):
    normalized = self.post_attention_layernorm(x)
    return x + self.mlp(normalized) + normalized


def asks_for_a_method(self, x, **keywords):
    return x + self.mlp(self.input_layernorm(x)) if not hasattr(x, "update") else x + self.mlp(x)


def defaults_a_method(self, x, **keywords):
    return x + self.mlp(x) if getattr(x, "update", None) else x + self.mlp(self.input_layernorm(x))


@pytest.mark.parametrize(
    "forward", [asks_for_none, adds_in_place, keeps_the_norm, asks_for_a_method, defaults_a_method]
)
def test_other_layers(forward):
    plain, _ = pair()
    for layer in plain.model.layers:
        layer.__class__ = type("Layer", (type(layer),), {"forward": forward})
    ours = copy.deepcopy(plain)
    hf.swap_layers(ours)
    assert_same(results_of(ours), results_of(plain))
    report = hf.explain_layers(ours)["model.layers.0"]
    assert report.fused == ((TAIL[2:3], ("mlp",)) if forward is keeps_the_norm else ())


@pytest.mark.parametrize("swaps_first", [False, True])
def test_peft(swaps_first, calls):
    peft = pytest.importorskip("peft")
    plain, ours = pair()
    if not swaps_first:
        hf.restore(ours)
    models = []
    for model in (plain, ours):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules=r".*(q_proj|v_proj|1\.mlp\.down_proj)", init_lora_weights=False)
        models.append(peft.get_peft_model(model, config))
    if not swaps_first:
        hf.swap_layers(models[1])
    assert_same(results_of(models[1]), results_of(models[0]))
    assert calls == LAYER * 2 + FINAL
    adapted = models[1].base_model.model.model.layers[0].self_attn.q_proj
    assert type(adapted) is not peft.tuners.lora.Linear
    assert "base_model.model.model.layers.0.self_attn.q_proj" in hf.restore(models[1])
    assert type(adapted) is peft.tuners.lora.Linear


def adapted_pair(models=None, **options):
    peft = pytest.importorskip("peft")
    plain, ours = models or pair()
    hf.restore(ours)
    results = []
    for model in (plain, ours):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
        results.append(peft.get_peft_model(model, config))
    hf.swap_layers(results[1])
    return results


def seeded_results(model):
    torch.manual_seed(0)
    return results_of(model)


@pytest.mark.parametrize("name", ["Qwen3", "Phi3", "Olmo2"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_adapters_are_within_the_fused_calls(name, dropout, calls):
    plain, ours = adapted_pair(pair(name), lora_dropout=dropout)
    for is_training in (True, False):
        assert_same(*[seeded_results(model.train(is_training)) for model in (ours, plain)])
    assert hf.explain_layers(ours)["base_model.model.model.layers.0"] == (ARCHITECTURES[name][1], {})
    assert len(calls) == 2 * (2 * len(ARCHITECTURES[name][1]) + 1)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_state_of_adapters_is_followed(is_compiled):
    peft = pytest.importorskip("peft")
    plain, ours = models = adapted_pair()
    for model in models:
        del model.base_model.model.model.layers[1:]
    call = torch.compile(ours, backend="eager", fullgraph=True) if is_compiled else ours

    def check():
        with torch.no_grad():
            assert error_of(call(TOKENS).logits, plain(TOKENS).logits) < 1e-4

    check()
    with plain.disable_adapter(), ours.disable_adapter():
        check()
    with peft.helpers.rescale_adapter_scale(plain, 0.25), peft.helpers.rescale_adapter_scale(ours, 0.25):
        check()
    if is_compiled:
        return
    for model in models:
        model.base_model.model.model.layers[0].mlp.up_proj.lora_B.default.register_forward_hook(lambda _, __, y: 2 * y)
    check()
    for model in models:
        model.merge_adapter()
    check()


def test_dora_runs_between_the_fused_calls():
    plain, ours = adapted_pair(use_dora=True)
    assert_same(results_of(ours), results_of(plain))
    assert "plain adapter" in hf.explain_layers(ours)["base_model.model.model.layers.0"].unfused["self_attn.q_proj"]


def test_compiled_in_one_graph():
    plain, ours = pair("Qwen3")
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    ours.compile(backend=backend, fullgraph=True)
    assert_same(results_of(ours), results_of(plain))
    assert (graphs[0].count("'norm_linear "), graphs[0].count("'norm_mlp ")) == (2, 2)
    for model in (plain, ours):
        model.model.layers[0].input_layernorm.register_forward_hook(lambda _, __, y: 2 * y)
    assert_same(results_of(ours), results_of(plain))


def test_copies_and_restore():
    plain, ours = pair()
    names = ["", *[f"model.layers.{index}{part}" for index in range(2) for part in ("", ".mlp")], "model.norm"]
    assert hf.swap_layers(ours) == names
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=0)
    torch.save(ours, file := io.BytesIO())
    for twin in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert hf.explain_layers(twin)["model.layers.0"].fused == (HEAD, TAIL)
    layer = ours.model.layers[1]
    layer.__class__ = type("Sharded", (type(layer),), {})  # As FSDP2 does.
    assert_same(results_of(ours), results_of(plain))
    assert hf.restore(ours) == names
    assert type(ours.model.layers[0]) is type(plain.model.layers[0])
    assert_same(results_of(ours), results_of(plain), 0)
    assert hf.explain_layers(ours)["model.layers.0"] == ((), {"": "it is not swapped"})


@pytest.fixture
def reads(monkeypatch):
    """An entry for each time that deferred logits are computed."""
    from gemmsmith.hf import _logits

    made, linear = [], _logits.linear
    monkeypatch.setattr(_logits, "linear", lambda *given, **options: made.append(1) or linear(*given, **options))
    return made


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["Llama", "Gemma2"])
def test_logits_are_computed_only_when_read(name, autocast, reads):
    models = pair(name)
    labels = TOKENS.masked_fill(TOKENS < 20, -100)
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        theirs, own = [model.train()(TOKENS, labels=labels, num_items_in_batch=torch.tensor(7)) for model in models]
    for model, output in zip(models, (theirs, own), strict=True):
        output.loss.backward()
        torch.optim.SGD(model.parameters(), lr=1.0).step()
    assert hf.explain_layers(models[1])["lm_head"] == ((("lm_head", "loss"),), {})
    assert (own.logits.shape, own.logits.dtype) == (theirs.logits.shape, theirs.logits.dtype)
    wide = own.logits.float()  # As accelerate converts a model's results.
    assert not reads
    results = [
        {"loss": output.loss.detach(), "logits": logits.detach()}
        | {name: x.grad for name, x in model.named_parameters()}
        for model, output, logits in zip(models, (theirs, own), (theirs.logits, wide), strict=True)
    ]
    assert_same(results[1], results[0], 1e-2 if autocast else 1e-4)
    assert len(reads) == 1
    assert own.logits.tolist() == wide.tolist()


def token_loss(logits):
    return torch.nn.functional.cross_entropy(logits.view(-1, 96), TOKENS.view(-1))


def test_logits_have_a_gradient_and_can_be_written(reads):
    results = []
    for model in pair():
        output = model.train()(TOKENS, labels=TOKENS)
        output.logits.div_(2)[:, 0] = 1
        (output.loss + token_loss(output.logits) + output.logits[:, 1:].logsumexp(-1).mean()).backward()
        results.append({"logits": output.logits.detach()} | {name: x.grad for name, x in model.named_parameters()})
    assert_same(results[1], results[0])
    assert len(reads) == 1
    with pytest.raises(RuntimeError, match="Clone them"):
        output.logits.data = torch.zeros(2, 11, 96)
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(output.logits)


def by_a_hook(loss, logits, _):
    seen = []
    logits.register_hook(lambda gradient: seen.append(gradient) or gradient.clamp_min(0))
    loss.backward()
    return seen[0]


def by_retaining(loss, logits, _):
    logits.retain_grad()
    loss.backward()
    return logits.grad


def as_an_input(loss, logits, model):
    loss.backward(inputs=[logits, *model.parameters()])
    return logits.grad


def after_a_fused_pass_and_a_write(loss, logits, _):
    loss.backward(retain_graph=True)
    logits.detach().zero_()
    return by_a_hook(loss, logits, None)


def with_its_own_gradient(loss, logits, _):
    (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
    gradient.square().sum().backward()
    return gradient.detach()


@pytest.mark.parametrize("name", ["Llama", "Gemma2"])
@pytest.mark.parametrize(
    "ask", [by_a_hook, by_retaining, as_an_input, after_a_fused_pass_and_a_write, with_its_own_gradient]
)
def test_the_gradient_of_the_loss_at_the_logits(name, ask):
    results = []
    for model in pair(name):
        output = model.train()(TOKENS, labels=TOKENS.masked_fill(TOKENS < 20, -100))
        gradient = ask(output.loss.div_(4), output.logits, model)
        results.append({"logits": gradient} | {key: x.grad for key, x in model.named_parameters()})
    assert_same(results[1], results[0])


def test_a_loss_that_is_kept_after_its_backward_pass_holds_no_weight():
    output = pair()[1].train()(TOKENS, labels=TOKENS)
    loss, weight = output.loss, weakref.ref(output.logits._head.weight.untyped_storage())
    del output
    loss.backward()
    assert weight() is None


def test_a_hook_on_the_logits_sees_the_callers_loss():
    results = []
    for model in pair():
        logits = model.train()(TOKENS, labels=TOKENS).logits
        logits.register_hook(torch.neg)
        token_loss(logits).backward()
        results.append({name: x.grad for name, x in model.named_parameters()})
    assert_same(results[1], results[0])


@pytest.mark.parametrize("read", [lambda y: y[:, 1:], lambda y: y.view(-1, 96), lambda y: copy.deepcopy(y.detach())])
def test_logits_can_first_be_read_in_inference_mode(read):
    results = []
    for model in pair():
        logits = model.train()(TOKENS, labels=TOKENS).logits
        with torch.inference_mode():
            seen = read(logits).clone()
        logits.mul_(2).square().sum().backward()
        results.append({"seen": seen} | {name: x.grad for name, x in model.named_parameters()})
    assert_same(results[1], results[0])


@pytest.mark.parametrize("label", [-1, 96])
def test_a_label_that_is_no_class_raises(label):
    model, labels = pair()[1].train(), TOKENS.masked_fill(TOKENS < 20, label)
    with pytest.raises(RuntimeError, match="out of bounds"):
        model(TOKENS, labels=labels)
    assert model(TOKENS, labels=labels, ignore_index=label).loss.isfinite()


def test_detached_logits_hold_no_graph_and_once_read_no_weight():
    model, saved = pair()[1].train(), []
    model.model.norm.register_forward_pre_hook(lambda _, given: saved.append(weakref.ref(given[0].untyped_storage())))
    logits = model(TOKENS, labels=TOKENS).logits.detach()
    assert saved[0]() is None
    weight = weakref.ref(logits._head.weight.untyped_storage())
    logits.sum()
    assert weight() is None


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        (lambda y: y / 3, True),
        (lambda y: y * 0.3, True),
        (lambda y: y * 2, False),
        (lambda y: y / 1000, False),
        (lambda y: y / 2 / 2, False),
        (lambda y: y.tanh(), False),
        (lambda y: (y / 2).tanh(), False),
        (lambda y: (y / 2).tanh() * 3, False),
        (lambda y: (y * 2).tanh() * 2, False),
        (lambda y: (y / 2).tanh() * 2 * 0.5, False),
        (lambda y: y.detach().requires_grad_(), False),
    ],
)
def test_a_loss_of_anything_but_a_factor_or_a_soft_cap_reads_the_logits(change, is_fused, reads):
    results = []
    for model in pair():
        model.lm_head.bias = torch.nn.Parameter(torch.linspace(-2, 2, 96))
        model.loss_function = lambda logits, **_: token_loss(logits) + token_loss(change(logits))
        loss = model.train()(TOKENS, labels=TOKENS).loss
        loss.backward()
        results.append({"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters()})
    assert_same(results[1], results[0])
    assert bool(reads) != is_fused


def test_unread_logits_under_a_soft_cap_are_freed():
    output = pair("Gemma2")[1].train()(TOKENS, labels=TOKENS)
    output.loss.backward()
    weight = weakref.ref(output.logits._head.weight.untyped_storage())
    del output
    assert weight() is None


def test_other_calls_get_plain_logits():
    _, model = pair()
    assert type(model.train()(TOKENS).logits) is type(model.eval()(TOKENS, labels=TOKENS).logits) is torch.Tensor
    hook = model.lm_head.register_forward_hook(lambda *_: None)
    assert type(model.train()(TOKENS, labels=TOKENS).logits) is torch.Tensor
    assert hf.explain_layers(model)["lm_head"] == ((), {"": "it has a hook"})
    hook.remove()
    hf.swap_layers(model, fuse_loss=False)
    assert type(model(TOKENS, labels=TOKENS).logits) is torch.Tensor


def test_trainer_follows_the_plain_loss_and_saves(tmp_path, reads):
    pytest.importorskip("accelerate")
    options = {"max_steps": 3, "learning_rate": 1e-2, "per_device_train_batch_size": 2, "report_to": []}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, gradient_accumulation_steps=2, **options)
    data, models = [{"input_ids": row, "labels": row} for row in TOKENS] * 2, pair()
    theirs, own = [transformers.Trainer(model, arguments, train_dataset=data).train().training_loss for model in models]
    assert own == pytest.approx(theirs, rel=1e-4)
    assert not reads
    models[1].save_pretrained(tmp_path / "saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(loaded.state_dict(), models[1].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_compressed_weights(device, tmp_path, calls):
    folder, _ = write(tiny_model("llama", num_hidden_layers=1), PACKED["nf4-nested"], tmp_path)
    model = hf.load_model(folder, dtype=torch.float32, device_map=device).train()
    fused = results_of(model)
    hf.restore(model)
    assert_same(fused, results_of(model))
    assert calls == LAYER + FINAL


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("scheme", "is_adapted"), [*[(x, False) for x in EIGHT_BITS], ("w8a8-int8-static", True)])
def test_layers_that_quantize_their_inputs(scheme, is_adapted, device, tmp_path, calls):
    folder, _ = write(tiny_model("llama", num_hidden_layers=1), scheme, tmp_path)
    plain, ours = (hf.load_model(folder, dtype=torch.float32) for _ in range(2))
    exact = hf.load_model(folder, dtype=torch.float32, quantize_activations=False)
    hf.restore(plain)
    hf.restore(exact)
    if is_adapted:
        (plain, ours), exact = adapted_pair((plain, ours)), adapted_pair((exact, copy.deepcopy(exact)))[0]
    theirs, own, unrounded = (results_of(model.to(device)) for model in (plain, ours, exact))
    assert calls == LAYER + FINAL
    for name in theirs.keys() - {"loss"}:
        assert error_of(own[name], theirs[name]) < error_of(unrounded[name], theirs[name]) / 3, name


@pytest.mark.parametrize("swaps_first", [False, True])
def test_fsdp2(swaps_first, calls, reads):
    from torch.distributed.fsdp import fully_shard

    plain, ours = pair("Qwen3")
    if not swaps_first:
        hf.restore(ours)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        for module in (*ours.model.layers, ours):
            fully_shard(module, mesh=mesh)
        hf.swap_layers(ours)
        assert [report.fused for report in hf.explain_layers(ours).values()][:2] == [
            (("lm_head", "loss"),),
            (NORMED, TAIL),
        ]
        ours.train()(TOKENS, labels=TOKENS).loss.backward()
        assert_same({name: x.grad.full_tensor() for name, x in ours.named_parameters()}, results_of(plain))
    finally:
        torch.distributed.destroy_process_group()
    assert (calls, reads) == (LAYER * 2 + FINAL, [])


def test_the_examples_on_smollm2(calls):
    generate, fine_tune = (runpy.run_path(str(EXAMPLES / f"{name}.py"))[name] for name in ("generate", "fine_tune"))
    plain, tokenizer = pretrained(SMALL_LLAMA)
    ours = copy.deepcopy(plain)
    hf.swap_layers(ours)
    assert generate(ours, tokenizer, new_tokens=8) == generate(plain, tokenizer, new_tokens=8)
    assert calls == (LAYER * 30 + FINAL) * 8
    for model in (plain, ours):
        del model.model.layers[2:]
    own, theirs = (fine_tune(model, tokenizer, steps=3, length=144) for model in (ours, plain))
    assert own == pytest.approx(theirs, rel=1e-4)
    assert own[-1] < own[0]
