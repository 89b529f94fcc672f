"""vLLM's and FlagGems' `cutlass_scaled_mm` against their formulas in float64. Every sum here is exact in float32."""

import itertools

import pytest

torch = pytest.importorskip("torch")

from support.compat import assert_stored, on_both, sweep, wide  # noqa: E402

from gemmsmith.compat import flag_gems, vllm  # noqa: E402

E4M3, E5M2, INT8, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.bfloat16
M, N, K = 37, 272, 400


@pytest.fixture
def integers(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype, low=-3, high=3: torch.randint(low, high + 1, shape, generator=generator).to(
        device, dtype
    )


@pytest.fixture
def scales(integers):
    return lambda *shape: integers(*shape, dtype=torch.float32, low=1, high=6) / 4


@pytest.fixture
def operands(integers):
    return lambda m, n, k, a=E4M3, b=None: (integers(m, k, dtype=a), integers(n, k, dtype=b or a).T)


def by_vectors(acc, scale_a, scale_b):
    return wide(scale_a).reshape(-1, 1) * acc * wide(scale_b).reshape(1, -1)


def by_blocks(a, b, scale_a, scale_b):
    k, n = (torch.arange(size) // 128 for size in b.shape)
    return (wide(a) * wide(scale_a)[:, k]) @ (wide(b) * wide(scale_b)[k][:, n])


def through_both(a, b, scale_a, scale_b, dtype, bias=None):
    result = vllm.cutlass_scaled_mm(a, b, scale_a, scale_b, dtype, bias)
    c = torch.empty_like(result)
    assert flag_gems.cutlass_scaled_mm(c, a, b, scale_a, scale_b, bias) is None
    assert result.dtype == dtype
    assert torch.equal(wide(c), wide(result))
    return result


A_SCALES, B_SCALES = [(), (1,), (1, 1, 1), (M,), (M, 1), (1, M)], [(), (1, 1), (N,), (N, 1), (1, N)]


@sweep("dtype", [E4M3, E5M2, INT8], on_gpu=[E4M3, INT8])
def test_only_the_count_of_vector_scales_matters(device, operands, scales, integers, dtype):
    (a, b), bias = operands(M, N, K, dtype), integers(N, dtype=BF16)
    for shapes in itertools.product(A_SCALES, B_SCALES) if device == "cpu" else [((M, 1), (N, 1)), ((1,), ())]:
        scale_a, scale_b = (scales(*shape) for shape in shapes)
        expected = by_vectors(wide(a) @ wide(b), scale_a, scale_b) + wide(bias)
        assert_stored(through_both(a, b, scale_a, scale_b, BF16, bias), expected)


SIZES = [(M, N, K), (1, 130, 129), (5, 300, 100), (3, 3, 3 * 128), (2, 128, 128 * 128), (0, N, K), (4, 200, 0)]


@sweep("sizes", SIZES, on_gpu=SIZES[:1])
def test_block_scales(operands, scales, integers, sizes):
    """With one block along K, or as many scales in b as columns, one of the two counts fits the vector mode too."""
    m, n, k = sizes
    (a, b), bias = operands(m, n, k), integers(n, dtype=torch.float32)
    scale_a, scale_b = scales(-(-k // 128), m).T, scales(-(-n // 128), -(-k // 128)).T
    assert_stored(through_both(a, b, scale_a, scale_b, BF16, bias), by_blocks(a, b, scale_a, scale_b) + wide(bias))


@pytest.mark.parametrize("dtype", [E4M3, INT8])
def test_a_vector_scale_beside_a_block_scale(operands, scales, dtype):
    (a, b), block_a, block_b = operands(M, N, K, dtype), scales(M, 4), scales(4, 3)
    for scale_a in (scales(*shape) for shape in A_SCALES):
        expected = by_vectors(by_blocks(a, b, torch.ones(M, 4), block_b), scale_a, torch.ones(1))
        assert_stored(through_both(a, b, scale_a, block_b, BF16), expected)
    for scale_b in (scales(*shape) for shape in B_SCALES):
        expected = by_vectors(by_blocks(a, b, block_a, torch.ones(4, 3)), torch.ones(1), scale_b)
        assert_stored(through_both(a, b, block_a, scale_b, BF16), expected)


def test_vectors_of_scales_fit_square_operands(operands, scales):
    (a, b), scale_a, scale_b = operands(8, 8, 8), scales(8), scales(8)
    assert_stored(through_both(a, b, scale_a, scale_b, BF16), by_vectors(wide(a) @ wide(b), scale_a, scale_b))


def test_a_column_of_weight_scales_that_looks_like_blocks_is_a_vector(operands, scales):
    (a, b), scale_a, scale_b = operands(2, 128, 128 * 128), scales(2, 1), scales(128, 1)
    assert_stored(through_both(a, b, scale_a, scale_b, BF16), by_vectors(wide(a) @ wide(b), scale_a, scale_b))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, E4M3, E5M2])
@pytest.mark.parametrize("types", [(E5M2, E4M3), (INT8, INT8), (E4M3, INT8)])
def test_any_types_and_strides(integers, scales, types, dtype):
    a, b = integers(K, 2 * M, dtype=types[0]).T[::2], integers(K, N + 1, dtype=types[1])[:, 1:]
    scale_a, scale_b, bias = scales(M, 4).bfloat16(), scales(4, 3), scales(2 * N)[::2]
    assert_stored(through_both(a, b, scale_a, scale_b, dtype, bias), by_blocks(a, b, scale_a, scale_b) + wide(bias))
    c = torch.zeros(N, M + 3, dtype=dtype).T[3:]
    flag_gems.cutlass_scaled_mm(c, a, b, scale_a[:, 1], bias)
    assert_stored(c, by_vectors(wide(a) @ wide(b), scale_a[:, 1], bias))


@pytest.mark.parametrize("rows", [(), (2, 3), (2, 1, 3)])
def test_leading_axes(integers, scales, rows):
    a, b = integers(*rows, K, dtype=E4M3), integers(K, N, dtype=E4M3)
    matrix = a.view(-1, K)
    for shape in ((len(matrix),), (*rows, 1)):
        scale_a, scale_b = scales(*shape), scales(N)
        expected = by_vectors(wide(matrix) @ wide(b), scale_a, scale_b)
        assert_stored(through_both(a, b, scale_a, scale_b, BF16), expected.view(*rows, N))
    for shape in ((len(matrix), 4), (*(rows or (1,)), 4)):
        scale_a, scale_b = scales(*shape), scales(4, 3)
        expected = by_blocks(matrix, b, scale_a.view(-1, 4), scale_b)
        assert_stored(through_both(a, b, scale_a, scale_b, BF16), expected.view(*rows, N))


@on_both
@pytest.mark.parametrize("per_token", [False, True])
def test_zero_points_are_subtracted_in_int32(integers, scales, per_token):
    """The sums pass 2^24, so float32 would lose the small difference."""
    k = 4096
    azp = integers(M, 1, dtype=torch.int32, low=120, high=125) if per_token else None
    centred, b = integers(M, k, dtype=torch.int32, low=-1, high=1), integers(N, k, dtype=INT8, low=100, high=127).T
    a, sums = (centred + (azp if per_token else 125)).to(INT8), b.sum(0, keepdim=True, dtype=torch.int32)
    scale_a, scale_b, bias = scales(M, 1), scales(N, 1), integers(N, dtype=BF16)
    adjustment = sums if per_token else 125 * sums
    result = vllm.cutlass_scaled_mm_azp(a[None], b, scale_a, scale_b, torch.float32, adjustment, azp, bias)
    assert_stored(result, (by_vectors(wide(centred) @ wide(b), scale_a, scale_b) + wide(bias))[None])


def test_the_calls_compile_whole_and_hide_from_autograd(operands, scales, integers):
    def calls(c, a, b, by_row, by_column, block_a, block_b, bias, sums, azp):
        flag_gems.cutlass_scaled_mm(c, a, b, block_a, block_b, bias)
        return (
            vllm.cutlass_scaled_mm(a[None], b, by_row, by_column, BF16, bias),
            vllm.cutlass_scaled_mm(a, b, block_a, block_b, torch.float16),
            vllm.cutlass_scaled_mm_azp(a, b, by_row, by_column, BF16, sums, azp, bias),
            c * 1,
        )

    compiled = torch.compile(calls, backend="aot_eager", fullgraph=True)
    for m in (M, 9):
        floats = scales(m), scales(N, 1), scales(m, 4), scales(4, 3), scales(N).requires_grad_()
        given = *operands(m, N, K, INT8), *floats, integers(N, dtype=torch.int32), integers(m, dtype=torch.int32)
        with torch.autocast("cpu"):
            expected = calls(torch.zeros(m, N), *given)
        for found, wanted in zip(compiled(torch.zeros(m, N), *given), expected, strict=True):
            assert torch.equal(found, wanted)
            assert not wanted.requires_grad


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": torch.zeros(N, K, dtype=INT8)}, ValueError, r"'b' is \(272, 400\).* w\.T"),
        ({"a": torch.zeros(M, K)}, TypeError, "'a' is torch.float32"),
        ({"a": torch.zeros(M, K, dtype=E4M3)}, TypeError, "both to be int8"),
        ({"scale_a": 1.0}, TypeError, "'scale_a' is a float"),
        ({"scale_b": torch.ones(N, dtype=torch.int32)}, TypeError, "'scale_b' is torch.int32"),
        ({"scale_b": torch.ones(4, 3)}, ValueError, "block scales, but zero points"),
        ({"scale_b": torch.ones(4, 2)}, ValueError, r"1 or 37 and 1 or 272 .* \(37, 4\) and \(4, 3\)"),
        ({"scale_a": torch.ones(M, 4), "scale_b": torch.ones(3, 4)}, ValueError, r"'scale_b' is \(3, 4\), but"),
        ({"scale_a": torch.ones(M, 4), "scale_b": torch.ones(4, 3)}, ValueError, "block scales, but zero points"),
        ({"out_dtype": "bfloat16"}, TypeError, "'out_dtype' is 'bfloat16'"),
        ({"bias": torch.ones(M)}, ValueError, r"'bias' is \(37,\), but must have 272"),
        ({"azp_adj": None}, TypeError, "'azp_adj' is a NoneType"),
        ({"azp_adj": torch.ones(N)}, TypeError, "'azp_adj' is torch.float32"),
        ({"azp": torch.ones(N, dtype=torch.int32)}, ValueError, r"'azp' is \(272,\)"),
    ],
)
def test_bad_arguments(operands, scales, changes, error, message):
    arguments = dict(zip("ab", operands(M, N, K, INT8), strict=True), scale_a=scales(M), scale_b=scales(N))
    arguments |= {"out_dtype": BF16, "azp_adj": torch.ones(N, dtype=torch.int32)}
    with pytest.raises(error, match=f"cutlass_scaled_mm_azp: .*{message}"):
        vllm.cutlass_scaled_mm_azp(**arguments | changes)


def test_bad_destinations(operands, scales):
    with pytest.raises(ValueError, match=r"'c' is \(272, 37\)"):
        flag_gems.cutlass_scaled_mm(torch.zeros(N, M), *operands(M, N, K), scales(M), scales(N))
    with pytest.raises(ValueError, match=r"'a_scale' is \(2,\)"):
        flag_gems.cutlass_scaled_mm(torch.zeros(M, N), *operands(M, N, K), scales(2), scales(N))
