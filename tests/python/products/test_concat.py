"""Weights in two parts: what is copied, and what is refused. Their results are checked by rows of the table."""

import numpy as np
import pytest
from support.case import BF16, FP16
from support.ranges import numpy_dtype

import gemmsmith as gs


def zeros(*shape, dtype=BF16):
    return np.zeros(shape, numpy_dtype(dtype))


@pytest.fixture(params=["cpu", "sm_90"])
def arch(request):
    if request.param != "cpu":
        request.getfixturevalue("nvrtc")
    return request.param


@pytest.mark.parametrize("axis", [-1, -2, 0, 1])
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_it_equals_the_concatenated_weight(framework, axis):
    convert = pytest.importorskip(framework).asarray
    parts = np.random.default_rng(0).integers(-4, 5, (2, 24, 40)).astype(np.float32)
    whole = np.concatenate(parts, axis)
    a = whole.T[:7].copy()
    result = gs.matmul(convert(a), gs.concat(tuple(map(convert, parts)), axis))
    assert type(result) is type(convert(a))
    assert np.array_equal(result, a @ whole)


def test_the_parts_are_read_at_each_call():
    first, second = np.ones((2, 4, 3), np.float32)
    a, weight = np.ones((1, 4), np.float32), gs.concat((first, second), -1)
    assert gs.matmul(a, weight).tolist() == [[4] * 6]
    second *= 2
    assert gs.matmul(a, weight).tolist() == [[4] * 3 + [8] * 3]


def test_a_cached_plan_tells_apart_the_ways_of_joining():
    whole = np.arange(64, dtype=np.float32).reshape(8, 8)
    for axis, cut in [(-1, 4), (-2, 4), (-2, 3), (-1, 3), (-1, 5)]:
        assert np.array_equal(gs.matmul(whole, gs.concat(tuple(np.split(whole, [cut], axis)), axis)), whole @ whole)
        assert np.array_equal(gs.matmul(whole, np.split(whole, [4], -1)[0]), whole @ whole[:, :4])


@pytest.mark.parametrize(
    ("first", "second", "axis", "activation"),
    [
        pytest.param(zeros(512, 256).T, zeros(512, 256).T, -1, "swiglu", id="gate-and-up"),
        pytest.param(zeros(256, 200), zeros(256, 208)[:, :200], -1, None, id="other-strides"),
        pytest.param(zeros(512, 256), zeros(512, 256), -2, None, id="input-gradient"),
        pytest.param(zeros(72, 256), zeros(200, 256), -2, None, id="ragged-depths"),
    ],
)
def test_parts_that_can_be_read_in_place_need_no_workspace(first, second, axis, activation, arch):
    a = zeros(128, np.concatenate((first, second), axis).shape[0])
    explanation = gs.explain(a, gs.concat((first, second), axis), activation=activation, arch=arch)
    assert (len(explanation.steps), explanation.workspace_bytes) == (1, 0)


@pytest.mark.parametrize(("width", "gate_layout"), [(256, "halves"), (512, "pairs")])
def test_a_join_takes_the_room_of_one_weight(width, gate_layout, arch):
    weight = gs.concat((zeros(512, 256).T, zeros(width, 256).T), -1)
    explanation = gs.explain(zeros(128, 256), weight, activation="swiglu", gate_layout=gate_layout, arch=arch)
    assert explanation.workspace_bytes <= 2 * 256 * (512 + width) + 1024


PART = zeros(8, 4)


@pytest.mark.parametrize(
    ("parts", "axis", "named"),
    [
        pytest.param((PART, zeros(7, 4)), -1, r"7, 4", id="depths-differ"),
        pytest.param((zeros(4, 4), zeros(4, 5)), -2, r"4, 5", id="widths-differ"),
        pytest.param((PART, PART), -2, r"16", id="too-deep-for-a"),
        pytest.param((zeros(2, 8, 4), zeros(3, 8, 4)), -1, r"3, 8, 4", id="batches-differ"),
        pytest.param((PART, zeros(8, 4, dtype=FP16)), -1, r"\bfloat16", id="types-differ"),
        pytest.param((zeros(2, 8, 4),) * 2, 0, "axis", id="batch-axis"),
        pytest.param((PART, PART), 2, "axis", id="no-such-axis"),
        pytest.param((PART, PART), "n", "axis", id="axis-as-text"),
        pytest.param((), -1, "concat", id="no-parts"),
        pytest.param((PART, PART, zeros(7, 4)), -1, r"7, 4", id="third-depth-differs"),
        pytest.param((PART, None), -1, "None", id="no-tensor"),
    ],
)
def test_parts_that_do_not_fit_are_refused(parts, axis, named):
    with pytest.raises((TypeError, ValueError), match=named):
        gs.matmul(zeros(5, 8), gs.concat(parts, axis))


@pytest.mark.parametrize("name", ["bias", "out"])
def test_only_operands_may_be_in_parts(name):
    arguments = {"a": zeros(8, 8), "bias": zeros(8, 8), "out": zeros(8, 8), name: gs.concat((PART, PART), -1)}
    with pytest.raises((TypeError, ValueError), match=f"'{name}'"):
        gs.matmul(arguments.pop("a"), zeros(8, 8), **arguments)


@pytest.mark.parametrize("index", [0, 1])
def test_an_output_that_is_one_of_the_parts_is_refused(index):
    parts = tuple(np.ones((2, 4, 8), np.float32))
    with pytest.raises(ValueError, match="'out'"):
        gs.matmul(np.ones((4, 8), np.float32), gs.concat(parts, -2), out=parts[index])
    assert (parts[index] == 1).all()


@pytest.mark.parametrize(
    "convert", [lambda x: x, lambda x: gs.Quantized(x.char(), 1.0), lambda x: gs.sparse24(x.half())]
)
def test_it_is_indexed_moved_and_saved_as_other_operands_are(convert, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("gemmsmith.torch")
    first, second = (torch.arange(2 * 8 * 4.0).view(2, 8, 4) + shift for shift in (0, 9))
    first[:, ::2] = second[:, 1::2] = 0
    torch.save(gs.concat((convert(first), convert(second)), -1), tmp_path / "w.pt")
    joined = torch.load(tmp_path / "w.pt").to("cpu")
    assert (joined.ndim, joined.device, joined[1].shape) == (3, first.device, (8, 8))
    with pytest.raises(TypeError, match="not an array"):
        np.asarray(joined)
    eye = torch.eye(8, dtype=getattr(joined.parts[0], "dtype", torch.float16))
    assert gs.matmul(eye, joined[1]).float().equal(torch.cat((first, second), -1)[1])
