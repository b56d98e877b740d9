"""The texts of a plan, who reads each, and how a value has to be written into it."""

import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from clusterq.plan.shell_text import as_shell_text
from clusterq.plan.storage import Values

_SHELL_KEYS = ("body", "runtime.setup")
LOG_KEYS = ("resources.output", "resources.error")
_PROSE_KEYS = ("description", "launch.metric_patterns")
_SHELL = re.compile(r"(ba|da|z|k)?sh")
_OTHER_INTERPRETER = re.compile(r"python[\d.]*|perl|ruby|node|Rscript|julia|t?csh|fish")
# To a shell, -e is another option.
_CODE_OPTIONS = {"shell": re.compile(r"-[a-zA-Z]*c"), "code": re.compile(r"-[a-zA-Z]*[ce]")}
_READS_BRACES = ("awk", "gawk", "jq", "sed")

KeyPath = tuple[str | int, ...]
# How a text is read: by a shell, by another language, by Slurm as a log's pattern, or not at all.
Reader = Literal["shell", "code", "log", "plain"]


class Place(NamedTuple):
    """One text of a plan. `path` leads to it through tables and lists."""

    path: KeyPath
    text: str
    reader: Reader

    @property
    def key(self) -> str:
        return ".".join(step for step in self.path if isinstance(step, str))

    @property
    def is_code(self) -> bool:
        return self.reader in ("shell", "code")

    def written(self, value: str, position: int) -> str:
        """Return what has to stand at this position of the text, for its reader to get the value."""
        if self.reader == "log":
            return value.replace("%", "%%")
        if self.reader == "shell":
            return as_shell_text(value, self.text[:position])
        return value

    def spellings(self, value: str) -> list[str]:
        """Return the ways in which the value may have been written in this text."""
        if self.reader == "shell":
            return [value, *(as_shell_text(value, quote) for quote in ("", "'", '"'))]
        return [value, self.written(value, 0)]


def places_in(value: Any, path: KeyPath = ()) -> Iterator[Place]:
    """Yield every text of a partial plan."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from places_in(inner, (*path, name))
    elif path == ("command",) and isinstance(value, list):
        words = [str(word) for word in value]
        for index, reader in enumerate(readers_of(words)):
            yield Place((*path, index), words[index], reader)
    elif isinstance(value, list | tuple):
        for index, inner in enumerate(value):
            yield from places_in(inner, (*path, index))
    elif isinstance(value, str):
        place = Place(path, value, "plain")
        if place.key in _SHELL_KEYS:
            place = place._replace(reader="shell")
        elif place.key in LOG_KEYS:
            place = place._replace(reader="log")
        elif place.key in _PROSE_KEYS:
            place = place._replace(reader="code")
        yield place


def texts_in(values: Values) -> list[tuple[str, str]]:
    """Return every text with its dotted key."""
    return [(place.key, place.text) for place in places_in(values)]


def readers_of(command: list[str]) -> Iterator[Reader]:
    """Tell of each word whether it is code, as what follows `bash -c` or `python -c` is."""
    language: Reader | None = None
    next_is_code = False
    for word in command:
        if language and next_is_code and not word.startswith("-"):
            yield language
            language, next_is_code = None, False
            continue
        yield "plain"
        name = PurePath(word).name
        if _SHELL.fullmatch(name):
            language = "shell"
        elif _OTHER_INTERPRETER.fullmatch(name):
            language = "code"
        elif name in _READS_BRACES:
            language, next_is_code = "code", True
        elif language and _CODE_OPTIONS[language].fullmatch(word):
            next_is_code = True
        elif (not word.startswith("-") and ("." in word or "/" in word)) or word == "-m":
            # From the module or file on, -c is the program's own option.
            language = None


def with_text(values: Any, path: KeyPath, text: Any) -> Any:
    """Return a copy with this at that place. Only what lies on the way there is copied."""
    if not path:
        return text
    step, rest = path[0], path[1:]
    if isinstance(step, int):
        return [*values[:step], with_text(values[step], rest, text), *values[step + 1 :]]
    return {**values, step: with_text(values.get(step, {}), rest, text)}
