"""Checks a job's data sets on the hub or in its cache, and settles their commits."""

from dataclasses import replace
from pathlib import Path

from clusterq.base.errors import BadInput
from clusterq.base.findings import Finding
from clusterq.plan.model import Quantize, Runtime
from clusterq.plan.paths import is_local
from clusterq.workloads.quantize import hub
from clusterq.workloads.quantize.model_facts import ModelFacts
from clusterq_ptq.spec.data.choice import (
    evaluation_fields,
    resolve_dataset,
    with_evaluation_flags,
)
from clusterq_ptq.spec.data.hub import (
    DEFAULT_SPLIT,
    PIN_PREFIX,
    Card,
    check_split,
    fetch_command,
    fetched_folder,
    pinned_revision,
    repository_of,
)
from clusterq_ptq.spec.data.named import BUILTIN, named_datasets
from clusterq_ptq.spec.errors import JobRefused


class HubData:
    def __init__(self, job: Quantize, runtime: Runtime, token: str | None) -> None:
        self._job, self._runtime, self._token = job, runtime, token
        self._commits: dict[str, str] = {}
        self._notes: list[Finding] = []

    @property
    def pins(self) -> list[str]:
        """Return the commits that `check` has settled, as values of `--pin`."""
        return [f"{PIN_PREFIX}{repo}@{commit}" for repo, commit in self._commits.items()]

    def check(self, facts: ModelFacts | None) -> list[Finding]:
        job = self._job
        findings = self._check(job, facts, job.dataset_split or DEFAULT_SPLIT)
        if job.eval_dataset:
            evaluation = job.model_copy(update=evaluation_fields(job))
            for found in self._check(evaluation, facts, job.eval_dataset_split):
                findings.append(replace(found, fix=with_evaluation_flags(found.fix)))
        return list(dict.fromkeys([*findings, *self._notes]))

    def _check(self, job: Quantize, facts: ModelFacts | None, split: str | None) -> list[Finding]:
        dataset = resolve_dataset(job.dataset, facts.is_chat_model) if facts else job.dataset
        if revision := pinned_revision(dataset, job.pin):
            self._commits.setdefault(repository_of(dataset), revision)
        try:
            if dataset in named_datasets():
                # Its files have been the same for years, so it needs no pin.
                if not self._fetched(dataset, None, revision):
                    hub.dataset_info(repository_of(dataset), revision, self._token)
            elif "/" in dataset and not is_local(dataset):
                self._commits[dataset], card = self._open(dataset, job.dataset_config, revision)
                splits = card.files_by_split(job.dataset_config)
                if split and splits:
                    check_split(dataset, split, splits)
        except (BadInput, JobRefused) as error:
            return [Finding("dataset", "error", error.cause, error.fix)]
        except hub.HubUnreachable as error:
            fix = f"If the nodes cannot download it either, give a file, or --dataset {BUILTIN}."
            return [Finding("hub", "warning", f"{error.cause} The data set was not checked.", fix)]
        return []

    def _open(self, dataset: str, config: str | None, revision: str | None) -> tuple[str, Card]:
        """Return the commit and its card. A branch means the hub's newest commit, or else the cache's."""
        folder = self._fetched(dataset, config, revision)
        if folder and (self._runtime.offline or hub.is_commit(revision)):
            return folder.name, Card.in_folder(dataset, folder)
        try:
            info = hub.dataset_info(dataset, revision, self._token)
        except (hub.HubUnreachable, hub.HubRefused, JobRefused):
            if folder:
                return folder.name, Card.in_folder(dataset, folder)
            raise
        if folder and folder.name != info.sha:
            message = f"{dataset} has a newer commit than the cache, and the job will read that."
            fetch = fetch_command(dataset, config, revision)
            fix = f"If its nodes have no internet, first run `{fetch}`, or add --offline."
            self._notes.append(Finding("download", "note", message, fix))
        return info.sha, Card.of(dataset, info.card_data)

    def _fetched(self, dataset: str, config: str | None, revision: str | None) -> Path | None:
        folder = fetched_folder(dataset, config, revision, hub.hub_cache(self._runtime))
        if self._runtime.offline and not folder:
            raise BadInput(
                f"The job is offline, and the data set {dataset} is not in the cache, or only a part of it.",
                f"Download it first, on the login node, with `{fetch_command(dataset, config, revision)}`.",
            )
        return folder
