"""The tabs of a job's screen. Each is a row here and a module beside this one.

This table is read at start-up, for the keys. A tab's module is imported when the tab is first shown.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from clusterq.app.key_spec import KeySpec
from clusterq.runs.tracking import TrackedJob


class TabSpec(NamedTuple):
    name: str  # The tab `log` has the title "Log", and is the class `LogTab` in `log.py`.
    key_id: str  # How app.toml remaps the key that shows the tab. A new one is `tab.NAME`.
    key: KeySpec
    applies_to: Callable[[TrackedJob], bool] = lambda _: True
    # Keys that work inside the tab, by id. The id `log.wrap` runs the tab's `action_wrap`.
    own_keys: Mapping[str, KeySpec] = {}
    # For a screen that has no room for every tab's name.
    short_title: str = ""
    # A further test of whether the line of tabs lists it, which may read the disk. Its key works regardless.
    is_found: Callable[[TrackedJob], bool] | None = None


def is_quantization(tracked: TrackedJob) -> bool:
    return tracked.run is not None and tracked.run.workload == "quantize"


def _is_server(tracked: TrackedJob) -> bool:
    return tracked.run is not None and tracked.run.workload in ("serve", "jupyter", "tensorboard")


def _prints_metrics(tracked: TrackedJob) -> bool:
    return not is_quantization(tracked)


def _has_run(tracked: TrackedJob) -> bool:
    return tracked.run is not None


def has_plan(tracked: TrackedJob) -> bool:
    return tracked.run is not None and tracked.run.workload != "script"


def _is_in_chain(tracked: TrackedJob) -> bool:
    from clusterq.runs.chain_links import is_in_chain

    return tracked.run is not None and is_in_chain(tracked.run)


_LOG_KEYS = {
    "log.search": KeySpec("slash", "search", "Search the log; lower case matches either case"),
    "log.next": KeySpec("n", "", "The next match"),
    "log.previous": KeySpec("N", "", "The previous match"),
    "log.ranks": KeySpec("f", "ranks", "Show only some ranks or nodes"),
    "log.stream": KeySpec("o", "stderr", "Switch between stdout and stderr"),
    "log.wrap": KeySpec("w", "wrap", "Wrap long lines, or not"),
    "log.fold": KeySpec("z", "fold", "Fold lines that ranks repeat, or not"),
}
_WHY_KEYS = {
    "why.evidence": KeySpec("enter", "show in the log", "Jump to the evidence in the log"),
    "why.remedy": KeySpec("s", "apply the fix", "Edit the job in place with the remedy, or resubmit it"),
}
_DASHBOARD_KEYS = {
    "dashboard.adopt": KeySpec("a", "ask for that next time", "Open the plan with the advised request"),
    "dashboard.sample": KeySpec("s", "sample", "Sample a job that has no agent"),
    "dashboard.next_task": KeySpec("right_square_bracket", "next task", "Show the array's next task"),
    "dashboard.previous_task": KeySpec("left_square_bracket", "", "Show the array's previous task"),
}
_METRICS_KEYS = {
    "metrics.enlarge": KeySpec("enter", "one/all", "Show the chosen curve alone, or all of them"),
    "metrics.zoom_in": KeySpec("plus,equals_sign", "zoom", "Show half as many steps"),
    "metrics.zoom_out": KeySpec("minus", "out", "Show twice as many steps"),
    "metrics.log_scale": KeySpec("L", "log scale", "Use a log scale, or not"),
    "metrics.smooth": KeySpec("s", "smooth", "Smooth more, and then not at all"),
}
_RESOURCES_KEYS = {"resources.sample": _DASHBOARD_KEYS["dashboard.sample"]}
_STACKS_KEYS = {
    "stacks.gather": KeySpec("s", "gather again", "Gather the stacks again"),
    "stacks.full": KeySpec("enter", "all frames", "Show every frame, or only the telling ones"),
}
_CHAIN_KEYS = {
    "chain.open": KeySpec("enter", "open", "Open the chosen job"),
    "chain.resubmit": KeySpec("e", "resubmit", "Edit the chosen job's plan, to submit it again"),
    "chain.cancel": KeySpec("X", "cancel all", "Cancel the whole chain, after asking"),
}
_CODE_KEYS = {
    "code.packages": KeySpec("enter", "diff/packages", "Show the packages, or the uncommitted changes"),
    "code.resubmit_same": KeySpec("s", "resubmit this code", "Resubmit with this code, not today's"),
}
_CONNECT_KEYS = {"connect.link": KeySpec("enter", "copy the link", "Copy the server's address with its key")}
_ROWS = (
    TabSpec(
        "dashboard",
        "tab.progress",
        KeySpec("p", "", "Show the dashboard, with the job's progress"),
        own_keys=_DASHBOARD_KEYS,
        short_title="Dash",
    ),
    TabSpec("report", "log.report", KeySpec("v", "", "Show a quantization's report"), is_quantization),
    TabSpec(
        "connect",
        "tab.connect",
        KeySpec("T", "", "Show the tunnel to the job's server"),
        _is_server,
        _CONNECT_KEYS,
    ),
    TabSpec("log", "tab.log", KeySpec("l", "", "Show the log"), own_keys=_LOG_KEYS),
    TabSpec("metrics", "tab.metrics", KeySpec("m", "", "Show every metric"), _prints_metrics, _METRICS_KEYS),
    TabSpec(
        "resources",
        "tab.resources",
        KeySpec("U", "", "Show what the job uses"),
        own_keys=_RESOURCES_KEYS,
        short_title="Use",
    ),
    TabSpec("stacks", "tab.stacks", KeySpec("S", "", "Gather every rank's stack"), own_keys=_STACKS_KEYS),
    TabSpec(
        "why", "job.why", KeySpec("d", "why", "Diagnose why the job waits or failed"), own_keys=_WHY_KEYS
    ),
    TabSpec(
        "chain",
        "job.chain",
        KeySpec("K", "", "Show the job's chain"),
        own_keys=_CHAIN_KEYS,
        is_found=_is_in_chain,
    ),
    TabSpec("details", "job.details", KeySpec("i", "details", "Show all that Slurm says of the job")),
    TabSpec("script", "tab.script", KeySpec("b", "", "Show the batch script")),
    TabSpec(
        "code", "tab.code", KeySpec("V", "", "Show the code: commit, diff and packages"), _has_run, _CODE_KEYS
    ),
    TabSpec("plan", "tab.plan", KeySpec("t", "", "Show the plan, as TOML"), has_plan),
)
TABS = {tab.name: tab for tab in _ROWS}


def default_tab(tracked: TrackedJob) -> str:
    """Return the name of the tab that a job opens on."""
    if _is_server(tracked) and tracked.job.state == "RUNNING":
        return "connect"
    has_report = is_quantization(tracked) and tracked.job.state == "COMPLETED"
    return "report" if has_report else "dashboard"
