"""What each number of a line means, judged by the text around it.

A trainer prints the same text on every line, and only the numbers change. So a line is split at its numbers,
and the text between them is studied once: its layout then serves every line that has the same text.
"""

import re
from enum import IntEnum, auto
from functools import lru_cache
from typing import Literal, NamedTuple

from clusterq.telemetry import names

# A digit that belongs to a word, as in top1, Acc@5, top-1, v1.2.3 or a/0/b, is no number.
NUMBER = re.compile(
    r"(?=[-+.\dnNiI])(?<![\w.@])(?<![A-Za-z]-)(?<![A-Za-z]\d\d-)(?<![A-Za-z]/)"
    r"([-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d+)?(?!\.?\d)|\.\d+(?:[eE][-+]?\d+)?"
    r"|(?:nan|NaN|NAN|Nan|inf|Inf|INF|[Ii]nfinity)\b(?! iterations| iters| skip)))"
)

Role = Literal["value", "global_step", "step", "batch", "total", "epoch", "epochs"]

_STEP = re.compile(
    r"(?:(?:global|train|training|trainer|current|cur|at|optimizer|opt|optim|completed|val|eval|test)_)*"
    r"(?:step|iter|iteration|itr|itn|it|updates?|upd?|gstep|globalstep)"
    r"(?:_(?:train|val|test|num|idx|id|no|count|max_steps|max|total))?"
    r"|num_updates|n_iter|(?:time_)?total_timesteps|learning_iteration"
)
# These count steps only after an epoch or with a measure, since a config has them as well.
_LOOSE_STEP = re.compile(
    r"(?:total_|num_|n_|global_|train_|env_)?(?:steps|iters|iterations|timesteps?)|episode|round"
    r"|n_?(?:updates|steps|iters?)"
)
_BATCH = re.compile(r"(?:(?:train|training|mini|local)_?)?batch(?:es)?(?:_(?:idx|id|num|no|index))?")
_EPOCH = re.compile(
    r"(?:\w+_)?(?<!num_)(?<!max_)(?<!per_)(?<!best_)(?<!start_)(?:epoch|ep|epo|epch)(?:_train|_val|_test)?|e|pass"
)
_LAST_WORD_COUNTS = re.compile(r".*[a-z] (step|iter|iteration|epoch|batch)", re.IGNORECASE)
_NOT_A_COUNTER = re.compile(
    r"(?:per|every|each|time|best|/) ?(?:step|iter|iteration|epoch|batch)$", re.IGNORECASE
)
_IDENTIFIER = re.compile(
    r"(?:\w+_)?(?:rank|pid|line|v_num|seed|port|worker|device|cuda|xla|eta|py)|gpu|node|[dpt]p"
    r"|of|to|in|and|is|at|on|for|over|after|took|(?:mon|tue|wed|thu|fri|sat|sun)_[a-z]{3}"
)

_UNIT_NAME = r"[A-Za-z]+(?:/[A-Za-z]+)+|/s(?:ec)?|[A-Za-z]+ per sec(?:ond)?"
# A rate's unit that is itself followed by a number is that number's name.
_RATE = re.compile(rf" ?({_UNIT_NAME})(?![\w/])(?! *[:=]| *$)")
_RATE_AT_END = re.compile(rf" ?({_UNIT_NAME})(?![\w/])(?! *[:=])")
_NAME_AFTER = re.compile(r"(epoch|batch|iter|step)\b| ([A-Za-z]+(?: [a-z]+)?)(?= *,)")
_OF_A_COUNTER = re.compile(
    r"(.+) (?:for|at|of|in|after) ((?:epoch|step|iter|iteration|batch))", re.IGNORECASE
)
_SCALE = re.compile(r"([kKMBGT])(?![A-Za-z])")
_SCALES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}
_UNIT = re.compile(r"%|[A-Za-z]+\b(?![:=])| (?:%|ms|s|secs?|seconds|[KMGT]i?B)\b(?![:=/_-])")
_WRAPPER = re.compile(r"(?:\b(?:[\w.]*[tT]ensor|[\w.]*[aA]rray|(?:np|numpy|jnp)\.\w+)\(\[*|\[+|\()\s*$")
# As in ('loss', 0.5).
_PAIR = re.compile(r"""\(['"]([\w/.@ -]+)['"], *$""")
_SEPARATOR = re.compile(r"(?:\s*(?::|=|=>|->|\||│)|\s+is|\s+of)\s*$")
# A remark in brackets belongs to the name before it, as in `time (ms)`.
_KEY = re.compile(
    r"(?:[^\W\d][\w/.@%+-]* ){0,5}[^\W\d][\w/.@%+-]*(?: ?\([\w/ %.-]{1,20}\)|\[[\w/]{1,12}\])?$"
)
_NOISE = re.compile(r"^(?:.*\b(?:INFO|DEBUG|NOTICE)\b |(?:and|with|[Tt]he|[Cc]urrent) )+")
_OUT_OF = re.compile(r"\s*(?:/|of|out of)\s*|\]/\[")
_SETTINGS = re.compile(
    r"Namespace\(|(?:Config|Arguments|Args)\(|\b(?:config|args|arguments|hparams|hyper-?parameters)\b\W*[:={]|"
    r"^\++ |\[config\]|(?:^| )--[a-z]|Overriding|\.{6}|(?:\b(?:True|False|None|true|false|null)\b.*){3}",
    re.IGNORECASE,
)
_TROUBLE = re.compile(
    r'Warning\b|\bWARN|Error\b|\bERROR\b|Exception\b|Traceback|File "|\bNCCL\b|\bOVERFLOW\b|^\s*wandb:'
)
_EVALUATION_WORD = re.compile(
    r"(?<![\w/-])(?:eval\w*|val|valid|validat\w+|test|testing|dev)(?![\w/-])", re.IGNORECASE
)
_TRAINING_WORD = re.compile(r"(?<![\w/-])train(?:ing)?(?![\w/-])", re.IGNORECASE)


class Slot(NamedTuple):
    # Which of the line's numbers.
    at: int
    role: Role
    name: str = ""
    scale: float = 1.0


class Layout(NamedTuple):
    slots: tuple[Slot, ...] = ()
    has_measure: bool = False
    # Whether the whole line is about an evaluation, so that its counter may count that one's batches.
    is_evaluation: bool = False
    # Whether it says so before its first number, and not only in the names of its values.
    opens_as_evaluation: bool = False


class _Field(NamedTuple):
    at: int
    key: str
    # Whether a colon or its like ties the key to the number.
    is_tied: bool
    scale: float
    rate: str
    # The text before the key.
    lead: str
    has_total: bool


class _Sign(IntEnum):
    """What marks a number as the counter of steps, the surest first."""

    GLOBAL = auto()
    STEP = auto()
    LOOSE_STEP = auto()
    BATCH = auto()
    # As in 50/400.
    FRACTION = auto()
    POSITION = auto()
    # It may be an update's size.
    UPDATE = auto()


class _Counter(NamedTuple):
    sign: _Sign
    role: Role
    field: _Field


@lru_cache(maxsize=2048)
def layout_of(texts: tuple[str, ...]) -> Layout:
    """Return the layout of a line, given the texts before, between and after its numbers."""
    whole = "0".join(texts)
    if _SETTINGS.search(whole):
        return Layout()
    fields = _fields(texts)
    has_measure = any(names.is_measure(field.key) for field in fields)
    counters = _counters(fields, texts, has_measure)
    # Some trainers log their steps at the level of warnings, and a warning may follow a step on its line.
    is_step = counters and has_measure and not _TROUBLE.search(texts[0].replace("WARN", ""))
    if _TROUBLE.search(whole) and not is_step:
        return Layout()
    counted = {slot.at for slot in counters}
    if len(fields) == len(counted) + 1 and counters and _is_lone_value(fields[-1], texts):
        return Layout((*counters, Slot(fields[-1].at, "value", "value")))
    ends_as_evaluation = bool(_EVALUATION_WORD.fullmatch(texts[-1].strip(" ()[]")))
    values, is_evaluation = _values(fields, counted, in_evaluation=ends_as_evaluation)
    if not has_measure:
        # In a sentence, any word may stand before a number.
        tied = {field.at for field in fields if field.is_tied or field.rate}
        is_sentence = not counters or len(whole.split()) > 3 * len(fields) + 2
        tied |= {field.at for field in fields if names.is_learning_rate(field.key)}
        if is_sentence:
            values = [slot for slot in values if slot.at in tied]
    is_headed = bool(_EVALUATION_WORD.search(texts[0]))
    return Layout((*counters, *values), has_measure, is_evaluation, is_evaluation and is_headed)


def _is_lone_value(field: _Field, texts: tuple[str, ...]) -> bool:
    """Tell whether a number has no name and ends the line, as in `iter 40: 2.31`."""
    return not field.key and texts[field.at].strip() == ":" and not texts[-1].strip()


def _fields(texts: tuple[str, ...]) -> list[_Field]:
    fields = []
    before, waiting_name = texts[0], ""
    for at, after in enumerate(texts[1:]):
        is_last = at == len(texts) - 2
        scale, rate = 1.0, ""
        key, is_tied, lead = _key(before)
        # In `loss at step 5: 0.3`, the name stands before the counter.
        if waiting_name and key in ("", "is"):
            key, is_tied = waiting_name, True
        waiting_name = ""
        if (match := _OF_A_COUNTER.fullmatch(key)) and names.is_measure(match[1]):
            waiting_name, key, lead = match[1], match[2], lead + match[1]
        if match := _SCALE.match(after):
            # A size in memory keeps the unit that it was printed in.
            scale = 1.0 if "mem" in key.lower() else _SCALES[match[1]]
            after = after[match.end() :]
        has_total = not is_last and bool(_OUT_OF.fullmatch(after))
        if match := (_RATE_AT_END if is_last or not key else _RATE).match(after):
            rate, after = match[1], after[match.end() :]
        elif not key and (match := _NAME_AFTER.match(after + "," * is_last)):
            key, after = match[1] or match[2], after[match.end() :]
        elif match := _UNIT.match(after):
            after = after[match.end() :]
        fields.append(_Field(at, key, is_tied, scale, rate, lead, has_total))
        before = "" if has_total else after
    return fields


def _key(text: str) -> tuple[str, bool, str]:
    """Return the name at the end of the text, whether a separator follows it, and what comes before it."""
    text = _PAIR.sub(r"(\1: ", text[-160:])
    text = _WRAPPER.sub("", text.rstrip("'\"# ").replace("\t", "  ")).rstrip()
    text, separators = _SEPARATOR.subn("", text)
    text = text.rstrip("'\" ")
    if text.endswith("]") and not re.search(r"\w\[[\w/]+\]$", text):
        # As in [loss]: 0.5.
        text = text[:-1] if separators else ""
    match = _KEY.search(text)
    if not match:
        return "", False, text
    key = _NOISE.sub("", match[0].rpartition(". ")[2])
    # A full stop ends a sentence, unless the word is short for another.
    if key.endswith(".") and len(key) > 5:
        return "", False, text
    if key in ("INFO", "DEBUG"):
        key = ""
    return key, bool(separators), text[: len(text) - len(key)]


def _counter_role(key: str, has_measure: bool) -> Role | None:
    if _NOT_A_COUNTER.search(key.replace("_", " ")):
        return None
    if sentence := _LAST_WORD_COUNTS.fullmatch(key):
        if names.is_measure(key):
            return None
        key = sentence[1]
    words = names.words_of(key)
    if _STEP.fullmatch(words) or (has_measure and _LOOSE_STEP.fullmatch(words)):
        return "step"
    if _BATCH.fullmatch(words):
        return "batch"
    if _EPOCH.fullmatch(words) and not names.is_measure(key) and "time" not in words:
        return "epoch"
    return None


def _counters(fields: list[_Field], texts: tuple[str, ...], has_measure: bool) -> list[Slot]:
    """Find the epoch, and the best of the counters of steps, each with its total."""
    epoch: _Field | None = None
    steps: list[_Counter] = []
    for field in fields:
        role = _counter_role(field.key, has_measure or epoch is not None)
        if role == "epoch":
            epoch = epoch or field
        elif role == "step":
            steps.append(_named_step(field))
        elif role == "batch":
            steps.append(_Counter(_Sign.BATCH, role, field))
        elif field.has_total and not names.is_measure(field.key):
            is_phase = _TRAINING_WORD.fullmatch(field.key) or _EVALUATION_WORD.fullmatch(field.key)
            if (not field.key or is_phase) and (epoch or has_measure):
                steps.append(_Counter(_Sign.FRACTION, "batch", field))
        elif has_measure and not field.key and _is_bare_counter(field, epoch, texts):
            steps.append(_Counter(_Sign.POSITION, "batch" if epoch else "step", field))
    if not epoch and (pair := _unnamed_epoch_and_batch(steps, fields, texts, has_measure)):
        epoch, steps = pair[0], [_Counter(_Sign.POSITION, "batch", pair[1])]

    slots = []
    if epoch:
        slots.append(Slot(epoch.at, "epoch"))
        if epoch.has_total:
            slots.append(Slot(epoch.at + 1, "epochs"))
    if steps:
        _, role, field = min(steps)
        slots.append(Slot(field.at, role, field.key, field.scale))
        if field.has_total:
            slots.append(Slot(field.at + 1, "total", "", fields[field.at + 1].scale))
    return slots


def _named_step(field: _Field) -> _Counter:
    words = names.words_of(field.key)
    if "global" in words or "total_" in words or "updates" in words:
        return _Counter(_Sign.GLOBAL, "global_step", field)
    if words == "update" and not field.has_total:
        return _Counter(_Sign.UPDATE, "step", field)
    return _Counter(_Sign.LOOSE_STEP if _LOOSE_STEP.fullmatch(words) else _Sign.STEP, "step", field)


def _unnamed_epoch_and_batch(
    steps: list[_Counter], fields: list[_Field], texts: tuple[str, ...], has_measure: bool
) -> list[_Field]:
    """Return the two of [3/10][50/400], or of [3, 2000]."""
    fractions = [counter.field for counter in steps if counter.sign is _Sign.FRACTION]
    has_better = any(counter.sign < _Sign.FRACTION for counter in steps)
    if len(fractions) >= 2 and not has_better and fractions[1].at == fractions[0].at + 2:
        return fractions[:2]
    if (
        has_measure
        and len(fields) > 2
        and re.fullmatch(r"\[, +\]", texts[0].strip() + texts[1] + texts[2][:1])
    ):
        return fields[:2]
    return []


def _is_bare_counter(field: _Field, epoch: _Field | None, texts: tuple[str, ...]) -> bool:
    """Tell whether a number with no name stands where a counter would: first in the line, or after the epoch."""
    before, after = texts[field.at], texts[field.at + 1]
    if epoch:
        return field.at == epoch.at + 1 + epoch.has_total and bool(re.fullmatch(r"\] ?\[ *", before))
    return field.at == 0 and not before.strip(" [(#|;") and bool(re.match(r"[\]):,]?[ \t]", after))


def _values(fields: list[_Field], counted: set[int], *, in_evaluation: bool) -> tuple[list[Slot], bool]:
    """Name the values. A word such as `valid` that stands by itself covers the values that follow it."""
    slots: dict[str, Slot] = {}
    of_training = False
    for field in fields:
        context = field.lead[-60:]
        # In `val loss`, the word covers only its own value.
        if field.at in counted or field.has_total:
            context += f" {field.key}"
        trains = [match.start() for match in _TRAINING_WORD.finditer(context)]
        evaluates = [match.start() for match in _EVALUATION_WORD.finditer(context)]
        if trains or evaluates:
            in_evaluation = max(evaluates, default=-1) > max(trains, default=-1)
        name = "" if field.at in counted else _name(field)
        if not name:
            continue
        if in_evaluation and not names.is_evaluation(name) and not names.words_of(name).startswith("train"):
            name = f"eval_{name}"
        of_training |= not names.is_evaluation(name) and (names.is_measure(name) or not slots)
        slots.setdefault(name, Slot(field.at, "value", name, field.scale))
    is_evaluation = not of_training and (in_evaluation or any(map(names.is_evaluation, slots)))
    return list(slots.values()), is_evaluation


def _name(field: _Field) -> str:
    """Return the series' name, or nothing for a number that is no metric."""
    key = field.key
    has_own_name = field.is_tied or names.is_measure(key) or names.is_throughput(key)
    if field.rate and not (key and has_own_name):
        return field.rate if not field.rate.startswith("/") else f"samples{field.rate}"
    is_metric = names.is_throughput(key) or names.is_measure(key)
    is_identifier = _IDENTIFIER.fullmatch(names.words_of(key)) and not is_metric
    if not any(map(str.isalpha, key)) or is_identifier or _counter_role(key, True):
        return ""
    if field.rate and not names.is_throughput(key) and names.is_throughput(field.rate):
        key = f"{key} ({field.rate})"
    return key.lower().rstrip(".").replace(" ", "_")
