"""The parts of the benchmarks that decide what is published."""

import importlib
import inspect
import pkgutil
import shutil
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[3]
SETTING = {"hardware": "a test rig", "date": "2000-01-01", "gemmsmith": "0"}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def report(load):
    pytest.importorskip("matplotlib")
    return load("report")


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "docs").mkdir()
    for page in ("performance.md", "quantization.md"):
        shutil.copy(ROOT / "docs" / page, tmp_path / "docs")
    return tmp_path


def dense_result(results, **fields):
    rows = [
        results.Row("one", "x", 10, {"slow": 99, "fast": 20}),
        results.Row("two", "y", 10, {"fast": 9}, {"bare": 1}),
    ]
    return results.SuiteResult("dense", SETTING, rows, **fields)


def test_the_summary_takes_the_fastest_peer_and_the_geometric_mean(load):
    results, summary_of = load("results"), load("suites").summary_of
    assert summary_of(dense_result(results)) == "Mean 1.342, worst 0.900."
    assert summary_of(dense_result(results, partial=True)) == "Mean 1.342, worst 0.900. Some rows are missing."


def test_every_suite_has_its_workloads_and_a_place_on_its_page(load):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    for name, suite in load("suites").SUITES.items():
        assert inspect.isgeneratorfunction(pkgutil.resolve_name(suite.source)), name
        assert f"<!-- {name} -->" in (ROOT / suite.page).read_text()


def test_a_report_merges_runs_by_suite(load, report, checkout):
    results = load("results")
    first_call = results.SuiteResult("first-call", SETTING, [results.Row("plain", "z", 1.6e6)])
    for result in (dense_result(results), first_call):
        results.save([result], checkout / "run.json")
        report.publish([checkout / "run.json"], checkout)
    assert results.load(checkout / report.RESULTS) == [dense_result(results), first_call]
    page = (checkout / report.PAGE).read_text()
    assert "| two | 10.0 |  | 9.0 | 1.0 | 0.900 | `y` |" in page
    assert "Slowest 1.60 s." in page
    assert "0.90" in (checkout / report.CHART).read_text()


@pytest.mark.parametrize("fields", [{"partial": True}, {"failures": {"three": "wrong"}}])
def test_an_incomplete_run_is_not_published(load, report, checkout, fields):
    results = load("results")
    results.save([dense_result(results, **fields)], checkout / "run.json")
    with pytest.raises(SystemExit, match="lacks some rows"):
        report.publish([checkout / "run.json"], checkout)


def test_the_published_page_follows_from_the_committed_results(load, report, checkout):
    report.publish([path for path in [ROOT / report.RESULTS] if path.exists()], checkout)
    for page in {suite.page for suite in load("suites").SUITES.values()}:
        assert (checkout / page).read_text() == (ROOT / page).read_text()


def test_a_wrong_contender_is_caught(load):
    torch = pytest.importorskip("torch")
    verify = load("verify")
    a = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected, out = a.float() @ a.float(), a @ a
    verify.verify({"right": lambda: a @ a}, (), expected)
    for contender in (lambda: a[:, 1:] @ a[1:], lambda: out):
        with pytest.raises(verify.WrongResultError, match="are wrong"):
            verify.verify({"wrong": contender}, (), expected, out)


def test_a_row_that_misses_one_expert_is_caught(load):
    torch = pytest.importorskip("torch")
    verify = load("verify")
    terms = torch.randn(8, 500, 64, generator=torch.Generator().manual_seed(0))
    result = terms.bfloat16().sum(0)
    assert verify.wrong_rows(result, terms.sum(0)) == 0
    result[7] -= terms[0, 7]
    assert verify.wrong_rows(result, terms.sum(0)) == 64


@pytest.fixture
def tiny_suites(load, monkeypatch):
    """The suites at small sizes on the CPU, with made-up times and with no compiler."""
    torch = pytest.importorskip("torch")
    timing, experts = load("timing"), load("expert_suites")

    def times(contenders, argument_sets, *, beside=None, **_):
        for contender in contenders.values():
            contender(*argument_sets[-1])
        if beside:
            beside()
        return {name: 10.0 if name in ("gemmsmith", "gemmsmith int4") else 15.0 for name in contenders}

    def scaled_mm(a, b, a_scales, b_scales, *, out_dtype, use_fast_accum):
        def real(x, scales):
            scales = torch.atleast_2d(scales)
            rows, columns = (size // count for size, count in zip(x.shape, scales.shape, strict=True))
            return x.float() * scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)

        return (real(a, a_scales) @ real(b, b_scales)).to(out_dtype)

    def sparse_mm(weight, b, *, transpose_result, alg_id, split_k, split_k_mode):
        return (weight @ b).T if transpose_result else weight @ b

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch, "_cslt_compress", torch.clone)
    monkeypatch.setattr(torch, "_cslt_sparse_mm", sparse_mm)
    search = SimpleNamespace(mm_search=lambda *_: (0, 1, -1, 1))
    monkeypatch.setattr(torch._C, "_cusparselt", search, raising=False)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    monkeypatch.setattr(timing, "time_on_gpu", times)
    monkeypatch.setattr(timing, "time_eagerly", lambda contenders, arguments, **_: times(contenders, [arguments]))
    monkeypatch.setattr(timing, "peak_bytes", lambda *_: 2**20)
    monkeypatch.setattr(load("workloads"), "GPU", "cpu")
    monkeypatch.setattr(load("grouped_suites"), "SHAPES", [(4, 16, 32, 48)])
    sizes = {
        "SIZES": [32],
        "ALONE_SHAPES": [(8, 32, 32)],
        "HIDDEN": 64,
        "INNER": 96,
        "BUSY_TOKENS": 48,
        "TF32_TOKENS": 9,
    }
    for name, value in sizes.items():
        monkeypatch.setattr(load("setup_suites"), name, value)
    monkeypatch.setattr(load("expert_peers"), "triton_kernels_layers", lambda _: {})
    for name in experts.MODELS:
        monkeypatch.setitem(experts.MODELS, name, experts.Model(64, 32, 8, 2))
    monkeypatch.setattr(experts, "TOKENS", 24)
    sizes = {"SHAPES": [(32, 128, 256)], "DEEPSEEK": experts.Model(128, 128, 4, 2), "TOKENS": 24}
    for name, value in sizes.items():
        monkeypatch.setattr(load("eight_bit_suites"), name, value)
    sizes = {"MATRIX": (16, 256), "PRODUCT": (16, 256, 256), "ERROR_SIDE": 16, "ERROR_DEPTHS": [256]}
    for name, value in sizes.items():
        monkeypatch.setattr(load("quantize_suites"), name, value)
    sizes = {name: [(2, 128, 256)] for name in ("SHAPES", "FP8_SHAPES", "INVARIANT_SHAPES")}
    for name, value in (sizes | {"SIDE": 64, "HEIGHTS": [1, 9], "INVARIANT_TOKENS": [3]}).items():
        monkeypatch.setattr(load("decode_suites"), name, value)
    sizes = {name: [(64, 256)] for name in ("WEIGHTS", "SETUP_WEIGHTS", "SWEEP_WEIGHTS")}
    for name, value in (sizes | {name: [2, 65] for name in ("HEIGHTS", "GRADIENT_HEIGHTS", "SWEEP_HEIGHTS")}).items():
        monkeypatch.setattr(load("narrow_suites"), name, value)
    monkeypatch.setattr(load("narrow_expert_suite"), "BATCHES", {1: 2, 40: 2})
    for name in ("humming", "vllm"):
        monkeypatch.setitem(sys.modules, name, None)
    sizes = {
        "WIDTH": 64,
        "BERT_WIDTH": 64,
        "BERT_LAYERS": 1,
        "BERT_BATCHES": [1],
        "_times_from_cpp": lambda: defaultdict(float),
    }
    for name, value in sizes.items():
        monkeypatch.setattr(load("host_suites"), name, value)
    shape = load("shapes").Shape
    monkeypatch.setattr(load("fp32_suite"), "LARGE", [shape(64, 48, 32, "mn")])
    monkeypatch.setattr(load("shape_suites"), "ODD_SHAPES", [shape(8, 33, 16)])
    sizes = {"SHAPES": [(2, 64, 64)], "FUSED_SIDE": 32, "_configs": load("workloads").configs}
    for name, value in (sizes | {"_times": lambda contenders, sets, _: times(contenders, sets)}).items():
        monkeypatch.setattr(load("cpu_suites"), name, value)
    monkeypatch.setattr(load("loss_suite"), "SHAPES", [(1100, 131, 32)])
    layers = {"tiny": (experts.Model(128, 128, 4, 2), 96, "block:always")}
    for name, value in {"SHAPE": (64, 96, 128), "SMALL_SHAPES": [(64, 96, 128)], "LAYERS": layers}.items():
        monkeypatch.setattr(load("fp8_training_suites"), name, value)
    monkeypatch.setattr(load("serving_suites"), "ONE_TOKEN_MODELS", {"tiny": experts.Model(64, 32, 512, 10)})
    monkeypatch.setattr(load("sparse_suite"), "SHAPES", [(2, 32, 64)])
    monkeypatch.setattr(timing, "MAX_ARGUMENT_SETS", 2)
    monkeypatch.setitem(sys.modules, "reader", SimpleNamespace(read=len))
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda *_: None)
    return load("suites").SUITES


@pytest.mark.parametrize(
    ("suite", "expected"),
    [
        ("grouped", "Mean 1.500, worst 1.500."),
        ("grouped-k", "| torch._grouped_mm µs | ratio |"),
        ("moe-prefill", "worst 1.500. The peer is torch.compile, since triton_kernels is not installed."),
        ("moe-train", "| ratio | gemmsmith MiB | torch.compile MiB |"),
        ("loss", "| three bare products µs | ratio | gemmsmith MiB | torch.compile MiB |"),
        ("moe-scaling", "| 1.5 | 1 | 1 | 0.67 | 0.10 |"),
        ("fp8-row", "| 32×128×256, fast | 10.0 |"),
        ("fp8-block", "| torch._scaled_mm µs | ratio |"),
        ("int8-row", "| torch.compile µs | ratio |"),
        ("grouped-fp8", "| torch._grouped_mm in bf16 µs | ratio |"),
        ("moe-fp8", "1.50 times the speed of gemmsmith in bf16"),
        ("fp8-linear", "| 64×96×128, block | 10.0 |"),
        ("fp8-linear-sizes", "For tensor: mean 1.500, worst 1.500."),
        ("moe-train-fp8", "| ratio | gemmsmith MiB | gemmsmith in bf16 MiB |"),
        ("moe-one-token", "| reading at 3.1 TB/s µs | only reading µs |"),
        ("decode", "| only reading µs | share of reading | ratio |"),
        ("decode-fp8", "Mean 1.500, worst 1.500."),
        ("moe-decode", "| gpt-oss-20b, T=32 | 10.0 |"),
        ("four-bit-formats", "For int4 with zero points: mean 0.667, worst 0.667."),
        ("four-bit-setups", "For int4 without gs.pack: mean 0.667"),
        ("four-bit-invariant", "from 1.00 to 1.50 times as long"),
        ("four-bit-gradient", "| 65×256×64, int4 | 10.0 |"),
        ("narrow-8", "| cuBLAS µs | cuBLASLt µs | only reading µs | share of reading | ratio |"),
        ("sparse", "| gemmsmith dense µs | ratio |"),
        ("odd-of-aligned", "| with N rounded up to 64 µs | cuBLAS µs | ratio |"),
        ("fp32-large", "| ratio | gemmsmith error | cuBLAS error |"),
        ("rows", "(rows.svg)"),
        ("invariance", "from 0.67 to 0.67 times as long"),
        ("quantize", "| GB/s | copy µs | separate µs |"),
        ("error", "| quantizing, K=256 | sums, K=256 |"),
        ("busy", "| MLP, 48 tokens | 10.0 |"),
        ("tf32-switch", "| PyTorch µs | ratio |"),
        ("host-wide", "| PyTorch µs | from C++ µs | ratio |"),
        ("host-autograd", "| MLP, forward and backward |"),
        ("backend-eager", "| Inductor µs | ratio |"),
        ("cpu", "With narrow weights: mean 1.500, worst 1.500."),
        ("schedule", "| config=static µs | ratio |"),
    ],
    ids=lambda text: "table" if " " in text else text,
)
def test_a_suite_runs_and_is_published(load, tiny_suites, report, checkout, suite, expected):
    assert expected in published(load, checkout, measured(load, suite))


@pytest.fixture
def tiny_models(load, tiny_suites, monkeypatch):
    pytest.importorskip("peft")
    pytest.importorskip("torch").manual_seed(0)
    data, suites = load("model_data"), load("model_suites")
    for name, (kind, _, is_tied) in data.ARCHITECTURES.items():
        monkeypatch.setitem(data.ARCHITECTURES, name, (kind, (128, 256, 4, 4, 32), is_tied))
    monkeypatch.setattr(data, "WEIGHT_DEVIATION", 0.08)
    sizes = {"DECODE_LAYERS": 1, "DECODE_BATCHES": [3], "CONTEXT": 9, "PROMPT": 3, "NEW_TOKENS": 4, "VOCABULARY": 100}
    sizes |= {"SMALL_TRAINING": (1, 2, 20), "LORA_TRAINING": (1, 2, 20), "GENERATE_LAYERS": {suites.QWEN3: 1}}
    sizes |= {"SMALL_LAYERS": 1, "SIZES": [(2, 20)]}
    for name, value in (sizes | {"TRAINING": dict.fromkeys(suites.TRAINING, (1, 2, 20))}).items():
        monkeypatch.setattr(suites, name, value)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    for name, value in {"STEPS": 2, "BATCH": 2, "LENGTH": 16, "SIZES": sizes, "HELD_OUT_EVERY": 10_000}.items():
        monkeypatch.setattr(load("convergence_suite"), name, value)
    return suites


@pytest.mark.parametrize(
    ("suite", "expected"),
    [
        ("model-decode", "For fp8: mean 1.500, worst 1.500. For int4: mean 1.500"),
        ("model-generate", "| 1 layers of Qwen3-0.6B, fp8 | 2.5 | 3.8 | 1.500 |"),
        ("model-train", "| ratio | gemmsmith MiB | transformers MiB | torch.compile MiB |"),
        ("model-train-fp8", "| Llama-3-8B, block | 10.0 |"),
        ("fp8-convergence", "| held-out loss | above bf16 |"),
        ("model-train-small", "| transformers µs | ratio |"),
        ("model-lora", "| peft µs | ratio |"),
        ("model-sizes", "| training at 2×20, fp16 | 10.0 |"),
        ("model-others", "| Phi-3-mini at batch 1, bf16 | 10.0 |"),
    ],
    ids=lambda text: "table" if " " in text else text,
)
def test_a_suite_of_whole_models_runs_and_is_published(load, tiny_models, report, checkout, suite, expected):
    assert expected in published(load, checkout, measured(load, suite))


@pytest.mark.parametrize("suite", ["model-decode", "model-generate", "model-train-small", "model-lora"])
def test_a_model_that_forgets_a_norms_weight_is_caught(load, tiny_models, monkeypatch, suite):
    def forgetful(model, **_):
        norm = model.get_decoder().layers[0].post_attention_layernorm
        norm.weight.data = norm.weight.new_ones(norm.weight.shape)
        return model

    monkeypatch.setattr(tiny_models, "swapped", forgetful)
    with pytest.raises(load("verify").WrongResultError, match="gemmsmith: the relative error"):
        measured(load, suite)


def measured(load, suite, **options):
    workloads = load("suites").SUITES[suite].workloads(load("workloads").Options(**options))
    return load("results").SuiteResult(suite, SETTING, [measure(name) for name, measure in workloads])


def published(load, checkout, result):
    report, suite = load("report"), result.suite
    load("results").save([result], checkout / "run.json")
    markers = (f"<!-- {name} -->\n<!-- /{name} -->\n" for name in ("chart", f"{suite}-chart", suite))
    (checkout / report.PAGE).write_text("".join(markers))
    report.publish([checkout / "run.json"], checkout)
    return (checkout / load("suites").SUITES[suite].page).read_text()


def set_peer(load, monkeypatch, name, product):
    """`product` takes x and the real (N, K) weight."""
    suites = load("narrow_suites")
    side = replace(suites.FOUR_BIT_PEERS[name], prepare=lambda weight, _: lambda x, _: product(x, weight.real))
    monkeypatch.setitem(suites.FOUR_BIT_PEERS, name, side)


def linear(x, w):
    return (x.float() @ w.T).bfloat16()


def test_a_peer_with_no_time_is_named_and_the_others_go_on(load, tiny_suites, report, checkout, monkeypatch):
    set_peer(load, monkeypatch, "Marlin MXFP4", linear)
    set_peer(load, monkeypatch, "Machete int4", lambda x, w: linear(x, w.roll(1, 1)))
    set_peer(load, monkeypatch, "PyTorch int4", lambda x, w: linear(x, w.T))
    page = published(load, checkout, measured(load, "four-bit", without="Humming int4"))
    assert "For int4: mean 1.500, worst 1.500. For MXFP4: mean 1.000, worst 1.000." in page
    assert "Humming int4 has no time in 4 of 4 rows (left out on request)." in page
    assert "Marlin int4 has no time in 4 of 4 rows (vllm is not installed)." in page
    assert "Machete int4 has no time in 4 of 4 rows (WrongResultError" in page
    assert "PyTorch int4 has no time in 2 of 4 rows (RuntimeError" in page


def test_a_sweep_of_four_bit_weights_has_a_line_for_each_format(load, tiny_suites, report, checkout, monkeypatch):
    set_peer(load, monkeypatch, "Marlin int4", linear)
    assert "(four-bit-rows.svg)" in published(load, checkout, measured(load, "four-bit-rows", without="PyTorch"))
    chart = (checkout / "docs/four-bit-rows.svg").read_text()
    for line in ("gemmsmith int4", "gemmsmith MXFP4", "the fastest peer", "only reading the weight"):
        assert line in chart


def test_a_suite_whose_peers_are_all_absent_is_shown_but_not_published(load, tiny_suites, report, checkout):
    result = measured(load, "four-bit-experts")
    assert [list(row.context) for row in result.rows] == [["without gs.pack", "only reading"], ["without gs.pack"]]
    summary = load("suites").summary_of(result)
    assert summary.startswith("No peer was timed.")
    assert "triton_kernels has no time in 2 of 2 rows (triton_kernels is not installed)." in summary
    with pytest.raises(SystemExit, match="have no peer's time"):
        published(load, checkout, result)


def test_a_wrong_result_of_ours_fails_its_row(load, tiny_suites, monkeypatch):
    data = load("narrow_data")
    monkeypatch.setitem(data.LEVELS, "nf4", tuple(level / 8 for level in range(-7, 9)))
    with pytest.raises(RuntimeError, match="gemmsmith NF4: WrongResultError"):
        measured(load, "four-bit-formats")


def test_a_skewed_routing_gives_a_tenth_of_the_experts_most_slots(load, monkeypatch):
    pytest.importorskip("torch").manual_seed(0)
    monkeypatch.setattr(load("workloads"), "GPU", "cpu")
    for model in load("expert_suites").MODELS.values():
        ids = model.skewed_ids(2000)
        busiest = ids.flatten().bincount().topk(-(-model.experts // 10)).values
        assert float(busiest.sum() / ids.numel()) == pytest.approx(0.8, abs=0.02)
        assert ids.sort().values.diff().all()


def test_contenders_take_turns_and_inputs_rotate(load):
    pytest.importorskip("torch")
    calls = []
    contenders = {name: lambda index, name=name: calls.append(f"{name}{index}") for name in "ab"}
    assert set(load("timing").time_on_host(contenders, [(0,), (1,)], calls=2, rounds=1)) == {"a", "b"}
    assert " ".join(calls) == "a0 a1 b0 b1 b0 b1 a0 a1 a0 a1 b0 b1"
