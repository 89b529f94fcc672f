"""fp8 in the QuACK calls, and fp8 and flexpoint in the triton_kernels calls, against formulas in float64."""

import functools
import operator

import pytest

torch = pytest.importorskip("torch")

from support.compat import NAN, assert_near, assert_stored, on_both, sweep, wide  # noqa: E402

import gemmsmith as gs  # noqa: E402
from gemmsmith.compat import quack  # noqa: E402
from gemmsmith.compat.triton_kernels import swiglu  # noqa: E402
from gemmsmith.compat.triton_kernels.matmul_ogs import (  # noqa: E402
    Epilogue,
    FlexCtx,
    FnSpecs,
    FusedActivation,
    PrecisionConfig,
    matmul_ogs,
)
from gemmsmith.compat.triton_kernels.numerics import InFlexData, OutFlexData  # noqa: E402
from gemmsmith.compat.triton_kernels.routing import routing  # noqa: E402

E4M3, E5M2, BF16, F16, F32 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16, torch.float32
LARGEST = {E4M3: 448, E5M2: 57344, F16: 65472}
M, N, K, E, TOP_K = 70, 80, 48, 4, 2


@sweep("types", [(E4M3, E4M3, None), (E5M2, E4M3, BF16), (E4M3, E5M2, E5M2)], on_gpu=[(E4M3, E4M3, None)])
def test_quack_rounds_once_and_saturates(make, types):
    A, B = make(2, M, K, dtype=types[0]), make(2, K, N, dtype=types[1], transposed=True)
    C, bias = make(2, M, N, dtype=types[0]), make(2, N, dtype=F32)
    result = quack.gemm_add(A, B, C, bias=bias, alpha=128.0, beta=2.0, out_dtype=types[2])
    assert result.dtype == (types[2] or A.dtype)
    assert_stored(result, 128 * wide(A) @ wide(B) + 2 * wide(C) + wide(bias)[:, None])


@on_both
def test_quack_expert_products(make, device):
    A, B = make(M, K, dtype=E4M3), make(3, K, N, dtype=E4M3, transposed=True)
    cu, tokens = torch.tensor([0, 50, 50, 90], device=device), torch.arange(96, device=device) * 3 % M
    acc = torch.zeros(96, N, dtype=torch.float64)
    acc[:50], acc[50:90] = wide(A)[tokens[:50].cpu()] @ wide(B)[0], wide(A)[tokens[50:90].cpu()] @ wide(B)[2]
    z, h = quack.gemm_gated(A, B, activation="reglu", out_dtype=BF16, cu_seqlens_m=cu, A_idx=tokens)
    assert (z.dtype, h.dtype) == (BF16, E4M3)
    assert_stored(z, acc)
    assert_stored(h, acc[:, ::2].relu() * acc[:, 1::2])


def test_quack_backward_low_level_and_concat_layout(make):
    A, B, x = make(1, M, K, dtype=E5M2), make(1, N, K, dtype=E4M3), make(1, M, N)
    acc = wide(A) @ wide(B).mT
    dx, y, sums = torch.empty_like(x), torch.empty_like(x, dtype=E4M3), torch.ones(1, M, 2)
    quack.lowlevel.gemm_dact(A, B, dx, x, y, None, "relu_sq", 128, 128, 1, 1, colvec_reduce=sums)
    assert_stored(dx, acc * 2 * wide(x).relu())
    assert_stored(y, wide(x).relu() ** 2)
    assert_near(sums.sum(-1), (acc * wide(x).relu() ** 2).sum(-1))
    k_major = B.mT.contiguous()
    interleaved = torch.stack(wide(k_major).chunk(2, 1), 2).flatten(1, 2)
    assert_stored(quack.gemm(A, k_major, concat_layout=("B",)), wide(A) @ interleaved)
    parts = [wide(A)[0, :, span] @ wide(k_major)[0, span] for span in (slice(0, 7), slice(7, K))]
    assert_stored(quack.gemm(A[0], k_major[0], cu_seqlens_k=torch.tensor([0, 7, K]), out_dtype=F32), torch.stack(parts))


@sweep("dtype", [E4M3, E5M2], on_gpu=[E4M3])
def test_quack_rounds_to_fp8_stochastically(device, dtype):
    A, step = torch.ones(256, 16, device=device).to(E4M3), torch.finfo(dtype).eps
    result = wide(quack.gemm(A, A.T, alpha=(1 + step / 4) / 16, out_dtype=dtype, rounding_mode=quack.RoundingMode.RS))
    assert result.unique().tolist() == [1, 1 + step]
    assert (result > 1).double().mean().item() == pytest.approx(0.25, abs=0.01)


def reports(device, expected=2.0, dtype=None):
    zero = functools.partial(torch.zeros, 1, device=device)
    return OutFlexData(dtype, zero() + expected, zero(), zero(dtype=torch.int32))


def assert_reported(data, o, dtype):
    assert data.actual_scale.item() == pytest.approx(o.abs().max().item() / LARGEST[dtype], rel=2e-7)
    bits = (o.float() + 0.0).view(torch.int32).flatten().tolist()
    # The sign of a zero depends on the order of a sum.
    assert data.checksum_scale.item() & 0x7FFFFFFF == functools.reduce(operator.xor, bits) & 0x7FFFFFFF


CASES = [(E4M3, E4M3, E4M3, False), (E5M2, E4M3, E5M2, True), (BF16, E4M3, F16, True), (F16, F16, F16, False)]


@sweep("case", CASES, on_gpu=[CASES[0], CASES[2]])
def test_flexpoint_in_a_ragged_product(make, device, case):
    x_type, w_type, dtype, scatters = case
    x, w, bias = make(M, K, dtype=x_type), make(E, K, N, dtype=w_type, transposed=True), make(E, N, dtype=F32)
    data, gather, scatter = routing(make(M, E), TOP_K, n_rows=M - 5)
    gammas, w_scale = make(M * TOP_K, dtype=F32), torch.tensor([0.5, 1.5, 2, 3], device=device)
    out_data = reports(device, 1 / 64)
    flex = FlexCtx(InFlexData(scale=torch.tensor([0.75], device=device)), InFlexData(scale=w_scale), out_data)
    config = PrecisionConfig(flex_ctx=flex, out_dtype=dtype)
    y = matmul_ogs(x, w, bias, data, gather, scatter if scatters else None, config, gammas=gammas)

    o = torch.zeros(M if scatters else M * TOP_K, N, dtype=torch.float64)
    experts = torch.repeat_interleave(data.expt_hist.cpu()).tolist()
    for row, (e, slot) in enumerate(zip(experts, gather.src_indx.tolist(), strict=False)):
        z = wide(x[slot // TOP_K]) @ wide(w[e]) * 0.75 * w_scale[e].item() + wide(bias[e])
        o[slot // TOP_K if scatters else row] += z * gammas[row].item()
    assert y.dtype == dtype
    assert_stored(y, o * 64)
    assert_reported(out_data, o, dtype)


def test_bytes_are_reinterpreted_and_a_batch_has_its_own_scales(make):
    x, w, scales = make(3, M, K, dtype=E5M2), make(3, K, N, dtype=E4M3), torch.tensor([1, 0.5, 4])
    flex = FlexCtx(InFlexData(E5M2), InFlexData(E4M3, scales), reports("cpu", dtype=E4M3))
    expected = wide(x) @ wide(w) * wide(scales).view(3, 1, 1) / 2
    for y in (None, torch.zeros(3, M, N, dtype=torch.int8)):
        result = matmul_ogs(
            x.view(torch.uint8), w.view(torch.uint8), None, precision_config=PrecisionConfig(flex_ctx=flex), y=y
        )
        assert result is y or (y is None and result.dtype == torch.uint8)
        assert_stored(result.view(E4M3), expected)
    assert flex.out_data.checksum_scale.item() % 2 == 0


def test_an_fp8_result_with_no_scale_is_rounded_after_the_scatter(make):
    x, w = make(M * TOP_K, K, dtype=E4M3), make(E, K, N, dtype=E4M3)
    data, _, scatter = routing(make(M, E), TOP_K)
    rows = torch.einsum("rk,rkn->rn", wide(x), wide(w)[torch.repeat_interleave(data.expt_hist)])
    y = matmul_ogs(x, w, None, data, scatter_indx=scatter)
    assert y.dtype == E4M3
    assert_stored(y, rows[scatter.src_indx.view(M, TOP_K).long()].sum(1))


@pytest.mark.parametrize("saturates", [False, True])
def test_the_clamp_comes_before_the_epilogue_and_the_actual_scale_only_grows(saturates):
    x, w, out_data = torch.tensor([[1.0], [-1e6], [torch.inf]]), torch.ones(1, 1), reports("cpu")
    config = PrecisionConfig(flex_ctx=FlexCtx(out_data=out_data), flexpoint_saturate_inf=saturates, out_dtype=F16)
    halve = Epilogue(FnSpecs("halve", lambda o: o / 2, ()))
    multiply = functools.partial(matmul_ogs, w=w, bias=None, precision_config=config, epilogue=halve)
    for rows, scale in (
        (x[:0], 0),
        (0 * x[:1], 1e-30),
        (x[:2], 1e6 / 65472),
        (x[:1], 1e6 / 65472),
        (x[:1] * NAN, torch.inf),
    ):
        multiply(rows)
        assert out_data.actual_scale.item() == pytest.approx(scale, rel=2e-7, abs=0)
    large = 65472 / 2 if saturates else torch.inf
    assert multiply(x).flatten().tolist() == [0.25, -large, large]


def test_a_float32_result_holds_real_values(make):
    x, w, out_data = make(M, K, dtype=E4M3), make(K, N, dtype=E4M3), reports("cpu")
    config = PrecisionConfig(flex_ctx=FlexCtx(out_data=out_data), out_dtype=F32, report_quantization_err_fn=print)
    assert_stored(matmul_ogs(x, w, None, precision_config=config), wide(x) @ wide(w))
    assert not out_data.actual_scale.any()


@on_both
@pytest.mark.parametrize(("steps", "start"), [(128, 128), (32, 32)])
def test_max_num_imprecise_acc(device, steps, start):
    """The small products are lost unless the sum of the large ones has moved to float32 before them."""
    x = torch.full((16, 1024), 1 / 32, device=device)
    x[:, :start] = 8
    config = PrecisionConfig(max_num_imprecise_acc=steps, out_dtype=F32)
    assert_stored(matmul_ogs(x.to(E4M3), x.to(E4M3).T, None, precision_config=config), wide(x) @ wide(x).T)


@on_both
def test_swiglu_of_scaled_bytes(make, device):
    a, out_data = make(2, M, N, dtype=E4M3, bound=2), reports(device, 1 / 16, E4M3)
    flex = swiglu.FlexCtx(out_data, InFlexData(E4M3, torch.tensor([3.0], device=device)), saturate_inf=True)
    result = swiglu.swiglu(a.view(torch.uint8), 1.702, swiglu.PrecisionConfig(5.0, flex))
    gate, up = (3 * wide(a)[..., ::2]).clamp(max=5), (3 * wide(a)[..., 1::2]).clamp(-5, 5)
    o = gate * torch.sigmoid(1.702 * gate) * (up + 1)
    assert result.dtype == torch.uint8
    torch.testing.assert_close(wide(result.view(E4M3)), (16 * o).clamp(-448, 448), rtol=2**-4, atol=2**-10)
    assert out_data.actual_scale.item() == pytest.approx(o.abs().max().item() / 448, rel=1e-5)


def test_flexpoint_compiles_whole(make):
    x, logits, w = make(M, K, dtype=E4M3), make(M, E), make(E, K, N, dtype=E4M3)

    def reglu(z):
        gate, up = gs.pairs(z)
        return gs.relu(gate) * up

    def layer(x, scales, actual, checksum):
        flex = FlexCtx(
            InFlexData(scale=scales[0]), InFlexData(scale=scales), OutFlexData(None, scales[1], actual, checksum)
        )
        config, activation = PrecisionConfig(flex_ctx=flex), FusedActivation(FnSpecs("reglu", reglu, ()), (), 2)
        return matmul_ogs(x, w, None, *routing(logits, TOP_K), config, fused_activation=activation)

    found = []
    for function in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        actual, checksum = torch.zeros(1), torch.zeros(1)
        found.append((wide(function(x, torch.arange(1.0, E + 1), actual, checksum)), actual, checksum))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert actual.item() > 0


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("flex", "dtype", "error", "message"),
    [
        (FlexCtx(InFlexData(scale=torch.ones(2))), E4M3, ValueError, r"'flex_ctx.lhs_data.scale' is \(2,\)"),
        (FlexCtx(InFlexData(scale=2.0)), E4M3, TypeError, "'flex_ctx.lhs_data.scale' is a float"),
        (FlexCtx(InFlexData(F16)), E4M3, TypeError, "'flex_ctx.lhs_data.dtype' is torch.float16"),
        (FlexCtx(rhs_data=InFlexData(scale=torch.ones(3))), E4M3, ValueError, r"rhs_data.scale' is \(3,\), .* or 2"),
        (FlexCtx(out_data=InFlexData()), E4M3, TypeError, "'flex_ctx.out_data' is a .*InFlexData"),
        (FlexCtx(), torch.uint8, TypeError, "would be torch.uint8, .*out_data.dtype"),
        (FlexCtx(out_data=OutFlexData(actual_scale=ONE)), BF16, ValueError, "actual_scale' needs fp8 or float16"),
        (FlexCtx(out_data=OutFlexData(actual_scale=ONE.half())), F16, TypeError, "actual_scale' is torch.float16"),
    ],
)
def test_bad_scales_are_refused_before_anything_is_written(make, flex, dtype, error, message):
    x, w, y = make(2, M, K, dtype=E4M3), make(2, K, N, dtype=E4M3), torch.zeros(2, M, N, dtype=dtype)
    with pytest.raises(error, match=f"matmul_ogs: .*{message}"):
        matmul_ogs(x, w, None, precision_config=PrecisionConfig(flex_ctx=flex), y=y)
    assert not wide(y).any()


def test_one_matrix_takes_one_weight_scale():
    x = torch.ones(4, 4).to(E4M3)
    config = PrecisionConfig(flex_ctx=FlexCtx(rhs_data=InFlexData(scale=torch.ones(4))))
    with pytest.raises(ValueError, match=r"is \(4,\), but must have one element, since 'w' is one matrix"):
        matmul_ogs(x, x, None, precision_config=config)
