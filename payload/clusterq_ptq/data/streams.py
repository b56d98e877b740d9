"""Data that comes in shards, from the hub or from a folder."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from clusterq_ptq.spec.data.hub import (
    DEFAULT_SPLIT,
    Card,
    check_split,
    fetch_command,
    fetched_folder,
    matching,
    pinned_revision,
    repository_of,
)
from clusterq_ptq.spec.hub_faults import HubBusy
from clusterq_ptq.spec.options import Options

# Data may be terabytes long, and sorted by topic. So a part of it is read, from all over.
_FEW_SHARDS = 32
_ROWS_OF_FEW_SHARDS = 1_000_000
_ROWS_OF_MANY_SHARDS = 100_000
# Of these, `--eval-dataset` takes the first that the data has.
_EVALUATION_SPLITS = ("test", "validation", DEFAULT_SPLIT)
_ANSWER_SECONDS = 60

Item = TypeVar("Item")


def spread(shards: Sequence[Iterable[Item]]) -> Iterator[Item]:
    """Yield an equal share of rows from each of a few shards, or from a sample of many.

    The seed has no say in which, so that every job draws from the same rows.
    """
    if len(shards) <= _FEW_SHARDS:
        share = _ROWS_OF_FEW_SHARDS // len(shards)
        return chain.from_iterable(islice(shard, share) for shard in shards)
    share = _ROWS_OF_MANY_SHARDS // _FEW_SHARDS
    shuffled = random.Random(0).sample(shards, len(shards))
    return islice(chain.from_iterable(islice(shard, share) for shard in shuffled), _ROWS_OF_MANY_SHARDS)


def named_folder(options: Options) -> Path:
    """Download the files of a data set that has a short name, and return their folder."""
    from huggingface_hub import snapshot_download

    name = options.dataset
    revision, patterns = pinned_revision(name, options.pin), Card(name, {}).patterns(None)
    return Path(
        snapshot_download(
            repository_of(name), repo_type="dataset", revision=revision, allow_patterns=patterns
        )
    )


def streamed_records(options: Options, for_evaluation: bool) -> Iterator[tuple[str, Any]]:
    """Return what `datasets` reads of a hub data set or a folder. Each record comes with its place."""
    import datasets

    # Its second try goes on behind what the failed read has consumed, and so loses rows without a word.
    # The hub's client, below it, repeats a request safely.
    datasets.config.STREAMING_READ_MAX_RETRIES = 1
    config, split = options.dataset_config, options.dataset_split
    splits = datasets.load_dataset(name=config, streaming=True, **_location(options))
    if not split and for_evaluation:
        split = next(name for name in (*_EVALUATION_SPLITS, *splits) if name in splits)
    split = split or DEFAULT_SPLIT
    check_split(options.dataset, split, splits)
    data = splits[split]

    def records_of(index: int) -> Iterator[tuple[str, Any]]:
        try:
            for number, record in enumerate(data.shard(data.num_shards, index), 1):
                yield f"shard {index + 1}, row {number}", record
        except ConnectionError as error:
            fetch = fetch_command(options.dataset, config, pinned_revision(options.dataset, options.pin))
            cause = f"The hub broke off while it sent the data set {options.dataset}."
            raise HubBusy(cause, f"Run the job again, or first run `{fetch}`.") from error

    return spread([records_of(index) for index in range(data.num_shards)])


def _location(options: Options) -> dict[str, Any]:
    """Return the arguments of `load_dataset` for the folder, the fetched copy, or else the hub at one commit."""
    from huggingface_hub import HfApi

    name, config = options.dataset, options.dataset_config
    if Path(name).is_dir():
        return {"path": name}
    revision = pinned_revision(name, options.pin)
    try:
        info = HfApi().dataset_info(name, revision=revision, timeout=_ANSWER_SECONDS)
    except Exception:  # the hub's and its HTTP library's
        if not (folder := fetched_folder(name, config, revision)):
            raise
    else:
        patterns = Card.of(name, info.card_data).patterns(config)
        files = matching((file.rfilename for file in info.siblings or ()), patterns)
        folder = fetched_folder(name, config, info.sha)
        if not (folder and all((folder / file).exists() for file in files)):
            return {"path": name, "revision": info.sha}
    # Without these, `datasets` looks for the files of the card's first config, which may not have been fetched.
    return {"path": str(folder), "data_files": Card.in_folder(name, folder).files_by_split(config) or None}
