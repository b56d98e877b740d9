"""The command, called in this process: the tests of the queue make many calls, and each new process costs a second."""

import json
from pathlib import Path
from typing import NamedTuple

from typer.testing import CliRunner

from clusterq.base.errors import ClusterqError
from clusterq.cli.main import cli
from clusterq.slurm.requests import read_records
from support.cluster import slurm

HELD = "--directive=--hold"


class Result(NamedTuple):
    stdout: str
    stderr: str


def call(*arguments, status=0):
    result = CliRunner().invoke(cli, list(map(str, arguments)))
    stderr, actual = result.stderr, result.exit_code
    if isinstance(result.exception, ClusterqError):
        stderr, actual = stderr + str(result.exception), result.exception.exit_status
    elif result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    assert actual == status, f"status {actual}\n{result.stdout}\n{stderr}"
    return Result(result.stdout, stderr)


def call_json(command, *arguments, **options):
    return json.loads(call(command, "--json", *arguments, **options).stdout)


def held(*flags, shell="true"):
    """Submit a job that waits until it is released."""
    return call_json("submit", "--launcher=srun", "--no-agent", HELD, *flags, "--", "bash", "-c", shell)


def request_of(job_id):
    (record,) = read_records(job_id)
    return record.request


def resubmitted(job_id, *flags):
    """Return the resources that a resubmit would ask for."""
    return call_json("resubmit", job_id, "--dry-run", *flags)["plan"]["resources"]


def sbatch_held(script, *options):
    Path("own.sbatch").write_text(f"#!/bin/bash\n{script}\n")
    return slurm("sbatch", "--parsable", "--hold", *options, "own.sbatch")
