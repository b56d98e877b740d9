"""How far a run has come, by the one rank that is followed."""

from typing import Literal

from clusterq.telemetry.line_reading import Reading
from clusterq.telemetry.steps import Pace


class Position:
    def __init__(self) -> None:
        self.step: int | None = None
        # The lowest rank that counts steps. The others may lag behind it.
        self.rank: int | None = None
        # What is counted. A log without any counter has its lines numbered.
        self.unit: Literal["line", "epoch", "step"] = "line"
        self.first_step: int | None = None
        self.pace = Pace()
        # What the log itself said at this step.
        self.seconds_left: float | None = None
        self.names_at_step: set[str] = set()

    def follows(self, rank: int | None) -> bool:
        return rank is None or self.rank is None or rank <= self.rank

    def move_to(self, step: int, reading: Reading, rank: int | None) -> None:
        if step != self.step:
            self.names_at_step.clear()
        self.rank, self.step = rank, step
        if self.first_step is None or step < self.first_step:
            self.first_step = step
        if reading.time is not None:
            self.pace.note(step, reading.time)
        self.seconds_left = reading.seconds_left

    def forget_earlier_steps(self) -> None:
        self.first_step, self.pace = None, Pace()
