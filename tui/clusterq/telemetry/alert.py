"""One thing that is wrong with a running job."""

from dataclasses import dataclass
from typing import Any, Literal

AlertKind = Literal[
    "rank-stuck",
    "loss-not-finite",
    "loss-diverged",
    "memory-near-limit",
    "will-time-out",
    "gpus-idle",
    "straggler",
    "loss-spike",
]

# Each kind's name in a narrow column, the worst first.
LABELS: dict[AlertKind, str] = {
    "rank-stuck": "stuck",
    "loss-not-finite": "loss NaN",
    "loss-diverged": "diverged",
    "memory-near-limit": "memory",
    "will-time-out": "too slow",
    "gpus-idle": "GPUs idle",
    "straggler": "straggler",
    "loss-spike": "loss spike",
}


@dataclass(frozen=True)
class Alert:
    kind: AlertKind
    summary: str
    rank: int | None = None
    host: str | None = None
    fix: str = ""
    evidence: tuple[str, ...] = ()
    # False where the evidence allows another reading.
    certain: bool = True
    # Of `will-time-out`: the whole run's time, at its present pace.
    needed_seconds: int | None = None
    # Which change to the plan would help, as `why` names it.
    remedy_name: str = ""

    @property
    def label(self) -> str:
        if self.kind == "rank-stuck" and self.rank is not None:
            return f"rank {self.rank} stuck"
        return self.kind_label

    @property
    def kind_label(self) -> str:
        return LABELS[self.kind]

    @property
    def is_severe(self) -> bool:
        """Tell whether the job is doing no useful work."""
        return self.kind in ("rank-stuck", "loss-not-finite", "loss-diverged")

    @property
    def order(self) -> int:
        """Return its place among alerts, the worst first."""
        return list(LABELS).index(self.kind)

    @property
    def key(self) -> str:
        """Return a name that stays the same while the alert lasts, though its figures change."""
        if self.kind == "rank-stuck" and self.rank is not None:
            return f"{self.kind}-{self.rank}"
        return self.kind

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "summary": self.summary,
            "rank": self.rank,
            "host": self.host,
            "fix": self.fix,
            "evidence": list(self.evidence),
            "certain": self.certain,
            "needed_seconds": self.needed_seconds,
        }
