"""A node's history: one line of JSON for each sample, in a file that stays small.

When the file is full, the newest rows stay as they are, and the others are merged into equal spans of time. The
span doubles as the job goes on, so the whole history is always there, at a coarser grain.
"""

import json
import operator
import os
from typing import Any, Dict, List, Optional, Sequence

from clusterq_agent import files

Row = Dict[str, Any]

MAX_ROWS = 480
_RECENT_ROWS = 120
_MERGED_ROWS = 240
# A node of a CPU job may have hundreds of ranks. The latest sample has them all.
_MAX_RANKS = 16
# A CUDA context alone takes more.
_UNUSED_GPU_BYTES = 100 * 1024**2


def gpu_label(index: int, mig_index: Optional[int]) -> str:
    return str(index) if mig_index is None else f"{index}.{mig_index}"


def to_row(sample: Dict[str, Any]) -> Row:
    row = {name: sample[name] for name in ("format", "time", "seconds")}
    values = dict(sample, **_gpus_together(sample["gpus"]))
    values["rank_cpu_peak_percent"] = max([rank["cpu_percent"] for rank in sample["ranks"]], default=None)
    row.update(node=[values.get(name) for name in files.NODE_COLUMNS], gpus={}, ranks={})
    for gpu in sample["gpus"]:
        row["gpus"][gpu_label(gpu["index"], gpu["mig_index"])] = [gpu[name] for name in files.GPU_COLUMNS]
    for rank in sample["ranks"][:_MAX_RANKS]:
        row["ranks"][str(rank["rank"])] = [rank[name] for name in files.RANK_COLUMNS]
    return row


def _gpus_together(gpus: List[Dict[str, Any]]) -> Dict[str, Any]:
    if not gpus:
        return {}
    lists = [[gpu[name] for name in files.GPU_COLUMNS] for gpu in gpus]
    merged = _merge_values(lists, [1] * len(gpus), files.GPU_COLUMNS)
    together = {"gpu_" + name: value for name, value in zip(files.GPU_COLUMNS, merged)}
    return dict(together, gpus_in_use=sum(map(_may_be_in_use, gpus)))


def _may_be_in_use(gpu: Dict[str, Any]) -> bool:
    return gpu["memory_bytes"] is None or gpu["memory_bytes"] > _UNUSED_GPU_BYTES or bool(gpu["util_percent"])


class History:
    def __init__(self, path: str) -> None:
        self._path = path
        # None until the file has been read: an earlier agent, or a full disk, may have left half a line.
        self._count: Optional[int] = None

    def append(self, row: Row) -> None:
        count, self._count = self._count, None
        if count is None or count >= MAX_ROWS:
            count = self._rewrite()
        with open(self._path, "a", encoding="utf-8") as file:
            file.write(files.to_line(row))
        self._count = count + 1

    def _rewrite(self) -> int:
        if not os.path.exists(self._path):
            return 0
        with open(self._path, "rb") as file:
            rows = [row for row in map(parse_row, file) if row]
        if len(rows) >= MAX_ROWS:
            rows = _coarser(rows[:-_RECENT_ROWS]) + rows[-_RECENT_ROWS:]
        files.replace(self._path, "".join(map(files.to_line, rows)))
        return len(rows)


def parse_row(line: bytes) -> Optional[Row]:
    """Return a row, or None for a line that is damaged or of another format."""
    try:
        row: Row = json.loads(line.decode())
        is_sound = row["format"] == files.FORMAT and 0.01 <= row["seconds"] < row["time"] < 1e11
        for columns, lists in (
            (files.NODE_COLUMNS, [row["node"]]),
            (files.GPU_COLUMNS, row["gpus"].values()),
            (files.RANK_COLUMNS, row["ranks"].values()),
        ):
            for values in lists:
                # Adding them up fails for what is no number, and the comparison for one that is not finite.
                total = sum(filter(None, values))
                if type(values) is not list or len(values) < len(columns) or not 0 <= total < 1e30:
                    return None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
        return None
    return row if is_sound else None


def without_details(line: bytes) -> bytes:
    """Return a line without its single GPUs and ranks, which take most of the time to parse."""
    return line.partition(b',"gpus":')[0] + b',"gpus":{},"ranks":{}}'


def _coarser(rows: List[Row]) -> List[Row]:
    span = 4
    while len({row["time"] // span for row in rows}) > _MERGED_ROWS:
        span *= 2
    groups: Dict[float, List[Row]] = {}
    for row in rows:
        groups.setdefault(row["time"] // span, []).append(row)
    return [merge(group) for group in groups.values()]


def merge(rows: List[Row]) -> Row:
    """Return one row for all the time that these cover."""
    if len(rows) == 1:
        return rows[0]
    seconds = [row["seconds"] for row in rows]
    merged: Row = dict(rows[-1], time=max(row["time"] for row in rows), seconds=round(sum(seconds), 2))
    merged["node"] = _merge_values([row["node"] for row in rows], seconds, files.NODE_COLUMNS)
    for part, columns in (("gpus", files.GPU_COLUMNS), ("ranks", files.RANK_COLUMNS)):
        merged[part] = {}
        for key in sorted({key for row in rows for key in row[part]}):
            having = [row for row in rows if key in row[part]]
            lists = [row[part][key] for row in having]
            merged[part][key] = _merge_values(lists, [row["seconds"] for row in having], columns)
    return merged


def _merge_values(lists: List[List[Any]], seconds: List[float], columns: Sequence[str]) -> List[Any]:
    merged: List[Any] = []
    for name, values in zip(columns, zip(*lists)):
        known = [value for value in values if value or value == 0]
        if not known:
            merged.append(None)
        elif name in files.PEAK_COLUMNS:
            merged.append(max(known))
        else:
            weights = seconds
            if len(known) < len(values):
                weights = [weight for value, weight in zip(values, seconds) if value or value == 0]
            mean = sum(map(operator.mul, known, weights)) / sum(weights)
            merged.append(round(mean) if name.endswith("_rate") else round(mean, 2))
    return merged
