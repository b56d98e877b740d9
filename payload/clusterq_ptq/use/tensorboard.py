"""`python -m clusterq_ptq.use.tensorboard`: TensorBoard, behind the job's key.

TensorBoard has no authentication, so a proxy would leave its own port open to everyone on the node. Instead its
application runs in this process, inside the guard, and there is no other port.
"""

import os
import sys
from typing import Any

from clusterq_ptq.spec.declaration import parse_arguments
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.servers import TensorBoardSettings, check_tensorboard_flags
from clusterq_ptq.use import access
from clusterq_ptq.use.browser_guard import BrowserGuard
from clusterq_ptq.use.environment import exit_status_of, require_module

_PORT_AT_HOME = 6006


def tensorboard() -> None:
    arguments = parse_arguments(TensorBoardSettings, f"python -m {__package__}.tensorboard", None)
    settings = TensorBoardSettings(**arguments)
    check_tensorboard_flags(settings.flags)
    require_module("tensorboard")
    from tensorboard import main_lib, program
    from tensorboard.plugins.base_plugin import FlagsError

    main_lib.global_init()
    board = program.TensorBoard(server_class=lambda app, flags: _GuardedServer(app, flags, settings))
    try:
        # The fast loader is a second server, whose port anyone could read the events from.
        board.configure(["tensorboard", f"--logdir={settings.logdir}", *settings.flags, "--load_fast=false"])
    except FlagsError as error:
        raise JobRefused(f"TensorBoard refuses its options: {error}", "Change the plan's flags.") from error
    board.main()


class _GuardedServer:
    """It has the methods that TensorBoard asks of a server."""

    def __init__(self, app: Any, flags: Any, settings: TensorBoardSettings) -> None:
        from werkzeug.serving import WSGIRequestHandler, make_server

        # A request's line may hold the key, so none is logged.
        quiet = type("QuietHandler", (WSGIRequestHandler,), {"log": lambda *_: None})
        self._host, self._path = settings.host, f"{flags.path_prefix}/"
        # A browser sends a cookie of localhost to all its ports, so two jobs need two names.
        guard = BrowserGuard(app, access.key(), f"clusterq-{os.environ.get('SLURM_JOB_ID', '')}")
        with access.listen(settings.host, settings.port) as listener:
            self._port = listener.getsockname()[1]
            self._server = make_server(
                self._host, self._port, guard, threaded=True, request_handler=quiet, fd=listener.fileno()
            )

    def get_url(self) -> str:
        return f"http://{self._host}:{self._port}{self._path}"

    def print_serving_message(self) -> None:
        headline = f"TensorBoard runs on {access.node_name()}, port {self._port}."
        access.announce(headline, self._host, self._port, _PORT_AT_HOME, self._path)

    def serve_forever(self) -> None:
        self._server.serve_forever()


if __name__ == "__main__":
    sys.exit(exit_status_of(tensorboard))
