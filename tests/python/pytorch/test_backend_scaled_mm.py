"""`F.scaled_mm` under the torch.compile back end, in the layouts that PyTorch's CUDA kernels take."""

import pytest

torch = pytest.importorskip("torch")

from support.compiler import Rewritten, assert_close  # noqa: E402
from support.torch_twin import TOLERANCE  # noqa: E402

from gemmsmith.torch._compiler import backend, products  # noqa: E402

F, BF16, FP8 = torch.nn.functional, torch.bfloat16, torch.float8_e4m3fn
SCALING, SWIZZLED = F.ScalingType, F.SwizzleType.SWIZZLE_32_4_4
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
M, N, K = 256, 384, 384  # Three blocks along k, which some layouts pad to four.
ON_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def to_blocked(scales):
    """Bytes in tiles of 128 by 4, at cuBLAS's offsets. The padding is NaN in both types of scale."""
    (rows, columns), across = scales.shape, -(-scales.shape[1] // 4)
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    flat = torch.full((-(-rows // 128) * across * 512,), 255, dtype=torch.uint8)
    flat[(row // 128 * across + column // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = scales
    return flat


def operand(kind, lines, depth, is_b):
    """Values as (lines, depth), their scales, recipes and swizzles, and the real values."""
    values = torch.randn(lines, depth).to(FP8)
    real = values.float()
    if kind in ("mxfp4", "nvfp4", "two-level"):
        codes = torch.randint(16, (lines, depth))
        values, real = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.float4_e2m1fn_x2), E2M1[codes]
    if kind in ("tensor", "row"):
        scales = torch.rand(lines if kind == "row" else 1, 1) + 0.5
        recipe = SCALING.RowWise if kind == "row" else SCALING.TensorWise
        return values, [scales.T if is_b else scales], [recipe], None, real * scales
    if kind == "line":
        scales = torch.rand(depth // 128, lines).T + 0.5
        return values, [scales], [SCALING.BlockWise1x128], None, real * scales.repeat_interleave(128, 1)
    if kind == "square":
        scales = torch.rand(lines // 128, depth // 128) + 0.5
        padded = F.pad(scales, (0, -scales.shape[1] % 4), value=torch.nan).T
        return values, [padded], [SCALING.BlockWise128x128], None, real * torch.kron(scales, torch.ones(128, 128))
    if kind.startswith("mx"):
        exponents = torch.randint(124, 130, (lines, depth // 32), dtype=torch.uint8)
        scales, real = to_blocked(exponents), real * 2.0 ** (exponents.float() - 127).repeat_interleave(32, 1)
        return values, [scales.view(torch.float8_e8m0fnu)], [SCALING.BlockWise1x32], [SWIZZLED], real
    scales = (torch.rand(lines, depth // 16) + 0.5).to(FP8)
    blocked, real = to_blocked(scales.view(torch.uint8)).view(FP8), real * scales.float().repeat_interleave(16, 1)
    if kind == "nvfp4":
        return values, [blocked], [SCALING.BlockWise1x16], [SWIZZLED], real
    outer, swizzles = torch.rand(1) + 0.5, [SWIZZLED, F.SwizzleType.NO_SWIZZLE]
    return values, [blocked, outer], [SCALING.BlockWise1x16, SCALING.TensorWise], swizzles, real * outer


def problem(kinds, m=M, n=N, k=K, device="cpu", has_bias=True):
    """The function, its arguments, and its result."""
    torch.manual_seed(0)
    (a, scales_a, recipe_a, swizzle_a, real_a), (b, scales_b, recipe_b, swizzle_b, real_b) = (
        operand(kind, lines, k, is_b) for is_b, (kind, lines) in enumerate(zip(kinds, (m, n), strict=True))
    )
    bias = 10 * torch.randn(n).to(BF16) if has_bias else None

    def function(a, b, scales_a, scales_b, bias):
        return F.scaled_mm(a, b, scales_a, recipe_a, scales_b, recipe_b, swizzle_a, swizzle_b, bias).relu()

    arguments = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.to(device), (a, b.T, scales_a, scales_b, bias)
    )
    return function, arguments, (real_a @ real_b.T + (bias if has_bias else 0)).relu().to(device, BF16)


FP8_KINDS = [("tensor",) * 2, ("row",) * 2, ("line", "square"), ("line",) * 2, ("square", "line")]
GROUPED_KINDS = [(kind,) * 2 for kind in ("mxfp8", "mxfp4", "nvfp4", "two-level")]


@pytest.mark.parametrize("kinds", FP8_KINDS + GROUPED_KINDS, ids="-".join)
def test_each_recipe(kinds):
    sizes = {"m": 130, "n": 144, "k": 160} if kinds in GROUPED_KINDS else {}
    function, arguments, expected = problem(kinds, **sizes)
    ours = Rewritten(function)
    assert_close(ours.compiled(*arguments), expected, TOLERANCE[BF16])
    assert "fused 1 of 1" in ours.reports[0] and "with relu" in ours.reports[0]


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("kinds", FP8_KINDS, ids="-".join)
def test_pytorch_reads_the_scales_in_the_same_way(kinds):
    function, arguments, expected = problem(kinds, device="cuda", has_bias=False)
    assert_close(function(*arguments), expected, TOLERANCE[BF16])
    assert_close(Rewritten(function).compiled(*arguments), expected, TOLERANCE[BF16])


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.long), ON_CUDA])
@pytest.mark.parametrize("kinds", [("line", "square"), ("mxfp4",) * 2, ("two-level",) * 2], ids="-".join)
def test_under_inductor_for_any_number_of_rows(kinds, device):
    torch.compiler.reset()
    compiled = torch.compile(problem(kinds)[0], backend=backend, fullgraph=True, options={"max_sms": 4096})
    for rows in 130, 300, 600:
        _, arguments, expected = problem(kinds, m=rows, device=device)
        assert_close(compiled(*arguments), expected, TOLERANCE[BF16])


def reasons_for(function, arguments):
    ours = Rewritten(function)
    with pytest.raises(NotImplementedError, match="_scaled_mm_v2"):  # It is PyTorch's, which has none for the CPU.
        ours.compiled(*arguments)
    return ours.reports[0]


@pytest.mark.parametrize("kinds", [("row",) * 2, ("line", "square"), ("mxfp8",) * 2], ids="-".join)
def test_scales_of_another_shape_are_left_to_pytorch(kinds):
    function, (a, b, (scales,), *others), _ = problem(kinds)
    assert "of its a" in reasons_for(function, (a, b, [scales[:128]], *others))


def test_a_format_that_pytorch_has_tensor_cores_for_is_left_to_it(monkeypatch):
    monkeypatch.setattr(products.Product, "has_rival", True)
    assert "has tensor cores for its format" in reasons_for(*problem(("nvfp4",) * 2)[:2])
