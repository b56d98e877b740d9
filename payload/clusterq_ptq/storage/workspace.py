"""The hidden folder in which an export is built, and from which a stopped job resumes.

.NAME.clusterq/
    lease
    receipt.json        from just before the export moves until its report is written
    replaced/           what was at the export's place, until the export is there
    FINGERPRINT/        one for each job that has a save
        checkpoint/     becomes the export, by one rename
        activations/    the input of the next layer
        saved.json      the last save. A file that it does not list is unfinished work.

A search has several steps, each of which saves like a job of its own:

    FINGERPRINT/
        search.json     what the search has measured and tried
        STEP/           with its own checkpoint/, activations/ and saved.json
"""

import contextlib
import os
import shutil
import tempfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from clusterq_ptq.spec.errors import JobError, JobRefused
from clusterq_ptq.spec.export_folder import check_content, check_place, files_of_export, workspace_of
from clusterq_ptq.spec.receipt import read_receipt, receipt_path
from clusterq_ptq.storage.files import (
    checksums,
    files_under,
    flush_to_disk,
    read_checked_json,
    write_checked_json,
)
from clusterq_ptq.storage.lease import Lease
from clusterq_ptq.storage.permissions import copy_access, give_files_default_access

SAVE_FORMAT = 1
_SEARCH = "search.json"


@dataclass(frozen=True)
class Save:
    layers_done: int = 0  # one more than the model has, once the parts outside the layers are done too
    idle_experts: dict[str, list[int]] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)  # path under the fingerprint's folder: size
    format: int = SAVE_FORMAT
    # Earlier saves that are kept whole, as JSON, for a later step of a search to start from.
    restart_points: list[dict[str, Any]] = field(default_factory=list)
    checksums: dict[str, int] = field(default_factory=dict)  # of `files`

    def is_intact(self, folder: Path) -> bool:
        """Read all its files. That takes long, so it is left until they are to be used."""
        expected = dict(self.checksums)
        for point in self.restart_points:
            expected |= point.get("checksums", {})
        return checksums(folder, list(expected)) == expected

    @property
    def all_files(self) -> dict[str, int]:
        files = dict(self.files)
        for point in self.restart_points:
            files |= point["files"]
        return files


def is_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


class Workspace:
    def __init__(self, export_dir: Path, overwrite: bool) -> None:
        self._export_dir = export_dir
        self._overwrite = overwrite
        self._root = workspace_of(export_dir)
        self._replaced = self._root / "replaced"
        self._folder: Path | None = None
        self._scratch: Path | None = None
        self._step = ""
        self._restart_points: list[dict[str, Any]] = []
        # Those of the last save. A finished layer's file is in every later one, and is read only once.
        self._checksums: dict[str, int] = {}
        # The pipeline also saves when this many layers are done, and those saves are kept.
        self.restart_layers: tuple[int, ...] = ()
        self.lease = Lease(self._root / "lease")
        self.receipt = receipt_path(export_dir)
        # Where the files went that someone had added to a replaced export.
        self.kept: Path | None = None

    @property
    def job_folder(self) -> Path:
        assert self._folder, "open() or attach() comes first"
        return self._folder

    @property
    def folder(self) -> Path:
        """Return the folder that saves go to, which in a search is that of its present step."""
        return self.job_folder / self._step

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint"

    @property
    def activations(self) -> Path:
        return self.folder / "activations"

    def check_destination(self) -> None:
        """Refuse at once what is sure to be refused. The export that is there may yet prove to be this job's."""
        check_place(self._export_dir)
        if not (is_requeued() or read_receipt(self.receipt)):
            self.check_content()

    def check_content(self) -> None:
        try:
            check_content(self._export_dir, self._overwrite)
        except JobRefused as error:
            if not self.saves():
                raise
            resume = f"A save is kept in {self._root}: to go on from it, move {self._export_dir} away."
            raise JobRefused(error.cause, f"{error.fix} {resume}") from None

    def saves(self) -> list[Path]:
        return sorted(filter(_holds_a_save, self._root.glob("*")))

    def claim(self) -> None:
        """Shut out other jobs. Rank 0 does this."""
        try:
            self.lease.acquire()
        except OSError as error:
            raise JobRefused(
                f"Cannot write to {self._root.parent}: {error.strerror}. The export is built beside its "
                "folder, so choose an --export-dir whose parent you can write to."
            ) from error
        self._settle_replaced()
        self._drop_unsaved_work()

    def open(self, fingerprint: str) -> Save:
        """Return the last save of this very job. Those of other jobs stay as they are. Rank 0 does this."""
        self._folder = self._root / fingerprint
        return self.open_step("")

    def open_step(self, step: str) -> Save:
        """Return the last save of one step of a search. Rank 0 does this, and then every rank enters the step."""
        self._step = step
        save = _keep_only_last_save(self.folder)
        if not save.is_intact(self.folder):
            shutil.rmtree(self.folder)
            save = Save()
        self._restart_points, self._checksums = save.restart_points, save.checksums
        self.checkpoint.mkdir(parents=True, exist_ok=True)
        self.activations.mkdir(mode=0o700, exist_ok=True)  # The samples' text can be worked out from them.
        # From the start, so that files inherit its group and ACL, and a private model is never in the open.
        self._copy_access()
        return save

    def enter_step(self, step: str, restart_layers: tuple[int, ...] = ()) -> None:
        self._step, self.restart_layers = step, restart_layers

    def is_damaged(self, step: str) -> bool:
        folder = self.job_folder / step
        if save := _read_save(folder):
            return not save.is_intact(folder)
        return (folder / "saved.json").exists() or not folder.exists()

    def restart_points_of(self, step: str) -> list[Save]:
        save = _read_save(self.job_folder / step)
        return [Save(**point) for point in save.restart_points] if save else []

    def start_from(self, step: str, layers_done: int) -> Save:
        """Make a restart point of another step the first save of this one. Rank 0 does this.

        If its files are damaged or gone, the save is empty, and the layers are made again.
        They are copied, since some cluster file systems have no hard links between folders.
        """
        points = [point for point in self.restart_points_of(step) if point.layers_done <= layers_done]
        if not points or points[-1].layers_done != layers_done:
            return Save()
        save = replace(points[-1], restart_points=[asdict(point) for point in points])
        if not save.is_intact(self.job_folder / step):
            return Save()
        self._restart_points, self._checksums = save.restart_points, save.checksums
        for name in save.all_files:
            shutil.copyfile(self.job_folder / step / name, self.folder / name)
            flush_to_disk(self.folder / name)
        self._require_lease()
        write_checked_json(self.folder / "saved.json", asdict(save))
        return save

    def drop_step(self, step: str) -> None:
        self._require_lease()
        shutil.rmtree(self.job_folder / step, ignore_errors=True)

    def read_search(self) -> Any:
        """Return what `write_search` was last given."""
        return read_checked_json(self.job_folder / _SEARCH)

    def write_search(self, state: Any) -> None:
        self._require_lease()
        write_checked_json(self.job_folder / _SEARCH, state)

    def end_search(self, fingerprint: str | None = None) -> None:
        """Give up the saves of this job's search, or of the one that is named, so that `leave` removes them."""
        if fingerprint:
            self._folder = self._root / fingerprint
        for path in _search_saves(self.job_folder):
            path.unlink(missing_ok=True)

    def attach(self, fingerprint: str, token: str | None) -> None:
        self._folder, self.lease.token = self._root / fingerprint, token
        if not self.checkpoint.is_dir():
            raise JobRefused(
                f"{self._root.parent} is not shared by all nodes. Choose an --export-dir that is."
            )

    def commit(self, layers_done: int, idle_experts: dict[str, list[int]], files: list[Path]) -> None:
        """Make this the last save, and only then drop the one before."""
        self._require_lease()
        sizes = {str(path.relative_to(self.folder)): path.stat().st_size for path in files}
        new_files = [name for name in sizes if name not in self._checksums]
        known = self._checksums | checksums(self.folder, new_files)
        self._checksums = {name: known[name] for name in sizes}
        save = Save(layers_done, idle_experts, sizes, checksums=self._checksums)
        if layers_done in self.restart_layers:
            self._restart_points = [*self._restart_points, asdict(save)]
        save = replace(save, restart_points=self._restart_points)
        write_checked_json(self.folder / "saved.json", asdict(save))
        for stale in set(self.activations.iterdir()) - {self.folder / name for name in save.all_files}:
            stale.unlink(missing_ok=True)

    def publish(self) -> None:
        self._require_lease()
        self.check_content()
        self._copy_access()
        give_files_default_access(self.checkpoint)
        if self._export_dir.exists():
            self._export_dir.rename(self._replaced)
        self.checkpoint.rename(self._export_dir)
        with contextlib.suppress(OSError):  # The export is whole, and the next job tries again.
            self.end_search()
            self._settle_replaced()

    def set_aside(self, destination: Path) -> None:
        """Keep a checkpoint that failed its checks where it can be studied, and not served by mistake."""
        self._require_lease()
        give_files_default_access(self.checkpoint)
        self.checkpoint.rename(destination)
        self.end_search()

    def unused_name(self, suffix: str) -> Path:
        """Return NAME.SUFFIX beside the export, with a number if that is taken."""
        path, number = Path(f"{self._export_dir}.{suffix}"), 1
        while os.path.lexists(path):
            number += 1
            path = Path(f"{self._export_dir}.{suffix}-{number}")
        return path

    def scratch(self) -> Path:
        """Return a folder for this process alone, on its own node, which lasts until `leave`."""
        self._scratch = self._scratch or Path(tempfile.mkdtemp(prefix="clusterq-"))
        return self._scratch

    def leave(self) -> None:
        """Keep the last save, if it is still of use, and nothing else. Any rank may be the one left to do it."""
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
        with contextlib.suppress(OSError):
            if not self.lease.is_ours():
                return
            self._restore_replaced()
            if not read_receipt(self.receipt):
                self.receipt.unlink(missing_ok=True)
            if self._folder:
                _keep_only_last_save(self._folder)
            self.lease.release()
            self._root.rmdir()

    def _require_lease(self) -> None:
        if not self.lease.is_ours():
            raise JobError(
                f"This job no longer holds {self._root}: another job took it over, or it was removed. "
                "Run the same command again."
            )

    def _restore_replaced(self) -> None:
        """Undo an --overwrite that was cut off between its two renames."""
        if self._replaced.exists() and not self._export_dir.exists():
            self._replaced.rename(self._export_dir)

    def _settle_replaced(self) -> None:
        """Put the earlier export back or, once the new one is in its place, delete its files and no others."""
        self._restore_replaced()
        if not self._replaced.exists():
            return
        for name in files_of_export(self._replaced):
            path = self._replaced / name
            if not path.parent.is_symlink():
                path.unlink(missing_ok=True)
            if path.parent != self._replaced:
                with contextlib.suppress(OSError):
                    path.parent.rmdir()
        if any(self._replaced.iterdir()):
            self.kept = self._replaced.rename(self.unused_name("kept"))
        else:
            self._replaced.rmdir()

    def _drop_unsaved_work(self) -> None:
        """Remove what killed jobs left and cannot resume from, as when their checkpoint has been published."""
        for folder in self._root.iterdir():
            if folder.is_dir() and folder != self._replaced and not _holds_a_save(folder):
                shutil.rmtree(folder, ignore_errors=True)

    def _copy_access(self) -> None:
        if self._export_dir.is_dir():
            copy_access(self._export_dir, self.checkpoint)


def _search_saves(folder: Path) -> list[Path]:
    return [*folder.glob(_SEARCH), *folder.glob("*/saved.json")]


def _read_save(folder: Path) -> Save | None:
    """Return a folder's last save, if all its files have their sizes."""
    try:
        save = Save(**read_checked_json(folder / "saved.json"))
        is_whole = all((folder / name).stat().st_size == size for name, size in save.all_files.items())
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return None
    return save if is_whole and save.format == SAVE_FORMAT else None


def _keep_only_last_save(folder: Path) -> Save:
    if _search_saves(folder):
        for step in filter(Path.is_dir, folder.iterdir()):
            _keep_only_last_save(step)
        return Save()
    save = _read_save(folder)
    if not save:
        shutil.rmtree(folder, ignore_errors=True)
        return Save()
    kept = {*save.all_files, "saved.json"}
    for path in files_under(folder):
        if str(path.relative_to(folder)) not in kept:
            path.unlink(missing_ok=True)
    return save


def _holds_a_save(folder: Path) -> bool:
    if _search_saves(folder):
        return True
    return os.path.isfile(folder / "saved.json") and os.path.isdir(folder / "checkpoint")
