"""torch.compile(backend="gemmsmith") from end to end."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from support.compiler import assert_close, assert_same_results  # noqa: E402
from support.models import SMALL_LLAMA, pretrained  # noqa: E402
from torch._dynamo.utils import counters  # noqa: E402
from torch._inductor.utils import fresh_cache  # noqa: E402

from gemmsmith import _tuning  # noqa: E402
from gemmsmith.torch._compiler import backend as gemmsmith_backend  # noqa: E402

F = torch.nn.functional
ON_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def tensors(device, *shapes, grad=False):
    torch.manual_seed(0)
    return [(torch.randn(shape, device=device) / 4).bfloat16().requires_grad_(grad) for shape in shapes]


def layer(x, w, bias):
    """It is all fused, so Inductor has no kernel to compile."""
    return F.silu(F.linear(x, w, bias))


def mlp(x, gate, up, down):
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def test_a_cached_graph_serves_any_rows_and_a_report_bypasses_it():
    reports = []
    with fresh_cache():
        for options, hits in (None, 0), (None, 1), ({"report": reports.append}, 1):
            torch.compiler.reset()
            compiled = torch.compile(layer, backend=gemmsmith_backend, dynamic=True, options=options)
            for rows in 24, 40:
                assert_same_results(compiled, layer, *tensors("cpu", (2, rows, 16), (32, 16), (32,)))
            assert counters["inductor"]["fxgraph_cache_hit"] == hits
    assert len(reports) == 1 and "fused 1 of 1" in reports[0]


@pytest.mark.parametrize(
    ("options", "message"), [({"report": True}, "must be a function"), ({"reprot": print}, "is not an option")]
)
def test_bad_options(options, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        torch.compile(lambda x: x + 1, backend=gemmsmith_backend, options=options)(torch.ones(1))


def test_the_entry_point_needs_no_import(tmp_path, request):
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    (metadata := tmp_path / "gemmsmith-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: gemmsmith\nVersion: 0\n")
    target = project["entry-points"]["torch_dynamo_backends"]["gemmsmith"]
    (metadata / "entry_points.txt").write_text(f"[torch_dynamo_backends]\ngemmsmith = {target}\n")
    program = """
import torch
f = torch.compile(lambda a: (a @ a).relu(), backend="gemmsmith")
with torch.profiler.profile() as profile:
    assert f(torch.eye(8)).equal(torch.eye(8))
assert any(event.name == "gemmsmith::compiled" for event in profile.events())
print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    for hits in "01" if request.config.option.long else "0":
        output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True)
        assert output.split()[-1] == hits


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.long), ON_CUDA])
def test_training_under_cuda_graphs(device):
    reports, earlier = [], []
    options = {"triton.cudagraphs": True, "report": reports.append, "post_grad_custom_post_pass": earlier.append}
    compiled = torch.compile(mlp, backend=gemmsmith_backend, options=options)
    arguments = tensors(device, (2, 128, 64), (256, 64), (256, 64), (64, 256), grad=True)
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_results(compiled, mlp, *arguments)
    assert "fused 3 of 3" in reports[0] and "fused 2 of 6" in reports[1] and len(earlier) == 2
    assert not counters["inductor"]["cudagraph_skips"] or device == "cpu"


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.long), ON_CUDA])
def test_a_fusion_competes_with_inductor(monkeypatch, device):
    monkeypatch.setattr(_tuning, "is_on", lambda: True)
    reports, arguments = [], tensors(device, (2, 128, 64), (256, 64), (256,))
    torch._dynamo.mark_dynamic(arguments[0], 1)
    compiled = torch.compile(layer, backend=gemmsmith_backend, options={"report": reports.append})
    state = torch.get_rng_state()
    torch.testing.assert_close(compiled(*arguments), layer(*arguments), atol=2e-2, rtol=2e-2)
    print(*reports)
    assert "against Inductor's" in reports[0] and state.equal(torch.get_rng_state())


@pytest.mark.parametrize(
    ("name", "layers"),
    [("openai-community/gpt2", 12), (SMALL_LLAMA, 3), pytest.param(SMALL_LLAMA, 30, marks=pytest.mark.long)],
)
def test_a_pretrained_model_gives_the_same_greedy_tokens(name, layers):
    pytest.importorskip("transformers")
    model, tokenizer = pretrained(name, num_hidden_layers=layers)
    prompt = tokenizer("The capital of France is", return_tensors="pt")

    def next_logits(tokens):
        return model(tokens, use_cache=False, logits_to_keep=1).logits

    def generate(step):
        tokens = prompt.input_ids.clone()
        for _ in range(12):
            torch._dynamo.mark_dynamic(tokens, 1)
            logits = step(tokens)
            tokens = torch.cat([tokens, logits.argmax(-1)], 1)
        return tokens.tolist(), logits

    reports = []
    compiled = torch.compile(next_logits, backend=gemmsmith_backend, options={"report": reports.append})
    with torch.no_grad():
        (tokens, logits), (eager_tokens, eager_logits) = generate(compiled), generate(next_logits)
    assert tokens == eager_tokens
    assert_close(logits, eager_logits, 1e-4)
    assert len(reports) == 1 and reports[0].count("\n  fused") >= 3 * layers
