"""Results go to stdout, and everything else to stderr. Outside text is never markup."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from clusterq.base.findings import Finding
from clusterq.base.text import printable

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)

STATE_STYLES = {
    "RUNNING": "green",
    "COMPLETED": "blue",
    "PENDING": "yellow",
    "COMPLETING": "yellow",
    "UNKNOWN": "dim",
}
SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold blue"}


def say(message: str) -> None:
    err.print(printable(message))


def print_json(content: Any) -> None:
    sys.stdout.write(json.dumps(content, indent=2) + "\n")


def print_problem(severity: str, cause: str, fix: str = "") -> None:
    err.print(Text.assemble((f"{severity}: ", SEVERITY_STYLES[severity]), printable(cause)))
    if fix:
        err.print(f"  {printable(fix)}")


def print_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        print_problem(finding.severity, finding.message, finding.fix)


def print_findings_in(path: Path, findings: list[Finding], console: Console) -> None:
    """Print findings as compilers do, so that editors can jump to the line."""

    def shown(text: str) -> str:
        return printable(text).encode(console.encoding, "backslashreplace").decode(console.encoding)

    for finding in findings:
        severity = (f"{finding.severity}: ", SEVERITY_STYLES[finding.severity])
        place, rule = shown(f"{path}:{finding.line}: "), (f" [{finding.rule}]", "dim")
        console.print(Text.assemble(place, severity, shown(finding.message), rule), soft_wrap=True)
        if finding.fix:
            console.print(f"  {shown(finding.fix)}", soft_wrap=True)


def state_text(state: str) -> Text:
    return Text(state, STATE_STYLES.get(state, "red"))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str | Text]], console: Console = out
) -> None:
    """Print columns that are never wrapped or cut, so that grep and awk work, and 50,000 rows are quick."""
    table: list[Sequence[str | Text]] = [[Text(heading, "bold") for heading in headings], *rows]
    plain = []
    for row in table:
        plain.append([printable(str(cell)) for cell in row])
    widths = [max(map(cell_len, column)) for column in zip(*plain, strict=True)]
    for row, texts in zip(table, plain, strict=True):
        cells = []
        for text, width in zip(texts, widths, strict=True):
            padding = " " * (width + 2 - cell_len(text))
            cells.append(text + padding)
        cells[-1] = texts[-1]
        if console.is_terminal:
            styles = []
            for cell in row:
                styles.append(cell.style if isinstance(cell, Text) else "")
            console.print(Text.assemble(*zip(cells, styles, strict=True)), soft_wrap=True)
        else:
            console.file.write("".join(cells).rstrip() + "\n")
