"""`gemmsmith run` reads the values that a file stands for, or says why it cannot. Its own results are such files."""

import json
import re
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file
from support.cli import fails, succeeds

E4M3, E5M2, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu
# Every format holds these exactly, and every scale that is found for them is far from 1.
X = np.float32([[8, -16, 24, 48, 0, 4, 32, -12], [-24, 8, 48, 16, 4, 32, 0, 12]])
IN_EACH_FILE = pytest.mark.parametrize("h", ["h.npy", "h.safetensors:h"])
QUANTIZED = {
    "e4m3": "--out-dtype e4m3 --block-out 1x4",
    "e5m2": "--out-dtype e5m2 --block-out tensor",
    "int8": "--out-dtype int8 --block-out column",
    "zero points": "--epilogue 'quantize(acc, int8, block=(1, -1), symmetric=False)'",
    "mxfp8": "--out-dtype mxfp8",
    "mxfp8_e5m2": "--out-dtype mxfp8_e5m2",
    "mxfp4": "--out-dtype mxfp4",
}


@pytest.fixture(autouse=True)
def in_a_folder_of_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, array in {"x": X, "zeros": 0 * X, "eye": np.eye(8, dtype=np.float32)}.items():
        np.save(name, array)


def write(flags, h="h.npy"):
    succeeds(f"run x.npy eye.npy {flags} --device cpu -o {h}")


def result(arguments):
    succeeds(f"run {arguments} --out-dtype float32 --device cpu -o y.npy")
    return np.load("y.npy")


def refusal(arguments):
    return fails(f"run {arguments} --device cpu -o y.npy")


def scales_of(h):
    return h.replace(".npy", "_scale.npy") if h.endswith(".npy") else f"{h}_scale"


def save_without_labels():
    for path in Path().glob("h*.npy"):
        np.save(path, np.load(path))
    for path in Path().glob("h.safetensors"):
        contents = path.read_bytes()
        path.write_bytes(contents.replace(b'"gemmsmith', b'"something'))


@IN_EACH_FILE
@pytest.mark.parametrize("dtype", ["e4m3", "e5m2", "int8", "bfloat16", "float16", "int32"])
def test_a_plain_result_is_read_back_in_every_role(h, dtype):
    write(f"--out-dtype {dtype}", h)
    assert_array_equal(result(f"{h} eye.npy --dtype bfloat16"), X)
    assert_array_equal(result(f"eye.npy {h} --transpose-b --dtype float32"), X.T)
    assert_array_equal(result(f"zeros.npy eye.npy --bias {h}"), X)
    assert_array_equal(result(f"x.npy eye.npy --epilogue 'acc * c' --input c={h}"), X * X)
    if not dtype.startswith("int"):
        np.save("ones", np.ones(X.shape, np.int8))
        assert_array_equal(result(f"ones.npy eye.npy --scale-a {h}"), X)


@IN_EACH_FILE
def test_a_mask_is_read_back(h):
    write("--epilogue 'cast(acc > 0, bool)'", h)
    assert_array_equal(result(f"{h} eye.npy --dtype float32"), X > 0)
    assert_array_equal(result(f"x.npy eye.npy --epilogue 'where(m, acc, 0)' --input m={h}"), np.maximum(X, 0))


@pytest.mark.parametrize("mode", [None, "r"])
def test_numpy_sees_the_bytes_of_fp8(mode):
    write("--out-dtype e4m3")
    assert_array_equal(np.load("h.npy", mode), X.astype(E4M3).view(np.uint8), strict=True)
    assert (Path("h.npy").stat().st_size - X.size) % 64 == 0


@pytest.mark.parametrize("dtype", ["e5m2", "int8"])
def test_a_result_is_not_taken_for_another_type(dtype):
    write("--out-dtype e4m3")
    assert "holds float8_e4m3fn" in refusal(f"h.npy eye.npy --dtype-a {dtype}")
    np.save("v", X[0])
    succeeds("run v.npy eye.npy --out-dtype e4m3 -o rows.npy")
    assert "vector of integers" in refusal("x.npy eye.npy --gather rows.npy")


@IN_EACH_FILE
@pytest.mark.parametrize("flags", QUANTIZED.values(), ids=QUANTIZED)
def test_a_quantized_result_needs_its_parts_and_says_how_to_name_them(h, flags):
    write(flags, h)
    for arguments in ("", "--dtype float32"):
        remedy = re.search(r"Add (.*), or", refusal(f"{h} eye.npy {arguments}"))[1]
        assert_allclose(result(f"{h} eye.npy {arguments} {remedy}"), X, atol=0.2 if "int8" in flags else 0, rtol=0.08)
    for use in (f"--bias {h}", f"--epilogue 'acc * c' --input c={h}", f"--dtype-a int8 --scale-a {h}"):
        assert re.search("mxfp4" if "mxfp4" in flags else scales_of(h), refusal(f"x.npy eye.npy {use}"))
    assert "Add --scale-b" in refusal(f"{h} {h} --transpose-b {remedy}")


def test_parts_that_are_forgotten_lost_or_contradicted():
    write(QUANTIZED["zero points"])
    assert "Add --zero-point-a h_zero_point.npy" in refusal("h.npy eye.npy --scale-a h_scale.npy")
    assert_array_equal(result("h.npy eye.npy --scale-a 1 --zero-point-a 0"), np.load("h.npy"))
    write("--out-dtype e4m3 --block-out 1x4", "g.npy")
    assert "in blocks of 1x4" in refusal("g.npy eye.npy --scale-a g_scale.npy --block-a 1x5")
    shutil.copy("g.npy", "moved.npy")
    assert "moved_scale.npy, which is missing" in refusal("moved.npy eye.npy")
    write("--out-dtype mxfp4", "m.npy")
    for dtype in ("e4m3", "mxfp8"):
        assert "holds mxfp4" in refusal(f"m.npy eye.npy --scale-a m_scale.npy --dtype-a {dtype}")


@IN_EACH_FILE
def test_an_epilogue_may_apply_the_scales_itself(h):
    write("--out-dtype int8 --block-out row", h)
    assert_allclose(result(f"{h} eye.npy --epilogue 'acc * s' --input s={scales_of(h)}"), X, atol=0.2)
    inputs = f"--input q={h} --input s={scales_of(h)}"
    assert_allclose(result(f"zeros.npy eye.npy --epilogue 'acc + q * s' {inputs}"), X, atol=0.2)


def test_a_scale_that_was_given_is_not_forgotten():
    write("--epilogue 'quantize(acc, float8_e4m3fn, scale=4)'")
    for use in ("h.npy eye.npy", "x.npy eye.npy --bias h.npy", "x.npy eye.npy --epilogue acc+c --input c=h.npy"):
        assert "divided by the scale=" in refusal(use)
    assert_array_equal(result("h.npy eye.npy --scale-a 4"), X)
    assert_array_equal(result("zeros.npy eye.npy --epilogue 'acc + 4 * c' --input c=h.npy"), X)


def test_scales_of_an_earlier_result_are_no_part_of_a_later_one():
    write("--out-dtype e4m3", "new.npy")
    write(QUANTIZED["e4m3"])
    shutil.move("new.npy", "h.npy")
    assert_array_equal(result("h.npy eye.npy"), X)


@IN_EACH_FILE
def test_mx_scales_are_powers_of_two(h):
    write("--out-dtype mxfp4", h)
    assert_array_equal(result(f"zeros.npy eye.npy --bias {scales_of(h)}"), np.full(X.shape, 8))
    save_without_labels()
    assert "2^(b - 127)" in refusal(f"zeros.npy eye.npy --bias {scales_of(h)}")


@IN_EACH_FILE
@pytest.mark.parametrize(("dtype", "block"), [("e4m3", "--block-a 1x4"), ("mxfp8", ""), ("mxfp4", "")])
def test_a_quantized_result_without_a_label(h, dtype, block):
    write(QUANTIZED[dtype], h)
    save_without_labels()
    assert_allclose(result(f"{h} eye.npy --dtype-a {dtype} --scale-a {scales_of(h)} {block}"), X, rtol=0.07)
    for use in (f"{h} eye.npy --dtype float32", f"{h} eye.npy --dtype-a {dtype}", f"x.npy eye.npy --bias {h}"):
        assert scales_of(h) in refusal(use)


def test_uint8_without_a_label_is_what_the_options_say():
    codes = X.astype(E5M2).view(np.uint8)
    np.save("u", codes)
    assert_array_equal(result("u.npy eye.npy --dtype-a e5m2"), X)
    assert_array_equal(result("u.npy eye.npy --dtype float32"), codes)
    assert_array_equal(result("zeros.npy eye.npy --bias u.npy"), codes)


def test_a_checkpoints_scales_are_needed_unless_they_change_nothing():
    tensors = {"w": X.astype(E4M3), "w_scale_inv": np.float32([2]), "q": X.astype(np.int8)}
    save_file(tensors | {"q_scale": np.float32([1]), "q_zero_point": np.int8([0])}, "c.safetensors")
    assert "Add --scale-a c.safetensors:w_scale_inv" in refusal("c.safetensors:w eye.npy")
    assert_array_equal(result("c.safetensors:q eye.npy"), X)


def test_a_label_is_of_the_tensor_that_it_was_written_with():
    save_file({"h": X}, "h.safetensors", {"gemmsmith": '{"h": "int8 scale"}'})
    assert_array_equal(result("h.safetensors eye.npy"), X)
    save_file(load_file("h.safetensors"), "h.safetensors", {"gemmsmith": '{"h": "int3"}'})
    assert "Upgrade it" in refusal("h.safetensors eye.npy")


def test_the_mx_types_of_safetensors_are_not_read_as_integers():
    header = {
        "w": {"dtype": "F4", "shape": [2, 16], "data_offsets": [0, 16]},
        "s": {"dtype": "F8_E8M0", "shape": [], "data_offsets": [16, 17]},
    }
    text = json.dumps(header).encode()
    Path("t.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(range(16)) + bytes([129]))
    assert "mxfp4" in refusal("t.safetensors:w eye.npy --dtype float32")
    assert "mxfp4" in refusal("x.npy eye.npy --bias t.safetensors:w")
    assert_array_equal(result("x.npy eye.npy --bias t.safetensors:s"), X + 4)


def test_the_type_of_opaque_bytes_is_never_guessed():
    np.save("w", X.astype(E4M3))
    np.save("s", np.full((2, 1), 2).astype(E8M0))
    for flags in ("", "--dtype float32", "--dtype-a int8", "--dtype-a mxfp4 --scale-a s.npy"):
        assert "name no type" in refusal(f"w.npy eye.npy {flags}")
    for use in ("--bias w.npy", "--dtype-a int8 --scale-a s.npy"):
        assert "name no type" in refusal(f"x.npy eye.npy {use}")
    assert_array_equal(result("w.npy eye.npy --dtype-a e4m3"), X)
    assert_array_equal(result("w.npy eye.npy --dtype-a mxfp8 --scale-a s.npy"), 2 * X)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.int64(2**24 + 1), "float32"),
        (np.int64(2**53 + 1), "float32"),
        (np.int64(2**63 - 1), "float32"),
        (np.uint64(2**64 - 1), "bfloat16"),
        (np.int32(-257), "bfloat16"),
        (np.int16(2049), "float16"),
    ],
)
def test_integers_are_not_rounded(value, dtype):
    np.save("n", np.full(X.shape, value))
    assert f"the integer {value}, but {dtype} cannot hold" in refusal(f"n.npy eye.npy --dtype {dtype}")


def test_integers_that_fit_are_converted():
    values = np.array([[-(2**63), 2**40, 256, 0, -1, 3, 5, 7]])
    np.save("n", values)
    assert_array_equal(result("n.npy eye.npy --dtype bfloat16"), values)
    assert "the range of int32" in refusal("x.npy eye.npy --bias n.npy")
    assert "the range of int8" in refusal("n.npy eye.npy --dtype int8")


def test_small_values_do_not_vanish():
    np.save("row", X * np.array([[1], [1e-60]]))
    np.save("all", X * np.float32(1e-9))
    np.save("s", np.array([[1], [1e-60]]))
    for arguments in (
        "row.npy eye.npy --dtype float32",
        "eye.npy row.npy --transpose-b --dtype e4m3",
        "x.npy eye.npy --epilogue 'acc + log(s)' --input s=s.npy",
        "x.npy eye.npy --dtype-a int8 --scale-a s.npy",
        "x.npy eye.npy --dtype-a int8 --scale-a 1e-60",
    ):
        assert "too small for float32" in refusal(arguments)
    assert "too small for float16. Choose --dtype float32" in refusal("all.npy eye.npy --dtype float16")


def test_small_values_beside_greater_ones_are_rounded():
    np.save("p", np.where(X > 20, 1e-60, X.astype(np.float64)))
    assert_array_equal(result("p.npy eye.npy --dtype float16 --bias 1e-60"), np.where(X > 20, 0, X))
