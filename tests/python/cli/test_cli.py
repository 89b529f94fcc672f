"""`gemmsmith bench`, `explain` and `doctor`, and the options that commands share."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from support.cli import ON_EACH_DEVICE, fails, succeeds

import gemmsmith as gs
from gemmsmith import _cli


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_doctor():
    report, text = json.loads(succeeds("doctor --json")), succeeds("doctor")
    assert report["version"] == gs.__version__
    assert any("NVRTC" in finding["subject"] for finding in report["findings"])
    for finding in report["findings"]:
        assert finding["subject"] in text
        assert finding["found"] or finding["remedy"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "required"),
        ("explain -m 8 -n 8 -k 8 --epilogue acc+c --input c=1e300", "too large for float32"),
        ("explain -m 8 -n 8 -k 8 --activation swiglu_oai", "needs limit=... as well. Call it in --epilogue"),
        ("bench -m 8 -n 8 -k 8 --activation swish", "swiglu. Write any other in the --epilogue of run"),
        ("bench -m 8 -n 8 -k 8 --offsets 0,9", "at most 8"),
        ("bench -m 8 -n 8 -k 8 --groups 2 --batch 2", "--batch"),
        ("explain -m 8 -n 8 -k 8 --k-groups 40000", "32768"),
        ("bench -m 8 -n 8 -k 8 --block-a 0x128", "1x128"),
        ("bench -m 8 -n 8 -k 8 --block-b row", "--dtype-b"),
        ("bench -m 8 -n 8 -k 8 --dtype e4m3 --block-a row --zero-point-a", "int8"),
        ("explain -m 8 -n 8 -k 256 --dtype e4m3 --block-a 1x32", "128"),
        ("bench -m 0 -n 8 -k 8", "'0'"),
        ("bench -m 8 -n 8 -k 8 --dtype int32", "int32"),
        ("bench -m 8 -n 8 -k 8 --config best", "best"),
        ("bench -m 2000000000 -n 8 -k 2000000", "memory"),
        ("explain -m 8 -n 8 -k 8 --arch sm_1", "sm_1"),
        ("explain -m 8 -n 8 -k 8 --epilogue acc+c --input c=rows", "shape"),
        ("explain -m 1 -n 1 -k 3 --dtype-b mxfp4", "-k is 3"),
        ("bench -m 1 -n 1 -k 32 --dtype-b mxfp4 --block-b 1x32", "blocks of 32x1"),
        ("bench -m 1 -n 1 -k 32 --dtype-b int4 --block-b 48x1", "Gx1 where G is a multiple of 32"),
    ],
)
def test_a_mistake_is_one_line(line, words):
    assert words in fails(line)


def test_every_activation_that_help_lists_works():
    names = re.search(r"NAME\s+one of (.*?)--", succeeds("explain --help"), re.DOTALL)[1].replace(",", " ").split()
    assert {"relu", "swiglu"} <= set(names)
    line = "explain -m 8 -n 8 -k 8 --arch cpu"
    for name in names:
        succeeds(f"{line} --activation {name}")
    succeeds(f"{line} --epilogue 'gate, up = halves(acc); return swiglu_oai(gate, up, limit=7)'")


def test_help_says_what_fast_allows():
    assert all(word in succeeds("bench --help") for word in ("tanh,", "tf32", "promoted"))


@pytest.mark.parametrize(
    ("text", "prefix"),
    [("gs.relu(acc)", "gs."), ("cast(acc, torch.float16)", "torch."), ("acc.T", None), ("acc + # gs.relu", None)],
)
def test_an_epilogue_with_a_modules_prefix(text, prefix):
    message = fails(f"explain -m 8 -n 8 -k 8 --epilogue '{text}'")
    assert message.count("epilogue") == 1
    assert f"leave out '{prefix}'" in message if prefix else "leave out" not in message


@ON_EACH_DEVICE
@pytest.mark.parametrize(
    "options",
    [
        "",
        "--dtype fp16 --out-dtype fp32 --layout-a column --layout-b row --layout-out column --bias",
        "--batch 3 --bias --activation swiglu --gate-layout pairs",
    ],
)
def test_bench(device, options):
    report = json.loads(succeeds(f"bench -m 72 -n 96 -k 136 --device {device} --json {options}"))
    assert report["device"].startswith(device)
    assert report["error_over_bound"] <= 1
    assert report["tflops"] * report["seconds"] * 1e12 == pytest.approx(2 * 72 * 96 * 136 * (report["batch"] or 1))
    forced = succeeds(f"bench -m 72 -n 96 -k 136 --device {device} --config {report['configs'][-1]} {options}")
    assert all(word in forced for word in ("passed", "TFLOP/s", "GB/s", report["configs"][-1]))


@pytest.mark.parametrize(
    ("device", "options", "products"),
    [
        ("cpu", "--groups 5 --gather 20 --bias --activation swiglu", 72 * 136),
        ("cpu", "--offsets 0,0,50,51,51 --layout-out column", 51 * 136),
        ("cpu", "--offsets 0,0", 0),
        ("cpu", "--k-groups 3 --gather 20 --layout-a column --layout-b row", 72 * 136),
        ("cpu", "--k-offsets 0,100,100 --bias", 72 * 100),
        ("cpu", "--gather 200 --batch 2", 2 * 72 * 136),
        pytest.param("cuda", "--groups 5 --gather 20 --bias", 72 * 136, marks=pytest.mark.gpu),
        pytest.param("cuda", "--k-offsets 0,99,99 --layout-a column --layout-b row", 72 * 99, marks=pytest.mark.gpu),
    ],
)
def test_bench_of_ragged_products(device, options, products):
    report = json.loads(succeeds(f"bench -m 72 -n 96 -k 136 --device {device} --json {options}"))
    assert report["error_over_bound"] <= 1
    assert report["tflops"] * report["seconds"] * 1e12 == pytest.approx(2 * 96 * products)


@pytest.mark.parametrize("options", ["--groups 4096 --gather 9", "--k-offsets 0,7,99 --gather 9"])
@pytest.mark.parametrize("arch", ["cpu", "sm_90"])
def test_explain_of_ragged_products(options, arch):
    line = f"explain -m 100000 -n 512 -k 512 --arch {arch} --json {options}"
    inputs = "--epilogue 's * acc + c' --per-group s --per-group c --input s=[e]:float32"
    assert json.loads(succeeds(f"{line} {inputs if '--groups' in options else '--bias'}"))["arch"] == arch


@pytest.mark.parametrize("options", ["", "--groups 3", "--k-groups 3"])
@pytest.mark.parametrize("factor", [1.02, np.nan])
def test_bench_does_not_time_a_wrong_result(monkeypatch, factor, options):
    download = _cli.bench.download
    monkeypatch.setattr(_cli.bench, "download", lambda buffer: (download(buffer) * factor).astype(ml_dtypes.bfloat16))
    assert "not timed" in fails(f"bench -m 72 -n 96 -k 136 --device cpu {options}")


def test_explain_needs_no_gpu_and_no_memory():
    line = (
        "explain -m 1048576 -n 1048576 -k 1048576 --arch sm_90 --epilogue 'alpha * acc + bias + s * c' "
        "--input alpha=0.5 --input s=[m,1]:float32 --input c=[m,n]"
    )
    report = json.loads(succeeds(f"{line} --json"))
    step = report["steps"][-1]
    assert (report["arch"], step["config"] in report["menu"]) == ("sm_90", True)
    assert step["source"].rstrip() in succeeds(line)
    brief = succeeds(f"{line} --brief")
    assert step["config"] in brief
    assert step["source"].rstrip() not in brief


EIGHT_BIT = [
    "--dtype e4m3 --block-a 1x128 --block-b 128x128 --activation swiglu --out-dtype e4m3 --block-out 1x128",
    "--dtype int8 --block-a row --zero-point-a --block-b column --bias",
    "--dtype e4m3 --block-a tensor --block-b tensor --precision fast --out-dtype fp32",
    "--dtype-b e4m3 --block-b 128x128 --groups 3 --gather 20 --bias",
    "--dtype int8",
    "--dtype e5m2 --batch 2 --block-b matrix --out-dtype e4m3 --layout-out column",
    "--dtype-b int8 --block-b 32x1 --out-dtype int8 --block-out tensor",
    "--dtype e4m3 --block-a row --offsets 0,30,31 --out-dtype int8 --block-out row",
]


@pytest.mark.parametrize(
    ("device", "options"),
    [*(("cpu", x) for x in EIGHT_BIT), *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in EIGHT_BIT[:4])],
)
def test_bench_of_eight_bit_products(device, options):
    assert "passed" in succeeds(f"bench -m 72 -n 512 -k 400 --device {device} {options}")


@pytest.mark.parametrize("options", EIGHT_BIT)
def test_bench_does_not_time_a_wrong_eight_bit_result(monkeypatch, options):
    download = _cli.bench.download
    monkeypatch.setattr(_cli.bench, "download", lambda x: np.flip(download(x), -1) if x.shape else download(x))
    assert "not timed" in fails(f"bench -m 72 -n 512 -k 400 --device cpu {options}")


@pytest.mark.parametrize(("arch", "options"), [*(("cpu", x) for x in EIGHT_BIT), ("sm_90", EIGHT_BIT[0])])
def test_explain_of_eight_bit_products(arch, options):
    report = json.loads(succeeds(f"explain -m 4096 -n 4096 -k 4096 --arch {arch} --json {options}"))
    assert (report["arch"], "quantize(" in report["epilogue"]) == (arch, "--block-out" in options)


def test_explain_for_the_cpu():
    assert json.loads(succeeds("explain -m 8 -n 8 -k 8 --bias --arch cpu --json"))["arch"] == "cpu"


@pytest.mark.parametrize(
    "options",
    [
        "--dtype-b mxfp4 --groups 2 --bias --batch-invariant",
        "--dtype-b mxfp4 --layout-b row --dtype-a mxfp4",
        "--dtype mxfp8 --out-dtype mxfp8 --activation relu",
        "--dtype-b mxfp8_e5m2 --dtype-a float16 --batch 2 --out-dtype mxfp4",
        "--dtype-b int4 --block-b 32x1 --zero-point-b --groups 2 --out-dtype nf4",
        "--dtype-b int4 --block-b column --dtype-a e4m3 --block-a row --out-dtype int4",
        "--dtype-b nvfp4 --dtype-a nvfp4 --batch 2",
        "--dtype-b nf4 --dtype-a float16 --pack-b",
        "--dtype-b int8 --block-b 32x1 --zero-point-b --pack-b",
    ],
)
def test_bench_and_explain_with_groups(options, monkeypatch):
    monkeypatch.setattr(_cli.bench._native, "measure", lambda *_: 1.0)
    report = json.loads(succeeds(f"bench -m 9 -n 40 -k 70 {options} --device cpu --json"))
    assert report["batch_invariant"] == ("--batch-invariant" in options)
    assert succeeds(f"explain -m 9 -n 40 -k 70 {options} --arch cpu")


@ON_EACH_DEVICE
@pytest.mark.parametrize("format", ["bfloat16", "mxfp4", "int4", "nvfp4", "nf4"])
def test_bench_with_a_packed_weight(format, device, monkeypatch):
    monkeypatch.setattr(_cli.bench._native, "measure", lambda *_: 1.0)
    problem = f"-m 9 -n 40 -k 96 --dtype-b {format} --layout-b row --pack-b"
    assert json.loads(succeeds(f"bench {problem} --device {device} --json"))["pack_b"]
    assert json.loads(succeeds(f"explain {problem} --arch cpu --json"))["workspace_bytes"] == 0


@pytest.mark.gpu
def test_bench_with_mx_on_a_gpu():
    assert "bfloat16 times mxfp4" in succeeds("bench -m 16 -n 512 -k 2880 --dtype-b mxfp4 --device cuda")
