"""The app as its screens see it: the latest data from Slurm, and the ways to other screens.

Screens import this class, and `ClusterqApp` imports the screens, so there is no circle.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from textual.screen import Screen

from clusterq.app.polling import SlurmPolling
from clusterq.app.settings import Settings
from clusterq.app.sources import Sources
from clusterq.app.terminal_app import TerminalApp
from clusterq.runs.tracking import TrackedJob
from clusterq.services.gpus import GpuSummary, PartitionGpus

if TYPE_CHECKING:
    from clusterq.app.launch.rerun import Rerun


class BaseApp(TerminalApp):
    def __init__(self, sources: Sources, settings: Settings) -> None:
        super().__init__(settings)
        self.sources = sources
        self.polling = SlurmPolling(self, sources)
        self.queue, self.queue_changed = self.polling.queue, self.polling.queue_changed
        self.cluster, self.cluster_changed = self.polling.cluster, self.polling.cluster_changed

    def latest(self, tracked: TrackedJob) -> TrackedJob:
        """Return the job as the last read of the queue had it, or as it is given if that read lacks it."""
        found = self.queue.value.find(tracked) if self.queue.value else None
        return found or tracked

    def expect(self, *references: str) -> None:
        """Look for these jobs or sweeps, which were just submitted, and announce their ends."""
        for reference in references:
            self.sources.job_feed.expect(reference)
        self.queue.hurry()

    @property
    def gpu_summary(self) -> GpuSummary | None:
        """What the last read of the nodes found, if there has been one."""
        return self.cluster.value.gpus if self.cluster.value else None

    async def go_to(self, mode: str) -> Screen[Any]:
        """Close what lies over the present mode, and return the new mode's screen, even if a key has left it."""
        raise NotImplementedError

    async def open_job(
        self, tracked: TrackedJob, tab: str | None = None, array: Sequence[TrackedJob] = ()
    ) -> None:
        """Open a job's screen over the list, whose cursor is then on that job."""
        raise NotImplementedError

    async def open_sweep(self, tracked: TrackedJob) -> None:
        """Show the list, with the cursor on this run's sweep, unfolded."""
        raise NotImplementedError

    async def open_form(self, partition: PartitionGpus | None = None) -> None:
        """Open the form, ready for what the plan still lacks, and on this partition and GPU type if one is given."""
        raise NotImplementedError

    async def open_form_after(self, values: dict[str, Any]) -> None:
        """Open the form with these values, which name the jobs to come after."""
        raise NotImplementedError

    async def open_rerun(self, rerun: "Rerun", changes: dict[str, Any], *, submit: bool = False) -> None:
        """Open the form on an earlier run's plan, with these changes. `submit` goes on to the confirmation."""
        raise NotImplementedError
