"""The flags that set a plan's keys, for `submit`, `resubmit` and `fit`."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from clusterq.cli import completion
from clusterq.plan.flags import PANELS, Flag

_SET = Flag("set", "--set", "KEY=VALUE...", "Any key of a plan, as in --set resources.gpu_request=gres.")
_GRES = Flag("gres", "--gres", "gpu[:TYPE]:N", "GPUs on each node, for sites that want --gres.")
_COMPLETIONS = {
    "resources.partition": completion.partitions,
    "resources.gpu_type": completion.gpu_types,
    "quantize.recipe": completion.recipes,
}


class CommandAfterDashes(TyperCommand):
    """A command that keeps what follows `--` apart from the plan file, word for word."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[split + 1 :]
        try:
            return super().parse_args(ctx, args[:split])
        except Exception as error:
            # Typer prints a usage error itself, and quotes the words that it could not place.
            if hasattr(error, "message"):
                from clusterq.plan.secrets import redact

                hint = "\nYour own command goes after --." if "extra argument" in error.message else ""
                if ctx.info_name == "resubmit" and (hint or "No such option" in error.message):
                    hint = "\nYour program's arguments go after --, as in: -- --lr 1e-4"
                error.message = redact(error.message) + hint
            raise


def with_plan_flags(
    command: Callable[..., None], only: Callable[[Flag], bool] = lambda _: True, *, has_defaults: bool = True
) -> Callable[..., None]:
    """Add the flags, or `only` some, to a command, whose first parameter receives them as one partial plan."""
    flags: list[tuple[Flag, str]] = []
    for panel, members in PANELS.items():
        flags += [(flag, panel) for flag in members if only(flag)]
    if not has_defaults:
        flags = [(flag._replace(help=flag.help.partition("Default")[0]), panel) for flag, panel in flags]
    resources_panel = next(iter(PANELS))
    flags += [(_GRES, resources_panel), (_SET, "Options")]

    @functools.wraps(command)
    def wrapper(ctx: typer.Context, **arguments: Any) -> None:
        from clusterq.plan.flag_values import flags_as_values

        given = {flag.key: arguments.pop(_parameter_name(flag)) for flag, _ in flags}
        given["command"] = ctx.meta["command"]
        command(flags_as_values(given), **arguments)

    # Typer builds a command from its function's signature, so the wrapper gets one with a parameter for each flag.
    own = list(inspect.signature(command).parameters.values())[1:]
    context = inspect.Parameter("ctx", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)
    parameters = [context, *own]
    for flag, panel in flags:
        parameters.append(_parameter(flag, panel))
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _parameter_name(flag: Flag) -> str:
    return f"flag_{flag.key.replace('.', '_')}"


def _parameter(flag: Flag, panel: str) -> inspect.Parameter:
    """Return the parameter from which Typer builds the flag.

    Values stay text, so that flags and plan files are checked by the same rules.
    """
    one = str if flag.metavar else bool
    kind = list[str] if flag.metavar.endswith("...") else one
    option = typer.Option(
        *flag.spellings.split(),
        metavar=flag.metavar.removesuffix("...") or None,
        help=flag.help,
        rich_help_panel=panel,
        show_default=False,
        autocompletion=_COMPLETIONS.get(flag.key),
    )
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        _parameter_name(flag), inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
