"""Says on standard output where the job's program runs on this node: its variables, folder and container.

A shell takes these from the running program, and not from the job's script. So it works for any job, gets what the
job inherited at its submit, and repeats no set-up that could disturb the job.

The arguments are the place in which the program is expected (`anywhere`, `step` or `container`), and the seconds
to wait for it to appear there.
"""

import json
import os
import sys
import time
from contextlib import suppress
from typing import Any, Dict, List, Optional, Set, Tuple

from clusterq_agent.binds import binds_of
from clusterq_agent.files import read
from clusterq_agent.node import Node
from clusterq_agent.processes import Process

_PAUSE_SECONDS = 0.2
# The kernel's name for each kind of namespace, and nsenter's.
_NAMESPACES = {"user": "user", "mnt": "mount", "pid": "pid", "ipc": "ipc", "uts": "uts", "net": "net"}
# /proc shows the variables that a process started with. These start before the set-up is complete.
_GO_BETWEENS = frozenset(
    """
    bash sh dash zsh ksh csh tcsh slurm_script srun env time timeout tail tee conda uv pixi
    apptainer singularity starter starter-suid squashfuse squashfuse_ll fuse-overlayfs fuse2fs
    """.split()
)
_OUR_PROGRAMS = ("/payload/clusterq_agent\0", "/install_packages.py\0")


class _Candidate:
    """A process of the job. It raises OSError for one that has ended, or that is closed to us."""

    def __init__(self, process: Process) -> None:
        self.process = process
        with open(f"/proc/{process.pid}/environ", "rb") as file:
            entries = [entry.partition("=") for entry in os.fsdecode(file.read()).split("\0")]
        self.environ = {name: value for name, equals, value in entries if name and equals}
        self.folder = os.readlink(f"/proc/{process.pid}/cwd")
        self.namespaces = _namespaces(str(process.pid))
        self.is_contained = not os.path.samefile(f"/proc/{process.pid}/root", "/")
        self.is_go_between = process.name in _GO_BETWEENS
        if not self.is_go_between:
            # A shell script runs under its own name.
            self.is_go_between = os.path.basename(os.readlink(f"/proc/{process.pid}/exe")) in _GO_BETWEENS

    def likelihood(self) -> Tuple[bool, bool, bool, bool, int]:
        """Order the processes so that the program is last: the largest of a rank, or else the newest go-between."""
        process = self.process
        size = process.started if self.is_go_between else process.resident_bytes
        has_rank = process.rank is not None
        return not self.is_go_between, has_rank, self.is_contained, not process.is_fork, size

    def is_program_in(self, place: str) -> bool:
        # A launcher sets RANK last of all, and the program may be a shell.
        if self.is_go_between and "RANK" not in self.environ:
            return False
        if place == "container":
            return self.is_contained
        return place == "anywhere" or "SLURM_STEP_ID" in self.environ


def _namespaces(pid: str) -> Dict[str, str]:
    found = {}
    for kind, option in _NAMESPACES.items():
        with suppress(FileNotFoundError):
            found[option] = os.readlink(f"/proc/{pid}/ns/{kind}")
    return found


def _candidates(node: Node) -> List[_Candidate]:
    """Return the job's own processes, oldest first."""
    found = []
    ours: Set[int] = set()
    for process in node.processes():
        command = read(f"/proc/{process.pid}/cmdline")
        if process.is_visitor or process.parent in ours or any(name in command for name in _OUR_PROGRAMS):
            ours.add(process.pid)
            continue
        with suppress(OSError):
            candidate = _Candidate(process)
            # A program that sets its title overwrites its variables.
            if "PATH" in candidate.environ or "SLURM_JOB_ID" in candidate.environ:
                found.append(candidate)
    return found


def _starting_folder(program: _Candidate, among: List[_Candidate], place: str) -> str:
    """Return where the program was started, since it may have moved on.

    A shell says so in PWD. But a user's own `srun --chdir` leaves PWD as it was, and then the step's task tells.
    """
    told = program.environ.get("PWD")
    if told and place == "anywhere" and not program.is_contained:
        step = program.environ.get("SLURM_STEP_ID")
        for task in among:
            is_its_task = step and task.process.is_task and task.environ.get("SLURM_STEP_ID") == step
            if is_its_task and task.environ.get("PWD") == told and os.path.realpath(told) != task.folder:
                return task.folder
    return told or program.folder


def _likeliest(candidates: List[_Candidate], among: List[_Candidate], place: str) -> Optional[Dict[str, Any]]:
    if not candidates:
        return None
    best = max(candidates, key=_Candidate.likelihood)
    own = _namespaces("self")
    # The oldest process of a container is the one that will still be there to enter.
    oldest = next(
        item for item in among if (item.namespaces, item.is_contained) == (best.namespaces, best.is_contained)
    )
    bound = best.environ.get("APPTAINER_BIND") or best.environ.get("SINGULARITY_BIND", "")
    return {
        "pid": oldest.process.pid,
        "environ": best.environ,
        "folder": _starting_folder(best, among, place),
        "is_contained": best.is_contained,
        "namespaces": [kind for kind, name in best.namespaces.items() if name != own.get(kind)],
        "binds": binds_of(oldest.process.pid, bound.split(",")) if best.is_contained else [],
    }


def main() -> None:
    place, deadline = sys.argv[1], time.monotonic() + float(sys.argv[2])
    node = Node("", skipped_step=os.environ["SLURM_STEP_ID"])
    seen: Set[int] = set()
    while True:
        candidates = _candidates(node)
        programs = [item for item in candidates if item.is_program_in(place)]
        pids = {item.process.pid for item in programs}
        # A command of the set-up is gone at the next look.
        if pids & seen or time.monotonic() >= deadline:
            break
        seen = pids
        time.sleep(_PAUSE_SECONDS)
    outside = [item for item in candidates if not item.is_contained]
    answer = {
        "host": node.host,
        "has_started": bool(programs),
        "program": _likeliest(programs or candidates, candidates, place),
        "outside": _likeliest(outside, candidates, place),
    }
    print(json.dumps(answer))
