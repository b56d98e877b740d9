"""Handing the terminal to a shell, in a job or in a new allocation, and taking it back afterwards."""

import signal
import time
from collections.abc import Callable

from rich.console import Console

from clusterq.app.background import in_thread
from clusterq.app.base_app import BaseApp
from clusterq.app.launch.choices import values_for
from clusterq.app.widgets.choice import Choice
from clusterq.app.widgets.picker import Picker
from clusterq.base.errors import ClusterqError
from clusterq.base.findings import errors_in
from clusterq.base.units import counted, format_duration
from clusterq.plan.merge import nest, stack
from clusterq.plan.profile import load_profile
from clusterq.runs.lookup import refresh
from clusterq.runs.tracking import TrackedJob
from clusterq.services.gpus import PartitionGpus
from clusterq.services.planning import Planner
from clusterq.services.shell.allocation import allocate_and_enter, allocation_values
from clusterq.services.shell.session import Session
from clusterq.services.shell.signals import Endings, Signalled
from clusterq.services.shell.target import require_enterable
from clusterq.slurm.cluster import Node
from clusterq.slurm.nodelist import expand_nodelist
from clusterq.views.shell import ConsoleProgress

_HOURS = (1, 2, 4, 8, 24)
# Nobody leaves a shell this soon, so it could not be opened.
_AT_ONCE_SECONDS = 1.0


class _Progress(ConsoleProgress):
    """It keeps the warnings, since the app's screen soon covers them."""

    def __init__(self) -> None:
        super().__init__(Console(markup=False, highlight=False, emoji=False, stderr=True))
        self.warnings: list[str] = []
        self.entered = 0.0

    def done_waiting(self) -> None:
        super().done_waiting()
        self.entered = time.monotonic()

    def warn(self, message: str) -> None:
        super().warn(message)
        self.warnings.append(message)


async def enter_job(app: BaseApp, shown: TrackedJob) -> None:
    tracked = shown
    if not shown.job.has_ended:
        # The list may be seconds old.
        tracked = (await in_thread(lambda: refresh(shown, shown.job.id)))[0]
    require_enterable(tracked)
    nodes, node = expand_nodelist(tracked.job.nodelist), None
    if len(nodes) > 1:
        choices = [Choice(name, name, f"node {number}") for number, name in enumerate(nodes)]
        node = await app.push_screen_wait(
            Picker(f"A shell in job {tracked.job.id}, on", choices, open_ended=False)
        )
        if node is None:
            return
    _lend_terminal(app, lambda progress, _: Session(progress, node).enter(tracked))


async def allocate(app: BaseApp, row: PartitionGpus, node: Node | None) -> None:
    """Ask for the GPUs and the time, and open a shell on that partition, or on that node of it."""
    where = node.name if node else row.partition.name
    asked = {"resources.gpus_per_node": "0", "resources.nodes": "1"}
    if node:
        asked["resources.nodelist"] = node.name
    if row.gpu_type:
        choices = _gpu_choices(row, [node] if node else list(row.counts.nodes))
        gpus = await app.push_screen_wait(Picker(f"A shell on {where}, with", choices, open_ended=False))
        if gpus is None:
            return
        asked["resources.gpus_per_node"] = gpus
    limit = await app.push_screen_wait(
        Picker(f"A shell on {where}, for", _time_choices(row), open_ended=True)
    )
    if limit is None:
        return
    asked["resources.time"] = limit
    if asked["resources.gpus_per_node"] == "0":
        asked["resources.gpu_type"] = ""

    values = allocation_values(stack(values_for(row), nest(asked)))
    planner = await in_thread(lambda: Planner(load_profile(None)))
    checked = await in_thread(lambda: planner.check(values))
    if errors := errors_in(checked.findings):
        raise ClusterqError(errors[0].message, errors[0].fix)

    def work(progress: _Progress, endings: Endings) -> int:
        for finding in checked.findings:
            progress.note(f"{finding.severity}: {finding.message} {finding.fix}")
        return allocate_and_enter(planner, checked, Session(progress), endings)

    _lend_terminal(app, work)


def _gpu_choices(row: PartitionGpus, nodes: list[Node]) -> list[Choice]:
    most = max(node.total_gpus(row.gpu_type) for node in nodes)
    free = max(node.free_gpus(row.gpu_type) for node in nodes)
    choices = []
    for count in range(1, most + 1):
        choices.append(
            Choice(str(count), counted(count, "GPU"), "free now" if count <= free else "has to wait")
        )
    return [*choices, Choice("0", "No GPU")]


def _time_choices(row: PartitionGpus) -> list[Choice]:
    longest = row.partition.max_seconds
    allowed = [hours for hours in _HOURS if not longest or hours * 3600 <= longest]
    choices = [Choice(f"{hours}h", counted(hours, "hour")) for hours in allowed]
    if longest and longest not in [hours * 3600 for hours in allowed]:
        choices.append(Choice(format_duration(longest), format_duration(longest), "the partition's limit"))
    return choices


def _lend_terminal(app: BaseApp, work: Callable[[_Progress, Endings], int]) -> None:
    """Run the work on the app's own thread, so that the app neither draws nor asks Slurm meanwhile."""
    outcome: int | Exception | Signalled
    with app.suspend():
        progress = _Progress()
        # Textual takes the terminal back only if nothing is raised here.
        try:
            with Endings() as endings:
                outcome = work(progress, endings)
        except (Exception, Signalled) as error:
            outcome = error
    app.queue.hurry()
    for warning in progress.warnings:
        app.notify(warning, severity="warning", timeout=10)
    if isinstance(outcome, Signalled):
        if outcome.number in (signal.SIGHUP, signal.SIGTERM):
            # It was meant for the app too.
            signal.raise_signal(outcome.number)
    elif isinstance(outcome, Exception):
        raise outcome
    elif outcome and time.monotonic() - progress.entered < _AT_ONCE_SECONDS:
        raise ClusterqError(
            f"The shell ended at once, with status {outcome}.", "Quit the app to see what it said."
        )
