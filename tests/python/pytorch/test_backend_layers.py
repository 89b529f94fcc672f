"""The recipes of whole layers under the torch.compile back end."""

import functools

import pytest

torch = pytest.importorskip("torch")

from support.compiler import Rewritten, assert_same_results  # noqa: E402
from support.models import TOKENS, assert_same  # noqa: E402

from gemmsmith import _tuning  # noqa: E402
from gemmsmith.torch._compiler import backend, layer_pass  # noqa: E402

F, BF16 = torch.nn.functional, torch.bfloat16
WIDTH, INNER, CLASSES, HEAD_DIM = 32, 48, 50, 8
X, GAIN, UP, DOWN = (2, 6, WIDTH), (WIDTH,), (INNER, WIDTH), (WIDTH, INNER)
HEAD, TARGET = (CLASSES, WIDTH), "target"
long = pytest.mark.long
ON_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def tensors(*shapes, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    target = torch.randint(CLASSES, X[:2]).index_fill(1, torch.tensor(2), -100).to(device)
    return [target if x is TARGET else (torch.randn(x) / 3).to(device, dtype).requires_grad_() for x in shapes]


def llama_norm(x, gain):
    wide = x.to(torch.float32)
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.01)).to(x.dtype)


def gemma_norm(x, gain):
    wide = x.float()
    return (
        wide * (0.02 + torch.mean(wide * wide, dim=x.dim() - 1, keepdim=True)).rsqrt() * (1.0 + gain.float())
    ).type_as(x)


def after_attention(x, branch, out, gain, gate, up, down):
    h = x + F.linear(branch, out)
    n = llama_norm(h, gain)
    return h + F.linear(F.silu(F.linear(n, gate)) * F.linear(n, up), down)


def before_attention(x, gain, q, k, v, bias):
    n = gemma_norm(x, gain)
    return F.linear(n, q, bias).view(*x.shape[:2], 2, -1).transpose(1, 2), n @ k.T, F.linear(n, v)


def rope(y, cos, sin, turn=lambda left, right: (-right, left), axis=1):
    half = y.shape[-1] // 2
    return y * cos.unsqueeze(axis) + torch.cat(turn(y[..., :half], y[..., half:]), -1) * sin.unsqueeze(axis)


def by_heads(z):
    return z.view(*z.shape[:2], -1, HEAD_DIM).transpose(1, 2)


def tables(x, width=HEAD_DIM):
    angles = torch.arange(x.shape[1], device=x.device)[None, :, None] * torch.linspace(0, 1, width, device=x.device)
    return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def rotated(x, gain, q, k, v, bias, rotate=rope):
    own, n = tables(x), llama_norm(x, gain)
    values, keys, queries = F.linear(n, v), by_heads(F.linear(n, k)), by_heads(F.linear(n, q, bias))
    return rotate(queries, *own).transpose(1, 2).view(*x.shape[:2], -1), rotate(keys, *own), values


def with_head_norms(x, gain, q, k, q_gain, k_gain):
    own, n = tables(x), gemma_norm(x, gain)
    queries = gemma_norm(F.linear(n, q).view(*x.shape[:2], -1, HEAD_DIM), q_gain).transpose(1, 2)
    return rope(queries, *own), rope(gemma_norm(by_heads(F.linear(n, k)), k_gain), *own)


def rotated_in_part(x, gain, qkv):
    own, z = tables(x, 4), F.linear(llama_norm(x, gain), qkv)
    q, k = (torch.cat((rope(y[..., :4], *own), y[..., 4:]), -1) for y in map(by_heads, (z[..., :32], z[..., 32:40])))
    return q.view(-1), k, by_heads(z[..., 40:])


def ungated(x, gain, up, down, bias):
    return F.linear(F.gelu(F.linear(F.rms_norm(x, GAIN, gain, 0.01), up), approximate="tanh"), down, bias) + x


def up_first(x, gain, gate, up, down):
    n = llama_norm(x, gain)
    return x + F.linear(F.linear(n, up) * F.relu(F.linear(n, gate)), down)


def loss(x, head, target):
    return F.cross_entropy(F.linear(x, head).float().view(-1, CLASSES), target.view(-1))


def shifted_loss(x, head, bias, target):
    logits = F.linear(x, head, bias)[..., :-1, :].contiguous().flatten(0, 1)
    return F.cross_entropy(logits, target[:, 1:].reshape(-1), reduction="none", label_smoothing=0.1)


def capped_loss(x, head, target, factor=0.5):
    return F.cross_entropy((torch.tanh(F.linear(x, head) / 0.5) * factor).float().flatten(0, 1), target.flatten())


def checkpointed(*arguments):
    return torch.utils.checkpoint.checkpoint(up_first, *arguments, use_reentrant=False)


AFTER_ATTENTION = X, (2, 6, INNER), DOWN, GAIN, UP, UP, DOWN
ROTATED = X, GAIN, UP, UP, UP, (INNER,)
FUSED = {
    rotated: ("norm_linear with RoPE", ROTATED),
    with_head_norms: ("norm_linear with RoPE", (X, GAIN, UP, UP, (HEAD_DIM,), (HEAD_DIM,))),
    rotated_in_part: ("norm_linear with RoPE", (X, GAIN, UP)),
    capped_loss: ("linear_cross_entropy", (X, HEAD, TARGET)),
    after_attention: ("norm_mlp", AFTER_ATTENTION),
    before_attention: ("norm_linear", (X, GAIN, UP, HEAD, UP, (INNER,))),
    ungated: ("norm_mlp", (X, GAIN, UP, DOWN, GAIN)),
    up_first: ("norm_mlp", (X, GAIN, UP, UP, DOWN)),
    checkpointed: ("norm_mlp", (X, GAIN, UP, UP, DOWN)),
    loss: ("linear_cross_entropy", (X, HEAD, TARGET)),
    shifted_loss: ("linear_cross_entropy", (X, HEAD, (CLASSES,), TARGET)),
}


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(BF16, marks=long)])
@pytest.mark.parametrize("function", FUSED)
def test_a_layer_is_one_call(function, dtype):
    kind, shapes = FUSED[function]
    ours = Rewritten(function, layers=True)
    reports = ours.check(*tensors(*shapes, dtype=dtype))
    assert ours.layer_reports[0].startswith("gemmsmith: fused 1 of 1 layers") and f"as {kind}" in ours.layer_reports[0]
    assert all("fused 0 of 0 products" in report for report in reports)


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16])
def test_the_default_epsilon_is_pytorchs(dtype):
    ours = Rewritten(lambda x, gain, up: F.linear(F.rms_norm(x, GAIN, gain), up), layers=True)
    x, gain, up = (x.detach() for x in tensors(X, GAIN, UP, dtype=dtype))
    torch.testing.assert_close(
        ours.compiled(x / 1024, gain, up), ours.function(x / 1024, gain, up), atol=0.01, rtol=0.02
    )
    assert "fused 1 of 1" in ours.layer_reports[0]


@pytest.mark.parametrize("function", [loss, *(pytest.param(x, marks=long) for x in (after_attention, shifted_loss))])
def test_under_autocast_for_any_number_of_rows(function):
    ours = Rewritten(torch.autocast("cpu", BF16)(function), layers=True, dynamic=True)
    for length in 6, 4:
        arguments = [x[:, :length].clone() if x.shape[:2] == X[:2] else x for x in tensors(*FUSED[function][1])]
        found, expected = (call(*arguments) for call in (ours.compiled, ours.function))
        leaves = [x for x in arguments if x.requires_grad]
        for x, y in zip(*((z, *torch.autograd.grad(z.square().sum(), leaves)) for z in (found, expected)), strict=True):
            assert x.dtype == y.dtype and (x - y).norm() < 0.02 * y.norm()
    assert len(ours.layer_reports) == 1 and "fused 1 of 1" in ours.layer_reports[0]


def shares_its_norm(x, gain, up):
    return F.linear(n := llama_norm(x, gain), up), n


def writes_in_between(x, gain, up):
    y = x.detach().clone()
    n = llama_norm(y, gain)
    y.mul_(y)
    return F.linear(n, up) + y.sum()


def feeds_its_own_weight(x, gain, up):
    n = llama_norm(x, gain)
    first = F.linear(n, up)
    return F.linear(n, up * first.mean())


def returns_its_logits(x, head, target):
    logits = F.linear(x, head)
    return F.cross_entropy(logits.flatten(0, 1), target.flatten()), logits


def weighs_classes(x, head, target):
    return F.cross_entropy(F.linear(x, head).flatten(0, 1), target.flatten(), head.detach()[:, 0].abs())


def has_soft_targets(x, head, _):
    return F.cross_entropy(F.linear(x[0], head), torch.full((6, CLASSES), 1 / CLASSES))


@pytest.mark.parametrize(
    ("function", "shapes", "reason"),
    [
        (shares_its_norm, (X, GAIN, UP), "output also reads"),
        (writes_in_between, (X, GAIN, UP), "nothing may move across mul_"),
        (feeds_its_own_weight, (X, GAIN, UP), "needs a result before"),
        (lambda x, gain: F.linear(n := llama_norm(x, gain), n), (UP, GAIN), "is also a weight"),
        (returns_its_logits, (X, HEAD, TARGET), "output also reads"),
        (weighs_classes, (X, HEAD, TARGET), "weights for the classes"),
        (has_soft_targets, (X, HEAD, TARGET), "a class for each token"),
    ],
)
def test_a_layer_is_left_with_its_reason(function, shapes, reason):
    assert reason in report_on(function, *tensors(*shapes))


def report_on(function, *arguments):
    reports = []

    def only_layers(module, _):
        reports.append(layer_pass.fuse_layers(module, (None, False, None), None))
        return module

    torch.compiler.reset()
    assert_same_results(torch.compile(function, backend=only_layers, fullgraph=True), function, *arguments)
    return reports[0]


def normed(scale):
    return lambda x, gain, up: F.linear(gain * scale(x), up)


LOOKALIKES = {
    "another axis": normed(lambda x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1)),
    "another power": normed(lambda x: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 0.1)),
    "another tensor": normed(lambda x: x.sin() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)),
    "an alpha": normed(lambda x: x * torch.add(x.pow(2).mean(-1, keepdim=True), 0.1, alpha=3).rsqrt()),
    "a rounding": normed(lambda x: (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)).bfloat16().float()),
    "a weight plus two": lambda x, gain, up: F.linear(llama_norm(x, gain) + 2, up),
    "some classes": lambda x, _, up: F.cross_entropy(F.linear(x[0], up)[:, :9, ...], torch.arange(6)),
    "split rows": lambda x, _, up: F.cross_entropy(F.linear(x[0], up).view(12, -1), torch.arange(12)),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_a_layer_is_none(name):
    assert report_on(LOOKALIKES[name], *tensors(X, GAIN, UP)) == ""


OTHER_ROTATIONS = {
    "backwards": functools.partial(rope, turn=lambda left, right: (right, -left)),
    "unturned": functools.partial(rope, turn=lambda left, right: (-left, right)),
    "by heads": functools.partial(rope, axis=2),
    "one table column": lambda y, cos, sin: rope(y, cos[..., :1], sin[..., :1]),
    "one table row": lambda y, cos, sin: rope(y, cos[:, :1], sin[:, :1]),
    "own tables": lambda y, cos, sin: rope(y, cos * 2, sin),
}


@pytest.mark.parametrize("name", OTHER_ROTATIONS)
def test_another_rotation_follows_the_call(name):
    report = report_on(functools.partial(rotated, rotate=OTHER_ROTATIONS[name]), *tensors(*ROTATED))
    assert "as norm_linear" in report and "RoPE" not in report


def test_tables_may_be_shared_with_other_steps():
    def function(x, gain, q, k):
        (cos, sin), n = (table.unsqueeze(1) for table in tables(x)), llama_norm(x, gain)
        heads = [by_heads(F.linear(n, weight)) for weight in (q, k)]
        return *(y * cos + torch.cat((-y[..., 4:], y[..., :4]), -1) * sin for y in heads), cos * x[0, 0, 0]

    assert "with RoPE" in report_on(function, *tensors(X, GAIN, UP, UP))


@pytest.mark.parametrize("has_break", [False, True])
def test_attention_may_write_to_its_arguments(has_break):
    def attend(q, k, v):
        return q.mul_(3), k.mul_(3), v.mul_(3)

    def function(*arguments):
        return (torch.compiler.disable(attend) if has_break else attend)(*rotated(*arguments))

    ours = Rewritten(function, layers=True, fullgraph=False)
    ours.check(*tensors(*ROTATED))
    assert "with RoPE" in ours.layer_reports[0]


def test_a_residual_that_is_added_in_place_is_left():
    def function(x, gain, up):
        h = x * 2
        return h.add_(F.linear(llama_norm(h, gain), up))

    assert "is written to" in report_on(function, *tensors(X, GAIN, (WIDTH, WIDTH), dtype=BF16))


def test_the_floats_of_a_module_are_guarded_under_dynamic_sizes():
    class Model(torch.nn.Module):
        epsilon, cap = 0.01, 0.5

        def forward(self, x, gain, up, head, target):
            logits = torch.tanh(F.linear(x, head) / self.cap) * self.cap
            n = gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.epsilon))
            return F.linear(n, up), F.cross_entropy(logits.flatten(0, 1), target.flatten())

    ours = Rewritten(model := Model(), layers=True, dynamic=True)
    for model.epsilon, model.cap in (0.01, 0.5), (0.3, 0.5), (0.3, 2.0):
        ours.check(*tensors(X, GAIN, UP, HEAD, TARGET))
        assert "fused 2 of 2" in ours.layer_reports[-1]


def test_an_activation_may_come_between_two_layers():
    def function(x, gain, gate, up):
        return F.gelu(F.linear(n := llama_norm(x, gain), gate)) * F.linear(n, up)

    assert "fused 1 of 1" in report_on(function, *tensors(X, GAIN, UP, UP))


def test_a_cap_with_another_factor_is_none():
    assert report_on(functools.partial(capped_loss, factor=2.0), *tensors(X, HEAD, TARGET)) == ""


@pytest.mark.parametrize("name", ["residual", "branch"])
def test_what_something_else_reads_stays_outside_the_call(name):
    def function(x, branch, out, gain, gate, up, down):
        h = x + (added := F.linear(branch, out))
        return up_first(h, gain, gate, up, down), h if name == "residual" else added

    assert "as norm_mlp" in report_on(function, *tensors(*AFTER_ATTENTION))


@pytest.mark.parametrize("architecture", ["qwen3", *(pytest.param(x, marks=long) for x in ("llama", "gemma", "phi3"))])
def test_a_model_of_transformers(architecture):
    pytest.importorskip("transformers")
    from support.checkpoints import tiny_model

    model, reports = tiny_model(architecture, num_hidden_layers=1).train(), []

    def only_layers(module, _):
        reports.append(layer_pass.fuse_layers(module, (None, False, None), None))
        return module

    def results(loss_of):
        names, parameters = zip(*model.named_parameters(), strict=True)
        return dict(zip(names, torch.autograd.grad(total := loss_of(TOKENS), parameters), strict=True)) | {
            "": total.detach()
        }

    def own_loss(tokens):
        return model(tokens, labels=tokens, use_cache=False).loss

    torch.compiler.reset()
    assert_same(results(torch.compile(own_loss, backend=only_layers, fullgraph=True)), results(own_loss))
    assert "fused 3 of 3 layers" in reports[0] and "with RoPE" in reports[0]


@pytest.mark.parametrize(
    ("option", "is_tuning", "times", "outcome"),
    [
        (None, False, None, None),
        (False, True, None, None),
        (True, True, None, "fused 1 of 1"),
        (None, True, (1, 2), "fused 1 of 1"),
        (None, True, (2, 1), "fused 0 of 1"),
    ],
)
def test_a_layer_is_taken_only_if_it_is_faster_or_asked_for(monkeypatch, option, is_tuning, times, outcome):
    monkeypatch.setattr(_tuning, "is_on", lambda: is_tuning)
    monkeypatch.setattr(layer_pass, "layer_contest", lambda *_: times)
    monkeypatch.setattr("gemmsmith.torch._compiler.compile_fx", lambda module, *_, **__: module)
    reports = []
    torch.compiler.reset()
    compiled = torch.compile(loss, backend=backend, options={"fuse_layers": option, "report": reports.append})
    assert_same_results(compiled, loss, *tensors(X, HEAD, TARGET))
    assert outcome in reports[0] if outcome else reports == []


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=long), ON_CUDA])
@pytest.mark.parametrize("option", [True, pytest.param(None, marks=long)])
def test_under_inductor(monkeypatch, option, device):
    monkeypatch.setattr(_tuning, "is_on", lambda: option is None)

    def function(*arguments):
        return *rotated(*arguments[:6]), loss(after_attention(*arguments[6:-2]), *arguments[-2:])

    reports, arguments = [], tensors(*ROTATED, *AFTER_ATTENTION, HEAD, TARGET, dtype=BF16, device=device)
    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, options={"fuse_layers": option, "report": reports.append})
    state = torch.get_rng_state()
    assert_same_results(compiled, function, *arguments)
    print(*reports, sep="\n")
    assert "fused 3 of 3 layers" in reports[0] if option else reports[0].count(" apart") >= 3
    assert state.equal(torch.get_rng_state())
