"""A plan while it is being typed: text for each field, kept as it is even when it is wrong."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

from clusterq.app.launch.fields import USUAL, WORKLOAD, Field, plan_fields
from clusterq.base.files import write_atomically
from clusterq.plan.merge import nest
from clusterq.plan.model import WORKLOADS, Plan
from clusterq.plan.secrets import hide_credentials, is_credential, lift_secrets, redact
from clusterq.plan.storage import Values, to_toml
from clusterq.plan.sweep.expansion import MAX_RUNNING, SWEEP
from clusterq.services.plan_of_run import COMMIT_KEYS

_MODEL = "quantize.model"
_GPUS, _SHAPE = "resources.gpus", ("resources.nodes", "resources.gpus_per_node")
# What a workload cannot do without, what stands in for it in the preview, and what to tell the user.
NEEDS = {
    "quantize": (_MODEL, "MODEL", "Name the model: a hub id or a folder."),
    "serve": ("serve.model", "MODEL", "Name the export: its folder, or a hub id."),
    "evaluate": ("evaluate.model", "MODEL", "Name the export: its folder, or a hub id."),
    "jupyter": ("jupyter.folder", ".", "Name the folder that Jupyter shows; a dot is this one."),
    "tensorboard": ("tensorboard.logdir", ".", "Name the folder of event files; a dot is this one."),
    "command": ("command", "COMMAND", "Give the command to run."),
    "body": ("body", "# Your shell goes here.", "Write the shell to run."),
}
# A plan that still holds this is not submitted.
TOKEN_GAP = "<fill in: the token>"
# NAME=VALUE, where the value may be quoted as in a shell, and a quote may still be open.
_ASSIGNMENT = re.compile(r"""(\w+)=((?:"[^"]*"?|'[^']*'?|\\.|\S)+)""")


@dataclass(frozen=True)
class PlanForm:
    """It is immutable, so that a check on another thread sees one state of it."""

    workload: str = "quantize"
    # Fields of the other workloads stay here, for when the user changes back.
    texts: dict[str, str] = field(default_factory=dict)
    # The texts that it started with. The commits among them belong to the model among them.
    started_with: dict[str, str] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, values: Values) -> Self:
        workload = next((name for name in WORKLOADS if values.get(name) not in (None, "", [])), "quantize")
        texts = {key: field_of(key).as_text(value) for key, value in flattened(values)}
        filled = {key: text for key, text in texts.items() if text}
        return cls(workload, filled, started_with=filled)

    def text(self, key: str) -> str:
        return self.workload if key == WORKLOAD else self.texts.get(key, "")

    def with_text(self, key: str, text: str) -> Self:
        if key == WORKLOAD:
            return replace(self, workload=text or "quantize")
        texts = {**self.texts, key: text}
        if key == _MODEL:
            texts |= self._commits_for(text)
        return replace(self, texts={key: text for key, text in texts.items() if text.strip()})

    def _commits_for(self, model: str) -> dict[str, str]:
        """Clear the first model's commits when another is named, and bring them back when it is named again."""
        first = self.started_with.get(_MODEL)
        was_first, is_first = self.text(_MODEL).strip() == first, model.strip() == first
        if was_first == is_first:
            return {}
        changes = {}
        for key in COMMIT_KEYS:
            pinned = self.started_with.get(key, "")
            # What the user typed there stays.
            if self.text(key) in ("", pinned):
                changes[key] = pinned if is_first else ""
        return changes

    def with_values(self, values: Values) -> Self:
        form = self
        for key, value in flattened(values):
            form = form.with_text(key, "" if value == "" else field_of(key).as_text(value))
        return form

    def with_gpus_settled(self, key: str) -> Self:
        """Return the form without the count of GPUs that this field's has just replaced, as a later flag would."""
        if not all(map(self.text, (_GPUS, *_SHAPE))) or key not in (_GPUS, *_SHAPE):
            return self
        return self.with_values(nest(dict.fromkeys(_SHAPE if key == _GPUS else [_GPUS], "")))

    def fields(self, *, everything: bool = False, also: Container[str] = ()) -> list[Field]:
        """Return the fields to show: the usual ones, any that has been filled, and `also` these."""
        unknown = [field_of(key) for key in self.texts if key not in plan_fields()]
        shown = []
        for item in [*plan_fields().values(), *unknown]:
            is_wanted = everything or item.key in USUAL or item.key in also or self._says_something(item.key)
            if is_wanted and self._applies(item.key):
                shown.append(item)
        return shown

    def _says_something(self, key: str) -> bool:
        """A run's plan spells out every key, also those that nobody has ever set."""
        text = self.texts.get(key)
        is_as_ever = text == self.started_with.get(key) == _unset_texts().get(key)
        return text is not None and not is_as_ever

    def _applies(self, key: str) -> bool:
        if key == MAX_RUNNING:
            return SWEEP in self.texts
        table = key.partition(".")[0]
        return table not in WORKLOADS or table == self.workload

    @property
    def main_key(self) -> str:
        """The key that says what the job runs, such as its command or its model."""
        return NEEDS.get(self.workload, ("",))[0]

    @property
    def missing(self) -> str | None:
        """The key that has to be filled before anything can be checked."""
        key = self.main_key
        return key if key and key not in self.texts else None

    def values(self) -> Values:
        """Return the plan's values, or raise BadInput for a text that cannot be parsed."""
        given = {key: field_of(key).parse(text) for key, text in self.texts.items() if self._applies(key)}
        if self.workload == "comm_test" and not any(key.startswith("comm_test.") for key in given):
            given["comm_test.device"] = "cuda"
        return nest(given)

    def shown(self, key: str) -> str:
        """Return the field's text, without the tokens in it."""
        text = self.text(key)
        if key == "runtime.env":
            text = _ASSIGNMENT.sub(_hide_if_credential, text)
        return redact(text) if len(text) > 11 else text

    def save(self, path: Path) -> None:
        """Write a private file. A credential's variable is passed on by name; elsewhere it leaves a gap to fill."""
        values = self.values()
        lifted, secrets = lift_secrets(values)
        if secrets:
            # Only these two are taken over, since lifting also drops the removals of a profile's values.
            values["runtime"] |= {key: lifted["runtime"][key] for key in ("env", "pass_env")}
        text = hide_credentials(to_toml(_with_numbers(values)), secrets, mark=TOKEN_GAP)
        write_atomically(path, text, private=True)


@cache
def _unset_texts() -> dict[str, str]:
    """Return what the keys that every plan has hold while they are not set."""
    return PlanForm.of(Plan(command=["true"]).model_dump(exclude_none=True, exclude={"command"})).texts


def _hide_if_credential(assignment: re.Match[str]) -> str:
    name, value = assignment.groups()
    return f"{name}=[hidden]" if is_credential(name, value) else assignment[0]


def field_of(key: str) -> Field:
    return plan_fields().get(key) or Field(key, key, "Unknown keys", help="No plan has this key. Clear it.")


def flattened(values: Values, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and f"{prefix}{name}" not in ("runtime.env", SWEEP):
            yield from flattened(value, f"{prefix}{name}.")
        elif value not in ("", []) or prefix or name not in WORKLOADS:
            yield f"{prefix}{name}", value


def _with_numbers(values: Values) -> Values:
    def typed(key: str, value: Any) -> Any:
        is_whole = field_of(key).kind == "number" and re.fullmatch(r"\d{1,18}", value, re.ASCII)
        return int(value) if is_whole else value

    return nest({key: typed(key, value) for key, value in flattened(values)})
