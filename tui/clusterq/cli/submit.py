"""`submit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from clusterq.base.errors import BadInput
from clusterq.cli.launch import launch_plan, launch_script
from clusterq.cli.options import (
    DryRunFlag,
    FollowFlag,
    ForceFlag,
    JsonFlag,
    SiteOption,
    SubmitOptions,
    TemplateOption,
)
from clusterq.cli.plan_flags import with_plan_flags
from clusterq.cli.sweep import MaxRunningOption, SweepOption, sweep_values

if TYPE_CHECKING:
    from clusterq.plan.flag_values import FlagValues

PlanOrScriptArgument = Annotated[
    Path | None, typer.Argument(metavar="FILE", help="A plan, or an sbatch script.", show_default=False)
]
FromOption = Annotated[
    str | None,
    typer.Option("--from", metavar="JOB", help="The quantization whose export is to be served or evaluated."),
]


@with_plan_flags
def submit(
    flags: dict[str, Any],
    plan_file: PlanOrScriptArgument = None,
    template: TemplateOption = None,
    from_job: FromOption = None,
    sweep: SweepOption = None,
    max_running: MaxRunningOption = None,
    site: SiteOption = None,
    dry_run: DryRunFlag = False,
    force: ForceFlag = False,
    follow: FollowFlag = False,
    json_output: JsonFlag = False,
) -> None:
    """Check a job, then submit it: a quantization with --model, or your own command after --.

    Example: clusterq submit -N 2 --gpus-per-node 8 --follow -- python train.py --lr 1e-5
    """
    from clusterq.plan.merge import stack
    from clusterq.plan.profile import load_profile
    from clusterq.plan.stages import has_stages
    from clusterq.sbatch.source import is_script
    from clusterq.services.planning import Planner, starting_values

    options = SubmitOptions(dry_run, force, follow, json_output)
    swept = sweep_values(sweep, max_running)
    for_stages = cast("FlagValues", flags).for_every_workload | swept
    flags = stack(flags, swept)
    if not plan_file or not is_script(plan_file):
        values = starting_values(plan_file, template)
        if has_stages(values) and from_job:
            raise BadInput("A plan with stages takes no --from.", "Start it after a job with --after JOB.")
        if has_stages(values):
            from clusterq.cli.launch_chain import launch_chain

            label = plan_file.stem if plan_file else "chain"
            launch_chain(Planner(load_profile(site)), values, for_stages, label, options)
            return
        if from_job:
            from clusterq.services.export_of_job import values_from_job

            handed = values_from_job(from_job, values)
            values = stack(values, handed)
            if "after" in handed:
                flags["after"] = [*flags.get("after", []), *handed["after"]]
        launch_plan(Planner(load_profile(site)), stack(values, flags), options)
    elif swept:
        raise BadInput(
            "A script is submitted unchanged, so it has no placeholders to sweep.",
            f"Make it a plan with `clusterq import {plan_file} > plan.toml`, put {{NAME}} in that, and sweep it.",
        )
    elif template or from_job:
        raise BadInput(
            "A script is submitted unchanged, so it takes no --template or --from.", "Give one or the other."
        )
    else:
        launch_script(plan_file, flags, load_profile(site), options)
