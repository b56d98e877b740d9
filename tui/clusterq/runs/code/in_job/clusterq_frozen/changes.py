"""Records which files differ from the submitted ones, since whatever has no hook reads the live ones."""

import os
import sys
from _io import open

from . import index

_MOST_TOLD = 10


def store(run_dir: str, name: str, paths: "list[str]") -> bool:
    """Write a list into the run directory. Tell whether this was the first process to do so."""
    folder = f"{run_dir}/{index.EDITED}"
    try:
        os.makedirs(folder, exist_ok=True)
        with open(f"{folder}/{name}{index.CHANGES_SUFFIX}", "xb") as file:
            file.write(b"".join(os.fsencode(path) + b"\0" for path in paths))
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def record_at_start(run_dir: str, paths: "list[str]", is_python: bool) -> None:
    """List the changes in the run directory and in the log, once for each attempt."""
    attempt = f"{os.environ['CLUSTERQ_CODE_JOB']}.{os.environ.get('SLURM_RESTART_COUNT', '0')}"
    if not paths or not store(run_dir, attempt, paths):
        return
    # That shell scripts, and a Python program's modules, are as they were submitted goes without saying.
    unsaid = (".sh", ".py") if is_python else (".sh",)
    told = [path for path in sorted(paths) if not path.endswith(unsaid)]
    if told:
        more = f" and {len(told) - _MOST_TOLD} more" if len(told) > _MOST_TOLD else ""
        sys.stderr.write(
            f"clusterq: changed since the submit: {', '.join(told[:_MOST_TOLD])}{more}. Python and Bash read the "
            "submitted version; other languages, compiled code, `*` and `python -I`, `-E` or `-S` get today's\n"
        )
