"""Merges runs into the committed results, and rewrites the tables and the charts in docs/ from them."""

import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from results import OURS, READING, SuiteResult, load, save
from suites import PAGE, SUITES, peer_of, summary_of, table_of

ROOT = Path(__file__).resolve().parent.parent
RESULTS = Path("benchmarks/results.json")
CHART = Path("docs/performance.svg")

AHEAD, BEHIND, INK = "#2a6fb0", "#d9822b", "#333333"
OUR_COLORS = AHEAD, "#2a9d8f"


def publish(runs: list[Path], root: Path = ROOT) -> None:
    """A suite in `runs` replaces the earlier result of that suite as a whole, so its rows are always from one run."""
    known = {result.suite: result for result in (load(root / RESULTS) if (root / RESULTS).exists() else [])}
    for path in runs:
        for result in load(path):
            if result.suite not in SUITES:
                sys.exit(f"{path}: there is no suite {result.suite!r}.")
            if result.partial or result.failures:
                sys.exit(f"{path}: the {result.suite} suite lacks some rows. Only complete runs are published.")
            if SUITES[result.suite].peer and not all(row.peers for row in result.rows):
                sys.exit(f"{path}: some rows of the {result.suite} suite have no peer's time.")
            known[result.suite] = result
    results = [known[suite] for suite in SUITES if suite in known]
    save(results, root / RESULTS)

    for name, suite in SUITES.items():
        page = root / suite.page
        if name in known or f"<!-- {name} -->" in page.read_text(encoding="utf-8"):
            _fill(page, name, _section(known[name]) if name in known else "Not measured yet.")
    if compared := [result for result in results if peer_of(result) and _is_in_chart(result.suite)]:
        _save(partial(_ratios, compared), root / CHART)
        _fill(root / PAGE, "chart", f"![The peer's time over gemmsmith's, for each row below]({CHART.name})")
    for result in (result for result in results if SUITES[result.suite].is_sweep):
        chart = CHART.with_stem(result.suite)
        _save(partial(_times_by_height, result), root / chart)
        caption = f"Time against the number of rows, beside {peer_of(result)}"
        _fill(root / PAGE, f"{result.suite}-chart", f"![{caption}]({chart.name})")


def _is_in_chart(suite: str) -> bool:
    return not SUITES[suite].is_sweep and SUITES[suite].shown is None


def _fill(path: Path, name: str, text: str) -> None:
    start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
    page = path.read_text(encoding="utf-8")
    page, count = re.subn(f"{start}.*?{end}", lambda _: f"{start}{text}\n{end}", page, flags=re.DOTALL)
    if count != 1:
        sys.exit(f"{path} needs one pair of the markers {start.strip()} and {end}.")
    path.write_text(page, encoding="utf-8")


def _as_shown(result: SuiteResult) -> SuiteResult:
    count = SUITES[result.suite].shown
    return result if count is None else replace(result, rows=sorted(result.rows, key=lambda row: row.ratio)[:count])


def _section(result: SuiteResult) -> str:
    header, *rows = table_of(_as_shown(result))
    rule = ["---", *["--:"] * (len(header) - 2), "---"]
    table = [f"| {' | '.join(cells)} |" for cells in (header, rule, *([*row[:-1], f"`{row[-1]}`"] for row in rows))]
    setting = dict(result.setting)
    hardware, date = setting.pop("hardware"), setting.pop("date")
    versions = ", ".join(f"{name} {version}" for name, version in setting.items())
    source = f"`python benchmarks/compare.py {result.suite}` on {hardware}, {date}. {versions}."
    return "\n".join([*table, "", summary_of(result), "", source])


def _save(draw: Callable[[], Figure], path: Path) -> None:
    # A fixed salt and no date make the file depend on the results alone.
    with matplotlib.rc_context({"svg.hashsalt": "gemmsmith", "svg.fonttype": "none", "font.size": 9}):
        draw().savefig(path, metadata={"Date": None})


def _ratios(results: list[SuiteResult]) -> Figure:
    counts = [len(result.rows) for result in results]
    widest = max(row.ratio for result in results for row in result.rows)
    figure = Figure(figsize=(8, 0.24 * sum(counts) + 0.45 * len(counts) + 0.5), layout="constrained")
    panels = figure.subplots(len(results), sharex=True, height_ratios=counts, squeeze=False)[:, 0]
    for panel, result in zip(panels, results, strict=True):
        ratios = [row.ratio for row in result.rows]
        colors = [AHEAD if ratio >= 1 else BEHIND for ratio in ratios]
        bars = panel.barh([row.name for row in result.rows], ratios, height=0.7, color=colors)
        panel.bar_label(bars, fmt="%.2f", padding=-26, color="white")
        panel.axvline(1, color=INK, linewidth=0.8)
        panel.set(xlim=(0, max(widest, 1) * 1.05), ylim=(len(ratios) - 0.5, -0.5))
        panel.set_title(f"{result.suite}, against {peer_of(result)}", loc="left", fontweight="bold")
        panel.tick_params(axis="y", length=0)
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("the peer's time over gemmsmith's (above 1, gemmsmith is faster)")
    return figure


def _times_by_height(result: SuiteResult) -> Figure:
    """Rows of several kinds at one height share their peers."""
    kinds = {kind: [row for row in result.rows if row.kind == kind] for kind in (row.kind for row in result.rows)}
    first = next(iter(kinds.values()))
    heights = [int(row.name.split("×")[0]) for row in first]
    figure = Figure(figsize=(8, 5), layout="constrained")
    times, ratios = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    times.loglog(heights, [row.peer for row in first], ".-", color=BEHIND, label=peer_of(result), base=2)
    for (kind, rows), color in zip(kinds.items(), OUR_COLORS, strict=False):
        times.plot(heights, [row.ours for row in rows], ".-", color=color, label=f"{OURS} {kind}".strip())
        ratios.plot(heights, [row.ratio for row in rows], ".-", color=color)
    if all(READING in row.context for row in first):
        times.plot(heights, [row.context[READING] for row in first], "--", color=INK, label=f"{READING} the weight")
    times.set_ylabel("µs")
    times.legend(frameon=False)
    ratios.axhline(1, color=INK, linewidth=0.8)
    ratios.set(xlabel="M", ylabel=f"the peer's time\nover {OURS}'s")
    for axis in (times.yaxis, ratios.xaxis):
        axis.set_major_formatter("{x:.0f}")
    for panel in (times, ratios):
        panel.spines[["top", "right"]].set_visible(False)
    return figure
