"""What a check reports, for plans and for hand-written scripts alike."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from clusterq.base.errors import ClusterqError

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    message: str
    fix: str = ""
    line: int | None = None


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def require_no_errors(findings: Iterable[Finding]) -> None:
    if errors := errors_in(findings):
        raise ClusterqError(errors[0].message, errors[0].fix)
