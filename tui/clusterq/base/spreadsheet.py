"""CSV whose text stays text in a spreadsheet, and whose numbers stay numbers."""

import csv
import math
import re
from collections.abc import Iterable
from typing import TextIO

from clusterq.base.text import printable

CsvCell = float | str | None

# A spreadsheet keeps 15 digits of a number.
_MOST_DIGITS = 15
_NUMBER = re.compile(r"-?(?P<digits>(?:0|[1-9]\d*)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,2})?", re.ASCII)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# A formula, in ASCII or in full width; and what would become a number, a date, a time, a truth or an error.
_CONVERTED = re.compile(
    r"[=+\-@'＝＋－＠].*"  # noqa: RUF001
    r"|[(.$€£]*\d[\d\s_.,:/%()+-]*(?:e[-+]?\d+|[ap]m|t[\d:.+-]+z?)?"
    rf"|{_MONTH}[ /-]?\d+|\d+[ /-]?{_MONTH}[ /-]?\d*|true|false|#\w.*",
    re.IGNORECASE,
)
# Where the list separator is a semicolon or a tab, what follows one begins a cell.
_INNER_FORMULA = re.compile(r"(?<=[;\t])(?=[ \"]*[=+\-@])")


def write_csv(file: TextIO, rows: Iterable[Iterable[CsvCell]]) -> None:
    """Write a text as text. `number_or_text` is for one that may be meant as a number."""
    writer = csv.writer(file, lineterminator="\n")
    for row in rows:
        writer.writerow(map(_cell, row))


class _Number(str):
    """A number in the spelling that it was given in."""


def number_or_text(text: str) -> str:
    """Mark a text such as 1e-4 or -3 as a number. 007, 1.10 and a long seed would not survive as one."""
    number = _NUMBER.fullmatch(text)
    if not number or len(number["digits"].replace(".", "").strip("0")) > _MOST_DIGITS:
        return text
    is_version = re.fullmatch(r"[1-9]\d*\.\d+0", text)
    return text if is_version else _Number(text)


def _cell(value: CsvCell) -> CsvCell:
    if value == -math.inf:
        value = "-inf"
    if not isinstance(value, str) or isinstance(value, _Number):
        return value
    text = _INNER_FORMULA.sub("'", printable(value))
    return f"'{text}" if _CONVERTED.fullmatch(text.strip()) else text
