"""The Details tab: what Slurm says of the job, and its command, request and environment."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from clusterq.app.job.panes import request
from clusterq.app.job.record_facts import job_facts
from clusterq.app.job.tab import TextTab
from clusterq.app.widgets.table import WIDE
from clusterq.app.wording import facts
from clusterq.runs.tracking import TrackedJob
from clusterq.views.usage import job_view


class DetailsTab(TextTab):
    HELP = "What Slurm says of the job, where its files are, and its command, request and environment."

    def read(self, tracked: TrackedJob) -> RenderableType:
        plan = request.plan_of(tracked)
        restarts = ("restarts", request.restarts_in_words(tracked, plan))
        known = job_facts(tracked, self.app.sources.now())
        asked = [*request.request_facts(tracked, plan), restarts]
        left = _sections({"Job": known, "Command": request.command_facts(tracked, plan)})
        right = _sections({"Request": asked, "Environment": request.environment_facts(plan)})
        if tracked.job.state == "PENDING" and (report := self.app.sources.place_in_queue(tracked.job)):
            left = Group(left, "", job_view(report))
        if self.app.size.width < WIDE:
            return Group(left, "", right)
        columns = Table.grid(padding=(0, 4), expand=True)
        columns.add_column(ratio=1)
        columns.add_column(ratio=1)
        columns.add_row(left, right)
        return columns

    def job_updated(self, before: TrackedJob) -> None:
        """Follow every read of the queue, since the time used goes on."""
        self.reload()


def _sections(sections: dict[str, request.Facts]) -> RenderableType:
    parts: list[RenderableType] = []
    for heading, pairs in sections.items():
        if any(value for _, value in pairs):
            parts += [Text(heading, "bold blue"), facts(pairs), ""]
    return Group(*parts[:-1])
