"""What queued jobs wait for, and changing it."""

import re
from typing import NamedTuple

from clusterq.slurm import commands
from clusterq.slurm.arrays import without_throttle

# As in afterok:12_*(unfulfilled), after:12+5(failed), singleton, or the afterok:12:13 that people type.
_TERM = re.compile(r"(?P<kind>[a-z]+)(?P<jobs>(?::\d[\d_*+]*)*)(?:\((?P<state>\w+)\))?")
_AWAITED_JOB = re.compile(r":(?P<id>\d+)(?:_(?P<task>\d+)|_\*)?(?P<delay>\+\d+)?")


class Term(NamedTuple):
    kind: str
    job_id: str = ""
    task: str = ""  # Empty for a plain job or a whole array.
    delay: str = ""
    has_failed: bool = False

    @property
    def awaited_id(self) -> str:
        return f"{self.job_id}_{self.task}" if self.task else self.job_id

    def __str__(self) -> str:
        return f"{self.kind}:{self.awaited_id}{self.delay}" if self.job_id else self.kind


class Dependency(NamedTuple):
    terms: list[Term]
    # One term is enough; otherwise all have to hold. Slurm cannot mix the two.
    is_any: bool = False

    def __str__(self) -> str:
        return ("?" if self.is_any else ",").join(map(str, self.terms))


class WaitingJob(NamedTuple):
    id: str
    user: str
    dependency: Dependency

    @property
    def is_singleton(self) -> bool:
        return any(term.kind == "singleton" for term in self.dependency.terms)

    def waits_for(self, job_ids: set[str]) -> bool:
        return any(term.job_id in job_ids for term in self.dependency.terms)


def parse_dependency(text: str) -> Dependency:
    """Return a term for each job that is named. squeue's wording leaves out those that are met."""
    terms = []
    for kind, jobs, state in _TERM.findall(text):
        for job_id, task, delay in _AWAITED_JOB.findall(jobs) or [("", "", "")]:
            terms.append(Term(kind, job_id, task, delay, state == "failed"))
    return Dependency(terms, "?" in text)


def list_waiting(user: str | None = None) -> list[WaitingJob]:
    """List the pending jobs that have a dependency."""
    layout = "--Format=JobArrayID: ,UserName: ,Dependency:"
    argv = ["squeue", "--noheader", "--all", "--states=PENDING", layout]
    if user:
        argv.append(f"--user={user}")
    waiting = []
    for line in commands.run(*argv).stdout.splitlines():
        if match := re.fullmatch(r"(\d\S*) (.+) ([a-z]\S*) *", line):
            job_id = without_throttle(match[1])
            waiting.append(WaitingJob(job_id, match[2], parse_dependency(match[3])))
    return waiting


def set_dependency(job_id: str, dependency: str) -> None:
    commands.run("scontrol", "update", f"JobId={job_id}", f"Dependency={dependency}")
