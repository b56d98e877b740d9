"""What the agent's duties know of the job on this node."""

import os
import threading
import time
from typing import Dict, List, Mapping, Optional

from clusterq_agent.processes import Process, ProcessTable


class Node:
    def __init__(self, run_dir: str, skipped_step: Optional[str] = None) -> None:
        self.run_dir = run_dir
        self.job_id = os.environ["SLURM_JOB_ID"]
        self.host = os.environ["SLURMD_NODENAME"]
        self.array_task = os.environ.get("SLURM_ARRAY_TASK_ID", "")
        self.restarts = int(os.environ.get("SLURM_RESTART_COUNT", "0"))
        self.node_count = int(os.environ.get("SLURM_JOB_NUM_NODES", "1"))
        self._table = ProcessTable(self.job_id, self.host, skipped_step)
        self._lock = threading.Lock()
        self._processes: List[Process] = []
        self._scanned = float("-inf")

    def processes(self, max_age: float = 0) -> List[Process]:
        """Return the job's processes here, parents first, from a scan at most `max_age` seconds old."""
        with self._lock:
            if time.monotonic() - self._scanned >= max_age:
                self._processes = self._table.scan()
                self._scanned = time.monotonic()
            return self._processes


def by_rank(processes: List[Process]) -> Dict[int, List[Process]]:
    ranks: Dict[int, List[Process]] = {}
    for process in processes:
        if process.rank is not None:
            ranks.setdefault(process.rank, []).append(process)
    return ranks


def allocated_cpus(environ: Mapping[str, str]) -> Optional[int]:
    """Return the job's CPUs on this node. SLURM_CPUS_ON_NODE has only those of the step."""
    counts = []
    for group in environ.get("SLURM_JOB_CPUS_PER_NODE", "").split(","):
        count, _, repeats = group.rstrip(")").partition("(x")
        if count.isdigit():
            counts += [int(count)] * int(repeats or 1)
    in_step = int(environ.get("SLURM_CPUS_ON_NODE", "0"))
    # Where the nodes differ, a step does not tell which of the job's this one is.
    return counts[0] if len(set(counts)) == 1 else in_step or None
