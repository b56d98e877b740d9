"""Jupyter and TensorBoard: what is refused before the queue and, for real, that only the key opens them."""

import http.client
import json
import re
import subprocess
from pathlib import Path
from venv import create as create_venv

import psutil
import pytest

from clusterq.plan.flag_values import flags_as_values
from clusterq.plan.merge import stack
from clusterq.plan.template_catalogue import read_template
from clusterq.services.planning import Planner
from clusterq_ptq.use.browser_guard import BrowserGuard
from support.cluster import clusterq, clusterq_json, log_of, slurm, wait_until

# As a user who once found the token a nuisance would have it.
CARELESS_CONFIG = """\
c.ServerApp.token = ""
c.IdentityProvider.token = ""
c.PasswordIdentityProvider.token = ""
c.NotebookApp.token = ""
c.NotebookApp.ip = "localhost"
c.ServerApp.password = ""
c.ServerApp.ip = "localhost"
c.ServerApp.port = 8888
c.KernelManager.transport = "tcp"
c.AsyncIOLoopKernelManager.transport = "tcp"
"""
RUN_CELL = """\
import asyncio, json, sys
from tornado.httpclient import HTTPRequest
from tornado.websocket import websocket_connect

async def main():
    url, key = sys.stdin.read().split()
    socket = await websocket_connect(HTTPRequest(url, headers={"Authorization": "token " + key}, request_timeout=200))
    header = {"msg_id": "1", "msg_type": "execute_request", "session": "s", "username": "", "version": "5.3"}
    content = {"code": "import os; print(os.environ['CUDA_VISIBLE_DEVICES'], 'RANK' in os.environ)", "silent": False}
    message = {"header": header, "parent_header": {}, "metadata": {}, "content": content, "channel": "shell"}
    await socket.write_message(json.dumps(message))
    while (answer := json.loads(await socket.read_message()))["msg_type"] != "stream":
        pass
    print(answer["content"]["text"], end="")

asyncio.run(main())
"""


def checked(template, *assignments, **flags):
    given = flags_as_values({"set": list(assignments), **flags})
    return Planner().check_locally(stack(read_template(template), given))


@pytest.fixture
def bare_env(tmp_path):
    create_venv(tmp_path / "bare", symlinks=True)
    return tmp_path / "bare"


@pytest.mark.parametrize(("template", "package"), [("jupyter", "jupyterlab"), ("tensorboard", "tensorboard")])
def test_a_missing_server_is_refused_with_a_fix_that_is_accepted(bare_env, template, package):
    (finding,) = checked(template, f"venv={bare_env}").findings
    assert (finding.severity, finding.rule) == ("error", "missing-packages")
    assert f"--package {package}" in finding.fix
    assert not checked(template, f"venv={bare_env}", f"packages={package}").findings

    next(bare_env.glob("lib/python3.*")).rename(bare_env / "lib/python3.9")
    assert "has Python 3.9" in checked(template, f"venv={bare_env}").findings[0].message


@pytest.mark.parametrize(
    ("template", "assignment", "cause"),
    [
        ("jupyter", "flags=--ServerApp.token=", "sets --ServerApp.token itself"),
        ("jupyter", "flags=--ip=0.0.0.0", "sets --ip itself"),
        ("jupyter", "folder=/absent", "does not exist"),
        ("jupyter", "nodes=2", "is one process"),
        ("tensorboard", "flags=--bind", "sets --bind itself"),
        ("tensorboard", "flags=--load_fast=true", "sets --load_fast itself"),
        ("tensorboard", f"logdir={__file__}", "is no folder"),
    ],
)
def test_what_would_fail_or_open_the_server_is_refused(template, assignment, cause):
    findings = checked(template, assignment).findings
    assert any(cause in finding.message and finding.severity == "error" for finding in findings)


@pytest.mark.parametrize("template", ["serve", "jupyter", "tensorboard"])
def test_a_key_that_all_servers_have_needs_no_table(template):
    plan = checked(template, "port=9000", "host=0.0.0.0").draft.plan
    assert (plan.workload, plan.bundled.port, plan.bundled.host) == (template, 9000, "0.0.0.0")
    assert plan.resources.gpus_per_node == (0 if template == "tensorboard" else 1)


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        ({}, "401"),
        ({"QUERY_STRING": "token="}, "401"),
        ({"QUERY_STRING": "token=ke"}, "401"),
        ({"QUERY_STRING": "token=k%C3%A9y%ff"}, "401"),
        ({"HTTP_COOKIE": "other=key; job=keys"}, "401"),
        ({"HTTP_AUTHORIZATION": "Bearer \xff"}, "401"),
        ({"HTTP_COOKIE": 'odd="{; job=key'}, "200"),
        ({"HTTP_AUTHORIZATION": "Bearer key"}, "200"),
        ({"QUERY_STRING": "token=key", "PATH_INFO": "//elsewhere\r\n"}, "303"),
    ],
)
def test_the_guard_passes_only_the_key(request_, status):
    answers = []
    guard = BrowserGuard(lambda _, start: start("200 OK", []), "key", "job")
    guard(request_, lambda line, headers: answers.append((line, dict(headers))))
    ((line, headers),) = answers
    assert line.startswith(status)
    assert headers.get("Location") == ("/elsewhere%0D%0A" if status == "303" else None)


class Server:
    def __init__(self, template, *flags, env=None):
        self.job = clusterq_json("submit", f"--template={template}", *flags, env=env)
        self.folder = Path(self.job["run_dir"])
        wait_until(lambda: "needs the key" in log_of(self.job) or (self.folder / "exit.json").exists(), 300)
        tunnel = re.search(r"ssh -N -L \d+:127.0.0.1:(\d+) -J \S+@\S+ \S+@h100-\d\n", log_of(self.job))
        assert tunnel, log_of(self.job)
        self.port, self.key = int(tunnel[1]), (self.folder / "api-key").read_text().strip()

    def ask(self, path, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=200)
        connection.request(method, path, headers=headers)
        answer = connection.getresponse()
        answer.body = answer.read()
        connection.close()
        return answer

    def processes(self):
        found = []
        for process in psutil.process_iter(["environ", "name"]):
            if (process.info["environ"] or {}).get("CLUSTERQ_RUN_DIR") == str(self.folder):
                found.append(process)
        return found

    def assert_is_private(self):
        """Its one port is the guarded one, and the key is nowhere that another user could read."""
        processes = self.processes()
        ports = set()
        for process in processes:
            assert self.key not in " ".join(process.cmdline())
            if process.name() != "srun":
                ports |= {tuple(item.laddr) for item in process.net_connections() if item.status == "LISTEN"}
        assert ("127.0.0.1", self.port) in ports
        assert self.key not in slurm("scontrol", "--details", "show", "job") + slurm(
            "scontrol", "show", "step"
        )
        holders = [
            path
            for path in self.folder.rglob("*")
            if path.is_file() and self.key.encode() in path.read_bytes()
        ]
        assert holders == [self.folder / "api-key"]
        assert holders[0].stat().st_mode & 0o077 == 0
        return ports - {("127.0.0.1", self.port)}


@pytest.mark.slow
def test_jupyter_runs_a_cell_only_for_the_key_whatever_its_configuration(sandbox, servers_env, tmp_path):
    (tmp_path / "jupyter_server_config.py").write_text(CARELESS_CONFIG)
    folders = {"JUPYTER_CONFIG_DIR": str(tmp_path), "HOME": str(tmp_path), "JUPYTER_TOKEN": "guessable"}
    server = Server("jupyter", f"--venv={servers_env}", env=folders)
    for path in ("/api/contents", "/api/kernels", "/api/contents?token=guessable", "/api/contents?token="):
        assert server.ask(path).status == 403
    assert server.ask("/api/kernels", "POST").status == 403
    assert server.ask("/lab").getheader("Location").startswith("/login")
    assert server.ask(f"/lab?token={server.key}").status == 200
    assert server.ask(f"/absent?token={server.key}").status == 404

    kernel = json.loads(server.ask("/api/kernels", "POST", Authorization=f"token {server.key}").body)["id"]
    told = f"ws://127.0.0.1:{server.port}/api/kernels/{kernel}/channels {server.key}"
    cell = subprocess.run(
        [servers_env / "bin/python", "-c", RUN_CELL], input=told, capture_output=True, text=True
    )
    assert cell.stdout == "0 False\n", cell.stderr
    # ipykernel has one port through which its forks print. It sends nothing, and takes only what has its own key.
    assert len(server.assert_is_private()) <= 1
    private = Path(next(item for item in server.processes() if "-f" in item.cmdline()).cmdline()[-1]).parent
    assert private.stat().st_mode & 0o077 == 0
    assert sum(path.is_socket() for path in private.iterdir()) == 5
    assert not clusterq_json("top", server.job["job_id"])["alerts"]

    slurm("scancel", server.job["job_id"])
    wait_until(lambda: not private.exists())


@pytest.mark.slow
def test_tensorboard_shows_its_events_only_for_the_key(sandbox, servers_env, tmp_path):
    write = "from tensorboard.summary import Writer; w = Writer('runs/a'); w.add_scalar('loss', 0.5, 7); w.close()"
    subprocess.run([servers_env / "bin/python", "-c", write], check=True)
    server = Server("tensorboard", f"--venv={servers_env}", "--set=logdir=runs")
    scalars = "/data/plugin/scalars/scalars?run=a&tag=loss"
    for path in ("/", "/data/runs", "/index.js", scalars, "/?token=wrong"):
        assert server.ask(path).status == 401
    cookie = server.ask(f"/?token={server.key}").getheader("Set-Cookie").partition(";")[0]
    assert b"TensorBoard" in server.ask("/", Cookie=cookie).body
    wait_until(lambda: server.ask(scalars, Cookie=cookie).status == 200)
    assert json.loads(server.ask(scalars, Cookie=cookie).body)[0][1:] == [7, 0.5]
    assert not server.assert_is_private()

    taken = ["--nodelist=h100-1", f"--set=port={server.port}", f"--venv={servers_env}"]
    second = clusterq("submit", "--template=tensorboard", "--follow", *taken, status=1)
    assert "Address already in use" in second.stdout
