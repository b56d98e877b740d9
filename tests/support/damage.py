"""Ways to damage a stored file, and the commands that read it, run in this process."""

import io
import json
import math
import os
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from typing import NamedTuple

import typer

from clusterq.base.errors import ClusterqError
from clusterq.cli.main import cli


def _with_leaves(change):
    """Return a damage that keeps the keys of each JSON record, and its format, and changes every other value."""

    def changed(value):
        if isinstance(value, dict):
            return {key: item if key == "format" else changed(item) for key, item in value.items()}
        return [changed(item) for item in value] if isinstance(value, list) else change(value)

    def damage(content):
        lines = [content] if content.startswith(b"{\n") else content.splitlines()
        try:
            return "".join(json.dumps(changed(json.loads(line))) + "\n" for line in lines if line).encode()
        except ValueError:
            return content

    return damage


def _numbers_as(other):
    return _with_leaves(lambda value: other if isinstance(value, int | float) else value)


CONTENTS = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "not UTF-8": lambda content: content[: len(content) // 2] + b"\xff\xfe",
    "a list": lambda content: b"[1]\n",
    "no fields": lambda content: b'{"format": 1}\n',
    "texts as numbers": _with_leaves(lambda value: 7 if isinstance(value, str) else value),
    "numbers as texts": _numbers_as("x"),
    "NaN": _numbers_as(math.nan),
    "nulls": _with_leaves(lambda value: None),
}
PLACES = {
    "missing": lambda path: None,
    "a directory": lambda path: path.mkdir(),
    "unreadable": lambda path: path.touch(mode=0),
}
DAMAGES = [*CONTENTS, *PLACES]


@contextmanager
def damaged(path, damage):
    """Yield whether that changes the file. It is whole again afterwards."""
    content = path.read_bytes()
    kept = path.rename(path.with_name(f".{path.name}.kept"))
    if damage in PLACES:
        PLACES[damage](path)
    else:
        path.write_bytes(CONTENTS[damage](content))
    try:
        yield damage in PLACES or path.read_bytes() != content
    finally:
        if path.is_dir():
            path.rmdir()
        kept.replace(path)


class Answer(NamedTuple):
    stdout: str
    stderr: str
    refusal: str
    opened: set


_opened = []


@cache
def _command():
    sys.addaudithook(
        lambda event, values: _opened[-1].add(values[0]) if event == "open" and _opened else None
    )
    return typer.main.get_command(cli)


def answer(*arguments):
    """Run a command. Any error but one with a cause and a fix is raised."""
    command, stdout, stderr, refusal = (
        _command(),
        io.TextIOWrapper(io.BytesIO(), errors="replace"),
        io.StringIO(),
        "",
    )
    _opened.append(set())
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            command.main(list(map(str, arguments)), standalone_mode=False)
    except ClusterqError as error:
        refusal = error.cause
    finally:
        opened = {os.path.realpath(path) for path in _opened.pop() if isinstance(path, str | os.PathLike)}
    stdout.seek(0)
    found = Answer(stdout.read(), stderr.getvalue(), refusal, opened)
    if "--json" in arguments and found.stdout:
        json.dumps(json.loads(found.stdout), allow_nan=False)
    return found
