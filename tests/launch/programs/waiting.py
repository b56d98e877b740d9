"""A rank without torch. It waits, and ends when it is warned or when the file `fail-RANK` says how."""

import os
import signal
import sys
import time
from pathlib import Path

rank, folder = os.environ.get("RANK", "0"), Path(os.environ["CLUSTERQ_RUN_DIR"])


def save(*_):
    (folder / f"saved-{rank}").touch()
    sys.exit(0)


signal.signal(signal.SIGTERM if "--on-term" in sys.argv else signal.SIGUSR1, save)
print(f"rank {rank} waits with {sys.argv[1:]}")
while not (folder / f"fail-{rank}").exists():
    time.sleep(0.1)
if "--crash" in sys.argv:
    os.kill(os.getpid(), signal.SIGKILL)
raise ValueError("this rank gives up")
