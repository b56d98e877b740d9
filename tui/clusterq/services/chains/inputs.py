"""Sorting a plan's inputs into those that can be checked now, and those that earlier jobs will make."""

import os
from pathlib import Path

from clusterq.base.findings import Finding
from clusterq.plan.model import Plan
from clusterq.plan.outputs import absolute, is_within, names_path
from clusterq.plan.paths import is_local, named_inputs
from clusterq.plan.storage import Values, plan_values, read_values
from clusterq.runs.record import Run
from clusterq.services.chains.makers import Maker, check_written

RULE = "after"


class Inputs:
    """What a plan takes from the jobs before it. `Links` says what the first three attributes hold."""

    def __init__(self, plan: Plan, makers: list[Maker]) -> None:
        self.outputs: dict[str, str] = {}
        self.awaited: list[str] = []
        self.doubtful: list[str] = []
        # A path that does not exist yet, such as out/adapter, would otherwise pass for a name on the hub.
        self.made_absolute: dict[str, str] = {}
        self.findings: list[Finding] = []
        self.makers = makers
        self.unfinished = [maker for maker in makers if not maker.is_done]
        self._plan = plan
        self._sort_out()

    def _sort_out(self) -> None:
        values = plan_values(self._plan)
        with_output = [maker for maker in self.makers if maker.output]
        for maker in with_output:
            if maker.output not in self.outputs and names_path(values, maker.output):
                self._take(maker, maker.output)
        for key, value in named_inputs(self._plan).items():
            path = absolute(value, self._plan.launch.workdir or "")
            writers = [maker for maker in with_output if is_within(path, maker.output)]
            if writers:
                self.made_absolute[key] = path
                self._take(writers[0], path)
            else:
                self._take_undeclared(key, value, path)
        self.findings = list(dict.fromkeys(self.findings))

    def _take(self, maker: Maker, path: str) -> None:
        self.outputs[maker.output] = maker.origin
        if maker.is_done:
            self.findings += check_written(maker, path)
            return
        if path not in self.awaited:
            self.awaited.append(path)
        if maker.run:
            message = f"{maker.output} is checked once {maker.label} has written it."
            self.findings.append(Finding(RULE, "note", message))

    def _take_undeclared(self, key: str, value: str, path: str) -> None:
        """Weigh an input that is no job's stated output. A job that states none may write anywhere."""
        may_write_it = any(not maker.output for maker in self.unfinished)
        if os.path.lexists(path):
            if may_write_it and is_local(value):
                self.awaited.append(path)
                self.doubtful.append(path)
            return
        is_mentioned = any(maker.mentions(path) for maker in self.unfinished)
        if not (may_write_it or is_mentioned) or not self._is_path(value, path):
            return
        self.awaited.append(path)
        self.made_absolute[key] = path
        message = f"{path} does not exist yet, so it is checked when this job starts."
        if is_mentioned:
            self.findings.append(Finding(RULE, "note", message))
        else:
            fix = "Make sure that an earlier job writes exactly there."
            self.findings.append(Finding(RULE, "warning", message, fix))

    def _is_path(self, value: str, path: str) -> bool:
        """Tell whether a name such as out/adapter, at which nothing exists, is a path and not a name on the hub."""
        if is_local(value) or any(maker.plainly_writes(path) for maker in self.unfinished):
            return True
        is_read_from_hub = any(maker.base_model == value for maker in self.unfinished)
        return "/" in value and os.path.isdir(Path(path).parent) and not is_read_from_hub

    def quantization(self, values: Values, completed_before: Run | None) -> Maker | None:
        """Return the quantization whose export the plan serves or evaluates, unless the user has named the source.

        `completed_before` is a run whose source came from a report. That source is not the user's.
        """
        job = self._plan.serve or self._plan.evaluate
        if not job:
            return None
        if "source" in values.get("evaluate", {}):
            before = read_values(completed_before.plan_path) if completed_before else {}
            if values["evaluate"]["source"] != before.get("evaluate", {}).get("source"):
                return None
        model = absolute(job.model, self._plan.launch.workdir or "")
        for maker in self.makers:
            if "quantize" in maker.values and maker.output == model:
                return maker
        return None
