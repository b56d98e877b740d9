"""A program's arguments as names and values, so that `--lr 1e-4`, `--lr=1e-4` and `lr=1e-4` are one setting."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath

PROGRAM = "program"
# The text that follows -c.
CODE = "inline_code"
# The value of a flag that takes none.
GIVEN = "true"

_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
# Hydra puts + or ~ before some.
_ASSIGNMENT = re.compile(r"[+~]{0,2}([A-Za-z_][\w./@-]*)=(.*)", re.DOTALL)
_INTERPRETER = re.compile(r"python[\d.]*|(?:ba|z)?sh")
_VARIABLE = re.compile(r"\$\{?(\w+)(?::?-[^}]*)?\}?")
_SEPARATOR = re.compile(r"--|[|&;<>()]+")


def of_command(command: Sequence[str]) -> dict[str, str]:
    """Return the program, its named arguments, and the others as arg1, arg2 and so on."""
    words = list(command)
    if words[1:] and _INTERPRETER.fullmatch(PurePath(words[0]).name):
        interpreter = words.pop(0)
        if words[0] == "-c" and words[1:]:
            is_shell = interpreter.endswith("sh")
            code = of_shell(words[1]) if is_shell else {}
            program = {PROGRAM: f"{PurePath(interpreter).name} -c", CODE: words[1]}
            return program | code | _parsed(words[2:], numbered=True)
        if words[0] == "-u":
            words.pop(0)
    if words[:1] == ["-m"]:
        words.pop(0)
    return {PROGRAM: words[0], **_parsed(words[1:], numbered=True)} if words else {}


def of_shell(script: str, arguments: Sequence[str] = ()) -> dict[str, str]:
    """Return the variables that a script sets, and the named arguments of its commands."""
    settings = {f"arg{number}": word for number, word in enumerate(arguments, 1)}
    # A script that takes flags hands them on, as "$@".
    if any(_FLAG.fullmatch(word) or _ASSIGNMENT.fullmatch(word) for word in arguments):
        return of_shell(script) | _parsed(arguments, numbered=True)
    passed_on = set()
    for line in script.replace("\\\n", " ").splitlines():
        with suppress(ValueError):
            lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            for name, value in _parsed(list(lexer), numbered=False).items():
                # `--lr $LR` takes the place of LR, so that it meets the lr of a run without a script.
                if variable := _VARIABLE.fullmatch(value):
                    source = f"arg{variable[1]}" if variable[1].isdecimal() else variable[1]
                    if source in settings and source != name:
                        settings[name] = settings[source]
                        passed_on.add(source)
                elif "$" not in value:
                    settings[name] = value
    return {name: value for name, value in settings.items() if name not in passed_on}


def _parsed(words: Sequence[str], *, numbered: bool) -> dict[str, str]:
    """Give each word to the flag before it, as argparse does for a list. A repeated flag has all its values."""
    values: dict[str, list[str]] = {}
    open_flag, unnamed = "", 0
    for word in words:
        named = _FLAG.fullmatch(word) or _ASSIGNMENT.fullmatch(word)
        if named:
            name = named[1].replace("-", "_")
            its_values = values.setdefault(name, [])
            open_flag = name if named[2] is None else ""
            if named[2] is not None:
                its_values.append(named[2])
        elif _SEPARATOR.fullmatch(word):
            open_flag = ""
        elif open_flag:
            values[open_flag].append(word)
        elif numbered:
            unnamed += 1
            values[f"arg{unnamed}"] = [word]
    return {name: " ".join(its_values) if its_values else GIVEN for name, its_values in values.items()}
