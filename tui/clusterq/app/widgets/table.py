"""Columns, and how they share a width. Nothing here needs Textual."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from clusterq.app.widgets.spans import Cell, Span, fit

Item = TypeVar("Item")
# A space on each side of a cell.
GAP = 2
# From these sizes on, screens show more panes.
WIDE, TALL = 120, 32


@dataclass(frozen=True)
class Column(Generic[Item]):
    title: str
    cell: Callable[[Item], Cell]
    width: int
    share: int = 0  # Of the room that is left over.
    right: bool = False
    needs: int = 0  # It is left out of a list that is narrower than this.
    title_style: str = ""


def lay_out(columns: Sequence[Column[Item]], width: int) -> list[tuple[Column[Item], int]]:
    """Return the columns that are shown, each with its width."""
    columns = [column for column in columns if column.needs <= width]
    spare = max(width - sum(column.width + GAP for column in columns), 0)
    shares = sum(column.share for column in columns) or 1
    return [(column, column.width + spare * column.share // shares) for column in columns]


def joined(cells: Sequence[Cell], layout: list[tuple[Column[Item], int]]) -> list[Span]:
    spans = []
    for cell, (column, width) in zip(cells, layout, strict=True):
        spans += [(" ", ""), *fit(cell, width, right=column.right), (" ", "")]
    return spans
