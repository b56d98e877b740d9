"""What comes before any weight is loaded: the export folder, the samples, and the model's files on every node."""

from dataclasses import dataclass
from pathlib import Path

from clusterq_ptq.data.samples import Samples, check_token_ids, draw_rows, load_tokenizer, make_samples
from clusterq_ptq.fingerprint import fingerprint
from clusterq_ptq.modelopt_private.loading import build_empty_model
from clusterq_ptq.recipe import Recipe
from clusterq_ptq.runtime.ranks import Ranks
from clusterq_ptq.sources.locate import Located, locate, locate_again
from clusterq_ptq.sources.source import Source
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.export_folder import check_is_spared, workspace_of
from clusterq_ptq.spec.options import Options
from clusterq_ptq.spec.receipt import Receipt
from clusterq_ptq.spec.run_files import REPORT
from clusterq_ptq.spec.source.files import CONFIG, path_of
from clusterq_ptq.spec.source.remote_code import missing_code
from clusterq_ptq.spec.source.side_files import side_files
from clusterq_ptq.storage.nfs import forget_absence
from clusterq_ptq.storage.publishing import earlier_receipt
from clusterq_ptq.storage.workspace import Save, Workspace, is_requeued


@dataclass(frozen=True)
class Prepared:
    source: Source
    samples: Samples
    resumed: Save


@dataclass(frozen=True)
class _FromRankZero:
    located: Located
    files: list[Path]
    samples: Samples
    fingerprint: str
    lease_token: str | None
    resumed: Save


class _SourceOpener:
    """Opens the source once in this process, whichever step comes to need it first."""

    def __init__(self, options: Options, workspace: Workspace) -> None:
        self._options, self._workspace = options, workspace
        self._source: Source | None = None

    def open(self, located: Located) -> Source:
        if not self._source:
            self._source = Source(*located, self._workspace.scratch, self._options.trust_remote_code)
        return self._source


def prepare(options: Options, recipe: Recipe, ranks: Ranks, workspace: Workspace) -> Prepared | Receipt:
    """Return what the job needs, or the receipt of an earlier attempt that has moved the export already.

    Every rank calls this. Rank 0 goes first and then one rank a node, so that no two fill one cache at once.
    """
    opener = _SourceOpener(options, workspace)
    first = ranks.on_rank_zero(
        lambda: _on_rank_zero(options, recipe, ranks, workspace, opener), downloads=True
    )
    if isinstance(first, Receipt):
        return first
    # Every rank looked for the workspace at its start, before rank 0 made it.
    forget_absence(workspace_of(options.export_dir))
    workspace.attach(first.fingerprint, first.lease_token)
    relocated = ranks.on_each_node(lambda: _on_node(first, options, ranks, opener), downloads=True)
    return Prepared(opener.open(relocated or first.located), first.samples, first.resumed)


def _on_rank_zero(
    options: Options, recipe: Recipe, ranks: Ranks, workspace: Workspace, opener: _SourceOpener
) -> _FromRankZero | Receipt:
    workspace.claim()
    receipt = earlier_receipt(options, workspace)
    if not receipt:
        _begin_attempt(options, workspace)
    rows = draw_rows(options)  # before the model, whose download may take an hour
    located = locate(options)
    parts = located.parts
    check_is_spared(options.export_dir, path_of(parts.weights), "model")
    if options.trust_remote_code and (refusal := missing_code(parts.described, parts.tokenizer)):
        raise refusal
    source = opener.open(located)
    with source.standing_for(parts.tokenizer):
        samples = make_samples(rows, load_tokenizer(source.folder, options.trust_remote_code), options)
        check_token_ids(samples, source.folder)
    _cache_remote_code(source.folder, options, ranks)
    name = fingerprint(options, recipe, source, samples)
    if receipt:
        if receipt.fingerprint == name:
            return receipt
        _begin_attempt(options, workspace)
    _check_default_folder_is_free(options, workspace, name)
    files = [*source.files]
    for part in parts.places:
        files += [path_of(part) / file for file in (*side_files(part), CONFIG) if part.has(file)]
    return _FromRankZero(located, files, samples, name, workspace.lease.token, workspace.open(name))


def _begin_attempt(options: Options, workspace: Workspace) -> None:
    workspace.check_content()
    (options.run_dir / REPORT).unlink(missing_ok=True)


def _on_node(first: _FromRankZero, options: Options, ranks: Ranks, opener: _SourceOpener) -> Located | None:
    """Return where this node has the source, if that is not where rank 0 has it."""
    if ranks.rank == 0:
        return None
    # A node with a hub cache of its own may hold the folder with only some of its files.
    is_whole = all(path.exists() for path in first.files)
    relocated = None if is_whole else locate_again(options, first.located.parts)
    _cache_remote_code(opener.open(relocated or first.located).folder, options, ranks)
    return relocated


def _check_default_folder_is_free(options: Options, workspace: Workspace, fingerprint: str) -> None:
    """Refuse a default export folder that holds another job's saves.

    Nobody chose this folder, and the job that stopped there would come back to find it taken.
    """
    saves = workspace.saves()
    is_ours = any(save.name == fingerprint for save in saves)
    if options.export_dir_is_default and saves and not (is_ours or options.overwrite or is_requeued()):
        raise JobRefused(
            f"The default folder {options.export_dir} is held by a stopped job with other settings or files.",
            f"Give this job an --export-dir, or delete that job's save, {saves[0]}.",
        )


def _cache_remote_code(folder: Path, options: Options, ranks: Ranks) -> None:
    """Fill transformers' cache of the model's code, on one rank.

    transformers copies a model's code to a cache before it imports it. A second rank could find it half written.
    """
    if options.trust_remote_code and ranks.world_size > 1:
        build_empty_model(folder, trust_remote_code=True)
