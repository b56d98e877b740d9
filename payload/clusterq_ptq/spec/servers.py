"""The options of the jobs that run a web server for their user: Jupyter and TensorBoard."""

import re
from dataclasses import dataclass, field
from typing import Annotated

from clusterq_ptq.spec.declaration import InputPath, Option
from clusterq_ptq.spec.errors import JobRefused

LOOPBACK = "127.0.0.1"
HOST_OPTION = Option("Where to listen. 0.0.0.0 suits a site without ssh to its nodes.", "ADDRESS")
PORT_OPTION = Option("Default: a free one.", "N", minimum=1024, maximum=65535)
# These jobs run in whatever environment the user works in, so they ask less than the rest of the payload.
MINIMUM_PYTHON = "3.10"

# TensorBoard takes any unique beginning of an option.
_OWN_OF_TENSORBOARD = ("--host", "--port", "--bind_all", "--load_fast", "--logdir", "--logdir_spec")
_OWN_OF_JUPYTER = re.compile(
    r"--?(\w+\.)?(ip|port|port[-_]retries|sock|transport|token|(hashed_)?password|identity_provider_class"
    r"|login_handler_class|notebook[-_]dir|root_dir)"
)


@dataclass(frozen=True, kw_only=True)
class JupyterSettings:
    """Run JupyterLab on this node, behind a key."""

    folder: Annotated[
        str, Option("The folder that it shows.", "FOLDER", path=InputPath("folder of notebooks"))
    ]
    host: Annotated[str, HOST_OPTION] = LOOPBACK
    port: Annotated[int | None, PORT_OPTION] = None
    flags: Annotated[list[str], Option("Other options of `jupyter lab`.", "OPTION")] = field(
        default_factory=list
    )


@dataclass(frozen=True, kw_only=True)
class TensorBoardSettings:
    """Run TensorBoard on this node, behind a key."""

    logdir: Annotated[
        str,
        Option(
            "The folder below which it looks for event files.",
            "FOLDER",
            path=InputPath("folder of event files", is_path=lambda value, _: "://" not in value),
        ),
    ]
    host: Annotated[str, HOST_OPTION] = LOOPBACK
    port: Annotated[int | None, PORT_OPTION] = None
    flags: Annotated[list[str], Option("Other options of `tensorboard`.", "OPTION")] = field(
        default_factory=list
    )


def check_jupyter_flags(flags: list[str]) -> None:
    """Refuse the options that would move the server, open it to others, or put a secret on a command line."""
    for name in _option_names(flags):
        if _OWN_OF_JUPYTER.fullmatch(name):
            raise _sets_it_itself(name, "folder")


def check_tensorboard_flags(flags: list[str]) -> None:
    for name in _option_names(flags):
        if name.startswith("--") and any(own.startswith(name) for own in _OWN_OF_TENSORBOARD):
            raise _sets_it_itself(name, "logdir")


def _option_names(flags: list[str]) -> list[str]:
    return [flag.partition("=")[0] for flag in flags]


def _sets_it_itself(option: str, folder_key: str) -> JobRefused:
    return JobRefused(
        f"The job sets {option} itself, so that only you can reach the server.",
        f"Leave it out. The plan has the keys {folder_key}, host and port.",
    )
