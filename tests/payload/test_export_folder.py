"""The export folder: who may read it, what may be replaced, two jobs that aim at it, and kills while publishing."""

import json
import os
import shutil
import stat
import struct
import time
from pathlib import Path

import pytest

from clusterq.workloads.quantize.export import check_export
from clusterq_ptq.runtime.process import run as run_payload
from clusterq_ptq.runtime.signals import Signals
from clusterq_ptq.spec.errors import JobError
from clusterq_ptq.spec.export_folder import is_export
from clusterq_ptq.spec.source.files import LocalFolder
from clusterq_ptq.storage.lease import Lease
from clusterq_ptq.storage.workspace import Workspace
from payload.many_runs import WarnedAt
from support.plans import draft

QUICK = ("--recipe=fp8", "--no-eval", "--no-verify")


class Killed(BaseException):
    pass


def kill_at_rename(run, monkeypatch, target):
    """Stop the run just before it renames anything to this name, and let it clean up nothing."""

    def dying(real):
        def rename(path, new):
            if Path(new).name == target:
                raise Killed
            return real(path, new)

        return rename

    with monkeypatch.context() as patched:
        patched.setattr(Path, "rename", dying(Path.rename))
        patched.setattr(Path, "replace", dying(Path.replace))
        patched.setattr(Workspace, "leave", lambda workspace: workspace.lease.release())
        with pytest.raises(Killed):
            run.here()


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.iterdir()}


def before_the_queue(run, **settings):
    same = {
        "model": str(run.model),
        "export_dir": str(run.export),
        "device": "cpu",
        "dataset": "builtin_text",
    }
    same |= {
        "calib_size": 7,
        "seq_len": 24,
        "batch_size": 2,
        "recipe": "fp8",
        "eval": False,
        "verify": False,
    }
    plan = draft({f"quantize.{name}": value for name, value in (same | settings).items()}).plan
    return [finding.message for finding in check_export(plan)]


def test_a_folder_keeps_its_mode_and_group_through_the_build_and_an_overwrite(job):
    groups = [4242] if os.geteuid() == 0 else [gid for gid in os.getgroups() if gid != os.getegid()]
    group = (*groups, os.getegid())[0]
    run = job(*QUICK, stop_at=1)
    run.export.mkdir()
    os.chown(run.export, -1, group)
    run.export.chmod(0o2750)

    def access(folder):
        return stat.S_IMODE(folder.stat().st_mode), {
            path.stat().st_gid for path in (folder, *folder.iterdir())
        }

    (unfinished,) = run.here().hidden.glob("*/checkpoint")
    assert access(unfinished) == (0o2750, {group})
    for flags in ((), ("--overwrite",)):
        assert run.again(*flags).here().status == 0
        assert access(run.export) == (0o2750, {group})
    assert sorted(path.name for path in run.export.parent.iterdir()) == ["out", "out.run"]


def test_a_folder_keeps_its_acl_and_its_files_get_the_default_one(tmp_path):
    # The owner, user 4242, the group, the mask and the others, as the kernel stores them.
    entries = [(0x01, 7, -1), (0x02, 5, 4242), (0x04, 0, -1), (0x10, 5, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    export = tmp_path / "out"
    export.mkdir()
    try:
        for kind in ("access", "default"):
            os.setxattr(export, f"system.posix_acl_{kind}", acl)
    except OSError:
        pytest.skip("this file system has no ACLs")
    workspace = Workspace(export, overwrite=False)
    workspace.claim()
    workspace.open("job")
    (workspace.checkpoint / "weights").touch(0o600)
    workspace.publish()
    workspace.leave()
    assert os.getxattr(export, "system.posix_acl_access") == acl
    assert struct.pack("<HHi", *entries[1]) in os.getxattr(export / "weights", "system.posix_acl_access")
    assert stat.S_IMODE((export / "weights").stat().st_mode) == 0o640


@pytest.mark.parametrize("content", ["models", "a plain model", "a plain model with a leftover"])
def test_overwrite_refuses_what_is_no_export(job, models, refused, content):
    run = job("--overwrite")
    shutil.copytree(models("llama"), run.export / "other" if content == "models" else run.export)
    if "leftover" in content:
        (run.export / "hf_quant_config.json").write_text("{}")
    before = stamps(run.export)
    (cause,) = before_the_queue(run, overwrite=True)
    assert "is no export" in cause
    assert cause in refused(run)
    assert stamps(run.export) == before


@pytest.mark.parametrize(
    "flags", [["--recipe=none"], ["--recipe=none", "--loop=ordinary"], ["--export-format=trtllm"]]
)
def test_every_kind_of_export_is_known_for_one_and_replaced_whole(job, flags):
    run = job(*QUICK, *flags).here()
    assert is_export(run.export)
    workspace = Workspace(run.export, overwrite=True)
    workspace.claim()
    workspace.open("next")
    workspace.publish()
    workspace.leave()
    assert sorted(path.name for path in run.export.parent.iterdir()) == ["out", "out.run"]


def test_an_export_is_replaced_only_when_asked_and_on_success_and_additions_survive(
    job, refused, monkeypatch
):
    run = job(*QUICK).here()
    (run.export / "scores.json").write_text("{}")
    before = stamps(run.export)
    assert "--overwrite" in refused(run.again())
    assert (len(before_the_queue(run)), before_the_queue(run, overwrite=True)) == (1, [])
    refused(run.again("--overwrite", "--skip-layers=nothing"))
    kill_at_rename(run.again("--overwrite"), monkeypatch, "out")
    assert "not empty" in refused(run.again())
    assert stamps(run.export) == before

    assert run.again("--overwrite").here().status == 0
    assert stamps(run.export).keys() == before.keys() - {"scores.json"}
    assert stamps(Path(f"{run.export}.kept")) == {"scores.json": before["scores.json"]}
    assert not run.hidden.exists()


def test_overwrite_never_takes_the_model_with_it(job, models, refused, tmp_path):
    model = shutil.copytree(models("llama"), tmp_path / "out" / "model")
    assert "holds the model" in refused(job("--overwrite", model=model))


def test_a_stopped_job_resumes_after_another_has_used_its_folder(job, refused):
    first = job(*QUICK, stop_at=2).here()
    assert first.again("--seed=1").here().status == 0
    assert "A save is kept" in refused(first.again())
    assert first.again("--overwrite").here().report["calibration"]["resumed_layers"] == 2
    assert not first.hidden.exists()


def test_a_save_outlives_a_hub_commit_that_leaves_the_model_alone(job, models, tmp_path, monkeypatch):
    def snapshot(commit):
        """As in the hub's cache, its files are links to those that all commits share."""
        folder = shutil.copytree(models("llama"), tmp_path / commit, copy_function=os.symlink)
        (folder / "README.md").write_text(commit)
        monkeypatch.setattr(
            "clusterq_ptq.sources.locate._Hub.open", lambda *_: LocalFolder(folder, "lab/model")
        )

    snapshot("first")
    stopped = job(*QUICK, model="lab/model", stop_at=2).here()
    snapshot("second")
    assert stopped.again().here().report["calibration"]["resumed_layers"] == 2


def test_a_default_folder_is_not_taken_from_a_stopped_job(job, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    argv = [word for word in job(*QUICK).argv if not word.startswith("--export-dir")]
    assert run_payload(argv, WarnedAt(2)) == 0
    assert run_payload([*argv, "--seed=1"], Signals()) == 2
    assert "held by a stopped job" in capsys.readouterr().err
    assert run_payload(argv, Signals()) == 0
    (report,) = tmp_path.glob("*.run/report.json")
    assert json.loads(report.read_text())["calibration"]["resumed_layers"] == 2


def test_a_kill_before_the_report_is_recovered_by_that_job_alone(job, models, refused, tmp_path, monkeypatch):
    model = shutil.copytree(models("llama"), tmp_path / "model")
    run = job(*QUICK, model=model)
    kill_at_rename(run, monkeypatch, "report.json")
    published = stamps(run.export)
    assert (before_the_queue(run), len(before_the_queue(run, seed=1))) == ([], 1)
    assert "not empty" in refused(run.again("--seed=1"))
    weights = model / "model.safetensors"
    written = weights.stat().st_mtime_ns
    weights.touch()
    assert "not empty" in refused(run.again())
    os.utime(weights, ns=(written, written))

    # As a resubmit does, with a new run directory.
    assert run.again(f"--run-dir={tmp_path / 'second'}").here().status == 0
    assert json.loads((tmp_path / "second" / "report.json").read_text())["status"] == "published"
    assert stamps(run.export) == published
    assert not run.hidden.exists()
    assert "not empty" in refused(run.again())


def test_a_kill_before_the_report_of_a_rejection_is_recovered(job, refused, monkeypatch):
    from payload.damage import after_export

    after_export(monkeypatch, lambda folder: (folder / "tokenizer.json").unlink())
    run = job("--recipe=fp8", "--no-eval")
    kill_at_rename(run, monkeypatch, "report.json")
    assert "tokenizer.json is missing" in refused(run.again(), status=1)
    assert (run.report["status"], run.report["export_dir"]) == ("rejected", f"{run.export}.rejected")
    assert sorted(path.name for path in run.export.parent.iterdir()) == ["out.rejected", "out.run"]


def test_a_job_that_is_requeued_after_its_report_ends_well(job, refused, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    run = job(*QUICK).here()
    published, report = stamps(run.export), run.report
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert run.again().here().status == 0
    assert (stamps(run.export), run.report) == (published, report)
    (run.export / "tokenizer.json").unlink()
    assert "not empty" in refused(run.again())


def test_a_second_job_is_refused_and_leaves_the_first_alone(job, refused, monkeypatch):
    run = job()
    first = Workspace(run.export, overwrite=False)
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    first.claim()
    first.open("first")
    (first.checkpoint / "half-written").touch()
    assert "in use by job 41" in refused(run)
    first.publish()
    first.leave()
    assert (run.export / "half-written").exists()


def test_a_lease_from_a_lost_node_is_taken_over_once_it_stays_silent(tmp_path):
    (tmp_path / "lease").write_text(json.dumps({"token": "old", "pid": 1, "pid_space": "another node"}))
    lease, began = Lease(tmp_path / "lease", silent_seconds=1), time.monotonic()
    lease.acquire()
    assert time.monotonic() - began >= 1
    assert lease.is_ours()
    lease.release()


def test_a_job_that_lost_its_lease_touches_nothing(tmp_path):
    stalled = Workspace(tmp_path / "out", overwrite=False)
    stalled.claim()
    stalled.open("same")
    (tmp_path / ".out.clusterq" / "lease").write_text(json.dumps({"token": "the new holder"}))
    with pytest.raises(JobError, match="another job took it over"):
        stalled.publish()
    stalled.leave()
    assert stalled.checkpoint.exists()


def test_a_node_that_remembers_the_workspace_as_missing_still_finds_it(job, tmp_path, monkeypatch):
    """As on NFS, the name stays missing until the folder that holds it is opened."""
    opened, real_open, real_is_dir = set(), os.open, Path.is_dir

    def open_and_note(path, *args, **kwargs):
        opened.add(path)
        return real_open(path, *args, **kwargs)

    def is_dir(path):
        return real_is_dir(path) and (path.name != "checkpoint" or tmp_path in opened)

    monkeypatch.setattr(os, "open", open_and_note)
    monkeypatch.setattr(Path, "is_dir", is_dir)
    assert job("--recipe=none", "--no-eval", "--no-verify").here().status == 0
