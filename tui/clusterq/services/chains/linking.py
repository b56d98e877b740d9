"""Working out, before a submit, what a plan's `after` comes to: whom to wait for, and which checks have to wait."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from clusterq.base.errors import BadInput
from clusterq.base.findings import Finding, errors_in
from clusterq.plan.draft import Draft
from clusterq.plan.links import Awaited, Links
from clusterq.plan.merge import nest, stack, without
from clusterq.plan.model import Plan
from clusterq.plan.storage import Values, plan_values, read_values, validate
from clusterq.runs.chain_links import origin_of, read_links
from clusterq.runs.record import Run
from clusterq.runs.tracking import from_files
from clusterq.services.chains.inputs import RULE, Inputs
from clusterq.services.chains.makers import Maker, follow_outputs, maker_at, with_ancestors
from clusterq.services.chains.standing import Queue, Standing, awaited_for
from clusterq.services.export_of_job import SOURCE_KEYS, values_from_report
from clusterq.slurm.dependencies import Dependency
from clusterq.workloads.draft import redraft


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
    again = f"`clusterq resubmit {standing.to_resubmit}`"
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

    before = read_links(earlier.folder) if earlier else Links()
    if before.inputs:
        values = follow_outputs(values, before)[0]
        plan = validate(Plan, follow_outputs(plan_values(plan), before)[0], "The plan")
    inputs = Inputs(plan, _makers(stages, waits, planned))

    # A job further back may be run again, and write anew what this one reads. So that is waited for too.
    if further := _read_further_back(inputs, len(stages) + len(waits.standings)):
        stages += [awaited.origin for awaited in further if awaited.origin in planned]
        queue = Queue()
        standings = [queue.standing(awaited) for awaited in further if awaited.origin not in planned]
        waits.standings.extend(standing for standing in standings if not standing.is_stuck)
        inputs = Inputs(plan, _makers(stages, waits, planned))

    quantization = inputs.quantization(values, earlier if before.export_of else None)
    base_models = [maker.base_model for maker in inputs.unfinished if maker.base_model]
    links = replace(
        waits.links,
        after=[*(Awaited(name, name) for name in stages), *waits.links.after],
        inputs=inputs.outputs,
        awaited=inputs.awaited,
        doubtful=inputs.doubtful,
        stand_in=base_models[0] if base_models else "",
        export_of=quantization.origin if quantization else "",
    )
    values = stack(values, nest(inputs.made_absolute), {"after": [awaited.name for awaited in links.after]})
    if quantization and plan.evaluate:
        values = without(values, SOURCE_KEYS)
    if quantization and quantization.is_done and quantization.run:
        values = stack(values, values_from_report(quantization.run, values))
    return Linked(values, links, [*waits.findings, *inputs.findings])


def _makers(stages: list[str], waits: Waits, planned: Mapping[str, Maker]) -> list[Maker]:
    """Return the stages and jobs that are waited for, and after them all that those wait for."""
    direct = [planned[name] for name in stages]
    for standing in waits.standings:
        maker = maker_at(standing.awaited.origin) or Maker("", "", {}, Links(), standing.is_done)
        direct.append(maker._replace(label=standing.label, is_done=standing.is_done))
    return with_ancestors(direct, planned)


def _read_further_back(inputs: Inputs, direct_count: int) -> list[Awaited]:
    """Return the jobs whose output the plan names, and that it waits for only by way of others."""
    indirect = {maker.origin for maker in inputs.makers[direct_count:]} & set(inputs.outputs.values())
    by_origin = {awaited.origin: awaited for maker in inputs.makers for awaited in maker.links.after}
    return [awaited for origin, awaited in by_origin.items() if origin in indirect]


def with_new_after(run: Run, after: list[Awaited]) -> Links:
    """Return the links of a waiting run that is to come after other jobs. Its inputs are then theirs."""
    links = replace(read_links(run.folder), after=after, is_parked=False)
    values = read_values(run.plan_path) if run.plan_path.exists() else {}
    # Only a plan that was submitted with `after` has checks at its start.
    if not values.get("after"):
        return links
    direct = [maker for awaited in after if (maker := maker_at(awaited.origin))]
    # What they have written already is checked at the start too.
    makers = [maker._replace(is_done=False) for maker in with_ancestors(direct, {})]
    inputs = Inputs(validate(Plan, values, f"The plan of job {run.job_id}"), makers)
    quantization = inputs.quantization(values, run if links.export_of else None)
    return replace(
        links,
        inputs=inputs.outputs,
        awaited=list(dict.fromkeys([*links.awaited, *inputs.awaited])),
        export_of=quantization.origin if quantization else links.export_of,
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
