"""Finding and filling `{NAME}` in a plan's text.

Only a name in braces is a placeholder, so JSON, `${VARIABLE}` and `{1..3}` stay as they are. `{{NAME}}` gives `{NAME}`.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from clusterq.plan.storage import Values
from clusterq.plan.sweep.lists import NAME
from clusterq.plan.sweep.shell_text import as_shell_text

_BRACES = re.compile(rf"\{{\{{(?P<escaped>{NAME})}}}}|(?<!\$)(?<!%q)\{{(?P<name>{NAME})}}", re.ASCII)
_SHELL_KEYS = ("body", "runtime.setup")
LOG_KEYS = ("resources.output", "resources.error")
_PROSE_KEYS = ("description", "launch.metric_patterns")
_SHELL = re.compile(r"(ba|da|z|k)?sh")
_OTHER_INTERPRETER = re.compile(r"python[\d.]*|perl|ruby|node|Rscript|julia")
_CODE_OPTION = re.compile(r"-[a-zA-Z]*[ce]")
_READS_BRACES = ("awk", "gawk", "jq", "sed")

# How a text is read: by a shell, by another language, by Slurm as a log's pattern, or not at all.
Reader = Literal["shell", "code", "log", "plain"]


class Place(NamedTuple):
    """One text of a plan. `path` leads to it through tables and lists."""

    path: tuple[str | int, ...]
    text: str
    reader: Reader

    @property
    def key(self) -> str:
        return ".".join(step for step in self.path if isinstance(step, str))

    def placeholders(self) -> Iterator[re.Match[str]]:
        return (match for match in _BRACES.finditer(self.text) if match["name"])

    def filled(self, fills: Mapping[str, str]) -> str:
        """Return the text with the values in it. They are not searched for placeholders in their turn."""

        def replacement(match: re.Match[str]) -> str:
            if match["escaped"]:
                return match[0][1:-1]
            if match["name"] not in fills:
                return match[0]
            value = fills[match["name"]]
            if self.reader == "log":
                return value.replace("%", "%%")
            # A placeholder that is all of the code stands for code.
            if self.reader == "shell" and match[0] != self.text.strip():
                return as_shell_text(value, self.text[: match.start()])
            return value

        return _BRACES.sub(replacement, self.text)


def places_with_braces(values: Values) -> list[Place]:
    return [place for place in _places(values, ()) if _BRACES.search(place.text)]


def filled(values: Values, fills: Mapping[str, str]) -> Values:
    for place in places_with_braces(values):
        values = with_text(values, place.path, place.filled(fills))
    return values


def _places(value: Any, path: tuple[str | int, ...]) -> Iterator[Place]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _places(inner, (*path, name))
    elif path == ("command",) and isinstance(value, list):
        words = [str(word) for word in value]
        for index, reader in enumerate(readers_of(words)):
            yield Place((*path, index), words[index], reader)
    elif isinstance(value, list | tuple):
        for index, inner in enumerate(value):
            yield from _places(inner, (*path, index))
    elif isinstance(value, str):
        place = Place(path, value, "plain")
        if place.key in _SHELL_KEYS:
            place = place._replace(reader="shell")
        elif place.key in LOG_KEYS:
            place = place._replace(reader="log")
        elif place.key in _PROSE_KEYS:
            place = place._replace(reader="code")
        yield place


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
        elif language and _CODE_OPTION.fullmatch(word) and (language == "code" or word.endswith("c")):
            next_is_code = True
        elif (not word.startswith("-") and ("." in word or "/" in word)) or word == "-m":
            # From the module or file on, -c is the program's own option.
            language = None


def with_text(values: Any, path: tuple[str | int, ...], text: Any) -> Any:
    """Return a copy with this at that place. Only what lies on the way there is copied."""
    if not path:
        return text
    step, rest = path[0], path[1:]
    if isinstance(step, int):
        return [*values[:step], with_text(values[step], rest, text), *values[step + 1 :]]
    return {**values, step: with_text(values.get(step, {}), rest, text)}
