"""Keeps the Python programs of a sandbox's jobs on loopback.

The sandbox copies this file to the front of every task's PYTHONPATH, so any Python 3 imports it as it
starts. It needs the standard library alone.
"""

import importlib.machinery
import importlib.util
import os
import socket
import sys
from typing import Any

_LOOPBACK = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}
_EVERY_ADDRESS = ("", "0.0.0.0", "::")
# The positional parameters of torch.distributed.TCPStore.
_STORE_PARAMETERS = (
    "host_name port world_size is_master timeout wait_for_workers multi_tenant master_listen_fd use_libuv"
).split()

_bind = socket.socket.bind


def _bind_to_loopback(self: socket.socket, address: Any) -> None:
    if self.family in _LOOPBACK and address[0] in _EVERY_ADDRESS:
        address = (_LOOPBACK[self.family], *address[1:])
    _bind(self, address)


def _is_this_machine(host: str) -> bool:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as trial:
            _bind(trial, address)
    except OSError:
        return False
    return True


def _keep_on_loopback(store_class: Any) -> None:
    """TCPStore listens on every address, unless it is handed a socket."""
    original = store_class.__init__

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        for position, value in enumerate(arguments):
            options[_STORE_PARAMETERS[position]] = value
        if options.get("is_master") or _is_this_machine(options["host_name"]):
            options["host_name"] = "127.0.0.1"
        if options.get("is_master") and options.get("master_listen_fd") is None:
            try:
                listener = socket.create_server(("127.0.0.1", options["port"]))
                options["port"] = listener.getsockname()[1]
                options["master_listen_fd"] = listener.detach()
            except OSError:
                # The port is taken. torch then shares its own server there, or fails as it always does.
                pass
        original(self, **options)

    store_class.__init__ = __init__


class _WatchForTorch:
    """An import finder that finds nothing. It is asked at every import, and so sees TCPStore appear."""

    def find_spec(self, *_: Any) -> None:
        store_class = getattr(sys.modules.get("torch.distributed"), "TCPStore", None)
        if store_class and not hasattr(self, "done"):
            self.done = True
            _keep_on_loopback(store_class)


def _run_the_environments_own() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120 - pathlib would slow the start of every program
    spec = importlib.machinery.PathFinder.find_spec(__name__, [entry for entry in sys.path if entry != here])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    socket.socket.bind = _bind_to_loopback  # type: ignore[method-assign,assignment]
    sys.meta_path.insert(0, _WatchForTorch())
    _run_the_environments_own()
