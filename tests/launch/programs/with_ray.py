"""A driver that runs a task on each node, writes down what it saw, and ends with the status in the file `go`."""

import json
import os
import sys
import time
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@ray.remote(num_gpus=1)
def look():
    import beside

    return [os.environ["SLURMD_NODENAME"], os.environ["CUDA_VISIBLE_DEVICES"], beside.WORD]


ray.init()
tasks = []
for node in ray.nodes():
    on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    tasks.append(look.options(scheduling_strategy=on_node).remote())
seen = {"tasks": sorted(ray.get(tasks)), "resources": ray.cluster_resources(), "argv": sys.argv[1:]}
seen["address"] = os.environ["RAY_ADDRESS"]
folder = Path(os.environ["CLUSTERQ_RUN_DIR"])
(folder / "seen.new").write_text(json.dumps(seen))
(folder / "seen.new").rename(folder / "seen-0.json")
print("the driver waits")
while not (folder / "go").exists() or not (folder / "go").read_text():
    time.sleep(0.1)
sys.exit(int((folder / "go").read_text()))
