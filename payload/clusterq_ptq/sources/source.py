"""Any source as one plain checkpoint: the one that merging or converting it beforehand would have given.

Nothing is converted on disk. Each step wraps the one before, and does its work on the tensors that are read:

    the files -> Renamed -> Dequantized -> AsSaved -> Merged
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from clusterq_ptq.modelopt_private.loading import build_empty_model, tied_weights
from clusterq_ptq.modelopt_private.source_names import SourceNames
from clusterq_ptq.sources.as_saved import AsSaved, Saver
from clusterq_ptq.sources.dequantized import Dequantized
from clusterq_ptq.sources.merged import Merged
from clusterq_ptq.sources.placement import Placement
from clusterq_ptq.sources.readers import Renamed, open_stored
from clusterq_ptq.sources.stop_tokens import stop_at_new_eos
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.source.adapter import Adapter
from clusterq_ptq.spec.source.contents import Contents, is_unused_mask, with_setting
from clusterq_ptq.spec.source.files import ADAPTER_CONFIG, CONFIG, DTYPES, ModelFiles, path_of
from clusterq_ptq.spec.source.parts import SourceParts
from clusterq_ptq.spec.source.side_files import unloaded_weights
from clusterq_ptq.spec.source.weights import SAFETENSORS
from clusterq_ptq.storage.checkpoint import Checkpoint, Entry, Tensors


class Source(Checkpoint):
    """`folder` holds config.json, the tokenizer and the model's code. The weights come only from `read`."""

    def __init__(
        self, parts: SourceParts, contents: Contents, scratch: Callable[[], Path], trust_remote_code: bool
    ) -> None:
        """`scratch` gives a place of this process's own for the folder, in case the source's own will not do."""
        self.parts, self.contents = parts, contents
        self.folder = stored_in = path_of(parts.weights)
        self.label = parts.weights.label
        self.files = sorted(stored_in / name for name in contents.stored.files)
        self._weights = open_stored(stored_in, contents.stored)
        is_from_training = contents.stored.kind != SAFETENSORS or contents.is_renamed
        # transformers can load such a folder as it is.
        self.is_plain = not (is_from_training or contents.scaled or contents.adapter or len(parts.places) > 1)
        if self.is_plain:
            self.entries = self._used_entries()
            return

        self.folder = self._gather_files(scratch())
        with self.standing_for(parts.tokenizer):
            stop_at_new_eos(self.folder, parts, trust_remote_code)
        if contents.is_renamed:
            self._weights = Renamed(self._weights, contents.origins)
        if contents.scaled:
            self._weights = Dequantized(self._weights, contents.scaled)
        copies: list[str] = []
        if is_from_training or contents.adapter:
            with self.standing_for(parts.described):
                model = build_empty_model(self.folder, trust_remote_code)
            if is_from_training:
                self._weights = AsSaved(self._weights, model, self._names(model))
            if contents.adapter:
                self._merge(contents.adapter, model)
            copies = self._settle_ties(model)
        self.entries = {
            key: entry for key, entry in sorted(self._used_entries().items()) if key not in copies
        }

    @property
    def size_bytes(self) -> int:
        """Return the size of the plain weights."""
        if self.is_plain:
            return super().size_bytes
        return sum(math.prod(entry.shape) * DTYPES[entry.dtype].size for entry in self.entries.values())

    def read(self, keys: Iterable[str]) -> Tensors:
        """Read plain tensors onto the host. Any thread may call this."""
        return self._weights.read(keys)

    @contextmanager
    def standing_for(self, part: ModelFiles) -> Iterator[None]:
        """Make a refusal name the part that is at fault, and not a folder that ends with the job."""
        try:
            yield
        except JobRefused as error:
            cause = error.cause.replace(str(self.folder), part.label)
            raise JobRefused(cause, error.fix, origin=error.origin) from error

    def _used_entries(self) -> dict[str, Entry]:
        entries, config = self._weights.entries, self.contents.config
        return {key: entry for key, entry in entries.items() if not is_unused_mask(key, config)}

    def _gather_files(self, scratch: Path) -> Path:
        folder = scratch / "source"
        owners = self.parts.side_files()
        for name in set(unloaded_weights(self.parts.weights)) - set(self.contents.stored.files):
            owners[name] = self.parts.weights
        folder.mkdir()
        for name, part in owners.items():
            link = folder / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path_of(part) / name)
        _write_config(folder, self.contents.config)
        return folder

    def _names(self, model: Any) -> SourceNames:
        return SourceNames(model, self.folder, self._weights.entries, self.label)

    def _merge(self, adapter: Adapter, model: Any) -> None:
        folder = path_of(adapter.files)
        self.files += [folder / name for name in (ADAPTER_CONFIG, *adapter.stored.files)]
        stored = open_stored(folder, adapter.stored)
        # A run that diverged would otherwise be blamed on the base, hours later.
        for key in stored.entries:
            if not stored.read([key])[key].isfinite().all():
                raise adapter.refusal(
                    f"{key} is not finite", "Take a checkpoint from before training diverged."
                )
        placement = Placement(model, self._names(model), self._weights.entries)
        self._weights = Merged(self._weights, adapter, stored, placement, model)

    def _settle_ties(self, model: Any) -> list[str]:
        """Return the keys that only repeat a tied weight. If training has parted the two, untie them instead."""
        saver, copies = Saver(model), []
        for names in tied_weights(model).items():
            keys = [self._key_of(name, saver, model) for name in names]
            if not all(keys):
                continue
            if torch.equal(*self.read(keys).values()):
                copies.append(keys[0])
            else:
                _write_config(self.folder, with_setting(self.contents.config, "tie_word_embeddings", False))
                return []
        return copies

    def _key_of(self, name: str, saver: Saver, model: Any) -> str:
        # A checkpoint may lack the first part of the model's names.
        spellings = (name, *saver.convert(name, model.get_parameter(name)), name.partition(".")[2])
        return next((key for key in spellings if key in self._weights.entries), "")


def _write_config(folder: Path, config: dict[str, Any]) -> None:
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
