"""The `clusterq` command: what it is made of, and how errors leave it."""

import errno
import os
import sys
from typing import Annotated

import typer

from clusterq.base.errors import ClusterqError
from clusterq.cli import (
    chain,
    check,
    code,
    compare,
    control,
    demo,
    doctor,
    edit,
    fetch,
    fit,
    gpus,
    import_,
    init,
    jobs,
    logs,
    metrics,
    recipes,
    report,
    resubmit,
    shell,
    stacks,
    submit,
    templates,
    top,
    usage,
    why,
)
from clusterq.cli.output import print_problem
from clusterq.cli.plan_flags import CommandAfterDashes
from clusterq.cli.sandbox import sandbox

cli = typer.Typer(
    pretty_exceptions_enable=False,
    # Help texts hold brackets and backticks of their own.
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["--help", "-h"]},
)

cli.command()(gpus.gpus)
cli.command(cls=CommandAfterDashes)(submit.submit)
cli.command(cls=CommandAfterDashes)(resubmit.resubmit)
cli.command()(jobs.jobs)
cli.command()(top.top)
cli.command()(logs.logs)
cli.command()(metrics.metrics)
cli.command()(compare.compare)
cli.command()(why.why)
cli.command()(chain.chain)
cli.command()(stacks.stacks)
cli.command(cls=CommandAfterDashes)(shell.shell)
cli.command(cls=CommandAfterDashes)(edit.edit)
cli.command()(usage.usage)
cli.command()(code.code)
cli.command()(control.cancel)
cli.command()(control.hold)
cli.command()(control.release)
cli.command()(control.requeue)
cli.command()(report.report)
cli.command(cls=CommandAfterDashes)(fit.fit)
cli.command()(check.check)
cli.command("import")(import_.import_)
cli.command()(fetch.fetch)
cli.command()(templates.templates)
cli.command()(recipes.recipes)
cli.command()(init.init)
cli.command()(doctor.doctor)
cli.command()(demo.demo)
cli.add_typer(sandbox, name="sandbox")


@cli.callback(invoke_without_command=True)
def clusterq(
    ctx: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")] = False,
) -> None:
    """Plan, check, submit and watch distributed GPU jobs on Slurm. With no command, the app opens."""
    if version:
        from importlib.metadata import version as installed_version

        typer.echo(f"clusterq {installed_version('clusterq')}")
        raise typer.Exit
    if ctx.invoked_subcommand is None:
        typer.echo(ctx.get_help())


def main() -> None:
    arguments = sys.argv[1:]
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    debug = "--debug" in own
    if debug:
        # It is accepted after the command's name too.
        arguments.remove("--debug")
    try:
        cli(arguments, prog_name="clusterq")
    except BrokenPipeError:
        # Python would complain again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except Exception as error:
        if debug:
            raise
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = f"Cannot write {error.filename or 'the output'}: {error.strerror}."
            error = ClusterqError(cause, "Free some space there, or write to another disk.")
        elif not isinstance(error, ClusterqError):
            fix = "Run the command again with --debug to see where."
            error = ClusterqError(f"{type(error).__name__}: {error}", fix)
        from clusterq.plan.secrets import redact

        print_problem("error", redact(error.cause), redact(error.fix))
        sys.exit(error.exit_status)
