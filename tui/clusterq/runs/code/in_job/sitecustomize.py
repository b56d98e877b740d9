"""Makes a job's Python read the frozen code. This folder is on the job's PYTHONPATH, so Python runs it at start."""

import os
import sys

_HERE = os.path.dirname(__file__)


def _run_the_environments_own(position: int) -> None:
    """Run the sitecustomize that this one hides. One that stands before it has run already."""
    machinery = sys.modules["_frozen_importlib_external"]
    spec = machinery.PathFinder.find_spec(__name__, sys.path[position:])
    if spec and spec.loader:
        module = sys.modules["_frozen_importlib"].module_from_spec(spec)
        sys.modules[__name__] = module
        spec.loader.exec_module(module)


def _start() -> None:
    position = sys.path.index(_HERE) if _HERE in sys.path else 0
    # A job that this one submits inherits the variables, and has code of its own.
    is_this_job = os.environ.get("CLUSTERQ_CODE_JOB") == os.environ.get("SLURM_JOB_ID", "")
    if is_this_job and "clusterq_frozen" not in sys.modules:
        try:
            __import__("clusterq_frozen.start").start.start(os.environ["CLUSTERQ_CODE"])
        except Exception as error:
            # Python would print a line and go on, with whatever the files hold today.
            sys.stderr.write(f"clusterq: error: cannot read the job's frozen code: {error}\n")
            sys.stderr.flush()
            os._exit(1)
    sys.path[:] = [entry for entry in sys.path if not entry.endswith("/.clusterq")]
    _run_the_environments_own(position)


if __name__ == "sitecustomize":
    _start()
