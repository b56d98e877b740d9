"""The Connect tab: how to reach the job's server from the user's own machine."""

from rich.console import Group, RenderableType
from rich.text import Text

from clusterq.app.job.tab import TextTab
from clusterq.app.keys import tab_bindings
from clusterq.base.text import printable
from clusterq.runs.server import Server, read_server
from clusterq.runs.tracking import TrackedJob

_POLL_SECONDS = 1


class ConnectTab(TextTab):
    HELP = (
        "How to reach the job's server from your own machine. Whoever sees the key here can use the server."
    )
    BINDINGS = tab_bindings("connect")
    _server: Server | None = None

    def on_mount(self) -> None:
        self.set_interval(_POLL_SECONDS, self._look_again)

    def _look_again(self) -> None:
        if self.is_in_front and not self._server and self.tracked.job.state == "RUNNING":
            self.reload()

    def read(self, tracked: TrackedJob) -> RenderableType:
        job, run = tracked.job, tracked.run
        assert run
        server = self._server = read_server(run, job.restarts) if job.state == "RUNNING" else None
        if job.has_ended:
            return Text("The job has ended, and its server with it.")
        if not server:
            return Text("The tunnel's command appears here once the server has started.", "dim")
        copies = f"({self.app.key_for('connect.link')} copies it)"
        if run.workload == "serve":
            use = _step(f"2. Send requests to {server.address} with this key {copies}", server.key)
        else:
            use = _step(f"2. Open in your browser {copies}", _link(server))
        tunnel = _step(
            f"1. Run on your own machine ({self.app.key_for('job.copy')} copies it)", server.tunnel
        )
        return Group(tunnel, "", use)

    def action_link(self) -> None:
        if self._server and self.tracked.run:
            is_api = self.tracked.run.workload == "serve"
            self.app.copy_to_clipboard(self._server.key if is_api else _link(self._server))
            self.app.notify("Copied the key." if is_api else "Copied the link.")

    def to_copy(self) -> tuple[str, str]:
        return (self._server.tunnel, "the tunnel's command.") if self._server else super().to_copy()


def _link(server: Server) -> str:
    return f"{server.address}?token={server.key}"


def _step(heading: str, line: str) -> RenderableType:
    return Group(Text(printable(heading), "bold"), Text(printable(line), "cyan", overflow="fold"))
