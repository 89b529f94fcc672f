"""Every suite: what measures it, and how its result is shown.

A new suite takes a row in SUITES, and the markers `<!-- NAME -->` and `<!-- /NAME -->` on its page.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import columns
import summaries
from columns import Columns
from results import ALIGNED, AT_PEAK, LIBRARY, OUR_BF16, Row, SuiteResult

if TYPE_CHECKING:
    from workloads import Options, Workloads

PAGE = Path("docs/performance.md")
FASTEST_PEER = "the fastest peer"


@dataclass(frozen=True)
class Suite:
    # The function that yields the workloads, as MODULE:NAME. It is imported late, since a report needs no PyTorch.
    source: str
    # A suite with a peer is in the chart of ratios. The others compare gemmsmith with itself.
    peer: str = ""
    # The peer where that one is not installed.
    stand_in: str = ""
    summary: Callable[[list[Row]], str] = summaries.mean_and_worst
    figures: Callable[[list[Row]], Columns] = columns.measured
    page: Path = PAGE
    # For a suite of many rows: how many of the worst its page shows.
    shown: int | None = None
    # A sweep over M has a chart of its own, docs/NAME.svg, between the markers of `NAME-chart`.
    is_sweep: bool = False
    on_gpu: bool = True

    def workloads(self, options: "Options") -> "Workloads":
        return pkgutil.resolve_name(self.source)(options)


SUITES = {
    "model-decode": Suite("model_suites:model_decode", FASTEST_PEER, summary=summaries.by_format),
    "model-generate": Suite("model_suites:model_generate", "transformers"),
    "model-train": Suite("model_suites:model_train", FASTEST_PEER),
    "model-train-small": Suite("model_suites:model_train_small", "transformers"),
    "model-lora": Suite("model_suites:model_lora", "peft"),
    "model-sizes": Suite("model_suites:model_sizes", "transformers"),
    "model-others": Suite("model_suites:model_others", FASTEST_PEER),
    "dense": Suite("dense_suites:dense", "cuBLAS"),
    "shapes": Suite("shape_suites:shapes", "cuBLAS", summary=summaries.spread, shown=10),
    "odd-of-aligned": Suite("shape_suites:odd_of_aligned", ALIGNED),
    "sustained": Suite("shape_suites:sustained", "cuBLAS"),
    "fused": Suite("dense_suites:fused", "torch.compile"),
    "loss": Suite("loss_suite:loss", "torch.compile"),
    "grouped": Suite("grouped_suites:grouped", "torch._grouped_mm"),
    "grouped-k": Suite("grouped_suites:grouped_k", "torch._grouped_mm"),
    "moe-prefill": Suite("expert_suites:moe_prefill", "triton_kernels", stand_in="torch.compile"),
    "moe-train": Suite("expert_suites:moe_train", "torch.compile"),
    "fp8-linear": Suite("fp8_training_suites:fp8_linear", "cuBLAS in bf16"),
    "model-train-fp8": Suite("model_suites:model_train_fp8", "torch.compile in bf16"),
    "moe-train-fp8": Suite("fp8_training_suites:moe_train_fp8", OUR_BF16),
    "fp8-row": Suite("eight_bit_suites:fp8_row", "torch._scaled_mm"),
    "fp8-block": Suite("eight_bit_suites:fp8_block", "torch._scaled_mm"),
    "deepgemm": Suite("eight_bit_suites:deepgemm", "DeepGEMM"),
    "int8-row": Suite("eight_bit_suites:int8_row", "torch.compile"),
    "grouped-fp8": Suite("eight_bit_suites:grouped_fp8", "torch._grouped_mm in bf16"),
    "decode": Suite("decode_suites:decode", "cuBLAS"),
    "decode-fp8": Suite("decode_suites:decode_fp8", "torch._scaled_mm per tensor"),
    "moe-decode": Suite("serving_suites:moe_decode", "triton_kernels", stand_in="torch.compile"),
    "moe-one-token": Suite("serving_suites:moe_one_token", AT_PEAK),
    "four-bit": Suite("narrow_suites:four_bit", FASTEST_PEER, summary=summaries.by_format),
    "four-bit-rows": Suite(
        "narrow_suites:four_bit_rows", FASTEST_PEER, summary=summaries.by_format, shown=10, is_sweep=True
    ),
    "four-bit-experts": Suite("narrow_expert_suite:four_bit_experts", FASTEST_PEER),
    "four-bit-gradient": Suite("narrow_suites:four_bit_gradient", "cuBLAS in bf16", summary=summaries.by_format),
    "narrow-8": Suite("narrow_suites:narrow_8", "cuBLAS in bf16", summary=summaries.by_format),
    "sparse": Suite("sparse_suite:sparse", "cuSPARSELt"),
    "fp32-large": Suite("fp32_suite:large", "cuBLAS"),
    "fp32-small": Suite("fp32_suite:small", "cuBLAS"),
    "tf32": Suite("fp32_suite:tf32", "cuBLAS"),
    "portable": Suite("dense_suites:portable", "cuBLAS"),
    "rows": Suite("decode_suites:rows", "cuBLAS", is_sweep=True),
    "export": Suite("export_suite:export", LIBRARY),
    "host": Suite("host_suites:host", "torch.mm"),
    "host-wide": Suite("host_suites:host_wide", "PyTorch"),
    "host-autograd": Suite("host_suites:host_autograd", "PyTorch"),
    "backend-eager": Suite("host_suites:backend_eager", "Inductor"),
    "cpu": Suite("cpu_suites:cpu", "PyTorch", summary=summaries.by_kind, on_gpu=False),
    "moe-scaling": Suite("expert_suites:moe_scaling", summary=summaries.scaling, figures=columns.with_growth),
    "moe-fp8": Suite("eight_bit_suites:moe_fp8", summary=summaries.fp8_layer),
    "fp8-linear-sizes": Suite("fp8_training_suites:fp8_linear_sizes", summary=summaries.by_format),
    "fp8-convergence": Suite("convergence_suite:convergence", summary=summaries.convergence, figures=columns.losses),
    "invariance": Suite("decode_suites:invariance", summary=summaries.invariance),
    "four-bit-formats": Suite("narrow_suites:four_bit_formats", summary=summaries.by_format, shown=10),
    "four-bit-setups": Suite("narrow_suites:four_bit_setups", summary=summaries.by_format),
    "four-bit-invariant": Suite("narrow_suites:four_bit_invariant", summary=summaries.invariance),
    "quantize": Suite("quantize_suites:quantize", summary=summaries.quantize),
    "error": Suite(
        "quantize_suites:error", summary=summaries.error, figures=columns.errors, page=Path("docs/quantization.md")
    ),
    "busy": Suite("setup_suites:busy", "PyTorch"),
    "tf32-switch": Suite("setup_suites:tf32_switch", "PyTorch"),
    "partition": Suite("setup_suites:partition", "cuBLAS"),
    "schedule": Suite("setup_suites:schedule"),
    "nvrtc-12": Suite("setup_suites:nvrtc_12"),
    "first-call": Suite("first_call_suites:first_call", summary=summaries.slowest, figures=columns.seconds),
    "cold": Suite("first_call_suites:cold", summary=summaries.longest_wait),
    "tuning": Suite("first_call_suites:tuning", summary=summaries.slowest, figures=columns.seconds),
}


def peer_of(result: SuiteResult) -> str:
    suite = SUITES[result.suite]
    return suite.stand_in if any(suite.stand_in in row.peers for row in result.rows) else suite.peer


def summary_of(result: SuiteResult) -> str:
    if not result.rows:
        return "Nothing was measured."
    suite = SUITES[result.suite]
    sentences = [suite.summary(result.rows), *summaries.absences(result.rows)]
    if peer_of(result) != suite.peer:
        sentences.append(f"The peer is {suite.stand_in}, since {suite.peer} is not installed.")
    if result.partial or result.failures:
        sentences.append("Some rows are missing.")
    return " ".join(sentences)


def table_of(result: SuiteResult) -> list[list[str]]:
    """The header and the rows, as text."""
    rows, figures = result.rows, SUITES[result.suite].figures(result.rows)
    table = {"workload": [row.name for row in rows], **figures, "config": [row.config for row in rows]}
    return [list(table), *map(list, zip(*table.values(), strict=True))]
