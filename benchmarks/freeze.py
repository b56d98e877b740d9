"""What freezing a work tree adds to a submit, to the start of each Python in the job, and to its calls.

python benchmarks/freeze.py [FILES]

The tree has FILES modules of 4 kB, 10,000 unless given, of which 1% are changed and 1% untracked. It and the run
directories lie in TMPDIR, so point that at the file system that is to be measured.
"""

import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from clusterq.runs.code.snapshot import Snapshot
from support.projects import draft_of, repository, write

AIM_SECONDS = 2
ROUNDS = 3
# Prints the microseconds that one call on a data file takes.
LOOP = """
import os, sys, timeit
path = sys.argv[1]
for call in (lambda: os.stat(path), lambda: open(path, "rb").close()):
    print(min(timeit.repeat(call, number=10_000, repeat=7)) * 100)
"""


def measure(action: Callable[[int], object], rounds: int = ROUNDS) -> tuple[float, float]:
    """Return the median wall time and CPU time, children's included."""

    def cpu() -> float:
        uses = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
        return sum(use.ru_utime + use.ru_stime for use in uses)

    walls, cpus = [], []
    for number in range(rounds):
        wall_before, cpu_before = time.perf_counter(), cpu()
        action(number)
        walls.append(time.perf_counter() - wall_before)
        cpus.append(cpu() - cpu_before)
    return statistics.median(walls), statistics.median(cpus)


def main(folder: Path, count: int) -> None:
    files = {f"pkg{number // 50}/m{number}.py": f"value = {number:<5}\n" * 290 for number in range(count)}
    names, few = list(files), count // 100
    tree = repository(folder / "tree", {name: files[name] for name in names[few:]})
    write(tree, {name: files[name] + "# changed\n" for name in names[: 2 * few]})
    draft = draft_of(tree, "python", names[0])

    def give(snapshot: Snapshot, name: str) -> None:
        (folder / name).mkdir()
        snapshot.give_to(folder / name, draft)

    wall, cpu = measure(lambda number: give(Snapshot(), f"run-{number}"))
    print(f"Freezing {count:,} files: {wall:.2f} s, {cpu:.2f} s of CPU; {wall / AIM_SECONDS:.2f} of the aim")
    ignored = shutil.ignore_patterns(".git")
    wall, cpu = measure(lambda number: shutil.copytree(tree, folder / f"copy-{number}", ignore=ignored))
    print(f"shutil.copytree of them: {wall:.2f} s, {cpu:.2f} s of CPU")
    shared = Snapshot()
    give(shared, "first")
    wall, cpu = measure(lambda number: give(shared, f"task-{number}"), 1000)
    print(f"Each further job of a sweep: {wall * 1000:.2f} ms")

    code = folder / "first/code"
    hooked = {"CLUSTERQ_CODE": str(code), "CLUSTERQ_CODE_JOB": "", "PYTHONPATH": f"{code}/.clusterq"}
    starts = []
    for variables in ({}, hooked):
        command, environ = [sys.executable, "-c", "pass"], os.environ | variables
        starts.append(measure(lambda _: subprocess.run(command, env=environ, check=True), 9)[1])  # noqa: B023
    print(f"The start of a Python in the job: {(starts[1] - starts[0]) * 1000:.0f} ms more CPU")
    write(tree, {"data/0001.jpg": ""})
    command = [sys.executable, "-c", LOOP, "data/0001.jpg"]
    plain, frozen = (
        map(float, subprocess.check_output(command, cwd=tree, env=os.environ | variables).split())
        for variables in ({}, hooked)
    )
    for name, before, after in zip(("stat", "open"), plain, frozen, strict=True):
        print(f"One {name} of a data file: {before:.1f} µs, and {after:.1f} µs in the job")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 10_000)
