"""Grouped stacks, the same on the command line and in the app."""

import re
import time
from itertools import groupby

from rich.console import Group, RenderableType
from rich.text import Text

from clusterq.base.text import printable, some_of
from clusterq.base.units import counted, format_duration
from clusterq.telemetry.stacks import StackGroup, Stacks, rank_words
from clusterq_agent.judge import is_library
from clusterq_agent.stack_files import Frame, Stack

_HOSTS_SHOWN = 4
_GROUPS_SHOWN = 12
_INNERMOST_SHOWN = 2
_LIBRARY_FOLDER = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python\d[.\d]*t?)/")


def stacks_view(stacks: Stacks, *, full: bool = False) -> RenderableType:
    """Show each group's main thread. `full` adds every library frame, group and other thread."""
    lines = [_heading(stacks)]
    lines += [Text(printable(note), "yellow") for note in stacks.notes]
    shown = stacks.groups if full else stacks.groups[:_GROUPS_SHOWN]
    for group in shown:
        lines += [Text(), _title(group), *_frames(group.frames, group.own_frame, full)]
        for stack in group.other_threads if full else ():
            lines += [
                Text(f"  another thread of rank {group.ranks[0]}", "italic"),
                *_frames(stack, None, full),
            ]
    if len(shown) < len(stacks.groups):
        lines += [Text(), Text(f"… and {counted(len(stacks.groups) - len(shown), 'more place')}", "dim")]
    return Group(*lines)


def _heading(stacks: Stacks) -> Text:
    ranks = sum(len(group.ranks) for group in stacks.groups)
    words = f"{counted(ranks, 'rank')} at {counted(len(stacks.groups), 'place')}, innermost call first"
    words += f". Taken {time.strftime('%a %H:%M:%S', time.localtime(stacks.taken))}"
    if stacks.stalled_seconds is not None:
        words += f", after standing still for {format_duration(stacks.stalled_seconds)}"
    return Text(f"{words}.", "dim")


def _title(group: StackGroup) -> Text:
    title = Text.assemble((rank_words(group.ranks), "bold red" if group.is_odd else "bold"), " on ")
    title.append(printable(some_of(group.hosts, _HOSTS_SHOWN)))
    if group.is_odd:
        title.append("  the others wait for this", "red")
    if group.note:
        title.append(f"  {group.note}", "dim" if group.state == "answers" else "yellow")
    return title


def _frames(stack: Stack, own: Frame | None, full: bool) -> list[Text]:
    """Return a line for each frame, with long runs of a library's frames folded."""
    lines: list[Text] = []
    for in_library, run in groupby(stack, key=is_library):
        frames = list(run)
        # The call that a rank waits in is worth seeing, and so is the one that the user made.
        kept = _INNERMOST_SHOWN if not lines else 0
        folded = len(frames) - kept - 1
        if in_library and own and not full and folded > 1:
            lines += [_line(frame, False) for frame in frames[:kept]]
            lines.append(Text(f"    … {folded} frames of libraries", "dim"))
            frames = frames[-1:]
        lines += [_line(frame, frame is own) for frame in frames]
    return lines


def _line(frame: Frame, is_marked: bool) -> Text:
    place = printable(f"{_LIBRARY_FOLDER.sub('', frame.file)}:{frame.line}")
    function = printable(frame.function)
    if is_marked:
        return Text.assemble(("  ▶ ", "bold cyan"), (function, "bold"), "  ", (place, "bold cyan"))
    return Text(f"    {function}  {place}", "dim" if is_library(frame) else "")
