"""Working out, before a submit, what a plan's `after` comes to: whom to wait for, and which checks have to wait."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from clusterq.base.errors import BadInput
from clusterq.base.findings import Finding, errors_in
from clusterq.plan.draft import Draft
from clusterq.plan.links import Awaited, Links
from clusterq.plan.merge import nest, stack, without
from clusterq.plan.model import Plan
from clusterq.plan.outputs import absolute, is_within, names_path
from clusterq.plan.paths import is_local, named_inputs
from clusterq.plan.storage import Values, plan_values, read_values, validate
from clusterq.runs.chain_links import origin_of, read_links
from clusterq.runs.record import Run
from clusterq.runs.tracking import from_files
from clusterq.services.chains.makers import Maker, check_written, follow_outputs, maker_at, with_ancestors
from clusterq.services.chains.standing import Queue, Standing, awaited_for
from clusterq.services.export_of_job import SOURCE_KEYS, values_from_report
from clusterq.slurm.dependencies import Dependency
from clusterq.workloads.draft import redraft

RULE = "after"


class Linked(NamedTuple):
    values: Values
    links: Links
    findings: list[Finding]


class Waits(NamedTuple):
    """What the jobs of an `after` ask of Slurm."""

    standings: list[Standing]
    findings: list[Finding]

    @property
    def links(self) -> Links:
        after = [standing.awaited._replace(name=standing.job_id) for standing in self.standings]
        # Slurm cannot wait for a job that it has forgotten, so a job that is stuck is waited for on hold.
        is_parked = any(standing.is_stuck for standing in self.standings)
        terms = []
        for standing in self.standings:
            terms += [] if standing.is_stuck else standing.terms
        return Links(after, is_parked=is_parked, dependency=str(Dependency(list(dict.fromkeys(terms)))))


def waits_for(references: list[str], dependency: str | None, earlier: Run | None = None) -> Waits:
    """Look up the jobs of an `after`, or raise BadInput. `earlier` is the run that is being repeated, if one is."""
    if "?" in (dependency or ""):
        raise BadInput(
            "--after cannot be joined with a --dependency that has alternatives: Slurm takes all or any, not both.",
            "Write the whole rule with --dependency.",
        )
    # Slurm may have forgotten these ids, or given them to other jobs.
    inherited = {awaited.name: awaited for awaited in read_links(earlier.folder).after} if earlier else {}
    queue, standings = Queue(), {}
    findings: list[Finding] = []
    for reference in references:
        standing = queue.standing(inherited.get(reference) or awaited_for(reference))
        is_inherited = reference in inherited
        if is_inherited and earlier and not standing.parts and _has_started(earlier):
            # The earlier run has started, so the job that has since been forgotten had succeeded.
            continue
        awaited = standing.awaited
        if (key := (awaited.origin or awaited.name, awaited.tasks)) not in standings:
            standings[key] = standing
            findings += _judge(standing, is_inherited=is_inherited)
    return Waits(list(standings.values()), findings)


def _has_started(run: Run) -> bool:
    return from_files(run)[0].log_path().exists()


def _judge(standing: Standing, *, is_inherited: bool) -> Iterator[Finding]:
    label, speaker = standing.label, standing.speaker
    if standing.is_done:
        yield Finding(RULE, "note", f"It comes after {label}, which has already succeeded.")
        return
    if not standing.is_stuck:
        yield Finding(RULE, "note", f"It waits for {label}, {standing.which}.")
        return
    message = f"It comes after {label}, {standing.which}."
    if not speaker or not standing.awaited.origin:
        yield Finding(RULE, "error", message, "Name another job with --after, or none with --after ''.")
        return
    again = f"`clusterq resubmit {standing.job_id if standing.is_sweep else speaker.reference}`"
    if is_inherited:
        yield Finding(RULE, "warning", message, f"It will wait until that job is run again, with {again}.")
    else:
        fix = f"Run that job again first, with {again}. With --force, this one waits until you have."
        yield Finding(RULE, "error", message, fix)


def link(values: Values, plan: Plan, earlier: Run | None, planned: Mapping[str, Maker]) -> Linked:
    """Return the values as they are to be checked. `planned` holds the stages that are not submitted yet."""
    stages = [name for name in plan.after if name in planned]
    jobs = [reference for reference in plan.after if reference not in planned]
    waits = waits_for(jobs, plan.resources.own_dependency, earlier)
    links, findings = waits.links, list(waits.findings)
    links = replace(links, after=[*(Awaited(name, name) for name in stages), *links.after])

    direct = [planned[name] for name in stages]
    for standing in waits.standings:
        maker = maker_at(standing.awaited.origin) or Maker("", "", {}, Links(), standing.is_done)
        direct.append(maker._replace(label=standing.label, is_done=standing.is_done))
    makers = with_ancestors(direct, planned)

    before = read_links(earlier.folder) if earlier else Links()
    if before.inputs:
        values = follow_outputs(values, before)[0]
        plan = validate(Plan, follow_outputs(plan_values(plan), before)[0], "The plan")
    inputs = _Inputs(plan, makers)
    findings += inputs.sort_out()
    values = stack(values, nest(inputs.made_absolute), {"after": [awaited.name for awaited in links.after]})
    links = replace(links, inputs=inputs.outputs, awaited=inputs.awaited, doubtful=inputs.doubtful)

    unfinished = [maker for maker in makers if not maker.is_done]
    links = replace(links, stand_in=next(filter(None, (maker.base_model for maker in unfinished)), ""))
    quantization = _quantization_used(inputs, values, earlier if before.export_of else None)
    if quantization:
        links = replace(links, export_of=quantization.origin)
        values = without(values, SOURCE_KEYS) if plan.evaluate else values
        if quantization.is_done and quantization.run:
            values = stack(values, values_from_report(quantization.run, values))
    return Linked(values, links, findings)


@dataclass
class _Inputs:
    """Sorts a plan's inputs into those that can be checked now, and those that earlier jobs will make."""

    plan: Plan
    makers: list[Maker]

    def __post_init__(self) -> None:
        self.outputs: dict[str, str] = {}
        self.awaited: list[str] = []
        self.doubtful: list[str] = []
        # A path that does not exist yet, such as out/adapter, would otherwise pass for a name on the hub.
        self.made_absolute: dict[str, str] = {}

    def sort_out(self) -> list[Finding]:
        findings: list[Finding] = []
        values = plan_values(self.plan)
        for maker in self.makers:
            if maker.output and maker.output not in self.outputs and names_path(values, maker.output):
                findings += self._take(maker, maker.output)
        for key, value in named_inputs(self.plan).items():
            path = absolute(value, self.plan.launch.workdir or "")
            writers = [maker for maker in self.makers if maker.output and is_within(path, maker.output)]
            if writers:
                self.made_absolute[key] = path
                findings += self._take(writers[0], path)
            else:
                findings += self._take_undeclared(key, value, path)
        return list(dict.fromkeys(findings))

    def _take(self, maker: Maker, path: str) -> Iterator[Finding]:
        self.outputs[maker.output] = maker.origin
        if maker.is_done:
            yield from check_written(maker, path)
            return
        if path not in self.awaited:
            self.awaited.append(path)
        if maker.run:
            yield Finding(RULE, "note", f"{maker.output} is checked once {maker.label} has written it.")

    def _take_undeclared(self, key: str, value: str, path: str) -> Iterator[Finding]:
        """Weigh an input that is no job's stated output. A job that states none may write anywhere."""
        unfinished = [maker for maker in self.makers if not maker.is_done]
        may_write_it = any(not maker.output for maker in unfinished)
        is_mentioned = any(maker.mentions(path) for maker in unfinished)
        if os.path.lexists(path):
            if may_write_it and is_local(value):
                self.awaited.append(path)
                self.doubtful.append(path)
            return
        # An earlier job may as well name out/adapter as something that it reads from the hub.
        is_path = is_local(value) or any(maker.plainly_writes(path) for maker in unfinished)
        is_read_from_hub = any(maker.base_model == value for maker in unfinished)
        is_path = is_path or ("/" in value and os.path.isdir(Path(path).parent) and not is_read_from_hub)
        if not is_path or not (may_write_it or is_mentioned):
            return
        self.awaited.append(path)
        self.made_absolute[key] = path
        message = f"{path} does not exist yet, so it is checked when this job starts."
        if is_mentioned:
            yield Finding(RULE, "note", message)
        else:
            yield Finding(RULE, "warning", message, "Make sure that an earlier job writes exactly there.")


def _quantization_used(inputs: _Inputs, values: Values, completed_before: Run | None) -> Maker | None:
    """Return the quantization whose export the plan serves or evaluates, unless the user has named the source."""
    plan = inputs.plan
    job = plan.serve or plan.evaluate
    if not job:
        return None
    if "source" in values.get("evaluate", {}):
        filled_in = read_values(completed_before.plan_path).get("evaluate", {}) if completed_before else {}
        if values["evaluate"]["source"] != filled_in.get("source"):
            return None
    model = absolute(job.model, plan.launch.workdir or "")
    return next(
        (maker for maker in inputs.makers if "quantize" in maker.values and maker.output == model), None
    )


def relink(draft: Draft, findings: list[Finding]) -> Draft:
    """Bring a checked draft up to date, just before its submit. A dialog may have stood open for hours."""
    links = draft.links
    if not links.after:
        return draft
    queue = Queue()
    fresh = Waits([queue.standing(awaited) for awaited in links.after], []).links
    values, inputs, awaited = follow_outputs(plan_values(draft.plan), links)
    plan = validate(Plan, values | {"after": [awaited.name for awaited in fresh.after]}, "The plan")
    forced = sorted({finding.rule for finding in errors_in(findings)})
    links = replace(fresh, inputs=inputs, awaited=awaited, export_of=links.export_of, forced=forced)
    return replace(redraft(draft, plan), links=links)


def comes_after_itself(links: Links, run: Run) -> bool:
    return any(awaited.origin == str(origin_of(run)) for awaited in links.after)
