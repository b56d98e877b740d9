"""The files under a run's stacks/ folder, which the agents write and the login node reads.

stacks/ATTEMPT/asks/TOKEN       someone wants fresh stacks; the asker removes it
stacks/ATTEMPT/now/HOST.json    a node's latest report
stacks/ATTEMPT/stall/HOST.json  its last report from a standstill, which outlives the ranks
stacks/ATTEMPT/hung             the first node's word that the job hangs, for `on_hang`
"""

import json
import os
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from clusterq_agent import files

FORMAT = 1
FOLDER = "stacks"
ASKS, NOW, STALL, HUNG = "asks", "now", "stall", "hung"
_MAX_BYTES = 4 * 1024 * 1024


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Stack = Tuple[Frame, ...]


class RankReport(NamedTuple):
    rank: int
    host: str
    # The main thread's, innermost first.
    stack: Stack = ()
    # "answers", or why not: "holds-gil", "stopped", "disk-wait", "silent" or "exited".
    state: str = "answers"
    # Since the job last advanced: "still" at one line, "looping" over a few, or "working".
    motion: str = "working"
    # Whether it stands in a call that waits for other ranks or for the GPU.
    waits: bool = False
    # How many collectives it has begun, by process group.
    collectives: Dict[str, int] = {}  # noqa: RUF012 - never changed
    # The part of its recent steps that it spent waiting.
    wait_share: Optional[float] = None
    other_threads: Tuple[Stack, ...] = ()


class Pace(NamedTuple):
    # Seconds since the job last advanced.
    quiet: float = 0.0
    # The longest recent pause between two advances.
    longest_pause: float = 0.0
    has_started: bool = False
    # What the log said after its last step, such as "evaluating".
    doing: str = ""
    is_printing: bool = False


class NodeReport(NamedTuple):
    host: str
    # When it was written, by the file system's clock, which all nodes share.
    time: float
    pace: Pace
    ranks: List[RankReport]
    # The asks that it answers.
    answers: Tuple[str, ...] = ()


def attempt_folder(run_dir: str, task: str, restarts: int) -> str:
    return os.path.join(run_dir, FOLDER, f"{task or 'job'}.{restarts}")


def write_report(folder: str, report: NodeReport) -> None:
    # Most ranks stand at the same place, so each stack is stored once.
    numbers: Dict[Stack, int] = {}
    ranks = []
    for rank in report.ranks:
        stored = dict(rank._asdict())
        stored["stack"] = numbers.setdefault(rank.stack, len(numbers))
        stored["other_threads"] = [numbers.setdefault(stack, len(numbers)) for stack in rank.other_threads]
        ranks.append(stored)
    content = {
        "format": FORMAT,
        "host": report.host,
        "pace": report.pace._asdict(),
        "answers": report.answers,
        "ranks": ranks,
        "stacks": sorted(numbers, key=numbers.__getitem__),
    }
    files.replace(os.path.join(folder, f"{report.host}.json"), json.dumps(content))


def read_report(path: str) -> Optional[NodeReport]:
    """Return a node's report, or None if the file is missing, damaged or of a later format."""
    try:
        with open(path, "rb") as file:
            written = os.fstat(file.fileno()).st_mtime
            content = json.loads(file.read(_MAX_BYTES).decode())
        return _parse(content, written) if content["format"] == FORMAT else None
    except (OSError, ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        return None


def report_paths(folder: str) -> List[str]:
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return [os.path.join(folder, name) for name in sorted(names) if name.endswith(".json")]


def read_reports(folder: str) -> List[NodeReport]:
    return [report for report in map(read_report, report_paths(folder)) if report]


def _parse(content: Dict[str, Any], written: float) -> NodeReport:
    stacks = []
    for frames in content["stacks"]:
        stacks.append(tuple(Frame(str(file), int(line), str(function)) for file, line, function in frames))
    ranks = []
    for stored in content["ranks"]:
        share = stored["wait_share"]
        ranks.append(
            RankReport(
                rank=int(stored["rank"]),
                host=str(stored["host"]),
                stack=stacks[stored["stack"]],
                state=str(stored["state"]),
                motion=str(stored["motion"]),
                waits=bool(stored["waits"]),
                collectives={name: int(count) for name, count in stored["collectives"].items()},
                wait_share=None if share is None else _amount(share),
                other_threads=tuple(stacks[number] for number in stored["other_threads"]),
            )
        )
    stored = content["pace"]
    pace = Pace(
        quiet=_amount(stored["quiet"]),
        longest_pause=_amount(stored["longest_pause"]),
        has_started=bool(stored["has_started"]),
        doing=str(stored["doing"]),
        is_printing=bool(stored["is_printing"]),
    )
    answers = tuple(map(str, content["answers"]))
    return NodeReport(str(content["host"]), written, pace, ranks, answers)


def _amount(value: Any) -> float:
    if not 0 <= value < 1e9:
        raise ValueError(value)
    return float(value)
