"""Putting a value into shell code so that it arrives as text, whatever quotes it stands in."""

import re
import shlex

_NEEDS_NO_QUOTES = re.compile(r"[\w@%+=:,./-]+", re.ASCII)
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*(['"\\]?)([\w.-]+)['"]?""")
_PLAIN, _COMMENT, _EXPANDED_TEXT, _LITERAL_TEXT = "(", "#", "<<", "<<'"


def as_shell_text(value: str, code_before: str) -> str:
    """Return what to write after this code for the shell to read the value."""
    if _NEEDS_NO_QUOTES.fullmatch(value):
        return value
    context = _context_after(code_before)
    if context == "'":
        return value.replace("'", "'\\''")
    if context == "$'":
        return re.sub(r"['\\]", r"\\\g<0>", value)
    if context == '"':
        return re.sub(r'["$`\\]', r"\\\g<0>", value)
    if context == _EXPANDED_TEXT:
        return re.sub(r"[$`\\]", r"\\\g<0>", value)
    if context == _LITERAL_TEXT:
        return value
    if context == _COMMENT:
        return value.replace("\n", " ")
    return shlex.quote(value)


def _context_after(code: str) -> str:
    """Return the innermost quote, comment or here-document that is still open at the end of the code."""
    contexts, position = [_PLAIN], 0
    # The here-documents that begin on the next line: the word that ends each, and its kind.
    documents: list[tuple[str, str]] = []
    while position < len(code):
        context, character, step = contexts[-1], code[position], 1
        if context == "'":
            if character == "'":
                contexts.pop()
        elif character == "\\":
            step = 2
        elif context == "$'":
            if character == "'":
                contexts.pop()
        elif code.startswith("$(", position):
            contexts.append(_PLAIN)
            step = 2
        elif context == '"':
            if character == '"':
                contexts.pop()
        elif code.startswith("$'", position):
            contexts.append("$'")
            step = 2
        elif character in "'\"(":
            contexts.append(character)
        elif character == ")" and contexts[1:]:
            contexts.pop()
        elif character == "#" and code[position - 1 : position] in ("", " ", "\t", "\n", ";"):
            if "\n" not in code[position:]:
                return _COMMENT
            step = code.index("\n", position) - position
        elif code.startswith("<<<", position):
            step = 3
        elif (start := _HERE_DOCUMENT.match(code, position)) and not start[2].isdecimal():
            documents.append((start[2], _LITERAL_TEXT if start[1] else _EXPANDED_TEXT))
            step = len(start[0])
        elif character == "\n" and documents:
            word, kind = documents.pop(0)
            end = re.compile(rf"\n\t*{re.escape(word)}(?=\n)").search(code, position)
            if not end:
                return kind
            step = end.end() - position
        position += step
    return contexts[-1]
