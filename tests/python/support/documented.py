"""The table of docs/support.md, a case for each of its rows, and the word that a plan earns."""

from dataclasses import replace
from pathlib import Path

from support import backends
from support.architectures import HOPPER, UNKNOWN
from support.case import BF16, FP16, FP32, SHIFTED, SHIFTED_COLUMNS, Case, Data, Output
from support.ranges import E4M3, INT8
from support.table.common import operands, ragged_k, ragged_rows, stacked
from support.table.eight_bit import BYTE_COLUMNS, BYTE_ROWS, a_of, b_of, by_line, per_column, plain
from support.table.features import epilogue_kinds, formats
from support.table.four_bit import weights
from support.table.sparse import of_type, sparse

PAGE = Path(__file__).parents[3] / "docs/support.md"
CPU = "CPU"
COLUMNS = {
    "Hopper kernel": (HOPPER,),
    "portable, sm_80 to sm_87": ("sm_80", "sm_86", "sm_87"),
    "portable, sm_89 and later": ("sm_89", "sm_100", "sm_110", "sm_120", UNKNOWN),
}
SIZES = (136, 256, 256)


def cells():
    """Each row's words, by its feature and then by column."""
    lines = [line for line in PAGE.read_text(encoding="utf-8").splitlines() if line.startswith("|")]
    (_, *columns), _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {feature: dict(zip(columns, words, strict=True)) for feature, *words in rows}


def _fields():
    by_format, kinds, fast = formats(), epilogue_kinds(SIZES), {"precision": "fast"}
    lengths, loader = (72, 0, 64), {"config": "split1-loadgather"}
    rows, depth = ragged_rows(lengths, 256, 256), ragged_k(lengths)
    sparse_b, grouped = sparse("b", by_format["bf16"]), weights()
    return {
        "bfloat16": by_format["bf16"],
        "float16": by_format["fp16"],
        "16 bits, M-major A and N-major B": operands(majors="mn"),
        "operands off a 16-byte boundary": plain(a_of(BF16, layout=SHIFTED), b_of(BF16, layout=SHIFTED_COLUMNS)),
        "float32": operands(dtype=FP32),
        'float32 as tf32, `precision="fast"`': operands(dtype=FP32) | fast,
        "tf32, N-major B": operands(dtype=FP32, majors="kn") | fast,
        "float32 A, 8-bit B": plain(a_of(FP32), per_column(b_of(INT8))),
        "fp8": by_format["fp8-line"],
        'fp8, `precision="fast"`': by_format["fp8-line"] | fast,
        "fp8, block scales": by_format["fp8-block"],
        "int8": by_format["int8"],
        "int8, N-major B": by_line(a_of(INT8), b_of(INT8, layout=BYTE_ROWS)),
        "16-bit A, fp8 B": by_format["bf16-fp8"],
        "16-bit A, int8 B": by_format["fp16-int8"],
        "bfloat16 A, MXFP4 B": by_format["bf16-mxfp4"],
        "bfloat16 A, int4 B with zero points": plain(a_of(BF16), grouped["int4-zeros"].packed()),
        "bfloat16 A, NVFP4 B": plain(a_of(BF16), grouped["nvfp4"].packed()),
        "bfloat16 A, NF4 B": plain(a_of(BF16), grouped["nf4"].packed()),
        "bfloat16 A, int8 B in groups of 32": plain(a_of(BF16), grouped["int8-32"]),
        "bfloat16 A, transposed NF4 B": plain(a_of(BF16), weights(axis=-1)["nf4"].packed()),
        "fp8 A, int4 B": plain(a_of(), grouped["int4"].packed()),
        "MXFP8 A, MXFP4 B": by_format["mxfp8-mxfp4"],
        "batches": operands("2, m, k", "2, k, n"),
        "ragged rows": rows,
        "ragged rows, `gather`": ragged_rows(lengths, 256, 256, gather="int32") | loader,
        "ragged K, M-major A and N-major B": depth,
        "ragged K, `gather`": ragged_k(lengths, gather="int32") | loader,
        "ragged K, tf32": ragged_k(lengths, dtype=FP32) | fast,
        "ragged K, fp8": depth | by_line(a_of(layout=BYTE_COLUMNS), b_of(layout=BYTE_ROWS)),
        "`concat` along K": {"b": stacked(128)},
        "`batch_invariant`": {"batch_invariant": True},
        "elementwise epilogues": kinds["linear"],
        "gated activations": kinds["halves"],
        "stochastic rounding": kinds["rounding"],
        "reductions to a few hundred elements": kinds["reduce"],
        "larger reductions": epilogue_kinds((1024, *SIZES[1:]))["reduce"],
        "outputs quantized in blocks of (1, 128)": kinds["quantize-blocks"],
        "outputs quantized per row": kinds["quantize-rows"],
        "2:4 B, 16 bits": sparse_b,
        "2:4 B, fp8": sparse("b", of_type(E4M3, by_line)),
        "2:4 B, int8": sparse("b", by_format["int8"]),
        "2:4 B in 8 bits, 16-bit A": sparse("b", plain(a_of(FP16), per_column(b_of(INT8)))),
        "2:4 B, gated activations": sparse_b | kinds["halves"],
        "2:4 B, ragged rows": sparse("b", rows),
        "2:4 B, ragged K": sparse("b", depth),
        "2:4 B, float32 A": sparse("b", plain(a_of(FP32), b_of(INT8))),
        "2:4 A": sparse("a", by_format["bf16"]),
        "2:4 A, ragged rows": sparse("a", rows),
    }


# With K whole, no launch is there for speed alone.
_BASE = Case("", "a row of docs/support.md", SIZES, outputs=(Output(),), config="split1")
FEATURES = {feature: replace(_BASE, name=feature, **fields) for feature, fields in _fields().items()}


def word_for(name, case, expected):
    """How that architecture carries out the case."""
    try:
        steps = [
            step
            for step in backends.explain_for(name, case, expected).steps
            if step.config not in ("schedule", "check-offsets")
        ]
    except (TypeError, ValueError):
        return "no"
    places = [index for index, step in enumerate(steps) if step.config.startswith(("hopper-", "narrow-", "portable-"))]
    if name == HOPPER and steps[places[0]].config.startswith("portable-"):
        return "portable"
    verbs = {"widen": "widened", "dequantize": "widened", "copy": "copied", "gather": "copied", "write": "terms"}
    words = [verbs[step.purpose.split()[0]] for step in steps[: places[0]]]
    words += ["separate" for _ in steps[places[-1] + 1 :]]
    return " and ".join(dict.fromkeys(words)) or "native"


def planned_cells():
    """What the table's columns for GPUs should say. Where a column's architectures differ, it has all their words."""

    def row(case):
        expected = Data(case).expected(on_tensor_cores=False)
        words = {column: {word_for(name, case, expected) for name in names} for column, names in COLUMNS.items()}
        return {column: " or ".join(sorted(found)) for column, found in words.items()}

    return {feature: row(case) for feature, case in FEATURES.items()}
