"""The `%` patterns in the names of a job's logs."""

import re
from pathlib import Path

from clusterq.slurm.jobs import Job


def expand_log_pattern(pattern: str, job: Job) -> Path:
    """The file that `--output=pattern` means for this job's batch script. No pattern means Slurm's default."""
    task = job.id.partition("_")[2]
    task = re.sub(r"\[(\d+).*", r"\1", task)
    pattern = pattern or ("slurm-%A_%a.out" if task else "slurm-%j.out")
    if "\\" in pattern:
        return Path(job.workdir, pattern.replace("\\", ""))
    first_node = re.sub(r"\[(\d+)[^]]*]", r"\1", job.nodelist).partition(",")[0]
    numbers = {
        "A": job.parent_id,
        "a": task or "4294967294",
        "j": job.raw_id,
        "J": job.raw_id,
        "n": "0",
        "t": "0",
    }
    numbers["b"] = numbers["a"][-1]
    words = {"%": "%", "N": first_node, "s": "batch", "u": job.user, "x": job.name}

    def expand(match: re.Match[str]) -> str:
        width, letter = min(int(match[1] or 0), 10), match[2]
        return numbers[letter].zfill(width) if letter in numbers else words.get(letter, match[0])

    return Path(job.workdir, re.sub(r"%(\d{0,9})(.)", expand, pattern))
