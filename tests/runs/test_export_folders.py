"""No two jobs publish into one folder, and a rerun finds the save of the job that it repeats."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from clusterq.base.errors import ClusterqError
from clusterq.base.findings import errors_in
from clusterq.plan.merge import nest
from clusterq.services.export_folders import export_dir_of
from clusterq.services.plan_of_run import rerun
from clusterq.services.planning import Checked, Planner
from support.cluster import clusterq_json, slurm
from support.plans import headers_only_model

HELD = {"quantize.model": "./model", "quantize.device": "cpu", "resources.directives": ["--hold"]}


@pytest.fixture(autouse=True)
def model(sandbox, tmp_path):
    headers_only_model(tmp_path / "model")


def submit(changes=None):
    planner = Planner()
    return planner.submit(Checked(planner.draft(nest(HELD | (changes or {}))), []))


def again(run, changes=None, **options):
    planner, values, _ = rerun(run, nest(changes or {}))
    return planner.submit(Checked(planner.draft(values), []), **options)


def name(run):
    folder = export_dir_of(run)
    assert f"--export-dir={folder}\n" in Path(run.script).read_text()
    return folder.name


def test_submits_that_were_checked_together_get_a_folder_each():
    planner = Planner()
    checked = Checked(planner.draft(nest(HELD)), [])
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(planner.submit, [checked] * 3))
    assert sorted(map(name, runs)) == ["model-auto", "model-auto-2", "model-auto-3"]


def test_a_rerun_goes_back_to_its_folder_only_while_the_work_is_unfinished():
    submit()
    stopped = submit()
    assert name(again(stopped)) == "model-auto-3"
    replacement = again(stopped, replaces_earlier=True)
    assert name(replacement) == "model-auto-2"
    slurm("scancel", stopped.job_id, replacement.job_id)
    assert name(again(stopped, {"quantize.recipe": "fp8"})) == "model-fp8"
    resumed = again(stopped)
    assert name(resumed) == "model-auto-2"
    slurm("scancel", resumed.job_id)
    Path("model-auto-2/config.json").touch()
    assert name(again(resumed)) == "model-auto-4"
    assert name(again(resumed, {"quantize.overwrite": True})) == "model-auto-2"


def test_a_folder_that_a_queued_job_names_is_not_given_out_or_shared():
    named = {"quantize.export_dir": "model-auto"}
    first = submit(named)
    assert name(submit()) == "model-auto-2"
    (finding,) = errors_in(Planner().check(nest(HELD | named)).findings)
    assert f"Job {first.job_id} is in the queue" in finding.message


def test_a_refused_submit_gives_its_folder_back():
    with pytest.raises(ClusterqError, match="reservation"):
        submit({"resources.reservation": "none-such"})
    assert not Path("model-auto").exists()


def test_the_command_tells_the_folder_and_a_replacement_keeps_it(tmp_path):
    flags = ["--model=./model", "--dataset=builtin", "--device=cpu", "--directive=--hold", "--force"]
    first = clusterq_json("submit", *flags)
    replacement = clusterq_json("resubmit", first["job_id"], "--replace", "--force")
    assert first["export_dir"] == replacement["export_dir"] == str(tmp_path / "model-auto")


def test_a_rerun_keeps_its_commits_unless_the_model_changes():
    pins = {"revision": "1" * 40, "pin": [f"lab/base@{'2' * 40}"]}
    run = submit({"quantize.model": "lab/tuned"} | {f"quantize.{key}": value for key, value in pins.items()})
    assert pins.items() <= rerun(run, nest({"quantize.calib_size": 8})).values["quantize"].items()
    assert not pins.keys() & rerun(run, nest({"quantize.model": "lab/other"})).values["quantize"].keys()
