"""The last lines of a log are those that reading all of it would end with."""

import subprocess
from pathlib import Path

import pytest

from clusterq.logs.reader import LogFile
from clusterq.services.watch import Tail, read_log, read_tail
from support.cluster import CLUSTERQ, clusterq, log_of, submit_shell, wait_until


def text_of(batches, rank=None):
    lines = [line for batch in batches for line in batch if rank in (None, line.rank)]
    return "".join(line.label + line.plain + ("" if line.goes_on else "\n") for line in lines).splitlines()


def bar(step):
    return f"[rank0]:{step // 30:3}%|##   | {step}/3000 [00:01<00:02, 9.9it/s]\n"


LOGS = {
    "ranks": "3: early\n" + "".join(f"{step % 2}: step {step} {'x' * 60}\n" for step in range(4000)),
    "bar": "".join(f"[rank1]:line {step}\n" for step in range(9)) + "".join(map(bar, range(3000))),
    "cut": "".join(f"[rank0]:half {step} [rank1]:whole\n[rank0]:other half\n" for step in range(3000)),
    "long": "first\n" + "y" * 3_000_000 + "\n\nunfinished",
    "empty": "",
}


@pytest.mark.parametrize("name", LOGS)
def test_the_tail_is_the_end_of_the_whole(tmp_path, name):
    path = tmp_path / "log"
    path.write_text(LOGS[name])
    whole = list(read_log(path, None, whole_lines=True))
    for count, rank in ((1, None), (3, None), (1500, None), (2, 0), (2, 3)):
        tail = read_tail(path, None, Tail(count, rank), whole_lines=True)
        assert text_of(tail) == text_of(whole, rank)[-count:]


def test_only_the_jobs_own_bytes_count(tmp_path):
    path = tmp_path / "log"
    path.write_text("old\nmine\nother\nmine too\nlater\n")
    tail = read_tail(path, [range(4, 9), range(15, 24)], Tail(5, None), whole_lines=True)
    assert text_of(tail) == ["mine", "mine too"]


def test_of_ten_gigabytes_only_the_end_is_read(tmp_path, monkeypatch):
    path = tmp_path / "log"
    with path.open("w") as file:
        file.seek(10 * 1024**3)
        file.write("".join(f"\n{step % 4}: step {step}" for step in range(20_000)))
    read, sizes = LogFile.read, []
    monkeypatch.setattr(LogFile, "read", lambda *call: sizes.append(len(data := read(*call))) or data)
    assert text_of(read_tail(path, None, Tail(2, 1), whole_lines=True)) == ["1: step 19993", "1: step 19997"]
    assert sum(sizes) < 1024**2


def test_following_goes_on_from_the_tail(sandbox):
    job = submit_shell("seq 50; until [ -e go ]; do sleep 0.1; done; seq 51 60", "--gpus-per-node=2")
    wait_until(lambda: log_of(job).count(": 50\n") == 2)
    argv = [*CLUSTERQ, "logs", "last", "-f", "--tail", "2", "--rank", "1"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as follower:
        assert [follower.stdout.readline() for _ in range(2)] == ["1: 49\n", "1: 50\n"]
        Path("go").touch()
        assert follower.stdout.read().splitlines() == [f"1: {number}" for number in range(51, 61)]
    assert follower.returncode == 0
    ended = clusterq("logs", "last", "-n1", "--rank=0").stdout
    assert ended == clusterq("logs", "last", "-f", "-n1", "--rank=0").stdout == "0: 60\n"
