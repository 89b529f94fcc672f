"""Compares a result with the reference's ranges, and says where it differs."""

import numpy as np

SHOWN_RUNS = 8
SHOWN_ELEMENTS = 4


def assert_within(result, allowed, label="the result"):
    __tracebackhide__ = True
    if result.shape != allowed.shape:
        raise AssertionError(f"{label} has shape {result.shape}, but should have {allowed.shape}")
    # Bools are read as bytes, so that one which was never written is neither true nor false.
    with np.errstate(invalid="ignore"):
        values = (result.view(np.uint8) if result.dtype == bool else result).astype(np.float64)
    wrong = ~allowed.allows(values)
    if wrong.any():
        raise AssertionError(_report(label, *np.atleast_2d(values, wrong, allowed.low, allowed.high)))


def sharp_share(allowed):
    """The share of elements whose range would catch an error of 3% of a typical value."""
    with np.errstate(invalid="ignore"):
        sizes = np.abs(allowed.low[np.isfinite(allowed.low)])
        slack = (np.abs(allowed.low) + (np.median(sizes) if sizes.size else 0)) / 32 + 1e-3
        is_narrow = np.isfinite(allowed.low) & (allowed.high - allowed.low <= slack)
        sharp = (allowed.low == allowed.high) | np.isnan(allowed.low) | is_narrow
    return sharp.mean() if sharp.size else 1.0


def runs(indices):
    """Format sorted integers as "0-3, 7, 64-127"."""
    groups = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    text = ", ".join(f"{g[0]}-{g[-1]}" if len(g) > 1 else f"{g[0]}" for g in groups[:SHOWN_RUNS])
    return text + (f", ... up to {indices[-1]}" if len(groups) > SHOWN_RUNS else "")


def _report(label, values, wrong, low, high):
    *batch, rows, columns = np.nonzero(wrong)
    lines = [f"{label} {wrong.shape}: {wrong.sum()} of {wrong.size} are wrong, {np.isnan(values[wrong]).sum()} as NaN"]
    lines += [f"  batch axis {axis}: {runs(np.unique(indices))}" for axis, indices in enumerate(batch)]
    lines += [f"  rows: {runs(np.unique(rows))}", f"  columns: {runs(np.unique(columns))}"]
    for at in map(tuple, np.argwhere(wrong)[:SHOWN_ELEMENTS].tolist()):
        lines.append(f"  at {at}: {values[at]:.9g} is not in [{low[at]:.9g}, {high[at]:.9g}]")
    return "\n".join(lines)
