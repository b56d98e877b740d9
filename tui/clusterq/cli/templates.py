"""`templates`."""

import sys
from typing import Annotated

import typer

from clusterq.cli import completion
from clusterq.cli.options import JsonFlag
from clusterq.cli.output import print_json, print_table


def templates(
    name: Annotated[
        str | None,
        typer.Argument(
            help="Print this one, as a plan to edit.", show_default=False, autocompletion=completion.templates
        ),
    ] = None,
    json_output: JsonFlag = False,
) -> None:
    """List the plans to start from, or print one.

    Example: clusterq templates swift-grpo > plan.toml
    """
    from clusterq.plan.template_catalogue import read_template, template_path, template_paths

    plans = {item: read_template(item) for item in ([name] if name else template_paths())}
    if json_output:
        print_json(
            [{"name": item, "description": plan["description"], "plan": plan} for item, plan in plans.items()]
        )
    elif name:
        sys.stdout.write(template_path(name).read_text())
    else:
        print_table(
            ("TEMPLATE", "DESCRIPTION"), ((item, plan["description"]) for item, plan in plans.items())
        )
