import shutil
import subprocess
import sys
import venv

import pytest
from filelock import FileLock

from clusterq.base.folders import cache_dir

SERVERS = ["jupyterlab==4.7.0", "tensorboard==2.22.0"]


@pytest.fixture(scope="session")
def servers_env():
    """An environment with the real servers, and without clusterq. It is built once."""
    folder = cache_dir() / "server-tests" / f"{'-'.join(SERVERS)}-{sys.version_info.minor}".replace("=", "")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "done").exists():
            shutil.rmtree(folder, ignore_errors=True)
            venv.create(folder, with_pip=True, symlinks=True)
            subprocess.run([folder / "bin/pip", "--quiet", "install", "--no-compile", *SERVERS], check=True)
            (folder / "done").touch()
    return folder
