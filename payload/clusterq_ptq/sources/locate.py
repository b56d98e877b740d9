"""From the job's options to folders on this machine."""

import glob
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from clusterq_ptq.spec.errors import JobError, JobRefused, one_line
from clusterq_ptq.spec.hub_faults import busy_hub, patiently
from clusterq_ptq.spec.options import QuantizeSettings
from clusterq_ptq.spec.source.checks import check_description, check_source
from clusterq_ptq.spec.source.contents import Contents
from clusterq_ptq.spec.source.files import (
    ADAPTER_CONFIG,
    CONFIG,
    LocalFolder,
    MissingFiles,
    ModelFiles,
)
from clusterq_ptq.spec.source.hub import HubRepository, fetch_command, no_such_revision
from clusterq_ptq.spec.source.parts import NotOnTheHub, SourceParts, find_parts, local_parts
from clusterq_ptq.spec.source.side_files import LOADED_FILES

_ANSWER_SECONDS = 60


class Located(NamedTuple):
    parts: SourceParts
    contents: Contents


def check_model(settings: QuantizeSettings) -> None:
    """Check at once what needs neither the hub nor the weights, before the ranks meet."""
    parts = local_parts(settings, Path.cwd())
    if all(isinstance(part, LocalFolder) for part in parts.places):
        check_description(parts)


def locate(settings: QuantizeSettings) -> Located:
    """Download what this machine lacks, and check the source. Every part of the result is a folder."""
    return patiently(lambda: _locate_or_blame_the_hub(settings))


def _locate_or_blame_the_hub(settings: QuantizeSettings) -> Located:
    hub = _Hub()
    try:
        return _locate(settings, hub)
    except MissingFiles:
        for name, failure in hub.failures.items():
            raise _not_supplied(name, failure) from failure
        raise


def _locate(settings: QuantizeSettings, hub: "_Hub") -> Located:
    parts = find_parts(settings, Path.cwd(), hub.open)
    # The weights may take hours to come, so what can refuse them comes first.
    if repositories := [part for part in parts.places if isinstance(part, HubRepository)]:
        try:
            check_description(parts)
            wanted = {repository: parts.files_of(repository) for repository in repositories}
        except JobRefused:
            raise
        except Exception as error:  # the hub's and its HTTP library's
            hub.failures[repositories[0].label] = error
            wanted = {repository: [CONFIG] for repository in repositories}
        folders = {repository: hub.download(repository, names) for repository, names in wanted.items()}
        parts = parts.with_places(folders)
    return Located(parts, check_source(parts))


def locate_again(settings: QuantizeSettings, parts: SourceParts) -> Located:
    """Locate the very commits that another node has found."""
    return locate(replace(settings, revision=parts.revised.commit, pin=parts.pins))


class _Hub:
    def __init__(self) -> None:
        # Why a repository was taken from the cache as it is there.
        self.failures: dict[str, Exception] = {}

    def open(self, name: str, revision: str | None, _with_weights: bool) -> ModelFiles:
        from huggingface_hub import HfApi

        # Without the hub this gives the cached snapshot, and fails if that is known to lack one of these.
        folder = download(name, [CONFIG, ADAPTER_CONFIG, *LOADED_FILES], revision, unwanted=["*/*", ".*"])
        try:
            info = HfApi().model_info(name, revision=folder.name, timeout=_ANSWER_SECONDS)
        except Exception as error:  # the hub's and its HTTP library's
            self.failures[name] = error
            return LocalFolder(folder, name)
        return HubRepository(name, info, None, _ANSWER_SECONDS)

    def download(self, repository: HubRepository, names: list[str]) -> LocalFolder:
        from huggingface_hub import HfApi

        name, patterns = repository.label, [glob.escape(file) for file in names]
        folder = download(name, patterns, repository.commit)
        # The cache learns which commit is the newest only from a download by the branch's name,
        # and a later job without the hub has to know.
        with suppress(Exception):
            if HfApi().model_info(name, timeout=_ANSWER_SECONDS).sha == repository.commit:
                download(name, patterns[:1], None)
        return LocalFolder(folder, name)


def download(name: str, wanted: list[str], revision: str | None, unwanted: list[str] | None = None) -> Path:
    """Return the cache's folder for a repository, with the files that match."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted)
        )
    except errors.RevisionNotFoundError as error:
        raise no_such_revision(name, str(revision)) from error
    except Exception as error:  # the hub's, its HTTP library's, and the file system's
        raise _not_supplied(name, error, revision) from error


def _not_supplied(name: str, error: Exception, revision: str | None = None) -> JobError:
    from huggingface_hub import errors

    if busy := busy_hub(error, name, fetch_command(name, revision)):
        return busy
    is_unknown = isinstance(error, errors.RepositoryNotFoundError)
    refusal = NotOnTheHub if is_unknown and not isinstance(error, errors.GatedRepoError) else JobRefused
    return refusal(
        f"{name} is not a folder, and the hub did not supply it: {one_line(error)}. Check the name; "
        f"log in if it is gated; on nodes without internet, first run `{fetch_command(name, revision)}`."
    )
