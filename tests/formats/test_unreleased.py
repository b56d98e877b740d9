"""The mark of a job that was left held opens in every later release. The file in unreleased-1/ is never edited."""

import json
from pathlib import Path

import pytest

from clusterq.runs.unreleased import read_mark

SAMPLE = Path(__file__).with_name("unreleased-1") / "unreleased.json"


def test_a_mark_opens():
    mark = read_mark(str(SAMPLE.with_name("job.sbatch")))
    assert (mark.submit, mark.is_whole, mark.host) == ("5f0c2a9be41d7703", True, "login1")
    assert not mark.may_go_on


@pytest.mark.parametrize("damage", ["empty", "cut short", "wrong types"])
def test_a_damaged_mark_reads_as_none(tmp_path, damage):
    text = SAMPLE.read_text()
    wrong = json.dumps(json.loads(text) | {"pid": "1", "written": None})
    (tmp_path / SAMPLE.name).write_text({"empty": "", "cut short": text[:40], "wrong types": wrong}[damage])
    assert read_mark(str(tmp_path / "job.sbatch")) is None
