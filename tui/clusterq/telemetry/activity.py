"""What a line says that the job is doing, and how many steps it says that the job will take."""

import re

from clusterq.telemetry.metrics import Activity

# The first that matches counts. Lines are matched in lower case.
_ACTIVITIES: tuple[tuple[Activity, re.Pattern[str]], ...] = (
    (
        "finished",
        re.compile(
            r"training (?:is |has )?(?:complete|finished|done)|(?:finished|done) training|train_runtime|"
            r"`trainer.fit` stopped"
        ),
    ),
    (
        "training",
        re.compile(
            r"\b(?:saved|finished saving|done saving|(?:evaluation|validation) (?:done|finished|complete))"
        ),
    ),
    (
        "saving",
        re.compile(
            r"\bsaving\b|\bcheckpointing\b(?! ?[:=])|\bwriting (?:model|checkpoint|shards)|"
            r"\bsave (?:model|checkpoint|ckpt)|\buploading\b"
        ),
    ),
    (
        "evaluating",
        re.compile(
            r"\b(?:evaluating|validating|testing|predicting|sanity check\w*)\b|\b(?:run\w*|start\w*|"
            r"begin\w*) (?:\w+ )?(?:eval\w*|validation|test|prediction)\b|^\W*(?:eval|evaluation|"
            r"validation|val|test)\b"
        ),
    ),
    ("compiling", re.compile(r"\bcompiling\b|\bautotun|\bcapturing (?:cuda )?graph|\bbuilding extension")),
    (
        "loading",
        re.compile(
            r"\b(?:loading|downloading|fetching|tokeniz\w+|preprocessing|resuming|generating \w+ split|"
            r"resolving data|scanning|caching|extracting|packing)\b|^\W*(?:map|filter)\b"
        ),
    ),
)
_ANY_ACTIVITY = re.compile("ing|train|sav|eval|val|test|autotun|map|filter|predict|sanity")
_TOTAL = re.compile(
    r"(?<![a-z_-])(?:(?:max|total|num|n)[_ -](?:(?:train|training|optimization|optimizer)[_ -])?(?:steps|"
    r"iters|iterations|updates?)"
    r"|train(?:ing)?[_ .-](?:iters|steps))['\"]?[ .:=]+(\d[\d,]{0,14})(?![\d.])"
)
_EPOCHS = re.compile(
    r"(?<![a-z_-])(?:(?:max|total|num|n)[_ -](?:train[_ -])?)?epochs['\"]?(?: *[:=] *| \.+ )(\d{1,6})\b"
)


def activity_in(line: str) -> Activity | None:
    line = line[:300].lower()
    if _ANY_ACTIVITY.search(line):
        for activity, words in _ACTIVITIES:
            if words.search(line):
                return activity
    return None


def planned_steps(line: str) -> int | None:
    """Return the number of steps that a setting such as `max_steps: 1000` gives."""
    return _setting(_TOTAL, line)


def planned_epochs(line: str) -> int | None:
    return _setting(_EPOCHS, line)


def _setting(pattern: re.Pattern[str], line: str) -> int | None:
    match = pattern.search(line.lower())
    count = int(match[1].replace(",", "")) if match else 0
    return count or None
