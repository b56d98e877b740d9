"""Small projects, and a way to run their commands under a frozen copy without Slurm."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from clusterq.plan.profile import Profile
from clusterq.plan.script import environment, frozen_code
from clusterq.runs.code.record import read_code
from clusterq.runs.code.snapshot import Snapshot
from clusterq.workloads.draft import make_draft


def git(folder, *arguments):
    settings = ["-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "protocol.file.allow=always"]
    done = subprocess.run(
        ["git", "-C", folder, *settings, *arguments], check=True, capture_output=True, text=True
    )
    return done.stdout.strip()


def write(folder, files):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if text.startswith("#!"):
            path.chmod(0o755)
    return Path(folder)


def repository(folder, files):
    write(folder, files)
    git(folder, "init", "-q", "-b", "main")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "Start")
    return Path(folder)


def edit_all(folder):
    """Turn `old` into `new` in every file. The sizes stay, and so do the times."""
    for path in Path(folder).rglob("*"):
        if path.is_file() and not {".git", "__pycache__"} & set(path.parts) and b"old" in path.read_bytes():
            status = path.stat()
            path.write_bytes(path.read_bytes().replace(b"old", b"new"))
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def draft_of(workdir, *command, **values):
    values.setdefault("launch", {})["workdir"] = str(workdir)
    if command:
        values["command"] = list(map(str, command))
    return make_draft(values, Profile(), None)


class Frozen:
    """A run directory with its copy. `run` uses the lines of the job's own script, less those for Slurm."""

    def __init__(self, runs, workdir, *command, snapshot=None, **values):
        self.draft = draft_of(workdir, *command, **values)
        runs.mkdir(exist_ok=True)
        self.folder = runs / f"run-{len(list(runs.glob('run-*')))}"
        self.folder.mkdir()
        (snapshot or Snapshot()).give_to(self.folder, self.draft)
        self.record = read_code(self.folder)

    @property
    def copied(self):
        top = self.record.folder
        return sorted(str(path.relative_to(top)) for path in top.rglob("*") if not path.is_dir())

    def run(self, attempt=0, status=0, **variables):
        plan = self.draft.plan
        lines = ["set -euo pipefail", frozen_code.begin(plan), f"cd {shlex.quote(plan.launch.workdir)}"]
        lines.append(frozen_code.around_setup(plan, environment.setup(plan.runtime)))
        if plan.body:
            lines += [frozen_code.before_body(plan), "set +euo pipefail", plan.body]
        else:
            lines.append(f'bash -c \'set -eu\n{frozen_code.in_task(plan)}\nexec "$@"\' task "$@"')
        (self.folder / "batch").write_text("\n".join(lines))
        programs = Path(plan.runtime.venv, "bin") if plan.runtime.venv else Path(sys.executable).parent
        variables |= {
            "CLUSTERQ_RUN_DIR": str(self.folder),
            "SLURM_JOB_ID": "7",
            "SLURM_JOB_UID": str(os.getuid()),
            "SLURM_RESTART_COUNT": str(attempt),
            "PATH": f"{programs}:{os.environ['PATH']}",
        }
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.done = subprocess.run(
            ["bash", self.folder / "batch", *plan.command],
            cwd=self.folder,
            env=inherited | plan.runtime.env | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        assert self.done.returncode == status, self.done.stderr
        return self.done.stdout.split()
