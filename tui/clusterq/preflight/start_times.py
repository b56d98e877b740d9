"""`sbatch --test-only`, cached: the controller answers these one at a time."""

import hashlib
import time
from contextlib import suppress

from clusterq.base.errors import ClusterqError
from clusterq.base.files import read_json, write_json
from clusterq.base.folders import cache_dir
from clusterq.plan.model import Plan
from clusterq.plan.script.directives import directive_lines
from clusterq.slurm import commands, sbatch
from clusterq.slurm.commands import SlurmRefused

FRESH_SECONDS = 60


def cached_start(plan: Plan) -> int | None:
    """Return when the job would start, or raise SlurmRefused. An answer is reused for a minute, across processes."""
    # Slurm may have forgotten the jobs that it comes after, or not have them yet.
    directives = directive_lines(plan.model_copy(update={"after": []}))
    path, now = cache_dir() / "start-times.json", time.time()
    key = hashlib.sha256(repr((commands.destination(), directives)).encode()).hexdigest()[:16]
    answers = {}
    with suppress(ClusterqError, KeyError, TypeError, AttributeError):
        stored = (read_json(path) or {})["answers"]
        fresh = {}
        for name, answer in stored.items():
            is_whole = isinstance(answer.get("refusal"), str) or isinstance(answer["start"], int | None)
            if is_whole and 0 <= now - answer["asked"] < FRESH_SECONDS:
                fresh[name] = answer
        # One damaged answer discards them all.
        answers = fresh
    if key not in answers:
        try:
            answers[key] = {"asked": now, "start": sbatch.estimate_start(directives)}
        except SlurmRefused as refusal:
            answers[key] = {"asked": now, "refusal": refusal.cause}
        with suppress(ClusterqError):
            write_json(path, {"answers": answers})
    if "refusal" in answers[key]:
        raise SlurmRefused(answers[key]["refusal"])
    start: int | None = answers[key]["start"]
    return start
