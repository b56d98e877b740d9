"""A job's code: its commit, its copy, its uncommitted changes and its packages."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from clusterq.base.text import printable, some_of
from clusterq.base.units import counted, format_bytes
from clusterq.runs.code.record import CodeRecord
from clusterq.services.code import JobCode
from clusterq.views.compare.diff import patch_line

_PATHS_SHOWN = 8
# A view is laid out whole, and a diff may have megabytes.
_DIFF_LINES_SHOWN = 2_000


def summary_view(code: JobCode) -> RenderableType:
    record, packages = code.record, code.packages
    rows = [("Code", _how_it_ran(record)), ("From", record.root), ("Copy", str(record.folder or ""))]
    rows += [("Commit", _commit(record)), ("Remote", record.remote), ("Changes", _changes(code))]
    others = dict.fromkeys([*list(record.trees.values())[1:], *record.other_commits])
    for folder in others:
        commit = record.other_commits.get(folder, "")
        rows.append(("With", f"{folder} at {commit[:12]}" if commit else folder))
    left_out = [f"{path} ({reason})" for path, reason in record.left_out.items()]
    rows.append(("Left out", some_of(left_out, _PATHS_SHOWN)))
    if code.changed_files:
        names = some_of([path.removeprefix(f"{record.root}/") for path in code.changed_files], _PATHS_SHOWN)
        rows.append(
            ("Changed", f"{names} since the submit; whatever read them in place got the later version")
        )
    rows += [("Note", note) for note in record.notes if not note.startswith("Left out")]
    if packages.versions:
        when = "as the job found them" if packages.seen_by_job else "at the submit"
        rows.append(("Packages", f"{len(packages.versions):,} in {packages.environment}, {when}"))
    else:
        rows.append(("Packages", "not known until a Python of the job has listed them"))
    for name, (before, after) in code.changed_packages.items():
        rows.append(("Changed", f"{name} was {before} at the submit, and {after or 'gone'} in the job"))

    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows:
        if value:
            table.add_row(
                Text(label), Text(printable(value), "yellow" if label in ("Note", "Changed") else "")
            )
    return table


def _how_it_ran(record: CodeRecord) -> str:
    if record.frozen:
        return f"frozen at the submit: {counted(record.files, 'file')}, {format_bytes(record.size_bytes)}"
    if record.root or record.opted_out or record.notes:
        return "not frozen: the job reads the files as they are when it runs"
    return "none of yours was found to freeze"


def _commit(record: CodeRecord) -> str:
    if not record.commit:
        return f"none yet on {record.branch}" if record.branch else ""
    return f"{record.commit} on {record.branch}" if record.branch else record.commit


def _changes(code: JobCode) -> str:
    if not code.record.dirty:
        return "none" if code.record.commit else ""
    files = sum(line.startswith("diff --git ") for line in code.diff.split("\n"))
    return f"{counted(files, 'file')} not committed"


def patch_view(patch: str) -> Text:
    lines = patch.rstrip("\n").split("\n")
    text = Text(overflow="fold")
    for line in lines[:_DIFF_LINES_SHOWN]:
        shown, style = patch_line(line[:1000])
        text.append(f"{shown}\n", style)
    if len(lines) > _DIFF_LINES_SHOWN:
        text.append(f"… and {len(lines) - _DIFF_LINES_SHOWN:,} more lines", "yellow")
    text.rstrip()
    return text


def package_lines(code: JobCode) -> list[str]:
    """Return lines that pip can read, with the origin as a comment."""
    lines = []
    for name, text in code.packages.versions.items():
        version, _, origin = text.partition(" ")
        comment = f"  # {origin.strip('()')}" if origin else ""
        lines.append(printable(f"{name}=={version}{comment}" if version else f"{name}{comment}"))
    return lines


def code_view(code: JobCode, *, with_packages: bool) -> RenderableType:
    """Return the summary, above the packages or else the diff."""
    below = Text("\n".join(package_lines(code))) if with_packages else patch_view(code.diff)
    return Group(summary_view(code), "", below) if below else summary_view(code)
