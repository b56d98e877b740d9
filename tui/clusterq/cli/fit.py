"""`fit`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clusterq.base.units import format_bytes
from clusterq.cli.options import JsonFlag, SiteOption, TemplateOption
from clusterq.cli.output import print_json, print_problem, print_table, say
from clusterq.cli.plan_flags import with_plan_flags

if TYPE_CHECKING:
    from clusterq.preflight.shapes import Shape

PlanArgument = Annotated[
    Path | None, typer.Argument(metavar="PLAN.toml", help="A plan file.", show_default=False)
]


@with_plan_flags
def fit(
    flags: dict[str, Any],
    plan_file: PlanArgument = None,
    template: TemplateOption = None,
    site: SiteOption = None,
    json_output: JsonFlag = False,
) -> None:
    """List the shapes that would run a job, soonest start first. It takes the flags of submit.

    Example: clusterq fit --gpus 16 -t 2h
    """
    from clusterq.plan.merge import stack
    from clusterq.plan.profile import load_profile
    from clusterq.services.planning import Planner, shapes_for_request, starting_values

    shapes = shapes_for_request(
        Planner(load_profile(site)), stack(starting_values(plan_file, template), flags)
    )
    if json_output:
        print_json({"shapes": [asdict(shape) for shape in shapes]})
    elif shapes:
        print_table(("SHAPE", "START", "GPU MEMORY", "FLAGS"), map(_row, shapes))
        for obstacle in dict.fromkeys(shape.waits_for for shape in shapes if shape.waits_for):
            say(obstacle)
    if not shapes:
        fix = "Ask for fewer GPUs or less time; `clusterq gpus` shows what there is."
        print_problem("error", "No partition that you can use would run this job.", fix)
        raise typer.Exit(1)


def _row(shape: "Shape") -> tuple[str, ...]:
    from clusterq.services.planning import describe_start

    sizes = [format_bytes(size) for size in (shape.memory_bytes, shape.gpu_memory_bytes) if size]
    gpus = f"{shape.gpu_type}:{shape.gpus_per_node}" if shape.gpu_type else shape.gpus_per_node
    flags = f"-p {shape.partition} -N {shape.nodes} --gpus-per-node {gpus}"
    return f"{shape.nodes}x{shape.gpus_per_node}", describe_start(shape), " of ".join(sizes) or "-", flags
