"""Waits until every node has joined, so that the driver sees the whole cluster from its first line."""

from __future__ import annotations

import logging
import time

import ray


def main(arguments: list[str]) -> None:
    wanted = int(arguments[0])
    ray.init(logging_level=logging.ERROR, log_to_driver=False)
    # A node that cannot join fails its task, and srun then ends this one.
    while sum(node["Alive"] for node in ray.nodes()) < wanted:
        time.sleep(0.2)
    # Ray's errors give only the address, by which `why` then finds the node.
    for node in sorted(ray.nodes(), key=lambda node: node["NodeName"]):
        print(f"clusterq: Ray has {node['NodeName']} at {node['NodeManagerAddress']}")
    resources = ray.cluster_resources()
    cpus, gpus = resources.get("CPU", 0), resources.get("GPU", 0)
    print(f"clusterq: Ray is up; nodes {wanted}, CPUs {cpus:g}, GPUs {gpus:g}", flush=True)
    ray.shutdown()
