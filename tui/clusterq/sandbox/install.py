"""Slurm's programs: those of the machine, or the distribution's packages unpacked without root."""

import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from clusterq.base.errors import SlurmUnreachable
from clusterq.base.folders import cache_dir

CLIENTS = "sacct sacctmgr salloc sbatch scancel scontrol sdiag sinfo sprio squeue srun sshare".split()
# Marks a folder of a sandbox's wrappers, which are no installation.
WRAPPERS_MARK = ".clusterq-sandbox"

_DAEMONS = ("munged", "slurmctld", "slurmd")
_PACKAGES = ("munge", "slurmctld", "slurmd", "slurm-client")
_INSTALL_THEM = "Install slurmctld, slurmd, Slurm's commands and munge; they need not be configured."


class NoSlurmAvailable(SlurmUnreachable):
    pass


@dataclass(frozen=True)
class Installation:
    programs: dict[str, Path]
    # Set only for unpacked packages, whose built-in paths are wrong.
    plugin_dir: Path | None = None
    library_dirs: tuple[Path, ...] = ()

    @property
    def environ(self) -> dict[str, str]:
        return {"LD_LIBRARY_PATH": ":".join(map(str, self.library_dirs))} if self.library_dirs else {}

    def version(self) -> tuple[int, int]:
        argv = [str(self.programs["slurmd"]), "-V"]
        result = subprocess.run(
            argv, capture_output=True, text=True, env=os.environ | self.environ, timeout=30
        )
        if result.returncode:
            raise NoSlurmAvailable(f"slurmd does not run here: {result.stderr.strip()}.", _INSTALL_THEM)
        major, minor = result.stdout.split()[-1].split(".")[:2]
        return int(major), int(minor)


def find_slurm(say: Callable[[str], None]) -> Installation:
    folders = [folder for folder in os.get_exec_path() if not os.path.lexists(f"{folder}/{WRAPPERS_MARK}")]
    folders += ["/usr/sbin", "/usr/local/sbin"]
    if all(shutil.which(name, path=os.pathsep.join(folders)) for name in (*_DAEMONS, "sbatch")):
        # The commands have to be of the daemons' release, so those beside them come first.
        prefix = Path(shutil.which("slurmctld", path=os.pathsep.join(folders)) or "").parent.parent
        path = os.pathsep.join([str(prefix / "bin"), str(prefix / "sbin"), *folders])
        found = {name: shutil.which(name, path=path) for name in (*_DAEMONS, *CLIENTS)}
        return Installation({name: Path(program) for name, program in found.items() if program})
    root = unpack(_PACKAGES, say)
    programs = {path.name: path for path in root.glob("usr/*bin/*")}
    # Absent where the machine has Slurm's commands, and with them its plugins.
    plugins = list(root.glob("usr/lib/*/slurm-wlm"))
    libraries = (*plugins, *root.glob("usr/lib/*-gnu*"), *root.glob("lib/*-gnu*"))
    return Installation(programs, plugins[0] if plugins else None, libraries)


def unpack(packages: tuple[str, ...], say: Callable[[str], None]) -> Path:
    """A folder that holds the packages and whatever they need that this machine lacks."""
    if not shutil.which("apt-get"):
        raise NoSlurmAvailable(
            f"This machine has neither {packages[0]} nor apt to download it with.", _INSTALL_THEM
        )
    # One home may be shared by machines with different systems and different installed packages.
    machine = hashlib.sha256(f"{platform.freedesktop_os_release()}{platform.node()}".encode()).hexdigest()[:8]
    root = cache_dir() / "debs" / f"{packages[0]}-{machine}"
    root.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(root.with_suffix(".lock")):
        if not root.exists():
            say(f"Unpacking {', '.join(packages)} into {root}")
            with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
                for archive in _download(packages, Path(scratch)):
                    _run(["dpkg-deb", "--extract", str(archive), f"{scratch}/root"])
                # Debian renames the daemons, and they ignore GPUs unless they run under their own names.
                for daemon in list(Path(scratch).glob("root/usr/sbin/*-wlm")):
                    daemon.rename(str(daemon).removesuffix("-wlm"))
                Path(scratch, "root").rename(root)
    return root


def _download(packages: tuple[str, ...], scratch: Path) -> list[Path]:
    """apt, with its lists and archives in a private folder and none of the machine's hooks."""
    for folder in ("lists/partial", "cache/archives/partial"):
        (scratch / folder).mkdir(parents=True)
    (scratch / "apt.conf").write_text(
        f'Dir::State::Lists "{scratch}/lists";\nDir::Cache "{scratch}/cache";\nDebug::NoLocking "true";\n'
        "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n"
    )
    apt = ["apt-get", "-qq", "--config-file", str(scratch / "apt.conf")]
    # One unreachable source fails the update, though the packages may be in another.
    subprocess.run([*apt, "update"], capture_output=True, stdin=subprocess.DEVNULL)
    _run([*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", "--yes", *packages])
    return sorted(scratch.glob("cache/archives/*.deb"))


def _run(argv: list[str]) -> None:
    result = subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        reason = result.stderr.strip().splitlines()[-1:] or [f"status {result.returncode}"]
        raise NoSlurmAvailable(
            f"Slurm could not be downloaded: {argv[0]} said {reason[0].rstrip('.')}.", _INSTALL_THEM
        )
