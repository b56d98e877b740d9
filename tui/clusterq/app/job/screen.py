"""One job: a headline, a line of tabs, and the tab in front."""

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from textual.app import ComposeResult

from clusterq.app import wording
from clusterq.app.background import Poller, in_thread
from clusterq.app.job.file_watch import FileWatch
from clusterq.app.job.tab import JobTab, TabHost
from clusterq.app.job.tab_strip import TabStrip
from clusterq.app.job.tabs import TABS, TabSpec, default_tab
from clusterq.app.keys import binding, bindings
from clusterq.app.widgets.bars import Bar
from clusterq.base.text import params_in_words
from clusterq.runs.tracking import TrackedJob
from clusterq.slurm.cluster import Cluster

if TYPE_CHECKING:
    from clusterq.app.job.live import LiveJob

_FILE_POLL_SECONDS = 0.5


class JobScreen(TabHost):
    # The screen gives the focus to the tab in front itself.
    AUTO_FOCUS = ""
    BINDINGS = [  # noqa: RUF012
        binding("log.back"),
        binding("tab.next", "next_tab"),
        binding("tab.previous", "previous_tab"),
        *(binding(tab.key_id, f"toggle_tab('{tab.name}')", show=False) for tab in TABS.values()),
        # The log's keys work from every tab, and lead to the log.
        *(binding(key_id, f"in_log('{key_id}')", show=False) for key_id in TABS["log"].own_keys),
        *bindings("job"),
    ]

    def __init__(self, tracked: TrackedJob, tab: str | None = None, array: Sequence[TrackedJob] = ()) -> None:
        """Open on the named tab, or on the one that suits the job. `array` holds the tasks that Why looks at."""
        super().__init__()
        self._tracked, self.array = tracked, array
        self._asked_for_tab = tab
        self._current = self._home
        self._loaded: dict[str, JobTab] = {}
        self._found: list[str] = []
        self._live: LiveJob | None = None
        self._headline = Bar(id="headline")
        self._strip = TabStrip()

    @property
    def job(self) -> TrackedJob:
        return self._tracked

    @property
    def live(self) -> "LiveJob":
        if self._live is None:
            from clusterq.app.job.live import LiveJob

            self._live = LiveJob(
                self._tracked,
                self._known_nodes,
                self.app.sources.place_in_queue,
                self._is_watching,
                self._live_changed,
            )
            self.run_worker(self._live.run, group="live", exclusive=True)  # type: ignore[arg-type]
        return self._live

    def _known_nodes(self) -> Cluster | None:
        return self.app.gpu_summary.cluster if self.app.gpu_summary else None

    def _is_watching(self) -> bool:
        return self.tab.IS_LIVE and self.tab.is_in_front

    def _live_changed(self) -> None:
        if self._is_watching():
            self.tab.reload()

    @property
    def tab(self) -> JobTab:
        """The tab in front."""
        return self._loaded[self._current]

    @property
    def help_text(self) -> str:
        return f"{self.tab.HELP} A tab's key, pressed again, goes to the log.".strip()

    @property
    def _home(self) -> str:
        """The tab that Escape returns to, before it leaves the screen."""
        return self._asked_for_tab or default_tab(self._tracked)

    def _offered_tabs(self) -> list[TabSpec]:
        suited = [tab for tab in TABS.values() if tab.applies_to(self._tracked)]
        return [tab for tab in suited if not tab.is_found or tab.name in (self._current, *self._found)]

    async def _find_tabs(self) -> None:
        def found() -> list[str]:
            return [tab.name for tab in TABS.values() if tab.is_found and tab.is_found(self._tracked)]

        self._found = await in_thread(found)
        self._draw_header()

    def compose_body(self) -> ComposeResult:
        yield self._headline
        yield self._strip
        yield self._make_tab(self._current)

    def _make_tab(self, name: str) -> JobTab:
        module = import_module(f"clusterq.app.job.tabs.{name}")
        self._loaded[name] = getattr(module, f"{name.title()}Tab")(self)
        return self._loaded[name]

    def on_mount(self) -> None:
        self.show_job(self.app.latest(self._tracked))
        self._bring_to_front()
        self.app.queue_changed.subscribe(self, lambda _: self.call_later(self._queue_read))
        self.run_worker(self._watch_files())
        self.run_worker(self._find_tabs)  # type: ignore[arg-type]

    def on_resize(self) -> None:
        self._draw_header()

    async def _watch_files(self) -> None:
        watch = FileWatch()

        def hurry_if_ahead() -> None:
            if poller.value and not poller.error:
                self.app.queue.hurry()

        poller = Poller(lambda: watch.is_ahead_of_queue(self._tracked), _FILE_POLL_SECONDS, hurry_if_ahead)
        await poller.run()

    async def _queue_read(self) -> None:
        before, was_at_home = self._tracked, self._current == self._home
        self.show_job(self.app.latest(self._tracked))
        if was_at_home and self._current != self._home:
            # A quantization that has just completed goes on from its dashboard to its report.
            await self.show_tab(self._home)
        else:
            self.tab.job_updated(before)

    def show_job(self, tracked: TrackedJob) -> None:
        if self._live and tracked.job.id == self._tracked.job.id:
            self._live.follow(tracked)
        else:
            self.workers.cancel_group(self, "live")
            self._live = None
        before, self._tracked = self._tracked, tracked
        if before.job.state != tracked.job.state:
            self.refresh_bindings()
        self._draw_header()

    def _draw_header(self) -> None:
        job, now = self._tracked.job, self.app.sources.now()
        run = self._tracked.run
        left = [
            (f" Job {job.id}  ", "bold"),
            wording.state_span(job),
            (f"  {job.name}  ", ""),
            (f"{params_in_words(run.params)}  " if run and run.params else "", "cyan"),
            (wording.where_or_why(job, now), "dim"),
        ]
        has_failed = job.has_ended and job.state not in ("COMPLETED", "CANCELLED")
        if has_failed and self._current != "why":
            left.append((f"  {self.app.key_for('job.why')} says why", "yellow"))
        time_used = ""
        # The dashboard has a bar for it.
        if job.elapsed and self._current != "dashboard":
            time_used = f"{wording.brief_duration(job.elapsed)} "
            if job.time_limit:
                time_used += f"of {wording.brief_duration(job.time_limit)} "
        self._headline.show(left, [(time_used, "dim")])
        self._strip.show_tabs(self._offered_tabs(), self._current)

    async def show_tab(self, name: str) -> JobTab:
        if name != self._current:
            with self.app.batch_update():
                self.tab.display = False
                self._current = name
                if name not in self._loaded:
                    await self.mount(self._make_tab(name))
                self._draw_header()
                self._bring_to_front()
        return self._loaded[name]

    def _bring_to_front(self) -> None:
        self.tab.display = True
        # A tab's own keys work only while the focus is inside it.
        focusable = (widget for widget in self.tab.query("*") if widget.can_focus)
        self.set_focus(next(focusable, None))
        self.tab.came_to_front()

    def refresh_asked(self) -> None:
        if self.tab.IS_LIVE:
            self.live.hurry()
        self.tab.reload()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        """Turn off the key of a tab that this job lacks, and a key that app.toml gives to something else."""
        if action == "toggle_tab":
            tab = TABS[str(parameters[0])]
            return tab.applies_to(self._tracked) and bool(self.app.key_for(tab.key_id))
        if action == "next_tab":
            return bool(self.app.key_for("tab.next"))
        if action == "previous_tab":
            return bool(self.app.key_for("tab.previous"))
        return True

    async def on_tab_strip_clicked(self, event: TabStrip.Clicked) -> None:
        await self.show_tab(event.tab_name)

    async def action_toggle_tab(self, name: str) -> None:
        await self.show_tab("log" if name == self._current else name)

    async def action_next_tab(self) -> None:
        await self._step(1)

    async def action_previous_tab(self) -> None:
        await self._step(-1)

    async def _step(self, step: int) -> None:
        names = [tab.name for tab in self._offered_tabs()]
        await self.show_tab(names[(names.index(self._current) + step) % len(names)])

    async def action_in_log(self, key_id: str) -> None:
        log = await self.show_tab("log")
        await log.run_action(key_id.removeprefix("log."))

    async def action_back(self) -> None:
        if self._current != self._home:
            await self.show_tab(self._home)
        elif self.is_active:
            self.app.pop_screen()

    def action_copy(self) -> None:
        text, name = self.tab.to_copy()
        self.app.copy_to_clipboard(text)
        self.app.notify(f"Copied {name}")
