"""The columns of a suite's table, as text under their headings."""

from collections.abc import Callable, Mapping, Sequence

from results import HELD_OUT_LOSS, OURS, READING, Row, excess_losses

Columns = dict[str, list[str]]


def measured(rows: list[Row]) -> Columns:
    """The times, and whatever else the rows hold: rates, ratios, memory and errors."""
    columns = {f"{OURS} µs": [f"{row.ours:.1f}" for row in rows]}
    if any(row.flops for row in rows):
        rates = [row.flops / row.ours / 1e6 for row in rows]
        columns["TFLOP/s"] = [f"{rate:.0f}" if rate >= 10 else f"{rate:.2f}" for rate in rates]
    if any(row.moved_bytes for row in rows):
        columns["GB/s"] = [f"{row.moved_bytes / row.ours / 1e3:.0f}" if row.moved_bytes else "" for row in rows]
    columns |= _by_contender([row.peers | row.context for row in rows], "µs", lambda us: f"{us:.1f}")
    if any(READING in row.context for row in rows):
        columns["share of reading"] = [
            f"{row.context[READING] / row.ours:.2f}" if READING in row.context else "" for row in rows
        ]
    if any(row.peers for row in rows):
        columns["ratio"] = [f"{row.ratio:.3f}" if row.peers else "" for row in rows]
    return columns | _by_contender([row.peak_bytes for row in rows], "MiB", lambda x: f"{x / 2**20:.0f}") | errors(rows)


def with_growth(rows: list[Row]) -> Columns:
    names = ("time per work", "memory per work")
    return measured(rows) | {name: [f"{row.growth[index]:.2f}" for row in rows] for index, name in enumerate(names)}


def seconds(rows: list[Row]) -> Columns:
    return {"seconds": [f"{row.ours / 1e6:.2f}" for row in rows]}


def losses(rows: list[Row]) -> Columns:
    return {
        HELD_OUT_LOSS: [f"{row.errors[HELD_OUT_LOSS]:.4f}" for row in rows],
        "above bf16": [f"{excess:+.2%}" for excess in excess_losses(rows)],
    }


def errors(rows: list[Row]) -> Columns:
    return _by_contender([row.errors for row in rows], "", lambda error: f"{error:.1e}")


def _by_contender(rows: Sequence[Mapping[str, float]], unit: str, show: Callable[[float], str]) -> Columns:
    names = dict.fromkeys(name for row in rows for name in row)
    return {f"{name} {unit}".strip(): [show(row[name]) if name in row else "" for row in rows] for name in names}
