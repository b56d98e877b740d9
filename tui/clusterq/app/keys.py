"""Every key, under the id by which app.toml remaps it. The part after the dot names the action.

The footer lists them in this order, after those that suit the job, as far as it has room.
The keys of a job's tabs stand in the tabs' own table.
"""

from textual.binding import Binding, BindingType

from clusterq.app.job.tabs import TABS
from clusterq.app.key_spec import KeySpec

_TAB_KEYS = {tab.key_id: tab.key for tab in TABS.values()}
_KEYS_INSIDE_TABS: dict[str, KeySpec] = {}
for _tab in TABS.values():
    _KEYS_INSIDE_TABS.update(_tab.own_keys)

KEYS = {
    "app.cluster": KeySpec("1", "", "Go to Cluster"),
    "app.launch": KeySpec("2", "", "Go to Launch"),
    "app.jobs": KeySpec("3", "", "Go to Jobs"),
    "app.refresh": KeySpec("r", "", "Ask Slurm again now"),
    "app.usage": KeySpec("dollar_sign", "", "Show your priority, fair share, limits and GPU hours"),
    "app.help": KeySpec("question_mark,f1", "help", "Show this screen's keys"),
    "app.quit": KeySpec("q", "quit", "Quit; jobs go on"),
    "move.up": KeySpec("up,k", "", "Up"),
    "move.down": KeySpec("down,j", "", "Down"),
    "move.page_up": KeySpec("pageup,ctrl+b", "", "A page up"),
    "move.page_down": KeySpec("pagedown,ctrl+f", "", "A page down"),
    "move.first": KeySpec("g,home", "", "To the start"),
    "move.last": KeySpec("G,end", "", "To the end; a log is then followed"),
    "sideways.left": KeySpec("left", "", "Left"),
    "sideways.right": KeySpec("right", "", "Right"),
    "cluster.open": KeySpec("enter", "open", "Go to the partition's nodes, or open the node"),
    "cluster.plan": KeySpec("s", "plan a job here", "Start a plan on this partition and GPU type"),
    "cluster.switch": KeySpec(
        "tab,shift+tab,escape", "partitions/nodes", "Switch between partitions and nodes"
    ),
    "cluster.zoom": KeySpec("z", "zoom", "Show nodes by name, or as many as fit"),
    "cluster.shell": KeySpec("exclamation_mark", "shell", "Open a shell in a new allocation here"),
    "launch.edit": KeySpec("enter", "edit", "Edit the field, or take the shape or the start"),
    "launch.submit": KeySpec("s,ctrl+s", "submit", "Check, confirm and submit"),
    "launch.again": KeySpec("e", "last job", "Take the plan of your last job, to submit it again"),
    "launch.adopt": KeySpec("a", "adopt shape", "Adopt the shape that starts soonest"),
    "launch.start_from": KeySpec(
        "t", "template", "Start from a template, a past run or the last unsent plan"
    ),
    "launch.view": KeySpec("v", "script", "Show the script at full size, or the form again"),
    "launch.more": KeySpec("m", "more", "Show every field, or the usual ones"),
    "launch.load": KeySpec("l", "load", "Load a plan or an sbatch script"),
    "launch.save": KeySpec("w", "save", "Save the plan as TOML"),
    "launch.clear": KeySpec("backspace,delete", "", "Put the field back to its default"),
    "launch.copy": KeySpec("y", "", "Copy the script"),
    "stages.submit": KeySpec("s,ctrl+s", "submit", "Check, confirm and submit every stage"),
    "stages.edit": KeySpec("enter,e", "edit", "Edit the plan's text, at this stage"),
    "stages.view": KeySpec("v", "script", "Show the stage's script"),
    "stages.save": KeySpec("w", "save", "Save the plan"),
    "stages.back": KeySpec("escape", "back", "Go back to the form"),
    "compare.back": KeySpec("escape", "back", "Clear the filter, then go back"),
    "compare.sort": KeySpec("o,O", "sort", "Sort by the chosen column; again, the other way"),
    "compare.metric": KeySpec("m", "metric", "Choose the metric to plot"),
    "compare.pin": KeySpec("space", "pin", "Keep the run in the plot, or let it go"),
    "compare.diff": KeySpec("d", "diff", "Show how its code differs from the pinned or first run's"),
    "compare.open": KeySpec("enter", "open", "Open the run"),
    "compare.view": KeySpec("v", "view", "Enlarge the plot, then the table"),
    "compare.filter": KeySpec("slash", "filter", "Filter the runs"),
    "compare.smooth": KeySpec("s", "smooth", "Smooth more, and then not at all"),
    "compare.log_scale": KeySpec("L", "log", "Use a log scale, or not"),
    "compare.details": KeySpec("i", "details", "Show every value of the run, and the notes"),
    "compare.save": KeySpec("w", "csv", "Save the table as CSV"),
    "compare.goal": KeySpec("b", "", "Say whether low or high is best for the plotted metric"),
    "compare.next_metric": KeySpec("right_square_bracket", "", "Plot the next metric"),
    "compare.previous_metric": KeySpec("left_square_bracket", "", "Plot the previous metric"),
    "compare.zoom_in": KeySpec("plus,equals_sign", "", "Show only the later half of the steps"),
    "compare.zoom_out": KeySpec("minus", "", "Show twice as many steps"),
    "diff.next_file": KeySpec("n", "next file", "Go to the next file"),
    "diff.previous_file": KeySpec("N", "previous file", "Go to the previous file"),
    "diff.copy": KeySpec("y", "copy", "Copy the patch"),
    "log.back": KeySpec("escape", "back", "Go back: to the tab that the job opened on, then to the list"),
    **_KEYS_INSIDE_TABS,
    "tab.next": KeySpec("tab", "next tab", "The job's next tab"),
    "tab.previous": KeySpec("shift+tab", "", "The job's previous tab"),
    "jobs.open": KeySpec("enter", "open", "Open the job"),
    "jobs.filter": KeySpec("slash", "filter", "Filter the list"),
    "jobs.plan": KeySpec("s", "new job", "Plan a new job"),
    "job.cancel": KeySpec("c", "cancel", "Cancel, after asking"),
    "job.why": _TAB_KEYS["job.why"],
    "job.shell": KeySpec("exclamation_mark", "shell", "Open a shell inside the job"),
    "jobs.rerun_failed": KeySpec(
        "F", "rerun failed", "Rerun a sweep's failed, hung and diverged runs, or an array's failed tasks"
    ),
    "jobs.select": KeySpec("space", "select", "Select the job, to act on several"),
    "jobs.compare": KeySpec("equals_sign", "compare", "Compare the selected jobs, or a sweep's runs"),
    "jobs.everyone": KeySpec("a", "all users", "Show everyone's jobs, or only yours"),
    "jobs.sort": KeySpec("o", "order", "Sort by the next column"),
    "jobs.columns": KeySpec("C", "columns", "Choose the columns"),
    "jobs.reverse": KeySpec("O", "", "Reverse the order"),
    "jobs.fold": KeySpec("z", "(un)fold", "Unfold or fold an array or a sweep"),
    "jobs.select_all": KeySpec("ctrl+a", "", "Select every job that the filter shows"),
    "jobs.preview": KeySpec("v", "", "Hide or show the details and log below the list"),
    "jobs.clear": KeySpec("escape", "", "Clear the selection, then the filter"),
    "job.resubmit": KeySpec("e", "resubmit", "Edit the run's plan, to submit it again"),
    "job.after": KeySpec("A", "", "Plan a job that starts once this one has succeeded"),
    "job.chain": _TAB_KEYS["job.chain"],
    "job.change": KeySpec("E", "edit", "Change a waiting job in place; it keeps its place in the queue"),
    "job.details": _TAB_KEYS["job.details"],
    "job.hold": KeySpec("h", "", "Hold a job that waits"),
    "job.release": KeySpec("u", "", "Release a held job"),
    "job.requeue": KeySpec("R", "", "Requeue, after asking"),
    "job.copy": KeySpec("y", "", "Copy the job id, or the tab's log path, script or plan"),
    **_TAB_KEYS,
}


def binding(key_id: str, action: str | None = None, *, show: bool = True) -> Binding:
    """Bind a key to the action that its id names, or to another. With `show` off, the footer leaves it out."""
    keys, label, meaning = KEYS[key_id]
    action = action or key_id.partition(".")[2]
    return Binding(keys, action, label or meaning, show=show and bool(label), tooltip=meaning, id=key_id)


def bindings(*groups: str) -> list[BindingType]:
    """Bind the keys whose ids begin with these words, except for those that show a job's tab."""
    return [binding(key_id) for key_id in ids_in(*groups) if key_id not in _TAB_KEYS]


def tab_bindings(name: str) -> list[BindingType]:
    """Bind the keys that work inside one of a job's tabs."""
    return [binding(key_id) for key_id in TABS[name].own_keys]


def ids_in(*groups: str) -> list[str]:
    return [key_id for key_id in KEYS if key_id.partition(".")[0] in groups]
