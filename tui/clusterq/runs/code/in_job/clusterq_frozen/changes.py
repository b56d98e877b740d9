"""Records which frozen files differ from the live ones as a job starts. What has no hook reads the live ones."""

import os
import sys

from . import index
from .files import FrozenFiles

_MOST_TOLD = 10


def record(code: str, files: FrozenFiles, changed: "list[str]", is_python: bool) -> None:
    """List the edits in the run directory and in the log, once for each attempt."""
    edits = sorted(path for path in changed if files.changed_at(path))
    if not edits:
        return
    folder = f"{os.path.dirname(code)}/{index.EDITED}"
    attempt = f"{os.environ['CLUSTERQ_CODE_JOB']}.{os.environ.get('SLURM_RESTART_COUNT', '0')}"
    os.makedirs(folder, exist_ok=True)
    try:
        with open(f"{folder}/{attempt}{index.CHANGES_SUFFIX}", "xb") as file:
            file.write(b"".join(os.fsencode(path) + b"\0" for path in edits))
    except FileExistsError:
        return
    # That shell scripts, and a Python program's modules, are as they were submitted goes without saying.
    unsaid = (".sh", ".py") if is_python else (".sh",)
    told = [path for path in edits if not path.endswith(unsaid)]
    if told:
        more = f" and {len(told) - _MOST_TOLD} more" if len(told) > _MOST_TOLD else ""
        sys.stderr.write(
            f"clusterq: changed since the submit: {', '.join(told[:_MOST_TOLD])}{more}. Python and Bash read the "
            "submitted version; other languages, compiled code and `python -I`, `-E` or `-S` read today's\n"
        )
