"""Finding a job's processes on this node, and the rank that each belongs to.

A process is the job's if its environment names the job and the node, or if its parent is the job's. That holds
with and without cgroups. /proc is listed at every scan, but a stranger is looked at only once.
"""

import os
from typing import Dict, List, Mapping, Optional, Set, Tuple

from clusterq_agent.files import read

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_FORKED_WITHOUT_EXEC = 0x40
_STEP_DAEMON = "slurmstepd"
_LAUNCHERS = ("torchrun", "pt_elastic", "srun", "mpirun", "orted", "prted")
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")
# A step that only looks into the job, such as a shell, has the job's id in this variable.
VISITOR_VARIABLE = "CLUSTERQ_VISITS_JOB"
_KEPT_VARIABLES = frozenset(_RANK_VARIABLES).union(
    "SLURM_JOB_ID SLURMD_NODENAME SLURM_STEP_ID SLURM_PROCID SLURM_GTIDS TORCHELASTIC_RUN_ID".split(),
    "SLURM_STEP_GPUS SLURM_JOB_GPUS CUDA_VISIBLE_DEVICES".split(),
    [VISITOR_VARIABLE],
)


class Process:
    """One reading of /proc/PID/stat. It raises IndexError for a process that is gone."""

    def __init__(self, pid: int) -> None:
        head, _, tail = read(f"/proc/{pid}/stat").rpartition(")")
        fields = tail.split()
        self.pid = pid
        self.name = head.partition("(")[2]
        self.state = fields[0]
        self.parent = int(fields[1])
        self.is_fork = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
        # With the children that it has waited for.
        self.cpu_seconds = sum(map(int, fields[11:15])) / _TICKS_PER_SECOND
        self.started = int(fields[19])
        self.resident_bytes = int(fields[21]) * _PAGE_BYTES
        self.environ: Mapping[str, str] = {}
        self.rank: Optional[int] = None
        # Slurm itself started it: it is a task of a step, or the batch shell.
        self.is_task = False
        # It uses the job's resources, but is none of its tasks or ranks, whatever it runs.
        self.is_visitor = False


def look_at(pid: int) -> Optional[Process]:
    try:
        return Process(pid)
    except (IndexError, ValueError):
        return None


def _read_environ(pid: int) -> Dict[str, str]:
    environ = {}
    for entry in read(f"/proc/{pid}/environ").split("\0"):
        name, _, value = entry.partition("=")
        if name in _KEPT_VARIABLES:
            environ[name] = value
    return environ


def _is_mine(pid: int) -> bool:
    try:
        return os.stat(f"/proc/{pid}").st_uid == os.getuid()
    except OSError:
        return False


class ProcessTable:
    def __init__(self, job_id: str, host: str, skipped_step: Optional[str] = None) -> None:
        self._job_id = job_id
        self._host = host
        self._skipped_step = skipped_step
        self._members: Dict[int, Process] = {}
        self._strangers: Set[int] = {os.getpid()}
        # The environment of one task under each of the job's step daemons, by the daemon's pid.
        self._steps: Dict[int, Mapping[str, str]] = {}
        self._task_numbers: Dict[int, str] = {}

    def scan(self) -> List[Process]:
        """Return the job's processes, parents before their children."""
        pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        self._strangers &= pids
        self._steps = {pid: environ for pid, environ in self._steps.items() if pid in pids}
        found = []
        for pid in pids - self._strangers:
            process = look_at(pid)
            if process and (pid in self._members or _is_mine(pid)):
                found.append(process)
            elif process and process.name != _STEP_DAEMON:
                # A task has its daemon's name, user and environment until it has started its program.
                self._strangers.add(pid)
        found.sort(key=lambda process: (process.started, process.pid))

        for process in found:
            self._identify(process)
        by_pid = {process.pid: process for process in found}
        for process in found:
            if self._names_the_job(process.environ):
                self._note_step(process, by_pid)
        members: Dict[int, Process] = {}
        for process in found:
            process.is_task = process.parent in self._steps
            if process.is_task or process.parent in members or self._names_the_job(process.environ):
                process.is_visitor = self._is_visitor(process, members.get(process.parent))
                process.is_task = process.is_task and not process.is_visitor
                members[process.pid] = process
            elif process.name != _STEP_DAEMON:
                self._strangers.add(process.pid)
        self._members = members
        self._assign_ranks()
        return list(members.values())

    def _identify(self, process: Process) -> None:
        """Give the process its environment, which only an exec changes."""
        before = self._members.get(process.pid)
        if not before or before.started != process.started:
            process.environ = _read_environ(process.pid)
            return
        process.environ = before.environ
        if (before.name, before.is_fork) != (process.name, process.is_fork) or "RANK" not in before.environ:
            # A program that sets its title overwrites what /proc shows.
            process.environ = _read_environ(process.pid) or before.environ

    def _names_the_job(self, environ: Mapping[str, str]) -> bool:
        if environ.get("SLURM_JOB_ID") != self._job_id or environ.get("SLURMD_NODENAME") != self._host:
            return False
        return self._skipped_step is None or environ.get("SLURM_STEP_ID") != self._skipped_step

    def _is_visitor(self, process: Process, parent: Optional[Process]) -> bool:
        if parent and parent.is_visitor:
            return True
        environs = process.environ, self._steps.get(process.parent, {})
        return any(environ.get(VISITOR_VARIABLE) == self._job_id for environ in environs)

    def _note_step(self, process: Process, by_pid: Mapping[int, Process]) -> None:
        """Remember the step daemon above a process. Its other tasks may be in containers that we cannot read."""
        if process.pid in self._members:
            return
        pid = process.parent
        while pid > 1 and pid not in self._steps:
            parent = by_pid.get(pid) or look_at(pid)
            # A site may hide root's processes.
            if not parent or parent.name == _STEP_DAEMON:
                self._steps[pid] = process.environ
            elif self._names_the_job(parent.environ):
                return
            else:
                pid = parent.parent

    def _assign_ranks(self) -> None:
        """Believe only the innermost launcher on the node: torchrun is itself a task with a number."""
        claims = {pid: self._claim(process) for pid, process in self._members.items()}
        innermost = max([depth for depth, _ in claims.values()], default=0)
        for pid, process in self._members.items():
            depth, rank = claims[pid]
            if depth == innermost and rank.isdigit():
                process.rank = int(rank)
            elif process.parent in self._members:
                process.rank = self._members[process.parent].rank

    def _claim(self, process: Process) -> Tuple[int, str]:
        """Return how far inside the launcher is that numbered this process, and the number."""
        environ = process.environ
        if process.name in _LAUNCHERS or process.is_visitor:
            return 0, ""
        if "TORCHELASTIC_RUN_ID" in environ:
            return 3, environ.get("RANK", "")
        if process.is_task and not environ:
            step = self._steps[process.parent]
            return (2 if "RANK" in step else 1), self._task_number(process, step)
        for name in _RANK_VARIABLES:
            if name in environ:
                return 2, environ[name]
        if "SLURM_STEP_ID" in environ:
            return 1, environ.get("SLURM_PROCID", "")
        return 0, ""

    def _task_number(self, task: Process, step: Mapping[str, str]) -> str:
        """Return the number of a task whose environment is closed to us. Slurm starts a node's tasks in order."""
        if task.pid not in self._task_numbers:
            numbers = step.get("SLURM_GTIDS", "").split(",")
            siblings = [pid for pid, other in self._members.items() if other.parent == task.parent]
            if len(siblings) == len(numbers):
                self._task_numbers.update(zip(siblings, numbers))
        return self._task_numbers.get(task.pid, "")
