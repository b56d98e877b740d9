"""Preparing a frozen shell script to be run in its original's place.

Bash gets the text from the copy, with the original's name as $0. Three things in the text have to follow:
BASH_SOURCE has to name the original, a file that is sourced has to come from the copy too, and a PYTHONPATH that
is set afresh has to keep the hook. No line is added, so errors have the right numbers.
"""

import re
import zlib
from shlex import quote

# $(...) with one more inside, as in "$(cd "$(dirname "$0")" && pwd)".
_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*\)"
_WORD = rf"""(?:{_SUBSTITUTION}|"(?:{_SUBSTITUTION}|(?!\$\()[^"\\])*"|'[^']*'|[^\s"'\\;&|()<>`])+"""
_SOURCE = re.compile(rf"((?:^|;|&&|\bthen)\s*(?:source|\.) +)(?!-)({_WORD})(?=\s|;|$)", re.MULTILINE)
_FRESH_PYTHON_PATH = re.compile(r"""((?:^|[\s;(])PYTHONPATH=)(?!\S*\$\{?PYTHONPATH)(?=[^\s;])(?!""|'')""")
_STRING_OR_COMMENT = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?:^|\s)#.*""")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-? *["'\\]?([A-Za-z_]\w*)""")


def sets_python_path_afresh(shell: str) -> bool:
    return bool(_FRESH_PYTHON_PATH.search(shell))


def sources(shell: str) -> bool:
    return bool(_SOURCE.search(shell))


def _quote_left_open(line: str) -> str:
    rest = _STRING_OR_COMMENT.sub("", line)
    return next((character for character in rest if character in "'\""), "")


def _source_frozen(match: "re.Match[str]") -> str:
    # Between quotes, it is for some other shell, which may lack the function.
    before = match.string[: match.start(2)]
    is_quoted = before.count('"') % 2 or before.count("'") % 2
    is_environment = re.search(r"/activate|conda\.sh|^/etc/|bashrc", match.group(2))
    if is_quoted or is_environment:
        return match.group(0)
    # A shell that lacks it all the same gets the path as it was written.
    path = match.group(2)
    return f'{match.group(1)}"$(clusterq_frozen_script {path} 2> /dev/null || echo {path})"'


def in_place_of(original: str, text: str) -> str:
    """Return the text as it is run. `original` is the script's absolute path, if it is a file."""
    # Each script has a variable of its own, since its functions may be called from another.
    variable = f"clusterq_source_{zlib.crc32(original.encode(errors='replace')):08x}"
    lines, ends_with = [], ""
    open_quote = ""
    for line in text.split("\n"):
        is_document = bool(ends_with)
        if is_document:
            # A here-document is text for some other program.
            ends_with = "" if line.strip() == ends_with else ends_with
        elif open_quote:
            # So is a string that spans lines, where quotes of ours would end it.
            open_quote = _quote_left_open(open_quote + line)
        else:
            open_quote = _quote_left_open(line)
            document = _HERE_DOCUMENT.search(line)
            ends_with = document.group(1) if document else ""
            line = _SOURCE.sub(_source_frozen, line)
            line = _FRESH_PYTHON_PATH.sub(r"\1${CLUSTERQ_CODE:+$CLUSTERQ_CODE/.clusterq:}", line)
        if original and not is_document:
            line = re.sub(r"(\$\{?)BASH_SOURCE\b", rf"\1{variable}", line)
        lines.append(line)
    changed = "\n".join(lines)
    if variable not in changed:
        return changed
    return f"{variable}=${{clusterq_main:-{quote(original)}}}; clusterq_main=; {changed}"
