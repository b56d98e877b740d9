"""The Connect tab, on the files that a TensorBoard job wrote."""

import shutil

import pytest

from clusterq.app.application import ClusterqApp
from clusterq.base.errors import ClusterqError
from clusterq.runs.record import Run
from clusterq.runs.server import read_server
from clusterq.runs.tracking import TrackedJob
from clusterq.services.plan_of_run import values_of_run
from clusterq.services.planning import Planner
from clusterq.slurm.jobs import Job
from support.app import NARROW, using
from support.app_data import FixedSources
from support.cluster import REPOSITORY

KEY = "5e" * 20
TUNNEL = "ssh -N -L 6006:127.0.0.1:37571 -J me@login1 me@h100-1"


@pytest.fixture
def run(tmp_path):
    folder = shutil.copytree(REPOSITORY / "tests/formats/server-1", tmp_path / "run")
    (folder / "api-key").write_text(f"{KEY}\n")
    return Run.load(folder)


async def test_a_server_opens_on_its_tunnel_once_it_has_started(run):
    record = run.folder / "server.json"
    later = record.rename(run.folder / "later")
    job = Job("4613", "4613", "tensorboard", "me", "gpu", "RUNNING", nodes=1, nodelist="h100-1")
    async with using(ClusterqApp(FixedSources()), NARROW) as user:
        await user.sees("My jobs")
        await user.app.open_job(TrackedJob(job, run, "squeue"))
        await user.sees("once the server has started")
        later.rename(record)
        link = f"http://localhost:6006/?token={KEY}"
        await user.sees(TUNNEL, link)
        await user.press("y")
        assert user.app.clipboard == TUNNEL
        await user.press("enter")
        assert user.app.clipboard == link


def test_its_plan_opens_and_an_earlier_attempts_server_is_not_shown(run):
    assert Planner().draft(values_of_run(run)).plan.tensorboard.logdir == "/home/me/project"
    assert read_server(run, restarts=0).tunnel == TUNNEL
    assert read_server(run, restarts=1) is None


@pytest.mark.parametrize(
    "text", ["", '{"format": 1, "rest', "[]", '{"format": 1, "restarts": 0, "tunnel": 5}']
)
def test_a_damaged_record_is_named(run, text):
    (run.folder / "server.json").write_text(text)
    with pytest.raises(ClusterqError, match=r"server\.json is damaged"):
        read_server(run, restarts=0)
