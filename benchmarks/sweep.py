"""How long a sweep of 1,000 runs takes to submit, list, cancel and rerun, on a sandbox.

python benchmarks/sweep.py [RUNS]

The code lies in a git work tree, and is frozen. The jobs are kept from starting, since they would take the
machine's cores. CPU seconds are those of the command and its Slurm clients, without the controller's.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from private_slurm import private_slurm

SUBMIT_AIM_SECONDS = 5


def timed(label: str, *arguments: str, aim: float | None = None) -> Any:
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    command = [sys.executable, "-m", "clusterq", arguments[0], "--json", *arguments[1:]]
    result = subprocess.run(command, capture_output=True, text=True)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if result.returncode:
        sys.exit(result.stderr)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    ratio = f"  {seconds / aim:.2f} of the aim" if aim else ""
    print(f"{label:<34}{seconds:6.2f} s {cpu:6.2f} CPU s{ratio}", flush=True)
    return json.loads(result.stdout)


def measure(runs: int) -> None:
    Path("train.py").write_text("import sys\nprint(sys.argv)\n")
    subprocess.run(["git", "init", "--quiet"], check=True)
    common = ["--directive=--begin=now+1day", "--sweep", f"seed=1..{runs // 4}"]
    command = ["--", "train.py", "--lr", "{lr}", "--seed", "{seed}", "--output-dir", "out/{run}"]

    one_array = [*common, "--sweep", "lr=1e-4,3e-4,1e-3,3e-3", *command]
    sweep = timed(f"submit {runs:,} runs", "submit", *one_array, aim=SUBMIT_AIM_SECONDS)
    assert len(sweep["jobs"]) == runs
    timed("jobs", "jobs")
    timed("jobs GROUP", "jobs", sweep["group"])
    timed("why of one run", "why", sweep["jobs"][-1]["job_id"])
    timed("cancel GROUP", "cancel", sweep["group"])
    assert len(timed("resubmit GROUP", "resubmit", sweep["group"])["jobs"]) == runs

    two_arrays = [*common, "--sweep", "lr=1e-4,3e-4", "--sweep", "nodes=1,2", "--max-running", "8", *command]
    timed("submit, over two node counts", "submit", *two_arrays, aim=SUBMIT_AIM_SECONDS)


if __name__ == "__main__":
    with private_slurm():
        measure(int(sys.argv[1]) if sys.argv[1:] else 1000)
