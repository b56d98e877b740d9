"""Whether a run that is resubmitted with changes is still the same run of its sweep."""

import re
from contextlib import suppress

from clusterq.base.errors import ClusterqError
from clusterq.plan.model import Plan
from clusterq.plan.secrets import texts_in
from clusterq.plan.storage import Values, plan_values
from clusterq.runs.amended_plan import amended_values
from clusterq.runs.group import Member, find_group
from clusterq.runs.record import Run

_READ_BY_PROGRAM = ("command", "body")


def member_after(earlier: Run | None, plan: Plan) -> Member | None:
    """Return the place that a new run takes over. It has none if one of its parameters no longer holds."""
    if not earlier or not earlier.group or plan.resources.array:
        return None
    plan_keys: dict[str, str] = {}
    with suppress(ClusterqError):
        group = find_group(earlier.group)
        plan_keys = group.plan_keys if group else {}
    has_changed = changed_parameter(earlier.params, amended_values(earlier), plan_values(plan), plan_keys)
    return None if has_changed else Member.of(earlier)


def changed_parameter(
    params: dict[str, str], before: Values, after: Values, plan_keys: dict[str, str]
) -> str | None:
    """Return a parameter that a change to a run's plan has overridden."""
    for name, value in params.items():
        if name in plan_keys:
            was, now = (_at(values, plan_keys[name]) for values in (before, after))
            if now is not None and was is not None and str(now) != str(was):
                return name
            continue
        # A value that stands in fewer places than before has been replaced.
        word = re.compile(rf"(?<![A-Za-z0-9.]){re.escape(value)}(?![A-Za-z0-9]|\.\d)")
        old_texts, new_texts = _texts(before), _texts(after)
        for key in old_texts.keys() & new_texts.keys():
            if value and len(word.findall(new_texts[key])) < len(word.findall(old_texts[key])):
                return name
    return None


def _at(values: Values, dotted_key: str) -> object:
    found: object = values
    for name in dotted_key.split("."):
        found = found.get(name) if isinstance(found, dict) else None
    return found


def _texts(values: Values) -> dict[str, str]:
    texts: dict[str, str] = {}
    for key, text in texts_in(values):
        if key in _READ_BY_PROGRAM or key.startswith("runtime.env."):
            texts[key] = f"{texts.get(key, '')} {text}"
    return texts
