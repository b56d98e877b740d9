"""Checking a plan with stages as a whole, and submitting all of its jobs or none."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.findings import Finding, require_no_errors
from clusterq.base.numbered import take_folder, unused_folders
from clusterq.plan.defaults import short_name
from clusterq.plan.draft import Draft
from clusterq.plan.links import Awaited
from clusterq.plan.merge import merge
from clusterq.plan.model import Plan
from clusterq.plan.outputs import absolute, moved, output_of, workdir_of
from clusterq.plan.stages import Stage, split_stages, with_outputs
from clusterq.plan.storage import Values, plan_values, validate
from clusterq.plan.sweep.expansion import is_sweep
from clusterq.runs.all_or_none import Submits, all_or_none
from clusterq.runs.chain_links import origin_of, relate
from clusterq.runs.code.snapshot import Snapshot
from clusterq.runs.record import Run
from clusterq.services.chains.makers import Maker, of_whole_sweep
from clusterq.services.chains.standing import as_awaited
from clusterq.services.planning import Checked, Planner
from clusterq.workloads.draft import redraft


class CheckedStage(NamedTuple):
    stage: Stage
    checked: Checked
    # The first choice of a folder for its output, if clusterq chooses one and makes it.
    plain_folder: str = ""

    @property
    def values(self) -> Values:
        """Return the stage's plan as later stages see it."""
        values, sweep = plan_values(self.checked.draft.plan), self.checked.sweep
        return of_whole_sweep(values, sweep.values or {}) if sweep else values

    @property
    def output(self) -> str:
        return output_of(self.values)

    @property
    def after(self) -> list[str]:
        return self.checked.draft.plan.after

    @property
    def after_in_words(self) -> str:
        return f", after {', '.join(self.after)}" if self.after else ""


@dataclass(frozen=True)
class CheckedChain:
    stages: list[CheckedStage]

    @property
    def findings(self) -> list[Finding]:
        """Return each finding once, under the names of the stages that have it."""
        stages_by_finding: dict[Finding, list[str]] = {}
        for item in self.stages:
            for finding in item.checked.findings:
                stages_by_finding.setdefault(finding, []).append(item.stage.name)
        named = []
        for finding, names in stages_by_finding.items():
            which = f"Stage{'s' if names[1:] else ''} {', '.join(names)}"
            named.append(replace(finding, message=f"{which}: {finding.message}"))
        return named

    @property
    def exit_status(self) -> int:
        return max(item.checked.exit_status for item in self.stages)


def check_chain(
    planner: Planner, values: Values, flags: Values, label: str, *, needs_slurm: bool = True
) -> CheckedChain:
    """Check every stage, with those before it taken as submitted. `label` names the folders that clusterq makes."""
    stages = split_stages(values, flags)
    planner = planner.for_one_plan(planned={})
    checked: dict[str, CheckedStage] = {}
    for stage in stages:
        outputs = {name: _output_for(stage, checked[name]) for name in stage.reads}
        own = with_outputs(stage.values, outputs)
        own["after"] = [*stage.after, *own.get("after", [])]
        try:
            own, plain_folder = _with_default_output(own, stage, planner, label)
            item = CheckedStage(
                stage, planner.check(own, thorough=True, needs_slurm=needs_slurm), plain_folder
            )
        except BadInput as error:
            raise BadInput(_of_stage(stage.name, error.cause), error.fix) from None
        item.checked.findings.extend(_check_own_output(item, checked))
        checked[stage.name], draft = item, item.checked.draft
        maker = Maker(stage.name, f"stage {stage.name}", item.values, draft.links, is_done=False)
        planner.planned[stage.name] = maker
    return CheckedChain(list(checked.values()))


def _of_stage(name: str, cause: str) -> str:
    if cause.startswith("The plan"):
        return f"Stage {name}{cause.removeprefix('The plan')}"
    return f"Stage {name}: {cause}"


def _output_for(reader: Stage, earlier: CheckedStage) -> str:
    if not earlier.output:
        name = earlier.stage.name
        raise BadInput(
            f"Stage {reader.name} names {{{name}.output}}, and stage {name} does not say what it writes.",
            f"Put {{output}} where {name}'s command takes its output folder, or give that stage an output_path.",
        )
    return earlier.output


def _with_default_output(values: Values, stage: Stage, planner: Planner, label: str) -> tuple[Values, str]:
    """Give a stage that names no place for its output a new folder, so that nothing stale can be in it."""
    settings = values.get("quantize")
    is_quantization = isinstance(settings, dict) and bool(settings.get("model"))
    if values.get("output_path") or not (is_quantization or stage.names_own_output):
        return values, ""
    launch = merge(planner.profile.plan_values, values).get("launch")
    workdir = workdir_of({"launch": launch if isinstance(launch, dict) else {}})
    name = str(values["name"]) if values["name"] != stage.name else f"{label}-{stage.name}"
    plain = absolute(short_name(name), workdir)
    if is_quantization and not is_sweep(values):
        # Its submit numbers and makes the folder, as for any quantization.
        return values | {"output_path": plain}, ""
    return values | {"output_path": str(next(unused_folders(Path(plain))))}, plain


def _check_own_output(item: CheckedStage, earlier: dict[str, CheckedStage]) -> Iterator[Finding]:
    """Refuse two stages with one output, unless a command goes on in the folder of one that it waits for."""
    before = list(item.stage.after)
    for name in before:
        before += [other for other in earlier[name].stage.after if other not in before]
    for name, other in earlier.items():
        may_go_on = name in before and not item.checked.draft.plan.quantize
        if item.output and item.output == other.output and not may_go_on:
            message = f"Stage {name} writes to {item.output} too."
            yield Finding("export-dir", "error", message, "Give each its own, or leave it to clusterq.")


def submit_chain(planner: Planner, chain: CheckedChain, *, force: bool = False) -> dict[str, Run]:
    """Return each stage's run, by its name."""
    if not force:
        require_no_errors(chain.findings)
    runs: dict[str, Run] = {}
    # The code is frozen once, for all the stages.
    drafts = [draft for item in chain.stages for draft in _drafts_of(item.checked)]
    planner = planner.for_one_plan(snapshot=Snapshot(drafts))
    with all_or_none() as submits:
        for item in chain.stages:
            name = item.stage.name
            try:
                checked = _with_own_folder(item, submits)
                submitted = {stage: as_awaited(run) for stage, run in runs.items()}
                linked = _with_drafts(checked, partial(_after_runs, submitted))
                runs[name] = planner.submit(linked, force=force)
            except ClusterqError as error:
                raise type(error)(f"Stage {name}: {error.cause}", error.fix) from error
            first, own = origin_of(next(iter(runs.values()))), origin_of(runs[name])
            relate(first, "stage", own, name)
            relate(own, "chain", first, name)
    return runs


def _drafts_of(checked: Checked) -> list[Draft]:
    return [run.checked.draft for run in checked.sweep.runs] if checked.sweep else [checked.draft]


def _with_drafts(checked: Checked, change: Callable[[Draft], Draft]) -> Checked:
    """Change the stage's draft, and that of each run if the stage is a sweep."""
    sweep = checked.sweep
    if sweep:
        runs = [run._replace(checked=_with_drafts(run.checked, change)) for run in sweep.runs]
        sweep = replace(sweep, runs=runs)
    return replace(checked, draft=change(checked.draft), sweep=sweep)


def _with_own_folder(item: CheckedStage, submits: Submits) -> Checked:
    """Take the default folder by making it, which only one of several submits can do."""
    if not item.plain_folder:
        return item.checked
    for folder in map(str, unused_folders(Path(item.plain_folder))):
        if _make(folder, submits):
            break

    def move(draft: Draft) -> Draft:
        plan = validate(Plan, moved(plan_values(draft.plan), item.output, folder), "The plan")
        # Each run of a sweep has a folder inside.
        if plan.output_path and plan.output_path != folder and not plan.quantize:
            _make(plan.output_path, submits)
        return redraft(draft, plan) if plan != draft.plan else draft

    checked = _with_drafts(item.checked, move)
    if checked.sweep and checked.sweep.values:
        sweep = replace(checked.sweep, values=moved(checked.sweep.values, item.output, folder))
        checked = replace(checked, sweep=sweep)
    return checked


def _make(folder: str, submits: Submits) -> bool:
    is_made = take_folder(Path(folder), "output folder", "Give it an output_path.")
    if is_made:
        submits.undo.append(Path(folder).rmdir)
    return is_made


def _after_runs(submitted: dict[str, Awaited], draft: Draft) -> Draft:
    """Put the submitted jobs in the place of the stages' names."""
    links = draft.links
    if not links.after:
        return draft
    origins = {name: awaited.origin for name, awaited in submitted.items()}
    links = replace(
        links,
        after=[submitted.get(awaited.origin, awaited) for awaited in links.after],
        inputs={path: origins.get(origin, origin) for path, origin in links.inputs.items()},
        export_of=origins.get(links.export_of, links.export_of),
    )
    plan = draft.plan.model_copy(update={"after": [awaited.name for awaited in links.after]})
    return replace(redraft(draft, plan), links=links)
