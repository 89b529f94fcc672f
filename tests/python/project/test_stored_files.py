"""What users stored with a release keeps opening. The samples in tests/formats are never changed, only added to.

tests/cpp/formats_test.cpp opens the tuning records and the cache's entries.
"""

import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith._cli import main

FORMATS = Path(__file__).parents[2] / "formats"
A, B = np.ones((2, 1), np.float32), np.arange(128, dtype=np.float32)[None] / 16


def sample(name):
    return gs.fuse((FORMATS / "epilogue" / name).read_text())


def test_epilogue_text_means_what_it_did():
    gate, up = np.minimum(B[0, :64] + 1, 7), np.minimum(B[0, 64:] + 1, 7)
    sigmoid = 1 / (1 + np.exp(-1.702 * gate))
    h, dz, squares = sample("gated.txt")(A, B, 1.0, 2.0)
    np.testing.assert_allclose(h[1].astype("float32"), gate * sigmoid * (up + 1), rtol=2**-8)
    np.testing.assert_allclose(dz[1, 64:], 2 * gate * sigmoid * (B[0, 64:] <= 6), rtol=1e-5)
    np.testing.assert_allclose(squares[1], [((gate * sigmoid * (up + 1)) ** 2).sum()], rtol=1e-5)

    chosen, greatest = sample("integers.txt")(A, B)
    assert (chosen[0, 9], chosen[0, 10], chosen[1, 9], chosen[1, 127], greatest) == (81 / 256, 1, 1, 6.25, 127 / 16)

    fp8, mx, rounded = sample("quantized.txt")(A, B, 5)
    assert (fp8.format, fp8.block, mx.format, fp8.scales[0, 0]) == ("float8_e4m3fn", (1, 128), "mxfp4", 2**-5)
    assert (rounded == B).all()


@pytest.mark.parametrize("file", sorted((FORMATS / "config").iterdir()), ids=lambda file: file.stem)
def test_config_names(file):
    a, w = np.ones((48, 1024), np.float16), np.ones((256, 1024), np.int8 if file.stem == "narrow" else np.float16)
    options = {"gather": np.arange(48)} if file.stem == "strategy" else {}
    plan = gs.explain(a, w.T, config=file.read_text(), arch="sm_90", **options)
    assert any(step.config.endswith(file.read_text()) for step in plan.steps)


@pytest.mark.usefixtures("nvrtc")
def test_a_list_of_problems(capsys):
    assert main(["warm", str(FORMATS / "problems.txt"), "--arch", "sm_90"]) == 0
    assert f"of {len((FORMATS / 'problems.txt').read_text().splitlines()) - 1} problem(s)" in capsys.readouterr().out


def test_a_comment_may_end_any_line_of_a_list(tmp_path, nvrtc):
    lines = (FORMATS / "problems.txt").read_text().splitlines()
    (tmp_path / "list").write_text("\n".join([lines[0], *(f"{x} # why" for x in lines if x.startswith("route"))]))
    assert main(["warm", str(tmp_path / "list"), "--arch", "sm_90"]) == 0


def test_saved_operands():
    torch = pytest.importorskip("torch")
    pytest.importorskip("gemmsmith.torch")
    saved = torch.load(FORMATS / "operands.pt")
    saved["concat"] = torch.load(FORMATS / "concat.pt")
    for name in ("quantized", "packed", "sparse", "concat"):
        assert gs.matmul(torch.eye(32, dtype=torch.bfloat16), saved[name]).float().equal(saved["real"].T)


def test_pickled_modules_and_functions():
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    saved = torch.load(FORMATS / "modules.pt", weights_only=False)
    assert len(saved["y"]) == 5 and saved["functions"][:3] == [gs.matmul, gs.moe, gs.quantize]
    for name, y in saved["y"].items():
        torch.testing.assert_close(saved[name](saved["x"]), y)
    assert saved["fused"](saved["x"], torch.eye(4)).equal(saved["x"].relu())


@pytest.mark.parametrize(
    "parse",
    [
        gs.fuse,
        lambda text: gs.matmul(A, B, config=text),
        lambda text: gs.explain(A, B, config=text, arch="sm_90"),
        lambda text: gs.matmul(A, B, activation=text),
    ],
)
@pytest.mark.parametrize("piece", ["(", "acc+", "hopper-"])
def test_huge_text_is_refused_quickly_and_briefly(parse, piece):
    text = piece * (2**24 // len(piece))
    tracemalloc.start()
    start = time.process_time()
    with pytest.raises(ValueError) as refusal:
        parse(text)
    seconds, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert seconds < 1 and peak < 2 * len(text) and len(str(refusal.value)) < 1000
