"""The dense calls of `gemmsmith.compat.quack`."""

import inspect
import itertools

import pytest

torch = pytest.importorskip("torch")

from support.compat import assert_near, assert_rounded, on_both, poisoned, sweep, wide  # noqa: E402
from support.quack_formulas import ACTIVATIONS, GATED, activated, backward, logical  # noqa: E402

import gemmsmith as gs  # noqa: E402
from gemmsmith.compat import quack  # noqa: E402
from gemmsmith.compat.quack import RoundingMode, lowlevel  # noqa: E402

F = torch.nn.functional
L, M, N, K = 3, 48, 80, 32
TILES = (128, 32, 2, 1)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (
            quack.gemm,
            "A B out bias alpha out_dtype out_quant_dim out_transposed out_per_tensor_scale cu_seqlens_m cu_seqlens_k "
            "A_idx batch_idx_permute dynamic_scheduler tuned rounding_mode sr_seed concat_layout split_k split_k_mode",
        ),
        (
            quack.gemm_add,
            "A B C out bias alpha beta out_dtype cu_seqlens_m cu_seqlens_k A_idx batch_idx_permute dynamic_scheduler "
            "tuned concat_layout split_k split_k_mode",
        ),
        (
            quack.gemm_add_inplace,
            "A B out bias alpha beta cu_seqlens_m cu_seqlens_k A_idx batch_idx_permute dynamic_scheduler tuned "
            "concat_layout split_k split_k_mode",
        ),
        (
            quack.gemm_gated,
            "A B C bias activation alpha preact_out postact_out out_dtype postact_dtype cu_seqlens_m A_idx "
            "store_preact dynamic_scheduler tuned config concat_layout split_k split_k_mode",
        ),
        (
            quack.gemm_dgated,
            "A B PreAct activation dx_out postact_out out_dtype postact_dtype colvec_scale colvec_reduce cu_seqlens_m "
            "A_idx dynamic_scheduler tuned config split_k split_k_mode",
        ),
        (
            lowlevel.gemm_act,
            "A B D C PostAct tile_count_semaphore activation tile_M tile_N cluster_M cluster_N pingpong persistent "
            "max_swizzle_size rowvec_bias colvec_bias cu_seqlens_m A_idx",
        ),
        (
            lowlevel.gemm_dgated,
            "A B Out PreAct PostAct tile_count_semaphore activation tile_M tile_N cluster_M cluster_N pingpong "
            "persistent is_dynamic_persistent max_swizzle_size colvec_scale colvec_reduce cu_seqlens_m A_idx "
            "use_clc_persistence",
        ),
    ],
    ids=["gemm", "add", "add_inplace", "act", "dact", "lowlevel_act", "lowlevel_dact"],
)
def test_parameters_are_in_quacks_order(function, names):
    assert list(inspect.signature(function).parameters) == names.split()


BATCHED = ((L,), (L,), (L,))


@sweep(
    "batches",
    [((), (), ()), ((), (), (1,)), ((L,), (L,), ()), BATCHED, ((L,), (), (L,)), ((), (L,), ()), ((1,), (1,), (1,))],
    on_gpu=[BATCHED],
)
def test_gemm(make, batches):
    A, B, bias = make(*batches[0], M, K), make(*batches[1], K, N), make(*batches[2], N)
    acc = wide(A) @ wide(B)
    result = quack.gemm(A, B, bias=bias, alpha=0.5)
    assert (result.dtype, result.device) == (A.dtype, A.device)
    assert_rounded(result, (0.5 * acc + wide(bias)[..., None, :]).reshape(acc.shape))


def test_a_bias_per_batch_is_not_mistaken_for_a_matrix(make):
    A, B, bias = make(L, L, K), make(L, K, N), make(L, N)
    assert_rounded(quack.gemm(A, B, bias=bias), wide(A) @ wide(B) + wide(bias)[:, None])


def test_output_types_and_buffers(make):
    A, B, preact = make(M, K, dtype=torch.float16), make(K, N, dtype=torch.float16), make(M, N)
    out, other = make(M, N, dtype=torch.float32, transposed=True), make(M, N)

    def types(results):
        return [result.dtype for result in results]

    assert quack.gemm(A, B, out) is out
    assert_rounded(out, wide(A) @ wide(B))
    assert quack.gemm(A, B, out_dtype=torch.float32).dtype == torch.float32
    assert quack.gemm_add(A, B, out).dtype == torch.float16
    assert types(quack.gemm_act(A, B, out_dtype=torch.float32)) == [torch.float32, torch.float16]
    assert types(quack.gemm_act(A, B, postact_dtype=torch.float32)) == [torch.float16, torch.float32]
    assert types(quack.gemm_dact(A, B, preact, colvec_reduce=True)) == [torch.float16, torch.bfloat16, torch.float32]
    assert list(map(id, quack.gemm_act(A, B, preact_out=out, postact_out=other))) == [id(out), id(other)]
    assert list(map(id, quack.gemm_dact(A, B, preact, "relu", out, other))) == [id(out), id(other)]


@on_both
def test_gemm_add_with_device_scalars(make, device):
    A, B, C, bias = make(M, K), make(K, N, transposed=True), make(M, N), make(N, dtype=torch.float32)
    alpha, beta = torch.tensor([0.5], device=device), torch.tensor([[[-2.0]]], device=device)
    expected = 0.5 * wide(A) @ wide(B) - 2 * wide(C) + wide(bias)
    assert_rounded(quack.gemm_add(A, B, C, None, bias, alpha, beta), expected)
    assert quack.gemm_add_inplace(A, B, C, bias, alpha, beta) is None
    assert_rounded(C, expected)


@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (2, 1), (1.0, -0.25), (0.0, 3)])
def test_gemm_add_with_host_scalars(make, alpha, beta):
    A, B, C = make(L, M, K), make(L, K, N), make(L, M, N)
    expected = alpha * wide(A) @ wide(B) + beta * wide(C)
    assert quack.gemm_add(A, B, C, C, alpha=alpha, beta=beta) is C
    assert_rounded(C, expected)


def test_only_a_host_beta_of_zero_skips_c(make):
    A, B, C = make(M, K), make(K, N), poisoned(make(M, N))
    assert quack.gemm_add(A, B, C, beta=torch.zeros(1)).isnan().all()
    assert_rounded(quack.gemm_add(A, B, C, beta=0.0), wide(A) @ wide(B))
    quack.gemm_add_inplace(A, B, C, beta=0)
    assert_rounded(C, wide(A) @ wide(B))


@sweep("activation", ACTIVATIONS, on_gpu=["quick_gelu", "swiglu_oai"])
def test_gemm_act(make, activation):
    # The large C passes the limit of 7 that other libraries give swiglu_oai. The fp32 output shows that the
    # activation sees z before it is rounded.
    A, B, C, bias = make(L, M, K), make(L, K, N), make(L, M, N, bound=8), make(L, N)
    z = 0.5 * wide(A) @ wide(B) + wide(C) + wide(bias)[:, None]
    preact, postact = quack.gemm_act(A, B, C, bias, activation, 0.5, postact_dtype=torch.float32)
    assert_rounded(preact, z)
    assert_near(postact, activated(activation, z))


@on_both
def test_store_preact(make):
    A, B = make(M, K), make(K, N, transposed=True)
    preact, postact = quack.gemm_gated(A, B, activation="reglu", store_preact=False)
    assert preact is None
    assert_rounded(postact, activated("reglu", wide(A) @ wide(B)))


def test_a_preact_buffer_is_written_whatever_store_preact_says(make):
    A, B, buffer = make(M, K), make(K, N), poisoned(make(M, N))
    assert quack.gemm_act(A, B, activation="relu", preact_out=buffer, store_preact=False)[0] is buffer
    assert_rounded(buffer, wide(A) @ wide(B))


@sweep("activation", ACTIVATIONS, on_gpu=["gelu_tanh_approx", "swiglu_oai"])
def test_gemm_dact(make, activation):
    A, B, scale = make(L, M, K), make(L, K, N), make(L, M, dtype=torch.float32, bound=2)
    preact = make(L, M, 2 * N if activation in GATED else N, bound=8)
    results = quack.gemm_dact(A, B, preact, activation, out_dtype=torch.float32, colvec_scale=scale, colvec_reduce=True)
    for actual, expected in zip(results, backward(activation, wide(A) @ wide(B), preact, scale), strict=True):
        assert_near(actual, expected)


@sweep("case", itertools.product([None, "silu", "swiglu"], [False, True], [False, True]), [("swiglu", False, False)])
def test_gemm_dact_of_matrices_in_place(make, case):
    activation, has_scale, reduce = case
    A, B, preact = make(M, K), make(K, N), make(M, 2 * N if activation in GATED else N, bound=4)
    scale = make(M) if has_scale else None
    expected = backward(activation, wide(A) @ wide(B), preact, scale)[: 2 + reduce]
    results = quack.gemm_dgated(A, B, preact, activation, preact, colvec_scale=scale, colvec_reduce=reduce)
    for actual, wanted in zip(results, expected, strict=True):
        assert_near(actual, wanted)


@pytest.mark.parametrize("batch", [(), (L,)])
@pytest.mark.parametrize("n", [N, M])
def test_gemm_dgated_with_pairs_of_rows(make, batch, n):
    A, B, scale = make(*batch, M, K), make(*batch, K, n), make(*batch, M)
    preact = make(*batch, 2 * M, n, bound=4, transposed=True)
    results = quack.gemm_dgated(A, B, preact, "geglu", colvec_scale=scale, colvec_reduce=True)
    assert results[0].stride() == preact.stride()
    for actual, expected in zip(results, backward("geglu", wide(A) @ wide(B), preact, scale, dim=-2), strict=True):
        assert_near(actual, expected)


@sweep("activation", [None, "relu", "relu_sq", "gelu_tanh_approx", "swiglu"], on_gpu=["relu_sq"])
def test_lowlevel_gemm_act(make, device, activation):
    A, B, C, row, column = make(L, M, K), make(L, N, K), make(L, M, N), make(L, N), make(L, M, dtype=torch.float32)
    z = wide(A) @ wide(B).mT + wide(C) + wide(row)[:, None] + wide(column)[..., None]
    expected = activated(activation, z)
    D, postact = poisoned(make(L, M, N)), poisoned(make(*expected.shape))
    semaphore = torch.zeros(1, dtype=torch.int32, device=device)
    lowlevel.gemm_act(A, B, D, C, postact, semaphore, activation, *TILES, rowvec_bias=row, colvec_bias=column)
    assert_rounded(D, z)
    assert_near(postact, expected)
    assert semaphore.item() == 0


def test_lowlevel_gemm_act_without_d_and_c(make):
    A, B, postact = make(L, M, K, transposed=True), make(L, N, K), poisoned(make(L, M, N, transposed=True))
    lowlevel.gemm_act(A, B, None, None, postact, None, "relu", *TILES)
    assert_rounded(postact, F.relu(wide(A) @ wide(B).mT))


@sweep(
    "case",
    [("relu", "N"), ("relu", "M"), ("swiglu", "N"), ("swiglu", "M")],
    on_gpu=[("swiglu", "N"), ("swiglu", "M")],
)
def test_lowlevel_gemm_dact(make, case):
    activation, major = case
    m_major, pair = major == "M", 2 if activation in GATED else 1
    shape = (L, pair * M, N) if m_major else (L, M, pair * N)
    A, B, scale = make(L, M, K), make(L, N, K), make(L, M, dtype=torch.float32)
    preact = make(*shape, bound=4, transposed=m_major)
    out, postact = poisoned(make(*shape, transposed=m_major)), poisoned(make(L, M, N, transposed=m_major))
    partial = poisoned(make(L, M, -(-N // TILES[1]), dtype=torch.float32))
    lowlevel.gemm_dgated(
        A, B, out, preact, postact, None, activation, *TILES, colvec_scale=scale, colvec_reduce=partial
    )
    expected = backward(activation, wide(A) @ wide(B).mT, preact, scale, dim=-2 if m_major else -1)
    for actual, wanted in zip((out, postact, partial.sum(-1)), expected, strict=True):
        assert_near(actual, wanted)


def subsets(*names):
    return [subset for size in range(1, len(names) + 1) for subset in itertools.combinations(names, size)]


def check_concat(make, function, layout, transposed, batch=(), m=M):
    """One call under `concat_layout`. `transposed` names the tensors whose last axis is not contiguous."""
    shapes = {"A": (m, K), "B": (K, N), "C": (m, N), "out": (m, N), "bias": (N,)}
    t = {name: make(*batch, *shape, transposed=name in transposed) for name, shape in shapes.items()}
    A, B, C, out, bias = (logical(name, tensor, layout) for name, tensor in t.items())
    z = A @ B + bias[..., None, :]
    if function == "gemm":
        quack.gemm(t["A"], t["B"], t["out"], t["bias"], concat_layout=layout)
    elif function == "gemm_add":
        z = z + 2 * C
        quack.gemm_add(t["A"], t["B"], t["C"], t["out"], t["bias"], beta=2.0, concat_layout=layout)
    elif function == "gemm_add_inplace":
        z = z + out
        quack.gemm_add_inplace(t["A"], t["B"], t["out"], t["bias"], concat_layout=layout)
    else:
        z = z + C
        postact = quack.gemm_act(t["A"], t["B"], t["C"], t["bias"], function, 1.0, t["out"], concat_layout=layout)[1]
        assert_rounded(postact, activated(function, z))
    actual = logical("out", t["out"], layout).to(torch.bfloat16)
    torch.testing.assert_close(actual, z.to(torch.bfloat16), rtol=0, atol=0, msg=f"{layout=}, {transposed=}")


@pytest.mark.parametrize("function", ["gemm_add", "gemm_add_inplace", "relu", "reglu"])
@pytest.mark.parametrize("transposed", [(), ("B",), ("A", "C"), ("A", "out"), ("A", "B", "C", "out")], ids=str)
def test_every_concat_layout(make, function, transposed):
    for layout in subsets("A", "B", "out", "bias", *["C"] * (function != "gemm_add_inplace")):
        check_concat(make, function, layout, transposed, batch=(2,) * (len(layout) % 2))


CONCAT_USES = {
    "forward": ("reglu", ("B", "bias"), ("B",)),
    "weight gradient": ("gemm", ("out",), ("A",)),
    "accumulated weight gradient": ("gemm_add_inplace", ("out",), ("A",)),
    "input gradient": ("gemm", ("B",), ()),
    "rows and columns": ("gemm", ("B", "out"), ("B",)),
}


@sweep("use", CONCAT_USES, on_gpu=CONCAT_USES)
def test_concat_layouts_of_a_gated_layer(make, use):
    check_concat(make, *CONCAT_USES[use])


@pytest.mark.parametrize(("layout", "transposed"), [(("B",), ()), (("A",), ("A",))])
def test_stacked_k_when_b_is_the_smaller_operand(make, layout, transposed):
    check_concat(make, "gemm", layout, transposed, m=2 * N)


def test_concat_layout_as_one_string(make):
    A, B, bias = make(M, K), make(K, N, transposed=True), make(N)
    expected = wide(A) @ logical("B", B, ["B"]) + logical("bias", bias, ["bias"])
    assert_rounded(quack.gemm(A, B, bias=bias, concat_layout="B,bias"), expected)


@sweep("dtype", [torch.bfloat16, torch.float16], on_gpu=[torch.bfloat16])
def test_stochastic_rounding(device, dtype):
    step = torch.finfo(dtype).eps
    A, B = torch.ones(128, K, dtype=dtype, device=device), torch.full((K, 128), 1 / K, dtype=dtype, device=device)
    bias = torch.full((128,), step / 4, device=device)

    def rounded(seed):
        return quack.gemm(A, B, bias=bias, rounding_mode=RoundingMode.RS, sr_seed=seed)

    result = rounded(7)
    assert wide(result).unique().tolist() == [1, 1 + step]
    # A quarter should go up. The bound is five standard deviations.
    assert abs((result > 1).double().mean().item() - 0.25) < 5 * (0.25 * 0.75 / result.numel()) ** 0.5
    assert torch.equal(result, rounded(7))
    assert torch.equal(result, rounded(torch.tensor([7], dtype=torch.int32, device=device)))
    assert not torch.equal(result, rounded(0))
    assert not torch.equal(result, rounded(7 + 2**40))


def test_stochastic_rounding_of_a_stacked_weight_gradient(make):
    A, B = make(M, K, transposed=True, bound=4), make(K, N, bound=4)
    result = quack.gemm(A, B, rounding_mode=RoundingMode.RS, concat_layout=("out",))
    exact, actual = wide(A) @ wide(B), logical("out", result, ["out"])
    assert ((actual - exact).abs() <= exact.abs() * torch.finfo(result.dtype).eps).all()
    assert not torch.equal(actual, exact.to(result.dtype).double())


EMPTY_SUM = (L, M, N, 0)


@sweep("sizes", [EMPTY_SUM, (0, M, N, K), (L, 0, N, K), (L, M, 0, K), (L, 0, 0, 0)], [EMPTY_SUM, (L, M, 0, K)])
def test_gemm_dgated_of_empty_sizes(make, sizes):
    batch, m, n, k = sizes
    A, B, preact, scale = make(batch, m, k), make(batch, k, n), make(batch, m, 2 * n), make(batch, m)
    results = quack.gemm_dgated(A, B, preact, "reglu", colvec_scale=scale, colvec_reduce=True)
    for actual, expected in zip(results, backward("reglu", wide(A) @ wide(B), preact, scale), strict=True):
        assert_rounded(actual, expected)


@pytest.mark.parametrize("sizes", [EMPTY_SUM, (0, M, N, K), (L, 0, N, K), (L, M, 0, K)], ids=str)
@pytest.mark.parametrize("layout", [None, ("B",), ("out",), ("A", "bias")], ids=str)
def test_forward_calls_of_empty_sizes(make, sizes, layout):
    batch, m, n, k = sizes
    A, B, C, bias = make(batch, m, k), make(batch, k, n), make(batch, m, n), make(batch, n)
    names = layout or ()
    z = wide(A) @ wide(B) + wide(C) + logical("bias", bias, names)[:, None]
    preact, postact = quack.gemm_gated(A, B, C, bias, "reglu", concat_layout=layout)
    assert_rounded(postact, activated("reglu", z))
    for result in preact, quack.gemm_add(A, B, C, bias=bias, concat_layout=layout):
        assert_rounded(logical("out", result, names), z)


@pytest.mark.parametrize("tiles", [0, 1, 2])
def test_lowlevel_partial_sums_of_no_columns(make, tiles):
    partial, empty = poisoned(make(L, M, tiles, dtype=torch.float32)), make(L, M, 0)
    lowlevel.gemm_dact(make(L, M, K), make(L, 0, K), empty, empty, empty, None, "glu", *TILES, colvec_reduce=partial)
    assert_rounded(partial.sum(-1), torch.zeros(L, M))


def test_hints_change_nothing(make):
    A, B = make(L, M, K), make(L, K, N)
    hints = {"dynamic_scheduler": True, "tuned": False, "split_k": 4, "split_k_mode": quack.SplitKMode.PARALLEL}
    assert_rounded(quack.gemm(A, B, batch_idx_permute=torch.tensor([2, 0, 1]), **hints), wide(A) @ wide(B))
    assert_rounded(quack.gemm_act(A, B, config=object(), **hints)[1], wide(A) @ wide(B))


@sweep("split_k", [None, 0, 1, 3, 1000], on_gpu=[3])
def test_split_k_runs_the_epilogue_once(make, split_k, monkeypatch):
    configs, call = [], gs.Fused.__call__
    monkeypatch.setattr(gs.Fused, "__call__", lambda *args, **kw: configs.append(kw["config"]) or call(*args, **kw))
    A, B, C, bias = make(M, 512), make(512, N), make(M, N), make(N)
    z = wide(A) @ wide(B)
    for mode in quack.SplitKMode:
        out = C.clone()
        quack.gemm_add_inplace(A, B, out, bias, split_k=split_k, split_k_mode=mode)
        assert_rounded(out, z + wide(C) + wide(bias))
    offsets = torch.tensor([0, M], device=A.device)
    assert_rounded(quack.gemm_act(A, B, activation="relu", cu_seqlens_m=offsets, split_k=split_k)[1], z.relu())
    assert set(configs) == {{3: "split3", 1000: "split256"}.get(split_k)}


def test_no_gradients_are_recorded(make):
    A, B, C, bias, scale = (make(*shape).requires_grad_() for shape in ((M, K), (K, N), (M, N), (N,), (M,)))
    results = [
        quack.gemm(A, B, bias=bias, alpha=torch.ones(1, requires_grad=True), concat_layout=("B", "out")),
        quack.gemm_add(A, B, C),
        *quack.gemm_act(A, B, C, bias, "swiglu"),
        *quack.gemm_dact(A, B, C, "relu", colvec_scale=scale, colvec_reduce=True),
    ]
    assert not any(result.requires_grad for result in results)
    expected = wide(A) @ wide(B) + wide(C)
    quack.gemm_add_inplace(A, B, C)
    assert_rounded(C, expected)
    lowlevel.gemm_act(A, B.mT, None, None, C, None, None, *TILES)
    assert_rounded(C, wide(A) @ wide(B))
    assert C.is_leaf
    assert torch.is_grad_enabled()


def test_autocast_does_not_narrow_the_operands():
    A, B = torch.full((M, K), 1 + 2**-10, dtype=torch.float16), torch.ones(K, N, dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        result = quack.gemm(A, B)
        assert torch.is_autocast_enabled("cpu")
    assert result.dtype == torch.float16
    assert_rounded(result, wide(A) @ wide(B))


def every_call(make):
    """Each function, with valid arguments and the output among them."""
    A, B, x, out = make(M, K), make(K, N), make(M, N), torch.zeros(M, N, dtype=torch.bfloat16)
    tiles = dict(zip(("tile_M", "tile_N", "cluster_M", "cluster_N"), TILES, strict=True))
    low = {"A": A, "B": B.mT, "PostAct": out, "tile_count_semaphore": None, "activation": "relu", **tiles}
    return out, {
        quack.gemm: {"A": A, "B": B, "out": out},
        quack.gemm_add: {"A": A, "B": B, "C": x, "out": out},
        quack.gemm_add_inplace: {"A": A, "B": B, "out": out},
        quack.gemm_act: {"A": A, "B": B, "preact_out": out},
        quack.gemm_dact: {"A": A, "B": B, "PreAct": x, "postact_out": out},
        lowlevel.gemm_act: {"D": None, "C": None, **low},
        lowlevel.gemm_dact: {"Out": make(M, N), "PreAct": x, **low},
    }


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


BAD_ARGUMENTS = [
    (quack.gemm, {"B": zeros(N, K)}, ValueError, r"gemm: 'A' is \(48, 32\) and 'B' is \(80, 32\).*\(L, K, N\)"),
    (quack.gemm, {"A": zeros(K)}, ValueError, r"'A' is \(32,\)"),
    (quack.gemm, {"A": zeros(2, M, K), "B": zeros(L, K, N)}, ValueError, r"'A' is \(2, 48, 32\)"),
    (quack.gemm, {"A": (zeros(M, K), zeros(M))}, TypeError, "'A' is a tuple"),
    (quack.gemm, {"bias": zeros(M, N)}, ValueError, r"'bias' is \(48, 80\), .* \(80,\) or \(1, 80\)"),
    (quack.gemm, {"alpha": zeros(N)}, ValueError, "'alpha' is .* one element"),
    (quack.gemm, {"alpha": None}, TypeError, "'alpha' is None"),
    (quack.gemm, {"out_dtype": torch.float32}, ValueError, "'out' is torch.bfloat16, but torch.float32"),
    (quack.gemm, {"out_dtype": "mxfp8"}, TypeError, "Block-scaled"),
    (quack.gemm, {"out_quant_dim": -2}, NotImplementedError, "block-scaled"),
    (quack.gemm, {"out_transposed": True}, NotImplementedError, "block-scaled"),
    (quack.gemm, {"out_per_tensor_scale": 2.0}, NotImplementedError, "block-scaled"),
    (quack.gemm, {"rounding_mode": 2}, ValueError, "'rounding_mode' is 2"),
    (quack.gemm, {"rounding_mode": 1, "sr_seed": None}, TypeError, "'sr_seed' is None"),
    (quack.gemm, {"rounding_mode": 1, "out": zeros(M, N, dtype=torch.float32)}, ValueError, "RS needs bfloat16"),
    (quack.gemm, {"concat_layout": ("D",)}, ValueError, "'concat_layout' has 'D'"),
    (quack.gemm, {"A": zeros(M, 7), "B": zeros(7, N), "concat_layout": ("B",)}, ValueError, "K is 7, which is odd"),
    (quack.gemm_add, {"C": zeros(N)}, ValueError, r"gemm_add: 'C' is \(80,\)"),
    (quack.gemm_add, {"C": None}, TypeError, "'C' is a NoneType"),
    (quack.gemm_add_inplace, {"out": None}, TypeError, "'out' is a NoneType"),
    (quack.gemm_add_inplace, {"concat_layout": ("C",)}, ValueError, "shares memory"),
    (quack.gemm_act, {"activation": "gelu"}, ValueError, "'activation' is 'gelu', .*'gelu_erf'"),
    (quack.gemm_act, {"activation": "glu", "B": zeros(K, 7)}, ValueError, "N is 7"),
    (quack.gemm_act, {"activation": "glu", "postact_out": zeros(M, N)}, ValueError, r"'postact_out' .* \(48, 40\)"),
    (quack.gemm_dact, {"activation": "glu"}, ValueError, r"'PreAct' .* \(48, 160\) or \(96, 80\)"),
    (quack.gemm_dact, {"colvec_scale": zeros(N)}, ValueError, r"'colvec_scale' is \(80,\)"),
    (quack.gemm_dact, {"colvec_reduce": zeros(M, 1)}, TypeError, "'colvec_reduce' is a tensor"),
    (lowlevel.gemm_act, {"B": zeros(K, N)}, ValueError, r"lowlevel.gemm_act: .*\(L, N, K\)"),
    (lowlevel.gemm_dact, {"Out": zeros(M, 2 * N)}, ValueError, r"'Out' is \(48, 160\)"),
    (lowlevel.gemm_dact, {"colvec_reduce": zeros(M)}, ValueError, r"'colvec_reduce' is \(48,\)"),
    (lowlevel.gemm_dact, {"colvec_reduce": zeros(M, 0)}, ValueError, r"'colvec_reduce' is \(48, 0\)"),
]


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    BAD_ARGUMENTS,
    ids=[f"{function.__name__}-{'-'.join(changes)}" for function, changes, *_ in BAD_ARGUMENTS],
)
def test_bad_arguments_are_refused_before_anything_is_written(make, function, changes, error, message):
    out, calls = every_call(make)
    with pytest.raises(error, match=message):
        function(**calls[function] | changes)
    assert not out.any()
