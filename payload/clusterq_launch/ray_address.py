"""The addresses of Ray's nodes. Left to itself, Ray takes the one that leads to the internet."""

from __future__ import annotations

import ipaddress
import socket

from clusterq_launch.task import Task

LOOPBACK = "127.0.0.1"
# With 0 here Ray keeps to loopback, as it does on a laptop.
SPANS_MACHINES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def is_one_machine(task: Task) -> bool:
    """Tell whether all the nodes are this machine, as in the sandbox."""
    return task.head_address in (LOOPBACK, "localhost")


def of_head(task: Task) -> str:
    # Sorted, IPv4 comes first.
    found = sorted(socket.getaddrinfo(task.head_address, None, type=socket.SOCK_STREAM))
    return str(found[0][4][0])


def of_this_node(task: Task) -> str | None:
    """Return the address to announce. None leaves it to Ray, whose workers take the one that leads to the head."""
    head = of_head(task)
    # Some systems give their own name a loopback address, which the other nodes cannot use.
    return head if task.node == 0 and not ipaddress.ip_address(head).is_loopback else None


def with_port(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
