"""How runs are tied together, as it is stored. docs/run-directory.md states the format.

A job and its resubmits are attempts at one thing, and the first one's directory, the origin, stands for them all.
`chain.json` says what a run waits for. `relations.jsonl` leads the other way, so nothing has to search all runs.
"""

import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.base.files import read_json, write_atomically, write_json
from clusterq.base.stored import append_record, appended_records, has_fields
from clusterq.plan.links import Awaited, Links
from clusterq.runs.group import attempts_of as attempts_of_group
from clusterq.runs.group import find_group, group_folder
from clusterq.runs.record import Run
from clusterq.slurm.dependencies import Dependency
from clusterq.slurm.jobs import parent_id_of
from clusterq_ptq.spec import run_files

# What the other directory is to this one. A chain's first stage lists every `stage`, and each names it as `chain`.
Kind = Literal["attempt", "origin", "follower", "stage", "chain"]

_STORED: dict[str, Any] = {
    "after": list[dict[str, str]],
    "inputs": dict[str, str],
    "awaited": list[str],
    "export_of": str,
    "forced": list[str],
    "is_parked": bool,
}
_RELATION = {"kind": str, "run_dir": str, "name": str}


class Relation(NamedTuple):
    folder: Path
    # Of a stage, or of the stage that names its chain.
    name: str


def save_links(folder: Path, links: Links) -> None:
    stored = {key: value for key, value in asdict(links).items() if key in _STORED}
    stored["after"] = [awaited._asdict() for awaited in links.after]
    write_json(folder / run_files.CHAIN, stored)
    marker = folder / run_files.UNCHECKED_INPUTS
    if links.awaited or links.is_parked:
        write_atomically(marker, why_checks_are_needed(links))
    else:
        marker.unlink(missing_ok=True)


def why_checks_are_needed(links: Links) -> str:
    """Return a sentence if the job would give a wrong result without the checks at its start."""
    if links.is_parked:
        return "It was released before the job that it comes after had succeeded."
    if links.awaited and links.export_of:
        return "It needs what the quantization's report says of the export and its source."
    return ""


def is_parked(run: Run | None) -> bool:
    """Tell whether clusterq holds it until an earlier job is run again."""
    return bool(run and read_links(run.folder).is_parked)


def join_chain(folder: Path, links: Links) -> None:
    """Record what a new run waits for, in its own directory and in theirs."""
    if links.after:
        save_links(folder, links)
    for origin in {awaited.origin for awaited in links.after if awaited.origin}:
        relate(Path(origin), "follower", folder)


def read_links(folder: Path) -> Links:
    """Return what a run waits for. A damaged record reads as none."""
    with suppress(ClusterqError, KeyError):
        stored = read_json(folder / run_files.CHAIN) or {}
        if has_fields(stored, _STORED):
            values = {key: stored[key] for key in _STORED}
            values["after"] = [
                Awaited(item["name"], item["origin"], item["tasks"]) for item in stored["after"]
            ]
            return Links(**values)
    return Links()


def relate(folder: Path, kind: Kind, other: Path, name: str = "") -> None:
    append_record(folder / run_files.RELATIONS, {"kind": kind, "run_dir": str(other), "name": name})


def related(folder: Path, kind: Kind) -> list[Relation]:
    """Return the relations of one kind, less those that are damaged or whose directory is gone."""
    found = []
    for stored in appended_records(folder / run_files.RELATIONS, _RELATION):
        if stored["kind"] == kind and os.path.isdir(stored["run_dir"]):
            found.append(Relation(Path(stored["run_dir"]), stored["name"]))
    return list(dict.fromkeys(found))


def is_sweep(origin: Path) -> bool:
    return os.path.lexists(origin / run_files.GROUP)


def origin_of(run: Run) -> Path:
    if folder := group_folder(run.group):
        return folder
    origins = related(run.folder, "origin")
    return origins[0].folder if origins else run.folder


def attempts_at(origin: Path) -> list[Run]:
    """Return the runs that an origin stands for, from old to new."""
    runs = []
    with suppress(ClusterqError):
        if is_sweep(origin) and (group := find_group(str(origin))):
            return sorted(attempts_of_group(group.id), key=lambda run: run.created)
    for folder in [origin, *(attempt.folder for attempt in related(origin, "attempt"))]:
        with suppress(ClusterqError):
            runs.append(Run.load(folder))
    return runs


def followers_of(origin: Path) -> list[Run]:
    """Return the runs that were submitted to come after it, whatever has become of them."""
    runs = []
    for follower in related(origin, "follower"):
        is_still_so = any(Path(awaited.origin) == origin for awaited in read_links(follower.folder).after)
        with suppress(ClusterqError):
            if is_still_so:
                runs.append(Run.load(follower.folder))
    return runs


def stage_name(origin: Path) -> str:
    chains = related(origin, "chain")
    return chains[0].name if chains else ""


def is_in_chain(run: Run) -> bool:
    """Tell whether it waits for a job, has one that waits for it, or is a stage."""
    origin = origin_of(run)
    return bool(read_links(run.folder).after or related(origin, "follower") or related(origin, "chain"))


def awaited_ids(run: Run) -> set[str]:
    """Return the ids that clusterq may have put into the run's dependency, for its `after`."""
    ids = set()
    for awaited in read_links(run.folder).after:
        ids.add(awaited.name)
        if awaited.origin:
            ids.update(attempt.job_id or "" for attempt in attempts_at(Path(awaited.origin)))
    return {parent_id_of(job_id) for job_id in ids}


def own_terms(run: Run, dependency: Dependency) -> Dependency:
    """Return a job's dependency without the terms that come from its `after`."""
    ours = awaited_ids(run)
    kept = [term for term in dependency.terms if term.kind != "afterok" or term.job_id not in ours]
    return dependency._replace(terms=kept)
