"""The question before some of a sweep's runs are run again, and the dialog that changes them first."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

from rich.console import RenderableType
from rich.text import Text
from textual.binding import Binding, BindingType

from clusterq.app.background import in_thread
from clusterq.app.widgets.dialogs import Alternatives
from clusterq.app.widgets.fields_dialog import FieldsDialog, field, words_in
from clusterq.base.errors import BadInput
from clusterq.base.findings import errors_in
from clusterq.plan.arguments import ArgumentChanges
from clusterq.plan.flag_values import flags_as_values
from clusterq.plan.storage import Values
from clusterq.services.sweeps.rerun import SweepRerun

# Each field's label and hint.
_FIELDS = {
    "arguments": ("Set arguments", "such as --batch-size 8 --bf16"),
    "dropped": ("Drop arguments", "by their names"),
    "time": ("Time limit", "as before"),
    "mem": ("Memory", "as before"),
    "partition": ("Partition", "as before"),
    "gpu_type": ("GPU type", "as before"),
}


@dataclass(frozen=True)
class TypedChanges:
    """What stands in the fields. An empty one leaves each run as it was."""

    arguments: str = ""
    dropped: str = ""
    time: str = ""
    mem: str = ""
    partition: str = ""
    gpu_type: str = ""

    def read(self) -> tuple[Values, ArgumentChanges]:
        resources = {
            "time": self.time,
            "mem": self.mem,
            "partition": self.partition,
            "gpu_type": self.gpu_type,
        }
        values = flags_as_values({f"resources.{name}": text for name, text in resources.items() if text})
        words, dropped = words_in(self.arguments), words_in(self.dropped)
        if words and words[0].startswith("-"):
            return values, ArgumentChanges(typed=words, dropped=dropped)
        return values, ArgumentChanges(named=words, dropped=dropped)


CheckRerun = Callable[[TypedChanges], SweepRerun]


class RerunQuestion(Alternatives[Literal["yes", "force", "replace", "only ended", "more time", "change"]]):
    """An alert may be wrong, so a run that goes on is cancelled by no key that is pressed out of habit."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "choose('yes')", "yes"),
        Binding("F", "choose('force')", "submit all the same"),
        Binding("R", "choose('replace')", "cancel and rerun"),
        Binding("o", "choose('only ended')", "only the ended"),
        Binding("t", "choose('more time')", "more time"),
        Binding("e", "choose('change')", "change"),
        Binding("escape,n,q", "close", "no"),
    ]

    def __init__(self, heading: str, content: RenderableType, rerun: SweepRerun) -> None:
        super().__init__(heading, content)
        assert rerun.checked.sweep
        has_errors, cancels = bool(errors_in(rerun.checked.findings)), bool(rerun.replaced)
        self._offered = {
            "yes": not cancels and not has_errors,
            "force": not cancels and has_errors,
            "replace": cancels and not has_errors,
            "only ended": cancels and len(rerun.replaced) < rerun.checked.sweep.size,
            "more time": bool(rerun.more_time),
            "change": True,
        }

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return self._offered[str(parameters[0])] if action == "choose" else True


class RerunChanges(FieldsDialog[tuple[TypedChanges, SweepRerun]]):
    """It answers with what was typed, and the rerun that has been checked with it."""

    def __init__(self, heading: str, typed: TypedChanges, check: CheckRerun) -> None:
        self._check = check
        self._inputs = {
            name: field(getattr(typed, name), hint, f"rerun-{name}") for name, (_, hint) in _FIELDS.items()
        }
        super().__init__(
            heading,
            Text("Each run keeps its place in the sweep, and all that you leave empty."),
            {_FIELDS[name][0]: each for name, each in self._inputs.items()},
            "",
        )

    async def work(self) -> None:
        typed = TypedChanges(**{name: each.value.strip() for name, each in self._inputs.items()})
        try:
            self.answer((typed, await in_thread(partial(self._check, typed))))
        except BadInput as error:
            raise _in_own_words(error) from error


def _in_own_words(error: BadInput) -> BadInput:
    """Name fields, and no flags of `resubmit`. Any other option in the text is the user's program's."""
    cause, fix = error.cause, error.fix
    for name, (label, _) in _FIELDS.items():
        cause = cause.replace(f"The plan: resources.{name}", f"“{label}”")
    if "--sweep" in fix:
        fix = "For other values, resubmit one run, or the whole sweep."
    return BadInput(cause, fix)
