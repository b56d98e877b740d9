"""The `%` patterns in the names of a job's logs."""

import glob
import os
import re
from pathlib import Path

from clusterq.slurm.jobs import Job

_NO_TASK = "4294967294"


def find_log(pattern: str, job: Job) -> Path:
    """For `%N`, Slurm may write the machine's own name, which need not be the node's."""
    path = expand_log_pattern(pattern, job)
    if "%N" not in pattern or not job.nodelist or os.path.lexists(path):
        return path
    on_any_node = glob.escape(str(expand_log_pattern(pattern, job._replace(nodelist="\0")))).replace(
        "\0", "*"
    )
    found = list(Path("/").glob(on_any_node.lstrip("/")))
    return found[0] if len(found) == 1 else path


def expand_log_pattern(pattern: str, job: Job) -> Path:
    """The file that `--output=pattern` means for this job's batch script. No pattern means Slurm's default."""
    task = re.sub(r"\[(\d+).*", r"\1", job.task)
    # A heterogeneous job has one script, which runs in its first component.
    raw_id = job.parent_id if "+" in job.id else job.raw_id
    pattern = pattern or ("slurm-%A_%a.out" if task else "slurm-%j.out")
    if "\\" in pattern:
        return Path(job.workdir, pattern.replace("\\", ""))
    first_node = re.sub(r"\[(\d+)[^]]*]", r"\1", job.nodelist).partition(",")[0]
    numbers = {"A": job.parent_id, "a": task or _NO_TASK, "j": raw_id, "J": raw_id, "n": "0", "t": "0"}
    numbers["b"] = numbers["a"][-1]
    words = {"%": "%", "N": first_node, "s": "batch", "u": job.user, "x": job.name}

    def expand(match: re.Match[str]) -> str:
        width, letter = min(int(match[1] or 0), 10), match[2]
        return numbers[letter].zfill(width) if letter in numbers else words.get(letter, match[0])

    return Path(job.workdir, re.sub(r"%(\d{0,9})(.)", expand, pattern))


def log_folder(pattern: str, workdir: str, name: str, user: str) -> Path | None:
    """None where it depends on what only the queued job will have, such as its id."""
    folder = Path(workdir, pattern).parent
    if re.search(r"%(?![xu])", str(folder).replace("%%", "")):
        return None
    return expand_log_pattern(f"{folder}/log", Job("", "", name, user, "", "")).parent
