"""A later job never starts on what an earlier one has left half done, and never waits without a word."""

import json
import sys
import tomllib
from pathlib import Path

import pytest

from chains.test_after import QUICK, doomed, end, gated
from clusterq.base.errors import BadInput, ClusterqError
from clusterq.runs.record import Run
from clusterq.runs.tracking import TrackedJob, from_files
from clusterq.services.chains.at_start import check_inputs
from clusterq.services.chains.waiting import explain_refused_inputs
from clusterq.services.export_of_job import values_from_report
from support.cluster import (
    clusterq,
    clusterq_json,
    job_field,
    log_of,
    slurm,
    start_again,
    submit_shell,
    wait_for_state,
    wait_until,
)
from support.plans import headers_only_model

pytestmark = pytest.mark.slow

HELD = "--directive=--hold"
# It has written something long before it is done.
WRITES = f"mkdir -p out; echo half > out/weights; touch writing; {gated('train')}"


def train(*flags):
    return submit_shell(WRITES, "-Jtrain", "--output-path=out", *QUICK, *flags)


def use(*flags):
    return submit_shell("cp out/weights used", "-Juse", *QUICK, *flags)


def test_a_job_on_hold_for_a_failed_one_is_not_released_onto_its_output(sandbox):
    end("train", 1)
    first = train()
    wait_for_state(first["job_id"], "FAILED")
    parked, other = use("--after=train", "--force"), use("--after=train", "--force")

    assert "clusterq resubmit" in clusterq("release", parked["job_id"], status=2).stderr
    slurm("scontrol", "release", parked["job_id"])
    assert wait_for_state(parked["job_id"], "FAILED", "COMPLETED") == "FAILED"
    assert "was released before" in clusterq_json("why", parked["job_id"])["summary"]
    assert not Path("used").exists()

    # Slurm does not tell the other that its job runs again.
    slurm("scontrol", "requeue", first["job_id"])
    why = clusterq_json("why", other["job_id"])
    assert not why["will_start"]
    assert f"clusterq release --chain {other['job_id']}" in why["fix"]
    clusterq("release", "--chain", other["job_id"])
    end("train", 0)
    start_again(first)
    wait_for_state(other["job_id"], "COMPLETED")


@pytest.mark.parametrize("says_where", [["--output-path=out"], []])
def test_a_resubmit_that_writes_over_a_success_is_waited_for(sandbox, says_where):
    end("train", 0)
    first = submit_shell(f": --output_dir out ; {WRITES}", *says_where, *QUICK)["job_id"]
    wait_for_state(first, "COMPLETED")
    queued = use(f"--after={first}", HELD)["job_id"]
    second = clusterq_json("resubmit", first)["job_id"]
    for later in (queued, use(f"--after={first}")["job_id"]):
        assert job_field(later, "Dependency") == f"afterok:{second}(unfulfilled)"


def test_the_fix_for_an_output_that_was_not_written_works(sandbox):
    first = submit_shell("true", "--output-path=out", HELD, *QUICK)["job_id"]
    later = use(f"--after={first}")["job_id"]
    slurm("scontrol", "release", first)
    wait_for_state(later, "FAILED")
    second = clusterq_json("resubmit", first, "--output-path=other")["job_id"]
    again = clusterq_json("resubmit", later)["job_id"]
    assert job_field(again, "Dependency") == f"afterok:{second}(unfulfilled)"


def test_an_output_from_two_jobs_back_is_not_read_while_it_is_written_anew(sandbox):
    first = train()["job_id"]
    middle = submit_shell(f"touch reading; {gated('middle')}", "--after=train", *QUICK)["job_id"]
    last = use(f"--after={middle}")["job_id"]
    end("train", 0)
    wait_until(Path("reading").exists)
    Path("writing").unlink()
    assert f"job {middle} (job), which is running" in clusterq("resubmit", first).stderr
    wait_until(Path("writing").exists)
    end("middle", 0)
    wait_for_state(middle, "COMPLETED")
    assert "(train), which is running" in clusterq_json("why", last)["summary"]
    end("train", 0)
    wait_for_state(last, "COMPLETED")


def test_an_edit_of_after_also_changes_whose_output_is_checked(sandbox):
    Path("out").mkdir()
    Path("out/weights").write_text("old")
    train(HELD)
    freed = use("--after=train")
    clusterq("edit", freed["job_id"], "--after=")
    assert wait_for_state(freed["job_id"], "FAILED", "COMPLETED") == "COMPLETED", log_of(freed)

    unrelated = submit_shell("true", "--output-path=elsewhere", HELD, *QUICK)["job_id"]
    idle = submit_shell("true", "--output-path=out", HELD, *QUICK)["job_id"]
    moved = use(f"--after={unrelated}")["job_id"]
    clusterq("edit", moved, f"--after={idle}")
    slurm("scontrol", "release", idle)
    assert wait_for_state(moved, "FAILED", "COMPLETED") == "FAILED"
    assert f"older than job {idle}" in clusterq_json("why", moved)["summary"]


def test_a_sweep_that_is_cancelled_or_requeued_sees_to_the_jobs_after_it(sandbox):
    submit_shell("touch ran-{n}; sleep 600", "-Jsearch", "--sweep=n=1,2", *QUICK)
    later = submit_shell("true", "--after=search", *QUICK)["job_id"]
    wait_until(lambda: len(list(Path().glob("ran-*"))) == 2)
    assert "Still waiting for sweep" in clusterq("cancel", "search").stderr
    doomed(later)
    wait_until(lambda: slurm("squeue", "--noheader", "--format=%i") == later)
    clusterq("requeue", "search")
    assert "(failed)" not in job_field(later, "Dependency")


def test_where_the_node_cannot_run_clusterq_an_evaluation_does_not_lose_its_source(sandbox, tmp_path):
    headers_only_model(Path("base").absolute())
    quantize = clusterq_json("submit", "--model=base", "--dataset=builtin", HELD, *QUICK)
    train(HELD)
    evaluate = clusterq_json(
        "submit", "--template=evaluate", "--from", quantize["job_id"], "--set=backend=hf"
    )

    def run_elsewhere(job):
        script = tmp_path / "queued.sh"
        script.write_text(
            Path(job["run_dir"], "job.sbatch").read_text().replace(sys.executable, "/no/python")
        )
        job_id = slurm("sbatch", "--parsable", "--dependency=", "--output=log", script, job["run_dir"])
        return wait_for_state(job_id, "FAILED", "COMPLETED"), Path("log").read_text()

    state, log = run_elsewhere(evaluate)
    assert state == "FAILED"
    run = Run.load(Path(evaluate["run_dir"]))
    ended = TrackedJob(from_files(run)[0].job._replace(state="FAILED", exit_status=2), run, "run")
    assert f"clusterq resubmit {evaluate['job_id']}" in explain_refused_inputs(ended).fix
    assert "needs what the quantization's report says" in log
    assert "lm_eval" not in log

    Path("out").mkdir()
    Path("out/weights").touch()
    state, log = run_elsewhere(use("--after=train"))
    assert state == "COMPLETED"
    assert "could not be checked" in log


def test_an_evaluation_gets_the_commits_of_its_source_at_its_start(sandbox):
    headers_only_model(Path("base").absolute())
    quantize = clusterq_json("submit", "--model=base", "--dataset=builtin", HELD, *QUICK)
    evaluate = clusterq_json("submit", "--template=evaluate", "--from=last", "--set=backend=hf")
    maker, run = Path(quantize["run_dir"]), Run.load(Path(evaluate["run_dir"]))
    Path(quantize["export_dir"], "config.json").write_text("{}")
    source = {
        "base_model": "lab/base",
        "revision": "a" * 40,
        "adapter": "lab/lora",
        "adapter_revision": "b" * 40,
    }
    report = {"format": 1, "status": "done", "export_dir": quantize["export_dir"], "source": source}
    (maker / "report.json").write_text(json.dumps(report))
    links = (run.folder / "chain.json").read_text()

    # Without its record or the quantization's, it would go on with no source.
    (run.folder / "chain.json").write_text(links[:20])
    with pytest.raises(ClusterqError, match="is damaged"):
        check_inputs(run)
    (run.folder / "chain.json").write_text(links)
    moved = maker.rename(maker.with_name("gone"))
    assert "is gone" in check_inputs(run)[0].message
    moved.rename(maker)

    assert not check_inputs(run)
    stored = tomllib.loads(run.plan_path.read_text())["evaluate"]
    assert [stored[key] for key in ("source", "revision", "adapter", "adapter_revision")] == [
        *source.values()
    ]

    (maker / "plan.toml").write_text("")
    with pytest.raises(BadInput, match=r"plan\.toml"):
        values_from_report(Run.load(maker), {"evaluate": {}})
