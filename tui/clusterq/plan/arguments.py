"""Changing, adding or removing single arguments of a program. Each is found by its name, and keeps its own form."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from typing import NamedTuple

from clusterq.base.errors import BadInput, did_you_mean
from clusterq.base.findings import Finding
from clusterq.plan.command_line import (
    ASSIGNMENT,
    NUMBER,
    SHELL_TOKEN,
    Argument,
    arguments_in,
    in_form_of,
    is_option,
    name_of,
    program_position,
    shell_code_position,
)
from clusterq.plan.secrets import redact

RULE = "argument"


class _Edit(NamedTuple):
    """These words take the place of those from `start` up to `stop`."""

    start: int
    stop: int
    words: list[str]


@dataclass(frozen=True)
class ArgumentChanges:
    # The words after --, which are added just as they are typed.
    typed: Sequence[str] = ()
    # Each is NAME=VALUE or an option. A new NAME takes the form of the program's other arguments.
    named: Sequence[str] = ()
    dropped: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.typed or self.named or self.dropped)


def change_arguments(words: Sequence[str], changes: ArgumentChanges) -> tuple[list[str], list[Finding]]:
    """Return the command or arguments with the changes made, and a note on each. Raise BadInput if one cannot be."""
    if script_at := shell_code_position(words):
        script, notes = change_in_shell(words[script_at], changes)
        return [*words[:script_at], script, *words[script_at + 1 :]], notes
    editor = _Editor(words)
    changed = list(words)
    for edit in editor.edits_for(changes):
        changed[edit.start : edit.stop] = edit.words
    return changed, editor.notes


def change_in_shell(script: str, changes: ArgumentChanges) -> tuple[str, list[Finding]]:
    """Change arguments where they stand in shell code. All the rest of it stays as it is, byte for byte."""
    tokens = [token for token in SHELL_TOKEN.finditer(script) if not token["skipped"]]
    editor = _Editor(["--" if token["end"] else token[0] for token in tokens], is_shell=True)
    for edit in editor.edits_for(changes):
        start, stop = tokens[edit.start].start(), tokens[edit.stop - 1].end()
        script = script[:start] + " ".join(map(_shell_word, edit.words)) + script[stop:]
    return script, editor.notes


def _shell_word(word: str) -> str:
    """Quote a word. Of NAME=VALUE only the value is quoted, or a shell would not take it for an assignment."""
    name, _, value = word.partition("=")
    return f"{name}={shlex.quote(value)}" if name.isidentifier() and value else shlex.quote(word)


@dataclass
class _Editor:
    """Works out the edits on the words as they were, so that no change can shift another."""

    words: Sequence[str]
    # Shell may hold several commands, so nothing can be added, and a repeat is another command's.
    is_shell: bool = False
    notes: list[Finding] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._program_at = 0 if self.is_shell else program_position(self.words)
        self._arguments = []
        for argument in arguments_in(self.words):
            if argument.start < self._program_at and not argument.is_joined:
                # The program is no value of the option before it, as in `python -u train.py`.
                argument = argument._replace(values=argument.values[: self._program_at - argument.start - 1])
            if argument.spelling != "-m" or argument.start >= self._program_at:
                self._arguments.append(argument)

    def edits_for(self, changes: ArgumentChanges) -> list[_Edit]:
        """Return the edits from the last word to the first, which is the order to make them in."""
        by_name: dict[str, list[Argument]] = {}
        for argument in self._wanted(changes):
            by_name.setdefault(argument.name, []).append(argument)
        edits, added = [], []
        for name, wanted in by_name.items():
            found = self._to_change(name) or self._opposite(wanted[0])
            if found and not _sets_another_key(found, wanted):
                edits += self._replace(found, wanted)
            else:
                added += self._add(wanted)
        for name in dict.fromkeys(changes.dropped):
            edits += self._drop(name)
        if added:
            end = self._end_of_options()
            edits.append(_Edit(end, end, added))
        edits.sort(reverse=True)
        for later, earlier in pairwise(edits):
            if earlier.stop > later.start:
                raise BadInput(
                    f"Two changes concern {self._shown(self.words[later.start : later.stop])}.", "Give one."
                )
        return edits

    def _end_of_options(self) -> int:
        """After the program's own --, an option would be taken for a positional argument."""
        follows_a_script = self._program_at or (self.words and self.words[0].endswith(".py"))
        if follows_a_script and "--" in self.words[self._program_at :]:
            return self.words.index("--", self._program_at)
        return len(self.words)

    def _wanted(self, changes: ArgumentChanges) -> Iterator[Argument]:
        yield from self._parse(changes.typed)
        own = [argument for argument in self._arguments if argument.start >= self._program_at]
        takes_options = bool(own) and all(argument.is_option for argument in own)
        for text in changes.named:
            name, space, rest = text.partition(" ")
            words = [name, *rest.split()] if space and "=" not in name else [text]
            if "=" not in words[0] and not words[0].startswith("-"):
                words[0] = f"--{words[0]}"
            for argument in self._parse(words):
                if takes_options and not argument.is_option and not self._named(argument.name):
                    argument = in_form_of(Argument(f"--{argument.spelling}", [], False), argument)
                yield argument

    def _parse(self, words: Sequence[str]) -> list[Argument]:
        assigned = {argument.name for argument in self._arguments if not argument.is_option}
        parsed: list[Argument] = []
        for word in words:
            spelling, equals, value = word.partition("=")
            last = parsed[-1] if parsed and not parsed[-1].is_joined else None
            is_assignment = bool(ASSIGNMENT.fullmatch(word))
            # As in `--tag a=b`, unless the program has an argument a.
            is_value = last and not last.values and name_of(spelling) not in assigned
            if is_option(word) or (is_assignment and not is_value):
                parsed.append(Argument(spelling, [value] if equals else [], bool(equals)))
            elif last:
                last.values.append(word)
            else:
                raise BadInput(
                    f"{self._shown([word])} belongs to no argument.",
                    "Write --NAME VALUE or NAME=VALUE, or give the whole command after --.",
                )
        return parsed

    def _named(self, name: str) -> list[Argument]:
        """Return the program's arguments of that name, or else those of what starts it, such as `python -u`."""
        found = [argument for argument in self._arguments if argument.name == name]
        return [argument for argument in found if argument.start >= self._program_at] or found

    def _to_change(self, name: str) -> list[Argument]:
        """Return those that a new value is for. A single letter is too common to be taken for another program's."""
        found = self._named(name)
        if len(name) > 1:
            return found
        if self.is_shell and len({tuple(argument.values[:1]) for argument in found}) > 1:
            raise BadInput(
                f"The job's shell code has {found[0].spelling} with several values, so which is meant is unclear.",
                "Give the whole command.",
            )
        return [
            argument for argument in found if argument.start >= self._program_at or not argument.is_option
        ]

    def _opposite(self, switch: Argument) -> list[Argument]:
        """Return the --amp that --no-amp replaces, or the other way round."""
        if switch.values:
            return []
        name = switch.name.removeprefix("no-") if switch.name.startswith("no-") else f"no-{switch.name}"
        return [found._replace(values=[]) for found in self._named(name) if not found.is_joined]

    def _replace(self, found: list[Argument], wanted: list[Argument]) -> list[_Edit]:
        first = wanted[0]
        if not first.values and found[0].name == first.name:
            if found[0].is_joined:
                raise BadInput(
                    f"{first.spelling} has no value, and the job had {self._shown(found[0].words)}.",
                    "Give one.",
                )
            # Of `--set a=1`, the assignment is a change by itself.
            if not any(map(ASSIGNMENT.fullmatch, found[0].values)):
                self._tell(f"It has {first.spelling} already.")
            return []
        edits: list[_Edit] = []
        for old in found:
            old = self._with_own_values(old, len(first.values))
            words: list[str] = []
            # The new ones stand where the first stood, and the other repeats go.
            if self.is_shell or not edits:
                for new in wanted:
                    words += in_form_of(old, new).words if new.values else new.words
            edits.append(_Edit(old.start, old.start + len(old.words), words))
            if words == old.words:
                self._tell(f"It has {self._shown(words)} already.")
            elif words:
                self._tell(f"Changed {self._shown(old.words)} to {self._shown(words)}.")
            else:
                self._tell(f"Removed {self._shown(old.words)}.")
        return edits

    def _with_own_values(self, old: Argument, new_count: int) -> Argument:
        """Tell an option's values from the positional arguments after them.

        Its first word is its value. So are further numbers, and further words if several new ones are given.
        """
        numbers = list(takewhile(NUMBER.fullmatch, old.values))
        own = old._replace(values=numbers or (old.values if new_count > 1 else old.values[:1]))
        if kept := old.values[len(own.values) :]:
            message = f"{self._shown(kept)} stays, since it may be no value of {old.spelling}."
            self.notes.append(Finding(RULE, "note", message))
        return own

    def _add(self, wanted: list[Argument]) -> list[str]:
        first = wanted[0]
        if self.is_shell:
            raise BadInput(
                f"The job runs shell code without {first.spelling}, and where to add it cannot be told.",
                f"{self._hint(first.name)}Give the whole command.",
            )
        words = [word for argument in wanted for word in argument.words]
        hint = self._hint(first.name).strip()
        self.notes.append(Finding(RULE, "warning" if hint else "note", f"Added {self._shown(words)}.", hint))
        return words

    def _drop(self, text: str) -> list[_Edit]:
        """Remove an argument by its name, or a word by itself. After `NAME=`, the words that follow stay."""
        found = self._named(name_of(text.removesuffix("=")))
        edits = []
        for old in found:
            is_switch = text.endswith("=") and not old.is_joined
            old = old._replace(values=[]) if is_switch else self._with_own_values(old, 0)
            edits.append(_Edit(old.start, old.start + len(old.words), []))
        if not found:
            places = range(self._program_at + 1, len(self.words))
            edits = [_Edit(at, at + 1, []) for at in places if self.words[at] == text]
        if not edits:
            names = ", ".join(dict.fromkeys(argument.spelling for argument in self._arguments))
            raise BadInput(
                f"The job has no argument {self._shown([text])}.",
                f"{self._hint(name_of(text))}It has {names or 'none with a name'}.",
            )
        for edit in edits:
            self._tell(f"Removed {self._shown(self.words[edit.start : edit.stop])}.")
        return edits

    def _hint(self, name: str) -> str:
        spellings = {argument.name: argument.spelling for argument in self._arguments}
        for known, spelling in spellings.items():
            if known != name and (known.endswith(f".{name}") or did_you_mean(name, [known])):
                return f"Did you mean {spelling}? "
        return ""

    def _tell(self, message: str) -> None:
        self.notes.append(Finding(RULE, "note", message))

    def _shown(self, words: Sequence[str]) -> str:
        return redact(" ".join(words) if self.is_shell else shlex.join(words))


def _sets_another_key(found: list[Argument], wanted: list[Argument]) -> bool:
    """Tell whether it is one more of a repeating option such as `--set a=1`, and no replacement for the others."""
    firsts = [argument.values[0] if argument.values else "" for argument in (*found, *wanted)]
    return all(not argument.is_joined for argument in found) and all(map(ASSIGNMENT.fullmatch, firsts))
