"""Reading one line of a log: its time, its progress bar, its counters and its values."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache

from clusterq.plan.metric_patterns import MetricPattern
from clusterq.telemetry.line_layout import NUMBER, layout_of
from clusterq.telemetry.tables import Tables

# Longer lines are data or dumps.
MAX_LINE_LENGTH = 8000

_CLOCK = r"\d+(?::\d\d){1,2}"
_TQDM = re.compile(
    r"(?:\d{1,3}%\|[^|]*\| *|(?<![\w.]))(?P<done>\d[\d.]*[kMGT]?)(?:/(?P<total>\d[\d.]*[kMGT]?)|"
    r"[A-Za-z]{1,12})"
    rf"(?:, +\d+%)? \[(?P<elapsed>{_CLOCK})(?:<(?P<left>{_CLOCK}|\?))?(?:, *(?P<rate>[\d.]+[kM]?|"
    rf"\?) ?(?P<unit>[^,\]]*))?"
)
# The end of tqdm's bar, where other text follows it.
_TEXT_AFTER_BAR = re.compile(r"(?:/s|s/[a-z]{1,12})(?:, [^\[\]]{0,1000})?\] *(?=\S)")
_KERAS = re.compile(r"^ *(?P<done>\d+)/(?P<total>\d+) (?:\[[=>.]{10,}\]|━{10,}|(?=- \d+s - ))")
_RICH = re.compile(
    rf"[━╸╺─ ]*[━╸╺─]{{5}} +(?:\d+% +)?(?P<done>\d+)/(?P<total>\d+)(?: +(?P<elapsed>{_CLOCK}) [•<] (?P<left>{_CLOCK}))?"
)
_IGNITE = re.compile(r"\[(?P<done>\d+)/(?P<total>\d+)\] +\d+%\|[ #█-▏]*")
_BARE_BAR = re.compile(r"\d{1,3}%\|(?:[ #\d█-▏]*\||[ #█-▏]*)|\[[=>. #-]{10,}\]|[━█▏▎▍▌▋▊▉╸╺]+")
_CLOCKS = re.compile(rf"\[(?P<elapsed>{_CLOCK})<(?:{_CLOCK}|\?)")
_STAMP = re.compile(
    r"(?=[\dIWEF])(?<![\w.:/])(?:(?P<date>\d{4}[-/]\d\d[-/]\d\d|\d\d[-/]\d\d(?:[-/]\d\d(?:\d\d)?)?|"
    r"[IWEF]\d{4})[ T_,]{1,3})?"
    r"(?P<clock>\d{1,3}:\d\d(?::\d\d)?)(?P<part>[.,]\d+)?(?:Z|[-+]\d\d:?\d\d)?(?: +\d+ [\w.]+:\d+\])?"
)
_NAMED_DATE = re.compile(r"^\W{0,2}\d\d?[ -](?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)\b")
_ETA = re.compile(
    r"(?i:\b(?:eta|remaining(?:[_ ]time)?|time[_ ](?:left|remaining)))\W{1,5}"
    rf"(?P<time>(?:\d+ days?, )?{_CLOCK}|(?:\d[\d.]* ?(?:d|h|m|s)[a-z]*[ ,:]*)+)"
)
_ETA_HINT = re.compile("eta|ETA|Eta|emaining|left")
_SPAN = re.compile(r"(\d+(?:\.\d+)?) ?([dhms])")
_SPAN_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SOURCE = re.compile(r"[\w/.-]*\.(?:py|cc|cpp)(?::\w+)*|\[(?:default|rank)\d+\]:|\(\w+ pid=[^)]*\)")
_SCALES = {"k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
# As in epoch3 or step100.
_GLUED_COUNTER = re.compile(r"(?:poch|atch|tep|ter)(?=\d+\b)")
# A record that gives a metric's name in one field and its value in another.
_NAME_FIELD = re.compile(r"""\b(?:name|key|tag|metric(?:_name)?)["']? ?[:=] ?["']?([^\W\d][\w/.@-]{0,60})""")
_VALUE_FIELD = re.compile(r"""\b(?:metric_)?value(?=["']? ?[:=])""")
# As in epoch/iter: 3/500.
_PAIRED_COUNTERS = re.compile(r"(?i)\b(epoch)/(iter\w*|step|batch)\W{1,3}(\d+)/(\d+)")
_SPACES = re.compile("   +")


@dataclass(slots=True)
class BarState:
    description: str
    done: int
    total: int | None
    seconds_left: float | None = None
    per_second: float | None = None
    counts_bytes: bool = False
    # Whether a step's values are drawn before the bar has counted that step, and again after.
    values_run_ahead: bool = False


@dataclass(slots=True)
class Reading:
    values: dict[str, float] = field(default_factory=dict)
    step: int | None = None
    total: int | None = None
    # Whether the counter is named as a step. Others are taken to start again with each epoch.
    is_named_step: bool = False
    # Whether its name says that it counts over the whole run.
    is_global_step: bool = False
    epoch: float | None = None
    epochs: int | None = None
    bar: BarState | None = None
    # Seconds on some clock, of which only differences mean anything.
    time: float | None = None
    seconds_left: float | None = None
    has_measure: bool = False
    is_evaluation: bool = False
    opens_as_evaluation: bool = False


class LineReader:
    """Reads lines in order, since a table's heading names the rows below it."""

    def __init__(self, patterns: Sequence[MetricPattern] = ()) -> None:
        self._patterns = patterns
        self._tables = Tables()

    def read(self, line: str) -> Reading:
        """Read a line that has no escape codes."""
        reading = Reading()
        if len(line) > MAX_LINE_LENGTH:
            return reading
        text = _take_bar(line, reading)
        if ":" in text:
            text = _take_times(text, reading)
        if ".py" in text or "]:" in text or "pid=" in text or ".c" in text:
            text = _SOURCE.sub(" ; ", text)
        if "och/" in text:
            text = _PAIRED_COUNTERS.sub(r"\1 \3 \2 \4", text)
        if "value" in text and (named := _NAME_FIELD.search(text)):
            text = _VALUE_FIELD.sub(named[1], text, count=1)
        _take_numbers(text, reading)
        if not reading.has_measure and (
            row := self._tables.as_row(reading.bar.description if reading.bar else text)
        ):
            _take_numbers(row, reading)
        if self._patterns:
            self._take_patterns(line, reading)
        return reading

    def _take_patterns(self, line: str, reading: Reading) -> None:
        """Put what the user's patterns find in place of what was guessed."""
        found: dict[str, float] = {}
        for pattern in self._patterns:
            for name, text in pattern.find(line).items():
                with suppress(ValueError):
                    found[name] = _scaled(text.replace(",", ""))
        if not found:
            return
        reading.has_measure, reading.is_evaluation = True, False
        if "step" in found:
            reading.step, reading.is_named_step = _whole(found.pop("step")), True
        if "total" in found:
            reading.total = _whole(found.pop("total"))
        if "epoch" in found:
            reading.epoch = found.pop("epoch")
        taken = set(found.values())
        guessed = {name: value for name, value in reading.values.items() if value not in taken}
        reading.values = found | {name: value for name, value in guessed.items() if name not in found}


def split_message_from_bar(text: str) -> list[str]:
    """Return a bar and a message that ran into it as two lines: tqdm leaves its line open.

    Text with a measure or a counter stays with the bar, which gives its step.
    """
    if text.endswith("]") or len(text) > MAX_LINE_LENGTH or not (end := _TEXT_AFTER_BAR.search(text)):
        return [text]
    bar, message = text[: end.end()], text[end.end() :]
    reading = LineReader().read(message)
    if reading.has_measure or reading.step is not None or reading.epoch is not None or not _TQDM.search(bar):
        return [text]
    return [bar, message]


def _take_bar(text: str, reading: Reading) -> str:
    """Note the line's progress bar, and return the line without it."""
    match = None
    if " [" in text:
        match = _TQDM.search(text) or _KERAS.match(text) or _IGNITE.search(text)
    if not match and ("━" in text or "─" in text or "s - " in text):
        match = _KERAS.match(text) or _RICH.search(text)
    if not match:
        if "|" in text or "[" in text or not text.isascii():
            return _CLOCKS.sub(" ; ", _BARE_BAR.sub(" ; ", text))
        return text
    parts = match.groupdict()
    try:
        total = _whole(_scaled(parts["total"])) if parts["total"] else None
        bar = BarState(text[: match.start()], int(_scaled(parts["done"])), total)
        if parts.get("rate") not in (None, "?"):
            rate = _scaled(parts["rate"])
            bar.per_second = 1 / rate if rate and parts["unit"].startswith("s/") else rate
    except (ValueError, OverflowError):
        return text
    bar.values_run_ahead = match.re is _IGNITE
    bar.counts_bytes = "B/s" in (parts.get("unit") or "")
    if parts.get("left") not in (None, "?"):
        bar.seconds_left = _seconds(parts["left"])
    if parts.get("elapsed"):
        reading.time = _seconds(parts["elapsed"])
    reading.bar = bar
    rest = text[match.end() :]
    if reading.time is None and (clocks := _CLOCKS.search(rest)):
        reading.time = _seconds(clocks["elapsed"])
    return f"{bar.description} ; {rest}"


def _take_times(text: str, reading: Reading) -> str:
    """Note the time left and the time of day, and return the line without any clock."""
    if _ETA_HINT.search(text) and (eta := _ETA.search(text)):
        reading.seconds_left = _seconds(eta["time"])
        text = f"{text[: eta.start()]} ; {text[eta.end() :]}"
    text = _NAMED_DATE.sub("", text)
    first = _STAMP.search(text)
    if not first:
        return text
    if reading.time is None and first["clock"].count(":") == 2 and (first["date"] or first.start() < 20):
        part = float("." + first["part"][1:]) if first["part"] else 0
        reading.time = _day_start(first["date"] or "") + _seconds(first["clock"]) + part
    return f"{text[: first.start()]} ; {_STAMP.sub(' ; ', text[first.end() :])}"


@lru_cache(maxsize=16)
def _day_start(date: str) -> float:
    digits = re.sub(r"\D", "", date)
    forms = ["%m%d%Y", "%d%m%Y"] if len(digits) == 8 and not date[:4].isdigit() else ["%Y%m%d"]
    if len(digits) == 4:
        # Any leap year will do.
        digits = f"2024{digits}"
    for form in forms:
        with suppress(ValueError):
            return datetime.strptime(digits, form).toordinal() * 86400.0
    return 0.0


def _take_numbers(text: str, reading: Reading) -> None:
    parts = NUMBER.split(_SPACES.sub("  ", _GLUED_COUNTER.sub(r"\g<0> ", text)))
    if len(parts) == 1:
        return
    layout = layout_of(tuple(parts[::2]))
    reading.has_measure, reading.is_evaluation = layout.has_measure, layout.is_evaluation
    reading.opens_as_evaluation = layout.opens_as_evaluation
    for at, role, name, scale in layout.slots:
        number = float(parts[2 * at + 1].replace(",", "")) * scale
        if role == "value":
            reading.values[name] = number
        elif role == "epoch":
            reading.epoch = number if 0 <= number < 1e9 else None
        elif role == "epochs":
            reading.epochs = _whole(number)
        elif role == "total":
            reading.total = _whole(number)
        else:
            reading.step, reading.is_named_step = _whole(number), role != "batch"
            reading.is_global_step = role == "global_step"


def _whole(number: float) -> int | None:
    """Return the number if it can be a count."""
    if 0 <= number < 1e15 and abs(number - round(number)) < 1e-6:
        return round(number)
    return None


def _scaled(text: str) -> float:
    if text[-1:] in _SCALES:
        return float(text[:-1]) * _SCALES[text[-1]]
    return float(text)


def _seconds(text: str) -> float:
    """Return the seconds in a clock such as 1:02:03, in a span such as 1h 2m, or in days and a clock."""
    seconds = 0.0
    if ":" in text and text[-1].isdigit():
        text, _, clock = text.rpartition(" ")
        for part in clock.split(":"):
            seconds = seconds * 60 + float(part)
    for count, unit in _SPAN.findall(text):
        seconds += float(count) * _SPAN_SECONDS[unit]
    return seconds
