"""Priority, fair share, limits and GPU hours for people, the same on the command line and in the app."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from clusterq.base.text import printable
from clusterq.base.units import counted, format_duration
from clusterq.slurm.priority import factor_name
from clusterq.views.meters import meter

if TYPE_CHECKING:
    from clusterq.services.queue_place import Place, QueueReport
    from clusterq.services.usage import UsageReport

_BAR = 16
_MOST_JOBS = 12

Cell = str | Text


def _table(rows: Sequence[Sequence[Cell]], headings: Sequence[str] = (), right: Sequence[int] = ()) -> Table:
    """Lay out rows. The columns at the indexes in `right` hold numbers."""
    table = Table.grid(padding=(0, 2))
    for index in range(len(headings or rows[0])):
        table.add_column(justify="right" if index in right else "left", overflow="fold")
    if headings:
        table.add_row(*(Text(heading, "dim") for heading in headings))
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    return table


def _bar(fraction: float, style: str) -> Text:
    return Text.assemble(*meter(fraction, _BAR, style), no_wrap=True, overflow="crop")


def _with_note(tables: list[Table], note: str | None) -> RenderableType:
    return Group(*tables, *([Text(printable(note), "dim")] if note else []))


def priority_view(report: "QueueReport") -> RenderableType:
    """Draw one job's place, and each factor against the most that any can give."""
    if not report.places:
        return Text("It no longer waits.", "dim")
    place = report.places[0]
    facts: list[list[Cell]] = [
        [Text("place", "dim"), Text(printable(place.in_words()), "bold")],
        [Text("priority", "dim"), str(place.priority)],
    ]
    tables = [_table(facts)]
    most = max((max(factor.weight or 0, abs(factor.points)) for factor in place.factors.values()), default=1)
    rows: list[list[Cell]] = []
    for name, (points, weight) in place.factors.items():
        bar = _bar(abs(points) / most, "red" if points < 0 else "blue")
        rows.append(
            [Text(factor_name(name), "dim"), str(points), bar, Text(f"of {weight}" if weight else "", "dim")]
        )
    if rows:
        tables.append(_table(rows, right=[1]))
    return _with_note(tables, report.notes.get("priority"))


def shares_view(report: "QueueReport") -> RenderableType:
    rows: list[list[Cell]] = []
    for share in report.shares:
        account = f"{share.account} in {share.partition}" if share.partition else share.account
        about = ""
        if share.account_shares is not None and share.account_usage is not None:
            about = f"the account has {share.account_shares:.0%} of the shares, {share.account_usage:.0%} of the use"
        bar = _bar(share.factor, "green" if share.factor >= 0.5 else "yellow")
        rows.append([account, f"{share.factor:.2f}", bar, Text(about, "dim")])
    return _with_note([_table(rows)] if rows else [], report.notes.get("shares"))


def limits_view(report: "QueueReport") -> RenderableType:
    rows: list[list[Cell]] = []
    for limit in report.limits:
        bar, words = Text(), limit.words
        if limit.used is not None:
            is_full = limit.used >= limit.limit
            bar = _bar(1 if is_full else limit.used / limit.limit, "red" if is_full else "green")
            words = f"{limit.used} of {words}"
        rows.append([limit.owner, words, Text(limit.setting, "dim"), bar])
    return _with_note([_table(rows)] if rows else [], report.notes.get("limits"))


def line_view(place: "Place", row_count: int) -> RenderableType:
    """List the jobs in line, with this one in bold. Where not all fit, those just ahead of it go first."""
    if not place.around:
        return Text("No job waits for its turn here.", "dim")
    # The row of the last job that is not behind this one.
    own = sum(number <= (place.place or 0) for number, _ in place.around) - 1
    first = max(min(own + 3, len(place.around)) - row_count, 0) if row_count > 2 else max(own, 0)
    rows: list[list[Cell]] = []
    for index, (number, job) in list(enumerate(place.around))[first : first + row_count]:
        cells = [str(number), job.id, job.user, job.nodes, job.time_limit, str(job.priority)]
        rows.append(
            [Text(printable(cell), "bold yellow" if index == own else "", no_wrap=True) for cell in cells]
        )
    return _table(rows, ["place", "job", "user", "nodes", "limit", "priority"], right=[0, 3, 4, 5])


def ending_view(report: "QueueReport", now: float, row_count: int) -> RenderableType:
    rows: list[list[Cell]] = []
    for job in report.ending[:row_count]:
        cells = [format_duration(max(job.ends - now, 0) // 60 * 60)[:-3], job.id, job.user, job.nodelist]
        rows.append([Text(printable(cell), no_wrap=True, overflow="ellipsis") for cell in cells])
    if not rows:
        return Text("No job that you can see runs here.", "dim")
    return _table(rows, ["left", "job", "user", "nodes"], right=[0])


def _waiting_view(report: "QueueReport") -> RenderableType:
    places: list[Place] = report.places[:_MOST_JOBS]
    if not places:
        return Text("No job of yours waits.", "dim")
    names = list(dict.fromkeys(name for place in places for name in place.factors))
    rows = []
    for place in places:
        points = [str(place.factors[name].points) if name in place.factors else "" for name in names]
        rows.append([place.job.id, place.job.name, place.in_words(), str(place.priority), *points])
    headings = ["job", "name", "place", "priority", *map(factor_name, names)]
    notes = [report.notes.get("priority", "")]
    if len(report.places) > len(places):
        notes.insert(0, f"And {len(report.places) - len(places)} more.")
    return _with_note([_table(rows, headings, range(3, len(headings)))], " ".join(notes).strip())


def _hours_view(report: "UsageReport") -> RenderableType:
    most = max(month.gpu_hours for month in report.months) or 1
    rows: list[list[Cell]] = []
    for month in report.months:
        about = counted(len(month.job_ids), "job") if month.job_ids else ""
        if len(month.hours_by_account) > 1:
            accounts = sorted(month.hours_by_account.items(), key=lambda item: -item[1])
            about += ": " + ", ".join(f"{name or 'unknown'} {_hours(hours)}" for name, hours in accounts)
        rows.append(
            [
                month.name,
                _hours(month.gpu_hours),
                _bar(month.gpu_hours / most, "blue"),
                Text(printable(about), "dim"),
            ]
        )
    return _with_note([_table(rows, right=[1])], report.hours_note)


def _hours(hours: float) -> str:
    if 0 < hours < 0.005:
        return "<0.01"
    return f"{hours:.2f}" if 0 < hours < 10 else f"{hours:,.0f}"


def _sections(sections: dict[str, RenderableType]) -> RenderableType:
    parts: list[RenderableType] = []
    for heading, content in sections.items():
        parts += [Text(heading, "bold blue"), content, ""]
    return Group(*parts[:-1])


def job_view(report: "QueueReport") -> RenderableType:
    return _sections(
        {"Priority": priority_view(report), "Fair share": shares_view(report), "Limits": limits_view(report)}
    )


def usage_view(report: "UsageReport") -> RenderableType:
    (running, gpus), (waiting, wanted) = report.count("RUNNING"), report.count("PENDING")
    now = f"Running: {counted(running, 'job')} on {counted(gpus, 'GPU')}."
    now += f" Waiting: {counted(waiting, 'job')} for {counted(wanted, 'GPU')}."
    sections = {
        "Priority": _waiting_view(report.queue),
        "Fair share": shares_view(report.queue),
        "Limits": limits_view(report.queue),
        "GPU hours": _hours_view(report),
    }
    return Group(Text(now), "", _sections(sections))
