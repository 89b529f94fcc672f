"""A swapped model finds its loss without its logits, which still behave as plain ones."""

import copy
import weakref

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.decoders import pair  # noqa: E402
from support.models import TOKENS, assert_same  # noqa: E402

from gemmsmith import hf  # noqa: E402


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
