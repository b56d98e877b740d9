"""A diagnosis for people, the same on the command line and in the app."""

import time

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from clusterq.base.text import printable
from clusterq.base.units import format_duration
from clusterq.explain.diagnosis import UNKNOWN, Diagnosis


def diagnosis_view(found: Diagnosis) -> RenderableType:
    if found.kind is None:
        notes = [Text(printable(note)) for note in found.notes]
        return Group(Text(printable(found.summary), "green"), *notes)
    style = "bold yellow" if found.will_start or found.kind == UNKNOWN else "bold red"
    doubt = "" if found.certain or found.kind == UNKNOWN else " (likely)"
    rows = Table.grid(padding=(0, 2))
    rows.add_column(style="bold", no_wrap=True)
    rows.add_column(overflow="fold")
    where = []
    if found.rank is not None:
        where.append(f"rank {found.rank}")
    if found.host:
        where.append(found.host)
    log = str(found.location.path) if found.location else ""
    for heading, lines, line_style in (
        ("Where", [" on ".join(where)], ""),
        ("Evidence", [line.text.strip() for line in found.evidence], "cyan"),
        ("Log", [log], "dim"),
        ("Note", list(found.notes), ""),
        ("Start", [_start(found)], ""),
        ("Fix", [found.fix], ""),
    ):
        if any(lines):
            rows.add_row(heading, Text("\n".join(map(printable, lines)), line_style))
    return Group(Text.assemble((f"{found.kind}{doubt}: ", style), printable(found.summary)), rows)


def _start(found: Diagnosis) -> str:
    if found.will_start is None:
        return ""
    if not found.will_start:
        return "Not until something is changed."
    if found.start is None:
        return "Slurm has no estimate yet."
    if found.start <= time.time() + 1:
        return "Any moment now, by Slurm's estimate."
    wait = format_duration(found.start - time.time())
    return f"About {time.strftime('%a %H:%M', time.localtime(found.start))}, in {wait}, by Slurm's estimate."
