"""How to reach a job's server, as the job has recorded it."""

from typing import NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.base.files import read_json, read_user_text
from clusterq.runs.record import Run
from clusterq_ptq.spec import run_files


class Server(NamedTuple):
    # The ssh command for the user's own machine, and the address that then works there.
    tunnel: str
    address: str
    key: str


def read_server(run: Run, restarts: int) -> Server | None:
    """Return None until this attempt's server has started. An earlier attempt's was on another node or port."""
    path = run.folder / run_files.SERVER
    stored = read_json(path)
    if stored is None or stored.get("restarts") != restarts:
        return None
    tunnel, address = stored.get("tunnel"), stored.get("address")
    if not isinstance(tunnel, str) or not isinstance(address, str):
        raise ClusterqError(f"{path} is damaged.", "The job's log says how to reach the server.")
    return Server(tunnel, address, read_user_text(run.folder / run_files.API_KEY, "key").strip())
