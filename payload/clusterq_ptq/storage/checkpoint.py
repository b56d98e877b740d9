"""A folder of safetensors files, read a few tensors at a time."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from clusterq_ptq.spec.errors import JobRefused, one_line
from clusterq_ptq.spec.export_folder import PRODUCER, is_export
from clusterq_ptq.spec.source import weights
from clusterq_ptq.storage.files import flush_to_disk, write_json

INDEX = weights.INDEX

Tensors = dict[str, torch.Tensor]


class UnreadableCheckpoint(JobRefused):
    """Its argument is the cause; the fix is added for a source, and left off for our own export."""

    def __str__(self) -> str:
        return f"{self.args[0]}. Get a whole copy of it."

    @property
    def is_damage(self) -> bool:
        """Return False for a fault of the file system, such as a stale handle, which may pass."""
        return isinstance(self.__cause__, FileNotFoundError) or not isinstance(self.__cause__, OSError)


@dataclass(frozen=True)
class Entry:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it: BF16, F8_E4M3, U8


class Checkpoint:
    def __init__(self, folder: Path, files: Iterable[Path] | None = None) -> None:
        self.folder = folder
        self.label = str(folder)  # What messages call it.
        self.entries: dict[str, Entry] = {}
        current = folder / INDEX
        try:
            self.files = sorted(files or _listed_files(folder))
            for current in self.files:
                with safe_open(current, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 - it is not iterable
                        view = file.get_slice(key)
                        self.entries[key] = Entry(current, tuple(view.get_shape()), view.get_dtype())
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise UnreadableCheckpoint(f"{current} cannot be read: {one_line(error)}") from error

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def read(self, keys: Iterable[str]) -> Tensors:
        """Read tensors. They map the file, and its pages leave this process's memory when they do."""
        tensors = {}
        for path, wanted in keys_by_file(self.entries, keys).items():
            with safe_open(path, "pt") as file:
                tensors.update({key: file.get_tensor(key) for key in wanted})
        return tensors


def keys_by_file(entries: dict[str, Entry], keys: Iterable[str]) -> dict[Path, list[str]]:
    by_file = defaultdict(list)
    for key in keys:
        by_file[entries[key].file].append(key)
    return by_file


def numbered_files(folder: Path, count: int) -> list[Path]:
    """Return the paths that transformers gives to so many files of weights."""
    return [folder / f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def write_tensors(path: Path, tensors: Tensors) -> None:
    save_file({key: tensor.contiguous().cpu() for key, tensor in tensors.items()}, path, {"format": "pt"})
    flush_to_disk(path)


def write_index(folder: Path, files: list[Path]) -> None:
    weight_map = {key: entry.file.name for key, entry in sorted(Checkpoint(folder, files).entries.items())}
    write_json(
        folder / INDEX, {"metadata": {"total_size": sum(map(_data_bytes, files))}, "weight_map": weight_map}
    )


def mark_as_export(folder: Path) -> None:
    """An export without quantization looks like any model, which --overwrite would refuse to replace."""
    if is_export(folder):
        return
    if not (folder / INDEX).exists():
        write_index(folder, [folder / weights.SINGLE_FILE])
    index = json.loads((folder / INDEX).read_bytes())
    write_json(folder / INDEX, index | {"metadata": index.get("metadata", {}) | PRODUCER})


def _data_bytes(path: Path) -> int:
    """Return the size of a file's tensors. They follow a header, whose length is in the first eight bytes."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
    return path.stat().st_size - 8 - header_bytes


def _listed_files(folder: Path) -> set[Path]:
    if not (folder / INDEX).exists():
        return {folder / "model.safetensors"}
    return {folder / name for name in json.loads((folder / INDEX).read_bytes())["weight_map"].values()}
