"""What quantizing costs: in time, and in error."""

from dataclasses import replace
from functools import partial
from typing import Any

import timing
import torch
from eight_bit_data import FP8, ROW, SQUARE, STRIP, real
from eight_bit_suites import FP8_BLOCKS, Shape
from results import COPY, OURS, SEPARATE, Row
from torch import Tensor
from verify import WrongResultError, verify
from workloads import Options, Workloads, configs, label, normal, row

import gemmsmith as gs

MATRIX = (8192, 7168)
PRODUCT = (8192, 4096, 2048)  # M, N, K
ERROR_SIDE = 512
ERROR_DEPTHS = [512, 2048, 8192]
# Sums that are further off than this are wrong, and not merely coarse.
ERROR_LIMITS = {"default": 2.0**-8, "fast": 0.5}

Rule = dict[str, Any]
RULES: dict[str, Rule] = {
    "e4m3, 1×128": {"format": FP8, "block": STRIP},
    "e4m3, 128×128": {"format": FP8, "block": SQUARE},
    "e4m3, 128×1": {"format": FP8, "block": (128, 1)},
    "e4m3, per row": {"format": FP8, "block": ROW},
    "e4m3, per column": {"format": FP8, "block": (-1, 1)},
    "e4m3, per tensor": {"format": FP8},
    "e4m3, given scale": {"format": FP8, "scale": 2.0**-5},
    "int8, per row": {"format": torch.int8, "block": ROW},
    "int8, per row, with zero points": {"format": torch.int8, "block": ROW, "symmetric": False},
}


def quantize(_: Options) -> Workloads:
    for name, rule in RULES.items():
        yield f"{label(MATRIX)}, {name}", partial(_kernel_row, rule)
    yield f"product {label(PRODUCT)}", partial(_fused_row, PRODUCT, False)
    yield f"SwiGLU {label(PRODUCT)}", partial(_fused_row, PRODUCT, True)


def _beyond_a_step(result: Tensor, right: Tensor) -> int:
    """Half a step of e4m3 or of int8, and a little for the product."""
    return int((~((result - right).abs() <= right.abs() / 15 + right.abs().max() / 240)).sum())


def _verify_real(contenders: dict[str, timing.Contender], arguments: timing.ArgumentSet, expected: Tensor) -> None:
    for name, contender in contenders.items():
        verify({name: real}, (contender(*arguments),), expected, count_wrong=_beyond_a_step)


def _kernel_row(rule: Rule, name: str) -> Row:
    sets = timing.rotation(lambda: (normal(*MATRIX),))
    (x,) = sets[0]
    if "scale" in rule:
        rule = rule | {"scale": torch.tensor(rule["scale"], device=x.device)}
    contenders: dict[str, timing.Contender] = {OURS: partial(gs.quantize, **rule)}
    _verify_real(contenders, sets[0], x.float())
    contenders[COPY] = lambda x: x[: len(x) * 3 // 4].clone()
    measured = row(name, "gs.quantize", timing.time_on_gpu(contenders, sets, rounds=5), context=(COPY,))
    return replace(measured, moved_bytes=3 * x.numel())


@gs.fuse
def _quantized(acc: Any, gated: bool) -> Any:
    return gs.quantize(gs.swiglu(*gs.halves(acc)) if gated else acc, FP8, block=STRIP)


def _fused_row(shape: Shape, gated: bool, name: str) -> Row:
    product = partial(gs.matmul, activation="swiglu" if gated else None)
    contenders: dict[str, timing.Contender] = {
        OURS: lambda a, b: _quantized(a, b, gated),
        SEPARATE: lambda a, b: gs.quantize(product(a, b), FP8, block=STRIP),
    }
    sets = [FP8_BLOCKS.operands(*tensors) for tensors in timing.rotation(partial(FP8_BLOCKS.draw, *shape))]
    a, b = sets[0]
    z = real(a) @ real(b)
    gate, up = z.chunk(2, dim=-1)
    _verify_real(contenders, sets[0], gate * gate.sigmoid() * up if gated else z)
    times = timing.time_on_gpu(contenders | {"bf16 output": product}, sets, rounds=5)
    return row(name, configs(_quantized.explain(a, b, gated)), times, context=(SEPARATE, "bf16 output"))


def error(_: Options) -> Workloads:
    by_row, strips, squares = (RULES[f"e4m3, {name}"] for name in ("per row", "1×128", "128×128"))
    integers = RULES["int8, per row"]
    schemes: dict[str, tuple[Rule | None, Rule | None]] = {
        "bf16": (None, None),
        "e4m3, per tensor": (RULES["e4m3, per tensor"],) * 2,
        "e4m3, per row": (by_row, by_row),
        "e4m3, in blocks": (strips, squares),
        "e5m2, per row": (by_row | {"format": torch.float8_e5m2},) * 2,
        "int8, per row": (integers, integers),
        "bf16 by e4m3 in blocks": (None, squares),
        "bf16 by int8 per row": (None, integers),
    }
    rows = {name: partial(_error_row, *rules, "default", False) for name, rules in schemes.items()}
    rows["e4m3, per row, fast"] = partial(_error_row, by_row, by_row, "fast", False)
    rows["e4m3, per row, positive data"] = partial(_error_row, by_row, by_row, "default", True)
    rows["e4m3, per row, positive data, fast"] = partial(_error_row, by_row, by_row, "fast", True)
    yield from rows.items()


def _error_row(a_rule: Rule | None, w_rule: Rule | None, precision: Any, positive: bool, name: str) -> Row:
    def narrowed(x: Tensor, rule: Rule | None) -> tuple[Any, Tensor]:
        operand: Any = x.bfloat16() if rule is None else gs.quantize(x, **rule)
        return operand, operand.double() if rule is None else real(operand, torch.float64)

    def distance(result: Tensor, right: Tensor) -> float:
        return float((result - right).norm() / right.norm())

    of_operands, of_sums = {}, {}
    for depth in ERROR_DEPTHS:
        x, w = (normal(ERROR_SIDE, depth, dtype=torch.float32) for _ in range(2))
        x, w = (x.abs(), w.abs()) if positive else (x, w)
        (a, real_a), (b, real_w) = narrowed(x, a_rule), narrowed(w, w_rule)
        exact = real_a @ real_w.T
        sums = distance(gs.matmul(a, b.T, out_dtype="float32", precision=precision), exact)
        if not sums <= ERROR_LIMITS[precision]:
            raise WrongResultError(f"the sums are off by {sums:.1e} at K = {depth}")
        of_sums[f"sums, K={depth}"] = sums
        of_operands[f"quantizing, K={depth}"] = distance(exact, x.double() @ w.double().T)
    config = configs(gs.explain(a, b.T, out_dtype="float32", precision=precision))
    return Row(name, config, 0, errors=of_operands | of_sums)
