"""A data set on the hub: its card's configs and splits, the files that they name, and what the cache has of them."""

import glob
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from clusterq_ptq.spec.data.named import named_datasets
from clusterq_ptq.spec.errors import JobRefused

# A model and a data set may have the same id. The hub's addresses tell them apart in this way too.
PIN_PREFIX = "datasets/"
CARD = "README.md"
DEFAULT_SPLIT = "train"
_MOST_NAMES_SHOWN = 12
_FORMATS = ("parquet", "jsonl", "json", "csv", "tsv", "txt", "arrow")
_ANY_DATA = [f"*.{suffix}{packed}" for suffix in _FORMATS for packed in ("", ".gz", ".zst")]


def repository_of(dataset: str) -> str:
    return str(named_datasets().get(dataset, {}).get("repo", dataset))


def pinned_revision(dataset: str, pins: Iterable[str]) -> str | None:
    revisions = dict(pin.split("@", 1) for pin in pins)
    return revisions.get(PIN_PREFIX + repository_of(dataset))


def fetch_command(dataset: str, config: str | None, revision: str | None) -> str:
    command = f"clusterq fetch --dataset {dataset}"
    if config:
        command += f" --dataset-config {config}"
    if revision:
        command += f" --pin {PIN_PREFIX}{repository_of(dataset)}@{revision}"
    return command


@dataclass(frozen=True)
class Card:
    """What a card declares. Where it declares nothing, `datasets` goes by the files' names."""

    dataset: str
    configs: dict[str, Mapping[str, Any]]

    @classmethod
    def of(cls, dataset: str, metadata: Any) -> "Card":
        entries = metadata.get("configs") if metadata else None
        configs: dict[str, Mapping[str, Any]] = {}
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(entry, dict) and "config_name" in entry:
                configs[str(entry["config_name"])] = entry
        return cls(dataset, configs)

    @classmethod
    def in_folder(cls, dataset: str, folder: Path) -> "Card":
        from huggingface_hub import metadata_load

        return cls.of(dataset, metadata_load(folder / CARD) if (folder / CARD).exists() else None)

    def chosen(self, config: str | None) -> str | None:
        """Return the config that `datasets` takes, or refuse the name."""
        if not self.configs or config in self.configs:
            return config
        fix = f"Give --dataset-config one of {_some_of(self.configs)}."
        if config:
            raise JobRefused(f"{self.dataset} has no config {config}.", fix)
        for name, entry in self.configs.items():
            if len(self.configs) == 1 or name == "default" or entry.get("default"):
                return name
        raise JobRefused(f"{self.dataset} has several configs, and no default.", fix)

    def files_by_split(self, config: str | None) -> dict[str, list[str]]:
        """Return the patterns of each split's files, as the card writes them."""
        declared = self.configs.get(self.chosen(config) or "", {})
        if "data_dir" in declared:  # The patterns are then relative to it, or left to `datasets`.
            return {}
        splits: dict[str, list[str]] = {}
        for entry in _as_list(declared.get("data_files", [])):
            split, paths = (
                (entry["split"], entry["path"]) if isinstance(entry, dict) else (DEFAULT_SPLIT, entry)
            )
            splits.setdefault(str(split), []).extend(_as_list(paths))
        return splits

    def patterns(self, config: str | None) -> list[str]:
        """Return the files that a job may read, as the hub's client matches names: there, `*` crosses folders."""
        if named := named_datasets().get(self.dataset):
            return [glob.escape(name) for name in named["files"]]
        declared = [path for paths in self.files_by_split(config).values() for path in paths]
        if declared:
            return [path.removeprefix("./").replace("**/", "*") for path in declared]
        folder = self.configs.get(self.chosen(config) or "", {}).get("data_dir")
        return [f"{Path(folder) / pattern}" for pattern in _ANY_DATA] if folder else _ANY_DATA


def check_split(dataset: str, split: str, splits: Collection[str]) -> None:
    if split not in splits:
        raise JobRefused(
            f"{dataset} has no split {split}.", f"Give --dataset-split one of {_some_of(splits)}."
        )


def matching(names: Iterable[str], patterns: list[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def fetched_folder(
    dataset: str, config: str | None, revision: str | None, cache: Path | None = None
) -> Path | None:
    """Return the cache's folder if it has the data, and lacks none of it. The hub is not asked.

    Streaming leaves a folder with only the card, and a broken download one with some of the shards.
    """
    from huggingface_hub import errors, snapshot_download

    def folder_with(patterns: list[str]) -> Path:
        found = snapshot_download(
            repository_of(dataset),
            repo_type="dataset",
            revision=revision,
            cache_dir=cache,
            allow_patterns=patterns,
            local_files_only=True,
        )
        return Path(found)

    try:
        patterns = Card.in_folder(dataset, folder_with([])).patterns(config)
        folder = folder_with(patterns)
    except errors.LocalEntryNotFoundError:
        return None
    names = (str(path.relative_to(folder)) for path in folder.rglob("*"))
    return folder if matching(names, patterns) else None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _some_of(names: Iterable[str]) -> str:
    listed = list(names)
    rest = len(listed) - _MOST_NAMES_SHOWN
    return ", ".join(listed[:_MOST_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
