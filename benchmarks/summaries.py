"""The sentences that sum up a suite's rows."""

import statistics

from results import AGAIN, COPY, SEPARATE, VARIANT, Row, excess_losses


def mean_and_worst(rows: list[Row]) -> str:
    ratios = [row.ratio for row in rows if row.peers]
    return f"Mean {statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.3f}." if ratios else "No peer was timed."


def by_format(rows: list[Row]) -> str:
    kinds = dict.fromkeys(row.kind for row in rows)
    return " ".join(
        f"For {kind}: {mean_and_worst([row for row in rows if row.kind == kind]).lower()}" for kind in kinds
    )


def absences(rows: list[Row]) -> list[str]:
    """A sentence for each contender that some rows lack, with the first reason."""
    reasons: dict[str, list[str]] = {}
    for row in rows:
        for name, reason in row.absent.items():
            reasons.setdefault(name, []).append(reason)
    return [f"{name} has no time in {len(own)} of {len(rows)} rows ({own[0]})." for name, own in reasons.items()]


def spread(rows: list[Row]) -> str:
    ratios = sorted(row.ratio for row in rows)
    ordinary = statistics.geometric_mean([ratio for ratio in ratios if ratio < 2])
    behind, far_ahead = sum(ratio < 1 for ratio in ratios), sum(ratio >= 2 for ratio in ratios)
    return (
        f"{mean_and_worst(rows)} Of all {len(rows)} rows, {behind} are below 1, and the median is "
        f"{statistics.median(ratios):.3f}. Without the {far_ahead} of 2 or more, the mean is {ordinary:.3f}."
    )


def by_kind(rows: list[Row]) -> str:
    """Rows with narrow weights, and those with an epilogue, have means of their own."""
    kinds: dict[str, list[Row]] = {}
    for row in rows:
        weights = "bf16 weights" if row.name.endswith("bf16") else "narrow weights"
        kinds.setdefault("an epilogue" if "GELU" in row.name else weights, []).append(row)
    if len(kinds) == 1:
        return mean_and_worst(rows)
    return " ".join(f"With {kind}: {mean_and_worst(own).lower()}" for kind, own in kinds.items())


def convergence(rows: list[Row]) -> str:
    return f"Each loss is within {max(map(abs, excess_losses(rows))):.2%} of bf16's."


def slowest(rows: list[Row]) -> str:
    return f"Slowest {max(row.ours for row in rows) / 1e6:.2f} s."


def longest_wait(rows: list[Row]) -> str:
    return f"The longest wait is {max(row.ours - row.context[AGAIN] for row in rows) / 1e3:.1f} ms."


def scaling(rows: list[Row]) -> str:
    time, memory = map(max, zip(*(row.growth for row in rows), strict=True))
    return f"Per unit of work, time is at most {time:.2f} of the baseline's, and memory at most {memory:.2f}."


def fp8_layer(rows: list[Row]) -> str:
    speeds = [f"{us / row.ours:.2f} times the speed of {name}" for row in rows for name, us in row.context.items()]
    return f"The fp8 layer has {', and '.join(speeds)}."


def invariance(rows: list[Row]) -> str:
    costs = [row.ours / row.context[VARIANT] for row in rows]
    mean = statistics.geometric_mean(costs)
    return (
        f"An invariant call takes from {min(costs):.2f} to {max(costs):.2f} times as long, with a mean of {mean:.2f}."
    )


def quantize(rows: list[Row]) -> str:
    sentences = {
        COPY: "`gs.quantize` has from {:.2f} to {:.2f} of a copy's speed.",
        SEPARATE: "A fused output has from {:.2f} to {:.2f} times the speed of separate calls.",
    }
    speeds = {name: [row.context[name] / row.ours for row in rows if name in row.context] for name in sentences}
    return " ".join(sentences[name].format(min(x), max(x)) for name, x in speeds.items() if x)


def error(_: list[Row]) -> str:
    return (
        "Each figure is the norm of an error over the norm of the result, on normal data. Quantizing compares exact "
        "products before and after the operands are rounded, and sums compares the float32 output with the latter."
    )
