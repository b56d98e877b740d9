"""A job by its name, or as `last`."""

import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest

from clusterq.base.errors import BadInput
from clusterq.cli import completion
from clusterq.runs.lookup import find_parts
from clusterq.runs.names import Meaning, job_to_change, meaning_of
from clusterq.runs.record import Run
from clusterq.runs.store import default_runs_dir, run_folder
from clusterq.services.metrics import read_metrics
from clusterq.services.why import why
from support.cluster import (
    clusterq,
    clusterq_json,
    job_field,
    log_of,
    slurm,
    submit_shell,
    wait_for_state,
    wait_until,
)


def by_sbatch(name, *flags):
    return slurm("sbatch", "--parsable", f"-J{name}", *(flags or ["--hold"]), "--wrap=sleep 600")


def id_of(reference):
    return find_parts(reference)[0].job.parent_id


def test_a_name_means_its_latest_job_whoever_submitted_it(sandbox):
    ours = submit_shell("echo step 1 loss 2.5; echo step 2 loss 2.4", "-Jtrain")
    assert id_of("train") == id_of("last") == ours["job_id"]
    wait_until(lambda: "2.4" in log_of(ours))
    assert "loss 2.5" in clusterq("logs", "train").stdout

    # A folder or script of the job's name does not hide the job.
    Path("train").mkdir()
    assert why("train")[1].job.id == ours["job_id"]
    assert read_metrics("train", [])[0].loss
    with pytest.raises(BadInput, match="no TensorBoard files"):
        read_metrics("./train", [])
    Path("train/events.out.tfevents.1700000000.host").touch()
    metrics, notes = read_metrics("train", [])
    assert (bool(metrics.series), "write name:train" in notes[0]) == (False, True)
    shutil.rmtree("train")
    Path("train").write_text("#!/bin/bash\n")
    assert why("train")[1].job.id == why("name:train")[1].job.id == ours["job_id"]

    # A log does.
    for name in ("train", "last"):
        Path(name).write_text("step 1 loss 7\nstep 2 loss 8\n")
        found, tracked = why(name)
        assert (tracked, f"This is about ./{name}." in found.notes[-1]) == (None, True)
        assert read_metrics(name, [])[0].loss.points[-1][1] == 8

    other = by_sbatch("a,b [x]/c")
    assert (id_of("train"), id_of("last"), id_of("a,b [x]/c")) == (ours["job_id"], other, other)
    newer = by_sbatch("train", "--hold", "--array=0-3")
    assert id_of("train") == id_of("last") == newer
    with pytest.raises(BadInput, match=r"Did you mean train\?"):
        id_of("trian")
    with pytest.raises(BadInput, match="neither"):
        id_of("")


def test_a_requeue_does_not_make_a_job_the_last(sandbox):
    early = by_sbatch("early", "--requeue")
    wait_for_state(early, "RUNNING")
    late = by_sbatch("late")
    wait_until(lambda: time.time() > find_parts(late)[0].job.submitted + 1)
    slurm("scontrol", "requeue", early)
    assert (id_of("last"), id_of("early")) == (late, early)


def test_cancel_by_name_takes_one_job_and_names_the_rest(sandbox):
    older, newer = by_sbatch("twin"), by_sbatch("twin")
    done = clusterq("cancel", "twin")
    assert f"Cancelled job {newer}" in done.stdout
    assert f"wait or run: {older}." in " ".join(done.stderr.split())
    assert [word for word, _ in completion.jobs_to("cancel")() if word in ("twin", older)] == [older]
    assert {"last", "twin", older, newer} <= {word for word, _ in completion.job_ids()}
    # The same command again does not move on to the older job.
    assert "already ended" in clusterq("cancel", "twin").stdout
    assert job_field(older, "State") == "PENDING"


def test_names_that_look_like_something_else(sandbox):
    named_last, numbered = by_sbatch("last"), by_sbatch("987654")
    assert (id_of("name:last"), id_of("name:987654"), id_of("last")) == (named_last, numbered, numbered)
    with pytest.raises(BadInput, match="write name:987654"):
        id_of("987654")
    assert f"job {named_last} is named last" in clusterq("cancel", "last", status=2).stderr
    assert "is named last" in clusterq("resubmit", "last", "--replace", status=2).stderr
    assert job_field(numbered, "State") == job_field(named_last, "State") == "PENDING"


def test_other_clusters_and_many_runs(sandbox, monkeypatch):
    here = Run.load(Path(submit_shell("true", "-Jshared", "--directive=--hold")["run_dir"]))
    for name in ("shared", "only-there"):
        with run_folder(None, name) as folder:
            replace(here, folder=folder, name=name, cluster="far", created=here.created + 1).save()
    assert find_parts("shared")[0].run == find_parts("last")[0].run == here
    assert find_parts("only-there")[0].other_cluster == "far"
    with pytest.raises(BadInput, match="submitted one to far since"):
        job_to_change("last")
    shutil.rmtree(folder)

    for number in range(300):
        folder = default_runs_dir() / f"20200101-000000-other-{number:06x}"
        folder.mkdir()
        replace(here, folder=folder, name="other", created=1e9).save()
    opened, load = [], Run.load
    monkeypatch.setattr(Run, "load", lambda folder: opened.append(folder) or load(folder))
    assert meaning_of("shared").reference == meaning_of("last").reference == str(here.folder)
    assert len(opened) < 20


def test_resubmit_changes_one_argument_of_the_last_job(sandbox):
    clusterq("submit", "--launcher=srun", "--", "echo", "--lr", "3e-4", "--amp", "--seed=1")
    again = clusterq("resubmit", "last", "-f", "--drop-arg", "amp", "--arg", "seed=2", "--", "--lr=1e-4")
    assert "0: --lr 1e-4 --seed=2\n" in again.stdout
    assert "Changed --lr 3e-4 to --lr 1e-4." in again.stderr
    assert "go after --" in clusterq("resubmit", "last", "--lr", "1", status=2).stderr


def test_a_sweeps_name_means_the_sweep_and_a_run_that_is_rerun_alone_is_the_last(sandbox):
    sweep = submit_shell("echo {n}", "-Jscan", "--sweep=n=1,2", "--directive=--hold")
    assert meaning_of("scan") == meaning_of("last") == Meaning(sweep["group"])
    assert sweep["group"] in dict(completion.job_ids())
    again = clusterq_json("resubmit", sweep["jobs"][1]["job_id"], "--replace")
    assert meaning_of("last").reference == again["run_dir"]
    assert meaning_of("scan") == Meaning(sweep["group"])
