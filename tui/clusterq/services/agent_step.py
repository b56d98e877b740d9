"""Running one of the agent's modules on a job's nodes, in a step beside the job's own."""

import io
import sys
import zipfile
from collections.abc import Sequence

from clusterq.plan.payload import AGENT_PACKAGE, payload_folder
from clusterq.slurm.jobs import Job
from clusterq.slurm.overlap import run_beside

# The agent comes as a zip file on standard input, so the nodes need not see where clusterq is installed.
_RUN_MODULE = """\
import sys, tempfile
with tempfile.NamedTemporaryFile() as file:
    file.write(sys.stdin.buffer.read())
    file.flush()
    sys.path.insert(0, file.name)
    from clusterq_agent.{module} import main
main()
"""
# A task that fails could make Slurm end the others, and would count against the job in accounting.
# $0 is clusterq's own Python, for nodes that have none on PATH.
_NEVER_FAILS = '"$(command -v python3 || echo "$0")" -I -S -c "$@" || cat > /dev/null'


def ask_nodes(job: Job, module: str, arguments: Sequence[str] = (), nodes: Sequence[str] = ()) -> list[str]:
    """Run the module's `main` on these nodes, or on all of the job's. Return the JSON text that each printed."""
    argv = ["sh", "-c", _NEVER_FAILS, sys.executable, _RUN_MODULE.format(module=module), *arguments]
    # A site's prolog may have printed something first.
    return [text[text.find('{"') :] for text in run_beside(job, argv, _zipped_agent(), nodes)]


def _zipped_agent() -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path in payload_folder(AGENT_PACKAGE).glob("*.py"):
            archive.writestr(f"{AGENT_PACKAGE}/{path.name}", path.read_bytes())
    return packed.getvalue()
