"""8-bit products: dense, over ragged rows, and in an expert layer."""

import importlib
from collections.abc import Callable
from functools import partial

import expert_peers
import grouped_suites
import timing
import torch
from eight_bit_data import FP8, ROW, SQUARE, STRIP, Scheme, draw, real
from expert_suites import Model
from results import OUR_BF16, OURS, Row
from torch import Tensor
from verify import WrongResultError, verify, wrong_elements, wrong_rows
from workloads import Options, Workloads, compiled, configs, label, normal, row

import gemmsmith as gs

Shape = tuple[int, int, int]
SHAPES = [(4096, 4096, 7168), (4096, 7168, 2048), (4096, 24576, 1536), (8192, 8192, 8192)]  # M, N, K
DEEPGEMM_SHAPES = [
    *SHAPES[:3],
    (3072, 2304, 7168),
    (8192, 32768, 512),
    (64, 4096, 7168),
    (128, 7168, 2048),
    (1, 7168, 2048),
]
FP8_ROWS, FP8_BLOCKS, INT8_ROWS = Scheme(FP8, ROW, ROW), Scheme(FP8, STRIP, SQUARE), Scheme(torch.int8, ROW, ROW)
DEEPSEEK = Model(7168, 2048, 32, 8)
TOKENS = 4096


def _scaled_mm(a: Tensor, a_scales: Tensor, w: Tensor, w_scales: Tensor, fast: bool = False) -> Tensor:
    return torch._scaled_mm(a, w.T, a_scales, w_scales.T, out_dtype=torch.bfloat16, use_fast_accum=fast)


def _int_mm(a: Tensor, a_scales: Tensor, w: Tensor, w_scales: Tensor) -> Tensor:
    return (torch._int_mm(a, w.T) * a_scales * w_scales.T).bfloat16()


def fp8_row(_: Options) -> Workloads:
    for fast in (False, True):
        peers = {"torch._scaled_mm": partial(_scaled_mm, fast=fast)}
        for shape in SHAPES:
            yield label(shape) + ", fast" * fast, partial(_dense_row, FP8_ROWS, shape, peers, fast=fast)


def fp8_block(_: Options) -> Workloads:
    for shape in SHAPES:
        yield label(shape), partial(_dense_row, FP8_BLOCKS, shape, {"torch._scaled_mm": _scaled_mm})


def deepgemm(_: Options) -> Workloads:
    for shape in DEEPGEMM_SHAPES:
        yield label(shape), partial(_deepgemm_row, *shape)


def _deepgemm_row(m: int, n: int, k: int, name: str) -> Row:
    library = importlib.import_module("deep_gemm")

    def make() -> timing.ArgumentSet:
        a, a_scales, w, w_scales = FP8_BLOCKS.draw(m, n, k)
        # DeepGEMM would copy scales whose columns do not start on 16 bytes.
        padded = a_scales.new_empty(k // 128, -(-m // 4) * 4).T[:m].copy_(a_scales)
        return a, padded, w, w_scales, normal(m, n)

    def ours(*tensors: Tensor, call: timing.Contender = gs.matmul) -> object:
        return call(*FP8_BLOCKS.operands(*tensors[:4]), out=tensors[4])

    def theirs(is_dependent: bool, *tensors: Tensor) -> Tensor:
        library.set_pdl(is_dependent)
        library.fp8_gemm_nt(tensors[:2], tensors[2:4], tensors[4])
        return tensors[4]

    contenders: dict[str, timing.Contender] = {
        OURS: ours,
        "DeepGEMM": partial(theirs, False),
        "DeepGEMM, dependent": partial(theirs, True),
    }
    sets = timing.rotation(make, timing.rotation_bytes(m))
    a, b = FP8_BLOCKS.operands(*sets[0][:4])
    verify(contenders, sets[0], real(a) @ real(b), sets[0][4])
    return row(name, configs(ours(*sets[0], call=gs.explain)), timing.time_on_gpu(contenders, sets), 2 * m * n * k)


def int8_row(options: Options) -> Workloads:
    peers = compiled(_int_mm, options)
    for shape in SHAPES[:2]:
        yield label(shape), partial(_dense_row, INT8_ROWS, shape, peers)


def _dense_row(scheme: Scheme, shape: Shape, peers: dict[str, timing.Contender], name: str, fast: bool = False) -> Row:
    def ours(*tensors: Tensor, call: timing.Contender = gs.matmul) -> object:
        return call(*scheme.operands(*tensors), precision="fast" if fast else "default")

    contenders = {OURS: ours, **peers}
    sets = timing.rotation(partial(scheme.draw, *shape))
    a, b = scheme.operands(*sets[0])
    # Without promotion, one element's error has no tight bound.
    verify(contenders, sets[0], real(a) @ real(b), count_wrong=wrong_rows if fast else wrong_elements)
    m, n, k = shape
    return row(name, configs(ours(*sets[0], call=gs.explain)), timing.time_on_gpu(contenders, sets), 2 * m * n * k)


def grouped_fp8(_: Options) -> Workloads:
    for shape in grouped_suites.SHAPES:
        yield label(shape), partial(_grouped_row, *shape)


def _grouped_row(experts: int, mean_rows: int, n: int, k: int, name: str) -> Row:
    def make() -> timing.ArgumentSet:
        tensors = FP8_BLOCKS.draw(experts * mean_rows, n, k, experts)
        a, b = FP8_BLOCKS.operands(*tensors)
        return real(a).bfloat16(), real(b.mT).bfloat16().mT, a, b

    sets = [make(), make()]  # Either side's share of them is many times the L2 cache.
    wide_a, _, a, b = sets[0]
    offsets = grouped_suites.random_offsets(experts, wide_a)
    ends, rows = offsets[1:].clone(), real(a)
    contenders: dict[str, timing.Contender] = {
        OURS: lambda _a, _b, a, b: gs.matmul(a, b, offsets=offsets),
        f"{grouped_suites.PEER} in bf16": lambda a, b, *_: torch._grouped_mm(a, b, ends),
    }
    expected = torch.cat([rows[span] @ real(b[e]) for e, span in enumerate(grouped_suites.spans(offsets))])
    verify(contenders, sets[0], expected, count_wrong=wrong_rows)
    config = configs(gs.explain(a, b, offsets=offsets))
    return row(name, config, timing.time_on_gpu(contenders, sets), 2 * rows.numel() * n)


def moe_fp8(options: Options) -> Workloads:
    yield "DeepSeek-V3", partial(_layer_row, DEEPSEEK, options)


def _layer_row(model: Model, options: Options, name: str) -> Row:
    shapes = (model.experts, 2 * model.inner, model.hidden), (model.experts, model.hidden, model.inner)
    stored = [gs.Quantized(*draw(shape, FP8, SQUARE, size=0.02), block=SQUARE) for shape in shapes]
    exact = [real(weight).mT for weight in stored]
    wide = [weight.bfloat16() for weight in exact]
    sets = [model.inputs(model.even_ids(TOKENS)) for _ in range(2)]
    x, ids, weights = sets[0]

    def ours(*inputs: Tensor) -> object:
        x, ids, weights = inputs
        return gs.moe(x, ids, weights, stored[0].mT, stored[1].mT, quantize_activations=FP8)

    quantized = gs.quantize(x, FP8, block=STRIP)
    rounded = _requantizer(quantized, ids, stored[0].mT)
    expected = expert_peers.loop_layer(_checked(real(quantized), x.float()), ids, weights, exact[0], exact[1], rounded)
    verify({OURS: ours}, sets[0], expected, count_wrong=wrong_rows)
    peers = {f"{key} in bf16": layer for key, layer in compiled(expert_peers.grouped_mm_layer, options).items()}
    layers: dict[str, timing.Contender] = {OUR_BF16: gs.moe, **peers}
    others = {key: partial(_with_weights, layer, wide) for key, layer in layers.items()}
    verify(
        others, sets[0], expert_peers.loop_layer(x.float(), ids, weights, exact[0], exact[1]), count_wrong=wrong_rows
    )
    times = timing.time_on_gpu({OURS: ours, **others}, sets, rounds=5)
    return row(name, "gs.moe", times, model.flops(TOKENS), tuple(others))


def _checked(ours: Tensor, exact: Tensor) -> Tensor:
    """A value near a tie may round to e4m3 either way, by far more than a layer's other errors. So the reference goes
    on from our rounding, once that is within half a step and what the fp8 sums lose.
    """
    bound = 2.0**-4 * exact.abs() + 2.0**-9 * exact.abs().amax(-1, keepdim=True)
    if wrong := int((~((ours - exact).abs() <= bound)).sum()):
        raise WrongResultError(f"{OURS}: {wrong} of {exact.numel()} quantized activations are wrong")
    return ours


def _requantizer(x: gs.Quantized, ids: Tensor, w_in: gs.Quantized) -> Callable[[Tensor], Tensor]:
    """Takes each expert's exact pre-activation in turn, and gives our activation."""
    order = gs.sort_by_expert(ids, w_in.shape[0])
    up = gs.fuse(lambda acc: gs.quantize(gs.swiglu(*gs.halves(acc)), FP8, block=STRIP))
    rows = real(up(x, w_in, offsets=order.offsets, gather=order.tokens))
    spans = iter(grouped_suites.spans(order.offsets))
    return lambda z: _checked(rows[next(spans)], expert_peers.swiglu(z))


def _with_weights(layer: timing.Contender, weights: list[Tensor], *inputs: Tensor) -> object:
    return layer(*inputs, *weights)
