"""What the checks of a plan, or of a sweep, come to."""

from dataclasses import dataclass
from typing import NamedTuple

from clusterq.base.errors import BadInput
from clusterq.base.findings import Finding, errors_in
from clusterq.base.units import counted, format_bytes, limit_in_words
from clusterq.plan.draft import Draft
from clusterq.plan.environments import describe_environment
from clusterq.plan.storage import Values
from clusterq.preflight.credentials import CREDENTIAL_RULE
from clusterq.preflight.memory import MemoryEstimate, MemoryNeeds
from clusterq.runs.group import Member
from clusterq.runs.record import Run
from clusterq.workloads import checks


@dataclass(frozen=True)
class Checked:
    draft: Draft
    findings: list[Finding]
    memory: MemoryEstimate | None = None
    needs: MemoryNeeds | None = None
    # Of a sweep, the draft is the first run's, and the findings are about all.
    sweep: "CheckedSweep | None" = None

    @property
    def exit_status(self) -> int:
        rules = {finding.rule for finding in errors_in(self.findings)}
        if rules & checks.BAD_INPUT_RULES:
            return BadInput.exit_status
        return 1 if rules else 0

    @property
    def holds_credential(self) -> bool:
        """Tell whether the script holds a token, and so is not to be shown."""
        return any(finding.rule == CREDENTIAL_RULE for finding in self.findings)

    @property
    def environment(self) -> str:
        return describe_environment(self.draft.plan)

    @property
    def summary(self) -> str:
        resources = self.draft.plan.resources
        shape = resources.shape_in_words
        parts = [f"{counted(self.sweep.size, 'run')}, the first on {shape}" if self.sweep else shape]
        if resources.array:
            parts.append(f"array {resources.array}")
        if resources.partition:
            parts.append(f"partition {resources.partition}")
        if resources.cpus_per_task:
            parts.append(f"{counted(resources.cpus_per_task, 'CPU')} a task")
        if resources.mem:
            parts.append(
                "all of each node's memory" if resources.mem == "0" else f"{resources.mem} memory a node"
            )
        if resources.time:
            parts.append(f"limit {limit_in_words(resources.time)}")
        if self.memory:
            parts.append(f"about {format_bytes(self.memory.total)} needed a rank")
        if self.environment:
            parts.append(f"in {self.environment}")
        return f"{self.draft.plan.name}: {', '.join(parts)}"


class CheckedRun(NamedTuple):
    member: Member
    checked: Checked
    earlier: Run | None


@dataclass(frozen=True)
class CheckedSweep:
    # A quick check, or one that found the sweep itself wrong, has only the first.
    runs: list[CheckedRun]
    size: int
    plan_keys: dict[str, str]
    max_running: int | None
    # The plan as it was given, with its placeholders and lists. A rerun has none.
    values: Values | None = None
    # Jobs that have to end before any of these starts.
    waits_for: tuple[str, ...] = ()
