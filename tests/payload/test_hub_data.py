"""Data from a hub on loopback: commits, shards, the cache, and a hub that is busy."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from itertools import repeat

import pyarrow
import pyarrow.parquet
import pytest

from clusterq_ptq.data.streams import spread
from clusterq_ptq.spec.data.named import named_datasets
from payload.hub_server import serve_hub
from support.cluster import clusterq
from support.data_files import TEXTS, jsonl
from support.plans import headers_only_model

FIRST, SECOND = "1" * 40, "2" * 40
WAIT = {"Retry-After": "77"}
SHARDS = 12  # More than a page of the hub's listing.
CARD = """---
configs:
- {config_name: en, data_files: en/train.jsonl}
- {config_name: fr, data_files: [{split: train, path: fr/train-*}, {split: test, path: fr/test.jsonl}]}
---
"""
FRENCH = ("--dataset=lab/notes", "--dataset-config=fr")
ROWS = [f"old {number}" for number in range(SHARDS)]

# The hub's libraries read their settings when they are imported, hence a process. It answers a line at a time.
JOB = """
import json, sys, time
from clusterq_ptq.data.samples import draw_rows
from clusterq_ptq.sources.locate import locate
from clusterq_ptq.spec.errors import JobError
from clusterq_ptq.spec.options import read_command_line

answers, sys.stdout = sys.stdout, sys.stderr
for line in sys.stdin:
    waits = []
    time.sleep = waits.append
    options = read_command_line(["--model=m", "--calib-size=1", *json.loads(line)])
    try:
        if options.model != "m":
            answer = locate(options).parts.model.commit
        else:
            drawn = draw_rows(options)
            answer = sorted((drawn.evaluation or drawn.calibration).rows.first)
    except JobError as error:
        answer = f"{error.exit_status}: {error}"
    print(json.dumps([answer, waits]), file=answers, flush=True)
"""


class Hub:
    def __init__(self, root):
        self.root, self.cache = root / "hub", root / "cache"
        self.fault = lambda _request: None
        self.job, self.env, self.waits = None, {}, []

    def commit(self, commit, word):
        files = {f"fr/train-{number:02}.jsonl": f"{word} {number}" for number in range(SHARDS)}
        folder = self.root / f"lab/notes@{commit}"
        for name, text in (files | {"en/train.jsonl": "English", "fr/test.jsonl": "a test"}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(jsonl([{"text": text}]))
        (folder / "README.md").write_text(CARD)
        (self.root / "lab/notes").unlink(missing_ok=True)
        (self.root / "lab/notes").symlink_to(folder)

    def read(self, *flags):
        print(json.dumps(flags), file=self.job.stdin, flush=True)
        answer, self.waits = json.loads(self.job.stdout.readline())
        return answer

    def refuse(self, status, times=1000, where=lambda _request: True):
        left = iter(range(times))
        self.fault = lambda request: where(request) and next(left, None) is not None and (status, WAIT)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    hub = Hub(tmp_path_factory.mktemp("served"))
    hub.commit(FIRST, "old")
    hub.commit(SECOND, "new")
    with serve_hub(hub.root, lambda request: hub.fault(request)) as endpoint:
        hub.env = {"HF_ENDPOINT": endpoint, "HF_HOME": str(hub.cache), "HF_HUB_CACHE": str(hub.cache / "hub")}
        hub.env |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}
        hub.env |= {"NO_PROXY": "127.0.0.1", "USE_TORCH": "0"}
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | hub.env
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", JOB], env=env, text=True, **pipes) as hub.job:
            yield hub


@pytest.fixture
def hub(served):
    served.commit(FIRST, "old")
    served.refuse(200, times=0)
    shutil.rmtree(served.cache, ignore_errors=True)
    return served


@pytest.mark.parametrize(("shards", "rows"), [(4, 600_000), (1000, 100_000)])
def test_data_that_is_sorted_by_topic_gives_rows_of_each(shards, rows):
    topics = Counter(spread([repeat(4 * shard // shards, rows) for shard in range(shards)]))
    assert len(topics) == 4
    assert min(topics.values()) > topics.total() / 10


def test_many_small_shards_are_all_read():
    assert sorted(spread([[number] for number in range(500)])) == list(range(500))


def test_configs_splits_and_every_page_of_shards(hub):
    assert hub.read(*FRENCH) == sorted(ROWS)
    assert hub.read("--eval-dataset=lab/notes", "--eval-dataset-config=fr") == ["a test"]
    assert "no split dev. Give --dataset-split one of train, test." in hub.read(
        *FRENCH, "--dataset-split=dev"
    )
    assert "--dataset-config one of en, fr." in hub.read("--dataset=lab/notes")
    assert hub.read("--dataset=lab/unknown").startswith("2: The data set lab/unknown cannot be loaded")


def test_a_commit_after_the_submit_is_not_read(hub, tmp_path):
    model = headers_only_model(tmp_path / "model")
    script = clusterq("submit", "--dry-run", f"--model={model}", *FRENCH, env=hub.env).stdout
    pin = f"--pin=datasets/lab/notes@{FIRST}"
    assert pin in script
    hub.commit(SECOND, "new")
    assert hub.read(*FRENCH, pin) == sorted(ROWS)
    assert "new 0" in hub.read(*FRENCH)


def test_what_was_fetched_serves_without_the_hub_but_a_part_of_it_does_not(hub):
    clusterq("fetch", *FRENCH, env=hub.env)
    hub.refuse(403, where=lambda request: "/resolve/" in request.path)
    assert hub.read(*FRENCH) == sorted(ROWS)
    hub.refuse(503)
    assert hub.read(*FRENCH) == sorted(ROWS)

    next(hub.cache.rglob("snapshots/*/fr/train-03.jsonl")).unlink()
    assert hub.read(*FRENCH).startswith("1: The hub answered 503")
    hub.refuse(200, times=0)
    assert hub.read(*FRENCH) == sorted(ROWS)


def test_a_stream_that_breaks_gives_all_its_rows_or_none(hub):
    def late_shard(request):
        return request.command == "GET" and "/resolve/" in request.path and "train-07" in request.path

    hub.refuse(500, times=8, where=late_shard)
    assert hub.read(*FRENCH) == sorted(ROWS)
    hub.refuse(500, where=late_shard)
    assert hub.read(*FRENCH).startswith("1: The hub answered 500")


def test_a_connection_that_drops_within_a_file_loses_no_row(hub):
    # The first request takes 15 MiB, so it is a later one that fails.
    lines = [f"{number:03} {'x' * 100_000}" for number in range(170)]
    (hub.root / "lab/books").mkdir()
    (hub.root / "lab/books/train.txt").write_text("\n".join(lines))
    left = iter(range(8))

    def drop(request):
        is_late = not request.headers.get("Range", "bytes=0-").startswith("bytes=0-")
        return is_late and next(left, None) is not None and (206, {"Content-Length": 100})

    hub.fault = drop
    assert hub.read("--dataset=lab/books", "--calib-size=100") == lines
    assert next(left, None) is None


def test_a_rate_limit_is_waited_out(hub):
    news = named_datasets()["cnn_dailymail"]
    table = hub.root / news["repo"] / news["files"][0]
    table.parent.mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.table({"article": TEXTS}), table)
    headers_only_model(hub.root / "lab/model")
    for flags, expected in {
        FRENCH: sorted(ROWS),
        ("--dataset=cnn_dailymail",): sorted(TEXTS),
        ("--model=lab/model",): "c" * 40,
    }.items():
        hub.refuse(429, times=2)
        assert hub.read(*flags) == expected
        assert min(hub.waits) >= 77
    hub.refuse(429)
    assert hub.read("--dataset=cnn_dailymail") == sorted(TEXTS)
