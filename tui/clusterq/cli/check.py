"""`check`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from clusterq.base.findings import Finding, errors_in
from clusterq.base.text import printable
from clusterq.base.units import counted
from clusterq.cli.options import JsonFlag
from clusterq.cli.output import out, print_findings, print_findings_in, print_json, say


def check(
    script: Annotated[
        Path, typer.Argument(metavar="SCRIPT", help="An sbatch script, or a plan.", show_default=False)
    ],
    cluster: Annotated[
        bool,
        typer.Option("--cluster/--no-cluster", help="Also ask Slurm, if there is one, about the request."),
    ] = True,
    gpus: Annotated[
        str | None,
        typer.Option("--gpus", "-G", metavar="[TYPE:]N", help="Check it as `submit --gpus` would send it."),
    ] = None,
    json_output: JsonFlag = False,
) -> None:
    """Find the mistakes in an sbatch script or a plan, without running it. Only errors give exit status 1.

    Example: clusterq check train.sbatch
    """
    flags = {"resources": {"gpus": gpus}} if gpus else {}
    check_file = _check_plan if script.suffix.lower() == ".toml" else _check_script
    findings, asked_cluster = check_file(script, flags, ask_cluster=cluster, prints=not json_output)
    if json_output:
        print_json({"findings": list(map(asdict, findings)), "cluster_checked": asked_cluster})
    raise typer.Exit(1 if errors_in(findings) else 0)


def _check_script(
    path: Path, flags: dict[str, Any], *, ask_cluster: bool, prints: bool
) -> tuple[list[Finding], bool]:
    from clusterq.services.scripts import check_script

    checked = check_script(path, flags, ask_cluster=ask_cluster)
    if flags:
        say(f"Over its directives: {' '.join(option.word for option in checked.options)}")
    if prints:
        print_findings_in(path, checked.findings, out)
        counts = Counter(finding.severity for finding in checked.findings)
        amounts = [counted(counts[kind], kind) for kind in ("error", "warning", "note") if counts[kind]]
        _conclude(", ".join(amounts) or "No findings", checked.asked_cluster)
    return checked.findings, checked.asked_cluster


def _check_plan(
    path: Path, flags: dict[str, Any], *, ask_cluster: bool, prints: bool
) -> tuple[list[Finding], bool]:
    """Run a submit's checks on a plan, with or without stages."""
    from clusterq.plan.merge import stack
    from clusterq.plan.profile import load_profile
    from clusterq.plan.stages import has_stages
    from clusterq.plan.storage import read_values
    from clusterq.services.chains.stages import check_chain
    from clusterq.services.planning import Planner

    values, planner = read_values(path), Planner(load_profile(), is_local_only=not ask_cluster)
    if has_stages(values):
        chain = check_chain(planner, values, flags, path.stem, needs_slurm=False)
        findings = chain.findings
        summaries = [item.checked.summary + item.after_in_words for item in chain.stages]
    else:
        checked = planner.check(stack(values, flags), thorough=True, needs_slurm=False)
        findings, summaries = checked.findings, [checked.summary]
    asked_cluster = planner.cluster is not None
    if prints:
        print_findings(findings)
        for summary in summaries:
            out.print(printable(summary), soft_wrap=True)
        _conclude(counted(len(errors_in(findings)), "error"), asked_cluster)
    return findings, asked_cluster


def _conclude(amounts: str, asked_cluster: bool) -> None:
    say(f"{amounts}." if asked_cluster else f"{amounts}. Not checked against a cluster.")
