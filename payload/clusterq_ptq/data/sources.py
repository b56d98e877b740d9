"""What `--dataset` can name: a file, a named set, the built-in text, or any data set on the hub."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from clusterq_ptq.data.streams import named_folder, spread, streamed_records
from clusterq_ptq.spec.data.builtin import builtin_chats, builtin_rows
from clusterq_ptq.spec.data.choice import evaluation_fields, reading_for_evaluation
from clusterq_ptq.spec.data.hub import fetch_command, pinned_revision
from clusterq_ptq.spec.data.local import local_files, read_file
from clusterq_ptq.spec.data.named import BUILTIN_CHATS, BUILTIN_TEXT, check_name, is_named, named_datasets
from clusterq_ptq.spec.data.rows import Row, RowCounts, rows_from
from clusterq_ptq.spec.data.suffixes import has_data_suffix
from clusterq_ptq.spec.errors import JobError, JobRefused, one_line
from clusterq_ptq.spec.hub_faults import busy_hub
from clusterq_ptq.spec.options import Options
from clusterq_ptq.spec.paths import is_hub_id


def check_dataset(options: Options) -> None:
    """Check what can be told without reading the data."""
    _check_one(options)
    if options.eval_dataset:
        with reading_for_evaluation():
            _check_one(replace(options, **evaluation_fields(options)))


def _check_one(options: Options) -> None:
    name, path = options.dataset, Path(options.dataset)
    if not is_named(name) and path.exists():
        _local_files(options)
    elif has_data_suffix(path) or not is_hub_id(name):
        raise JobRefused(
            f"The data file {name} does not exist.", "Check the path, and that this node sees it."
        )
    elif "/" not in name:
        check_name(name, bool(options.dataset_config or options.dataset_split), options.calib_size)


def read_rows(
    options: Options, counts: RowCounts | None = None, *, for_evaluation: bool = False
) -> Iterator[Row]:
    """Return the rows of `options.dataset`, whose name must not depend on the model any more."""
    name, path, counts = options.dataset, Path(options.dataset), counts or RowCounts()
    if name == BUILTIN_TEXT:
        return builtin_rows()
    if name == BUILTIN_CHATS:
        return builtin_chats()
    if not is_named(name) and path.exists() and (shards := _local_files(options)):
        rows = [
            read_file(shard, options.text_column, counts, code_page=options.code_page) for shard in shards
        ]
        return spread(rows) if path.is_dir() else rows[0]
    return _hub_rows(options, counts, for_evaluation)


def _local_files(options: Options) -> list[Path]:
    return local_files(Path(options.dataset), bool(options.dataset_config or options.dataset_split))


def _hub_rows(options: Options, counts: RowCounts, for_evaluation: bool) -> Iterator[Row]:
    name = options.dataset
    try:
        if named := named_datasets().get(name):
            folder = named_folder(options)
            for file in named["files"]:
                yield from read_file(folder / file, options.text_column or named["column"], counts)
        else:
            yield from rows_from(streamed_records(options, for_evaluation), name, options.text_column, counts)
    except JobError:
        raise
    except Exception as error:  # the hub's, its HTTP library's, and those of `datasets`
        cause = f"The data set {name} cannot be loaded: {one_line(error)}."
        if Path(name).is_dir():
            raise JobRefused(cause, "Check its files, or name one of them.") from error
        fetch = fetch_command(name, options.dataset_config, pinned_revision(name, options.pin))
        fix = f"Check its name; on nodes without internet, first run `{fetch}`, or use a file or builtin."
        raise busy_hub(error, f"the data set {name}", fetch) or JobRefused(cause, fix) from error
