"""Filling the hub cache from the login node, for jobs whose nodes are offline."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.units import format_bytes
from clusterq.plan.model import Quantize, Runtime
from clusterq.plan.paths import is_local
from clusterq.plan.profile import Profile
from clusterq.plan.storage import Values
from clusterq.workloads.draft import make_draft
from clusterq.workloads.quantize import hub
from clusterq_ptq.spec.data.choice import has_chat_tokenizer, resolve_dataset
from clusterq_ptq.spec.data.hub import CARD, Card, matching, pinned_revision, repository_of
from clusterq_ptq.spec.data.named import AUTO, NEED_NO_DOWNLOAD
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.source.checks import check_has_model
from clusterq_ptq.spec.source.files import LocalFolder, ModelFiles
from clusterq_ptq.spec.source.parts import SourceParts, find_parts

# Calibration reads a few hundred rows, and some data sets have terabytes.
_MOST_DATA_BYTES = 20 * 1024**3


def job_to_fetch_for(
    profile: Profile, settings: dict[str, Any], cache: Path | None
) -> tuple[Quantize, Runtime]:
    """Return what a job with these keys of a plan's quantize table would read, and from which cache."""
    given = {key: value for key, value in settings.items() if value}
    values: Values = {"quantize": {"model": "unused"} | given}
    if cache:
        values["runtime"] = {"cache": str(cache)}
    plan = make_draft(values, profile, None).plan
    assert plan.quantize
    return plan.quantize, plan.runtime


def fetch_model(job: Quantize, runtime: Runtime) -> SourceParts:
    """Download each part that is on the hub. It need not be a model to quantize: a command job may want it."""
    revisions: dict[ModelFiles, str | None] = {}

    def open_repository(name: str, revision: str | None, _with_weights: bool) -> ModelFiles:
        repository = hub.open_repository(name, revision, None)
        revisions[repository] = revision
        return repository

    try:
        parts = find_parts(job, Path.cwd(), open_repository)
        if parts.weights.commit:
            check_has_model(parts)
        folders = {}
        for repository, revision in revisions.items():
            # Given a branch or a tag, the cache notes its commit, by which an offline job finds it.
            folder = _download(repository.label, "model", parts.files_of(repository), runtime, revision)
            folders[repository] = LocalFolder(folder, repository.label)
    except JobRefused as error:
        raise BadInput(error.cause, error.fix) from error
    return parts.with_places(folders)


def fetch_dataset(job: Quantize, runtime: Runtime, tokenizer: ModelFiles | None) -> Path | None:
    """Download the data that a job would read for a model with this tokenizer."""
    dataset = job.dataset
    if dataset in NEED_NO_DOWNLOAD:
        return None
    if dataset == AUTO:
        if not tokenizer:
            raise BadInput("The data set auto depends on the model.", "Name the model too.")
        dataset = resolve_dataset(dataset, _is_chat_model(tokenizer))
    if is_local(dataset):
        return _already_here(dataset)
    repo, revision = repository_of(dataset), pinned_revision(dataset, job.pin)
    try:
        info = hub.dataset_info(repo, revision, None, with_sizes=True)
        card = Card.of(dataset, info.card_data)
        # Without a config, the job may come with any.
        configs = [job.dataset_config] if job.dataset_config or not card.configs else card.configs
        patterns = {pattern for config in configs for pattern in card.patterns(config)}
    except JobRefused as error:
        raise BadInput(error.cause, error.fix) from error
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    names = matching(sizes, list(patterns))
    size = sum(sizes[name] for name in names)
    if size > _MOST_DATA_BYTES:
        raise BadInput(
            f"{dataset} has {format_bytes(size)} of data, far more than calibration needs.",
            "Narrow it with --dataset-config, or save a sample as a file and give that to the job.",
        )
    return _download(repo, "dataset", [*names, CARD], runtime, revision)


def _is_chat_model(tokenizer: ModelFiles) -> bool:
    try:
        return has_chat_tokenizer(tokenizer)
    except JobRefused as error:
        raise BadInput(error.cause, error.fix) from error


def _already_here(path: str) -> Path:
    if not Path(path).exists():
        raise BadInput(f"{path} does not exist, and is no hub id.", "Check the name.")
    return Path(path)


def _download(repo: str, kind: str, names: list[str], runtime: Runtime, revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [re.sub(r"([*?[])", r"[\1]", name) for name in names]
    with _explained(repo):
        return Path(
            snapshot_download(
                repo,
                repo_type=kind,
                revision=revision,
                cache_dir=hub.hub_cache(runtime),
                allow_patterns=patterns,
            )
        )


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            fix = "Free some space, or choose another folder with --cache."
            raise ClusterqError(
                f"Cannot write {error.filename or 'the cache'}: {error.strerror}.", fix
            ) from error
        raise hub.translate(error, repo) from error
