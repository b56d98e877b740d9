import gc
import os
import signal

import pytest

from clusterq.sandbox.lifecycle import Sandbox
from support.cluster import slurm, wait_until

pytest_plugins = ["support.tiers", "support.schedule"]

# Workers and ranks already outnumber the cores.
os.environ["OMP_NUM_THREADS"] = "1"
# A run in the background ignores SIGINT, and under nohup SIGHUP. So would its commands and its sandboxes' jobs.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports torch and ModelOpt, whose million objects never die. Keep the collector off them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """No test sees the developer's profiles, runs or cluster. Download caches are shared."""
    home = tmp_path_factory.mktemp("home")
    for name in list(os.environ):
        if name.startswith(("SLURM_", "SBATCH_", "CLUSTERQ_")) or name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(home / "machine"))
    monkeypatch.setenv("SLURM_CONF", str(home / "no-cluster.conf"))
    return home


@pytest.fixture(scope="session")
def shared_sandbox(tmp_path_factory):
    yield from _running(tmp_path_factory)


@pytest.fixture
def sandbox(shared_sandbox, private_home, tmp_path, monkeypatch):
    """A real, idle Slurm, with `tmp_path` as the working folder."""
    _enter(shared_sandbox, tmp_path, monkeypatch)
    yield shared_sandbox
    if jobs := slurm("squeue", "--noheader", "--format=%F").split():
        slurm("scancel", *set(jobs))
        wait_until(lambda: not slurm("squeue", "--noheader"))


@pytest.fixture
def own_sandbox(private_home, tmp_path, tmp_path_factory, monkeypatch):
    """As `sandbox`, for a test that stops daemons or changes the cluster."""
    for running in _running(tmp_path_factory):
        _enter(running, tmp_path, monkeypatch)
        yield running


def _running(tmp_path_factory):
    running = Sandbox(tmp_path_factory.mktemp("slurm") / "sandbox")
    running.up(print)
    try:
        yield running
    finally:
        running.down()


def _enter(running, folder, monkeypatch):
    for name, value in running.environ().items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(folder)
