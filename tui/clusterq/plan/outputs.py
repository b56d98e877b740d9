"""A job's output, and the places where a plan names one: filling them in, finding them and moving them."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from clusterq.plan.storage import Values
from clusterq.plan.texts import Place, places_in, with_text

# After a dollar sign, the braces are the shell's.
OWN_OUTPUT = re.compile(r"(?<![$\{])\{output}")

_NO_PATHS = ("name", "description", "after")
_BEFORE_A_PATH, _AFTER_A_PATH = r"(?<![\w./-])", r"(?![\w.+-])"


def placed_texts(values: Values) -> list[Place]:
    """Return the texts that may name a path."""
    return [place for place in places_in(values) if place.key not in _NO_PATHS]


def map_texts(values: Values, change: Callable[[Place], str]) -> Values:
    """Return the values with each of those texts changed."""
    changed = dict(values)
    for place in placed_texts(values):
        if (text := change(place)) != place.text:
            changed = with_text(changed, place.path, text)
    return changed


def with_own_output(values: Values, path: str) -> Values:
    def fill(place: Place) -> str:
        return OWN_OUTPUT.sub(lambda match: place.written(path, match.start()), place.text)

    return map_texts(values, fill)


def output_of(values: Values) -> str:
    """Return what a complete plan writes for later jobs, or nothing if it does not say."""
    return str(values.get("quantize", {}).get("export_dir") or values.get("output_path") or "")


def workdir_of(values: Values) -> str:
    return absolute(str(values.get("launch", {}).get("workdir") or "."), Path.cwd())


def absolute(path: str, workdir: str | Path) -> str:
    # Links are kept: /home may lead elsewhere on the compute nodes.
    return os.path.normpath(Path(workdir, os.path.expanduser(path)))


def is_within(path: str, folder: str) -> bool:
    return Path(path).is_relative_to(folder)


def paths_named(values: Values) -> set[str]:
    """Return the path that each word of a plan's command or body would be, if it were one."""
    workdir, paths = workdir_of(values), set()
    program: Values = {key: values[key] for key in ("command", "body") if key in values}
    for place in placed_texts(program):
        words = re.split(r"""[\s'";()<>|&]+""", place.text) if place.is_code else [place.text]
        for word in words:
            value = word.rpartition("=")[2]
            if value and not value.startswith("-"):
                paths.add(absolute(value, workdir))
    # The working folder and those above it hold everything, and so say nothing.
    return {path for path in paths if not is_within(workdir, path)}


def names_path(values: Values, path: str) -> bool:
    """Tell whether a plan names this path, or something inside it, other than as its own output."""
    if any(is_within(named, path) for named in paths_named(values)):
        return True
    pattern = re.compile(_BEFORE_A_PATH + re.escape(path) + _AFTER_A_PATH)
    return any(place.key != "output_path" and pattern.search(place.text) for place in placed_texts(values))


def moved(values: Values, old: str, new: str) -> Values:
    """Return the values with one absolute path, and those inside it, changed for another."""
    workdir = workdir_of(values)

    def move(place: Place) -> str:
        option, equals, value = place.text.rpartition("=")
        if place.key == "command" and not place.is_code and value and not value.startswith("-"):
            path = absolute(value, workdir)
            if is_within(path, old) and not (is_within(new, old) and is_within(path, new)):
                return f"{option}{equals}{Path(new, os.path.relpath(path, old))}"
        before, after = ("|".join(map(re.escape, place.spellings(path))) for path in (old, new))
        # Where the new path lies inside the old, a text that already has it stays.
        unless_new = f"(?!{after})" if is_within(new, old) else ""
        pattern = f"{_BEFORE_A_PATH}{unless_new}(?:{before}){_AFTER_A_PATH}"
        return re.sub(pattern, lambda match: place.written(new, match.start()), place.text)

    return values if old == new else map_texts(values, move)


def with_output_followed(values: Values, before: Values) -> Values:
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


def _arguments(values: Values) -> Iterator[tuple[str, str]]:
    """Yield each word of the command as a path, under the option before it or else under its position."""
    words = [str(word) for word in values.get("command", [])]
    for index, word in enumerate(words):
        option, _, value = word.rpartition("=")
        if not option:
            follows_option = index > 0 and words[index - 1].startswith("-")
            option = words[index - 1] if follows_option else str(index)
        if value and not value.startswith("-"):
            yield option, absolute(value, workdir_of(values))
