"""The exit records of a job that was requeued once, as its script wrote them."""

import shutil
from pathlib import Path

import pytest

from clusterq.runs.attempts import read_attempts
from support.compared import ended_run

STORED = Path(__file__).with_name("attempts-1")


@pytest.fixture
def run():
    run = ended_run(6596)
    shutil.copytree(STORED, run.folder, dirs_exist_ok=True)
    return run


def seconds_of(run):
    return {restarts: attempt.seconds for restarts, attempt in read_attempts(run).items()}


def test_both_attempts_are_read(run):
    assert seconds_of(run) == {0: 8, 1: 5}


@pytest.mark.parametrize(
    "content",
    ["", '{"format": 1, "resta', "[1]\n", '{"restarts": 0, "started": [], "time": 1e999}\n', "\0\0\0\n"],
)
def test_a_damaged_record_costs_only_its_attempt(run, content):
    (run.folder / "exit.json.earlier").write_text(content)
    assert seconds_of(run) == {1: 5}
