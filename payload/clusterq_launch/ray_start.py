"""`ray start`, in the job's own Python, whichever `ray` is first on PATH."""

from __future__ import annotations

import os

from ray._private import ray_constants, services
from ray.scripts.scripts import cli

from clusterq_launch.ray_address import LOOPBACK, SPANS_MACHINES


def main(arguments: list[str]) -> None:
    if os.environ.get(SPANS_MACHINES) == "0":
        # On loopback Ray refuses a second node, and otherwise it swaps that address for a public one.
        ray_constants.ENABLE_RAY_CLUSTER = True
        services.get_node_ip_address = lambda address=None: LOOPBACK
    cli(["start", *arguments], prog_name="ray")
