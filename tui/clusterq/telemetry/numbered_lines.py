"""Telling `100: loss 0.5`, which begins with its step, from a line with srun's label."""

from clusterq.logs.lines import without_codes
from clusterq.telemetry.line_reading import LineReader

_LINES_TO_JUDGE = 3


class NumberedLines:
    """Judges by the first lines that begin with a number and a colon: ranks repeat, and print more than values."""

    def __init__(self) -> None:
        # None until it is known.
        self.are_steps: bool | None = None
        self._lines: list[bytes] = []
        self._last_number = -1

    def judge(self, number: int, text: str, raw: bytes) -> list[bytes]:
        """Take such a line. If it shows that the numbers are steps, return those that were taken for ranks'."""
        if self.are_steps is not None:
            return []
        reading = LineReader().read(without_codes(text))
        # Ranks that say one thing each count 0, 1, 2 as well, and are far more common than such steps.
        is_next_rank = number == len(self._lines) == _LINES_TO_JUDGE - 1
        is_counted = reading.step is not None or reading.epoch is not None
        if number <= self._last_number or is_next_rank or is_counted or not reading.has_measure:
            self.are_steps = False
        elif len(self._lines) == _LINES_TO_JUDGE - 1:
            self.are_steps = True
            return self._lines
        else:
            self._lines.append(raw)
            self._last_number = number
        return []
