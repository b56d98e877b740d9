"""What `submit` does with a plan that has stages."""

import sys
from dataclasses import asdict
from typing import Any

import typer

from clusterq.cli.follow import exit_with_outcome
from clusterq.cli.options import SubmitOptions
from clusterq.cli.output import print_findings, print_json, say
from clusterq.cli.submit_steps import (
    console_for_ids,
    follow_submitted,
    script_and_plan,
    stop_unless_forced,
)
from clusterq.runs.chain_links import origin_of
from clusterq.runs.group import runs_of
from clusterq.runs.record import Run
from clusterq.services.chains.makers import maker_at
from clusterq.services.chains.stages import CheckedChain, CheckedStage, check_chain, submit_chain
from clusterq.services.code import code_findings
from clusterq.services.planning import Planner


def launch_chain(
    planner: Planner, values: dict[str, Any], flags: dict[str, Any], label: str, options: SubmitOptions
) -> None:
    checked = check_chain(planner, values, flags, label, needs_slurm=not options.dry_run)
    print_findings(checked.findings)
    findings = [asdict(finding) for finding in checked.findings]
    if options.dry_run:
        _show_dry_run(checked, findings, options)
        raise typer.Exit(0 if options.force else checked.exit_status)
    stop_unless_forced(checked.exit_status, {"jobs": [], "findings": findings}, options)
    runs = submit_chain(planner, checked, force=options.force)
    jobs = [_announce(item, runs, options) for item in checked.stages]
    print_findings(dict.fromkeys(note for run in runs.values() for note in code_findings(run)))
    say(f"Watch it with: clusterq chain {jobs[0]['job_id']}")
    if options.follow:
        _follow(list(runs.values()), jobs, findings, options)
    elif options.json_output:
        print_json({"jobs": jobs, "findings": findings})


def _show_dry_run(chain: CheckedChain, findings: list[Any], options: SubmitOptions) -> None:
    jobs = []
    for item in chain.stages:
        shown = script_and_plan(item.checked, options)
        named = {"stage": item.stage.name, "job_id": None, "run_dir": None}
        jobs.append(named | {"after": item.after, "output": item.output or None} | shown)
        if not options.json_output:
            heading = f"### Stage {item.stage.name}{item.after_in_words}"
            sys.stdout.buffer.write(f"{heading}\n{shown['script']}\n".encode())
    if options.json_output:
        print_json({"jobs": jobs, "findings": findings})


def _announce(item: CheckedStage, runs: dict[str, Run], options: SubmitOptions) -> dict[str, Any]:
    """Tell of one stage's job, and return its entry in the JSON."""
    run = runs[item.stage.name]
    maker = maker_at(str(origin_of(run)))
    output, job_id = maker.output if maker else "", run.group or run.job_id
    noun = "sweep" if run.group else "job"
    console_for_ids(options).print(
        f"Submitted {noun} {job_id} ({item.stage.name}{item.after_in_words})", soft_wrap=True
    )
    say(f"  {item.checked.summary}")
    if output:
        say(f"  Output: {output}")
    named = {"stage": item.stage.name, "job_id": job_id, "run_dir": str(origin_of(run))}
    return named | {"after": item.after, "output": output or None}


def _follow(runs: list[Run], jobs: list[dict[str, Any]], findings: list[Any], options: SubmitOptions) -> None:
    """Follow the stages one after the other, up to the first that does not succeed."""
    ended = None
    for job in jobs:
        job["state"] = None
    for run, job in zip(runs, jobs, strict=True):
        ended = follow_submitted(runs_of(run.group) if run.group else [run], job["job_id"], options)
        job["state"] = ended[0].job.state if ended else None
        if job["state"] != "COMPLETED":
            break
    if options.json_output:
        print_json({"jobs": jobs, "findings": findings})
    exit_with_outcome(ended)
