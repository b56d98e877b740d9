"""From `--model`, `--adapter` and `--tokenizer` to the folders and hub repositories that make up a model."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

from clusterq_ptq.spec.data.hub import PIN_PREFIX
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.paths import NEMO_SUFFIX, is_hub_id, model_is_path
from clusterq_ptq.spec.source.adapter import ADAPTER_WEIGHTS, adapter_weights, check_adapter_config
from clusterq_ptq.spec.source.files import (
    ADAPTER_CONFIG,
    CONFIG,
    MODEL_CARD,
    MODELOPT_CONFIG,
    LocalFolder,
    ModelFiles,
    Tensor,
)
from clusterq_ptq.spec.source.side_files import (
    CHAT_TEMPLATES,
    LOADED_FILES,
    has_tokenizer,
    matches_any,
    side_files,
    tokenizer_files,
    unloaded_weights,
)
from clusterq_ptq.spec.source.trainer import enclosing_folders
from clusterq_ptq.spec.source.weights import entry_file, has_weights, weight_files

# Gets a hub id, a revision or None, and whether the weights are wanted too.
OpenRepository = Callable[[str, str | None, bool], ModelFiles]

_CACHED_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})/?")


class SourceSettings(Protocol):
    """The payload's options, or a plan's quantize table."""

    @property
    def model(self) -> str: ...
    @property
    def adapter(self) -> str | None: ...
    @property
    def tokenizer(self) -> str | None: ...
    @property
    def revision(self) -> str | None: ...
    @property
    def pin(self) -> list[str]: ...


class NotOnTheHub(JobRefused):
    """The hub has no repository of that name."""


@dataclass(frozen=True)
class SourceParts:
    """For a whole model, the first four are one and the same."""

    model: ModelFiles  # What `--model` names.
    weights: ModelFiles
    described: ModelFiles  # It holds config.json.
    tokenizer: ModelFiles
    adapter: ModelFiles | None = None

    @property
    def places(self) -> list[ModelFiles]:
        parts = (self.model, self.weights, self.described, self.tokenizer, self.adapter)
        return list(dict.fromkeys(part for part in parts if part))

    @property
    def revised(self) -> ModelFiles:
        """Return the part that `--revision` is for: the model, or the hub's base of an adapter on disk."""
        return self.model if self.model.commit else self.weights

    @property
    def pins(self) -> list[str]:
        """Return the commits of the other repositories, as values of `--pin`."""
        others = [part for part in self.places if part.commit and part is not self.revised]
        return [f"{part.label}@{part.commit}" for part in others]

    def with_places(self, replacements: Mapping[Any, ModelFiles]) -> "SourceParts":
        return SourceParts(**{role: replacements.get(part, part) for role, part in vars(self).items()})

    def side_files(self) -> dict[str, ModelFiles]:
        """Return the files that go to an export unchanged, each with the part that it comes from."""
        owners: dict[str, ModelFiles] = {}
        for part in dict.fromkeys((self.described, self.weights)):
            owners |= dict.fromkeys(side_files(part), part)
        if len(self.places) == 1:
            return owners
        for name in tokenizer_files(self.described) | tokenizer_files(self.weights):
            # Code may serve the model as well.
            if not name.endswith(".py"):
                owners.pop(name, None)
        owners = dict.fromkeys(_settings_files(self.tokenizer), self.tokenizer) | owners
        if self.adapter:
            # Training may have changed the processor, or the tokens that end an answer.
            names = set(_settings_files(self.adapter)) - tokenizer_files(self.adapter)
            owners |= dict.fromkeys(names, self.adapter)
        owners |= dict.fromkeys(tokenizer_files(self.tokenizer), self.tokenizer)
        if self.adapter and not has_tokenizer(self.adapter):
            # It was trained with that template, on the base's vocabulary.
            templates = [name for name in self.adapter.names if matches_any(name, CHAT_TEMPLATES)]
            owners |= dict.fromkeys(templates, self.adapter)
        return owners

    def files_of(self, part: ModelFiles) -> list[str]:
        """Return the files that a job needs from one part."""
        names = set(side_files(part))
        # Without these, a cached model would pass for another, which has no adapter or is not quantized.
        names.update(filter(part.has, (CONFIG, ADAPTER_CONFIG, MODELOPT_CONFIG)))
        if part is self.weights:
            names.update([entry_file(part), *weight_files(part), *unloaded_weights(part)])
            names.update(filter(part.has, (ADAPTER_WEIGHTS[0], MODEL_CARD)))
        if part is self.adapter:
            names.add(adapter_weights(part))
        return sorted(names)


def find_parts(settings: SourceSettings, workdir: Path, open_repository: OpenRepository) -> SourceParts:
    """Find each part. If none has a config or a tokenizer, the weights stand in, and the checks say so."""
    finder = _Finder(settings, workdir, open_repository)
    model = weights = finder.open(settings.model, "model", settings.revision)
    adapter = None
    if settings.adapter:
        adapter = finder.open(settings.adapter, "adapter")
    elif is_adapter(model):
        adapter = model
        check_adapter_config(adapter)
        adapter_weights(adapter)
        weights = finder.open_base(adapter, None if model.commit else settings.revision)
    if settings.revision and not (model.commit or weights.commit):
        raise JobRefused(
            f"--revision is for a model on the hub, and {weights.label} is a folder.",
            "Leave it out. An adapter or a tokenizer on the hub takes --pin ID@REVISION.",
        )

    given = []
    if settings.tokenizer:
        given.append(finder.open(settings.tokenizer, "tokenizer", with_weights=False))
    around_weights = [weights, *enclosing_folders(weights)]
    around_adapter = [adapter, *enclosing_folders(adapter)] if adapter else []
    described = _first([*around_weights, *given], lambda part: part.has(CONFIG)) or weights
    tokenizer = given[0] if given else _first([*around_adapter, *around_weights], has_tokenizer) or weights
    return SourceParts(model, weights, described, tokenizer, adapter)


def local_parts(settings: SourceSettings, workdir: Path) -> SourceParts:
    """Find the parts without asking the hub or its cache. A repository appears as one without files."""
    return find_parts(settings, workdir, lambda name, revision, _: _UnopenedRepository(name, revision))


def is_adapter(files: ModelFiles) -> bool:
    return files.has(ADAPTER_CONFIG) and not has_weights(files)


def split_pin(pin: str) -> tuple[str, str]:
    repository, _, revision = pin.partition("@")
    if not (is_hub_id(repository.removeprefix(PIN_PREFIX)) and revision):
        raise JobRefused(f"--pin {pin} is not a hub id with a revision.", "Write it as OWNER/NAME@REVISION.")
    return repository, revision


def _first(parts: Iterable[ModelFiles], test: Callable[[ModelFiles], bool]) -> ModelFiles | None:
    return next(filter(test, parts), None)


def _settings_files(files: ModelFiles) -> list[str]:
    return [name for name in files.names if matches_any(name, LOADED_FILES)]


class _UnopenedRepository(ModelFiles):
    def __init__(self, name: str, revision: str | None) -> None:
        self.label, self.commit = name, revision or "main"

    @property
    def names(self) -> frozenset[str]:
        return frozenset()

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str) -> bytes:
        raise KeyError(name)

    def open(self, name: str) -> IO[bytes]:
        raise KeyError(name)

    def headers(self, names: list[str]) -> list[dict[str, Tensor]]:
        raise KeyError(names)


class _Finder:
    """Opens each folder or repository once, however many options name it."""

    def __init__(self, settings: SourceSettings, workdir: Path, open_repository: OpenRepository) -> None:
        self._workdir, self._open_repository = workdir.absolute(), open_repository
        self._pins = dict(map(split_pin, settings.pin))
        self._opened: dict[str, ModelFiles] = {}

    def open(
        self, name: str, role: str, revision: str | None = None, *, with_weights: bool = True
    ) -> ModelFiles:
        if model_is_path(name, self._workdir):
            path = Path(os.path.normpath(self._workdir / name))
            _check_is_folder(name, path, role)
            return self._opened.setdefault(str(path), LocalFolder(path))
        # A tokenizer may come from another commit of the model's repository.
        revision = revision or self._pins.get(name)
        opened = self._opened.get(name)
        if not opened or revision not in (None, opened.commit):
            opened = self._opened[name] = self._open_repository(name, revision, with_weights)
        return opened

    def open_base(self, adapter: ModelFiles, revision: str | None) -> ModelFiles:
        config = adapter.table(ADAPTER_CONFIG)
        name, trained_at = config.get("base_model_name_or_path"), config.get("revision")
        fix = f"Give the base as --model, with --adapter {adapter.label}."
        if not (isinstance(name, str) and name):
            raise JobRefused(f"The adapter {adapter.label} does not name its base model.", fix)
        folders = self._base_folders(adapter, name)
        if len(folders) > 1:
            cause = f"The base of the adapter {adapter.label}, {name}, may be {folders[0]} or {folders[1]}."
            raise JobRefused(cause, fix)
        if folders:
            return self.open(str(folders[0]), "base")
        gone = JobRefused(f"The base of the adapter {adapter.label}, {name}, does not exist.", fix)
        if snapshot := _CACHED_SNAPSHOT.fullmatch(name):  # It was in the cache of another machine.
            name, trained_at = snapshot[1].replace("--", "/"), snapshot[2]
        if model_is_path(name, self._workdir):
            raise gone
        try:
            return self.open(name, "base", revision or self._pins.get(name) or trained_at)
        except NotOnTheHub as error:
            cause = (
                f"The base of the adapter {adapter.label}, {name}, is neither a folder here nor on the hub."
            )
            raise JobRefused(cause, f"{fix} If it is private, log in with `hf auth login`.") from error

    def _base_folders(self, adapter: ModelFiles, name: str) -> list[Path]:
        """A relative path started wherever training ran, which is usually here or in a folder above the adapter."""
        if not isinstance(adapter, LocalFolder) or adapter.commit:
            return []  # A path in a stranger's adapter means nothing here.
        found: dict[str, Path] = {}
        for start in (self._workdir, adapter.path, *adapter.path.parents):
            folder = Path(os.path.normpath(start / os.path.expanduser(name)))
            # Training's output may be named after a hub model, and hold the merged weights.
            is_namesake = is_hub_id(name) and adapter.path.is_relative_to(folder) and start != self._workdir
            if os.path.isdir(folder) and has_weights(LocalFolder(folder)) and not is_namesake:
                found.setdefault(os.path.realpath(folder), folder)
        return list(found.values())


def _check_is_folder(name: str, path: Path, role: str) -> None:
    if path.suffix == NEMO_SUFFIX:
        raise JobRefused(
            f"{name} is a NeMo archive, which ModelOpt cannot read. Quantize it with the NeMo template "
            "(see `clusterq templates`), or convert it to a Hugging Face folder."
        )
    if os.path.isfile(path):
        raise JobRefused(f"{name} is a file.", f"Pass the folder that holds the {role}.")
    if not os.path.isdir(path):
        raise JobRefused(
            f"The {role} folder {name} does not exist.", "Check the path, and that this node sees it."
        )
