"""Whatever becomes of one stored file, no command crashes, and every other run stays as it was.

The files are found in jobs-1/, and each one's readers by what they open.
"""

import json
import re
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from clusterq.app.compare.screen import CompareScreen
from clusterq.app.job.tabs import TABS
from clusterq.base.errors import ClusterqError
from clusterq.runs.lookup import find_parts
from clusterq.runs.store import default_runs_dir
from clusterq.slurm import commands
from support.app import using
from support.cluster import log_of, wait_for_state
from support.damage import DAMAGES, answer, damaged
from support.queue import call, call_json, held

LIST = ("jobs", "--days=36500", "--json")
READERS = ("why", "top", "metrics", "chain", "stacks", "code", "report", "compare", "jobs")
USUAL = ("zeroed", "texts as numbers")


@pytest.fixture
def asked_once(monkeypatch):
    """Nothing changes in the queue, so each of Slurm's answers serves again."""
    monkeypatch.setattr(commands, "run", _once(commands.run))


def _once(run):
    known = {}

    def run_once(*argv, **options):
        key = (*argv, options.get("stdin"))
        if key not in known:
            known[key] = run(*argv, **options)
        return known[key]

    return run_once


def readers_of(folder):
    plain = [("logs", folder), ("resubmit", folder, "--dry-run", "--force")]
    return [LIST, *plain, *((name, folder, *form) for name in READERS for form in ((), ("--json",)))]


def others_listed(folder):
    return [job for job in json.loads(answer(*LIST).stdout) if job["run_dir"] != str(folder)]


def one_file_of_each_kind():
    kinds = {}
    for folder in sorted(default_runs_dir().iterdir()):
        for path in filter(lambda path: path.is_file(), sorted(folder.rglob("*"))):
            kind = re.sub(r"\d+", "", str(path.relative_to(folder)))
            kinds.setdefault((kind, (folder / "group.json").exists()), (folder, path))
    return kinds.values()


@pytest.mark.parametrize(
    "damage", [name if name in USUAL else pytest.param(name, marks=pytest.mark.slow) for name in DAMAGES]
)
def test_any_file(stored_run, asked_once, damage):
    opened_by = cache(lambda reader: answer(*reader).opened)
    for folder, path in one_file_of_each_kind():
        readers = [reader for reader in readers_of(folder) if str(path.resolve()) in opened_by(reader)]
        others = others_listed(folder)
        with damaged(path, damage) as has_changed:
            for reader in readers if has_changed else ():
                answer(*reader)
            assert others_listed(folder) == others, path


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["texts as numbers", "numbers as texts", "zeroed", "a directory"])
async def test_the_app_with_all_of_a_runs_files_damaged(stored_run, asked_once, monkeypatch, damage):
    # The app shows a crash on another thread as an error.
    errors, set_exception = [], Future.set_exception
    monkeypatch.setattr(Future, "set_exception", lambda *pair: (errors.append(pair[1]), set_exception(*pair)))
    folders = [stored_run(name) for name in ("hung", "ptq", "steps-second")]
    with ExitStack() as damages:
        for path in [path for folder in folders for path in folder.rglob("*")]:
            if path.is_file() and path.name != "run.json":
                damages.enter_context(damaged(path, damage))
        jobs = [find_parts(str(folder))[0] for folder in folders]
        async with using() as user:
            for tracked in jobs:
                await user.app.open_job(tracked)
                for tab in TABS.values():
                    if tab.applies_to(tracked):
                        await user.app.screen.show_tab(tab.name)
                        await user.pilot.pause(0.3)
                        await user.stops_seeing("Reading…")
            await user.app.push_screen(CompareScreen(jobs))
            await user.sees(jobs[-1].job.id)
    assert [error for error in errors if not isinstance(error, ClusterqError)] == []


def states(reference):
    return [job["state"] for job in call_json("jobs", reference)]


@pytest.mark.parametrize("damage", ["empty", "numbers as texts"])
def test_one_whole_witness_tells_how_a_job_ended(stored_run, damage):
    for name in ("exit.json", "outcome.json"):
        with damaged(stored_run("hung") / name, damage):
            assert states(stored_run("hung")) == ["FAILED"]
    array = stored_run("array")
    (array / "parts.json").unlink()
    with damaged(array / "exit-0.json", damage):
        lost, whole = call_json("jobs", array)
    assert (lost["state"], whole["state"]) == ("UNKNOWN", "FAILED")
    assert "exit-0.json is damaged" in lost["reason"]


def test_a_damaged_outcome_is_written_anew_while_slurm_knows_it(sandbox):
    job = held()
    call("cancel", job["job_id"])
    outcome = Path(job["run_dir"], "outcome.json")
    outcome.write_bytes(bytes(100))
    call("jobs")
    assert json.loads(outcome.read_text())["state"] == "CANCELLED"


def test_a_sweep_does_not_pass_for_a_success_without_its_failed_run(stored_run):
    sweep = stored_run("swept")
    for path in default_runs_dir().glob("*-swept-*/run.json"):
        if '"bad"' in path.read_text():
            path.write_text("")
    for command in ("jobs", "why", "resubmit", "compare"):
        assert "1 of the 2 runs" in "".join(call(command, sweep))
    refusal = call("submit", "--after", sweep, "--launcher=srun", "--", "true", status=2).stderr
    assert "gone or damaged" in " ".join(refusal.split())


@pytest.mark.parametrize("kept", [0, 700])
def test_a_job_whose_stored_script_is_cut_short_fails(sandbox, kept):
    first = held()
    follower = held("--after", first["job_id"])
    sweep = held("--sweep=x=1,2", shell="echo {x}")["jobs"]
    for job in (follower, sweep[0]):
        script = Path(job["run_dir"], "job.sbatch")
        script.write_bytes(script.read_bytes()[:kept].rstrip(b"\n"))
    call("release", *(job["job_id"] for job in (first, follower, *sweep)))
    for job in (follower, sweep[0]):
        assert wait_for_state(job["job_id"], "FAILED", "COMPLETED") == "FAILED"
        assert "does not end in a newline; resubmit" in log_of(job)
    wait_for_state(sweep[1]["job_id"], "COMPLETED")
