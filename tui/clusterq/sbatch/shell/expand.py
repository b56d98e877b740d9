"""Quotes, variables and word splitting, as far as they can be known before the job runs.

Expansion has two stages, as in bash. First a node of the syntax tree becomes a series of Parts: literal text,
the values of variables that are known, and a mark for each value that is not. Then `words` splits the parts
that stood outside quotes at their blanks and glues the rest together, while `value` only joins them.

A command inside `$( )` is handed back to the walker, so that it is recorded too. Its output is unknown.
"""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from tree_sitter import Node

from clusterq.sbatch.shell.model import (
    FIRST_MARK,
    UNKNOWN_MARK,
    Command,
    Shell,
    TooComplex,
    Trace,
    UnknownValue,
    Variable,
    Word,
    without_marks,
)
from clusterq.sbatch.shell.syntax import Code

_MAX_UNKNOWNS = 60_000
_MAX_INPUTS = 64
_MAX_WRITTEN = 300
# `A=$A$A` thirty times over must not fill the memory.
_MAX_CHARACTERS = 4_000_000

_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_PARAMETER = re.compile(
    r"\$\{?([A-Za-z_]\w*|\d+|[@*?!#$])(\[[@*]])?(?:(:?[-=?+]).*)?}?", re.DOTALL | re.ASCII
)
_ITEM = re.compile(r"\$\{(\w+)\[([^]@*]+)]}", re.ASCII)
_DEFAULT = re.compile(r"""\$\{\w+:?[-=]["']?([\w.-]+)["']?}""", re.ASCII)
_IN_FORMULA = re.compile(r"\$\{(\w+)}|\$?\b([A-Za-z_]\w*)", re.ASCII)
_LONGEST_FORMULA = 300
# The parser is shown no `$NAME`, and misses the others in some here-documents.
_EXPANSION_IN_TEXT = r"|\$[A-Za-z_]\w*|\$\d|\$\{\w+}|`[^`]*`"
_IN_BARE_TEXT = re.compile(r"\\.|^~(?=/|$)|[*?]" + _EXPANSION_IN_TEXT, re.DOTALL | re.ASCII)
_IN_QUOTES = re.compile(r'\\[$`"\\\n]' + _EXPANSION_IN_TEXT, re.ASCII)
_IN_HEREDOC = re.compile(r"\\[$`\\\n]" + _EXPANSION_IN_TEXT, re.ASCII)
# Usually in the environment already, so that assigning them exports them.
_INHERITED = re.compile(r".*PATH|HOME|USER|TMPDIR|SCRATCH|WORK|LANG|SLURM_.*|CUDA_.*")


class Part(NamedTuple):
    word: Word
    # It stood outside quotes, so its blanks part words.
    splits: bool = False
    # The next item of an array.
    starts_word: bool = False


class Expander:
    def __init__(self, trace: Trace, capture: Callable[[Node, Code, Shell], None]) -> None:
        self._trace, self._capture = trace, capture
        self._characters = 0

    def unknown(
        self, written: Word, shell: Shell, name: str = "", inputs: str = "", withheld: bool = False
    ) -> Word:
        """Record a new unknown value, and return its mark."""
        unknowns = self._trace.unknowns
        if len(unknowns) >= _MAX_UNKNOWNS:
            raise TooComplex
        # It keeps its inputs' inputs too, so that one look-up finds all that it depends on.
        marks = UNKNOWN_MARK.findall(inputs + written.text)
        inherited = "".join(unknowns[ord(mark) - FIRST_MARK].inputs for mark in set(marks))
        all_inputs = "".join(dict.fromkeys([*marks, *inherited]))[:_MAX_INPUTS]
        text = self._trace.as_written(written.text[:_MAX_WRITTEN])[:_MAX_WRITTEN]
        unknowns.append(UnknownValue(text, written.line, shell, name, all_inputs, withheld))
        return Word.at(chr(FIRST_MARK + len(unknowns) - 1), written.line)

    def with_details(self, newest: Word, **details: Any) -> Word:
        """Add to what is known about the unknown value that was just made."""
        self._trace.unknowns[-1] = replace(self._trace.unknowns[-1], **details)
        return newest

    def words(self, nodes: Iterable[Node], code: Code, shell: Shell) -> list[Word]:
        """Return the words of a command or an array."""
        # Each field collects the pieces of one word.
        fields: list[list[Word]] = []
        continues_word = False
        previous_end = 0
        for node in nodes:
            # Nodes with only a line continuation between them are one word.
            if code.source.text[previous_end : node.start_byte].replace("\\\n", ""):
                continues_word = False
            previous_end = node.end_byte
            for part in self._counted(self._parts(node, code, shell)):
                for start, stop in _pieces(part):
                    if not continues_word or start > 0 or part.starts_word:
                        fields.append([])
                    fields[-1].append(part.word[start:stop])
                    continues_word = True
                if part.splits and part.word.text[-1:].isspace():
                    continues_word = False
        return [Word.join(field) for field in fields]

    def value(self, node: Node, code: Code, shell: Shell) -> Word:
        """Return the node as one word, unsplit, as in an assignment."""
        return self._joined(self._parts(node, code, shell))

    def heredoc(self, redirect: Node, code: Code, shell: Shell) -> Word:
        """Return a here-document's text, which is expanded unless its delimiter is quoted."""
        by_type = {child.type: child for child in redirect.children}
        body, start = by_type.get("heredoc_body"), by_type.get("heredoc_start")
        if body is None or start is None:
            return Word()
        if re.search(r"""['"\\]""", code.text(start)):
            return code.word(body)
        return self._joined(
            self._quoted_parts(body, body.start_byte, body.end_byte, _IN_HEREDOC, code, shell)
        )

    def _joined(self, parts: Iterable[Part]) -> Word:
        words = []
        for part in self._counted(parts):
            if part.starts_word:
                words.append(Word.at(" ", part.word.line))
            words.append(part.word)
        return Word.join(words)

    def count(self, characters: int) -> None:
        """Count characters towards the limit on all that is expanded."""
        self._characters += characters
        if self._characters > _MAX_CHARACTERS:
            raise TooComplex

    def _counted(self, parts: Iterable[Part]) -> Iterator[Part]:
        for part in parts:
            self.count(len(part.word.text) + 8)
            yield part

    def _parts(self, node: Node, code: Code, shell: Shell) -> Iterator[Part]:
        written = code.word(node)
        if node.type == "raw_string":
            yield Part(written[1:-1])
        elif node.type == "ansi_c_string":
            yield Part(Word.at(_unescape(written.text[2:-1]), written.line))
        elif node.type == "string":
            if written.text == '""':
                yield Part(Word())
            yield from self._quoted_parts(
                node, node.start_byte + 1, node.end_byte - 1, _IN_QUOTES, code, shell
            )
        elif node.type in _EXPANSIONS:
            yield from (part._replace(splits=True) for part in self._expansion(node, code, shell))
        elif node.type in ("concatenation", "command_name", "translated_string"):
            yield from self._concatenation(node, code, shell)
        elif node.named_child_count:
            yield Part(self._unknown_result(node, code, shell))
        else:
            yield from self._text_parts(written, _IN_BARE_TEXT, shell)

    def _concatenation(self, node: Node, code: Code, shell: Shell) -> Iterator[Part]:
        """Yield the parts of a word with several pieces. Bare pieces that touch are read as one text."""
        bare = "".join(code.text(child) if child.type == "word" else "_" for child in node.children)
        # Braces such as {a,b} and {1..4} are not expanded here.
        if re.search(r"\{[^{}]*(,|\.\.)[^{}]*}", bare):
            yield Part(self._unknown_result(node, code, shell))
            return
        start = None
        for child in node.children:
            if child.type in ("word", "$", "number", "variable_name") and not child.child_count:
                start = child.start_byte if start is None else start
                continue
            if start is not None:
                yield from self._text_parts(code.source[start : child.start_byte], _IN_BARE_TEXT, shell)
            start = None
            yield from self._parts(child, code, shell)
        if start is not None:
            yield from self._text_parts(code.source[start : node.end_byte], _IN_BARE_TEXT, shell)

    def _quoted_parts(
        self, node: Node, start: int, end: int, special: re.Pattern[str], code: Code, shell: Shell
    ) -> Iterator[Part]:
        """Yield the parts of a string in double quotes, or of a here-document."""
        for child in node.children:
            if child.type in _EXPANSIONS:
                # The grammar counts the blanks before an expansion as part of it.
                begins = child.end_byte - len(code.text(child).lstrip())
                yield from self._text_parts(code.source[start:begins], special, shell)
                yield from self._expansion(child, code, shell)
                start = child.end_byte
        yield from self._text_parts(code.source[start:end], special, shell)

    def _text_parts(self, written: Word, special: re.Pattern[str], shell: Shell) -> Iterator[Part]:
        """Yield the parts of text that the grammar left whole. `special` finds what is active in it."""
        start = 0
        for match in special.finditer(written.text):
            if match.start() > start:
                yield Part(written[start : match.start()])
            found, start = written[match.start() : match.end()], match.end()
            if found.text[0] == "$":
                parts = self._variable(found.text.strip("${}"), found, shell)
                yield from (part._replace(splits=special is _IN_BARE_TEXT) for part in parts)
            elif found.text.startswith("`#"):
                # The idiom for a comment inside a continued command.
                continue
            elif found.text[0] != "\\":
                # A tilde, a glob or backquotes.
                yield Part(self.unknown(found, shell, "HOME" if found.text == "~" else ""))
            elif found.text != "\\\n":
                yield Part(found[1:])
        if start < len(written.text):
            yield Part(written[start:])

    def _expansion(self, node: Node, code: Code, shell: Shell) -> Iterator[Part]:
        """Yield the parts of `${...}`, `$( )` or `$(( ))`."""
        written = code.word(node)
        written = written[len(written.text) - len(written.text.lstrip()) :]
        item = _ITEM.fullmatch(written.text)
        if item and item[1] in shell.variables:
            array = shell.variables[item[1]]
            yield Part(
                self.with_details(self._unknown_result(node, code, shell), array=array, subscript=item[2])
            )
            return
        parameter = _PARAMETER.fullmatch(written.text)
        if not parameter:
            yield Part(self._unknown_result(node, code, shell))
            return
        # The operator is the `:-` of `${NAME:-default}`, or one like it.
        name, all_items, operator = parameter.groups()
        if not operator:
            yield from self._variable(name, written, shell, every=bool(all_items))
            return
        known = _look_up(name, shell)
        if known and known[0].text and "+" not in operator:
            yield Part(known[0])
            return
        default = _DEFAULT.fullmatch(written.text)
        unknown = self._unknown_result(node, code, shell, name)
        yield Part(self.with_details(unknown, default=default[1] if default else ""))

    def _variable(self, name: str, written: Word, shell: Shell, every: bool = False) -> Iterator[Part]:
        """Yield a variable's value, or with `every` each item of an array."""
        items = _look_up(name, shell)
        if items is None:
            withheld = bool(
                shell.parent and name in shell.parent.variables and not _INHERITED.fullmatch(name)
            )
            yield Part(self.unknown(written, shell, name, withheld=withheld))
        elif name == "*" or "[*]" in written.text:
            yield Part(Word.join(items, " "))
        elif not every and (array := shell.variables.get(name)) and _hides_first_item(array):
            first = self.unknown(written, shell, inputs=array.value.text)
            yield Part(self.with_details(first, array=array, subscript="0"))
        else:
            chosen = items if every or name == "@" else items[:1]
            yield from (Part(item, starts_word=index > 0) for index, item in enumerate(chosen))

    def _unknown_result(self, node: Node, code: Code, shell: Shell, name: str = "") -> Word:
        """Return an unknown value that remembers what went into it, or the text of `$(cat <<END)`."""
        first_unknown = len(self._trace.unknowns)
        commands: list[Command] = []
        if node.type in ("command_substitution", "process_substitution"):
            first_command = len(self._trace.commands)
            self._capture(node, code, shell)
            commands = self._trace.commands[first_command:]
            inputs = [word.text for command in commands for word in command.words]
            if len(commands) == 1 and inputs == ["cat"] and (heredoc := commands[0].heredoc):
                return heredoc[: len(heredoc.text.rstrip("\n"))]
            name = commands[0].words[0].basename if commands and commands[0].words else ""
        else:
            inputs = self._operands(node, code, shell)
        has_default = bool(name) and node.type == "expansion"
        if has_default:
            # With a default, it is no fault that the variable is missing.
            unknowns = self._trace.unknowns
            for index in range(first_unknown, len(unknowns)):
                unknowns[index] = replace(unknowns[index], withheld=False, has_default=True)
        formula = _formula(code.text(node), shell) if node.type == "arithmetic_expansion" else ""
        unknown = self.unknown(code.word(node), shell, name, "".join(inputs))
        return self.with_details(unknown, has_default=has_default, formula=formula, commands=tuple(commands))

    def _operands(self, node: Node, code: Code, shell: Shell) -> list[str]:
        """Return the values of all variables and words inside an expression."""
        values = []
        pending = node.named_children
        while pending:
            child = pending.pop()
            if child.type in ("variable_name", "special_variable_name"):
                name = code.text(child).removeprefix("$") or "$"
                parts = self._variable(name, code.word(child), shell, every=True)
                values.append(self._joined(parts).text)
            elif child.type in (*_EXPANSIONS, "string") or not child.child_count:
                values.append(self.value(child, code, shell).text)
            else:
                pending += child.named_children
        return values


def _pieces(part: Part) -> list[tuple[int, int]]:
    """Return the start and stop of each piece that word splitting leaves of the part."""
    if not part.splits:
        return [(0, len(part.word.text))]
    return [match.span() for match in re.finditer(r"[^ \t\n]+", part.word.text)]


def _hides_first_item(array: Variable) -> bool:
    """Tell whether the running job has yet to split the first item, as in `hosts=($(...))`."""
    return array.may_split and bool(UNKNOWN_MARK.fullmatch(array.value.text))


def _formula(written: str, shell: Shell) -> str:
    """Return the inside of `$(( ))`, with the variables that are known filled in."""

    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        known = _look_up(name, shell)
        return known[0].text[:_LONGEST_FORMULA] if known else name

    if len(written) > _LONGEST_FORMULA:
        return ""
    return _IN_FORMULA.sub(value, written.strip().removeprefix("$").strip("[]"))


def _look_up(name: str, shell: Shell) -> tuple[Word, ...] | None:
    """Return the items of a variable or an argument, or None if the walk does not know it."""
    if shell.arguments is not None and name in ("@", "*"):
        return shell.arguments
    if shell.arguments is not None and name.isdecimal() and len(name) < 4 and int(name):
        return shell.arguments[int(name) - 1 : int(name)]
    return shell.variables[name].items if name in shell.variables else None


def _unescape(text: str) -> str:
    """Return the text that the inside of $'...' stands for."""

    def character(match: re.Match[str]) -> str:
        with suppress(ValueError):
            return without_marks(codecs.decode(match[0], "unicode_escape"))
        return match[0]

    return re.sub(r"""\\(?:[abfnrtv\\'"]|x[0-9a-fA-F]{2}|[0-3][0-7]{2}|u[0-9a-fA-F]{4})""", character, text)
