"""`cu_seqlens_m`, `cu_seqlens_k` and `A_idx` in `gemmsmith.compat.quack`, against one product per group."""

import itertools

import pytest

torch = pytest.importorskip("torch")

from support.compat import NAN, assert_near, assert_rounded, on_both, poisoned, sweep, wide  # noqa: E402
from support.quack_formulas import GATED, activated, backward, logical  # noqa: E402

from gemmsmith.compat import quack  # noqa: E402
from gemmsmith.compat.quack import lowlevel  # noqa: E402

# Empty groups come first, in the middle and last, and the end of the ragged axis belongs to none.
CU = [0, 0, 37, 37, 38, 170, 170]
L, LIVE, TOTAL = len(CU) - 1, CU[-1], 184
M, N, K, SOURCE = 48, 80, 32, 56
TILES = (128, 32, 2, 1)


def varlen(name, device, gather):
    """The keywords of a call. Indices repeat, and are -1 where no group reads them."""
    keywords = {name: torch.tensor(CU, dtype=torch.int32, device=device)}
    if gather:
        keywords["A_idx"] = torch.tensor([7 * r % SOURCE if r < LIVE else -1 for r in range(TOTAL)]).int().to(device)
    return keywords


def by_rows(A, B, keywords):
    """The live rows of the product."""
    A = wide(A)[keywords["A_idx"].cpu()] if "A_idx" in keywords else wide(A)
    return torch.cat([A[lo:hi] @ b for (lo, hi), b in zip(itertools.pairwise(CU), wide(B), strict=True)])


def by_depth(A, B, keywords):
    A = wide(A)[:, keywords["A_idx"].cpu()] if "A_idx" in keywords else wide(A)
    return torch.stack([A[:, lo:hi] @ wide(B)[lo:hi] for lo, hi in itertools.pairwise(CU)])


def for_each_row(per_group):
    return wide(per_group).repeat_interleave(torch.tensor(CU).diff(), dim=0)


def allocated(result):
    assert not result[LIVE:].any()
    return result[:LIVE]


def supplied(result):
    assert result[LIVE:].isnan().all()
    return result[:LIVE]


@sweep("gather", [False, True], on_gpu=[True])
def test_linear_calls_with_ragged_rows(make, device, gather):
    keywords = varlen("cu_seqlens_m", device, gather)
    A, B, C, bias = make(SOURCE if gather else TOTAL, K), make(L, K, N), make(TOTAL, N), make(L, N)
    C[LIVE:] = NAN
    expected = 0.5 * by_rows(A, B, keywords) - 2 * wide(C)[:LIVE] + for_each_row(bias)
    assert_rounded(allocated(quack.gemm_add(A, B, C, None, bias, 0.5, -2.0, **keywords)), expected)
    quack.gemm_add_inplace(A, B, C, bias, 0.5, -2.0, **keywords)
    assert_rounded(supplied(C), expected)


def test_gemm_with_what_all_groups_share(make, device):
    keywords = varlen("cu_seqlens_m", device, False)
    A, B, bias, out = make(TOTAL, K), make(K, N), make(N), poisoned(make(TOTAL, N, dtype=torch.float32))
    expected = wide(A)[:LIVE] @ wide(B) + wide(bias)
    assert quack.gemm(A, B, out, bias, **keywords) is out
    assert_rounded(supplied(out), expected)
    result = quack.gemm(A, B, bias=bias, out_dtype=torch.float16, rounding_mode=quack.RoundingMode.RS, **keywords)
    assert result.dtype == torch.float16
    assert_near(allocated(result), expected)


def test_a_bias_per_group_is_not_mistaken_for_a_matrix(make):
    A, B, bias = make(3, K), make(3, K, N), make(3, N)
    result = quack.gemm(A, B, bias=bias, cu_seqlens_m=torch.tensor([0, 0, 3, 3]))
    assert_rounded(result, wide(A) @ wide(B)[1] + wide(bias)[1])


@sweep("gather", [False, True], on_gpu=[True])
def test_linear_calls_with_ragged_k(make, device, gather):
    keywords = varlen("cu_seqlens_k", device, gather)
    A, B = make(M, SOURCE if gather else TOTAL, transposed=True), make(TOTAL, N)
    C, bias = make(L, M, N, dtype=torch.float32), make(L, N)
    B[LIVE:] = NAN
    acc = by_depth(A, B, keywords)
    assert_rounded(quack.gemm(A, B, poisoned(make(L, M, N)), **keywords), acc)
    expected = 0.5 * acc - 2 * wide(C) + wide(bias)[:, None]
    assert_rounded(quack.gemm_add(A, B, C, None, bias, 0.5, -2.0, torch.float32, **keywords), expected)
    quack.gemm_add_inplace(A, B, C, bias, 0.5, -2.0, **keywords)
    assert_rounded(C, expected)


@sweep("case", itertools.product(["relu_sq", "swiglu"], [False, True]), on_gpu=[])
def test_gemm_act(make, device, case):
    activation, gather = case
    keywords = varlen("cu_seqlens_m", device, gather)
    A, B, C, bias = make(SOURCE if gather else TOTAL, K), make(L, K, N), make(TOTAL, N), make(L, N)
    z = 0.5 * by_rows(A, B, keywords) + wide(C)[:LIVE] + for_each_row(bias)
    buffer = poisoned(make(TOTAL, N))
    preact, postact = quack.gemm_act(A, B, C, bias, activation, 0.5, buffer, postact_dtype=torch.float32, **keywords)
    assert preact is buffer
    assert_rounded(supplied(preact), z)
    assert_near(allocated(postact), activated(activation, z))
    preact, alone = quack.gemm_act(A, B, C, bias, activation, 0.5, store_preact=False, **keywords)
    assert preact is None
    assert_near(allocated(alone), activated(activation, z))


@sweep("activation", ["relu", "swiglu"], on_gpu=["relu"])
def test_lowlevel_gemm_act(make, device, activation):
    keywords = varlen("cu_seqlens_m", device, True)
    A, B, C, row, column = make(SOURCE, K), make(L, N, K), make(TOTAL, N), make(L, N), make(TOTAL, dtype=torch.float32)
    z = by_rows(A, B.mT, keywords) + wide(C)[:LIVE] + for_each_row(row) + wide(column)[:LIVE, None]
    expected = activated(activation, z)
    D, postact = poisoned(make(TOTAL, N)), poisoned(make(TOTAL, expected.shape[1]))
    lowlevel.gemm_act(A, B, D, C, postact, None, activation, *TILES, rowvec_bias=row, colvec_bias=column, **keywords)
    assert_rounded(supplied(D), z)
    assert_near(supplied(postact), expected)


@sweep("case", itertools.product(["silu", "swiglu"], [False, True]), on_gpu=[("swiglu", True)])
def test_gemm_dact_at_both_levels(make, device, case):
    activation, gather = case
    keywords = varlen("cu_seqlens_m", device, gather)
    A, B, scale = make(SOURCE if gather else TOTAL, K), make(L, N, K), make(TOTAL, dtype=torch.float32)
    preact = make(TOTAL, 2 * N if activation in GATED else N, bound=4)
    preact[LIVE:] = scale[LIVE:] = NAN
    expected = backward(activation, by_rows(A, B.mT, keywords), preact[:LIVE], scale[:LIVE])
    results = quack.gemm_dact(A, B.mT, preact, activation, colvec_scale=scale, colvec_reduce=True, **keywords)
    for actual, wanted in zip(results, expected, strict=True):
        assert_near(allocated(actual), wanted)

    out, postact = poisoned(preact.clone()), poisoned(make(TOTAL, N))
    partial = poisoned(make(TOTAL, 3, dtype=torch.float32))
    columns = {"colvec_scale": scale, "colvec_reduce": partial}
    lowlevel.gemm_dact(A, B, out, preact, postact, None, activation, *TILES, **columns, **keywords)
    for actual, wanted in zip((supplied(out), supplied(postact), supplied(partial).sum(-1)), expected, strict=True):
        assert_near(actual, wanted)


def layouts(*names):
    return [subset for size in range(len(names) + 1) for subset in itertools.combinations(names, size)]


@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.parametrize("b_is_k_major", [False, True])
def test_every_concat_layout_of_ragged_rows(make, device, gather, b_is_k_major):
    keywords = varlen("cu_seqlens_m", device, gather)
    A, B = make(SOURCE if gather else TOTAL, K, transposed=True), make(L, K, N, transposed=b_is_k_major)
    C, out, bias = make(TOTAL, N, transposed=True), make(TOTAL, N, transposed=True), make(L, N)
    for layout in layouts("A", "B", "C", "out", "bias"):
        z = by_rows(logical("A", A, layout), logical("B", B, layout), keywords)
        z += logical("C", C, layout)[:LIVE] + for_each_row(logical("bias", bias, layout))
        postact = quack.gemm_gated(A, B, C, bias, "reglu", 1.0, poisoned(out), concat_layout=layout, **keywords)[1]
        assert_rounded(supplied(logical("out", out, layout)).bfloat16(), z)
        assert_rounded(allocated(postact), activated("reglu", z))


@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.parametrize("transposed", [(), ("C",), ("out",), ("C", "out")], ids=str)
def test_every_concat_layout_of_ragged_k(make, device, gather, transposed):
    keywords = varlen("cu_seqlens_k", device, gather)
    A, B, bias = make(M, SOURCE if gather else TOTAL), make(TOTAL, N, transposed=True), make(L, N)
    C, out = (make(L, M, N, transposed=name in transposed) for name in ("C", "out"))
    for layout in layouts("A", "B", "C", "out", "bias"):
        z = by_depth(logical("A", A, layout), logical("B", B, layout), keywords)
        z += logical("C", C, layout) + logical("bias", bias, layout)[:, None]
        quack.gemm_add(A, B, C, poisoned(out), bias, concat_layout=layout, **keywords)
        assert_rounded(logical("out", out, layout).bfloat16(), z)


@on_both
def test_the_stacked_weights_of_an_expert_layer(make, device):
    rows, depth = varlen("cu_seqlens_m", device, True), varlen("cu_seqlens_k", device, True)
    x, w, bias, dz = make(SOURCE, K), make(L, N, K), make(L, N), make(TOTAL, N)
    interleaved = logical("B", w.mT, ["B"])
    z = by_rows(x, interleaved, rows) + for_each_row(logical("bias", bias, ["bias"]))
    preact, postact = quack.gemm_gated(x, w.mT, None, bias, "reglu", concat_layout=("B", "bias"), **rows)
    assert_rounded(allocated(preact), z)
    assert_rounded(allocated(postact), activated("reglu", z))
    dx = quack.gemm(dz, w, cu_seqlens_m=rows["cu_seqlens_m"], concat_layout=("B",))
    assert_rounded(allocated(dx), by_rows(dz, interleaved.mT, {}))
    dw = quack.gemm(x.T, dz, poisoned(torch.empty_like(w)).mT, concat_layout=("out",), **depth)
    assert_rounded(logical("out", dw, ["out"]).bfloat16(), by_depth(x.T, dz, depth))


@pytest.mark.parametrize("groups", [0, 2])
@pytest.mark.parametrize("total", [0, 8])
def test_no_groups_and_only_empty_ones(make, groups, total):
    cu, bias = torch.zeros(groups + 1, dtype=torch.int32), make(groups, N)
    results = quack.gemm_gated(make(total, K), make(groups, K, N), None, bias, "glu", cu_seqlens_m=cu)
    for result, width in zip(results, (N, N // 2), strict=True):
        assert_rounded(result, torch.zeros(total, width))
    result = quack.gemm(make(M, total), make(total, N), bias=bias, cu_seqlens_k=cu)
    assert_rounded(result, wide(bias)[:, None].expand(groups, M, N))


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


RAGGED_K = {"cu_seqlens_m": None, "cu_seqlens_k": torch.tensor([0, K]), "B": zeros(K, N), "out": zeros(1, TOTAL, N)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cu_seqlens_k": torch.tensor(CU)}, ValueError, "gemm: 'cu_seqlens_m' and 'cu_seqlens_k' were both"),
        ({"cu_seqlens_m": CU}, TypeError, "'cu_seqlens_m' is a list"),
        ({"cu_seqlens_m": torch.tensor(CU).float()}, TypeError, "'cu_seqlens_m' is torch.float32"),
        ({"cu_seqlens_m": torch.tensor([CU])}, ValueError, "'cu_seqlens_m' is .* one axis"),
        ({"cu_seqlens_m": torch.tensor(CU, device="meta")}, ValueError, "'cu_seqlens_m' is on meta"),
        ({"cu_seqlens_m": zeros(0, dtype=torch.int32)}, ValueError, "'cu_seqlens_m' is empty"),
        ({"cu_seqlens_m": torch.tensor(CU[1:])}, ValueError, r"of 5 groups .* \(5, K, N\)"),
        ({"cu_seqlens_m": 2 * torch.tensor(CU)}, ValueError, "offsets"),
        ({"cu_seqlens_m": None, "A_idx": torch.tensor([0])}, ValueError, "'A_idx' was given alone"),
        ({"A_idx": torch.tensor([0])}, ValueError, r"'out' is \(184, 80\), .* \(1, 80\)"),
        ({"A": zeros(L, TOTAL, K)}, ValueError, r"must be \(M, K\) and \(6, K, N\)"),
        ({"bias": zeros(TOTAL, N)}, ValueError, r"'bias' is .* \(80,\) or \(6, 80\)"),
        ({"concat_layout": ("out",)}, ValueError, "'cu_seqlens_m' divides that axis"),
        (RAGGED_K | {"B": zeros(1, K, N)}, ValueError, r"under 'cu_seqlens_k' they must be \(M, K\) and \(K, N\)"),
        (RAGGED_K | {"A_idx": torch.tensor([0])}, ValueError, "K is 1 as in 'A_idx'"),
        (RAGGED_K | {"concat_layout": ("B",)}, ValueError, "'cu_seqlens_k' divides that axis"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(make, changes, error, message):
    arguments = {"A": make(TOTAL, K), "B": make(L, K, N), "out": zeros(TOTAL, N), "cu_seqlens_m": torch.tensor(CU)}
    with pytest.raises(error, match=message):
        quack.gemm(**arguments | changes)
    assert not arguments["out"].any()


def test_ragged_rows_cannot_be_pairs(make):
    with pytest.raises(ValueError, match=r"'PreAct' is .* to be \(184, 160\)\."):
        quack.gemm_dgated(make(TOTAL, K), make(L, K, N), make(2 * TOTAL, N), "glu", cu_seqlens_m=torch.tensor(CU))
