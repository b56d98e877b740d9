"""`check`."""

from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from clusterq.base.findings import errors_in
from clusterq.base.units import counted
from clusterq.cli.options import JsonFlag, ScriptArgument
from clusterq.cli.output import out, print_findings_in, print_json, say


def check(
    script: ScriptArgument,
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
    from clusterq.services.scripts import check_script

    if script.suffix.lower() == ".toml":
        from clusterq.cli.chain import check_plan

        check_plan(script, ask_cluster=cluster, json_output=json_output)
    checked = check_script(script, {"resources": {"gpus": gpus}} if gpus else {}, ask_cluster=cluster)
    if gpus:
        say(f"Over its directives: {' '.join(option.word for option in checked.options)}")
    if json_output:
        print_json(
            {"findings": list(map(asdict, checked.findings)), "cluster_checked": checked.asked_cluster}
        )
    else:
        print_findings_in(script, checked.findings, out)
        counts = Counter(finding.severity for finding in checked.findings)
        amounts = []
        for severity in ("error", "warning", "note"):
            if counts[severity]:
                amounts.append(counted(counts[severity], severity))
        summary = f"{', '.join(amounts) or 'No findings'}."
        if not checked.asked_cluster:
            summary += " Not checked against a cluster."
        say(summary)
    raise typer.Exit(1 if errors_in(checked.findings) else 0)
