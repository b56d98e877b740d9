"""The answer to `why`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from clusterq.workloads.remedy import Remedy

UNKNOWN = "unknown"


@dataclass(frozen=True)
class Evidence:
    """Evidence is one line, with tokens hidden. What Slurm or the events said has no place in a log."""

    text: str
    path: Path | None = None
    offset: int | None = None


@dataclass(frozen=True)
class Diagnosis:
    """`kind` is None where nothing is wrong. The first line of evidence is the one that decided."""

    kind: str | None
    summary: str
    fix: str = ""
    host: str | None = None
    rank: int | None = None
    evidence: tuple[Evidence, ...] = ()
    # False where the evidence allows another reading.
    certain: bool = True
    notes: tuple[str, ...] = ()
    remedy: Remedy | None = None
    # Of a pending job: Slurm's estimate, and whether waiting is enough.
    start: int | None = None
    will_start: bool | None = None
    # Of a job that waits for others: each one's `job_id`, `name` and `state`, and whether it `is_root` of the wait.
    waits_for: tuple[dict[str, Any], ...] = ()
    # Which change would help; `remedies` turns it into values for a plan.
    remedy_name: str = field(default="", repr=False)
    # Of a job that will not finish: the time that it needs in all.
    needed_seconds: int | None = None

    @property
    def location(self) -> Evidence | None:
        """Return the log line to jump to."""
        return next((line for line in self.evidence if line.path), None)

    def with_notes(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))
