"""`gemmsmith run`, on files as people save them."""

import errno
import json
import os
import pathlib
import resource
import shlex
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from formats.test_four_bit import checkpoint
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file
from support.cli import ON_EACH_DEVICE, fails, outcome, succeeds
from support.four_bit import FOUR_BIT

import gemmsmith as gs
from gemmsmith import _cli

A = np.arange(35, dtype=np.float32).reshape(5, 7) % 5 - 2
B = np.arange(56, dtype=np.float32).reshape(7, 8) % 3 - 1
BIAS = np.arange(8, dtype=np.float32) - 4
Z = A @ B
TWO_OUTPUTS = "--epilogue 'return acc, -acc'"


@pytest.fixture(autouse=True)
def in_a_folder_of_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, array in {"a": A, "b": B, "bias": BIAS}.items():
        np.save(name, array)
    tensors = {"x": A, "mlp.up:weight": B.T, "mlp.bias": BIAS}
    save_file({key: x.astype(ml_dtypes.bfloat16, order="C") for key, x in tensors.items()}, "model.safetensors")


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
def test_a_linear_layer_from_a_checkpoint(device):
    succeeds(
        "run model.safetensors:x model.safetensors:mlp.up:weight --transpose-b --bias model.safetensors:mlp.bias "
        f"--activation relu -o y.safetensors:y --device {device}"
    )
    assert_array_equal(load_file("y.safetensors")["y"], np.maximum(Z + BIAS, 0).astype(ml_dtypes.bfloat16), strict=True)


@ON_EACH_DEVICE
def test_ragged_rows_with_a_gather_and_a_bias_per_group(device):
    w, bias = np.stack([B, 2 * B, -B]), np.stack([BIAS, 0 * BIAS, 3 * BIAS])
    for name, array in {"w": w, "bias": bias, "rows": np.array([4, 0, 2**40, 4, 1, 3], np.uint64)}.items():
        np.save(name, array)
    succeeds(
        f"run a.npy w.npy --offsets 0,3,3,5 --gather rows.npy --bias bias.npy --dtype bf16 --device {device} -o y.npy"
    )
    expected = [Z[4] + BIAS, Z[0] + BIAS, BIAS, 3 * BIAS - Z[4], 3 * BIAS - Z[1], 0 * BIAS]
    assert_array_equal(np.load("y.npy"), expected)


def test_ragged_k_with_an_input_and_a_sum_per_group():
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
def test_arrays_as_people_save_them(dtype, order):
    for name, array in {"a": A, "b": B, "bias": Z}.items():
        np.save(name, array.astype(dtype, order=order))
    succeeds("run a.npy b.npy --bias bias.npy --dtype float32 -o y.npy")
    assert_array_equal(np.load("y.npy"), 2 * Z, strict=True)


def test_batches_vectors_and_empty_arrays():
    for a, b in ((np.asfortranarray(np.stack([A, -A])), B), (A[0], B[:, 0]), (A[:0], B), (A[:, :0], B[:0])):
        np.save("a", a)
        np.save("b", b)
        succeeds("run a.npy b.npy -o y.npy")
        assert_array_equal(np.load("y.npy"), a @ b, strict=True)


def test_bfloat16_goes_into_npy_as_float32():
    np.save("a", A.T)
    assert "bfloat16, stored as float32" in succeeds("run a.npy b.npy --transpose-a --dtype bf16 -o y.npy")
    assert_array_equal(np.load("y.npy"), Z, strict=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_an_epilogue_file_with_inputs_and_two_outputs(encoding):
    text = "# größer\r\nz = alpha * acc + bias\r\n\r\nreturn z, cast(relu(z), float16)\r\n"
    pathlib.Path("f.txt").write_bytes(text.encode(encoding))
    line = "run a.npy b.npy --epilogue-file f.txt --input bias=bias.npy --input alpha=-0.5"
    succeeds(f"{line} -o z.npy -o y.safetensors")
    succeeds(f"{line} -o both.safetensors")
    both = load_file("both.safetensors")
    for z, y in ((np.load("z.npy"), load_file("y.safetensors")["out1"]), (both["out0"], both["out1"])):
        assert_array_equal(z, BIAS - Z / 2, strict=True)
        assert_array_equal(y, np.maximum(z, 0).astype(np.float16), strict=True)


@pytest.mark.parametrize("name", ["my résultat", "a:b=c", "$(x) 'y'", "x" * 240, os.fsdecode(b"caf\xe9")])
@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
def test_odd_paths(name, suffix):
    os.mkdir(name)
    path = shlex.quote(f"{name}/{name}{suffix}")
    succeeds(f"run a.npy b.npy -o {path}")
    succeeds(f"run a.npy b.npy --epilogue 'acc + c' --input c={path} -o {path}")
    succeeds(f"run a.npy b.npy --bias {path} -o y.npy")
    assert_array_equal(np.load("y.npy"), 3 * Z)
    assert os.listdir(name) == [name + suffix]


def test_writing_through_a_link_keeps_the_link_and_the_mode():
    os.chmod("bias.npy", 0o600)
    os.symlink("bias.npy", "y.npy")
    succeeds("run a.npy b.npy -o y.npy")
    assert os.path.islink("y.npy")
    assert os.stat("bias.npy").st_mode & 0o777 == 0o600
    assert_array_equal(np.load("bias.npy"), Z)


@pytest.mark.parametrize("first", ["bias.npy", "new.npy"])
@pytest.mark.parametrize("step", ["write", "rename"])
def test_a_failure_at_the_second_result_takes_back_the_first(monkeypatch, step, first):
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


@pytest.mark.parametrize("out", ["y.npy", "y.safetensors"])
def test_a_write_that_runs_out_of_room_gives_the_cause(out):
    np.save("a", np.tile(A, (400, 1)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    try:
        message = fails(f"run a.npy b.npy -o {out} --device cpu")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"{out}: {os.strerror(errno.EFBIG)}" in message


@pytest.mark.parametrize(
    ("arguments", "argument"),
    [
        ("k_scale.npy b.npy", "a"),
        ("a.npy b.npy --dtype-b int8 --scale-b k_scale.npy", "--scale-b"),
        ("a.npy b.npy --dtype-a int8 --zero-point-a ./k_scale.npy", "--zero-point-a"),
        ("a.npy b.npy --bias link.npy", "--bias"),
        ("a.npy b.npy --gather here/k_scale.npy", "--gather"),
    ],
)
def test_a_results_scales_never_replace_an_input(arguments, argument):
    np.save("k_scale", BIAS)
    os.symlink("k_scale.npy", "link.npy")
    os.symlink("k_scale.npy", "other_scale.npy")
    os.symlink(".", "here")
    for out in ("k.npy", "other.npy"):
        assert f"({argument}). Choose another" in fails(f"run {arguments} --out-dtype int8 --block-out row -o {out}")


def test_nor_do_its_zero_points_or_a_key():
    np.save("k_zero_point", BIAS)
    save_file({"k_scale": BIAS}, "k.safetensors")
    line = "run a.npy b.npy --epilogue 'quantize(acc + c, int8, block=(1, -1), symmetric=False)'"
    assert "zero points would go to 'k_zero_point.npy'" in fails(f"{line} --input c=k_zero_point.npy -o k.npy")
    for source in ("k.safetensors", "k.safetensors:k_scale"):
        assert "(--input c)" in fails(f"{line} --input c={source} -o k.safetensors:k")
    save_file({"k": BIAS}, "k.safetensors")
    succeeds(f"{line} --input c=k.safetensors -o k.safetensors:k")


def test_parts_of_an_earlier_result_are_kept_and_pointed_out():
    for _ in range(2):
        succeeds("run a.npy b.npy --epilogue 'quantize(acc, int8, symmetric=False)' -o y.npy")
    for flags, left in (("--out-dtype int8 --block-out row", ["zero_point"]), ("", ["scale", "zero_point"])):
        status, _, err = outcome(f"run a.npy b.npy {flags} -o y.npy")
        named = [line.removeprefix("gemmsmith run: note: ").split()[0] for line in err.splitlines()]
        assert (status, named) == (0, [f"y_{part}.npy" for part in left])
        assert all(map(os.path.exists, named))
    assert "y_scale.npy" not in outcome("run a.npy b.npy --bias y_scale.npy -o y.npy")[2]


def test_a_list_from_a_pipe_or_from_a_tensor_of_any_name():
    source, sink = os.pipe()
    os.write(sink, b"4\n1\n")
    os.close(sink)
    save_file({"rows": np.array([4, 1])}, "rows.st")
    with open("rows", "wb") as file, open(source, "rb"):
        np.save(file, np.array([4, 1]))
        file.flush()
        for rows in (f"/dev/fd/{source}", "rows.st", "rows", "'[4, 1]'"):
            succeeds(f"run a.npy b.npy --gather {rows} -o y.npy")
            assert_array_equal(np.load("y.npy"), Z[[4, 1]])


@pytest.mark.parametrize("number", ["-1e-3", "-.5E+2", "-5.", "-inf", "3.4028235e38"])
def test_numbers_in_every_form(number):
    succeeds(f"run a.npy b.npy --bias {number} --gather -1,0 -o y.npy")
    assert_array_equal(np.load("y.npy"), np.stack([0 * Z[0], Z[0]]) + np.float32(number))


@pytest.mark.parametrize("name", ["ep.txt", "formula", "missing.txt"])
def test_a_file_given_as_an_epilogues_text(name):
    for existing in ("ep.txt", "formula"):
        pathlib.Path(existing).write_text("gs.relu(acc)")
    assert "use --epilogue-file" in fails(f"run a.npy b.npy --epilogue {name} -o y.npy")
    message = fails("run a.npy b.npy --epilogue-file ep.txt -o y.npy")
    assert message.startswith("gemmsmith run: ep.txt: ") and "leave out 'gs.'" in message


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_files_that_are_not_arrays_of_numbers():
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


def test_conversions_are_asked_for_and_never_overflow():
    np.save("b", B.astype(np.float64) * 1e6)
    assert "--dtype" in fails("run a.npy b.npy -o y.npy")
    assert "float16. Choose --dtype float32" in fails("run a.npy b.npy -o y.npy --dtype float16")
    assert "float16. Choose --dtype-b float32" in fails("run a.npy b.npy -o y.npy --dtype-b float16")
    for dtype in ("float16", "float32", "e4m3", "mxfp8"):
        np.save("b", B.astype(np.float64) * 1e300)
        message = fails(f"run a.npy b.npy -o y.npy --dtype {dtype}")
        assert message.startswith("gemmsmith run: b is b.npy") and "Scale them down" in message


@pytest.mark.parametrize("value", ["big.npy", "long.npy", "1e300", "-1e999"])
@pytest.mark.parametrize("flags", ["--bias ", "--epilogue acc+c --input c=", "--dtype-b int8 --scale-b "])
def test_inputs_and_scales_never_overflow(flags, value):
    np.save("big", np.full(8, 1e300))
    np.save("long", np.full(8, np.finfo(np.longdouble).max))
    message = fails(f"run a.npy b.npy -o y.npy {flags}{value}")
    assert f" is {value}, which" in message and "too large for float32" in message


def test_infinities_and_nans_are_taken_as_they_are():
    bias = np.array([np.inf, -np.inf, np.nan, 0] * 2)
    np.save("bias", bias)
    succeeds("run a.npy b.npy --bias bias.npy -o y.npy")
    assert_array_equal(np.load("y.npy"), Z + bias)


@pytest.mark.parametrize(
    ("line", "words"),
    [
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
        ("run a.npy b.npy -o y.npy --gather 0,,1", "a cell is empty"),
        ("run a.npy b.npy -o y.npy --k-offsets 7", "E + 1"),
        ("run a.npy b.npy -o y.npy --k-offsets 1,7", "1 at position 0"),
        ("run a.npy b.npy -o y.npy --k-offsets 0,4,3,7", "3 at position 2"),
        ("run a.npy b.npy -o y.npy --k-offsets 0,8", "at most 7"),
        ("run a.npy b.npy -o y.npy --k-offsets 0,7 --per-group c", "inputs are: none"),
        ("run a.npy b.npy -o y.npy --k-offsets 0,7 --bias 2 --per-group bias", "the number 2"),
        ("run a.npy b.npy -o y.npy --bias bias.npy --per-group bias", "no groups"),
        ("run a.npy b.npy -o y.npy --scale-a 2", "--dtype-a"),
        ("run a.npy b.npy -o y.npy --dtype int8 --zero-point-a 2", "no int8 values"),
        ("run a.npy b.npy -o y.npy --dtype e4m3 --scale-a bias.npy", "a.npy does not fit --scale-a"),
        ("run a.npy b.npy -o y.npy --block-out row", "--out-dtype"),
        ("run a.npy b.npy -o y.npy --block-out row --out-dtype int8 --epilogue acc", "quantize("),
    ],
)
def test_a_mistake_is_one_line(line, words):
    assert words in fails(line)


E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


@pytest.mark.parametrize("dtype", [E4M3, E5M2, np.int8])
def test_eight_bit_files(dtype):
    np.save("b", np.asfortranarray(B.astype(dtype)))
    np.save("bytes", B.astype(dtype).view(np.uint8) if dtype != np.int8 else B.astype(np.int64))
    save_file({"other": BIAS, "w": B.astype(dtype)}, "w.safetensors")
    stated = f"--dtype-b {np.dtype(dtype)}"
    for b in (
        f"b.npy {stated * (dtype == E4M3)}",
        "w.safetensors:w",
        f"bytes.npy {stated}",
        "w.safetensors:w --dtype float32",
    ):
        succeeds(f"run a.npy {b} -o y.npy")
        assert_array_equal(np.load("y.npy"), Z, strict=True)
    pathlib.Path("cut.npy").write_bytes(pathlib.Path("b.npy").read_bytes()[:-4])
    assert _cli.main(["run", "a.npy", "cut.npy", "-o", "y.npy"]) == 1


@ON_EACH_DEVICE
def test_a_checkpoint_with_block_scales(device):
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
def test_vectors_of_scales_and_zero_points_never_lie_along_k(transposed):
    arrays = {"a": A.astype(np.int8), "b": B.astype(np.int8), "s": np.arange(8) / 4, "z": np.arange(5)}
    for name, array in arrays.items():
        np.save(name, array.T if transposed else array)
    flags = "--transpose-a --transpose-b" * transposed
    succeeds(f"run a.npy b.npy {flags} --scale-a 0.5 --zero-point-a z.npy --scale-b s.npy --out-dtype fp32 -o y.npy")
    assert_array_equal(np.load("y.npy"), (A - arrays["z"][:, None]) / 2 @ (B * arrays["s"]))
    succeeds(f"run a.npy b.npy {flags} -o y.npy")
    assert_array_equal(np.load("y.npy"), Z.astype(np.int32), strict=True)


def test_a_vector_of_scales_fits_a_square_weight():
    w, scales = np.arange(16, dtype=np.int8).reshape(4, 4), np.arange(1, 5) / 4
    for name, array in {"x": np.eye(4, dtype=np.int8), "w": w, "s": scales}.items():
        np.save(name, array)
    for flag, b in (("", w), ("--transpose-b", w.T)):
        succeeds(f"run x.npy w.npy {flag} --scale-b s.npy --out-dtype fp32 -o y.npy")
        assert_array_equal(np.load("y.npy"), b * scales)


def test_floats_are_quantized_to_an_eight_bit_type():
    np.save("a", A * 1000)
    for flags in ("--dtype e4m3", "--dtype-a e5m2 --block-a row", "--dtype int8 --scale-a 500 --block-b column"):
        succeeds(f"run a.npy b.npy {flags} --out-dtype float32 -o y.npy")
        np.testing.assert_allclose(np.load("y.npy"), Z * 1000, atol=0.01)


@pytest.mark.parametrize(("out", "scales"), [("y.npy", "y_scale.npy"), ("y.safetensors:y", "y.safetensors:y_scale")])
def test_a_quantized_result_is_the_next_operand(out, scales):
    np.save("eye", np.eye(8, dtype=np.float32))
    assert scales in succeeds(f"run a.npy b.npy --bias bias.npy --out-dtype e4m3 --block-out 1x4 -o {out}")
    succeeds(f"run {out} eye.npy --dtype-a e4m3 --scale-a {scales} --block-a 1x4 --out-dtype fp32 -o z.npy")
    np.testing.assert_allclose(np.load("z.npy"), Z + BIAS, rtol=2**-4)


def test_quantized_outputs_of_an_epilogue():
    text = "return quantize(acc, int8, block=(1, -1), symmetric=False), acc, quantize(acc, float8_e5m2, scale=2)"
    succeeds(f"run a.npy b.npy --epilogue '{text}' --out-dtype float16 -o q.safetensors -o z.npy -o f.npy")
    q = load_file("q.safetensors")
    assert (q["out0"].dtype, np.load("z.npy").dtype) == (np.int8, np.float16)
    assert np.all(np.abs((q["out0"] - q["out0_zero_point"]) * q["out0_scale"] - Z) <= q["out0_scale"])
    assert_array_equal(np.load("f.npy"), (Z / 2).astype(E5M2).view(np.uint8))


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
def test_run_reads_an_mxfp4_checkpoint(mx_files, device):
    x, w = mx_files
    succeeds(
        "run x.npy mx.safetensors:blocks --scale-b mx.safetensors:scales --transpose-b --dtype bfloat16 "
        f"--offsets 0,2,6 --batch-invariant --out-dtype float32 --device {device} -o y.npy"
    )
    assert_array_equal(np.load("y.npy"), np.vstack([x[:2] @ w[0].T, x[2:] @ w[1].T]))


def test_run_reads_the_mx_types_of_safetensors(mx_files):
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
def test_run_quantizes_to_mx_along_k(mx_files, format, transposes):
    x, w = mx_files
    w = w[0] * 2.0 ** (np.arange(40)[:, None] % 2 * 40)  # Blocks along N would lose every other column.
    np.save("w", w if transposes else w.T)
    options = f"{'--transpose-b' * transposes} --dtype-a mxfp8 --dtype-b {format} --out-dtype float32 --device cpu"
    succeeds(f"run x.npy w.npy {options} -o y.npy")
    assert_array_equal(np.load("y.npy"), x @ w.T)


def test_run_writes_mx_results_that_it_reads_back(mx_files):
    x, w = mx_files
    np.save("w", w[0].T)
    np.save("eye", np.eye(40, dtype=np.float32))
    succeeds("run x.npy w.npy --dtype float32 --out-dtype mxfp8 -o h.npy")
    stored = mx_values(np.load("h.npy").view(ml_dtypes.float8_e4m3fn), np.load("h_scale.npy"))
    np.testing.assert_allclose(stored, x @ w[0].T, rtol=2**-4)
    succeeds("run h.npy eye.npy --dtype-a mxfp8 --scale-a h_scale.npy --out-dtype float32 -o y.npy")
    assert_array_equal(np.load("y.npy"), stored)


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
    ],
)
def test_mx_errors(mx_files, line, message):
    assert message in fails(line)


@pytest.fixture
def four_bit_files():
    """Saves x and a checkpoint in each format, and returns x and the weights' real values."""
    x = np.random.default_rng(0).integers(-3, 4, (5, 160)).astype(np.float32)
    np.save("x.npy", x)
    endings = {"values": "", "scales": "_scale", "zero_point": "_zero_point", "global_scale": "_scale_2"}
    tensors, real = {}, {}
    for format in FOUR_BIT:
        parts, real[format] = checkpoint(format, 8)
        tensors |= {format + endings[name]: part for name, part in parts.items()}
    save_file(tensors, "w.safetensors")
    return x, real


FOUR_BIT_FLAGS = {
    "int4": "--block-b 1x64 --zero-point-b w.safetensors:int4_zero_point",
    "nvfp4": "--global-scale-b w.safetensors:nvfp4_scale_2",
    "nf4": "--block-b 1x64",
}


def run_four_bit(format, flags):
    weight = f"w.safetensors:{format} --transpose-b --dtype-b {format} --scale-b w.safetensors:{format}_scale"
    return f"run x.npy {weight} {flags} -o y.npy"


@ON_EACH_DEVICE
@pytest.mark.parametrize("format", FOUR_BIT)
def test_run_reads_a_4_bit_checkpoint(four_bit_files, format, device):
    x, real = four_bit_files
    succeeds(run_four_bit(format, f"{FOUR_BIT_FLAGS[format]} --device {device}"))
    np.testing.assert_allclose(np.load("y.npy"), x @ real[format].T, atol=1e-3)


@pytest.mark.parametrize("format", FOUR_BIT)
@pytest.mark.parametrize("transposes", [False, True])
def test_run_quantizes_to_4_bits_along_k(four_bit_files, format, transposes):
    x, real = four_bit_files
    np.save("w.npy", real["nf4"] if transposes else real["nf4"].T)
    succeeds(f"run x.npy w.npy {'--transpose-b' * transposes} --dtype-b {format} --device cpu -o y.npy")
    assert_array_equal(np.load("y.npy"), gs.matmul(x, gs.quantize(real["nf4"], format).T))


@pytest.mark.parametrize("flags", ["int4", "nf4 --block-out 1x32", "int4 --block-out row"])
def test_run_writes_4_bit_results_that_it_reads_back(four_bit_files, flags):
    x, (format, *_), block = four_bit_files[0], flags.split(), {"1x32": (1, 32), "row": (1, -1)}.get(flags.split()[-1])
    np.save("eye.npy", np.eye(160, dtype=np.float32))
    succeeds(f"run x.npy eye.npy --out-dtype {flags} --device cpu -o h.npy")
    assert "--scale-a h_scale.npy" in fails("run h.npy eye.npy -o y.npy")
    assert f"holds {format}" in fails("run h.npy eye.npy --scale-a h_scale.npy --dtype-a mxfp4 -o y.npy")
    succeeds("run h.npy eye.npy --scale-a h_scale.npy --out-dtype float32 --device cpu -o y.npy")
    assert_array_equal(np.load("y.npy"), gs.quantize(x, format, block=block).dequantize())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (run_four_bit("int4", "--block-b 1x64"), "Add --zero-point-b w.safetensors:int4_zero_point"),
        (run_four_bit("nvfp4", ""), "Add --global-scale-b w.safetensors:nvfp4_scale_2"),
        (run_four_bit("nf4", ""), "--block-b such as 1x64"),
        (run_four_bit("nf4", "--block-b 1x32"), "need (8, 5)"),
        (run_four_bit("nf4", "--block-b tensor"), "groups along one axis"),
        (run_four_bit("nf4", "--block-b 1x64 --global-scale-b 2"), "only nvfp4 has a 'global_scale'"),
        (run_four_bit("nvfp4", "--global-scale-b 1 --scale-b 2"), "needs a file of float8_e4m3fn scales"),
        ("run x.npy x.npy --dtype-b int4 --scale-b 2 -o y.npy", "holds float32, and no int4"),
        ("run x.npy x.npy --global-scale-b 2 -o y.npy", "only nvfp4 has one"),
        ("run x.npy x.npy --transpose-b --out-dtype nvfp4 -o y.npy", "an epilogue cannot give nvfp4"),
    ],
)
def test_4_bit_errors(four_bit_files, line, message):
    assert message in fails(line)
