"""Whether a run that is resubmitted with changes is still the same run of its sweep."""

import re
from contextlib import suppress
from typing import NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.base.findings import Finding
from clusterq.plan.merge import value_at
from clusterq.plan.model import Plan
from clusterq.plan.storage import Values, plan_values, read_values
from clusterq.plan.sweep.expansion import RUN, label_of
from clusterq.plan.sweep.placeholders import fill_in
from clusterq.plan.texts import texts_in
from clusterq.runs.amended_plan import amended_values
from clusterq.runs.group import Member, find_group
from clusterq.runs.record import Run
from clusterq_ptq.spec import run_files

_READ_BY_PROGRAM = ("command", "body", "runtime.env.")


class Varied(NamedTuple):
    """Where a sweep's parameters stand in its plan."""

    plan_keys: dict[str, str]
    # What the program is given, with its placeholders, by dotted key.
    texts: dict[str, str]

    @classmethod
    def of(cls, group_id: str) -> "Varied":
        """Read the sweep's own files. Without them, no change is seen."""
        with suppress(ClusterqError):
            if group := find_group(group_id):
                return cls(group.plan_keys, _texts(read_values(group.folder / run_files.PLAN)))
        return cls({}, {})

    def overridden(self, params: dict[str, str], before: Values, after: Values) -> str | None:
        """Return a parameter that a change to a run's plan has overridden."""
        for name, key in self.plan_keys.items():
            was, now = value_at(before, key), value_at(after, key)
            if now is not None and was is not None and str(now) != str(was):
                return name
        old_texts, new_texts = _texts(before), _texts(after)
        for key, text in self.texts.items():
            for name in params:
                if name in self.plan_keys:
                    continue
                settings = _settings_of(name, params, text, old_texts.get(key, ""))
                if any(setting not in new_texts.get(key, "") for setting in settings):
                    return name
        return None


def member_after(earlier: Run | None, plan: Plan) -> Member | None:
    """Return the place that a new run takes over. It has none if one of its parameters no longer holds."""
    if not earlier or not earlier.group or _why_it_leaves(earlier, plan):
        return None
    return Member.of(earlier)


def check_membership(earlier: Run | None, plan: Plan) -> list[Finding]:
    """Warn if the new run will not take the old one's place in its sweep."""
    if not earlier or not earlier.group:
        return []
    reason = _why_it_leaves(earlier, plan)
    if not reason:
        return []
    message = f"This job will not be part of the sweep {earlier.group}, since {reason}."
    return [Finding("sweep", "warning", message, "The old run keeps its place there.")]


def _why_it_leaves(earlier: Run, plan: Plan) -> str:
    if plan.resources.array:
        return "it is an array"
    name = Varied.of(earlier.group).overridden(earlier.params, amended_values(earlier), plan_values(plan))
    return f"it changes {name}, which the sweep varies" if name else ""


def _settings_of(name: str, params: dict[str, str], template: str, run_text: str) -> list[str]:
    """Return the words by which a run's program is given this parameter, such as ` --lr 1e-4 `."""
    fills = {RUN: label_of(params)} | params
    uses = []
    # A value counts with its option, since another argument may well have the same.
    for use in re.findall(rf"(?:(?<!\S)-[\w.-]+ )?\S*\{{{re.escape(name)}}}\S*", template):
        words = " ".join(fill_in(use, fills).split())
        if f" {words} " in run_text:
            uses.append(f" {words} ")
    # Where it is a whole value, it is set. Inside a longer one it names an output, which may be moved.
    return [use for use in uses if use.endswith((f" {params[name]} ", f"={params[name]} "))] or uses


def _texts(values: Values) -> dict[str, str]:
    """Return each key's words, with one space before and after every word."""
    texts: dict[str, str] = {}
    for key, text in texts_in(values):
        if key.startswith(_READ_BY_PROGRAM):
            texts[key] = texts.get(key, " ") + "".join(f"{word} " for word in text.split())
    return texts
