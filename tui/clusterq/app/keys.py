"""Every key, under the id by which app.toml remaps it. The part after the dot names the action.

The footer lists them in this order, as far as it has room.
"""

from collections.abc import Mapping
from itertools import combinations

from textual.binding import Binding, BindingType
from textual.keys import format_key

# Id: keys, the word in the footer (none for keys that only help lists), and what help says.
KEYS = {
    "app.cluster": ("1", "", "Go to Cluster"),
    "app.launch": ("2", "", "Go to Launch"),
    "app.jobs": ("3", "", "Go to Jobs"),
    "app.refresh": ("r", "", "Ask Slurm again now"),
    "app.help": ("question_mark,f1", "help", "Show this screen's keys"),
    "app.quit": ("q", "quit", "Quit; jobs go on"),
    "move.up": ("up,k", "", "Up"),
    "move.down": ("down,j", "", "Down"),
    "move.page_up": ("pageup,ctrl+b", "", "A page up"),
    "move.page_down": ("pagedown,ctrl+f", "", "A page down"),
    "move.first": ("g,home", "", "To the start"),
    "move.last": ("G,end", "", "To the end; a log is then followed"),
    "sideways.left": ("left", "", "Left"),
    "sideways.right": ("right", "", "Right"),
    "cluster.open": ("enter", "open", "Go to the partition's nodes, or open the node"),
    "cluster.plan": ("s", "plan a job here", "Start a plan on this partition and GPU type"),
    "cluster.switch": ("tab,shift+tab,escape", "partitions/nodes", "Switch between partitions and nodes"),
    "cluster.zoom": ("z", "zoom", "Show nodes by name, or as many as fit"),
    "launch.edit": ("enter", "edit", "Edit the field, or adopt the shape"),
    "launch.submit": ("s,ctrl+s", "submit", "Check, confirm and submit"),
    "launch.adopt": ("a", "adopt shape", "Adopt the shape that starts soonest"),
    "launch.start_from": ("t", "template", "Start from a template, a past run or the last unsent plan"),
    "launch.view": ("v", "script", "Show the script at full size, or the form again"),
    "launch.more": ("m", "more", "Show every field, or the usual ones"),
    "launch.load": ("l", "load", "Load a plan or an sbatch script"),
    "launch.save": ("w", "save", "Save the plan as TOML"),
    "launch.clear": ("backspace,delete", "", "Put the field back to its default"),
    "launch.copy": ("y", "", "Copy the script"),
    "log.back": ("escape", "back", "Go back"),
    "log.report": ("v", "report", "Switch between the log and a quantization's report"),
    "log.search": ("slash", "search", "Search; lower case matches either case"),
    "log.next": ("n", "", "The next match"),
    "log.previous": ("N", "", "The previous match"),
    "log.ranks": ("f", "ranks", "Show only some ranks or nodes"),
    "log.stream": ("o", "stderr", "Switch between stdout and stderr"),
    "log.wrap": ("w", "wrap", "Wrap long lines, or not"),
    "log.fold": ("z", "fold", "Fold lines that ranks repeat, or not"),
    "jobs.open": ("enter", "log", "Open the job's log"),
    "jobs.filter": ("slash", "filter", "Filter the list"),
    "jobs.plan": ("s", "new job", "Plan a new job"),
    "job.cancel": ("c", "cancel", "Cancel, after asking"),
    "job.why": ("d", "why", "Diagnose why the job waits or failed"),
    "jobs.select": ("space", "select", "Select the job, to act on several"),
    "jobs.everyone": ("a", "all users", "Show everyone's jobs, or only yours"),
    "jobs.sort": ("o", "order", "Sort by the next column"),
    "jobs.reverse": ("O", "", "Reverse the order"),
    "jobs.fold": ("z", "", "Unfold or fold an array"),
    "jobs.select_all": ("ctrl+a", "", "Select every job that the filter shows"),
    "jobs.preview": ("v", "", "Hide or show the details and log below the list"),
    "jobs.clear": ("escape", "", "Clear the selection, then the filter"),
    "job.resubmit": ("e", "resubmit", "Edit the run's plan, to submit it again"),
    "job.details": ("i", "details", "Show all that Slurm says of the job"),
    "job.hold": ("h", "", "Hold a job that waits"),
    "job.release": ("u", "", "Release a held job"),
    "job.requeue": ("R", "", "Requeue, after asking"),
    "job.copy": ("y", "", "Copy the job id; in a log, the file's path"),
    "why.evidence": ("enter", "show in the log", "Jump to the evidence in the log"),
    "why.remedy": ("s", "resubmit with the fix", "Resubmit with the remedy"),
}
_ON_ONE_SCREEN = (
    ("app", "move", "sideways", "cluster"),
    ("app", "move", "launch"),
    ("app", "move", "jobs", "job"),
    ("app", "move", "sideways", "log", "job"),
)


def bindings(*groups: str) -> list[BindingType]:
    return [
        Binding(keys, action, label or meaning, show=bool(label), tooltip=meaning, id=f"{group}.{action}")
        for wanted in groups
        for name, (keys, label, meaning) in KEYS.items()
        for group, action in [name.split(".")]
        if group == wanted
    ]


def clashes(remapped: Mapping[str, str]) -> list[str]:
    """A sentence for each key that has come to mean two things on one screen."""

    def keys_of(name: str) -> set[str]:
        return {format_key(key) for key in remapped.get(name, KEYS[name][0]).split(",")}

    found = {}
    for groups in _ON_ONE_SCREEN:
        names = [name for name in KEYS if name.partition(".")[0] in groups]
        for first, second in combinations(names, 2):
            if {first, second} & remapped.keys() and (both := keys_of(first) & keys_of(second)):
                found[first, second] = (
                    f"{min(both)!r} is the key of both {first} and {second}; remap one in app.toml."
                )
    return list(found.values())
