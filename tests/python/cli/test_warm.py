"""Recording problems, and `gemmsmith warm`."""

import codecs
import json
import os
import re
import subprocess
import sys

import pytest
from support.mock import mock_gpu

import gemmsmith as gs
from gemmsmith._cli import main, warm_model

HEADER = "gemmsmith problems 1"
ROUTE = "route logits=bfloat16[8,4] ids=int32[8,2] weights=float32[8,2]"
PRODUCT = "product a=bfloat16[8,64] b=bfloat16[64,8] out0=bfloat16[8,8]"
NO_NVRTC = {"GEMMSMITH_NVRTC": "/no/libnvrtc.so"}
MIXTRAL = {
    "model_type": "mixtral",
    "torch_dtype": "bfloat16",
    "hidden_act": "silu",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 1000,
}
EVERY_CALL = """
import ml_dtypes, numpy as np, gemmsmith as gs
x, w = np.ones((8, 128), ml_dtypes.bfloat16), np.ones((128, 128), ml_dtypes.bfloat16)
q = gs.quantize(x, "int8", block=(1, -1), symmetric=False)
q.dequantize("float32")
gs.quantize(x, "float8_e4m3fn", scale=np.ones((), np.float32))
gs.matmul(q, gs.pack(gs.quantize(w, "int8", block=(-1, 1))))
gs.matmul(x, gs.quantize(w, "mxfp4").mT, precision="fast", max_sms=8)
gs.matmul(x, gs.pack(gs.quantize(w, "nvfp4").mT))
gs.quantize(w, "int4", symmetric=False).dequantize()
gs.matmul(x[:, 1:65], gs.concat([w[:64], w[64:]], -1), activation="swiglu", batch_invariant=True)
gs.matmul(x, gs.sparse24(w * np.tile(np.array([[1], [0]], w.dtype), (64, 1))))
gs.fuse(lambda acc, alpha, c: (gs.quantize(alpha * acc, "float8_e4m3fn", block=(1, 128)), acc + c))(x, w, 0.5, 3)
gs.matmul(x, w[None], bias=w[:1], offsets=np.array([0, 4], np.int32))
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python with a cache of the test's own."""

    def run(*arguments, status=0, **settings):
        own = {"PYTHONPATH": os.pathsep.join(sys.path), "GEMMSMITH_CACHE_DIR": str(tmp_path / "cache")}
        environment = os.environ | own | {"GEMMSMITH_EMULATE": ""} | settings
        line = [sys.executable, *arguments]
        done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture
def mock(tmp_path):
    return mock_gpu(tmp_path)


def warm(python, *arguments, **settings):
    return python("-m", "gemmsmith", "warm", "--arch", "sm_90", *arguments, **{"GEMMSMITH_CHECK": "0"} | settings)


@pytest.mark.usefixtures("nvrtc")
def test_a_warmed_process_needs_no_compiler(python, mock, tmp_path):
    for _ in range(2):
        python("-m", "support.deployed", "layer", "cpu", GEMMSMITH_RECORD="list")
    calls = [line.split()[0] for line in (tmp_path / "list").read_text().splitlines()]
    assert sorted(calls) == ["combine", "gemmsmith", *["product"] * 3, "quantize", "route", "sort_by_expert"]
    assert "needs NVRTC" in python("-m", "support.deployed", "layer", "cuda", status=1, **mock, **NO_NVRTC)
    warm(python, "list", "--sms", "40")
    output = python("-m", "support.deployed", "layer", "cuda", GEMMSMITH_RECORD="again", **mock, **NO_NVRTC)
    assert output.count("mock: launch") >= 7
    assert (tmp_path / "again").read_text() == (tmp_path / "list").read_text()


@pytest.mark.usefixtures("nvrtc")
def test_casts_and_a_steered_router_are_warmed(python, mock):
    python("-m", "support.deployed", "fp8", "cpu", GEMMSMITH_RECORD="list")
    warm(python, "list", "--sms", "40")
    output = python("-m", "support.deployed", "fp8", "cuda", **mock, **NO_NVRTC)
    assert output.count("mock: launch") >= 8


@pytest.mark.long
@pytest.mark.usefixtures("nvrtc")
def test_a_models_config_serves_any_number_of_tokens(python, mock, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL), encoding="utf-8-sig")
    warm(python, "--model", ".", "--max-tokens", "200", "--sms", "40")
    assert "mock: launch" in python("-m", "support.deployed", "model", "cuda", **mock, **NO_NVRTC)


@pytest.mark.long
@pytest.mark.usefixtures("nvrtc")
def test_every_kind_of_call_is_recorded_and_read_back(python, tmp_path):
    python("-c", EVERY_CALL, GEMMSMITH_RECORD="list")
    text = (tmp_path / "list").read_text()
    for word in (
        "\ndequantize",
        "\npack",
        "\nsparse24",
        "given=",
        "b2=",
        "positions=",
        "unaligned",
        "per_group",
        "=real",
    ):
        assert word in text
    assert f"of {text.count(chr(10)) - 1} problem(s)" in warm(python, "list")


@pytest.mark.gpu
def test_a_gpu_runs_what_was_warmed(python):
    findings = json.loads(python("-m", "gemmsmith", "doctor", "--json"))["findings"]
    arch, sms = re.search(
        r"(sm_\d+), (\d+) SMs", next(x["detail"] for x in findings if x["subject"] == "GPU 0")
    ).groups()
    python("-m", "support.deployed", "layer", "cpu", GEMMSMITH_RECORD="list")
    python("-m", "gemmsmith", "warm", "list", "--arch", arch, "--sms", sms)
    python("-m", "support.deployed", "layer", "cuda", **NO_NVRTC)


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lists_as_people_save_them(encoding, tmp_path, capsys):
    text = f"\r\n# Mine\r\n{HEADER} \r\n\r\n  {ROUTE}\t\r\n\ufeff{HEADER}\n{ROUTE}"
    (tmp_path / "list").write_bytes(text.encode(encoding))
    assert main(["warm", str(tmp_path / "list"), "--arch", "sm_90"]) == 0
    assert "the 1 kernel(s) of 1 problem(s)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "does not start with"),
        (ROUTE, "does not start with"),
        ("gemmsmith problems 2", "version '2'"),
        ("\udcff\udcfd", "is not text"),
        (f"{HEADER}\n\nsolve", "line 3: the call is 'solve'"),
        (f"{HEADER}\n{ROUTE} colour=red", "has no field 'colour'"),
        (f"{HEADER}\n{ROUTE} ids=int32[1]", "'ids' is there twice"),
        (f"{HEADER}\n{ROUTE} fast", "'fast' is no field"),
        (f"{HEADER}\n{ROUTE.replace('[8,4]', '[8,0]')}", "experts"),
        (f"{HEADER}\n{ROUTE.replace('[8,4]', '[8,4')}", "must be a type, a shape"),
        (f"{HEADER}\n{ROUTE.replace('[8,4]', '[-8,4]')}", "cannot be negative"),
        (f"{HEADER}\n{ROUTE.replace('[8,4]', f'[{2**62},4]')}", "2^59"),
        (f"{HEADER}\n{PRODUCT}", "'epilogue' is missing"),
        (f"{HEADER}\n{PRODUCT} max_sms=0 epilogue=acc", "'max_sms' is 0"),
        (f"{HEADER}\n{PRODUCT} epilogue=acc + bias", "line 2: product"),
        (f"{HEADER}\n{PRODUCT.replace('[64,8]', '[63,8]')} epilogue=acc", "63"),
        (f"{HEADER}\ncombine y_rows=float32[4] rows=int32[4] out=float32[4]", "'y_rows' is (4"),
        (f"{HEADER}\nquantize x=float32[4,4] out=int8[4] out.scales=float32[]", "the shape of 'x'"),
        pytest.param(f"{HEADER}\n{'x' * 2**19}", "line 2: it is longer", id="a long line"),
    ],
)
def test_a_bad_list_is_refused_with_the_cause(text, cause, tmp_path, capsys):
    (tmp_path / "list").write_text(text, errors="surrogateescape")
    assert main(["warm", str(tmp_path / "list"), "--arch", "sm_90"]) == 1
    assert cause in capsys.readouterr().err


def test_an_oversized_list_is_refused(tmp_path, capsys):
    with (tmp_path / "list").open("wb") as file:
        file.truncate(2**26 + 1)
    assert main(["warm", str(tmp_path / "list"), "--arch", "sm_90"]) == 1
    assert "longer than the limit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba"}, "'model_type' is \"mamba\""),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"torch_dtype": None}, "Add --dtype"),
        ({"hidden_size": True}, "'hidden_size' is true"),
        ({"vocab_size": None}, "'vocab_size' is missing"),
        ({"hidden_act": ["silu"]}, "'hidden_act' is"),
        ({"model_type": "llama", "hidden_act": None}, "'hidden_act' is missing"),
        ({"model_type": "gemma2", "hidden_act": None}, "'hidden_activation' is missing"),
        ({"model_type": "gpt2", "hidden_act": None}, "'activation_function' is missing"),
        ({"model_type": "gpt2", "hidden_size": None}, "'n_embd' is missing"),
        ({"model_type": "qwen3_moe", "num_local_experts": None}, "'num_experts' is missing"),
    ],
)
def test_a_bad_config_is_refused_with_the_cause(change, cause, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL | change))
    assert main(["warm", "--model", str(tmp_path), "--arch", "sm_90"]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("gelu", lambda gate, up: gs.gelu(gate) * up),
        *((name, "geglu") for name in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")),
        ("silu", "swiglu"),
    ],
)
@pytest.mark.parametrize(("kind", "layer"), [("llama", "up with its activation"), ("mixtral", "the experts")])
def test_a_gated_layer_has_the_models_activation(name, activation, kind, layer, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL | {"model_type": kind, "hidden_act": name}))
    lines = warm_model.layers_of(tmp_path, None)[layer](1)
    gate = gs.fuse(
        lambda acc: (getattr(gs, activation) if isinstance(activation, str) else activation)(*gs.halves(acc))
    )
    assert gate.text() in [line.partition("epilogue=")[2].replace("\\n", "\n") for line in lines]


@pytest.mark.long
@pytest.mark.usefixtures("nvrtc")
def test_a_cache_that_cannot_be_written_is_an_error(python, tmp_path):
    (tmp_path / "list").write_text(f"{HEADER}\n{ROUTE}")
    assert "could not be stored" in warm(python, "list", status=1, GEMMSMITH_CACHE_DIR="list")


@pytest.mark.long
def test_recording_adds_to_a_list_and_to_nothing_else(python, tmp_path):
    saved = codecs.BOM_UTF8 + f"{HEADER}\r\n{ROUTE}".encode()
    (tmp_path / "list").write_bytes(saved)
    python("-m", "support.deployed", "layer", "cpu", GEMMSMITH_RECORD="list")
    assert (tmp_path / "list").read_bytes().startswith(saved + b"\nproduct ")
    (tmp_path / "notes").write_text("mine")
    for path, cause in (("notes", "does not start with"), ("no/list", "cannot be written")):
        assert cause in python("-m", "support.deployed", "layer", "cpu", status=1, GEMMSMITH_RECORD=path)
    assert (tmp_path / "notes").read_text() == "mine"
