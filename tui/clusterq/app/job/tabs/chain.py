"""The Chain tab: the jobs before and after this one, and what each waits for."""

from rich.text import Text
from textual.app import ComposeResult

from clusterq.app.background import in_thread
from clusterq.app.job.tab import JobTab, TabHost
from clusterq.app.keys import tab_bindings
from clusterq.app.widgets.row_list import RowList
from clusterq.app.widgets.screens import title
from clusterq.app.widgets.spans import Cell
from clusterq.app.widgets.table import Column
from clusterq.app.widgets.text_pane import TextPane
from clusterq.app.wording import error_view, facts, state_span
from clusterq.base.errors import ClusterqError
from clusterq.runs.tracking import TrackedJob
from clusterq.services.chains.overview import ChainJob, chain_of, jobs_of_chain
from clusterq.views.chain import in_a_word


def _state(item: ChainJob) -> Cell:
    return [state_span(item.standing.speaker.job)] if item.standing.speaker else item.state


_COLUMNS = [
    Column[ChainJob]("Stage", lambda item: item.standing.name, 12, share=1),
    Column[ChainJob]("Job", lambda item: item.standing.job_id, 10, share=1),
    Column[ChainJob]("State", _state, 12),
    Column[ChainJob]("After", lambda item: ", ".join(item.after), 14, share=1, needs=100),
    Column[ChainJob]("Now", in_a_word, 30, share=5),
]


class ChainTab(JobTab):
    HELP = "The jobs before and after this one. Once a job that failed is resubmitted, those after it go on."
    BINDINGS = tab_bindings("chain")

    def __init__(self, job_screen: TabHost) -> None:
        super().__init__(job_screen)
        self._rows = RowList(_COLUMNS, lambda item: item.standing.awaited, id="stages")
        self._about = TextPane(id="about-stage")
        self._rows.when_empty = "Asking Slurm…"
        self._queue_seen: object = None

    def compose(self) -> ComposeResult:
        yield self._rows
        yield self._about

    def reload(self) -> None:
        self._queue_seen = self._states_in_queue()
        # Not called here: a worker that is cancelled before it starts would leave a coroutine unawaited.
        self.run_worker(self._load, exclusive=True)  # type: ignore[arg-type]

    def job_updated(self, before: TrackedJob) -> None:
        """Ask Slurm again only when the app's own read of the queue shows a change."""
        if self._states_in_queue() != self._queue_seen:
            self.reload()

    def _states_in_queue(self) -> object:
        rows = self.app.queue.value.rows if self.app.queue.value else []
        return [(row.tracked.job.id, row.tracked.job.state, row.tracked.job.reason) for row in rows]

    async def _load(self) -> None:
        tracked, is_first = self.tracked, not self._rows.rows
        try:
            jobs = await in_thread(lambda: chain_of(tracked))
        except ClusterqError as error:
            self._rows.when_empty = ""
            self._about.show(error_view(error))
            return
        self._rows.show(jobs)
        for index, item in enumerate(jobs):
            if is_first and tracked.job.parent_id in (item.standing.job_id, *item.earlier_attempts):
                self._rows.move_to(index)

    def on_row_list_moved(self) -> None:
        if item := self._rows.current:
            again = f"It is to be run again: {self.app.key_for('chain.resubmit')} opens its plan."
            needs_the_user = item.standing.is_stuck and item.standing.awaited.origin
            self._about.border_title = title(item.standing.label)
            pairs = [
                ("After", ", ".join(item.after)),
                *(("Waits for", wait) for wait in item.waits_for),
                ("Output", item.output),
                ("Earlier", ", ".join(item.earlier_attempts)),
                ("To go on", needs_the_user and Text(again, "yellow")),
            ]
            self._about.show(facts(pairs))

    def _chosen(self) -> TrackedJob | None:
        return self._rows.current.standing.speaker if self._rows.current else None

    def on_row_list_opened(self) -> None:
        self.action_open()

    def action_open(self) -> None:
        if chosen := self._chosen():
            self.job_screen.attempt(self.app.open_job(chosen))

    def action_resubmit(self) -> None:
        if chosen := self._chosen():
            self.job_screen.attempt(self.job_screen.resubmit(chosen, {}))

    def action_cancel(self) -> None:
        self.job_screen.attempt(self._cancel())

    async def _cancel(self) -> None:
        tracked = self.tracked
        await self.job_screen.control("cancel", await in_thread(lambda: jobs_of_chain(tracked)))
