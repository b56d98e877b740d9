"""What a user wrote is stored whole, and for that user alone."""

import errno
import os
import stat
from pathlib import Path

import pytest

from clusterq.base.errors import ClusterqError
from clusterq.preflight.credentials import check_credentials
from clusterq.runs.store import default_runs_dir, run_folder
from support.cluster import clusterq, clusterq_json, log_of, wait_for_state
from support.plans import draft

KEY = "aaaa456789abcdef0123456789abcdef01234567"


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def modes(job, *names):
    return [stat.S_IMODE(Path(job["run_dir"], name).stat().st_mode) for name in names]


def test_a_scripts_copy_is_private_and_exact(sandbox, open_umask):
    text = f"#!/bin/bash\n#SBATCH -t 5 --hold\nwandb login {KEY}\nexport METRIC_KEY=eval_accuracy_top5\n"
    Path("job.sh").write_text(text)
    job = clusterq_json("submit", "job.sh")
    assert modes(job, ".", "job.sbatch") == [0o700, 0o600]
    assert Path(job["run_dir"], "job.sbatch").read_text() == text


def test_ordinary_values_are_private_and_reach_a_resubmitted_job(sandbox, open_umask):
    flags = ["--launcher=srun", "--env=METRIC_KEY=eval_accuracy", "--env=STOP_TOKEN=</s>"]
    flags += [f"--env=CACHE_KEY={KEY}", "--directive=--hold"]
    words = ["--pad_token", "reserved_special_token_0", "monitor_key=validation_accuracy"]
    shell = 'echo "$METRIC_KEY $STOP_TOKEN $CACHE_KEY $*"'
    first = clusterq_json("submit", *flags, "--", "bash", "-c", shell, "bash", *words)
    assert modes(first, ".", "job.sbatch", "plan.toml") == [0o700, 0o600, 0o600]
    again = clusterq_json("resubmit", first["job_id"], "--directive=")
    wait_for_state(again["job_id"], "COMPLETED")
    assert f"eval_accuracy </s> {KEY} {' '.join(words)}" in log_of(again)


def test_a_token_in_a_command_is_refused_and_not_repeated():
    token = "hf_" + "x1Y" * 12
    result = clusterq("submit", "--dry-run", "--json", "--", "echo", token, status=2)
    assert "holds a token" in result.stderr
    assert token not in result.stdout + result.stderr


def test_a_full_disk_is_named_with_its_fix_and_nothing_is_left(tmp_path):
    with pytest.raises(ClusterqError) as refusal, run_folder(tmp_path / "runs", "job") as folder:  # noqa: PT012
        (folder / "plan.toml").symlink_to("/dev/full")
        (folder / "plan.toml").write_text("text")
    assert refusal.value.cause == f"Cannot write to {tmp_path}/runs: {os.strerror(errno.ENOSPC)}."
    assert "Free some space or quota there, or change runs_dir" in refusal.value.fix
    assert [*(tmp_path / "runs").iterdir(), *default_runs_dir().iterdir()] == []


def test_a_run_that_cannot_be_listed_is_not_left_behind(tmp_path, private_home):
    (private_home / "state").touch()
    with pytest.raises(ClusterqError, match="XDG_STATE_HOME"), run_folder(tmp_path / "runs", "job"):
        pass
    assert list(tmp_path.glob("runs/*")) == []


@pytest.mark.parametrize("value", ["EMPTY", "not-needed", "sk-no-key-required", "token-abc123"])
def test_the_key_for_a_local_server_stays_in_the_plan(value):
    assert draft({"runtime.env": {"OPENAI_API_KEY": value}}).plan.runtime.env == {"OPENAI_API_KEY": value}


def test_a_folder_that_is_named_like_a_token_is_none():
    name = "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"
    assert not list(check_credentials(draft({"command": ["ls", f"/data/{name}/config.json"]})))
    assert list(check_credentials(draft({"command": ["git", "clone", f"https://{name}@hub/model"]})))
