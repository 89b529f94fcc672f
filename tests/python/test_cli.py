"""The `gemmsmith` command, on files as people save them."""

import errno
import json
import os
import pathlib
import shlex
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

import gemmsmith as gs
from gemmsmith import _cli

A = np.arange(35, dtype=np.float32).reshape(5, 7) % 5 - 2
B = np.arange(56, dtype=np.float32).reshape(7, 8) % 3 - 1
BIAS = np.arange(8, dtype=np.float32) - 4
Z = A @ B
TWO_OUTPUTS = "--epilogue 'return acc, -acc'"
ON_EACH_DEVICE = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def in_a_folder_of_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, array in {"a": A, "b": B, "bias": BIAS}.items():
        np.save(name, array)
    tensors = {"x": A, "mlp.up:weight": B.T, "mlp.bias": BIAS}
    save_file({key: x.astype(ml_dtypes.bfloat16, order="C") for key, x in tensors.items()}, "model.safetensors")


def folder_contents():
    return {path: path.read_bytes() for path in pathlib.Path().rglob("*") if path.is_file()}


@pytest.fixture
def succeeds(capsys):
    """Runs a command line, and returns what it printed."""

    def run(line):
        capsys.readouterr()
        status = _cli.main(shlex.split(line))
        printed = capsys.readouterr()
        assert (status, printed.err) == (0, "")
        return printed.out

    return run


@pytest.fixture
def fails(capsys):
    """Runs a command line that must fail with one line and change no file, and returns that line."""

    def run(line):
        before = folder_contents()
        try:
            status = _cli.main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        assert status in (1, 2)
        assert (printed.out, printed.err.count("\n")) == ("", 1)
        assert folder_contents() == before
        return printed.err

    return run


def test_doctor(succeeds):
    report, text = json.loads(succeeds("doctor --json")), succeeds("doctor")
    assert report["version"] == gs.__version__
    assert any("NVRTC" in finding["subject"] for finding in report["findings"])
    for finding in report["findings"]:
        assert finding["subject"] in text
        assert finding["found"] or finding["remedy"]


@ON_EACH_DEVICE
def test_a_process_of_its_own_needs_no_framework(device, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pathlib.Path(gs.__file__).parents[1]), prepend=os.pathsep)
    line = f"run a.npy b.npy -o y.npy --dtype fp16 --device {device}"
    command = [sys.executable, "-X", "importtime", "-m", "gemmsmith", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "cupy"}
    assert f"computed on {device}" in done.stdout
    assert_array_equal(np.load("y.npy"), Z.astype(np.float16), strict=True)


@ON_EACH_DEVICE
def test_a_linear_layer_from_a_checkpoint(succeeds, device):
    succeeds(
        "run model.safetensors:x model.safetensors:mlp.up:weight --transpose-b --bias model.safetensors:mlp.bias "
        f"--activation relu -o y.safetensors:y --device {device}"
    )
    assert_array_equal(load_file("y.safetensors")["y"], np.maximum(Z + BIAS, 0).astype(ml_dtypes.bfloat16), strict=True)


@ON_EACH_DEVICE
def test_ragged_rows_with_a_gather_and_a_bias_per_group(succeeds, device):
    w, bias = np.stack([B, 2 * B, -B]), np.stack([BIAS, 0 * BIAS, 3 * BIAS])
    for name, array in {"w": w, "bias": bias, "rows": np.array([4, 0, 2**40, 4, 1, 3], np.uint64)}.items():
        np.save(name, array)
    succeeds(
        f"run a.npy w.npy --offsets 0,3,3,5 --gather rows.npy --bias bias.npy --dtype bf16 --device {device} -o y.npy"
    )
    expected = [Z[4] + BIAS, Z[0] + BIAS, BIAS, 3 * BIAS - Z[4], 3 * BIAS - Z[1], 0 * BIAS]
    assert_array_equal(np.load("y.npy"), expected)


def test_ragged_k_with_an_input_and_a_sum_per_group(succeeds):
    np.save("scale", np.array([2.0, 5.0, -1.0]))
    succeeds(
        "run a.npy b.npy --k-offsets 0,2,2,6 --gather=-1,3,6,6,0,1,2 --input s=scale.npy --per-group s "
        "-o y.safetensors --epilogue 'return s * acc, sum(acc, axis=0, per_group=True)'"
    )
    acc = np.stack([A[:, [3]] @ B[1:2], 0 * Z, A[:, [6, 6, 0, 1]] @ B[2:6]])
    results = load_file("y.safetensors")
    assert_array_equal(results["out0"], acc * np.array([2, 5, -1])[:, None, None])
    assert_array_equal(results["out1"], acc.sum(1))


@pytest.mark.parametrize("dtype", [">f4", "<f8", ">f8", "i1", ">i2", "i8", "f2", np.longdouble, ml_dtypes.bfloat16])
@pytest.mark.parametrize("order", ["C", "F"])
def test_arrays_as_people_save_them(succeeds, dtype, order):
    for name, array in {"a": A, "b": B, "bias": Z}.items():
        np.save(name, array.astype(dtype, order=order))
    succeeds("run a.npy b.npy --bias bias.npy --dtype float32 -o y.npy")
    assert_array_equal(np.load("y.npy"), 2 * Z, strict=True)


def test_batches_vectors_and_empty_arrays(succeeds):
    for a, b in ((np.asfortranarray(np.stack([A, -A])), B), (A[0], B[:, 0]), (A[:0], B), (A[:, :0], B[:0])):
        np.save("a", a)
        np.save("b", b)
        succeeds("run a.npy b.npy -o y.npy")
        assert_array_equal(np.load("y.npy"), a @ b, strict=True)


def test_bfloat16_goes_into_npy_as_float32(succeeds):
    np.save("a", A.T)
    assert "bfloat16, stored as float32" in succeeds("run a.npy b.npy --transpose-a --dtype bf16 -o y.npy")
    assert_array_equal(np.load("y.npy"), Z, strict=True)


def test_an_epilogue_file_with_inputs_and_two_outputs(succeeds):
    text = "\ufeff# größer\r\nz = alpha * acc + bias\r\n\r\nreturn z, cast(relu(z), float16)\r\n"
    pathlib.Path("f.txt").write_bytes(text.encode())
    line = "run a.npy b.npy --epilogue-file f.txt --input bias=bias.npy --input alpha=-0.5"
    succeeds(f"{line} -o z.npy -o y.safetensors")
    succeeds(f"{line} -o both.safetensors")
    both = load_file("both.safetensors")
    for z, y in ((np.load("z.npy"), load_file("y.safetensors")["out1"]), (both["out0"], both["out1"])):
        assert_array_equal(z, BIAS - Z / 2, strict=True)
        assert_array_equal(y, np.maximum(z, 0).astype(np.float16), strict=True)


@pytest.mark.parametrize("name", ["my résultat", "a:b=c", "$(x) 'y'", "x" * 240, os.fsdecode(b"caf\xe9")])
@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
def test_odd_paths(succeeds, name, suffix):
    os.mkdir(name)
    path = shlex.quote(f"{name}/{name}{suffix}")
    succeeds(f"run a.npy b.npy -o {path}")
    succeeds(f"run a.npy b.npy --epilogue 'acc + c' --input c={path} -o {path}")
    succeeds(f"run a.npy b.npy --bias {path} -o y.npy")
    assert_array_equal(np.load("y.npy"), 3 * Z)
    assert os.listdir(name) == [name + suffix]


def test_writing_through_a_link_keeps_the_link_and_the_mode(succeeds):
    os.chmod("bias.npy", 0o600)
    os.symlink("bias.npy", "y.npy")
    succeeds("run a.npy b.npy -o y.npy")
    assert os.path.islink("y.npy")
    assert os.stat("bias.npy").st_mode & 0o777 == 0o600
    assert_array_equal(np.load("bias.npy"), Z)


@pytest.mark.parametrize("first", ["bias.npy", "new.npy"])
@pytest.mark.parametrize("step", ["write", "rename"])
def test_a_failure_at_the_second_result_takes_back_the_first(fails, monkeypatch, step, first):
    replace, calls = pathlib.Path.replace, []

    def fsync(descriptor):
        calls.append(descriptor)
        if step == "write" and len(calls) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    def replace_all_but_the_second(path, target):
        if target.name == "second.npy":
            raise OSError(errno.ENOSPC, "No space left on device", str(target))
        return replace(path, target)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(pathlib.Path, "replace", replace_all_but_the_second)
    assert "second.npy: No space left" in fails(f"run a.npy b.npy {TWO_OUTPUTS} -o {first} -o second.npy")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_files_that_are_not_arrays_of_numbers(fails):
    np.save("pickle", np.array([MakesAFolder()]), allow_pickle=True)
    np.save("complex", B.astype(np.complex64))
    np.savez("archive", B)
    pathlib.Path("empty.npy").touch()
    pathlib.Path("cut.npy").write_bytes(pathlib.Path("b.npy").read_bytes()[:-4])
    pathlib.Path("header.npy").write_bytes(pathlib.Path("b.npy").read_bytes().replace(b"(7, 8)", b"(7, 8 "))
    pathlib.Path("cut.safetensors").write_bytes(pathlib.Path("model.safetensors").read_bytes()[:-4])
    save_file({"w": B.astype(np.complex64)}, "complex.safetensors")
    os.mkdir("folder")
    for name in set(os.listdir()) - {"a.npy", "b.npy", "bias.npy"}:
        assert name in fails(f"run a.npy {name} -o y.npy")
    assert not os.path.exists("unpickled")


def test_conversions_are_asked_for_and_never_overflow(fails):
    np.save("b", B.astype(np.float64) * 1e6)
    assert "--dtype" in fails("run a.npy b.npy -o y.npy")
    assert "too large for float16" in fails("run a.npy b.npy -o y.npy --dtype float16")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "required"),
        ("run a.npy b.npy", "--out"),
        ("run a.npy missing.npy -o y.npy", "missing.npy: No such file"),
        ("run a.npy a.npy -o y.npy", "(5, 7)"),
        ("run a.npy model.safetensors:w -o y.npy", "mlp.bias"),
        ("run model.safetensors:x b.npy -o y.npy", "--dtype"),
        ("run a.npy bias.npy --transpose-b -o y.npy", "two axes"),
        ("run a.npy b.npy -o y.txt", "must end in"),
        ("run a.npy b.npy -o nowhere/y.npy", "no folder"),
        ("run a.npy b.npy -o model.safetensors:y", "would lose"),
        (f"run a.npy b.npy {TWO_OUTPUTS} -o y.npy", "number of outputs is 2"),
        (f"run a.npy b.npy {TWO_OUTPUTS} -o y.npy -o ./y.npy", "twice"),
        ("run a.npy b.npy -o y.npy --epilogue 'acc + c'", "--input c="),
        ("run a.npy b.npy -o y.npy --epilogue 'acc + c' --input d=1", "'d'"),
        ("run a.npy b.npy -o y.npy --epilogue 'glue(acc)'", "glue"),
        ("run a.npy b.npy -o y.npy --epilogue acc --bias 1", "--bias"),
        ("run a.npy b.npy -o y.npy --input c=1", "--epilogue"),
        ("run a.npy b.npy -o y.npy --activation swish", "swish"),
        ("run a.npy b.npy -o y.npy --device tpu", "tpu"),
        ("run a.npy b.npy -o y.npy --device cuda:99 --dtype bf16", "gemmsmith run: "),
        ("run a.npy b.npy -o y.npy --offsets 0,5", "(7, 8)"),
        ("run a.npy b.npy -o y.npy --offsets 0,5 --k-offsets 0,7", "not allowed with"),
        ("run a.npy b.npy -o y.npy --offsets bias.npy", "vector of integers"),
        ("run a.npy b.npy -o y.npy --gather 0,,1", "integers with commas"),
        ("run a.npy b.npy -o y.npy --k-offsets 7", "E + 1"),
        ("run a.npy b.npy -o y.npy --k-offsets 1,7", "1 at position 0"),
        ("run a.npy b.npy -o y.npy --k-offsets 0,4,3,7", "3 at position 2"),
        ("run a.npy b.npy -o y.npy --k-offsets 0,8", "at most 7"),
        ("run a.npy b.npy -o y.npy --k-offsets 0,7 --per-group c", "inputs are: none"),
        ("run a.npy b.npy -o y.npy --k-offsets 0,7 --bias 2 --per-group bias", "the number 2"),
        ("run a.npy b.npy -o y.npy --bias bias.npy --per-group bias", "no groups"),
        ("bench -m 8 -n 8 -k 8 --offsets 0,9", "at most 8"),
        ("bench -m 8 -n 8 -k 8 --groups 2 --batch 2", "--batch"),
        ("explain -m 8 -n 8 -k 8 --k-groups 40000", "32768"),
        ("run a.npy b.npy -o y.npy --scale-a 2", "--dtype-a"),
        ("run a.npy b.npy -o y.npy --dtype int8 --zero-point-a 2", "no int8 values"),
        ("run a.npy b.npy -o y.npy --dtype e4m3 --scale-a bias.npy", "a.npy does not fit --scale-a"),
        ("run a.npy b.npy -o y.npy --block-out row", "--out-dtype"),
        ("run a.npy b.npy -o y.npy --block-out row --out-dtype int8 --epilogue acc", "quantize("),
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
    ],
)
def test_a_mistake_is_one_line(fails, line, words):
    assert words in fails(line)


@ON_EACH_DEVICE
@pytest.mark.parametrize(
    "options",
    [
        "",
        "--dtype fp16 --out-dtype fp32 --layout-a column --layout-b row --layout-out column --bias",
        "--batch 3 --bias --activation swiglu --gate-layout pairs",
    ],
)
def test_bench(succeeds, device, options):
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
def test_bench_of_ragged_products(succeeds, device, options, products):
    report = json.loads(succeeds(f"bench -m 72 -n 96 -k 136 --device {device} --json {options}"))
    assert report["error_over_bound"] <= 1
    assert report["tflops"] * report["seconds"] * 1e12 == pytest.approx(2 * 96 * products)


@pytest.mark.parametrize("options", ["--groups 4096 --gather 9", "--k-offsets 0,7,99 --gather 9"])
@pytest.mark.parametrize("arch", ["cpu", "sm_90"])
def test_explain_of_ragged_products(succeeds, options, arch):
    line = f"explain -m 100000 -n 512 -k 512 --arch {arch} --json {options}"
    inputs = "--epilogue 's * acc + c' --per-group s --per-group c --input s=[e]:float32"
    assert json.loads(succeeds(f"{line} {inputs if '--groups' in options else '--bias'}"))["target"] == arch


@pytest.mark.parametrize("options", ["", "--groups 3", "--k-groups 3"])
@pytest.mark.parametrize("factor", [1.02, np.nan])
def test_bench_does_not_time_a_wrong_result(fails, monkeypatch, factor, options):
    download = _cli.bench.download
    monkeypatch.setattr(_cli.bench, "download", lambda buffer: (download(buffer) * factor).astype(ml_dtypes.bfloat16))
    assert "not timed" in fails(f"bench -m 72 -n 96 -k 136 --device cpu {options}")


def test_explain_needs_no_gpu_and_no_memory(succeeds):
    line = (
        "explain -m 1048576 -n 1048576 -k 1048576 --arch sm_90 --epilogue 'alpha * acc + bias + s * c' "
        "--input alpha=0.5 --input s=[m,1]:float32 --input c=[m,n]"
    )
    report = json.loads(succeeds(f"{line} --json"))
    step = report["steps"][-1]
    assert (report["target"], step["config"] in report["menu"]) == ("sm_90", True)
    assert step["source"].rstrip() in succeeds(line)
    brief = succeeds(f"{line} --brief")
    assert step["config"] in brief
    assert step["source"].rstrip() not in brief


E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


@pytest.mark.parametrize("dtype", [E4M3, E5M2, np.int8])
def test_eight_bit_files(succeeds, dtype):
    np.save("b", np.asfortranarray(B.astype(dtype)))
    np.save("bytes", B.astype(dtype).view(np.uint8) if dtype != np.int8 else B.astype(np.int64))
    save_file({"other": BIAS, "w": B.astype(dtype)}, "w.safetensors")
    for b in ("b.npy", "w.safetensors:w", f"bytes.npy --dtype-b {np.dtype(dtype)}", "b.npy --dtype float32"):
        succeeds(f"run a.npy {b} -o y.npy")
        assert_array_equal(np.load("y.npy"), Z, strict=True)
    pathlib.Path("cut.npy").write_bytes(pathlib.Path("b.npy").read_bytes()[:-4])
    assert _cli.main(["run", "a.npy", "cut.npy", "-o", "y.npy"]) == 1


@ON_EACH_DEVICE
def test_a_checkpoint_with_block_scales(succeeds, device):
    rng = np.random.default_rng(0)
    x, w = rng.integers(-2, 3, (5, 300)), rng.integers(-2, 3, (144, 300))
    scales = rng.integers(1, 5, (2, 3)).astype(np.float32) / 4
    np.save("x", x.astype(np.float64))
    save_file({"weight": w.astype(E4M3), "weight_scale_inv": scales}, "w.safetensors")
    succeeds(
        "run x.npy w.safetensors:weight --transpose-b --scale-b w.safetensors:weight_scale_inv --block-b 128x128 "
        f"--dtype bfloat16 --out-dtype float32 -o y.npy --device {device}"
    )
    assert_array_equal(np.load("y.npy"), x @ (w * np.kron(scales, np.ones((128, 128)))[:144, :300]).T)


@pytest.mark.parametrize("transposed", [False, True])
def test_vectors_of_scales_and_zero_points_never_lie_along_k(succeeds, transposed):
    arrays = {"a": A.astype(np.int8), "b": B.astype(np.int8), "s": np.arange(8) / 4, "z": np.arange(5)}
    for name, array in arrays.items():
        np.save(name, array.T if transposed else array)
    flags = "--transpose-a --transpose-b" * transposed
    succeeds(f"run a.npy b.npy {flags} --scale-a 0.5 --zero-point-a z.npy --scale-b s.npy --out-dtype fp32 -o y.npy")
    assert_array_equal(np.load("y.npy"), (A - arrays["z"][:, None]) / 2 @ (B * arrays["s"]))
    succeeds(f"run a.npy b.npy {flags} -o y.npy")
    assert_array_equal(np.load("y.npy"), Z.astype(np.int32), strict=True)


def test_a_vector_of_scales_fits_a_square_weight(succeeds):
    w, scales = np.arange(16, dtype=np.int8).reshape(4, 4), np.arange(1, 5) / 4
    for name, array in {"x": np.eye(4, dtype=np.int8), "w": w, "s": scales}.items():
        np.save(name, array)
    for flag, b in (("", w), ("--transpose-b", w.T)):
        succeeds(f"run x.npy w.npy {flag} --scale-b s.npy --out-dtype fp32 -o y.npy")
        assert_array_equal(np.load("y.npy"), b * scales)


def test_floats_are_quantized_to_an_eight_bit_type(succeeds):
    np.save("a", A * 1000)
    for flags in ("--dtype e4m3", "--dtype-a e5m2 --block-a row", "--dtype int8 --scale-a 500 --block-b column"):
        succeeds(f"run a.npy b.npy {flags} --out-dtype float32 -o y.npy")
        np.testing.assert_allclose(np.load("y.npy"), Z * 1000, atol=0.01)


@pytest.mark.parametrize(("out", "scales"), [("y.npy", "y_scale.npy"), ("y.safetensors:y", "y.safetensors:y_scale")])
def test_a_quantized_result_is_the_next_operand(succeeds, out, scales):
    np.save("eye", np.eye(8, dtype=np.float32))
    assert scales in succeeds(f"run a.npy b.npy --bias bias.npy --out-dtype e4m3 --block-out 1x4 -o {out}")
    succeeds(f"run {out} eye.npy --dtype-a e4m3 --scale-a {scales} --block-a 1x4 --out-dtype fp32 -o z.npy")
    np.testing.assert_allclose(np.load("z.npy"), Z + BIAS, rtol=2**-4)


def test_quantized_outputs_of_an_epilogue(succeeds):
    text = "return quantize(acc, int8, block=(1, -1), symmetric=False), acc, quantize(acc, float8_e5m2, scale=2)"
    succeeds(f"run a.npy b.npy --epilogue '{text}' --out-dtype float16 -o q.safetensors -o z.npy -o f.npy")
    q = load_file("q.safetensors")
    assert (q["out0"].dtype, np.load("z.npy").dtype) == (np.int8, np.float16)
    assert np.all(np.abs((q["out0"] - q["out0_zero_point"]) * q["out0_scale"] - Z) <= q["out0_scale"])
    assert_array_equal(np.load("f.npy"), (Z / 2).astype(E5M2).view(np.uint8))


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
def test_bench_of_eight_bit_products(succeeds, device, options):
    assert "passed" in succeeds(f"bench -m 72 -n 512 -k 400 --device {device} {options}")


@pytest.mark.parametrize("options", EIGHT_BIT)
def test_bench_does_not_time_a_wrong_eight_bit_result(fails, monkeypatch, options):
    download = _cli.bench.download
    monkeypatch.setattr(_cli.bench, "download", lambda x: np.flip(download(x), -1) if x.shape else download(x))
    assert "not timed" in fails(f"bench -m 72 -n 512 -k 400 --device cpu {options}")


@pytest.mark.parametrize(("arch", "options"), [*(("cpu", x) for x in EIGHT_BIT), ("sm_90", EIGHT_BIT[0])])
def test_explain_of_eight_bit_products(succeeds, arch, options):
    report = json.loads(succeeds(f"explain -m 4096 -n 4096 -k 4096 --arch {arch} --json {options}"))
    assert (report["target"], "quantize(" in report["epilogue"]) == (arch, "--block-out" in options)


def test_explain_for_the_cpu(succeeds):
    assert json.loads(succeeds("explain -m 8 -n 8 -k 8 --bias --arch cpu --json"))["target"] == "cpu"


E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def mx_values(values, scales):
    """Of blocks along the last axis."""
    if values.dtype == np.uint8:
        values = E2M1[np.stack([values % 16, values // 16], -1)].reshape(*scales.shape[:-1], -1)
    return values.astype(np.float64) * (2.0 ** (scales - 127.0)).repeat(32, -1)[..., : values.shape[-1]]


@pytest.fixture
def mx_files():
    """Saves x and an MXFP4 checkpoint of two experts, and returns their real values."""
    rng = np.random.default_rng(0)
    x, blocks = rng.integers(-2, 3, (6, 64)).astype(np.float32), rng.integers(0, 256, (2, 40, 2, 16), np.uint8)
    scales = rng.integers(126, 129, (2, 40, 2), np.uint8)
    np.save("x", x)
    save_file({"blocks": blocks, "scales": scales}, "mx.safetensors")
    return x, mx_values(blocks, scales)


@ON_EACH_DEVICE
def test_run_reads_an_mxfp4_checkpoint(succeeds, mx_files, device):
    x, w = mx_files
    succeeds(
        "run x.npy mx.safetensors:blocks --scale-b mx.safetensors:scales --transpose-b --dtype bfloat16 "
        f"--offsets 0,2,6 --batch-invariant --out-dtype float32 --device {device} -o y.npy"
    )
    assert_array_equal(np.load("y.npy"), np.vstack([x[:2] @ w[0].T, x[2:] @ w[1].T]))


def test_run_reads_the_mx_types_of_safetensors(succeeds, mx_files):
    x, w = mx_files
    parts = load_file("mx.safetensors")
    header = {
        "w": {"dtype": "F4", "shape": [2, 40, 64], "data_offsets": [0, 2560]},
        "s": {"dtype": "F8_E8M0", "shape": [2, 40, 2], "data_offsets": [2560, 2720]},
    }
    text = json.dumps(header).encode()
    contents = len(text).to_bytes(8, "little") + text + parts["blocks"].tobytes() + parts["scales"].tobytes()
    pathlib.Path("typed.safetensors").write_bytes(contents)
    succeeds("run x.npy typed.safetensors:w --scale-b typed.safetensors:s --transpose-b -o y.npy")
    assert_array_equal(np.load("y.npy"), x @ w.swapaxes(1, 2))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "mxfp8_e5m2"])
@pytest.mark.parametrize("transposes", [False, True])
def test_run_quantizes_to_mx_along_k(succeeds, mx_files, format, transposes):
    x, w = mx_files
    w = w[0] * 2.0 ** (np.arange(40)[:, None] % 2 * 40)  # Blocks along N would lose every other column.
    np.save("w", w if transposes else w.T)
    options = f"{'--transpose-b' * transposes} --dtype-a mxfp8 --dtype-b {format} --out-dtype float32 --device cpu"
    succeeds(f"run x.npy w.npy {options} -o y.npy")
    assert_array_equal(np.load("y.npy"), x @ w.T)


def test_run_writes_mx_results_that_it_reads_back(succeeds, mx_files):
    x, w = mx_files
    np.save("w", w[0].T)
    np.save("eye", np.eye(40, dtype=np.float32))
    succeeds("run x.npy w.npy --dtype float32 --out-dtype mxfp8 -o h.npy")
    stored = mx_values(np.load("h.npy").view(ml_dtypes.float8_e4m3fn), np.load("h_scale.npy"))
    np.testing.assert_allclose(stored, x @ w[0].T, rtol=2**-4)
    succeeds("run h.npy eye.npy --dtype-a mxfp8 --scale-a h_scale.npy --out-dtype float32 -o y.npy")
    assert_array_equal(np.load("y.npy"), stored)


@pytest.mark.parametrize(
    "options",
    [
        "--dtype-b mxfp4 --groups 2 --bias --batch-invariant",
        "--dtype-b mxfp4 --layout-b row --dtype-a mxfp4",
        "--dtype mxfp8 --out-dtype mxfp8 --activation relu",
        "--dtype-b mxfp8_e5m2 --dtype-a float16 --batch 2 --out-dtype mxfp4",
    ],
)
def test_bench_and_explain_with_mx(succeeds, options, monkeypatch):
    monkeypatch.setattr(_cli.bench._native, "measure", lambda *_: 1.0)
    report = json.loads(succeeds(f"bench -m 9 -n 40 -k 70 {options} --device cpu --json"))
    assert report["batch_invariant"] == ("--batch-invariant" in options)
    assert succeeds(f"explain -m 9 -n 40 -k 70 {options} --arch cpu")


@pytest.mark.gpu
def test_bench_with_mx_on_a_gpu(succeeds):
    assert "bfloat16 times mxfp4" in succeeds("bench -m 16 -n 512 -k 2880 --dtype-b mxfp4 --device cuda")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run x.npy mx.safetensors:blocks --dtype-b mxfp4 -o y.npy", "--scale-b must name a file"),
        ("run x.npy mx.safetensors:blocks --dtype-b mxfp4 --scale-b 2 -o y.npy", "--scale-b must name a file"),
        ("run x.npy x.npy --scale-b mx.safetensors:scales -o y.npy", "holds float32, and no MX values"),
        ("run x.npy x.npy --dtype-b mxfp8 --block-b row -o y.npy", "1x32 or 32x1"),
        ("run x.npy x.npy --dtype-b mxfp8 --zero-point-b 1 -o y.npy", "no zero points"),
        ("run a.npy b.npy --out-dtype mxfp8 --epilogue acc -o y.npy", "Write quantize(value, mxfp8)"),
        ("run a.npy b.npy --out-dtype mxfp8 --block-out row -o y.npy", "blocks of 1x32"),
        ("run a.npy b.npy --k-offsets 0,7 --batch-invariant -o y.npy", "batch_invariant"),
        ("explain -m 1 -n 1 -k 3 --dtype-b mxfp4", "-k is 3"),
        ("bench -m 1 -n 1 -k 32 --dtype-b mxfp4 --block-b 1x32", "blocks of 32x1"),
    ],
)
def test_mx_errors(fails, mx_files, line, message):
    assert message in fails(line)
