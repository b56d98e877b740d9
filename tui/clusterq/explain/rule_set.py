"""The rules in `rules/*.toml`, compiled. Their keys are the fields of `Rule`."""

import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from importlib.resources import files
from typing import Any

import re2

# RE2 tries all patterns in one pass, in time linear in the text, whatever the text is.
_OPTIONS = re2.Options()
_OPTIONS.encoding = re2.Options.Encoding.LATIN1
_OPTIONS.max_mem = 48 * 1024**2
# A rule that leaves these keys out takes them from the first rule of its kind.
_INHERITED = ("summary", "fix", "remedy", "witness")


class Role(StrEnum):
    """A role is what a line says about a failure. Of several on one line, the earliest here counts."""

    HARMLESS = "harmless"  # Only looks like an error.
    STOP = "stop"  # Slurm ended the job.
    CAUSE = "cause"
    TEARDOWN = "teardown"  # A launcher stops ranks, or sums up.
    SYMPTOM = "symptom"  # Names the kind only where no cause is found.
    AFTERMATH = "aftermath"  # Something failed, and this is not it.
    EXCEPTION = "exception"  # Counts where it was raised. Its subject may suggest a kind.
    HINT = "hint"  # Also in healthy logs; counts only towards the kinds that it `explains`.
    MARK = "mark"  # No error: it tells of ranks, hosts or tracebacks.


@dataclass(frozen=True, eq=False)
class Rule:
    kind: str
    role: Role
    # In RE2's syntax, each for one line. They may capture `host`, `rank` and any other name.
    patterns: tuple[str, ...]
    # `{name}` stands for that capture, and `{message}`, if nothing captures it, for the line.
    summary: str = ""
    fix: str = ""
    # A name that `remedy_for`, or the workload, knows.
    remedy: str = ""
    # The kinds that this line tells more exactly.
    explains: tuple[str, ...] = ()
    # A pattern for the exceptions that it explains.
    explains_errors: str = ""
    # A pattern that has to occur shortly before the line.
    after: str = ""
    # A pattern that must not occur in the line, or just before it.
    unless: str = ""
    certain: bool = True
    # A script usually goes on after it, so a later error of another kind comes first.
    carries_on: bool = False
    # The rank that prints it is a bystander.
    witness: bool = False
    # The death of a peer produces it too.
    secondary: bool = False
    # It means nothing once a launcher has begun to stop the job.
    before_teardown: bool = False
    # Of a hint: healthy logs end with it too, so it counts only beside a sign of failure.
    needs_failure: bool = False
    # Of an exception that only wraps another error: "below" or "above", where that one is printed.
    inner: str = ""

    @property
    def quotes_line(self) -> bool:
        """Tell whether the line says something of its own, which the summary quotes."""
        return "{message}" in self.summary


class RuleSet:
    """The patterns of all rules, which RE2 tries together in one pass."""

    def __init__(self, rules: list[Rule]) -> None:
        self.rules = rules
        self.patterns = [(rule, pattern) for rule in rules for pattern in rule.patterns]
        self._set = re2.Set.SearchSet(_OPTIONS)
        for _, pattern in self.patterns:
            self._set.Add(f"(?m){pattern}".encode())
        self._set.Compile()

    def matching(self, text: bytes) -> list[int]:
        """Return the indexes into `patterns` of those that occur in the text."""
        return self._set.Match(text) or []

    def first_of(self, kind: str) -> Rule:
        """Return the kind's first rule, which holds its default summary and fix."""
        return next(rule for rule in self.rules if rule.kind == kind)


@cache
def compiled(pattern: str) -> Any:
    return re2.compile(f"(?m){pattern}".encode(), _OPTIONS)


def whole_text_test(pattern: bytes) -> Callable[[bytes], object]:
    """Return a test of whether the pattern matches a whole text.

    It uses a set of one, which is quicker than a pattern because it does not work out the groups.
    """
    tests = re2.Set.FullMatchSet(_OPTIONS)
    tests.Add(pattern)
    tests.Compile()
    return lambda text: tests.Match(text)


@cache
def rule_set() -> RuleSet:
    """Load the rule files in the order of their names."""
    rules = []
    first_of_kind: dict[str, dict[str, Any]] = {}
    for file in sorted((files(__package__) / "rules").iterdir(), key=lambda file: file.name):
        for entry in tomllib.loads(file.read_text(encoding="utf-8"))["rule"]:
            first = first_of_kind.setdefault(entry["kind"], entry)
            values = {key: first[key] for key in _INHERITED if key in first}
            values.update(entry)
            values["role"] = Role(entry["role"])
            values["patterns"] = tuple(entry["patterns"])
            values["explains"] = tuple(entry.get("explains", ()))
            rules.append(Rule(**values))
    return RuleSet(rules)
