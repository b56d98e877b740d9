"""Local calibration data, read by the job's own reader. Of a large file, only the start is read."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from clusterq.base.findings import Finding
from clusterq.base.units import MIB
from clusterq.plan.model import Quantize
from clusterq.plan.paths import is_local
from clusterq.workloads.quantize.code_page import MOST_FILES
from clusterq_ptq.spec.data.choice import evaluation_fields, with_evaluation_flags
from clusterq_ptq.spec.data.draw import check_enough
from clusterq_ptq.spec.data.local import local_files, read_file
from clusterq_ptq.spec.data.named import check_name
from clusterq_ptq.spec.data.rows import RowCounts
from clusterq_ptq.spec.data.suffixes import is_parquet
from clusterq_ptq.spec.data.text import LimitReached, TextFile
from clusterq_ptq.spec.errors import JobRefused

_MOST_CHARACTERS = 8 * MIB


class _Survey(NamedTuple):
    different_rows: int
    counts: RowCounts
    is_whole: bool
    warnings: list[Finding]


def check_data(job: Quantize) -> list[Finding]:
    findings = _check_dataset(job)
    if job.eval_dataset:
        for found in _check_dataset(job.model_copy(update=evaluation_fields(job))):
            findings.append(replace(found, fix=with_evaluation_flags(found.fix)))
    return findings


def _check_dataset(job: Quantize) -> list[Finding]:
    picks_a_split = bool(job.dataset_config or job.dataset_split)
    try:
        if "/" not in job.dataset:
            check_name(job.dataset, picks_a_split, job.calib_size)
        # A path that cannot be read has a finding of its own.
        elif is_local(job.dataset) and os.access(job.dataset, os.R_OK):
            return _check_files(job, local_files(Path(job.dataset), picks_a_split))
    except JobRefused as error:
        return [Finding("dataset", "error", error.cause, error.fix)]
    return []


def _check_files(job: Quantize, paths: list[Path]) -> list[Finding]:
    if not paths:
        return []
    first = tuple(paths[:MOST_FILES])
    versions = tuple((status.st_ctime_ns, status.st_size) for status in map(Path.stat, first))
    survey = _survey(first, job.text_column, job.code_page, versions)
    if survey.is_whole and len(first) == len(paths):
        check_enough(job.dataset, survey.different_rows, survey.counts, job.calib_size)
    return list(survey.warnings)


# The app checks again after each change to the form.
@lru_cache(maxsize=4)
def _survey(paths: tuple[Path, ...], column: str | None, code_page: str | None, _versions: object) -> _Survey:
    counts, seen, is_whole = RowCounts(), set(), True
    findings: list[Finding] = []
    for path in paths:
        limit = _MOST_CHARACTERS // len(paths)
        try:
            for row in read_file(path, column, counts, limit, code_page):
                seen.add(hash(repr(row)))
        except LimitReached:
            is_whole = False
        findings += _check_encoding(TextFile(path, limit, code_page))
    if counts.blank:
        findings.append(
            Finding("dataset", "warning", counts.describe_blank(), "Check that they are meant to be empty.")
        )
    return _Survey(len(seen), counts, is_whole, findings)


def _check_encoding(file: TextFile) -> Iterator[Finding]:
    """A code page can only be guessed, so the user is shown a word as the job will read it."""
    if is_parquet(file.path) or file.encoding.lower().startswith("utf"):
        return
    text, _ = file.read()
    if first := re.search(r"[^\x00-\x7f]", text):
        example = text[max(0, first.start() - 15) : first.end() + 15].strip()
        message = f"{file.path} is not UTF-8. It is read as {file.encoding}, as in {example!r}."
        yield Finding(
            "dataset", "warning", message, "If that is wrong, give --code-page, or save it as UTF-8."
        )
