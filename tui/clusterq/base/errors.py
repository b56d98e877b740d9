"""Errors that users are meant to see. Each names a cause and a fix, and carries its exit status."""

from collections.abc import Iterable
from difflib import get_close_matches


class ClusterqError(Exception):
    exit_status = 1

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause} {fix}".strip())
        self.cause = cause
        self.fix = fix


class BadInput(ClusterqError):
    exit_status = 2


class SlurmUnreachable(ClusterqError):
    exit_status = 3


class Interrupted(ClusterqError):
    exit_status = 130


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to put in front of a fix, or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower_case, n=1)
    return f"Did you mean {by_lower_case[close[0]]}? " if close else ""
