"""What a benchmark run yields, the targets that it is held to, and its JSON form."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Target:
    """Ratios of the peer's time to ours: a suite's geometric mean and its lowest row."""

    peer: str
    required_mean: float
    required_worst: float
    goal_mean: float
    goal_worst: float | None = None
    # How many rows the requirement is over, where the verdict should say so.
    rows: int | None = None


TARGETS = {
    "dense": Target("cuBLAS", 0.99, 0.92, 1.05, 1.00),
    "fused": Target("torch.compile", 1.25, 1.05, 1.40, rows=9),
    "host": Target("torch.mm", 1.0, 1.0, 2.0),
    "cpu": Target("PyTorch", 0.8, 0.7, 1.1),
}
FIRST_CALL_LIMIT_SECONDS = 1.5
SUITE_NAMES = (*TARGETS, "first-call")


@dataclass(frozen=True)
class Row:
    """One workload. Times are in microseconds."""

    name: str
    config: str
    ours: float
    # Each way of running the peer. The fastest counts.
    peers: dict[str, float] = field(default_factory=dict)
    # Times that are shown for orientation, and are in no ratio.
    context: dict[str, float] = field(default_factory=dict)
    flops: int = 0

    @property
    def peer(self) -> float:
        return min(self.peers.values())

    @property
    def ratio(self) -> float:
        return self.peer / self.ours


@dataclass
class SuiteResult:
    suite: str
    # The hardware, the versions and the date.
    setting: dict[str, str]
    rows: list[Row] = field(default_factory=list)
    # Why a row has no time, by its name.
    failures: dict[str, str] = field(default_factory=dict)
    # Whether some rows were left out on request.
    partial: bool = False

    def verdict(self) -> str:
        """One line that sets the rows against the suite's target."""
        if not self.rows:
            return "Nothing was measured."
        if self.suite not in TARGETS:
            slowest = max(row.ours for row in self.rows) / 1e6
            met = self._met(slowest <= FIRST_CALL_LIMIT_SECONDS)
            return f"Slowest {slowest:.2f} s (required at most {FIRST_CALL_LIMIT_SECONDS} s: {met})."
        target, ratios = TARGETS[self.suite], [row.ratio for row in self.rows]
        mean, worst = statistics.geometric_mean(ratios), min(ratios)
        worst_goal = "" if target.goal_worst is None else f"; goal {target.goal_worst:.2f}"
        scope = "" if target.rows is None else f" The requirement is over all {target.rows} rows."
        return (
            f"Mean {mean:.3f} (required {target.required_mean:.2f}: {self._met(mean >= target.required_mean)}; "
            f"goal {target.goal_mean:.2f}), "
            f"worst {worst:.3f} (required {target.required_worst:.2f}: {self._met(worst >= target.required_worst)}"
            f"{worst_goal}).{scope}"
        )

    def _met(self, reached: bool) -> str:
        target = TARGETS.get(self.suite)
        if self.failures or self.partial or (target and len(self.rows) < (target.rows or 0)):
            return "rows are missing"
        return "met" if reached else "missed"

    def table(self) -> list[list[str]]:
        """The header and the rows, as text."""
        if self.suite not in TARGETS:
            lines = [[row.name, f"{row.ours / 1e6:.2f}", row.config] for row in self.rows]
            return [["workload", "seconds", "config"], *lines]
        others = list(dict.fromkeys(name for row in self.rows for name in (*row.peers, *row.context)))
        rates = ["TFLOP/s"] if any(row.flops for row in self.rows) else []
        lines = [["workload", "gemmsmith µs", *rates, *(f"{name} µs" for name in others), "ratio", "config"]]
        for row in self.rows:
            times, rate = row.peers | row.context, row.flops / row.ours / 1e6
            cells = [f"{rate:.0f}" if rate >= 10 else f"{rate:.2f}"] if rates else []
            cells += [f"{times[name]:.1f}" if name in times else "" for name in others]
            lines.append([row.name, f"{row.ours:.1f}", *cells, f"{row.ratio:.3f}", row.config])
        return lines


def save(results: list[SuiteResult], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps([asdict(result) for result in results], indent=1, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")


def load(path: Path) -> list[SuiteResult]:
    entries = json.loads(path.read_text(encoding="utf-8"))
    return [SuiteResult(**entry | {"rows": [Row(**row) for row in entry["rows"]]}) for entry in entries]
