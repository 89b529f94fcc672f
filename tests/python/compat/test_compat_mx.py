"""MX tensors and bitwise invariance in `gemmsmith.compat.triton_kernels`, against formulas on Python's numbers."""

import math

import pytest

torch = pytest.importorskip("torch")

from support.compat import assert_rounded, maker, on_both, sweep, wide  # noqa: E402

import gemmsmith as gs  # noqa: E402
from gemmsmith.compat.triton_kernels import matmul_ogs as ogs  # noqa: E402
from gemmsmith.compat.triton_kernels.matmul_ogs import PrecisionConfig, matmul_ogs  # noqa: E402
from gemmsmith.compat.triton_kernels.numerics_details import mxfp  # noqa: E402
from gemmsmith.compat.triton_kernels.routing import routing  # noqa: E402
from gemmsmith.compat.triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor  # noqa: E402
from gemmsmith.compat.triton_kernels.tensor_details import layout  # noqa: E402

T, E, TOP_K, K, N = 10, 4, 2, 96, 80
E2M1, E4M3, E5M2 = torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2
UP, DOWN = mxfp.DequantScaleRoundingMode
SIZES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
LARGEST = {E2M1: 6, E4M3: 448, E5M2: 57344}
TO_MXFP8 = ogs.Epilogue(ogs.FnSpecs(ogs.FnName.DEQUANTIZE_MXFP8.name, mxfp.dequantize_mxfp8_fn, ()), (), (), 6.0)


def decoded(values, scales, axis):
    values, scales = values.cpu().movedim(axis, -1), scales.cpu().movedim(axis, -1)
    if values.dtype == E2M1:
        table = torch.tensor([*SIZES, *(-size for size in SIZES)])
        values = table[torch.stack([values % 16, values // 16], -1).flatten(-2).long()]
    factors = (2.0 ** (scales.double() - 127)).repeat_interleave(32, -1)[..., : values.shape[-1]]
    return (values.double() * factors).movedim(-1, axis)


def encoded_block(block, dtype, mode=UP):
    """The scale's byte, and the real values."""
    largest = LARGEST[dtype]
    if not any(block):
        return 0, block
    exponent = (math.ceil if mode == UP else math.floor)(math.log2(max(map(abs, block)) / largest))
    scaled = [max(-largest, min(largest, x / 2.0**exponent)) for x in block]
    if dtype == E2M1:
        rounded = [math.copysign(min(SIZES, key=lambda size: (abs(size - abs(x)), -size)), x) for x in scaled]
    else:
        rounded = torch.tensor(scaled).to(dtype).tolist()
    return exponent + 127, [x * 2.0**exponent for x in rounded]


def assert_encoded(values, scales, source, axis, dtype, mode=UP):
    rows = source.movedim(axis, -1).reshape(-1, source.shape[axis]).tolist()
    blocks = [encoded_block(row[i : i + 32], dtype, mode) for row in rows for i in range(0, len(row), 32)]
    assert (values.dtype, scales.dtype) == (dtype, torch.uint8)
    assert scales.movedim(axis, -1).flatten().tolist() == [byte for byte, _ in blocks]
    assert decoded(values, scales, axis).movedim(axis, -1).flatten().tolist() == [x for _, xs in blocks for x in xs]


def mx_tensor(make, shape, dtype, axis):
    """Values and scales, contiguous along `axis`, whose products add up exactly."""
    *outer, length = torch.empty(shape).transpose(axis, -1).shape
    if dtype == E2M1:
        values = (make(*outer, length // 2, dtype=torch.float32, bound=15) * 8 + 128).to(E2M1)
    else:
        values = make(*outer, length, dtype=dtype)
    scales = (make(*outer, -(-length // 32)).round() + 127).to(torch.uint8)
    return values.transpose(axis, -1), scales.transpose(axis, -1)


@sweep(
    "case",
    [(dtype, mode, axis) for dtype in LARGEST for mode in (UP, DOWN) for axis in (0, 1, -1)],
    on_gpu=[(E2M1, UP, 1), (E4M3, UP, -1), (E5M2, DOWN, 0)],
)
def test_conversions(device, case, monkeypatch):
    dtype, mode, axis = case
    monkeypatch.setattr(mxfp, "_ELEMENTS_AT_ONCE", 500)
    make = maker(device)
    source = (make(70, 3, 4, bound=6) * 4 ** make(1, 3, 4, bound=4).round()).transpose(0, axis)
    source.transpose(0, axis)[:32, 0] = 0
    values, scales = mxfp.downcast_to_mxfp(source, dtype, axis, mode)
    assert values.stride(axis) == scales.stride(axis) == 1
    assert_encoded(values, scales, source, axis, dtype, mode)
    restored = mxfp.upcast_from_mxfp(values, scales, torch.bfloat16, axis)
    assert restored.is_contiguous()
    assert_rounded(restored, decoded(values, scales, axis))


def test_e2m1_ties_go_away_from_zero_and_zero_keeps_its_sign():
    source = torch.tensor([0.25, -0.75, 1.25, -1.75, 2.5, -3.5, 5, -0.125, 6, 0])
    values, scales = mxfp.downcast_to_mxfp_torch(source, E2M1, axis=0)
    assert (values.tolist(), scales.tolist()) == ([0xA1, 0xC3, 0xE5, 0x87, 0x07], [127])
    restored = mxfp.upcast_from_mxfp_torch(values, scales, target_dtype=torch.float16, axis=0)
    assert restored.tolist() == [0.5, -1, 1.5, -2, 3, -4, 6, 0, 6, 0]


@pytest.mark.parametrize("mode", [UP, DOWN])
@pytest.mark.parametrize("dtype", list(LARGEST))
def test_blocks_that_are_not_finite_or_empty(dtype, mode):
    values, scales = mxfp.downcast_to_mxfp(torch.tensor([[1, -math.inf], [math.nan, 1]]), dtype, 1, mode)
    assert scales.tolist() == [[255], [255]]
    assert mxfp.upcast_from_mxfp(values, scales, torch.bfloat16, 1).isnan().all()
    for shape in (0, 64), (3, 0):
        parts = mxfp.downcast_to_mxfp(torch.zeros(shape), dtype, 1, mode)
        assert mxfp.upcast_from_mxfp(*parts, torch.bfloat16, 1).shape == shape


def wrapped(values, scales, scale_layout):
    value_layout, keywords = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    w = convert_layout(wrap_torch_tensor(values, dtype=FP4 if values.dtype == E2M1 else None), value_layout, **keywords)
    return w, convert_layout(wrap_torch_tensor(scales), scale_layout[0], **scale_layout[1])


SCALE_LAYOUTS = {
    "strided": (layout.StridedLayout, {}),
    "hopper": layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8),
    "blackwell": (layout.BlackwellMXScaleLayout, {}),
}


@pytest.mark.parametrize("name", list(SCALE_LAYOUTS))
def test_layouts_align_rows_and_give_a_checkpoint_back(name):
    parts = mx_tensor(maker("cpu"), (E, K, N), E2M1, 1)
    w, scales = wrapped(*parts, SCALE_LAYOUTS[name])
    assert (list(w.shape), w.dtype, w.ndim, w.size(1), w.device.type) == ([E, K, N], FP4, 3, K, "cpu")
    assert (w.stride()[1:], scales.stride()[1:]) == ((1, 128), (1, 16))
    for tensor, original in zip((w, scales), parts, strict=True):
        restored = tensor.storage.layout.unswizzle_data(tensor.storage.data)
        assert torch.equal(restored, original)
        assert restored.mT.is_contiguous()


def ragged_product(x, w, bias, data, gather):
    experts = torch.arange(E).repeat_interleave(data.expt_hist.cpu().long())
    tokens = gather.src_indx.cpu().long() // TOP_K
    return torch.einsum("rk,rkn->rn", x[tokens], w[experts]) + wide(bias)[experts]


def summed(rows, scatter):
    return rows[scatter.src_indx.cpu().long()].view(T, TOP_K, -1).sum(1)


@sweep(
    "case",
    [(x, w, name) for x in (torch.bfloat16, torch.float16, E4M3, "mx") for w in LARGEST for name in (None, "strided")],
    on_gpu=[(torch.bfloat16, E2M1, "strided"), ("mx", E4M3, None)],
)
def test_experts(device, case):
    x_type, w_type, scale_layout = case
    make = maker(device)
    x, x_scales = mx_tensor(make, (T, K), E4M3, -1) if x_type == "mx" else (make(T, K, dtype=x_type), None)
    w, scales = mx_tensor(make, (E, K, N), w_type, 1)
    bias, (data, gather, scatter) = make(E, N, dtype=torch.float32), routing(make(T, E), TOP_K)
    real = wide(x) if x_scales is None else decoded(x, x_scales, -1), decoded(w, scales, 1)
    if scale_layout:
        w, scales = wrapped(w, scales, SCALE_LAYOUTS[scale_layout])
        w.shape = torch.Size([E, K, N])
    config = PrecisionConfig(act_scale=x_scales, weight_scale=scales, out_dtype=torch.float32)
    rows = ragged_product(*real, bias, data, gather)
    assert_rounded(matmul_ogs(x, w, bias, data, gather, precision_config=config), rows)
    assert_rounded(matmul_ogs(x, w, bias, data, gather, scatter, config), summed(rows, scatter))


@pytest.mark.parametrize(("x_batch", "w_batch"), [((), ()), ((), (1,)), ((3,), (3,)), ((1,), ())])
def test_dense_products_with_a_short_block_and_flexpoint_scales(x_batch, w_batch):
    make = maker("cpu")
    x, x_scales = mx_tensor(make, (*x_batch, T, 70), E4M3, -1)
    w, scales = mx_tensor(make, (*w_batch, 70, N), E2M1, -2)
    flex = ogs.FlexCtx(rhs_data=ogs.InFlexData(scale=torch.tensor([0.5])))
    config = PrecisionConfig(flex_ctx=flex, act_scale=x_scales, weight_scale=scales, out_dtype=torch.bfloat16)
    expected = decoded(x, x_scales, -1) @ decoded(w, scales, -2) / 2
    assert_rounded(matmul_ogs(x, w, None, precision_config=config), expected.view(*x_batch, T, N))


def test_a_wrapped_weight_follows_its_storage():
    make = maker("cpu")
    x, (old, scales), (new, _) = make(1, T, K), *(mx_tensor(make, (1, K, N), E2M1, 1) for _ in range(2))
    w, wrapped_scales = wrapped(old, scales, SCALE_LAYOUTS["hopper"])
    config = PrecisionConfig(weight_scale=wrapped_scales)
    matmul_ogs(x, w, None, precision_config=config)
    torch.nn.Parameter(w.storage.data, requires_grad=False).data.copy_(new)
    assert_rounded(matmul_ogs(x, w, None, precision_config=config), wide(x) @ decoded(new, scales, 1))


@sweep("case", [(scatters, has_y) for scatters in (False, True) for has_y in (False, True)], on_gpu=[(False, False)])
def test_the_stock_epilogue_fills_out_scale(device, case):
    scatters, has_y = case
    make = maker(device)
    x, w, bias = make(T, K), make(E, K, N), make(E, N, dtype=torch.float32)
    data, gather, scatter = routing(make(T, E), TOP_K)
    expected = ragged_product(wide(x), wide(w), bias, data, gather)
    expected = summed(expected, scatter) if scatters else expected
    scales = x.new_full((len(expected), 3), 255, dtype=torch.uint8)
    y = x.new_empty((1, *expected.shape), dtype=E4M3) if has_y else None
    unused = ogs.FlexCtx(out_data=ogs.OutFlexData(expected_scale=x.new_full((1,), 3.0, dtype=torch.float32)))
    config = PrecisionConfig(flex_ctx=unused, out_scale=scales, out_dtype=E4M3)
    result = matmul_ogs(x, w, bias, data, gather, scatter if scatters else None, config, y=y, epilogue=TO_MXFP8)
    assert_encoded(y[0] if has_y else result, scales, expected, -1, E4M3)


@on_both
def test_bitwise_invariance(device):
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(shape, generator=generator).to(device, torch.bfloat16) for shape in ((200, 1024), (64, 1024)))
    config = PrecisionConfig(out_dtype=torch.float32, enforce_bitwise_invariance=True)
    whole = matmul_ogs(x, w.T, None, precision_config=config)
    for rows in slice(7, 8), slice(101, 118):
        assert torch.equal(matmul_ogs(x[rows], w.T, None, precision_config=config), whole[rows])


@pytest.mark.parametrize("scatters", [False, True])
@pytest.mark.parametrize("step", ["fused_activation", "epilogue"])
@pytest.mark.parametrize("has_y", [False, True])
@pytest.mark.parametrize("is_mx", [False, True])
def test_a_wrong_width_changes_nothing(step, scatters, has_y, is_mx):
    make = maker("cpu")
    specs, rows = ogs.FnSpecs("half", lambda z: gs.pairs(z)[0], ()), T if scatters else T * TOP_K
    steps = {step: ogs.Epilogue(specs) if step == "epilogue" else ogs.FusedActivation(specs)}
    reports = torch.zeros(1), torch.zeros(1), torch.zeros(rows, 3, dtype=torch.uint8), torch.zeros(rows, N, dtype=E4M3)
    config = PrecisionConfig(flex_ctx=ogs.FlexCtx(out_data=ogs.OutFlexData(None, None, *reports[:2])), out_dtype=E4M3)
    if is_mx:
        config.out_scale, steps = reports[2], {"epilogue": TO_MXFP8, **steps}
    data, gather, scatter = routing(make(T, E), TOP_K)
    y, scatter = reports[3] if has_y else None, scatter if scatters else None
    with pytest.raises(ValueError, match="matmul_ogs: "):
        matmul_ogs(make(T, K), make(E, K, N), None, data, gather, scatter, config, y=y, **steps)
    assert not any(report.float().any() for report in reports)


@pytest.mark.long
def test_compiled():
    make = maker("cpu")
    x, logits, scales = make(T, K), make(T, E), torch.zeros(T, 3, dtype=torch.uint8)
    w, w_scales = wrapped(*mx_tensor(make, (E, K, N), E2M1, 1), SCALE_LAYOUTS["strided"])

    def layer(x, logits, scales):
        config = PrecisionConfig(
            weight_scale=w_scales, out_scale=scales, out_dtype=E4M3, enforce_bitwise_invariance=True
        )
        return matmul_ogs(x, w, None, *routing(logits, TOP_K), config, epilogue=TO_MXFP8)

    expected = decoded(layer(x, logits, scales), scales, -1)
    result = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, logits, scales.zero_())
    assert torch.equal(decoded(result, scales, -1), expected)


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight_scale": None}, TypeError, "'w' is torch.uint8, but only a weight with"),
        ({"weight_scale": zeros(N, 3)}, ValueError, r"'precision_config.weight_scale' is \(80, 3\).*Pass \(3, 80\)"),
        ({"weight_scale": zeros(3, N, dtype=torch.float32)}, TypeError, "must hold e8m0"),
        ({"weight_scale": 1.0}, TypeError, "'precision_config.weight_scale' is a float"),
        ({"weight_scale": zeros(3, N).to("meta")}, ValueError, "is on meta"),
        ({"w": zeros(K, N, dtype=torch.bfloat16)}, TypeError, "'w' is torch.bfloat16, but with"),
        ({"w": zeros(K, N)}, ValueError, r"'w' is \(192, 80\)"),
        ({"w": wrap_torch_tensor(zeros(K, N // 2), FP4)}, ValueError, "stride 1 along axis -2"),
        ({"act_scale": zeros(T, 3)}, TypeError, "'x' is torch.bfloat16, but with"),
        ({"out_scale": zeros(T, 3)}, ValueError, "that 'epilogue' is missing"),
        ({"epilogue": TO_MXFP8}, ValueError, "'precision_config.out_scale' is missing"),
        ({"epilogue": TO_MXFP8, "out_scale": zeros(T, 3)}, TypeError, "must be torch.float8_e4m3fn"),
        ({"epilogue": TO_MXFP8, "out_scale": zeros(T, 2), "out_dtype": E4M3}, ValueError, r"Pass \(10, 3\)"),
    ],
)
def test_errors(change, error, message):
    fields = {"w": zeros(K // 2, N), "epilogue": None, "weight_scale": zeros(3, N), **change}
    w, epilogue = fields.pop("w"), fields.pop("epilogue")
    with pytest.raises(error, match=message):
        matmul_ogs(
            zeros(T, K, dtype=torch.bfloat16), w, None, precision_config=PrecisionConfig(**fields), epilogue=epilogue
        )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mxfp.downcast_to_mxfp(torch.zeros(2, 3), E2M1, 1), ValueError, "pairs along axis 1"),
        (lambda: mxfp.downcast_to_mxfp(torch.zeros(2, 4), E2M1, 2), ValueError, "'axis' is 2"),
        (lambda: mxfp.downcast_to_mxfp(torch.zeros(2, 4), torch.int8, 1), TypeError, "'out_quant_type' is"),
        (lambda: mxfp.downcast_to_mxfp(zeros(2, 4), E4M3, 1), TypeError, "'src_tensor' is torch.uint8"),
        (lambda: mxfp.downcast_to_mxfp(torch.zeros(2, 4), E4M3, 1, 1), TypeError, "ROUNDING_MODE' is"),
        (lambda: mxfp.upcast_from_mxfp(zeros(2, 32), zeros(2, 1), torch.float16, 1), ValueError, r"Pass \(2, 2\)"),
        (lambda: wrap_torch_tensor(torch.zeros(2, 2), FP4), TypeError, "FP4 for torch.uint8"),
        (lambda: convert_layout(zeros(2, 2), layout.StridedLayout), TypeError, "'tensor' is a torch.Tensor"),
        (lambda: convert_layout(wrap_torch_tensor(zeros(2, 2)), dict), TypeError, "'layout_cls' is"),
    ],
)
def test_errors_of_the_helpers(call, error, message):
    with pytest.raises(error, match=message):
        call()
