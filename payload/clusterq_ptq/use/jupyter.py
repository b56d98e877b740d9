"""`python -m clusterq_ptq.use.jupyter`: JupyterLab, with the job's key as its token.

It runs in this process, so its options are on no command line, and they win over the user's configuration files.
"""

import os
import sys
import tempfile

from clusterq_ptq.spec.declaration import parse_arguments
from clusterq_ptq.spec.servers import JupyterSettings, check_jupyter_flags
from clusterq_ptq.use import access
from clusterq_ptq.use.environment import exit_status_of, require_module, take_program_environment

_PORT_AT_HOME = 8888


def jupyter() -> None:
    settings = JupyterSettings(**parse_arguments(JupyterSettings, f"python -m {__package__}.jupyter", None))
    check_jupyter_flags(settings.flags)
    require_module("jupyterlab")
    take_program_environment()
    # It will hold the token and the kernels' sockets, whose paths have to be short.
    with tempfile.TemporaryDirectory(prefix="clusterq-jupyter-", dir="/tmp") as private:
        os.environ["JUPYTER_RUNTIME_DIR"] = private
        from jupyterlab.labapp import LabApp

        port = access.free_port(settings.host, settings.port)
        server = LabApp.initialize_server(argv=_options(settings, port))
        # The old settings of NotebookApp win even over options. The port is not open yet.
        server.ip, server.port, server.identity_provider.token = settings.host, port, access.key()
        headline = f"JupyterLab runs on {access.node_name()}, port {port}."
        # The loop's first task opens the port, and this is its next.
        server.io_loop.add_callback(
            access.announce, headline, settings.host, port, _PORT_AT_HOME, f"{server.base_url}lab"
        )
        server.start()


def _options(settings: JupyterSettings, port: int) -> list[str]:
    options = [
        f"--ServerApp.root_dir={settings.folder}",
        f"--ServerApp.ip={settings.host}",
        f"--ServerApp.port={port}",
        "--ServerApp.port_retries=0",
        "--ServerApp.identity_provider_class=jupyter_server.auth.PasswordIdentityProvider",
        # A setting for a subclass wins over one for its base, so these name the classes that are in use.
        f"--PasswordIdentityProvider.token={access.key()}",
        "--PasswordIdentityProvider.hashed_password=",
        # Over TCP, anyone on the node could subscribe to a kernel's output, which no key protects.
        "--KernelManager.transport=ipc",
        "--ServerKernelManager.transport=ipc",
    ]
    defaults = ["--no-browser", "--allow-root"]
    # Its notices would push the tunnel's line out of sight, and name an address that does not work.
    if not any(flag.startswith(("--debug", "--log-level")) for flag in settings.flags):
        defaults.append("--log-level=WARN")
    return [*options, *(flag for flag in defaults if flag not in settings.flags), *settings.flags]


if __name__ == "__main__":
    sys.exit(exit_status_of(jupyter))
