"""Time `clusterq compare` on a sweep of 1,000 ended runs, against one bare pass over their logs.

The sweep is submitted to a sandbox, on hold. Each run is then given the log and the exit record of a training run.

Usage: python benchmarks/compare.py [RUNS [LINES]]
"""

import json
import math
import random
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

from private_slurm import private_slurm

CLUSTERQ = [sys.executable, "-m", "clusterq"]
LINE = (
    "[rank0]:2025-03-04 05:06:07,123 - root - INFO - step: %d  loss: %.4f  grad_norm: 0.8319  "
    "lr: 3.0e-04  tps: 7,282\n"
)
EVALUATION = "[rank0]:2025-03-04 05:06:07,123 - root - INFO - step: %d  eval_loss: %.4f  eval_acc: %.4f\n"
SETTINGS = "".join(
    f"[rank0]:  option_{chr(97 + n % 26)}{chr(97 + n // 26)} ........ {n}\n" for n in range(60)
)
LOGS = 20


def training_log(lines: int) -> tuple[str, float]:
    """Return a log, and its lowest loss."""
    text, lowest = [SETTINGS], math.inf
    for step in range(1, lines + 1):
        loss = round(1 + 3 * math.exp(-5 * step / lines) + random.uniform(0, 0.3), 4)
        lowest = min(lowest, loss)
        text.append(LINE % (step, loss))
        if step % 100 == 0:
            text.append(EVALUATION % (step, loss + 0.1, 1 / loss))
    return "".join(text), lowest


def output_of(*argv: str) -> str:
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout


def controller_calls() -> int:
    """Count the controller's calls, but those of sdiag and of the nodes."""
    counts = re.findall(r"(REQUEST_(?:JOB|BUILD)\w*INFO\w*) .*?count:(\d+)", output_of("sdiag"))
    return sum(int(count) for _, count in counts)


def timed(label: str, *argv: str) -> str:
    calls, before, start = controller_calls(), resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    output = output_of(*argv)
    wall, after = time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(f"  {label:22}{cpu:5.2f} CPU s, {wall:5.2f} s by the clock, {controller_calls() - calls} calls")
    return output


def measure(runs: int, lines: int) -> None:
    Path("train.py").write_text("")
    rates = ",".join(f"{number}e-5" for number in range(1, runs // 10 + 1))
    sweep = [f"--sweep=lr={rates}", "--sweep=seed=0,1,2,3,4,5,6,7,8,9", "--directive=--hold"]
    program = ["train.py", "--lr", "{lr}", "--seed", "{seed}"]
    submitted = json.loads(output_of(*CLUSTERQ, "submit", "--json", *sweep, "--", *program))
    group = submitted["group"]
    print(f"{runs:,} runs:")
    timed("waiting", *CLUSTERQ, "compare", group, "--json")

    # Slurm keeps no record of tasks that never started, which leaves the files as the only witnesses.
    output_of("scancel", *{job["job_id"].partition("_")[0] for job in submitted["jobs"]})
    logs = [training_log(lines) for _ in range(LOGS)]
    paths = []
    for number, job in enumerate(submitted["jobs"]):
        ending = {"format": 1, "job_id": str(number), "restarts": 0, "status": 0, "started": 0, "time": 3600}
        Path(job["run_dir"], "exit.json").write_text(json.dumps(ending))
        paths.append(Path(job["run_dir"], "job.log"))
        paths[-1].write_text(logs[number % LOGS][0])
    print(f"Ended, with {lines:,} lines and {len(logs[0][0]) // 1000} kB of log each:")
    count = "import sys; [sum(1 for _ in open(path, 'rb')) for path in sys.argv[1:]]"
    timed("counting the lines", sys.executable, "-c", count, *map(str, paths))
    timed("table and plot", *CLUSTERQ, "compare", group)
    found = json.loads(timed("--json", *CLUSTERQ, "compare", group, "--json"))["runs"]
    right = sum(run["best"]["loss"] == logs[number % LOGS][1] for number, run in enumerate(found))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024
    print(f"The best loss is exact for {right:,} runs. Peak memory: {peak} MiB.")


def main() -> None:
    runs = int(sys.argv[1]) if sys.argv[1:] else 1000
    lines = int(sys.argv[2]) if sys.argv[2:] else 2000
    with private_slurm():
        measure(runs, lines)


if __name__ == "__main__":
    main()
