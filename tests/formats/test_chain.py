"""A chain as it was stored: a resubmitted training job, a replaced quantization, an evaluation."""

from pathlib import Path

import pytest

from clusterq.runs.chain_links import attempts_at, followers_of, origin_of, read_links
from clusterq.runs.record import Run
from clusterq.services.chains.makers import maker_at

SAMPLE = Path(__file__).with_name("chain-1")


@pytest.fixture
def runs(tmp_path):
    for path in SAMPLE.glob("*/*"):
        copy = tmp_path / path.relative_to(SAMPLE)
        copy.parent.mkdir(exist_ok=True)
        copy.write_text(path.read_text().replace("/home/ada/runs", str(tmp_path)))
    return {run.job_id: run for run in map(Run.load, tmp_path.iterdir())}


def ids(runs):
    return [run.job_id for run in runs]


def test_it_opens_whole(runs):
    train = origin_of(runs["2169"])
    assert ids(attempts_at(train)) == ["2154", "2169"]
    assert ids(followers_of(train)) == ["2157", "2165"]
    assert read_links(runs["2165"].folder).awaited == ["/home/ada/work/out/lora"]
    evaluation = read_links(runs["2159"].folder)
    assert evaluation.inputs == {"/home/ada/work/lora-w4a16": evaluation.export_of}
    assert maker_at(evaluation.export_of).run.job_id == "2165"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: text.replace('"origin": "', '"origin": 3, "x": "').replace(
            '"run_dir": "', '"run_dir": 3, "x": "'
        ),
        lambda text: "[]",
    ],
)
def test_a_damaged_record_reads_as_none(runs, damage):
    for name, folder in (("chain.json", runs["2159"].folder), ("relations.jsonl", runs["2169"].folder)):
        (folder / name).write_text(damage((folder / name).read_text()))
    assert read_links(runs["2159"].folder).after == []
    assert origin_of(runs["2169"]) == runs["2169"].folder
    assert followers_of(runs["2157"].folder) == []
