"""`swap_layers` changes nothing but speed and rounding."""

import copy
import io
import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.checkpoints import FORMATS, tiny_model, write  # noqa: E402
from support.decoders import ARCHITECTURES, HEAD, NORMED, NORMED_TAIL, SIZES, TAIL, pair  # noqa: E402
from support.models import DEVICES, SMALL_LLAMA, TOKENS, assert_same, error_of, pretrained, results_of  # noqa: E402
from support.packed_checkpoints import PACKED  # noqa: E402

import gemmsmith as gs  # noqa: E402
from gemmsmith import hf  # noqa: E402

EXAMPLES = Path(__file__).parents[3] / "examples"
EIGHT_BITS = [name for name in FORMATS if name != "mxfp4"]
LAYER, FINAL = ["norm_heads", "norm_mlp"], ["rms_norm"]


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


@pytest.mark.parametrize("name", ["Llama", "Qwen3", "Phi3", "adapted"])
@pytest.mark.parametrize("part", ["keys", "values"])
def test_what_a_loss_on_the_cache_does_not_reach_has_no_gradient(name, part):
    gradients = []
    for model in adapted_pair() if name == "adapted" else pair(name):
        cache = model(torch.arange(12).view(2, 6), use_cache=True).past_key_values
        getattr(cache.layers[1], part).square().sum().backward()
        gradients.append({key: x.grad for key, x in model.named_parameters() if x.grad is not None})
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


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


def test_compiled_attention_may_write_to_its_arguments():
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    @torch.compiler.disable
    def attention(module, q, k, v, mask, **keywords):
        return sdpa_attention_forward(module, q.mul_(3), k, v.mul_(3), None, **keywords)

    transformers.AttentionInterface.register("writes", attention)
    plain, ours = pair()
    for model in (plain, ours):
        model.config._attn_implementation = "writes"
    torch.compiler.reset()
    ours.model.layers[1].compile(backend="aot_eager")
    hf.restore(ours.model.layers[0])
    assert_same(results_of(ours), results_of(plain))


def test_copies_and_restore():
    plain, ours = pair()
    names = ["", *[f"model.layers.{index}{part}" for index in range(2) for part in ("", ".mlp")], "model.norm"]
    names += "model.rotary_emb", "lm_head"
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


@pytest.mark.parametrize("name", ["Qwen3Moe", "GptOss"])
def test_experts_are_swapped_unless_other_kernels_were_chosen(name, monkeypatch):
    from transformers.integrations import moe

    layers, real = [], gs.moe
    monkeypatch.setattr(gs, "moe", lambda *given, **options: layers.append(1) or real(*given, **options))
    plain, ours = pair(name)
    assert_same(results_of(ours), results_of(plain))
    assert len(layers) == 2 and ours.config._experts_implementation == plain.config._experts_implementation
    hf.restore(restored := copy.deepcopy(ours))
    restored(TOKENS)
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "mine", lambda _, x, *routing: x)
    for implementation in ("mine", "eager"):
        ours.config._experts_implementation = implementation
        ours(TOKENS)
    assert len(layers) == 2


def test_a_later_patch_of_the_experts_class_is_heeded(monkeypatch):
    plain, ours = pair("Qwen3Moe")
    results_of(ours)
    kind = type(plain.model.layers[0].mlp.experts)
    monkeypatch.setattr(kind, "forward", lambda *given, real=kind.forward: 2 * real(*given))
    assert_same(results_of(ours), results_of(plain))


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
