"""`chain`, and what `submit` and `check` do with a plan that has stages."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from rich.text import Text

from clusterq.base.findings import Finding, errors_in
from clusterq.base.text import printable
from clusterq.base.units import counted
from clusterq.cli.options import JobArgument, JsonFlag
from clusterq.cli.output import err, out, print_findings, print_json, print_table, say, state_text

if TYPE_CHECKING:
    from clusterq.cli.options import SubmitOptions
    from clusterq.runs.record import Run
    from clusterq.services.chains.stages import CheckedChain, CheckedStage
    from clusterq.services.job_control import Verb
    from clusterq.services.planning import Planner


def chain(job: JobArgument, json_output: JsonFlag = False) -> None:
    """Show the chain that a job is in, and what each of its jobs waits for.

    Example: clusterq chain last
    """
    from clusterq.services.chains.overview import chain_of
    from clusterq.services.jobs import find_and_record
    from clusterq.views.chain import HEADINGS, cells_of

    jobs = chain_of(find_and_record(job)[0])
    if json_output:
        print_json({"jobs": [item.as_json() for item in jobs]})
        return
    rows: list[list[str | Text]] = []
    for item in jobs:
        stage, job_id, state, *rest = cells_of(item)
        rows.append([stage, job_id, state_text(state), *rest])
    print_table(HEADINGS, rows)


def ids_in_chains(verb: "Verb", references: list[str]) -> list[str]:
    """Return the jobs of these chains that the verb suits. The last come first, so that none starts meanwhile."""
    from clusterq.runs.chain_links import is_parked
    from clusterq.runs.names import job_to_change
    from clusterq.services.chains.overview import jobs_of_chain, renew_waits
    from clusterq.services.job_control import RULES
    from clusterq.services.jobs import find_and_record

    jobs = []
    for reference in references:
        jobs += jobs_of_chain(find_and_record(job_to_change(reference).reference)[0])
    if verb == "release":
        print_findings(renew_waits(jobs))
        jobs = [tracked for tracked in jobs if not is_parked(tracked.run)]
    ids = [tracked.job.parent_id for tracked in reversed(jobs) if RULES[verb].applies(tracked.job)]
    if not ids:
        say(f"No job of that chain is left to {verb}.")
    return list(dict.fromkeys(ids))


def check_plan(path: Path, *, ask_cluster: bool, json_output: bool) -> None:
    """Run a submit's checks on a plan, with or without stages."""
    from clusterq.plan.profile import load_profile
    from clusterq.plan.stages import has_stages
    from clusterq.plan.storage import read_values
    from clusterq.services.chains.stages import check_chain
    from clusterq.services.planning import Planner

    values, planner = read_values(path), Planner(load_profile(), is_local_only=not ask_cluster)
    if has_stages(values):
        checked_chain = check_chain(planner, values, {}, path.stem, needs_slurm=False)
        findings = checked_chain.findings
        lines = [f"{item.checked.summary}{_after_in_words(item)}" for item in checked_chain.stages]
    else:
        checked = planner.check(values, thorough=True, needs_slurm=False)
        findings, lines = checked.findings, [checked.summary]
    asked_cluster = planner.cluster is not None
    if json_output:
        print_json({"findings": [asdict(finding) for finding in findings], "cluster_checked": asked_cluster})
    else:
        print_findings(findings)
        for line in lines:
            out.print(printable(line), soft_wrap=True)
        errors = counted(len(errors_in(findings)), "error")
        say(f"{errors}.{'' if asked_cluster else ' Not checked against a cluster.'}")
    raise typer.Exit(1 if errors_in(findings) else 0)


def _after_in_words(item: "CheckedStage") -> str:
    return f", after {', '.join(item.after)}" if item.after else ""


def launch_chain(
    planner: "Planner", values: dict[str, Any], flags: dict[str, Any], label: str, options: "SubmitOptions"
) -> None:
    from clusterq.runs.code.record import read_code
    from clusterq.services.chains.stages import check_chain, submit_chain

    checked = check_chain(planner, values, flags, label, needs_slurm=not options.dry_run)
    print_findings(checked.findings)
    findings = [asdict(finding) for finding in checked.findings]
    status = 0 if options.force else checked.exit_status
    if options.dry_run or status:
        _show_unsubmitted(checked, findings, options)
        raise typer.Exit(status)
    if checked.exit_status:
        say("Submitting all the same, because of --force.")
    runs = submit_chain(planner, checked, force=options.force)
    jobs = [_announce(item, runs, options) for item in checked.stages]
    notes = [note for run in runs.values() if (code := read_code(run.folder)) for note in code.notes]
    print_findings(Finding("code", "note", note) for note in dict.fromkeys(notes))
    say(f"Watch it with: clusterq chain {jobs[0]['job_id']}")
    if options.follow:
        _follow(list(runs.values()), jobs, findings, options)
    elif options.json_output:
        print_json({"jobs": jobs, "findings": findings})


def _show_unsubmitted(chain: "CheckedChain", findings: list[Any], options: "SubmitOptions") -> None:
    if not options.dry_run:
        if options.json_output:
            print_json({"jobs": [], "findings": findings})
        else:
            say("Nothing was submitted. Mend the errors, or add --force.")
        return
    jobs = []
    for item in chain.stages:
        draft, shown = item.checked.draft, dict[str, Any](script="", plan=None)
        if options.force or not item.checked.holds_credential:
            shown = {"script": draft.script, "plan": draft.plan.model_dump(exclude_none=True)}
        named = {"stage": item.stage.name, "job_id": None, "run_dir": None}
        jobs.append(named | {"after": item.after, "output": item.output or None} | shown)
        if not options.json_output:
            heading = f"### Stage {item.stage.name}{_after_in_words(item)}"
            sys.stdout.buffer.write(f"{heading}\n{shown['script']}\n".encode())
    if options.json_output:
        print_json({"jobs": jobs, "findings": findings})


def _announce(item: "CheckedStage", runs: dict[str, "Run"], options: "SubmitOptions") -> dict[str, Any]:
    """Tell of one stage's job, and return its entry in the JSON."""
    from clusterq.runs.chain_links import origin_of
    from clusterq.services.chains.makers import maker_at

    run = runs[item.stage.name]
    maker = maker_at(str(origin_of(run)))
    output, job_id = maker.output if maker else "", run.group or run.job_id
    console = err if options.json_output or options.follow else out
    console.print(
        f"Submitted {'sweep' if run.group else 'job'} {job_id} ({item.stage.name}{_after_in_words(item)})",
        soft_wrap=True,
    )
    say(f"  {item.checked.summary}")
    if output:
        say(f"  Output: {output}")
    named = {"stage": item.stage.name, "job_id": job_id, "run_dir": str(origin_of(run))}
    return named | {"after": item.after, "output": output or None}


def _follow(
    runs: list["Run"], jobs: list[dict[str, Any]], findings: list[Any], options: "SubmitOptions"
) -> None:
    """Follow the stages one after the other, up to the first that does not succeed."""
    from clusterq.cli import follow as following
    from clusterq.runs.group import runs_of
    from clusterq.runs.tracking import just_submitted

    ended = None
    for job in jobs:
        job["state"] = None
    for run, job in zip(runs, jobs, strict=True):
        try:
            console = err if options.json_output else out
            submitted = [just_submitted(one) for one in (runs_of(run.group) if run.group else [run])]
            ended = following.follow(submitted, job["job_id"], console=console)
        except following.ReaderLeft:
            say("Nothing reads the log any more; the chain goes on.")
            raise typer.Exit(1) from None
        job["state"] = ended[0].job.state if ended else None
        if job["state"] != "COMPLETED":
            break
    if options.json_output:
        print_json({"jobs": jobs, "findings": findings})
    following.exit_with_outcome(ended)
