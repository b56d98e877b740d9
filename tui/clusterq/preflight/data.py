"""A look at the start of a local calibration file. Only what is certain is reported; the payload reads the rest."""

import json
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from clusterq.base.errors import did_you_mean
from clusterq.base.findings import Finding
from clusterq.base.units import MIB, counted
from clusterq.plan.model import Quantize
from clusterq.plan.paths import is_local

# The payload's own choices; a test holds the two together.
USUAL_COLUMNS = ("text", "messages", "conversations", "conversation", "article", "content")
_MOST_BYTES = 4 * MIB


def check_data(job: Quantize) -> Iterator[Finding]:
    path = Path(job.dataset)
    if (
        not is_local(job.dataset)
        or path.suffix.lower() not in (".jsonl", ".ndjson")
        or not os.path.isfile(path)
    ):
        return
    try:
        with path.open("rb") as file:
            start = file.read(_MOST_BYTES)
        is_whole = len(start) < _MOST_BYTES
        lines = filter(bytes.strip, start.splitlines()[: None if is_whole else -1])
        records = [json.loads(line) for line in islice(lines, job.calib_size)]
    except (OSError, ValueError, RecursionError):
        return
    # One line may hold a whole list of rows.
    if len(records) < 2 or not all(isinstance(record, dict) for record in records):
        return
    columns = list(dict.fromkeys(name for record in records for name in record))
    wanted = [job.text_column.strip().casefold()] if job.text_column else USUAL_COLUMNS
    if not any(name.strip().casefold() in wanted for name in columns):
        message = f"The first rows of {path} have no column {' or '.join(wanted[:2])}."
        fix = f"{did_you_mean(wanted[0], columns)}Name one with --text-column: {', '.join(columns[:12])}."
        yield Finding("dataset", "warning", message, fix)
    elif is_whole and len(records) < job.calib_size:
        message = f"{path} has {counted(len(records), 'row')}, and the job draws {job.calib_size} samples."
        yield Finding("dataset", "error", message, f"Use --calib-size {len(records)}, or more data.")
