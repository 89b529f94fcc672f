"""The CPU's packed weights against float64: each major, tail and kind of scale."""

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.parametrize("backend", ["cpu-onednn"], indirect=True)

# A format and its block, for a weight (N, K).
WEIGHTS = [
    (None, None),
    ("int8", (1, -1)),
    ("int8", (1, 32)),
    ("int8", (1, 20)),
    ("float8_e4m3fn", (128, 128)),
    ("float8_e5m2", (1, 256)),
    ("mxfp8", None),
    ("mxfp4", None),
]
SHAPES = {  # M, N, K
    "one row": (1, 200, 330),
    "two rows, K split": (2, 70, 20002),
    "every tail": (9, 147, 422),
    "several tiles": (150, 330, 262),
    "a long K": (40, 70, 4200),
}


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def real(x):
    return (x.dequantize() if isinstance(x, gs.Quantized) else x).double()


def product(a, b):
    return gs.matmul(a, b, out_dtype="float32", config="cpu-onednn")


def check(a, b):
    result, expected = product(a, b).double(), real(a) @ real(b)
    finite = expected.isfinite()
    assert ((result - expected).abs() <= 2.0**-19 * (real(a).abs() @ real(b).abs()))[finite].all()
    torch.testing.assert_close(result[~finite], expected[~finite], equal_nan=True)


def n_major(b):
    if not isinstance(b, gs.Quantized):
        return b.contiguous()
    return gs.Quantized(b.values.contiguous(), b.scales.contiguous(), block=b.block, format=b.format)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("kind", "block"), WEIGHTS)
def test_every_weight_in_both_majors(backend, kind, block, dtype):
    for m, n, k in SHAPES.values():
        weight = normal(n, k, dtype=dtype)
        b = (gs.quantize(weight, kind, block=block) if kind else weight).T
        check(normal(m, k, dtype=dtype), b)
        check(normal(k, m, dtype=dtype).T, n_major(b))


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("kind", ["mxfp4", "mxfp8", "mxfp8_e5m2"])
def test_mx_scales_of_any_size(backend, kind, rows):
    values = gs.quantize(normal(70, 320), kind).values
    for byte in (0, 1, 20, 62, 63, 127, 230, 255):
        scales = torch.full((70, 10), byte, dtype=torch.uint8)
        weight = gs.Quantized(values, scales, format=kind)
        size = 2.0 ** min(60, (127 - byte) // 2)
        for b in (weight.T, n_major(weight.T), weight):
            check(normal(rows, b.shape[0]) * size, b)
        check(weight, normal(320, rows) * size)


@pytest.mark.parametrize(("left", "right"), [(1.0, 0.01), (1e34, 1e-34), (1e-34, 1e34), (1.0, float("inf"))])
def test_block_scales_of_any_size_on_both_sides(backend, left, right):
    a = gs.quantize(normal(20, 400), "float8_e4m3fn", block=(1, 128))
    b = gs.quantize(normal(150, 400), "float8_e4m3fn", block=(128, 128))
    check(*(gs.Quantized(x.values, x.scales * size, block=x.block) for x, size in ((a, left), (b.T, right))))


@pytest.mark.parametrize(("kind", "block"), WEIGHTS)
def test_bits_do_not_depend_on_threads(backend, kind, block):
    before = gs.get_num_threads()
    try:
        for m, n, k in SHAPES.values():
            b = (gs.quantize(normal(n, k), kind, block=block) if kind else normal(n, k)).T
            results = []
            for threads in (1, 3):
                gs.set_num_threads(threads)
                results.append(product(normal(m, k), b))
            assert torch.equal(*results)
    finally:
        gs.set_num_threads(before)


def test_a_changed_weight_is_read_again(backend):
    x, weight = normal(8, 128), normal(64, 128)
    first = product(x, weight.T)
    assert torch.equal(product(x, weight.neg_().T), -first)
