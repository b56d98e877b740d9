"""What preflight says that a run on the stand-in will take, and what it took."""

from dataclasses import asdict

from clusterq.base.units import GIB
from clusterq.workloads.quantize.memory import ModelNeeds
from clusterq_ptq.spec.options import parse_options
from support.model_folders import read_folder
from support.plans import cluster, draft, node

_SETTINGS = ("recipe", "method", "calib_size", "seq_len", "batch_size", "verify", "eval")


def estimated_bytes(run, ranks):
    options = asdict(parse_options(run.argv))
    values = {f"quantize.{name}": options[name] for name in _SETTINGS if options[name] is not None}
    site = cluster(node(gres="gpu:toy:16"))
    values |= {"quantize.model": str(run.model), "resources.gpus_per_node": ranks}
    needs = ModelNeeds(str(run.model), read_folder(run.model)).at_site(site, {"toy": run.gpu_bytes / GIB})
    return needs.estimate(draft(values, site).plan).total


def measured_bytes(run, ranks):
    return max(run.gpu_use(rank).peak_bytes for rank in range(ranks))
