"""`sandbox up`, `down` and `env`."""

import shlex

import typer

from clusterq.base.errors import SlurmUnreachable
from clusterq.cli.options import JsonFlag
from clusterq.cli.output import print_json, say

sandbox = typer.Typer(
    help="A private, real Slurm on this machine, for trying things and for tests.", no_args_is_help=True
)


@sandbox.command()
def up() -> None:
    """Start it, as you, on loopback. Slurm is unpacked into your cache if it is not installed.

    Example: clusterq sandbox up && eval "$(clusterq sandbox env)"
    """
    from clusterq.sandbox.layout import NODES
    from clusterq.sandbox.lifecycle import Sandbox, default_folder

    Sandbox(default_folder()).up(say)
    nodes = ", ".join(f"{node} ({count} GPUs)" for node, _, count in NODES)
    say(f"The sandbox is up: {nodes}. The GPUs are placeholders.")
    say('Point this shell at it with: eval "$(clusterq sandbox env)"')


@sandbox.command()
def down() -> None:
    """Cancel its jobs, and stop all of its processes. Run directories stay.

    Example: clusterq sandbox down
    """
    from clusterq.sandbox.lifecycle import Sandbox, default_folder

    Sandbox(default_folder()).down()
    say("The sandbox is down.")


@sandbox.command()
def env(json_output: JsonFlag = False) -> None:
    """Print the variables that point a shell at it.

    Example: eval "$(clusterq sandbox env)"
    """
    from clusterq.sandbox.lifecycle import Sandbox, default_folder

    running = Sandbox(default_folder())
    if not running.is_up():
        raise SlurmUnreachable("The sandbox is not running.", "Start it with `clusterq sandbox up`.")
    if json_output:
        print_json(running.environ())
    else:
        typer.echo(
            "\n".join(f"export {name}={shlex.quote(value)}" for name, value in running.environ().items())
        )
