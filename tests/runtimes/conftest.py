"""Real modules, conda and Apptainer, and an image with torch but without ModelOpt. Built once, without root."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from clusterq.base.folders import cache_dir
from clusterq_ptq.spec.versions import REQUIREMENTS
from support.cluster import REPOSITORY

FOLDER = cache_dir() / "runtime-tests"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
PIP = [sys.executable, "-m", "pip", "--quiet"]
PINNED = ["--constraint", REPOSITORY / "constraints.txt"]


def built(name, build):
    folder, done = FOLDER / name, FOLDER / f"{name}.done"
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
        build(folder)
        done.touch()
    return folder


def create(prefix, *packages):
    solver = shutil.which("micromamba") or shutil.which("conda")
    assert solver, "these tests need micromamba or conda on PATH"
    argv = [
        solver,
        "create",
        "--quiet",
        "--yes",
        "--prefix",
        prefix,
        "--override-channels",
        "-c",
        "conda-forge",
    ]
    subprocess.run([*argv, *packages], check=True)


@pytest.fixture(scope="session")
def tools():
    return built("tools", lambda folder: create(folder, "apptainer", "conda", "environment-modules"))


@pytest.fixture(scope="session")
def python_36():
    return built("python-36", lambda folder: create(folder, "python=3.6"))


@pytest.fixture(scope="session")
def torch_env():
    def build(folder):
        create(folder, f"python={PYTHON}", "pip")
        subprocess.run(
            [folder / "bin/python", "-m", "pip", "--quiet", "install", *PINNED, "torch", "numpy"], check=True
        )

    return built("torch-env", build)


@pytest.fixture(scope="session")
def image(torch_env):
    """A folder with this machine's shell and C library, and the torch environment."""

    def build(folder):
        programs = [
            shutil.which(name)
            for name in ("bash", "sh", "env", "mkdir", "nproc", "uname", "sort", "sed", "cat", "sleep")
        ]
        listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
        libraries = {word for word in listing.split() if word.startswith("/") and not word.endswith(":")}
        libc = next(Path(path).parent for path in libraries if "libc.so" in path)
        libraries |= {
            str(path)
            for name in ("m", "dl", "rt", "util", "pthread", "resolv", "stdc++", "gcc_s", "z")
            for path in libc.glob(f"lib{name}.so.*")
        }
        for source, place in [
            *((path, f"/bin/{Path(path).name}") for path in programs),
            *zip(libraries, libraries, strict=True),
        ]:
            (folder / place[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, folder / place[1:])
        for name in ("dev", "etc", "proc", "sys", "tmp", "usr", "var/tmp", ".singularity.d/env"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        for name in ("passwd", "group", "hosts", "resolv.conf"):
            (folder / "etc" / name).touch()
        (folder / "usr/bin").symlink_to("../bin")
        shutil.copytree(torch_env, folder / torch_env.relative_to("/"), symlinks=True, copy_function=os.link)
        (folder / ".singularity.d/env/99-base.sh").touch()
        # As real images do, it sets variables that a plan has to override.
        (folder / ".singularity.d/env/90-environment.sh").write_text(
            f"export PATH={torch_env}/bin:/bin IN_IMAGE=yes NCCL_DEBUG=image PYTHONPATH=/image\n"
        )

    return built("image", build)


@pytest.fixture(scope="session")
def wheels():
    return built(
        "wheels",
        lambda folder: subprocess.run([*PIP, "download", *PINNED, "-d", folder, *REQUIREMENTS], check=True),
    )
