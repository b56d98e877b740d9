"""The GPUs that a running job has on one node, as a step there has to ask for them."""

import re

from clusterq.slurm import commands
from clusterq.slurm.gres import count_gpus, parse_gpus
from clusterq.slurm.jobs import Job
from clusterq.slurm.nodelist import expand_nodelist

_NODE_LINE = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=.* GRES=(\S*)$", re.MULTILINE)
_REQUEST = re.compile(r"^\s+TresPer(Job|Node|Socket|Task)=(\S+)$", re.MULTILINE)


def gpu_options(job: Job, node: str) -> list[str]:
    """Return srun's options for a step of one task that is to have all of the job's GPUs on that node.

    A step inherits the job's request. One for the whole job is then refused, and one for each task gives too few.
    """
    if not job.gpus:
        return []
    # The leader of a heterogeneous job, or an array's last task, brings the others' records along.
    records = re.split(
        r"(?m)^(?=JobId=)", commands.run("scontrol", "--details", "show", "job", job.raw_id).stdout
    )
    record = next((text for text in records if text.startswith(f"JobId={job.raw_id} ")), "")
    held = 0
    for nodes, gres in _NODE_LINE.findall(record):
        if node in expand_nodelist(nodes):
            held = sum(gpus.total for gpus in parse_gpus(gres, ""))
    asked = {scope: count_gpus(tres) for scope, tres in _REQUEST.findall(record) if count_gpus(tres)}
    if asked == {"Node": held}:
        return []
    if not held:
        return ["--gres=none"]
    # Slurm tests the request against the job's other nodes too, unless they are excluded. Where those have
    # another number of GPUs, 22.05 then refuses the step, and 24.11 lets it wait for ever.
    others = [name for name in expand_nodelist(job.nodelist) if name != node]
    options = [f"--gpus={held}"]
    if others:
        options.append(f"--exclude={','.join(others)}")
    return options
