"""`clusterq metrics`, patterns, and TensorBoard's files as the real writer makes them."""

import json
import sys
from pathlib import Path

import pytest

from clusterq.telemetry.metrics_reader import MetricsReader
from support.cluster import clusterq, clusterq_json, slurm, wait_for_state, wait_until

# tensorboardX imports torch where it finds it, which takes seconds.
WRITER = """\
import os, sys, time
sys.modules["torch"] = None
from tensorboardX import SummaryWriter
with SummaryWriter(os.environ["FOLDER"]) as writer:
    writer.add_text("notes", "x" * 100_000, 0)
    for step in (1, 2, 300):
        writer.add_scalar("Loss/train", float(os.environ["LOSS"]), step)
        writer.add_scalar("_cmd_calc", float("-inf"), step)
open(os.environ["FOLDER"] + "/written", "w").close()
while not os.path.exists("go"):
    time.sleep(0.1)
"""


def test_curves_json_and_csv(tmp_path):
    log = tmp_path / "train.log"
    log.write_text("step 1/4 loss 2.5 lr 0.1\nval loss 3\nstep 2/4 loss nan lr 0.2")
    found = json.loads(clusterq("metrics", log, "--json").stdout, parse_constant=pytest.fail)
    assert found["series"] == {
        "loss": [[1, 2.5], [2, None]],
        "lr": [[1, 0.1], [2, 0.2]],
        "val_loss": [[1, 3]],
    }
    assert clusterq("metrics", log, "--csv").stdout == "step,loss,lr,val_loss\n1,2.5,0.1,3.0\n2,nan,0.2,\n"
    drawn = clusterq("metrics", log).stdout
    assert all(words in drawn for words in ("Step 2 of 4 (50%)", "not finite at step 2", "┤", "val_loss"))
    (tmp_path / "first.log").write_text("step 0 loss nan\nstep 1 loss 2\n")
    assert "not finite at step 0" in clusterq("metrics", tmp_path / "first.log").stdout
    assert "Did you mean loss?" in clusterq("metrics", log, "-s", "los", status=2).stderr
    assert "no file or run directory" in clusterq("metrics", tmp_path / "none.log", status=2).stderr


def test_a_pattern_reads_what_nothing_else_does(sandbox, tmp_path):
    pattern = r"^@(?P<step>\d+)~(?P<loss>[\d.]+)"
    command = ["--launcher=srun", "--", "printf", r"@5~2.5\n@6~1.5\n"]
    refused = clusterq("submit", "--metric-pattern=(?<=x)(?P<loss>.)", *command, status=2)
    assert "is no RE2 pattern" in refused.stderr
    job = clusterq_json("submit", "--follow", f"--metric-pattern={pattern}", *command)
    assert clusterq_json("metrics", job["job_id"])["series"] == {"loss": [[5, 2.5], [6, 1.5]]}
    log = tmp_path / "plain.log"
    log.write_text("@5~2.5\n@6~1.5\n")
    assert "--pattern" in clusterq("metrics", log).stderr
    assert clusterq_json("metrics", log, "--pattern", pattern)["series"]["loss"][-1] == [6, 1.5]
    assert "must name what it finds" in clusterq("metrics", log, "--pattern", "(.)", status=2).stderr


def test_a_job_gets_only_its_own_event_files(sandbox, tmp_path):
    (tmp_path / "write.py").write_text(WRITER)

    def start(script):
        return slurm("sbatch", "--parsable", "--mem=200", "-D", tmp_path, f"--wrap={script}")

    silent = start("while [ ! -e go ]; do sleep 0.1; done")
    wait_for_state(silent, "RUNNING")
    named = start(f"echo Logging to runs/a; FOLDER=runs/a LOSS=0.1 {sys.executable} write.py")
    wait_until((tmp_path / "runs/a/written").exists)
    assert clusterq_json("metrics", silent)["series"] == {}
    other = start(f"echo log_dir: runs/b; FOLDER=runs/b LOSS=7 {sys.executable} write.py")
    wait_until((tmp_path / "runs/b/written").exists)
    (tmp_path / "go").touch()
    wait_for_state(named, "COMPLETED")
    found = clusterq_json("metrics", named)
    assert (found["series"][found["loss"]], found["progress"]["step"]) == (
        [[1, 0.1], [2, 0.1], [300, 0.1]],
        300,
    )
    # PyTorch's writer leaves a tag as it is, where this one cleans it.
    events = next((tmp_path / "runs/b").glob("events.*"))
    events.write_bytes(events.read_bytes().replace(b"_cmd_calc", b"=cmd|calc"))
    assert clusterq("metrics", other, "--csv").stdout.startswith("step,Loss/train,'=cmd|calc\n1,7.0,'-inf\n")
    assert "several runs" in clusterq("metrics", tmp_path / "runs", status=2).stderr

    # The same file, as it grows by a few bytes at a time, and with damage.
    whole = next(Path(tmp_path / "runs/a").glob("events.*")).read_bytes()
    growing = tmp_path / "events.out.tfevents.1"
    reader = MetricsReader.of_files([growing])
    for size in [*range(0, 100, 7), *range(len(whole) - 300, len(whole) + 1, 5)]:
        growing.write_bytes(whole[:size])
        reader.poll()
    assert reader.poll().loss.values == [0.1] * 3
    for at in range(len(whole) - 100, len(whole)):
        growing.write_bytes(whole[:at] + b"\xff" + whole[at + 1 :])
        assert MetricsReader.of_files([growing]).poll().loss.points[0] == (1, 0.1)
