from pathlib import Path

import pytest

from clusterq.runs.store import default_runs_dir

SAMPLE = Path(__file__).with_name("jobs-1")


@pytest.fixture
def stored_run(sandbox, tmp_path):
    """`stored_run(name)` is the first such folder of a copy of jobs-1/, whose jobs Slurm has forgotten."""
    for path in SAMPLE.glob("runs/**/*"):
        if path.is_file():
            copy = default_runs_dir() / path.relative_to(SAMPLE / "runs")
            copy.parent.mkdir(parents=True, exist_ok=True)
            content = path.read_bytes().replace(b"/home/ada/runs", bytes(default_runs_dir()))
            copy.write_bytes(content.replace(b"/home/ada/work", bytes(tmp_path)))
    return lambda name: min(default_runs_dir().glob(f"*-{name}*"))
