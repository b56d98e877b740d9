"""Time and memory at 5,000 nodes, 50,000 jobs and 5,000 past runs, against a tenth of each.

The controller is real. Its extra nodes are cloud nodes that never boot, and the jobs are held.
It takes about ten minutes.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from app.workloads import add_nodes, fill_queue
from private_slurm import private_slurm

COMMANDS = (
    ["gpus", "--json"],
    ["jobs", "--json"],
    ["jobs"],
    ["submit", "--dry-run", "-pcloud", "--", "true"],
)
CLUSTERQ = [sys.executable, "-m", "clusterq"]


def add_runs(count: int) -> None:
    """Copies of a real run, under ids that Slurm has forgotten."""
    submit = [*CLUSTERQ, "submit", "--launcher=srun", "--follow", "--json", "--", "true"]
    original = Path(json.loads(subprocess.run(submit, check=True, capture_output=True).stdout)["run_dir"])
    record = json.loads((original / "run.json").read_text())
    for index in range(count):
        copy = shutil.copytree(original, f"{original}{index}")
        Path(copy, "run.json").write_text(json.dumps(record | {"job_id": str(10**7 + index)}))


def measure(arguments: list[str]) -> tuple[float, float]:
    """The best of three, in CPU seconds with those of Slurm's commands, and peak MiB."""
    results = []
    for _ in range(3):
        child = subprocess.Popen(
            [*CLUSTERQ, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0, f"{arguments} failed"
        results.append((usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024))
    return min(results)


def at_scale(share: float) -> list[tuple[float, float]]:
    with private_slurm() as sandbox:
        add_runs(int(5000 * share))
        add_nodes(sandbox, int(5000 * share))
        fill_queue(int(50000 * share))
        return [measure(arguments) for arguments in COMMANDS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1, help="of the full size, such as 0.01 for a trial")
    share = parser.parse_args().share
    print("| Command | A tenth | In full | Growth in time, memory |\n|---|---|---|---|")
    for arguments, small, large in zip(COMMANDS, at_scale(share / 10), at_scale(share), strict=True):
        sizes = " | ".join(f"{seconds:.2f} s, {mib:.0f} MiB" for seconds, mib in (small, large))
        growth = f"{large[0] / small[0]:.1f}x, {large[1] / small[1]:.1f}x"
        print(f"| `{' '.join(arguments)}` | {sizes} | {growth} |")


if __name__ == "__main__":
    main()
