"""A site that hides everything, seen by a user who is not its operator."""

import json
import os
import shutil
import subprocess

import pytest

from support.cluster import CLUSTERQ, job_field, reconfigure, slurm

pytestmark = pytest.mark.skipif(
    os.getuid() != 0 or not shutil.which("setpriv"), reason="only root can be a second user"
)

# Slurm sees `nobody`. The capability only lets it read this checkout and reach the sandbox's sockets.
AS_NOBODY = (
    "setpriv --reuid=65534 --regid=65534 --clear-groups --securebits=+no_setuid_fixup "
    "--inh-caps=+dac_override --ambient-caps=+dac_override"
)


def as_nobody(*arguments, status=0):
    result = subprocess.run([*AS_NOBODY.split(), *CLUSTERQ, *arguments], capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stderr if status else result.stdout


@pytest.mark.parametrize("hidden", ["jobs,nodes", "jobs,nodes,partitions,reservations,usage,users"])
def test_gpus_are_unknown_and_jobs_can_be_submitted_all_the_same(own_sandbox, hidden):
    reconfigure(own_sandbox, f"PrivateData={hidden}\n")
    slurm("sbatch", "--hold", "--wrap=true")
    gpus = json.loads(as_nobody("gpus", "--json"))
    assert (gpus["total"], gpus["free"]) == (None, None)
    job_id = json.loads(as_nobody("submit", "--json", "-N2", "--directive=--hold", "--", "true"))["job_id"]
    assert [job["job_id"] for job in json.loads(as_nobody("jobs", "--json", "--all"))] == [job_id]
    assert json.loads(as_nobody("why", "--json", job_id))["kind"] == "held"
    as_nobody("doctor")
    as_nobody("init", "--dry-run")
    as_nobody("cancel", job_id)


def test_an_ordinary_user_edits_within_what_slurm_lets_them(own_sandbox):
    reconfigure(own_sandbox, "PrivateData=jobs\n")
    # The sandbox's nodes start programs for root alone, and an allocation needs none.
    slurm(*AS_NOBODY.split(), "salloc", "--no-shell", "-N2", "--exclusive", "-t10")
    running = slurm("squeue", "--noheader", "--format=%i")
    slurm("sbatch", "--wrap=true")
    waiting = slurm(*AS_NOBODY.split(), "sbatch", "--parsable", "-t10", "--wrap=true")
    assert json.loads(as_nobody("edit", "--json", waiting, "-t1h"))["changed"] == {"time": "01:00:00"}
    assert "Only an operator" in as_nobody("edit", running, "-t1h", status=1)
    assert [job_field(job_id, "TimeLimit") for job_id in (waiting, running)] == ["1:00:00", "10:00"]
    # Root's job is ahead, and cannot be seen.
    (place,) = json.loads(as_nobody("usage", "--json"))["waiting"]
    assert (place["job_id"], place["place"], place["place_among_own"]) == (waiting, None, 1)
