"""What a benchmark run yields, and its JSON form."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path

OURS = "gemmsmith"
# What the rows of the suites that have no peer are set against.
BASELINE = "even routing"
OUR_BF16 = f"{OURS} in bf16"
COPY = "copy"
SEPARATE = "separate"
VARIANT = "not invariant"
PACKED = "packed, with bf16 activations"
# Times that are shown beside a peer's.
READING = "only reading"
UNPACKED = "without gs.pack"
OUR_DENSE = f"{OURS} dense"
STATIC = "config=static"
NVRTC_13 = "NVRTC 13"
LIBRARY = "the library"
AGAIN = "the second time"
ALIGNED = "with N rounded up to 64"
AT_PEAK = "reading at 3.1 TB/s"
HELD_OUT_LOSS = "held-out loss"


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
    # The most memory that one call holds, by contender.
    peak_bytes: dict[str, int] = field(default_factory=dict)
    # How many times the baseline's work this is.
    work: int = 1
    # The least that a call must read and write.
    moved_bytes: int = 0
    # Relative errors by their cause or their contender.
    errors: dict[str, float] = field(default_factory=dict)
    # Why a contender has no time, by its name.
    absent: dict[str, str] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        """What follows the shape in the name."""
        return self.name.partition(", ")[2]

    @property
    def peer(self) -> float:
        return min(self.peers.values())

    @property
    def ratio(self) -> float:
        return self.peer / self.ours

    @property
    def growth(self) -> tuple[float, float]:
        """Time and peak memory, each over the baseline's and over the work."""
        time, memory = self.ours / self.context[BASELINE], self.peak_bytes[OURS] / self.peak_bytes[BASELINE]
        return time / self.work, memory / self.work


def excess_losses(rows: list[Row]) -> list[float]:
    """How far each row's loss is above that of its model in bf16, as a share of that."""
    losses = {row.name: row.errors[HELD_OUT_LOSS] for row in rows}
    return [losses[row.name] / losses.get(row.name.removesuffix(row.kind) + "bf16", math.nan) - 1 for row in rows]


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


def save(results: list[SuiteResult], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps([asdict(result) for result in results], indent=1, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")


def load(path: Path) -> list[SuiteResult]:
    entries = json.loads(path.read_text(encoding="utf-8"))
    return [SuiteResult(**entry | {"rows": [Row(**row) for row in entry["rows"]]}) for entry in entries]
