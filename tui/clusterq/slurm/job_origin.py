"""What Slurm remembers of how a batch job was submitted."""

import re
from contextlib import suppress
from typing import NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.slurm import commands
from clusterq.slurm.batch_script import read_batch_script
from clusterq.slurm.jobs import Job, list_history
from clusterq.slurm.requests import JobRecord, parse_records

# Each of these has a line to itself, and may hold spaces.
_OWN_LINE = re.compile(r"^ +(SubmitLine|Comment)=(.*?) *$", re.MULTILINE)
_ACCOUNTED_SCRIPT = re.compile(r"^-{20,}\n(#!.*?)(?=^Batch Script for \d|\Z)", re.MULTILINE | re.DOTALL)


class Origin(NamedTuple):
    # The controller's record, while it has one.
    record: JobRecord | None
    # The words of the command, joined by spaces without any quotes. Accounting has it, and so do new controllers.
    submit_line: str
    comment: str


def read_origin(job: Job, *, is_queued: bool) -> Origin:
    if not is_queued:
        return Origin(None, job.submit_line, "")
    text = commands.run("scontrol", "show", "job", job.raw_id).stdout
    texts = dict(reversed(_OWN_LINE.findall(text)))
    line = texts.get("SubmitLine", "")
    if not line:
        # Newest first, since an earlier job may have had the same id.
        accounted = [other for other in list_history(job_id=job.parent_id) if other.workdir == job.workdir]
        line = accounted[0].submit_line if accounted else ""
    record = next((record for record in parse_records(text) if record.raw_id == job.raw_id), None)
    return Origin(record, line, texts.get("Comment", ""))


def read_submitted_script(job: Job, *, is_queued: bool) -> str | None:
    """Return the script as it was submitted. Accounting has it only under AccountingStoreFlags=job_script."""
    if is_queued:
        with suppress(commands.SlurmRefused):
            return read_batch_script(job.raw_id)
    with suppress(ClusterqError):
        if script := _ACCOUNTED_SCRIPT.search(commands.sacct("--batch-script", f"--jobs={job.parent_id}")):
            return script[1].rstrip("\n") + "\n"
    return None
