"""Reads the source and the export for validation. What is read to be run is verified on the way."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Generic, TypeVar

import torch

from clusterq_ptq.job import QuantizationJob
from clusterq_ptq.sources.reading import PartReader, source_reader
from clusterq_ptq.spec.errors import JobError
from clusterq_ptq.storage.checkpoint import Checkpoint, Tensors, UnreadableCheckpoint
from clusterq_ptq.validation.export import Export
from clusterq_ptq.validation.exported_model import ExportedModel
from clusterq_ptq.validation.findings import Findings
from clusterq_ptq.validation.reader import ExportReader
from clusterq_ptq.validation.verify import Verifier, layer_of

_Files = TypeVar("_Files", bound=Checkpoint)


class ExportIsDamaged(Exception):
    """Verification has found a problem, so the export cannot be run. Every rank raises this."""


class ReadBack:
    """Building one is a collective, which raises UnreadableCheckpoint if the export's files are damaged."""

    def __init__(self, job: QuantizationJob, reader: ExportReader) -> None:
        self._job = job
        self.export = _open_on_all_ranks(job, reader)
        self._source, self._files = _HeldTensors(job.source), _HeldTensors(self.export.files)
        self.export.files = self._files.checkpoint
        self.skeleton = replace(job, source=self._source.checkpoint).new_skeleton()
        self.exported = ExportedModel(self.skeleton, self.export)
        self._verifier = Verifier(self.skeleton, self.export, job.recipe) if job.options.verify else None
        self._verified: set[str] = set()  # the layers that this rank has checked

    def source_reader(self) -> PartReader:
        plain = source_reader(self.skeleton)

        def build(part: int, loaded: Tensors) -> Tensors:
            # The same rank reads this part of the export next, and holds it against these.
            if self._verifier:
                self._source.held = dict(loaded)
            return plain.build(part, loaded)

        return PartReader(plain.load, build)

    def export_reader(self) -> PartReader:
        """Return a reader that verifies a part before it decodes it. Call `stop_if_damaged` after each part."""

        def load(part: int) -> Tensors:
            mapped = self._files.checkpoint.read(self.exported.keys(part))
            return {key: tensor.clone() for key, tensor in mapped.items()}

        def build(part: int, loaded: Tensors) -> Tensors:
            self._files.held = loaded
            for layer in sorted(self._layers_of(part)):
                self._verify_layer(layer)
            weights = self._placeholders(part) if self._has_problems else self.exported.read(part)
            self._source.held, self._files.held = {}, {}
            return weights

        return PartReader(load, build)

    def stop_if_damaged(self) -> None:
        """Raise ExportIsDamaged if any rank has found a problem. This is a collective."""
        if any(self._job.ranks.gather(self._has_problems)):
            raise ExportIsDamaged

    def verify_files(self, *, will_run: bool) -> None:
        """Verify all but what will be verified as it is run. This is a collective."""
        if not self._verifier:
            return
        layers = set(self._verifier.layers)
        if will_run:
            for part in range(self.skeleton.outside + 1):
                layers -= self._layers_of(part)
        self._verify_layers(layers, with_files=True)

    def findings(self) -> Findings | None:
        """Verify whatever is left, and return what all ranks have found. This is a collective."""
        if not self._verifier:
            return None
        ranks = self._job.ranks
        if left := set(self._verifier.layers).difference(*ranks.gather(self._verified)):
            self._verify_layers(left, with_files=False)
        findings = Findings()
        for of_rank in ranks.gather(self._verifier.findings):
            findings.add(of_rank)
        return findings

    def _verify_layers(self, layers: set[str], *, with_files: bool) -> None:
        assert self._verifier
        ranks, events = self._job.ranks, self._job.events
        mine = ranks.share(sorted(layers))
        with events.phase("verify", max(len(mine), 1)):
            if with_files and ranks.rank == 0:
                self._verifier.check_files()
            for layer in mine:
                self._verify_layer(layer)
                events.advance()

    def _verify_layer(self, layer: str) -> None:
        if self._verifier and layer not in self._verified:
            self._verifier.check_layer(layer)
            self._verified.add(layer)

    @property
    def _has_problems(self) -> bool:
        return bool(self._verifier and self._verifier.findings.problems)

    def _layers_of(self, part: int) -> set[str]:
        return set(map(layer_of, self.skeleton.keys(part)))

    def _placeholders(self, part: int) -> Tensors:
        """Return something to send to the other ranks, which wait for the part before they hear of the damage."""
        templates = self.skeleton.templates(part)
        return {name: torch.empty_like(like, device=self.skeleton.device) for name, like in templates.items()}


class _HeldTensors(Generic[_Files]):
    """`checkpoint` reads like the given one, but does not go to the files for the tensors in `held`."""

    def __init__(self, files: _Files) -> None:
        self.held: Tensors = {}
        self._files = files
        self.checkpoint = copy.copy(files)
        self.checkpoint.read = self._read  # type: ignore[method-assign]

    def _read(self, keys: Iterable[str]) -> Tensors:
        held, keys = self.held, list(keys)  # A thread reads ahead while `held` is replaced.
        tensors = {key: held[key] for key in keys if key in held}
        if missing := [key for key in keys if key not in held]:
            tensors |= self._files.read(missing)
        return tensors


def _open_on_all_ranks(job: QuantizationJob, reader: ExportReader) -> Export:
    """Open the export. Its files are to blame only if no rank can read them, and the system reported no fault."""
    export, cause, damaged = None, None, False
    try:
        export = reader.open_export()
    except UnreadableCheckpoint as error:
        cause, damaged = error.args[0], error.is_damage
    causes, damage = zip(*job.ranks.gather((cause, damaged)), strict=True)
    if all(damage):
        raise UnreadableCheckpoint(causes[0])
    for rank, cause in enumerate(causes):
        if cause:
            raise JobError(
                f"On rank {rank}, {cause}. Check that node's file system and run the same command again; "
                "it goes on from the last save.",
                said_by_rank_zero=True,
            )
    assert export
    return export
