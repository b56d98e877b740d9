"""A job's output, and the places where a plan names one: filling them in, finding them and moving them."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

# After a dollar sign, the braces are the shell's.
OWN_OUTPUT = re.compile(r"(?<![$\{])\{output}")

_SHELL_KEYS = ("body", "setup")
_PROSE_KEYS = ("name", "description", "after")
_CODE_OPTION = re.compile(r"-[a-z]*c")
_SHELL = re.compile(r"(.*/)?(ba|da|z|k)?sh")
_BEFORE_A_PATH, _AFTER_A_PATH = r"(?<![\w./-])", r"(?![\w.+-])"


class Place(NamedTuple):
    """Where in a plan a text stands."""

    key: str
    # A program or a shell reads it as code.
    is_code: bool = False
    is_shell: bool = False

    def written(self, path: str) -> str:
        return shlex.quote(path) if self.is_shell else path


def map_texts(values: dict[str, Any], change: Callable[[str, Place], str]) -> dict[str, Any]:
    """Return the values with each text changed. Names and descriptions stay as they are."""
    changed: dict[str, Any] = {}
    for key, value in values.items():
        if key in _PROSE_KEYS:
            changed[key] = value
        elif isinstance(value, dict):
            changed[key] = map_texts(value, change)
        elif isinstance(value, list):
            changed[key] = list(_map_words(key, value, change))
        elif isinstance(value, str):
            changed[key] = change(value, Place(key, key in _SHELL_KEYS, key in _SHELL_KEYS))
        else:
            changed[key] = value
    return changed


def _map_words(key: str, words: list[Any], change: Callable[[str, Place], str]) -> Iterator[Any]:
    for index, word in enumerate(words):
        before = [str(earlier) for earlier in words[max(index - 2, 0) : index]]
        is_code = key == "command" and len(before) == 2 and bool(_CODE_OPTION.fullmatch(before[1]))
        is_shell = is_code and bool(_SHELL.fullmatch(before[0]))
        yield change(word, Place(key, is_code, is_shell)) if isinstance(word, str) else word


def placed_texts(values: dict[str, Any]) -> list[tuple[str, Place]]:
    found = []

    def collect(text: str, place: Place) -> str:
        found.append((text, place))
        return text

    map_texts(values, collect)
    return found


def with_own_output(values: dict[str, Any], path: str) -> dict[str, Any]:
    return map_texts(values, lambda text, place: OWN_OUTPUT.sub(lambda _: place.written(path), text))


def output_of(values: dict[str, Any]) -> str:
    """Return what a complete plan writes for later jobs, or nothing if it does not say."""
    return str(values.get("quantize", {}).get("export_dir") or values.get("output_path") or "")


def workdir_of(values: dict[str, Any]) -> str:
    return absolute(str(values.get("launch", {}).get("workdir") or "."), str(Path.cwd()))


def absolute(path: str, workdir: str) -> str:
    return os.path.normpath(Path(workdir, os.path.expanduser(path)))


def is_within(path: str, folder: str) -> bool:
    return Path(path).is_relative_to(folder)


def paths_named(values: dict[str, Any]) -> set[str]:
    """Return the path that each word of a plan's command or body would be, if it were one."""
    workdir, paths = workdir_of(values), set()
    program: dict[str, Any] = {key: values[key] for key in ("command", "body") if key in values}
    for text, place in placed_texts(program):
        words = re.split(r"""[\s'";()<>|&]+""", text) if place.is_code else [text]
        for word in words:
            value = word.rpartition("=")[2]
            if value and not value.startswith("-"):
                paths.add(absolute(value, workdir))
    # The working folder and those above it hold everything, and so say nothing.
    return {path for path in paths if not is_within(workdir, path)}


def names_path(values: dict[str, Any], path: str) -> bool:
    """Tell whether a plan names this path, or something inside it, other than as its own output."""
    if any(is_within(named, path) for named in paths_named(values)):
        return True
    pattern = re.compile(_BEFORE_A_PATH + re.escape(path) + _AFTER_A_PATH)
    return any(place.key != "output_path" and pattern.search(text) for text, place in placed_texts(values))


def moved(values: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    """Return the values with one absolute path, and those inside it, changed for another."""
    workdir = workdir_of(values)

    def move(text: str, place: Place) -> str:
        option, equals, value = text.rpartition("=")
        if place.key == "command" and not place.is_code and value and not value.startswith("-"):
            path = absolute(value, workdir)
            if is_within(path, old) and not (is_within(new, old) and is_within(path, new)):
                return f"{option}{equals}{Path(new, os.path.relpath(path, old))}"
        before, after = place.written(old), place.written(new)
        # Where the new path lies inside the old, a text that already has it stays.
        unless_new = f"(?!{re.escape(after)})" if is_within(new, old) else ""
        pattern = _BEFORE_A_PATH + unless_new + re.escape(before) + _AFTER_A_PATH
        return re.sub(pattern, lambda _: after, text)

    return values if old == new else map_texts(values, move)


def with_output_followed(values: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    """Keep a rerun's command and its `output_path` together, whichever of the two the user has changed."""
    old, given = before.get("output_path"), values.get("output_path")
    if not old or not isinstance(given, str) or not given or "quantize" in before:
        return values
    new = absolute(given, workdir_of(values))
    if new != old:
        return moved(values, old, new)
    if names_path(values, old):
        return values
    now = dict(_arguments(values))
    for option, path in _arguments(before):
        inside = os.path.relpath(path, old)
        if is_within(path, old) and option in now and not OWN_OUTPUT.search(now[option]):
            return values | {"output_path": now[option].removesuffix(f"/{inside}")}
    return values


def _arguments(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each word of the command as a path, under the option before it or else under its position."""
    words = [str(word) for word in values.get("command", [])]
    for index, word in enumerate(words):
        option, _, value = word.rpartition("=")
        if not option:
            follows_option = index > 0 and words[index - 1].startswith("-")
            option = words[index - 1] if follows_option else str(index)
        if value and not value.startswith("-"):
            yield option, absolute(value, workdir_of(values))
